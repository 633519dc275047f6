//! A sleeping worker is woken by whatever concerns it, and by nothing else.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucp::{Completed, Context, Error, Features, Request, Worker};
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, tcp_copying],
    no_wake_up_is_lost,
    an_idle_worker_is_left_asleep,
    a_peers_end_wakes_it,
);

fn context(setup: Setup) -> Context {
    Context::builder().config(config(setup.settings)).features(Features::all()).build().unwrap()
}

fn is_woken(worker: &Worker, within: Duration) -> bool {
    let mut descriptor = [PollFd::from_borrowed_fd(worker.descriptor().unwrap(), PollFlags::IN)];
    poll(&mut descriptor, Some(&Timespec::try_from(within).unwrap())).unwrap() == 1
}

/// Sleeps at every chance, so that one lost wake-up fails the test.
fn sleep_until(worker: &Worker, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + 2 * PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "gave up waiting");
        if worker.progress() == 0 && worker.arm().unwrap() {
            assert!(is_woken(worker, PATIENCE), "a wake-up was lost");
        }
    }
}

fn sleep_for<B: Send, T>(worker: &Worker, mut request: Request<B, T>) -> Completed<B, T> {
    sleep_until(worker, || request.test());
    request.wait().unwrap()
}

/// The large messages fill the ring or socket, so the sender sleeps for room too.
fn no_wake_up_is_lost(setup: Setup) {
    let size = |round: u64| if round % 500 == 7 { 16 << 20 } else { round as usize % 3000 };
    let context = context(setup);
    let server = context.worker().unwrap();
    let address = server.address().clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let client = context.worker().unwrap();
            let endpoint = client.connect(&address).unwrap();
            for round in 0..5000 {
                sleep_for(&client, endpoint.tag_send_sync(pattern(round, size(round)), 1));
            }
            sleep_for(&client, endpoint.close());
        });
        for round in 0..5000 {
            assert_pattern(
                &sleep_for(&server, server.tag_receive(vec![0; size(round)], 1)).buffer,
                round,
            );
        }
    });
}

fn an_idle_worker_is_left_asleep(setup: Setup) {
    let context = context(setup);
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let falls_asleep = || {
        progress_until(&[&a, &b], || b.arm().unwrap() && !is_woken(&b, Duration::from_millis(50)));
    };
    let endpoint = a.connect(b.address()).unwrap();
    endpoint.report().unwrap();
    falls_asleep();
    assert!(endpoint.try_tag_send(b"wake up", 1).unwrap() && is_woken(&b, PATIENCE));
    falls_asleep();
    // Also after its only peer has left.
    endpoint.abort();
    assert!(is_woken(&b, PATIENCE));
    falls_asleep();
}

fn a_peers_end_wakes_it(setup: Setup) {
    let context = context(setup);
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let endpoint = a.connect(b.address()).unwrap();
    endpoint.report().unwrap();
    progress_until(&[&a], || a.arm().unwrap() && !is_woken(&a, Duration::ZERO));
    drop(b);
    assert!(is_woken(&a, PATIENCE));
    sleep_until(&a, || endpoint.status().is_err());
}

#[test]
fn an_alarm_ends_one_sleep() {
    let worker = context(Setup::loopback()).worker().unwrap();
    let alarm = worker.alarm().unwrap();
    assert_eq!(worker.arm(), Ok(true));
    std::thread::spawn(move || alarm.ring()).join().unwrap();
    assert!(is_woken(&worker, Duration::ZERO));
    assert_eq!([worker.arm(), worker.arm()], [Ok(false), Ok(true)]);

    let (start, nap) = (Instant::now(), Duration::from_millis(20));
    worker.sleep(Some(nap)).unwrap();
    assert!(start.elapsed() >= nap);
}

#[test]
fn sleeping_needs_its_feature() {
    let worker = Setup::loopback().context(&[]).worker().unwrap();
    assert_eq!(worker.sleep(None), Err(Error::FeatureMissing(Features::WAKEUP)));
}
