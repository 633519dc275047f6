//! The interface: pairs of endpoints, each with a queue.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;

use ucs::mpool::Pool;
use uct::transport::{Endpoints, Interface, Target, hung_up, too_long};
use uct::{Atomic, Buffer, EndpointId, Envelope, Events, Outcome, Result};

use crate::memory::SelfKey;
use crate::queue::{MAX_PAYLOAD, Queue, Record};
use crate::{End, SelfConnector};

#[derive(Default)]
pub(crate) struct SelfInterface {
    endpoints: Endpoints<Endpoint>,
    pairs: Pool<[Inbox; 2]>,
    /// The pairs of which only one end has been attached, by connection.
    half_open: HashMap<u64, u32>,
    /// Endpoints that have something to report.
    ready: VecDeque<EndpointId>,
}

#[derive(Clone, Copy)]
struct Endpoint {
    pair: u32,
    end: End,
    hung_up: bool,
}

#[derive(Default)]
struct Inbox {
    queue: Queue,
    /// The endpoint that reads the queue. It is `None` before attaching, and after a failure.
    reader: Option<EndpointId>,
    is_attached: bool,
    is_ready: bool,
}

impl Inbox {
    fn mark_ready(&mut self, ready: &mut VecDeque<EndpointId>) {
        if let (Some(reader), false) = (self.reader, self.is_ready) {
            self.is_ready = true;
            ready.push_back(reader);
        }
    }
}

impl SelfInterface {
    /// Queues a record for the other end, if there is room and `prepare` succeeds.
    fn send(
        &mut self,
        id: EndpointId,
        record: Record,
        prepare: impl FnOnce() -> Result<()>,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        let endpoint = self.endpoints.get(id)?;
        if endpoint.hung_up {
            return Err(hung_up());
        }
        let inbox = &mut self.pairs[endpoint.pair][1 - endpoint.end.side];
        if !inbox.queue.has_room() {
            return Ok(Outcome::NoRoom);
        }
        prepare()?;
        inbox.queue.push(record, pack);
        inbox.mark_ready(&mut self.ready);
        Ok(Outcome::Done)
    }
}

impl Interface for SelfInterface {
    type Connector = SelfConnector;
    type RemoteKey = SelfKey;

    fn connector(&self) -> SelfConnector {
        SelfConnector::default()
    }

    fn attach(&mut self, id: EndpointId, end: End) -> Result<()> {
        let pair = self.half_open.remove(&end.connection).unwrap_or_else(|| {
            let pair = self.pairs.insert(Default::default());
            self.half_open.insert(end.connection, pair);
            pair
        });
        let inbox = &mut self.pairs[pair][end.side];
        (inbox.reader, inbox.is_attached) = (Some(id), true);
        inbox.mark_ready(&mut self.ready);
        self.endpoints.insert(id, Endpoint { pair, end, hung_up: false });
        Ok(())
    }

    fn hang_up(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.find(id) {
            endpoint.hung_up = true;
            self.pairs[endpoint.pair][endpoint.end.side].mark_ready(&mut self.ready);
        }
    }

    fn close(&mut self, id: EndpointId) {
        let Some(Endpoint { pair, end, .. }) = self.endpoints.remove(id) else { return };
        self.ready.retain(|&other| other != id);
        self.pairs[pair][end.side] = Inbox::default();
        if !self.pairs[pair][1 - end.side].is_attached {
            self.pairs.remove(pair);
            self.half_open.remove(&end.connection);
        }
    }

    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        if length > MAX_PAYLOAD {
            return Err(too_long(length, MAX_PAYLOAD));
        }
        let record = Record::Message { id: envelope.id, word: envelope.word, length };
        self.send(id, record, || Ok(()), pack)
    }

    unsafe fn put(
        &mut self,
        id: EndpointId,
        source: Buffer,
        target: Target<'_, SelfKey>,
        notice: Option<u32>,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps the source readable.
        let put = || target.key.with(|memory| unsafe { memory.put(source, target.address) });
        match notice {
            Some(notice) => self.send(id, Record::Notice(notice), put, |_| {}),
            None => put().map(|()| Outcome::Done),
        }
    }

    unsafe fn get(
        &mut self,
        _id: EndpointId,
        destination: Buffer,
        target: Target<'_, SelfKey>,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps the destination writable.
        target.key.with(|memory| unsafe { memory.get(destination, target.address) })?;
        Ok(Outcome::Done)
    }

    unsafe fn atomic(
        &mut self,
        _id: EndpointId,
        atomic: &Atomic,
        target: Target<'_, SelfKey>,
        fetched: Option<NonNull<u64>>,
    ) -> Result<Outcome> {
        let earlier = target.key.with(|memory| memory.atomic(atomic, target.address))?;
        if let Some(fetched) = fetched {
            // SAFETY: The caller keeps `fetched` writable.
            unsafe { fetched.write(earlier) };
        }
        Ok(Outcome::Done)
    }

    fn progress(&mut self, events: &mut Events) {
        for _ in 0..self.ready.len() {
            let Some(id) = self.ready.pop_front_if(|_| !events.is_full()) else { return };
            let Some(endpoint) = self.endpoints.find(id) else { continue };
            let inbox = &mut self.pairs[endpoint.pair][endpoint.end.side];
            inbox.is_ready = false;
            if endpoint.hung_up && inbox.queue.is_empty() {
                inbox.reader = None;
                events.failed(id, &hung_up());
                continue;
            }
            // SAFETY: This loop visits each endpoint once, and its queue lives until it closes.
            unsafe { inbox.queue.deliver(id, events) };
            if endpoint.hung_up || !inbox.queue.is_empty() {
                inbox.mark_ready(&mut self.ready);
            }
        }
    }

    /// Only this thread's own calls make events, so there is no descriptor to arm.
    fn arm(&mut self) -> Result<bool> {
        Ok(self.ready.is_empty())
    }
}
