//! The two ends of a subflow, and how they confirm and check its operations.
//!
//! | Operation | Confirmed by | Checked by |
//! |---|---|---|
//! | Message, put with notice | The target's ack | The target, before its ack |
//! | Put, add | A flush | The target, on a signal after the flush; it sends an ack |
//! | Get, fetching atomic | Its own result | The initiator |
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering;

use ucp::Result;

use super::{Backend, Subflow};
use crate::options::Completion;

/// The end that starts operations. Each number here is a count of operations.
pub(crate) struct Initiator<'a> {
    subflow: &'a Subflow,
    posted: u64,
    /// The operations for which a flush has been started.
    flushed: u64,
    /// The operations that the target has been told to check.
    signalled: u64,
    complete: u64,
}

/// The end that receives and answers operations.
pub(crate) struct Target<'a> {
    subflow: &'a Subflow,
    taken: u64,
    answered: u64,
}

impl<'a> Initiator<'a> {
    pub(super) fn new(subflow: &'a Subflow) -> Self {
        Self { subflow, posted: 0, flushed: 0, signalled: 0, complete: 0 }
    }

    pub(crate) fn posted(&self) -> u64 {
        self.posted
    }

    /// The operations that were complete at the last [`Self::update_completions`].
    pub(crate) fn complete(&self) -> u64 {
        self.complete
    }

    /// Starts up to `count` operations, as the window and the transport allow. Returns how many.
    #[inline]
    pub(crate) fn start(&mut self, backend: &mut dyn Backend, count: u64) -> Result<u64> {
        let (first, spec) = (self.posted, &self.subflow.spec);
        let end = first.saturating_add(count).min(self.complete + spec.window);
        if end > first {
            self.posted = backend.post(self.subflow, first..end)?;
            self.flush(backend)?;
        }
        Ok(self.posted - first)
    }

    #[inline]
    pub(crate) fn update_completions(&mut self, backend: &mut dyn Backend) -> Result<()> {
        if self.complete == self.posted {
            return Ok(());
        }
        let (subflow, spec) = (self.subflow, &self.subflow.spec);
        self.flush(backend)?;
        let mut end = backend.oldest(subflow)?.unwrap_or(u64::MAX).min(self.flushed);
        if spec.checked
            && spec.needs_signal()
            && self.signalled < end
            && backend.signal(subflow, end)?
        {
            self.signalled = end;
        }
        if spec.has_acks() {
            end = end.min(subflow.signalled_count.get());
        } else if spec.completion == Completion::Echoed {
            end = take(subflow, backend, self.complete, end)?;
        } else if spec.checked {
            (self.complete..end).try_for_each(|number| subflow.check(number))?;
        }
        self.complete = end.max(self.complete);
        Ok(())
    }

    #[inline]
    fn flush(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let spec = &self.subflow.spec;
        let is_needed =
            spec.needs_signal() && (spec.checked || spec.completion != Completion::Local);
        if self.flushed < self.posted
            && (!is_needed || backend.flush(self.subflow, self.flushed)?)
        {
            self.flushed = self.posted;
        }
        Ok(())
    }
}

impl<'a> Target<'a> {
    /// Returns `None` if the subflow's operations need only progress from their target.
    pub(super) fn new(subflow: &'a Subflow) -> Option<Self> {
        let spec = &subflow.spec;
        let is_passive = spec.fetches() || spec.needs_signal() && !spec.checked;
        (!is_passive).then_some(Self { subflow, taken: 0, answered: 0 })
    }

    /// Takes and answers what has arrived, and says whether there was anything.
    #[inline]
    pub(crate) fn serve(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        let (subflow, spec, before) = (self.subflow, &self.subflow.spec, self.taken);
        // A sender that waits for no answer may be many windows ahead.
        loop {
            let limit = self.taken + spec.window;
            self.taken = take(subflow, backend, self.taken, limit)?;
            if self.taken < limit || spec.completion != Completion::Local {
                break;
            }
        }
        if self.answered < self.taken {
            if spec.completion == Completion::Echoed {
                self.answered = backend.post(subflow, self.answered..self.taken)?;
                backend.oldest(subflow)?;
            } else if !spec.has_acks() || backend.signal(subflow, self.taken)? {
                self.answered = self.taken;
            }
        }
        Ok(self.taken > before)
    }
}

/// Consumes the peer's operations that have arrived in `first..limit`, and returns the next number.
#[inline]
fn take(subflow: &Subflow, backend: &mut dyn Backend, first: u64, limit: u64) -> Result<u64> {
    let spec = &subflow.spec;
    let arrived = match spec.is_polled() {
        true => first + u64::from(subflow.last_byte(first).load(Ordering::Acquire) != 0),
        false if spec.needs_signal() => subflow.signalled_count.get(),
        false => backend.arrived(subflow, first + spec.window)?,
    };
    let end = arrived.min(limit).max(first);
    if spec.checked {
        (first..end).try_for_each(|number| subflow.check(number))?;
    } else if spec.is_polled() && end > first {
        subflow.last_byte(first).store(0, Ordering::Release);
    }
    Ok(end)
}
