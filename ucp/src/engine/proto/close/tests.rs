//! The frames of a close.

use super::*;
use crate::engine::frame::{ATS, BYE};
use crate::engine::testing::{
    Frame, PEER, WIRE, connected, deliver, frame, outcome, pending, send, sent,
};

fn bye() -> Frame {
    frame(BYE, 0, &[0, 0], &[])
}

fn begin_close(engine: &mut Engine, policy: ClosePolicy) -> Result<Posted> {
    close(engine, PEER, policy, true, Options::new())
}

#[test]
fn the_connection_ends_once_both_sides_have_sent_bye() {
    let engine = &mut connected(&[]);
    assert_eq!(deliver(engine, bye()), []);
    assert_eq!(engine.status(PEER), Ok(()));
    assert!(matches!(begin_close(engine, ClosePolicy::AwaitAll), Ok(Posted::Done(_))));
    assert_eq!((sent(engine), engine.status(PEER)), (vec![bye()], Err(Error::Closed)));
}

#[test]
fn a_side_with_no_endpoint_answers_a_bye_by_itself() {
    let engine = &mut connected(&[]);
    engine.connections[PEER].is_owned = false;
    assert_eq!(deliver(engine, bye()), [bye()]);
}

#[test]
fn the_policy_says_whether_bye_waits_for_an_unmatched_send() {
    for (policy, waits) in [(ClosePolicy::AwaitAll, true), (ClosePolicy::LeaveUnmatched, false)] {
        let engine = &mut connected(&[("RNDV_THRESH", "0")]);
        let op = pending(send(engine, 7, b"abc"));
        assert_eq!(matches!(begin_close(engine, policy), Ok(Posted::Pending(_))), waits);
        assert_eq!(sent(engine).contains(&bye()), !waits);
        assert_eq!(deliver(engine, frame(ATS, op.to_bits(), &[0], &[])).contains(&bye()), waits);
        assert_eq!(outcome(engine, op), Some(Ok(0)));
    }
}

#[test]
fn a_close_times_out_only_after_its_grace_period() {
    let engine = &mut connected(&[]);
    WIRE.with_borrow_mut(|wire| wire.is_full = true);
    let op = pending(begin_close(engine, ClosePolicy::AwaitAll));
    for expected in [None, Some(Err(Error::CloseTimedOut))] {
        on_timer(engine, PEER);
        engine.purge();
        assert_eq!(outcome(engine, op), expected);
    }
}
