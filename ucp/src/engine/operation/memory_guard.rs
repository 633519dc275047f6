//! Stopping short of the end of memory.
//!
//! A small allocation that fails aborts a Rust program. So as operations or unexpected messages pile
//! up, the engine asks the kernel now and then whether there is room for the next lot.
#![forbid(unsafe_code)]

use super::Engine;
use crate::Result;

/// The operations between two questions.
const OPERATIONS: usize = 4096;

/// Watches an amount that rises and falls.
#[derive(Default)]
pub(super) struct Headroom {
    /// The amount at the last question.
    mark: usize,
}

impl Headroom {
    /// Each time that `amount` has risen by `step`, fails unless `need` more bytes can be had.
    #[inline]
    pub(super) fn check(&mut self, amount: usize, step: usize, need: usize) -> ucs::Result<()> {
        if amount >= self.mark + step {
            ucs::Pages::new(need, None)?;
        } else if amount >= self.mark {
            return Ok(());
        }
        self.mark = amount;
        Ok(())
    }
}

impl Engine {
    /// Fails if there may be no memory for another operation.
    #[inline]
    pub(super) fn admit(&mut self) -> Result<()> {
        let count = self.operations.len();
        // The new ones, and the doubling of a queue or an index that has them all.
        let need = 1024 * OPERATIONS + 256 * count;
        let checked = self.headroom.check(count, OPERATIONS, need);
        Ok(checked
            .map_err(|error| error.context(format_args!("with {count} operations pending")))?)
    }
}
