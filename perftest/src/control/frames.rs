//! Framing of messages on a stream: a 32-bit length, and then that many bytes of `postcard`.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::{Link, READ_SIZE};

const MAX_MESSAGE: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Frames(pub(super) Vec<u8>);

pub(crate) fn send(link: &Link, message: &impl Serialize) -> ucs::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("a vector has room");
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    link.write(&frame)
}

impl Frames {
    /// Reads once, and says whether the connection is still there.
    pub(crate) fn fill(&mut self, link: &Link) -> bool {
        link.read(&mut self.0, READ_SIZE).is_ok()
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
