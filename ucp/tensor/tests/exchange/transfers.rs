//! Transfers that succeed: their orders, their cost, and the ways to wait for them.

use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Instant;

use ucp::report::Protocol;
use ucp_tensor::{Exchange, Tensor};
use ucx_tests::{
    PATIENCE, Setup, assert_pattern, far_off, on_every_transport, on_transports, pattern,
};

use crate::{Sides, exchange, patterned, wait};

on_every_transport!(an_exchange_serves_itself);
on_transports!(
    [shm, tcp, named],
    either_side_may_come_first,
    a_hit_is_one_request_and_one_put,
    an_offer_keeps_its_value_through_a_miss,
    nothing_is_registered_in_steady_state,
);
on_transports!(
    [shm, tcp, tcp_copying],
    thousands_are_in_flight_at_once,
    threads_exchange_all_to_all_and_close,
    tasks_await_with_and_without_a_driver,
);

fn an_exchange_serves_itself(setup: Setup) {
    let exchange = exchange(setup);
    let peer = exchange.connect(exchange.worker().address()).unwrap();
    for step in 0..3 {
        let offer = exchange.offer(step, "x", patterned(&exchange, step, 100));
        assert_eq!(wait(exchange.request(&peer, step, "x")).unwrap().bytes(), pattern(step, 100));
        wait(offer).unwrap();
    }
}

fn either_side_may_come_first(setup: Setup) {
    let sides = Sides::new(setup);
    let sizes = [1, 63, 64, 65, 1024, 9000, 100_000, (2 << 20) + 1];
    let cases = sizes.into_iter().flat_map(|size| [true, true, false, false].map(|it| (size, it)));
    for (step, (size, is_offer_first)) in (0..).zip(cases) {
        // Each name misses once at each size, and then hits.
        let name = if is_offer_first { "early" } else { "late" };
        let offer = || sides.producer.offer(step, name, patterned(&sides.producer, step, size));
        let early = is_offer_first.then(offer);
        let request = sides.request(step, name);
        if !is_offer_first {
            sides.settle();
            assert!(!request.test());
        }
        let offer = early.unwrap_or_else(offer);
        let tensor = sides.finish(request).unwrap();
        assert_eq!(tensor.shape(), [size]);
        assert_pattern(tensor.bytes(), step);
        sides.finish(offer).unwrap();
    }
    assert_eq!(sides.consumer.counters().unwrap().misses, 2 * sizes.len() as u64);
}

/// The active messages and the puts that a worker has sent, as `ucp` counts them.
fn sent(exchange: &Exchange) -> [u64; 2] {
    use Protocol::{Direct, EmulatedCopy, EmulatedZeroCopy, Native};
    let mut counts = [0; 2];
    for (protocol, tally) in exchange.worker().counters().unwrap().traffic.sent {
        let is_put = matches!(protocol, Direct | Native | EmulatedCopy | EmulatedZeroCopy);
        counts[usize::from(is_put)] += tally.messages;
    }
    counts
}

/// The consumer's messages and puts for one transfer, and then the producer's.
fn cost(sides: &Sides, name: &str, tensor: Tensor) -> [u64; 4] {
    let count = || [sent(&sides.consumer), sent(&sides.producer)].concat();
    let before = count();
    assert_eq!(sides.pass(name, tensor.clone()).bytes(), tensor.bytes());
    let after = count();
    std::array::from_fn(|index| after[index] - before[index])
}

fn a_hit_is_one_request_and_one_put(setup: Setup) {
    const HIT: [u64; 4] = [1, 0, 0, 1];
    const MISS: [u64; 4] = [2, 0, 1, 1];
    const NO_DATA: [u64; 4] = [1, 0, 1, 0];
    let sides = Sides::with(setup, |builder| builder.max_cached_names(2));
    let floats = |shape: &[usize]| sides.producer.pool().tensor(shape, &[1.5f32; 6]).unwrap();
    let integers = sides.producer.pool().tensor(&[3, 2], &[1i32; 6]).unwrap();
    for (index, (name, tensor, expected)) in [
        ("a", floats(&[2, 3]), MISS),
        ("a", floats(&[2, 3]), HIT),
        ("a", floats(&[3, 2]), MISS),
        ("a", integers.clone(), MISS),
        ("a", Tensor::dead(), NO_DATA),
        ("a", patterned(&sides.producer, 0, 0), NO_DATA),
        ("a", integers.clone(), HIT),
        ("b", patterned(&sides.producer, 0, 300_000), MISS),
        ("b", patterned(&sides.producer, 1, 300_000), HIT),
        ("a", integers.clone(), HIT),
        // This pushes out the name that was used least recently.
        ("c", integers.clone(), MISS),
        ("a", integers, HIT),
        ("b", patterned(&sides.producer, 2, 300_000), MISS),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(cost(&sides, name, tensor), expected, "case {index}");
    }
    assert_eq!(sides.consumer.counters().unwrap().cached, 2);

    let checked = Sides::with(setup, |builder| builder.checksums(true));
    let costs = [0, 1].map(|seed| cost(&checked, "a", patterned(&checked.producer, seed, 5000)));
    assert_eq!(costs, [[2, 0, 2, 1], [1, 0, 1, 1]]);
}

fn an_offer_keeps_its_value_through_a_miss(setup: Setup) {
    let sides = Sides::new(setup);
    let mut weights = sides.producer.pool().tensor(&[3], &[1u32, 2, 3]).unwrap();
    let request = sides.request(0, "w");
    sides.settle();
    let offer = sides.producer.offer(0, "w", weights.clone());
    assert!(!offer.test());
    weights.values_mut().unwrap().fill(9u32);
    drop(weights);
    let _reuse = [(); 3].map(|()| sides.producer.pool().tensor(&[3], &[8u32; 3]).unwrap());
    assert_eq!(sides.finish(request).unwrap().values::<u32>().unwrap(), [1, 2, 3]);
    sides.finish(offer).unwrap();
}

fn nothing_is_registered_in_steady_state(setup: Setup) {
    let sides = Sides::new(setup);
    let step = |step| {
        let transfers = [8, 1024, 1025, 70_000, 300_000].map(|size| {
            let name = size.to_string();
            let offer = sides.producer.offer(step, &name, patterned(&sides.producer, step, size));
            (offer, sides.request(step, &name))
        });
        sides.until(|| transfers.iter().all(|(offer, request)| offer.test() && request.test()));
        for (_, request) in transfers {
            assert_pattern(request.wait().unwrap().bytes(), step);
        }
        [&sides.producer, &sides.consumer].map(|exchange| exchange.pool().usage())
    };
    let first = step(0);
    assert!(first.iter().all(|usage| usage.registrations > 0 && usage.used_bytes == 0));
    (1..20).for_each(|number| assert_eq!(step(number), first));
}

/// There are more requests than any lane has room for, and they are answered in another order.
fn thousands_are_in_flight_at_once(setup: Setup) {
    let (sides, count) = (Sides::new(setup), 5000);
    let name = |number: u64| format!("{:0300}", number % 1000);
    for _ in 0..2 {
        let requests: Vec<_> = (0..count).map(|it| sides.request(it, &name(it))).collect();
        sides.settle();
        let tensor = |it| patterned(&sides.producer, it, 1 + it as usize % 1000 * 3);
        let offers: Vec<_> =
            (0..count).rev().map(|it| sides.producer.offer(it, &name(it), tensor(it))).collect();
        for (seed, request) in (0..).zip(requests) {
            assert_eq!(sides.finish(request).unwrap().bytes(), tensor(seed).bytes());
        }
        offers.into_iter().for_each(|offer| sides.finish(offer).unwrap());
    }
    assert_eq!(sides.consumer.counters().unwrap().misses, count);
}

/// Each thread closes as soon as it is done, so its last tensors must arrive after that.
fn threads_exchange_all_to_all_and_close(setup: Setup) {
    const NODES: usize = 4;
    let addresses = [const { std::sync::OnceLock::new() }; NODES];
    let barrier = Barrier::new(NODES);
    let seed = |step, from, to| step * 100 + (from * NODES + to) as u64;
    let node = |own: usize| {
        let exchange = exchange(setup);
        addresses[own].set(exchange.worker().address().clone()).unwrap();
        barrier.wait();
        let others = || (0..NODES).filter(move |&other| other != own);
        let connect = |other: usize| exchange.connect(addresses[other].get().unwrap()).unwrap();
        let peers: Vec<_> = others().map(connect).collect();
        for step in 0..20 {
            let size = 1000 << (step / 5 * 3);
            let offer = |to| {
                let tensor = patterned(&exchange, seed(step, own, to), size);
                exchange.offer(step, &format!("to {to}"), tensor)
            };
            let offers: Vec<_> = others().map(offer).collect();
            let request = |peer| exchange.request(peer, step, &format!("to {own}"));
            for (from, request) in others().zip(peers.iter().map(request).collect::<Vec<_>>()) {
                assert_eq!(wait(request).unwrap().bytes(), pattern(seed(step, from, own), size));
            }
            offers.into_iter().for_each(|offer| wait(offer).unwrap());
        }
        exchange.close_blocking(far_off()).unwrap();
    };
    thread::scope(|threads| (0..NODES).for_each(|own| _ = threads.spawn(move || node(own))));
}

fn tasks_await_with_and_without_a_driver(setup: Setup) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for is_driven in [false, true] {
        let (sender, address) = mpsc::channel();
        let producer = thread::spawn(move || {
            let exchange = exchange(setup);
            sender.send(exchange.worker().address().clone()).unwrap();
            // The consumer has time to fall asleep.
            thread::sleep(std::time::Duration::from_millis(20));
            let offer = |step| exchange.offer(step, "x", patterned(&exchange, step, 2000));
            (0..50).map(offer).collect::<Vec<_>>().into_iter().for_each(|it| wait(it).unwrap());
            exchange.close_blocking(far_off()).unwrap();
        });
        let consume = async {
            let exchange = Exchange::new(&setup.wakeful_context()).unwrap();
            if is_driven {
                tokio::task::spawn_local(ucp::tokio::drive(exchange.worker()).unwrap());
            }
            let peer = exchange.connect(&address.recv_timeout(PATIENCE).unwrap()).unwrap();
            let spawn = |step| tokio::task::spawn_local(exchange.request(&peer, step, "x"));
            for (step, task) in (0..).zip((0..50).map(spawn).collect::<Vec<_>>()) {
                assert_eq!(task.await.unwrap().unwrap().bytes(), pattern(step, 2000));
            }
            // Nothing but its deadline can wake this wait.
            let soon = Instant::now() + std::time::Duration::from_millis(20);
            let unwanted = exchange.offer(0, "y", Tensor::dead()).with_deadline(soon);
            assert_eq!(unwanted.await, Err(ucp_tensor::Error::DeadlinePassed));
            assert!(Instant::now() >= soon);
            exchange.close().await.unwrap();
        };
        let bounded = async { tokio::time::timeout(PATIENCE, consume).await };
        tokio::task::LocalSet::new().block_on(&runtime, bounded).unwrap();
        producer.join().unwrap();
    }
}
