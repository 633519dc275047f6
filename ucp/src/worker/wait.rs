//! Waiting for an operation: spin, then yield, then sleep.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ucs::ptr_map::Key;

use super::Shared;
use crate::raw::{Options, Posted, Summary, Token};
use crate::{Error, Result};

/// Rounds between two looks at the clock.
const ROUNDS: u32 = 64;

/// After this long with nothing to do, the peer may be waiting for our processor.
const SPIN_TIME: Duration = Duration::from_micros(20);

/// After this long, a wake-up's few microseconds no longer matter.
const YIELD_TIME: Duration = Duration::from_millis(1);

impl Shared {
    /// Progresses until the operation has ended or the deadline has passed. From a handler it
    /// returns at once.
    pub(crate) fn wait(self: &Rc<Self>, key: Key, deadline: Option<Instant>) {
        let must_wait = || {
            self.engine().is_ok_and(|engine| !engine.has_finished(key) && !engine.is_progressing())
        };
        let (mut rounds, mut idle_since) = (ROUNDS, None);
        loop {
            for _ in 0..rounds {
                if !must_wait() {
                    return;
                }
                if self.progress() > 0 {
                    idle_since = None;
                }
            }
            let now = Instant::now();
            let left =
                deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            if left.is_zero() || !must_wait() {
                return;
            }
            let idle = now - *idle_since.get_or_insert(now);
            rounds = if idle < SPIN_TIME { ROUNDS } else { 1 };
            if idle >= YIELD_TIME {
                self.engine().into_iter().for_each(|mut engine| engine.sleep(left));
            } else if idle >= SPIN_TIME {
                std::thread::yield_now();
            }
        }
    }

    /// Posts an operation on a borrowed buffer, and returns, or unwinds, only once it has ended.
    #[inline]
    pub(crate) fn block(
        self: &Rc<Self>,
        deadline: Option<Instant>,
        post: impl FnOnce(Options) -> Result<Posted>,
    ) -> Result<Summary> {
        if self.engine()?.is_progressing() {
            return Err(Error::Reentered);
        }
        match post(Options::new().write_through())? {
            Posted::Done(summary) => Ok(summary),
            Posted::Pending(Token(key)) => self.block_on(key, deadline),
        }
    }

    fn block_on(self: &Rc<Self>, key: Key, deadline: Option<Instant>) -> Result<Summary> {
        let _guard = Borrowed(self, key);
        self.wait(key, deadline);
        if let Some(result) = self.engine()?.collect(key) {
            return result;
        }
        self.engine()?.cancel(key);
        self.wait(key, None);
        match self.engine()?.collect(key) {
            Some(Err(Error::Cancelled)) | None => Err(Error::DeadlinePassed),
            Some(result) => result,
        }
    }
}

/// Ends an operation by force if a handler's panic unwinds past the owner of its buffer.
struct Borrowed<'a>(&'a Shared, Key);

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.0.engine().into_iter().for_each(|mut engine| engine.force(self.1));
    }
}
