//! The control messages: a version byte, and then a [`Message`] as `postcard` writes it.
//!
//! A request ends with its first final answer: a put's notice, [`Message::Empty`] or
//! [`Message::Failure`]. A producer writes nothing for a request after that, nor between a
//! [`Message::Reshape`] and its [`Message::Retry`].

use serde::{Deserialize, Serialize};

use crate::metadata::Metadata;
use crate::{Error, Result};

const VERSION: u8 = 1;

/// The longest message, which has room for the longest key that `ucp` packs.
const MAX_MESSAGE: usize = 128 << 10;

/// The most bytes of an error's text that are sent.
const MAX_TEXT: usize = 4096;

/// The consumer's number for a request, and the value of its put's notice.
pub(crate) type Index = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message<'a> {
    /// The consumer requests a tensor, with a buffer if the metadata is cached.
    Request {
        index: Index,
        step: u64,
        name: &'a str,
        wants_checksum: bool,
        target: Option<Target<'a>>,
    },
    /// The consumer answers `Reshape` with a buffer for the new metadata.
    Retry { index: Index, target: Target<'a> },
    /// The consumer cancels. The producer ignores this if it has sent the final answer.
    Cancel { index: Index },
    /// The producer's tensor does not match the request's buffer.
    Reshape { index: Index, metadata: Metadata },
    /// The producer sends this just before the put.
    Checksum { index: Index, value: u32 },
    /// The producer's tensor has no bytes, so there will be no put.
    Empty { index: Index, metadata: Metadata },
    /// The producer ends the request with an error.
    Failure { index: Index, reason: Reason<'a> },
}

/// A buffer of the consumer's, and the tensor that it is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Target<'a> {
    pub metadata: Metadata,
    pub slot: u16,
    /// The key of the slab in that slot, the first time that this producer needs it.
    pub key: Option<&'a [u8]>,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reason<'a> {
    /// The confirmation of a [`Message::Cancel`].
    Cancelled,
    Aborted,
    Duplicate {
        name: &'a str,
    },
    Offered {
        code: u32,
        text: &'a str,
    },
    Refused {
        text: &'a str,
    },
}

impl<'a> Message<'a> {
    /// Encodes the message into `bytes`, replacing their contents.
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        bytes.push(VERSION);
        postcard::to_io(self, bytes).expect("plain data always serializes");
    }

    /// Checks only the encoding. A wrong field is found later, and fails only its own transfer.
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self> {
        let problem = match bytes {
            _ if bytes.len() > MAX_MESSAGE => format!("a message of {} bytes", bytes.len()),
            [] => "an empty message".into(),
            [VERSION, body @ ..] => match postcard::take_from_bytes(body) {
                Ok((message, [])) => return Ok(message),
                Ok((_, rest)) => format!("{} bytes after the end of a message", rest.len()),
                Err(error) => format!("a malformed message ({error})"),
            },
            [version, ..] => {
                format!("its version is {version} and ours is {VERSION}; use one release")
            }
        };
        Err(Error::protocol(problem))
    }
}

impl Reason<'_> {
    pub(crate) fn to_error(&self, step: u64) -> Error {
        match *self {
            Self::Cancelled => Error::protocol("it confirmed a cancellation that was never sent"),
            Self::Aborted => Error::Aborted { step },
            Self::Duplicate { name } => Error::Duplicate { step, name: clip(name).into() },
            Self::Offered { code, text } => Error::Offered { code, message: clip(text).into() },
            Self::Refused { text } => Error::Refused(clip(text).into()),
        }
    }
}

pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}
