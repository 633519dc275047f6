//! Puts as a target sees them that only watches its memory.

use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, Ordering};
use std::thread;

use ucp::report::Protocol;
use ucp::{Access, Region, raw};
use ucx_tests::*;

// On RDMA the adapter stores the word, and Soft-RoCE in an emulated guest copies it byte by byte.
on_transports!([loopback, shm, shm_and_cma, tcp, tcp_copying], an_aligned_word_is_never_torn);

fn an_aligned_word_is_never_torn(setup: Setup) {
    let pair = Pair::new(setup);
    let regions = [
        pair.context.allocate(64, Access::all()),
        pair.context.register(vec![0; 64].into(), Access::all()),
    ];
    for (region, width) in regions.iter().flatten().flat_map(|it| [(it, 2), (it, 4), (it, 8)]) {
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        let (offset, is_over) = (3 * width, AtomicBool::new(false));
        thread::scope(|threads| {
            threads.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let word = load(region, offset, width);
                    assert!(word == 0 || word.count_ones() == 8 * width as u32, "saw {word:#x}");
                }
            });
            for round in 0..20_000 {
                let put = pair.endpoint.put(vec![[0xff, 0][round % 2]; width], &key, offset as u64);
                drop(pair.finish(put));
            }
            let flushed = pair.finish(pair.endpoint.flush());
            is_over.store(true, Ordering::Relaxed);
            flushed.unwrap();
        });
    }
}

fn load(region: &Region, offset: usize, width: usize) -> u64 {
    let word = region.as_ptr().wrapping_add(offset);
    // SAFETY: The word is inside the region, and aligned as that is.
    unsafe {
        match width {
            2 => AtomicU16::from_ptr(word.cast()).load(Ordering::Acquire).into(),
            4 => AtomicU32::from_ptr(word.cast()).load(Ordering::Acquire).into(),
            _ => AtomicU64::from_ptr(word.cast()).load(Ordering::Acquire),
        }
    }
}

#[test]
fn a_put_to_registered_memory_lands_while_neither_side_progresses() {
    let pair = Pair::new(Setup::shm_and_cma());
    let region = pair.context.register(vec![0; 1 << 20].into(), Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    assert_eq!(key.put_path(8).protocol, Protocol::Native);
    // The second time, the target has been applying puts by itself until just before.
    for (seed, size) in (0..).zip([1, 4, 8, 100, 4096, 4097, 1 << 20].repeat(2)) {
        if seed >= 7 {
            (0..100)
                .for_each(|_| _ = pair.finish(pair.endpoint.put(b"12345678", &key, 0)).unwrap());
            pair.finish(pair.endpoint.flush()).unwrap();
        }
        wait(pair.endpoint.put(pattern(seed, size), &key, 0)).unwrap();
        let (mut seen, expected) = (vec![0; size], pattern(seed, size));
        progress_until(&[], || region.read(0, &mut seen).is_ok() && seen == expected);
        wait(pair.endpoint.flush()).unwrap();
    }
}

#[test]
fn no_put_lands_after_its_region_is_dropped() {
    const SIZE: usize = 1 << 20;
    let mut child = Child::spawn(|parent| {
        let worker = Setup::shm_and_cma().context(&[]).worker().unwrap();
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        for size in [8, SIZE].into_iter().cycle() {
            let (key, bytes) = (endpoint.unpack_key(&parent.receive()).unwrap(), vec![1; size]);
            while !parent.has_message() {
                (0..20).for_each(|_| _ = endpoint.put_blocking(&bytes, &key, 0, far_off()));
            }
        }
    });
    let context = Setup::shm_and_cma().context(&[]);
    let worker = context.worker().unwrap();
    child.line.send(worker.address().as_bytes());
    let mut buffers = [(); 40].map(|()| vec![0u8; SIZE]);
    for buffer in &mut buffers {
        // SAFETY: The buffer outlives the region, and is not touched meanwhile.
        let region =
            unsafe { raw::register(&context, buffer.as_mut_ptr(), SIZE, Access::all()) }.unwrap();
        child.line.send(region.packed_key());
        progress_until(&[&worker], || load(&region, 0, 8) != 0);
        drop(region);
        buffer.fill(0);
    }
    child.kill();
    assert!(buffers.iter().all(|buffer| *buffer == vec![0; SIZE]), "a late put has landed");
}

#[test]
fn a_guard_holds_against_a_peer_on_this_host() {
    let pair = Pair::new(Setup::shm_and_cma());
    let region = pair.context.register(vec![0; 8].into(), Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    region.guard().unwrap();
    pair.finish(pair.endpoint.put(b"12345678", &key, 0)).unwrap();
    assert_eq!(pair.finish(pair.endpoint.flush()).unwrap_err().error, ucp::Error::AccessDenied);
    assert_eq!(load(&region, 0, 8), 0);
}
