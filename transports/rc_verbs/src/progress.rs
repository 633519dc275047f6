//! One round of progress, and the preparation for sleep.
#![forbid(unsafe_code)]

use uct::{Error, Events, Flags, Result};
use uct_verbs::DeviceEvent;

use crate::connection::{Cause, Connection};
use crate::flow::Class;
use crate::injected_bug::InjectedBug;
use crate::interface::RcInterface;
use crate::receiver::{BATCH, Receiver};
use crate::work_request::{Verb, WorkRequestBuilder};

impl RcInterface {
    #[inline]
    pub(crate) fn advance(&mut self, events: &mut Events) {
        self.finish_deferred();
        self.poll_receives();
        self.receiver.deliver(&mut self.table, &mut self.sender, events);
        self.poll_sends();
        self.has_new_room = false;
        self.process_pending(Some(events));
        if !self.table.closing.is_empty() {
            self.purge_closed();
        }
    }

    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        self.finish_deferred();
        if self.process_pending(None) || self.has_new_room || self.receiver.has_arrivals() {
            return false;
        }
        self.channel.clear();
        if self.fatal.is_some() {
            return true;
        }
        let armed = self.shared.send_completions.arm().and(self.shared.receive_completions.arm());
        self.fail_on_error(armed);
        // What completed before its queue was armed raises no event.
        if !InjectedBug::SendsNotPolledAgain.is_present() {
            self.poll_sends();
        }
        if !InjectedBug::ReceivesNotPolledAgain.is_present() {
            self.poll_receives();
        }
        !(self.has_new_room || self.receiver.has_arrivals() || self.fatal.is_some())
    }

    /// Posts held requests, reposts receive buffers, and handles events from other threads.
    #[inline]
    fn finish_deferred(&mut self) {
        self.post_chain();
        let arbiters = &mut self.sender.arbiters;
        self.has_new_room |= arbiters.buffers.on_progress() | arbiters.completions.on_progress();
        let reposted = self.receiver.end_loans(&mut self.table, &mut self.sender);
        self.fail_on_error(reposted);
        self.poll_async_events();
    }

    /// Posts the requests that were held back, and ends the burst.
    #[inline]
    pub(crate) fn post_chain(&mut self) {
        if let Some(owner) = self.sender.owner.take()
            && self.sender.chained > 0
            && let Ok(connection) = self.table.get(owner)
        {
            // The connection reports its own failure.
            let _ = self.sender.post(connection);
        }
    }

    #[inline]
    fn poll_receives(&mut self) {
        let polled = self.receiver.poll(&mut self.scratch);
        self.fail_on_error(polled);
    }

    /// Empties the queue of send completions, which is bounded by what is outstanding.
    #[inline]
    pub(crate) fn poll_sends(&mut self) {
        for _ in 0..self.sender.outstanding.div_ceil(BATCH) {
            let count = match self.shared.send_completions.poll(&mut self.scratch) {
                Ok(count) => count,
                Err(error) => return self.set_fatal(error),
            };
            for completion in &self.scratch[..count] {
                self.has_new_room = true;
                if let Some(connection) = self.table.by_number(completion.qp_num) {
                    self.sender.retire(connection, completion);
                }
            }
            if count < BATCH {
                return;
            }
        }
    }

    /// Sends the acknowledgements that are due, and reports to `events` if that is given. Says
    /// whether any event is left to report.
    #[inline]
    fn process_pending(&mut self, mut events: Option<&mut Events>) -> bool {
        let mut has_events = false;
        for _ in 0..self.sender.pending.0.len() {
            // The connections that do not fit in this batch go first the next time.
            let may_go_on = |_: &mut u32| !events.as_ref().is_some_and(|events| events.is_full());
            let Some(number) = self.sender.pending.0.pop_front_if(may_go_on) else { return true };
            let Some(connection) = self.table.by_number(number) else { continue };
            if connection.owes_acknowledgement() && self.sender.admits_acknowledgement() {
                let builder =
                    WorkRequestBuilder::new(&mut self.sender, connection, Class::Acknowledgement);
                // The connection reports its own failure.
                let _ = builder.submit(Verb::Send { id: 0 }, Flags::empty());
            }
            if let Some(events) = &mut events {
                report(connection, &self.receiver, events);
            }
            has_events |= connection.has_events();
            self.sender.pending.reschedule(connection);
        }
        has_events
    }

    /// Takes what other threads have sent: the device's events, and connections that were dropped.
    #[inline]
    pub(crate) fn poll_async_events(&mut self) {
        while let Some(event) = self.device_events.take() {
            self.on_device_event(event);
        }
        while self.shared.abandoned.has_mail()
            && let Some(connection) = self.shared.abandoned.take()
        {
            let adopted = self.receiver.adopt(connection.pair.number());
            self.fail_on_error(adopted);
            self.start_teardown(*connection);
        }
    }

    #[cold]
    fn on_device_event(&mut self, event: DeviceEvent) {
        match event {
            DeviceEvent::PortDown | DeviceEvent::PortActive => {}
            DeviceEvent::PortLost(error) => self.fail_all(&error),
            DeviceEvent::Fatal(error) => self.set_fatal(error),
            DeviceEvent::QueuePairFailed(number, error) => {
                if let Some(connection) = self.table.by_number(number) {
                    connection.fail(error, Cause::Known, &mut self.sender.pending);
                }
            }
            DeviceEvent::LastWqeReached(number) => {
                if let Some(connection) = self.table.by_number(number) {
                    connection.is_drained = true;
                }
            }
        }
    }

    #[inline]
    pub(crate) fn fail_on_error(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.set_fatal(error);
        }
    }

    #[cold]
    fn set_fatal(&mut self, error: Error) {
        if self.fatal.is_none() {
            self.fail_all(&error);
            self.fatal = Some(error);
        }
    }

    fn fail_all(&mut self, error: &Error) {
        for connection in self.table.open() {
            connection.fail(error.clone(), Cause::Known, &mut self.sender.pending);
        }
    }
}

/// Adds the connection's completions, and then its failure once all that arrived is delivered.
#[inline]
fn report(connection: &mut Connection, receiver: &Receiver, events: &mut Events) {
    let Some(id) = connection.id.filter(|_| connection.has_events()) else { return };
    if connection.completed > 0 {
        events.completed(id, std::mem::take(&mut connection.completed));
    }
    if let Some(failure) = &mut connection.failure
        && receiver.has_reached(*failure.cq_pass.get_or_insert(receiver.drain_pass()))
        && !events.is_full()
    {
        events.failed(id, &failure.error);
        failure.is_reported = true;
    }
}
