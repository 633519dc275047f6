//! Tagged messages, active messages, streams and remote memory, over whichever transports reach
//! the peer.
//!
//! A [`Context`] opens the transports and owns memory. A [`Worker`] is one thread's share of them,
//! and makes things happen when it [progresses](Worker::progress). An [`Endpoint`] leads to another
//! worker: one whose [`Address`] the program has passed along in its own way, or one that has a
//! [`Listener`]. How threads may share them is their [`mode`].
//!
//! ```
//! # fn main() -> ucp::Result<()> {
//! # let mut config = ucp::Config::default();
//! # config.set("NET_DEVICES", "lo");
//! # let context = ucp::Context::builder().config(config).build()?;
//! # #[cfg(any())]
//! let context = ucp::Context::new()?;
//! let worker = context.worker()?;
//! let endpoint = worker.connect(worker.address())?;
//!
//! let receive = worker.tag_receive(vec![0; 64], 7);
//! endpoint.tag_send(b"hello", 7).wait()?;
//! let message = receive.wait()?;
//! assert_eq!(&message.buffer[..message.info.length], b"hello");
//!
//! endpoint.close().wait()?;
//! # Ok(())
//! # }
//! ```
//!
//! # The forms of an operation
//!
//! A future that borrowed its buffer would not be sound, since safe code may forget it. So:
//!
//! | Form | Buffer | Contract |
//! |---|---|---|
//! | `tag_send` | owned | Posted at the call. Its [`Request`] gives the buffer back. |
//! | `try_tag_send` | borrowed | Copies now, or does nothing. |
//! | `tag_send_blocking` | borrowed | Returns once the transport has let go of the buffer. |
//! | [`raw::tag_send`] | pointer | Unsafe, with callbacks. The base of the others. |

#[cfg(feature = "tokio")]
pub mod call;
pub mod counters;
pub mod mode;
pub mod raw;
pub mod report;
#[doc(hidden)]
pub mod tls;
#[cfg(feature = "tokio")]
pub mod tokio;

mod active_message;
mod address;
mod atomic;
mod buffer;
mod builtin;
mod context;
mod datatype;
mod discovery;
mod endpoint;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod gpu;
mod held;
mod journal;
#[cfg(test)]
mod layers;
mod listener;
mod memory;
mod notice;
mod pending;
#[cfg(test)]
mod recorder;
mod request;
mod sealed;
mod select;
mod settings;
mod tag;
mod topology;
mod wireup;
mod worker;

pub use bytes::{Bytes, BytesMut};
pub use ucs::Status;
pub use ucs::config::Config;
pub use uct::{self, Access};

pub use crate::active_message::ActiveMessage;
pub use crate::address::Address;
pub use crate::atomic::{AtomicOperation, Word};
pub use crate::buffer::{Buffer, BufferMut, Elements};
pub use crate::context::{Context, ContextBuilder, Features};
pub use crate::datatype::{Datatype, DatatypeMut, Gathered, Pack, Packed, Unpack};
pub use crate::discovery::settings;
pub use crate::endpoint::{Block, Endpoint, Grant};
pub use crate::error::{Error, Result};
pub use crate::gpu::{GpuBuffer, GpuRegion};
pub use crate::held::HeldMessage;
pub use crate::listener::{ConnectionRequest, Listener};
pub use crate::memory::{Region, RegionSlice, RemoteKey};
pub use crate::notice::Notice;
pub use crate::pending::{Awaited, Pending};
pub use crate::request::{Completed, Failure, Request};
pub use crate::tag::{TagFilter, TagInfo};
pub use crate::worker::{Alarm, Timer, Trigger, Worker, WorkerBuilder};

#[cfg(fuzzing)]
pub use crate::{
    engine::fuzz::fuzz_frames,
    fuzz::{
        address::fuzz_address, keys::fuzz_keys, parcels::fuzz_parcels, settings::fuzz_settings,
    },
    wireup::fuzz::fuzz_wireup,
};
