//! Calling a peer: its addresses are tried in turn, until the right worker answers.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::SockRef;
use ucs::event::Interest;
use ucs::fork::Fd;
use ucs::{Error, Result, Status};
use uct::keepalive::LONG_SILENCE;

use super::message::Message;
use super::socket::Target;
use super::switchboard::{LineId, Purpose, STRANGER_TIME, Switchboard, Timer};
use super::{LinkId, Sockets};
use crate::Address;
use crate::select::InterfacePair;

/// How long an address may stay silent while there are others to try. It covers one lost SYN.
const ATTEMPT_TIME: Duration = Duration::from_millis(2500);

/// How long a host may leave the call of a watched link unanswered, unless a setting says otherwise.
const ANSWER_TIME: Duration = Duration::from_secs(30);
/// How often a call is repeated after the peer has given up waiting for it.
const MAX_REDIALS: u32 = 3;
/// How long to wait when a Unix socket's queue is full, which TCP would do by itself.
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// What a call's socket is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aim {
    Link,
    Lane(InterfacePair),
    // The three sockets of a link to a listener.
    Spare,
    Knock,
    Shortcut,
}

pub(super) struct Call {
    aim: Aim,
    hello: Message,
    /// The first is being tried.
    targets: VecDeque<Target>,
    /// Those that did not answer in this round. The next round tries them again.
    silent: Vec<Target>,
    pub local_address: Option<SocketAddr>,
    /// When the present attempt, or the visit that it is part of, began.
    pub started: Instant,
    line: Option<LineId>,
    /// Whether the hello has been sent on that line.
    pub has_greeted: bool,
    failures: Vec<String>,
    /// Whether the last attempt found nothing listening.
    was_refused: bool,
}

impl Call {
    pub(super) fn new(aim: Aim, hello: Message, targets: Vec<Target>) -> Self {
        Self {
            aim,
            hello,
            targets: targets.into(),
            silent: Vec::new(),
            local_address: None,
            started: Instant::now(),
            line: None,
            has_greeted: false,
            failures: Vec::new(),
            was_refused: false,
        }
    }

    /// What has been tried, and how each attempt went.
    pub(super) fn story(&self) -> String {
        let waiting = self.targets.front().map(|target| format!("{target}: no answer"));
        let waiting = waiting.filter(|attempt| !self.failures.contains(attempt));
        let attempts: Vec<_> = self.failures.iter().cloned().chain(waiting).collect();
        if attempts.is_empty() {
            return "it has no IP address that can be reached from ours".to_owned();
        }
        attempts.join("; ")
    }
}

impl Switchboard {
    pub(super) fn start_call(&mut self, link: LinkId, call: Call) {
        if matches!(call.aim, Aim::Link | Aim::Spare | Aim::Knock)
            && self.local.context.0.settings.connect_timeout.get().is_none()
        {
            self.set_timer(Timer::WireUp(link), self.connect_timeout(link));
        }
        self.links[link].call = Some(call);
        self.attempt(link);
    }

    /// The time for the whole handshake if a setting gives one, and else for the peer's host to answer.
    pub(super) fn connect_timeout(&self, link: LinkId) -> Duration {
        let is_watched = self.links.get(link).is_some_and(|link| link.is_watched);
        let default = if is_watched { ANSWER_TIME } else { LONG_SILENCE };
        self.local.context.0.settings.connect_timeout.get().unwrap_or(default)
    }

    /// The peer's kernel has answered. From here on only its silence, or a setting, ends the wait.
    pub(super) fn on_host_answered(&mut self, link: LinkId) {
        if self.local.context.0.settings.connect_timeout.get().is_none() {
            self.timers.cancel(Timer::WireUp(link));
        }
    }

    /// Ends the link's call, if it has one, and closes the socket that it was trying.
    pub(super) fn end_call(&mut self, link: LinkId) -> Option<Call> {
        let mut call = self.links.get_mut(link)?.call.take()?;
        self.timers.cancel(Timer::Call(link));
        call.line.take().and_then(|line| self.remove_line(line));
        Some(call)
    }

    /// Sends the hello once the socket has connected, and says whether it did so now.
    pub(super) fn greet(&mut self, link: LinkId, line: LineId) -> Result<bool> {
        let Some(call @ Call { has_greeted: false, .. }) = &mut self.links[link].call else {
            return Ok(false);
        };
        let socket = &self.lines[line].channel.socket;
        SockRef::from(socket)
            .take_error()
            .and_then(|error| error.map_or(Ok(()), Err))
            .map_err(connect_error)?;
        call.has_greeted = true;
        let hello = call.hello.clone();
        self.watch(line, self.links[link].is_watched)?;
        self.timers.cancel(Timer::Call(link));
        self.on_host_answered(link);
        self.send(line, hello).map(|()| true)
    }

    pub(super) fn on_call_answered(
        &mut self,
        link: LinkId,
        line: LineId,
        answer: Message,
    ) -> Result<()> {
        let Some(call) = &mut self.links[link].call else { return Ok(()) };
        match (call.aim, answer) {
            (Aim::Link, Message::Welcome { address, link: theirs, is_watched }) => {
                let peer = Address::from_identity_bytes(&address)?;
                if peer.worker_id() != self.links[link].peer.worker_id() {
                    return Err(ucs::error!(Rejected, "another worker has answered"));
                }
                self.links[link].peer = peer;
                self.watch_link(link, line, is_watched)?;
                self.links[link].call = None;
                self.on_welcome(link, line, theirs);
            }
            (Aim::Lane(pair), Message::LaneWelcome) => {
                let socket = self.take_socket(link, line).ok_or_else(uct::transport::hung_up);
                self.on_lane_dialled(link, pair, socket);
            }
            (Aim::Spare, Message::LaneWelcome) => {
                let spare = self.take_socket(link, line);
                self.knock(link, spare);
            }
            (Aim::Knock, Message::Accepted { address, link: theirs, is_watched }) => {
                self.watch_link(link, line, is_watched)?;
                self.on_accepted(link, line, &address, theirs)?;
            }
            (Aim::Knock, Message::Rejection { reason }) => self.on_rejected(link, &reason),
            (Aim::Shortcut, Message::LaneWelcome) => {
                self.links[link].call = None;
                self.move_control(link, line);
                self.make_offer(link);
            }
            (_, other) => return Err(other.into_error()),
        }
        Ok(())
    }

    fn take_socket(&mut self, link: LinkId, line: LineId) -> Option<Fd> {
        self.links[link].call = None;
        self.remove_line(line)
    }

    pub(super) fn on_call_timer(&mut self, link: LinkId) {
        match self.links.get(link).and_then(|link| link.call.as_ref()) {
            Some(Call { line: None, .. }) => self.attempt(link),
            Some(_) => self.on_attempt_failed(link, &ucs::error!(TimedOut, "no answer")),
            None => {}
        }
    }

    pub(super) fn on_attempt_failed(&mut self, link: LinkId, error: &Error) {
        let Some(mut call) = self.end_call(link) else { return };
        call.was_refused = error.status() == Status::NotConnected;
        let had_greeted = std::mem::take(&mut call.has_greeted);
        // A peer drops a socket that stays mute, as ours does while this process is stopped.
        let was_dropped = had_greeted
            && call.started.elapsed() >= STRANGER_TIME
            && matches!(error.status(), Status::ConnectionReset | Status::Rejected);
        if was_dropped && self.links[link].redials < MAX_REDIALS {
            self.links[link].redials += 1;
            if call.aim == Aim::Knock {
                return self.start_visit(link);
            }
        } else if let Some(target) = call.targets.pop_front() {
            let failure = format!("{target}: {error}");
            call.failures.extend(Some(failure).filter(|failure| !call.failures.contains(failure)));
            if call.aim == Aim::Link && !had_greeted && error.status() == Status::TimedOut {
                call.silent.push(target);
                if call.targets.is_empty() {
                    call.targets.extend(call.silent.drain(..));
                }
            }
        }
        call.started = Instant::now();
        if had_greeted {
            return self.start_call(link, call);
        }
        self.links[link].call = Some(call);
        self.attempt(link);
    }

    /// Whether `target` is the address that the link's control connection has reached.
    fn is_proven(&self, link: LinkId, target: &Target) -> bool {
        let control =
            self.links[link].control.map(|line| Sockets::of(&self.lines[line].channel.socket));
        matches!((control, target), (Some(Ok(ends)), Target::Tcp(address)) if ends.peer.ip() == address.ip())
    }

    fn attempt(&mut self, link: LinkId) {
        let Some(call) = &self.links[link].call else { return };
        let aim = call.aim;
        let has_others = call.targets.len() + call.silent.len() > 1 || matches!(aim, Aim::Lane(_));
        let Some(target) = call.targets.front() else {
            let is_refused = call.was_refused && matches!(aim, Aim::Spare | Aim::Knock);
            let status = if is_refused { Status::NotConnected } else { Status::Unreachable };
            let error = Error::new(status, call.story());
            self.end_call(link);
            return match aim {
                Aim::Lane(pair) => self.on_lane_dialled(link, pair, Err(error)),
                Aim::Shortcut => self.make_offer(link),
                Aim::Link | Aim::Spare | Aim::Knock => self.give_up(link, &error),
            };
        };
        let may_move_on =
            has_others && matches!(target, Target::Tcp(_)) && !self.is_proven(link, target);
        let socket = match target.dial_from(call.local_address) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.on_host_answered(link);
                return self.set_timer(Timer::Call(link), BUSY_PAUSE);
            }
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => Err(ucs::error!(
                ExceedsLimit,
                "cannot connect: no address of ours suits it, or every port of \
                 net.ipv4.ip_local_port_range is in use"
            )),
            socket => socket.map_err(connect_error),
        };
        match socket.and_then(|socket| self.add_line(socket, Purpose::Call(link), Interest::WRITE))
        {
            Ok(line) => {
                self.links[link].call.iter_mut().for_each(|call| call.line = Some(line));
                if may_move_on {
                    self.set_timer(Timer::Call(link), ATTEMPT_TIME);
                }
            }
            Err(error) => self.on_attempt_failed(link, &error),
        }
    }
}

/// A port at which nothing listens has a status of its own, as in UCX.
fn connect_error(error: std::io::Error) -> Error {
    let is_refused = error.kind() == ErrorKind::ConnectionRefused;
    let error = Error::os("connect", error);
    if is_refused { Error::new(Status::NotConnected, error.message()) } else { error }
}
