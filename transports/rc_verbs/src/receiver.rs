//! Receive buffers, and turning their completions into events.
//!
//! A shared receive queue gains a window of buffers for each connection, up to a limit. Below it,
//! every credit stands for a posted buffer, as with queues of their own. Above it the credits are
//! oversubscribed: they still bound each peer's share, and an empty queue causes RNR retries.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;

use uct::{Events, Message, Result};
use uct_verbs::sys::{self, ibv_wc};
use uct_verbs::{BufferPool, Port, ReceiveQueue};

use crate::connection::{Cause, Connection};
use crate::connector::Shared;
use crate::sender::Sender;
use crate::settings::Settings;
use crate::table::Table;
use crate::wire::{Immediate, WORD};

/// The most completions in one poll. The other half of a batch of events is left to the sends.
pub(crate) const BATCH: usize = 16;

/// The buffers of one receive queue.
pub(crate) struct Ring {
    pool: BufferPool,
    /// The number of buffers that were posted, and whose completions have not been handled.
    pub posted: usize,
}

impl Ring {
    pub(crate) fn new(port: &Arc<Port>, settings: &Settings) -> Result<Self> {
        Ok(Self { pool: BufferPool::new(port, settings.segment, settings.window)?, posted: 0 })
    }

    #[inline]
    pub(crate) fn refill(&mut self, queue: &impl ReceiveQueue, depth: usize) -> Result<()> {
        if self.posted < depth {
            self.posted += queue.post_from(&mut self.pool, depth - self.posted)?;
        }
        Ok(())
    }
}

pub(crate) struct Receiver {
    /// The buffers of the shared queue, if there is one, and how many it should hold.
    ring: Option<Ring>,
    depth: usize,
    may_grow: bool,
    /// Completions that were polled, and wait for a place among the events.
    arrivals: VecDeque<ibv_wc>,
    /// The completions of connections that are not yet attached.
    parked: Vec<ibv_wc>,
    /// The buffers that the last progress lent to the host.
    loans: Vec<Loan>,
    /// Counts the passes over the completion queue. A pass handles all that it held at the start.
    cq_passes: u64,
    polled_in_pass: usize,
    was_emptied: bool,
    shared: Arc<Shared>,
}

struct Loan {
    number: u32,
    buffer: u32,
    earns_credit: bool,
}

impl Receiver {
    pub(crate) fn new(shared: &Arc<Shared>) -> Result<Self> {
        let Shared { port, settings, receives, .. } = &**shared;
        let mut receiver = Self {
            ring: receives.is_some().then(|| Ring::new(port, settings)).transpose()?,
            depth: settings.window,
            may_grow: true,
            arrivals: VecDeque::with_capacity(BATCH),
            parked: Vec::new(),
            loans: Vec::with_capacity(BATCH),
            cq_passes: 0,
            polled_in_pass: 0,
            was_emptied: false,
            shared: shared.clone(),
        };
        receiver.refill().map(|()| receiver)
    }

    /// Accepts a new connection, and puts the completions that came for it early next in line.
    pub(crate) fn adopt(&mut self, number: u32) -> Result<()> {
        self.shared.unattached.lock().remove(&number);
        let early: Vec<_> = self.parked.extract_if(.., |entry| entry.qp_num == number).collect();
        early.into_iter().rev().for_each(|entry| self.arrivals.push_front(entry));
        self.grow();
        self.refill()
    }

    /// Gives the shared queue a window for each connection, and a buffer for each that is parked.
    #[cold]
    fn grow(&mut self) {
        let Some(Ring { pool, .. }) = &mut self.ring else { return };
        let Settings { window, receive_buffers, .. } = self.shared.settings;
        // Doubling makes the later chunks large enough for huge pages.
        let windows = self.shared.connections().next_power_of_two();
        self.depth = (window * windows).clamp(self.depth, receive_buffers);
        let missing = (self.depth + self.parked.len()).saturating_sub(pool.capacity());
        if missing > 0
            && self.may_grow
            && let Err(error) = pool.grow(missing.next_multiple_of(BATCH))
        {
            ucs::log_warn!("rc_verbs goes on with {} receive buffers: {error}", pool.capacity());
            self.may_grow = false;
        }
    }

    #[inline]
    fn refill(&mut self) -> Result<()> {
        match (&mut self.ring, &self.shared.receives) {
            (Some(ring), Some(queue)) => ring.refill(&**queue, self.depth + self.parked.len()),
            _ => Ok(()),
        }
    }

    /// Reposts the buffers that were lent. Only then are their credits owed.
    #[inline]
    pub(crate) fn end_loans(&mut self, table: &mut Table, sender: &mut Sender) -> Result<()> {
        if self.loans.is_empty() {
            return Ok(());
        }
        let window = self.shared.settings.window;
        for loans in self.loans.chunk_by(|a, b| a.number == b.number) {
            let mut connection = table.by_number(loans[0].number);
            let own = connection.as_mut().and_then(|connection| connection.ring.as_mut());
            if let Some(ring) = own.or(self.ring.as_mut()) {
                loans.iter().for_each(|loan| ring.pool.give(loan.buffer));
            }
            let Some(connection) = connection.filter(|it| it.failure.is_none()) else { continue };
            if let Some(ring) = &mut connection.ring
                && let Err(error) = ring.refill(&connection.pair, window)
            {
                connection.fail(error, Cause::Known, &mut sender.pending);
            }
            loans
                .iter()
                .filter(|loan| loan.earns_credit)
                .for_each(|_| connection.flow.on_reposted());
            sender.pending.schedule(connection);
        }
        self.loans.clear();
        self.refill()
    }

    pub(crate) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Returns the pass by which all that is now in the completion queue will have been handled.
    pub(crate) fn drain_pass(&self) -> u64 {
        self.cq_passes + 2
    }

    pub(crate) fn has_reached(&self, cq_pass: u64) -> bool {
        self.cq_passes >= cq_pass
    }

    /// Fetches a batch of completions, once the last has been delivered.
    #[inline]
    pub(crate) fn poll(&mut self, scratch: &mut [ibv_wc; BATCH]) -> Result<()> {
        if self.has_arrivals() {
            return Ok(());
        }
        // Under a flood the queue is never seen empty, but its capacity bounds a pass.
        if self.was_emptied || self.polled_in_pass > self.most_completions() {
            (self.cq_passes, self.polled_in_pass) = (self.cq_passes + 1, 0);
        }
        self.was_emptied = true;
        let count = self.shared.receive_completions.poll(scratch)?;
        self.arrivals.extend(&scratch[..count]);
        self.was_emptied = count < BATCH;
        self.polled_in_pass += count;
        Ok(())
    }

    fn most_completions(&self) -> usize {
        self.depth.max(self.shared.settings.window * self.shared.connections())
    }

    #[inline]
    pub(crate) fn deliver(&mut self, table: &mut Table, sender: &mut Sender, events: &mut Events) {
        while self.loans.len() < BATCH
            && let Some(entry) = self.arrivals.pop_front_if(|_| !events.is_full())
        {
            let (number, buffer) = (entry.qp_num, entry.wr_id as u32);
            let mut connection = table.by_number(number);
            if connection.is_none() && self.shared.unattached.lock().contains(&number) {
                self.park(entry);
                continue;
            }
            let own = connection.as_mut().and_then(|connection| connection.ring.as_mut());
            let Some(ring) = own.or(self.ring.as_mut()) else { continue };
            ring.posted -= 1;
            let start = ring.pool.pointer(buffer);
            let earns_credit = connection.is_some_and(|connection| {
                if entry.status != sys::IBV_WC_SUCCESS {
                    sender.fail(connection, &entry);
                    return false;
                }
                // SAFETY: The device has filled the buffer, which is not reposted until the loans
                // end, nor freed while its connection is open.
                unsafe { report(connection, &entry, start, events) }.unwrap_or_else(|fault| {
                    let place = format!("{}, queue pair {number:#x}", self.shared.port.name());
                    let error = ucs::error!(Io, "{place}: the peer {fault}");
                    connection.fail(error, Cause::ProtocolError, &mut sender.pending);
                    false
                })
            });
            self.loans.push(Loan { number, buffer, earns_credit });
        }
    }

    #[cold]
    fn park(&mut self, entry: ibv_wc) {
        self.parked.push(entry);
        self.grow();
        // A queue that refuses buffers does so again when the next loans end.
        let _ = self.refill();
    }
}

/// Adds the event of a successful completion, and says whether that took one of the peer's credits.
///
/// # Safety
/// The received bytes at `start` must stay valid for as long as [`Events::message`] requires.
#[inline]
unsafe fn report(
    connection: &mut Connection,
    entry: &ibv_wc,
    start: *const u8,
    events: &mut Events,
) -> Result<bool, &'static str> {
    let Some(endpoint) = connection.reporting_id() else { return Ok(false) };
    if entry.wc_flags & sys::IBV_WC_WITH_IMM == 0 {
        return Err("sent a message with no immediate");
    }
    let immediate = u32::from_be(entry.imm_data);
    if entry.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
        events.notified(endpoint, immediate);
        return Ok(true);
    }
    let Immediate { id, credits } = Immediate::decode(immediate);
    connection.flow.on_credits(credits).map_err(|_| "returned more credits than we had spent")?;
    // SAFETY: The device has written `byte_len` bytes at `start`, which the caller keeps valid.
    let bytes = unsafe { slice::from_raw_parts(start, entry.byte_len as usize) };
    if bytes.is_empty() {
        return Ok(false);
    }
    let (word, payload) = bytes.split_first_chunk::<WORD>().ok_or("sent a truncated message")?;
    let message = Message { id, word: u64::from_le_bytes(*word), payload, remaining: 0 };
    // SAFETY: The caller keeps the buffer unchanged until the loan ends.
    unsafe { events.message(endpoint, message) };
    Ok(true)
}
