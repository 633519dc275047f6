//! The legacy calls for tagged messages, active messages and streams.

use std::ffi::{c_uint, c_void};
use std::ptr;

use crate::active_message::{HandlerArguments, set_handler, ucp_am_send_nbx};
use crate::api::*;
use crate::entry::{Bits, as_status, checked};
use crate::request::ucp_tag_recv_request_test;
use crate::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};

/// The older form of ucp_tag_send_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb).typed(datatype);
    ucp_tag_send_nbx(ep, buffer, count, tag, &param)
}

/// Sends a tagged message, with a request that the caller has allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let param = ucp_request_param::in_place(req).typed(datatype);
    as_status(ucp_tag_send_nbx(ep, buffer, count, tag, &param)).unwrap_or(UCS_INPROGRESS)
}

/// The older form of ucp_tag_send_sync_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb).typed(datatype);
    ucp_tag_send_sync_nbx(ep, buffer, count, tag, &param)
}

/// The older form of ucp_tag_recv_nbx. It always gives a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let param =
        ucp_request_param::on_tag_received(cb).typed(datatype).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, &param)
}

/// Receives a tagged message, with a request that the caller has allocated and reads the result
/// from.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let param = ucp_request_param::in_place(req).typed(datatype).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    as_status(ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, &param)).unwrap_or(UCS_OK)
}

/// The older form of ucp_tag_msg_recv_nbx. It always gives a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let param =
        ucp_request_param::on_tag_received(cb).typed(datatype).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    ucp_tag_msg_recv_nbx(worker, buffer, count, message, &param)
}

/// The older form of ucp_tag_recv_request_test.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    ucp_tag_recv_request_test(request, info)
}

/// The older form of ucp_worker_set_am_recv_handler. Its handler cannot receive rendezvous data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    let handler = move |HandlerArguments { data, length, param, .. }: HandlerArguments<'_>| {
        if param.recv_attr.has(UCP_AM_RECV_ATTR_FLAG_RNDV) {
            ucs::log_error!(
                "dropping an active message with id {id}: its handler has no rendezvous"
            );
            return UCS_OK;
        }
        let is_kept = param.recv_attr.has(UCP_AM_RECV_ATTR_FLAG_DATA);
        let flags = if is_kept { UCP_CB_PARAM_FLAG_DATA } else { 0 };
        cb.map_or(UCS_OK, |cb| cb(arg, data, length, param.reply_ep, flags))
    };
    checked("ucp_worker_set_am_handler", || set_handler(worker, id.into(), flags, handler))
}

/// The older form of ucp_am_send_nbx, which always sends eagerly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param =
        ucp_request_param::on_sent(cb).typed(datatype).flagged(flags | UCP_AM_SEND_FLAG_EAGER);
    ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, &param)
}

/// The older form of ucp_stream_send_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb).typed(datatype).flagged(flags);
    ucp_stream_send_nbx(ep, buffer, count, &param)
}

/// The older form of ucp_stream_recv_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_stream_recv_callback_t,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_stream_received(cb).typed(datatype).flagged(flags);
    ucp_stream_recv_nbx(ep, buffer, count, length, &param)
}
