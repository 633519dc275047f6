//! Requests and their pool. A request is our header followed by the program's `request_size` bytes,
//! to which the handle points.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::hint::cold_path;
use std::sync::atomic::{AtomicI8, AtomicUsize, Ordering};
use std::{ptr, slice};

use ucp::raw::{self, Token};
use ucp::{Error, Result};

use crate::api::*;
use crate::convert::write_text;
use crate::entry::{checked, entry, invalid, non_null};
use crate::gpu;
use crate::masked::{Masked, field, fill, masked, required};
use crate::post::{Callback, Kind, on_end};
use crate::worker::Worker;

/// The size of our header. It is rounded up to keep the program's bytes aligned as `malloc` would.
pub(crate) const HEADER: usize = size_of::<Request>().next_multiple_of(16);
/// The most bytes in the debug string of a request.
pub(crate) const MAX_TEXT: usize = 64;

/// How many threads are destroying a worker. While none is, `IS_DESTROYING` need not be read.
static DESTROYING_THREADS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static IS_DESTROYING: Cell<bool> = const { Cell::new(false) });

pub(crate) struct Request {
    /// The status is written last, since another thread may be polling it.
    pub status: AtomicI8,
    /// Whether the request is back in the pool, or returns there when it ends. A second release
    /// does nothing.
    pub is_released: bool,
    pub kind: Kind,
    pub callback: Callback,
    pub info: ucp_tag_recv_info_t,
    pub token: Option<Token>,
    pub worker: *const Worker,
}

impl Request {
    #[inline(always)]
    pub(crate) fn behind(handle: *mut c_void) -> *mut Self {
        handle.wrapping_byte_sub(HEADER).cast()
    }

    #[inline(always)]
    pub(crate) fn handle(this: *mut Self) -> *mut c_void {
        this.wrapping_byte_add(HEADER).cast()
    }

    #[inline(always)]
    unsafe fn from_handle(handle: *mut c_void) -> Result<*mut Self> {
        non_null(handle, "request").map(|()| Self::behind(handle))
    }

    /// Returns the status and, once that is final, the received tag and length.
    #[inline(always)]
    pub(crate) unsafe fn test(
        handle: *mut c_void,
    ) -> Result<(ucs_status_t, Option<ucp_tag_recv_info_t>)> {
        let request = Self::from_handle(handle)?;
        let status = (*request).status.load(Ordering::Acquire);
        Ok((status, (status != UCS_INPROGRESS).then(|| (*request).info)))
    }

    /// Returns the request to the pool, now or when it ends. `name` is the exported function's.
    #[inline(always)]
    unsafe fn release(name: &str, handle: *mut c_void, keeps_callback: bool) {
        #[inline(never)]
        unsafe fn general(handle: *mut c_void, keeps_callback: bool, name: &str) {
            entry(name, || Request::release_locked(handle, keeps_callback));
        }
        let request = Self::behind(handle);
        if !handle.is_null()
            && let Some(worker) = Worker::unlocked((*request).worker)
            && (*request).status.load(Ordering::Relaxed) != UCS_INPROGRESS
            && !(*request).is_released
            && !(keeps_callback && worker.is_progressing.get())
        {
            return worker.requests.give(request);
        }
        cold_path();
        general(handle, keeps_callback, name);
    }

    unsafe fn release_locked(handle: *mut c_void, keeps_callback: bool) -> Result<()> {
        let request = Self::from_handle(handle)?;
        let worker = Worker::enter((*request).worker)?;
        if (*request).is_released {
            return Ok(());
        }
        if (*request).status.load(Ordering::Relaxed) != UCS_INPROGRESS {
            match keeps_callback && worker.is_progressing.get() {
                true => worker.requests.give_later(request),
                false => worker.requests.give(request),
            }
            return Ok(());
        }
        (*request).is_released = true;
        if !keeps_callback {
            (*request).callback = Callback::NONE;
        }
        Ok(())
    }
}

/// Runs `action`. Operations that end meanwhile on this thread call no callback and do not touch
/// their requests, which the program may have freed.
pub(crate) fn without_callbacks(action: impl FnOnce()) {
    let was_destroying = IS_DESTROYING.replace(true);
    DESTROYING_THREADS.fetch_add(1, Ordering::Relaxed);
    action();
    DESTROYING_THREADS.fetch_sub(1, Ordering::Relaxed);
    IS_DESTROYING.set(was_destroying);
}

#[inline(always)]
pub(crate) fn callbacks_may_be_off() -> bool {
    DESTROYING_THREADS.load(Ordering::Relaxed) > 0
}

#[inline(always)]
pub(crate) fn callbacks_are_off() -> bool {
    /// This is out of line, or the compiler would look up the thread-local on every call.
    #[cold]
    #[inline(never)]
    fn is_this_thread() -> bool {
        IS_DESTROYING.get()
    }
    callbacks_may_be_off() && is_this_thread()
}

/// The size of a request, and the callbacks that initialize and clean up the program's bytes.
#[derive(Clone, Copy)]
pub(crate) struct RequestLayout {
    size: usize,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

impl RequestLayout {
    pub(crate) unsafe fn new(params: Masked<ucp_params_t>) -> Result<Self> {
        let size = field!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0);
        Ok(Self {
            size: size
                .checked_add(HEADER)
                .ok_or_else(|| invalid(format!("request_size is {size}")))?,
            init: field!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: field!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        })
    }
}

/// A worker's requests. The program's bytes are initialized once, and left untouched on reuse.
pub(crate) struct Pool {
    /// The head of the free list, which is linked through `callback.user_data`.
    free: Cell<*mut Request>,
    /// The latest requests that were released from a callback, which are not reused yet.
    quarantine: [Cell<*mut Request>; 16],
    next_in_quarantine: Cell<usize>,
    all: RefCell<Vec<*mut Request>>,
    layout: RequestLayout,
}

impl Pool {
    pub(crate) fn new(layout: RequestLayout) -> Self {
        let (free, quarantine, next_in_quarantine) = Default::default();
        Self { free, quarantine, next_in_quarantine, all: RefCell::default(), layout }
    }

    /// Takes a request. The caller must write its header.
    #[inline(always)]
    pub(crate) unsafe fn take(&self) -> Result<*mut Request> {
        self.next().inspect(|&request| self.remove(request)).map_or_else(|| self.make(), Ok)
    }

    /// Returns the first free request, which stays in the list until it is [removed](Self::remove).
    #[inline(always)]
    pub(crate) fn next(&self) -> Option<*mut Request> {
        Some(self.free.get()).filter(|request| !request.is_null())
    }

    #[inline(always)]
    pub(crate) unsafe fn remove(&self, first: *mut Request) {
        self.free.set((*first).callback.user_data.cast());
    }

    #[inline(always)]
    pub(crate) unsafe fn give(&self, request: *mut Request) {
        (*request).is_released = true;
        (*request).callback.user_data = self.free.replace(request).cast();
    }

    /// Delays a request's reuse by 16 such releases. MPICH releases a request in its callback and
    /// again after the progress call has returned, so no other operation may have it by then.
    unsafe fn give_later(&self, request: *mut Request) {
        (*request).is_released = true;
        let place = self
            .next_in_quarantine
            .replace((self.next_in_quarantine.get() + 1) % self.quarantine.len());
        let oldest = self.quarantine[place].replace(request);
        if !oldest.is_null() {
            self.give(oldest);
        }
    }

    #[cold]
    unsafe fn make(&self) -> Result<*mut Request> {
        let request = libc::calloc(1, self.layout.size).cast::<Request>();
        if request.is_null() {
            return Err(ucs::error!(
                NoMemory,
                "no memory for a request of {} bytes",
                self.layout.size
            )
            .into());
        }
        self.all.borrow_mut().push(request);
        self.layout.init.into_iter().for_each(|init| init(Request::handle(request)));
        Ok(request)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.take() {
            // SAFETY: The request came from `calloc`, and its operation has ended with the worker.
            unsafe {
                self.layout
                    .cleanup
                    .into_iter()
                    .for_each(|cleanup| cleanup(Request::handle(request)));
                libc::free(request.cast());
            }
        }
    }
}

/// Returns UCS_INPROGRESS, or the operation's final status. This does not progress the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    entry("ucp_request_check_status", || Ok(Request::test(request)?.0))
}

/// Returns the status of a tagged receive and, once it has ended, writes its tag and length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    entry("ucp_tag_recv_request_test", || {
        let (status, received) = Request::test(request)?;
        info.as_mut().zip(received).into_iter().for_each(|(info, received)| *info = received);
        Ok(status)
    })
}

/// Returns the status of a stream receive and, once it has ended, writes its length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    entry("ucp_stream_recv_request_test", || {
        let (status, received) = Request::test(request)?;
        length_p
            .as_mut()
            .zip(received)
            .into_iter()
            .for_each(|(length, info)| *length = info.length);
        Ok(status)
    })
}

/// The older form of ucp_request_check_status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    (ucp_request_check_status(request) != UCS_INPROGRESS).into()
}

/// Describes a request.
///
/// Difference: The memory type of a request that has ended is the host's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    checked("ucp_request_query", || {
        let ((status, _), attr) = (Request::test(request)?, masked(attr, "attr")?);
        fill!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, status);
        let Request { worker, token, .. } = *Request::behind(request);
        let place = match token.filter(|_| status == UCS_INPROGRESS) {
            Some(token) => raw::gpu::place_of_pending(&Worker::enter(worker)?.inner, token)?,
            None => None,
        };
        fill!(attr.mem_type, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, gpu::type_of(place));
        if let Some(string) = field!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = required!(attr.debug_string_size, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)?;
            non_null(string, "debug_string")?;
            let text = format!("{} with status {status}", (*Request::behind(request)).kind.name());
            write_text(&text, slice::from_raw_parts_mut(string, size));
        }
        Ok(())
    })
}

/// Ends an unmatched tagged receive with UCS_ERR_CANCELED, and calls its callback. Matched receives
/// and sends are not cancelled.
///
/// Difference: It also cancels a stream receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    entry("ucp_request_cancel", || {
        let (worker, request) = (Worker::enter(worker)?, Request::from_handle(request)?);
        let status = (*request).status.load(Ordering::Relaxed);
        let (UCS_INPROGRESS, Some(token)) = (status, (*request).token) else { return Ok(()) };
        if let Kind::Stream { .. } = (*request).kind {
            raw::cancel(&worker.inner, token)?;
        } else if matches!((*request).kind, Kind::Tag) && raw::withdraw(&worker.inner, token)? {
            // The request must have ended when this function returns, even if a callback called it.
            worker.calling_back(|_| on_end(request.cast(), Err(Error::Cancelled)));
        }
        Ok(())
    });
}

/// Releases a request. A pending operation continues, but does not call its callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    Request::release("ucp_request_free", request, false);
}

/// Releases a request. A pending operation continues, and still calls its callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    Request::release("ucp_request_release", request, true);
}

/// Allocates a request to pass with UCP_OP_ATTR_FIELD_REQUEST, or returns NULL if there is no
/// memory.
///
/// Difference: UCX's header says that this always gives NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    let mut handle = ptr::null_mut();
    entry("ucp_request_alloc", || {
        let worker = Worker::enter(worker)?;
        let request = worker.requests.take()?;
        request.write(Request::new(&worker, UCS_OK, Kind::Send, Callback::NONE));
        handle = Request::handle(request);
        Ok(())
    });
    handle
}
