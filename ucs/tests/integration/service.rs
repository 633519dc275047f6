//! The life of tasks and of the thread that runs them.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use ucs::event::{self, Interest, Signal, Task, TaskHandle, Wait};

use crate::support::{TIMEOUT, eventually, isolated};

const IDLE: Option<Wait> = Some(Wait { descriptor: None, deadline: None });

fn spawn(run: impl FnMut(Instant) -> Option<Wait> + Send + 'static) -> TaskHandle {
    struct Closure<F>(F);

    impl<F: FnMut(Instant) -> Option<Wait> + Send + 'static> Task for Closure<F> {
        fn run(&mut self, now: Instant) -> Option<Wait> {
            self.0(now)
        }
    }

    event::spawn(Closure(run)).unwrap()
}

fn until_readable(descriptor: impl AsFd) -> Option<Wait> {
    let descriptor = Some((descriptor.as_fd().as_raw_fd(), Interest::READ));
    Some(Wait { descriptor, deadline: None })
}

#[test]
fn a_task_may_swap_its_descriptor_on_every_run() {
    let (sender, receiver) = mpsc::channel();
    let mut kept = None;
    let _task = spawn(move |_| {
        // The old descriptor is closed first, so that the new one is likely to get its number.
        drop(kept.take());
        let signal = kept.insert(Arc::new(Signal::new().unwrap()));
        sender.send(Arc::downgrade(signal)).unwrap();
        until_readable(signal)
    });
    for _ in 0..100 {
        receiver.recv_timeout(TIMEOUT).unwrap().upgrade().unwrap().raise();
    }
}

#[test]
fn a_task_runs_at_its_deadline_and_is_dropped_when_finished() {
    let (sender, receiver) = mpsc::channel();
    let deadline = Instant::now() + Duration::from_millis(20);
    let task = spawn(move |now| {
        sender.send(now).unwrap();
        (now < deadline).then_some(Wait { descriptor: None, deadline: Some(deadline) })
    });
    while receiver.recv_timeout(TIMEOUT).unwrap() < deadline {}
    assert_eq!(receiver.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
    task.wake();
}

#[test]
fn a_wake_up_during_a_run_causes_another() {
    let (sender, receiver) = mpsc::channel();
    let shared = Arc::new(Mutex::new(()));
    let (guard, theirs) = (shared.lock().unwrap(), shared.clone());
    let task = spawn(move |_| {
        sender.send(()).unwrap();
        drop(theirs.lock());
        IDLE
    });
    receiver.recv_timeout(TIMEOUT).unwrap();
    task.wake();
    drop(guard);
    receiver.recv_timeout(TIMEOUT).unwrap();
}

#[test]
fn cancelling_waits_for_the_run_and_the_drop() {
    let (sender, receiver) = mpsc::channel();
    let task = spawn(move |_| {
        sender.send("started").unwrap();
        thread::sleep(Duration::from_millis(30));
        sender.send("ended").unwrap();
        IDLE
    });
    assert_eq!(receiver.recv_timeout(TIMEOUT), Ok("started"));
    drop(task);
    assert_eq!(receiver.try_recv(), Ok("ended"));
    assert_eq!(receiver.try_recv(), Err(TryRecvError::Disconnected));
}

#[test]
fn a_task_may_spawn_another_and_cancel_both() {
    let (sender, receiver) = mpsc::channel();
    let (give_handle, own_handle) = mpsc::channel::<TaskHandle>();
    let task = spawn(move |_| {
        let witness = Arc::new(());
        let held = witness.clone();
        drop(spawn(move |_| IDLE.filter(|_| Arc::strong_count(&held) > 0)));
        drop(own_handle.recv_timeout(TIMEOUT));
        sender.send(Arc::strong_count(&witness)).unwrap();
        IDLE
    });
    give_handle.send(task).unwrap();
    assert_eq!(receiver.recv_timeout(TIMEOUT), Ok(1));
    assert_eq!(receiver.recv_timeout(TIMEOUT), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn a_panic_removes_only_its_own_task() {
    let lines = isolated(&[], "", || {
        let _keeps_the_thread = spawn(|_| IDLE);
        let _broken = spawn(|_| panic!("task {} broke", 7));
        let (sender, receiver) = mpsc::channel();
        let _next = spawn(move |_| sender.send(()).ok().and(None));
        receiver.recv_timeout(TIMEOUT).unwrap();
    });
    assert!(lines.iter().any(|line| line.ends_with("was removed: task 7 broke")), "{lines:#?}");
}

#[test]
fn a_descriptor_that_cannot_be_watched_is_polled() {
    let lines = isolated(&[], "", || {
        let (sender, receiver) = mpsc::channel();
        let plain_file = fs::File::open("ucx.conf").unwrap();
        let _task = spawn(move |_| sender.send(()).ok().and(until_readable(&plain_file)));
        (0..3).for_each(|_| receiver.recv_timeout(TIMEOUT).unwrap());
    });
    assert!(matches!(&lines[..], [only] if only.contains("polls every")), "{lines:#?}");
}

#[test]
fn the_thread_blocks_signals_and_ends_with_the_last_task() {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let resources = || (count("/proc/self/task"), count("/proc/self/fd"));
    let blocked = || {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap()
    };
    isolated(&[], "", || {
        let (before, our_mask) = (resources(), blocked());
        let (sender, receiver) = mpsc::channel();
        let first = spawn(move |_| {
            sender.send((rustix::thread::name().unwrap(), blocked())).unwrap();
            IDLE
        });
        let second = spawn(|_| IDLE);
        let (name, mask) = receiver.recv_timeout(TIMEOUT).unwrap();
        assert_eq!(&*name, c"ucx-service");
        for signal in [libc::SIGINT, libc::SIGPIPE, libc::SIGCHLD, libc::SIGRTMAX()] {
            assert_ne!(mask & 1 << (signal - 1), 0, "signal {signal}");
        }
        assert_eq!((blocked(), resources().0), (our_mask, before.0 + 1));
        drop((first, second));
        assert!(eventually(|| resources() == before));

        let _finished = spawn(|_| None);
        assert!(eventually(|| resources().0 == before.0));
    });
}

#[test]
fn no_task_is_lost_while_the_thread_comes_and_goes() {
    let churn = || {
        for round in 0..300 {
            let (sender, receiver) = mpsc::channel();
            let task = spawn(move |_| sender.send(()).ok().and(IDLE).filter(|_| round % 2 == 0));
            if round % 3 != 0 {
                receiver.recv_timeout(TIMEOUT).unwrap();
            }
            drop(task);
            receiver.try_iter().for_each(drop);
            assert_eq!(receiver.try_recv(), Err(TryRecvError::Disconnected));
        }
    };
    isolated(&[], "", || thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(churn))));
}
