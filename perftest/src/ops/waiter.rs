//! Spinning or sleeping until something happens, without outliving the peer or starving it.

use std::thread;
use std::time::Duration;

use ucp::Result;

use crate::control::{Control, Message};
use crate::ops::timed::{Carrier, Link};
use crate::options::parameters::Manner;

/// Spins between two pauses. A healthy wait is over long before, so it makes no system call.
const SPINS: u32 = 4096;

/// The same when threads outnumber their CPUs, and the peer may not answer until we pause.
const SPINS_IN_A_CROWD: u32 = 4;

pub(crate) struct Waiter<'a> {
    pub control: &'a mut Control,
    spins: u32,
    manner: Manner,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(control: &'a mut Control, is_crowded: bool, manner: Manner) -> Self {
        Self { control, spins: if is_crowded { SPINS_IN_A_CROWD } else { SPINS }, manner }
    }

    /// Progresses `link` until `condition` holds.
    #[inline(always)]
    pub(crate) fn until<L: Link>(
        &mut self,
        link: &mut L,
        mut condition: impl FnMut(&L) -> bool,
    ) -> Result<()> {
        self.retry(
            link,
            #[inline(always)]
            |link| Ok(condition(link)),
        )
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
            if !L::PLAIN && self.manner == Manner::Sleeping && spins > 0 {
                self.sleep(link)?;
                spins = 0;
            } else if spins == self.spins {
                self.pause(link)?;
                spins = 0;
            }
            link.progress()?;

            spins += 1;
        }
        Ok(())
    }

    /// Waits for one of the peer's messages.
    #[inline(always)]
    pub(crate) fn arrival<L: Link>(&mut self, link: &mut L, number: u64) -> Result<()> {
        if L::PLAIN || self.manner != Manner::Unattended {
            return self.until(
                link,
                #[inline(always)]
                |link| link.has_arrived(number),
            );
        }
        while !(0..self.spins).any(|_| link.has_arrived(number)) {
            self.pause(link)?;
        }
        Ok(())
    }

    /// Serves the peer's one-sided operations until it sends a control message.
    pub(crate) fn message(&mut self, link: &mut impl Link) -> Result<Message> {
        loop {
            if let Some(message) = self.control.take(Duration::ZERO)? {
                return Ok(message);
            }
            match self.manner {
                Manner::Polling => {
                    thread::yield_now();
                    (0..self.spins).try_for_each(|_| link.progress())?;
                }
                Manner::Sleeping => {
                    link.progress()?;
                    self.sleep(link)?;
                }
                Manner::Unattended => drop(self.control.sleep(None)?),
            }
        }
    }

    #[cold]
    fn pause(&mut self, link: &impl Link) -> Result<()> {
        self.control.watch()?;
        link.health()?;
        thread::yield_now();
        Ok(())
    }

    fn sleep(&mut self, link: &impl Link) -> Result<()> {
        link.health()?;
        if let Some(descriptor) = link.carrier().arm()?
            && self.control.sleep(Some(descriptor))?
        {
            self.control.watch()?;
        }
        Ok(())
    }
}
