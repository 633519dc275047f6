//! Saying once why GPU data takes a slower way than it could.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use ucs::log_warn;

#[derive(Clone, Copy)]
pub(crate) enum SlowPath {
    Export,
    Import,
    Adapter,
}

/// Warns of the first `reason` for each kind of slow path.
#[cold]
pub(crate) fn warn_once(path: SlowPath, reason: &dyn std::fmt::Display) {
    static HAS_WARNED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
    let problem = match path {
        SlowPath::Export => "peers on this host cannot map some of our GPU memory",
        SlowPath::Import => "we cannot map some GPU memory of a peer on this host",
        SlowPath::Adapter => "an adapter cannot reach some of our GPU memory",
    };
    if !HAS_WARNED[path as usize].swap(true, Ordering::Relaxed) {
        log_warn!("{problem}, so it is staged through the host's memory: {reason}");
    }
}
