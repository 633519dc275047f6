//! A receive that is dropped, or passes its deadline, loses nothing and reorders nothing.

use std::time::{Duration, Instant};

use ucp::{Access, Error, Gathered, Request, Status, TagFilter};
use ucx_tests::*;

on_every_transport!(
    receives_that_are_dropped_at_any_moment_lose_no_message,
    dropped_messages_return_to_their_order_of_arrival,
    a_message_that_was_cut_short_fails_the_next_receive,
    stream_receives_that_are_dropped_at_any_moment_lose_no_byte,
    stream_receives_may_be_dropped_in_any_order,
    a_receive_of_any_shape_gives_its_data_back,
    a_send_can_be_withdrawn_by_dropping_it,
);
on_transports!(
    [shm, shm_and_cma, tcp, encrypted],
    a_send_keeps_its_deadline_while_its_receiver_stands_still,
);
on_transports!(
    [shm, tcp],
    a_receive_keeps_its_deadline_while_its_sender_stands_still,
    a_receive_outlives_the_withdrawn_message_of_a_dropped_one,
    a_select_loop_gets_every_synchronous_send,
);

const LARGE: usize = 2 << 20;

fn soon() -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(50))
}

/// Progresses at random, and then returns the request if it has ended and chance will not drop it.
fn survivor<B: Send, T>(pair: &Pair, mut request: Request<B, T>) -> Option<Request<B, T>> {
    for _ in 0..fastrand::usize(..4) {
        [&pair.a, pair.b()][fastrand::usize(..2)].progress();
    }
    (fastrand::bool() && request.test()).then_some(request)
}

fn receives_that_are_dropped_at_any_moment_lose_no_message(setup: Setup) {
    let pair = Pair::new(setup);
    let sizes = [0, 8, 3000, 40_000, 300_000].repeat(8);
    let send = |(seed, &size)| match seed % 3 {
        0 => pair.endpoint.tag_send_sync(pattern(seed, size), seed),
        _ => pair.endpoint.tag_send(pattern(seed, size), seed),
    };
    let sends: Vec<_> = (0..).zip(&sizes).map(send).collect();
    let (mut seed, deadline) = (0, far_off().unwrap());
    while let Some(&size) = sizes.get(seed as usize) {
        assert!(Instant::now() < deadline, "message {seed} is lost");
        let buffer = Gathered(vec![vec![0; fastrand::usize(..2) * 100], vec![0; 300_000]]);
        if let Some(receive) = survivor(&pair, pair.b().tag_receive(buffer, TagFilter::ANY)) {
            let received = receive.wait().unwrap();
            assert_eq!((received.info.tag, received.info.length), (seed, size));
            assert_pattern(&received.buffer.0.concat()[..size], seed);
            seed += 1;
        }
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
    pair.settle();
    let pools = pair.b().counters().unwrap().pools;
    assert_eq!((pools.requests, pools.unexpected_messages, pools.unexpected_bytes), (0, 0, 0));
}

fn dropped_messages_return_to_their_order_of_arrival(setup: Setup) {
    let pair = Pair::new(setup);
    for tags in [[0, 1, 2, 3], [5, 3, 1, 4], [4, 5, 0, 2]] {
        let mut receives = Vec::from(tags.map(|tag| pair.b().tag_receive(vec![0], tag)));
        (0..6).for_each(|tag| drop(pair.endpoint.tag_send([tag as u8], tag)));
        pair.settle();
        fastrand::shuffle(&mut receives);
        drop(receives);
        for tag in 0..6 {
            let received = pair.finish(pair.b().tag_receive(vec![9], TagFilter::ANY)).unwrap();
            assert_eq!((received.info.tag, received.buffer), (tag, vec![tag as u8]));
        }
    }
}

fn a_message_that_was_cut_short_fails_the_next_receive(setup: Setup) {
    let pair = Pair::new(setup);
    [&b"long"[..], b"next"].into_iter().for_each(|bytes| drop(pair.endpoint.tag_send(bytes, 1)));
    pair.settle();
    drop(pair.b().tag_receive(vec![0; 2], 1));
    let receive = || pair.finish(pair.b().tag_receive(vec![0; 4], 1));
    assert_eq!(receive().unwrap_err().error.status(), Status::Truncated);
    assert_eq!(receive().unwrap().buffer, b"next");
}

fn a_receive_of_any_shape_gives_its_data_back(setup: Setup) {
    let pair = Pair::new(setup);
    for (shape, size) in Shape::ALL.into_iter().flat_map(|shape| [(shape, 100), (shape, 300_000)]) {
        let sends = (
            pair.endpoint.tag_send(pattern(1, size), 1),
            pair.endpoint.stream_send(pattern(2, size)),
        );
        let receives = (
            pair.b().tag_receive(shape.room(size), 1),
            pair.back().stream_receive_all(shape.room(size)),
        );
        pair.finish(sends.0).and(pair.finish(sends.1)).unwrap();
        pair.settle();
        drop(receives);
        assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; size], 1)).unwrap().buffer, 1);
        assert_pattern(
            &pair.finish(pair.back().stream_receive_all(vec![0; size])).unwrap().buffer,
            2,
        );
    }
}

fn stream_receives_that_are_dropped_at_any_moment_lose_no_byte(setup: Setup) {
    let (pair, bytes) = (Pair::new(setup), pattern(1, 300_000));
    let back = pair.back();
    bytes.chunks(7001).for_each(|chunk| drop(pair.endpoint.stream_send(chunk.to_vec())));
    let (mut received, deadline) = (Vec::new(), far_off().unwrap());
    while let left @ 1.. = bytes.len() - received.len() {
        assert!(Instant::now() < deadline, "{left} bytes are lost");
        let buffer = vec![0; fastrand::usize(1..=left.min(20_000))];
        let receive = if fastrand::bool() {
            back.stream_receive(buffer)
        } else {
            back.stream_receive_all(buffer)
        };
        if let Some(done) = survivor(&pair, receive).map(|receive| receive.wait().unwrap()) {
            received.extend(&done.buffer[..done.info]);
        }
    }
    assert_pattern(&received, 1);
}

fn stream_receives_may_be_dropped_in_any_order(setup: Setup) {
    let pair = Pair::new(setup);
    for seed in 0..20 {
        let mut receives: Vec<_> =
            (0..5).map(|_| pair.back().stream_receive_all(vec![0; 10])).collect();
        drop(pair.endpoint.stream_send(pattern(seed, 35)));
        pair.settle();
        // Those that wait are dropped first, or in their turn.
        receives.truncate(4);
        if seed % 2 == 0 {
            receives.pop();
            fastrand::shuffle(&mut receives);
        }
        drop(receives);
        assert_pattern(
            &pair.finish(pair.back().stream_receive_all(vec![0; 35])).unwrap().buffer,
            seed,
        );
    }
}

fn a_send_can_be_withdrawn_by_dropping_it(setup: Setup) {
    let pair = Pair::new(setup);
    let send = pair.endpoint.tag_send(vec![0; LARGE], 1).cancel_on_drop();
    pair.settle();
    assert!(pair.b().tag_probe(1).unwrap().is_some());
    drop(send);
    pair.until(|| pair.b().tag_probe(1).unwrap().is_none());
}

fn a_receive_keeps_its_deadline_while_its_sender_stands_still(setup: Setup) {
    for settings in [[("RNDV_THRESH", "auto")], [("RNDV_THRESH", "inf")]] {
        let (pair, size) = (Pair::with(setup, &settings), 32 << 20);
        let send = pair.endpoint.tag_send(pattern(1, size), 1);
        drop(pair.endpoint.tag_send(b"next", 1));
        for _ in 0..3 {
            let result = pair.b().tag_receive_blocking(&mut vec![0; size], 1, soon());
            assert_eq!(result, Err(Error::DeadlinePassed));
            assert_eq!(pair.b().try_tag_receive(&mut [0; 4], 1), Ok(None));
        }
        assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; size], 1)).unwrap().buffer, 1);
        assert_eq!(pair.finish(pair.b().tag_receive(vec![0; 4], 1)).unwrap().buffer, b"next");
        pair.finish(send).unwrap();
    }
}

fn a_send_keeps_its_deadline_while_its_receiver_stands_still(setup: Setup) {
    let size = 32 << 20;
    let overdue = |seed, send: &dyn Fn(&[u8]) -> ucp::Result<()>| {
        let mut bytes = pattern(seed, size);
        let result = send(&bytes);
        bytes.fill(0);
        std::hint::black_box(bytes);
        result
    };
    let pair = Pair::new(setup);
    let result = overdue(1, &|bytes| pair.endpoint.tag_send_blocking(bytes, 1, soon()));
    assert_eq!(result, Err(Error::DeadlinePassed));

    let result = overdue(2, &|bytes| pair.endpoint.stream_send_blocking(bytes, soon()));
    assert_eq!(result, Err(Error::StillSending));
    assert_pattern(&pair.finish(pair.back().stream_receive_all(vec![0; size])).unwrap().buffer, 2);
    assert_eq!(pair.b().tag_probe(1), Ok(None));

    // A handler acts on the header, so that message must not be sent again.
    let result = overdue(5, &|bytes| pair.endpoint.am_send_blocking(1, b"header", bytes, soon()));
    assert_eq!(result, Err(Error::StillSending));
    let (sender, kept) = std::sync::mpsc::channel();
    pair.b().on_active_message(1, move |it| sender.send(it.keep().unwrap()).unwrap()).unwrap();
    pair.settle();
    assert_pattern(
        &pair.finish(kept.try_recv().unwrap().receive(vec![0; size])).unwrap().buffer,
        5,
    );

    // The receiver asks for the data, and then stops.
    let receiver = pair.context.worker().map(std::rc::Rc::new).unwrap();
    let (endpoint, back) = joined(&pair.a, &receiver);
    let receive = receiver.tag_receive(vec![0; size], 1);
    let stopping = std::rc::Rc::clone(&receiver);
    pair.a.on_active_message(0, move |_| progress_until(&[], || stopping.progress() > 0)).unwrap();
    idle(&[&pair.a, &receiver]);
    back.am_send_blocking(0, &[], &[], far_off()).unwrap();
    let result = overdue(3, &|bytes| endpoint.tag_send_blocking(bytes, 1, soon()));
    assert_eq!(result, Err(Error::StillSending));
    assert_pattern(&finish(&[&pair.a, &receiver], receive).unwrap().buffer, 3);

    let region = pair.context.register(vec![0; size].into(), Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    let result = overdue(4, &|bytes| pair.endpoint.put_blocking(bytes, &key, 0, soon()));
    assert!(matches!(result, Ok(()) | Err(Error::StillSending)), "{result:?}");
    pair.finish(pair.endpoint.flush()).unwrap();
    assert_pattern(&pair.finish(pair.endpoint.get(vec![0; size], &key, 0)).unwrap().buffer, 4);
}

fn a_receive_outlives_the_withdrawn_message_of_a_dropped_one(setup: Setup) {
    let pair = Pair::new(setup);
    let mut send = pair.endpoint.tag_send(vec![0; LARGE], 1);
    pair.settle();
    drop(pair.b().tag_receive(vec![0; LARGE], 1));
    let heir = pair.b().tag_receive(vec![0; 4], 1);
    send.cancel();
    drop(pair.endpoint.tag_send(b"next", 1));
    assert_eq!(pair.finish(heir).unwrap().buffer, b"next");
}

#[test]
fn a_get_keeps_its_deadline_while_its_owner_stands_still() {
    let pair = Pair::new(Setup::tcp());
    let region = pair.context.register(pattern(1, LARGE).into(), Access::READ).unwrap();
    let (key, mut buffer) =
        (pair.endpoint.unpack_key(region.packed_key()).unwrap(), vec![0; LARGE]);
    assert_eq!(
        pair.endpoint.get_blocking(&mut buffer, &key, 0, soon()),
        Err(Error::DeadlinePassed)
    );
    assert_pattern(&pair.finish(pair.endpoint.get(vec![0; LARGE], &key, 0)).unwrap().buffer, 1);
    assert!(buffer.iter().all(|&byte| byte == 0));
}

fn a_select_loop_gets_every_synchronous_send(setup: Setup) {
    let workers = [(); 2].map(|()| setup.wakeful_context().worker_builder().multi().unwrap());
    let (endpoint, count) =
        (workers[0].connect(workers[1].address()).unwrap(), repeats(2000).into());
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    workers.iter().for_each(|worker| drop(runtime.spawn(ucp::tokio::drive(worker).unwrap())));
    let sender = runtime.spawn(async move {
        for number in 0..count {
            endpoint.tag_send_sync(u64::to_le_bytes(number), 1).await.unwrap();
        }
    });
    let receiver = async {
        let mut number = 0;
        while number < count {
            tokio::select! {
                received = workers[1].tag_receive(Box::new([0; 8]), 1) => {
                    assert_eq!(u64::from_le_bytes(*received.unwrap().buffer), number);
                    number += 1;
                }
                () = tokio::task::yield_now() => {}
            }
        }
        sender.await.unwrap();
    };
    runtime.block_on(async { tokio::time::timeout(10 * PATIENCE, receiver).await.unwrap() });
}
