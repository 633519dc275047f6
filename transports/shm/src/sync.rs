//! The atomics of the rings and the doorbell. `cargo xtask loom-test` builds with `sync/loom.rs` in
//! place of this file.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence, fence};
