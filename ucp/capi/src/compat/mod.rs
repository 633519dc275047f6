//! The deprecated calls of `ucp_compat.h`. Each builds the options for its `_nbx` successor.

mod callbacks;
pub mod messages;
pub mod rma;
pub mod setup;

use std::ffi::c_void;

use ucp::{Error, Result};

use crate::api::*;
use crate::entry::{as_status, entry};
use crate::request::{ucp_request_check_status, ucp_request_free};
use crate::request_param::no_options;
use crate::worker::{Worker, ucp_worker_progress};

/// The number of idle progress calls after which a blocking call starts to yield the processor.
const SPINS: u32 = 1000;

impl ucp_request_param {
    /// The options for a caller that has allocated the request, and will poll it.
    fn in_place(request: *mut c_void) -> Self {
        Self { request, ..no_options() }
            .with(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FAST_CMPL)
    }

    fn with(self, bits: u32) -> Self {
        Self { op_attr_mask: self.op_attr_mask | bits, ..self }
    }

    fn typed(self, datatype: ucp_datatype_t) -> Self {
        Self { datatype, ..self }.with(UCP_OP_ATTR_FIELD_DATATYPE)
    }

    fn flagged(self, flags: u32) -> Self {
        Self { flags, ..self }.with(UCP_OP_ATTR_FIELD_FLAGS)
    }
}

/// Frees the request of a pending operation, which continues, and returns the status.
unsafe fn detach(pointer: ucs_status_ptr_t) -> ucs_status_t {
    as_status(pointer).unwrap_or_else(|| {
        ucp_request_free(pointer);
        UCS_INPROGRESS
    })
}

/// Posts an operation, and progresses until it ends. The lock is released between progress calls.
unsafe fn block(
    name: &str,
    worker: Result<*const Worker>,
    post: impl FnOnce(ucp_request_param_t) -> ucs_status_ptr_t,
) -> ucs_status_t {
    entry(name, || {
        let worker = worker?;
        if Worker::enter(worker)?.is_progressing.get() {
            return Err(Error::Reentered);
        }
        let request = post(no_options().with(UCP_OP_ATTR_FLAG_FAST_CMPL));
        if let Some(status) = as_status(request) {
            return Ok(status);
        }
        let mut spins = 0;
        while ucp_request_check_status(request) == UCS_INPROGRESS {
            spins =
                if ucp_worker_progress(worker.cast_mut()) == 0 { SPINS.min(spins + 1) } else { 0 };
            if spins == SPINS {
                std::thread::yield_now();
            }
        }
        let status = ucp_request_check_status(request);
        ucp_request_free(request);
        Ok(status)
    })
}
