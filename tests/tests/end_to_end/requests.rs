//! The forms of an operation, and what dropping, cancelling and deadlines do to them.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ucp::raw::{self, Options, Posted, Summary};
use ucp::{Error, Features};
use ucx_tests::*;

const LARGE: usize = 4 << 20;

on_every_transport!(
    try_forms_copy_now_or_do_nothing,
    a_receive_gives_up_at_its_deadline,
    a_dropped_receive_is_withdrawn,
    a_forgotten_receive_writes_only_its_own_buffer,
    a_dropped_send_goes_on_and_then_frees_its_buffer,
    a_queued_send_is_cancelled,
    an_unclaimed_rendezvous_is_cancelled,
    a_receive_outlives_a_message_that_is_withdrawn,
    a_request_is_a_future,
    a_callback_runs_once,
    dropping_the_worker_ends_every_request,
);
on_transports!(
    [loopback, shm, tcp],
    a_blocking_send_gives_up_at_its_deadline,
    a_dropped_receive_does_not_return_when_its_message_is_withdrawn
);
on_transports!([shm, tcp], a_small_send_to_a_full_peer_gives_up_at_its_deadline);
on_transports!([shm, shm_and_cma, tcp, tcp_copying], blocking_forms_work_between_threads);

fn try_forms_copy_now_or_do_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    let too_large = pair.endpoint.try_tag_send(&vec![0; LARGE], 1);
    assert_eq!(too_large, Err(Error::TooLargeToTry { length: LARGE }));
    let mut buffer = [0; 999];
    assert_eq!(pair.b().try_tag_receive(&mut buffer, 1), Ok(None));

    // What was accepted arrives although the sender never progresses again.
    let sent = (0..)
        .take_while(|&seed| pair.endpoint.try_tag_send(&pattern(seed, 999), 1).unwrap())
        .count();
    assert!(sent > 10);
    for seed in 0..sent as u64 {
        progress_until(&[pair.b()], || pair.b().try_tag_receive(&mut buffer, 1).unwrap().is_some());
        assert_pattern(&buffer, seed);
    }
    pair.settle();
    assert_eq!(pair.b().try_tag_receive(&mut buffer, 1), Ok(None));
}

fn blocking_forms_work_between_threads(setup: Setup) {
    const SIZES: [usize; 4] = [0, 8, 100_000, LARGE];
    let context = setup.context(&[]);
    let worker = context.worker().unwrap();
    let address = worker.address().clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let worker = context.worker().unwrap();
            let endpoint = worker.connect(&address).unwrap();
            for size in SIZES {
                // Long enough for the receiver to have fallen asleep.
                std::thread::sleep(Duration::from_millis(10));
                endpoint.tag_send_blocking(&pattern(1, size), 1, far_off()).unwrap();
            }
            wait(endpoint.close()).unwrap();
        });
        for size in SIZES {
            let mut buffer = vec![0; size];
            assert_eq!(
                worker.tag_receive_blocking(&mut buffer, 1, far_off()).unwrap().length,
                size
            );
            assert_pattern(&buffer, 1);
        }
    });
}

fn soon() -> Option<Instant> {
    Some(Instant::now() + Duration::from_millis(20))
}

/// Checks that the next message with tag 1 is one that is sent now.
fn assert_nothing_was_sent(pair: &Pair) {
    pair.finish(pair.endpoint.tag_send(b"next", 1)).unwrap();
    assert_eq!(pair.finish(pair.b().tag_receive(vec![0; 4], 1)).unwrap().buffer, b"next");
}

fn a_receive_gives_up_at_its_deadline(setup: Setup) {
    let pair = Pair::new(setup);
    assert_eq!(pair.b().tag_receive_blocking(&mut [0; 4], 1, soon()), Err(Error::DeadlinePassed));
    assert_nothing_was_sent(&pair);
}

fn a_blocking_send_gives_up_at_its_deadline(setup: Setup) {
    let pair = Pair::with(setup, &[("RNDV_SCHEME", "am")]);
    assert_eq!(
        pair.endpoint.tag_send_blocking(&vec![0; LARGE], 1, soon()),
        Err(Error::DeadlinePassed)
    );
    assert_nothing_was_sent(&pair);
}

fn a_dropped_receive_is_withdrawn(setup: Setup) {
    let pair = Pair::new(setup);
    drop(pair.b().tag_receive(vec![0; 4], 1));
    let mut cancelled = pair.b().tag_receive(vec![7; 4], ucp::TagFilter::ANY);
    cancelled.cancel();
    let failure = cancelled.wait().unwrap_err();
    assert_eq!((failure.error, failure.buffer), (Error::Cancelled, Some(vec![7; 4])));
    assert_nothing_was_sent(&pair);
}

fn a_forgotten_receive_writes_only_its_own_buffer(setup: Setup) {
    let pair = Pair::new(setup);
    let buffer = vec![0; 64];
    let bytes = buffer.as_ptr();
    std::mem::forget(pair.b().tag_receive(buffer, 1));
    let bystander = vec![0u8; 64];
    pair.finish(pair.endpoint.tag_send(pattern(1, 64), 1)).unwrap();
    pair.settle();
    assert_eq!(bystander, [0; 64]);
    // SAFETY: The buffer was leaked, and the receive has ended.
    assert_pattern(unsafe { std::slice::from_raw_parts(bytes, 64) }, 1);
}

fn a_dropped_send_goes_on_and_then_frees_its_buffer(setup: Setup) {
    let pair = Pair::new(setup);
    let buffer: Arc<[u8]> = pattern(1, LARGE).into();
    drop(pair.endpoint.tag_send(Arc::clone(&buffer), 1));
    pair.settle();
    assert_eq!(Arc::strong_count(&buffer), 2);
    assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; LARGE], 1)).unwrap().buffer, 1);
    pair.until(|| Arc::strong_count(&buffer) == 1);
}

fn a_queued_send_is_cancelled(setup: Setup) {
    let pair = Pair::new(setup);
    let flood: Vec<_> = (0..20_000).map(|_| pair.endpoint.tag_send(vec![0; 1000], 2)).collect();
    let mut send = pair.endpoint.tag_send(b"lost", 1);
    send.cancel();
    assert!(send.test());
    assert_eq!(send.wait().unwrap_err().error, Error::Cancelled);
    assert_nothing_was_sent(&pair);
    flood.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}

fn an_unclaimed_rendezvous_is_cancelled(setup: Setup) {
    let pair = Pair::new(setup);
    let mut send = pair.endpoint.tag_send(vec![0; LARGE], 1);
    pair.settle();
    send.cancel();
    assert_eq!(pair.finish(send).unwrap_err().error, Error::Cancelled);
    pair.settle();
    assert_nothing_was_sent(&pair);
}

/// The receive matches the RTS before it hears of the cancel. One of the two must win.
fn a_receive_outlives_a_message_that_is_withdrawn(setup: Setup) {
    let pair = Pair::new(setup);
    let receive = pair.b().tag_receive(vec![0; LARGE], 1);
    let mut send = pair.endpoint.tag_send(pattern(1, LARGE), 1);
    send.cancel();
    let next = pair.endpoint.tag_send(pattern(2, 10), 1);
    let (seed, length) = match pair.finish(send) {
        Ok(_) => (1, LARGE),
        Err(failure) => {
            assert_eq!(failure.error, Error::Cancelled);
            (2, 10)
        }
    };
    let received = pair.finish(receive).unwrap();
    assert_eq!(received.info.length, length);
    assert_pattern(&received.buffer[..length], seed);
    pair.finish(next).unwrap();
}

fn a_request_is_a_future(setup: Setup) {
    let pair = Pair::new(setup);
    let mut send = pin!(async { pair.endpoint.tag_send(pattern(1, LARGE), 1).await.map(drop) });
    let mut receive = pin!(async { pair.b().tag_receive(vec![0; LARGE], 1).await });
    let (mut context, mut sent, mut received) =
        (Context::from_waker(Waker::noop()), Poll::Pending, Poll::Pending);
    // Nothing but the polling progresses the workers.
    progress_until(&[], || {
        if sent.is_pending() {
            sent = send.as_mut().poll(&mut context);
        }
        if received.is_pending() {
            received = receive.as_mut().poll(&mut context);
        }
        sent.is_ready() && received.is_ready()
    });
    let (Poll::Ready(Ok(())), Poll::Ready(Ok(received))) = (sent, received) else {
        panic!("one failed")
    };
    assert_pattern(&received.buffer, 1);
}

type Calls = Cell<Vec<ucp::Result<(u64, usize)>>>;

/// Posts a receive that reports to `calls`.
///
/// # Safety
/// The buffer and `calls` must outlive the worker.
unsafe fn post_with_callback(worker: &ucp::Worker, buffer: &mut [u8], tag: u64, calls: &Calls) {
    unsafe fn record(calls: *mut (), result: ucp::Result<Summary>) {
        // SAFETY: The promise of `post_with_callback`.
        let calls = unsafe { &*calls.cast::<Calls>() };
        calls.set(
            [calls.take(), vec![result.map(|summary| (summary.word, summary.length))]].concat(),
        );
    }
    let options = Options::new().callback(record, std::ptr::from_ref(calls).cast_mut().cast());
    // SAFETY: The caller's promise.
    let posted =
        unsafe { raw::tag_receive(worker, (&raw mut *buffer).into(), tag.into(), options) };
    assert!(matches!(posted, Ok(Posted::Pending(_))));
}

fn a_callback_runs_once(setup: Setup) {
    let (calls, mut first, mut second) = (Calls::default(), [0; 8], [0; 8]);
    let pair = Pair::new(setup);
    // SAFETY: They outlive the pair.
    unsafe {
        post_with_callback(pair.b(), &mut first, 4, &calls);
        post_with_callback(pair.b(), &mut second, 5, &calls);
    }
    pair.finish(pair.endpoint.tag_send(b"abc", 4)).unwrap();
    pair.settle();
    drop(pair);
    assert_eq!(calls.take(), [Ok((4, 3)), Err(Error::Cancelled)]);
    assert_eq!(&first[..4], b"abc\0");
}

fn dropping_the_worker_ends_every_request(setup: Setup) {
    let pair = Pair::new(setup);
    // The peer stays in `pair`.
    let (a, endpoint) = (pair.a, pair.endpoint);
    let (send, receive) = (endpoint.tag_send(vec![1; LARGE], 1), a.tag_receive(vec![2], 2));
    drop(a);
    assert_eq!(receive.wait().unwrap_err().error, Error::Cancelled);
    let failure = send.wait().unwrap_err();
    assert_eq!((failure.error, failure.buffer.unwrap().len()), (Error::Cancelled, LARGE));
    assert_eq!(endpoint.tag_send(b"", 1).wait().unwrap_err().error, Error::Closed);
    assert_eq!(endpoint.flush().wait().unwrap_err().error, Error::Closed);
}

#[test]
fn a_feature_that_was_not_asked_for_is_an_error() {
    let mut config = ucp::Config::default();
    config.set("TLS", "self");
    let context = ucp::Context::builder().config(config).features(Features::TAG).build().unwrap();
    let worker = context.worker().unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    assert_eq!(
        endpoint.am_send(1, &[], b"").wait().unwrap_err().error,
        Error::FeatureMissing(Features::AM)
    );
    wait(endpoint.tag_send(b"", 1)).unwrap();
}

fn a_dropped_receive_does_not_return_when_its_message_is_withdrawn(setup: Setup) {
    let pair = Pair::with(setup, &[("RNDV_SCHEME", "am")]);
    let mut send = pair.endpoint.tag_send(vec![0; LARGE], 1);
    pair.settle();
    drop(pair.b().tag_receive(vec![0; LARGE], 1));
    send.cancel();
    assert_eq!(send.wait().unwrap_err().error, Error::Cancelled);
    assert_nothing_was_sent(&pair);
}

fn a_small_send_to_a_full_peer_gives_up_at_its_deadline(setup: Setup) {
    let pair = Pair::new(setup);
    let send = |seed| pair.endpoint.tag_send_blocking(&pattern(seed, 1000), 1, soon());
    let (sent, refusal) = (0..).find_map(|seed| Some((seed, send(seed).err()?))).unwrap();
    assert_eq!(refusal, Error::DeadlinePassed);
    for seed in 0..sent {
        assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; 1000], 1)).unwrap().buffer, seed);
    }
    assert_nothing_was_sent(&pair);
}
