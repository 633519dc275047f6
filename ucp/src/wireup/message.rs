//! The messages of a control connection, and their framing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs::Result;
use ucs::fork::Fd;
use uct::Parcel;

use crate::Address;
use crate::sealed::{VERSION, check_version};
use crate::select::{InterfacePair, LanePlan};
use crate::tls::{MISMATCH, Session};

pub(super) const MAGIC: [u8; 4] = *b"UCRC";

/// The magic, the version, and the body's length.
pub(super) const HEADER: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    /// Opens a control connection. `from` is the caller's identity. In every message, `control` is an
    /// id for the connection, and `is_watched` asks that it end within `UCX_KEEPALIVE_INTERVAL` if a
    /// host falls silent. `age` is the time since the caller's program made its endpoint.
    Hello {
        to: Credentials,
        from: Vec<u8>,
        control: u64,
        is_watched: bool,
        age: Duration,
    },
    /// Answers a `Hello`, with the callee's identity and its id for the connection.
    Welcome {
        address: Vec<u8>,
        control: u64,
        is_watched: bool,
    },
    /// Opens the socket of a lane that ends at the callee's `interface`.
    LaneHello {
        to: Credentials,
        control: u64,
        interface: usize,
    },
    LaneWelcome,
    /// Proposes lanes, with a parcel for each. The plan is as the callee sees it. `heir` is the lane
    /// that takes over the handshake's TCP socket. An offer and its answer end with one more parcel,
    /// which on a Unix socket has the sender's liveness page.
    Offer {
        plan: LanePlan,
        heir: Option<usize>,
    },
    /// Answers an `Offer`, with a parcel for each lane and the reason if that could not be connected.
    Answer {
        refusals: Vec<Option<String>>,
    },
    /// Says that the caller has connected every lane, and whether it is closing the socket.
    Ready {
        detaches: bool,
    },
    /// Says that the callee can dial the caller, so that neither needs the socket any longer.
    Detach,
    /// Says that the socket's first message was not awaited any longer, or came too early. The peer
    /// should dial again.
    Busy,
    /// Says why a connection will not be used. The socket is closed next.
    Refusal {
        reason: String,
    },
    /// Concerns the established connection that the receiver calls `control`, to the worker `from`.
    Request {
        to: Credentials,
        from: u64,
        control: u64,
        request: Request,
    },
    /// Answers a `Request` with a status code, and brings any key as a parcel.
    Reply {
        status: i32,
    },
    /// Answers a `Request` for a connection, or a worker, that is not there.
    Gone,
    /// Asks a listener's program for a connection. `from` is the client's identity.
    Connect {
        from: Vec<u8>,
        client_id: Option<u64>,
        control: u64,
        is_watched: bool,
    },
    /// Answers a `Connect`, with the identity of the worker that accepts, and its id for the connection.
    Accepted {
        address: Vec<u8>,
        control: u64,
        is_watched: bool,
    },
    /// Answers a `Connect` that the program has refused.
    Rejection {
        reason: String,
    },
    /// Opens the Unix socket that is to carry an accepted client's control connection.
    MoveToUnix {
        to: Credentials,
        control: u64,
    },
    Inspect,
    /// Answers an `Inspect`, with a file that holds the counters.
    Inspected,
    /// Concerns the lanes of the established connection that the receiver calls `control`. It is answered
    /// by `LaneWelcome`, or for an adapter's trial by `Tried`.
    Rewire {
        to: Credentials,
        from: u64,
        control: u64,
        errand: Errand,
    },
    /// Has the answer of the receiver's adapter to a trial's offer.
    Tried {
        answer: Vec<u8>,
    },
    /// The next part of the sender's [replay](crate::journal).
    Replay {
        bytes: Vec<u8>,
        is_last: bool,
    },
    /// Answers a `Replay`. After the last, the receiver may send on the new lanes.
    ReplayTaken,
}

/// What a [`Message::Rewire`] is for. Its pairs are as the receiver sees them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Errand {
    /// New lanes are to be negotiated on this socket. They need not scale if the connection `is_bulk`.
    Replace { broken: Vec<InterfacePair>, is_bulk: bool },
    /// Tries whether a path carries packets.
    Try { pair: InterfacePair, offer: Option<TrialOffer> },
}

/// The address of an interface that was opened for a trial, and its offer.
pub(super) type TrialOffer = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Request {
    /// Asks for the key of one of the receiver's resources to a region.
    Key { region: u64, resource: usize },
    /// Asks for the handles of GPU memory that the receiver's process has exported.
    Export(uct_cuda::Request),
    /// Asks whether the process runs, and still has the connection.
    Ping,
    /// Says that the sender has ended the connection.
    Hangup,
}

/// Shows that the caller holds the callee's address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Credentials {
    pub worker: u64,
    pub token: [u64; 2],
}

impl Credentials {
    pub(super) fn of(address: &Address) -> Self {
        Self { worker: address.identity().worker, token: address.identity().token }
    }
}

/// A message with the transports' parcels that go with it.
#[derive(Debug)]
pub(super) struct Frame {
    pub message: Message,
    pub parcels: Vec<Parcel>,
}

impl From<Message> for Frame {
    fn from(message: Message) -> Self {
        Self { message, parcels: Vec::new() }
    }
}

impl Frame {
    /// The bytes, and the descriptors to send with the first of them.
    pub(super) fn encode(self) -> Result<(Vec<u8>, Vec<Fd>)> {
        let labels = self.parcels.iter().map(|parcel| (&parcel.bytes, parcel.descriptors.len()));
        let body = postcard::to_stdvec(&(&self.message, labels.collect::<Vec<_>>()))
            .expect("plain data always serializes");
        let length = u16::try_from(body.len())
            .map_err(|_| ucs::error!(ExceedsLimit, "a handshake of {} bytes", body.len()))?;
        let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &length.to_le_bytes(), &body].concat();
        Ok((bytes, self.parcels.into_iter().flat_map(|parcel| parcel.descriptors).collect()))
    }

    /// The length of the body that follows `header`.
    pub(super) fn body_length([magic @ .., v0, v1, l0, l1]: [u8; HEADER]) -> Result<usize> {
        if Session::is_start(&magic) {
            return Err(encryption_differs());
        }
        if magic != MAGIC {
            return Err(foreign());
        }
        check_version(u16::from_le_bytes([v0, v1]))
            .map_err(|text| ucs::error!(Rejected, "{text}"))?;
        Ok(u16::from_le_bytes([l0, l1]).into())
    }

    pub(super) fn decode(body: &[u8], descriptors: Vec<Fd>) -> Result<Self> {
        let (message, labels): (_, Vec<(Vec<u8>, usize)>) = postcard::from_bytes(body)
            .map_err(|error| ucs::error!(Rejected, "malformed control message ({error})"))?;
        let mut descriptors = descriptors.into_iter();
        let parcels = labels.into_iter().map(|(bytes, count)| Parcel {
            bytes,
            descriptors: descriptors.by_ref().take(count).collect(),
        });
        Ok(Self { message, parcels: parcels.collect() })
    }
}

impl Message {
    /// The error for a message that is not the one that was due.
    pub(super) fn into_error(self) -> ucs::Error {
        match self {
            Self::Refusal { reason } => ucs::error!(Rejected, "it refused: {}", printable(&reason)),
            _ => ucs::error!(Rejected, "it broke the order of the handshake"),
        }
    }
}

pub(super) fn foreign() -> ucs::Error {
    ucs::error!(Rejected, "what is there does not speak the ucx-rs protocol")
}

pub(super) fn encryption_differs() -> ucs::Error {
    ucs::error!(Rejected, "{MISMATCH}")
}

/// A peer's text, made safe for an error message.
pub(super) fn printable(text: &str) -> String {
    text.chars().take(1000).map(|c| if c.is_control() { '?' } else { c }).collect()
}
