//! An engine with one connection whose peer is the test: that gives it frames, and reads the frames
//! that it sends. There is no transport, no socket and no service thread.

use std::{mem, ptr};

use ucs::ptr_map::Key;
use uct::{Message, Parcel};

use super::connection::{Interfaces, WorkerStats};
use super::frame::Violation;
use super::operation::{Data, Delivery, Options, Posted, Summary, Token};
use super::proto::{eager, tag};
use super::{ConnectionId, Engine, OperationId, owner, proto};
pub(crate) use crate::recorder::{FRAME, WIRE};
use crate::select::{Selector, fixtures};
use crate::wireup::{Lanes, Origin};
use crate::{Address, Result, recorder};

/// The id of the one connection.
pub(crate) const PEER: ConnectionId = 0;

/// The id, the word and the payload of a frame.
pub(crate) type Frame = (u8, u64, Vec<u8>);

pub(crate) fn frame(id: u8, word: u64, numbers: &[u64], bytes: &[u8]) -> Frame {
    let numbers = numbers.iter().flat_map(|number| number.to_le_bytes());
    (id, word, numbers.chain(bytes.iter().copied()).collect())
}

/// Bytes that differ from their neighbours.
pub(crate) fn pattern(length: usize) -> Vec<u8> {
    (1..=251).cycle().take(length).collect()
}

/// The id of an operation that must be pending.
pub(crate) fn pending(posted: Result<Posted>) -> OperationId {
    let Ok(Posted::Pending(Token(op))) = posted else { panic!("it has ended: {posted:?}") };
    op
}

pub(crate) fn data(bytes: &[u8]) -> Data {
    ptr::from_ref(bytes).cast_mut().into()
}

pub(crate) fn connected(settings: &[(&str, &str)]) -> Engine {
    let context = recorder::context(1, settings);
    let (interfaces, connectors) = Interfaces::open(&context).unwrap();
    let [local, peer] = [1, 2].map(|worker| {
        let interface = fixtures::interface("recorder", "0", context.resources()[0].capabilities);
        let mut identity = fixtures::worker(worker, 1, vec![interface]);
        identity.context = context.0.id;
        Address::new(identity).unwrap()
    });
    let selector = Selector {
        local: local.identity(),
        remote: peer.identity(),
        is_local_socket: true,
        expected_endpoints: 1,
        max_rails: 1,
        veto: &|_| None,
    };
    let (endpoint, _) = connectors[0].as_ref().unwrap().accept(&[], Parcel::default()).unwrap();
    let lanes = Lanes {
        plan: selector.select().unwrap(),
        endpoints: vec![endpoint],
        rejections: Vec::new(),
    };

    let mut engine =
        Engine::new(context, interfaces, None, WorkerStats::new(1, String::new(), "single"));
    assert_eq!(engine.connection_of(Key::from_bits(1 << 32).unwrap(), &peer), PEER);
    engine.on_connected(PEER, (&local, &peer), Origin::default(), (lanes, None));
    engine.take_ownership(PEER);
    engine.add_handle(PEER);
    engine
}

/// The frames that the engine has sent since the last call, once it has dispatched its queues.
pub(crate) fn sent(engine: &mut Engine) -> Vec<Frame> {
    engine.dispatch_scheduled();
    WIRE.with_borrow_mut(|wire| mem::take(&mut wire.frames))
}

/// Gives the engine a frame.
pub(crate) fn try_deliver(
    engine: &mut Engine,
    (id, word, payload): &Frame,
) -> Result<Option<Delivery>, Violation> {
    proto::on_frame(engine, PEER, 0, Message { id: *id, word: *word, payload, remaining: 0 })
}

/// Gives the engine a frame that it must accept, and returns the frames with which it answers.
pub(crate) fn deliver(engine: &mut Engine, frame: Frame) -> Vec<Frame> {
    assert!(try_deliver(engine, &frame).unwrap().is_none());
    sent(engine)
}

/// Gives the engine a frame that breaks the protocol, and returns what it says is wrong.
pub(crate) fn violation(engine: &mut Engine, frame: Frame) -> &'static str {
    try_deliver(engine, &frame).err().expect("the frame was accepted").0
}

/// Posts a tagged send. The test keeps `bytes` until that has ended.
pub(crate) fn send(engine: &mut Engine, tag: u64, bytes: &[u8]) -> Result<Posted> {
    let header = eager::tag_header(engine, tag)?;
    // SAFETY: The test keeps the bytes.
    unsafe { eager::send(engine, PEER, header, data(bytes), Options::new()) }
}

/// Posts a tagged receive. The test leaves `buffer` alone until that has ended.
pub(crate) fn receive(engine: &mut Engine, tag: u64, buffer: &mut [u8]) -> Result<Posted> {
    // SAFETY: The test keeps the buffer.
    unsafe { tag::receive(engine, ptr::from_mut(buffer).into(), tag.into(), Options::new()) }
}

/// The length that an operation has learned, or its error, or `None` while it is pending.
pub(crate) fn outcome(engine: &mut Engine, op: OperationId) -> Option<Result<usize>> {
    owner::collect(engine, op).map(|result| result.map(|Summary { length, .. }| length))
}
