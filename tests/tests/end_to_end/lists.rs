//! Lists of blocks, and large transfers of which the peer copies a share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ucp::{Access, Block, Error, Region, RemoteKey};
use ucx_tests::*;

on_every_transport!(
    each_block_lands_in_its_place_before_the_notice,
    a_block_out_of_range_fails_the_list_and_moves_nothing,
    a_list_to_a_released_region_brings_no_notice,
);

on_transports!(
    [shm_and_cma],
    a_peer_that_helps_leaves_no_byte_out,
    a_get_is_whole_or_fails_when_the_owners_worker_goes
);

const SIZE: usize = 2 << 20;

fn regions(pair: &Pair) -> [(Arc<Region>, RemoteKey); 2] {
    let access = Access::all();
    [pair.context.allocate(SIZE, access), pair.context.register(vec![0; SIZE].into(), access)].map(
        |region| {
            let region = Arc::new(region.unwrap());
            let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
            (region, key)
        },
    )
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).map(|()| bytes).unwrap()
}

/// Blocks with gaps between them, in the opposite order on the peer's side.
fn scattered(count: usize, length: impl Fn(usize) -> usize) -> Vec<Block> {
    let slot = SIZE / count;
    let block = |index| Block {
        local: index * slot + 1,
        remote: ((count - 1 - index) * slot) as u64,
        length: length(index),
    };
    (0..count).map(block).collect()
}

fn lists() -> [Vec<Block>; 4] {
    let mixed = |index: usize| [0, 1, 8, 1023, 1024, 4097, 40_000, 40_000][index % 8];
    [Vec::new(), scattered(1, |_| SIZE - 1), scattered(1100, |_| 1500), scattered(48, mixed)]
}

/// Applies a put of `blocks` from `local` to `remote`, and returns what a get of them would fill.
fn model(blocks: &[Block], local: &[u8], remote: &mut [u8]) -> Vec<u8> {
    let mut got = vec![0; SIZE];
    for &Block { local: from, remote: to, length } in blocks {
        remote[to as usize..][..length].copy_from_slice(&local[from..][..length]);
        got[from..][..length].copy_from_slice(&local[from..][..length]);
    }
    got
}

fn each_block_lands_in_its_place_before_the_notice(setup: Setup) {
    let pair = Pair::new(setup);
    for (region, key) in regions(&pair) {
        let (heard, mut expected) = (Rc::new(RefCell::new(Vec::new())), vec![0; SIZE]);
        let notices = Rc::clone(&heard);
        let note = move |notice: ucp::Notice<'_>| {
            notices.borrow_mut().push((notice.value(), contents(&region)))
        };
        pair.b().on_notice(note).unwrap();
        for (seed, blocks) in (0..).zip(lists()) {
            let source = pattern(seed, SIZE);
            let got = model(&blocks, &source, &mut expected);
            pair.finish(pair.endpoint.put_list(source, &key, &blocks, Some(1))).unwrap();
            pair.endpoint.fence().unwrap();
            let get = pair.finish(pair.endpoint.get_list(vec![0; SIZE], &key, &blocks, Some(2)));
            assert!(get.unwrap().buffer == got, "list {seed}");
            pair.until(|| heard.borrow().len() == 2);
            assert!(heard.take() == [(1, expected.clone()), (2, expected.clone())], "list {seed}");
        }
    }
}

fn a_block_out_of_range_fails_the_list_and_moves_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    pair.b().on_notice(|notice| panic!("{notice:?}")).unwrap();
    for (region, key) in regions(&pair) {
        let (good, end) = (Block { local: 0, remote: 0, length: 2000 }, SIZE as u64);
        for (bad, offset, size) in [
            (Block { remote: end - 1, ..good }, end - 1, end),
            (Block { local: 1, ..good }, 1, 2000),
        ] {
            let put =
                pair.finish(pair.endpoint.put_list(vec![1; 2000], &key, &[good, bad], Some(1)));
            assert_eq!(put.unwrap_err().error, Error::OutOfRange { offset, length: 2000, size });
        }
        pair.finish(pair.endpoint.flush()).unwrap();
        assert!(contents(&region) == vec![0; SIZE]);
    }
}

fn a_list_to_a_released_region_brings_no_notice(setup: Setup) {
    for (index, is_put) in [(0, true), (0, false), (1, true), (1, false)] {
        let (pair, blocks) = (Pair::new(setup), scattered(20, |_| 5000));
        pair.b().on_notice(|notice| panic!("{notice:?}")).unwrap();
        let key = regions(&pair)[index].1.clone();
        let list = pair.finish(match is_put {
            true => pair.endpoint.put_list(vec![1; SIZE], &key, &blocks, Some(1)),
            false => pair.endpoint.get_list(vec![1; SIZE], &key, &blocks, Some(1)),
        });
        let flush = pair.finish(pair.endpoint.flush());
        assert!(list.is_err() || is_put && flush.is_err());
        idle(&[pair.b()]);
    }
}

/// The peer progresses on a thread of its own, so it claims chunks whenever it has a processor.
fn a_peer_that_helps_leaves_no_byte_out(setup: Setup) {
    let (context, is_over, (tell, hear)) =
        (setup.context(&[]), &AtomicBool::new(false), mpsc::channel());
    let region = context.register(vec![0; SIZE].into(), Access::all()).unwrap();
    let (context, deadline) = (&context, Instant::now() + Duration::from_secs(120));
    thread::scope(|scope| {
        scope.spawn(move || {
            let worker = context.worker().unwrap();
            tell.send(worker.address().clone()).unwrap();
            while !is_over.load(Ordering::Relaxed) && Instant::now() < deadline {
                worker.progress();
            }
        });
        let worker = context.worker().unwrap();
        let endpoint = worker.connect(&hear.recv().unwrap()).unwrap();
        let (key, mut expected) =
            (endpoint.unpack_key(region.packed_key()).unwrap(), vec![0; SIZE]);
        for (seed, blocks) in (0..12).zip(lists().into_iter().skip(1).cycle()) {
            let source = pattern(seed, SIZE);
            let got = model(&blocks, &source, &mut expected);
            // Overwriting the source shows a copy that is still under way.
            endpoint.put_list(source, &key, &blocks, None).wait().unwrap().buffer.fill(0);
            endpoint.flush().wait().unwrap();
            assert!(contents(&region) == expected, "list {seed}");
            assert!(
                endpoint.get_list(vec![0; SIZE], &key, &blocks, None).wait().unwrap().buffer == got
            );
            assert!(endpoint.get(vec![0; SIZE], &key, 0).wait().unwrap().buffer == expected);
        }
        is_over.store(true, Ordering::Relaxed);
    });
}

/// The owner drops its worker, but not its region, while gets of 8 chunks follow each other.
fn a_get_is_whole_or_fails_when_the_owners_worker_goes(setup: Setup) {
    let (context, expected) = (&setup.context(&[]), pattern(1, SIZE));
    let region = context.register(expected.clone().into(), Access::READ).unwrap();
    for _ in 0..20 {
        let ((tell, hear), (start, started)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(move || {
                let worker = context.worker().unwrap();
                tell.send(worker.address().clone()).unwrap();
                started.recv_timeout(Duration::from_secs(60)).unwrap();
                // The worker closes only the connections that it has heard of.
                worker.progress();
            });
            let worker = context.worker().unwrap();
            let endpoint = worker.connect(&hear.recv().unwrap()).unwrap();
            let key = endpoint.unpack_key(region.packed_key()).unwrap();
            let mut gets =
                (0..1000).map_while(|_| endpoint.get(vec![0; SIZE], &key, 0).wait().ok());
            assert!(gets.next().is_some_and(|get| get.buffer == expected));
            start.send(()).unwrap();
            gets.for_each(|get| assert!(get.buffer == expected));
        });
    }
}

#[test]
fn a_deadline_withdraws_a_large_send_that_the_peer_could_read() {
    let pair = Pair::new(Setup { transport: "shm", settings: &[("TLS", "sm")] });
    pair.settle();
    let deadline = Instant::now() + Duration::from_millis(20);
    let send = pair.endpoint.tag_send_blocking(&pattern(1, SIZE), 1, Some(deadline));
    assert_eq!((send, pair.endpoint.status()), (Err(Error::DeadlinePassed), Ok(())));
}
