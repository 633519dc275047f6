//! What the service thread tells the worker, and the timers that it runs for the worker.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::event::Mailbox;

use super::State;
use crate::engine::operation::TimerId;
use crate::engine::{ConnectionId, Engine, proto};
use crate::wireup::{ControlEvent, Wireup, WireupEvent, WorkerTimer};
use crate::{Error, Result};

impl Engine {
    /// The handle to wire-up, unless the worker has been dropped.
    pub(crate) fn live_wireup(&self) -> Result<&Wireup> {
        self.wireup.as_ref().filter(|_| !self.is_shut_down).ok_or(Error::Closed)
    }

    #[inline(always)]
    pub(crate) fn has_wireup_events(&self) -> bool {
        self.wireup.as_ref().is_some_and(|wireup| wireup.mailbox.has_mail())
    }

    /// Handles any events. A call that can succeed with no help from the peer does this, so that it
    /// still notices the peer's death.
    #[inline(always)]
    pub(crate) fn poll_wireup(&mut self) {
        if self.has_wireup_events() {
            self.handle_wireup_events();
        }
    }

    /// Handles every event, and returns their number.
    #[cold]
    pub(crate) fn handle_wireup_events(&mut self) -> usize {
        let mut count = 0;
        while let Ok(wireup) = self.live_wireup()
            && let Some(event) = wireup.mailbox.take()
        {
            count += 1;
            match event {
                WireupEvent::Connected { control, peer, origin, lanes, process, journal } => {
                    let is_incoming = self.connections.find(control).is_none();
                    let local = wireup.address().clone();
                    let id = self.connection_of(control, &peer);
                    self.connections[id].process = process;
                    self.on_connected(id, (&local, &peer), origin, (lanes, journal));
                    if is_incoming {
                        self.on_incoming(id);
                    }
                }
                WireupEvent::Control(control, event) => {
                    if let Some(id) = self.connections.find(control) {
                        self.on_control_event(id, event);
                    }
                }
                WireupEvent::Timer(timer) => proto::on_timer(self, timer),
                WireupEvent::Client(listener, client) => proto::on_client(self, listener, client),
                WireupEvent::Inspect(socket) => proto::on_inspect(self, socket),
                WireupEvent::Watchdog(_receipt) => proto::on_watchdog(self),
            }
        }
        count
    }

    fn on_control_event(&mut self, id: ConnectionId, event: ControlEvent) {
        match event {
            ControlEvent::Lost(error) => self.hang_up(id, error),
            ControlEvent::Pong => self.on_pong(id),
            ControlEvent::Silent(error) => self.on_host_silent(id, error),
            ControlEvent::Switch(switch) => proto::on_switch(self, id, switch),
            ControlEvent::GpuCopyEnded => self.schedule(id),
            ControlEvent::KeyArrived => {
                self.connections[id].is_slow = false;
                proto::on_key_arrived(self, id);
                self.schedule(id);
            }
        }
    }

    /// The mailbox in which news of the connection will come, if that is still being made.
    pub(crate) fn awaited_mailbox(
        &mut self,
        id: ConnectionId,
    ) -> Option<Arc<Mailbox<WireupEvent>>> {
        self.poll_wireup();
        self.purge_unless_progressing();
        let is_connecting = matches!(self.connections[id].state, State::Connecting);
        self.wireup.as_ref().filter(|_| is_connecting).map(|wireup| Arc::clone(&wireup.mailbox))
    }

    /// Has the service thread report `timer` after `time`, in place of any earlier setting.
    pub(crate) fn start_timer(&self, timer: WorkerTimer, time: Duration) {
        self.wireup.iter().for_each(|wireup| wireup.start_timer(timer, time));
    }

    /// Has `handler` called in a progress once `due` has passed.
    pub(crate) fn call_at(&mut self, due: Instant, handler: Box<dyn FnOnce()>) -> TimerId {
        let (id, is_earliest) = self.timers.add(due, handler);
        if is_earliest {
            self.expire_program_timers();
        }
        id
    }

    /// Withdraws a call. The handler is returned, since dropping it may call the worker.
    pub(crate) fn cancel_call(&mut self, id: TimerId) -> Option<Box<dyn FnOnce()>> {
        self.timers.remove(id)
    }

    /// Queues the program's handlers that are due, and sets the timer for the next.
    pub(crate) fn expire_program_timers(&mut self) {
        let now = Instant::now();
        if let Some(due) = self.timers.expire(now, &mut self.upcalls) {
            self.start_timer(WorkerTimer::Program, due - now);
        }
    }
}
