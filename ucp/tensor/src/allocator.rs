//! The pool's allocator: registered slabs, each cut into blocks of one size.

use std::sync::Arc;

use ucp::{Access, Context, GpuBuffer};

use crate::pool::Memory;
use crate::{Error, PoolUsage, Result};

/// The most slabs in a pool, and so the most keys that a producer keeps for one consumer.
pub(crate) const MAX_SLABS: usize = 4096;

/// Every block's size is a multiple of this, so any element is aligned and no cache line is shared.
const BLOCK_ALIGNMENT: usize = 64;
/// A new slab is as large as the earlier ones of its class together, within these bounds.
const SLAB_BYTES: (usize, usize) = (256 << 10, 64 << 20);
const MAX_BLOCKS: usize = 1 << 16;
/// There are fewer sizes of class than this.
const SIZES: usize = 256;

pub(crate) struct Slab {
    pub memory: Memory,
    /// The slab's index in the pool, which a later slab may reuse.
    pub slot: u16,
    /// A number that is never zero, and never reused.
    pub serial: u64,
}

pub(crate) struct Block {
    pub slab: Arc<Slab>,
    pub offset: usize,
}

struct Record {
    class: Class,
    bytes: usize,
    /// The number of blocks that are in use.
    taken: usize,
    /// Whether a block is quarantined, so that the slab is released as soon as none is in use.
    is_quarantined: bool,
}

/// A size class. There are four for each power of two, so a large block wastes at most a fifth.
/// The classes of each GPU follow those of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    index: usize,
    size: usize,
}

pub(crate) struct SlabAllocator {
    limit: usize,
    /// The free blocks of each class, as a stack, since the latest is likely still in the cache.
    free: Vec<Vec<Block>>,
    records: Vec<Option<Record>>,
    pub usage: PoolUsage,
}

impl SlabAllocator {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, free: Vec::new(), records: Vec::new(), usage: PoolUsage::default() }
    }

    /// `length` must be from 1 to `isize::MAX`.
    pub(crate) fn take(
        &mut self,
        context: &Context,
        length: usize,
        gpu: Option<u32>,
    ) -> Result<Block> {
        let mut class = Class::of(length);
        class.index += gpu.map_or(0, |device| SIZES * (device as usize + 1));
        let block = match self.free.get_mut(class.index).and_then(Vec::pop) {
            Some(block) => block,
            None => self.grow(context, class, length, gpu)?,
        };
        self.record(&block).taken += 1;
        self.usage.used_bytes += class.size;
        Ok(block)
    }

    /// Frees a block. A quarantined block may still be written by a peer, and is never reused.
    pub(crate) fn release_block(&mut self, block: Block, is_quarantined: bool) {
        let (slot, record) = (block.slab.slot, self.record(&block));
        record.taken -= 1;
        record.is_quarantined |= is_quarantined;
        let (class, must_go) = (record.class, record.is_quarantined && record.taken == 0);
        self.usage.used_bytes -= class.size;
        if must_go {
            self.release(slot.into());
        } else if !is_quarantined {
            self.free[class.index].push(block);
        }
    }

    /// Releases every slab that has no block in use.
    pub(crate) fn trim(&mut self) {
        for slot in 0..self.records.len() {
            if self.records[slot].as_ref().is_some_and(|record| record.taken == 0) {
                self.release(slot);
            }
        }
    }

    /// Adds a slab, and returns its first block.
    #[cold]
    fn grow(
        &mut self,
        context: &Context,
        class: Class,
        length: usize,
        gpu: Option<u32>,
    ) -> Result<Block> {
        if self.room() < class.size || self.vacant_slot().is_none() {
            self.trim();
        }
        let (used, limit) = (self.usage.used_bytes, self.limit);
        let slot = self.vacant_slot().filter(|_| class.size <= self.room());
        let slot = slot.ok_or(Error::PoolExhausted { length, used, limit })?;

        let earlier = self.records.iter().flatten().filter(|record| record.class == class);
        let wanted = earlier.map(|record| record.bytes).sum::<usize>();
        // Half of the room stays for other classes.
        let wanted = wanted.clamp(SLAB_BYTES.0, SLAB_BYTES.1).min(self.room() / 2);
        let count = (wanted / class.size).clamp(1, MAX_BLOCKS);
        let bytes = count * class.size;
        let memory = match gpu {
            None => Memory::Host(context.allocate(bytes, Access::WRITE)?),
            Some(it) => {
                Memory::Gpu(context.register_gpu(&GpuBuffer::new(it, bytes)?, Access::WRITE)?)
            }
        };
        memory.region().guard()?;

        self.usage.registrations += 1;
        self.usage.registered_bytes += bytes;
        self.records.resize_with(self.records.len().max(slot + 1), || None);
        self.records[slot] = Some(Record { class, bytes, taken: 0, is_quarantined: false });
        self.free.resize_with(self.free.len().max(class.index + 1), Vec::new);
        let slab = Arc::new(Slab { memory, slot: slot as u16, serial: self.usage.registrations });
        let block = |index| Block { slab: Arc::clone(&slab), offset: index * class.size };
        self.free[class.index].extend((1..count).rev().map(block));
        Ok(block(0))
    }

    #[cold]
    fn release(&mut self, slot: usize) {
        let Some(Record { class, bytes, .. }) = self.records[slot].take() else { return };
        self.free[class.index].retain(|block| usize::from(block.slab.slot) != slot);
        self.usage.registered_bytes -= bytes;
    }

    fn record(&mut self, block: &Block) -> &mut Record {
        self.records[usize::from(block.slab.slot)].as_mut().expect("a slab outlives its blocks")
    }

    fn room(&self) -> usize {
        self.limit - self.usage.registered_bytes
    }

    fn vacant_slot(&self) -> Option<usize> {
        (0..MAX_SLABS).find(|&slot| self.records.get(slot).is_none_or(Option::is_none))
    }
}

impl Class {
    fn of(length: usize) -> Self {
        let last = (length - 1) / BLOCK_ALIGNMENT;
        let shift = (last | 4).ilog2() - 2;
        let quarter = last >> shift;
        Self {
            index: 4 * shift as usize + quarter,
            size: ((quarter + 1) << shift) * BLOCK_ALIGNMENT,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_length_has_the_smallest_class_that_holds_it() {
        let (mut class, mut floor) = (Class::of(1), 0);
        assert_eq!(class, Class { index: 0, size: BLOCK_ALIGNMENT });
        while class.size <= isize::MAX as usize {
            assert_eq!([Class::of(floor + 1), Class::of(class.size)], [class; 2]);
            assert!(
                class.size - floor <= BLOCK_ALIGNMENT.max(floor / 4)
                    && class.size % BLOCK_ALIGNMENT == 0
            );
            let next = Class::of(class.size + 1);
            assert!(next.index == class.index + 1 && next.index < SIZES);
            (class, floor) = (next, class.size);
        }
    }
}
