//! Spinning until something happens, without outliving the peer or starving it.

use std::thread;
use std::time::Duration;

use ucp::Result;

use crate::control::{Control, Message};
use crate::link::Link;

/// Spins between two pauses. A healthy wait is over long before, so it makes no system call.
const SPINS: u32 = 4096;

/// The same when both sides have one CPU between them, and the peer cannot answer until we pause.
const SPINS_ON_A_SHARED_CPU: u32 = 4;

pub(crate) struct Waiter<'a> {
    pub control: &'a mut Control,
    spins: u32,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(control: &'a mut Control, shares_cpu: bool) -> Self {
        Self { control, spins: if shares_cpu { SPINS_ON_A_SHARED_CPU } else { SPINS } }
    }

    /// Progresses `link` until `condition` holds.
    #[inline(always)]
    pub(crate) fn until<L: Link>(
        &mut self,
        link: &mut L,
        mut condition: impl FnMut(&L) -> bool,
    ) -> Result<()> {
        self.retry(link, |link| Ok(condition(link)))
    }

    /// Progresses `link` until `attempt` says that it has succeeded.
    #[inline(always)]
    pub(crate) fn retry<L: Link>(
        &mut self,
        link: &mut L,
        mut attempt: impl FnMut(&mut L) -> Result<bool>,
    ) -> Result<()> {
        let mut spins = 0;
        while !attempt(link)? {
            if spins == self.spins {
                self.pause(link)?;
                spins = 0;
            }
            link.progress()?;

            spins += 1;
        }
        Ok(())
    }

    /// Progresses `link` until the peer sends a control message.
    pub(crate) fn message(&mut self, link: &mut impl Link) -> Result<Message> {
        loop {
            if let Some(message) = self.control.take(Duration::ZERO)? {
                return Ok(message);
            }
            thread::yield_now();
            // All of an emulated put or get test is served from here.
            (0..self.spins).try_for_each(|_| link.progress())?;
        }
    }

    #[cold]
    fn pause(&mut self, link: &impl Link) -> Result<()> {
        self.control.watch()?;
        link.health()?;
        thread::yield_now();
        Ok(())
    }
}
