//! Calling a peer: its addresses are tried in turn, until the right worker answers.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;

use socket2::SockRef;
use ucs::event::Interest;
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

pub(super) struct Call {
    /// The lane that it is for, or `None` for the link itself.
    lane: Option<Pair>,
    hello: Message,
    /// The first is being tried.
    targets: VecDeque<Target>,
    line: Option<LineId>,
    /// Whether the hello has been sent on that line.
    pub has_greeted: bool,
    failures: Vec<String>,
}

impl Call {
    pub(super) fn new(lane: Option<Pair>, hello: Message, targets: Vec<Target>) -> Self {
        Self {
            lane,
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
        socket::watch_host(socket, keepalive, call.lane.is_none()).or_cannot("set keepalive")?;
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
        match (call.lane, answer) {
            (None, Message::Welcome { link: theirs }) => {
                self.links[link].call = None;
                self.on_welcome(link, line, theirs);
            }
            (Some(pair), Message::LaneWelcome) => {
                self.links[link].call = None;
                let socket = self.remove_line(line).ok_or_else(uct::transport::hung_up);
                self.on_lane_dialled(link, pair, socket);
            }
            (_, other) => return Err(other.into_error()),
        }
        Ok(())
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
        let (lane, has_others) = (call.lane, call.targets.len() > 1 || call.lane.is_some());
        let Some(target) = call.targets.front() else {
            let error = ucs::error!(Unreachable, "{}", call.story());
            self.end_call(link);
            return match lane {
                Some(pair) => self.on_lane_dialled(link, pair, Err(error)),
                None => self.give_up(link, &error),
            };
        };
        let socket = match target.dial() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return self.set_timer(Timer::Call(link), BUSY_PAUSE);
            }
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
