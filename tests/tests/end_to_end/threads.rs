//! Workers that several threads use.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ucp::mode::Multi;
use ucp::{Access, AtomicOperation, Context, Error, Worker};
use ucx_tests::*;

on_every_transport!(threads_share_a_worker, threads_take_turns_with_a_worker);
on_transports!([shm, tcp, named], sleeping_threads_are_woken_for_their_own_operations);

const THREADS: u64 = 4;

fn multi(context: &Context) -> Worker<Multi> {
    context.worker_builder().multi().unwrap()
}

/// All threads use one endpoint of one worker, and all of the peer's use one worker too.
fn threads_share_a_worker(setup: Setup) {
    const ROUNDS: u64 = 200;
    let size = |round: u64| [0, 8, 5000, 300_000][round as usize % 4];
    let context = setup.context(&[]);
    let (a, b) = (multi(&context), multi(&context));
    let b = if setup.transport == "self" { &a } else { &b };
    let region = context.allocate(8, Access::all()).unwrap();
    let endpoint = a.connect(b.address()).unwrap();
    let key = endpoint.unpack_key(region.packed_key()).unwrap();
    let handled = Arc::new(AtomicU64::new(0));
    let count = Arc::clone(&handled);
    b.on_active_message(0, move |_| _ = count.fetch_add(1, Ordering::Relaxed)).unwrap();

    let send = |tag| {
        for round in 0..ROUNDS {
            endpoint.am_send_blocking(0, &[], b"count me", far_off()).unwrap();
            wait(endpoint.fetch_atomic(AtomicOperation::Add(1u64), &key, 0)).unwrap();
            wait(endpoint.tag_send(pattern(round + tag, size(round)), tag)).unwrap();
        }
    };
    let receive = |tag| {
        for round in 0..ROUNDS {
            assert_pattern(
                &wait(b.tag_receive(vec![0; size(round)], tag)).unwrap().buffer,
                round + tag,
            );
        }
    };
    thread::scope(|threads| {
        for tag in 0..THREADS {
            threads.spawn(move || send(tag));
            threads.spawn(move || receive(tag));
        }
    });
    assert_eq!(handled.load(Ordering::Relaxed), THREADS * ROUNDS);
    assert_eq!(region.atomic(AtomicOperation::Add(0u64), 0), Ok(THREADS * ROUNDS));
}

/// The pauses are long enough for every waiter to fall asleep, and any may poll for the others.
fn sleeping_threads_are_woken_for_their_own_operations(setup: Setup) {
    let context = setup.wakeful_context();
    let (sender, receiver) = (context.worker().unwrap(), multi(&context));
    let endpoint = sender.connect(receiver.address()).unwrap();
    thread::scope(|threads| {
        for tag in 0..THREADS {
            let receiver = &receiver;
            threads.spawn(move || {
                for _ in 0..20 {
                    let mut receive = receiver.tag_receive(vec![0], tag);
                    // Past the deadline it would look once more, and hide a lost wake-up.
                    receive.wait_until(far_off().unwrap() + PATIENCE);
                }
            });
        }
        for round in 0..20 * THREADS {
            thread::sleep(Duration::from_micros(round * 50));
            wait(endpoint.tag_send_sync("!", round % THREADS)).unwrap();
        }
    });
}

#[test]
fn a_call_from_another_thread_ends_a_sleep() {
    let worker = multi(&Setup::loopback().wakeful_context());
    let endpoint = worker.connect(worker.address()).unwrap();
    let (mut receive, is_done) = (worker.tag_receive(vec![0; 5], 1), AtomicBool::new(false));
    thread::scope(|threads| {
        threads.spawn(|| {
            while !receive.test() {
                if worker.progress() == 0 {
                    worker.sleep(Some(2 * PATIENCE)).unwrap();
                }
            }
            is_done.store(true, Ordering::Relaxed);
        });
        thread::sleep(Duration::from_millis(20));
        drop(endpoint.tag_send("hello", 1));
        progress_until(&[], || is_done.load(Ordering::Relaxed));
    });
}

#[test]
fn dropping_the_worker_ends_another_threads_wait() {
    let worker = multi(&Setup::shm().wakeful_context());
    let receive = worker.tag_receive(vec![0], 1);
    let waiter = thread::spawn(|| receive.wait().unwrap_err().error);
    thread::sleep(Duration::from_millis(20));
    drop(worker);
    progress_until(&[], || waiter.is_finished());
    assert_eq!(waiter.join().unwrap(), Error::Cancelled);
}

#[test]
fn a_thread_that_waits_for_a_connection_lets_another_accept_it() {
    let worker = multi(&Setup::tcp().context(&[]));
    let listener = worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = worker.dial(listener.local_address()).unwrap();
    thread::scope(|threads| {
        let client = threads.spawn(|| endpoint.report());
        let _accepted = worker.accept(listener.next_blocking(far_off()).unwrap()).unwrap();
        client.join().unwrap().unwrap();
    });
}

fn threads_take_turns_with_a_worker(setup: Setup) {
    let worker = setup.context(&[]).worker_builder().serialized().unwrap();
    let endpoint = worker.enter().connect(worker.enter().address()).unwrap().park();
    let held = Arc::new(Mutex::new(Vec::new()));
    let (shelf, worker) = (Arc::clone(&held), Mutex::new(worker));
    let keep = move |message: ucp::ActiveMessage<'_, ucp::mode::Serialized<'_>>| {
        shelf.lock().unwrap().push(message.keep().unwrap().park());
    };
    worker.lock().unwrap().enter().on_active_message(0, keep).unwrap();

    let send = |seed| {
        let turn = worker.lock().unwrap();
        let endpoint = endpoint.get(turn.enter()).unwrap();
        endpoint.am_send(0, &[], pattern(seed, 2 << 20)).park()
    };
    let sends = [0, 1, 2].map(|seed| thread::scope(|threads| threads.spawn(|| send(seed)).join()));
    let worker = worker.into_inner().unwrap();
    let worker = worker.enter();
    progress_until(&[], || worker.progress() == 0 && held.lock().unwrap().len() == 3);
    let held = std::mem::take(&mut *held.lock().unwrap());
    for ((seed, message), send) in (0..).zip(held).zip(sends) {
        let receive = message.unpark(worker).unwrap().receive(vec![0; 2 << 20]);
        assert_pattern(&wait(receive).unwrap().buffer, seed);
        wait(send.unwrap().unpark(worker).unwrap()).unwrap();
    }
}

#[test]
fn a_parked_handle_is_only_for_its_own_worker() {
    let context = Setup::loopback().context(&[]);
    let [own, other] = [0, 1].map(|_| context.worker_builder().serialized().unwrap());
    let endpoint = own.enter().connect(own.enter().address()).unwrap().park();
    assert_eq!(endpoint.get(other.enter()).unwrap_err(), Error::WrongWorker);
    assert_eq!(endpoint.unpark(other.enter()).unwrap_err(), Error::WrongWorker);
}

#[test]
fn a_parked_handle_is_dropped_with_or_without_its_worker() {
    let worker = Setup::loopback().context(&[]).worker_builder().serialized().unwrap();
    let context = Setup::loopback().context(&[]);
    let buffer = Arc::new(context.allocate(8, Access::all()).unwrap());
    let [early, late] =
        [0, 1].map(|tag| worker.enter().tag_receive(Arc::clone(&buffer), tag).park());
    thread::spawn(|| drop(early)).join().unwrap();
    assert_eq!(Arc::strong_count(&buffer), 3);
    assert_eq!(worker.enter().counters().unwrap().pending, 1);
    assert_eq!(Arc::strong_count(&buffer), 2);
    drop(worker);
    thread::spawn(|| drop(late)).join().unwrap();
    assert_eq!(Arc::strong_count(&buffer), 1);
}

#[test]
fn another_threads_progress_just_before_a_sleep_ends_it() {
    let context = Setup::shm().wakeful_context();
    let (sender, worker) = (context.worker().unwrap(), context.worker_builder().multi().unwrap());
    let endpoint = sender.connect(worker.address()).unwrap();
    let mut receive = worker.tag_receive(vec![0], 1);
    wait(endpoint.tag_send("!", 1)).unwrap();

    assert!(!receive.test());
    std::thread::scope(|threads| {
        threads.spawn(|| {
            progress_until(&[], || {
                worker.progress() == 0 && worker.counters().unwrap().pending == 0
            })
        });
    });
    assert!(worker.progress() > 0 || !worker.arm().unwrap(), "it sleeps past its receive's end");
}
