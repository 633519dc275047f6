//! One end of a subflow: its memory, and what has come from the other end.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::slice;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use ucp::raw::Token;
use ucp::{Region, Result};
use ucs::error;

use crate::base::Operation;
use crate::control::peer_info::SubflowLayout;
use crate::ops::post::LocalBuffer;
use crate::options::{Completion, Spec};

const ALIGNMENT: u64 = 64;

/// One end of a subflow. Its pointers are into its thread's region, which outlives it.
pub(crate) struct Subflow {
    pub(super) spec: Spec,
    pub(super) is_initiator: bool,
    pub(super) flow: usize,
    pub(super) here: SubflowLayout,
    pub(super) there: SubflowLayout,
    base: *mut u8,
    stride: u64,
    /// The messages or notices that have begun to arrive, or that receives are posted for.
    pub(super) started: Cell<u64>,
    /// The receives at the `ucp` layer that have not completed.
    pub(super) receives: RefCell<VecDeque<(u64, Token)>>,
    /// The count in the other end's latest signal.
    pub(super) signalled_count: Cell<u64>,
}

impl SubflowLayout {
    /// Places a subflow at `*end`, and advances `*end` past it, saturating at `u64::MAX`.
    pub(super) fn new(index: u16, spec: &Spec, is_initiator: bool, end: &mut u64) -> Self {
        let mut take = |count: u64| {
            std::mem::replace(end, end.saturating_add(stride(spec).saturating_mul(count)))
        };
        let library = take(if has_library(spec, is_initiator) { spec.library } else { 0 });
        Self { index, library, slots: take(spec.slots()) }
    }
}

impl Subflow {
    /// Writes the payloads, and touches the slots so that no page faults during the run.
    ///
    /// # Safety
    /// `region` must contain the layout `here`, outlive the subflow, and not be in use by a peer.
    pub(super) unsafe fn new(
        spec: Spec,
        (flow, is_initiator): (usize, bool),
        [here, there]: [SubflowLayout; 2],
        region: &Region,
    ) -> Self {
        let (base, stride) = (region.as_ptr(), stride(&spec));
        // SAFETY: The caller ensures that the region contains the layout, and is not in use.
        let bytes = |offset: u64, length| unsafe {
            slice::from_raw_parts_mut(base.add(offset as usize), length)
        };
        for sample in (0..spec.library).take_while(|_| has_library(&spec, is_initiator)) {
            let place = bytes(here.library + sample * stride, spec.size);
            place.iter_mut().zip(spec.payload(sample)).for_each(|(byte, value)| *byte = value);
            if let Some(byte) = place.first_mut().filter(|_| spec.corrupt == Some(sample)) {
                *byte ^= 0x80;
            }
        }
        bytes(here.slots, (spec.slots() * stride) as usize).fill(0);
        let (started, receives, signalled_count) = Default::default();
        Self {
            spec,
            is_initiator,
            flow,
            here,
            there,
            base,
            stride,
            started,
            receives,
            signalled_count,
        }
    }

    pub(super) fn index(&self) -> usize {
        self.here.index.into()
    }

    /// The local buffer of an operation that this end starts, and its offset in the peer's region.
    #[inline(always)]
    pub(super) fn transfer(&self, number: u64) -> (LocalBuffer<'static>, u64) {
        let sample = self.spec.sample(number) * self.stride;
        if self.spec.operation == Operation::Get {
            return (self.buffer(number), self.there.library.wrapping_add(sample));
        }
        let payload = self.base.wrapping_add((self.here.library + sample) as usize);
        let offset = self.there.slots.wrapping_add(self.slot_offset(number));
        (LocalBuffer::new(payload, self.spec.size), offset)
    }

    /// An operation's slot, as the destination of its payload.
    #[inline(always)]
    pub(super) fn buffer(&self, number: u64) -> LocalBuffer<'static> {
        LocalBuffer::new(self.slot(number), self.spec.size)
    }

    /// Where an operation's payload or value lands at this end.
    #[inline(always)]
    pub(super) fn slot(&self, number: u64) -> *mut u8 {
        self.base.wrapping_add((self.here.slots + self.slot_offset(number)) as usize)
    }

    #[inline(always)]
    fn slot_offset(&self, number: u64) -> u64 {
        if self.spec.checked { number % self.spec.window * self.stride } else { 0 }
    }

    /// Notes that a message of `length` bytes has begun to arrive, and returns its number.
    #[inline(always)]
    pub(super) fn admit(&self, length: usize) -> Result<u64> {
        self.check_length(length).map(|()| self.started.replace(self.started.get() + 1))
    }

    #[inline(always)]
    pub(super) fn check_length(&self, length: usize) -> Result<()> {
        match self.spec.size {
            size if size == length => Ok(()),
            size => Err(error!(Io, "a message of {length} bytes came in place of {size}").into()),
        }
    }

    /// The last byte of a put, which lands last.
    pub(super) fn last_byte(&self, number: u64) -> &AtomicU8 {
        // SAFETY: The byte is inside the slot.
        unsafe { AtomicU8::from_ptr(self.slot(number).add(self.spec.size.saturating_sub(1))) }
    }

    /// Compares what an operation has left in its slot with what it should have.
    pub(super) fn check(&self, number: u64) -> Result<()> {
        let (spec, slot, name) = (&self.spec, self.slot(number), self.spec.operation);
        if let Operation::Atomic(_) = name {
            // SAFETY: A slot is aligned, and as long as a cache line.
            let found = unsafe {
                match spec.size == 4 && !self.is_initiator {
                    true => AtomicU32::from_ptr(slot.cast()).load(Ordering::Acquire).into(),
                    false => AtomicU64::from_ptr(slot.cast()).load(Ordering::Acquire),
                }
            };
            let due = spec.word_before(number + if self.is_initiator { 0 } else { spec.window });
            let wrong = || error!(Io, "wrong word: {name} {number} has {found}, not {due}").into();
            return if found == due { Ok(()) } else { Err(wrong()) };
        }
        // SAFETY: The operation has ended, and the slot's next one waits for this check.
        let (found, sample) =
            (unsafe { slice::from_raw_parts_mut(slot, spec.size) }, spec.sample(number));
        // Clear the slot, so that an operation that writes nothing cannot pass on earlier bytes.
        let mut pairs = found.iter_mut().map(std::mem::take).zip(spec.payload(sample));
        match pairs.position(|(found, expected)| found != expected) {
            None => Ok(()),
            Some(at) => {
                Err(error!(Io, "wrong payload: byte {at} of {name} {number} (sample {sample})")
                    .into())
            }
        }
    }
}

fn stride(spec: &Spec) -> u64 {
    (spec.size as u64).max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
}

fn has_library(spec: &Spec, is_initiator: bool) -> bool {
    match spec.operation {
        Operation::Atomic(_) => false,
        Operation::Get => !is_initiator,
        _ => is_initiator || spec.completion == Completion::Echoed,
    }
}
