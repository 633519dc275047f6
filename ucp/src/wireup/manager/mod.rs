//! The event loop of a worker's control plane: its sockets, and what each is waiting for.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use ucs::event::{EventSet, Interest, Mailbox, Timers, Wait};
use ucs::fork::Fd;
use ucs::ptr_map::{Key, PtrMap};
use ucs::{Error, Result, log_debug, log_warn};
use uct::keepalive::Watch;

use super::channel::Channel;
use super::links::Link;
use super::listener::Listeners;
use super::message::{Frame, Message};
use super::negotiation::Local;
use super::watchdog::Watchdog;
use super::{DoorId, LinkId, Mail};
use crate::Address;

/// Accepting pauses while this many connections have not said who they are.
const MAX_STRANGERS: usize = 256;

/// How long a connection has to say who it is.
pub(super) const STRANGER_TIME: Duration = Duration::from_secs(10);

/// How long accepting pauses, for strangers or for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) type LineId = Key;

/// A listening socket.
pub(super) struct Door {
    pub socket: Fd,
    /// If it is one of the program's listeners: what each waiting client has a reference to.
    pub seats: Option<Arc<()>>,
}

/// An open socket.
pub(super) struct Line {
    pub channel: Channel,
    pub purpose: Purpose,
    interest: Interest,
}

#[derive(Clone)]
pub(super) enum Purpose {
    /// It came to one of the worker's own sockets, and has not said who it is.
    Stranger,
    /// The same, at one of the program's listeners.
    Visitor(DoorId),
    /// It waits for the `Knock` that has this ticket.
    Spare(u64),
    /// It waits for the worker's counters.
    Inspector,
    /// Its `Hello` crossed ours, and waits until we know what became of that. The flag is the `Hello`'s.
    Held(Address, bool),
    /// It is the present attempt of this link's call.
    Call(LinkId),
    /// It is this link's control connection.
    Control(LinkId),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    ResumeAccepting,
    Stranger(LineId),
    Inspector(LineId),
    /// The link's call should move on to its next target.
    Call(LinkId),
    WireUp(LinkId),
    Close(LinkId),
    Keepalive,
    Memory,
    Stragglers,
    Program,
    Watchdog,
}

pub(super) struct Switchboard {
    pub local: Arc<Local>,
    pub mailbox: Arc<Mailbox<Mail>>,
    pub lines: PtrMap<Line>,
    pub links: PtrMap<Link>,
    /// The links to each worker, oldest first.
    pub links_to: HashMap<u64, Vec<LinkId>>,
    pub held: Vec<LineId>,
    /// The Unix sockets of links that have failed on our side. Each stays open until the worker
    /// releases its link, so a peer that sees one close knows that the worker has let go of its memory.
    pub broken: HashMap<LinkId, Fd>,
    pub timers: Timers<Timer>,
    pub spares: HashMap<u64, LineId>,
    pub doors: HashMap<DoorId, Door>,
    pub watchdog: Watchdog,
    pub watches: HashMap<LineId, Watch>,
    next_door: DoorId,
    is_accepting: bool,
    strangers: usize,
    is_out_of_descriptors: bool,
    events: EventSet,
}

impl Switchboard {
    pub(super) fn new(
        local: Arc<Local>,
        listeners: Listeners,
        mailbox: Arc<Mailbox<Mail>>,
    ) -> Result<Self> {
        let mut switchboard = Self {
            local,
            mailbox,
            lines: PtrMap::new(),
            links: PtrMap::new(),
            links_to: HashMap::new(),
            held: Vec::new(),
            broken: HashMap::new(),
            timers: Timers::default(),
            spares: HashMap::new(),
            doors: HashMap::new(),
            watchdog: Watchdog::default(),
            watches: HashMap::new(),
            next_door: 0,
            is_accepting: true,
            strangers: 0,
            is_out_of_descriptors: false,
            events: EventSet::new()?,
        };
        for socket in listeners.sockets {
            switchboard.add_door(Door { socket, seats: None })?;
        }
        switchboard.wind_watchdog();
        Ok(switchboard)
    }

    pub(super) fn run(&mut self, now: Instant) -> Wait {
        // Waiting on a set that we own cannot fail.
        for event in self.events.wait(Some(Duration::ZERO)).into_iter().flatten() {
            match Key::from_bits(event.token) {
                Some(line) => self.serve(line),
                None => self.accept(event.token as DoorId),
            }
        }
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::ResumeAccepting => self.resume_accepting(),
                Timer::Stranger(line) => drop(self.remove_line(line)),
                Timer::Inspector(line) => self.answer_inspector(line, None),
                Timer::Call(link) => self.on_call_timer(link),
                Timer::WireUp(link) => self.on_wire_up_timer(link),
                Timer::Close(link) => self.mailbox.post(Mail::CloseExpired { link }),
                Timer::Keepalive => self.on_keepalive_timer(now),
                Timer::Stragglers => self.mailbox.post(Mail::StragglerTimer),
                Timer::Memory => self.mailbox.post(Mail::MemoryTimer),
                Timer::Program => self.mailbox.post(Mail::ProgramTimer),
                Timer::Watchdog => self.on_watchdog_timer(),
            }
        }
        let descriptor = Some((self.events.as_fd().as_raw_fd(), Interest::READ));
        Wait { descriptor, deadline: self.timers.next() }
    }

    /// Sets `timer`, unless the time is infinite.
    pub(super) fn set_timer(&mut self, timer: Timer, time: Duration) {
        if let Some(deadline) = Instant::now().checked_add(time) {
            self.timers.set(timer, deadline);
        }
    }

    pub(super) fn add_line(
        &mut self,
        socket: Fd,
        purpose: Purpose,
        interest: Interest,
    ) -> Result<LineId> {
        let id = self.lines.insert(Line { channel: Channel::new(socket), purpose, interest });
        if let Err(error) = self.events.add(&self.lines[id].channel.socket, id.to_bits(), interest)
        {
            self.lines.remove(id);
            return Err(error);
        }
        Ok(id)
    }

    pub(super) fn remove_line(&mut self, id: LineId) -> Option<Fd> {
        self.lines.get(id)?;
        self.repurpose(id, None);
        self.watches.remove(&id);
        let socket = self.lines.remove(id)?.channel.socket;
        self.events.remove(&socket);
        Some(socket)
    }

    /// Ends the line's present purpose, and gives it the next.
    pub(super) fn repurpose(&mut self, id: LineId, next: Option<Purpose>) {
        match self.lines[id].purpose {
            Purpose::Stranger | Purpose::Visitor(_) => {
                self.strangers -= 1;
                self.timers.cancel(Timer::Stranger(id));
            }
            Purpose::Spare(ticket) => {
                self.spares.remove(&ticket);
                self.timers.cancel(Timer::Stranger(id));
            }
            Purpose::Inspector => self.timers.cancel(Timer::Inspector(id)),
            Purpose::Held(..) => self.held.retain(|&other| other != id),
            Purpose::Call(_) | Purpose::Control(_) => {}
        }
        if let Some(next) = next {
            self.lines[id].purpose = next;
        }
    }

    pub(super) fn send(&mut self, id: LineId, frame: impl Into<Frame>) -> Result<()> {
        self.lines[id].channel.send(frame)?;
        self.update_interest(id)
    }

    /// Says why, if the line will take that, and closes it.
    pub(super) fn refuse(&mut self, id: LineId, reason: &Error) {
        let _ = self.send(id, Message::Refusal { reason: reason.to_string() });
        self.remove_line(id);
    }

    fn update_interest(&mut self, id: LineId) -> Result<()> {
        let Some(line) = self.lines.get_mut(id) else { return Ok(()) };
        let mut interest = Interest::READ;
        interest.set(Interest::WRITE, line.channel.has_backlog());
        if interest != line.interest {
            self.events.modify(&line.channel.socket, id.to_bits(), interest)?;
            line.interest = interest;
        }
        Ok(())
    }

    fn serve(&mut self, id: LineId) {
        if let Err(error) = self.converse(id) {
            self.on_line_failed(id, &error);
        }
    }

    pub(super) fn on_line_failed(&mut self, id: LineId, error: &Error) {
        match self.lines.get(id).map(|line| line.purpose.clone()) {
            Some(Purpose::Call(link)) => self.on_attempt_failed(link, error),
            Some(Purpose::Control(link)) => self.on_control_failed(link, error),
            Some(_) => {
                log_debug!("dropped a connection: {error}");
                self.refuse(id, error);
            }
            None => {}
        }
    }

    /// Handles one frame at most, so that no peer can keep the thread to itself.
    fn converse(&mut self, id: LineId) -> Result<()> {
        let Some(line) = self.lines.get_mut(id) else { return Ok(()) };
        let purpose = line.purpose.clone();
        if let Purpose::Call(link) = purpose
            && self.greet(link, id)?
        {
            return Ok(());
        }
        let channel = &mut self.lines[id].channel;
        channel.flush()?;
        if let Some(frame) = channel.receive()? {
            match purpose {
                Purpose::Stranger => self.on_greeting(id, frame.message)?,
                Purpose::Visitor(door) => self.on_visitor(id, door, frame.message)?,
                Purpose::Held(..) | Purpose::Spare(_) | Purpose::Inspector => {
                    return Err(frame.message.into_error());
                }
                Purpose::Call(link) => self.on_call_answered(link, id, frame.message)?,
                Purpose::Control(link) => self.on_control_frame(link, frame)?,
            }
        }
        self.update_interest(id)
    }

    /// A door's token is its id, which no key's bits are.
    pub(super) fn add_door(&mut self, door: Door) -> Result<DoorId> {
        let id = self.next_door;
        if self.is_accepting {
            self.events.add(&door.socket, id.into(), Interest::READ)?;
        }
        self.doors.insert(id, door);
        self.next_door += 1;
        Ok(id)
    }

    pub(super) fn remove_door(&mut self, id: DoorId) {
        self.doors.remove(&id).into_iter().for_each(|door| self.events.remove(&door.socket));
    }

    fn accept(&mut self, id: DoorId) {
        while self.strangers < MAX_STRANGERS {
            let Some(door) = self.doors.get(&id) else { return };
            let purpose =
                if door.seats.is_some() { Purpose::Visitor(id) } else { Purpose::Stranger };
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let line = match accept_with(&door.socket, flags) {
                Ok(socket) => self.add_line(socket.into(), purpose, Interest::READ),
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
                Err(error) => Err(Error::os("accept a connection", error)),
            };
            let was_out = std::mem::replace(&mut self.is_out_of_descriptors, line.is_err());
            match line {
                Ok(line) => {
                    self.strangers += 1;
                    self.set_timer(Timer::Stranger(line), STRANGER_TIME);
                }
                Err(_) if was_out => break,
                Err(error) => {
                    log_warn!("{error}; trying again");
                    break;
                }
            }
        }
        self.pause_accepting();
    }

    fn pause_accepting(&mut self) {
        self.is_accepting = false;
        self.doors.values().for_each(|door| self.events.remove(&door.socket));
        self.set_timer(Timer::ResumeAccepting, ACCEPT_PAUSE);
    }

    fn resume_accepting(&mut self) {
        self.is_accepting = true;
        let watch = |(&id, door): (&DoorId, &Door)| {
            self.events.add(&door.socket, id.into(), Interest::READ)
        };
        if self.doors.iter().try_for_each(watch).is_err() {
            self.pause_accepting();
        }
    }
}
