//! Services shared by the layers of ucx-rs: errors, settings, logging, a clock, pools, and the
//! events and service thread that do the work in the background.
//!
//! A transport plugin links its own copy of this crate, with its own statics. It reaches the
//! host's log through [`logging::forward_to`] and the host's settings through a
//! [`config::Source`].

pub mod autotuner;
pub mod clock;
pub mod config;
mod error;
pub mod event;
pub mod fork;
mod huge_pages;
pub mod logging;
pub mod mpool;
mod pages;
pub mod prefetch;
pub mod ptr_map;
mod suggest;
mod system;
mod text;
mod thread;
mod trust;

pub use error::{Error, OsContext, Result, Status};
#[doc(hidden)]
pub use huge_pages::HugePages;
pub use pages::Pages;
#[doc(hidden)]
pub use suggest::suggest;
#[doc(hidden)]
pub use system::{host_name, library_folder, peer_uid, random_u64};
#[doc(hidden)]
pub use text::read_text;
#[doc(hidden)]
pub use trust::trusted_path;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(fuzzing)]
pub use crate::config::fuzz::{fuzz_file, fuzz_values};

/// Locks `mutex` and ignores poisoning. This crate locks in fork handlers and in forked children,
/// where `parking_lot` could deadlock on its process-wide table of waiting threads.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a new thread that takes no signals, and that nobody joins.
#[doc(hidden)]
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    thread::Thread::spawn(work).map(drop)
}

/// Runs the program's `code` where a panic must not unwind, and says whether it returned.
#[doc(hidden)]
pub fn catch_panic(code: impl FnOnce()) -> bool {
    // Dropping the payload could panic again.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(code)).map_err(std::mem::forget).is_ok()
}
