//! Catching Ctrl-C, so that an interrupted run keeps its results.

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use ucs::{OsContext, Result, error};

use crate::base::console;

pub(crate) const TICK: Duration = Duration::from_millis(50);

/// The number of the signal that came, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on `SIGINT` and `SIGTERM` only make [`check`] fail.
pub(crate) fn catch() -> Result<()> {
    [SIGINT, SIGTERM].into_iter().try_for_each(|signal| {
        let caught =
            signal_hook::flag::register_usize(signal, Arc::clone(&SIGNAL), signal as usize);
        caught.map(drop).or_cannot("catch interrupts")
    })
}

pub(crate) fn check() -> Result<()> {
    match SIGNAL.load(Ordering::Relaxed) {
        0 => Ok(()),
        _ => Err(error!(Cancelled, "interrupted")),
    }
}

/// Prints any error, and returns the exit code. After a signal that is 128 plus its number.
pub(crate) fn exit_code(outcome: ucp::Result<()>) -> ExitCode {
    match (outcome.is_err(), SIGNAL.load(Ordering::Relaxed), console::exit_code(outcome)) {
        (true, signal @ 1.., _) => ExitCode::from(128 + signal as u8),
        (.., status) => status,
    }
}
