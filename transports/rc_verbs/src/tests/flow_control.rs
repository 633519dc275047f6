//! Flow control when credits outrun completions. Each scenario passes as it is, and fails with the
//! [`InjectedBug`] that it is there to catch.

use std::time::Duration;

use uct::Flags;
use uct_verbs::simulated::Faults;

use super::peer::{FIRST, Peer, WINDOW};
use crate::injected_bug::{InjectedBug, PRESENT};

macro_rules! catches {
    ($scenario:ident, $bug:ident, $symptom:literal) => {
        mod $scenario {
            use super::*;

            #[test]
            fn as_built() {
                $scenario();
            }

            #[test]
            #[should_panic(expected = $symptom)]
            fn not_with_the_bug() {
                PRESENT.set(Some(InjectedBug::$bug));
                $scenario();
            }
        }
    };
}

catches!(credits_do_not_free_slots, OneWindow, "cannot post a send: Cannot allocate memory");
fn credits_do_not_free_slots() {
    let [mut a, mut b] = Peer::pair(&[]);
    a.hold_completions(true);
    for _ in 0..5 {
        a.flood(FIRST, 8);
        b.settle();
        a.settle();
    }
    assert_eq!(b.stats(FIRST).received, WINDOW);
    a.hold_completions(false);
    a.settle();
    assert!(a.flood(FIRST, 8) > 0);
}

catches!(credits_do_not_wait_for_completions, WithheldCredits, "no credits came");
fn credits_do_not_wait_for_completions() {
    let [mut a, mut b] = Peer::pair(&[]);
    b.hold_completions(true);
    assert_eq!(b.flood(FIRST, 8), WINDOW);
    assert_eq!(a.flood(FIRST, 8), WINDOW);
    b.settle();
    a.settle();
    assert!(a.flood(FIRST, 8) > 0, "no credits came");
}

catches!(acknowledgements_fit_in_a_full_queue, UncountedAcknowledgements, "the queue overflowed");
fn acknowledgements_fit_in_a_full_queue() {
    let [mut a, mut b] = Peer::pair(&[]);
    b.hold_completions(true);
    b.flood(FIRST, 8);
    for _ in 0..10 {
        a.flood(FIRST, 8);
        b.settle();
        assert_eq!(b.counters().overflows, 0, "the queue overflowed");
        a.settle();
    }
    // Three acknowledgements are out. The credits that could not be sent are not forgotten.
    assert_eq!((b.counters().sends, a.flood(FIRST, 8)), (WINDOW + 3, 0));
    b.hold_completions(false);
    b.settle();
    a.settle();
    let until_the_slots_ran_out = a.flood(FIRST, 8);
    a.settle();
    assert_eq!(until_the_slots_ran_out + a.flood(FIRST, 8), WINDOW);
}

catches!(a_send_completion_before_arm_is_seen, SendsNotPolledAgain, "slept through it");
fn a_send_completion_before_arm_is_seen() {
    let [mut a, _b] = Peer::pair(&[]);
    a.send(FIRST, 8, Flags::empty());
    let flush = a.interface.flush(FIRST);
    a.count(FIRST, flush);
    assert_stays_awake(&mut a);
    assert_eq!(a.stats(FIRST).completed, 1);
}

catches!(a_message_before_arm_is_seen, ReceivesNotPolledAgain, "slept through it");
fn a_message_before_arm_is_seen() {
    let [mut a, mut b] = Peer::pair(&[]);
    a.send(FIRST, 8, Flags::empty());
    assert_stays_awake(&mut b);
    assert_eq!(b.stats(FIRST).received, 1);
}

fn assert_stays_awake(peer: &mut Peer) {
    assert!(!peer.interface.arm().unwrap() || peer.is_woken(Duration::ZERO), "slept through it");
    peer.progress();
}

#[test]
fn two_floods_neither_deadlock_nor_overrun_a_queue() {
    for (shares, lag) in [("y", 0), ("y", 40), ("n", 0), ("n", 40)] {
        let [mut a, mut b] = Peer::pair(&[("RC_SRQ_ENABLE", shares), ("RC_FC_WND_SIZE", "16")]);
        a.adapter.set_faults(Faults { completion_lag: lag, ..Faults::default() });
        for round in 0..3000 {
            // Each side has periods in which it only receives.
            for (peer, period) in [(&mut a, 100), (&mut b, 170)] {
                if round / period % 2 == 0 {
                    peer.flood(FIRST, round % 500);
                }
                peer.progress();
            }
        }
        (0..3).for_each(|_| [&mut a, &mut b].into_iter().for_each(Peer::settle));
        for (from, to) in [(&a, &b), (&b, &a)] {
            assert!(from.stats(FIRST).sent > 1000, "{:?}", from.stats(FIRST));
            assert_eq!(from.stats(FIRST).sent, to.stats(FIRST).received);
            assert_eq!((from.counters().overflows, from.counters().not_ready), (0, 0));
        }
    }
}

#[test]
fn a_shared_queue_backs_every_credit_up_to_its_limit_and_loses_nothing_beyond() {
    for (limit, is_overdrawn) in [("512", false), ("256", true)] {
        let [mut a, mut b] = Peer::pair(&[("RC_RX_QUEUE_LEN", limit)]);
        let ids: Vec<_> = (0..3).map(|_| a.connect(&mut b).0).chain([FIRST]).collect();
        ids.iter().for_each(|&id| assert_eq!(a.flood(id, 8), WINDOW));
        assert_eq!(a.counters().not_ready > 0, is_overdrawn);
        (0..4).for_each(|_| b.settle());
        ids.iter().for_each(|&id| assert_eq!(b.stats(id).received, WINDOW));
    }
}

#[test]
fn idle_endpoints_cannot_keep_all_the_send_buffers() {
    let [mut a, mut b] = Peer::pair(&[("RC_TX_MAX_BUFS", "16"), ("RC_TX_CQ_LEN", "32")]);
    for length in [1000, 8] {
        for _ in 0..40 {
            let (id, _) = a.connect(&mut b);
            assert!(a.send(id, length, Flags::empty()));
            a.progress();
        }
    }
}

#[test]
fn messages_for_an_unattached_endpoint_take_no_room_from_the_others() {
    let [mut a, mut b] = Peer::pair(&[("RC_RX_QUEUE_LEN", "128")]);
    let early: Vec<_> = (0..3)
        .map(|_| {
            let [ours, theirs] = a.handshake(&b).unwrap();
            let id = a.attach(ours);
            assert_eq!(a.flood(id, 8), WINDOW);
            b.settle();
            theirs
        })
        .collect();
    assert_eq!(a.flood(FIRST, 8), WINDOW);
    assert_eq!(a.counters().not_ready, 0);
    for endpoint in early {
        let id = b.attach(endpoint);
        b.settle();
        assert_eq!(b.stats(id).received, WINDOW);
    }
}
