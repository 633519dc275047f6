//! Listeners and connection requests.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use ucp::Result;
use ucp::raw::{self, Options, Posted, Summary};

use crate::api::*;
use crate::convert::{socket_address, socket_storage};
use crate::endpoint::{CLIENT_SERVER, Endpoint};
use crate::entry::{borrow, borrow_mut, checked, entry, give, invalid, null, take};
use crate::masked::{field, fill, masked, required};
use crate::request;
use crate::worker::Worker;

/// A listener. The program holds one reference to it, and the operation that waits for clients
/// holds another.
pub struct Listener {
    /// This is `None` once the program has destroyed the listener, which a handler may do.
    inner: RefCell<Option<ucp::Listener>>,
    address: SocketAddr,
    worker: *const Worker,
    handler: Handler,
}

/// A connection request, which waits to be accepted or rejected.
pub struct ConnectionRequest(pub(crate) ucp::ConnectionRequest);

#[derive(Clone, Copy)]
enum Handler {
    Request(ucp_listener_conn_handler_t),
    Accept(ucp_listener_accept_handler_t),
}

impl Listener {
    /// Calls the handler for each connection request that has arrived, and then waits for the next.
    unsafe fn serve(self: Rc<Self>) -> Result<()> {
        loop {
            let request = self.inner.borrow().as_ref().map(ucp::Listener::try_next).transpose()?;
            match request {
                None => return Ok(()),
                Some(Some(request)) => self.call_handler(request),
                Some(None) if self.await_client()? => return Ok(()),
                Some(None) => {}
            }
        }
    }

    /// Starts waiting for a connection request. Returns false if one has already arrived.
    unsafe fn await_client(self: &Rc<Self>) -> Result<bool> {
        let options = Options::new().callback(on_client, Rc::as_ptr(self).cast_mut().cast());
        let inner = self.inner.borrow();
        let posted = inner.as_ref().map(|inner| raw::await_client(inner, options)).transpose()?;
        let is_waiting = matches!(posted, Some(Posted::Pending(_)));
        if is_waiting {
            Rc::increment_strong_count(Rc::as_ptr(self));
        }
        Ok(is_waiting)
    }

    unsafe fn call_handler(&self, request: ucp::ConnectionRequest) {
        match self.handler {
            Handler::Request(ucp_listener_conn_handler { cb, arg }) => {
                cb.expect("it was checked")(give(ConnectionRequest(request)), arg);
            }
            Handler::Accept(ucp_listener_accept_handler { cb, arg }) => {
                let worker = &*self.worker;
                match raw::drop_in::accept(&worker.inner, request, CLIENT_SERVER)
                    .and_then(|it| Endpoint::adopt(worker, it))
                {
                    Ok(endpoint) => cb.expect("it was checked")(endpoint, arg),
                    Err(error) => ucs::log_warn!("cannot accept a client: {error}"),
                }
            }
        }
    }
}

unsafe fn on_client(listener: *mut (), result: Result<Summary>) {
    let listener = Rc::from_raw(listener.cast_const().cast::<Listener>());
    if result.is_ok() && !request::callbacks_are_off() {
        entry("a listener", || listener.serve());
    }
}

/// Listens on a socket address. The listener's handler is called from ucp_worker_progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    checked("ucp_listener_create", || {
        let (worker, params) = (Worker::enter(worker)?, masked(params, "params")?);
        let result = borrow_mut(listener_p, "listener_p")?;
        let address = required!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR)?;
        let handler = match (
            field!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER),
            field!(params.accept_handler, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER),
        ) {
            (Some(handler), None) if handler.cb.is_some() => Handler::Request(handler),
            (None, Some(handler)) if handler.cb.is_some() => Handler::Accept(handler),
            (Some(_), None) | (None, Some(_)) => return Err(null("the handler's cb")),
            _ => return Err(invalid("exactly one of conn_handler and accept_handler is required")),
        };
        let inner = worker.inner.listen(socket_address(address)?)?;
        let (address, inner) = (inner.local_address(), RefCell::new(Some(inner)));
        let listener = Rc::new(Listener { inner, address, worker: &*worker, handler });
        // The worker has not progressed since `listen`, so no connection request has arrived yet.
        listener.await_client()?;
        *result = Rc::into_raw(listener).cast_mut();
        Ok(())
    })
}

/// Stops listening. The connection requests that the program has been given stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    entry("ucp_listener_destroy", || {
        let _worker = Worker::enter(borrow(listener, "listener")?.worker)?;
        drop(Rc::from_raw(listener).inner.take());
        Ok(())
    });
}

/// Reports a listener's socket address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    checked("ucp_listener_query", || {
        let attr = masked(attr, "attr")?;
        let address = socket_storage(borrow(listener, "listener")?.address);
        fill!(attr.sockaddr, UCP_LISTENER_ATTR_FIELD_SOCKADDR, address);
        Ok(())
    })
}

/// Frees a connection request, and fails its client's endpoint with UCS_ERR_REJECTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    _listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    checked("ucp_listener_reject", || take(conn_request, "conn_request").map(drop))
}

/// Reports a client's address and id. The id is zero if the client sent none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    checked("ucp_conn_request_query", || {
        let (ConnectionRequest(request), attr) =
            (borrow(conn_request, "conn_request")?, masked(attr, "attr")?);
        let address = socket_storage(request.client_address());
        fill!(attr.client_address, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR, address);
        fill!(
            attr.client_id,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
            request.client_id().unwrap_or(0)
        );
        Ok(())
    })
}
