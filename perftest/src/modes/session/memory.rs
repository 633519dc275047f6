//! Where a thread's buffers come from.

use ucp::{Access, Region, Result};

use super::Setup;
use crate::options::Selection;

pub(super) enum Memory {
    Known(Region),
    /// Memory that is not registered with the library, like most programs' messages.
    Private {
        start: *mut u8,
        _owner: Vec<u8>,
    },
}

impl Memory {
    pub(super) fn new(setup: &Setup, access: Access) -> Result<Self> {
        let Setup { parameters, context, selection, length } = setup;
        let memory = if parameters.user_memory && !parameters.test.is_one_sided() {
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

    pub(super) fn as_ptr(&self) -> *mut u8 {
        match self {
            Self::Known(region) => region.as_ptr(),
            Self::Private { start, .. } => *start,
        }
    }

    pub(super) fn region(&self) -> Option<&Region> {
        let Self::Known(region) = self else { return None };
        Some(region)
    }
}
