//! The frames of eager messages.

use crate::Error;
use crate::engine::frame::{FIRST, MIDDLE, TAG};
use crate::engine::operation::Posted;
use crate::engine::owner;
use crate::engine::testing::*;

const EAGER: &[(&str, &str)] = &[("RNDV_THRESH", "inf")];

#[test]
fn a_long_message_is_a_first_fragment_and_then_middle_ones() {
    let (engine, bytes) = (&mut connected(EAGER), pattern(600));
    assert!(matches!(send(engine, 7, &bytes[..FRAME]), Ok(Posted::Done(_))));
    assert!(matches!(send(engine, 7, &bytes), Ok(Posted::Done(_))));
    let expected = [
        frame(TAG, 7, &[], &bytes[..FRAME]),
        frame(TAG | FIRST, 7, &[600], &bytes[..192]),
        frame(MIDDLE, 7, &[], &bytes[192..448]),
        frame(MIDDLE, 7, &[], &bytes[448..]),
    ];
    assert_eq!(sent(engine), expected);
}

#[test]
fn sends_wait_in_order_for_room_and_can_be_cancelled_meanwhile() {
    let engine = &mut connected(EAGER);
    WIRE.with_borrow_mut(|wire| wire.is_full = true);
    let sends = [1, 2, 3].map(|tag| pending(send(engine, tag, b"x")));
    owner::cancel(engine, sends[1]);
    assert_eq!(sent(engine), []);
    WIRE.with_borrow_mut(|wire| wire.is_full = false);
    assert_eq!(sent(engine), [frame(TAG, 1, &[], b"x"), frame(TAG, 3, &[], b"x")]);
    assert_eq!(
        sends.map(|op| outcome(engine, op)),
        [Ok(0), Err(Error::Cancelled), Ok(0)].map(Some)
    );
}

#[test]
fn a_broken_lane_fails_the_send_and_the_connection() {
    let engine = &mut connected(EAGER);
    WIRE.with_borrow_mut(|wire| wire.is_broken = true);
    assert!(matches!(send(engine, 1, b"x"), Err(Error::ConnectionLost(_))));
    assert!(engine.status(PEER).is_err());
}

#[test]
fn fragments_reach_a_receive_that_is_posted_before_or_among_them() {
    for is_posted_first in [true, false] {
        let (engine, mut buffer) = (&mut connected(EAGER), [0; 6]);
        let early = is_posted_first.then(|| pending(receive(engine, 7, &mut buffer)));
        deliver(engine, frame(TAG | FIRST, 7, &[6], b"abc"));
        let op = early.unwrap_or_else(|| pending(receive(engine, 7, &mut buffer)));
        assert_eq!(outcome(engine, op), None);
        deliver(engine, frame(MIDDLE, 0, &[], b"def"));
        assert_eq!((outcome(engine, op), &buffer), (Some(Ok(6)), b"abcdef"));
    }
}

#[test]
fn fragments_out_of_turn_break_the_protocol() {
    let engine = &mut connected(EAGER);
    assert_eq!(violation(engine, frame(MIDDLE, 0, &[], b"a")), "a fragment of no message");
    deliver(engine, frame(TAG | FIRST, 7, &[4], b"abc"));
    assert_eq!(
        violation(engine, frame(TAG | FIRST, 7, &[4], b"a")),
        "a message began inside another"
    );
    assert_eq!(violation(engine, frame(MIDDLE, 0, &[], b"de")), "a message outgrew its length");
}
