//! Probing, and messages that the program has taken out of matching to receive later.

use ucs::Status;

use super::unexpected::{self, Contents};
use crate::engine::operation::{Data, Options, Posted, Summary};
use crate::engine::proto::flow;
use crate::engine::proto::rndv::{self, Rts};
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::{Error, Features, Result, TagFilter};

pub(crate) struct Held {
    pub summary: Summary,
    /// The data, or an RTS.
    bytes: Vec<u8>,
    /// For an RTS, a receive that has no buffer yet. It fails as any other would, if the send is
    /// cancelled or the connection ends.
    receive: Option<OperationId>,
    /// What flow control counts for an active message that a handler has kept.
    pub charge: Option<flow::Kept>,
}

impl Held {
    /// Copies `body` into the empty buffer `bytes`. `rts_sender` is given if the body is an RTS.
    pub(crate) fn new(
        engine: &mut Engine,
        word: u64,
        body: &[u8],
        rts_sender: Option<ConnectionId>,
        mut bytes: Vec<u8>,
    ) -> Self {
        bytes.extend_from_slice(body);
        let receive = rts_sender.map(|id| rndv::hold(engine, id, &Rts::checked(body)));
        let length = rts_sender.map_or(body.len(), |_| Rts::checked(body).length);
        Self { summary: Summary { word, length }, bytes, receive, charge: None }
    }

    /// The data, unless the message is a rendezvous.
    pub(crate) fn data(&self) -> Option<&[u8]> {
        self.receive.is_none().then_some(&self.bytes)
    }

    pub(crate) fn take_data(&mut self) -> Option<Vec<u8>> {
        self.receive.is_none().then(|| std::mem::take(&mut self.bytes))
    }
}

pub(crate) fn probe(engine: &Engine, filter: TagFilter) -> Result<Option<Summary>> {
    engine.require(Features::TAG)?;
    let queue = &engine.protocols.tag.unexpected;
    let summarize = |index| Summary { word: queue.tag(index), length: queue.get(index).length() };
    let found = queue.find(filter).filter(|&index| queue.get(index).contents != Contents::Arriving);
    Ok(found.map(summarize))
}

/// Takes the message that a receive with `filter` would match.
pub(crate) fn take(engine: &mut Engine, filter: TagFilter) -> Result<Option<Held>> {
    engine.require(Features::TAG)?;
    let Some(index) = unexpected::find_present(engine, filter)? else { return Ok(None) };
    let message = engine.protocols.tag.unexpected.get(index);
    let (rts_sender, room) = (message.rts_sender(), engine.buffers.take(message.bytes.len())?);
    let hold =
        |engine: &mut Engine, tag, bytes: &[u8]| Held::new(engine, tag, bytes, rts_sender, room);
    Ok(Some(unexpected::take(engine, index, hold)))
}

/// # Safety
/// The data must stay writable until the receive ends.
pub(crate) unsafe fn receive_held(
    engine: &mut Engine,
    held: &mut Held,
    mut data: Data,
    options: Options,
) -> Result<Posted> {
    let Some(op) = held.receive.take() else {
        return data.receive(held.summary.word, &held.bytes).map(Posted::Done);
    };
    if let Some(id) = engine.operations[op].connection {
        engine.unbind(op);
        engine.operations[op].data = data;
        rndv::start_receive(engine, id, op, held.summary.word, &Rts::checked(&held.bytes));
        engine.dispatch(id);
    }
    engine.posted_for_progress(op, options)
}

/// Frees a held message. If its sender still waits, that send ends, and fails if there is a `failure`.
pub(crate) fn drop_held(engine: &mut Engine, held: &mut Held, failure: Option<Status>) {
    if let Some(op) = held.receive.take() {
        if let Some(id) = engine.operations[op].connection {
            rndv::decline(engine, id, &held.bytes, failure);
            engine.fail(op, Error::Cancelled);
            engine.dispatch(id);
        }
        engine.take_result(op);
    }
    held.charge.take().into_iter().for_each(|kept| flow::discharge_kept(engine, &kept));
    engine.buffers.give(std::mem::take(&mut held.bytes));
}
