//! The service thread's half of `UCX_WATCHDOG`: it has the worker look for stalls, and notices a
//! worker that does not come to that.

use std::sync::Arc;
use std::time::Duration;

use ucs::log_warn;

use super::Mail;
use super::switchboard::{Switchboard, Timer};

/// So an operation is listed at most a quarter of the time late.
const LOOKS: u32 = 4;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Watchdog {
    /// The last letter holds this too, until it has been read.
    receipt: Arc<()>,
    /// The periods for which it has not been.
    missed: u32,
}

impl Switchboard {
    pub(super) fn wind_watchdog(&mut self) {
        let time = self.local.context.0.settings.watchdog;
        if !time.is_zero() && time != Duration::MAX {
            self.set_timer(Timer::Watchdog, (time / LOOKS).max(SHORTEST_PERIOD));
        }
    }

    pub(super) fn on_watchdog_timer(&mut self) {
        self.wind_watchdog();
        let Watchdog { receipt, missed } = &mut self.watchdog;
        if Arc::strong_count(receipt) == 1 {
            *missed = 0;
            return self.mailbox.post(Mail::Watchdog { receipt: Arc::clone(receipt) });
        }
        *missed = missed.saturating_add(1);
        if *missed == LOOKS && !self.links.is_empty() {
            let (id, peers) = (self.local.address.worker_id(), self.links.len());
            log_warn!(
                "worker {id:016x} has not progressed for UCX_WATCHDOG={:?}; its peers ({peers}) \
                 may be waiting for it",
                self.local.context.0.settings.watchdog
            );
        }
    }
}
