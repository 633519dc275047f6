//! Streams: ordered bytes on a connection, with no boundaries.
//!
//! Bytes go to the receives that wait, in order, and otherwise into chunks, which count as
//! unexpected data. So while a receive waits there are no chunks. The peer's `BYE` is the end.

use std::collections::VecDeque;
use std::hint::cold_path;
use std::mem;

use ucs::ptr_map::Key;
use uct::Buffer;

use super::connection::{Closing, Connection, Notice, State, leave_queue};
use super::dispatch::{Piece, Step};
use super::operation::{Notify, Operation, Work};
use super::posting::{Options, Posted, Summary, Token};
use super::throttle::Throttle;
use super::{ConnectionId, Data, Delivery, Engine, frame};
use crate::select::Protocol;
use crate::{Address, Error, Features, Result};

/// The most that goes in one frame, which is how soon a pause takes hold.
const MAX_FRAME: usize = 1 << 20;
/// Chunks for small arrivals double up to this size, so that each holds many.
const SHARED_CHUNK: usize = 64 << 10;

/// The unit of a receive that ends only when it is full.
const ALL: usize = usize::MAX;

#[inline(always)]
pub(crate) fn unit(wait_all: bool) -> usize {
    if wait_all { ALL } else { 1 }
}

/// The incoming half of a connection's stream.
#[derive(Default)]
pub(super) struct Inbox {
    /// None is used up.
    chunks: VecDeque<Vec<u8>>,
    /// The bytes of the first chunk that have been received.
    start: usize,
    /// The memory that the chunks take.
    pub load: usize,
    pub receives: VecDeque<Key>,
    /// Whether bytes have been kept since the program last asked.
    has_news: bool,
    /// Whether the peer has been told that nobody reads.
    has_refused: bool,
    /// Whether it is in the engine's list of streams with data.
    is_listed: bool,
    /// Whether any byte has come.
    pub is_used: bool,
}

impl Inbox {
    pub(super) fn has_data(&self) -> bool {
        !self.chunks.is_empty()
    }

    pub(super) fn unread(&self) -> usize {
        self.chunks.iter().map(Vec::len).sum::<usize>() - self.start
    }
}

impl Connection {
    /// Once nothing more can come: whether the stream was ended in order.
    fn end_of_stream(&self) -> Option<Result<()>> {
        match &self.state {
            _ if self.has_heard_bye => Some(Ok(())),
            State::Ended { error, .. } => Some(Err(error.clone())),
            _ => None,
        }
    }

    /// Whether the program had an endpoint here, and has dropped every handle.
    fn is_abandoned(&self) -> bool {
        self.was_owned && self.handles == 0
    }
}

/// Sending.
impl Engine {
    pub(super) fn step_stream(&mut self, id: ConnectionId, key: Key) -> ucs::Result<Step> {
        if self.connections[id].throttle.contains(Throttle::STREAM) {
            return Ok(self.park(id));
        }
        if let Some(step) = self.hold_back(id) {
            return Ok(step);
        }
        let (done, in_place) = (self.operations[key].done, self.suits_zero_copy(id, 0, key));
        let piece = Piece { in_place, most: MAX_FRAME, ..Piece::new(frame::STREAM, 0) };
        let step = self.send_piece(id, key, piece)?;
        self.spend_allowance(self.operations[key].done - done);
        self.note_sent(id);
        if step == Step::Last {
            let protocol = match done {
                _ if in_place => Protocol::ZeroCopy,
                0 => Protocol::Copied,
                _ => Protocol::Fragmented,
            };
            self.count_sent(id, key, protocol);
        }
        Ok(step)
    }

    /// Moves the operation at the head of the queue out of the way, until the stream resumes.
    pub(super) fn park(&mut self, id: ConnectionId) -> Step {
        let connection = &mut self.connections[id];
        connection.parked.extend(connection.posted.pop_front());
        Step::Part
    }
}

/// The program's side.
impl Engine {
    /// With no room in `data` and a `unit` of one, it waits for there to be something to read.
    ///
    /// # Safety
    /// The data must stay writable until the receive ends.
    #[inline]
    pub(crate) unsafe fn stream_receive(
        &mut self,
        id: ConnectionId,
        mut data: Data,
        unit: usize,
        options: Options,
    ) -> Result<Posted> {
        self.require(Features::STREAM)?;
        let had_data = self.connections[id].inbox.has_data();
        let length = if had_data { self.drain(id, &mut data) } else { 0 };
        let is_satisfied = match unit {
            ALL => length == data.len(),
            _ => had_data && (length == data.len() || length.is_multiple_of(unit)),
        };
        match self.connections[id].end_of_stream() {
            Some(Err(error)) if !is_satisfied && length == 0 => Err(error),
            None if !is_satisfied => {
                if length == 0 {
                    self.admit()?;
                }
                let operation =
                    Operation::notifying(Work::StreamReceive { unit }, data, options.callback);
                let key = self.add_operation(id, operation);
                self.operations[key].done = length;
                self.connections[id].inbox.receives.push_back(key);
                Ok(Posted::Pending(Token(key)))
            }
            _ => data.check().map(|()| Posted::Done(Summary { word: 0, length })),
        }
    }

    pub(crate) fn try_stream_receive(
        &mut self,
        id: ConnectionId,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        self.require(Features::STREAM)?;
        if self.connections[id].inbox.has_data() {
            return Ok(Some(self.drain(id, &mut (&raw mut *buffer).into())));
        }
        Ok(self.connections[id].end_of_stream().transpose()?.map(|()| 0))
    }

    /// The oldest chunk, or an empty one at the end of the stream.
    pub(crate) fn stream_take(&mut self, id: ConnectionId) -> Result<Option<Vec<u8>>> {
        self.require(Features::STREAM)?;
        let start = self.connections[id].inbox.start;
        let Some(mut chunk) = self.pop_chunk(id) else {
            return Ok(self.connections[id].end_of_stream().transpose()?.map(|()| Vec::new()));
        };
        chunk.drain(..start);
        Ok(Some(chunk))
    }

    /// The connections whose streams have unread bytes.
    pub(crate) fn ready_streams(&mut self) -> Result<Vec<ConnectionId>> {
        self.require(Features::STREAM)?;
        self.streams.retain(|&id| {
            let inbox = &mut self.connections[id].inbox;
            inbox.is_listed = inbox.has_data();
            inbox.is_listed
        });
        Ok(self.streams.clone())
    }

    pub(crate) fn take_stream_news(&mut self, id: ConnectionId) -> bool {
        mem::take(&mut self.connections[id].inbox.has_news)
    }

    /// A connection that `peer` made, wrote to and closed before the program made its endpoint.
    pub(super) fn find_unread_stream(&self, peer: &Address) -> Option<ConnectionId> {
        self.streams.iter().copied().find(|&id| {
            let connection = &self.connections[id];
            connection.peer.identity().worker == peer.identity().worker
                && !connection.was_owned
                && connection.inbox.has_data()
                && connection.end_of_stream().is_some()
        })
    }

    /// A receive that has bytes already ends with those, so that none is lost.
    pub(super) fn cancel_stream_receive(&mut self, id: ConnectionId, key: Key) {
        leave_queue(&mut self.connections[id].inbox.receives, key);
        self.end_receive(key, Err(Error::Cancelled));
    }

    /// Frees the stream if nobody is left to read it.
    pub(super) fn discard_abandoned_stream(&mut self, id: ConnectionId) {
        if self.connections[id].is_abandoned() {
            self.end_receives(id, &Err(Error::Cancelled));
            while self.pop_chunk(id).is_some() {}
        }
    }

    /// Copies out as much as `data` takes, and returns the count.
    fn drain(&mut self, id: ConnectionId, data: &mut Data) -> usize {
        let mut done = 0;
        while done < data.len()
            && let inbox = &mut self.connections[id].inbox
            && let Some(chunk) = inbox.chunks.front()
        {
            let count = (chunk.len() - inbox.start).min(data.len() - done);
            data.write(done, &chunk[inbox.start..][..count]);
            (done, inbox.start) = (done + count, inbox.start + count);
            if inbox.start == chunk.len() {
                self.pop_chunk(id).into_iter().for_each(|chunk| self.buffers.give(chunk));
            }
        }
        done
    }

    fn pop_chunk(&mut self, id: ConnectionId) -> Option<Vec<u8>> {
        let connection = &mut self.connections[id];
        let chunk = connection.inbox.chunks.pop_front()?;
        (connection.inbox.start, connection.inbox.load) =
            (0, connection.inbox.load - chunk.capacity());
        let is_read = !connection.inbox.has_data();
        self.discharge(Some(id), chunk.capacity());
        // On a connection to oneself, the throttled end is not the one that reads.
        if is_read && self.connections[id].peer.worker_id() == self.totals.id {
            self.review_throttles();
        }
        Some(chunk)
    }
}

/// The peer's side. `carrier` is the connection on which the bytes come.
impl Engine {
    /// A whole frame. If it is just what a receive waits for, that ends here, and its callback is due.
    #[inline(always)]
    pub(super) fn on_stream(&mut self, carrier: ConnectionId, bytes: &[u8]) -> Option<Delivery> {
        let connection = &mut self.connections[carrier];
        if let Some(&key) = connection.inbox.receives.front()
            && let Some(&mut Operation {
                work: Work::StreamReceive { unit },
                data: Data::Contiguous { pointer, length },
                notify: Notify::Callback(callback),
                done: 0,
                ..
            }) = self.operations.get_mut(key)
            && !bytes.is_empty()
            && (bytes.len() == length || bytes.len() < length && unit == 1)
            && connection.origin.twin.is_none()
            && connection.closing == Closing::No
            && self.upcalls.is_empty()
        {
            connection.inbox.receives.pop_front();
            (connection.inbox.is_used, connection.operations) = (true, connection.operations - 1);
            self.operations.forget(key);
            // SAFETY: The receive's buffer is vouched for until its callback.
            unsafe { uct::copy(bytes.as_ptr(), pointer, bytes.len()) };
            return Some(Delivery::Received(callback, Summary { word: 0, length: bytes.len() }));
        }
        cold_path();
        self.take_stream(carrier, bytes);
        None
    }

    #[inline(never)]
    fn take_stream(&mut self, carrier: ConnectionId, bytes: &[u8]) {
        self.store_stream(carrier, bytes, 0);
        self.wake_reader(carrier);
    }

    /// Takes `bytes`, after which `coming` more are known to follow.
    pub(super) fn store_stream(&mut self, carrier: ConnectionId, mut bytes: &[u8], coming: usize) {
        let Some(id) = self.reader(carrier) else {
            if !mem::replace(&mut self.connections[carrier].inbox.has_refused, true) {
                self.notify_peer(carrier, Notice::new(frame::UNREAD, 0, [0; 2]));
            }
            return;
        };
        self.connections[id].inbox.is_used = true;
        while !bytes.is_empty()
            && let Some(&key) = self.connections[id].inbox.receives.front()
        {
            let operation = &mut self.operations[key];
            let count = (operation.end - operation.done).min(bytes.len());
            operation.data.write(operation.done, &bytes[..count]);
            bytes = &bytes[count..];
            self.advance_receive(id, key, count);
        }
        if !bytes.is_empty()
            && let Err(error) = self.append(carrier, id, bytes, coming)
        {
            self.doom(carrier, error.into());
        }
    }

    /// Lets `read` write up to `most` bytes straight to their place, if there is one, and returns
    /// the count that it does.
    pub(super) fn read_stream(
        &mut self,
        carrier: ConnectionId,
        most: usize,
        read: impl FnOnce(&mut Self, Buffer) -> ucs::Result<usize>,
    ) -> Option<ucs::Result<usize>> {
        let id = self.reader(carrier)?;
        let inbox = &mut self.connections[id].inbox;
        if let Some(&key) = inbox.receives.front() {
            let operation = &self.operations[key];
            let room = operation.data.run(operation.done, most)?;
            return (room.length > 0 && operation.data.is_coarse())
                .then(|| read(self, room).inspect(|&count| self.advance_receive(id, key, count)));
        }
        let room = inbox.chunks.back_mut()?.spare_capacity_mut();
        let room = Buffer::new(room.as_mut_ptr().cast(), room.len().min(most));
        (room.length > 0).then(|| {
            let count = read(self, room)?;
            let inbox = &mut self.connections[id].inbox;
            inbox.has_news |= count > 0;
            let chunk = inbox.chunks.back_mut().expect("it was just there");
            // SAFETY: That many have been written.
            unsafe { chunk.set_len(chunk.len() + count) };
            Ok(count)
        })
    }

    /// Nothing more is here for now, so a receive that takes what it can get has got it.
    pub(super) fn wake_reader(&mut self, carrier: ConnectionId) {
        let is_content = |key: &mut Key| {
            let Operation { work, done, .. } = &self.operations[*key];
            matches!(*work, Work::StreamReceive { unit } if *done > 0 && done.is_multiple_of(unit))
        };
        if let Some(id) = self.reader(carrier)
            && let Some(key) = self.connections[id].inbox.receives.pop_front_if(is_content)
        {
            self.end_receive(key, Ok(()));
        }
    }

    /// Ends the receives that wait, if nothing more can come.
    pub(super) fn end_stream(&mut self, id: ConnectionId) {
        match self.connections[id].end_of_stream() {
            Some(Err(Error::Closed)) => self.end_receives(id, &Err(Error::Cancelled)),
            Some(result) => self.end_receives(id, &result),
            None => {}
        }
    }

    /// The connection whose inbox takes the bytes. An endpoint to its own worker has two, and reads
    /// what it writes.
    fn reader(&self, carrier: ConnectionId) -> Option<ConnectionId> {
        let id = self.near_end(carrier)?;
        let is_read =
            self.features.contains(Features::STREAM) && !self.connections[id].is_abandoned();
        is_read.then_some(id)
    }

    fn append(
        &mut self,
        carrier: ConnectionId,
        id: ConnectionId,
        bytes: &[u8],
        coming: usize,
    ) -> ucs::Result<()> {
        let inbox = &mut self.connections[id].inbox;
        inbox.has_news = true;
        let last_size = match inbox.chunks.back_mut() {
            Some(last) if bytes.len() <= last.capacity() - last.len() => {
                last.extend_from_slice(bytes);
                return Ok(());
            }
            last => last.map_or(0, |last| last.capacity()),
        };
        let expected = (bytes.len() + coming).min(MAX_FRAME).max(bytes.len());
        let mut chunk = self.buffers.take(expected.max(SHARED_CHUNK.min(2 * last_size)))?;
        chunk.extend_from_slice(bytes);
        let load = chunk.capacity();
        inbox.chunks.push_back(chunk);
        inbox.load += load;
        if !mem::replace(&mut inbox.is_listed, true) {
            self.streams.push(id);
        }
        self.charge(carrier, load, Throttle::STREAM);
        self.tell_of_unexpected();
        Ok(())
    }

    /// The first receive has been given `count` more bytes.
    fn advance_receive(&mut self, id: ConnectionId, key: Key, count: usize) {
        let operation = &mut self.operations[key];
        operation.done += count;
        if operation.done == operation.end {
            self.connections[id].inbox.receives.pop_front();
            self.end_receive(key, Ok(()));
        }
    }

    fn end_receives(&mut self, id: ConnectionId, result: &Result<()>) {
        for key in mem::take(&mut self.connections[id].inbox.receives) {
            self.end_receive(key, result.clone());
        }
    }

    /// Ends it with the bytes that it has or, if there are none, with `otherwise`.
    fn end_receive(&mut self, key: Key, otherwise: Result<()>) {
        let operation = &mut self.operations[key];
        operation.summary.length = operation.done;
        if let (0, Err(error)) = (operation.done, otherwise) {
            operation.set_error(error);
        }
        self.finish(key);
    }
}
