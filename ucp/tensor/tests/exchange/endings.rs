//! Deadlines, cancelling, aborts and deaths, and what becomes of the buffers.

use std::time::{Duration, Instant};

use ucp_tensor::{Error, Exchange, Peer, Tensor, Transfer};
use ucx_tests::{Child, Parent, Setup, assert_pattern, far_off, on_transports};

use crate::{Sides, builder, exchange, patterned, progress_until, wait};

on_transports!(
    [shm, tcp, named],
    a_late_put_never_lands_in_a_reused_buffer,
    a_disconnected_producer_writes_into_nothing_that_is_used,
    an_abort_ends_its_step_and_no_other,
    a_dead_producer_fails_its_transfers_and_nothing_else,
    what_a_pure_producer_has_sent_outlives_its_close,
);
on_transports!(
    [shm, tcp],
    deadlines_end_transfers_in_their_order,
    a_cancelled_request_leaves_the_offer,
    a_retry_gets_the_tensor_that_was_on_its_way,
    a_dead_consumer_fails_the_offer_that_it_had_matched,
    the_end_of_an_exchange_ends_both_sides_transfers,
    an_unreachable_peer_fails_its_requests,
    other_traffic_may_come_and_go_on_the_same_connection,
    a_forked_child_cannot_write_to_the_pool,
);
on_transports!(
    [tcp_copying],
    a_deadline_ends_an_offer_whose_consumer_does_not_read,
    an_offer_with_no_data_waits_its_turn,
    a_producers_close_has_a_time_limit,
);

const SIZE: usize = 4096;

/// A request whose buffer is granted to a producer that has the offer, but has not progressed.
fn overdue_request(sides: &Sides) -> (Transfer<Tensor>, Transfer<()>, *const u8) {
    let place = sides.pass("x", patterned(&sides.producer, 0, SIZE)).bytes().as_ptr();
    (
        sides.request(1, "x"),
        sides.producer.offer(1, "x", patterned(&sides.producer, 1, SIZE)),
        place,
    )
}

/// More tensors than a slab has room for, so that any free buffer is among them.
fn fill_pool(exchange: &Exchange) -> Vec<Tensor> {
    (0..200).map(|_| patterned(exchange, 7, SIZE)).collect()
}

fn a_late_put_never_lands_in_a_reused_buffer(setup: Setup) {
    let endings: [fn(&Sides, Transfer<Tensor>); 4] = [
        |_, request| drop(request),
        |_, mut request| {
            request.cancel();
            assert_eq!(request.wait().unwrap_err(), Error::Cancelled);
        },
        |_, request| {
            let error = request.with_deadline(Instant::now()).wait().unwrap_err();
            assert_eq!(error, Error::DeadlinePassed);
        },
        |sides, request| {
            assert!(!sides.consumer.abort_step(1).test());
            assert_eq!(request.wait().unwrap_err(), Error::Aborted { step: 1 });
        },
    ];
    for end in endings {
        let sides = Sides::new(setup);
        let (request, offer, place) = overdue_request(&sides);
        end(&sides, request);
        let tensors = fill_pool(&sides.consumer);

        // The producer reads the request before the cancellation, so the put does come.
        sides.finish(offer).unwrap();
        sides.until(|| sides.consumer.counters().unwrap().open_requests == 0);
        assert_eq!(sides.producer.counters().unwrap().puts, 2);
        tensors.iter().for_each(|tensor| assert_pattern(tensor.bytes(), 7));
        match sides.finish(sides.request(1, "x")) {
            Ok(late) => assert_pattern(late.bytes(), 1),
            Err(error) => assert_eq!(error, Error::Aborted { step: 1 }),
        }
        assert_eq!(patterned(&sides.consumer, 0, SIZE).bytes().as_ptr(), place);
    }
}

/// The producer cannot confirm, and over shared memory nothing stops its write.
fn a_disconnected_producer_writes_into_nothing_that_is_used(setup: Setup) {
    let sides = Sides::new(setup);
    let neighbour = patterned(&sides.consumer, 7, SIZE);
    let (request, offer, place) = overdue_request(&sides);
    sides.consumer.disconnect(&sides.peer).unwrap();
    assert_eq!(request.wait().unwrap_err(), Error::Disconnected);
    let tensors = fill_pool(&sides.consumer);
    sides.until(|| sides.producer.counters().unwrap().peers == 0);
    assert!(tensors.iter().all(|tensor| tensor.bytes().as_ptr() != place));
    tensors.iter().for_each(|tensor| assert_pattern(tensor.bytes(), 7));

    // The slab is released with its last tensor.
    drop((offer, tensors));
    let before = sides.consumer.pool().usage();
    drop(neighbour);
    let after = sides.consumer.pool().usage();
    assert!(after.used_bytes == 0 && after.registered_bytes < before.registered_bytes);
}

fn an_abort_ends_its_step_and_no_other(setup: Setup) {
    let (sides, aborted) = (Sides::new(setup), |step| Error::Aborted { step });
    sides.pass("x", patterned(&sides.producer, 0, SIZE));
    let [first, second, third] = [1, 2, 3].map(|step| sides.request(step, "x"));
    let unwanted = sides.producer.offer(2, "y", patterned(&sides.producer, 0, SIZE));

    let aborts = [sides.consumer.abort_step(1), sides.consumer.abort_step(1)];
    assert_eq!(first.wait().unwrap_err(), aborted(1));
    assert_eq!(sides.request(1, "z").wait().unwrap_err(), aborted(1));
    sides.consumer.worker().progress();
    assert!(!aborts.iter().any(Transfer::test));
    assert_eq!(sides.consumer.pool().usage().used_bytes, 3 * SIZE);
    aborts.into_iter().for_each(|abort| sides.finish(abort).unwrap());
    assert_eq!(sides.consumer.pool().usage().used_bytes, 2 * SIZE);

    sides.producer.abort_step(2).wait().unwrap();
    assert_eq!(unwanted.wait(), Err(aborted(2)));
    assert_eq!(sides.producer.offer(2, "z", Tensor::dead()).wait(), Err(aborted(2)));
    assert_eq!(sides.finish(second).unwrap_err(), aborted(2));
    assert_eq!(sides.finish(sides.request(2, "z")).unwrap_err(), aborted(2));
    assert_eq!(sides.producer.pool().usage().used_bytes, 0);

    sides.finish(sides.producer.offer(3, "x", patterned(&sides.producer, 3, SIZE))).unwrap();
    assert_pattern(sides.finish(third).unwrap().bytes(), 3);
    assert_eq!(sides.consumer.pool().usage().used_bytes, 0);
}

fn is_lost(error: &Error) -> bool {
    matches!(error, Error::Ucp(ucp::Error::ConnectionLost(_)))
}

fn a_dead_producer_fails_its_transfers_and_nothing_else(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let exchange = exchange(setup);
        parent.send(exchange.worker().address().as_bytes());
        wait(exchange.offer(0, "x", patterned(&exchange, 0, SIZE))).unwrap();
        parent.send(b"no more progress");
        parent.receive();
    });
    let sides = Sides::new(setup);
    sides.pass("x", patterned(&sides.producer, 0, SIZE));
    let doomed = sides.consumer.connect(&child.line.receive_address()).unwrap();
    let received = wait(sides.consumer.request(&doomed, 0, "x")).unwrap();
    sides.until(|| child.line.has_message());

    let [aborted, pending] = [1, 2].map(|step| sides.consumer.request(&doomed, step, "x"));
    let (bystander, mut abort) = (sides.request(2, "x"), sides.consumer.abort_step(1));
    assert!(!abort.wait_until(Instant::now() + Duration::from_millis(20)));
    assert_eq!(sides.consumer.pool().usage().used_bytes, 4 * SIZE);
    child.kill();
    wait(abort).unwrap();
    assert_eq!(sides.consumer.pool().usage().used_bytes, 2 * SIZE);
    assert_eq!(aborted.wait().unwrap_err(), Error::Aborted { step: 1 });
    let error = pending.wait().unwrap_err();
    assert!(is_lost(&error), "{error}");
    assert_eq!(sides.consumer.request(&doomed, 3, "x").wait().unwrap_err(), error);
    assert_eq!((doomed.status(), sides.peer.status()), (Err(error), Ok(())));

    sides.finish(sides.producer.offer(2, "x", patterned(&sides.producer, 2, SIZE))).unwrap();
    assert_pattern(sides.finish(bystander).unwrap().bytes(), 2);
    assert_pattern(received.bytes(), 0);
}

fn a_dead_consumer_fails_the_offer_that_it_had_matched(setup: Setup) {
    let mut child = Child::spawn(|parent: &mut Parent| {
        let exchange = exchange(setup);
        let peer: Peer = exchange.connect(&parent.receive_address()).unwrap();
        let _requests = ["matched", "waiting"].map(|name| exchange.request(&peer, 0, name));
        wait(exchange.request(&peer, 0, "marker")).unwrap();
        parent.send(b"no more progress");
        parent.receive();
    });
    let sides = Sides::new(setup);
    child.line.send(sides.producer.worker().address().as_bytes());
    wait(sides.producer.offer(0, "marker", Tensor::dead())).unwrap();
    sides.until(|| child.line.has_message());
    let matched = sides.producer.offer(0, "matched", patterned(&sides.producer, 0, SIZE));
    child.kill();
    let error = wait(matched).unwrap_err();
    assert!(is_lost(&error), "{error}");
    assert_pattern(sides.pass("waiting", patterned(&sides.producer, 1, SIZE)).bytes(), 1);
    let counters = sides.producer.counters().unwrap();
    assert_eq!((counters.peers, counters.waiting_requests, counters.waiting_offers), (1, 0, 0));
}

fn deadlines_end_transfers_in_their_order(setup: Setup) {
    let (sides, soon) = (Sides::new(setup), Instant::now() + Duration::from_millis(30));
    let patient = sides.request(0, "x").with_deadline(Instant::now());
    let patient = patient.with_deadline(far_off().unwrap());
    let hasty = sides.request(1, "x").with_deadline(soon);
    drop(sides.producer.offer(2, "x", patterned(&sides.producer, 0, SIZE)).with_deadline(soon));
    assert_eq!(hasty.wait().unwrap_err(), Error::DeadlinePassed);
    assert!(Instant::now() >= soon && !patient.test());
    sides.until(|| sides.producer.pool().usage().used_bytes == 0);
    sides.finish(sides.producer.offer(0, "x", Tensor::dead())).unwrap();
    assert!(sides.finish(patient).unwrap().is_dead());
}

fn a_deadline_ends_an_offer_whose_consumer_does_not_read(setup: Setup) {
    let (sides, size) = (Sides::new(setup), 48 << 20);
    let mut tensor = patterned(&sides.producer, 1, size);
    sides.pass("x", tensor.clone());
    let request = sides.request(1, "x");
    sides.settle();
    let mut offer = sides.producer.offer(1, "x", tensor.clone());
    offer.cancel();
    assert_eq!(offer.with_deadline(Instant::now()).wait(), Err(Error::DeadlinePassed));
    tensor.bytes_mut().unwrap().fill(0);
    assert_pattern(sides.finish(request).unwrap().bytes(), 1);
}

fn a_retry_gets_the_tensor_that_was_on_its_way(setup: Setup) {
    let sides = Sides::new(setup);
    let (request, offer, _) = overdue_request(&sides);
    drop(request);
    assert_pattern(sides.finish(sides.request(1, "x")).unwrap().bytes(), 1);
    sides.finish(offer).unwrap();
    sides.until(|| sides.consumer.counters().unwrap().open_requests == 0);
    assert_eq!(sides.consumer.pool().usage().used_bytes, 0);
}

fn a_cancelled_request_leaves_the_offer(setup: Setup) {
    let sides = Sides::new(setup);
    let mut offer = sides.producer.offer(0, "x", patterned(&sides.producer, 1, SIZE));
    // The request misses the cache, so the cancellation crosses the metadata.
    drop(sides.request(0, "x"));
    assert_pattern(sides.finish(sides.request(0, "x")).unwrap().bytes(), 1);
    sides.until(|| offer.test());
    offer.cancel();
    assert_eq!(offer.wait(), Ok(()));

    let mut offer = sides.producer.offer(0, "x", patterned(&sides.producer, 2, SIZE));
    offer.cancel();
    assert_eq!(offer.wait(), Err(Error::Cancelled));
    assert_pattern(sides.pass("x", patterned(&sides.producer, 3, SIZE)).bytes(), 3);
}

fn the_end_of_an_exchange_ends_both_sides_transfers(setup: Setup) {
    for is_orderly in [true, false] {
        let sides = Sides::new(setup);
        let (request, offer) =
            (sides.request(0, "x"), sides.producer.offer(0, "y", Tensor::dead()));
        sides.settle();
        let Sides { producer, consumer, peer } = sides;
        let own_peer = producer.connect(consumer.worker().address()).unwrap();
        let own_request = producer.request(&own_peer, 0, "z");
        if is_orderly {
            let mut close = std::pin::pin!(producer.close());
            let mut context = std::task::Context::from_waker(std::task::Waker::noop());
            let ready = std::task::Poll::Ready(Ok(()));
            progress_until(&[consumer.worker()], || close.as_mut().poll(&mut context) == ready);
        } else {
            drop(producer);
        }
        assert_eq!(offer.wait(), Err(Error::Closed));
        assert_eq!(own_request.wait().unwrap_err(), Error::Closed);
        match wait(request).unwrap_err() {
            Error::Refused(why) => assert_eq!(&*why, "the exchange is closed"),
            error => assert!(!is_orderly && is_lost(&error), "{error}"),
        }
        progress_until(&[consumer.worker()], || peer.status().is_err());
        assert_eq!(consumer.counters().unwrap().waiting_requests, 0);
    }
}

fn an_unreachable_peer_fails_its_requests(setup: Setup) {
    let consumer = exchange(setup);
    let listener = consumer.worker().listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let peer = consumer.dial(listener.local_address()).unwrap();
    let request = consumer.request(&peer, 0, "x");
    listener.next_blocking(far_off()).unwrap().reject("not today");
    let error = wait(request).unwrap_err().to_string();
    assert!(error.contains("not today"), "{error}");
}

fn what_a_pure_producer_has_sent_outlives_its_close(setup: Setup) {
    let mut child = Child::spawn(|parent| {
        let exchange = exchange(setup);
        let listener = exchange.worker().listen("127.0.0.1:0".parse().unwrap()).unwrap();
        parent.send(exchange.worker().address().as_bytes());
        parent.send(listener.local_address().to_string().as_bytes());
        if setup.transport == "tcp" {
            exchange.accept(listener.next_blocking(far_off()).unwrap()).unwrap();
            wait(exchange.offer(0, "dialled", Tensor::dead())).unwrap();
        }
        wait(exchange.offer(0, "x", patterned(&exchange, 1, SIZE))).unwrap();
        wait(exchange.offer_error(0, "y", 7, "no")).unwrap();
        exchange.close_blocking(far_off()).unwrap();
    });
    let consumer = exchange(setup);
    let peer = consumer.connect(&child.line.receive_address()).unwrap();
    let listener = child.line.receive_text().parse().unwrap();
    if setup.transport == "tcp" {
        assert!(
            wait(consumer.request(&consumer.dial(listener).unwrap(), 0, "dialled"))
                .unwrap()
                .is_dead()
        );
    }
    let [tensor, error] = ["x", "y"].map(|name| consumer.request(&peer, 0, name));
    progress_until(&[consumer.worker()], || peer.status().is_err());
    assert_pattern(tensor.wait().unwrap().bytes(), 1);
    assert!(matches!(error.wait(), Err(Error::Offered { code: 7, .. })));
    child.join();
}

fn other_traffic_may_come_and_go_on_the_same_connection(setup: Setup) {
    let sides = Sides::new(setup);
    let request = sides.request(0, "x");
    sides.settle();
    let own = sides.producer.worker().connect(sides.consumer.worker().address()).unwrap();
    assert_eq!(sides.producer.worker().counters().unwrap().endpoints.len(), 1);
    let mut close = own.close();
    sides.until(|| close.test());
    sides.finish(sides.producer.offer(0, "x", patterned(&sides.producer, 1, SIZE))).unwrap();
    assert_pattern(sides.finish(request).unwrap().bytes(), 1);

    // The connection is still watched.
    sides.consumer.disconnect(&sides.peer).unwrap();
    sides.until(|| sides.producer.counters().unwrap().peers == 0);
}

fn a_forked_child_cannot_write_to_the_pool(setup: Setup) {
    Child::spawn(|_| {
        let exchange = exchange(setup);
        let (mut tensor, forked, mut status) =
            (patterned(&exchange, 1, SIZE), Some(ucp::Error::Forked.into()), 0);
        // SAFETY: The child only calls the library, which expects that, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let errors = [tensor.bytes_mut().err(), exchange.pool().scalar(1u8).err()];
                libc::_exit(errors.iter().any(|error| *error != forked).into());
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
    })
    .join();
}

/// Leaves a put under way that is larger than the sockets hold, with a request for "y" behind it.
fn clogged(sides: &Sides) -> [Transfer<Tensor>; 2] {
    let tensor = patterned(&sides.producer, 1, 48 << 20);
    sides.pass("x", tensor.clone());
    let requests = ["x", "y"].map(|name| sides.request(1, name));
    sides.settle();
    assert!(!sides.producer.offer(1, "x", tensor).test());
    requests
}

fn an_offer_with_no_data_waits_its_turn(setup: Setup) {
    let sides = Sides::new(setup);
    let [_large, dead] = clogged(&sides);
    let offer = sides.producer.offer(1, "y", Tensor::dead());
    assert!(!offer.test());
    sides.finish(offer).unwrap();
    assert!(sides.finish(dead).unwrap().is_dead());
}

fn a_producers_close_has_a_time_limit(setup: Setup) {
    let producer = builder(&setup.context(&[("CLOSE_TIMEOUT", "50ms")])).build().unwrap();
    let consumer = exchange(setup);
    let peer = consumer.connect(producer.worker().address()).unwrap();
    let sides = Sides { producer, consumer, peer };
    let _requests = clogged(&sides);
    assert_eq!(sides.producer.close_blocking(far_off()), Err(ucp::Error::CloseTimedOut.into()));
}
