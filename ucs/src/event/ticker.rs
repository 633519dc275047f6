//! A timer that a sleeper can wait on.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::fork::Fd;
use crate::{OsContext, Result};

/// A `timerfd`, which turns readable after a time. It ends a sleep that waits for something which
/// no descriptor signals.
#[derive(Debug)]
pub struct Ticker {
    timer: Fd,
    is_set: bool,
}

impl Ticker {
    /// Makes a ticker that is stopped.
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags);
        Ok(Self { timer: timer.or_cannot("create a timer")?.into(), is_set: false })
    }

    /// Starts the ticker, or stops it. Either also clears an earlier expiry.
    pub fn set(&mut self, time: Option<Duration>) -> Result<()> {
        if time.is_some() || self.is_set {
            let it_value = Timespec::try_from(time.unwrap_or_default()).unwrap_or_default();
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .or_cannot("set a timer")?;
        }
        self.is_set = time.is_some();
        Ok(())
    }
}

impl AsFd for Ticker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
