//! One peer: a ring each way, and the rules for getting its attention.
//!
//! A side that stops watching says so, fences, and looks once more. A side that has news publishes
//! it, fences, and checks whether the other is watching. With both fences no news is missed. The
//! second fence would stall every send, so it is paid only towards a peer that may sleep without a
//! time-out. Any other keeps polling a ring for a while after it has said that it will stop, and
//! sweeps its idle rings slowly.

use ucs::fork::Fd;
use uct::{Buffer, EndpointId, Error, Events, Message, Result};

use crate::doorbell::Doorbell;
use crate::reply_prefetch::ReplyPrefetch;
use crate::ring::{Control, Corrupt, Kind, Reader, Ring, Writer};
use crate::segment::Segment;
use crate::send_prefetch::SendPrefetch;
use crate::stores::{self, StoreTuner};
use crate::sync::{Ordering, compiler_fence, fence};

/// The two rings of a pair of endpoints.
pub(crate) struct Rings {
    outgoing: Ring,
    incoming: Ring,
    memory: Segment,
}

impl Rings {
    const CONTROLS: usize = 4096;

    pub(crate) fn file_size(capacity: usize) -> usize {
        Self::CONTROLS + 2 * capacity
    }

    /// The rings as the offering side sees them.
    pub(crate) fn map(file: &Fd, capacity: usize) -> Result<Self> {
        let memory = Segment::map(file, Self::file_size(capacity))?;
        // SAFETY: Both parts are aligned and inside `memory`, which stays beside the rings.
        let [outgoing, incoming] = [0, 1].map(|index| unsafe {
            let control = memory.base().cast::<Control>().add(index);
            Ring::new(control, memory.base().add(Self::CONTROLS + index * capacity), capacity)
        });
        Ok(Self { outgoing, incoming, memory })
    }

    /// The rings as the other side sees them.
    pub(crate) fn reversed(self) -> Self {
        Self { outgoing: self.incoming, incoming: self.outgoing, ..self }
    }
}

pub(crate) struct Peer {
    pub doorbell: Doorbell,
    /// Our bell on its doorbell.
    pub bell: u32,
    /// Whether it may sleep without a time-out.
    pub sleeps: bool,
}

/// How closely the incoming ring is watched. Each review without traffic moves it one step down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PollState {
    /// Polled, with traffic since the last review.
    Busy,
    /// Polled.
    Quiet,
    /// Still polled, but the writer has been told to use the doorbell.
    Stopping,
    /// Not polled.
    Idle,
}

pub(crate) enum State {
    Connected,
    /// The peer is gone, and what it wrote is still being delivered.
    Draining,
    Failed(Error),
}

pub(crate) struct Endpoint {
    pub writer: Writer,
    pub reader: Reader,
    pub reply_prefetch: ReplyPrefetch,
    send_prefetch: SendPrefetch,
    stores: StoreTuner,
    pub poll_state: PollState,
    pub state: State,
    /// The peer's bell on our doorbell.
    pub bell: u32,
    peer: Peer,
    _memory: Segment,
}

impl Endpoint {
    pub(crate) fn new(rings: Rings, bell: u32, peer: Peer) -> Self {
        Self {
            writer: Writer::new(rings.outgoing),
            reader: Reader::new(rings.incoming),
            reply_prefetch: ReplyPrefetch::new(),
            send_prefetch: SendPrefetch::default(),
            stores: StoreTuner::new(),
            poll_state: PollState::Idle,
            state: State::Connected,
            bell,
            peer,
            _memory: rings.memory,
        }
    }

    /// Adds a record, for which there must be room, and makes sure that the peer sees it.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        kind: Kind,
        word: u64,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let is_acquired = self.send_prefetch.on_send(length);
        self.writer.write(kind, word, length, fill);
        if !is_acquired {
            self.writer.prefetch_ahead(length);
        }
        self.notify_peer();
    }

    /// The same for a message that lies in `parts`, which must make up `length`.
    ///
    /// # Safety
    /// They must be readable.
    #[inline(always)]
    pub(crate) unsafe fn send_parts(
        &mut self,
        (id, word): (u8, u64),
        length: usize,
        parts: impl Iterator<Item = Buffer>,
    ) {
        let is_acquired = self.send_prefetch.on_send(length);
        let (streams, timer) = if is_acquired { (false, None) } else { self.stores.begin(length) };
        // SAFETY: The caller's promise.
        let fill = |room: &mut [u8]| unsafe { stores::fill(room, parts, streams) };
        self.writer.write(Kind::Message(id), word, length, fill);
        if !is_acquired && !streams {
            self.writer.prefetch_ahead(length);
        }
        self.notify_peer();
        if let Some(start) = timer {
            self.stores.end(length, start);
        }
    }

    /// Nothing has arrived from any peer, so nobody waits for this work.
    #[inline(always)]
    pub(crate) fn on_idle(&mut self) {
        self.reply_prefetch.review();
        self.send_prefetch.on_idle(&mut self.writer);
    }

    #[inline(always)]
    fn notify_peer(&self) {
        self.publish_fence();
        if self.writer.ring.control().polled.0.load(Ordering::Relaxed) == 0 {
            self.ring_doorbell();
        }
    }

    /// Has the peer look at the ring.
    #[cold]
    #[inline(never)]
    pub(crate) fn ring_doorbell(&self) {
        self.peer.doorbell.ring(self.peer.bell);
    }

    /// Lends the next record to `events` if it is a message of one line and the ring is busy.
    #[inline(always)]
    pub(crate) fn receive_line(&mut self, id: EndpointId, events: &mut Events) -> bool {
        if self.poll_state == PollState::Busy
            && !events.is_full()
            && let Some(message) = self.reader.read_line()
        {
            // SAFETY: The space is returned only in the next `progress` or `arm`, and the memory
            // lives as long as the endpoint.
            unsafe { events.message(id, message) };
            return true;
        }
        false
    }

    /// Lends what has arrived to `events`, which must have room, until that is `enough` bytes.
    #[inline(always)]
    pub(crate) fn receive(&mut self, id: EndpointId, events: &mut Events, enough: usize) {
        let earlier = events.len();
        if enough > 0 {
            self.receive_lines(id, events);
        }
        // Looking again for what was not there would take the line from its writer once more.
        if events.len() == earlier {
            self.receive_records(id, events, enough);
        }
        if self.poll_state != PollState::Busy && events.len() > earlier {
            self.watch();
        }
    }

    #[inline(never)]
    fn receive_lines(&mut self, id: EndpointId, events: &mut Events) {
        // A copy stays in registers.
        let mut reader = self.reader.clone();
        // SAFETY: As above.
        unsafe { events.messages(id, || reader.read_line()) };
        self.reader.catch_up(&reader);
    }

    #[inline(never)]
    fn receive_records(&mut self, id: EndpointId, events: &mut Events, enough: usize) {
        let mut bytes = 0;
        loop {
            let record = match self.reader.read() {
                Ok(Some(record)) => record,
                Ok(None) if matches!(self.state, State::Connected) => return,
                Ok(None) => return self.fail(id, events, uct::transport::hung_up()),
                Err(corrupt) => return self.fail(id, events, corrupt.into()),
            };
            if enough == 0 {
                // Somebody waits for just this one. In a burst the processor looks ahead by itself.
                record.prefetch();
            }
            let (word, payload) = (record.word, record.payload);
            match record.kind {
                // SAFETY: As above.
                Kind::Message(kind) => unsafe {
                    events.message(id, Message { id: kind, word, payload, remaining: 0 });
                },
                Kind::Notice => events.notified(id, word as u32),
            }
            bytes += payload.len();
            if events.is_full() || bytes >= enough {
                return;
            }
        }
    }

    /// Gives the space of lent records back, and wakes the peer if it waits for that.
    #[inline(always)]
    pub(crate) fn return_space(&mut self) {
        if self.reader.return_space() {
            self.publish_fence();
            let wants_room = &self.reader.ring.control().wants_room.0;
            if wants_room.load(Ordering::Relaxed) != 0 {
                wants_room.store(0, Ordering::SeqCst);
                self.peer.doorbell.wake();
            }
        }
    }

    /// Tells the peer that it need not use the doorbell.
    pub(crate) fn watch(&mut self) {
        if matches!(self.poll_state, PollState::Stopping | PollState::Idle) {
            self.reader.ring.control().polled.0.store(1, Ordering::Relaxed);
        }
        self.poll_state = PollState::Busy;
    }

    /// Tells the peer to use the doorbell. The ring needs one more look after this.
    pub(crate) fn request_doorbell(&mut self) {
        self.reader.ring.control().polled.0.store(0, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.poll_state = PollState::Stopping;
    }

    #[inline(always)]
    fn publish_fence(&self) {
        if self.peer.sleeps { fence(Ordering::SeqCst) } else { compiler_fence(Ordering::SeqCst) }
    }

    #[cold]
    fn fail(&mut self, id: EndpointId, events: &mut Events, error: Error) {
        events.failed(id, &error);
        self.writer.forget_room();
        self.state = State::Failed(error);
    }
}

impl From<Corrupt> for Error {
    #[cold]
    fn from(Corrupt(header): Corrupt) -> Self {
        ucs::error!(Io, "the peer damaged the shared ring (record header {header:#x})")
    }
}
