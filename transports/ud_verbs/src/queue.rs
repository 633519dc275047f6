//! The queue pair and its registered buffers.
//!
//! Datagrams are copied in and out, so a buffer is only ever held by the device, and not for long.
//! No peer can use them up by being slow, and they need not grow with the number of peers.

use std::sync::Arc;
use std::{ptr, slice};

use ucs::ptr_map::Key;
use ucs::{Error, Result};
use uct_verbs::{
    BufferPool, CompletionChannel, CompletionQueue, Kind, Port, QpInitAttr, QueuePair,
    ReceiveQueue, completion_error, sys,
};

use crate::route::Route;
use crate::settings::Settings;

/// Any Q_Key will do whose top bit is clear: that bit is for privileged use.
const QKEY: u32 = 0x7563_7872;
pub(crate) const KIND: Kind = Kind::Datagram { qkey: QKEY };

/// A receive buffer starts with room for a global route header, whether or not one comes.
const ROUTE_HEADER: usize = 40;
/// This bit marks the `wr_id` of a send, whose other bits count the sends up to and including it.
const SEND: u64 = 1 << 63;
/// The most completions in one poll, and the most sends in one post or under one completion.
const BATCH: usize = 16;

pub(crate) struct Destination {
    pub route: Arc<Route>,
    pub queue_pair: u32,
}

/// Why the queue pair has stopped. [`Queue::restart`] gets it going again.
pub(crate) struct Fault {
    pub error: Error,
    pub source: FaultSource,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FaultSource {
    /// A datagram for this peer could not be sent.
    Peer(Key),
    /// A datagram could not be received, as when it is too long. Devices differ in the status.
    Arrival,
    Unknown,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { error, source: FaultSource::Unknown }
    }
}

pub(crate) struct Queue {
    /// This field is dropped first, so that the device stops using the others.
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
    receive_buffers: BufferPool,
    /// The send buffers are used as a ring, along with `sends`.
    send_buffers: BufferPool,
    sends: Box<[Option<Outgoing>]>,
    /// These four count sends, and each is at least as large as the next.
    staged: u64,
    posted: u64,
    signalled: u64,
    completed: u64,
    port: Arc<Port>,
    /// While this is set, datagrams are dropped. Soft-RoCE would fail their sends, and so their endpoints.
    pub is_port_down: bool,
}

struct Outgoing {
    peer: Key,
    /// The device reads its address handle until the send is complete.
    route: Arc<Route>,
    queue_pair: u32,
    length: usize,
}

impl Queue {
    pub(crate) fn new(
        port: &Arc<Port>,
        settings: &Settings,
        channel: &Arc<CompletionChannel>,
    ) -> Result<Self> {
        let deepest = port.device().attributes().max_qp_wr as usize;
        let (sends, receives) = (settings.sends.min(deepest), settings.receives.min(deepest));
        let receive_buffers = BufferPool::new(port, ROUTE_HEADER + port.mtu_bytes(), receives)?;
        let send_buffers = BufferPool::new(port, port.mtu_bytes(), sends)?;
        let completions = CompletionQueue::new(port, sends + receives, Some(channel))?;
        let init = QpInitAttr::simple(KIND, sends as u32, receives as u32, &completions);
        let mut queue = Self {
            pair: QueuePair::new(port, init)?,
            completions,
            receive_buffers,
            send_buffers,
            sends: (0..sends).map(|_| None).collect(),
            staged: 0,
            posted: 0,
            signalled: 0,
            completed: 0,
            port: port.clone(),
            is_port_down: false,
        };
        queue.refill().map(|()| queue)
    }

    pub(crate) fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Returns the queue pair's name for errors and the log.
    pub(crate) fn name(&self) -> String {
        format!("{}, queue pair {:#x}", self.port.name(), self.number())
    }

    pub(crate) fn has_room(&self) -> bool {
        self.staged - self.completed < self.sends.len() as u64
    }

    /// Copies a datagram for the next [`Self::post`]. There must be [room](Self::has_room).
    pub(crate) fn stage(&mut self, peer: Key, to: &Destination, header: &[u8], payload: &[u8]) {
        let (slot, length) = (self.slot(self.staged), header.len() + payload.len());
        assert!(self.has_room() && length <= self.port.mtu_bytes());
        if self.is_port_down {
            return;
        }
        // SAFETY: The buffer is that long, and its last send is complete.
        let buffer =
            unsafe { slice::from_raw_parts_mut(self.send_buffers.pointer(slot as u32), length) };
        let (front, back) = buffer.split_at_mut(header.len());
        front.copy_from_slice(header);
        back.copy_from_slice(payload);
        let (route, queue_pair) = (to.route.clone(), to.queue_pair);
        self.sends[slot] = Some(Outgoing { peer, route, queue_pair, length });
        self.staged += 1;
    }

    /// Hands what is staged to the device. With `is_awaited`, [`Self::is_sending`] covers it all.
    pub(crate) fn post(&mut self, is_awaited: bool) -> Result<(), Fault> {
        while self.posted < self.staged {
            match self.staged - self.posted {
                // A lone send does not pay for setting up a long chain.
                1 => self.post_chain::<1>(is_awaited)?,
                _ => self.post_chain::<BATCH>(is_awaited)?,
            }
        }
        Ok(())
    }

    fn post_chain<const MOST: usize>(&mut self, is_awaited: bool) -> Result<()> {
        let count = MOST.min((self.staged - self.posted) as usize);
        let mut parts = [sys::ibv_sge::default(); MOST];
        let mut requests = [sys::ibv_send_wr::default(); MOST];
        let (parts, requests) = (parts.as_mut_ptr(), requests.as_mut_ptr());
        // A full queue must hold a signalled send, or it would never be seen to empty.
        let spacing = BATCH.min(self.sends.len() / 2) as u64;
        for index in 0..count {
            let slot = self.slot(self.posted);
            let send = self.sends[slot].as_ref().expect("it is staged");
            self.posted += 1;
            let mut send_flags = 0;
            if self.posted - self.signalled >= spacing || is_awaited && self.posted == self.staged {
                (send_flags, self.signalled) = (sys::IBV_SEND_SIGNALED, self.posted);
            }
            if send.length <= self.pair.max_inline() {
                send_flags |= sys::IBV_SEND_INLINE;
            }
            let ah = send.route.handle.as_ptr();
            let mut request = sys::ibv_send_wr {
                wr_id: SEND | self.posted,
                next: if index + 1 < count {
                    requests.wrapping_add(index + 1)
                } else {
                    ptr::null_mut()
                },
                sg_list: parts.wrapping_add(index),
                num_sge: 1,
                opcode: sys::IBV_WR_SEND,
                send_flags,
                ..Default::default()
            };
            request.wr.ud =
                sys::ibv_send_wr_ud { ah, remote_qpn: send.queue_pair, remote_qkey: QKEY };
            // SAFETY: The index is within both arrays.
            unsafe {
                parts.add(index).write(self.send_buffers.sge(slot as u32, send.length));
                requests.add(index).write(request);
            }
        }
        // SAFETY: Each buffer and route stays in its slot until a completion has covered it.
        unsafe { self.pair.post_send(requests) }
    }

    /// Whether the device has yet to report on a signalled send.
    pub(crate) fn is_sending(&self) -> bool {
        self.completed < self.signalled
    }

    /// Takes one batch of completions, and shows `receive` each datagram with the number of its
    /// sender's queue pair. Says whether there may be more.
    pub(crate) fn poll(&mut self, mut receive: impl FnMut(u32, &[u8])) -> Result<bool, Fault> {
        let mut batch = [sys::ibv_wc::default(); BATCH];
        let count = self.completions.poll(&mut batch)?;
        for (index, completion) in batch[..count].iter().enumerate() {
            if completion.status != sys::IBV_WC_SUCCESS {
                let cause = batch[index..count].iter().find(|other| is_a_cause(other));
                return Err(self.fault(cause.unwrap_or(completion)));
            } else if completion.wr_id & SEND != 0 {
                self.completed = completion.wr_id & !SEND;
            } else {
                let buffer = completion.wr_id as u32;
                let length = self.receive_buffers.sge(buffer, completion.byte_len as usize).length;
                let start = self.receive_buffers.pointer(buffer);
                // SAFETY: The device is done with the buffer, which is at least that long.
                let bytes = unsafe { slice::from_raw_parts(start, length as usize) };
                receive(completion.src_qp, bytes.get(ROUTE_HEADER..).unwrap_or_default());
                self.receive_buffers.give(buffer);
            }
        }
        if self.receive_buffers.available() >= BATCH.min(self.receive_buffers.capacity() / 4) {
            self.refill()?;
        }
        Ok(count == BATCH)
    }

    /// Asks for an event on the channel at the next completion.
    pub(crate) fn arm(&self) -> Result<()> {
        self.completions.arm()
    }

    /// Resets the queue pair and keeps its number. Queued datagrams are lost. Returns the cause of
    /// the failure, if that was among the unpolled completions.
    #[cold]
    pub(crate) fn restart(&mut self) -> Result<Option<Fault>> {
        // Some providers purge the completion queue in a reset, and some do not.
        let cause = self.discard_completions()?;
        self.pair.restart(&self.port, KIND)?;
        let cause = cause.or(self.discard_completions()?);

        (self.posted, self.signalled, self.completed) = (self.staged, self.staged, self.staged);
        let buffers = &mut self.receive_buffers;
        while buffers.take().is_some() {}
        (0..buffers.capacity() as u32).for_each(|buffer| buffers.give(buffer));
        self.refill().map(|()| cause)
    }

    fn discard_completions(&self) -> Result<Option<Fault>> {
        let (mut cause, mut one) = (None, [sys::ibv_wc::default()]);
        while self.completions.poll(&mut one)? == 1 {
            cause = cause.or_else(|| is_a_cause(&one[0]).then(|| self.fault(&one[0])));
        }
        Ok(cause)
    }

    #[cold]
    fn fault(&self, completion: &sys::ibv_wc) -> Fault {
        let source = if !is_a_cause(completion) {
            FaultSource::Unknown
        } else if completion.wr_id & SEND == 0 {
            FaultSource::Arrival
        } else {
            let send = &self.sends[self.slot((completion.wr_id & !SEND) - 1)];
            send.as_ref().map_or(FaultSource::Unknown, |send| FaultSource::Peer(send.peer))
        };
        Fault { error: completion_error(&self.port, completion), source }
    }

    fn refill(&mut self) -> Result<()> {
        self.pair.post_from(&mut self.receive_buffers, usize::MAX).map(drop)
    }

    fn slot(&self, send: u64) -> usize {
        (send % self.sends.len() as u64) as usize
    }
}

/// Whether the request failed by itself, and was not flushed after an earlier failure.
fn is_a_cause(completion: &sys::ibv_wc) -> bool {
    !matches!(completion.status, sys::IBV_WC_SUCCESS | sys::IBV_WC_WR_FLUSH_ERR)
}
