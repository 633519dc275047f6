//! Building one request, and deciding whether to post it now and whether to signal it.

use std::ptr::NonNull;
use std::slice;

use uct::{Buffer, Flags, Outcome, Result};
use uct_verbs::sys::{self, ibv_send_wr_atomic, ibv_send_wr_rdma, ibv_sge};

use crate::atomic::Emulation;
use crate::connection::{Connection, Finish, Record};
use crate::flow::Class;
use crate::sender::{CHAIN, Sender, WorkRequest};
use crate::wire::Immediate;

/// The opcode of a work request, with its operands.
#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Send { id: u8 },
    Write { target: ibv_send_wr_rdma, notice: Option<u32> },
    Read(ibv_send_wr_rdma),
    Add(ibv_send_wr_atomic),
    CompareSwap(ibv_send_wr_atomic),
}

/// Builds one work request at the end of the chain. No resource is taken until [`Self::submit`], so
/// the builder may be dropped at any point.
pub(crate) struct WorkRequestBuilder<'a> {
    sender: &'a mut Sender,
    pub connection: &'a mut Connection,
    class: Class,
    parts: usize,
    send_flags: u32,
    buffer: Option<u32>,
    finish: Finish,
    /// Whether the operation lasts until the device completes it.
    is_awaited: bool,
}

impl<'a> WorkRequestBuilder<'a> {
    /// Both must admit `class`, and the chain must be empty or hold this connection's requests.
    #[inline]
    pub(crate) fn new(
        sender: &'a mut Sender,
        connection: &'a mut Connection,
        class: Class,
    ) -> Self {
        let (parts, send_flags, buffer, finish) = (0, 0, None, Finish::Nothing);
        Self { sender, connection, class, parts, send_flags, buffer, finish, is_awaited: false }
    }

    /// Returns room for the request's whole data, inline if it fits, or `None` if no buffer is
    /// free. `length` is at most the size of a buffer.
    #[inline]
    pub(crate) fn room(&mut self, length: usize) -> Option<&mut [u8]> {
        if length > self.connection.max_inline {
            return self.pooled_room(length);
        }
        if length > 0 {
            self.send_flags |= sys::IBV_SEND_INLINE;
            self.add(ibv_sge { addr: 0, length: length as u32, lkey: 0 });
        }
        Some(&mut self.current().inline[..length])
    }

    /// Returns room in a registered buffer, which other parts may follow.
    #[inline]
    pub(crate) fn pooled_room(&mut self, length: usize) -> Option<&mut [u8]> {
        let buffer = *self.buffer.insert(self.sender.next_buffer(self.connection)?);
        let part = self.sender.pool.sge(buffer, length);
        self.add(part);
        // SAFETY: The buffer is free, and has at least the part's length.
        Some(unsafe {
            slice::from_raw_parts_mut(self.sender.pool.pointer(buffer), part.length as _)
        })
    }

    /// Adds the caller's memory, which is registered and not empty, as a part.
    #[inline]
    pub(crate) fn add_zero_copy(&mut self, memory: Buffer, lkey: u32) {
        let addr = memory.pointer.expose_provenance() as u64;
        self.add(ibv_sge { addr, length: memory.length as u32, lkey });
        self.is_awaited = true;
    }

    /// Makes a pool buffer the destination of `length` bytes, which `finish` then handles.
    #[inline]
    pub(crate) fn fetch(&mut self, length: usize, finish: Finish) -> Option<()> {
        (self.finish, self.is_awaited) = (finish, true);
        self.pooled_room(length).map(drop)
    }

    pub(crate) fn emulate(
        mut self,
        emulation: Emulation,
        fetched: Option<NonNull<u64>>,
    ) -> Result<Outcome> {
        if self.fetch(8, Finish::Emulate(fetched)).is_none() {
            return Ok(Outcome::NoRoom);
        }
        self.connection.emulation = Some(emulation);
        let Emulation { address: remote_addr, rkey, expected: compare_add, .. } = emulation;
        let word =
            ibv_send_wr_atomic { remote_addr, compare_add, swap: emulation.replacement(), rkey };
        self.submit(Verb::CompareSwap(word), Flags::empty())
    }

    /// Posts a write of no bytes, whose completion covers the unsignalled requests before it. Such
    /// a write needs no key and no receive buffer.
    pub(crate) fn post_marker(mut self, flags: Flags) -> Result<Outcome> {
        self.is_awaited = !flags.contains(Flags::UNTRACKED);
        self.submit(Verb::Write { target: ibv_send_wr_rdma::default(), notice: None }, flags)
    }

    /// Adds the request to the chain, and posts that unless more is likely to follow.
    #[inline]
    pub(crate) fn submit(mut self, verb: Verb, flags: Flags) -> Result<Outcome> {
        self.fill_in(verb);
        let Self { sender, connection, class, buffer, finish, is_awaited, .. } = self;
        sender.chained += 1;

        // The first request of a burst is posted at once, so that a lone message is not delayed.
        let is_burst = flags.contains(Flags::MAY_WAIT) && sender.owner == connection.id;
        let is_held = (is_burst || flags.contains(Flags::MORE))
            && !flags.contains(Flags::UNTRACKED)
            && sender.chained < CHAIN;
        // A copy is complete once it is posted, but cannot be counted ahead of an older operation.
        let is_awaited = is_awaited || is_held && connection.awaited > 0;
        connection.records.push_back(Record {
            class,
            buffer,
            operations: is_awaited.into(),
            finish,
        });
        connection.awaited += u64::from(is_awaited);
        connection.unposted += u64::from(is_held && !is_awaited);
        sender.must_signal |= is_awaited;
        if flags.intersects(Flags::MAY_WAIT | Flags::MORE) {
            sender.owner = connection.id;
        }
        if !is_held {
            sender.post(connection)?;
        }
        Ok(if is_held || is_awaited { Outcome::Later } else { Outcome::Done })
    }

    /// Charges the request to each window, and fills in its `ibv_send_wr`.
    #[inline]
    fn fill_in(&mut self, verb: Verb) {
        let (sender, connection) = (&mut *self.sender, &mut *self.connection);
        let credits = connection.flow.on_posted(self.class);
        sender.outstanding += 1;
        if self.buffer.is_some() {
            sender.pool.take();
            connection.last_served.buffers = sender.arbiters.buffers.round();
        }
        if connection.flow.needs_signal(self.class) || sender.needs_signal(self.buffer.is_some()) {
            self.send_flags |= sys::IBV_SEND_SIGNALED;
            connection.flow.on_signalled();
        }
        if self.class != Class::Acknowledgement {
            connection.last_served.completions = sender.arbiters.completions.round();
            if std::mem::take(&mut connection.is_fenced) {
                self.send_flags |= sys::IBV_SEND_FENCE;
            }
        }

        let request = &mut sender.chain[sender.chained].request;
        request.wr_id = connection.oldest + connection.records.len() as u64;
        (request.num_sge, request.send_flags) = (self.parts as i32, self.send_flags);
        match verb {
            Verb::Send { .. } => {}
            Verb::Write { target, .. } | Verb::Read(target) => request.wr.rdma = target,
            Verb::Add(word) | Verb::CompareSwap(word) => request.wr.atomic = word,
        }
        let (opcode, immediate) = match verb {
            Verb::Send { id } => (sys::IBV_WR_SEND_WITH_IMM, Immediate { id, credits }.encode()),
            Verb::Write { notice: Some(notice), .. } => (sys::IBV_WR_RDMA_WRITE_WITH_IMM, notice),
            Verb::Write { notice: None, .. } => (sys::IBV_WR_RDMA_WRITE, 0),
            Verb::Read(_) => (sys::IBV_WR_RDMA_READ, 0),
            Verb::Add(_) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, 0),
            Verb::CompareSwap(_) => (sys::IBV_WR_ATOMIC_CMP_AND_SWP, 0),
        };
        (request.opcode, request.imm_data) = (opcode, immediate.to_be());
    }

    #[inline]
    fn add(&mut self, part: ibv_sge) {
        let index = self.parts;
        self.current().parts[index] = part;
        self.parts += 1;
    }

    #[inline]
    fn current(&mut self) -> &mut WorkRequest {
        &mut self.sender.chain[self.sender.chained]
    }
}
