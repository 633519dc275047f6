//! Put, get and atomic operations, as their initiator does them: directly on mapped memory, through
//! a transport, or by messages that the peer's [`responder`](super::responder) acts on.

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use ucs::Status;
use ucs::ptr_map::Key;
use uct::transport::Target;
use uct::{Access, Atomic, Buffer, EndpointId, Envelope, Flags, Mapping, Message, Outcome};

use super::body::Destination;
use super::connection::Notice;
use super::dispatch::{Piece, Step};
use super::frame::{self, Violation};
use super::operation::{Operation, Update, Work};
use super::posting::{Options, Posted, Summary};
use super::{ConnectionId, Data, Engine};
use crate::memory::{Native, Remote};
use crate::select::{Atomics, Lane, Protocol};
use crate::{Error, Features, Result};

/// Posting. The callers of the unsafe functions vouch for the data until the operation ends.
impl Engine {
    #[inline(always)]
    pub(crate) unsafe fn put(
        &mut self,
        id: ConnectionId,
        data: Data,
        key: &Arc<Remote>,
        offset: u64,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::RMA)?;
        let data = match data.into_span() {
            Ok(span) => match self.direct(id, key, key.put())? {
                Some(mapping) => {
                    let address = key.locate(offset, span.len(), Access::WRITE)?;
                    // SAFETY: The caller's promise.
                    unsafe { mapping.put(Buffer::new(span.cast(), span.len()), address) }
                        .map_err(Error::from_access)?;
                    return Ok(self.done_directly(id, span.len(), 0));
                }
                None => span.into(),
            },
            Err(data) => self.check_key(id, key).map(|_| data)?,
        };
        let (address, by_message) = key.reach(offset, data.len(), Access::WRITE)?;
        let work = Work::Put { key: Arc::clone(key), address, notice: None, by_message };
        self.post_access(id, work, data, options)
    }

    /// Puts a copy of `bytes` now, or does nothing.
    pub(crate) fn try_put(
        &mut self,
        id: ConnectionId,
        bytes: &[u8],
        key: &Remote,
        offset: u64,
    ) -> Result<bool> {
        self.require(Features::RMA)?;
        let address = key.locate(offset, bytes.len(), Access::WRITE)?;
        let is_direct = self.check_key(id, key)?;
        self.connections[id].status()?;
        if !self.resolve_key(id, key, Duration::ZERO)? {
            return Ok(false);
        }
        let connection = &mut self.connections[id];
        if let Some(mapping) = Native::mapping(key.put()) {
            if is_direct {
                // SAFETY: The source is a slice.
                unsafe { mapping.put(Buffer::new(bytes.as_ptr(), bytes.len()), address) }
                    .map_err(Error::from_access)?;
                connection.ledger.direct.count(bytes.len());
            } else {
                self.honour_fence(id);
            }
            return Ok(is_direct);
        }

        let config = Arc::clone(connection.config());
        let lane = &config.lanes[0];
        if 8 + bytes.len() > lane.attributes.max_packed {
            return Err(Error::TooLargeToTry { length: bytes.len() });
        }
        if !connection.is_caught_up() {
            return Ok(false);
        }
        if let Some(native) =
            key.put().filter(|it| config.lanes[it.lane].attributes.has(uct::Features::QUEUED_PUT))
            && let Some(has_gone) = self.try_queued_put(id, bytes, native, address)
        {
            return Ok(has_gone);
        }
        // Any other transport's own put may keep the buffer, so this goes by message.
        let connection = &mut self.connections[id];
        let envelope = Envelope { id: frame::PUT, word: address, flags: Flags::UNTRACKED };
        let pack = |room: &mut [u8]| frame::write(&[key.region], room).copy_from_slice(bytes);
        match self.ports[lane.interface].interface.send_packed(
            EndpointId(id),
            envelope,
            8 + bytes.len(),
            pack,
        ) {
            Ok(Outcome::NoRoom) => return Ok(false),
            Ok(_) => {
                connection.has_unconfirmed = true;
                connection.ledger.sent[Protocol::EmulatedCopy as usize].count(bytes.len());
                connection.lanes[0].sent.count(8 + bytes.len());
            }
            Err(error) => self.on_lane_error(id, &error),
        }
        self.list_for_flush(id);
        self.connections[id].status().map(|()| true)
    }

    /// Says whether the transport has taken the put, unless that must go by message.
    fn try_queued_put(
        &mut self,
        id: ConnectionId,
        bytes: &[u8],
        native: &Native,
        address: u64,
    ) -> Option<bool> {
        if self.honour_fence(id) {
            return Some(false);
        }
        let port = self.connections[id].lanes[native.lane].port;
        let (source, target) = (
            Buffer::new(bytes.as_ptr(), bytes.len()),
            Target { key: &native.key, address, flags: Flags::empty() },
        );
        // SAFETY: The key is from this lane's domain, and such a put does not keep its source.
        match unsafe { self.ports[port].interface.put(EndpointId(id), source, target, None) }
            .ok()?
        {
            Outcome::NoRoom => return Some(false),
            Outcome::Done => {}
            Outcome::Later => {
                let key = self.add_operation(id, Operation::internal(Work::Join));
                self.await_completion(id, native.lane, key);
                self.release(key);
            }
        }
        let connection = &mut self.connections[id];
        connection.lanes[native.lane].needs_flush = true;
        connection.lanes[native.lane].sent.count(bytes.len());
        connection.ledger.sent[Protocol::Native as usize].count(bytes.len());
        self.list_for_flush(id);
        self.ask_to_poll(id, native.lane);
        self.dispatch(id);
        Some(true)
    }

    /// Asks the peer, once, to poll a lane on which puts wait for it.
    fn ask_to_poll(&mut self, id: ConnectionId, lane: usize) {
        if !mem::replace(&mut self.connections[id].lanes[lane].has_asked_to_poll, true) {
            self.notify_peer(id, Notice::new(frame::POLL, lane as u64, [0; 2]));
        }
    }

    pub(super) fn on_poll(&mut self, id: ConnectionId, lane: u64) {
        if let Some(lane) = self.connections[id].lanes.get_mut(lane as usize)
            && !mem::replace(&mut lane.is_polled, true)
        {
            let port = lane.port;
            self.listen(port, 1);
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn get(
        &mut self,
        id: ConnectionId,
        data: Data,
        key: &Arc<Remote>,
        offset: u64,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::RMA)?;
        let data = match data.into_span() {
            Ok(span) => match self.direct(id, key, key.get())? {
                Some(mapping) => {
                    let address = key.locate(offset, span.len(), Access::READ)?;
                    // SAFETY: The caller's promise.
                    unsafe { mapping.get(Buffer::new(span.cast(), span.len()), address) }
                        .map_err(Error::from_access)?;
                    return Ok(self.done_directly(id, span.len(), 0));
                }
                None => span.into(),
            },
            Err(data) => self.check_key(id, key).map(|_| data)?,
        };
        let (address, by_message) = key.reach(offset, data.len(), Access::READ)?;
        self.post_access(id, Work::Get { key: Arc::clone(key), address, by_message }, data, options)
    }

    /// With `fetches`, the word's earlier value is the word of the summary.
    pub(crate) fn atomic(
        &mut self,
        id: ConnectionId,
        (atomic, fetches): (Atomic, bool),
        key: &Arc<Remote>,
        offset: u64,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::ATOMIC)?;
        let width = atomic.width as usize;
        let address = key.locate(offset, width, Access::all())?;
        if !address.is_multiple_of(width as u64) {
            return Err(Error::Misaligned { offset, width });
        }
        if let Some(mapping) = self.direct(id, key, key.atomic())? {
            let word = mapping.atomic(&atomic, address).map_err(Error::from_access)?;
            return Ok(self.done_directly(id, width, word));
        }
        let update = Update { key: Arc::clone(key), address, atomic };
        let work = if fetches { Work::FetchAtomic(update) } else { Work::Atomic(update) };
        self.post_access(id, work, Data::NONE, options)
    }

    /// The memory that `native` maps, if it may be accessed at once.
    #[inline(always)]
    fn direct<'a>(
        &mut self,
        id: ConnectionId,
        key: &Remote,
        native: Option<&'a Arc<Native>>,
    ) -> Result<Option<&'a Mapping>> {
        Ok(if self.check_key(id, key)? { Native::mapping(native) } else { None })
    }

    #[inline(always)]
    fn done_directly(&mut self, id: ConnectionId, length: usize, word: u64) -> Posted {
        self.connections[id].ledger.direct.count(length);
        Posted::Done(Summary { word, length: 0 })
    }

    #[inline(never)]
    fn post_access(
        &mut self,
        id: ConnectionId,
        work: Work,
        data: Data,
        options: Options,
    ) -> Result<Posted> {
        self.post(id, Operation::new(work, data), options)
    }
}

/// In the queue.
impl Engine {
    pub(super) fn step_access(&mut self, id: ConnectionId, key: Key) -> ucs::Result<Step> {
        let remote = match &self.operations[key].work {
            Work::Put { key, .. } | Work::Get { key, .. } => key,
            Work::Atomic(update) | Work::FetchAtomic(update) => &update.key,
            _ => unreachable!("it is an access"),
        };
        match self.resolve_key(id, remote, Duration::ZERO) {
            Ok(true) => {}
            Ok(false) => return Ok(Step::Held),
            Err(error) => return Ok(self.give_up(key, error)),
        }
        let operation = &self.operations[key];
        let native = match operation.work {
            Work::Put { by_message, .. } => remote.put().filter(|_| !by_message),
            Work::Get { by_message, .. } => remote.get().filter(|_| !by_message),
            _ if remote.atomic().is_none()
                && matches!(self.connections[id].peer.identity().atomics, Atomics::Device(_)) =>
            {
                return Ok(self.give_up(key, Atomics::refusal().into()));
            }
            _ => remote.atomic(),
        };
        let native = native.filter(|_| operation.data.is_addressable()).cloned();
        let (step, protocol) = match native {
            Some(_) if self.honour_fence(id) => return Ok(Step::Part),
            Some(native) if native.key.mapping().is_some() => {
                (self.step_native(id, key, &native), Protocol::Direct)
            }
            Some(native) => (self.step_native(id, key, &native), Protocol::Native),
            None if self.suits_zero_copy(id, 0, key) => {
                (self.step_emulated(id, key)?, Protocol::EmulatedZeroCopy)
            }
            None => (self.step_emulated(id, key)?, Protocol::EmulatedCopy),
        };
        if step != Step::Last {
            return Ok(step);
        }
        self.count_sent(id, key, protocol);
        Ok(self.after_put(id, key, protocol == Protocol::Native))
    }

    fn step_native(&mut self, id: ConnectionId, key: Key, native: &Native) -> Step {
        let connection = &mut self.connections[id];
        connection.lanes[native.lane].needs_flush = true;
        let Lane { interface: port, attributes, .. } = connection.config().lanes[native.lane];
        let is_put = matches!(self.operations[key].work, Work::Put { .. });
        let is_queued = is_put && attributes.has(uct::Features::QUEUED_PUT);
        if is_queued {
            self.ask_to_poll(id, native.lane);
        }
        let keyless = if is_put { attributes.max_short } else { attributes.max_packed };
        let part = self.next_transfer(key, (port, &attributes), keyless);
        let (interface, endpoint) = (&mut self.ports[port].interface, EndpointId(id));
        let Operation { work, done, end, flags, summary, .. } = &mut self.operations[key];
        // Only on the message lane would a transport's own notice keep its place among messages.
        let may_notify = native.lane == 0
            && attributes.has(uct::Features::PUT_NOTIFY)
            && *done + part.length == *end;
        let target = |address: u64| Target {
            key: &native.key,
            address: address.wrapping_add(*done as u64),
            flags: *flags,
        };

        // SAFETY: The key is from this lane's domain. A hold keeps the buffer, and the operation,
        // which its pool never moves.
        let result = unsafe {
            match work {
                Work::Put { address, notice, .. } => {
                    interface.put(endpoint, part, target(*address), notice.filter(|_| may_notify))
                }
                Work::Get { address, .. } => interface.get(endpoint, part, target(*address)),
                Work::Atomic(Update { address, atomic, .. }) => {
                    interface.atomic(endpoint, atomic, target(*address), None)
                }
                Work::FetchAtomic(Update { address, atomic, .. }) => {
                    let word = NonNull::from(&mut summary.word);
                    interface.atomic(endpoint, atomic, target(*address), Some(word))
                }
                _ => unreachable!("it is an access"),
            }
        };
        match (result, work) {
            (Ok(outcome), work) => {
                if let Work::Put { notice, .. } = work
                    && may_notify
                    && outcome != Outcome::NoRoom
                {
                    *notice = None;
                }
                self.account(id, native.lane, key, outcome, part.length)
            }
            // Reading another process can be forbidden at any time, by a seccomp filter say. And a
            // process whose first thread has ended looks dead, which is for the link to judge.
            (Err(error), Work::Get { by_message, .. })
                if matches!(error.status(), Status::Unsupported | Status::ConnectionReset)
                    && *done == 0 =>
            {
                *by_message = true;
                Step::Part
            }
            // The region's owner then decides, as it does for a guarded region.
            (Err(error), Work::Put { by_message, .. })
                if is_queued && error.status() != Status::OutOfRange =>
            {
                *by_message = true;
                Step::Part
            }
            // The lane can be the first to find that the peer is gone.
            (Err(error), _)
                if matches!(error.status(), Status::ConnectionReset | Status::EndpointTimeout) =>
            {
                self.on_lane_error(id, &error);
                Step::Held
            }
            (Err(error), _) => self.give_up(key, Error::from_access(error)),
        }
    }

    fn step_emulated(&mut self, id: ConnectionId, key: Key) -> ucs::Result<Step> {
        let operation = &self.operations[key];
        let (frame, address, numbers, has_reply) = match &operation.work {
            Work::Put { key: remote, address, notice, .. } => {
                let is_followed = notice.is_some() && !operation.flags.contains(Flags::UNTRACKED);
                let (word, numbers) =
                    (address.wrapping_add(operation.done as u64), &[remote.region]);
                let in_place = self.suits_zero_copy(id, 0, key);
                let piece = Piece { numbers, in_place, ..Piece::new(frame::PUT, word) };
                self.connections[id].has_unconfirmed = true;
                // The data waits for its notice, so that the two share a system call.
                self.operations[key].flags.set(Flags::MORE, is_followed);
                return self.send_piece(id, key, piece);
            }
            Work::Get { key, address, .. } => {
                (frame::GET, *address, [key.region, operation.end as u64, 0, 0], true)
            }
            Work::Atomic(Update { key, address, atomic })
            | Work::FetchAtomic(Update { key, address, atomic }) => {
                let fetches = matches!(operation.work, Work::FetchAtomic(_));
                let [kind, value, compare] = frame::encode_atomic(atomic, fetches);
                (frame::ATOMIC, *address, [key.region, kind, value, compare], fetches)
            }
            _ => unreachable!("it is an access"),
        };
        if has_reply {
            return self.request(id, key, frame, address, &numbers);
        }
        self.connections[id].has_unconfirmed = true;
        Ok(if self.send_numbers(id, frame, address, &numbers)? { Step::Last } else { Step::NoRoom })
    }

    /// Sends a frame for whose reply the operation then waits.
    pub(super) fn request(
        &mut self,
        id: ConnectionId,
        key: Key,
        frame: u8,
        word: u64,
        numbers: &[u64],
    ) -> ucs::Result<Step> {
        if self.connections[id].requests.len() >= frame::MAX_REQUESTS {
            return Ok(Step::Held);
        }
        if !self.send_numbers(id, frame, word, numbers)? {
            return Ok(Step::NoRoom);
        }
        self.connections[id].requests.push(key);
        self.operations[key].holds += 1;
        Ok(Step::Last)
    }

    /// Where the bytes of a reply go.
    pub(super) fn on_reply(
        &mut self,
        id: ConnectionId,
        reply: Message<'_>,
    ) -> Result<Destination, Violation> {
        let key = self.connections[id].requests.front().ok_or(Violation("a reply to nothing"))?;
        let operation = &mut self.operations[key];
        match (reply.word, &operation.work) {
            (0, Work::Get { .. })
                if reply.payload.len() + reply.remaining
                    <= operation.end.saturating_sub(operation.done) =>
            {
                return Ok(Destination::Operation { key, offset: operation.done });
            }
            (0, Work::Get { .. }) => return Err(Violation("more data than a get asked for")),
            (0, Work::FetchAtomic(_)) => [operation.summary.word] = frame::split(reply.payload)?.0,
            (0, _) => {}
            (code, _) => {
                let status = Status::from_code(code as i32);
                let refusal =
                    ucs::Error::new(status, format!("the peer refused an access: {status}"));
                operation.set_error(Error::from_access(refusal));
            }
        }
        self.on_answered(id);
        Ok(Destination::Nowhere)
    }

    /// The oldest request has all of its reply.
    pub(super) fn on_answered(&mut self, id: ConnectionId) {
        if self.connections[id].requests.len() >= frame::MAX_REQUESTS {
            self.schedule(id);
        }
        let mut replies = 1;
        while let Some(key) = self.connections[id].requests.pop(&mut replies) {
            self.release(key);
        }
    }
}
