//! One interface, driven as a worker would drive it.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::slice;
use std::time::Duration;

use ucs::event::{EventSet, Interest};

use super::history::{History, Item, LocalBuffer, pattern};
use super::{TIMEOUT, eventually};
use crate::conformance::Subject;
use crate::{
    Buffer, Connector, Domain, Endpoint, EndpointId, Event, Events, Features, Flags, Interface,
    Message, Outcome, Result,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendKind {
    Short,
    Packed,
    Gathered,
}

/// The fields are dropped in order: the interface stops using the histories' buffers first.
pub(crate) struct Node {
    pub interface: Interface,
    pub connector: Connector,
    histories: BTreeMap<u32, History>,
    pub domain: Domain,
    pub needs_local_key: bool,
    events: Events,
    /// The payloads of the last progress, each with its message's word.
    loans: Vec<(Buffer, u64)>,
    /// The sizes of the pieces in which bodies are fetched, in turn. If this is empty, none are.
    pub pieces: &'static [usize],
    pieces_read: usize,
}

impl Node {
    pub(crate) const ODD_PIECES: &[usize] = &[1, 7, 4093, 255, 100_003, 13, (1 << 20) + 1];

    pub(super) fn new(subject: &Subject, wakeup: bool) -> Self {
        let settings = &subject.settings;
        let domain = subject.plugin.open(&subject.device, settings).expect("opening the device");
        let (interface, connector) =
            domain.open_interface(wakeup, settings).expect("opening an interface");
        Self {
            interface,
            connector,
            histories: BTreeMap::new(),
            domain,
            needs_local_key: subject.has(Features::NEEDS_LOCAL_KEY),
            events: Events::default(),
            loans: Vec::new(),
            pieces: Self::ODD_PIECES,
            pieces_read: 0,
        }
    }

    /// Attaches `endpoint` under the lowest free id from `first` on.
    pub(super) fn attach(
        &mut self,
        first: u32,
        endpoint: Endpoint,
        history: History,
    ) -> EndpointId {
        let id = (first..).find(|id| !self.histories.contains_key(id)).unwrap();
        self.interface.attach(EndpointId(id), endpoint).expect("attach");
        self.histories.insert(id, history);
        EndpointId(id)
    }

    /// Closes the endpoint, overwrites the buffers that it held, and gives what it had sent.
    pub(super) fn close(&mut self, id: EndpointId) -> Vec<Item> {
        self.end_loans();
        self.interface.close(id).expect("close");
        self.histories.remove(&id.0).expect("the endpoint is open").sent
    }

    pub(crate) fn local(&self, bytes: Vec<u8>) -> LocalBuffer {
        LocalBuffer::new(bytes, self.needs_local_key.then_some(&self.domain))
    }

    /// Tries once to send the endpoint's next message.
    pub(crate) fn send(
        &mut self,
        id: EndpointId,
        kind: SendKind,
        length: usize,
        flags: Flags,
    ) -> Result<Outcome> {
        let envelope = self[id].envelope(flags);
        let (payload, mut memory) = (pattern(envelope.word, length), None);
        let outcome = match kind {
            SendKind::Short => {
                self.interface.send_short(id, envelope, &LocalBuffer::new(payload, None).bytes)
            }
            SendKind::Packed => self
                .interface
                .send_packed(id, envelope, length, |room| room.copy_from_slice(&payload)),
            SendKind::Gathered => {
                let shape = envelope.word as usize;
                let header = [0, 1, 24, Message::MIN_START][shape % 4].min(length);
                let (header, rest) = payload.split_at(header);
                // The parts lie in memory in the wrong order, and some of them are empty.
                let (first, second) = rest.split_at(rest.len() * (shape / 4 % 4) / 3);
                let memory = memory.insert(self.local([second, first].concat()));
                let parts =
                    [memory.buffer(second.len(), first.len()), memory.buffer(0, second.len())];
                let header = LocalBuffer::new(header.to_vec(), None);
                // SAFETY: The history keeps the parts until they are complete or it is closed.
                unsafe { self.interface.send_gathered(id, envelope, &header.bytes, &parts) }
            }
        }?;
        if flags.contains(Flags::UNTRACKED) && kind != SendKind::Gathered {
            assert_ne!(outcome, Outcome::Later, "the answer to an untracked send");
        }
        self[id].record(outcome, Some(Item::Message(length)), memory);
        Ok(outcome)
    }

    /// Tries once to start a flush, and says whether it was accepted.
    pub(crate) fn flush(&mut self, id: EndpointId) -> bool {
        let outcome = self.interface.flush(id).expect("flush");
        self[id].record(outcome, None, None);
        outcome != Outcome::NoRoom
    }

    pub(crate) fn progress(&mut self) {
        self.end_loans();
        self.interface.progress(&mut self.events).expect("progress");
        for index in 0..self.events.len() {
            // SAFETY: The payloads are used up to `end_loans`, which runs before the loans end.
            let (id, event) = unsafe { self.events.get(index) }.unwrap();
            if let Event::Message(Message { payload, word, .. }) = event {
                self.loans.push((Buffer::new(payload.as_ptr(), payload.len()), word));
            }
            self[id].check(event);
        }
        if !self.pieces.is_empty() {
            self.read_bodies();
        }
    }

    /// Reads a few pieces of each body, so that a large one spans many calls of `progress`.
    fn read_bodies(&mut self) {
        for (&id, history) in &mut self.histories {
            for _ in 0..3 {
                let Some(body) = &mut history.body else { break };
                self.pieces_read += 1;
                let missing = body.length - body.bytes.len();
                body.bytes.reserve(missing);
                let piece = self.pieces[self.pieces_read % self.pieces.len()].min(missing);
                let into = &mut body.bytes.spare_capacity_mut()[..piece];
                let count = self.interface.read_body(EndpointId(id), into).expect("read_body");
                // SAFETY: The transport has written that many bytes.
                unsafe { body.bytes.set_len(body.bytes.len() + count) };
                history.finish_body();
            }
        }
    }

    /// Checks that the lent payloads are still intact as their loans end.
    fn end_loans(&mut self) {
        for (Buffer { pointer, length, .. }, word) in self.loans.drain(..) {
            // SAFETY: There has been no `progress`, `arm` or `close` since it was lent.
            let payload = unsafe { slice::from_raw_parts(pointer, length) };
            assert!(payload == pattern(word, length), "a payload changed while it was lent");
        }
    }

    pub(crate) fn arm(&mut self) -> bool {
        self.end_loans();
        self.interface.arm().expect("arm")
    }

    /// Whether the descriptor is readable within `timeout`.
    pub(crate) fn is_woken(&self, timeout: Duration) -> bool {
        let Some(descriptor) = self.interface.descriptor() else { return false };
        let set = EventSet::new().unwrap();
        set.add(descriptor, 0, Interest::READ).expect("watching the interface's descriptor");
        set.wait(Some(timeout)).unwrap().len() > 0
    }

    /// Progresses until `done`, and sleeps whenever the transport allows that.
    #[track_caller]
    pub(crate) fn sleep_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        eventually(what, || {
            self.progress();
            let done = done(self);
            assert!(done || !self.arm() || self.is_woken(TIMEOUT), "slept through {what}");
            done
        });
    }
}

impl Index<EndpointId> for Node {
    type Output = History;

    fn index(&self, id: EndpointId) -> &History {
        &self.histories[&id.0]
    }
}

impl IndexMut<EndpointId> for Node {
    fn index_mut(&mut self, id: EndpointId) -> &mut History {
        let history = self.histories.get_mut(&id.0);
        history.unwrap_or_else(|| panic!("an event names endpoint {}, which is not open", id.0))
    }
}
