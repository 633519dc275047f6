//! Rules for messages: their sizes, their order, and the loan of their payloads.

use std::panic::resume_unwind;

use super::Subject;
use super::host::{Node, Rig, SendKind, assert_fails, sizes};
use crate::{Buffer, Flags, Message, Outcome, Status};

/// Short sends of every size arrive in order, with their id and word.
pub fn short_sends_arrive(subject: &Subject) {
    every_size_arrives(subject, SendKind::Short);
}

/// Packed sends of every size arrive in order, with their id and word.
pub fn packed_sends_arrive(subject: &Subject) {
    every_size_arrives(subject, SendKind::Packed);
}

/// Gathered sends of every size arrive in order, however they are cut into header and parts, and
/// their bodies into reads.
pub fn gathered_sends_arrive(subject: &Subject) {
    every_size_arrives(subject, SendKind::Gathered);
}

fn every_size_arrives(subject: &Subject, kind: SendKind) {
    let mut rig = Rig::new(subject, false);
    let (a, b) = rig.connect();
    if !rig.offers(a, kind) {
        return;
    }
    // Messages go one at a time in one direction, and back to back in the other.
    for length in sizes(rig.limit(kind)) {
        rig.send(a, kind, length, Flags::empty());
        rig.deliver(a, b);
    }
    for length in sizes(rig.limit(kind)) {
        rig.send(b, kind, length, Flags::empty());
    }
    rig.deliver(b, a);
}

/// Sends of all kinds, with any flags, keep one order while both sides send.
pub fn all_kinds_share_one_order(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    let kinds = rig.kinds();
    let flags = [Flags::empty(), Flags::MORE, Flags::MAY_WAIT, Flags::UNTRACKED, Flags::MAY_WAIT];
    let lengths = [0, 8, 47, 48, 49, 300, 2000, 1, 9000, 16, 70_000];
    for round in 0..3000 {
        let from = if round % 7 < 4 { a } else { b };
        rig.send(from, kinds[round % kinds.len()], lengths[round % 11], flags[round % 5]);
        if round % 13 == 0 {
            rig.node(from).progress();
        }
    }
    rig.deliver(a, b);
    rig.deliver(b, a);
}

/// One byte too many is an error, which sends nothing and leaves the endpoint usable.
pub fn a_send_over_the_limit_is_refused(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    rig.exchange(a, b);
    let envelope = rig[a].envelope(Flags::empty());
    for &kind in rig.kinds() {
        // Pages of zeros cost nothing until they are touched.
        let payload = vec![0; rig.limit(kind) + 1];
        let interface = &mut rig.node(a).interface;
        let result = match kind {
            SendKind::Short => interface.send_short(a.id, envelope, &payload),
            SendKind::Packed => interface.send_packed(a.id, envelope, payload.len(), |_| {}),
            // SAFETY: The part outlives the send, unless that is accepted, which ends the rule.
            SendKind::Gathered => unsafe {
                let header = &[0; Message::MIN_START + 1];
                let result = interface.send_gathered(a.id, envelope, header, &[]);
                assert_fails(result, Status::ExceedsLimit, "a header over the limit");
                let part = Buffer::new(payload.as_ptr(), payload.len() - 1);
                interface.send_gathered(a.id, envelope, &[0], &[part])
            },
        };
        assert_fails(result, Status::ExceedsLimit, &format!("a {kind:?} send over the limit"));
    }
    let result = rig.node(a).interface.send_packed(a.id, envelope, usize::MAX, |_| {});
    assert_fails(result, Status::ExceedsLimit, "a send of the largest length there is");
    rig.exchange(a, b);
}

/// A panic in the host's `pack` is an error. Nothing of that message is sent, and its neighbours
/// are intact.
pub fn a_panic_while_packing_harms_nothing(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    for flags in [Flags::empty(), Flags::MORE, Flags::UNTRACKED] {
        for length in [0, 100, rig.limit(SendKind::Packed)] {
            rig.send(a, SendKind::Packed, 50, flags);
            let envelope = rig[a].envelope(flags);
            rig.wait("room", |rig| {
                let result = rig.node(a).interface.send_packed(a.id, envelope, length, |room| {
                    room.fill(0xee);
                    resume_unwind(Box::new("a fault in the host"));
                });
                assert!(matches!(result, Err(_) | Ok(Outcome::NoRoom)), "it gave {result:?}");
                result.is_err()
            });
            rig.send(a, SendKind::Packed, 60, flags);
            rig.deliver(a, b);
        }
    }
}

/// Until the next `progress`, no send by either side changes a payload that was delivered.
pub fn lent_payloads_outlast_sends(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    for &kind in rig.kinds() {
        rig.flood(a, kind, Flags::empty());
        // The host checks each loan as it ends: here, after the floods.
        for _ in 0..2 {
            rig.node(b).progress();
            rig.flood(a, SendKind::Packed, Flags::empty());
            rig.flood(b, SendKind::Packed, Flags::empty());
        }
        rig.deliver(a, b);
        rig.deliver(b, a);
    }
}

/// While the host has not fetched a body, the endpoint reports no later message, and others go on.
pub fn an_unread_body_holds_later_messages_back(subject: &Subject) {
    let Some((mut rig, a, b)) = Rig::with_messages(subject, false) else { return };
    let (c, d) = rig.connect();
    for &kind in rig.kinds() {
        rig.node(b).pieces = &[];
        rig.send(a, kind, 100_000, Flags::empty());
        let small_was_sent = rig.try_send(a, SendKind::Packed, 8, Flags::empty());
        rig.idle();
        rig.ping(c);
        rig.deliver(c, d);
        if rig[b].body.is_some() {
            let held = 1 + usize::from(small_was_sent);
            assert_eq!(rig[b].received.len() + held, rig[a].sent.len());
        }
        rig.node(b).pieces = Node::ODD_PIECES;
        rig.deliver(a, b);
    }
}
