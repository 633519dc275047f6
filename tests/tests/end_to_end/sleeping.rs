//! A sleeping worker is woken by whatever concerns it, and by nothing else.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use ucp::{Completed, Error, Features, Request, Worker};
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, encrypted, tcp_copying, named],
    no_wake_up_is_lost,
    an_idle_worker_is_left_asleep,
    a_peers_end_wakes_it,
    it_can_join_an_edge_triggered_set,
);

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
    let context = setup.wakeful_context();
    let server = context.worker().unwrap();
    let address = server.address().clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let client = context.worker().unwrap();
            let endpoint = client.connect(&address).unwrap();
            for round in 0..repeats(5000).into() {
                sleep_for(&client, endpoint.tag_send_sync(pattern(round, size(round)), 1));
            }
            sleep_for(&client, endpoint.close());
        });
        for round in 0..repeats(5000).into() {
            assert_pattern(
                &sleep_for(&server, server.tag_receive(vec![0; size(round)], 1)).buffer,
                round,
            );
        }
    });
}

fn an_idle_worker_is_left_asleep(setup: Setup) {
    let context = setup.wakeful_context();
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
    let context = setup.wakeful_context();
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let endpoint = a.connect(b.address()).unwrap();
    endpoint.report().unwrap();
    progress_until(&[&a], || a.arm().unwrap() && !is_woken(&a, Duration::ZERO));
    drop(b);
    assert!(is_woken(&a, PATIENCE));
    sleep_until(&a, || endpoint.status().is_err());
}

fn it_can_join_an_edge_triggered_set(setup: Setup) {
    let context = setup.wakeful_context();
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let endpoint = a.connect(b.address()).unwrap();
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let (data, flags) =
        (epoll::EventData::new_u64(7), epoll::EventFlags::IN | epoll::EventFlags::ET);
    epoll::add(&set, b.descriptor().unwrap(), data, flags).unwrap();
    let events_within = |time| {
        let (mut events, time) =
            ([epoll::Event { flags, data }], Timespec::try_from(time).unwrap());
        epoll::wait(&set, &mut events, Some(&time)).unwrap()
    };
    for round in 0..50 {
        let receive = b.tag_receive(vec![0], round);
        progress_until(&[&a, &b], || b.arm().unwrap() && events_within(Duration::ZERO) == 0);
        finish(&[&a], endpoint.tag_send(b"!", round)).unwrap();
        assert_eq!(events_within(PATIENCE), 1);
        finish(&[&a, &b], receive).unwrap();
    }
}

#[test]
fn a_client_wakes_a_listener() {
    let context = Setup::tcp().wakeful_context();
    let [client, server] = [0, 1].map(|_| context.worker().unwrap());
    let listener = server.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    assert!(server.arm().unwrap() && !is_woken(&server, Duration::ZERO));
    let _endpoint = client.dial(listener.local_address()).unwrap();
    assert!(is_woken(&server, PATIENCE));
    assert!(listener.try_next().unwrap().is_some());
}

#[test]
fn an_alarm_ends_one_sleep() {
    let worker = Setup::loopback().wakeful_context().worker().unwrap();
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

/// An edge-triggered set around a worker, as an event loop has it.
struct Edges<'a>(&'a Worker, std::os::fd::OwnedFd);

impl<'a> Edges<'a> {
    fn new(worker: &'a Worker) -> Self {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&set, worker.descriptor().unwrap(), epoll::EventData::new_u64(0), flags)
            .unwrap();
        Self(worker, set)
    }

    fn take_one(&self) {
        let (mut events, limit) = (Vec::with_capacity(1), PATIENCE.try_into().unwrap());
        let count = epoll::wait(&self.1, rustix::buffer::spare_capacity(&mut events), Some(&limit));
        assert_eq!(count, Ok(1), "a wake-up was lost");
    }

    /// Takes the edge of a message that has been sent, and only then progresses.
    fn receive(&self, length: usize) {
        let mut receive = self.0.tag_receive(vec![0; length], 1);
        self.take_one();
        while !receive.test() {
            if self.0.progress() == 0 && self.0.arm().unwrap() {
                self.take_one();
            }
        }
        assert_eq!(receive.wait().unwrap().info.length, length);
    }
}

#[test]
fn a_frame_that_outgrows_the_first_buffer_needs_no_second_edge() {
    let context = Setup::tcp().wakeful_context();
    let [a, b] = [0, 1].map(|_| context.worker().unwrap());
    let ((endpoint, _back), edges) = (joined(&a, &b), Edges::new(&b));
    progress_until(&[&b], || b.arm().unwrap());
    endpoint.tag_send_blocking(&[7; 4096], 1, far_off()).unwrap();
    edges.receive(4096);
}

/// Among many sockets, one that has had a run of arrivals leaves the `epoll` set.
#[test]
fn a_busy_peer_neither_hides_the_others_nor_fails_to_wake() {
    let context = Setup::tcp().wakeful_context();
    let hub = context.worker().unwrap();
    let peers = [(); 4].map(|()| context.worker().unwrap());
    let (endpoints, edges) = (peers.each_ref().map(|peer| joined(peer, &hub)), Edges::new(&hub));
    let send = |peer: usize| endpoints[peer].0.tag_send_blocking(b"!", 1, far_off()).unwrap();
    let receive = || drop(finish(&[&hub], hub.tag_receive(vec![0], 1)).unwrap());
    let talk = || (0..101).for_each(|_| (send(0), receive()).1);
    for other in 1..4 {
        talk();
        send(other);
        receive();
        talk();
        send(other);
        edges.receive(1);
    }
    talk();
    progress_until(&[&hub], || hub.arm().unwrap());
    send(0);
    edges.receive(1);
}
