//! Waiting by spinning or sleeping, while checking that the peer is alive and can get a CPU.

use std::thread;
use std::time::Duration;

use ucp::Result;

use crate::control::{Control, Message};
use crate::ops::timed::{Completions, TimedOps};
use crate::options::WaitMode;

/// The polls between two yields. A normal wait ends much sooner, and so makes no system call.
const SPINS: u32 = 4096;

/// The polls between two yields when the peer may need this thread's CPU in order to answer.
const SPINS_IF_OVERSUBSCRIBED: u32 = 4;

pub(crate) struct Waiter<'a> {
    pub control: &'a mut Control,
    spins: u32,
    wait_mode: WaitMode,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(
        control: &'a mut Control,
        is_oversubscribed: bool,
        wait_mode: WaitMode,
    ) -> Self {
        Self {
            control,
            spins: if is_oversubscribed { SPINS_IF_OVERSUBSCRIBED } else { SPINS },
            wait_mode,
        }
    }

    #[inline(always)]
    pub(crate) fn until<L: TimedOps>(
        &mut self,
        ops: &mut L,
        mut condition: impl FnMut(&L) -> bool,
    ) -> Result<()> {
        self.retry(
            ops,
            #[inline(always)]
            |ops| Ok(condition(ops)),
        )
    }

    #[inline(always)]
    pub(crate) fn retry<L: TimedOps>(
        &mut self,
        ops: &mut L,
        mut attempt: impl FnMut(&mut L) -> Result<bool>,
    ) -> Result<()> {
        let mut spins = 0;
        while !attempt(ops)? {
            if !L::PLAIN && self.wait_mode == WaitMode::Sleeping && spins > 0 {
                self.sleep(ops)?;
                spins = 0;
            } else if spins == self.spins {
                self.pause(ops)?;
                spins = 0;
            }
            ops.progress()?;

            spins += 1;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn arrival<L: TimedOps>(&mut self, ops: &mut L, number: u64) -> Result<()> {
        if L::PLAIN || self.wait_mode != WaitMode::Unattended {
            return self.until(
                ops,
                #[inline(always)]
                |ops| ops.has_arrived(number),
            );
        }
        while !(0..self.spins).any(|_| ops.has_arrived(number)) {
            self.pause(ops)?;
        }
        Ok(())
    }

    /// Serves the peer's one-sided operations until it sends a control message.
    pub(crate) fn message(&mut self, ops: &mut impl TimedOps) -> Result<Message> {
        loop {
            if let Some(message) = self.control.take(Duration::ZERO)? {
                return Ok(message);
            }
            match self.wait_mode {
                WaitMode::Polling => {
                    thread::yield_now();
                    (0..self.spins).try_for_each(|_| ops.progress())?;
                }
                WaitMode::Sleeping => {
                    ops.progress()?;
                    self.sleep(ops)?;
                }
                WaitMode::Unattended => drop(self.control.sleep(None)?),
            }
        }
    }

    #[cold]
    fn pause(&mut self, ops: &impl TimedOps) -> Result<()> {
        self.control.watch()?;
        ops.health()?;
        thread::yield_now();
        Ok(())
    }

    fn sleep(&mut self, ops: &impl TimedOps) -> Result<()> {
        ops.health()?;
        if let Some(descriptor) = ops.completions().arm()?
            && self.control.sleep(Some(descriptor))?
        {
            self.control.watch()?;
        }
        Ok(())
    }
}
