//! What the connections of an interface share for sending, and retiring what they have sent.
//!
//! The connections share a pool of buffers and a completion queue. An unsignalled request holds its
//! share of both until a later one on its connection is signalled, which may be never. So once half
//! of either is in use, every request is signalled, and the other half always comes back.

use std::sync::Arc;

use uct::{EndpointId, Result};
use uct_verbs::sys::{self, ibv_send_wr, ibv_sge, ibv_wc};
use uct_verbs::{BufferPool, Port, completion_error};

use crate::arbiter::Arbiter;
use crate::connection::{Cause, Connection, Finish, PendingQueue, Record};
use crate::flow::Class;
use crate::settings::Settings;
use crate::work_request::WorkRequestBuilder;

/// The most requests that share a doorbell.
pub(crate) const CHAIN: usize = 16;
/// The most parts in a request: a copied header, and three of the caller's.
pub(crate) const MAX_PARTS: usize = 4;
pub(crate) const MAX_INLINE: usize = 256;

const FIRST_BUFFERS: usize = 32;

pub(crate) struct Sender {
    /// The work requests that are not yet posted. All belong to `owner`.
    pub chain: Box<[WorkRequest; CHAIN]>,
    pub chained: usize,
    /// Whether a chained request needs a completion. The last one is then signalled for all.
    pub must_signal: bool,
    /// The endpoint that sent last, if any has since the last progress.
    pub owner: Option<EndpointId>,
    pub pool: BufferPool,
    most_buffers: usize,
    /// Every request counts against the completion queue, since any of them can fail.
    pub outstanding: usize,
    capacity: usize,
    pub arbiters: PerResource<Arbiter>,
    pub pending: PendingQueue,
    port: Arc<Port>,
}

/// One `T` for each resource that the connections share.
#[derive(Default)]
pub(crate) struct PerResource<T> {
    pub buffers: T,
    pub completions: T,
}

/// A request, with the memory that it points to until it is posted.
#[derive(Clone, Copy)]
pub(crate) struct WorkRequest {
    pub request: ibv_send_wr,
    pub parts: [ibv_sge; MAX_PARTS],
    pub inline: [u8; MAX_INLINE],
}

// SAFETY: The pointers in a request are set just before it is posted, and not used after.
unsafe impl Send for WorkRequest {}

impl Sender {
    pub(crate) fn new(port: &Arc<Port>, settings: &Settings) -> Result<Self> {
        let (request, parts) = Default::default();
        Ok(Self {
            chain: Box::new([WorkRequest { request, parts, inline: [0; MAX_INLINE] }; CHAIN]),
            chained: 0,
            must_signal: false,
            owner: None,
            pool: BufferPool::new(
                port,
                settings.segment,
                FIRST_BUFFERS.min(settings.send_buffers),
            )?,
            most_buffers: settings.send_buffers,
            outstanding: 0,
            capacity: settings.send_completions,
            arbiters: PerResource::default(),
            pending: PendingQueue::default(),
            port: port.clone(),
        })
    }

    /// Whether the completion queue has room for an operation. An eighth of it is kept for
    /// acknowledgements.
    #[inline]
    pub(crate) fn admits_operation(&mut self, connection: &Connection) -> bool {
        let has_room = self.outstanding + self.capacity / 8 < self.capacity;
        self.arbiters.completions.admits(connection.last_served.completions, has_room)
    }

    pub(crate) fn admits_acknowledgement(&self) -> bool {
        self.outstanding < self.capacity
    }

    /// Whether the latest request must be signalled, for the sake of the other connections.
    #[inline]
    pub(crate) fn needs_signal(&self, has_buffer: bool) -> bool {
        2 * self.outstanding > self.capacity
            || has_buffer && 2 * self.pool.available() < self.pool.capacity()
    }

    /// The buffer that the next request may take. The pool doubles while half of it is in use.
    #[inline]
    pub(crate) fn next_buffer(&mut self, connection: &Connection) -> Option<u32> {
        let capacity = self.pool.capacity();
        if 2 * self.pool.available() <= capacity && capacity < self.most_buffers {
            self.grow();
        }
        let buffer = self.pool.peek();
        self.arbiters
            .buffers
            .admits(connection.last_served.buffers, buffer.is_some())
            .then_some(buffer?)
    }

    #[cold]
    fn grow(&mut self) {
        let capacity = self.pool.capacity();
        if let Err(error) = self.pool.grow(capacity.min(self.most_buffers - capacity)) {
            ucs::log_warn!("rc_verbs goes on with {capacity} send buffers: {error}");
            self.most_buffers = capacity;
        }
    }

    /// Posts the chain, which is `connection`'s. If that fails, so does the connection.
    #[inline]
    pub(crate) fn post(&mut self, connection: &mut Connection) -> Result<()> {
        let chain = &mut self.chain[..std::mem::take(&mut self.chained)];
        let Some(last) = chain.last_mut() else { return Ok(()) };
        if std::mem::take(&mut self.must_signal) {
            last.request.send_flags |= sys::IBV_SEND_SIGNALED;
            connection.flow.on_signalled();
        }
        let mut next = std::ptr::null_mut();
        for WorkRequest { request, parts, inline } in chain.iter_mut().rev() {
            if request.send_flags & sys::IBV_SEND_INLINE != 0 {
                parts[0].addr = inline.as_ptr().expose_provenance() as u64;
            }
            (request.sg_list, request.next) = (parts.as_mut_ptr(), next);
            next = request;
        }
        // SAFETY: Each request's record keeps its buffer, and the host keeps its own memory until
        // the operation is complete or the connection is closed.
        let result = unsafe { connection.pair.post_send(next) };
        match &result {
            // In the error state a post succeeds, and sends nothing.
            Ok(()) if connection.unposted == 0 || connection.failure.is_some() => {}
            Ok(()) => {
                connection.completed += std::mem::take(&mut connection.unposted);
                self.pending.schedule(connection);
            }
            Err(error) => {
                connection.will_flush = false;
                connection.fail(error.clone(), Cause::Known, &mut self.pending);
            }
        }
        result
    }

    /// Retires the request of `completion`, and the unsignalled ones before it. The chain is empty.
    #[inline]
    pub(crate) fn retire(&mut self, connection: &mut Connection, completion: &ibv_wc) {
        let place = completion.wr_id.wrapping_sub(connection.oldest);
        if place >= connection.records.len() as u64 {
            return;
        }
        let has_succeeded = completion.status == sys::IBV_WC_SUCCESS;
        if !has_succeeded {
            connection.lost_operation |= connection.drain_wr_id != Some(completion.wr_id)
                && connection.records[place as usize].class != Class::Acknowledgement;
            self.fail(connection, completion);
        }
        for _ in 0..=place {
            let Some(record) = self.release_oldest(connection) else { break };
            if has_succeeded && self.finish(connection, &record) {
                connection.completed += u64::from(record.operations);
            }
        }
        self.pending.schedule(connection);
    }

    /// Frees what the connection's oldest request holds. Its buffer is intact until the next send.
    #[inline]
    pub(crate) fn release_oldest(&mut self, connection: &mut Connection) -> Option<Record> {
        let record = connection.records.pop_front()?;
        connection.oldest += 1;
        connection.awaited -= u64::from(record.operations);
        connection.flow.on_retired(record.class);
        self.outstanding -= 1;
        record.buffer.into_iter().for_each(|buffer| self.pool.give(buffer));
        Some(record)
    }

    /// Hands the result of a request to the host, and says whether its operation is over.
    #[inline]
    fn finish(&mut self, connection: &mut Connection, record: &Record) -> bool {
        let Some(result) = record.buffer.map(|buffer| self.pool.pointer(buffer)) else {
            return true;
        };
        match record.finish {
            Finish::Nothing => {}
            // SAFETY: The host keeps the destination writable, and `close` waits for this record.
            Finish::CopyOut(to, length) => unsafe {
                uct::copy(result, to.as_ptr(), length as usize)
            },
            Finish::Emulate(fetched) => {
                let Some(mut emulation) = connection.emulation.take() else { return false };
                // SAFETY: The device has written a word to the start of the buffer.
                let found = unsafe { result.cast::<u64>().read() };
                let Some(earlier) = emulation.on_found(found) else {
                    // The finished attempt freed the resources for the next, which skips
                    // arbitration.
                    connection.last_served = PerResource::default();
                    if connection.failure.is_none() {
                        let _ = WorkRequestBuilder::new(self, connection, Class::OneSided)
                            .emulate(emulation, fetched);
                    }
                    return false;
                };
                connection.last_word = (emulation.address, emulation.replacement());
                // SAFETY: The host keeps `fetched` writable, and `close` waits for this record.
                fetched.into_iter().for_each(|fetched| unsafe { fetched.write(earlier) });
            }
        }
        true
    }

    /// Fails the connection for a failed completion, of a send or of a receive.
    #[cold]
    pub(crate) fn fail(&mut self, connection: &mut Connection, completion: &ibv_wc) {
        let is_flush = completion.status == sys::IBV_WC_WR_FLUSH_ERR;
        if !is_flush || connection.failure.is_none() {
            let cause = if is_flush { Cause::Unknown } else { Cause::Known };
            connection.fail(completion_error(&self.port, completion), cause, &mut self.pending);
        }
    }
}
