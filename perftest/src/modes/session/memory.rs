//! Where a thread's buffers come from.

use ucp::{Access, GpuBuffer, GpuRegion, Region, Result};

use super::Setup;
use crate::options::{MemoryType, Selection};

pub(super) enum Memory {
    Known(Region),
    /// Memory that is not registered with the library, like most programs' messages.
    Private {
        start: *mut u8,
        _owner: Vec<u8>,
    },
    /// Memory on a GPU, with a mirror on the host in which payloads are made and checked.
    Gpu {
        buffer: GpuBuffer,
        region: Option<GpuRegion>,
        mirror: Region,
    },
}

impl Memory {
    pub(super) fn new(setup: &Setup, kind: MemoryType, access: Access) -> Result<Self> {
        let Setup { parameters, context, selection, length } = setup;
        let is_private = parameters.user_memory && !parameters.test.is_one_sided();
        let memory = if let Some(buffer) = kind.allocate(*length)? {
            let region =
                (!is_private).then(|| context.register_gpu(&buffer, access)).transpose()?;
            Self::Gpu { buffer, region, mirror: context.allocate(*length, Access::empty())? }
        } else if is_private {
            let mut owner = vec![0; *length];
            Self::Private { start: owner.as_mut_ptr(), _owner: owner }
        } else if parameters.user_memory || selection.as_ref().is_some_and(Selection::needs_heap) {
            Self::Known(context.register(vec![0; *length].into(), access)?)
        } else {
            Self::Known(context.allocate(*length, access)?)
        };
        if !parameters.on_demand {
            // Hide the pointer, or the compiler drops a write of zeros over freshly zeroed memory.
            let start = std::hint::black_box(memory.as_ptr());
            // SAFETY: No peer has a key yet. The write faults each page in before timing starts;
            // untouched pages would all be read from the kernel's one page of zeros.
            unsafe { start.write_bytes(0, *length) };
        }
        Ok(memory)
    }

    /// The first byte, in the host's memory.
    pub(super) fn as_ptr(&self) -> *mut u8 {
        match self {
            Self::Known(region) | Self::Gpu { mirror: region, .. } => region.as_ptr(),
            Self::Private { start, .. } => *start,
        }
    }

    pub(super) fn gpu_buffer(&self) -> Option<&GpuBuffer> {
        if let Self::Gpu { buffer, .. } = self { Some(buffer) } else { None }
    }

    pub(super) fn packed_key(&self) -> Option<&[u8]> {
        match self {
            Self::Gpu { region, .. } => region.as_ref().map(GpuRegion::packed_key),
            _ => self.region().map(Region::packed_key),
        }
    }

    pub(super) fn region(&self) -> Option<&Region> {
        let Self::Known(region) = self else { return None };
        Some(region)
    }
}
