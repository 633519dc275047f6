//! `libucp.so.0`: the C interface of UCX 1.22's protocol layer, as a thin shell over [`ucp`].
//!
//! `cargo xtask install` makes the header from this source, comments included. A line of a
//! function's comment that starts with "Difference:" also goes into `docs/compatibility.md`.
//!
//! # Safety
//!
//! Every function in this crate, exported or not, has the contract of the C interface. A pointer is
//! either null, which is checked, or valid as the interface describes. A structure's field is valid
//! if its bit is in the mask. A worker is used only as its thread mode allows.

#![expect(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "see above")]

pub mod api;

pub mod active_message;
pub mod compat;
pub mod config;
pub mod context;
pub mod datatype;
pub mod endpoint;
mod fast_path;
pub mod listener;
pub mod memory;
mod reply;
pub mod request;
pub mod rma;
mod sgl;
pub mod stream;
pub mod tag;
pub mod wakeup;
pub mod worker;

mod convert;
/// cbindgen:ignore
mod device;
mod entry;
mod gpu;
/// cbindgen:ignore
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod log_dispatch;
mod masked;
mod post;
mod request_param;
mod yama;
