//! The frames of a stream.

use super::*;
use crate::engine::frame::{BYE, STOP_SENDING, STREAM, TAG, THROTTLE};
use crate::engine::operation::{Options, Posted};
use crate::engine::proto::flow::Throttle;
use crate::engine::proto::{close, eager};
use crate::engine::testing::{self, PEER, connected, data, deliver, frame, outcome, pending, sent};

fn write(engine: &mut Engine, bytes: &'static [u8]) -> Result<Posted> {
    let header = header(engine, PEER)?;
    // SAFETY: The bytes are static.
    unsafe { eager::send(engine, PEER, header, data(bytes), Options::new()) }
}

fn read_into(engine: &mut Engine, buffer: &mut [u8], wait_all: bool) -> OperationId {
    let (data, kind) = ((&raw mut *buffer).into(), StreamReceive::new(wait_all));
    // SAFETY: The test keeps the buffer.
    pending(unsafe { receive(engine, PEER, data, kind, Options::new()) })
}

#[test]
fn bytes_cross_the_boundaries_of_frames_and_receives_until_the_bye() {
    let (engine, mut all, mut some) = (&mut connected(&[]), [0; 3], [0; 9]);
    let ops = [read_into(engine, &mut all, true), read_into(engine, &mut some, false)];
    for bytes in [&b"ab"[..], b"cde", b"f"] {
        deliver(engine, frame(STREAM, 0, &[], bytes));
    }
    assert_eq!(ops.map(|op| outcome(engine, op)), [Some(Ok(3)), Some(Ok(2))]);
    assert_eq!((&all, &some[..2]), (b"abc", &b"de"[..]));
    deliver(engine, frame(BYE, 0, &[], &[]));
    assert_eq!(
        [(); 2].map(|()| take_chunk(engine, PEER)),
        [Ok(Some(b"f".to_vec())), Ok(Some(vec![]))]
    );
}

#[test]
fn a_throttled_stream_lets_messages_pass() {
    let engine = &mut connected(&[]);
    deliver(engine, frame(THROTTLE, Throttle::STREAM.bits().into(), &[], &[]));
    pending(write(engine, b"stream"));
    testing::send(engine, 7, b"message").map(drop).unwrap();
    assert_eq!(sent(engine), [frame(TAG, 7, &[], b"message")]);
    assert_eq!(deliver(engine, frame(THROTTLE, 0, &[], &[])), [frame(STREAM, 0, &[], b"stream")]);
}

#[test]
fn a_stream_that_nobody_reads_is_stopped() {
    let engine = &mut connected(&[]);
    deliver(engine, frame(STOP_SENDING, 0, &[], &[]));
    assert_eq!(write(engine, b"x").unwrap_err().status(), ucs::Status::ConnectionReset);
    close::drop_handle(engine, PEER);
    assert_eq!(
        deliver(engine, frame(STREAM, 0, &[], b"x")),
        [frame(STOP_SENDING, 0, &[0, 0], &[])]
    );
    assert_eq!(deliver(engine, frame(STREAM, 0, &[], b"x")), []);
}
