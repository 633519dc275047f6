//! Registered memory for tensors, and the one place where it becomes a slice.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{fmt, slice};

use parking_lot::Mutex;
use ucp::mode::Multi;
use ucp::{Context, Endpoint, GpuBuffer, GpuRegion, Grant, Region};

use crate::allocator::{Block, Slab, SlabAllocator};
use crate::tensor::Storage;
use crate::{Error, PoolUsage, Result};

/// The memory of an exchange's tensors. It is registered in slabs as the need grows, and then
/// reused.
///
/// Clones are handles to the same pool, and may go to any thread.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    context: Context,
    max_tensor_bytes: usize,
    allocator: Mutex<SlabAllocator>,
}

/// The memory of a slab.
pub(crate) enum Memory {
    Host(Region),
    Gpu(GpuRegion),
}

impl Memory {
    /// The region, for its key, its guard and its grants only.
    pub(crate) fn region(&self) -> &Region {
        match self {
            Self::Host(region) => region,
            // SAFETY: This crate never reads or writes through a region, or sends one.
            Self::Gpu(region) => unsafe { ucp::raw::gpu::region_of(region) },
        }
    }
}

/// A buffer that no peer may write.
pub(crate) struct PoolBuffer {
    pool: Pool,
    block: ManuallyDrop<Block>,
    length: usize,
    is_quarantined: bool,
}

/// A buffer that one peer may write. A connection can end while its peer still writes, so dropping
/// this without [revoking](Self::revoke) it quarantines the buffer.
pub(crate) struct GrantedBuffer {
    buffer: PoolBuffer,
    grant: Grant<Multi>,
}

impl Pool {
    pub(crate) fn new(context: &Context, max_tensor_bytes: usize, max_bytes: usize) -> Self {
        Self(Arc::new(Shared {
            context: context.clone(),
            max_tensor_bytes: max_tensor_bytes.min(isize::MAX as usize),
            allocator: Mutex::new(SlabAllocator::new(max_bytes)),
        }))
    }

    /// How much memory the pool holds and uses.
    pub fn usage(&self) -> PoolUsage {
        self.0.allocator.lock().usage
    }

    /// Gives back the slabs that hold no tensor. At its limit the pool does so by itself.
    pub fn trim(&self) {
        self.0.allocator.lock().trim();
    }

    /// Fails in a forked child, which may share the slabs that its parent still allocates from.
    pub(crate) fn check_process(&self) -> Result<()> {
        Ok(self.0.context.check_process()?)
    }

    /// Allocates `length` bytes, on any `gpu`, without clearing them. A length of zero needs no buffer.
    pub(crate) fn allocate(&self, length: usize, gpu: Option<u32>) -> Result<Option<PoolBuffer>> {
        let Shared { context, max_tensor_bytes: limit, allocator } = &*self.0;
        self.check_process()?;
        if length > *limit {
            return Err(Error::TooLarge { length, limit: *limit });
        }
        if length == 0 {
            return Ok(None);
        }
        let block = ManuallyDrop::new(allocator.lock().take(context, length, gpu)?);
        Ok(Some(PoolBuffer { pool: self.clone(), block, length, is_quarantined: false }))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.usage()).finish()
    }
}

impl PoolBuffer {
    /// A tensor's storage, which returns the block to the pool once its last handle is dropped.
    #[inline]
    pub(crate) fn into_storage(self) -> Result<Storage> {
        if !self.is_on_gpu() {
            return Ok(Storage::Host(Arc::new(self)));
        }
        // SAFETY: The buffer keeps its slab, and makes no reference to a GPU's bytes.
        Ok(Storage::Gpu(unsafe { GpuBuffer::from_raw(self.start(), self.length, self) }?))
    }

    fn is_on_gpu(&self) -> bool {
        matches!(self.block.slab.memory, Memory::Gpu(_))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        assert!(!self.is_on_gpu());
        // SAFETY: The block is ours alone, and its slab is initialised and lives as long. Emulated
        // puts are refused without a grant. Peers that write directly are trusted to write only the
        // buffers that are granted to them.
        unsafe { slice::from_raw_parts(self.start(), self.length) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(!self.is_on_gpu());
        // SAFETY: The block is ours alone and initialised, and no peer has a grant to write it.
        unsafe { slice::from_raw_parts_mut(self.start(), self.length) }
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn grant_to(mut self, endpoint: &Endpoint<Multi>) -> Result<GrantedBuffer> {
        let grant =
            endpoint.grant(self.block.slab.memory.region(), self.block.offset, self.length)?;
        self.is_quarantined = true;
        Ok(GrantedBuffer { buffer: self, grant })
    }

    fn start(&self) -> *mut u8 {
        self.block.slab.memory.region().as_ptr().wrapping_add(self.block.offset)
    }
}

impl Drop for PoolBuffer {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.pool.check_process().is_err() {
            return;
        }
        // SAFETY: The block is never used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        self.pool.0.allocator.lock().release_block(block, self.is_quarantined);
    }
}

impl GrantedBuffer {
    pub(crate) fn place(&self) -> (&Slab, usize) {
        (&self.buffer.block.slab, self.buffer.block.offset)
    }

    /// Takes the buffer back, once the peer has said that it will write no more.
    pub(crate) fn revoke(self) -> PoolBuffer {
        let Self { mut buffer, grant } = self;
        drop(grant);
        buffer.is_quarantined = false;
        buffer
    }
}
