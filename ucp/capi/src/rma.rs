//! Put, get and atomic operations.

use std::ffi::c_void;

use ucp::raw::{self, Atomic, Options, Posted, Summary};
use ucp::{Access, AtomicOperation, Result, Word};

use crate::api::*;
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::entry::{Bits, borrow, entry, invalid, null};
use crate::post::{Kind, must_complete_now, post, status_of_try};
use crate::request_param::{RequestParam, request_param};
use crate::worker::Worker;
use crate::{gpu, sgl};

/// Writes to a peer's memory. The put completes when the buffer can be reused, and a later flush
/// completes when the data has arrived. With an SGL datatype it writes a list of blocks. Puts with
/// UCP_OP_ATTR_FLAG_MULTI_SEND may wait for the next progress, flush or fence, to go as one list.
///
/// Difference: An access outside the key is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_put_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let data = Data::new(buffer, count, param);
        if count == 0 {
            return post(&worker, param, Kind::Send, |_| Ok(Posted::Done(Summary::default())));
        }
        if sgl::is_sgl(param) {
            return post_list(&endpoint.inner, &worker, (buffer, count), param, Access::WRITE);
        }
        let key = borrow(rkey, "rkey")?;
        if must_complete_now(param)
            && let Some(span) = data.host_span()?
        {
            return status_of_try(endpoint.inner.try_put(&*span, &key.0, key.offset(remote_addr)));
        }
        post(&worker, param, Kind::Send, |options| {
            let (offset, options) = (key.offset(remote_addr), batch(options, param));
            data.send(
                #[inline(always)]
                move |source| raw::put(&endpoint.inner, source, &key.0, offset, options),
            )
        })
    })
}

/// Reads from a peer's memory. It takes SGLs and UCP_OP_ATTR_FLAG_MULTI_SEND as a put does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_get_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        if sgl::is_sgl(param) && count > 0 {
            return post_list(&endpoint.inner, &worker, (buffer, count), param, Access::READ);
        }
        post(&worker, param, Kind::Send, |options| {
            if count == 0 {
                return Ok(Posted::Done(Summary::default()));
            }
            let (key, data) = (borrow(rkey, "rkey")?, Data::new(buffer, count, param));
            let (offset, options) = (key.offset(remote_addr), batch(options, param));
            data.fill(
                #[inline(always)]
                move |sink| raw::get(&endpoint.inner, sink, &key.0, offset, options),
            )
        })
    })
}

#[inline(always)]
fn batch(options: Options, param: RequestParam) -> Options {
    if param.mask().has(UCP_OP_ATTR_FLAG_MULTI_SEND) { options.batched() } else { options }
}

#[cold]
#[inline(never)]
unsafe fn post_list(
    endpoint: &ucp::Endpoint,
    worker: &Worker,
    (buffer, count): (*const c_void, usize),
    param: RequestParam,
    need: Access,
) -> Result<ucs_status_ptr_t> {
    post(worker, param, Kind::Send, |options| {
        let blocks = sgl::blocks(buffer, count, param)?;
        let place = gpu::locate(param, blocks.clone().map(|(span, ..)| span));
        raw::gpu::transfer_list(endpoint, blocks, place, (need, None), options)
    })
}

/// Applies an operation to a peer's word of 4 or 8 bytes, as the datatype says. With a reply buffer
/// it fetches the earlier value. A compare-and-swap takes the expected value from buffer, and the
/// new one from the reply buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    entry("ucp_atomic_op_nbx", || {
        let ((endpoint, worker), param) = (Endpoint::enter(ep)?, request_param(param)?);
        let reply = param.reply_buffer();
        if reply.is_some_and(<*mut c_void>::is_null) {
            return Err(null("reply_buffer"));
        }
        let atomic = match Data::new(buffer, count, param).span()?.map(|span| (count, span.len())) {
            Some((1, 4)) => read_operation::<u32>(opcode, buffer, reply)?,
            Some((1, 8)) => read_operation::<u64>(opcode, buffer, reply)?,
            _ => return Err(invalid("the operand must be one contiguous element of 4 or 8 bytes")),
        };
        let (key, width) = (borrow(rkey, "rkey")?, atomic.width as u8);
        post(
            &worker,
            param,
            reply.map_or(Kind::Send, |reply| Kind::Fetch { reply, width }),
            |options| {
                raw::atomic(
                    &endpoint.inner,
                    atomic,
                    reply.is_some(),
                    &key.0,
                    key.offset(remote_addr),
                    options,
                )
            },
        )
    })
}

unsafe fn read_operation<W: Word>(
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    reply: Option<*mut c_void>,
) -> Result<Atomic> {
    let value = gpu::load::<W>(buffer)?;
    let operation = match (opcode, reply) {
        (UCP_ATOMIC_OP_ADD, _) => AtomicOperation::Add(value),
        (UCP_ATOMIC_OP_AND, _) => AtomicOperation::And(value),
        (UCP_ATOMIC_OP_OR, _) => AtomicOperation::Or(value),
        (UCP_ATOMIC_OP_XOR, _) => AtomicOperation::Xor(value),
        (UCP_ATOMIC_OP_SWAP, Some(_)) => AtomicOperation::Swap(value),
        (UCP_ATOMIC_OP_CSWAP, Some(new)) => {
            AtomicOperation::CompareSwap { expected: value, new: gpu::load(new)? }
        }
        (UCP_ATOMIC_OP_SWAP | UCP_ATOMIC_OP_CSWAP, None) => {
            return Err(invalid("a swap needs reply_buffer"));
        }
        _ => return Err(invalid(format!("opcode is {opcode}"))),
    };
    Ok(operation.into())
}
