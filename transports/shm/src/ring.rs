//! A ring of records with one writer and one reader, in different processes.
//!
//! A record starts on a cache line with a header, then the envelope's word, then the payload. The
//! header holds a sequence number made from the record's position, and is written last. So the
//! reader polls the line that brings a short message, and nothing else crosses cores until it
//! returns space, which it does in steps.
//!
//! Positions count bytes and never wrap; a *lap* is one pass over the ring, which the writer may
//! [end early](crate::laps). The peer may overwrite all of the shared memory: that can garble
//! messages, but causes no access outside the ring.

use std::ops::RangeInclusive;
use std::slice;

use ucs::prefetch;
use uct::Message;

use crate::laps::{Laps, Totals};
use crate::sync::{AtomicU32, AtomicU64, Ordering};

const LINE: u64 = 64;
const PREFIX: usize = 16;

/// Loom tracks every line of a ring, so under loom all sizes shrink and records have no gaps.
pub(crate) const KIB: u64 = if cfg!(ucx_loom) { 32 } else { 1024 };

/// The largest payload leaves room for a protocol's header beside a power of two.
pub(crate) const MAX_PAYLOAD: usize = (32 * KIB + LINE) as usize - PREFIX;

/// The most that a record of one line holds.
pub(crate) const LINE_PAYLOAD: usize = LINE as usize - PREFIX;

/// The most that a record of two lines holds. The reader polls both lines after such a record, so
/// that they cross together. For longer ones that costs more than it gains between near processors.
pub(crate) const PAIR_PAYLOAD: usize = LINE_PAYLOAD + LINE as usize;

/// The reader returns space once it has this much.
const RETURN_STEP: u64 = 4 * KIB;

/// While the reader keeps up, records up to [`SMALL_RECORD`] wrap once they have taken this much
/// in a row. That part stays in the cache, and the rest is never touched.
const WINDOW: u64 = 32 * KIB;
const SMALL_RECORD: u64 = 2 * KIB;

/// How far ahead the writer fetches lines, and the largest record for which it does.
const AHEAD: u64 = 16 * LINE;
const MOST_PREFETCHED: u64 = 8 * KIB + LINE;
pub(crate) const MOST_FETCHED_PAYLOAD: usize = MOST_PREFETCHED as usize - PREFIX;

/// The most that an idle writer acquires. A message that comes meanwhile waits for that.
const MOST_ACQUIRED: u64 = 16 * KIB;

/// Records of these sizes leave a gap behind them. A reader's prefetcher runs about that far ahead,
/// and would share the next record's lines while they are written: on an EPYC that halves the rate.
/// Shorter records gain more from lying close, and longer ones outrun it.
const SPACED: RangeInclusive<u64> = 5 * LINE..=2 * KIB + LINE;
const GAP: u64 = 16 * LINE;

/// An emptied ring must take the largest record wherever the writer stands, which needs twice that
/// record and the space that is not yet returned.
pub(crate) fn is_valid_capacity(capacity: usize) -> bool {
    capacity.is_power_of_two() && (128 * KIB as usize..=64 << 20).contains(&capacity)
}

/// What the two sides share besides the records. Zero is the starting state.
#[repr(C)]
#[derive(Debug, Default)]
pub(crate) struct Control {
    /// The position up to which the reader is done.
    returned: Padded<AtomicU64>,
    /// This flag is set while the reader polls the ring, so the writer need not use the doorbell.
    pub polled: Padded<AtomicU32>,
    /// A writer sets this flag before it sleeps until space is returned.
    pub wants_room: Padded<AtomicU32>,
    /// The writer sets this flag after its last record, and then uses the doorbell.
    pub closed: Padded<AtomicU32>,
}

/// Puts a value alone in a pair of cache lines, since processors fetch lines in pairs.
#[repr(C, align(128))]
#[derive(Debug, Default)]
pub(crate) struct Padded<T>(pub T);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A message with this id.
    Message(u8),
    /// The notice of a put, in the word.
    Notice,
}

// A header is the sequence number (32 bits), the payload's length (22) and the kind (10).
const NOTICE: u64 = 0x100;
const WRAP: u64 = 0x200;
const KIND_BITS: u32 = 10;

#[inline(always)]
fn sequence(position: u64) -> u32 {
    ((position / LINE) as u32).wrapping_add(1)
}

#[inline(always)]
fn record_size(length: usize) -> u64 {
    // The first cases let the compiler see a constant.
    match length {
        ..=LINE_PAYLOAD => LINE,
        _ if length <= PAIR_PAYLOAD => 2 * LINE,
        _ => ((PREFIX + length) as u64 + LINE - 1) & !(LINE - 1),
    }
}

/// Returns the distance from the start of a record to the start of the next.
#[inline(always)]
fn stride(length: usize) -> u64 {
    let size = record_size(length);
    if SPACED.contains(&size) { size + GAP } else { size }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ring {
    records: *mut u8,
    mask: u64,
    control: *const Control,
}

// SAFETY: The memory is made for use from another process, so another thread may use it too.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    /// Both pointers must be aligned to 128 bytes and stay valid while the ring or its two ends are
    /// in use, `records` for `capacity` bytes.
    pub(crate) unsafe fn new(control: *const Control, records: *mut u8, capacity: usize) -> Self {
        assert!(is_valid_capacity(capacity));
        Self { records, mask: capacity as u64 - 1, control }
    }

    #[inline(always)]
    pub(crate) fn control(&self) -> &Control {
        // SAFETY: The caller of `new` keeps the control words valid, and all of them are atomic.
        unsafe { &*self.control }
    }

    #[inline(always)]
    fn at(&self, position: u64) -> *mut u8 {
        self.records.wrapping_add((position & self.mask) as usize)
    }

    /// The header and the word of the record at `position`, which is a multiple of a line.
    #[inline(always)]
    fn prefix(&self, position: u64) -> &[AtomicU64; 2] {
        // SAFETY: The line is inside the ring, and aligned.
        unsafe { &*self.at(position).cast() }
    }

    #[inline(always)]
    fn end_of_lap(&self, position: u64) -> u64 {
        (position | self.mask) + 1
    }
}

#[derive(Debug)]
pub(crate) struct Writer {
    pub ring: Ring,
    position: u64,
    /// A record that ends by this position needs no other check. It is never past the lap's end.
    limit: u64,
    returned: u64,
    /// The end of the last record above [`SMALL_RECORD`].
    last_long: u64,
    history: StrideHistory,
    pub laps: Laps,
}

/// While records keep one stride, each starts where one did a lap ago, and so not on old payload.
/// The writer can then skip `clear_stale_header`, whose line the reader's prefetcher has often
/// taken: on a Xeon that miss costs a quarter of the latency and half of the rate.
#[derive(Debug, Default)]
struct StrideHistory {
    stride: u64,
    /// Up to this position, the last lap had a header after each such stride.
    known: u64,
    /// Where this lap starts, and whether it has had another stride.
    lap: u64,
    is_broken: bool,
}

impl Writer {
    /// The writer's laps have at least `shortest_lap` bytes.
    pub(crate) fn new(ring: Ring, shortest_lap: usize) -> Self {
        let (history, laps) = (StrideHistory::default(), Laps::new(shortest_lap));
        Self { ring, position: 0, limit: 0, returned: 0, last_long: 0, history, laps }
    }

    /// Where in its lap the next record starts, if there is room for it.
    #[inline(always)]
    pub(crate) fn offset(&self) -> usize {
        (self.position & self.ring.mask) as usize
    }

    /// How far the lap of `position` may be filled.
    fn end_of_use(&self, position: u64) -> u64 {
        (position & !self.ring.mask) + self.laps.length()
    }

    /// Whether a payload of `length` bytes is known to fit.
    #[inline(always)]
    pub(crate) fn has_room(&self, length: usize) -> bool {
        length <= MAX_PAYLOAD && self.position + stride(length) <= self.limit
    }

    /// Reads how much space the reader has returned, and says whether the payload fits now.
    pub(crate) fn make_room(&mut self, length: usize, totals: &mut Totals) -> bool {
        let ring = self.ring;
        self.returned = ring.control().returned.0.load(Ordering::Acquire);
        let free_until = self.returned.saturating_add(ring.mask + 1);
        let (start, written) =
            (self.start_of(self.position, length, free_until), self.position - self.history.lap);
        self.laps.count(written, totals);
        if start != self.position {
            self.clear_stale_header(start);
            self.publish(WRAP, start);
        }
        if self.position > self.history.lap + ring.mask {
            let known = if self.history.is_broken { 0 } else { self.position + written };
            self.history =
                StrideHistory { known, lap: self.position, is_broken: false, ..self.history };
            self.laps.begin(totals);
        }
        self.limit = self.limit_from(self.position, length, free_until);
        self.has_room(length)
    }

    /// Where a record of `length` bytes should start: at `position`, or in the next lap if that has room.
    fn start_of(&self, position: u64, length: usize, free_until: u64) -> u64 {
        let (next_lap, size) = (self.ring.end_of_lap(position), stride(length));
        let must_wrap = position + size > self.end_of_use(position);
        let may_wrap = size <= SMALL_RECORD
            && position + size > self.last_long.max(position & !self.ring.mask) + WINDOW
            && free_until >= next_lap + WINDOW / 2;
        let wraps = (must_wrap || may_wrap) && free_until >= next_lap + size;
        if wraps { next_lap } else { position }
    }

    /// Acquires the cache lines that up to `count` payloads of `length` bytes would fill, and says for how
    /// many those were free. This stores to them, since on an EPYC a prefetch gains almost nothing.
    #[inline(never)]
    pub(crate) fn acquire_lines(&mut self, length: usize, count: u32) -> u32 {
        let (ring, size, step) = (self.ring, record_size(length), stride(length));
        let count = u64::from(count).min(MOST_ACQUIRED / size);
        let (mut start, mut limit, mut done) = (self.position, self.limit, 0);
        while done < count {
            if start + step > limit {
                // Calling `make_room` here would hide the returned space from `room_has_grown`.
                let returned = ring.control().returned.0.load(Ordering::Acquire);
                let free_until = returned.saturating_add(ring.mask + 1);
                start = self.start_of(start, length, free_until);
                limit = self.limit_from(start, length, free_until);
                if start + size > limit {
                    break;
                }
            }
            // Records that leave no gaps are one run of lines.
            let run = if step == size { (count - done).min((limit - start) / size) } else { 1 };
            // The reader polls all of a short record, and would take its lines back.
            let polled = if start == self.position && length <= PAIR_PAYLOAD { size } else { 0 };
            let last_bytes = ring.at(start).wrapping_add(LINE as usize - 1);
            for line in polled / LINE..run * size / LINE {
                // SAFETY: The reader has returned the line, and looks at no more than its header.
                unsafe { last_bytes.add((line * LINE) as usize).write_volatile(0) };
            }
            (start, done) = (start + run * step, done + run);
        }
        done as u32
    }

    /// How far records may go from `position` before the question of wrapping is asked again.
    fn limit_from(&self, position: u64, length: usize, free_until: u64) -> u64 {
        let next_check = (position + stride(length)).next_multiple_of(WINDOW);
        free_until.min(self.end_of_use(position)).min(next_check)
    }

    /// The word of the next record, whose line the reader holds because it polls it.
    #[inline(always)]
    pub(crate) fn next_word(&self) -> *mut u64 {
        self.ring.at(self.position).cast::<u64>().wrapping_add(1)
    }

    /// Prefetches the lines for further payloads of `length` bytes. Otherwise much of what a
    /// program does between two sends would stall behind the stores of the first.
    #[inline(always)]
    pub(crate) fn prefetch_ahead(&self, length: usize) {
        let size = record_size(length);
        if size == LINE {
            return self.prefetch(self.position + AHEAD);
        }
        if size <= MOST_PREFETCHED {
            let end =
                self.position + if SPACED.contains(&size) { size } else { AHEAD.max(size + LINE) };
            let free = (end - size..end.min(self.returned.saturating_add(self.ring.mask)))
                .step_by(LINE as usize);
            free.for_each(|position| self.prefetch(position));
        }
    }

    #[inline(always)]
    fn prefetch(&self, position: u64) {
        prefetch::to_write(self.ring.at(position));
    }

    /// Forces the next write to call [`Self::make_room`].
    pub(crate) fn forget_room(&mut self) {
        self.limit = 0;
    }

    /// Whether the reader has returned space since the last [`Self::make_room`].
    pub(crate) fn room_has_grown(&self) -> bool {
        self.ring.control().returned.0.load(Ordering::Relaxed) != self.returned
    }

    /// Adds a record whose payload `fill` writes. Panics unless it [has room](Self::has_room).
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        kind: Kind,
        word: u64,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        assert!(self.has_room(length));
        let (size, history) = (stride(length), &mut self.history);
        if size != history.stride {
            (history.stride, history.known, history.is_broken) =
                (size, 0, self.position != history.lap);
        }
        let next = self.position + size;
        if next > history.known {
            self.clear_stale_header(next);
        }
        if size > SMALL_RECORD {
            self.last_long = next;
        }
        // SAFETY: The record ends inside the lap, and the reader has returned its space.
        fill(unsafe { slice::from_raw_parts_mut(self.ring.at(self.position).add(PREFIX), length) });
        self.ring.prefix(self.position)[1].store(word, Ordering::Relaxed);
        let kind = match kind {
            Kind::Message(id) => id.into(),
            Kind::Notice => NOTICE,
        };
        self.publish((length as u64) << KIND_BITS | kind, next);
    }

    /// Ensures that old payload at `next`, which the reader will poll, does not look like a new
    /// header. If the ring is full, that line is an unread header from the last lap.
    ///
    /// This runs before the record's own stores, so that those reach the polled line together.
    #[inline(always)]
    fn clear_stale_header(&self, next: u64) {
        let [stale, _] = self.ring.prefix(next);
        if (stale.load(Ordering::Relaxed) >> 32) as u32 == sequence(next) {
            stale.store(u64::from(!sequence(next)) << 32, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn publish(&mut self, description: u64, next: u64) {
        let header = u64::from(sequence(self.position)) << 32 | description;
        self.ring.prefix(self.position)[0].store(header, Ordering::Release);
        self.position = next;
    }
}

/// A record that has been read. Its payload stays put until [`Reader::return_space`].
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Record<'a> {
    pub kind: Kind,
    pub word: u64,
    pub payload: &'a [u8],
}

impl Record<'_> {
    /// Starts to fetch the rest of the record's cache lines. The hardware does better for a long one.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        let rest = LINE_PAYLOAD..if self.payload.len() > MOST_FETCHED_PAYLOAD {
            0
        } else {
            self.payload.len()
        };
        rest.step_by(LINE as usize).for_each(|at| prefetch::to_read(&raw const self.payload[at]));
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Corrupt(pub u64);

/// The address and the sequence number of a reader's next header: all that an idle poll needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PollSlot {
    header: *const AtomicU64,
    sequence: u32,
    /// How far from the header the other line to poll is, or zero.
    second_line: u32,
}

// SAFETY: A poll slot only points to an atomic in shared memory.
unsafe impl Send for PollSlot {}

impl PollSlot {
    /// Whether the record has come.
    ///
    /// # Safety
    /// The ring must still be mapped.
    #[inline(always)]
    pub(crate) unsafe fn has_record(self) -> bool {
        prefetch::to_read(self.header.cast::<u8>().wrapping_add(self.second_line as usize));
        // SAFETY: The caller keeps the ring mapped.
        (unsafe { &*self.header }.load(Ordering::Relaxed) >> 32) as u32 == self.sequence
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Reader {
    pub ring: Ring,
    position: u64,
    returned: u64,
    /// Whether the last record had two lines.
    pub read_pair: bool,
}

impl Reader {
    pub(crate) fn new(ring: Ring) -> Self {
        Self { ring, position: 0, returned: 0, read_pair: false }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.header().is_none()
    }

    /// Returns what to poll for the next record. The slot must not outlive the ring's memory.
    #[inline(always)]
    pub(crate) fn poll_slot(&self) -> PollSlot {
        let (header, sequence) = (&self.ring.prefix(self.position)[0], sequence(self.position));
        PollSlot { header, sequence, second_line: if self.read_pair { LINE as u32 } else { 0 } }
    }

    #[inline(always)]
    pub(crate) fn read(&mut self) -> Result<Option<Record<'_>>, Corrupt> {
        loop {
            let Some(header) = self.header() else { return Ok(None) };
            let start = self.position;
            let kind = match header & ((1 << KIND_BITS) - 1) {
                id @ ..NOTICE => Kind::Message(id as u8),
                NOTICE => Kind::Notice,
                WRAP if start & self.ring.mask != 0 => {
                    self.position = self.ring.end_of_lap(start);
                    continue;
                }
                _ => return Err(Corrupt(header)),
            };
            let length = (header as u32 >> KIND_BITS) as usize;
            let end = start + stride(length);
            if length > MAX_PAYLOAD || end > self.ring.end_of_lap(start) {
                return Err(Corrupt(header));
            }
            (self.position, self.read_pair) = (end, end == start + 2 * LINE);
            let word = self.ring.prefix(start)[1].load(Ordering::Relaxed);
            // SAFETY: The record ends inside the lap, and the writer has published it.
            let payload = unsafe { slice::from_raw_parts(self.ring.at(start).add(PREFIX), length) };
            return Ok(Some(Record { kind, word, payload }));
        }
    }

    /// Takes the next record if it is a message of one line, or of two if `IS_PAIR`. The payload lives as
    /// long as the ring.
    #[inline(always)]
    pub(crate) fn read_short<'a, const IS_PAIR: bool>(&mut self) -> Option<Message<'a>> {
        let (least, most) =
            if IS_PAIR { (LINE_PAYLOAD + 1, PAIR_PAYLOAD) } else { (0, LINE_PAYLOAD) };
        let valid = (least as u64) << KIND_BITS..=(most as u64) << KIND_BITS | u64::from(u8::MAX);
        let Self { ring, position, .. } = *self;
        let [header, word] = ring.prefix(position);
        let description = header.load(Ordering::Acquire) ^ u64::from(sequence(position)) << 32;
        let end = position + record_size(most);
        if !valid.contains(&description)
            || description & (NOTICE | WRAP) != 0
            || IS_PAIR && end > ring.end_of_lap(position)
        {
            return None;
        }
        let (start, length) = (ring.at(position), (description >> KIND_BITS) as usize);
        // SAFETY: The payload is inside the lap, and the writer has published it.
        let payload = unsafe { slice::from_raw_parts(start.add(PREFIX), length) };
        let word = word.load(Ordering::Relaxed);
        (self.position, self.read_pair) = (end, IS_PAIR);
        Some(Message { id: description as u8, word, payload, remaining: 0 })
    }

    /// Advances to the position of a `copy` that has read further.
    #[inline(always)]
    pub(crate) fn catch_up(&mut self, copy: &Self) {
        (self.position, self.read_pair) = (copy.position, copy.read_pair);
    }

    /// Lets the writer reuse what has been read, if that is enough to be worth a cache miss for the
    /// writer. Says whether space was returned.
    #[inline(always)]
    pub(crate) fn return_space(&mut self) -> bool {
        let enough = self.owes_space();
        if enough {
            self.returned = self.position;
            self.ring.control().returned.0.store(self.position, Ordering::Release);
        }
        enough
    }

    #[inline(always)]
    pub(crate) fn owes_space(&self) -> bool {
        self.position - self.returned >= RETURN_STEP
    }

    #[inline(always)]
    fn header(&self) -> Option<u64> {
        let header = self.ring.prefix(self.position)[0].load(Ordering::Acquire);
        ((header >> 32) as u32 == sequence(self.position)).then_some(header)
    }
}

#[cfg(all(any(test, fuzzing), not(ucx_loom)))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;
