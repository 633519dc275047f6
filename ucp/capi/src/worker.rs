//! Creating, describing and progressing workers, and the lock of a multi-threaded worker.
//!
//! The thread mode is chosen at run time, and this layer has state of its own to guard. So the
//! inner worker is always single-threaded, and this layer holds the lock.

use std::cell::{Cell, RefCell};
use std::ffi::{c_uint, c_void};
use std::hint::cold_path;
use std::ops::Deref;
use std::rc::Rc;

use libc::FILE;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use ucp::{Result, raw};

use crate::active_message::HeldData;
use crate::api::*;
use crate::convert::{duplicate, entity_name, print, text};
use crate::endpoint::Endpoint;
use crate::entry::{borrow, borrow_mut, checked, entry, give, invalid, non_null, take};
use crate::masked::{field, fill, masked};
use crate::post::{Kind, post};
use crate::reply::ReplyEndpoints;
use crate::request::{self, Pool};
use crate::request_param::request_param;
use crate::wakeup::Wakeup;

/// The longest header of an active message.
const MAX_AM_HEADER: usize = 1 << 20;

/// A worker. `inner` is dropped first, which ends the operations that use the other fields.
pub struct Worker {
    pub(crate) inner: ucp::Worker,
    lock: Option<ReentrantMutex<()>>,
    pub(crate) requests: Pool,
    /// Whether a handler or a callback may be running.
    pub(crate) is_progressing: Cell<bool>,
    /// The endpoints that the program has created, by the id of their connection.
    pub(crate) endpoints: RefCell<foldhash::HashMap<u64, Rc<Endpoint>>>,
    pub(crate) replies: RefCell<ReplyEndpoints>,
    /// The active messages that the program holds, keyed by the pointer that it was given.
    pub(crate) messages: RefCell<foldhash::HashMap<*mut c_void, HeldData>>,
    pub(crate) am_alignment: usize,
    pub(crate) wakeup: Wakeup,
    pub(crate) context: ucp::Context,
    thread_mode: ucs_thread_mode_t,
    name: String,
}

/// The bytes of a worker's address.
pub struct Address;

/// Access to a worker, which holds the lock if the worker is multi-threaded.
pub(crate) struct WorkerGuard<'a> {
    worker: &'a Worker,
    _lock: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Worker {
    #[inline(always)]
    pub(crate) unsafe fn enter<'a>(worker: *const Self) -> Result<WorkerGuard<'a>> {
        let worker = borrow(worker, "worker")?;
        let Some(lock) = &worker.lock else { return Ok(WorkerGuard { worker, _lock: None }) };
        let lock = lock.lock();
        worker.wakeup.wake_sleeper();
        Ok(WorkerGuard { worker, _lock: Some(lock) })
    }

    /// Returns the worker, unless the pointer is null or the worker needs a lock.
    #[inline(always)]
    pub(crate) unsafe fn unlocked<'a>(worker: *const Self) -> Option<&'a Self> {
        worker.as_ref().filter(|worker| worker.lock.is_none())
    }

    /// Runs `action`, which may call the program's callbacks, with `is_progressing` set.
    #[inline(always)]
    pub(crate) fn calling_back<R>(&self, action: impl FnOnce(&ucp::Worker) -> R) -> R {
        let was_progressing = self.is_progressing.replace(true);
        let result = action(&self.inner);
        self.is_progressing.set(was_progressing);
        result
    }
}

impl Deref for WorkerGuard<'_> {
    type Target = Worker;

    #[inline(always)]
    fn deref(&self) -> &Worker {
        self.worker
    }
}

/// Makes a worker.
///
/// Difference: The processor mask and the flags are not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    checked("ucp_worker_create", || {
        let (context, params) = (borrow(context, "context")?, masked(params, "params")?);
        let result = borrow_mut(worker_p, "worker_p")?;
        let thread_mode = field!(params.thread_mode, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
        let thread_mode = thread_mode.unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode >= UCS_THREAD_MODE_LAST {
            return Err(invalid(format!("thread_mode is {thread_mode}")));
        }
        // The flags are not checked: Open MPI sets one in a field that it has not cleared.
        let am_alignment = field!(params.am_alignment, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT);
        let am_alignment = am_alignment.unwrap_or(1).max(1);
        if !am_alignment.is_power_of_two() || am_alignment > MAX_AM_HEADER {
            return Err(invalid(format!("am_alignment is {am_alignment}")));
        }

        let mut builder = context.inner.worker_builder();
        if let Some(name) = field!(params.name, UCP_WORKER_PARAM_FIELD_NAME) {
            builder = builder.name(text(name, "name")?);
        }
        if let Some(client_id) = field!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID) {
            builder = builder.client_id(client_id);
        }
        crate::yama::allow_sibling_access(&context.inner);
        let inner = builder.single()?;
        *result = give(Worker {
            wakeup: Wakeup::new(&inner, params)?,
            name: inner.counters()?.name,
            inner,
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            requests: Pool::new(context.requests),
            is_progressing: Cell::new(false),
            endpoints: RefCell::default(),
            replies: RefCell::default(),
            messages: RefCell::default(),
            am_alignment,
            context: context.inner.clone(),
            thread_mode,
        });
        Ok(())
    })
}

/// Frees a worker with its endpoints and requests. Pending operations end without callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    entry("ucp_worker_destroy", || {
        let worker = take(worker, "worker")?;
        request::without_callbacks(|| drop(worker));
        Ok(())
    });
}

/// Describes a worker.
///
/// Difference: A network-only address is the same as the full one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    checked("ucp_worker_query", || {
        let (worker, attr) = (Worker::enter(worker)?, masked(attr, "attr")?);
        fill!(attr.thread_mode, UCP_WORKER_ATTR_FIELD_THREAD_MODE, worker.thread_mode);
        fill!(attr.max_am_header, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, MAX_AM_HEADER);
        fill!(attr.name, UCP_WORKER_ATTR_FIELD_NAME, entity_name(&worker.name));
        fill!(attr.max_debug_string, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, request::MAX_TEXT);
        if let Some(attr) = attr.with_field(UCP_WORKER_ATTR_FIELD_ADDRESS) {
            let bytes = worker.inner.address().as_bytes();
            ((*attr).address, (*attr).address_length) = (duplicate(bytes)?.cast(), bytes.len());
        }
        Ok(())
    })
}

/// Frees an address that ucp_worker_query has given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(
    _worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    libc::free(address.cast());
}

/// Reports the id of the worker that has this address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    checked("ucp_worker_address_query", || {
        let attr = masked(attr, "attr")?;
        let id = read_address(address)?.worker_id();
        fill!(attr.worker_uid, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, id);
        Ok(())
    })
}

pub(crate) unsafe fn read_address(address: *const ucp_address_t) -> Result<ucp::Address> {
    non_null(address, "address")?;
    ucp::Address::from_bytes(raw::packed_bytes(address.cast()))
}

/// Prints a worker's name and counters, and what each pending operation is waiting for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut FILE) {
    entry("ucp_worker_print_info", || {
        let worker = Worker::enter(worker)?;
        let mut counters = worker.inner.counters()?.to_string();
        counters.extend(worker.inner.pending()?.iter().map(|it| format!("  Pending: {it}\n")));
        let (length, counters) = (raw::drop_in::address_length(&worker.inner), counters.trim_end());
        let text = format!("UCP worker '{}'\n\naddress: {length} bytes\n{counters}\n", worker.name);
        print(stream, format!("#\n# {}\n", text.replace('\n', "\n# ")))
    });
}

/// Progresses communication without blocking, and calls handlers and callbacks. Returns zero if
/// there was nothing to do. Called from a callback, it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    #[inline(never)]
    unsafe fn general(worker: ucp_worker_h) -> Result<c_uint> {
        Ok(Worker::enter(worker)?.calling_back(ucp::Worker::progress) as c_uint)
    }
    match Worker::unlocked(worker) {
        Some(worker) => {
            entry("ucp_worker_progress", || Ok(worker.calling_back(raw::progress) as c_uint))
        }
        None => {
            cold_path();
            entry("ucp_worker_progress", || general(worker))
        }
    }
}

/// On each endpoint, makes earlier puts, gets and atomics take effect before later operations.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    checked("ucp_worker_fence", || Worker::enter(worker)?.inner.fence())
}

/// Flushes every endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_worker_flush_nbx", || {
        let (worker, param) = (Worker::enter(worker)?, request_param(param)?);
        post(&worker, param, Kind::Send, |options| raw::flush_worker(&worker.inner, options))
    })
}
