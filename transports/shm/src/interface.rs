//! The interface and its operations.

mod polling;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{iter, mem};

use uct::transport::{Endpoints, Interface, Target, gathered_length, hung_up, too_long};
use uct::{Atomic, Buffer, EndpointId, Envelope, Events, Outcome, Result};

use crate::connector::{Shared, ShmConnector};
use crate::endpoint::{Endpoint, PollState, State};
use crate::laps::Totals;
use crate::region::MappedKey;
use crate::ring::{Kind, LINE_PAYLOAD, MAX_PAYLOAD, PAIR_PAYLOAD, PollSlot};
use crate::sync::{Ordering, fence};

pub(crate) struct ShmInterface {
    endpoints: Endpoints<Endpoint>,
    polled: Vec<EndpointId>,
    /// The next header of each polled ring while records come singly or not at all; else empty.
    poll_slots: Vec<(PollSlot, EndpointId)>,
    /// Whether there has been an idle poll or a short send since the last record was read.
    expects_one: bool,
    /// Whether the last visit has found a record waiting, with no idle poll since.
    is_behind: bool,
    /// The endpoints that are [`PollState::Rung`].
    rung: VecDeque<EndpointId>,
    /// The entry of `bells` from which the sweep of idle rings goes on.
    next_swept: (u32, u32),
    /// Pairs of a bell and the number of an endpoint that has it.
    bells: BTreeSet<(u32, u32)>,
    /// Endpoints that were refused room, and have not been told of any since.
    refused: BTreeSet<u32>,
    totals: Totals,
    /// The calls of `progress` up to the next slow poll, and the count of all calls at that one.
    countdown: u32,
    due_at: u32,
    shared: Arc<Shared>,
}

impl ShmInterface {
    pub(crate) fn new(wakeup: bool, ring_size: usize) -> Result<Self> {
        Ok(Self {
            endpoints: Endpoints::default(),
            polled: Vec::new(),
            poll_slots: Vec::new(),
            expects_one: true,
            is_behind: false,
            rung: VecDeque::new(),
            next_swept: (0, 0),
            bells: BTreeSet::new(),
            refused: BTreeSet::new(),
            totals: Totals::default(),
            countdown: polling::REVIEW_PERIOD,
            due_at: polling::REVIEW_PERIOD,
            shared: Arc::new(Shared::new(wakeup, ring_size)?),
        })
    }

    /// The endpoint, if its ring has room for `length` bytes.
    #[inline(always)]
    fn with_room(&mut self, id: EndpointId, length: usize) -> Result<Option<&mut Endpoint>> {
        self.expects_one = length <= PAIR_PAYLOAD;
        let endpoint = self.endpoints.get(id)?;
        if length > PAIR_PAYLOAD || endpoint.send_prefetch.has_completed_run(length) {
            // Rebuilding the poll slots calls `on_idle`, which prefetches for the next such sends.
            self.poll_slots.clear();
        }
        let room = endpoint.writer.has_room(length)
            || make_room(endpoint, id, length, &mut self.refused, &mut self.totals)?;
        Ok(room.then_some(endpoint))
    }

    /// Sends a payload of one or two lines if there is room. Inlining lets the compiler see which it is.
    #[inline(always)]
    fn try_send_short(&mut self, id: EndpointId, (kind, word): (u8, u64), payload: &[u8]) -> bool {
        let endpoint = self.endpoints.find(id).filter(|it| it.writer.has_room(payload.len()));
        let Some(endpoint) = endpoint else { return false };
        endpoint.send(Kind::Message(kind), word, payload.len(), |room| fill(room, payload));
        if endpoint.send_prefetch.has_completed_run(payload.len()) {
            self.poll_slots.clear();
        }
        self.expects_one = true;
        true
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        id: EndpointId,
        (kind, word): (u8, u64),
        payload: &[u8],
    ) -> Result<Outcome> {
        if (LINE_PAYLOAD + 1..=PAIR_PAYLOAD).contains(&payload.len())
            && self.try_send_short(id, (kind, word), payload)
        {
            return Ok(Outcome::Done);
        }
        let Some(endpoint) = self.with_room(id, payload.len())? else { return Ok(Outcome::NoRoom) };
        let parts = iter::once(Buffer::new(payload.as_ptr(), payload.len()));
        // SAFETY: The part is a slice.
        unsafe { endpoint.send_parts((kind, word), payload.len(), parts) };
        Ok(Outcome::Done)
    }

    #[inline(never)]
    fn notify_after(
        &mut self,
        put: impl FnOnce() -> Result<()>,
        id: EndpointId,
        notice: u32,
    ) -> Result<Outcome> {
        let Some(endpoint) = self.with_room(id, 0)? else { return Ok(Outcome::NoRoom) };
        // Making room may have started a new lap. Space comes back only once the peer follows.
        put().inspect_err(|_| endpoint.ring_doorbell())?;
        endpoint.send(Kind::Notice, notice.into(), 0, |_| {});
        Ok(Outcome::Done)
    }
}

#[inline(always)]
fn fill(room: &mut [u8], payload: &[u8]) {
    // SAFETY: Both slices have at least that many bytes.
    unsafe { uct::copy(payload.as_ptr(), room.as_mut_ptr(), payload.len().min(room.len())) }
}

#[cold]
fn make_room(
    endpoint: &mut Endpoint,
    id: EndpointId,
    length: usize,
    refused: &mut BTreeSet<u32>,
    totals: &mut Totals,
) -> Result<bool> {
    match &endpoint.state {
        State::Failed(error) => return Err(error.clone()),
        State::Draining => return Err(hung_up()),
        State::Connected if length > MAX_PAYLOAD => return Err(too_long(length, MAX_PAYLOAD)),
        State::Connected => {}
    }
    endpoint.writer.laps.may_be_long = endpoint.stores.wants_long_laps();
    let room = endpoint.writer.make_room(length, totals);
    if !room && endpoint.has_peer_closed() {
        return Err(hung_up());
    }
    if !room && !mem::replace(&mut endpoint.is_refused, true) {
        refused.insert(id.0);
    }
    Ok(room)
}

impl Interface for ShmInterface {
    type Connector = ShmConnector;
    type RemoteKey = MappedKey;

    fn connector(&self) -> ShmConnector {
        ShmConnector(Arc::clone(&self.shared))
    }

    fn attach(&mut self, id: EndpointId, endpoint: Endpoint) -> Result<()> {
        self.bells.insert((endpoint.bell, id.0));
        self.endpoints.insert(id, endpoint);
        // The endpoint's bell may have been rung and cleared before it was attached.
        self.answer_bell(id);
        Ok(())
    }

    fn hang_up(&mut self, id: EndpointId) {
        self.endpoints.find(id).into_iter().for_each(Endpoint::hang_up);
        self.answer_bell(id);
    }

    fn is_connected(&mut self, id: EndpointId) -> bool {
        self.endpoints.find(id).is_some_and(|endpoint| !endpoint.has_peer_closed())
    }

    fn close(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.remove(id) {
            self.poll_slots.clear();
            self.bells.remove(&(endpoint.bell, id.0));
            self.polled.retain(|&other| other != id);
            self.refused.remove(&id.0);
            endpoint.writer.laps.close(&mut self.totals);
            if endpoint.poll_state == PollState::Rung {
                self.rung.retain(|&other| other != id);
            }
        }
    }

    #[inline]
    fn send_short(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<Outcome> {
        // The smallest messages are sent without a further function call.
        if payload.len() <= LINE_PAYLOAD
            && self.try_send_short(id, (envelope.id, envelope.word), payload)
        {
            return Ok(Outcome::Done);
        }
        self.send_any(id, (envelope.id, envelope.word), payload)
    }

    #[inline(always)]
    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        let Some(endpoint) = self.with_room(id, length)? else { return Ok(Outcome::NoRoom) };
        endpoint.send(Kind::Message(envelope.id), envelope.word, length, pack);
        Ok(Outcome::Done)
    }

    unsafe fn send_gathered(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        header: &[u8],
        parts: &[Buffer],
    ) -> Result<Outcome> {
        let length = gathered_length(header, parts)?;
        let Some(endpoint) = self.with_room(id, length)? else { return Ok(Outcome::NoRoom) };
        let header = iter::once(Buffer::new(header.as_ptr(), header.len()));
        let parts = header.chain(parts.iter().copied());
        // SAFETY: The caller keeps the parts readable.
        unsafe { endpoint.send_parts((envelope.id, envelope.word), length, parts) };
        Ok(Outcome::Done)
    }

    #[inline]
    unsafe fn put(
        &mut self,
        id: EndpointId,
        source: Buffer,
        target: Target<'_, MappedKey>,
        notice: Option<u32>,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps the source readable.
        let put = move || unsafe { target.key.mapping.put(source, target.address) };
        match notice {
            None => put().map(|()| Outcome::Done),
            Some(notice) => self.notify_after(put, id, notice),
        }
    }

    #[inline]
    unsafe fn get(
        &mut self,
        _id: EndpointId,
        destination: Buffer,
        target: Target<'_, MappedKey>,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps the destination writable.
        unsafe { target.key.mapping.get(destination, target.address) }.map(|()| Outcome::Done)
    }

    unsafe fn atomic(
        &mut self,
        _id: EndpointId,
        atomic: &Atomic,
        target: Target<'_, MappedKey>,
        fetched: Option<NonNull<u64>>,
    ) -> Result<Outcome> {
        let earlier = target.key.mapping.atomic(atomic, target.address)?;
        if let Some(fetched) = fetched {
            // SAFETY: The caller keeps `fetched` writable.
            unsafe { fetched.write(earlier) };
        }
        Ok(Outcome::Done)
    }

    fn fence(&mut self, _id: EndpointId) -> Result<()> {
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        self.fence(id).map(|()| Outcome::Done)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events) {
        self.poll(events);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.doorbell.socket.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        // Do not spin if a send was refused: the spin would not notice returned space.
        if !cfg!(ucx_loom) && self.refused.is_empty() && self.spin_before_sleep() {
            return Ok(false);
        }
        self.shared.doorbell.arm();
        let mut busy = !self.rung.is_empty();
        for &id in &self.polled {
            let endpoint = self.endpoints.get(id)?;
            endpoint.return_space();
            endpoint.request_doorbell();
            busy |= match endpoint.state {
                State::Connected => !endpoint.reader.is_empty(),
                State::Draining => true,
                State::Failed(_) => false,
            };
        }
        self.refused.retain(|&id| {
            let Some(Endpoint { writer, is_refused, .. }) = self.endpoints.find(EndpointId(id))
            else {
                return false;
            };
            writer.ring.control().wants_room.0.store(1, Ordering::SeqCst);
            fence(Ordering::SeqCst);
            let grown = writer.room_has_grown();
            (busy, *is_refused) = (busy || grown, !grown);
            !grown
        });
        fence(Ordering::SeqCst);
        Ok(!busy && !self.shared.doorbell.is_rung())
    }
}

#[cfg(all(test, ucx_loom))]
mod loom_tests;
