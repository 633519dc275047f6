//! Registered buffers of one size, for sends and receives.

use std::sync::Arc;

use ucs::{Pages, Result};

use crate::region::MemoryRegion;
use crate::{Port, sys};

const CACHE_LINE: usize = 64;

/// Buffers that start on cache lines, and are known by their index. The pool grows only when it is
/// told to, and never shrinks.
pub struct BufferPool {
    /// The scatter-gather entry of each whole buffer.
    buffers: Vec<sys::ibv_sge>,
    /// The buffer that was freed last is taken first, while it is still in the cache.
    free: Vec<u32>,
    /// A region is dropped before its pages, so the device never reaches freed memory.
    chunks: Vec<(MemoryRegion, Pages)>,
    size: usize,
    port: Arc<Port>,
}

impl BufferPool {
    /// A pool of `count` buffers, at least one, of `size` bytes each.
    pub fn new(port: &Arc<Port>, size: usize, count: usize) -> Result<Self> {
        let (buffers, free, chunks) = Default::default();
        let mut pool = Self { buffers, free, chunks, size, port: port.clone() };
        pool.grow(count).map(|()| pool)
    }

    /// Adds `count` buffers, with one registration.
    pub fn grow(&mut self, count: usize) -> Result<()> {
        let stride = self.size.next_multiple_of(CACHE_LINE);
        let length = stride.saturating_mul(count);
        let (pages, access) = (Pages::huge(length)?, sys::IBV_ACCESS_LOCAL_WRITE);
        // SAFETY: The pages outlive the region.
        let region = unsafe { MemoryRegion::new(&self.port, pages.start(), length, access) }?;
        let (start, first) = (pages.start().expose_provenance(), self.buffers.len());
        self.buffers.extend((0..count).map(|index| sys::ibv_sge {
            addr: (start + index * stride) as u64,
            length: self.size as u32,
            lkey: region.lkey(),
        }));
        self.free.reserve(self.buffers.len() - self.free.len());
        self.free.extend((first as u32..self.buffers.len() as u32).rev());
        self.chunks.push((region, pages));
        Ok(())
    }

    /// The number of buffers, free or not.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.buffers.len()
    }

    /// The number of free buffers.
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// The buffer that [`Self::take`] would give.
    #[inline]
    pub fn peek(&self) -> Option<u32> {
        self.free.last().copied()
    }

    /// Takes a free buffer.
    #[inline]
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    /// Gives back a buffer that the device is done with.
    #[inline]
    pub fn give(&mut self, index: u32) {
        debug_assert!(self.free.len() < self.buffers.len(), "a buffer was given back twice");
        self.free.push(index);
    }

    /// The first byte of a buffer. It stays in place while the pool lives.
    #[inline]
    pub fn pointer(&self, index: u32) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.buffers[index as usize].addr as usize)
    }

    /// The first `length` bytes of a buffer, or all of it if it is shorter, for a work request.
    #[inline]
    pub fn sge(&self, index: u32, length: usize) -> sys::ibv_sge {
        sys::ibv_sge { length: length.min(self.size) as u32, ..self.buffers[index as usize] }
    }
}
