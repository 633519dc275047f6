//! Status codes.

use std::ffi::{c_char, c_void};

/// How a call or an operation went. Errors are negative.
pub type ucs_status_t = i8;

/// NULL for an operation that is complete, an error status, or else a request.
pub type ucs_status_ptr_t = *mut c_void;

pub const UCS_OK: ucs_status_t = 0;
pub const UCS_INPROGRESS: ucs_status_t = 1;
pub const UCS_ERR_NO_MESSAGE: ucs_status_t = -1;
pub const UCS_ERR_NO_RESOURCE: ucs_status_t = -2;
pub const UCS_ERR_IO_ERROR: ucs_status_t = -3;
pub const UCS_ERR_NO_MEMORY: ucs_status_t = -4;
pub const UCS_ERR_INVALID_PARAM: ucs_status_t = -5;
pub const UCS_ERR_UNREACHABLE: ucs_status_t = -6;
pub const UCS_ERR_INVALID_ADDR: ucs_status_t = -7;
pub const UCS_ERR_NOT_IMPLEMENTED: ucs_status_t = -8;
pub const UCS_ERR_MESSAGE_TRUNCATED: ucs_status_t = -9;
pub const UCS_ERR_NO_PROGRESS: ucs_status_t = -10;
pub const UCS_ERR_BUFFER_TOO_SMALL: ucs_status_t = -11;
pub const UCS_ERR_NO_ELEM: ucs_status_t = -12;
pub const UCS_ERR_SOME_CONNECTS_FAILED: ucs_status_t = -13;
pub const UCS_ERR_NO_DEVICE: ucs_status_t = -14;
pub const UCS_ERR_BUSY: ucs_status_t = -15;
pub const UCS_ERR_CANCELED: ucs_status_t = -16;
pub const UCS_ERR_SHMEM_SEGMENT: ucs_status_t = -17;
pub const UCS_ERR_ALREADY_EXISTS: ucs_status_t = -18;
pub const UCS_ERR_OUT_OF_RANGE: ucs_status_t = -19;
pub const UCS_ERR_TIMED_OUT: ucs_status_t = -20;
pub const UCS_ERR_EXCEEDS_LIMIT: ucs_status_t = -21;
pub const UCS_ERR_UNSUPPORTED: ucs_status_t = -22;
pub const UCS_ERR_REJECTED: ucs_status_t = -23;
pub const UCS_ERR_NOT_CONNECTED: ucs_status_t = -24;
pub const UCS_ERR_CONNECTION_RESET: ucs_status_t = -25;
pub const UCS_ERR_FIRST_LINK_FAILURE: ucs_status_t = -40;
pub const UCS_ERR_LAST_LINK_FAILURE: ucs_status_t = -59;
pub const UCS_ERR_FIRST_ENDPOINT_FAILURE: ucs_status_t = -60;
pub const UCS_ERR_ENDPOINT_TIMEOUT: ucs_status_t = -80;
pub const UCS_ERR_LAST_ENDPOINT_FAILURE: ucs_status_t = -89;
pub const UCS_ERR_LAST: ucs_status_t = -100;

/// A few words for a status.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    let text = match status {
        UCS_OK => c"success",
        UCS_INPROGRESS => c"in progress",
        UCS_ERR_NO_MESSAGE => c"no message is waiting",
        UCS_ERR_NO_RESOURCE => c"no room now",
        UCS_ERR_IO_ERROR => c"input or output failed",
        UCS_ERR_NO_MEMORY => c"out of memory",
        UCS_ERR_INVALID_PARAM => c"invalid parameter",
        UCS_ERR_UNREACHABLE => c"peer unreachable",
        UCS_ERR_INVALID_ADDR => c"invalid address",
        UCS_ERR_NOT_IMPLEMENTED => c"not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"message truncated",
        UCS_ERR_NO_PROGRESS => c"nothing moved",
        UCS_ERR_BUFFER_TOO_SMALL => c"buffer too small",
        UCS_ERR_NO_ELEM => c"not found",
        UCS_ERR_SOME_CONNECTS_FAILED => c"some connections failed",
        UCS_ERR_NO_DEVICE => c"no such device",
        UCS_ERR_BUSY => c"busy",
        UCS_ERR_CANCELED => c"cancelled",
        UCS_ERR_SHMEM_SEGMENT => c"shared memory failed",
        UCS_ERR_ALREADY_EXISTS => c"exists already",
        UCS_ERR_OUT_OF_RANGE => c"out of range",
        UCS_ERR_TIMED_OUT => c"timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"limit exceeded",
        UCS_ERR_UNSUPPORTED => c"not supported",
        UCS_ERR_REJECTED => c"rejected by the peer",
        UCS_ERR_NOT_CONNECTED => c"not connected",
        UCS_ERR_CONNECTION_RESET => c"connection reset",
        UCS_ERR_ENDPOINT_TIMEOUT => c"peer stopped answering",
        _ => c"unknown status",
    };
    text.as_ptr()
}
