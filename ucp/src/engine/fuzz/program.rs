//! One side's program, which keeps operations of each kind pending for forged frames to meet.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::Rc;
use std::sync::Arc;

use ucs::Status;
use ucx_fuzzing::{Input, assert_printable};

use crate::fuzz::{Peers, progress_until};
use crate::{
    Access, AtomicOperation, Gathered, HeldMessage, Region, RemoteKey, Request, TagFilter, Worker,
};

const SIZES: [usize; 8] = [0, 8, 8, 16, 100, 2000, 9000, 70_000];

/// Large enough for both sides to copy.
const MAPPED: usize = 256 << 10;

pub(super) struct Program {
    side: usize,
    key: RemoteKey,
    mappable: Option<Arc<Region>>,
    pending: Rc<Pending>,
}

#[derive(Default)]
struct Pending {
    requests: RefCell<Vec<Box<dyn AnyRequest>>>,
    held: RefCell<Vec<HeldMessage>>,
}

impl Program {
    pub(super) fn new(peers: &Peers, side: usize, region: &Region) -> Self {
        let (worker, pending) = (&peers.workers[side], Rc::<Pending>::default());
        for id in 0..4 {
            let pending = Rc::downgrade(&pending);
            let handled = worker.on_active_message(id, move |message| {
                black_box((message.header().to_vec(), message.data().map(<[u8]>::to_vec)));
                match (id, pending.upgrade()) {
                    (0, Some(pending)) => pending.add(message.receive(vec![0; 2000])),
                    (1, Some(pending)) => pending.held.borrow_mut().extend(message.keep()),
                    (2, _) => drop(message.reply_endpoint()),
                    _ => {}
                }
            });
            handled.unwrap();
        }
        let key = peers.endpoints[side].unpack_key(region.packed_key()).unwrap();
        Self { side, key, mappable: None, pending }
    }

    pub(super) fn step(&mut self, peers: &mut Peers, input: &mut Input<'_>) {
        let (worker, endpoint) = (&peers.workers[self.side], &mut peers.endpoints[self.side]);
        let (pending, key) = (&self.pending, &self.key);
        let (action, tag) = (input.below(24), input.below(3) as u64);
        let filter = input.pick(&[TagFilter::ANY, TagFilter::exact(tag)]);
        let buffer = vec![7; input.pick(&SIZES)];
        let mut mappable = || {
            let allocate = || Arc::new(peers.context.allocate(MAPPED, Access::all()).unwrap());
            Arc::clone(self.mappable.get_or_insert_with(allocate))
        };
        match action {
            0 | 1 => _ = worker.progress(),
            2 | 3 => pending.add(worker.tag_receive(buffer, filter)),
            4 => pending.add(worker.tag_receive(Gathered(vec![vec![0; 5], buffer]), filter)),
            5 => pending.add(worker.tag_receive(mappable(), filter)),
            6 => pending.add(endpoint.tag_send(buffer, tag)),
            7 => pending.add(endpoint.tag_send_sync(buffer, tag)),
            8 => pending.add(endpoint.tag_send(mappable(), tag)),
            9 => pending.add(endpoint.am_send(tag as u16, b"header", buffer)),
            10 => pending.add(endpoint.stream_send(buffer)),
            11 => pending.add(endpoint.stream_receive(buffer)),
            12 => pending.add(endpoint.stream_receive_all(buffer)),
            13 => drop(endpoint.stream_take()),
            14 => pending.add(endpoint.put_notify(buffer, key, 0, 1)),
            15 => pending.add(endpoint.get(buffer, key, 0)),
            16 => pending.add(endpoint.fetch_atomic(AtomicOperation::Add(1u64), key, 8)),
            17 if tag == 0 => drop(endpoint.fence()),
            17 => pending.add(endpoint.flush()),
            18 => pending.held.borrow_mut().extend(worker.tag_take(filter).unwrap()),
            19 | 20 => match (pending.held.take().pop(), tag) {
                (Some(held), 0) => held.refuse(Status::Rejected),
                (Some(held), _) => pending.add(held.receive(buffer)),
                (None, _) => {}
            },
            21 if input.one_in(4) => pending.add(endpoint.shutdown()),
            _ => {
                let mut requests = pending.requests.borrow_mut();
                let index = input.below(requests.len().max(1));
                match requests.get_mut(index) {
                    Some(_) if tag == 0 => drop(requests.remove(index)),
                    Some(request) => request.cancel(),
                    None => {}
                }
            }
        }
    }

    /// The connection must have been closed by force.
    pub(super) fn finish(self, workers: &[Worker]) {
        drop(self.pending.held.take());
        for mut request in self.pending.requests.take() {
            request.cancel();
            progress_until(workers, || request.test());
            request.check();
        }
    }
}

impl Pending {
    fn add(&self, request: impl AnyRequest + 'static) {
        self.requests.borrow_mut().push(Box::new(request));
    }
}

trait AnyRequest {
    fn cancel(&mut self);
    fn test(&mut self) -> bool;
    fn check(self: Box<Self>);
}

impl<B: Send, T> AnyRequest for Request<B, T> {
    fn cancel(&mut self) {
        self.cancel();
    }

    fn test(&mut self) -> bool {
        self.test()
    }

    fn check(self: Box<Self>) {
        if let Err(failure) = self.wait() {
            assert!(failure.buffer.is_some());
            assert_printable(failure);
        }
    }
}
