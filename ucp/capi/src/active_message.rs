//! Active messages.
//!
//! A handler normally sees the data in the transport's buffer. The handler gets a copy, which it
//! may keep, if it asked for persistent data or for an alignment that the data lacks.

use std::ffi::{c_uint, c_void};
use std::hint::cold_path;
use std::{mem, ptr};

use ucp::raw::{self, Manner, Posted};
use ucp::{ActiveMessage, HeldMessage, Result};

use crate::api::*;
use crate::convert::items;
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::entry::{Bits, checked, entry, invalid};
use crate::fast_path;
use crate::masked::{field, masked, required};
use crate::post::{Kind, must_complete_now, post, status_of_try};
use crate::request_param::request_param;
use crate::worker::Worker;

/// The object behind a data pointer that a handler was given, and may keep.
pub(crate) enum HeldData {
    /// A copy of the data, which starts at this offset.
    Copy(Vec<u8>, usize),
    Rendezvous(Box<HeldMessage>),
}

/// The arguments of a handler.
pub(crate) struct HandlerArguments<'a> {
    pub header: &'a [u8],
    pub data: *mut c_void,
    pub length: usize,
    pub param: ucp_am_recv_param_t,
}

/// Sets the handler for an id from 0 to 65,535, or removes it if the callback is NULL.
///
/// Difference: `UCP_AM_RECV_ATTR_FLAG_DATA` is set only where `UCP_AM_FLAG_PERSISTENT_DATA` or an
/// alignment asks for a copy. A reply endpoint that the library made lasts until it is closed or
/// its worker destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    checked("ucp_worker_set_am_recv_handler", || {
        let param = masked(param, "param")?;
        let id = required!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID)?;
        let callback = required!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB)?;
        let flags = field!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let arg = field!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or(ptr::null_mut());
        set_handler(worker, id, flags, move |HandlerArguments { header, data, length, param }| {
            let start = if header.is_empty() { ptr::null() } else { header.as_ptr().cast() };
            callback
                .map_or(UCS_OK, |callback| callback(arg, start, header.len(), data, length, &param))
        })
    })
}

pub(crate) unsafe fn set_handler(
    worker: ucp_worker_h,
    id: c_uint,
    flags: u32,
    handler: impl Fn(HandlerArguments<'_>) -> ucs_status_t + 'static,
) -> Result<()> {
    let must_copy = flags.has(UCP_AM_FLAG_PERSISTENT_DATA);
    let guard = Worker::enter(worker)?;
    let misalignment = guard.am_alignment - 1;
    guard.inner.on_active_message(narrow(id)?, move |message| {
        if let Some(bytes) = message.data()
            && !(must_copy || message.wants_reply())
            && bytes.as_ptr().addr() & misalignment == 0
        {
            let param = ucp_am_recv_param { recv_attr: 0, reply_ep: ptr::null_mut() };
            let (header, data) = (message.header(), bytes.as_ptr().cast_mut().cast());
            // Dropping a message declines its rendezvous. An eager one has none, so skip the drop.
            mem::forget(message);
            handler(HandlerArguments { header, data, length: bytes.len(), param });
        } else {
            entry("an active message", || deliver(&*worker, message, must_copy, &handler));
        }
    })
}

#[inline(always)]
fn narrow(id: c_uint) -> Result<u16> {
    id.try_into().map_err(|_| invalid(format!("the id {id} is above {}", u16::MAX)))
}

#[inline(never)]
fn deliver(
    worker: &Worker,
    message: ActiveMessage<'_>,
    must_copy: bool,
    handler: impl Fn(HandlerArguments<'_>) -> ucs_status_t,
) -> Result<()> {
    let (header, length) = (message.header(), message.len());
    let mut param = ucp_am_recv_param { recv_attr: 0, reply_ep: ptr::null_mut() };
    if message.wants_reply() {
        param.recv_attr = UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        param.reply_ep = Endpoint::on_connection_of(worker, message.reply_endpoint()?)?;
    }
    if let Some(bytes) = message.data()
        && !must_copy
        && bytes.as_ptr().addr() & (worker.am_alignment - 1) == 0
    {
        handler(HandlerArguments { header, data: bytes.as_ptr().cast_mut().cast(), length, param });
        return Ok(());
    }
    let (data, flag) = hold(worker, message)?;
    param.recv_attr |= flag;
    let status = handler(HandlerArguments { header, data, length, param });
    if status != UCS_INPROGRESS {
        let declined = worker.messages.borrow_mut().remove(&data);
        if let (Some(HeldData::Rendezvous(held)), ..UCS_OK) = (declined, status) {
            held.refuse(ucs::Status::from_code(status.into()));
        }
    }
    Ok(())
}

/// Stores the message in the worker, and returns the handler's data pointer and the flag that says
/// what kind of pointer it is.
#[inline(never)]
fn hold(worker: &Worker, message: ActiveMessage<'_>) -> Result<(*mut c_void, u64)> {
    let (data, held_data, flag) = if let Some(bytes) = message.data() {
        let (mut copy, size) = (Vec::<u8>::new(), bytes.len() + worker.am_alignment);
        copy.try_reserve_exact(size).map_err(|_| ucs::Error::out_of_memory(size))?;
        let offset = copy.as_ptr().addr().wrapping_neg() % worker.am_alignment;
        copy.resize(offset, 0);
        copy.extend_from_slice(bytes);
        (
            copy.as_mut_ptr().wrapping_add(offset).cast(),
            HeldData::Copy(copy, offset),
            UCP_AM_RECV_ATTR_FLAG_DATA,
        )
    } else {
        let mut held = Box::new(message.keep()?);
        ((&raw mut *held).cast(), HeldData::Rendezvous(held), UCP_AM_RECV_ATTR_FLAG_RNDV)
    };
    worker.messages.borrow_mut().insert(data, held_data);
    Ok((data, flag))
}

fn take_back(worker: &Worker, data: *mut c_void) -> Result<HeldData> {
    let held_data = worker.messages.borrow_mut().remove(&data);
    held_data
        .ok_or_else(|| invalid("the pointer is not to an active message that the program holds"))
}

/// Sends a header, which is copied, and data to the peer's handler for an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if let (Ok(id), 0) = (id.try_into(), header_length)
        && let Some((endpoint, bytes)) = fast_path::outgoing(ep, (buffer, count), param)
        && raw::fast_path::am_send(endpoint, id, bytes)
    {
        return ptr::null_mut();
    }
    cold_path();
    am_send(ep, id, header, header_length, buffer, count, param)
}

#[inline(never)]
unsafe extern "C" fn am_send(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_am_send_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let (id, header) = (narrow(id)?, items(header.cast(), header_length, "header")?);
        let flags = param.flags();
        let (manner, data) = (manner(flags)?, Data::new(buffer, count, param));
        if must_complete_now(param)
            && !flags.has(UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_RNDV)
            && let Some(span) = data.host_span()?
        {
            return status_of_try(endpoint.inner.try_am_send(id, header, &*span));
        }
        post(&worker, param, Kind::Send, |options| {
            data.send(
                #[inline(always)]
                move |source| raw::am_send_as(&endpoint.inner, id, header, source, manner, options),
            )
        })
    })
}

#[inline(always)]
fn manner(flags: u32) -> Result<Manner> {
    let manner = Manner::default().wants_reply(flags.has(UCP_AM_SEND_FLAG_REPLY));
    match (flags.has(UCP_AM_SEND_FLAG_EAGER), flags.has(UCP_AM_SEND_FLAG_RNDV)) {
        (false, false) => Ok(manner),
        (true, true) => {
            Err(invalid("flags has both UCP_AM_SEND_FLAG_EAGER and UCP_AM_SEND_FLAG_RNDV"))
        }
        (_, is_rendezvous) => Ok(manner.rendezvous(is_rendezvous)),
    }
}

/// Receives the data that a handler was given with UCP_AM_RECV_ATTR_FLAG_RNDV or
/// UCP_AM_RECV_ATTR_FLAG_DATA, and releases the descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_am_recv_data_nbx", || {
        let (worker, param) = (Worker::enter(worker)?, request_param(param)?);
        let held_data = take_back(&worker, data_desc)?;
        post(&worker, param, Kind::ActiveData, |options| {
            let sink = Data::new(buffer, count, param).sink()?;
            match held_data {
                HeldData::Rendezvous(held) => raw::held_receive(*held, sink, options),
                HeldData::Copy(copy, offset) => sink.fill(&copy[offset..]).map(Posted::Done),
            }
        })
    })
}

/// Releases data that a handler has kept. Releasing a rendezvous descriptor declines the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    entry("ucp_am_data_release", || take_back(&*Worker::enter(worker)?, data).map(drop));
}
