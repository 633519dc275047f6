//! The frames of each variant of rendezvous, from either side.

use ucs::Status;

use super::rts::{ControlWord, MappedSource, Source};
use super::*;
use crate::Error;
use crate::engine::frame::{
    ATS, RECALL, RECALL_DATA, RNDV_DATA, RTR, RTS, RTS_CANCEL, TAG, THROTTLE,
};
use crate::engine::owner;
use crate::engine::testing::{
    self, Frame, PEER, WIRE, connected, deliver, frame, outcome, pattern, pending, sent, violation,
};

const AM: &[(&str, &str)] = &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "am")];
const GET: &[(&str, &str)] = &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "get_zcopy")];
/// The peer's ids for its send and its receive.
const SEND: u64 = 55;
const RECEIVE: u64 = 66;

fn rts(send: u64, length: usize, source: Source<'_>) -> Frame {
    let mut bytes = Vec::new();
    Rts { send, length, source }.write(&mut bytes);
    frame(TAG | RTS, 7, &[], &bytes)
}

fn readable(bytes: &[u8]) -> Source<'static> {
    Source::Readable {
        address: bytes.as_ptr().expose_provenance() as u64,
        interfaces: super::rts::Interfaces::new(0, [].into_iter()),
        key: &[1, 0, 0, 0, 0, 0, 0, 0],
        control: None,
    }
}

fn ats(send: u64, code: i32) -> Frame {
    frame(ATS, send, &[code as u64, 0], &[])
}

#[test]
fn a_sender_sends_what_the_rtr_asks_for() {
    let (engine, bytes) = (&mut connected(AM), pattern(1000));
    let op = pending(testing::send(engine, 7, &bytes));
    assert_eq!(sent(engine), [rts(op.to_bits(), 1000, Source::Sender)]);
    assert_eq!(
        violation(engine, frame(RTR, op.to_bits(), &[RECEIVE, 1001], &[])),
        "an RTR for more data than the RTS has"
    );
    let data = [
        frame(RNDV_DATA, RECEIVE, &[0], &bytes[..192]),
        frame(RNDV_DATA, RECEIVE, &[192], &bytes[192..300]),
    ];
    assert_eq!(deliver(engine, frame(RTR, op.to_bits(), &[RECEIVE, 300], &[])), data);
    assert_eq!(outcome(engine, op), Some(Ok(0)));
}

#[test]
fn a_receiver_asks_for_what_fits_and_takes_each_byte_once() {
    let (engine, mut buffer) = (&mut connected(AM), [0; 4]);
    let op = pending(testing::receive(engine, 7, &mut buffer));
    let [(RTR, SEND, rtr)] = &deliver(engine, rts(SEND, 5, Source::Sender))[..] else {
        panic!("no RTR")
    };
    let ([receive, 4], _) = crate::engine::frame::split(rtr).unwrap() else { panic!("{rtr:?}") };
    assert_eq!(violation(engine, rts(SEND, 5, Source::Sender)), "a second RTS for one send");
    deliver(engine, frame(RNDV_DATA, receive, &[0], b"ab"));
    assert_eq!(violation(engine, frame(RNDV_DATA, receive, &[0], b"ab")), "data out of place");
    assert_eq!(
        violation(engine, frame(RNDV_DATA, receive, &[2], b"cde")),
        "data that was not asked for"
    );
    assert_eq!(deliver(engine, frame(RNDV_DATA, receive, &[2], b"cd")), []);
    let truncated = Error::Truncated { tag: 7, length: 5, capacity: 4 };
    assert_eq!((outcome(engine, op), &buffer), (Some(Err(truncated)), b"abcd"));
}

#[test]
fn a_sender_that_has_given_a_key_waits_for_the_ats() {
    let (engine, bytes) = (&mut connected(GET), pattern(1000));
    let ops = [(); 2].map(|()| pending(testing::send(engine, 7, &bytes)));
    assert_eq!(sent(engine), ops.map(|op| rts(op.to_bits(), 1000, readable(&bytes))));
    deliver(engine, ats(ops[0].to_bits(), 0));
    deliver(engine, ats(ops[1].to_bits(), Status::Rejected.code()));
    let statuses = ops.map(|op| outcome(engine, op).unwrap().map_err(|error| error.status()));
    assert_eq!(statuses, [Ok(0), Err(Status::Rejected)]);
}

#[test]
fn a_receiver_reads_the_data_and_ends_only_once_its_ats_has_gone() {
    let (engine, bytes, mut buffer) = (&mut connected(GET), pattern(2500), vec![0; 2500]);
    let op = pending(testing::receive(engine, 7, &mut buffer));
    WIRE.with_borrow_mut(|wire| wire.is_full = true);
    deliver(engine, rts(SEND, 2500, readable(&bytes)));
    assert_eq!(outcome(engine, op), None);
    WIRE.with_borrow_mut(|wire| wire.is_full = false);
    assert_eq!(sent(engine), [ats(SEND, 0)]);
    assert_eq!((outcome(engine, op), &buffer), (Some(Ok(2500)), &bytes));
}

#[test]
fn a_receiver_that_cannot_read_or_map_sends_an_rtr() {
    let mapped = MappedSource {
        address: 4096,
        region: 1,
        control: ControlWord { region: 2, address: 8192 },
    };
    for source in [readable(b"abc"), Source::Mapped(mapped)] {
        let (engine, mut buffer) = (&mut connected(GET), [0; 3]);
        WIRE.with_borrow_mut(|wire| wire.get_error = Some(ucs::error!(Unsupported, "forbidden")));
        pending(testing::receive(engine, 7, &mut buffer));
        assert!(
            matches!(deliver(engine, rts(SEND, 3, source))[..], [(RTR, SEND, _)]),
            "{source:?}"
        );
    }
}

#[test]
fn inline_data_is_acknowledged_when_it_is_matched() {
    let (engine, mut buffer) = (&mut connected(&[]), [0; 3]);
    assert_eq!(deliver(engine, rts(SEND, 3, Source::Inline(b"abc"))), []);
    testing::receive(engine, 7, &mut buffer).map(drop).unwrap();
    assert_eq!((sent(engine), &buffer), (vec![ats(SEND, 0)], b"abc"));
}

#[test]
fn only_the_receiver_can_cancel_a_send_that_it_could_read() {
    for (settings, is_final) in [(AM, true), (GET, false)] {
        let engine = &mut connected(settings);
        let op = pending(testing::send(engine, 7, b"abc"));
        owner::cancel(engine, op);
        assert_eq!(
            sent(engine)[1..],
            [frame(RTS_CANCEL, op.to_bits(), &[is_final.into(), 0], &[])]
        );
        assert_eq!(owner::has_ended(engine, op), is_final);
        deliver(engine, ats(op.to_bits(), Status::Cancelled.code()));
        assert_eq!(outcome(engine, op), Some(Err(Error::Cancelled)));
    }
    let engine = &mut connected(GET);
    deliver(engine, rts(SEND, 3, readable(b"abc")));
    assert_eq!(
        deliver(engine, frame(RTS_CANCEL, SEND, &[0], &[])),
        [ats(SEND, Status::Cancelled.code())]
    );
    assert!(!has_waiting_rts(&engine.connections[PEER]));
}

#[test]
fn a_throttled_message_can_be_recalled_once() {
    let engine = &mut connected(&[]);
    deliver(engine, frame(THROTTLE, 1, &[], &[]));
    let send = pending(testing::send(engine, 7, b"abc")).to_bits();
    assert_eq!(sent(engine), [rts(send, 3, Source::Recallable)]);
    assert_eq!(
        deliver(engine, frame(RECALL, send, &[], &[])),
        [frame(RECALL_DATA, send, &[], b"abc")]
    );
    assert_eq!(
        violation(engine, frame(RECALL, send, &[], &[])),
        "a recall of data that was not offered"
    );
}

#[test]
fn the_end_of_the_connection_fails_both_sides() {
    let (engine, mut buffer) = (&mut connected(AM), [0; 3]);
    let ops = [
        pending(testing::send(engine, 7, b"abc")),
        pending(testing::receive(engine, 7, &mut buffer)),
    ];
    deliver(engine, rts(SEND, 3, Source::Sender));
    engine.abort(PEER);
    assert_eq!(ops.map(|op| outcome(engine, op)), [const { Some(Err(Error::Cancelled)) }; 2]);
}
