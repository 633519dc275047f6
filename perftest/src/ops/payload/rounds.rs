//! Preparing a side's buffers for a round, and checking what has arrived in them.

use std::ops::Range;
use std::time::{Duration, Instant};

use ucs::Result;

use super::{Buffers, Mirrored, Slots, Word};
use crate::base::{Operation, Pattern};
use crate::options::{Parameters, Segments, Side};

pub(crate) struct Payloads {
    pub buffers: Buffers,
    /// The outgoing and the incoming buffer, if it is on a GPU. `buffers` then has its mirror.
    pub gpu: [Option<Mirrored>; 2],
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
    /// Whether a message counts as arrived once its last byte has.
    is_polled: bool,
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
            gpu: [None, None],
            gathered,
            scattered,
            corrupt: parameters.corrupt[side as usize],
            side,
            peer: if parameters.loopback { side } else { side.other() },
            is_atomic: parameters.test.is_atomic(),
            is_checked: parameters.checked,
            is_polled: parameters.test.operation == Operation::Put
                && parameters.test.pattern == Pattern::PingPong,
        })
    }

    /// Writes a round's outgoing messages, and prepares the slots for the incoming ones.
    ///
    /// # Safety
    /// No operation may be under way, on either side.
    pub(crate) unsafe fn prepare(&self, numbers: Range<u64>) -> Result<()> {
        let Buffers { outgoing, incoming } = self.buffers;
        if self.is_atomic {
            Word::of(incoming).reset(numbers.start);
        } else if self.is_checked {
            // SAFETY: The caller ensures that no operation is under way.
            unsafe {
                outgoing.fill(numbers.clone(), self.side, self.corrupt);
                incoming.poison(numbers.clone(), self.peer);
                let sides = [(outgoing, &self.gathered), (incoming, &self.scattered)];
                for ((slots, segments), gpu) in sides.into_iter().zip(&self.gpu) {
                    for number in numbers.clone() {
                        segments.iter().for_each(|segments| segments.spread(slots.slot(number)));
                        let whole = 0..slots.geometry.stride;
                        gpu.as_ref().map_or(Ok(()), |gpu| gpu.upload(slots, number, whole))?;
                    }
                }
            }
        } else {
            self.mark(numbers.start)?;
        }
        Ok(())
    }

    /// Does what [`Slots::mark`] does to an outgoing message, wherever that is.
    pub(crate) fn mark(&self, number: u64) -> Result<()> {
        let slots = self.buffers.outgoing;
        slots.mark(number);
        // SAFETY: Operations use the GPU's slot, and not its mirror.
        let upload =
            |gpu: &Mirrored| unsafe { gpu.upload(slots, number, slots.last..slots.last + 1) };
        self.gpu[0].as_ref().map_or(Ok(()), upload)
    }

    /// Does what [`Slots::has_landed`] does for an incoming put, wherever that is. A GPU that has
    /// failed counts as an arrival, and the next operation then reports it.
    pub(crate) fn has_landed(&self, number: u64) -> bool {
        let slots = self.buffers.incoming;
        let download = |gpu: &Mirrored| gpu.download(slots, number, slots.last..slots.last + 1);
        self.gpu[1].as_ref().map_or(Ok(()), download).is_err() || slots.has_landed(number)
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
        let compare = || unsafe {
            self.scattered.iter().for_each(|segments| segments.compact(incoming.slot(number)));
            incoming.check(number, self.peer)
        };
        let Some(gpu) = &self.gpu[1] else { return compare() };
        // A GPU writes a put's bytes in any order, so the others may follow the last by a moment.
        let end = Instant::now() + Duration::from_secs(self.is_polled.into());
        loop {
            gpu.download(incoming, number, 0..incoming.geometry.stride)?;
            match compare() {
                Err(_) if Instant::now() < end => {}
                result => return result,
            }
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
