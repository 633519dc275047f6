//! The simulated library's exported functions.
//!
//! Each function has the contract of the verb that it stands for: its pointers are valid, and its
//! objects are this library's own.
#![allow(unsafe_op_in_unsafe_fn)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::{ptr, thread};

use rustix::event::{EventfdFlags, eventfd};

use super::fabric::{Completions, Pair, Receives, Region, Signalled};
use super::objects::{Call, Wrapped, destroy, device, fail, handle_of};
use super::{FABRIC, Verb, data, dmabuf, lock};
use crate::sys::*;

const MAX_DEPTH: u32 = 16384;
pub(super) const MAX_READS: u8 = 16;

pub(super) static FUNCTIONS: Functions = Functions {
    ibv_get_device_list: get_device_list,
    ibv_free_device_list: free_device_list,
    ibv_open_device: open_device,
    ibv_close_device: close_device,
    ibv_query_device: query_device,
    ibv_query_port: query_port,
    ibv_query_pkey: query_pkey,
    _ibv_query_gid_ex: query_gid,
    ibv_get_async_event: data::get_async_event,
    ibv_ack_async_event: data::ack_async_event,
    ibv_alloc_pd: alloc_pd,
    ibv_dealloc_pd: dealloc_pd,
    ibv_reg_mr: reg_mr,
    ibv_reg_dmabuf_mr: Some(reg_dmabuf_mr),
    ibv_dereg_mr: dereg_mr,
    ibv_create_comp_channel: create_comp_channel,
    ibv_destroy_comp_channel: destroy_comp_channel,
    ibv_create_cq: create_cq,
    ibv_resize_cq: resize_cq,
    ibv_destroy_cq: destroy_cq,
    ibv_get_cq_event: data::get_cq_event,
    ibv_ack_cq_events: data::ack_cq_events,
    ibv_create_srq: create_srq,
    ibv_destroy_srq: destroy_srq,
    ibv_create_qp: create_qp,
    ibv_modify_qp: data::modify_qp,
    ibv_destroy_qp: destroy_qp,
    ibv_create_ah: create_ah,
    ibv_destroy_ah: destroy_ah,
};

unsafe extern "C" fn get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let Some(fabric) = FABRIC.with_borrow(Clone::clone) else { return fail(libc::ENOSYS) };
    let adapters = lock(&fabric).adapters.len();
    *count = adapters as c_int;
    let entries = (0..adapters).map(|index| device(&fabric, index)).chain([ptr::null_mut()]);
    Box::into_raw(entries.collect::<Box<[_]>>()).cast()
}

unsafe extern "C" fn free_device_list(list: *mut *mut ibv_device) {
    let count = (0..).take_while(|&index| !(*list.add(index)).is_null()).count();
    for &entry in &Box::from_raw(ptr::slice_from_raw_parts_mut(list, count + 1))[..count] {
        drop(Box::from_raw(entry.cast::<Wrapped<ibv_device>>()));
    }
}

unsafe extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    let (Ok(events), Ok(commands)) = (Signalled::new(), eventfd(0, EventfdFlags::CLOEXEC)) else {
        return fail(libc::EMFILE);
    };
    let mut call = Call::on(device);
    let (context, handle) = call.make(|_| ibv_context {
        ops: data::operations(),
        cmd_fd: commands.as_raw_fd(),
        async_fd: events.descriptor(),
        ..Default::default()
    });
    (*context.cast::<Wrapped<ibv_context>>()).descriptor = Some(commands);
    call.fabric.contexts.insert(handle, (call.adapter, events));
    context
}

unsafe extern "C" fn close_device(context: *mut ibv_context) -> c_int {
    destroy(context, |call, handle| _ = call.fabric.contexts.remove(&handle))
}

unsafe extern "C" fn query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    let model = Call::on(context).hardware().model.clone();
    *out = ibv_device_attr {
        max_mr_size: u64::MAX,
        max_qp: 1 << 17,
        max_qp_wr: MAX_DEPTH as c_int,
        max_sge: model.max_parts as c_int,
        max_cqe: model.max_completions as c_int,
        max_qp_rd_atom: MAX_READS.into(),
        max_qp_init_rd_atom: MAX_READS.into(),
        atomic_cap: model.atomics,
        max_ah: 1 << 20,
        max_srq: model.has_srq.into(),
        max_srq_wr: if model.has_srq { MAX_DEPTH as c_int } else { 0 },
        phys_port_cnt: 1,
        ..Default::default()
    };
    0
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    let mut call = Call::on(context);
    let hardware = call.hardware();
    *out = ibv_port_attr {
        state: if hardware.is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        max_mtu: IBV_MTU_4096,
        active_mtu: hardware.model.mtu,
        gid_tbl_len: 16,
        max_msg_sz: 1 << 30,
        pkey_tbl_len: hardware.model.partitions.len() as u16,
        lid: hardware.lid,
        // The link has four lanes of 25 Gbit/s.
        active_width: 2,
        active_speed: 32,
        link_layer: match hardware.model.is_infiniband {
            true => IBV_LINK_LAYER_INFINIBAND,
            false => IBV_LINK_LAYER_ETHERNET,
        },
        ..Default::default()
    };
    if port == 1 { 0 } else { libc::EINVAL }
}

unsafe extern "C" fn query_pkey(
    context: *mut ibv_context,
    _port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    let key = Call::on(context).hardware().model.partitions.get(index as usize).copied();
    key.inspect(|key| *out = key.to_be()).map_or(-1, |_| 0)
}

unsafe extern "C" fn query_gid(
    context: *mut ibv_context,
    port_num: u32,
    gid_index: u32,
    out: *mut ibv_gid_entry,
    _flags: u32,
    _size: usize,
) -> c_int {
    let entry = Call::on(context).hardware().gids.get(gid_index as usize).copied();
    let Some((bits, gid_type)) = entry else { return libc::ENODATA };
    let gid = ibv_gid { raw: bits.octets() };
    *out = ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 };
    0
}

unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    Call::on(context).make(|handle| ibv_pd { context, handle }).0
}

unsafe extern "C" fn dealloc_pd(domain: *mut ibv_pd) -> c_int {
    destroy(domain, |_, _| {})
}

unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let is_written = access as u32 & IBV_ACCESS_LOCAL_WRITE != 0;
    let advice = if is_written { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    if length > 0 && forbids(addr, advice) {
        return fail(libc::EFAULT);
    }
    register(pd, addr, length, access)
}

unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    descriptor: c_int,
    access: c_int,
) -> *mut ibv_mr {
    if !Call::on(pd).hardware().model.has_dmabuf {
        return fail(libc::EOPNOTSUPP);
    }
    let Some(window) = dmabuf::Window::map(descriptor, offset, length, iova) else {
        return fail(libc::EINVAL);
    };
    let region = register(pd, ptr::without_provenance_mut(iova as usize), length, access);
    if !region.is_null() {
        window.keep_for(region.addr());
    }
    region
}

unsafe fn register(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let (mut call, access) = (Call::on(pd), access as u32);
    let is_refused = call.refuses(Verb::Register);
    let hardware = call.hardware();
    let peers_write = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
    if length == 0 || (peers_write && access & IBV_ACCESS_LOCAL_WRITE == 0) {
        return fail(libc::EINVAL);
    }
    if is_refused || length > hardware.model.locked_memory - hardware.counters.registered_bytes {
        return fail(libc::ENOMEM);
    }
    hardware.counters.registrations += 1;
    hardware.counters.registered_bytes += length;
    let context = (*pd).context;
    // The two keys differ, so that a mix-up shows.
    let (region, handle) = call.make(|handle| ibv_mr {
        context,
        pd,
        addr,
        length,
        handle,
        lkey: handle,
        rkey: !handle,
    });
    let (start, length) = (addr.expose_provenance() as u64, length as u64);
    call.fabric.regions.insert(handle, Region { domain: call.handle, start, length, access });
    region
}

/// Whether the first page lacks the access that `advice` needs. Kernels before 5.14 cannot tell.
unsafe fn forbids(start: *mut c_void, advice: c_int) -> bool {
    let page = start.map_addr(|address| address & !(rustix::param::page_size() - 1));
    libc::madvise(page, 0, advice) == 0 && libc::madvise(page, 1, advice) != 0
}

unsafe extern "C" fn dereg_mr(region: *mut ibv_mr) -> c_int {
    dmabuf::close(region.addr());
    destroy(region, |call, handle| {
        call.fabric.regions.remove(&handle);
        call.hardware().counters.registered_bytes -= (*region).length;
    })
}

unsafe extern "C" fn create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    let Ok(events) = Signalled::new() else { return fail(libc::EMFILE) };
    let mut call = Call::on(context);
    let (channel, handle) =
        call.make(|_| ibv_comp_channel { context, fd: events.descriptor(), refcnt: 0 });
    call.fabric.channels.insert(handle, events);
    channel
}

unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    destroy(channel, |call, handle| _ = call.fabric.channels.remove(&handle))
}

unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    _vector: c_int,
) -> *mut ibv_cq {
    let mut call = Call::on(context);
    if !(1..=call.hardware().model.max_completions).contains(&(cqe as u32)) {
        return fail(libc::EINVAL);
    }
    let (queue, handle) = call.make(|handle| ibv_cq {
        context,
        channel,
        cq_context,
        handle,
        cqe,
        ..Default::default()
    });
    let completions = Completions {
        adapter: call.adapter,
        address: queue.expose_provenance(),
        channel: (!channel.is_null()).then(|| handle_of(channel)),
        capacity: cqe as usize,
        ..Default::default()
    };
    call.fabric.completions.insert(handle, completions);
    queue
}

unsafe extern "C" fn resize_cq(queue: *mut ibv_cq, entries: c_int) -> c_int {
    let mut call = Call::on(queue);
    if entries as u32 > call.hardware().model.max_completions {
        return libc::EINVAL;
    }
    call.fabric.queue(call.handle).capacity = entries as usize;
    0
}

unsafe extern "C" fn destroy_cq(queue: *mut ibv_cq) -> c_int {
    destroy(queue, |call, handle| _ = call.fabric.completions.remove(&handle))
}

unsafe extern "C" fn create_srq(
    pd: *mut ibv_pd,
    init_attr: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    let (mut call, depth) = (Call::on(pd), (*init_attr).attr.max_wr);
    if !call.hardware().model.has_srq {
        return fail(libc::EOPNOTSUPP);
    }
    if !(1..=MAX_DEPTH).contains(&depth) {
        return fail(libc::EINVAL);
    }
    let context = (*pd).context;
    let (queue, handle) = call.make(|handle| ibv_srq { context, pd, handle, ..Default::default() });
    call.fabric.receives.insert(handle, Receives { capacity: depth as _, posted: VecDeque::new() });
    queue
}

unsafe extern "C" fn destroy_srq(queue: *mut ibv_srq) -> c_int {
    destroy(queue, |call, handle| _ = call.fabric.receives.remove(&handle))
}

unsafe extern "C" fn create_qp(pd: *mut ibv_pd, init_attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    let (mut call, ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. }) =
        (Call::on(pd), *init_attr);
    if call.refuses(Verb::CreateQueuePair) {
        return fail(libc::ENOMEM);
    }
    let model = &call.hardware().model;
    if !(qp_type == IBV_QPT_RC && model.has_rc || qp_type == IBV_QPT_UD && model.has_ud) {
        return fail(libc::EOPNOTSUPP);
    }
    if cap.max_send_wr.max(cap.max_recv_wr) > MAX_DEPTH || cap.max_send_sge > model.max_parts {
        return fail(libc::EINVAL);
    }
    if cap.max_inline_data > model.max_inline {
        return fail(model.inline_refusal);
    }
    let context = (*pd).context;
    let (object, number) = call.make(|qp_num| ibv_qp { context, qp_num, ..Default::default() });
    if srq.is_null() {
        let own = Receives { capacity: cap.max_recv_wr as usize, posted: VecDeque::new() };
        call.fabric.receives.insert(number, own);
    }
    let pair = Pair {
        adapter: call.adapter,
        context: handle_of(context),
        domain: call.handle,
        address: object.expose_provenance(),
        is_datagram: qp_type == IBV_QPT_UD,
        limits: cap,
        send_completions: handle_of(send_cq),
        receive_completions: handle_of(recv_cq),
        receives: if srq.is_null() { number } else { handle_of(srq) },
        ..Default::default()
    };
    call.fabric.pairs.insert(number, pair);
    call.hardware().counters.queue_pairs += 1;
    object
}

unsafe extern "C" fn destroy_qp(object: *mut ibv_qp) -> c_int {
    let number = handle_of(object);
    let pair = loop {
        let mut call = Call::on(object);
        if call.fabric.pair(number).unacknowledged == 0 {
            break call.fabric.pairs.remove(&number).expect("the queue pair exists");
        }
        drop(call);
        thread::yield_now();
    };
    destroy(object, |call, _| {
        call.hardware().counters.queue_pairs -= 1;
        call.fabric.receives.remove(&number);
        for handle in [pair.send_completions, pair.receive_completions] {
            let Completions { visible, hidden, .. } = call.fabric.queue(handle);
            for queue in [visible, hidden] {
                queue.retain(|completion| completion.entry.qp_num != number);
            }
        }
        call.fabric.run(false);
    })
}

unsafe extern "C" fn create_ah(pd: *mut ibv_pd, path: *mut ibv_ah_attr) -> *mut ibv_ah {
    let mut call = Call::on(pd);
    if call.refuses(Verb::CreateAddressHandle) {
        return fail(libc::ETIMEDOUT);
    }
    if (*path).is_global == 0 && !call.hardware().model.is_infiniband {
        return fail(libc::EINVAL);
    }
    let (object, handle) = call.make(|handle| ibv_ah { context: (*pd).context, pd, handle });
    call.fabric.paths.insert(handle, *path);
    object
}

unsafe extern "C" fn destroy_ah(object: *mut ibv_ah) -> c_int {
    destroy(object, |call, handle| _ = call.fabric.paths.remove(&handle))
}
