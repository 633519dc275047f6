//! Memory on a CUDA GPU.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};

use ucs::fork::Process;
use uct_cuda::{Allocation, Gpu, Place};

use crate::engine::operation::{Data, GpuData};
use crate::memory::check_range;
use crate::raw::{Sink, Source};
use crate::{Access, Context, Datatype, DatatypeMut, Error, Region, Result};

/// Bytes on a CUDA GPU, which any send, receive, put, get or list can take.
///
/// The processor never reaches them, so they are never lent as a slice, and clones share them.
/// Operations do not wait for the program's kernels: synchronize before posting one.
#[derive(Clone)]
pub struct GpuBuffer {
    place: Place,
    span: *mut [u8],
    process: Process,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: The span is only an address, which the driver follows.
unsafe impl Send for GpuBuffer {}
// SAFETY: As for `Send`.
unsafe impl Sync for GpuBuffer {}

impl GpuBuffer {
    /// Allocates `length` zeroed bytes on the GPU with the ordinal `device`. This starts CUDA.
    pub fn new(device: u32, length: usize) -> Result<Self> {
        Self::allocate(Place { gpu: Gpu::start(device)?, is_managed: false }, length)
    }

    /// Allocates as [`Self::new`] does, in managed memory. That is always staged.
    pub fn managed(device: u32, length: usize) -> Result<Self> {
        Self::allocate(Place { gpu: Gpu::start(device)?, is_managed: true }, length)
    }

    pub(crate) fn allocate(place: Place, length: usize) -> Result<Self> {
        let allocation = Allocation::new(place, length)?;
        Ok(Self::at(place, allocation.pointer(), length, allocation))
    }

    /// Wraps `length` bytes that other code has allocated, such as a framework's tensor. It fails if
    /// the CUDA driver does not know them as a GPU's.
    ///
    /// # Safety
    /// The bytes must stay allocated for as long as `owner` lives, and no reference may be made to them.
    pub unsafe fn from_raw(
        pointer: *mut u8,
        length: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let place = uct_cuda::detect(pointer)
            .ok_or_else(|| ucs::error!(InvalidParam, "{pointer:p} is not in a GPU's memory"))?;
        Ok(Self::at(place, pointer, length, owner))
    }

    fn at(
        place: Place,
        pointer: *mut u8,
        length: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let span = ptr::slice_from_raw_parts_mut(pointer, length);
        Self { place, span, process: Process::current(), _owner: Arc::new(owner) }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// The address of the first byte, for a kernel.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span.cast()
    }

    /// The GPU's ordinal.
    pub fn device(&self) -> u32 {
        self.place.gpu.ordinal()
    }

    /// A buffer that shares the bytes in `range`.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        let length = range.end.checked_sub(range.start);
        let length = length.ok_or_else(|| ucs::error!(InvalidParam, "{range:?} runs backwards"))?;
        Ok(Self { span: self.part(range.start, length)?, ..self.clone() })
    }

    /// Copies out the bytes from `offset`, and waits for that.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let mut data = Data::Gpu(self.staging(offset, into.len())?.into());
        let mut done = 0;
        while let count @ 1.. = data.stage(done, into.len() - done, false, false)? {
            data.read(done, &mut into[done..][..count]);
            done += count;
        }
        Ok(())
    }

    /// Copies `bytes` in from `offset`, and waits for that.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut data = self.staging(offset, bytes.len())?;
        data.write(0, bytes);
        Ok(data.settle()?)
    }

    fn staging(&self, offset: usize, length: usize) -> Result<GpuData> {
        self.process.is_current().then_some(()).ok_or(Error::Forked)?;
        Ok(GpuData::new(self.place, self.part(offset, length)?.into()))
    }

    fn part(&self, offset: usize, length: usize) -> Result<*mut [u8]> {
        check_range(offset as u64, length, self.len() as u64)?;
        Ok(ptr::slice_from_raw_parts_mut(self.as_ptr().wrapping_add(offset), length))
    }

    fn data(&self) -> Data {
        Sink::from(self.span).0.at(Some(self.place))
    }
}

// SAFETY: The owner keeps the bytes allocated.
unsafe impl Datatype for GpuBuffer {
    fn source(&mut self) -> Source {
        Source(self.data())
    }
}

// SAFETY: The owner keeps the bytes allocated, and no reference to them exists.
unsafe impl DatatypeMut for GpuBuffer {
    fn sink(&mut self) -> Sink {
        Sink(self.data())
    }
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({:p}, {} bytes on GPU {})", self.as_ptr(), self.len(), self.device())
    }
}

/// GPU memory that peers can put to and get from. Dropping it revokes its key, and waits for the
/// puts that peers' GPUs have begun.
#[derive(Debug)]
pub struct GpuRegion {
    pub(crate) region: Region,
    buffer: GpuBuffer,
}

impl GpuRegion {
    /// See [`Region::packed_key`].
    pub fn packed_key(&self) -> &[u8] {
        self.region.packed_key()
    }

    /// The memory.
    pub fn buffer(&self) -> &GpuBuffer {
        &self.buffer
    }
}

impl Context {
    /// Registers `buffer` for access by peers. Those on this host copy with their own GPU, and an
    /// adapter reaches the memory directly where it can. The owner need not progress for either.
    pub fn register_gpu(&self, buffer: &GpuBuffer, access: Access) -> Result<GpuRegion> {
        let (context, owner) = (self.in_this_process()?, Box::new(buffer.clone()));
        let memory = (uct::Buffer::new(buffer.as_ptr(), buffer.len()), buffer.place);
        // SAFETY: The owner keeps the memory, and the wrapper never lends the region.
        let region = unsafe { Region::on_gpu(&context, memory, access, Some(owner)) }?;
        Ok(GpuRegion { region, buffer: buffer.clone() })
    }
}
