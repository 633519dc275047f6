//! The fast path of sends and receives: contiguous data, plain options, a worker without a lock,
//! and a process without CUDA. Nothing here fails or panics. An unusual or invalid call returns `None`, and takes the general
//! path.

use std::ffi::c_void;
use std::hint::cold_path;
use std::ptr;

use ucp::raw::{Options, Token, gpu};

use crate::api::*;
use crate::endpoint::Endpoint;
use crate::entry::Bits;
use crate::post::{Callback, Kind, MAY_CALL_BACK_AT_ONCE, on_end};
use crate::request::Request;
use crate::request_param::RequestParam;
use crate::worker::Worker;

/// The options that make no difference to a send that completes at once, or to a receive that must
/// wait.
const PLAIN: u32 = UCP_OP_ATTR_FIELD_REQUEST
    | UCP_OP_ATTR_FIELD_CALLBACK
    | UCP_OP_ATTR_FIELD_USER_DATA
    | UCP_OP_ATTR_FIELD_DATATYPE
    | UCP_OP_ATTR_FIELD_RECV_INFO
    | UCP_OP_ATTR_FIELD_MEMH
    | UCP_OP_ATTR_FLAG_FAST_CMPL
    | UCP_OP_ATTR_FLAG_MULTI_SEND;

/// Returns the endpoint and the bytes of a send, if it qualifies for the fast path.
#[inline(always)]
pub(crate) unsafe fn outgoing<'a>(
    ep: ucp_ep_h,
    (buffer, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> Option<(&'a ucp::Endpoint, &'a [u8])> {
    let (param, (endpoint, worker)) = (RequestParam::new(param)?, Endpoint::unlocked(ep)?);
    let bytes = span(buffer, count, param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)?;
    if let Some(handle) = param.request() {
        // Mark the caller's request complete. If the send then takes the general path, that
        // overwrites it.
        let done = Request::new(worker, UCS_OK, Kind::Send, Callback::NONE);
        Request::behind(ptr::NonNull::new(handle)?.as_ptr()).write(done);
    }
    Some((&endpoint.inner, &*bytes))
}

/// Posts a receive by calling `post`, and returns its request. The options must be plain, except
/// for the bits in `also`.
#[inline(always)]
pub(crate) unsafe fn receive(
    worker: &Worker,
    (buffer, count): (*mut c_void, usize),
    (param, also): (RequestParam, u32),
    post: impl FnOnce(*mut [u8], Options) -> Option<(Token, Kind)>,
) -> Option<ucs_status_ptr_t> {
    let buffer =
        span(buffer, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL | MAY_CALL_BACK_AT_ONCE | also)?;
    let external = param.request();
    let request = match external {
        Some(handle) => Request::behind(ptr::NonNull::new(handle)?.as_ptr()),
        None => worker.requests.next()?,
    };
    let (token, kind) = post(buffer, Options::new().callback(on_end, request.cast()))?;
    if external.is_none() {
        worker.requests.remove(request);
    }
    Some(Request::start(request, worker, kind, param, Some(token)))
}

#[inline(always)]
fn span(buffer: *const c_void, count: usize, param: RequestParam, also: u32) -> Option<*mut [u8]> {
    if param.mask().has(!(PLAIN | also)) || gpu::may_be_loaded() {
        cold_path();
        return None;
    }
    let length = match param.datatype() {
        None => count,
        Some(datatype) if datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG => return None,
        // Bound both factors, because a checked multiplication would spill an argument's register.
        Some(datatype) if (count as u64 | datatype) > u32::MAX.into() => return None,
        Some(datatype) => count * (datatype >> UCP_DATATYPE_SHIFT) as usize,
    };
    let start = ptr::NonNull::new(buffer.cast_mut())?;
    Some(ptr::slice_from_raw_parts_mut(start.as_ptr().cast(), length))
}
