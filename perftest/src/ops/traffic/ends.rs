//! How a track's two ends agree that its operations are complete, and check them.
//!
//! | Operation | Confirmed by | Checked by |
//! |---|---|---|
//! | Message, put with notice | The target's receipt | The target, before its receipt |
//! | Put, add | A flush | The target, on a signal after the flush; it sends a receipt |
//! | Get, fetching atomic | Its own result | The initiator |
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering;

use ucp::Result;

use super::{Track, Wire};
use crate::options::traffic::Completion;

/// The end that starts operations. Each field is a count of them.
pub(crate) struct Initiator<'a> {
    track: &'a Track,
    posted: u64,
    /// Those that a flush has been started for.
    flushed: u64,
    /// Those that the target has been told to check.
    told: u64,
    complete: u64,
}

/// The end that answers them.
pub(crate) struct Target<'a> {
    track: &'a Track,
    taken: u64,
    answered: u64,
}

impl<'a> Initiator<'a> {
    pub(super) fn new(track: &'a Track) -> Self {
        Self { track, posted: 0, flushed: 0, told: 0, complete: 0 }
    }

    pub(crate) fn posted(&self) -> u64 {
        self.posted
    }

    /// As of the last [`Self::settle`].
    pub(crate) fn complete(&self) -> u64 {
        self.complete
    }

    /// Starts up to `count` operations, as the window and the wire allow, and returns how many.
    #[inline]
    pub(crate) fn start(&mut self, wire: &mut dyn Wire, count: u64) -> Result<u64> {
        let (first, spec) = (self.posted, &self.track.spec);
        let end = first.saturating_add(count).min(self.complete + spec.window);
        if end > first {
            self.posted = wire.post(self.track, first..end)?;
            self.flush(wire)?;
        }
        Ok(self.posted - first)
    }

    /// Finds out which operations are complete.
    #[inline]
    pub(crate) fn settle(&mut self, wire: &mut dyn Wire) -> Result<()> {
        if self.complete == self.posted {
            return Ok(());
        }
        let (track, spec) = (self.track, &self.track.spec);
        self.flush(wire)?;
        let mut end = wire.oldest(track)?.unwrap_or(u64::MAX).min(self.flushed);
        if spec.checked && spec.is_silent() && self.told < end && wire.signal(track, end)? {
            self.told = end;
        }
        if spec.has_receipts() {
            end = end.min(track.heard.get());
        } else if spec.completion == Completion::Echoed {
            end = take(track, wire, self.complete, end)?;
        } else if spec.checked {
            (self.complete..end).try_for_each(|number| track.check(number))?;
        }
        self.complete = end.max(self.complete);
        Ok(())
    }

    #[inline]
    fn flush(&mut self, wire: &mut dyn Wire) -> Result<()> {
        let spec = &self.track.spec;
        let is_needed = spec.is_silent() && (spec.checked || spec.completion != Completion::Local);
        if self.flushed < self.posted && (!is_needed || wire.flush(self.track, self.flushed)?) {
            self.flushed = self.posted;
        }
        Ok(())
    }
}

impl<'a> Target<'a> {
    /// `None` if the track's operations need nothing of it but progress.
    pub(super) fn new(track: &'a Track) -> Option<Self> {
        let spec = &track.spec;
        let is_passive = spec.fetches() || spec.is_silent() && !spec.checked;
        (!is_passive).then_some(Self { track, taken: 0, answered: 0 })
    }

    /// Takes and answers what has arrived, and says whether there was anything.
    #[inline]
    pub(crate) fn serve(&mut self, wire: &mut dyn Wire) -> Result<bool> {
        let (track, spec, before) = (self.track, &self.track.spec, self.taken);
        // A sender that waits for no answer may be many windows ahead.
        loop {
            let limit = self.taken + spec.window;
            self.taken = take(track, wire, self.taken, limit)?;
            if self.taken < limit || spec.completion != Completion::Local {
                break;
            }
        }
        if self.answered < self.taken {
            if spec.completion == Completion::Echoed {
                self.answered = wire.post(track, self.answered..self.taken)?;
                wire.oldest(track)?;
            } else if !spec.has_receipts() || wire.signal(track, self.taken)? {
                self.answered = self.taken;
            }
        }
        Ok(self.taken > before)
    }
}

/// Takes the other end's operations from `first`, but not `limit`, and returns the next number.
#[inline]
fn take(track: &Track, wire: &mut dyn Wire, first: u64, limit: u64) -> Result<u64> {
    let spec = &track.spec;
    let arrived = match spec.is_polled() {
        true => first + u64::from(track.last_byte(first).load(Ordering::Acquire) != 0),
        false if spec.is_silent() => track.heard.get(),
        false => wire.arrived(track, first + spec.window)?,
    };
    let end = arrived.min(limit).max(first);
    if spec.checked {
        (first..end).try_for_each(|number| track.check(number))?;
    } else if spec.is_polled() && end > first {
        track.last_byte(first).store(0, Ordering::Release);
    }
    Ok(end)
}
