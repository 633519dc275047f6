//! Pools that keep the allocator off the path of a message.

use std::ops::{Index, IndexMut};
use std::{fmt, mem};

use crate::{Error, Result};

const CHUNK: usize = 16;
/// Chunks that an empty pool keeps.
const KEPT_CHUNKS: usize = 256;

/// Values named by small numbers. It grows a chunk at a time, so entries never move, and reuses
/// the entry freed last, which is still in the cache.
///
/// ```
/// let mut pool = ucs::mpool::Pool::new();
/// let index = pool.insert("request");
/// assert_eq!(pool[index], "request");
/// assert_eq!(pool.remove(index), Some("request"));
/// assert!(pool.is_empty());
/// ```
pub struct Pool<T> {
    chunks: Vec<Box<[Slot<T>; CHUNK]>>,
    /// The head of the free list. The list ends with the first index of the next chunk to be
    /// added, so the bounds check is also the test for a full pool.
    free: u32,
    len: u32,
}

enum Slot<T> {
    Free { next: u32 },
    Used(T),
}

impl<T> Pool<T> {
    /// An empty pool. It allocates nothing yet.
    pub const fn new() -> Self {
        Self { chunks: Vec::new(), free: 0, len: 0 }
    }

    /// Stores `value` and returns its index.
    #[inline]
    pub fn insert(&mut self, value: T) -> u32 {
        if self.free as usize / CHUNK >= self.chunks.len() {
            self.grow();
        }
        self.try_insert_with(|| value).expect("the head of the free list is free")
    }

    /// Stores the value that `make` returns, unless the pool would have to grow. The value is built
    /// in place, which saves moving a large one.
    #[inline(always)]
    pub fn try_insert_with(&mut self, make: impl FnOnce() -> T) -> Option<u32> {
        let index = self.free;
        let slot = self.slot_mut(index)?;
        let &mut Slot::Free { next } = slot else { return None };
        // A free slot owns nothing. Calling its drop glue would force the value onto the stack.
        mem::forget(mem::replace(slot, Slot::Used(make())));
        self.free = next;
        self.len += 1;
        Some(index)
    }

    /// Takes a value out. When that empties a pool of more than 4096 entries, the rest are freed.
    #[inline]
    pub fn remove(&mut self, index: u32) -> Option<T> {
        let next = self.free;
        let slot = self.slot_mut(index).filter(|slot| matches!(slot, Slot::Used(_)))?;
        let Slot::Used(value) = mem::replace(slot, Slot::Free { next }) else { unreachable!() };
        self.on_freed(index);
        Some(value)
    }

    /// Drops a value in its place, which saves moving a large one.
    #[inline(always)]
    pub fn delete(&mut self, index: u32) {
        let next = self.free;
        if let Some(slot @ Slot::Used(_)) = self.slot_mut(index) {
            *slot = Slot::Free { next };
            self.on_freed(index);
        }
    }

    /// Frees the slot of a value that is known to own nothing, without dropping the value.
    #[inline(always)]
    pub fn forget(&mut self, index: u32) {
        let next = self.free;
        if let Some(slot @ Slot::Used(_)) = self.slot_mut(index) {
            mem::forget(mem::replace(slot, Slot::Free { next }));
            self.on_freed(index);
        }
    }

    /// The value at `index`, which may be any number.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.chunks.get(index as usize / CHUNK)?[index as usize % CHUNK].value()
    }

    /// The value at `index`, which may be any number.
    #[inline]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        match self.slot_mut(index)? {
            Slot::Used(value) => Some(value),
            Slot::Free { .. } => None,
        }
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether there is no value.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of values that fit without allocating. Every index in use is below it.
    pub fn capacity(&self) -> usize {
        self.chunks.len() * CHUNK
    }

    /// The values in order of index.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        let slots = (0..).zip(self.chunks.iter().flat_map(|chunk| chunk.iter()));
        slots.filter_map(|(index, slot)| Some((index, slot.value()?))).take(self.len())
    }

    #[inline]
    fn slot_mut(&mut self, index: u32) -> Option<&mut Slot<T>> {
        Some(&mut self.chunks.get_mut(index as usize / CHUNK)?[index as usize % CHUNK])
    }

    #[inline(always)]
    fn on_freed(&mut self, index: u32) {
        self.free = index;
        self.len -= 1;
        if self.chunks.len() > KEPT_CHUNKS && self.len == 0 {
            self.shrink();
        }
    }

    #[cold]
    fn grow(&mut self) {
        let end = u32::try_from(self.capacity() + CHUNK).expect("a pool has under 2^32 entries");
        // The slots are collected, because an array of large values would pass through the stack.
        let slots: Box<[_]> = (self.free + 1..=end).map(|next| Slot::Free { next }).collect();
        let Ok(chunk) = slots.try_into() else { unreachable!("the free list ends at capacity") };
        self.chunks.push(chunk);
    }

    #[cold]
    fn shrink(&mut self) {
        self.chunks.truncate(KEPT_CHUNKS);
        self.chunks.shrink_to_fit();
        for (next, slot) in (1..).zip(self.chunks.iter_mut().flat_map(|chunk| chunk.iter_mut())) {
            *slot = Slot::Free { next };
        }
        self.free = 0;
    }
}

impl<T> Slot<T> {
    #[inline]
    fn value(&self) -> Option<&T> {
        match self {
            Self::Used(value) => Some(value),
            Self::Free { .. } => None,
        }
    }
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Index<u32> for Pool<T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("the pool has no value at this index")
    }
}

impl<T> IndexMut<u32> for Pool<T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.get_mut(index).expect("the pool has no value at this index")
    }
}

impl<T: fmt::Debug> fmt::Debug for Pool<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

const SMALLEST_BUFFER: usize = 32;
/// The largest size class, and the most bytes that any one class keeps. A bound for each class
/// stops a burst of one size from crowding out the others.
const CLASS_BYTES: usize = 1 << 20;
const CLASSES: usize = (CLASS_BYTES / SMALLEST_BUFFER).ilog2() as usize + 1;

/// Spare byte buffers in power-of-two size classes up to 1 MiB, at most 1 MiB in each.
///
/// ```
/// let mut pool = ucs::mpool::BufferPool::default();
/// let mut buffer = pool.take(100)?;
/// buffer.extend_from_slice(b"payload");
/// pool.give(buffer);
/// assert!(pool.take(100)?.is_empty());
/// # Ok::<(), ucs::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct BufferPool {
    classes: [SizeClass; CLASSES],
}

#[derive(Debug, Default)]
struct SizeClass {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl BufferPool {
    /// An empty buffer with room for at least `capacity` bytes. The size may come from a peer:
    /// one that cannot be allocated is an error.
    #[inline]
    pub fn take(&mut self, capacity: usize) -> Result<Vec<u8>> {
        if capacity > CLASS_BYTES {
            return allocate(capacity);
        }
        let capacity = capacity.max(SMALLEST_BUFFER).next_power_of_two();
        let class = self.class(capacity);
        let Some(buffer) = class.buffers.pop() else { return allocate(capacity) };
        class.bytes -= buffer.capacity();
        Ok(buffer)
    }

    /// Keeps any buffer for reuse, or frees it if there are enough of its size.
    #[inline]
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        let capacity = buffer.capacity();
        if !(SMALLEST_BUFFER..=CLASS_BYTES).contains(&capacity) {
            return;
        }
        let class = self.class(capacity);
        if class.bytes + capacity <= CLASS_BYTES && class.buffers.try_reserve(1).is_ok() {
            buffer.clear();
            class.bytes += capacity;
            class.buffers.push(buffer);
        }
    }

    /// Returns the bytes in the spare buffers.
    pub fn spare_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.bytes).sum()
    }

    #[inline]
    fn class(&mut self, capacity: usize) -> &mut SizeClass {
        &mut self.classes[(capacity / SMALLEST_BUFFER).ilog2() as usize]
    }
}

/// An empty buffer with room for `capacity` bytes, or an error if there is no memory for that.
pub fn allocate(capacity: usize) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    match buffer.try_reserve_exact(capacity) {
        Ok(()) => Ok(buffer),
        Err(_) => Err(Error::out_of_memory(capacity)),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::Status;

    proptest! {
        #[test]
        fn a_pool_behaves_like_a_map(
            steps in prop::collection::vec(prop::option::of(0..200u32), 0..600),
        ) {
            let (mut pool, mut model) = (Pool::new(), BTreeMap::new());
            for (value, step) in steps.into_iter().enumerate() {
                match step {
                    None => prop_assert_eq!(model.insert(pool.insert(value), value), None),
                    Some(index) => prop_assert_eq!(pool.remove(index), model.remove(&index)),
                }
                prop_assert_eq!(pool.len(), model.len());
            }
            prop_assert!(pool.iter().eq(model.iter().map(|(&index, value)| (index, value))));
        }
    }

    #[test]
    fn entries_stay_put_and_the_last_freed_is_reused() {
        let mut pool = Pool::new();
        let first = pool.insert(0);
        let address = &raw const pool[first];
        (1..1000).for_each(|value| _ = pool.insert(value));
        assert_eq!(&raw const pool[first], address);
        pool.remove(700);
        pool.remove(3);
        assert_eq!([pool.insert(0), pool.insert(0), pool.insert(0)], [3, 700, 1000]);
        assert_eq!(pool.get(u32::MAX), None);
    }

    #[test]
    fn an_emptied_pool_shrinks_and_grows_again() {
        let mut pool = Pool::new();
        for _ in 0..2 {
            (0..10_000).for_each(|value| assert_eq!(pool.insert(value), value));
            (0..10_000).for_each(|index| assert_eq!(pool.remove(index), Some(index)));
            assert_eq!(pool.capacity(), 4096);
        }
    }

    #[test]
    fn a_buffer_is_reused_only_for_sizes_that_fit() {
        let mut pool = BufferPool::default();
        let odd = vec![1; 100];
        let address = odd.as_ptr();
        pool.give(odd);
        for size in [0, 101, CLASS_BYTES, CLASS_BYTES + 1] {
            assert!(pool.take(size).unwrap().capacity() >= size);
        }
        let reused = pool.take(64).unwrap();
        assert_eq!((reused.as_ptr(), reused.len()), (address, 0));
    }

    #[test]
    fn spare_buffers_are_bounded() {
        let mut pool = BufferPool::default();
        for size in [0, 8192, 2 * CLASS_BYTES] {
            (0..500).for_each(|_| pool.give(Vec::with_capacity(size)));
        }
        let kept = pool.classes.iter().flat_map(|class| &class.buffers).map(Vec::capacity);
        assert_eq!(kept.sum::<usize>(), CLASS_BYTES);
    }

    #[test]
    fn an_absurd_size_is_an_error() {
        for size in [isize::MAX as usize, usize::MAX] {
            assert_eq!(BufferPool::default().take(size).unwrap_err().status(), Status::NoMemory);
        }
    }
}
