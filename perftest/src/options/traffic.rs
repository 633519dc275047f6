//! What both ends of a subflow agree on, and the payloads that follow from that.

use serde::{Deserialize, Serialize};
use ucs::{Result, error};
use uct::{Atomic, AtomicOperation, Width};

use crate::base::{Operation, Update};

pub(crate) const MAX_WINDOW: u64 = 1 << 16;
/// A subflow's index is the id of its active messages, and the last id is for signals.
pub(crate) const MAX_SUBFLOWS: usize = u16::MAX as usize;

/// One kind of operation on a flow.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub operation: Operation,
    pub size: usize,
    /// The most operations that are incomplete at once.
    pub window: u64,
    /// How many operations go to the transport as one.
    pub batch: u64,
    pub completion: Completion,
    pub checked: bool,
    /// The number of different payloads, which are written before the run and never change.
    pub library: u64,
    /// Whether operations draw their payloads at random, or take them in turn.
    pub draws: bool,
    pub seed: u64,
    /// The payload or atomic operation that is made wrong, to show that the check sees it.
    pub corrupt: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Completion {
    /// The operation's buffer can be reused.
    Local,
    /// The operation has taken effect at the peer, and the initiator knows that.
    Confirmed,
    /// The peer's reply, an operation of the same kind, has arrived.
    Echoed,
}

impl Spec {
    /// Refuses what cannot run. A server gets its `Spec` from the network, so nothing is assumed.
    pub(crate) fn validate(&self) -> Result<()> {
        let fits = match self.operation {
            Operation::Atomic(_) => matches!(self.size, 4 | 8),
            Operation::Stream => self.size > 0,
            _ => self.size > 0 || !self.is_polled(),
        };
        let counts = [self.window, self.batch, self.library];
        match fits && !counts.contains(&0) && self.window <= MAX_WINDOW {
            true => Ok(()),
            false => Err(error!(InvalidParam, "this traffic cannot run: {self:?}")),
        }
    }

    /// The number of slots. With checking, each incomplete operation needs its own.
    pub(crate) fn slots(&self) -> u64 {
        if self.checked { self.window } else { 1 }
    }

    /// Whether the target learns of an operation only from the initiator's signal.
    pub(crate) fn needs_signal(&self) -> bool {
        matches!(self.operation, Operation::Put | Operation::Atomic(Update::Add))
            && self.completion != Completion::Echoed
    }

    /// Whether the target learns of an operation by polling its last byte.
    pub(crate) fn is_polled(&self) -> bool {
        self.operation == Operation::Put && self.completion == Completion::Echoed
    }

    /// Whether an operation returns data, which also confirms it.
    pub(crate) fn fetches(&self) -> bool {
        matches!(self.operation, Operation::Get | Operation::Atomic(_)) && !self.needs_signal()
    }

    /// Whether the target acknowledges the operations that it has consumed.
    pub(crate) fn has_acks(&self) -> bool {
        let is_needed =
            self.checked || self.completion == Completion::Confirmed && !self.needs_signal();
        is_needed && !self.fetches() && self.completion != Completion::Echoed
    }

    #[inline(always)]
    pub(crate) fn sample(&self, number: u64) -> u64 {
        match self.library {
            1 => 0,
            library if self.draws => fastrand::Rng::with_seed(!self.seed ^ number).u64(..library),
            library => number % library,
        }
    }

    /// The bytes of a payload. No byte is zero, so a payload differs from an untouched slot.
    pub(crate) fn payload(&self, sample: u64) -> impl Iterator<Item = u8> + use<> {
        let base = fastrand::Rng::with_seed(self.seed).u64(..);
        let mut random = fastrand::Rng::with_seed(base.wrapping_add(sample));
        let words = std::iter::repeat_with(move || random.u64(..) | 0x0101_0101_0101_0101);
        words.flat_map(u64::to_le_bytes).take(self.size)
    }

    /// The value of an operation's word before the operation. Every kind of update adds one to it.
    #[inline(always)]
    pub(crate) fn word_before(&self, number: u64) -> u64 {
        let round = if self.checked { number / self.window } else { number };
        if self.size == 4 { u64::from(round as u32) } else { round }
    }

    #[inline(always)]
    pub(crate) fn atomic(&self, update: Update, number: u64) -> Atomic {
        let after = self.word_before(number + self.slots());
        let (operation, value) = match update {
            Update::Add | Update::FetchAdd => (AtomicOperation::Add, 1),
            Update::Swap => (AtomicOperation::Swap, after),
            Update::CompareSwap => (AtomicOperation::CompareSwap, after),
        };
        let value = if self.corrupt == Some(number) { value ^ 0x80 } else { value };
        let width = if self.size == 4 { Width::U32 } else { Width::U64 };
        Atomic { operation, width, value, compare: self.word_before(number) }
    }
}
