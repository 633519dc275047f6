//! Operations on `ucp` and `uct`, and the buffers that they use.

pub(crate) mod payload;
mod post;
pub(crate) mod sockets;
pub(crate) mod timed;
pub(crate) mod traffic;
pub(crate) mod waiter;
