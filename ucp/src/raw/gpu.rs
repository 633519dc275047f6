//! GPU memory behind bare pointers, for the C library, the tensors and the tools.

pub use uct_cuda::{Device, Gpu, Place, detect, devices, has_driver, may_be_loaded};

use super::{Options, Posted, Sink, Source, Token};
use crate::engine::owner;
use crate::engine::proto::rma;
use crate::mode::Mode;
use crate::{Access, Context, Endpoint, GpuBuffer, GpuRegion, Region, RemoteKey, Result, Worker};

/// Whether this host has a CUDA driver, and the context's settings do not leave it out.
pub fn is_available(context: &Context) -> bool {
    context.0.settings.allows_cuda() && has_driver()
}

/// Fails, with the reason, if the context's settings keep it from mapping its peers' GPU memory.
pub fn check_cuda_ipc(context: &Context) -> Result<()> {
    Ok(context.0.settings.check_cuda_ipc()?)
}

/// Has [`may_be_loaded`] follow the program's loading of CUDA, unless the settings leave that out.
pub fn watch(context: &Context) {
    if context.0.settings.allows_cuda() {
        uct_cuda::watch();
    }
}

/// Marks the buffers of `source` as being at `place`, if that is given.
#[inline]
pub fn source_at(source: Source, place: Option<Place>) -> Source {
    Source(source.0.at(place))
}

/// Marks the buffers of `sink` as being at `place`, if that is given.
#[inline]
pub fn sink_at(sink: Sink, place: Option<Place>) -> Sink {
    Sink(sink.0.at(place))
}

/// Does what [`put_list`](super::put_list) does if `need` is to write, and otherwise what
/// [`get_list`](super::get_list) does. With a `place`, that GPU copies the blocks.
///
/// # Safety
/// As for those.
pub unsafe fn transfer_list<'a, M: Mode>(
    endpoint: &Endpoint<M>,
    blocks: impl Iterator<Item = (*mut [u8], &'a RemoteKey, u64)> + Clone,
    place: Option<Place>,
    (need, notice): (Access, Option<u32>),
    options: Options,
) -> Result<Posted> {
    let blocks = (blocks.map(|(span, key, offset)| (span, &key.0, offset)), place);
    // SAFETY: The caller keeps this function's contract.
    unsafe {
        rma::post_list(
            &mut *endpoint.engine()?,
            endpoint.connection(),
            blocks,
            need,
            notice,
            options,
        )
    }
}

/// Does what [`register`](super::register) does, for memory at `place`.
///
/// # Safety
/// As for that. The region must not be read, written, or used as a buffer.
pub unsafe fn register(
    context: &Context,
    (memory, place): (*mut [u8], Place),
    access: Access,
) -> Result<Region> {
    let memory = (uct::Buffer::new(memory.cast(), memory.len()), place);
    // SAFETY: The caller keeps this function's contract.
    unsafe { Region::on_gpu(&context.in_this_process()?, memory, access, None) }
}

/// Allocates a region at `place`.
///
/// # Safety
/// The region must not be read, written, or used as a buffer.
pub unsafe fn allocate(
    context: &Context,
    place: Place,
    length: usize,
    access: Access,
) -> Result<Region> {
    Ok(context.register_gpu(&GpuBuffer::allocate(place, length)?, access)?.region)
}

/// The region inside a [`GpuRegion`], to guard it or to grant a part of it.
///
/// # Safety
/// The region must not be read, written, or used as a buffer.
pub unsafe fn region_of(region: &GpuRegion) -> &Region {
    &region.region
}

/// Where the memory of a region is, if it is on a GPU.
#[inline]
pub fn place_of(region: &Region) -> Option<Place> {
    region.place()
}

/// Where the buffer of a pending operation is, if it is on a GPU.
pub fn place_of_pending<M: Mode>(worker: &Worker<M>, token: Token) -> Result<Option<Place>> {
    worker.shared.engine().map(|mut engine| owner::place(&mut engine, token.0))
}
