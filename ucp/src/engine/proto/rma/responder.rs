//! Puts, gets, atomic operations and flushes that a peer asks for in messages.
//!
//! The peer's key was checked where it was used, but nothing from the wire is trusted: the region,
//! the range and the permission are all checked again here.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucs::ptr_map::Key;
use uct::{Access, Buffer, Flags, Mapping};

use super::body::Destination;
use super::dispatch::{Piece, Step};
use super::frame::{self, Violation};
use super::operation::{Operation, Work};
use super::{ConnectionId, Data, Engine};
use crate::memory::{Entry, Storage};
use crate::select::Atomics;

pub(super) enum Reply {
    /// The operation's `end` bytes from `address`. The loan keeps them while a transport has them.
    Bytes {
        entry: Arc<Entry>,
        address: u64,
        loan: Option<Arc<Storage>>,
    },
    Word(u64),
    /// Zero, or why the request was refused.
    Status(i32),
}

impl Engine {
    /// Where the `count` bytes of a put go.
    pub(super) fn on_put(
        &mut self,
        id: ConnectionId,
        region: u64,
        address: u64,
        count: usize,
    ) -> Destination {
        match self.find_range(id, region, address, count, Access::WRITE) {
            Ok(entry) => Destination::Region { entry, address },
            Err(error) => self.refuse_put(id, &error),
        }
    }

    /// Stores some of a put's `bytes` at `address`, and moves `entry` on as far as they run.
    pub(super) fn store_put(
        &self,
        entry: &mut Arc<Entry>,
        address: u64,
        bytes: &[u8],
    ) -> ucs::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            let place = address + done as u64;
            *entry = self.region_at(Arc::clone(entry), place)?;
            done += entry.with(|storage| {
                let source = Buffer::new(
                    bytes[done..].as_ptr(),
                    storage.room_from(place).min(bytes.len() - done),
                );
                // SAFETY: The source is part of a slice.
                unsafe { storage.mapping.put(source, place) }.map(|()| source.length)
            })?;
        }
        Ok(())
    }

    /// Follows the regions that adjoin `entry`, up to the one that has `address`.
    fn region_at(&self, mut entry: Arc<Entry>, address: u64) -> ucs::Result<Arc<Entry>> {
        while entry.with(|storage| Ok(storage.room_from(address)))? == 0 {
            entry = self.context.0.regions.after(&entry).ok_or_else(Mapping::revoked)?;
        }
        Ok(entry)
    }

    /// The region in which a range starts, if it and those that adjoin it permit all of the range.
    #[cold]
    fn find_run(
        &self,
        entry: Arc<Entry>,
        mut address: u64,
        mut length: usize,
        need: Access,
    ) -> ucs::Result<Arc<Entry>> {
        let first = self.region_at(entry, address)?;
        let mut entry = Arc::clone(&first);
        while length > 0 {
            entry = self.region_at(entry, address)?;
            let count = entry.with(|storage| {
                let count = storage.room_from(address).min(length);
                storage.mapping.locate(address, count, need).map(|_| count)
            })?;
            (address, length) = (address + count as u64, length - count);
        }
        Ok(first)
    }

    /// A put has no reply, so the peer hears of this at its next flush.
    #[cold]
    pub(super) fn refuse_put(&mut self, id: ConnectionId, error: &ucs::Error) -> Destination {
        let refusal = &mut self.connections[id].refusal;
        if *refusal == 0 {
            *refusal = error.status().code();
        }
        Destination::Nowhere
    }

    pub(super) fn on_get(
        &mut self,
        id: ConnectionId,
        address: u64,
        [region, length]: [u64; 2],
    ) -> Result<(), Violation> {
        let length = usize::try_from(length).unwrap_or(usize::MAX);
        match self.find_range(id, region, address, length, Access::READ) {
            Ok(entry) => self.reply(id, Reply::Bytes { entry, address, loan: None }, length),
            Err(error) => self.reply(id, Reply::Status(error.status().code()), 0),
        }
    }

    pub(super) fn on_atomic(
        &mut self,
        id: ConnectionId,
        address: u64,
        [region, rest @ ..]: [u64; 4],
    ) -> Result<(), Violation> {
        let (atomic, fetches) = frame::decode_atomic(rest)?;
        if let Atomics::Device(_) = self.context.0.atomics {
            return Err(Violation("an atomic operation that bypassed the device"));
        }
        let entry = self.find_range(id, region, address, atomic.width as usize, Access::all());
        match (
            entry.and_then(|entry| entry.with(|storage| storage.mapping.atomic(&atomic, address))),
            fetches,
        ) {
            (Ok(word), true) => return self.reply(id, Reply::Word(word), 0),
            (Err(error), true) => return self.reply(id, Reply::Status(error.status().code()), 0),
            (Err(error), false) => drop(self.refuse_put(id, &error)),
            (Ok(_), false) => {}
        }
        Ok(())
    }

    /// Every earlier frame has been acted on, and earlier replies go first.
    pub(super) fn on_flush(&mut self, id: ConnectionId) -> Result<(), Violation> {
        let refusal = mem::take(&mut self.connections[id].refusal);
        self.reply(id, Reply::Status(refusal), 0)
    }

    pub(super) fn step_reply(&mut self, id: ConnectionId, key: Key) -> ucs::Result<Step> {
        let next = self.connections[id].transfers.get(1);
        let has_company =
            next.is_some_and(|&next| matches!(self.operations[next].work, Work::Reply(_)));
        let operation = &mut self.operations[key];
        operation.flags.set(Flags::MORE, has_company);
        let piece = Piece::new(frame::REPLY, 0);

        let step = match &operation.work {
            Work::Reply(Reply::Bytes { entry, address, .. }) => {
                let (entry, address) = (Arc::clone(entry), *address);
                let next = address + operation.done as u64;
                let entry = if operation.end > 0 { self.region_at(entry, next) } else { Ok(entry) };
                match entry.and_then(|entry| {
                    entry.with(|storage| Ok(self.send_bytes(id, key, storage, address, piece)))
                }) {
                    Ok(step) => step?,
                    Err(revoked) => self.send_status(id, key, revoked.status().code(), piece)?,
                }
            }
            &Work::Reply(Reply::Word(word)) => {
                self.send_piece(id, key, Piece { numbers: &[word], ..piece })?
            }
            &Work::Reply(Reply::Status(code)) => self.send_status(id, key, code, piece)?,
            _ => unreachable!("it is a reply"),
        };
        self.connections[id].replies -= usize::from(step == Step::Last);
        Ok(step)
    }

    /// The region's entry must be held meanwhile.
    fn send_bytes(
        &mut self,
        id: ConnectionId,
        key: Key,
        storage: &Arc<Storage>,
        address: u64,
        piece: Piece<'_>,
    ) -> ucs::Result<Step> {
        let operation = &mut self.operations[key];
        let (next, left) = (address + operation.done as u64, operation.end - operation.done);
        let here = storage.room_from(next).min(left);
        let pointer =
            storage.mapping.locate(next, here, Access::READ)?.wrapping_sub(operation.done);
        operation.data = Data::Contiguous { pointer, length: operation.end };
        let piece = if here < left { Piece { most: here, ..piece } } else { piece };
        let in_place = storage.is_owned && self.suits_zero_copy(id, 0, key);
        if let (true, Work::Reply(Reply::Bytes { loan, .. })) =
            (in_place, &mut self.operations[key].work)
        {
            loan.get_or_insert_with(|| Arc::clone(storage));
        }
        self.send_piece(id, key, Piece { in_place, ..piece })
    }

    fn send_status(
        &mut self,
        id: ConnectionId,
        key: Key,
        code: i32,
        piece: Piece<'_>,
    ) -> ucs::Result<Step> {
        let operation = &mut self.operations[key];
        (operation.data, operation.done, operation.end) = (Data::NONE, 0, 0);
        self.send_piece(id, key, Piece { word: code as u64, ..piece })
    }

    fn reply(&mut self, id: ConnectionId, reply: Reply, length: usize) -> Result<(), Violation> {
        if self.connections[id].replies == frame::MAX_REQUESTS {
            return Err(Violation("too many requests at once"));
        }
        let mut operation = Operation::internal(Work::Reply(reply));
        operation.end = length;
        let key = self.add_operation(id, operation);
        let connection = &mut self.connections[id];
        connection.replies += 1;
        connection.transfers.push_back(key);
        self.schedule(id);
        Ok(())
    }

    pub(super) fn find_range(
        &mut self,
        id: ConnectionId,
        region: u64,
        address: u64,
        length: usize,
        need: Access,
    ) -> ucs::Result<Arc<Entry>> {
        let entry = Arc::clone(self.regions.find(&self.context.0.regions, region)?);
        let is_guarded = entry.with(|storage| {
            storage.mapping.locate(address, length, need)?;
            Ok(storage.is_guarded.load(Ordering::Relaxed))
        });
        let is_guarded = match is_guarded {
            Err(error) if self.context.0.is_drop_in => {
                return self.find_run(entry, address, length, need).map_err(|_| error);
            }
            is_guarded => is_guarded?,
        };
        let is_granted = || self.grants.cover(self.endpoint_id(id), address, length);
        if is_guarded && !(need == Access::WRITE && is_granted()) {
            return Err(no_grant());
        }
        Ok(entry)
    }
}

#[cold]
pub(super) fn no_grant() -> ucs::Error {
    ucs::error!(Rejected, "the peer has no grant for that part of the region")
}
