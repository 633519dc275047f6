//! Frames, with their descriptors, over a non-blocking socket.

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

use super::message::{Frame, HEADER, Message};

/// The most descriptors that go with one frame.
const MAX_DESCRIPTORS: usize = 32;

/// A peer that lets this many frames pile up is sending requests without reading the answers.
const MAX_BACKLOG: usize = 64;

pub(super) struct Channel {
    pub socket: Fd,
    /// The frame that is arriving.
    input: Vec<u8>,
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
            input: Vec::new(),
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
        let (bytes, descriptors) = frame.into().encode()?;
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
            let wanted = match self.input.first_chunk() {
                Some(&header) => HEADER + Frame::body_length(header)?,
                None => HEADER,
            };
            if self.input.len() == wanted {
                let (input, descriptors) =
                    (mem::take(&mut self.input), mem::take(&mut self.descriptors));
                let frame = Frame::decode(&input[HEADER..], descriptors)?;
                return match (mem::take(&mut self.lacks_descriptors), &frame.message) {
                    (false, _) => Ok(Some(frame)),
                    // The connection outlives a key whose descriptor was dropped.
                    (true, Message::Reply { .. }) => {
                        Ok(Some(Message::Reply { status: too_many().status().code() }.into()))
                    }
                    (true, _) => Err(too_many()),
                };
            }
            if !self.read(wanted - self.input.len())? {
                return Ok(None);
            }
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
