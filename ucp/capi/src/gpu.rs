//! Finding out whether the program's buffers are on a GPU. Programs pass such pointers unannounced.

use std::ffi::c_void;

use ucp::raw::gpu::{self, Gpu, Place};
use ucp::{GpuBuffer, Result, Word};

use crate::api::*;
use crate::entry::{status_of, unsupported};
use crate::request_param::RequestParam;

/// Where an operation's `buffers` are, if any is on a GPU. A handle, or the word that they are the
/// host's, is trusted, and saves asking the driver.
pub(crate) unsafe fn locate(
    param: RequestParam,
    mut buffers: impl Iterator<Item = *mut [u8]>,
) -> Option<Place> {
    match (param.memh().and_then(|handle| handle.as_ref()), param.memory_type()) {
        _ if !gpu::may_be_loaded() => None,
        (Some(region), _) => gpu::place_of(&region.0),
        (None, Some(UCS_MEMORY_TYPE_HOST)) => None,
        (None, _) => {
            buffers.find_map(|it| if it.is_empty() { None } else { gpu::detect(it.cast()) })
        }
    }
}

/// Reads an atomic operation's operand, which may be on a GPU.
#[inline(always)]
pub(crate) unsafe fn load<W: Word>(pointer: *const c_void) -> Result<W> {
    let mut bytes = [0; 8];
    if gpu::may_be_loaded()
        && let Some(buffer) = buffer_at(pointer.cast_mut(), size_of::<W>())
    {
        buffer.read(0, &mut bytes[..size_of::<W>()])?;
        return Ok(bytes.as_ptr().cast::<W>().read_unaligned());
    }
    Ok(pointer.cast::<W>().read_unaligned())
}

/// Writes an atomic operation's result, which may be on a GPU.
#[inline(never)]
pub(crate) unsafe fn store(pointer: *mut c_void, width: u8, word: u64) -> ucs_status_t {
    let (narrow, wide) = ((word as u32).to_ne_bytes(), word.to_ne_bytes());
    match gpu::may_be_loaded().then(|| buffer_at(pointer, width.into())).flatten() {
        Some(buffer) => {
            let written = buffer.write(0, if width == 4 { &narrow } else { &wide });
            return written.map_or_else(|error| status_of(&error), |()| UCS_OK);
        }
        None if width == 4 => pointer.cast::<[u8; 4]>().write(narrow),
        None => pointer.cast::<[u8; 8]>().write(wide),
    }
    UCS_OK
}

#[cold]
unsafe fn buffer_at(pointer: *mut c_void, length: usize) -> Option<GpuBuffer> {
    gpu::detect(pointer.cast()).and_then(|_| GpuBuffer::from_raw(pointer.cast(), length, ()).ok())
}

/// Fails unless this process can have memory of the type that the program has named.
pub(crate) fn check_type(memory_type: ucs_memory_type_t) -> Result<()> {
    match memory_type {
        UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN => Ok(()),
        UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED if gpu::may_be_loaded() => Ok(()),
        UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED => {
            Err(unsupported("CUDA memory, where CUDA is not loaded or UCX_TLS leaves it out,"))
        }
        _ => Err(unsupported("memory other than the host's and CUDA's")),
    }
}

/// Where to allocate memory of a type: on the GPU that the program uses, or else on the first.
pub(crate) fn place_for(
    context: &ucp::Context,
    memory_type: ucs_memory_type_t,
) -> Result<Option<Place>> {
    let is_managed = memory_type == UCS_MEMORY_TYPE_CUDA_MANAGED;
    if !(is_managed || memory_type == UCS_MEMORY_TYPE_CUDA) || !gpu::is_available(context) {
        return check_type(memory_type).map(|()| None);
    }
    Ok(Some(Place { gpu: Gpu::running().map_or_else(|| Gpu::start(0), Ok)?, is_managed }))
}

pub(crate) fn type_of(place: Option<Place>) -> ucs_memory_type_t {
    match place {
        None => UCS_MEMORY_TYPE_HOST,
        Some(Place { is_managed: false, .. }) => UCS_MEMORY_TYPE_CUDA,
        Some(Place { is_managed: true, .. }) => UCS_MEMORY_TYPE_CUDA_MANAGED,
    }
}

/// The mask of the types of memory that `context` takes.
pub(crate) fn types(context: &ucp::Context) -> u64 {
    let cuda = 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED;
    1 << UCS_MEMORY_TYPE_HOST | if gpu::is_available(context) { cuda } else { 0 }
}
