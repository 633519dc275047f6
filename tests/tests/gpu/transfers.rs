//! Every kind of operation, on every transport, with GPU memory on either side.

use std::cell::RefCell;
use std::rc::Rc;

use ucp::report::Protocol;
use ucp::{Access, AtomicOperation, Error, Gathered, GpuBuffer};
use ucx_tests::*;

use crate::{Memory, PAIRS, reversed, reversing, sent_by};

on_transports!(
    [loopback, shm, shm_and_cma, tcp, tcp_copying, cuda_ipc, named],
    tagged_messages_arrive,
    active_messages_and_streams_arrive,
    a_long_message_is_truncated,
    gathered_buffers_meet_a_gpus,
    puts_and_gets_reach_a_gpus_region,
    puts_and_gets_reach_the_hosts_regions,
    a_list_lands_before_its_notice,
    atomics_change_only_their_word,
    a_released_region_is_refused,
);

/// The sizes lie around the thresholds, a fragment, and the fragments that a send may have on loan.
const SIZES: [usize; 8] = [0, 1, 8192, 8193, 70_000, 256 << 10, (256 << 10) + 1, (5 << 19) + 3];

fn pair(setup: Setup) -> Pair {
    cuda::load();
    Pair::with(setup, &[("LOG_LEVEL", "error")])
}

fn cases() -> impl Iterator<Item = (u64, (usize, (Memory, Memory)))> {
    (0..).zip(SIZES.into_iter().flat_map(|size| PAIRS.map(|memories| (size, memories))))
}

fn tagged_messages_arrive(setup: Setup) {
    let pair = pair(setup);
    for (seed, (size, (from, to))) in cases() {
        let (data, room) = (from.hold(pattern(seed, size)), to.hold(vec![7; size + 1]));
        let send = match seed % 3 {
            0 => pair.endpoint.tag_send_sync(data, seed),
            _ => pair.endpoint.tag_send(data, seed),
        };
        // Every other message is unexpected.
        pair.until(|| seed % 2 == 0 || pair.b().tag_probe(seed).unwrap().is_some());
        let received = pair.finish(pair.b().tag_receive(room, seed)).unwrap();
        assert_eq!(received.info.length, size);
        assert!(received.buffer.bytes() == [pattern(seed, size), vec![7]].concat(), "case {seed}");
        pair.finish(send).unwrap();
    }
    let is_mapped = sent_by(&pair.a, Protocol::CudaIpc) > 0;
    assert_eq!(is_mapped, setup.settings.is_empty() || setup.settings[0].1.contains("cuda"));
}

fn active_messages_and_streams_arrive(setup: Setup) {
    let (pair, rooms, inbox) =
        (pair(setup), Rc::new(RefCell::new(Vec::new())), Rc::<RefCell<Vec<_>>>::default());
    let (free, filled) = (Rc::clone(&rooms), Rc::clone(&inbox));
    let handler = move |message: ucp::ActiveMessage<'_>| {
        filled.borrow_mut().push(message.receive(free.borrow_mut().pop().unwrap()))
    };
    pair.b().on_active_message(1, handler).unwrap();
    for (seed, (size, (from, to))) in cases() {
        rooms.borrow_mut().push(to.hold(vec![0; size]));
        let send = pair.endpoint.am_send(1, b"header", from.hold(pattern(seed, size)));
        pair.until(|| !inbox.borrow().is_empty());
        assert_pattern(&pair.finish(inbox.take().remove(0)).unwrap().buffer.bytes(), seed);

        let write = pair.endpoint.stream_send(pair.finish(send).unwrap().buffer);
        if size > 0 {
            let read = pair.back().stream_receive_all(to.hold(vec![0; size]));
            assert_pattern(&pair.finish(read).unwrap().buffer.bytes(), seed);
        }
        pair.finish(write).unwrap();
    }
}

fn a_long_message_is_truncated(setup: Setup) {
    let pair = pair(setup);
    for size in [100, 20_000, 600_000] {
        let (whole, capacity) = (cuda::upload(0, &vec![7; size]), size / 2);
        let receive = pair.b().tag_receive(whole.slice(0..capacity).unwrap(), 1);
        let send = pair.endpoint.tag_send(cuda::upload(0, &pattern(1, size)), 1);
        let error = pair.finish(receive).unwrap_err().error;
        assert_eq!(error, Error::Truncated { tag: 1, length: size, capacity });
        assert!(cuda::download(&whole)[capacity..] == vec![7; capacity]);
        pair.finish(send).unwrap();
    }
}

fn gathered_buffers_meet_a_gpus(setup: Setup) {
    let pair = pair(setup);
    for size in [300, 30_000, 900_000] {
        let parts =
            |bytes: Vec<u8>| Gathered(Vec::from_iter(bytes.chunks(size / 3).map(Vec::from)));
        let send = pair.endpoint.tag_send(parts(pattern(1, size)), 1);
        let on_gpu = pair.finish(pair.b().tag_receive(GpuBuffer::new(0, size).unwrap(), 1));
        let back = pair.endpoint.tag_send(on_gpu.unwrap().buffer, 2);
        let received = pair.finish(pair.b().tag_receive(parts(vec![0; size]), 2)).unwrap();
        assert_pattern(&received.buffer.0.concat(), 1);
        pair.finish(send).unwrap();
        pair.finish(back).unwrap();
    }
}

fn puts_and_gets_reach_a_gpus_region(setup: Setup) {
    let pair = pair(setup);
    for (seed, (size, (local, remote))) in cases().filter(|(_, (_, it))| it.1 != Memory::Host) {
        let region = pair.context.register_gpu(&remote.on_gpu(&vec![7; size + 2]), Access::all());
        let region = region.unwrap();
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        let put = pair.endpoint.put(local.hold(pattern(seed, size)), &key, 1);
        pair.endpoint.fence().unwrap();
        let got = pair.finish(pair.endpoint.get(local.hold(vec![0; size]), &key, 1)).unwrap();
        assert_pattern(&got.buffer.bytes(), seed);
        pair.finish(put).unwrap();
        pair.finish(pair.endpoint.flush()).unwrap();
        assert!(
            cuda::download(region.buffer()) == [vec![7], pattern(seed, size), vec![7]].concat()
        );
    }
}

fn puts_and_gets_reach_the_hosts_regions(setup: Setup) {
    let (pair, most) = (pair(setup), SIZES[7]);
    let allocated = pair.context.allocate(most, Access::all()).unwrap();
    for region in [allocated, pair.context.register(vec![0; most].into(), Access::all()).unwrap()] {
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        for (seed, size) in (0..).zip(SIZES) {
            pair.finish(pair.endpoint.put(cuda::upload(0, &pattern(seed, size)), &key, 0)).unwrap();
            pair.finish(pair.endpoint.flush()).unwrap();
            let mut landed = vec![0; size];
            region.read(0, &mut landed).unwrap();
            assert_pattern(&landed, seed);
            let got = pair.finish(pair.endpoint.get(GpuBuffer::new(0, size).unwrap(), &key, 0));
            assert_pattern(&cuda::download(&got.unwrap().buffer), seed);
        }
    }
}

fn a_list_lands_before_its_notice(setup: Setup) {
    let pair = pair(setup);
    for (seed, (local, (count, length))) in (0..).zip(
        [Memory::Device, Memory::Host]
            .into_iter()
            .flat_map(|it| [(it, (300, 100)), (it, (20, 32 << 10))]),
    ) {
        let (size, blocks) = (count * length, reversing(count, length));
        let region = pair.context.register_gpu(&GpuBuffer::new(0, size).unwrap(), Access::all());
        let (region, heard) = (region.unwrap(), Rc::new(RefCell::new(Vec::new())));
        let (buffer, notices) = (region.buffer().clone(), Rc::clone(&heard));
        pair.b().on_notice(move |_| notices.borrow_mut().push(cuda::download(&buffer))).unwrap();
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        let put = pair.endpoint.put_list(local.hold(pattern(seed, size)), &key, &blocks, Some(1));
        pair.until(|| !heard.borrow().is_empty());
        assert!(heard.take() == [reversed(&pattern(seed, size), length)]);
        pair.finish(put).unwrap();
        let get = pair.endpoint.get_list(local.hold(vec![0; size]), &key, &blocks, None);
        assert_pattern(&pair.finish(get).unwrap().buffer.bytes(), seed);
    }
}

fn atomics_change_only_their_word(setup: Setup) {
    let (pair, buffer) = (pair(setup), cuda::upload(0, &[0xff; 16]));
    let region = pair.context.register_gpu(&buffer, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    pair.finish(pair.endpoint.atomic(AtomicOperation::Add(3u32), &key, 0)).unwrap();
    pair.endpoint.fence().unwrap();
    let swap = AtomicOperation::CompareSwap { expected: u64::MAX, new: 0 };
    let swaps =
        [(); 2].map(|()| pair.finish(pair.endpoint.fetch_atomic(swap, &key, 8)).unwrap().info);
    assert_eq!(swaps, [u64::MAX, 0]);
    assert_eq!(cuda::download(&buffer), [2u32.to_ne_bytes(), [0xff; 4], [0; 4], [0; 4]].concat());
}

fn a_released_region_is_refused(setup: Setup) {
    let (pair, buffer) = (pair(setup), cuda::upload(0, &[7; 64]));
    let region = pair.context.register_gpu(&buffer, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    pair.finish(pair.endpoint.get(vec![0; 64], &key, 0)).unwrap();
    drop(region);
    let put = pair.finish(pair.endpoint.put(vec![1; 64], &key, 0));
    assert!(put.is_err() || pair.finish(pair.endpoint.flush()).is_err());
    assert_eq!(cuda::download(&buffer), [7; 64]);
}

#[test]
fn a_buffer_checks_its_bounds_and_its_memory() {
    let buffer = cuda::upload(0, &[1; 10]);
    let outside = Error::OutOfRange { offset: 8, length: 3, size: 10 };
    assert_eq!(buffer.write(8, &[0; 3]), Err(outside.clone()));
    assert_eq!(buffer.slice(8..11).unwrap_err(), outside);
    // SAFETY: The call fails, so nothing is kept.
    let host = unsafe { GpuBuffer::from_raw([0u8; 8].as_mut_ptr(), 8, ()) };
    assert!(host.unwrap_err().to_string().contains("is not in a GPU's memory"));
    assert!(GpuBuffer::new(99, 1).unwrap_err().to_string().contains("GPU 99"));
    assert!(GpuBuffer::new(0, 1 << 50).unwrap_err().to_string().contains("OUT_OF_MEMORY"));
}

/// A second context may get the first one's handle, and must not get its streams.
#[test]
fn a_program_can_make_and_destroy_its_own_contexts() {
    Child::spawn(|_| {
        let (pair, size) = (pair(Setup::cuda_ipc()), 600_000);
        let source = cuda::upload(0, &pattern(1, size));
        for _ in 0..3 {
            // SAFETY: The arguments are those of `cuda.h`, and the context outlives its buffer.
            unsafe {
                let context = cuda::make(c"cuCtxCreate_v2", &[0, 0]);
                let room =
                    GpuBuffer::from_raw(cuda::make(c"cuMemAlloc_v2", &[size]) as _, size, ());
                let send = pair.endpoint.tag_send(source.clone(), 1);
                let received = pair.finish(pair.b().tag_receive(room.unwrap(), 1)).unwrap();
                assert_pattern(&cuda::download(&received.buffer), 1);
                pair.finish(send).unwrap();
                assert_eq!(cuda::make(c"cuCtxGetCurrent", &[]), context);
                cuda::call(c"cuCtxDestroy_v2", &[context]);
            }
        }
    })
    .join();
}

mod simulated {
    use super::*;

    #[test]
    fn the_hosts_data_makes_no_call_to_the_driver() {
        Child::spawn(|_| {
            let pair = pair(Setup::cuda_ipc());
            let send = pair.endpoint.tag_send(pattern(1, 1 << 20), 1);
            pair.finish(pair.b().tag_receive(vec![0; 1 << 20], 1)).unwrap();
            pair.finish(send).unwrap();
            assert_eq!([c"cuInit", c"cuPointerGetAttributes"].map(cuda::count), [0, 0]);
        })
        .join();
    }

    #[test]
    fn staging_keeps_to_a_few_pinned_fragments() {
        Child::spawn(|_| {
            let (pair, size) = (pair(Setup::tcp()), 32 << 20);
            let send = pair.endpoint.tag_send(cuda::upload(0, &pattern(1, size)), 1);
            let received = pair.finish(pair.b().tag_receive(GpuBuffer::new(1, size).unwrap(), 1));
            assert_pattern(&cuda::download(&received.unwrap().buffer), 1);
            pair.finish(send).unwrap();
            assert!((2..=16).contains(&cuda::count(c"cuMemHostRegister_v2")));
        })
        .join();
    }

    #[test]
    fn many_pending_sends_share_their_fragments_and_streams() {
        Child::spawn(|_| {
            let (pair, buffer) = (pair(Setup::tcp()), cuda::upload(0, &[1; 64]));
            let send = |index| match index % 2 {
                0 => pair.endpoint.tag_send(buffer.clone(), 1),
                _ => pair.endpoint.tag_send_sync(buffer.clone(), 1),
            };
            let _sends: Vec<_> = (0..2000).map(send).collect();
            pair.settle();
            assert_eq!([c"cuStreamCreate", c"cuMemHostRegister_v2"].map(cuda::count), [1, 1]);
        })
        .join();
    }

    #[test]
    fn a_put_whose_copy_fails_sends_no_notice() {
        Child::spawn(|_| {
            let (pair, buffer) = (pair(Setup::cuda_ipc()), cuda::upload(0, &[1; 64]));
            let region = pair.context.register_gpu(&buffer, Access::all()).unwrap();
            let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
            pair.b().on_notice(|notice| panic!("{notice:?}")).unwrap();
            cuda::set(c"held", true);
            let put = pair.endpoint.put_notify(vec![2; 64], &key, 0, 7);
            pair.until(|| cuda::count(c"cuEventRecord") == 1);
            cuda::set(c"faulted", true);
            cuda::set(c"held", false);
            assert!(pair.finish(put).is_err());
            pair.settle();
        })
        .join();
    }

    #[test]
    fn a_fault_on_the_gpu_fails_each_operation() {
        Child::spawn(|_| {
            for setup in [Setup::shm(), Setup::tcp(), Setup::cuda_ipc()] {
                for size in [8, 1 << 20] {
                    let (pair, buffer) = (pair(setup), cuda::upload(0, &vec![1; size]));
                    cuda::set(c"faulted", true);
                    let _send = pair.endpoint.tag_send(vec![0; size], 1);
                    let receive = pair.finish(pair.b().tag_receive(buffer.clone(), 1));
                    let _receive = pair.b().tag_receive(vec![0; size], 2);
                    let send = pair.finish(pair.endpoint.tag_send(buffer, 2));
                    for error in [receive.unwrap_err().error, send.unwrap_err().error] {
                        assert!(error.to_string().contains("ILLEGAL_ADDRESS"), "{error}");
                    }
                    cuda::set(c"faulted", false);
                }
            }
        })
        .join();
    }
}
