//! Creating, describing, flushing and closing endpoints, and reporting their failures.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CString, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::rc::{Rc, Weak};

use libc::FILE;
use ucp::raw::drop_in::{self, EndpointOptions};
use ucp::raw::{self, Posted, Summary};
use ucp::{Error, Result};

use crate::api::*;
use crate::convert::{entity_name, print, socket_address, socket_storage, text};
use crate::entry::{Bits, borrow_mut, checked, entry, invalid, non_null, status_of, take};
use crate::masked::{Masked, field, fill, masked, required};
use crate::post::{Kind, post};
use crate::request;
use crate::request_param::request_param;
use crate::worker::{Worker, WorkerGuard, read_address};

/// The options of a client's or a server's endpoint without error handling.
pub(crate) const CLIENT_SERVER: EndpointOptions = EndpointOptions {
    rides_out_outages: true,
    ends_with_peer: true,
    is_paired: false,
    local_address: None,
    hides_client_id: true,
};

/// An endpoint, which is owned by its worker's table.
pub struct Endpoint {
    pub(crate) inner: ucp::Endpoint,
    worker: *const Worker,
    /// As in UCX, the user data is also the error handler's argument, and overrides
    /// `err_handler.arg`.
    pub(crate) user_data: Cell<*mut c_void>,
    handler: Cell<ucp_err_handler_cb_t>,
    /// The chunks of stream data that the program holds, keyed by their address.
    pub(crate) chunks: RefCell<foldhash::HashMap<*mut c_void, Vec<u8>>>,
    /// The names of transports and devices that the program has been given.
    lane_names: RefCell<BTreeSet<CString>>,
    name: OnceCell<String>,
}

impl Endpoint {
    /// Checks the argument `ep`, and locks its worker if that is multi-threaded.
    #[inline(always)]
    pub(crate) unsafe fn enter<'a>(ep: ucp_ep_h) -> Result<(&'a Self, WorkerGuard<'a>)> {
        let worker = Worker::enter(Self::worker_of(ep)?)?;
        // Another thread may have freed a reply endpoint while this one waited for the lock.
        Self::worker_of(ep).map(|_| (&*ep, worker))
    }

    /// Returns the endpoint and its worker, unless `ep` is null or the worker needs a lock.
    #[inline(always)]
    pub(crate) unsafe fn unlocked<'a>(ep: ucp_ep_h) -> Option<(&'a Self, &'a Worker)> {
        let worker = Worker::unlocked((*NonNull::new(ep)?.as_ptr()).worker)?;
        Some((&*ep, worker))
    }

    /// The endpoint's worker. A [reply endpoint](crate::reply) that has been freed has none.
    #[inline(always)]
    pub(crate) unsafe fn worker_of(ep: ucp_ep_h) -> Result<*const Worker> {
        #[cold]
        fn departed() -> Error {
            Error::ConnectionLost("the peer of this reply endpoint has gone".into())
        }
        non_null(ep, "ep")?;
        Some((*ep).worker).filter(|worker| !worker.is_null()).ok_or_else(departed)
    }

    /// The program's endpoint on the connection `id`, or else the reply endpoint, if there is either.
    pub(crate) fn find(worker: &Worker, id: u64) -> Option<ucp_ep_h> {
        let own = worker.endpoints.borrow().get(&id).map(|own| Rc::as_ptr(own).cast_mut());
        own.or_else(|| worker.replies.borrow().find(id))
    }

    /// The endpoint on the connection of `inner`. If there is none, this adds a reply endpoint.
    pub(crate) fn on_connection_of(worker: &Worker, inner: ucp::Endpoint) -> Result<ucp_ep_h> {
        match Self::find(worker, inner.id()) {
            Some(ep) => Ok(ep),
            None => worker.replies.borrow_mut().add(Self::new(worker, inner)),
        }
    }

    /// Whether the connection has ended, and the program has nothing left to read or to give back.
    pub(crate) fn has_departed(&self) -> bool {
        self.inner.status().is_err()
            && self.chunks.borrow().is_empty()
            && self
                .inner
                .counters()
                .is_ok_and(|counters| counters.unread_stream_bytes + counters.pending == 0)
    }

    fn new(worker: &Worker, inner: ucp::Endpoint) -> Self {
        let (handler, chunks, lane_names, name) = Default::default();
        Self {
            inner,
            worker,
            user_data: Cell::new(ptr::null_mut()),
            handler,
            chunks,
            lane_names,
            name,
        }
    }

    /// Removes the endpoint from its worker's tables.
    unsafe fn remove(worker: &Worker, ep: ucp_ep_h) -> Option<Self> {
        let reply = worker.replies.borrow_mut().remove(ep);
        reply.or_else(|| Rc::into_inner(worker.endpoints.borrow_mut().remove(&(*ep).inner.id())?))
    }

    pub(crate) unsafe fn adopt(worker: &Worker, inner: ucp::Endpoint) -> Result<ucp_ep_h> {
        let endpoint = Rc::new(Self::new(worker, inner));
        let weak = Rc::downgrade(&endpoint);
        drop_in::on_failure_once_used(&endpoint.inner, move |error| report_failure(&weak, &error))?;
        let ep = Rc::as_ptr(&endpoint).cast_mut();
        worker.endpoints.borrow_mut().insert(endpoint.inner.id(), endpoint);
        Ok(ep)
    }

    pub(crate) unsafe fn configure(&self, params: Masked<ucp_ep_params_t>) {
        if let Some(handler) = field!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER) {
            self.handler.set(handler.cb);
            self.user_data.set(handler.arg);
        }
        if let Some(user_data) = field!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA) {
            self.user_data.set(user_data);
        }
    }
}

/// Calls the endpoint's error handler, or logs the error if there is none. The handler may close
/// the endpoint, so no strong reference is held during the call.
unsafe fn report_failure(endpoint: &Weak<Endpoint>, error: &Error) {
    let living = endpoint.upgrade().filter(|_| !request::callbacks_are_off());
    match living
        .map(|it| (it.handler.take(), it.user_data.get(), drop_in::has_failed_idle(&it.inner)))
    {
        Some((Some(handler), arg, _)) => {
            ucs::log_debug!("{error}");
            handler(arg, endpoint.as_ptr().cast_mut(), status_of(error));
        }
        // This is no error: a rank may exit once it has closed, even before an unused endpoint has
        // connected to it.
        Some((_, _, is_idle)) if is_idle || matches!(error, Error::ConnectionLost(_)) => {}
        Some(_) => ucs::log_error!("{error}"),
        None => {}
    }
}

/// Creates an endpoint to a worker's address, to a listener, or to the client of a connection
/// request. A client's or a server's endpoint fails when the peer closes its own. One to an address
/// connects at its first use, unless it has an error mode or an error handler.
///
/// Difference: A peer's death is reported in every mode. `UCP_ERR_HANDLING_MODE_FAILOVER` is taken
/// for `UCP_ERR_HANDLING_MODE_PEER`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    checked("ucp_ep_create", || {
        let (worker, params) = (Worker::enter(worker)?, masked(params, "params")?);
        let result = borrow_mut(ep_p, "ep_p")?;
        let name = field!(params.name, UCP_EP_PARAM_FIELD_NAME)
            .map(|name| text(name, "name"))
            .transpose()?;
        *result = Endpoint::adopt(&worker, open(&worker.inner, params)?)?;
        (**result).configure(params);
        let mode = field!(params.err_mode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        if (**result).handler.get().is_some()
            || mode.is_some_and(|it| it != UCP_ERR_HANDLING_MODE_NONE)
        {
            drop_in::connect_now(&(**result).inner)?;
        }
        name.into_iter().for_each(|name| _ = (**result).name.set(name));
        Ok(())
    })
}

unsafe fn open(worker: &ucp::Worker, params: Masked<ucp_ep_params_t>) -> Result<ucp::Endpoint> {
    let flags = field!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let rides_out_outages = match field!(params.err_mode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE) {
        None | Some(UCP_ERR_HANDLING_MODE_NONE) => true,
        Some(UCP_ERR_HANDLING_MODE_PEER | UCP_ERR_HANDLING_MODE_FAILOVER) => false,
        Some(mode) => return Err(invalid(format!("err_mode is {mode}"))),
    };
    let mut options = EndpointOptions { rides_out_outages, ..CLIENT_SERVER };
    if flags.has(UCP_EP_PARAMS_FLAGS_CLIENT_SERVER) {
        let address = required!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR)?;
        let local = field!(params.local_sockaddr, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
        options.local_address = local.map(|local| socket_address(local)).transpose()?;
        options.hides_client_id = !flags.has(UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
        return drop_in::dial(worker, socket_address(address)?, options);
    }
    if let Some(request) = field!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST) {
        return drop_in::accept(worker, take(request, "conn_request")?.0, options);
    }
    let address = required!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)?;
    (options.ends_with_peer, options.is_paired) =
        (false, flags.has(UCP_EP_PARAMS_FLAGS_NO_LOOPBACK));
    drop_in::connect(worker, &read_address(address)?, options)
}

/// Closes and frees an endpoint. The close completes when the peer holds every byte. It does not
/// wait for sends to be matched, and the peer can still receive them. With UCP_EP_CLOSE_FLAG_FORCE
/// it completes at once, and cancels what is pending.
///
/// Difference: A forced close works in every error mode, and also fails the peer's endpoint to this
/// worker. From a callback, the requests that it cancels end after that has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_ep_close_nbx", || {
        let ((_, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let endpoint = Endpoint::remove(&worker, ep).ok_or_else(|| invalid("ep is not open"))?;
        if !param.flags().has(UCP_EP_CLOSE_FLAG_FORCE) {
            return post(&worker, param, Kind::Send, |options| {
                drop_in::close(endpoint.inner, options)
            });
        }
        endpoint.inner.abort();
        worker.calling_back(raw::run_callbacks);
        post(&worker, param, Kind::Send, |_| Ok(Posted::Done(Summary::default())))
    })
}

/// Flushes an endpoint. The flush completes when the earlier puts, gets and atomics have taken
/// effect, and the peer holds the earlier messages. It fails if one of those operations has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_ep_flush_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        post(&worker, param, Kind::Send, |options| raw::flush_endpoint(&endpoint.inner, options))
    })
}

/// Describes an endpoint. A client's socket addresses and lanes are known once it is accepted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    checked("ucp_ep_query", || {
        let ((endpoint, _worker), attr) = (Endpoint::enter(ep)?, masked(attr, "attr")?);
        let name = endpoint.name.get_or_init(|| format!("{ep:p}"));
        fill!(attr.name, UCP_EP_ATTR_FIELD_NAME, entity_name(name));
        fill!(attr.user_data, UCP_EP_ATTR_FIELD_USER_DATA, endpoint.user_data.get());
        if attr.mask().has(UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR) {
            let (local, peer) = endpoint.inner.socket_addresses()?.ok_or(Error::Closed)?;
            fill!(attr.local_sockaddr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, socket_storage(local));
            fill!(attr.remote_sockaddr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, socket_storage(peer));
        }
        if let Some(attr) = attr.with_field(UCP_EP_ATTR_FIELD_TRANSPORTS) {
            list_lanes(endpoint, &mut (*attr).transports)?;
        }
        Ok(())
    })
}

unsafe fn list_lanes(endpoint: &Endpoint, room: &mut ucp_transports_t) -> Result<()> {
    let lanes = drop_in::report(&endpoint.inner)?.map(|report| report.lanes).unwrap_or_default();
    let mut names = endpoint.lane_names.borrow_mut();
    let mut keep = |name: &str| {
        let name = CString::new(name).unwrap_or_default();
        names.insert(name.clone());
        names.get(&name).map_or(ptr::null(), |kept| kept.as_ptr())
    };
    room.num_entries = room.num_entries.min(lanes.len() as c_uint);
    for (index, lane) in lanes.iter().enumerate().take(room.num_entries as usize) {
        non_null(room.entries, "transports.entries")?;
        let entry = ucp_transport_entry {
            transport_name: keep(&lane.transport),
            device_name: keep(&lane.device),
        };
        let (place, size) = (room.entries.byte_add(index * room.entry_size), size_of_val(&entry));
        ptr::copy_nonoverlapping::<u8>(
            (&raw const entry).cast(),
            place.cast(),
            size.min(room.entry_size),
        );
    }
    Ok(())
}

/// Prints an endpoint's lanes and thresholds. Before the endpoint has connected, these are the ones
/// that it will ask for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE) {
    entry("ucp_ep_print_info", || {
        let (endpoint, _worker) = Endpoint::enter(ep)?;
        match drop_in::report(&endpoint.inner)? {
            Some(report) => print(stream, format!("#\n{report}#\n")),
            None => print(stream, "#\n# UCP endpoint, which its server has yet to accept\n#\n"),
        }
    });
}

/// Estimates the time that a message takes, from its device's nominal figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    checked("ucp_ep_evaluate_perf", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, masked(param, "param")?);
        let attr = masked(attr, "attr")?;
        let size = required!(param.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE)?;
        let path = drop_in::report(&endpoint.inner)?.map(|report| report.message_path(size));
        // A client that is not yet accepted has no lanes, so assume the slowest device.
        let resources = worker.context.resources().iter().filter(|it| {
            path.as_ref()
                .is_none_or(|path| (&it.transport, &it.device) == (&path.transport, &path.device))
        });
        let device =
            resources.map(|it| it.capabilities).max_by(|a, b| a.latency.total_cmp(&b.latency));
        let device = device.expect("a lane is on one of the context's devices");
        let time = device.latency + device.overhead + size as f64 / device.bandwidth;
        fill!(attr.estimated_time, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, time);
        Ok(())
    })
}
