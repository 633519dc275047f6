//! Endpoints: making, describing, flushing and closing them, and telling of their failures.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::{CString, c_uint, c_void};
use std::ptr;
use std::rc::{Rc, Weak};

use libc::FILE;
use ucp::raw::{self, Options, Posted, Summary, Token};
use ucp::{Error, Result};

use crate::api::*;
use crate::convert::{entity_name, print, socket_address, socket_storage, text};
use crate::entry::{Bits, checked, entry, given, invalid, status_of, take, unsupported, wanted};
use crate::post::{Kind, post};
use crate::request;
use crate::worker::{Turn, Worker, read_address};

/// An endpoint. Its worker's table owns it.
pub struct Endpoint {
    pub(crate) inner: ucp::Endpoint,
    worker: *const Worker,
    /// As in UCX, it is also the handler's argument, and overrides the one given with that.
    pub(crate) user_data: Cell<*mut c_void>,
    handler: Cell<ucp_err_handler_cb_t>,
    /// The operation that waits for a client or a server to leave.
    departure: Cell<Option<Token>>,
    /// The stream's chunks that the program holds, by their first byte.
    pub(crate) chunks: RefCell<foldhash::HashMap<*mut c_void, Vec<u8>>>,
    /// The transport and the device of each lane, once the program has asked.
    lanes: OnceCell<Vec<[CString; 2]>>,
    name: OnceCell<String>,
}

impl Endpoint {
    /// The argument `ep`, and its worker.
    #[inline(always)]
    pub(crate) unsafe fn enter<'a>(ep: ucp_ep_h) -> Result<(&'a Self, Turn<'a>)> {
        let endpoint = given(ep, "ep")?;
        Ok((endpoint, Worker::enter(endpoint.worker)?))
    }

    /// The same, if the worker needs no lock.
    #[inline(always)]
    pub(crate) unsafe fn unlocked<'a>(ep: ucp_ep_h) -> Option<(&'a Self, &'a Worker)> {
        let endpoint = ep.as_ref()?;
        Some((endpoint, Worker::unlocked(endpoint.worker)?))
    }

    pub(crate) unsafe fn worker_of(ep: ucp_ep_h) -> Result<*const Worker> {
        Ok(given(ep, "ep")?.worker)
    }

    /// The program's endpoint on the connection of `guest`, or else one that lasts as long as the
    /// worker: nothing says when the program has finished with it.
    pub(crate) fn on_connection_of(worker: &Worker, guest: ucp::Endpoint) -> ucp_ep_h {
        let known = worker.endpoints.borrow().get(&guest.id()).and_then(|all| all.last().cloned());
        Rc::as_ptr(&known.unwrap_or_else(|| Self::add(worker, guest))).cast_mut()
    }

    fn add(worker: &Worker, inner: ucp::Endpoint) -> Rc<Self> {
        let (id, user_data) = (inner.id(), Cell::new(ptr::null_mut()));
        let (handler, departure, chunks, lanes, name) = Default::default();
        let endpoint =
            Rc::new(Self { inner, worker, user_data, handler, departure, chunks, lanes, name });
        worker.endpoints.borrow_mut().entry(id).or_default().push(Rc::clone(&endpoint));
        endpoint
    }

    /// Takes it out of its worker's table.
    unsafe fn remove(worker: &Worker, ep: ucp_ep_h) -> Option<Self> {
        let (id, mut endpoints) = ((*ep).inner.id(), worker.endpoints.borrow_mut());
        let all = endpoints.get_mut(&id)?;
        let endpoint = all.remove(all.iter().position(|other| ptr::eq(&**other, ep))?);
        if all.is_empty() {
            endpoints.remove(&id);
        }
        Rc::into_inner(endpoint)
    }

    /// Between a client and a server, the peer's close is a failure too.
    pub(crate) unsafe fn adopt(
        worker: &Worker,
        inner: ucp::Endpoint,
        is_by_socket: bool,
    ) -> Result<ucp_ep_h> {
        let endpoint = Self::add(worker, inner);
        let weak = Rc::downgrade(&endpoint);
        if is_by_socket {
            let options = Options::new().callback(on_departure, weak.into_raw().cast_mut().cast());
            let Posted::Pending(token) = raw::peer_closed(&endpoint.inner, options)? else {
                unreachable!("a new connection has heard nothing")
            };
            endpoint.departure.set(Some(token));
        } else {
            endpoint.inner.on_failure(move |error| tell_of_failure(&weak, &error))?;
        }
        Ok(Rc::as_ptr(&endpoint).cast_mut())
    }

    pub(crate) fn configure(&self, params: &ucp_ep_params_t) {
        let mask = params.field_mask;
        if let Some(handler) = mask.field(UCP_EP_PARAM_FIELD_ERR_HANDLER, &params.err_handler) {
            self.handler.set(handler.cb);
            self.user_data.set(handler.arg);
        }
        if let Some(user_data) = mask.field(UCP_EP_PARAM_FIELD_USER_DATA, &params.user_data) {
            self.user_data.set(user_data);
        }
    }
}

unsafe fn on_departure(endpoint: *mut (), result: Result<Summary>) {
    let error = result.err().unwrap_or_else(|| Error::ConnectionLost("a peer that closed".into()));
    tell_of_failure(&Weak::from_raw(endpoint.cast_const().cast()), &error);
}

/// The handler may close the endpoint, so no count on that is held meanwhile.
unsafe fn tell_of_failure(endpoint: &Weak<Endpoint>, error: &Error) {
    let living = endpoint.upgrade().filter(|_| !request::is_silent());
    match living.map(|it| (it.handler.take(), it.user_data.get())) {
        Some((Some(handler), arg)) => {
            ucs::log_debug!("{error}");
            handler(arg, endpoint.as_ptr().cast_mut(), status_of(error));
        }
        // A rank may exit as soon as it has closed, and that is no news.
        Some(_) if matches!(error, Error::ConnectionLost(_)) => {}
        Some(_) => ucs::log_error!("{error}"),
        None => {}
    }
}

/// Makes an endpoint to a worker's address, to a listener, or to the client of a request.
///
/// Difference: Failures are detected in every mode. After the handler has told of a client's or a
/// server's orderly close, sends still succeed for as long as that side's worker lives.
/// A worker's client id is always sent.
/// `UCP_ERR_HANDLING_MODE_FAILOVER`, a local socket address, and
/// `UCP_EP_PARAMS_FLAGS_NO_LOOPBACK` to one's own worker are not supported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    checked("ucp_ep_create", || {
        let (worker, params) = (Worker::enter(worker)?, given(params, "params")?);
        let (result, mask) = (wanted(ep_p, "ep_p")?, params.field_mask);
        let name = mask
            .field(UCP_EP_PARAM_FIELD_NAME, &params.name)
            .map(|name| text(name, "name"))
            .transpose()?;
        let (inner, is_by_socket) = open(&worker.inner, params)?;
        *result = Endpoint::adopt(&worker, inner, is_by_socket)?;
        (**result).configure(params);
        name.into_iter().for_each(|name| _ = (**result).name.set(name));
        Ok(())
    })
}

unsafe fn open(worker: &ucp::Worker, params: &ucp_ep_params_t) -> Result<(ucp::Endpoint, bool)> {
    let mask = params.field_mask;
    let flags = mask.field(UCP_EP_PARAM_FIELD_FLAGS, &params.flags).unwrap_or(0);
    flags.within(2 * UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID - 1, "flags")?;
    match mask.field(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, &params.err_mode) {
        None | Some(UCP_ERR_HANDLING_MODE_NONE | UCP_ERR_HANDLING_MODE_PEER) => {}
        Some(UCP_ERR_HANDLING_MODE_FAILOVER) => return Err(unsupported("failover")),
        Some(mode) => return Err(invalid(format!("err_mode is {mode}"))),
    }
    if mask.has(UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) {
        return Err(unsupported("local_sockaddr"));
    }
    if flags.has(UCP_EP_PARAMS_FLAGS_CLIENT_SERVER) {
        let address = mask.required(UCP_EP_PARAM_FIELD_SOCK_ADDR, &params.sockaddr, "sockaddr")?;
        return Ok((worker.dial(socket_address(address)?)?, true));
    }
    if let Some(request) = mask.field(UCP_EP_PARAM_FIELD_CONN_REQUEST, &params.conn_request) {
        return Ok((worker.accept(take(request, "conn_request")?.0)?, true));
    }
    let address = read_address(mask.required(
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        &params.address,
        "address",
    )?)?;
    if flags.has(UCP_EP_PARAMS_FLAGS_NO_LOOPBACK)
        && address.worker_id() == worker.address().worker_id()
    {
        return Err(unsupported("UCP_EP_PARAMS_FLAGS_NO_LOOPBACK to one's own worker"));
    }
    Ok((worker.connect(&address)?, false))
}

/// Frees an endpoint. It completes when the peer holds every byte, or with
/// UCP_EP_CLOSE_FLAG_FORCE at once, cancelling what is pending.
///
/// Difference: It waits for sends that have not been matched, for up to `UCX_CLOSE_TIMEOUT`. A
/// forced close also fails the peer's endpoint to this worker. From a callback, the requests that
/// it cancels end after that has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_ep_close_nbx", || {
        let ((_, worker), param) = (Endpoint::enter(ep)?, given(param, "param")?);
        let flags = param.flags();
        flags.within(UCP_EP_CLOSE_FLAG_FORCE, "flags")?;
        let endpoint = Endpoint::remove(&worker, ep).ok_or_else(|| invalid("ep is not open"))?;
        endpoint.departure.get().map_or(Ok(()), |token| raw::cancel(&worker.inner, token))?;
        if !flags.has(UCP_EP_CLOSE_FLAG_FORCE) {
            return post(&worker, param, Kind::Send, |options| raw::close(endpoint.inner, options));
        }
        endpoint.inner.abort();
        worker.calling_back(raw::run_callbacks);
        post(&worker, param, Kind::Send, |_| Ok(Posted::Done(Summary::default())))
    })
}

/// Completes when the earlier puts, gets and atomics have taken effect, and the earlier messages
/// have gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_ep_flush_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, given(param, "param")?);
        post(&worker, param, Kind::Send, |options| raw::flush_endpoint(&endpoint.inner, options))
    })
}

/// Describes an endpoint. Its socket addresses and lanes are known once it has connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    checked("ucp_ep_query", || {
        let ((endpoint, _worker), attr) = (Endpoint::enter(ep)?, wanted(attr, "attr")?);
        let (mask, name) = (attr.field_mask, endpoint.name.get_or_init(|| format!("{ep:p}")));
        mask.fill(UCP_EP_ATTR_FIELD_NAME, &mut attr.name, entity_name(name));
        mask.fill(UCP_EP_ATTR_FIELD_USER_DATA, &mut attr.user_data, endpoint.user_data.get());
        if mask.has(UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR) {
            let (local, peer) = endpoint.inner.socket_addresses()?.ok_or(Error::Closed)?;
            mask.fill(
                UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR,
                &mut attr.local_sockaddr,
                socket_storage(local),
            );
            mask.fill(
                UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR,
                &mut attr.remote_sockaddr,
                socket_storage(peer),
            );
        }
        if mask.has(UCP_EP_ATTR_FIELD_TRANSPORTS) {
            list_lanes(endpoint, &mut attr.transports)?;
        }
        Ok(())
    })
}

unsafe fn list_lanes(endpoint: &Endpoint, room: &mut ucp_transports_t) -> Result<()> {
    // The server's program may be this thread, so a client does not wait for its answer.
    if endpoint.departure.get().is_some() && endpoint.inner.socket_addresses()?.is_none() {
        room.num_entries = 0;
        return Ok(());
    }
    let names =
        endpoint.inner.report()?.lanes.into_iter().map(|lane| [lane.transport, lane.device]);
    let names = names.map(|names| names.map(|name| CString::new(name).unwrap_or_default()));
    let lanes = endpoint.lanes.get_or_init(|| names.collect());
    room.num_entries = room.num_entries.min(lanes.len() as c_uint);
    for (index, [transport, device]) in lanes.iter().enumerate().take(room.num_entries as usize) {
        given(room.entries, "transports.entries")?;
        let entry = ucp_transport_entry {
            transport_name: transport.as_ptr(),
            device_name: device.as_ptr(),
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

/// Prints an endpoint's lanes and thresholds, once it has connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE) {
    entry("ucp_ep_print_info", || {
        let (endpoint, _worker) = Endpoint::enter(ep)?;
        print(stream, format!("#\n{}#\n", endpoint.inner.report()?))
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
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, given(param, "param")?);
        let ucp_ep_evaluate_perf_attr { field_mask, estimated_time } = wanted(attr, "attr")?;
        let size = param.field_mask.required(
            UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE,
            &param.message_size,
            "message_size",
        )?;
        let path = endpoint.inner.report()?.message_path(size);
        let mut resources = worker.context.resources().iter();
        let resource =
            resources.find(|it| (&it.transport, &it.device) == (&path.transport, &path.device));
        let device = resource.expect("a lane is on one of the context's devices").capabilities;
        let time = device.latency + device.overhead + size as f64 / device.bandwidth;
        field_mask.fill(UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, estimated_time, time);
        Ok(())
    })
}
