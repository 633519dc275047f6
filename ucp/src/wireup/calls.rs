//! Calling a peer: its addresses are tried in turn, until the right worker answers.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;

use socket2::SockRef;
use ucs::event::Interest;
use ucs::fork::Fd;
use ucs::{Error, OsContext, Result};

use super::LinkId;
use super::message::Message;
use super::socket::{self, Target};
use super::switchboard::{LineId, Purpose, Switchboard, Timer};
use crate::select::Pair;

/// How long an address may stay silent while there are others to try. It covers one lost SYN.
const ATTEMPT_TIME: Duration = Duration::from_millis(2500);

/// How long to wait when a Unix socket's queue is full, which TCP would do by itself.
const BUSY_PAUSE: Duration = Duration::from_millis(20);

/// What a call's socket is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aim {
    Link,
    Lane(Pair),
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
    line: Option<LineId>,
    /// Whether the hello has been sent on that line.
    pub has_greeted: bool,
    failures: Vec<String>,
}

impl Call {
    pub(super) fn new(aim: Aim, hello: Message, targets: Vec<Target>) -> Self {
        Self {
            aim,
            hello,
            targets: targets.into(),
            line: None,
            has_greeted: false,
            failures: Vec::new(),
        }
    }

    /// What has been tried, and how each attempt went.
    pub(super) fn story(&self) -> String {
        let waiting = self.targets.front().map(|target| format!("{target}: no answer"));
        let attempts: Vec<_> = self.failures.iter().cloned().chain(waiting).collect();
        if attempts.is_empty() {
            return "it has no IP address that can be reached from ours".to_owned();
        }
        attempts.join("; ")
    }
}

impl Switchboard {
    pub(super) fn start_call(&mut self, link: LinkId, call: Call) {
        self.links[link].call = Some(call);
        self.attempt(link);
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
            .or_cannot("connect")?;
        let keepalive = self.local.context.0.settings.keepalive;
        let is_link = matches!(call.aim, Aim::Link | Aim::Knock);
        socket::watch_host(socket, keepalive, is_link).or_cannot("set keepalive")?;
        call.has_greeted = true;
        let hello = call.hello.clone();
        self.timers.cancel(Timer::Call(link));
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
            (Aim::Link, Message::Welcome { link: theirs }) => {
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
            (Aim::Knock, Message::Accepted { address, link: theirs }) => {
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
        call.failures.extend(call.targets.pop_front().map(|target| format!("{target}: {error}")));
        call.has_greeted = false;
        self.start_call(link, call);
    }

    fn attempt(&mut self, link: LinkId) {
        let Some(call) = &self.links[link].call else { return };
        let aim = call.aim;
        let has_others = call.targets.len() > 1 || matches!(aim, Aim::Lane(_) | Aim::Shortcut);
        let Some(target) = call.targets.front() else {
            let error = ucs::error!(Unreachable, "{}", call.story());
            self.end_call(link);
            return match aim {
                Aim::Lane(pair) => self.on_lane_dialled(link, pair, Err(error)),
                Aim::Shortcut => self.make_offer(link),
                Aim::Link | Aim::Spare | Aim::Knock => self.give_up(link, &error),
            };
        };
        let socket = match target.dial() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return self.set_timer(Timer::Call(link), BUSY_PAUSE);
            }
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => Err(ucs::error!(
                ExceedsLimit,
                "cannot connect: no address of ours suits it, or every port of \
                 net.ipv4.ip_local_port_range is in use"
            )),
            socket => socket.or_cannot("connect"),
        };
        match socket.and_then(|socket| self.add_line(socket, Purpose::Call(link), Interest::WRITE))
        {
            Ok(line) => {
                self.links[link].call.iter_mut().for_each(|call| call.line = Some(line));
                if has_others {
                    self.set_timer(Timer::Call(link), ATTEMPT_TIME);
                }
            }
            Err(error) => self.on_attempt_failed(link, &error),
        }
    }
}
