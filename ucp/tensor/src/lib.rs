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
//! `docs/tensors.md` has the protocol and the limits.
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
