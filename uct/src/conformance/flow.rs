//! Rules for when a send is accepted, when it is complete, and what that promises.

use super::Subject;
use super::host::{End, Rig, SendKind};
use crate::Flags;

/// A peer that takes nothing leads to `NoRoom`. What was accepted arrives once, what was refused
/// never does, and room comes back.
pub fn a_flood_is_refused_and_nothing_is_lost(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    for &kind in rig.kinds() {
        for flags in [Flags::empty(), Flags::MAY_WAIT] {
            rig.flood(a, kind, flags);
            rig.deliver(a, b);
        }
    }
    rig.idle();
    rig.exchange(a, b);
}

/// A send that answered `Done` arrives although its sender makes no further call.
pub fn done_needs_no_more_calls(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    for &kind in rig.kinds() {
        for flags in [Flags::empty(), Flags::MAY_WAIT, Flags::MORE] {
            for _ in 0..3 {
                rig.send(a, kind, 8, flags);
            }
            receive_what_is_promised(&mut rig, a, b);
            rig.deliver(a, b);
        }
        rig.flood(a, kind, Flags::empty());
        receive_what_is_promised(&mut rig, a, b);
        rig.deliver(a, b);
    }
}

/// An untracked send never answers `Later`, so it arrives with no further call: even behind held
/// sends, and even if there was room for only a part of it.
pub fn untracked_needs_no_more_calls(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    for kind in [SendKind::Short, SendKind::Packed] {
        for flags in [Flags::UNTRACKED, Flags::UNTRACKED | Flags::MORE] {
            rig.send(a, kind, 8, Flags::MORE);
            rig.send(a, kind, 8, flags);
            rig.receive_unaided(b, rig[a].sent.len());
            rig.flood(a, kind, flags);
            rig.receive_unaided(b, rig[a].sent.len());
            rig.deliver(a, b);
        }
    }
}

/// Each operation that answered `Later` is counted once, the oldest first, and from then on needs
/// neither its buffers nor its sender.
pub fn completions_count_in_order(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    for &kind in rig.kinds() {
        rig.flood(a, kind, Flags::MAY_WAIT);
        // The receiver takes a little at a time, so that the queue completes in parts.
        for round in 0..200 {
            rig.node(b).progress();
            rig.node(a).progress();
            if round % 10 == 0 {
                rig.node(a).flush(a.id);
            }
            rig.try_send(a, kind, 200_000, Flags::MAY_WAIT);
        }
        receive_what_is_promised(&mut rig, a, b);
        rig.deliver(a, b);
    }
    rig.idle();
}

/// One `progress` starts the sends that were allowed to wait.
pub fn progress_drains_held_sends(subject: &Subject) {
    held_sends_are_drained(subject, |rig, end| rig.node(end).progress());
}

/// One `arm` starts the sends that were allowed to wait.
pub fn arm_drains_held_sends(subject: &Subject) {
    held_sends_are_drained(subject, |rig, end| _ = rig.node(end).arm());
}

/// One `flush` starts the sends that were allowed to wait.
pub fn flush_drains_held_sends(subject: &Subject) {
    held_sends_are_drained(subject, |rig, end| assert!(rig.node(end).flush(end.id), "no room"));
}

/// Once a flush is complete, the peer's side holds everything: the sender may close and exit.
pub fn after_a_flush_the_sender_may_leave(subject: &Subject) {
    for flags in [Flags::MAY_WAIT, Flags::UNTRACKED] {
        let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
        rig.flood(a, SendKind::Packed, flags);
        rig.flush(a);
        // Closing a socket with unread bytes resets it, which destroys what is still queued.
        rig.ping(b);
        let sent = rig.close(a, b);
        rig.receive_unaided(b, sent.len());
        assert!(rig[b].received == sent, "what arrived is not what was sent");
    }
}

fn held_sends_are_drained(subject: &Subject, drain: impl Fn(&mut Rig<'_>, End)) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, true) else { return };
    for &kind in rig.kinds() {
        for flags in [Flags::MAY_WAIT, Flags::MORE] {
            for length in [8, 0, 100, 8] {
                rig.send(a, kind, length, flags);
            }
            drain(&mut rig, a);
            rig.receive_unaided(b, rig[a].sent.len());
            rig.deliver(a, b);
        }
    }
}

#[track_caller]
fn receive_what_is_promised(rig: &mut Rig<'_>, from: End, to: End) {
    rig.receive_unaided(to, rig[from].promised);
}
