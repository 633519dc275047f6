//! Closing leaves nothing behind: no object, no buffer, and no use of the host's memory.

use uct::Flags;
use uct_verbs::simulated::Faults;

use super::peer::{FIRST, Peer, Region, WINDOW};

#[test]
fn closing_with_unread_messages_gives_their_buffers_back() {
    for (shares, is_attached) in [("y", true), ("y", false), ("n", true), ("n", false)] {
        let settings =
            [("RC_SRQ_ENABLE", shares), ("RC_RX_QUEUE_LEN", "128"), ("RC_TX_MAX_BUFS", "128")];
        let [mut a, mut b] = Peer::pair(&settings);
        for _ in 0..5 {
            let [ours, theirs] = a.handshake(&b).unwrap();
            let id = a.attach(ours);
            assert_eq!(a.flood(id, 1000), WINDOW);
            if is_attached {
                let id = b.attach(theirs);
                b.interface.close(id).unwrap();
            } else {
                b.progress();
                drop(theirs);
            }
            a.interface.close(id).unwrap();
            for peer in [&mut a, &mut b] {
                peer.wait(|peer| peer.counters().queue_pairs == 1);
            }
        }
        assert_eq!(a.flood(FIRST, 1000), WINDOW);
        assert_eq!((a.counters().not_ready, b.counters().overflows), (0, 0));
    }
}

#[test]
fn after_close_the_device_leaves_the_hosts_memory_alone() {
    // The second device never confirms the flush.
    for hold_completions in [false, true] {
        let [mut a, mut b] = Peer::pair(&[]);
        let (local, remote) = (Region::new(&a, &b), Region::new(&b, &a));
        let (other, _) = a.connect(&mut b);
        // SAFETY: The memory is alive, and nothing else uses it yet.
        unsafe { remote.buffer(8).pointer.write(7) };
        a.adapter.set_faults(Faults { hold_sends: true, hold_completions, ..Faults::default() });
        for flags in [Flags::empty(), Flags::MORE] {
            // SAFETY: The region outlives the endpoint.
            let get = unsafe { a.interface.get(FIRST, local.buffer(8), remote.at(0, flags)) };
            a.count(FIRST, get);
        }
        a.interface.close(FIRST).unwrap();
        a.adapter.set_faults(Faults::default());
        a.settle();
        assert_eq!((local.first_word(), a.stats(FIRST).completed), (0, 0));
        assert_eq!(a.flood(other, 8), WINDOW);
    }
}

#[test]
fn room_that_a_close_made_prevents_sleep() {
    let [mut a, mut b] = Peer::pair(&[]);
    let (local, remote) = (Region::new(&a, &b), Region::new(&b, &a));
    let (other, _) = a.connect(&mut b);
    let put = |a: &mut Peer, id, length| {
        // SAFETY: The region outlives the endpoints.
        let outcome = unsafe {
            a.interface.put(id, local.buffer(length), remote.at(0, Flags::empty()), None)
        };
        a.count(id, outcome)
    };
    while put(&mut a, other, 8) {}
    put(&mut a, FIRST, 1000);
    a.interface.close(FIRST).unwrap();
    assert!(!a.interface.arm().unwrap());
    assert!(put(&mut a, other, 8));
}

#[test]
fn dropping_everything_frees_every_object() {
    let [mut a, mut b] = Peer::pair(&[]);
    a.flood(FIRST, 1000);
    let (closed, _) = a.connect(&mut b);
    a.interface.close(closed).unwrap();
    let (unattached, adapters) = (a.handshake(&b), [a.adapter.clone(), b.adapter.clone()]);
    drop((a, b));
    drop(unattached);
    for adapter in adapters {
        assert_eq!((adapter.counters().objects, adapter.counters().registered_bytes), (0, 0));
    }
}
