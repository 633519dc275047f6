//! Bad input from the program, and the limits.

use ucp_tensor::{ElementType, Error, Exchange, MAX_NAME, MAX_REQUESTS, Tensor};
use ucx_tests::{Setup, assert_pattern, config, on_transports};

use crate::{Sides, builder, exchange, patterned};

on_transports!(
    [shm, tcp],
    a_duplicate_key_fails_the_later_transfer,
    a_name_has_a_limit,
    what_the_consumer_cannot_hold_fails_alone,
    slabs_that_take_over_a_slot_get_new_keys,
);

fn a_duplicate_key_fails_the_later_transfer(setup: Setup) {
    let (sides, duplicate) = (Sides::new(setup), Error::Duplicate { step: 1, name: "x".into() });
    let offer = |seed| sides.producer.offer(1, "x", patterned(&sides.producer, seed, 100));
    let first = offer(1);
    assert_eq!(offer(2).wait(), Err(duplicate.clone()));
    assert_pattern(sides.finish(sides.request(1, "x")).unwrap().bytes(), 1);
    sides.finish(first).unwrap();

    let first = sides.request(1, "x");
    assert_eq!(sides.finish(sides.request(1, "x")).unwrap_err(), duplicate);
    sides.finish(offer(3)).unwrap();
    assert_pattern(sides.finish(first).unwrap().bytes(), 3);
}

fn a_name_has_a_limit(setup: Setup) {
    let (sides, long) = (Sides::new(setup), "n".repeat(MAX_NAME + 1));
    let error = Error::NameTooLong { length: MAX_NAME + 1 };
    assert_eq!(sides.producer.offer(0, &long, Tensor::dead()).wait(), Err(error.clone()));
    assert_eq!(sides.request(0, &long).wait().unwrap_err(), error);
    for name in [&long[1..], ""] {
        assert_pattern(sides.pass(name, patterned(&sides.producer, 1, 10)).bytes(), 1);
    }
}

fn what_the_consumer_cannot_hold_fails_alone(setup: Setup) {
    let sides = Sides::with(setup, |it| it.max_tensor_bytes(1 << 20).max_pool_bytes(1 << 20));
    let offer = |name, size| sides.producer.offer(0, name, patterned(&sides.producer, 1, size));
    let _offers = [offer("huge", (1 << 20) + 1), offer("a", 1 << 20), offer("b", 1000)];
    let [huge, a, b] = ["huge", "a", "b"].map(|name| sides.request(0, name));
    let limit = 1 << 20;
    assert_eq!(sides.finish(huge).unwrap_err(), Error::TooLarge { length: limit + 1, limit });
    let full = Error::PoolExhausted { length: 1000, used: limit, limit };
    assert_eq!(sides.finish(b).unwrap_err(), full);
    assert_pattern(sides.finish(a).unwrap().bytes(), 1);
    // The offer has stayed, and now there is room.
    assert_eq!(sides.finish(sides.request(0, "b")).unwrap().shape(), [1000]);
}

fn slabs_that_take_over_a_slot_get_new_keys(setup: Setup) {
    let sides = Sides::new(setup);
    for seed in 0..3 {
        assert_pattern(sides.pass("x", patterned(&sides.producer, seed, 100)).bytes(), seed);
        sides.consumer.pool().trim();
        let usage = sides.consumer.pool().usage();
        assert_eq!((usage.registered_bytes, usage.registrations), (0, seed + 1));
    }
}

#[test]
fn a_bad_shape_makes_no_tensor() {
    let exchange = exchange(Setup::loopback());
    let (pool, half) = (exchange.pool(), 1 << (usize::BITS / 2));
    for (made, phrase) in [
        (pool.tensor(&[2, 3], &[0f32; 5]), "shape [2, 3] of f32 takes 24 bytes, but there are 20"),
        (pool.tensor::<u8>(&[], &[]), "takes 1 bytes, but there are 0"),
        (pool.zeros(ElementType::U8, &[half, half]), "overflows"),
        (pool.zeros(ElementType::U8, &[0, half, half]), "overflows"),
        (pool.zeros(ElementType::F64, &[usize::MAX / 9]), "overflows"),
        (pool.zeros(ElementType::U8, &[1; 33]), "33 dimensions is above the limit of 32"),
        (pool.zeros(ElementType::U8, &[(1 << 30) + 1]), "above max_tensor_bytes"),
    ] {
        let error = made.unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
    }
    assert_eq!(pool.usage().registrations, 0);
}

#[test]
fn more_than_the_host_has_is_an_error() {
    for setup in [Setup::shm(), Setup::tcp()] {
        let builder = builder(&setup.context(&[])).max_tensor_bytes(usize::MAX);
        let exchange = builder.max_pool_bytes(usize::MAX).build().unwrap();
        let made = exchange.pool().zeros(ElementType::U8, &[isize::MAX as usize]);
        assert!(matches!(made, Err(Error::Ucp(_))), "{made:?}");
    }
}

#[test]
fn requests_to_one_peer_have_a_limit() {
    let sides = Sides::new(Setup::shm());
    let mut requests: Vec<_> = (0..MAX_REQUESTS as u64).map(|it| sides.request(it, "x")).collect();
    assert_eq!(sides.request(0, "y").wait().unwrap_err(), Error::TooManyRequests);
    requests.pop();
    sides.until(|| sides.consumer.counters().unwrap().open_requests < MAX_REQUESTS);
    sides.settle();
    assert!(!requests.iter().any(|request| request.test()));
}

#[test]
fn a_foreign_peer_and_a_missing_feature_are_errors() {
    let sides = Sides::new(Setup::shm());
    assert_eq!(
        sides.producer.request(&sides.peer, 0, "x").wait().unwrap_err(),
        Error::Disconnected
    );
    let context = ucp::Context::builder().config(config(&[])).features(ucp::Features::AM);
    let error = Exchange::new(&context.build().unwrap()).unwrap_err();
    assert_eq!(error, Error::Ucp(ucp::Error::FeatureMissing(ucp::Features::RMA)));
}

#[test]
fn a_handler_may_post_but_not_wait() {
    let exchange = std::sync::Arc::new(exchange(Setup::loopback()));
    let (inner, peer) = (exchange.clone(), exchange.connect(exchange.worker().address()).unwrap());
    let handler = move || {
        let error = inner.offer(0, "y", Tensor::dead()).wait().unwrap_err();
        assert_eq!(error, Error::Ucp(ucp::Error::Reentered));
        drop(inner.offer(0, "x", Tensor::dead()));
    };
    let _timer = exchange.worker().call_at(std::time::Instant::now(), handler).unwrap();
    assert!(crate::wait(exchange.request(&peer, 0, "x")).unwrap().is_dead());
}
