//! Posting an operation, and completing it by UCX's rules for requests and callbacks.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicI8, Ordering};

use ucp::raw::{Options, Posted, Summary, Token, drop_in};
use ucp::{Error, Result};

use crate::api::*;
use crate::entry::{Bits, as_pointer, null, status_of};
use crate::gpu;
use crate::request::{self, Request};
use crate::request_param::RequestParam;
use crate::worker::Worker;

/// A bit of `op_attr_mask` that UCX does not use. The legacy receives set it because, as in UCX,
/// they call back before they return if a short message is waiting.
pub(crate) const MAY_CALL_BACK_AT_ONCE: u32 = 1 << 31;
/// UCX sends a message of up to this size eagerly on every transport.
const SHORT: usize = 1024;

/// The kind of an operation, which decides how its result is delivered.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Send,
    Tag,
    /// A stream receive, which gets at least `least` bytes unless the stream ends.
    Stream {
        least: usize,
    },
    ActiveData,
    /// A fetching atomic operation, with the address and the width of its result.
    Fetch {
        reply: *mut c_void,
        width: u8,
    },
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Send => "send, access or flush",
            Self::Tag => "tagged receive",
            Self::Stream { .. } => "stream receive",
            Self::ActiveData => "receive of an active message",
            Self::Fetch { .. } => "fetching atomic operation",
        }
    }

    #[inline(always)]
    unsafe fn outcome(self, result: &Result<Summary>) -> (ucs_status_t, ucp_tag_recv_info_t) {
        let info = |sender_tag, length| ucp_tag_recv_info { sender_tag, length };
        let &Summary { word, length, .. } = match result {
            Ok(summary) => summary,
            &Err(Error::Truncated { tag, length, .. }) => {
                return (UCS_ERR_MESSAGE_TRUNCATED, info(tag, length));
            }
            Err(error) => return (status_of(error), info(0, 0)),
        };
        match self {
            Self::Stream { least } if length < least => (UCS_ERR_CONNECTION_RESET, info(0, length)),
            Self::Fetch { reply, width } => (gpu::store(reply, width, word), info(word, length)),
            _ => (UCS_OK, info(word, length)),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Callback {
    function: ucp_request_param_cb,
    pub user_data: *mut c_void,
}

impl Callback {
    pub(crate) const NONE: Self =
        Self { function: ucp_request_param_cb { send: None }, user_data: ptr::null_mut() };

    #[inline(always)]
    fn of(param: RequestParam) -> Self {
        Self {
            function: param.cb().unwrap_or(Self::NONE.function),
            user_data: param.user_data().unwrap_or(ptr::null_mut()),
        }
    }

    #[inline(always)]
    unsafe fn call(
        self,
        kind: Kind,
        handle: *mut c_void,
        status: ucs_status_t,
        info: ucp_tag_recv_info_t,
    ) -> Option<()> {
        let Self { function, user_data } = self;
        match kind {
            Kind::Tag => function.recv?(handle, status, &info, user_data),
            Kind::Stream { .. } | Kind::ActiveData => {
                function.recv_stream?(handle, status, info.length, user_data)
            }
            Kind::Send | Kind::Fetch { .. } => function.send?(handle, status, user_data),
        }
        Some(())
    }
}

impl Request {
    #[inline(always)]
    pub(crate) fn new(
        worker: &Worker,
        status: ucs_status_t,
        kind: Kind,
        callback: Callback,
    ) -> Self {
        let (status, info) =
            (AtomicI8::new(status), ucp_tag_recv_info { sender_tag: 0, length: 0 });
        Self { status, is_released: false, kind, callback, info, token: None, worker }
    }

    /// Initializes `this` as the request of a pending operation, and returns its handle.
    #[inline(always)]
    pub(crate) unsafe fn start(
        this: *mut Self,
        worker: &Worker,
        kind: Kind,
        param: RequestParam,
        token: Option<Token>,
    ) -> *mut c_void {
        let pending = Self::new(worker, UCS_INPROGRESS, kind, Callback::of(param));
        this.write(Self { token, ..pending });
        Self::handle(this)
    }
}

/// Returns whether an operation must either complete at once or not start. One on a type of memory
/// that we cannot have is refused instead.
#[inline(always)]
pub(crate) fn must_complete_now(param: RequestParam) -> bool {
    param.mask().has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && check_memory_type(param).is_ok()
}

fn check_memory_type(param: RequestParam) -> Result<()> {
    param.memory_type().map_or(Ok(()), gpu::check_type)
}

/// Converts the result of a `try_*` call into the return value for
/// `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`.
pub(crate) fn status_of_try(is_done: Result<bool>) -> Result<ucs_status_ptr_t> {
    match is_done {
        Ok(true) => Ok(ptr::null_mut()),
        Ok(false) | Err(Error::TooLargeToTry { .. }) => Ok(as_pointer(UCS_ERR_NO_RESOURCE)),
        Err(error) => Err(error),
    }
}

/// Posts `operation`, and returns what an `_nbx` function returns: null, an error or a request.
#[inline(always)]
pub(crate) unsafe fn post(
    worker: &Worker,
    param: RequestParam,
    kind: Kind,
    operation: impl FnOnce(Options) -> Result<Posted>,
) -> Result<ucs_status_ptr_t> {
    let mask = param.mask();
    if mask.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE)
        && let Some(refusal) = refuse(param)?
    {
        return Ok(refusal);
    }
    let request = match param.request() {
        Some(handle) if handle.is_null() => return Err(null("param.request")),
        Some(handle) => Request::behind(handle),
        None => worker.requests.take()?,
    };
    let options = Options::new().callback(on_end, request.cast());
    let options =
        if mask.has(UCP_OP_ATTR_FLAG_FAST_CMPL) { options.write_through() } else { options };
    // No callback runs before the next progress, so the request can be written afterwards.
    match operation(options) {
        Ok(Posted::Pending(token)) => Ok(Request::start(request, worker, kind, param, Some(token))),
        Ok(Posted::Done(_))
            if matches!(kind, Kind::Send)
                && !mask.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REQUEST) =>
        {
            worker.requests.give(request);
            Ok(ptr::null_mut())
        }
        Ok(Posted::Done(summary)) => end_at_once(worker, param, kind, request, Ok(summary)),
        Err(error) => end_at_once(worker, param, kind, request, Err(error)),
    }
}

/// Refuses an operation on a type of memory that we cannot have, or one that must complete at once. An
/// operation that can complete at once has already tried to.
#[cold]
fn refuse(param: RequestParam) -> Result<Option<ucs_status_ptr_t>> {
    check_memory_type(param)?;
    Ok(must_complete_now(param).then(|| as_pointer(UCS_ERR_NO_RESOURCE)))
}

/// Completes an operation that has ended while it was posted. A request that the caller allocated
/// gets the result too, since Open MPI reads only the request.
unsafe fn end_at_once(
    worker: &Worker,
    param: RequestParam,
    kind: Kind,
    request: *mut Request,
    result: Result<Summary>,
) -> Result<ucs_status_ptr_t> {
    let (mask, (status, info)) = (param.mask(), kind.outcome(&result));
    let has_started = matches!(result, Ok(_) | Err(Error::Truncated { .. }));
    // MPICH and ucxx ask for a request, and then hang if its callback comes before they have it.
    if mask.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        && has_started
        && Callback::of(param).function.send.is_some()
        && !(mask.has(MAY_CALL_BACK_AT_ONCE) && info.length <= SHORT)
    {
        drop_in::complete_later(
            &worker.inner,
            result,
            Options::new().callback(on_end, request.cast()),
        )?;
        return Ok(Request::start(request, worker, kind, param, None));
    }
    request.write(Request { info, ..Request::new(worker, status, kind, Callback::NONE) });
    if mask.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && has_started {
        Callback::of(param).call(kind, Request::handle(request), status, info);
        return Ok(Request::handle(request));
    }
    if !mask.has(UCP_OP_ATTR_FIELD_REQUEST) {
        worker.requests.give(request);
    }
    match (param.recv_info(), kind) {
        (Some(place), Kind::Tag) if !place.tag_info.is_null() => place.tag_info.write(info),
        (Some(place), Kind::Stream { .. } | Kind::ActiveData) if !place.length.is_null() => {
            place.length.write(info.length)
        }
        _ => {}
    }
    result.map(|_| as_pointer(status))
}

/// The engine's callback for every operation. Successful receives are inlined as the fast path.
pub(crate) unsafe fn on_end(request: *mut (), result: Result<Summary>) {
    #[inline(never)]
    unsafe fn general(request: *mut Request, result: Result<Summary>) {
        if request::callbacks_are_off() {
            return;
        }
        let Request { is_released, kind, worker, .. } = *request;
        end(request, kind, &result);
        if is_released {
            (*worker).requests.give(request);
        }
    }
    let request = request.cast::<Request>();
    match result {
        Ok(summary) if !request::callbacks_may_be_off() && !(*request).is_released => {
            match (*request).kind {
                kind @ Kind::Tag => end(request, kind, &Ok(summary)),
                kind @ Kind::Stream { .. } => end(request, kind, &Ok(summary)),
                _ => general(request, result),
            }
        }
        _ => general(request, result),
    }
}

/// Stores the result and calls the callback. The program may reuse the request as soon as its
/// status is final, so the callback is read first.
#[inline(always)]
unsafe fn end(request: *mut Request, kind: Kind, result: &Result<Summary>) {
    let (callback, (status, info)) = ((*request).callback, kind.outcome(result));
    (*request).info = info;
    (*request).status.store(status, Ordering::Release);
    callback.call(kind, Request::handle(request), status, info);
}
