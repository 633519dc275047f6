//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::hint::cold_path;
use std::ptr;

use ucp::{TagFilter, TagInfo, raw};

use crate::api::*;
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::entry::{entry, give, invalid, take};
use crate::fast_path;
use crate::post::{Kind, must_complete_now, post, status_of_try};
use crate::request_param::{RequestParam, request_param};
use crate::worker::Worker;

/// A message that a probe has taken out of matching.
pub struct Message(ucp::HeldMessage);

/// The handle that a probe returns for a message that it has not removed.
const NOT_REMOVED: ucp_tag_message_h = ptr::dangling_mut();

/// Sends a tagged message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if let Some((endpoint, bytes)) = fast_path::outgoing(ep, (buffer, count), param)
        && raw::fast_path::tag_send(endpoint, bytes, tag)
    {
        return ptr::null_mut();
    }
    cold_path();
    tag_send(ep, buffer, count, tag, param)
}

#[inline(never)]
unsafe extern "C" fn tag_send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_tag_send_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let data = Data::new(buffer, count, param);
        if must_complete_now(param)
            && let Some(span) = data.host_span()?
        {
            return status_of_try(endpoint.inner.try_tag_send(&*span, tag));
        }
        post(&worker, param, Kind::Send, |options| {
            data.send(
                #[inline(always)]
                move |source| raw::tag_send(&endpoint.inner, source, tag, options),
            )
        })
    })
}

/// Sends a tagged message, and completes only once a receive has matched it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_tag_send_sync_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let data = Data::new(buffer, count, param);
        post(&worker, param, Kind::Send, |options| {
            raw::tag_send_sync(&endpoint.inner, data.source()?, tag, options)
        })
    })
}

/// Receives the first message whose tag agrees with this one in the bits of the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if let (Some(worker), Some(param)) = (Worker::unlocked(worker), RequestParam::new(param))
        && let Some(request) = fast_path::receive(
            worker,
            (buffer, count),
            (param, 0),
            #[inline(always)]
            |span, options| {
                let filter = TagFilter::masked(tag, tag_mask);
                Some((
                    raw::fast_path::tag_receive(&worker.inner, span, filter, options)?,
                    Kind::Tag,
                ))
            },
        )
    {
        return request;
    }
    cold_path();
    tag_recv(worker, buffer, count, tag, tag_mask, param)
}

#[inline(never)]
unsafe extern "C" fn tag_recv(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_tag_recv_nbx", || {
        let (worker, param) = (Worker::enter(worker)?, request_param(param)?);
        let (data, filter) = (Data::new(buffer, count, param), TagFilter::masked(tag, tag_mask));
        if must_complete_now(param)
            && let Some(span) = data.host_span()?
        {
            let place = param.recv_info();
            let place = place.map_or(ptr::null_mut(), |place| place.tag_info);
            return status_of_try(
                worker
                    .inner
                    .try_tag_receive(&mut *span, filter)
                    .map(|found| write_info(found, place)),
            );
        }
        post(&worker, param, Kind::Tag, |options| {
            let inner = &worker.inner;
            data.fill(
                #[inline(always)]
                move |sink| raw::tag_receive(inner, sink, filter, options),
            )
        })
    })
}

/// Looks for a matching message without progressing, and returns NULL if there is none. A message
/// that the probe removes must be received with ucp_tag_msg_recv_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    entry("ucp_tag_probe_nb", || {
        let (worker, filter) = (Worker::enter(worker)?, TagFilter::masked(tag, tag_mask));
        if remove == 0 {
            return Ok(if write_info(worker.inner.tag_probe(filter)?, info) {
                NOT_REMOVED
            } else {
                ptr::null_mut()
            });
        }
        let message = worker.inner.tag_take(filter)?;
        write_info(message.as_ref().map(ucp::HeldMessage::info), info);
        Ok(message.map_or(ptr::null_mut(), |message| give(Message(message))))
    })
}

/// Writes a found message's tag and length to `place`, and returns whether there was a message.
unsafe fn write_info(found: Option<TagInfo>, place: *mut ucp_tag_recv_info_t) -> bool {
    if let Some((TagInfo { tag, length, .. }, place)) = found.zip(place.as_mut()) {
        *place = ucp_tag_recv_info { sender_tag: tag, length };
    }
    found.is_some()
}

/// Receives a message that a probe has removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_tag_msg_recv_nbx", || {
        let (worker, param) = (Worker::enter(worker)?, request_param(param)?);
        if message == NOT_REMOVED {
            return Err(invalid("message was not removed by its probe"));
        }
        post(&worker, param, Kind::Tag, |options| {
            let sink = Data::new(buffer, count, param).sink()?;
            raw::held_receive(take(message, "message")?.0, sink, options)
        })
    })
}
