//! What a message costs, in calls to the device and to the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use uct::{Envelope, Flags};

use super::peer::{FIRST, Peer, Region};

const COUNT: u64 = 12_400;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: The system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: The caller keeps the contract of `GlobalAlloc`, which `System` shares.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: The caller keeps the contract of `GlobalAlloc`, which `System` shares.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug, PartialEq)]
struct Cost {
    posts: u64,
    sends: u64,
    inline: u64,
    signalled: u64,
}

/// Repeats `operation` in bursts, with progress between them. Checks that, once warm, it neither
/// allocates nor registers.
fn measure(
    [a, b]: &mut [Peer; 2],
    burst: u64,
    mut operation: impl FnMut(&mut Peer, &mut Peer) -> bool,
) -> [Cost; 2] {
    let mut run = || {
        let (before, allocations) = ([a.counters(), b.counters()], ALLOCATIONS.get());
        for _ in 0..COUNT / burst {
            (0..burst).for_each(|_| assert!(operation(a, b), "there was no room"));
            for _ in 0..4 {
                a.progress();
                b.progress();
            }
        }
        (before, [a.counters(), b.counters()], ALLOCATIONS.get() - allocations)
    };
    run();
    let (before, after, allocations) = run();
    assert_eq!(allocations, 0);
    assert_eq!(a.stats(FIRST).completed, a.stats(FIRST).later);
    [0, 1].map(|side| {
        let (before, after) = (before[side], after[side]);
        assert_eq!(after.registrations, before.registrations);
        Cost {
            posts: after.posts - before.posts,
            sends: after.sends - before.sends,
            inline: after.inline - before.inline,
            signalled: after.signalled - before.signalled,
        }
    })
}

#[test]
fn a_stream_signals_one_send_in_31_and_is_acknowledged_once_in_63() {
    for (length, inline) in [(8, COUNT), (120, COUNT), (121, 0), (8248, 0)] {
        let send = |a: &mut Peer, _: &mut Peer| a.send(FIRST, length, Flags::empty());
        let [sender, receiver] = measure(&mut Peer::pair(&[]), 1, send);
        assert_eq!(sender, Cost { posts: COUNT, sends: COUNT, inline, signalled: COUNT / 31 });
        assert!(receiver.sends.abs_diff(COUNT / 63) <= 1, "{receiver:?}");
    }
}

#[test]
fn a_ping_pong_needs_no_acknowledgement() {
    let costs = measure(&mut Peer::pair(&[]), 1, |a, b| {
        a.send(FIRST, 8, Flags::MAY_WAIT) && b.send(FIRST, 8, Flags::MAY_WAIT)
    });
    for cost in costs {
        assert_eq!(cost, Cost { posts: COUNT, sends: COUNT, inline: COUNT, signalled: COUNT / 31 });
    }
}

#[test]
fn a_burst_shares_its_doorbells() {
    let send = |a: &mut Peer, _: &mut Peer| a.send(FIRST, 8, Flags::MAY_WAIT);
    let [sender, _] = measure(&mut Peer::pair(&[]), 31, send);
    // The first send is posted alone, then a full chain of 16, then the other 14.
    let posts = 3 * COUNT / 31;
    assert_eq!(sender, Cost { posts, sends: COUNT, inline: COUNT, signalled: COUNT / 31 });
}

#[test]
fn a_chain_of_transfers_in_place_shares_one_completion() {
    for kind in ["put", "get", "gathered"] {
        let mut peers = Peer::pair(&[]);
        let [a, b] = &peers;
        let (local, remote) = (Region::new(a, b), Region::new(b, a));
        let [cost, _] = measure(&mut peers, 16, |a, _| {
            let (buffer, target) = (local.buffer(4096), remote.at(0, Flags::MORE));
            let envelope = Envelope { word: a.stats(FIRST).sent, id: 1, flags: Flags::MORE };
            a.stats[0].sent += 1;
            // SAFETY: The region outlives the operations.
            let outcome = unsafe {
                match kind {
                    "put" => a.interface.put(FIRST, buffer, target, None),
                    "get" => a.interface.get(FIRST, buffer, target),
                    _ => a.interface.send_gathered(FIRST, envelope, &[1], &[buffer]),
                }
            };
            a.count(FIRST, outcome)
        });
        let chains = COUNT / 16;
        assert_eq!(cost, Cost { posts: chains, sends: COUNT, inline: 0, signalled: chains });
        assert_eq!(peers[0].stats(FIRST).completed, 2 * COUNT);
    }
}

#[test]
fn a_flush_posts_a_request_only_behind_an_unsignalled_one() {
    let [mut a, _b] = Peer::pair(&[]);
    let flush = |a: &mut Peer| {
        let (before, outcome) = (a.counters().sends, a.interface.flush(FIRST));
        a.count(FIRST, outcome);
        a.counters().sends - before
    };
    assert_eq!((flush(&mut a), a.stats(FIRST).later), (0, 0));
    a.send(FIRST, 8, Flags::empty());
    assert_eq!([flush(&mut a), flush(&mut a)], [1, 0]);
    a.send(FIRST, 8, Flags::MORE);
    assert_eq!(flush(&mut a), 1, "the message, and no other");
    a.progress();
    assert_eq!((a.stats(FIRST).later, a.stats(FIRST).completed), (4, 4));
}
