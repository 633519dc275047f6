//! Reading `ucp_request_param_t`, which holds the options of every operation.

use std::ffi::c_void;
use std::mem;

use ucp::Result;

use crate::api::*;
use crate::entry::null;
use crate::masked::{Masked, field};

/// The options that the program passed to an operation.
pub(crate) type RequestParam = Masked<ucp_request_param_t, u32>;

/// Checks that the argument `param` is not null.
#[inline(always)]
pub(crate) unsafe fn request_param(param: *const ucp_request_param_t) -> Result<RequestParam> {
    RequestParam::new(param).ok_or_else(|| null("param"))
}

/// Returns options whose mask is empty.
pub(crate) fn no_options() -> ucp_request_param_t {
    // SAFETY: Every field is a number, or a pointer that may be null.
    unsafe { mem::zeroed() }
}

/// Defines a reader for each field, and `copy`.
macro_rules! readers {
    ($($field:ident: $type:ty = $bit:ident;)*) => {
        impl RequestParam {
            $(#[inline(always)]
            pub(crate) fn $field(self) -> Option<$type> {
                // SAFETY: The caller of `new` promised that each field in the mask is valid.
                unsafe { field!(self.$field, $bit) }
            })*

            /// Returns a full-length structure with the same options, which the caller may change.
            pub(crate) fn copy(self) -> ucp_request_param_t {
                let empty = no_options();
                ucp_request_param_t {
                    op_attr_mask: self.mask(),
                    flags: self.flags(),
                    $($field: self.$field().unwrap_or(empty.$field),)*
                }
            }
        }
    };
}

readers! {
    request: *mut c_void = UCP_OP_ATTR_FIELD_REQUEST;
    cb: ucp_request_param_cb = UCP_OP_ATTR_FIELD_CALLBACK;
    datatype: ucp_datatype_t = UCP_OP_ATTR_FIELD_DATATYPE;
    user_data: *mut c_void = UCP_OP_ATTR_FIELD_USER_DATA;
    reply_buffer: *mut c_void = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    memory_type: ucs_memory_type_t = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    memh: ucp_mem_h = UCP_OP_ATTR_FIELD_MEMH;
    recv_info: ucp_request_param_recv_info = UCP_OP_ATTR_FIELD_RECV_INFO;
    remote_datatype: ucp_datatype_t = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
    remote: *const c_void = UCP_OP_ATTR_FIELD_REMOTE;
    remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT;
}

impl RequestParam {
    /// The operation's flags, or zero if the mask lacks them.
    #[inline(always)]
    pub(crate) fn flags(self) -> u32 {
        // SAFETY: The caller of `new` promised that each field in the mask is valid.
        unsafe { field!(self.flags, UCP_OP_ATTR_FIELD_FLAGS) }.unwrap_or(0)
    }
}
