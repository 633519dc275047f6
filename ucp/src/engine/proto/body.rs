//! Moving a frame's bytes to their destination: those that came with its event, and then those that
//! the transport reads straight into place.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use ucs::ptr_map::{Key, PtrMap};
use uct::{Access, Buffer, EndpointId, Interface};

use super::connection::State;
use super::frame::Violation;
use super::operation::{Operation, Work};
use super::receive::Assembly;
use super::responder::no_grant;
use super::{ConnectionId, Delivery, Engine};
use crate::memory::Entry;

/// The stack buffer for bytes that cannot be read into place.
const SCRATCH: usize = 16 << 10;

/// The rest of a frame.
pub(super) struct Body {
    destination: Destination,
    remaining: usize,
}

pub(super) enum Destination {
    /// A receive or a get. What does not fit into its buffer is dropped.
    Operation {
        key: Key,
        offset: usize,
    },
    /// An operation with an unpack callback, which gets the frame in one piece.
    Unpack {
        key: Key,
        offset: usize,
        bytes: Vec<u8>,
    },
    /// The connection's buffered message.
    Assembly,
    /// The connection's stream.
    Stream,
    /// A put.
    Region {
        entry: Arc<Entry>,
        address: u64,
    },
    Nowhere,
}

impl Engine {
    /// Stores the first `bytes` of a frame, and sees to the `remaining` ones.
    pub(super) fn receive_body(
        &mut self,
        id: ConnectionId,
        mut destination: Destination,
        bytes: &[u8],
        remaining: usize,
    ) -> Result<Option<Delivery>, Violation> {
        if remaining > 0
            && let Destination::Operation { key, offset } = destination
            && self.operations.get(key).is_some_and(|it| !it.data.is_addressable())
        {
            destination = Destination::Unpack { key, offset, bytes: Vec::new() };
        }
        self.store(id, &mut destination, bytes, remaining);
        if remaining == 0 {
            return self.end_frame(id, destination);
        }
        let lane = self.current_lane(id);
        self.connections[id].lanes[lane].body = Some(Body { destination, remaining });
        self.reading.push((id, lane));
        Ok(None)
    }

    /// Goes on with the round's reading of bodies, up to the next active message.
    pub(super) fn read_bodies(&mut self) -> Option<Delivery> {
        while let Some(&(id, lane)) = self.reading.get(self.round.next_body) {
            let mut body =
                self.connections[id].lanes[lane].body.take().expect("the lane is listed");
            while body.remaining > 0 && !matches!(self.connections[id].state, State::Doomed(_)) {
                match self.read_some(id, lane, &mut body) {
                    Ok(0) => break,
                    Ok(count) => {
                        (body.remaining, self.round.count) =
                            (body.remaining - count, self.round.count + 1)
                    }
                    Err(error) => self.doom(id, error.into()),
                }
            }
            if body.remaining > 0 {
                if let Destination::Stream = body.destination {
                    self.wake_reader(id);
                }
                self.connections[id].lanes[lane].body = Some(body);
                self.round.next_body += 1;
                continue;
            }
            self.reading.swap_remove(self.round.next_body);
            match self.end_frame(id, body.destination) {
                Ok(None) => {}
                Ok(delivery) => return delivery,
                Err(violation) => self.on_violation(id, violation),
            }
        }
        None
    }

    /// Refuses the rest of the put that is arriving on `lane`, if that is bound for `range`.
    pub(super) fn cut_put(&mut self, id: ConnectionId, lane: usize, range: Range<u64>) {
        let body = self.connections[id].lanes.get_mut(lane).and_then(|lane| lane.body.as_mut());
        if let Some(Body { destination, .. }) = body
            && matches!(destination, Destination::Region { address, .. } if range.contains(address))
        {
            *destination = Destination::Nowhere;
            self.refuse_put(id, &no_grant());
        }
    }

    /// Reads what has arrived, into place if it can, and returns the count.
    fn read_some(&mut self, id: ConnectionId, lane: usize, body: &mut Body) -> ucs::Result<usize> {
        let (connection, remaining) = (&mut self.connections[id], body.remaining);
        let port = connection.lanes[lane].port;
        let interface = &mut self.ports[port].interface;
        match &mut body.destination {
            Destination::Operation { key, offset } => {
                if let Some(operation) = bound(&mut self.operations, *key, id)
                    && operation.data.is_coarse()
                    && let Some(part @ Buffer { length: 1.., .. }) =
                        operation.data.run(*offset, remaining)
                {
                    // SAFETY: The operation's buffer is vouched for until it ends.
                    let count = unsafe { read_into(interface, id, part) }?;
                    (*offset, operation.done) = (*offset + count, operation.done + count);
                    return Ok(count);
                }
            }
            Destination::Assembly => {
                if let Some(Assembly::Buffered { bytes, .. }) = &mut connection.assembly {
                    reserve(bytes, remaining)?;
                    let count = interface
                        .read_body(EndpointId(id), &mut bytes.spare_capacity_mut()[..remaining])?;
                    // SAFETY: The transport has written that many.
                    unsafe { bytes.set_len(bytes.len() + count) };
                    return Ok(count);
                }
            }
            Destination::Stream => {
                // SAFETY: The room is a receive's buffer, or the unused part of a chunk.
                let read = |engine: &mut Self, room| unsafe {
                    read_into(&mut engine.ports[port].interface, id, room)
                };
                if let Some(count) = self.read_stream(id, remaining, read) {
                    return count;
                }
            }
            // The kernel copies in any order, so the last word is left for `store`.
            Destination::Region { entry, address } if remaining > 8 => {
                let read = entry.with(|storage| {
                    let pointer = storage.mapping.locate(*address, remaining, Access::WRITE)?;
                    // SAFETY: The region is valid while its entry is held.
                    Ok(unsafe { read_into(interface, id, Buffer::new(pointer, remaining - 8)) })
                });
                if let Ok(count) = read {
                    return count.inspect(|&count| *address += count as u64);
                }
            }
            Destination::Unpack { .. } | Destination::Region { .. } | Destination::Nowhere => {}
        }

        let mut scratch = [MaybeUninit::uninit(); SCRATCH];
        let room = &mut scratch[..remaining.min(SCRATCH)];
        let count = self.ports[port].interface.read_body(EndpointId(id), room)?;
        // SAFETY: The transport has written that many.
        let bytes = unsafe { scratch[..count].assume_init_ref() };
        self.store(id, &mut body.destination, bytes, remaining - count);
        Ok(count)
    }

    /// After `bytes`, the frame has `coming` more.
    fn store(
        &mut self,
        id: ConnectionId,
        destination: &mut Destination,
        bytes: &[u8],
        coming: usize,
    ) {
        match destination {
            _ if bytes.is_empty() => {}
            Destination::Operation { key, offset } => {
                if let Some(operation) = bound(&mut self.operations, *key, id) {
                    operation.data.write(*offset, bytes);
                    (*offset, operation.done) =
                        (*offset + bytes.len(), operation.done + bytes.len());
                }
            }
            Destination::Assembly => {
                if let Some(Assembly::Buffered { bytes: buffer, .. }) =
                    &mut self.connections[id].assembly
                {
                    match reserve(buffer, bytes.len()) {
                        Ok(()) => buffer.extend_from_slice(bytes),
                        Err(error) => self.doom(id, error.into()),
                    }
                }
            }
            Destination::Unpack { bytes: frame, .. } => {
                match reserve(frame, bytes.len() + coming) {
                    Ok(()) => frame.extend_from_slice(bytes),
                    Err(error) => self.doom(id, error.into()),
                }
            }
            Destination::Stream => self.store_stream(id, bytes, coming),
            Destination::Region { entry, address } => {
                match self.store_put(entry, *address, bytes) {
                    Ok(()) => *address += bytes.len() as u64,
                    Err(error) => *destination = self.refuse_put(id, &error),
                }
            }
            Destination::Nowhere => {}
        }
    }

    fn end_frame(
        &mut self,
        id: ConnectionId,
        destination: Destination,
    ) -> Result<Option<Delivery>, Violation> {
        match destination {
            Destination::Assembly => return self.end_assembly(id),
            Destination::Unpack { key, offset, bytes } => {
                return self.receive_body(id, Destination::Operation { key, offset }, &bytes, 0);
            }
            Destination::Stream => self.wake_reader(id),
            Destination::Operation { key, .. } => match bound(&mut self.operations, key, id) {
                Some(operation) if operation.done < operation.end => {}
                Some(operation) if matches!(operation.work, Work::Receive(_)) => {
                    self.on_filled(id, key)
                }
                _ if self.connections[id].requests.front() == Some(key) => self.on_answered(id),
                _ => {}
            },
            Destination::Region { .. } | Destination::Nowhere => {}
        }
        Ok(None)
    }
}

/// The operation, unless the peer has ended or withdrawn it in the middle of its own frame.
fn bound(operations: &mut PtrMap<Operation>, key: Key, id: ConnectionId) -> Option<&mut Operation> {
    operations.get_mut(key).filter(|operation| operation.connection == Some(id))
}

/// # Safety
/// `buffer` must be writable.
unsafe fn read_into(
    interface: &mut Interface,
    id: ConnectionId,
    buffer: Buffer,
) -> ucs::Result<usize> {
    // SAFETY: The caller's promise.
    let room = unsafe { slice::from_raw_parts_mut(buffer.pointer.cast(), buffer.length) };
    interface.read_body(EndpointId(id), room)
}

fn reserve(bytes: &mut Vec<u8>, more: usize) -> ucs::Result<()> {
    let size = bytes.len() + more;
    bytes.try_reserve(more).map_err(|_| ucs::Error::out_of_memory(size))
}
