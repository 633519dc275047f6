//! Refusing work before the process runs out of memory.
//!
//! A small allocation that fails aborts a Rust program. So as operations or unexpected messages pile
//! up, the engine asks the kernel at intervals whether there is memory for the next batch.
#![forbid(unsafe_code)]

/// Watches an amount that rises and falls.
#[derive(Default)]
pub(crate) struct MemoryGuard {
    /// The amount when the kernel was last asked, or its lowest value since.
    mark: usize,
}

impl MemoryGuard {
    /// Each time that `amount` has risen by `step`, fails unless `need` more bytes can be mapped.
    #[inline]
    pub(crate) fn check(&mut self, amount: usize, step: usize, need: usize) -> ucs::Result<()> {
        if amount >= self.mark + step {
            ucs::Pages::new(need, None)?;
        } else if amount >= self.mark {
            return Ok(());
        }
        self.mark = amount;
        Ok(())
    }
}
