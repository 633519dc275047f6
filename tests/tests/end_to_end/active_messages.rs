//! Active messages on every transport, and what their handlers may do.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use ucp::{Error, Request};
use ucx_tests::*;

on_every_transport!(
    every_size_arrives_in_order,
    rendezvous_data_can_be_declined,
    data_that_nobody_takes_is_counted_and_fails_its_send,
    only_the_size_and_the_threshold_decide_whether_data_comes_with_its_message,
    an_oversized_header_is_refused,
    a_handler_can_reply,
    a_handler_can_abort_its_own_connection,
    a_handler_cannot_wait,
    data_can_be_kept_beyond_the_handler,
    a_change_takes_effect_even_if_its_handler_then_panics,
    a_handler_can_replace_itself,
    a_handlers_panic_loses_no_other_message,
);

type Inbox = Rc<RefCell<Vec<(Vec<u8>, Request<Vec<u8>, usize>)>>>;

/// Receives every message with id 1.
fn collect(pair: &Pair) -> Inbox {
    let inbox = Inbox::default();
    let shared = Rc::clone(&inbox);
    let handler = move |message: ucp::ActiveMessage<'_>| {
        let (header, buffer) = (message.header().to_vec(), vec![0; message.len()]);
        shared.borrow_mut().push((header, message.receive(buffer)));
    };
    pair.b().on_active_message(1, handler).unwrap();
    inbox
}

fn every_size_arrives_in_order(setup: Setup) {
    let pair = Pair::new(setup);
    let inbox = collect(&pair);
    for header_size in [0, 5, 40_000] {
        let sizes = pair.sizes();
        let send = |(seed, &size)| {
            pair.endpoint.am_send(1, &pattern(seed + 1, header_size), pattern(seed, size))
        };
        let sends: Vec<_> = (0..).zip(&sizes).map(send).collect();
        pair.until(|| inbox.borrow().len() == sizes.len());
        for ((seed, size), (header, receive)) in (0..).zip(sizes).zip(inbox.take()) {
            let received = pair.finish(receive).unwrap();
            assert_eq!((header.len(), received.info), (header_size, size));
            assert_pattern(&header, seed + 1);
            assert_pattern(&received.buffer, seed);
        }
        sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
    }
}

fn rendezvous_data_can_be_declined(setup: Setup) {
    let pair = Pair::new(setup);
    let seen = Rc::new(RefCell::new(Vec::new()));
    let shared = Rc::clone(&seen);
    let handler = move |message: ucp::ActiveMessage<'_>| {
        shared.borrow_mut().push((message.len(), message.data().is_some()));
        message.discard();
    };
    pair.b().on_active_message(1, handler).unwrap();
    for size in [10, 4 << 20] {
        pair.finish(pair.endpoint.am_send(1, b"h", vec![0; size])).unwrap();
    }
    assert_eq!(*seen.borrow(), [(10, true), (4 << 20, false)]);
}

fn data_that_nobody_takes_is_counted_and_fails_its_send(setup: Setup) {
    let pair = Pair::new(setup);
    pair.b().on_active_message(1, |_| {}).unwrap();
    drop(pair.endpoint.am_send(2, &[], b"small"));
    for id in [1, 2] {
        let failure = pair.finish(pair.endpoint.am_send(id, &[], vec![0; 4 << 20])).unwrap_err();
        assert_eq!(failure.error.status(), ucp::Status::Rejected);
    }
    assert_eq!(pair.b().counters().unwrap().dropped_messages, 3);
}

fn only_the_size_and_the_threshold_decide_whether_data_comes_with_its_message(setup: Setup) {
    for (threshold, most) in [("auto", 64 << 10), ("0", 8 << 10), ("100K", (100 << 10) - 1)] {
        let pair = Pair::with(setup, &[("RNDV_THRESH", threshold)]);
        let has_data = Rc::new(Cell::new(None));
        let shared = Rc::clone(&has_data);
        let handler = move |message: ucp::ActiveMessage<'_>| {
            shared.set(Some(message.data().is_some()));
            message.discard();
        };
        pair.b().on_active_message(1, handler).unwrap();
        for size in [most / 2, most, most + 1, 4 * most + (64 << 10)] {
            pair.finish(pair.endpoint.am_send(1, b"header", vec![0; size])).unwrap();
            pair.until(|| has_data.get().is_some());
            assert_eq!(has_data.take(), Some(size <= most), "{size} bytes with {threshold}");
        }
    }
}

fn an_oversized_header_is_refused(setup: Setup) {
    let pair = Pair::new(setup);
    let (inbox, limit) = (collect(&pair), 1 << 20);
    let failure = pair.endpoint.am_send(1, &vec![0; limit + 1], b"").wait().unwrap_err();
    assert_eq!(failure.error, Error::HeaderTooLong { length: limit + 1, limit });

    pair.finish(pair.endpoint.am_send(1, &pattern(1, limit), b"")).unwrap();
    pair.until(|| !inbox.borrow().is_empty());
    assert!(inbox.borrow()[0].0 == pattern(1, limit));
}

fn a_handler_can_reply(setup: Setup) {
    let pair = Pair::new(setup);
    let echo = |message: ucp::ActiveMessage<'_>| {
        drop(message.reply_endpoint().unwrap().tag_send(message.data().unwrap().to_vec(), 9));
    };
    pair.b().on_active_message(2, echo).unwrap();
    (0..100).for_each(|seed| drop(pair.endpoint.am_send(2, &[], pattern(seed, 100))));
    for seed in 0..100 {
        assert_pattern(&pair.finish(pair.a.tag_receive(vec![0; 100], 9)).unwrap().buffer, seed);
    }
}

fn a_handler_can_abort_its_own_connection(setup: Setup) {
    let pair = Pair::new(setup);
    let calls = Rc::new(Cell::new(0));
    let shared = Rc::clone(&calls);
    let handler = move |message: ucp::ActiveMessage<'_>| {
        message.reply_endpoint().unwrap().abort();
        // The transport's memory is still there.
        assert_pattern(message.data().unwrap(), 1);
        shared.set(shared.get() + 1);
    };
    pair.b().on_active_message(1, handler).unwrap();
    (0..5).for_each(|_| drop(pair.endpoint.am_send(1, &[], pattern(1, 1000))));
    pair.until(|| pair.endpoint.status().is_err());
    assert_eq!(calls.get(), 1);
    assert!(matches!(pair.endpoint.status(), Err(Error::ConnectionLost(_))));
}

fn a_handler_cannot_wait(setup: Setup) {
    let pair = Rc::new(Pair::new(setup));
    let results = Rc::new(RefCell::new(None));
    let (weak, shared) = (Rc::downgrade(&pair), Rc::clone(&results));
    let handler = move |_: ucp::ActiveMessage<'_>| {
        let pair = weak.upgrade().unwrap();
        let blocked = pair.b().tag_receive_blocking(&mut [], 1, None).unwrap_err();
        let waited = pair.b().tag_receive(vec![], 1).wait().unwrap_err().error;
        *shared.borrow_mut() = Some((pair.b().progress(), blocked, waited));
    };
    pair.b().on_active_message(1, handler).unwrap();
    (0..2).for_each(|_| drop(pair.endpoint.am_send(1, &[], b"")));
    pair.until(|| results.borrow().is_some());
    assert_eq!(results.take(), Some((0, Error::Reentered, Error::Reentered)));
}

fn a_handlers_panic_loses_no_other_message(setup: Setup) {
    let pair = Pair::new(setup);
    let inbox = collect(&pair);
    pair.b().on_active_message(2, |_| std::panic::resume_unwind(Box::new(42))).unwrap();
    [1, 2, 1].into_iter().for_each(|id| drop(pair.endpoint.am_send(id, &[], b"x")));

    let panic = catch_unwind(AssertUnwindSafe(|| pair.until(|| false))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&42));
    pair.until(|| inbox.borrow().len() == 2);
}

fn a_change_takes_effect_even_if_its_handler_then_panics(setup: Setup) {
    let (pair, calls) = (Rc::new(Pair::new(setup)), Rc::new(RefCell::new(0)));
    let (weak, shared) = (Rc::downgrade(&pair), Rc::clone(&calls));
    let first = move |_: ucp::ActiveMessage<'_>| {
        let later = Rc::clone(&shared);
        weak.upgrade()
            .unwrap()
            .b()
            .on_active_message(2, move |_| *later.borrow_mut() += 1)
            .unwrap();
        std::panic::resume_unwind(Box::new(42))
    };
    pair.b().on_active_message(1, first).unwrap();
    [3, 1, 2, 2].into_iter().for_each(|id| drop(pair.endpoint.am_send(id, &[], b"x")));

    catch_unwind(AssertUnwindSafe(|| pair.until(|| false))).unwrap_err();
    pair.until(|| *calls.borrow() == 2);
}

fn a_handler_can_replace_itself(setup: Setup) {
    let pair = Rc::new(Pair::new(setup));
    let calls = Rc::new(RefCell::new(Vec::new()));
    let (weak, shared) = (Rc::downgrade(&pair), Rc::clone(&calls));
    let first = move |_: ucp::ActiveMessage<'_>| {
        let later = Rc::clone(&shared);
        let second = move |_: ucp::ActiveMessage<'_>| later.borrow_mut().push("second");
        weak.upgrade().unwrap().b().on_active_message(1, second).unwrap();
        shared.borrow_mut().push("first");
    };
    pair.b().on_active_message(1, first).unwrap();
    (0..3).for_each(|_| drop(pair.endpoint.am_send(1, &[], b"")));
    pair.until(|| calls.borrow().len() == 3);
    assert_eq!(*calls.borrow(), ["first", "second", "second"]);
}

fn data_can_be_kept_beyond_the_handler(setup: Setup) {
    let pair = Pair::new(setup);
    let kept = Rc::new(RefCell::new(Vec::new()));
    let shared = Rc::clone(&kept);
    pair.b()
        .on_active_message(1, move |message| shared.borrow_mut().push(message.keep().unwrap()))
        .unwrap();
    let sizes = pair.sizes();
    let send = |(seed, &size)| pair.endpoint.am_send(1, b"header", pattern(seed, size));
    let sends: Vec<_> = (0..).zip(&sizes).map(send).collect();
    pair.until(|| kept.borrow().len() == sizes.len());

    for ((seed, size), message) in (0..).zip(sizes).zip(kept.take()) {
        assert_eq!(message.info().length, size);
        message.data().into_iter().for_each(|data| assert_pattern(data, seed));
        assert_pattern(&pair.finish(message.receive(vec![0; size])).unwrap().buffer, seed);
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}
