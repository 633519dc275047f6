//! Wakers and sizes that misbehave, and sleepers that must neither spin nor be forgotten.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use ucp::{Pack, Packed, Unpack, Worker};
use ucx_tests::*;

on_transports!([shm, tcp], two_futures_sleep_behind_a_full_lane);

fn workers<const N: usize>(setup: Setup) -> [Worker; N] {
    std::array::from_fn(|_| setup.wakeful_context().worker().unwrap())
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Flag {
    fn take(&self) -> bool {
        self.0.swap(false, Ordering::SeqCst)
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn is_pending(future: &mut (impl Future + Unpin), waker: &Waker) -> bool {
    Pin::new(future).poll(&mut Context::from_waker(waker)).is_pending()
}

/// Data of this size that raises a flag when it is dropped.
struct Witness(usize, Arc<Flag>);

impl Drop for Witness {
    fn drop(&mut self) {
        self.1.clone().wake();
    }
}

impl Pack for Witness {
    fn size(&self) -> usize {
        self.0
    }

    fn pack(&mut self, _: usize, _: &mut [u8]) {}
}

impl Unpack for Witness {
    fn size(&self) -> usize {
        self.0
    }

    fn unpack(&mut self, _: usize, _: &[u8]) {}
}

#[test]
fn a_wakers_panic_frees_no_buffer_that_is_in_use() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("the executor's queue is full");
        }
    }

    let ([worker], dropped) = (workers(Setup::loopback()), Arc::new(Flag::default()));
    let receive = worker.tag_receive(Packed::new(Witness(8, dropped.clone())), 1);
    let (mut sleeper, woken) = (worker.tag_receive(vec![0], 2), Arc::new(Flag::default()));
    while is_pending(&mut sleeper, &woken.clone().into()) && woken.take() {}
    assert!(is_pending(&mut sleeper, &Arc::new(Panics).into()));

    drop(receive);
    assert_eq!((worker.counters().unwrap().pending, dropped.take()), (1, true));
}

#[test]
fn a_huge_packed_size_frees_no_buffer_that_is_in_use() {
    let (pair, dropped) = (Pair::new(Setup::shm()), Arc::new(Flag::default()));
    let data = Packed::new(Witness(usize::MAX, dropped.clone()));
    let failure = pair.endpoint.am_send(0, b"header", data).wait().unwrap_err();
    assert_eq!(failure.error.to_string(), format!("{} bytes are too many", usize::MAX));
    assert_eq!((pair.a.counters().unwrap().pending, dropped.take()), (0, false));
}

fn two_futures_sleep_behind_a_full_lane(setup: Setup) {
    let [a, b] = workers(setup);
    let (endpoint, _back) = joined(&a, &b);
    // The peer does not progress, so neither can end.
    let mut sends = [0, 1].map(|_| endpoint.stream_send(vec![0; 64 << 20]));
    idle(&[&a]);
    let flags = [0, 1].map(|_| Arc::new(Flag(true.into())));
    for _ in 0..1000 {
        let mut is_quiet = true;
        for (send, flag) in sends.iter_mut().zip(&flags) {
            if flag.take() {
                is_quiet = false;
                assert!(is_pending(send, &flag.clone().into()));
            }
        }
        if is_quiet {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("each poll wakes the other future");
}

#[test]
fn a_driver_that_is_dropped_leaves_no_wake_up_behind() {
    let [a, b] = workers(Setup::shm());
    let (endpoint, _back) = joined(&a, &b);
    let (driver, woken) = (ucp::tokio::drive(&a).unwrap(), Arc::new(Flag::default()));
    let mut receive = endpoint.stream_receive(vec![0]);
    assert!(is_pending(&mut receive, &woken.clone().into()));
    endpoint.abort();
    drop(driver);
    assert!(woken.take(), "the receive has ended, and its task sleeps on");
}
