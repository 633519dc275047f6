//! A list of blocks that two processes copy together, each with its own system calls.
//!
//! The *initiator* of a put or a get describes its list in a [`Job`], and claims chunks from the
//! front. The region's owner, as the *helper*, claims chunks from the back until the two meet. The
//! initiator therefore never waits for the helper, except to finish one chunk.
//!
//! The helper sets `is_helping` before it looks at the claims, and the initiator reads that flag
//! after the last claim. So the list and its buffers stay as they are while the helper uses them.
//!
//! Each of the helper's calls begins with the job's guard word. So an initiator that must give up a
//! list while the helper is stopped unmaps that word, and the call then fails before it copies. The call's
//! last remote range clears the flag. The kernel releases each range's pages with a fully ordered atomic
//! operation, so on a weakly ordered processor too the data is there before the flag is clear.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use ucs::Pages;
use uct::{Access, Block, Buffer, Extent};

use crate::peer::Peer;
use crate::regions::Regions;

/// A chunk is half of the list, up to this size. Each costs a system call, and the side that
/// finishes first is idle for up to one.
const MAX_CHUNK: u64 = 256 << 10;

/// The request for help is sent just before the list is posted, and may overtake it by this much.
const POSTING_TIME: Duration = Duration::from_micros(20);

/// The list that an initiator is copying, in memory that it shares with the helper.
#[repr(C)]
pub(crate) struct Job {
    /// The range of the list's bytes that nobody has claimed, with its end in the high half.
    unclaimed: AtomicU64,
    /// The id of the helper's thread while that may use the list, and otherwise zero.
    is_helping: AtomicU64,
    /// The number of lists that have been posted, and that number when the helper last came.
    posted: AtomicU64,
    seen: AtomicU64,
    /// Whether the helper has failed to copy a chunk that it claimed.
    has_failed: AtomicBool,
    is_put: AtomicBool,
    region: AtomicU64,
    /// The addresses in the initiator of the guard word and of `is_helping`.
    guard_words: [AtomicU64; 2],
    count: AtomicU64,
    entries: [Entry; Block::MAX_LIST],
}

#[repr(C)]
struct Entry {
    /// The offset in the list at which the block ends.
    end: AtomicU64,
    /// The addresses in the initiator and in the helper at which the block ends.
    local_end: AtomicU64,
    remote_end: AtomicU64,
}

impl Job {
    /// The parts of the blocks that lie in `range` of the list, as the initiator sees them.
    pub(crate) fn blocks(&self, range: Range<u64>) -> impl Iterator<Item = Block> + Clone {
        let (entries, mut next) = (self.entries(), range.start);
        let first = entries.partition_point(|entry| entry.end.load(Relaxed) <= next);
        entries[first..].iter().map_while(move |Entry { end, local_end, remote_end }| {
            let left = end.load(Relaxed).checked_sub(next).filter(|_| next < range.end)?;
            let length = left.min(range.end - next);
            next += length;
            let [local, remote] =
                [local_end, remote_end].map(|it| it.load(Relaxed).wrapping_sub(left));
            Some(block(local, remote, length as usize))
        })
    }

    pub(crate) fn length(&self) -> u64 {
        self.entries().last().map_or(0, |entry| entry.end.load(Relaxed))
    }

    fn entries(&self) -> &[Entry] {
        &self.entries[..Block::MAX_LIST.min(self.count.load(Relaxed) as usize)]
    }

    /// Claims the chunk that `split` cuts from the unclaimed range, which it is given with a size.
    fn claim(&self, split: impl Fn(Range<u64>, u64) -> [Range<u64>; 2]) -> Option<Range<u64>> {
        let (size, mut chunk) = (self.length().div_ceil(2).min(MAX_CHUNK), 0..0);
        let update = |word: u64| {
            let (start, end) = (u64::from(word as u32), word >> 32);
            let left = end.checked_sub(start).filter(|&left| left > 0)?;
            let rest;
            [chunk, rest] = split(start..end, size.min(left));
            Some(rest.end << 32 | rest.start)
        };
        self.unclaimed.fetch_update(SeqCst, SeqCst, update).ok().map(|_| chunk)
    }
}

/// The initiator's side.
impl Job {
    /// Offers a list of less than 4 GiB. The last job must be over.
    pub(crate) fn post(&self, blocks: &[Block], region: u64, is_put: bool, guard: &Pages) {
        let mut end = 0;
        for (entry, &Block { local, address }) in self.entries.iter().zip(blocks) {
            let length = local.length as u64;
            end += length;
            entry.end.store(end, Relaxed);
            entry.local_end.store(local.pointer.expose_provenance() as u64 + length, Relaxed);
            entry.remote_end.store(address.wrapping_add(length), Relaxed);
        }
        self.count.store(blocks.len() as u64, Relaxed);
        self.region.store(region, Relaxed);
        self.is_put.store(is_put, Relaxed);
        self.guard_words[0].store(guard.start().expose_provenance() as u64, Relaxed);
        self.guard_words[1].store(self.is_helping.as_ptr().expose_provenance() as u64, Relaxed);
        self.unclaimed.store(end << 32, SeqCst);
        self.posted.fetch_add(1, SeqCst);
    }

    /// Tells a helper that has been asked that there is nothing to wait for.
    pub(crate) fn decline(&self) {
        self.posted.fetch_add(1, SeqCst);
    }

    pub(crate) fn claim_front(&self) -> Option<Range<u64>> {
        self.claim(|Range { start, end }, size| [start..start + size, start + size..end])
    }

    /// Gives up the list, and returns once the `helper` can no longer touch its buffers. If the helper
    /// is stopped, this drops the `guard`, and the job takes no further list.
    pub(crate) fn abandon(&self, helper: Peer, cookie: [u64; 2], guard: &mut Option<Pages>) {
        self.unclaimed.store(0, SeqCst);
        while let thread @ 1.. = self.is_helping.load(SeqCst)
            && !helper.has_exited(cookie)
        {
            if !helper.is_stopped(thread) {
                std::thread::sleep(Duration::from_micros(100));
            } else if guard.take().is_none() {
                // The thread was outside its call after the guard had gone.
                return self.has_failed.store(true, Relaxed);
            }
        }
    }

    /// Whether the helper may be using the list. Ask this after the last claim.
    pub(crate) fn is_in_use(&self) -> bool {
        self.is_helping.load(SeqCst) != 0
    }

    /// Whether the helper has left a hole. Ask this once the list is no longer in use.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }
}

/// The helper's side.
impl Job {
    /// Copies chunks until none is left.
    pub(crate) fn help(&self, initiator: Peer, regions: &Regions) {
        let (start, seen) = (Instant::now(), self.seen.load(Relaxed));
        while self.posted.load(SeqCst) == seen && start.elapsed() < POSTING_TIME {
            std::hint::spin_loop();
        }
        self.seen.store(self.posted.load(SeqCst), Relaxed);
        while let Some((chunk, region)) = self.claim_back(regions)
            && self.copy(chunk, &region, initiator)
        {}
    }

    /// Claims a chunk. Its region is held until the flag is clear, so an initiator that finds the
    /// region revoked has nobody to wait for.
    fn claim_back(&self, regions: &Regions) -> Option<(Range<u64>, Arc<Extent>)> {
        if !self.has_unclaimed() {
            return None;
        }
        self.is_helping.store(rustix::thread::gettid().as_raw_pid() as u64, SeqCst);
        let region =
            self.has_unclaimed().then(|| regions.hold(self.region.load(Relaxed))).flatten();
        let from_back = |Range { start, end }, size| [end - size..end, start..end - size];
        let chunk = region.as_ref().and_then(|_| self.claim(from_back));
        if chunk.is_none() {
            self.is_helping.store(0, SeqCst);
        }
        chunk.zip(region)
    }

    /// Copies a claimed chunk, which clears the flag, and says whether that succeeded.
    fn copy(&self, chunk: Range<u64>, region: &Extent, initiator: Peer) -> bool {
        let blocks = self.blocks(chunk).map(|Block { local, address }| {
            block(address, local.pointer.addr() as u64, local.length)
        });
        let is_put = self.is_put.load(Relaxed);
        let need = if is_put { Access::WRITE } else { Access::READ };
        let is_inside = |Block { local, .. }| {
            region.locate(local.pointer.addr() as u64, local.length, need).is_ok()
        };
        let words @ [guard, _] = self.guard_words.each_ref().map(|word| word.load(Relaxed));
        // SAFETY: The blocks are inside a region that allows the access, and that is held.
        let has_copied = blocks.clone().all(is_inside)
            && unsafe {
                match is_put {
                    true => initiator.read_guarded(blocks, guard, &self.is_helping).is_ok(),
                    false => initiator.write(blocks, words).is_ok(),
                }
            };
        if !has_copied {
            self.has_failed.store(true, Relaxed);
            self.is_helping.store(0, SeqCst);
        }
        has_copied
    }

    fn has_unclaimed(&self) -> bool {
        let word = self.unclaimed.load(SeqCst);
        u64::from(word as u32) < word >> 32
    }
}

pub(crate) fn block(local: u64, address: u64, length: usize) -> Block {
    Block { local: Buffer::new(std::ptr::with_exposed_provenance(local as usize), length), address }
}

#[cfg(test)]
mod tests;
