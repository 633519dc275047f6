//! Finding out where memory is, allocating it, and exporting it to an adapter.

use std::ffi::c_int;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use rustix::io::{FdFlags, fcntl_setfd};
use ucs::{Result, log_debug};
use uct::{Access, Buffer, DmaBuffer, Domain, Registration};

use crate::Gpu;
use crate::driver::{Handle, attribute, call, code};
use crate::loaded::is_loaded;

const MEMORY_TYPE_DEVICE: u64 = 2;
const ATTACH_GLOBAL: u32 = 1;
const RANGE_HANDLE_DMA_BUF: c_int = 1;

/// Where some GPU memory is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// The context in which it is copied.
    pub gpu: &'static Gpu,
    /// Whether it is managed or, as UCX also counts it, from `cudaMallocAsync`. Such memory is shared
    /// with neither a process nor an adapter.
    pub is_managed: bool,
}

/// Asks the driver where `pointer` is, and returns `None` for the host's memory. The answer is never
/// cached, since we do not hear of a free, and the address may be used again.
pub fn detect(pointer: *const u8) -> Option<Place> {
    use attribute::{CONTEXT, DEVICE_ORDINAL, IS_MANAGED, MEMORY_TYPE, MEMPOOL_HANDLE};
    let wanted = [MEMORY_TYPE, IS_MANAGED, MEMPOOL_HANDLE, DEVICE_ORDINAL, CONTEXT];
    let [kind, is_managed, pool, ordinal, context] = attributes(pointer.addr() as u64, wanted);
    if kind != MEMORY_TYPE_DEVICE && is_managed == 0 {
        return None;
    }
    let gpu = match context {
        0 => Gpu::on(ordinal as c_int)?,
        _ => Gpu::of(Handle(context as usize), ordinal as c_int),
    };
    Some(Place { gpu, is_managed: is_managed | pool != 0 })
}

/// The `wanted` attributes of `address`. Each is zero if the driver does not know the address, or
/// has not been initialized. Hosts with CUDA are little-endian, so a word holds an attribute of any size.
pub(crate) fn attributes<const N: usize>(address: u64, wanted: [c_int; N]) -> [u64; N] {
    let mut values = [0; N];
    if is_loaded() {
        let places = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: There is a word for each attribute, and none is larger.
        unsafe {
            code!(cuPointerGetAttributes(N as u32, wanted.as_ptr(), places.as_ptr(), address))
        };
    }
    values
}

/// Takes over a descriptor that the driver has made.
///
/// # Safety
/// Nothing else may own `descriptor`.
pub(crate) unsafe fn adopt(descriptor: c_int) -> OwnedFd {
    // SAFETY: The caller passes a descriptor that has no owner.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    // This fails only for a descriptor that is not open.
    let _ = fcntl_setfd(&descriptor, FdFlags::CLOEXEC);
    descriptor
}

impl Place {
    /// Registers `memory` with an adapter for GPUDirect RDMA: as a dmabuf, or else by its address,
    /// which works where the kernel has `nvidia-peermem`.
    ///
    /// # Safety
    /// The memory must be at this place, and stay valid until the registration is dropped.
    pub unsafe fn register(
        self,
        domain: &Domain,
        memory: Buffer,
        access: Access,
    ) -> Result<Registration> {
        if self.is_managed {
            return Err(ucs::error!(Unsupported, "managed memory cannot be registered"));
        }
        let by_dmabuf = self.dmabuf(memory).and_then(|(file, offset)| {
            let dmabuf = DmaBuffer { descriptor: file.as_fd(), offset };
            // SAFETY: The caller keeps the memory valid, and the dmabuf holds it at that offset.
            unsafe { domain.register_device(memory, Some(dmabuf), access) }
        });
        // SAFETY: The caller keeps the memory valid.
        by_dmabuf
            .or_else(|why| unsafe { domain.register_device(memory, None, access).or(Err(why)) })
    }

    /// A dmabuf of the pages around `memory`, with the offset of its first byte.
    fn dmabuf(self, memory: Buffer) -> Result<(OwnedFd, u64)> {
        if !self.gpu.has_dmabuf() {
            return Err(ucs::error!(Unsupported, "the GPU's driver has no dmabuf support"));
        }
        let (page, mut descriptor) = (rustix::param::page_size(), -1);
        let offset = memory.pointer.addr() % page;
        let start = (memory.pointer.addr() - offset) as u64;
        let length = (offset + memory.length).next_multiple_of(page);
        // SAFETY: The driver checks the range, and stores a new descriptor.
        self.gpu.enter(|| unsafe {
            let kind = RANGE_HANDLE_DMA_BUF;
            call!(cuMemGetHandleForAddressRange(&mut descriptor, start, length, kind, 0))?;
            Ok((adopt(descriptor), offset as u64))
        })
    }
}

/// GPU memory that is freed when this is dropped.
#[derive(Debug)]
pub struct Allocation {
    place: Place,
    address: u64,
}

impl Allocation {
    /// Allocates `length` zeroed bytes.
    pub fn new(place: Place, length: usize) -> Result<Self> {
        let (gpu, size, mut address) = (place.gpu, length.max(1), 0);
        // SAFETY: Either call stores one address.
        let allocated = gpu.enter(|| unsafe {
            match place.is_managed {
                true => call!(cuMemAllocManaged(&mut address, size, ATTACH_GLOBAL)),
                false => call!(cuMemAlloc_v2(&mut address, size)),
            }
        });
        allocated
            .map_err(|it| it.context(format_args!("{length} bytes on GPU {}", gpu.ordinal)))?;
        let (allocation, stream) = (Self { place, address }, gpu.stream()?);
        // SAFETY: The range has just been allocated, and the stream belongs to the context.
        gpu.enter(|| unsafe { call!(cuMemsetD8Async(address, 0, size, stream.handle)) })?;
        gpu.wait(&stream).map(|()| allocation)
    }

    /// The first byte, which only the GPU may follow.
    pub fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: This is the allocation's only owner.
        let freed = self.place.gpu.enter(|| unsafe { call!(cuMemFree_v2(self.address)) });
        freed.unwrap_or_else(|error| log_debug!("{error}"));
    }
}
