//! The library lives in someone else's process: its signals, its children and its processor time.

use std::cell::RefCell;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucp::ActiveMessage;
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, named],
    signals_are_left_alone,
    children_that_come_and_go_harm_no_traffic,
    a_child_that_is_forked_in_a_handler_leaves_the_round,
    waiting_takes_almost_no_processor_time,
);

/// What is ignored, caught and blocked, but for the signals that the C library keeps for itself.
fn signal_masks() -> Vec<u64> {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let mask = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    let masks = ["SigIgn:", "SigCgt:", "SigBlk:"].map(|name| u64::from_str_radix(mask(name), 16));
    masks.into_iter().map(|mask| mask.unwrap() & !(0b11 << 31)).collect()
}

fn signals_are_left_alone(setup: Setup) {
    Child::spawn(|_| {
        // SAFETY: It installs no handler. Rust programs start with this signal ignored.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let before = signal_masks();
        let [a, b] = [0, 1].map(|_| setup.context(&[]).worker().unwrap());
        let (endpoint, _) = joined(&a, &b);
        assert_eq!(signal_masks(), before);
        drop(b);
        // With no progress, the writes go on until the socket itself refuses them.
        (0..100).for_each(|_| _ = endpoint.try_tag_send(b"anyone there?", 1));
        progress_until(&[&a], || endpoint.status().is_err());
        assert_eq!(signal_masks(), before);
    })
    .join();
}

fn children_that_come_and_go_harm_no_traffic(setup: Setup) {
    Child::spawn(|_| {
        let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
        let before = inherited();
        let pair = Pair::new(setup);
        for seed in 0..6 {
            let send = pair.endpoint.tag_send(pattern(seed, 1 << 20), 1);
            let receive = pair.b().tag_receive(vec![0; 1 << 20], 1);
            (0..seed).for_each(|_| _ = pair.a.progress() + pair.b().progress());
            assert_eq!(inherited(), before, "a descriptor survived exec");
            // SAFETY: The child only drops handles, which the library expects, and exits.
            unsafe {
                let (child, mut status) = (libc::fork(), -1);
                if child == 0 {
                    drop((send, receive, pair));
                    libc::_exit(0);
                }
                assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            }
            assert_pattern(&pair.finish(receive).unwrap().buffer, seed);
            pair.finish(send).unwrap();
        }
    })
    .join();
}

fn a_child_that_is_forked_in_a_handler_leaves_the_round(setup: Setup) {
    Child::spawn(|_| {
        let (pair, forks) = (Pair::new(setup), Rc::new(RefCell::new(Vec::new())));
        let list = Rc::clone(&forks);
        // SAFETY: The child only returns through the library, and exits.
        let fork = move |_: ActiveMessage<'_>| list.borrow_mut().push(unsafe { libc::fork() });
        pair.b().on_active_message(1, fork).unwrap();
        for size in [8, 8, 100_000, 8] {
            drop(pair.endpoint.am_send(1, &vec![0; size], b""));
        }
        idle(&[&pair.a]);
        pair.until(|| {
            if let Some(place) = forks.borrow().iter().position(|&id| id == 0) {
                // SAFETY: It ends the child, which must have handled no further message.
                unsafe { libc::_exit((forks.borrow().len() - 1 - place) as i32) };
            }
            forks.borrow().len() == 4
        });
        for child in forks.take() {
            let mut status = -1;
            // SAFETY: It writes one `int`.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
        pair.settle();
    })
    .join();
}

/// A spin would take all of the time, however loaded the machine is otherwise.
#[track_caller]
fn assert_rests(mut wait_until: impl FnMut(Instant)) {
    wait_until(Instant::now() + Duration::from_millis(500));
    let start = usage::processor_time();
    wait_until(Instant::now() + Duration::from_secs(2));
    let used = usage::processor_time() - start;
    assert!(used < Duration::from_millis(200), "{used:?} of processor time in two seconds");
}

fn waiting_takes_almost_no_processor_time(setup: Setup) {
    let role = Role::new(|parent| {
        let worker = setup.wakeful_context().worker().unwrap();
        parent.send(worker.address().as_bytes());
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        endpoint.report().unwrap();
        parent.send(b"connected");
        parent.receive();
        let mut send = endpoint.stream_send(vec![0; 64 << 20]);
        assert_rests(|deadline| assert!(!send.wait_until(deadline)));
        parent.send(b"rested behind a stopped reader");
        wait(send).unwrap_err();
        let mut receive = worker.tag_receive(vec![], 1);
        assert_rests(|deadline| assert!(!receive.wait_until(deadline)));
    });
    let [mut sender, mut reader] = [0, 1].map(|_| role.start(""));
    reader.line.send(&sender.line.receive());
    sender.line.send(&reader.line.receive());
    [&mut sender, &mut reader].into_iter().for_each(|child| drop(child.line.receive()));
    reader.stop();
    sender.line.send(b"go");
    sender.line.receive();
    reader.kill();
    sender.join();
}
