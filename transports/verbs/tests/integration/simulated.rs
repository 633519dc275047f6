//! The simulated adapter is as strict, and as faulty, as the transports' tests rely on.

use std::sync::Arc;

use ucs::config::Config;
use uct_verbs::simulated::{Adapter, Faults, Model};
use uct_verbs::sys::*;
use uct_verbs::*;

const DEPTH: u32 = 4;
const QKEY: u32 = 7;

struct Side {
    pair: QueuePair,
    queue: Arc<CompletionQueue>,
    pool: BufferPool,
    port: Arc<Port>,
    adapter: Adapter,
}

impl Side {
    fn new(kind: Kind) -> Self {
        let adapter = Adapter::plug_in(Model::default());
        let port = Port::open(&adapter.port(), &Config::default(), &uct_verbs::RC).unwrap();
        let queue = CompletionQueue::new(&port, 4096, None).unwrap();
        let init = QpInitAttr { inline: 1000, ..QpInitAttr::simple(kind, DEPTH, 2000, &queue) };
        let pair = QueuePair::new(&port, init).unwrap();
        let mut pool = BufferPool::new(&port, 64, 2001).unwrap();
        pair.post_from(&mut pool, 2000).unwrap();
        Self { pair, queue, pool, port, adapter }
    }

    fn connected() -> [Self; 2] {
        let sides = [Self::new(Kind::Connected), Self::new(Kind::Connected)];
        for (side, peer) in sides.iter().zip(sides.iter().rev()) {
            let path = side.port.path_to(peer.port.address()).unwrap();
            side.pair.connect(&ConnectParams::simple(path, peer.pair.number())).unwrap();
        }
        sides
    }

    fn post(&self, opcode: u32, flags: u32, imm_data: u32, wr: ibv_send_wr_wr) -> ucs::Result<()> {
        let mut part = self.pool.sge(self.pool.peek().unwrap(), 8);
        let mut request = ibv_send_wr { opcode, imm_data, wr, num_sge: 1, ..Default::default() };
        (request.send_flags, request.sg_list) = (flags, &raw mut part);
        // SAFETY: The pool outlives the queue pair.
        unsafe { self.pair.post_send(&mut request) }
    }

    fn poll(&self) -> Vec<ibv_wc> {
        let mut all = vec![ibv_wc::default(); 4096];
        let count = self.queue.poll(&mut all).unwrap();
        all[..count].to_vec()
    }
}

#[test]
fn the_inline_limit_is_found_by_trying() {
    assert_eq!(Side::new(Kind::Connected).pair.max_inline(), 125);
}

#[test]
fn slots_come_free_only_when_a_completion_is_polled() {
    let [a, b] = Side::connected();
    let send = |flags| a.post(IBV_WR_SEND, flags, 0, Default::default());
    a.adapter.set_faults(Faults { hold_completions: true, ..Faults::default() });
    [0, IBV_SEND_SIGNALED, 0, 0].into_iter().for_each(|flags| send(flags).unwrap());
    assert_eq!((b.poll().len(), a.poll().len()), (4, 0));
    a.adapter.release_completions(1);
    assert!(send(0).is_err());
    assert_eq!(a.poll().len(), 1);
    assert_eq!([send(0).is_ok(), send(0).is_ok(), send(0).is_ok()], [true, true, false]);
    assert_eq!(a.adapter.counters().overflows, 2);
}

#[test]
fn keys_carry_a_range_and_permissions() {
    let (write, read) = (IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ);
    for (opcode, offset, is_allowed) in [(read, 8, true), (read, 9, false), (write, 0, false)] {
        let ([a, b], mut memory) = (Side::connected(), [0u8; 16]);
        let start = memory.as_mut_ptr();
        // SAFETY: The memory outlives the region.
        let region =
            unsafe { MemoryRegion::new(&b.port, start, 16, IBV_ACCESS_REMOTE_READ) }.unwrap();
        let rdma = ibv_send_wr_rdma { remote_addr: start as u64 + offset, rkey: region.rkey() };
        let mut wr = ibv_send_wr_wr::default();
        wr.rdma = rdma;
        a.post(opcode, IBV_SEND_SIGNALED, 0, wr).unwrap();
        let completion = a.poll().into_iter().find(|entry| entry.status != IBV_WC_WR_FLUSH_ERR);
        let expected = if is_allowed { IBV_WC_SUCCESS } else { IBV_WC_REM_ACCESS_ERR };
        assert_eq!(completion.unwrap().status, expected);
    }
}

#[test]
fn datagrams_are_dropped_duplicated_and_reordered_on_request() {
    let numbers = |faults| {
        let [a, b] = [(); 2].map(|()| Side::new(Kind::Datagram { qkey: QKEY }));
        let handle =
            AddressHandle::new(&a.port, &a.port.path_to(b.port.address()).unwrap()).unwrap();
        let mut wr = ibv_send_wr_wr::default();
        wr.ud =
            ibv_send_wr_ud { ah: handle.as_ptr(), remote_qpn: b.pair.number(), remote_qkey: QKEY };
        a.adapter.set_faults(faults);
        for number in 0..1000 {
            a.post(IBV_WR_SEND_WITH_IMM, IBV_SEND_SIGNALED, number, wr).unwrap();
            assert_eq!(a.poll()[0].status, IBV_WC_SUCCESS);
        }
        let arrivals = b.poll();
        assert!(
            arrivals.iter().all(|entry| (entry.byte_len, entry.src_qp) == (48, a.pair.number()))
        );
        arrivals.iter().map(|entry| entry.imm_data).collect::<Vec<_>>()
    };
    let none = Faults::default();
    assert!(numbers(none).into_iter().eq(0..1000));
    assert!((850..950).contains(&numbers(Faults { drop: 0.1, ..none }).len()));
    assert!((1050..1150).contains(&numbers(Faults { duplicate: 0.1, ..none }).len()));
    let shuffled = numbers(Faults { reorder: 0.1, ..none });
    assert!(shuffled.len() >= 999 && !shuffled.is_sorted());
}

#[test]
fn owners_destroy_their_objects_in_any_order() {
    let [Side { pair, queue, pool, port, adapter }, _] = Side::connected();
    let events = port.subscribe(std::time::Duration::ZERO).unwrap();
    drop((port, queue, events, pool));
    assert_eq!(adapter.counters().queue_pairs, 1);
    drop(pair);
    assert_eq!((adapter.counters().objects, adapter.counters().registered_bytes), (0, 0));
}

#[test]
fn a_forked_child_neither_moves_nor_destroys_its_parents_queues() {
    let [a, b] = Side::connected();
    // SAFETY: The child takes no lock that another thread uses, and ends without unwinding.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_refused = a.post(IBV_WR_SEND, 0, 0, Default::default()).is_err()
            && a.queue.poll(&mut [ibv_wc::default()]).is_err()
            && a.pair.stop().is_err();
        let (adapter, before) = (a.adapter.clone(), a.adapter.counters());
        drop((a, b));
        // SAFETY: This has no preconditions.
        unsafe { libc::_exit(i32::from(!is_refused || adapter.counters() != before)) };
    }
    let mut status = -1;
    // SAFETY: The status is writable.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);
}
