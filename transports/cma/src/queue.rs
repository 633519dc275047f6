//! The shared memory between one writer and its target: a queue of small puts, a list that
//! both may [copy](crate::share), and the words with which the target keeps the writer out of a
//! region that it revokes.
//!
//! The writer stores the region's id in `busy`, and then checks that the region is live. The target
//! revokes a region, changes `epoch`, and then waits while `busy` names the region. So either the
//! writer sees the revocation, or the target sees the writer.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rustix::mm::{self, MapFlags, ProtFlags};
use ucs::OsContext;
use uct::{Buffer, Result};

use crate::share::Job;

/// The size of a queue in its file, which is a multiple of every page size.
pub(crate) const SIZE: usize = 64 << 10;
/// The longest put that is queued. A system call copies a longer one in less time.
pub(crate) const MAX_QUEUED: usize = 4 << 10;

const CAPACITY: usize = 32 << 10;
/// A record starts with the address and the length of its put, and is aligned to this size.
const RECORD_HEADER: usize = 16;

#[repr(C, align(128))]
struct Padded<T>(T);

#[repr(C)]
pub(crate) struct Control {
    /// A random number while the target's endpoint is open, and zero afterwards.
    pub session: AtomicU64,
    /// The target changes this whenever it revokes a region.
    pub epoch: AtomicU64,
    /// Whether the target is polling the queue, and so needs no wake-up.
    pub is_watched: AtomicBool,
    /// The writer sets this before its first put.
    pub has_writer: AtomicBool,
    /// The region that the writer is writing to, or zero.
    busy: Padded<AtomicU64>,
    /// These two count the bytes that were ever pushed, and ever applied.
    pushed: Padded<AtomicU64>,
    applied: Padded<AtomicU64>,
    job: Padded<Job>,
}

/// A mapping of one queue. One thread at a time pushes, and one at a time applies.
pub(crate) struct Queue(NonNull<Control>);

// SAFETY: The control words are atomic, and they say which side owns each record.
unsafe impl Send for Queue {}
// SAFETY: The mapping is reached only through atomics and raw pointers.
unsafe impl Sync for Queue {}

impl Queue {
    /// Maps the queue at `offset` in `file`, which must reach that far.
    pub(crate) fn map(file: impl AsFd, offset: u64) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: With these flags no existing mapping is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), SIZE, protection, MapFlags::SHARED, file, offset) };
        let start = start.or_cannot("map a queue for puts")?;
        Ok(Self(NonNull::new(start.cast()).expect("mmap was not asked for address zero")))
    }

    pub(crate) fn control(&self) -> &Control {
        // SAFETY: The words are mapped, aligned and atomic.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn busy(&self) -> &AtomicU64 {
        &self.control().busy.0
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.control().session.load(Ordering::SeqCst) == 0
    }

    pub(crate) fn job(&self) -> &Job {
        &self.control().job.0
    }

    pub(crate) fn pushed(&self) -> u64 {
        self.control().pushed.0.load(Ordering::SeqCst)
    }

    pub(crate) fn applied(&self) -> u64 {
        self.control().applied.0.load(Ordering::Acquire)
    }

    /// Adds a put of at most [`MAX_QUEUED`] bytes, and says whether there was room.
    ///
    /// # Safety
    /// `source` must be readable.
    pub(crate) unsafe fn push(&self, source: Buffer, address: u64) -> bool {
        let (start, size) = (self.pushed(), record_size(source.length));
        if start + size > self.applied() + CAPACITY as u64 {
            return false;
        }
        let record = self.record(start);
        // SAFETY: The target has finished with the record, and the caller's source is readable.
        unsafe {
            record.cast::<[u64; 2]>().write([address, source.length as u64]);
            uct::copy(source.pointer, record.add(RECORD_HEADER), source.length);
        }
        self.control().pushed.0.store(start + size, Ordering::SeqCst);
        true
    }

    /// Applies the queued puts in order.
    ///
    /// # Safety
    /// The targets of those puts must be writable.
    pub(crate) unsafe fn apply(&self) {
        let (first, end) = (self.applied(), self.pushed());
        let mut next = first;
        while next < end {
            let record = self.record(next);
            // SAFETY: The record is published, and the caller keeps its target writable.
            unsafe {
                let [address, length] = record.cast::<[u64; 2]>().read();
                let (to, length) = (address as usize, MAX_QUEUED.min(length as usize));
                uct::copy_in_order(
                    record.add(RECORD_HEADER),
                    ptr::with_exposed_provenance_mut(to),
                    length,
                );
                next += record_size(length);
            }
        }
        if next != first {
            self.control().applied.0.store(next, Ordering::Release);
        }
    }

    /// A record never wraps: one that starts near the end runs on into the spare bytes behind it.
    fn record(&self, position: u64) -> *mut u8 {
        const { assert!(size_of::<Control>() + CAPACITY + RECORD_HEADER + MAX_QUEUED <= SIZE) };
        let offset = size_of::<Control>() + position as usize % CAPACITY;
        self.0.as_ptr().cast::<u8>().wrapping_add(offset)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: This is the mapping's only owner.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}

fn record_size(length: usize) -> u64 {
    (RECORD_HEADER + length).next_multiple_of(RECORD_HEADER) as u64
}
