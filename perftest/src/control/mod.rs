//! The connection over which the two sides agree on a test, keep in step, and learn of each
//! other's end. It is apart from the library, so it works whatever happens to the transports.
//!
//! After the greetings of [`network`], each message is a 32-bit length and that much `postcard`.
#![forbid(unsafe_code)]

pub(crate) mod network;
pub(crate) mod own_peer;

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use ucs::{Error, OsContext, Result, Status, error};

use crate::parameters::{Parameters, Side};

const MAX_MESSAGE: usize = 1 << 20;

/// How long a side may take to set up, which includes touching all of its buffers.
const SET_UP_TIME: Duration = Duration::from_secs(60);

/// How long a side whose endpoint has broken waits to be told why.
const LAST_WORDS_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The client's first message.
    Request(Parameters),
    /// Each side's worker address, the key to its buffer, and where it runs.
    Introduction { address: Vec<u8>, key: Vec<u8>, cpus: Vec<usize> },
    /// Each side is connected, and says whether its transport has the test's operation.
    Connected { is_native: bool },
    /// The client is about to run this many iterations.
    Round(u64),
    /// The sender has reached the point at which the receiver waits for it.
    Ready,
    /// There are no more rounds.
    Finished,
    /// The sender's last message.
    Failed(String),
}

pub(crate) struct Control {
    socket: Socket,
    peer: Side,
    unread: Vec<u8>,
    /// The messages that [`Self::watch`] came across.
    early: VecDeque<Message>,
}

impl Control {
    fn new(socket: Socket, peer: Side) -> Self {
        Self { socket, peer, unread: Vec::new(), early: VecDeque::new() }
    }

    /// The side that this process is.
    pub(crate) fn side(&self) -> Side {
        self.peer.other()
    }

    /// Whether the peer is known to be on this host.
    pub(crate) fn is_local(&self) -> bool {
        let addresses = [self.socket.local_addr(), self.socket.peer_addr()];
        let [ours, theirs] = addresses.map(|address| Some(address.ok()?.as_socket()?.ip()));
        ours == theirs
    }

    pub(crate) fn send(&mut self, message: &Message) -> Result<()> {
        let mut frame = postcard::to_extend(message, vec![0; 4]).expect("a vector has room");
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        self.socket.write_all(&frame).map_err(|_| self.gone())
    }

    /// Sends a message and waits for the peer's, with no progress meanwhile.
    pub(crate) fn exchange(&mut self, message: &Message) -> Result<Message> {
        self.send(message)?;
        self.receive(SET_UP_TIME)
    }

    /// Waits for the client's first message.
    fn receive_request(&mut self, patience: Duration) -> Result<Parameters> {
        match self.receive(patience)? {
            Message::Request(parameters) => Ok(parameters),
            _ => Err(self.out_of_turn()),
        }
    }

    fn receive(&mut self, patience: Duration) -> Result<Message> {
        self.take(patience)?.ok_or_else(|| {
            error!(TimedOut, "the {} said nothing for {} seconds", self.peer, patience.as_secs())
        })
    }

    /// The next message, if it comes within `patience`.
    pub(crate) fn take(&mut self, patience: Duration) -> Result<Option<Message>> {
        match self.early.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.read(patience),
        }
    }

    /// Fails if the peer has. It does not wait.
    pub(crate) fn watch(&mut self) -> Result<()> {
        while let Some(message) = self.read(Duration::ZERO)? {
            // The most that a side says without an answer: the end of a round, and what is next.
            if self.early.len() == 2 {
                return Err(self.out_of_turn());
            }
            self.early.push_back(message);
        }
        Ok(())
    }

    /// Tells the peer why this side is ending, and returns the reason to show the user. An endpoint
    /// that broke because the peer failed is only the symptom.
    pub(crate) fn fail(&mut self, error: ucp::Error) -> ucp::Error {
        if matches!(error.status(), Status::ConnectionReset | Status::NotConnected)
            && let Err(cause) = self.await_end(LAST_WORDS_TIME)
        {
            return cause.into();
        }
        // The peer may be gone already.
        let _ = self.send(&Message::Failed(error.to_string()));
        error
    }

    /// Returns the peer's end as an error, if that comes within `patience`.
    fn await_end(&mut self, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.read(left)?;
        }
        Ok(())
    }

    pub(crate) fn out_of_turn(&self) -> Error {
        error!(Io, "the {} sent a control message out of turn", self.peer)
    }

    fn read(&mut self, patience: Duration) -> Result<Option<Message>> {
        let deadline = Instant::now() + patience;
        loop {
            if let Some(message) = self.decode()? {
                return Ok(Some(message));
            }
            if !await_input([&self.socket], Some(deadline))? {
                return Ok(None);
            }
            let mut bytes = [0; 1024];
            match self.socket.read(&mut bytes) {
                Ok(0) | Err(_) => return Err(self.gone()),
                Ok(count) => self.unread.extend(&bytes[..count]),
            }
        }
    }

    fn decode(&mut self) -> Result<Option<Message>> {
        let peer = self.peer;
        let Some((&length, rest)) = self.unread.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_MESSAGE {
            return Err(error!(Io, "the {peer} sent a control message of {length} bytes"));
        }
        match rest.get(..length).map(postcard::from_bytes) {
            None => Ok(None),
            Some(Err(_)) => Err(error!(Io, "the {peer} sent a damaged control message")),
            // It stays unread, so that it is the answer from now on.
            Some(Ok(Message::Failed(reason))) => {
                let reason = reason.replace(|c: char| c.is_control() && c != '\n', "?");
                Err(error!(Rejected, "the {peer} failed: {reason}"))
            }
            Some(Ok(message)) => {
                self.unread.drain(..4 + length);
                Ok(Some(message))
            }
        }
    }

    fn gone(&self) -> Error {
        error!(ConnectionReset, "the {} went away before the test was over", self.peer)
    }
}

/// Waits until one of `sockets` has input or has ended. `false` means that `deadline` came first.
fn await_input<'a>(
    sockets: impl IntoIterator<Item = &'a Socket>,
    deadline: Option<Instant>,
) -> Result<bool> {
    let mut watched: smallvec::SmallVec<[_; 1]> =
        sockets.into_iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut watched, left.as_ref()) {
            Err(Errno::INTR) => {}
            result => return result.map(|count| count > 0).or_cannot("wait for the peer"),
        }
    }
}
