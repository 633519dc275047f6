//! Sending and receiving on an endpoint's byte stream.

use std::ffi::{c_uint, c_void};
use std::hint::cold_path;
use std::ptr;

use libc::ssize_t;
use ucp::raw;

use crate::api::*;
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::entry::{Bits, as_pointer, borrow_mut, entry, invalid, non_null};
use crate::fast_path;
use crate::post::{Kind, must_complete_now, post, status_of_try};
use crate::request_param::{RequestParam, request_param};
use crate::worker::Worker;

/// Sends bytes on an endpoint's stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if let Some((endpoint, bytes)) = fast_path::outgoing(ep, (buffer, count), param)
        && raw::fast_path::stream_send(endpoint, bytes)
    {
        return ptr::null_mut();
    }
    cold_path();
    stream_send(ep, buffer, count, param)
}

#[inline(never)]
unsafe extern "C" fn stream_send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_stream_send_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let data = Data::new(buffer, count, param);
        if must_complete_now(param)
            && let Some(span) = data.host_span()?
        {
            return status_of_try(endpoint.inner.try_stream_send(&*span));
        }
        post(&worker, param, Kind::Send, |options| {
            data.send(
                #[inline(always)]
                move |source| raw::stream_send(&endpoint.inner, source, options),
            )
        })
    })
}

/// Receives one or more whole elements or, with UCP_STREAM_RECV_FLAG_WAITALL, all of them. If the
/// receive completes at once, the number of bytes is written to length. The end of the stream is
/// UCS_ERR_CONNECTION_RESET.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if let (Some((endpoint, worker)), Some(param)) =
        (Endpoint::unlocked(ep), RequestParam::new(param))
        && let flags @ (0 | UCP_STREAM_RECV_FLAG_WAITALL) = param.flags()
        && let options = (param, UCP_OP_ATTR_FIELD_FLAGS)
        && let Some(request) = fast_path::receive(
            worker,
            (buffer, count),
            options,
            #[inline(always)]
            |span, options| {
                if flags == 0 && span.len() != count {
                    return None;
                }
                let token =
                    raw::fast_path::stream_receive(&endpoint.inner, span, flags != 0, options)?;
                Some((token, Kind::Stream { least: if flags != 0 { span.len() } else { 1 } }))
            },
        )
    {
        return request;
    }
    cold_path();
    stream_recv(ep, buffer, count, length, param)
}

#[inline(never)]
unsafe extern "C" fn stream_recv(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_stream_recv_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let flags = param.flags();
        let data = Data::new(buffer, count, param);
        let sink = data.sink()?;
        let wait_all = flags.has(UCP_STREAM_RECV_FLAG_WAITALL) || sink.is_empty();
        let least = if wait_all { sink.len() } else { data.element_size().get() };
        let mut copy = param.copy();
        if must_complete_now(param)
            && let ready = endpoint.inner.counters()?.unread_stream_bytes.min(sink.len())
            && ready >= least
            && ready.is_multiple_of(least)
        {
            copy.op_attr_mask &= !UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        }
        copy.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
        copy.recv_info.length = length;
        post(&worker, request_param(&copy)?, Kind::Stream { least }, |options| match wait_all {
            true => raw::stream_receive(&endpoint.inner, sink, true, options),
            false => {
                raw::stream_receive_elements(&endpoint.inner, sink, data.element_size(), options)
            }
        })
    })
}

/// Returns the oldest unread bytes of the stream, or NULL if there are none. They stay valid until
/// ucp_stream_data_release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_data_nb(
    ep: ucp_ep_h,
    length: *mut usize,
) -> ucs_status_ptr_t {
    entry("ucp_stream_recv_data_nb", || {
        let ((endpoint, _worker), length) = (Endpoint::enter(ep)?, borrow_mut(length, "length")?);
        let Some(mut chunk) = endpoint.inner.stream_take()? else { return Ok(ptr::null_mut()) };
        if chunk.is_empty() {
            return Ok(as_pointer(UCS_ERR_CONNECTION_RESET));
        }
        let data = chunk.as_mut_ptr().cast();
        *length = chunk.len();
        endpoint.chunks.borrow_mut().insert(data, chunk);
        Ok(data)
    })
}

/// Releases the bytes that ucp_stream_recv_data_nb returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut c_void) {
    entry("ucp_stream_data_release", || {
        let (endpoint, _worker) = Endpoint::enter(ep)?;
        let chunk = endpoint.chunks.borrow_mut().remove(&data);
        chunk.map(drop).ok_or_else(|| invalid("data is not on loan from this endpoint"))
    });
}

/// Lists the program's endpoints whose streams have had new data since they were last listed, and
/// gives their count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    poll_eps: *mut ucp_stream_poll_ep_t,
    max_eps: usize,
    _flags: c_uint,
) -> ssize_t {
    entry("ucp_stream_worker_poll", || {
        let worker = Worker::enter(worker)?;
        let mut count = 0;
        while (count as usize) < max_eps
            && let Some(id) = raw::drop_in::next_stream_arrival(&worker.inner)?
        {
            let Some(ep) = Endpoint::find(&worker, id) else { continue };
            non_null(poll_eps, "poll_eps")?;
            let user_data = (*ep).user_data.get();
            poll_eps.offset(count).write(ucp_stream_poll_ep {
                ep,
                user_data,
                flags: 0,
                reserved: [0; 16],
            });
            count += 1;
        }
        Ok(count)
    })
}
