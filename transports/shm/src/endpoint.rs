//! One peer: a ring each way, and the rules for notifying the other side.
//!
//! A reader that stops polling clears a flag, fences, and polls once more. A writer publishes a
//! record, fences, and checks the flag. With both fences no record is missed. The writer's fence
//! would stall every send, so it is used only towards a peer that may sleep without a time-out. Any
//! other peer polls on for a while after clearing the flag, and then sweeps its idle rings slowly.

use ucs::fork::{Fd, Process};
use uct::{Buffer, EndpointId, Error, Events, Message, Result};

use crate::doorbell::Doorbell;
use crate::laps;
use crate::reply_prefetch::ReplyPrefetch;
use crate::ring::{Control, Corrupt, Kind, Reader, Ring, Writer};
use crate::segment::Segment;
use crate::send_prefetch::SendPrefetch;
use crate::stores::{self, StoreTuner};
use crate::sync::{Ordering, compiler_fence, fence};

pub(crate) struct Rings {
    outgoing: Ring,
    incoming: Ring,
    shortest_lap: usize,
    memory: Segment,
}

impl Rings {
    const CONTROLS: usize = 4096;

    pub(crate) fn file_size(shortest_lap: usize) -> usize {
        Self::CONTROLS + 2 * laps::capacity(shortest_lap)
    }

    /// Maps the rings as the offering side sees them.
    pub(crate) fn map(file: &Fd, shortest_lap: usize) -> Result<Self> {
        let memory = Segment::map(file, Self::file_size(shortest_lap))?;
        memory.keep_sparse();
        let capacity = laps::capacity(shortest_lap);
        // SAFETY: Both parts are aligned and inside `memory`, which stays beside the rings.
        let [outgoing, incoming] = [0, 1].map(|index| unsafe {
            let control = memory.base().cast::<Control>().add(index);
            Ring::new(control, memory.base().add(Self::CONTROLS + index * capacity), capacity)
        });
        Ok(Self { outgoing, incoming, shortest_lap, memory })
    }

    /// Swaps the rings, for the accepting side.
    pub(crate) fn reversed(self) -> Self {
        Self { outgoing: self.incoming, incoming: self.outgoing, ..self }
    }
}

pub(crate) struct Peer {
    pub doorbell: Doorbell,
    /// Our bell on the peer's doorbell.
    pub bell: u32,
    /// Whether the peer may sleep without a time-out.
    pub sleeps: bool,
}

/// Whether the incoming ring is polled. Each review without traffic moves to the next state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PollState {
    /// The ring is polled, and has had traffic since the last review.
    Busy,
    /// The ring is polled, and has had no traffic since the last review.
    Quiet,
    /// The ring is still polled, but the writer has been told to use the doorbell.
    Stopping,
    /// The ring is not polled.
    Idle,
    /// The ring is not polled, but its bell has rung, so it is read until it is empty.
    Rung,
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
    pub send_prefetch: SendPrefetch,
    pub stores: StoreTuner,
    pub poll_state: PollState,
    pub state: State,
    /// The peer's bell on our doorbell.
    pub bell: u32,
    /// Whether the endpoint is in the interface's list of those that were refused room.
    pub is_refused: bool,
    peer: Peer,
    process: Process,
    _memory: Segment,
}

impl Endpoint {
    pub(crate) fn new(rings: Rings, bell: u32, peer: Peer) -> Self {
        Self {
            writer: Writer::new(rings.outgoing, rings.shortest_lap),
            reader: Reader::new(rings.incoming),
            reply_prefetch: ReplyPrefetch::new(),
            send_prefetch: SendPrefetch::default(),
            stores: StoreTuner::new(),
            poll_state: PollState::Idle,
            state: State::Connected,
            bell,
            is_refused: false,
            peer,
            process: Process::current(),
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

    /// Sends a message that lies in `parts`, whose lengths add up to `length`. There must be room.
    ///
    /// # Safety
    /// The parts must be readable.
    #[inline(always)]
    pub(crate) unsafe fn send_parts(
        &mut self,
        (id, word): (u8, u64),
        length: usize,
        parts: impl Iterator<Item = Buffer>,
    ) {
        let is_acquired = self.send_prefetch.on_send(length);
        let (streams, timer) = if is_acquired {
            (false, None)
        } else {
            self.stores.begin(length, self.writer.offset())
        };
        // SAFETY: The caller keeps the parts readable, and `streams` is from `begin` or false.
        let fill = |room: &mut [u8]| unsafe { stores::fill(room, parts, streams) };
        self.writer.write(Kind::Message(id), word, length, fill);
        if !is_acquired && !streams && timer.is_none() {
            self.writer.prefetch_ahead(length);
        }
        self.notify_peer();
        if let Some(start) = timer {
            self.stores.end(length, streams, start);
        }
    }

    /// Does the tuning and prefetching that are best done while no peer has sent anything.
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

    #[cold]
    #[inline(never)]
    pub(crate) fn ring_doorbell(&self) {
        self.peer.doorbell.ring(self.peer.bell);
    }

    /// Lends the next record to `events` if the ring is busy, and it is a message of one line or, if
    /// `IS_PAIR`, of two.
    #[inline(always)]
    pub(crate) fn receive_short<const IS_PAIR: bool>(
        &mut self,
        id: EndpointId,
        events: &mut Events,
    ) -> bool {
        if self.poll_state == PollState::Busy
            && !events.is_full()
            && let Some(message) = self.reader.read_short::<IS_PAIR>()
        {
            // SAFETY: The space is returned only in the next `progress` or `arm`, and the memory
            // lives as long as the endpoint.
            unsafe { events.message(id, message) };
            return true;
        }
        false
    }

    /// Lends records to `events`, which must have room, until they total `enough` bytes.
    #[inline(always)]
    pub(crate) fn receive(&mut self, id: EndpointId, events: &mut Events, enough: usize) {
        let earlier = events.len();
        if enough > 0 {
            self.receive_lines(id, events);
        }
        // A second poll of an empty slot would take its cache line from the writer again.
        if events.len() == earlier {
            self.receive_records(id, events, enough);
        }
        if !matches!(self.poll_state, PollState::Busy | PollState::Rung) && events.len() > earlier {
            self.watch();
        }
    }

    #[inline(never)]
    fn receive_lines(&mut self, id: EndpointId, events: &mut Events) {
        // A local copy of the reader stays in registers.
        let mut reader = self.reader.clone();
        // SAFETY: The space is returned only in the next `progress` or `arm`.
        unsafe { events.messages(id, || reader.read_short::<false>()) };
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
                // Latency matters for a lone record. In a burst the hardware prefetches.
                record.prefetch();
            }
            let (word, payload) = (record.word, record.payload);
            match record.kind {
                // SAFETY: The space is returned only in the next `progress` or `arm`.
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

    pub(crate) fn has_peer_closed(&self) -> bool {
        self.reader.ring.control().closed.0.load(Ordering::Acquire) != 0
    }

    /// Stops sending. The endpoint fails once all that the peer wrote has been delivered.
    pub(crate) fn hang_up(&mut self) {
        if let State::Connected = self.state {
            self.state = State::Draining;
            self.writer.forget_room();
        }
    }

    /// Tells the peer that it need not use the doorbell.
    pub(crate) fn watch(&mut self) {
        if !matches!(self.poll_state, PollState::Busy | PollState::Quiet) {
            self.reader.ring.control().polled.0.store(1, Ordering::Relaxed);
        }
        self.poll_state = PollState::Busy;
    }

    /// Tells the peer to use the doorbell. The ring must be polled once more after this.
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

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A forked child shares the rings with its parent.
        if self.process.is_current() {
            self.writer.ring.control().closed.0.store(1, Ordering::Release);
            self.ring_doorbell();
        }
    }
}

impl From<Corrupt> for Error {
    #[cold]
    fn from(Corrupt(header): Corrupt) -> Self {
        ucs::error!(Io, "the peer damaged the shared ring (record header {header:#x})")
    }
}
