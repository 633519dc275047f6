//! The operations on an interface. Each is one indirect call.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::slice;

use super::{Endpoint, RemoteKey};
use crate::abi::{Bytes, Callback, ListFunction, Object, RawTarget, Slice, Table};
use crate::transport::{Target, unsupported};
use crate::{Atomic, Block, Buffer, EndpointId, Envelope, Events, Flags, Outcome, Result};

/// One worker's use of a device. [`transport::Interface`](crate::transport::Interface) has the
/// full contract of each operation.
#[derive(Debug)]
pub struct Interface {
    table: &'static Table,
    object: Object,
    descriptor: RawFd,
}

/// Calls a function of the table on this interface.
macro_rules! call {
    ($this:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: The object is this table's interface, `&mut self` makes this its only user, and
        // the arguments outlive the call. Methods that ask for more are unsafe themselves.
        unsafe { ($this.table.$function)($this.object.handle $(, $argument)*) }
    };
}

impl Interface {
    pub(super) fn new(table: &'static Table, object: Object, descriptor: RawFd) -> Self {
        Self { table, object, descriptor }
    }

    /// Puts `endpoint`, from this interface's connector, into service under `id`.
    pub fn attach(&mut self, id: EndpointId, endpoint: Endpoint) -> Result<()> {
        self.table.owns(endpoint.table)?;
        self.table.check(call!(self.attach(id, endpoint.object.into_handle())))
    }

    /// Says that the peer is gone. The endpoint delivers what has arrived, and then fails.
    pub fn hang_up(&mut self, id: EndpointId) -> Result<()> {
        self.table.check(call!(self.hang_up(id)))
    }

    /// Whether the peer is not known to have closed its endpoint.
    pub fn is_connected(&mut self, id: EndpointId) -> bool {
        let mut is_connected = true;
        if let Some(ask) = self.table.is_connected {
            // SAFETY: The object is this table's interface.
            unsafe { ask(self.object.handle, id, &mut is_connected) };
        }
        is_connected
    }

    /// Destroys the endpoint, which frees every buffer that it was given.
    pub fn close(&mut self, id: EndpointId) -> Result<()> {
        self.table.check(call!(self.close(id)))
    }

    /// Sends a copy of `payload`.
    #[inline(always)]
    pub fn send_short(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<Outcome> {
        self.table.outcome(call!(self.send_short(id, envelope, Bytes::new(payload))))
    }

    /// Sends `payload` [untracked](crate::Flags::UNTRACKED), and says only whether it went.
    #[inline(always)]
    pub fn try_send_short(&mut self, id: EndpointId, envelope: Envelope, payload: &[u8]) -> bool {
        call!(self.send_short(id, envelope, Bytes::new(payload))) == Outcome::Done as i32
    }

    /// Sends `length` bytes that `pack` writes into the transport's memory.
    #[inline]
    pub fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        mut pack: impl FnMut(&mut [u8]),
    ) -> Result<Outcome> {
        // SAFETY: The plugin made the buffer from a `&mut [u8]` that it holds for the callback.
        let mut pack =
            |room: &Buffer| pack(unsafe { slice::from_raw_parts_mut(room.pointer, length) });
        self.table.outcome(call!(self.send_packed(id, envelope, length, &Callback::new(&mut pack))))
    }

    /// Sends a copy of `header`, followed by `parts` from where they are. Without
    /// [`Features::GATHER`](crate::Features::GATHER) they are copied at once, as one packed send.
    ///
    /// # Safety
    /// The parts must stay readable until the send completes or the endpoint is closed.
    #[inline]
    pub unsafe fn send_gathered(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        header: &[u8],
        parts: &[Buffer],
    ) -> Result<Outcome> {
        let (header, parts) = (Bytes::new(header), Slice::new(parts));
        self.table.outcome(call!(self.send_gathered(id, envelope, header, parts)))
    }

    /// Moves what has arrived of a message's remaining bytes into `into`, and returns the count.
    #[inline]
    pub fn read_body(&mut self, id: EndpointId, into: &mut [MaybeUninit<u8>]) -> Result<usize> {
        // SAFETY: The slice is borrowed mutably, so it is writable.
        unsafe { self.read_body_into(id, Buffer::new(into.as_mut_ptr().cast(), into.len())) }
    }

    /// Does what [`Self::read_body`] does, for memory that a peer may write at the same time.
    ///
    /// # Safety
    /// `into` must be writable.
    #[inline]
    pub unsafe fn read_body_into(&mut self, id: EndpointId, into: Buffer) -> Result<usize> {
        let mut length = into.length;
        // SAFETY: The object is this table's interface, and the caller keeps `into` writable.
        self.table.check(unsafe {
            let Some(read) = self.table.read_body_in_place else { return self.bounce(id, into) };
            read(self.object.handle, id, into.pointer, &mut length)
        })?;
        Ok(length.min(into.length))
    }

    /// Reads a body through a zeroed bounce buffer. `read_body` is a safe method, so it may count
    /// bytes that it has not written, or store uninitialised ones. `into` must be writable.
    #[inline(never)]
    unsafe fn bounce(&mut self, id: EndpointId, into: Buffer) -> Result<usize> {
        let (mut buffer, mut done) = ([0u8; 16 << 10], 0);
        loop {
            let (start, wanted) = (buffer.as_mut_ptr(), buffer.len().min(into.length - done));
            let mut count = wanted;
            self.table.check(call!(self.read_body(id, start, &mut count)))?;
            if count > wanted {
                return Err(ucs::error!(Io, "{:?} read {count} bytes into {wanted}", self.table));
            }
            // SAFETY: Both ranges have `count` bytes. The compiler must assume that the empty
            // assembly has written the buffer, so every byte of that has a value.
            unsafe {
                #[cfg(not(miri))]
                std::arch::asm!("/* {} */", in(reg) start, options(nostack, preserves_flags));
                start.copy_to(into.pointer.add(done), count);
            }
            done += count;
            if count < wanted || done == into.length {
                return Ok(done);
            }
        }
    }

    /// Writes `source` to the peer's memory, and then raises `notice` there.
    ///
    /// # Safety
    /// The key must come from this interface's domain. `source` must stay readable until the put
    /// completes or the endpoint is closed.
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        id: EndpointId,
        source: Buffer,
        target: Target<'_, RemoteKey>,
        notice: Option<u32>,
    ) -> Result<Outcome> {
        self.table.outcome(call!(self.put(id, &source, &raw(target), notice.as_ref())))
    }

    /// Fills `destination` from the peer's memory.
    ///
    /// # Safety
    /// The key must come from this interface's domain. `destination` must stay writable until the
    /// get completes or the endpoint is closed.
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        id: EndpointId,
        destination: Buffer,
        target: Target<'_, RemoteKey>,
    ) -> Result<Outcome> {
        self.table.outcome(call!(self.get(id, &destination, &raw(target))))
    }

    /// Writes `blocks` to the peer's memory, as one operation.
    ///
    /// # Safety
    /// As for [`Self::put`], for each block.
    pub unsafe fn put_list(
        &mut self,
        id: EndpointId,
        blocks: &[Block],
        key: &RemoteKey,
        flags: Flags,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps this function's contract.
        unsafe { self.list(self.table.put_list, id, blocks, key, flags) }
    }

    /// Fills `blocks` from the peer's memory, as one operation.
    ///
    /// # Safety
    /// As for [`Self::get`], for each block.
    pub unsafe fn get_list(
        &mut self,
        id: EndpointId,
        blocks: &[Block],
        key: &RemoteKey,
        flags: Flags,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps this function's contract.
        unsafe { self.list(self.table.get_list, id, blocks, key, flags) }
    }

    unsafe fn list(
        &mut self,
        function: Option<ListFunction>,
        id: EndpointId,
        blocks: &[Block],
        key: &RemoteKey,
        flags: Flags,
    ) -> Result<Outcome> {
        let function = function.ok_or_else(|| unsupported("transfer lists"))?;
        // SAFETY: The object is this table's interface, and the caller answers for the rest.
        self.table.outcome(unsafe {
            function(self.object.handle, id, Slice::new(blocks), key.object.handle, flags)
        })
    }

    /// Copies a part of the list that the peer is putting or getting now, if the transport can.
    pub fn help(&mut self, id: EndpointId) -> Result<()> {
        // SAFETY: The object is this table's interface.
        self.table
            .help
            .map_or(Ok(()), |help| self.table.check(unsafe { help(self.object.handle, id) }))
    }

    /// Applies `atomic` to the peer's memory, and stores the word's earlier value in `fetched`.
    ///
    /// # Safety
    /// The key must come from this interface's domain. `fetched` must stay writable until the
    /// operation completes or the endpoint is closed.
    #[inline]
    pub unsafe fn atomic(
        &mut self,
        id: EndpointId,
        atomic: &Atomic,
        target: Target<'_, RemoteKey>,
        fetched: Option<NonNull<u64>>,
    ) -> Result<Outcome> {
        let fetched = fetched.map_or(ptr::null_mut(), NonNull::as_ptr);
        self.table.outcome(call!(self.atomic(id, atomic, &raw(target), fetched)))
    }

    /// Makes the endpoint's earlier operations take effect before its later ones.
    pub fn fence(&mut self, id: EndpointId) -> Result<()> {
        self.table.check(call!(self.fence(id)))
    }

    /// An operation that completes once the peer's side holds all that went before it.
    pub fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        self.table.outcome(call!(self.flush(id)))
    }

    /// Tests the path, with no help from the peer's program.
    pub fn probe(&mut self, id: EndpointId, flags: Flags) -> Result<Outcome> {
        let probe = self.table.probe.ok_or_else(|| unsupported("probe"))?;
        // SAFETY: The object is this table's interface.
        self.table.outcome(unsafe { probe(self.object.handle, id, flags) })
    }

    /// Replaces `events` with what has happened since the last call. It fails only if the
    /// transport panicked.
    #[inline(always)]
    pub fn progress(&mut self, events: &mut Events) -> Result<()> {
        events.clear();
        self.table.check(call!(self.progress(events)))
    }

    /// What to sleep on after [`Self::arm`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: The interface keeps its descriptor open for as long as it lives.
        (self.descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(self.descriptor) })
    }

    /// Prepares for sleep; `false` means that `progress` has work now.
    pub fn arm(&mut self) -> Result<bool> {
        Ok(self.table.outcome(call!(self.arm()))? == Outcome::Done)
    }
}

#[inline(always)]
fn raw(target: Target<'_, RemoteKey>) -> RawTarget {
    RawTarget { key: target.key.object.handle, address: target.address, flags: target.flags }
}
