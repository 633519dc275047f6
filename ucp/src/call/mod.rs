//! Calls on tokio: a request and its reply, with a deadline, cancellation and back-pressure.
//!
//! ```
//! use std::time::Duration;
//!
//! use ucp::call::{Client, Server};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let mut config = ucp::Config::default();
//! # config.set("NET_DEVICES", "lo");
//! # let builder = ucp::Context::builder().config(config);
//! # #[cfg(any())]
//! let builder = ucp::Context::builder();
//! let context = builder.features(ucp::Features::all()).build()?;
//! let server = Server::bind(&context, "127.0.0.1:0".parse()?)?;
//! let address = server.local_address();
//! tokio::spawn(async move {
//!     let mut calls = server.accept().await?;
//!     while let Some(mut call) = calls.next().await {
//!         let body = call.body().await?;
//!         call.reply(body.to_ascii_uppercase());
//!     }
//!     Ok::<_, ucp::Error>(())
//! });
//!
//! let client = Client::connect(&context, address).await?;
//! assert_eq!(client.call(1, "hello", Duration::from_secs(30)).await?, "HELLO");
//! # Ok(())
//! # }
//! ```
//!
//! A server and a client each have a worker of their own, and spawn its driver. The context needs the
//! features `AM` and `WAKEUP`.
//!
//! # The protocol
//!
//! It uses only the public API. Each message is an active message whose header has its kind, the call's
//! number and the method. A call is open until the server has answered it, which it does for a cancelled
//! one too. A client has at most [`MAX_OPEN`] calls open, and further ones wait.
//!
//! The small bodies of open calls go with their headers, up to 512 KiB in all. Any other body is
//! [offered](Endpoint::am_offer). So the server never has to pause a client, which would hold back the
//! cancellations too.
#![forbid(unsafe_code)]

mod body;
mod client;
mod server;

use bytes::Bytes;

use self::body::Body;
pub use self::client::Client;
pub use self::server::{Call, Calls, Server};
use crate::mode::Multi;
use crate::{ActiveMessage, Context, Endpoint, Request, Worker};

/// The calls that one connection may have open.
pub const MAX_OPEN: usize = 256;

/// The longest body of a call or a reply.
pub const MAX_BODY: usize = 1 << 30;

const MESSAGE_ID: u16 = 254;

/// The longest body that goes with its header, and the most that a client's open calls send that way.
const MAX_EAGER: usize = 64 << 10;
const EAGER_WINDOW: usize = 512 << 10;

/// Why a call has no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server has [failed](Call::fail) the call with this text, or has dropped it.
    #[error("the server failed the call: {0}")]
    Failed(String),
    /// The deadline has passed, the connection has ended, or a body is too long.
    #[error(transparent)]
    Transport(#[from] crate::Error),
}

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
enum Header {
    Call {
        number: u64,
        method: u32,
    },
    Cancel {
        number: u64,
    },
    Reply {
        number: u64,
    },
    /// The data is the reason, as text.
    Failure {
        number: u64,
    },
}

impl Header {
    fn send(self, endpoint: &Endpoint<Multi>, body: Bytes) -> Request<Bytes, (), Multi> {
        endpoint.am_send(MESSAGE_ID, self.encode(&mut [0; 16]), body)
    }

    fn offer(self, endpoint: &Endpoint<Multi>, body: Bytes) -> Request<Bytes, (), Multi> {
        endpoint.am_offer(MESSAGE_ID, self.encode(&mut [0; 16]), body)
    }

    fn encode(self, room: &mut [u8; 16]) -> &[u8] {
        postcard::to_slice(&self, room).expect("the longest header has 16 bytes")
    }

    fn of(message: &ActiveMessage<'_, Multi>) -> Option<Self> {
        postcard::from_bytes(message.header()).ok()
    }
}

/// A worker whose driver runs on the present runtime, and gives each message to `handler`.
fn start_worker(
    context: &Context,
    handler: impl FnMut(ActiveMessage<'_, Multi>) + Send + 'static,
) -> crate::Result<Worker<Multi>> {
    let runtime = tokio::runtime::Handle::try_current()
        .map_err(|_| ucs::error!(Unsupported, "calls need a tokio runtime, and none is running"))?;
    let worker = context.worker_builder().multi()?;
    worker.on_active_message(MESSAGE_ID, handler)?;
    runtime.spawn(crate::tokio::drive(&worker)?);
    Ok(worker)
}

/// Ends the connection of a peer that has broken the protocol.
fn expel(peer: Endpoint<Multi>) {
    ucs::log_warn!("closing endpoint {}, which breaks the protocol of calls", peer.id());
    peer.abort();
}

fn check_length(length: usize) -> crate::Result<()> {
    match length {
        ..=MAX_BODY => Ok(()),
        _ => Err(ucs::error!(
            ExceedsLimit,
            "a body of {length} bytes is above the limit of {MAX_BODY}"
        )
        .into()),
    }
}
