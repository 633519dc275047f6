//! Carrying out the requests in the simulated send queues.

use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{ptr, slice};

use super::fabric::Fabric;
use crate::sys::*;

/// The bytes in front of each received datagram.
const GLOBAL_HEADER: usize = 40;

pub(super) struct Request {
    pub wr_id: u64,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    /// For a datagram: its address handle, the peer's number, nothing, and the Q_Key.
    pub remote: ibv_send_wr_atomic,
    pub payload: Payload,
    /// The request's position in its queue, counted from 1.
    pub place: u64,
    pub has_waited: bool,
}

/// A request's local memory, or the copy that was made when it was posted inline.
#[derive(Clone)]
pub(super) struct Payload {
    length: usize,
    parts: [ibv_sge; 8],
    inline: Option<[u8; 256]>,
}

pub(super) struct Datagram {
    to: u32,
    qkey: u32,
    entry: ibv_wc,
    bytes: Vec<u8>,
}

struct Stalled;

fn pointer(address: u64) -> *mut u8 {
    super::dmabuf::translate(address).unwrap_or(ptr::with_exposed_provenance_mut(address as usize))
}

impl Payload {
    /// # Safety
    /// With `is_inline`, the parts must be readable.
    pub(super) unsafe fn new(parts: &[ibv_sge], is_inline: bool) -> Self {
        let length = parts.iter().map(|part| part.length as usize).sum();
        let mut payload = Self { length, parts: Default::default(), inline: None };
        payload.parts[..parts.len()].copy_from_slice(parts);
        if is_inline {
            let mut bytes = [0; 256];
            // SAFETY: The caller keeps the parts readable, and the slice has their length.
            unsafe { payload.copy_to(bytes[..length].as_mut_ptr()) };
            payload = Self { length, parts: Default::default(), inline: Some(bytes) };
        }
        payload
    }

    fn parts(&self) -> impl Iterator<Item = &ibv_sge> {
        self.parts.iter().take_while(|part| part.length > 0)
    }

    /// # Safety
    /// The parts must be readable, and `to` writable for their length.
    unsafe fn copy_to(&self, mut to: *mut u8) {
        // SAFETY: The caller keeps both sides valid for the length of the parts.
        unsafe {
            if let Some(bytes) = &self.inline {
                uct::copy(bytes.as_ptr(), to, self.length);
            }
            for part in self.parts() {
                to.copy_from(pointer(part.addr), part.length as usize);
                to = to.add(part.length as usize);
            }
        }
    }

    /// # Safety
    /// The parts must be writable, and `from` readable for their length.
    unsafe fn copy_from(&self, mut from: *const u8) {
        for part in self.parts() {
            // SAFETY: The caller keeps both sides valid for the length of the parts.
            unsafe {
                from.copy_to(pointer(part.addr), part.length as usize);
                from = from.add(part.length as usize);
            }
        }
    }
}

impl Fabric {
    /// Carries out every request that can be. Those of an adapter with late sends wait for a poll.
    pub(super) fn run(&mut self, is_poll: bool) {
        for _ in 0..self.busy.len() {
            let Some(number) = self.busy.pop_front() else { return };
            let Some(pair) = self.pairs.get(&number) else { continue };
            let faults = self.adapters[pair.adapter].faults;
            let is_late = faults.late_sends
                && !is_poll
                && !self.completions.values().any(|queue| queue.is_armed);
            let is_held = (faults.hold_sends || is_late) && pair.values.qp_state == IBV_QPS_RTS;
            if is_held || self.drain(number).is_err() {
                self.busy.push_back(number);
            }
        }
    }

    /// Puts a queue pair into the error state. The next run flushes its sends.
    pub(super) fn stop(&mut self, number: u32) {
        let pair = self.pair(number);
        if std::mem::replace(&mut pair.values.qp_state, IBV_QPS_ERR) == IBV_QPS_ERR {
            return;
        }
        if pair.receives == number {
            self.flush_receives(number);
        } else {
            self.announce_for(number, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    /// Empties a queue pair, and discards its completions.
    pub(super) fn reset(&mut self, number: u32) {
        let pair = self.pair(number);
        (pair.values, pair.retired) = (Default::default(), pair.posted);
        pair.sends.clear();
        self.receives.entry(number).and_modify(|own| own.posted.clear());
        for queue in self.completions.values_mut() {
            queue.visible.retain(|completion| completion.entry.qp_num != number);
            queue.hidden.retain(|completion| completion.entry.qp_num != number);
        }
    }

    pub(super) fn flush_receives(&mut self, number: u32) {
        while let Some((wr_id, _)) = self.take_receive(number) {
            let (status, queue) = (IBV_WC_WR_FLUSH_ERR, self.pair(number).receive_completions);
            self.complete(queue, failed(wr_id, number, status), None);
        }
    }

    fn drain(&mut self, number: u32) -> Result<(), Stalled> {
        while let Some(mut request) = self.pair(number).sends.pop_front() {
            let Ok(status) = self.execute(number, &mut request) else {
                self.pair(number).sends.push_front(request);
                return Err(Stalled);
            };
            let pair = self.pair(number);
            let (queue, mut entry) = (pair.send_completions, failed(request.wr_id, number, status));
            match status {
                IBV_WC_SUCCESS if request.send_flags & IBV_SEND_SIGNALED == 0 => continue,
                IBV_WC_SUCCESS => entry.opcode = completion_opcode(request.opcode),
                IBV_WC_WR_FLUSH_ERR => {}
                _ if pair.is_datagram => pair.values.qp_state = IBV_QPS_SQE,
                _ => self.stop(number),
            }
            self.complete(queue, entry, Some(request.place));
        }
        Ok(())
    }

    /// Gives the status of the request's completion.
    fn execute(&mut self, number: u32, request: &mut Request) -> Result<u32, Stalled> {
        let pair = &self.pairs[&number];
        if pair.values.qp_state != IBV_QPS_RTS {
            return Ok(IBV_WC_WR_FLUSH_ERR);
        }
        if !self.may_use(number, request) {
            return Ok(IBV_WC_LOC_PROT_ERR);
        }
        if pair.is_datagram {
            return Ok(self.send_datagram(number, request));
        }
        let (ours, to) = (pair.values, pair.values.dest_qp_num);
        let Some(peer) = self.pairs.get(&to) else { return Ok(IBV_WC_RETRY_EXC_ERR) };
        let (adapter, theirs) = (pair.adapter, peer.values);
        let is_down = !(self.adapters[adapter].is_up && self.adapters[peer.adapter].is_up);
        // The adapter tries again for as long as a link is down.
        if theirs.qp_state == IBV_QPS_INIT || is_down && theirs.qp_state != IBV_QPS_ERR {
            return Err(Stalled);
        }
        if theirs.qp_state == IBV_QPS_ERR
            || (theirs.dest_qp_num, theirs.rq_psn, theirs.path_mtu)
                != (number, ours.sq_psn, ours.path_mtu)
            || !self.adapters[adapter].reaches(&ours.ah_attr, &self.adapters[peer.adapter])
        {
            return Ok(IBV_WC_RETRY_EXC_ERR);
        }
        let needs_buffer = (IBV_WR_RDMA_WRITE_WITH_IMM..IBV_WR_RDMA_READ).contains(&request.opcode);
        if needs_buffer && self.receives[&peer.receives].posted.is_empty() {
            let is_first = !std::mem::replace(&mut request.has_waited, true);
            self.adapters[adapter].counters.not_ready += u64::from(is_first);
            return if ours.rnr_retry == 7 { Err(Stalled) } else { Ok(IBV_WC_RNR_RETRY_EXC_ERR) };
        }
        let mut entry = arrival(number, request);
        if let IBV_WR_SEND | IBV_WR_SEND_WITH_IMM = request.opcode {
            // SAFETY: The payload's keys were checked, and `receive` gives room for it.
            let is_received =
                self.receive(to, entry, |into| unsafe { request.payload.copy_to(into) });
            return Ok(if is_received { IBV_WC_SUCCESS } else { IBV_WC_REM_INV_REQ_ERR });
        }
        if request.opcode == IBV_WR_RDMA_READ
            && let Some(next) = pair.sends.front()
            && (next.opcode, next.send_flags & IBV_SEND_FENCE) == (IBV_WR_RDMA_WRITE, 0)
            && self.may_use(number, next)
        {
            self.access(to, next);
        }
        let status = self.access(to, request);
        if status != IBV_WC_SUCCESS {
            let is_access = status == IBV_WC_REM_ACCESS_ERR;
            self.announce_for(
                to,
                if is_access { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR },
            );
            self.stop(to);
        } else if needs_buffer && let Some((wr_id, _)) = self.take_receive(to) {
            (entry.wr_id, entry.qp_num, entry.opcode) = (wr_id, to, IBV_WC_RECV_RDMA_WITH_IMM);
            self.complete(self.pairs[&to].receive_completions, entry, None);
        }
        Ok(status)
    }

    /// Whether the request's local keys are good.
    fn may_use(&self, number: u32, request: &Request) -> bool {
        let access = if request.opcode >= IBV_WR_RDMA_READ { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let domain = self.pairs[&number].domain;
        let mut parts = request.payload.parts();
        parts.all(|part| self.permits(domain, part.lkey, (part.addr, part.length.into()), access))
    }

    /// Writes, reads or changes the memory of the queue pair `to`.
    fn access(&self, to: u32, request: &Request) -> u32 {
        let (peer, payload) = (&self.pairs[&to], &request.payload);
        let ibv_send_wr_atomic { remote_addr, compare_add, swap, rkey } = request.remote;
        let need = match request.opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_ACCESS_REMOTE_WRITE,
            IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
            _ if payload.length == 8 && remote_addr.is_multiple_of(8) => IBV_ACCESS_REMOTE_ATOMIC,
            _ => return IBV_WC_REM_INV_REQ_ERR,
        };
        if peer.values.qp_access_flags & need == 0 {
            return IBV_WC_REM_INV_REQ_ERR;
        }
        if payload.length == 0 {
            return IBV_WC_SUCCESS;
        }
        if !self.permits(peer.domain, !rkey, (remote_addr, payload.length as u64), need) {
            return IBV_WC_REM_ACCESS_ERR;
        }
        let remote = pointer(remote_addr);
        // SAFETY: Both sides' keys were checked, and registered memory is valid.
        unsafe {
            let word = || AtomicU64::from_ptr(remote.cast());
            let fetch = |earlier: u64| payload.copy_from(earlier.to_ne_bytes().as_ptr());
            match request.opcode {
                IBV_WR_RDMA_READ => payload.copy_from(remote),
                IBV_WR_ATOMIC_FETCH_AND_ADD => fetch(word().fetch_add(compare_add, SeqCst)),
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    let result = word().compare_exchange(compare_add, swap, SeqCst, SeqCst);
                    fetch(result.unwrap_or_else(|found| found));
                }
                _ => payload.copy_to(remote),
            }
        }
        IBV_WC_SUCCESS
    }

    fn take_receive(&mut self, number: u32) -> Option<(u64, ibv_sge)> {
        self.receives.get_mut(&self.pairs[&number].receives)?.posted.pop_front()
    }

    /// Lets `fill` write `entry.byte_len` bytes into the next buffer of `to`, if they fit.
    fn receive(&mut self, to: u32, entry: ibv_wc, fill: impl FnOnce(*mut u8)) -> bool {
        let Some((wr_id, part)) = self.take_receive(to) else { return false };
        let (peer, range) = (&self.pairs[&to], (part.addr, part.length.into()));
        let queue = peer.receive_completions;
        let status = if entry.byte_len > part.length {
            IBV_WC_LOC_LEN_ERR
        } else if !self.permits(peer.domain, part.lkey, range, IBV_ACCESS_LOCAL_WRITE) {
            IBV_WC_LOC_PROT_ERR
        } else {
            fill(pointer(part.addr));
            self.complete(queue, ibv_wc { wr_id, qp_num: to, ..entry }, None);
            return true;
        };
        self.complete(queue, failed(wr_id, to, status), None);
        self.stop(to);
        false
    }

    fn send_datagram(&mut self, number: u32, request: &Request) -> u32 {
        let (adapter, length) = (self.pairs[&number].adapter, request.payload.length);
        let (hardware, to) = (&self.adapters[adapter], request.remote.compare_add as u32);
        let Some(path) = self.paths.get(&(request.remote.remote_addr as u32)) else {
            return IBV_WC_LOC_QP_OP_ERR;
        };
        if hardware.faults.fail_datagrams_to == Some(to) {
            return IBV_WC_LOC_QP_OP_ERR;
        }
        if length > 128 << hardware.model.mtu {
            return IBV_WC_LOC_LEN_ERR;
        }
        let target = self.pairs.get(&to).map(|peer| &self.adapters[peer.adapter]);
        let arrives = target.is_some_and(|target| {
            hardware.reaches(path, target) && length <= 128 << target.model.mtu
        });
        let mut entry = ibv_wc { slid: hardware.lid, sl: path.sl, ..arrival(number, request) };
        let mut bytes = vec![0; GLOBAL_HEADER + length];
        entry.byte_len = bytes.len() as u32;
        if arrives && path.is_global == 1 {
            entry.wc_flags |= IBV_WC_GRH;
            let source = hardware.gids[usize::from(path.grh.sgid_index)].0;
            write_global_header(&mut bytes, source, path.grh.dgid.raw.into());
        }
        // SAFETY: The payload's keys were checked, and the vector has room for it.
        unsafe { request.payload.copy_to(bytes[GLOBAL_HEADER..].as_mut_ptr()) };
        let datagram = Datagram { to, qkey: request.remote.rkey, entry, bytes };

        let hardware = &mut self.adapters[adapter];
        let faults = hardware.faults;
        if !arrives || hardware.chance(faults.drop) {
            hardware.counters.dropped += 1;
        } else if hardware.overtaken.is_none() && hardware.chance(faults.reorder) {
            hardware.overtaken = Some(datagram);
        } else {
            let (twice, overtaken) = (hardware.chance(faults.duplicate), hardware.overtaken.take());
            let copies = [Some(&datagram), overtaken.as_ref(), twice.then_some(&datagram)];
            copies.into_iter().flatten().for_each(|copy| self.deliver(adapter, copy));
        }
        IBV_WC_SUCCESS
    }

    fn deliver(&mut self, sender: usize, Datagram { to, qkey, entry, bytes }: &Datagram) {
        let is_ready = self.pairs.get(to).is_some_and(|peer| {
            let is_open = (IBV_QPS_RTR..IBV_QPS_ERR).contains(&peer.values.qp_state);
            peer.is_datagram && is_open && peer.values.qkey == *qkey
        });
        // SAFETY: `receive` gives room for the entry's length, which is that of the bytes.
        let fill =
            |into| unsafe { slice::from_raw_parts_mut(into, bytes.len()) }.copy_from_slice(bytes);
        if !(is_ready && self.receive(*to, *entry, fill)) {
            self.adapters[sender].counters.dropped += 1;
        }
    }
}

/// With IPv4, the second half holds that header instead.
fn write_global_header(bytes: &mut [u8], source: Ipv6Addr, destination: Ipv6Addr) {
    if let (Some(source), Some(destination)) =
        (source.to_ipv4_mapped(), destination.to_ipv4_mapped())
    {
        bytes[20] = 0x45;
        bytes[32..40].copy_from_slice([source.octets(), destination.octets()].as_flattened());
    } else {
        bytes[0] = 0x60;
        bytes[8..40].copy_from_slice([source.octets(), destination.octets()].as_flattened());
    }
}

/// The fields that a failure leaves undefined hold nonsense.
fn failed(wr_id: u64, qp_num: u32, status: u32) -> ibv_wc {
    ibv_wc { wr_id, status, qp_num, opcode: u32::MAX, byte_len: u32::MAX, ..Default::default() }
}

fn arrival(src_qp: u32, request: &Request) -> ibv_wc {
    let mut entry = ibv_wc { opcode: IBV_WC_RECV, src_qp, ..Default::default() };
    entry.byte_len = request.payload.length as u32;
    if let IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM = request.opcode {
        (entry.wc_flags, entry.imm_data) = (IBV_WC_WITH_IMM, request.imm_data);
    }
    entry
}

fn completion_opcode(opcode: u32) -> u32 {
    match opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => IBV_WC_SEND,
        IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
        IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
        IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
        _ => IBV_WC_RDMA_WRITE,
    }
}
