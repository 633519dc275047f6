//! Two workers do whatever comes to mind. Every operation must end, and none may fail unless it was
//! cancelled or an endpoint was aborted.

use std::cell::RefCell;
use std::rc::Rc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use ucp::{
    Access, ActiveMessage, AtomicOperation, Endpoint, Error, Region, Request, TagFilter, TagInfo,
    Worker,
};
use ucx_tests::*;

const SIZES: [usize; 6] = [0, 8, 3000, 9000, 70_000, 700_000];
const STEPS: usize = 150;

on_every_transport!(every_operation_ends);

/// Who acts, what they do, and two numbers that settle the details.
type Step = (usize, u8, usize, usize);

type Fetch = Request<Vec<u8>, usize>;

#[derive(Default)]
struct Pending {
    transfers: Vec<Request<Vec<u8>>>,
    others: Vec<Request>,
    receives: Vec<Request<Vec<u8>, TagInfo>>,
    fetches: Rc<RefCell<Vec<Fetch>>>,
}

struct Side {
    worker: Worker,
    regions: [Region; 2],
    endpoints: Vec<Endpoint>,
}

fn every_operation_ends(setup: Setup) {
    let steps = vec((0..2usize, 0..21u8, 0..60usize, 0..60usize), 0..STEPS);
    let limits = (prop_oneof!["64K", "256M"], prop_oneof!["auto", "0", "2000", "inf"]);
    let mut runner = TestRunner::new(ProptestConfig {
        cases: repeats(100),
        max_shrink_iters: 0,
        ..Default::default()
    });
    let result =
        runner.run(&(steps, limits, any::<bool>()), |(steps, (unexpected, threshold), aborts)| {
            let settings = [
                ("MAX_UNEXPECTED", &*unexpected),
                ("RNDV_THRESH", &threshold),
                ("LOG_LEVEL", "error"),
            ];
            let errors = play(setup, &settings, &steps, aborts);
            prop_assert!(
                aborts || errors.iter().all(|error| *error == Error::Cancelled),
                "{errors:?}"
            );
            Ok(())
        });
    result.unwrap();
}

/// Returns the errors with which operations ended.
fn play(setup: Setup, settings: &[(&str, &str)], steps: &[Step], aborts: bool) -> Vec<Error> {
    let mut pending = Pending::default();
    let mut sides = [0, 1].map(|_| Side::new(setup, settings, &pending));
    for &(me, action, first, second) in steps {
        let peer = &sides[if setup.transport == "self" { me } else { 1 - me }];
        let (address, key) =
            (peer.worker.address().clone(), peer.regions[second % 2].packed_key().to_vec());
        let Side { worker, endpoints, .. } = &mut sides[me];
        if endpoints.is_empty() || action == 0 {
            endpoints.push(worker.connect(&address).unwrap());
        }
        let index = first % endpoints.len();
        match (action, second % 6) {
            (1, 0) => pending.others.push(endpoints.swap_remove(index).close()),
            (1, 1) => drop(endpoints.swap_remove(index)),
            (1, 2) if aborts => endpoints.swap_remove(index).abort(),
            _ => pending.act(worker, &endpoints[index], &key, (action, first, second)),
        }
    }

    for Side { worker, endpoints, .. } in &mut sides {
        pending.others.extend(endpoints.drain(..).map(Endpoint::close));
        pending
            .receives
            .extend((0..STEPS).map(|_| worker.tag_receive(vec![0; 100], TagFilter::ANY)));
    }
    let Pending { mut transfers, mut others, fetches, receives: _still_posted } = pending;
    progress_until(&sides.each_ref().map(|side| &side.worker), || {
        transfers.iter_mut().all(Request::test)
            && others.iter_mut().all(Request::test)
            && fetches.borrow_mut().iter_mut().all(Request::test)
    });
    [errors(transfers), errors(others), errors(fetches.take())].concat()
}

fn errors<B: Send, T>(requests: Vec<Request<B, T>>) -> Vec<Error> {
    requests.into_iter().filter_map(|request| Some(request.wait().err()?.error)).collect()
}

impl Side {
    fn new(setup: Setup, settings: &[(&str, &str)], pending: &Pending) -> Self {
        let (context, fetches) = (setup.context(settings), Rc::clone(&pending.fetches));
        let worker = context.worker().unwrap();
        let receive = move |message: ActiveMessage<'_>| {
            if message.header().len() == 3 {
                drop(message.reply_endpoint().unwrap().am_send(1, &[], vec![0; 5000]));
            }
            let buffer = vec![0; message.len()];
            fetches.borrow_mut().push(message.receive(buffer));
        };
        worker.on_active_message(0, receive).unwrap();
        worker.on_active_message(1, |message| message.discard()).unwrap();
        let regions = [
            context.allocate(1 << 20, Access::all()),
            context.register(vec![0; 1 << 20].into(), Access::all()),
        ];
        Self { worker, regions: regions.map(Result::unwrap), endpoints: Vec::new() }
    }
}

impl Pending {
    fn act(
        &mut self,
        worker: &Worker,
        endpoint: &Endpoint,
        key: &[u8],
        (action, first, second): (u8, usize, usize),
    ) {
        let (buffer, tag) = (vec![7; SIZES[first % SIZES.len()]], second as u64 % 2);
        match action {
            2 | 3 => self.transfers.push(endpoint.tag_send(buffer, tag)),
            4 => self.transfers.push(endpoint.tag_send_sync(buffer, tag)),
            5 | 6 => self
                .receives
                .push(worker.tag_receive(buffer, TagFilter::masked(tag, [0, !0, !0][second % 3]))),
            7 => self.transfers.push(endpoint.am_send(
                tag as u16,
                &vec![0; [0, 3, 50_000][second % 3]],
                buffer,
            )),
            8..=10 => match (endpoint.unpack_key(key), action) {
                (Ok(key), 8) => self.transfers.push(endpoint.put(buffer, &key, 0)),
                (Ok(key), 9) => self.transfers.push(endpoint.get(buffer, &key, 0)),
                (Ok(key), _) => {
                    self.others.push(endpoint.atomic(AtomicOperation::Add(1u64), &key, 0))
                }
                (Err(error), _) => assert_eq!(endpoint.status(), Err(error)),
            },
            11 => drop(endpoint.fence()),
            12 => self.others.push(if tag == 0 { endpoint.flush() } else { worker.flush() }),
            13 => self
                .transfers
                .iter_mut()
                .rev()
                .nth(second % 3)
                .into_iter()
                .for_each(Request::cancel),
            14 if tag == 0 => {
                self.receives.iter_mut().rev().nth(first % 3).into_iter().for_each(Request::cancel)
            }
            14 => drop(self.receives.pop()),
            15 => {
                // A receive that was too small may have been dropped.
                let taken = worker.tag_take(TagFilter::ANY).unwrap_or_else(|error| {
                    assert_eq!(error.status(), ucp::Status::Truncated);
                    None
                });
                let taken = taken.filter(|_| tag == 0);
                self.receives.extend(taken.map(|message| message.receive(buffer)));
            }
            _ => (0..second % 4).for_each(|_| _ = worker.progress()),
        }
    }
}
