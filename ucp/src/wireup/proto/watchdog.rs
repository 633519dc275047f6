//! The service thread's half of `UCX_WATCHDOG`: it asks the worker to look for stalls, and warns of
//! a worker that does not progress far enough to do so.

use std::sync::Arc;
use std::time::Duration;

use ucs::log_warn;

use crate::wireup::WireupEvent;
use crate::wireup::manager::{ConnectionManager, Timer};

/// The number of checks in the watchdog's time, so an operation is listed at most a quarter of it late.
const CHECKS: u32 = 4;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct State {
    /// The last event shares this reference until the worker has handled it.
    receipt: Arc<()>,
    /// The number of periods for which the worker has not handled that event.
    missed: u32,
}

pub(super) fn start(manager: &mut ConnectionManager) {
    let time = manager.settings().watchdog;
    if !time.is_zero() && time != Duration::MAX {
        manager.set_timer(Timer::Watchdog, (time / CHECKS).max(SHORTEST_PERIOD));
    }
}

pub(super) fn on_timer(manager: &mut ConnectionManager) {
    start(manager);
    let State { receipt, missed } = &mut manager.protocols.watchdog;
    if Arc::strong_count(receipt) == 1 {
        *missed = 0;
        return manager.mailbox.post(WireupEvent::Watchdog(Arc::clone(receipt)));
    }
    *missed = missed.saturating_add(1);
    if *missed == CHECKS && !manager.controls.is_empty() {
        let (id, peers) = (manager.local.address.worker_id(), manager.controls.len());
        log_warn!(
            "worker {id:016x} has not progressed for UCX_WATCHDOG={:?}; its peers ({peers}) \
             may be waiting for it",
            manager.settings().watchdog
        );
    }
}
