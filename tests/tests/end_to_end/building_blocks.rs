//! What a protocol on top of `ucp` builds on: triggers, timers, grants and the ids of senders.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucp::{Access, AtomicOperation, Error, Region, RemoteKey};
use ucx_tests::*;

on_every_transport!(handlers_learn_the_id_of_the_endpoint);
on_transports!(
    [tcp, tcp_copying],
    a_worker_can_grant_to_itself,
    a_guarded_region_takes_only_granted_puts,
    a_withdrawn_grant_stops_a_put_half_way,
);

#[test]
fn a_trigger_ends_its_request() {
    let worker = Setup::loopback().context(&[]).worker().unwrap();
    let (trigger, mut request) = worker.trigger().unwrap();
    assert!(!request.wait_until(Instant::now() + Duration::from_millis(5)));
    drop(trigger);
    assert!(request.test() && request.wait().is_ok());

    // Either half may go first, and neither leaves anything behind.
    let (trigger, request) = worker.trigger().unwrap();
    drop((request, trigger));
    let (trigger, mut request) = worker.trigger().unwrap();
    request.cancel();
    drop(trigger);
    assert_eq!(request.wait().unwrap_err().error, Error::Cancelled);
    assert_eq!(worker.counters().unwrap().pools.requests, 0);

    let (_trigger, request) = worker.trigger().unwrap();
    drop(worker);
    assert_eq!(wait(request).unwrap_err().error, Error::Cancelled);
}

#[test]
fn timers_are_called_in_order_and_end_a_sleep() {
    let worker = Setup::loopback().wakeful_context().worker().unwrap();
    let (start, calls) = (Instant::now(), Rc::new(RefCell::new(Vec::new())));
    let timer = |millis| {
        let (due, calls) = (start + Duration::from_millis(millis), Rc::clone(&calls));
        let handler = move || calls.borrow_mut().push((millis, Instant::now() >= due));
        worker.call_at(due, handler).unwrap()
    };
    let _timers = [0, 3_600_000, 30, 30, 10].map(timer);
    drop(timer(7_200_000));
    assert_eq!(Rc::strong_count(&calls), 6);
    while calls.borrow().len() < 4 {
        worker.sleep(Some(PATIENCE)).unwrap();
        assert!(start.elapsed() < PATIENCE, "no timer ended the sleep");
        worker.progress();
    }
    assert_eq!(*calls.borrow(), [0, 10, 30, 30].map(|millis| (millis, true)));
    drop(worker);
    assert_eq!(Rc::strong_count(&calls), 1);
}

#[test]
fn a_timer_on_one_thread_ends_a_wait_on_another() {
    let worker = Setup::loopback().wakeful_context().worker_builder().multi().unwrap();
    let (trigger, request) = worker.trigger().unwrap();
    std::thread::scope(|threads| {
        let waiter = threads.spawn(|| wait(request));
        let due = Instant::now() + Duration::from_millis(20);
        let _timer = worker.call_at(due, move || drop(trigger)).unwrap();
        assert!(waiter.join().unwrap().is_ok() && Instant::now() >= due);
    });
}

fn handlers_learn_the_id_of_the_endpoint(setup: Setup) {
    let (pair, ids) = (Pair::new(setup), Rc::new(RefCell::new(Vec::new())));
    let (messages, notices) = (Rc::clone(&ids), Rc::clone(&ids));
    pair.b().on_active_message(0, move |it| messages.borrow_mut().push(it.endpoint_id())).unwrap();
    pair.b().on_notice(move |it| notices.borrow_mut().push(it.endpoint_id())).unwrap();
    let region = pair.context.allocate(8, Access::WRITE).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    drop((pair.endpoint.am_send(0, &[], b""), pair.endpoint.put_notify(b"!", &key, 0, 0)));
    pair.until(|| ids.borrow().len() == 2);
    assert_eq!(ids.take(), [Ok(pair.back().id()), Ok(pair.back().id())]);
}

fn guarded(pair: &Pair, length: usize) -> (Region, RemoteKey) {
    let region = pair.context.allocate(length, Access::all()).unwrap();
    region.guard().unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    (region, key)
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn a_worker_can_grant_to_itself(setup: Setup) {
    let pair = Pair::new(setup);
    let (region, _) = guarded(&pair, 16);
    let endpoint = pair.b().connect(pair.b().address()).unwrap();
    let key = endpoint.unpack_key(region.packed_key()).unwrap();
    let _grant = endpoint.grant(&region, 0, 8).unwrap();
    for (offset, expected) in [(0, Ok(())), (8, Err(Error::AccessDenied))] {
        drop(endpoint.put(vec![1; 8], &key, offset));
        assert_eq!(pair.finish(endpoint.flush()).map(drop).map_err(Error::from), expected);
    }
    assert_eq!(contents(&region), [[1; 8], [0; 8]].concat());
}

fn a_guarded_region_takes_only_granted_puts(setup: Setup) {
    let pair = Pair::new(setup);
    let (region, key) = guarded(&pair, 24);
    let put = |offset, value| {
        drop(pair.endpoint.put(vec![value; 8], &key, offset));
        pair.finish(pair.endpoint.flush()).map(drop).map_err(Error::from)
    };
    let to_itself = pair.b().connect(pair.b().address()).unwrap();
    let _anothers = to_itself.grant(&region, 0, 24).unwrap();
    assert_eq!(put(8, 1), Err(Error::AccessDenied));

    let grant = pair.back().grant(&region, 8, 8).unwrap();
    assert_eq!(put(8, 2), Ok(()));
    assert!([0, 7, 9, 16].into_iter().all(|offset| put(offset, 3) == Err(Error::AccessDenied)));
    let get = pair.finish(pair.endpoint.get(vec![0; 8], &key, 8));
    let add = pair.finish(pair.endpoint.fetch_atomic(AtomicOperation::Add(1u64), &key, 8));
    assert_eq!(
        [get.unwrap_err().error, add.unwrap_err().error],
        [const { Error::AccessDenied }; 2]
    );
    for (mistake, phrase) in [
        (pair.back().grant(&region, 8, 1), "has a grant at offset 8"),
        (pair.back().grant(&region, 20, 5), "leave a region"),
        (pair.endpoint.grant(&region, 0, 1), "another context"),
    ] {
        assert!(mistake.unwrap_err().to_string().contains(phrase), "{phrase}");
    }

    drop(grant);
    assert_eq!(put(8, 4), Err(Error::AccessDenied));
    assert_eq!(contents(&region), [[0; 8], [2; 8], [0; 8]].concat());
}

/// The socket takes less than one of its frames at a time.
fn a_withdrawn_grant_stops_a_put_half_way(setup: Setup) {
    let (pair, length) = (Pair::with(setup, &[("TCP_SNDBUF", "64K")]), 32 << 20);
    let (region, key) = guarded(&pair, length);
    let grant = pair.back().grant(&region, 0, length).unwrap();
    drop(pair.endpoint.put(vec![1; length], &key, 0));
    let mut first = [0];
    pair.until(|| region.read(0, &mut first).is_ok() && first == [1]);
    drop(grant);
    let before = contents(&region);
    assert_eq!(before[length - 1], 0);
    assert_eq!(pair.finish(pair.endpoint.flush()).unwrap_err().error, Error::AccessDenied);
    assert!(contents(&region) == before);
}
