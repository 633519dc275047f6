//! Preparing a side's buffers for a round, and checking what has arrived in them.

use std::ops::Range;

use ucs::Result;

use super::{Buffers, Slots, Word};
use crate::options::{Parameters, Segments, Side};

pub(crate) struct Payloads {
    pub buffers: Buffers,
    /// How an outgoing message lies in its slot, if it is sent from segments.
    pub gathered: Option<Segments>,
    /// How an incoming message lies in its slot, if it is received into segments.
    pub scattered: Option<Segments>,
    /// The number of the message that is to have one wrong byte.
    pub corrupt: Option<u64>,
    side: Side,
    /// The side that sends the incoming messages.
    peer: Side,
    is_atomic: bool,
    is_checked: bool,
}

impl Payloads {
    /// # Safety
    /// The outgoing and the incoming buffer must be as long as [`Parameters::validate`] says, be
    /// aligned for a word, and outlive every use of the result. `size` must be one of the test's.
    pub(crate) unsafe fn new(
        [outgoing, incoming]: [*mut u8; 2],
        parameters: &Parameters,
        size: usize,
        side: Side,
    ) -> Result<Self> {
        let (geometry, segments) = (parameters.geometry(size)?, parameters.segments(size)?);
        let gathered = parameters.gathers.then(|| segments.clone());
        let scattered = parameters.scatters.then_some(segments);
        // SAFETY: The caller vouches for the buffers, and the geometry is for these segments.
        let slots = |base, segments| unsafe { Slots::new(base, geometry, segments) };
        Ok(Self {
            buffers: Buffers {
                outgoing: slots(outgoing, gathered.as_ref()),
                incoming: slots(incoming, scattered.as_ref()),
            },
            gathered,
            scattered,
            corrupt: parameters.corrupt[side as usize],
            side,
            peer: if parameters.loopback { side } else { side.other() },
            is_atomic: parameters.test.is_atomic(),
            is_checked: parameters.checked,
        })
    }

    /// Writes a round's outgoing messages, and prepares the slots for the incoming ones.
    ///
    /// # Safety
    /// No operation may be under way, on either side.
    pub(crate) unsafe fn prepare(&self, numbers: Range<u64>) {
        let Buffers { outgoing, incoming } = self.buffers;
        if self.is_atomic {
            Word::of(incoming).reset(numbers.start);
        } else if self.is_checked {
            // SAFETY: The caller ensures that no operation is under way.
            unsafe {
                outgoing.fill(numbers.clone(), self.side, self.corrupt);
                incoming.poison(numbers.clone(), self.peer);
                for (slots, segments) in [(outgoing, &self.gathered), (incoming, &self.scattered)] {
                    let Some(segments) = segments else { continue };
                    numbers.clone().for_each(|number| segments.spread(slots.slot(number)));
                }
            }
        } else {
            outgoing.mark(numbers.start);
        }
    }

    /// Compares what has come in with what the peer should have sent.
    ///
    /// # Safety
    /// The message must have arrived, and its slot must not be used again in this round.
    pub(crate) unsafe fn check(&self, number: u64) -> Result<()> {
        let incoming = self.buffers.incoming;
        if self.is_atomic {
            let word = Word::of(incoming);
            return word.check(word.load(), number, self.peer);
        }
        // SAFETY: The caller ensures that the message has arrived and that its slot is idle.
        unsafe {
            self.scattered.iter().for_each(|segments| segments.compact(incoming.slot(number)));
            incoming.check(number, self.peer)
        }
    }

    /// Checks the puts or the atomic operations of a whole round.
    ///
    /// # Safety
    /// All of them must have taken effect.
    pub(crate) unsafe fn check_round(&self, numbers: Range<u64>) -> Result<()> {
        // Only the last atomic operation's value is still in the word.
        let first = if self.is_atomic { numbers.end - 1 } else { numbers.start };
        // SAFETY: The caller ensures that all of the operations have taken effect.
        (first..numbers.end).try_for_each(|number| unsafe { self.check(number) })
    }

    /// Compares what our atomic operation fetched with what the one before should have left.
    pub(crate) fn check_fetched(&self, fetched: u64, number: u64) -> Result<()> {
        Word::of(self.buffers.incoming).check(fetched, number - 1, self.side)
    }
}
