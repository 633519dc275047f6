//! The legacy calls for put, get, atomic operations and flushes.

use std::ffi::{c_uint, c_void};
use std::ptr;

use super::{block, detach};
use crate::api::*;
use crate::endpoint::{Endpoint, ucp_ep_flush_nbx};
use crate::request_param::no_options;
use crate::rma::{ucp_atomic_op_nbx, ucp_get_nbx, ucp_put_nbx};
use crate::worker::ucp_worker_flush_nbx;

/// The older form of ucp_put_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb);
    ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &param)
}

/// Puts without a request. After UCS_INPROGRESS the buffer is in use until a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbi(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    detach(ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &no_options()))
}

/// Puts, and progresses until the buffer can be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    block("ucp_put", Endpoint::worker_of(ep), |param| {
        ucp_put_nbx(ep, buffer, length, remote_addr, rkey, &param)
    })
}

/// The older form of ucp_get_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb);
    ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &param)
}

/// Gets without a request. After UCS_INPROGRESS the buffer is in use until a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbi(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    detach(ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &no_options()))
}

/// Gets, and progresses until the data has arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    block("ucp_get", Endpoint::worker_of(ep), |param| {
        ucp_get_nbx(ep, buffer, length, remote_addr, rkey, &param)
    })
}

/// The older form of ucp_ep_flush_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb).flagged(flags);
    ucp_ep_flush_nbx(ep, &param)
}

/// Flushes an endpoint, and progresses until the flush has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    block("ucp_ep_flush", Endpoint::worker_of(ep), |param| ucp_ep_flush_nbx(ep, &param))
}

/// The older form of ucp_worker_flush_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb).flagged(flags);
    ucp_worker_flush_nbx(worker, &param)
}

/// Flushes every endpoint, and progresses until the flush has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    block("ucp_worker_flush", Ok(worker), |param| ucp_worker_flush_nbx(worker, &param))
}

/// Posts an atomic operation on a word of `size` bytes, which fetches unless `result` is `None`.
unsafe fn atomic(
    (ep, remote_addr, rkey): (ucp_ep_h, u64, ucp_rkey_h),
    (opcode, value, size): (ucp_atomic_op_t, u64, usize),
    result: Option<*mut c_void>,
    mut param: ucp_request_param_t,
) -> ucs_status_ptr_t {
    if let Some(reply_buffer) = result {
        param = ucp_request_param { reply_buffer, ..param }.with(UCP_OP_ATTR_FIELD_REPLY_BUFFER);
    }
    let narrow = value as u32;
    let operand =
        if size == 4 { ptr::from_ref(&narrow).cast() } else { ptr::from_ref(&value).cast() };
    let param = param.typed((size as u64) << UCP_DATATYPE_SHIFT);
    ucp_atomic_op_nbx(ep, opcode, operand, 1, remote_addr, rkey, &param)
}

/// Runs a fetching atomic operation to its end. Only a compare-and-swap has a `new` value.
unsafe fn fetch<W: Into<u64>>(
    target: (ucp_ep_h, u64, ucp_rkey_h),
    (opcode, value, new): (ucp_atomic_op_t, W, Option<W>),
    result: *mut W,
) -> ucs_status_t {
    result.as_mut().zip(new).into_iter().for_each(|(result, new)| *result = new);
    let operation = (opcode, value.into(), size_of::<W>());
    let post = |param| atomic(target, operation, Some(result.cast()), param);
    block("a blocking atomic operation", Endpoint::worker_of(target.0), post)
}

/// The older form of ucp_atomic_op_nbx, without a fetch. A flush waits for the operation's effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: ucp_atomic_post_op_t,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let opcodes = [UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR];
    let opcode = opcodes.get(opcode as usize).copied().unwrap_or(UCP_ATOMIC_OP_LAST);
    detach(atomic((ep, remote_addr, rkey), (opcode, value, op_size), None, no_options()))
        .min(UCS_OK)
}

/// The older form of ucp_atomic_op_nbx, with a fetch. A compare-and-swap takes the new value from
/// result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: ucp_atomic_fetch_op_t,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param::on_sent(cb);
    // The two enumerations have the same values.
    atomic((ep, remote_addr, rkey), (opcode, value, op_size), Some(result), param)
}

/// Adds to a word of 32 bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add.into(), 4, remote_addr, rkey)
}

/// Adds to a word of 32 bits, and waits for its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    fetch((ep, remote_addr, rkey), (UCP_ATOMIC_OP_ADD, add, None), result)
}

/// Replaces a word of 32 bits, and waits for its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    fetch((ep, remote_addr, rkey), (UCP_ATOMIC_OP_SWAP, swap, None), result)
}

/// Replaces a word of 32 bits if it has the expected value, and waits for its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    fetch((ep, remote_addr, rkey), (UCP_ATOMIC_OP_CSWAP, compare, Some(swap)), result)
}

/// Adds to a word of 64 bits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, 8, remote_addr, rkey)
}

/// Adds to a word of 64 bits, and waits for its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    fetch((ep, remote_addr, rkey), (UCP_ATOMIC_OP_ADD, add, None), result)
}

/// Replaces a word of 64 bits, and waits for its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    fetch((ep, remote_addr, rkey), (UCP_ATOMIC_OP_SWAP, swap, None), result)
}

/// Replaces a word of 64 bits if it has the expected value, and waits for its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    fetch((ep, remote_addr, rkey), (UCP_ATOMIC_OP_CSWAP, compare, Some(swap)), result)
}
