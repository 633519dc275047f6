//! Rules for the end of a connection.

use super::Subject;
use super::host::{End, MANY_ENDPOINTS, Rig, SendKind, eventually};
use crate::{Flags, Status};

/// After the peer has gone, all that it flushed is delivered. Then the endpoint fails, once.
pub fn hang_up_delivers_and_then_fails(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    let (a, b) = rig.connect();
    let bystanders = rig.connect();
    for &kind in rig.kinds() {
        // These messages fill more than one batch of events.
        for length in 0..40 {
            rig.send(a, kind, length, Flags::MAY_WAIT);
        }
    }
    // The receiver progresses only if the flush cannot do without it.
    rig.wait("room for a flush", |rig| rig.node(a).flush(a.id));
    rig.progress_briefly(a, |history| history.is_settled());
    rig.wait("a flush", |rig| rig[a].is_settled());
    if !rig.kinds().is_empty() {
        // The peer leaves this unread.
        rig.ping(b);
    }

    let sent = rig.close(a, b);
    rig.hang_up(b);
    expect_failure(&mut rig, b);
    assert!(rig[b].received == sent, "{} of {} arrived", rig[b].received.len(), sent.len());
    rig.hang_up(b);
    rig.idle();
    rig.exchange(bystanders.0, bystanders.1);
}

/// A hang-up ends in failure even if the peer's end stays open and silent, as when its host dies,
/// and even if the endpoint was idle or could not send.
pub fn hang_up_needs_no_help_from_the_peer(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    let pairs = rig.connect_many(3);
    rig.idle();
    if !rig.kinds().is_empty() {
        rig.flood(pairs[0].1, SendKind::Packed, Flags::empty());
    }
    for &(a, b) in &pairs {
        rig[a].may_fail = true;
        rig.hang_up(b);
    }
    for (_, b) in pairs {
        expect_failure(&mut rig, b);
    }
    rig.idle();
}

/// A batch has room for one failure, and none of the others is lost or repeated.
pub fn each_of_many_hang_ups_fails_once(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    let pairs = rig.connect_many(MANY_ENDPOINTS);
    for &(a, b) in &pairs {
        rig.close(a, b);
        rig.hang_up(b);
    }
    for (_, b) in pairs {
        expect_failure(&mut rig, b);
    }
    rig.idle();
}

/// On return from `close`, the endpoint's buffers are free and it reports nothing more. The peer
/// gets a prefix of what was sent, intact, and its hang-up ends even in the middle of a body.
pub fn close_frees_outstanding_buffers(subject: &Subject) {
    let Some((mut rig, c, d)) = Rig::with_messages(subject, false) else { return };
    for &kind in rig.kinds() {
        for flags in [Flags::MAY_WAIT, Flags::UNTRACKED] {
            let (a, b) = rig.connect();
            rig.send(a, kind, 4 << 20, flags);
            rig.flood(a, kind, flags);
            rig.node(a).flush(a.id);
            let sent = rig.close(a, b);
            rig.hang_up(b);
            expect_failure(&mut rig, b);
            assert!(sent.starts_with(&rig[b].received), "what arrived is not what was sent");
        }
    }
    rig.exchange(c, d);
}

/// A closed endpoint's messages, completions and failure are not reported, not even to the next
/// endpoint with its id. Until there is one, a send to that id is an error.
pub fn close_withdraws_what_is_unreported(subject: &Subject) {
    let mut rig = Rig::new(subject, false);
    for reuses_at_once in [false, true] {
        let (a, b) = rig.connect();
        for &kind in rig.kinds() {
            rig.send(a, kind, 100, Flags::empty());
            rig.send(b, kind, 100, Flags::MORE);
        }
        rig.hang_up(b);
        let envelope = rig[a].envelope(Flags::empty());
        rig.close_both(a, b);
        let result = rig.node(a).interface.send_packed(a.id, envelope, 0, |_| {});
        assert!(result.is_err(), "a send on a closed endpoint gave {result:?}");
        if reuses_at_once {
            let (a, b) = rig.connect();
            rig.exchange(a, b);
        }
        rig.idle();
    }
}

/// Progresses only the side of `end` until that fails, and checks that it then refuses to send.
#[track_caller]
fn expect_failure(rig: &mut Rig<'_>, end: End) {
    eventually("the failure that follows a hang-up", || {
        rig.node(end).progress();
        rig[end].failure.is_some()
    });
    let failure = rig[end].failure.as_ref().unwrap();
    assert_eq!(failure.status(), Status::ConnectionReset, "{failure}");
    for &kind in rig.kinds() {
        let result = rig.node(end).send(end.id, kind, 0, Flags::empty());
        assert!(result.is_err(), "a send on a failed endpoint gave {result:?}");
    }
}
