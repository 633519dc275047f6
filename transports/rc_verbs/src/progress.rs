//! One round of progress, and the preparation for sleep.
#![forbid(unsafe_code)]

use uct::{Error, Events, Flags, Result};
use uct_verbs::DeviceEvent;

use crate::connection::{Cause, Connection};
use crate::flaw::Flaw;
use crate::flow::Class;
use crate::interface::RcInterface;
use crate::receiver::{BATCH, Receiver};
use crate::turn::{Turn, Verb};

impl RcInterface {
    #[inline]
    pub(crate) fn advance(&mut self, events: &mut Events) {
        self.catch_up();
        self.poll_receives();
        self.receiver.deliver(&mut self.table, &mut self.sender, events);
        self.poll_sends();
        self.has_new_room = false;
        self.visit(Some(events));
        if !self.table.closing.is_empty() {
            self.reap();
        }
    }

    /// Says whether the host may sleep.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        self.catch_up();
        if self.visit(None) || self.has_new_room || self.receiver.has_arrivals() {
            return false;
        }
        self.channel.clear();
        if self.fatal.is_some() {
            return true;
        }
        let armed = self.shared.send_completions.arm().and(self.shared.receive_completions.arm());
        self.survive(armed);
        // What completed before its queue was armed raises no event.
        if !Flaw::SendsNotPolledAgain.is_present() {
            self.poll_sends();
        }
        if !Flaw::ReceivesNotPolledAgain.is_present() {
            self.poll_receives();
        }
        !(self.has_new_room || self.receiver.has_arrivals() || self.fatal.is_some())
    }

    /// Does what the host's calls since the last progress have left to do.
    #[inline]
    fn catch_up(&mut self) {
        self.post_chain();
        let rations = &mut self.sender.rations;
        self.has_new_room |= rations.buffers.on_progress() | rations.completions.on_progress();
        let reposted = self.receiver.end_loans(&mut self.table, &mut self.sender);
        self.survive(reposted);
        self.read_mail();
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
        self.survive(polled);
    }

    /// Empties the queue of send completions, which is bounded by what is outstanding.
    #[inline]
    pub(crate) fn poll_sends(&mut self) {
        for _ in 0..self.sender.outstanding.div_ceil(BATCH) {
            let count = match self.shared.send_completions.poll(&mut self.scratch) {
                Ok(count) => count,
                Err(error) => return self.give_up(error),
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

    /// Sends the acknowledgements that are due, and reports news if there are `events` to take it.
    /// Says whether any news is left.
    #[inline]
    fn visit(&mut self, mut events: Option<&mut Events>) -> bool {
        let mut has_news = false;
        for _ in 0..self.sender.agenda.0.len() {
            // Those that the batch had no room for go first the next time.
            let may_go_on = |_: &mut u32| !events.as_ref().is_some_and(|events| events.is_full());
            let Some(number) = self.sender.agenda.0.pop_front_if(may_go_on) else { return true };
            let Some(connection) = self.table.by_number(number) else { continue };
            if connection.owes_acknowledgement() && self.sender.admits_acknowledgement() {
                let turn = Turn::new(&mut self.sender, connection, Class::Acknowledgement);
                // The connection reports its own failure.
                let _ = turn.submit(Verb::Send { id: 0 }, Flags::empty());
            }
            if let Some(events) = &mut events {
                report(connection, &self.receiver, events);
            }
            has_news |= connection.has_news();
            self.sender.agenda.reconsider(connection);
        }
        has_news
    }

    /// Takes what other threads have sent: the device's events, and connections that were dropped.
    #[inline]
    pub(crate) fn read_mail(&mut self) {
        while let Some(event) = self.device_events.take() {
            self.on_device_event(event);
        }
        while self.shared.abandoned.has_mail()
            && let Some(connection) = self.shared.abandoned.take()
        {
            let adopted = self.receiver.adopt(connection.pair.number());
            self.survive(adopted);
            self.wind_down(*connection);
        }
    }

    #[cold]
    fn on_device_event(&mut self, event: DeviceEvent) {
        match event {
            DeviceEvent::PortActive => {}
            DeviceEvent::PortLost(error) => self.fail_all(&error),
            DeviceEvent::Fatal(error) => self.give_up(error),
            DeviceEvent::QueuePairFailed(number, error) => {
                if let Some(connection) = self.table.by_number(number) {
                    connection.fail(error, Cause::Known, &mut self.sender.agenda);
                }
            }
            DeviceEvent::LastReceive(number) => {
                if let Some(connection) = self.table.by_number(number) {
                    connection.is_spent = true;
                }
            }
        }
    }

    /// Takes the result of a call that all connections depend on.
    #[inline]
    pub(crate) fn survive(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.give_up(error);
        }
    }

    #[cold]
    fn give_up(&mut self, error: Error) {
        if self.fatal.is_none() {
            self.fail_all(&error);
            self.fatal = Some(error);
        }
    }

    fn fail_all(&mut self, error: &Error) {
        for connection in self.table.open() {
            connection.fail(error.clone(), Cause::Known, &mut self.sender.agenda);
        }
    }
}

/// Adds the connection's completions, and then its failure once all that arrived is delivered.
#[inline]
fn report(connection: &mut Connection, receiver: &Receiver, events: &mut Events) {
    let Some(id) = connection.id.filter(|_| connection.has_news()) else { return };
    if connection.completed > 0 {
        events.completed(id, std::mem::take(&mut connection.completed));
    }
    if let Some(failure) = &mut connection.failure
        && receiver.has_reached(*failure.sweep.get_or_insert(receiver.horizon()))
        && !events.is_full()
    {
        events.failed(id, &failure.error);
        failure.is_reported = true;
    }
}
