//! Named tensors, exchanged step by step over any of [`ucp`]'s transports.
//!
//! A producer [offers](Exchange::offer) a [`Tensor`] under a step and a name, and a consumer
//! [requests](Exchange::request) it, in either order. The consumer need not know the shape. While
//! that stays the same, a transfer is one small message and one write into the result's buffer.
//!
//! ```
//! # fn main() -> ucp_tensor::Result<()> {
//! # let mut config = ucp::Config::default();
//! # config.set("NET_DEVICES", "lo");
//! # let context = ucp::Context::builder().config(config).build()?;
//! # #[cfg(any())]
//! let context = ucp::Context::new()?;
//! let exchange = ucp_tensor::Exchange::new(&context)?;
//! // Another process would send us its address, or listen for us to dial.
//! let peer = exchange.connect(exchange.worker().address())?;
//!
//! let weights = exchange.pool().tensor(&[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
//! let offer = exchange.offer(0, "weights", weights);
//!
//! let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
//! let tensor = exchange.request(&peer, 0, "weights").with_deadline(deadline).wait()?;
//! assert_eq!(tensor.shape(), [2, 2]);
//! assert_eq!(tensor.values::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! offer.wait()
//! # }
//! ```
//!
//! `docs/tensors.md` has the limits.
//!
//! # Values
//!
//! | Value | Made by | Read with |
//! |---|---|---|
//! | `bool`, integers of 8 to 64 bits, `f16`, `bf16`, `f32`, `f64`, complex numbers | The pool's `tensor`, `zeros`, `tensor_of_bytes` | `values`, `values_mut`, `bytes` |
//! | A scalar | `scalar` | `scalar` |
//! | An array, with the feature `ndarray` | `tensor_of_array` | `view`, `view_mut` |
//! | Anything that `serde` serializes | `serialize` | `deserialize` |
//! | Data on a GPU | `Tensor::on_gpu`, or the exchange's `request_on_gpu` for whatever was offered | `gpu_buffer` |
//! | A dead tensor, for a branch that was not taken | `Tensor::dead` | `is_dead` |
//! | An error in place of a tensor | The exchange's `offer_error` | `Error::Offered` |
//!
//! Data is in row-major order and the host's byte order, aligned to 64 bytes. Clones share a buffer and may go to any
//! thread. Writing to a shared one copies it first, so an offered tensor never changes.
//!
//! The pool registers memory in slabs as the need grows, and then reuses it, so a steady state registers nothing. `trim`
//! gives back the slabs that hold no tensor. On shared memory, a producer keeps such a slab mapped until it is sent the one
//! that replaces it, or the connection ends.
//!
//! On shared memory, a producer maps each new slab of a consumer's by asking that one's service thread. If the consumer is
//! stopped just then, the producer's progress waits for it once, for 100 ms.
//!
//! # The protocol
//!
//! It uses only `ucp`'s public API. Control messages are active messages with id 255: a version byte, and then the fields
//! as `postcard` writes them. The consumer numbers its requests, and that index is the value of the put's notice.
//!
//! ```text
//!    a hit                              a miss, or a changed type or shape
//! consumer          producer         consumer          producer
//!    |--- Request --->|                 |--- Request --->|
//!    |<== put, notice |                 |<-- Reshape ----|
//!                                       |--- Retry ----->|
//!                                       |<== put, notice |
//! ```
//!
//! | Message | To the | Holds |
//! |---|---|---|
//! | `Request` | Producer | The index, step and name. If metadata is cached, that and a buffer for it |
//! | `Reshape` | Consumer | The tensor's real type, shape and byte count. The offer keeps its tensor meanwhile |
//! | `Retry` | Producer | A buffer for that metadata |
//! | `Cancel` | Producer | The index. It is ignored if the final answer is on its way |
//! | `Checksum` | Consumer | A CRC-32, just before the put, if the consumer was built with `checksums(true)` |
//! | Put with a notice | Consumer | Final: the data |
//! | `Empty` | Consumer | Final: the metadata of a dead tensor, or of one with no bytes |
//! | `Failure` | Consumer | Final: an offered error, a duplicate, an aborted step, a refusal, or the confirmation of a `Cancel` |
//!
//! A buffer is named by a slab's slot and an offset. A slab's remote key goes to each producer once.
//!
//! A request ends with its first final answer, after which its producer writes nothing for it. So a buffer stays granted
//! until then, even if the request was cancelled, and a late put never lands in a reused buffer. If the connection ends
//! first, the peer may be alive and still writing: the buffer is never handed out again, and its memory goes back with its
//! slab, when that holds no tensor.
#![deny(unsafe_code)]

mod allocator;
#[cfg(feature = "ndarray")]
mod array;
mod completion;
mod connection;
mod consumer;
mod counters;
mod element;
mod error;
mod exchange;
#[cfg(any(test, fuzzing))]
mod fake_peer;
mod late;
mod metadata;
#[expect(unsafe_code)]
mod pool;
mod producer;
#[expect(unsafe_code)]
mod put;
mod state;
mod tensor;
mod transfer;
mod wire;

pub use half::{bf16, f16};
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use num_complex::Complex;

pub use crate::connection::Peer;
pub use crate::counters::{Counters, PoolUsage};
pub use crate::element::{Element, ElementType};
pub use crate::error::{Error, Result};
pub use crate::exchange::{Exchange, ExchangeBuilder};
#[cfg(fuzzing)]
pub use crate::fake_peer::fuzz::fuzz_messages;
pub use crate::pool::Pool;
pub use crate::tensor::Tensor;
pub use crate::transfer::Transfer;

/// The most bytes in a name.
pub const MAX_NAME: usize = 512;
/// The most dimensions in a shape.
pub const MAX_RANK: usize = 32;
/// The most requests from one consumer to one producer that have no final answer yet.
pub const MAX_REQUESTS: usize = 65_536;
/// The id of the exchange's active messages.
pub const MESSAGE_ID: u16 = 255;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/tensors.md")]
struct Manual;
