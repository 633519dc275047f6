//! Ending a connection, in the order that leaves no buffer behind.
//!
//! 1. The queue pair enters the error state, which flushes its requests.
//! 2. `close` waits for those that use the host's memory. That takes no help from the peer.
//! 3. The queue pair stays until it can take no more receive buffers, and the completions of those
//!    that it took have been polled. Destroying it sooner would discard them, and a shared receive
//!    queue would lose their buffers for good.
#![forbid(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

use crate::connection::{Cause, Connection};
use crate::interface::RcInterface;
use crate::table::Closing;

/// How long a device may take over step 2 or 3. Some never raise the event that ends step 3.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

impl RcInterface {
    /// Starts to destroy a connection that the host has closed. Its chain must have been posted.
    pub(crate) fn start_teardown(&mut self, mut connection: Connection) {
        let closed = ucs::error!(NotConnected, "the endpoint is closed");
        connection.fail(closed, Cause::Known, &mut self.sender.pending);
        let (number, deadline) = (connection.pair.number(), Instant::now() + DRAIN_TIMEOUT);
        let will_flush = connection.will_flush;
        self.table.closing.insert(number, Closing { connection, deadline, cq_pass: None });

        while self.table.closing[&number].connection.awaited > 0 {
            if !will_flush || self.fatal.is_some() || Instant::now() >= deadline {
                return self.destroy(number);
            }
            thread::yield_now();
            self.poll_sends();
        }
        if !will_flush {
            self.destroy(number);
        }
    }

    /// Destroys the closed connections that are done with their receive buffers.
    #[cold]
    pub(crate) fn purge_closed(&mut self) {
        let (now, receiver) = (Instant::now(), &self.receiver);
        let done = self.table.closing.iter_mut().filter_map(|(&number, closing)| {
            let Connection { ring, is_drained, .. } = &closing.connection;
            let is_drained = ring.as_ref().map_or(*is_drained, |ring| ring.posted == 0);
            ((is_drained || now >= closing.deadline)
                && receiver.has_reached(*closing.cq_pass.get_or_insert(receiver.drain_pass())))
            .then_some(number)
        });
        for number in done.collect::<Vec<_>>() {
            self.destroy(number);
        }
    }

    fn destroy(&mut self, number: u32) {
        if let Some(Closing { mut connection, .. }) = self.table.closing.remove(&number) {
            // Nothing takes these buffers again before the queue pair is gone.
            while self.sender.release_oldest(&mut connection).is_some() {
                self.has_new_room = true;
            }
        }
    }
}
