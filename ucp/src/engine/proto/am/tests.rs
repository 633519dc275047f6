//! The frames of active messages.

use super::*;
use crate::engine::frame::{AM, RNDV_DATA, RTR, RTS, WANTS_REPLY, am_word};
use crate::engine::testing::{
    PEER, connected, deliver, frame, outcome, pending, sent, try_deliver, violation,
};

fn arrival(engine: &mut Engine, frame: &(u8, u64, Vec<u8>)) -> Arrival {
    let Ok(Some(Delivery::Message(arrival))) = try_deliver(engine, frame) else {
        panic!("no message")
    };
    arrival
}

#[test]
fn a_handler_is_given_the_header_and_the_data() {
    let engine = &mut connected(&[]);
    let message = arrival(engine, &frame(AM, am_word(9, 2) | WANTS_REPLY, &[], b"hhddd"));
    assert_eq!((message.id, message.header.len(), message.body.len()), (9, 2, 3));
    assert!(message.wants_reply && !message.is_rendezvous);
    assert_eq!(
        violation(engine, frame(AM, am_word(9, 6), &[], b"hhddd")),
        "a header outgrew its message"
    );
}

#[test]
fn the_data_of_a_rendezvous_moves_once_the_handler_receives() {
    let (engine, mut buffer) = (&mut connected(&[]), [0; 3]);
    let rts = frame(AM | RTS, am_word(9, 0), &[55, 3, 0, 0], &[]);
    assert!(arrival(engine, &rts).is_rendezvous);
    assert_eq!(sent(engine), []);
    let data = (&raw mut buffer[..]).into();
    // SAFETY: The buffer outlives the receive.
    let op = pending(unsafe { receive(engine, PEER, (&rts.2, true), data, Options::new()) });
    assert_eq!(sent(engine), [frame(RTR, 55, &[op.to_bits(), 3], &[])]);
    deliver(engine, frame(RNDV_DATA, op.to_bits(), &[0], b"abc"));
    assert_eq!((outcome(engine, op), &buffer), (Some(Ok(3)), b"abc"));
}
