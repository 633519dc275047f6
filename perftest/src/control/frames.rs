//! Framing of messages on a stream: a 32-bit length, and then that many bytes of `postcard`.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

const MAX_MESSAGE: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Frames(pub(super) Vec<u8>);

pub(crate) fn send(mut socket: &Socket, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("a vector has room");
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    socket.write_all(&frame)
}

impl Frames {
    /// Reads once, and says whether the connection is still there.
    pub(crate) fn fill(&mut self, mut socket: &Socket) -> bool {
        let mut bytes = [0; 8192];
        match socket.read(&mut bytes) {
            Ok(0) => return false,
            Ok(count) => self.0.extend(&bytes[..count]),
            Err(error) => return error.kind() == ErrorKind::Interrupted,
        }
        true
    }

    /// Decodes the next whole message. An error is a phrase that says what the peer did wrong.
    pub(crate) fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, String> {
        let Some((&length, rest)) = self.0.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_MESSAGE {
            return Err(format!("sent a control message of {length} bytes"));
        }
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        let message = postcard::from_bytes(frame).or(Err("sent a damaged control message"))?;
        self.0.drain(..4 + length);
        Ok(Some(message))
    }
}
