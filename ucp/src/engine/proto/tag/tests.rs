//! Matching, frame by frame.

use super::*;
use crate::engine::frame::{ATS, RTR, RTS, RTS_CANCEL, TAG};
use crate::engine::owner;
use crate::engine::testing::{self, PEER, connected, deliver, frame, outcome, pending, sent};

#[test]
fn a_message_passes_receives_that_do_not_accept_it() {
    let (engine, mut buffers) = (&mut connected(&[]), [[0; 1]; 3]);
    let mut tags = [1, 2, 2].into_iter();
    let ops =
        buffers.each_mut().map(|it| pending(testing::receive(engine, tags.next().unwrap(), it)));
    deliver(engine, frame(TAG, 2, &[], b"a"));
    assert_eq!(ops.map(|op| owner::has_ended(engine, op)), [false, true, false]);
    deliver(engine, frame(TAG, 2, &[], b"b"));
    deliver(engine, frame(TAG, 1, &[], b"c"));
    assert_eq!(ops.map(|op| outcome(engine, op)), [const { Some(Ok(1)) }; 3]);
    assert_eq!(buffers.concat(), b"cab");
}

#[test]
fn an_unexpected_message_can_be_probed_and_is_truncated_to_its_receive() {
    let (engine, mut buffer) = (&mut connected(&[]), [0; 2]);
    deliver(engine, frame(TAG, 7, &[], b"abc"));
    assert_eq!(probe(engine, TagFilter::ANY), Ok(Some(Summary { word: 7, length: 3 })));
    let truncated = Error::Truncated { tag: 7, length: 3, capacity: 2 };
    assert_eq!((testing::receive(engine, 7, &mut buffer), &buffer), (Err(truncated), b"ab"));
    assert_eq!(probe(engine, TagFilter::ANY), Ok(None));
}

#[test]
fn a_receive_whose_rts_is_cancelled_keeps_its_place() {
    let (engine, mut buffers) = (&mut connected(&[]), [[0; 1]; 2]);
    let ops = buffers.each_mut().map(|buffer| pending(testing::receive(engine, 7, buffer)));
    assert_eq!(deliver(engine, frame(TAG | RTS, 7, &[55, 1, 0, 0], &[]))[0].0, RTR);
    deliver(engine, frame(RTS_CANCEL, 55, &[1], &[]));
    deliver(engine, frame(TAG, 7, &[], b"a"));
    assert_eq!(ops.map(|op| outcome(engine, op)), [Some(Ok(1)), None]);
}

#[test]
fn dropping_a_held_rts_answers_its_sender() {
    let engine = &mut connected(&[]);
    deliver(engine, frame(TAG | RTS, 7, &[55, 1000, 0, 0], &[]));
    let mut held = take(engine, 7.into()).unwrap().unwrap();
    assert_eq!((held.summary.length, held.data(), sent(engine)), (1000, None, vec![]));
    drop_held(engine, &mut held, None);
    assert_eq!(sent(engine), [frame(ATS, 55, &[0, 0], &[])]);
    assert_eq!(engine.connections[PEER].operations, 0);
}
