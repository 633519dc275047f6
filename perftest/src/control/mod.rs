//! The control connection, over which the two sides agree on a test, keep in step, and learn of
//! each other's failure. It uses no transport, so it works even if they fail. `UCX_ENCRYPT` covers it.
//!
//! The connection starts with the greetings of [`network`], and then carries [`frames`].
//!
//! A connection carries one test after another. A test that fails leaves messages behind, so the
//! server skips to the next `Request`, and the client to the `Begun` that answers it.
#![forbid(unsafe_code)]

pub(crate) mod frames;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod link;
pub(crate) mod network;
pub(crate) mod own_peer;
pub(crate) mod peer_info;
pub(crate) mod relay;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use socket2::{Domain, Socket, Type};
use ucs::{Error, OsContext, Result, Status, error};

use self::frames::Frames;
pub(crate) use self::link::Link;
use crate::base::Location;
use crate::control::peer_info::PeerInfo;
use crate::options::{Parameters, Side, Spec};

/// How long a side may take to set up, which includes touching all of its buffers.
const SET_UP_TIME: Duration = Duration::from_secs(60);

/// How long a side with a broken endpoint waits for the peer to report the cause.
const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The client's first message of a test.
    Request(Box<Request>),
    /// Each side's worker address, and the key to its buffer.
    Introduction {
        address: Vec<u8>,
        key: Vec<u8>,
    },
    /// Each side is connected, and says whether its transport has the test's operation.
    Connected {
        is_native: bool,
    },
    /// The client is about to run this many iterations.
    Round(u64),
    /// The sender has reached the point at which the receiver waits for it.
    Ready,
    Finished,
    /// The sender has failed, and sends nothing more in this test.
    Failed(String),
    /// The server's first message of a test.
    Begun,
    Location(Location),
    /// Bytes from a thread for its counterpart on the other side.
    Relayed {
        thread: usize,
        bytes: Vec<u8>,
    },
    Goodbye,
    /// The client is about to make one run of a scenario, with this traffic.
    Traffic(Spec),
    /// Each side's information for connecting that run's flow.
    PeerInfo(PeerInfo),
    /// As `Failed`, where the failure is the loss of the library's connection.
    Disconnected(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub parameters: Parameters,
    /// The CPUs for the client's own peer. A server that the user started uses its own flags.
    pub cpus: Vec<usize>,
}

pub(crate) struct Control {
    socket: Link,
    /// In loopback, the other end of `socket`. What is written here is read back from there.
    echo: Option<Link>,
    peer: Side,
    unread: Frames,
    /// Messages that [`Self::watch`] has read ahead.
    early: VecDeque<Message>,
    /// The peer's failure, which every read returns until the next test.
    failure: Option<Error>,
    /// Whether that failure came as [`Message::Disconnected`].
    is_peer_disconnected: bool,
}

impl Control {
    fn new(socket: impl Into<Link>, peer: Side) -> Self {
        let (unread, early) = Default::default();
        Self {
            socket: socket.into(),
            echo: None,
            peer,
            unread,
            early,
            failure: None,
            is_peer_disconnected: false,
        }
    }

    /// Makes the connection of a loopback client, which receives its own messages.
    pub(crate) fn to_itself() -> Result<Self> {
        let (socket, echo) = socket_pair()?;
        Ok(Self { echo: Some(echo.into()), ..Self::new(socket, Side::Server) })
    }

    /// Asks the server for a test. After an error here, the connection cannot be used.
    pub(crate) fn begin(&mut self, request: Request) -> Result<()> {
        self.send(&Message::Request(Box::new(request)))?;
        while !matches!(self.next_test(true)?, Message::Begun) {}
        Ok(())
    }

    pub(crate) fn next_request(&mut self) -> Result<Option<Request>> {
        loop {
            match self.next_test(false)? {
                Message::Request(request) => return self.accept(*request).map(Some),
                Message::Goodbye => return Ok(None),
                _ => {}
            }
        }
    }

    /// Waits for the next message, skipping the failures of earlier tests.
    fn next_test(&mut self, has_deadline: bool) -> Result<Message> {
        loop {
            self.failure = None;
            match self.take(SET_UP_TIME) {
                Ok(Some(message)) => return Ok(message),
                Ok(None) if has_deadline => return Err(self.silent(SET_UP_TIME)),
                Err(error) if self.failure.is_none() => return Err(error),
                _ => {}
            }
        }
    }

    pub(crate) fn side(&self) -> Side {
        self.peer.other()
    }

    pub(crate) fn is_local(&self) -> bool {
        let addresses = [self.socket.socket.local_addr(), self.socket.socket.peer_addr()];
        let [ours, theirs] = addresses.map(|address| Some(address.ok()?.as_socket()?.ip()));
        ours == theirs
    }

    pub(crate) fn send(&mut self, message: &Message) -> Result<()> {
        frames::send(self.echo.as_ref().unwrap_or(&self.socket), message).map_err(|_| self.gone())
    }

    /// Sends a message and waits for the peer's. No worker is progressed meanwhile.
    pub(crate) fn exchange(&mut self, message: &Message) -> Result<Message> {
        self.send(message)?;
        self.expect()
    }

    /// Waits for the peer's next message. No worker is progressed meanwhile.
    pub(crate) fn expect(&mut self) -> Result<Message> {
        self.receive(SET_UP_TIME)
    }

    fn receive_request(&mut self, timeout: Duration) -> Result<Request> {
        match self.receive(timeout)? {
            Message::Request(request) => self.accept(*request),
            _ => Err(self.unexpected_message()),
        }
    }

    fn accept(&mut self, request: Request) -> Result<Request> {
        self.send(&Message::Begun).map(|()| request)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Message> {
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            if let Some(message) = self.take(crate::base::interrupt::TICK)? {
                return Ok(message);
            }
            crate::base::interrupt::check()?;
        }
        Err(self.silent(timeout))
    }

    pub(crate) fn take(&mut self, timeout: Duration) -> Result<Option<Message>> {
        match self.early.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.read(timeout),
        }
    }

    /// Fails if the peer has failed or gone. This never waits.
    pub(crate) fn watch(&mut self) -> Result<()> {
        while let Some(message) = self.read(Duration::ZERO)? {
            // A side sends at most two messages unanswered: the end of a round, and the next step.
            if self.early.len() == 2 {
                return Err(self.unexpected_message());
            }
            self.early.push_back(message);
        }
        Ok(())
    }

    /// Sleeps until the peer sends or `other` is readable, and returns whether the peer sent.
    pub(crate) fn sleep(&self, other: Option<BorrowedFd<'_>>) -> Result<bool> {
        let descriptors = [self.socket.as_fd()].into_iter().chain(other);
        Ok(with_input(descriptors, None)?[0])
    }

    /// Reports `error` to the peer, and returns the error to show the user. If an endpoint broke
    /// because the peer failed, the peer's error is returned instead. If both sides have only lost the
    /// connection, either may know why, so both errors are shown.
    pub(crate) fn fail(&mut self, error: ucp::Error) -> ucp::Error {
        if matches!(error.status(), Status::ConnectionReset | Status::NotConnected)
            && let Err(cause) = self.await_end(FAILURE_REPORT_TIMEOUT)
        {
            let is_mutual = self.failure.is_some() && self.is_peer_disconnected;
            return if is_mutual { error!(Rejected, "{error}; {cause}") } else { cause }.into();
        }
        if self.failure.is_none() {
            let is_lost = matches!(error, ucp::Error::ConnectionLost(_));
            let report = if is_lost { Message::Disconnected } else { Message::Failed };
            let _ = self.send(&report(error.to_string()));
        }
        error
    }

    /// Waits up to `timeout` for the peer to fail or disconnect, and returns that as an error.
    fn await_end(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.read(left)?;
        }
        Ok(())
    }

    pub(crate) fn unexpected_message(&self) -> Error {
        error!(Io, "the {} sent a control message out of turn", self.peer)
    }

    fn read(&mut self, timeout: Duration) -> Result<Option<Message>> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(message) = self.decode()? {
                return Ok(Some(message));
            }
            if !await_input([&self.socket], Some(deadline))? {
                return Ok(None);
            }
            if !self.unread.fill(&self.socket) {
                return Err(self.gone());
            }
        }
    }

    fn decode(&mut self) -> Result<Option<Message>> {
        let peer = self.peer;
        self.failure.clone().map_or(Ok(()), Err)?;
        let message = self.unread.next().map_err(|flaw| error!(Io, "the {peer} {flaw}"))?;
        self.is_peer_disconnected = matches!(message, Some(Message::Disconnected(_)));
        let Some(Message::Failed(reason) | Message::Disconnected(reason)) = message else {
            return Ok(message);
        };
        let reason = reason.replace(|c: char| c.is_control() && c != '\n', "?");
        Err(self.failure.insert(error!(Rejected, "the {peer} failed: {reason}")).clone())
    }

    fn silent(&self, timeout: Duration) -> Error {
        error!(TimedOut, "the {} said nothing for {} seconds", self.peer, timeout.as_secs())
    }

    fn gone(&self) -> Error {
        error!(ConnectionReset, "the {} went away before the test was over", self.peer)
    }
}

fn socket_pair() -> Result<(Socket, Socket)> {
    Socket::pair(Domain::UNIX, Type::STREAM, None).or_cannot("make a socket pair")
}

/// Waits until one of `sockets` has input or has ended. `false` means that `deadline` came first.
pub(crate) fn await_input<'a, S: AsFd + 'a>(
    sockets: impl IntoIterator<Item = &'a S>,
    deadline: Option<Instant>,
) -> Result<bool> {
    Ok(with_input(sockets.into_iter().map(S::as_fd), deadline)?.contains(&true))
}

/// Waits until a descriptor is readable or `deadline` comes, and says which are readable.
pub(crate) fn with_input<'a>(
    descriptors: impl Iterator<Item = BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> Result<SmallVec<[bool; 2]>> {
    let mut watched: SmallVec<[_; 2]> =
        descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)).collect();
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut watched, left.as_ref()) {
            Err(Errno::INTR) => {}
            result => {
                result.or_cannot("wait for the peer")?;
                return Ok(watched.iter().map(|it| !it.revents().is_empty()).collect());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a client that has lost its connection shows, after the server has failed with `theirs`.
    fn shown(theirs: ucp::Error) -> String {
        let (ours, other) = socket_pair().unwrap();
        Control::new(other, Side::Client).fail(theirs);
        Control::new(ours, Side::Server).fail(ucp::Error::ConnectionLost("b".into())).to_string()
    }

    #[test]
    fn both_errors_are_shown_only_if_both_sides_lost_the_connection() {
        let both = "lost the connection to b; the server failed: lost the connection to a";
        assert_eq!(shown(ucp::Error::ConnectionLost("a".into())), both);
        let alike = error!(Io, "lost the connection to a disk").into();
        assert_eq!(shown(alike), "the server failed: lost the connection to a disk");
    }
}
