//! Frames, with their descriptors, over a non-blocking socket.
//!
//! On a socket with TLS, each frame is in records of its own. A callee that turns a caller away before
//! their handshake is over has no keys to do that with, so only then `Busy` and `Refusal` go in clear.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use ucs::fork::Fd;
use ucs::{Error, Result};
use uct::transport::Records;

use super::message::{Frame, HEADER, MAGIC, Message, encryption_differs, foreign};
use crate::tls::{MISMATCH, Session};

/// A TLS record starts with its type, its version and its length.
const RECORD_HEADER: usize = 5;

/// The most descriptors that go with one frame.
const MAX_DESCRIPTORS: usize = 32;

/// A peer that lets this many frames pile up is sending requests without reading the answers.
const MAX_BACKLOG: usize = 64;

pub(crate) struct Channel {
    pub socket: Fd,
    pub session: Option<Session>,
    /// The frame, or the TLS record, that is arriving.
    input: Vec<u8>,
    /// The part of a frame that records have brought so far.
    decrypted: Vec<u8>,
    /// Whether records have brought a frame, or have failed. No frame goes in clear after that.
    is_past_clear: bool,
    descriptors: Vec<Fd>,
    /// Whether the kernel has dropped some of those, for want of room in our table.
    lacks_descriptors: bool,
    output: VecDeque<(Vec<u8>, Vec<Fd>)>,
    /// Whether the output waits because this user has too many descriptors in flight. The limit is
    /// `RLIMIT_NOFILE` for all of the user's processes together, and no event says when there is room.
    pub is_congested: bool,
}

impl Channel {
    pub(super) fn new(socket: Fd) -> Self {
        Self {
            socket,
            session: None,
            input: Vec::new(),
            decrypted: Vec::new(),
            is_past_clear: false,
            descriptors: Vec::new(),
            lacks_descriptors: false,
            output: VecDeque::new(),
            is_congested: false,
        }
    }

    /// Whether [`Self::flush`] has more to write.
    pub(super) fn has_backlog(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn send(&mut self, frame: impl Into<Frame>) -> Result<()> {
        let frame = frame.into();
        let may_be_clear =
            !self.is_past_clear && matches!(frame.message, Message::Busy | Message::Refusal { .. });
        let (bytes, descriptors) = frame.encode()?;
        if self.session.as_ref().is_some_and(|it| !(may_be_clear && it.is_handshaking())) {
            return self.seal(&bytes);
        }
        self.enqueue(bytes, descriptors)
    }

    /// Sends the records of `plain`, after those that the handshake has ready.
    fn seal(&mut self, plain: &[u8]) -> Result<()> {
        let mut records = Vec::new();
        if let Some(session) = &mut self.session {
            session.seal(plain, &mut |bytes| records.extend_from_slice(bytes))?;
        }
        if records.is_empty() { Ok(()) } else { self.enqueue(records, Vec::new()) }
    }

    fn enqueue(&mut self, bytes: Vec<u8>, descriptors: Vec<Fd>) -> Result<()> {
        if self.output.len() == MAX_BACKLOG || descriptors.len() > MAX_DESCRIPTORS {
            return Err(ucs::error!(ExceedsLimit, "too much is waiting on the control connection"));
        }
        self.output.push_back((bytes, descriptors));
        self.flush()
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.is_congested = false;
        while let Some((bytes, descriptors)) = self.output.front_mut() {
            let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !borrowed.is_empty() {
                ancillary.push(SendAncillaryMessage::ScmRights(&borrowed));
            }
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut ancillary, flags) {
                Ok(count) if count == bytes.len() => drop(self.output.pop_front()),
                Ok(count) => {
                    bytes.drain(..count);
                    descriptors.clear();
                }
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(Errno::TOOMANYREFS) => {
                    self.is_congested = true;
                    break;
                }
                Err(error) => return Err(broken(error)),
            }
        }
        Ok(())
    }

    /// The next frame, if all of it is here. Nothing past it is read, since a lane's socket is
    /// handed to its transport after the first frame.
    pub(super) fn receive(&mut self) -> Result<Option<Frame>> {
        loop {
            let is_record = self.session.is_some() && self.input.first() != Some(&MAGIC[0]);
            let wanted = match self.input[..] {
                _ if !is_record => frame_length(&self.input)?,
                [..=19 | 24.., ..] => return Err(foreign()),
                [_, _, _, high, low, ..] => {
                    RECORD_HEADER + usize::from(u16::from_be_bytes([high, low]))
                }
                _ => RECORD_HEADER,
            };
            if self.input.len() < wanted {
                if !self.read(wanted - self.input.len())? {
                    return Ok(None);
                }
            } else if !is_record {
                return self.take_frame().map(Some);
            } else if let Some(frame) = self.take_record()? {
                return Ok(Some(frame));
            }
        }
    }

    /// Decodes the whole frame that has come in clear.
    fn take_frame(&mut self) -> Result<Frame> {
        let (input, descriptors) = (mem::take(&mut self.input), mem::take(&mut self.descriptors));
        let frame = Frame::decode(&input[HEADER..], descriptors)?;
        let turns_away = match &frame.message {
            Message::Refusal { reason } => reason != MISMATCH,
            other => *other == Message::Busy,
        };
        if self.session.is_some() && (self.is_past_clear || !turns_away) {
            return Err(encryption_differs());
        }
        match (mem::take(&mut self.lacks_descriptors), &frame.message) {
            (false, _) => Ok(frame),
            // The connection outlives a key whose descriptor was dropped.
            (true, Message::Reply { .. }) => {
                Ok(Message::Reply { status: too_many().status().code() }.into())
            }
            (true, _) => Err(too_many()),
        }
    }

    /// Opens the whole record that has come, and returns the frame if it ends one.
    fn take_record(&mut self) -> Result<Option<Frame>> {
        let Some(session) = &mut self.session else { return Ok(None) };
        let opened = session.open(&mem::take(&mut self.input), &mut |it| self.decrypted.extend(it));
        // A peer that has closed may have said why, so a failed write does not end the reading.
        let _ = self.seal(&[]);
        opened.inspect_err(|_| self.is_past_clear = true)?;
        let wanted = frame_length(&self.decrypted)?;
        if self.decrypted.len() < wanted {
            return Ok(None);
        }
        self.is_past_clear = true;
        match mem::take(&mut self.decrypted) {
            bytes if bytes.len() == wanted => Frame::decode(&bytes[HEADER..], Vec::new()).map(Some),
            _ => Err(foreign()),
        }
    }

    /// Reads up to `most` bytes, and says whether there were any.
    fn read(&mut self, most: usize) -> Result<bool> {
        let mut bytes = [0; 2048];
        let bytes = &mut bytes[..most.min(2048)];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = match net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(bytes)],
            &mut ancillary,
            flags,
        ) {
            Ok(received) if received.bytes == 0 => return Err(broken(Errno::CONNRESET)),
            Ok(received) => received,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(error) => return Err(broken(error)),
        };
        self.input.extend(&bytes[..received.bytes]);
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors.map(Fd::from));
            }
        }
        self.lacks_descriptors |= received.flags.contains(ReturnFlags::CTRUNC);
        if self.descriptors.len() > MAX_DESCRIPTORS {
            return Err(too_many());
        }
        Ok(true)
    }
}

/// The length of the frame that starts with `bytes`, or of its header if that is not whole.
fn frame_length(bytes: &[u8]) -> Result<usize> {
    bytes.first_chunk().map_or(Ok(HEADER), |&header| Ok(HEADER + Frame::body_length(header)?))
}

pub(super) fn silent_host() -> Error {
    ucs::error!(EndpointTimeout, "its host was silent for UCX_KEEPALIVE_INTERVAL")
}

fn too_many() -> Error {
    Error::os("take in the peer's descriptors", Errno::MFILE)
}

fn broken(error: Errno) -> Error {
    match error {
        Errno::CONNRESET | Errno::PIPE => uct::transport::hung_up(),
        Errno::TIMEDOUT => silent_host(),
        _ => Error::os("use the control connection", error),
    }
}
