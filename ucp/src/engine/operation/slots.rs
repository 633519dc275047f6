//! A note for each operation, which outlasts the operation's work and does not make it larger.
#![forbid(unsafe_code)]

use crate::engine::OperationId;

/// A value for each slot of the pool of operations. It means something only to whoever has set it.
#[derive(Default)]
pub(crate) struct Slots<T>(Vec<T>);

impl<T: Copy + Default> Slots<T> {
    #[inline]
    pub(crate) fn set(&mut self, op: OperationId, value: T) {
        let index = op.index() as usize;
        if index >= self.0.len() {
            self.0.resize(index + 1, T::default());
        }
        self.0[index] = value;
    }

    pub(crate) fn get(&self, op: OperationId) -> T {
        self.0.get(op.index() as usize).copied().unwrap_or_default()
    }
}
