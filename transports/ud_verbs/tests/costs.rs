//! What messages and peers cost, in work requests and in memory.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use uct::{EndpointId, Flags, Outcome};
use uct_verbs::simulated::Faults;

use self::support::*;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static HEAP: AtomicUsize = AtomicUsize::new(0);
thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

/// The heap counter covers the whole process, so the tests run one at a time.
static SERIAL: Mutex<()> = Mutex::new(());

// SAFETY: Every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: The caller keeps the contract of `GlobalAlloc`, which `System` shares.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: The caller keeps the contract of `GlobalAlloc`, which `System` shares.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn an_idle_peer_is_small() {
    const PEERS: u32 = 10_000;
    let _serial = SERIAL.lock();
    let (mut a, mut b) = pair();
    a.stream(&mut b, 0, 1000, 4000);
    b.stream(&mut a, 0, 1000, 4000);
    let (before, on_the_adapter) = (HEAP.load(Relaxed), a.adapter.counters());
    for id in 1..=PEERS {
        a.connect(&mut b, id).unwrap();
        a.stream(&mut b, id, 3, 4000);
        b.stream(&mut a, id, 3, 4000);
        let flushes = [&mut a, &mut b].map(|host| host.interface.flush(EndpointId(id)).unwrap());
        let pending = flushes.iter().filter(|&&outcome| outcome == Outcome::Later).count();
        eventually("the flushes", || {
            [&mut a, &mut b].into_iter().for_each(Host::progress);
            a.ends[&id].completed + b.ends[&id].completed == pending as u64
        });
        a.ends.remove(&id);
        b.ends.remove(&id);
    }
    let each = (HEAP.load(Relaxed) - before) / (2 * PEERS as usize);
    println!("an idle peer takes {each} bytes");
    assert!(each <= 320, "an idle peer takes {each} bytes");
    let now = a.adapter.counters();
    assert_eq!(now.objects, on_the_adapter.objects);
    assert_eq!(now.registered_bytes, on_the_adapter.registered_bytes);
}

#[test]
fn steady_traffic_allocates_and_registers_nothing() {
    let _serial = SERIAL.lock();
    let (mut a, mut b) = pair();
    // The simulated adapter allocates for each datagram, so sends are held while we count.
    let hold = |hosts: [&Host; 2], hold_sends| {
        for host in hosts {
            host.adapter.set_faults(Faults { hold_sends, ..Faults::default() });
        }
    };
    let mut allocations = |rounds| {
        let mut count = 0;
        for _ in 0..rounds {
            hold([&a, &b], true);
            let before = ALLOCATIONS.get();
            for host in [&mut a, &mut b] {
                host.progress();
                host.send(0, 1000, Flags::empty()).unwrap();
            }
            count += ALLOCATIONS.get() - before;
            hold([&a, &b], false);
        }
        count
    };
    assert!(allocations(1000) > 0, "the counter does not count");
    // The pools still grow if the scheduler brings about a longer queue than before.
    assert!((0..10).any(|_| allocations(2000) == 0));
    assert!(b.ends[&0].received > 2000);
    assert_eq!(a.adapter.counters().registrations, 2);
}

#[test]
fn a_stream_takes_few_completions_and_few_acknowledgements() {
    const COUNT: u64 = 20_000;
    let _serial = SERIAL.lock();
    let (mut a, mut b) = pair();
    a.stream(&mut b, 0, COUNT, 8);
    let (sender, receiver) = (a.adapter.counters(), b.adapter.counters());
    println!("{sender:?}\n{receiver:?}");
    assert_eq!(sender.inline, sender.sends);
    assert_eq!(sender.signalled, sender.sends / 16);
    assert!(sender.sends < COUNT + COUNT / 10, "{sender:?}");
    assert!(receiver.sends < COUNT / 4 && receiver.receive_posts < COUNT / 8, "{receiver:?}");
}

#[test]
fn sends_that_announce_more_share_a_post() {
    let _serial = SERIAL.lock();
    let (mut a, mut b) = pair();
    // A tick may come between the sends of a burst, but not of every one.
    eventually("a burst in one post", || {
        a.flush(0);
        let before = a.adapter.counters();
        (0..7).for_each(|_| assert!(a.send(0, 8, Flags::MORE).unwrap()));
        a.ping(0);
        let after = a.adapter.counters();
        a.stream(&mut b, 0, 0, 0);
        (after.posts - before.posts, after.sends - before.sends) == (1, 8)
    });
}
