//! The simulated verbs that drive a queue: posting, polling, events and changes of state.
//!
//! Each function has the contract of the verb that it stands for: its pointers are valid, and its
//! objects are this library's own.
#![allow(unsafe_op_in_unsafe_fn)]

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use super::Verb;
use super::control::MAX_READS;
use super::objects::{Call, fail, handle_of};
use super::wire::{Payload, Request};
use crate::sys::*;

pub(super) fn operations() -> ibv_context_ops {
    ibv_context_ops {
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        post_send: Some(post_send),
        post_recv: Some(post_receive),
        post_srq_recv: Some(post_receive),
        ..Default::default()
    }
}

pub(super) unsafe extern "C" fn modify_qp(
    object: *mut ibv_qp,
    values: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let (mut call, new) = (Call::on(object), *values);
    let (number, is_refused) = (call.handle, call.refuses(Verb::ConnectQueuePair));
    let model = &call.hardware().model;
    let is_path_valid =
        new.path_mtu <= model.mtu && (model.is_infiniband || new.ah_attr.is_global == 1);
    let pair = call.fabric.pair(number);
    let old = &mut pair.values;
    let port = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    let required = match (old.qp_state, new.qp_state, pair.is_datagram) {
        (IBV_QPS_RESET, IBV_QPS_INIT, true) => port | IBV_QP_QKEY,
        (IBV_QPS_RESET, IBV_QPS_INIT, false) => port | IBV_QP_ACCESS_FLAGS,
        (IBV_QPS_INIT, IBV_QPS_RTR, false) if is_refused => return libc::ETIMEDOUT,
        (IBV_QPS_INIT, IBV_QPS_RTR, false) if is_path_valid => {
            path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
        }
        (IBV_QPS_RTR, IBV_QPS_RTS, true) => IBV_QP_SQ_PSN,
        (IBV_QPS_RTR, IBV_QPS_RTS, false) => retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
        (IBV_QPS_INIT, IBV_QPS_RTR, true) | (IBV_QPS_SQE, IBV_QPS_RTS, _) | (_, IBV_QPS_ERR, _) => {
            0
        }
        (_, IBV_QPS_RESET, _) => 0,
        _ => return libc::EINVAL,
    };
    if mask as u32 != required | IBV_QP_STATE
        || new.max_rd_atomic.max(new.max_dest_rd_atomic) > MAX_READS
    {
        return libc::EINVAL;
    }
    macro_rules! copy {
        ($($bit:ident => $field:ident)*) => {
            $(if required & $bit != 0 { old.$field = new.$field })*
        };
    }
    copy! {
        IBV_QP_QKEY => qkey
        IBV_QP_ACCESS_FLAGS => qp_access_flags
        IBV_QP_AV => ah_attr
        IBV_QP_PATH_MTU => path_mtu
        IBV_QP_DEST_QPN => dest_qp_num
        IBV_QP_RQ_PSN => rq_psn
        IBV_QP_SQ_PSN => sq_psn
        IBV_QP_RNR_RETRY => rnr_retry
    }
    match new.qp_state {
        IBV_QPS_ERR => call.fabric.stop(number),
        IBV_QPS_RESET => call.fabric.reset(number),
        state => old.qp_state = state,
    }
    call.fabric.run(false);
    0
}

unsafe extern "C" fn post_send(
    object: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let mut call = Call::on(object);
    call.hardware().counters.posts += 1;
    let mut code = 0;
    while let Some(request) = next.as_ref() {
        if let Err(errno) = enqueue(&mut call, request) {
            (code, *refused) = (errno, next);
            break;
        }
        next = request.next;
    }
    call.fabric.run(false);
    code
}

unsafe fn enqueue(call: &mut Call<'_>, request: &ibv_send_wr) -> Result<(), c_int> {
    let &ibv_send_wr { wr_id, opcode, send_flags, imm_data, num_sge, .. } = request;
    let parts =
        if num_sge == 0 { &[] } else { slice::from_raw_parts(request.sg_list, num_sge as _) };
    let (is_inline, number) = (send_flags & IBV_SEND_INLINE != 0, call.handle);
    let is_refused = call.refuses(Verb::PostSend);
    let pair = call.fabric.pair(number);
    let length: u64 = parts.iter().map(|part| u64::from(part.length)).sum();
    let sends = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    if is_refused
        || pair.values.qp_state < IBV_QPS_RTS
        || opcode > IBV_WR_ATOMIC_FETCH_AND_ADD
        || (pair.is_datagram && !sends)
        || parts.len() > pair.limits.max_send_sge as usize
        // To some adapters, a part of length 0 has 2 GiB.
        || parts.iter().any(|part| part.length == 0)
        || (is_inline && opcode >= IBV_WR_RDMA_READ)
        || (is_inline && length > pair.limits.max_inline_data.into())
    {
        return Err(libc::EINVAL);
    }
    if pair.posted - pair.retired >= pair.limits.max_send_wr.into() {
        call.hardware().counters.overflows += 1;
        return Err(libc::ENOMEM);
    }
    pair.posted += 1;
    let ibv_send_wr_wr { atomic: mut remote } = request.wr;
    if pair.is_datagram {
        let ibv_send_wr_ud { ah, remote_qpn, remote_qkey } = request.wr.ud;
        let (remote_addr, compare_add) = (handle_of(ah).into(), remote_qpn.into());
        remote = ibv_send_wr_atomic { remote_addr, compare_add, swap: 0, rkey: remote_qkey };
    } else if opcode < IBV_WR_ATOMIC_CMP_AND_SWP {
        remote.rkey = request.wr.rdma.rkey;
    }
    let (payload, place, has_waited) = (Payload::new(parts, is_inline), pair.posted, false);
    let request =
        Request { wr_id, opcode, send_flags, imm_data, remote, payload, place, has_waited };
    pair.sends.push_back(request);
    if pair.sends.len() == 1 {
        call.fabric.busy.push_back(number);
    }
    let counters = &mut call.hardware().counters;
    counters.sends += 1;
    counters.inline += u64::from(is_inline);
    counters.signalled += u64::from(send_flags & IBV_SEND_SIGNALED != 0);
    counters.atomics += u64::from(opcode >= IBV_WR_ATOMIC_CMP_AND_SWP);
    Ok(())
}

/// Serves a queue pair and a shared queue alike, since both keep their buffers under their handle.
unsafe extern "C" fn post_receive<Queue>(
    object: *mut Queue,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    let mut call = Call::on(object);
    let (handle, is_refused) = (call.handle, call.refuses(Verb::PostReceive));
    call.hardware().counters.receive_posts += 1;
    while let Some(request) = next.as_ref() {
        *refused = next;
        let queue = call.fabric.receives.get_mut(&handle);
        let Some(queue) = queue.filter(|_| request.num_sge == 1 && !is_refused) else {
            return libc::EINVAL;
        };
        if queue.posted.len() >= queue.capacity {
            call.hardware().counters.overflows += 1;
            return libc::ENOMEM;
        }
        queue.posted.push_back((request.wr_id, *request.sg_list));
        next = request.next;
    }
    if call.fabric.pairs.get(&handle).is_some_and(|pair| pair.values.qp_state == IBV_QPS_ERR) {
        call.fabric.flush_receives(handle);
    }
    call.fabric.run(false);
    0
}

unsafe extern "C" fn poll_cq(object: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let Call { mut fabric, handle, .. } = Call::on(object);
    fabric.run(true);
    fabric.reveal(handle);
    fabric.queue(handle).polls += 1;
    for count in 0..room {
        let Some(completion) = fabric.queue(handle).visible.pop_front() else { return count };
        if let Some(retired) = completion.retires {
            fabric.pair(completion.entry.qp_num).retired = retired;
        }
        out.add(count as usize).write(completion.entry);
    }
    room
}

unsafe extern "C" fn req_notify_cq(object: *mut ibv_cq, _solicited_only: c_int) -> c_int {
    let Call { mut fabric, handle, .. } = Call::on(object);
    fabric.queue(handle).is_armed = true;
    fabric.reveal(handle);
    fabric.run(true);
    0
}

pub(super) unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    queue: *mut *mut ibv_cq,
    context: *mut *mut c_void,
) -> c_int {
    let Call { mut fabric, handle, .. } = Call::on(channel);
    while let Some(fired) = fabric.channels.get_mut(&handle).and_then(|events| events.pop()) {
        if let Some(completions) = fabric.completions.get(&fired) {
            *queue = ptr::with_exposed_provenance_mut(completions.address);
            *context = (**queue).cq_context;
            return 0;
        }
    }
    nothing_yet()
}

pub(super) unsafe extern "C" fn ack_cq_events(_queue: *mut ibv_cq, _count: u32) {}

pub(super) unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    let Call { mut fabric, handle, .. } = Call::on(context);
    while let Some((event_type, number)) =
        fabric.contexts.get_mut(&handle).and_then(|it| it.1.pop())
    {
        *out = ibv_async_event { event_type, ..Default::default() };
        match fabric.pairs.get_mut(&number) {
            Some(pair) => {
                pair.unacknowledged += 1;
                (*out).element.qp = ptr::with_exposed_provenance_mut(pair.address);
            }
            None if number == 0 => (*out).element.port_num = 1,
            None => continue,
        }
        return 0;
    }
    nothing_yet()
}

pub(super) unsafe extern "C" fn ack_async_event(event: *mut ibv_async_event) {
    if let IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR | IBV_EVENT_QP_LAST_WQE_REACHED =
        (*event).event_type
    {
        // The queue pair may be destroyed as soon as the lock is free, so clone the fabric's `Arc`.
        let object = (*event).element.qp;
        let fabric = (*object.cast::<super::objects::Wrapped<ibv_qp>>()).fabric.clone();
        super::lock(&fabric).pair(handle_of(object)).unacknowledged -= 1;
    }
}

fn nothing_yet() -> c_int {
    fail::<()>(libc::EAGAIN);
    -1
}
