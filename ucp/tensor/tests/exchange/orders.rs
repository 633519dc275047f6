//! Seeded property tests of the orders of offer, request, reshape, cancel and abort, among three
//! exchanges that are each producer and consumer.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use ucp::Context;
use ucp_tensor::{ElementType, Error, Exchange, Peer, Result, Tensor, Transfer};
use ucx_tests::{Setup, on_transports, pattern};

use crate::{builder, progress_until};

on_transports!([shm, tcp, named], one_at_a_time_they_follow_the_model, races_keep_the_promises);

const NODES: usize = 3;
const STEPS: u64 = 3;
const NAMES: [&str; 2] = ["weights", "gradients"];
/// Two shapes have the same size, and the last one takes several frames.
const SHAPES: [&[usize]; 5] = [&[2, 8], &[8, 2], &[1000], &[0, 3], &[70_000]];

/// The producer, the step and the name.
type Key = (usize, u64, &'static str);

#[derive(Clone, Copy, Debug)]
enum Action {
    Offer(Key, Value),
    Request { consumer: usize, key: Key },
    CancelOffer(Index),
    CancelRequest { which: Index, by_deadline: bool },
    Abort { node: usize, step: u64 },
    Progress { node: usize },
}

#[derive(Clone, Copy, Debug)]
enum Value {
    Shaped(&'static [usize]),
    Dead,
    Error,
}

fn action() -> impl Strategy<Value = Action> {
    // Most traffic has one producer and one step, so that keys meet often.
    let producer = prop_oneof![3 => Just(0), 1 => 0..NODES];
    let step = || prop_oneof![2 => Just(0), 1 => 0..STEPS];
    let key = (producer, step(), proptest::sample::select(&NAMES[..]));
    let value = prop_oneof![
        8 => Just(Value::Shaped(SHAPES[0])),
        8 => proptest::sample::select(&SHAPES[..]).prop_map(Value::Shaped),
        1 => Just(Value::Dead),
        1 => Just(Value::Error),
    ];
    prop_oneof![
        20 => (key.clone(), value).prop_map(|(key, value)| Action::Offer(key, value)),
        20 => (1..NODES, key).prop_map(|(distance, key)| {
            Action::Request { consumer: (key.0 + distance) % NODES, key }
        }),
        4 => any::<Index>().prop_map(Action::CancelOffer),
        8 => any::<(Index, bool)>().prop_map(|(which, by_deadline)| {
            Action::CancelRequest { which, by_deadline }
        }),
        1 => (0..NODES, step()).prop_map(|(node, step)| Action::Abort { node, step }),
        50 => (0..NODES).prop_map(|node| Action::Progress { node }),
    ]
}

/// A transfer, and then its result.
struct Record<T: 'static> {
    node: usize,
    key: Key,
    transfer: Option<Transfer<T>>,
    result: Option<Result<T>>,
    /// The error that the test has asked for, if any.
    stopped_with: Option<Error>,
}

impl<T> Record<T> {
    fn new(node: usize, key: Key, transfer: Transfer<T>) -> Self {
        Self { node, key, transfer: Some(transfer), result: None, stopped_with: None }
    }

    fn has_ended(&mut self) -> bool {
        if let Some(transfer) = self.transfer.take_if(|transfer| transfer.test()) {
            self.result = Some(transfer.wait());
        }
        self.result.is_some()
    }
}

/// Picks a transfer that has not ended, and returns its number.
fn pick<T>(records: &mut [Record<T>], which: Index) -> Option<usize> {
    let open: Vec<_> = (0..records.len()).filter(|&it| !records[it].has_ended()).collect();
    (!open.is_empty()).then(|| *which.get(&open))
}

struct World {
    nodes: Vec<Exchange>,
    peers: HashMap<(usize, usize), Peer>,
    /// An offer's number is the seed of its data, or the code of its error.
    offers: Vec<Record<()>>,
    values: Vec<Value>,
    requests: Vec<Record<Tensor>>,
    aborts: Vec<Transfer<()>>,
    aborted: HashSet<(usize, u64)>,
}

impl World {
    fn new(context: &Context, transport: &str) -> Self {
        // One exchange has a cache that is too small, and one uses checksums.
        let build = |node| {
            let builder = builder(context).checksums(node == 0);
            builder.max_cached_names(if node == 2 { 1 } else { 100 }).build().unwrap()
        };
        let nodes: Vec<_> = (0..NODES).map(build).collect();
        let pairs =
            (0..NODES).flat_map(|from| (1..NODES).map(move |it| (from, (from + it) % NODES)));
        let connect = |(from, to): (usize, usize)| {
            ((from, to), nodes[from].connect(nodes[to].worker().address()).unwrap())
        };
        let peers = pairs.map(connect).collect();
        let (offers, values, requests, aborts, aborted) = Default::default();
        let world = Self { nodes, peers, offers, values, requests, aborts, aborted };
        world.settle();
        let counters = world.nodes[0].worker().counters().unwrap();
        assert_eq!(counters.endpoints[0].lanes[0].transport, transport);
        world
    }

    /// Returns the number of the offer or request that it concerned.
    fn apply(&mut self, action: Action) -> Option<usize> {
        match action {
            Action::Offer(key @ (node, step, name), value) => {
                let (exchange, number) = (&self.nodes[node], self.offers.len());
                let transfer = match value {
                    Value::Error => exchange.offer_error(step, name, number as u32, "no"),
                    Value::Dead => exchange.offer(step, name, Tensor::dead()),
                    Value::Shaped(shape) => {
                        let bytes = pattern(number as u64, shape.iter().product());
                        let tensor = exchange.pool().tensor(shape, &bytes);
                        exchange.offer(step, name, tensor.unwrap())
                    }
                };
                self.offers.push(Record::new(node, key, transfer));
                self.values.push(value);
                Some(number)
            }
            Action::Request { consumer, key: key @ (producer, step, name) } => {
                let peer = &self.peers[&(consumer, producer)];
                let transfer = self.nodes[consumer].request(peer, step, name);
                self.requests.push(Record::new(consumer, key, transfer));
                Some(self.requests.len() - 1)
            }
            Action::CancelOffer(which) => pick(&mut self.offers, which).inspect(|&number| {
                let offer = &mut self.offers[number];
                offer.stopped_with = Some(Error::Cancelled);
                offer.transfer.as_mut().unwrap().cancel();
            }),
            Action::CancelRequest { which, by_deadline } => {
                let number = pick(&mut self.requests, which)?;
                let request = &mut self.requests[number];
                if by_deadline {
                    request.stopped_with = Some(Error::DeadlinePassed);
                    let transfer = request.transfer.take().unwrap().with_deadline(Instant::now());
                    request.result = Some(transfer.wait());
                } else {
                    request.stopped_with = Some(Error::Cancelled);
                    request.transfer.as_mut().unwrap().cancel();
                }
                Some(number)
            }
            Action::Abort { node, step } => {
                self.aborted.insert((node, step));
                self.aborts.push(self.nodes[node].abort_step(step));
                None
            }
            Action::Progress { node } => {
                self.nodes[node].worker().progress();
                None
            }
        }
    }

    /// Makes three round trips on every connection, which outlasts any chain of messages.
    fn settle(&self) {
        for _ in 0..3 {
            let mark = |(&(consumer, producer), peer): (&(usize, usize), _)| {
                let name = consumer.to_string();
                drop(self.nodes[producer].offer(STEPS, &name, Tensor::dead()));
                self.nodes[consumer].request(peer, STEPS, &name)
            };
            let markers: Vec<_> = self.peers.iter().map(mark).collect();
            until(&self.nodes, || markers.iter().all(Transfer::test));
            markers.into_iter().for_each(|marker| assert!(marker.wait().unwrap().is_dead()));
        }
    }

    /// Whether a request has got exactly what an offer had.
    fn is_delivery(&self, offer: usize, request: usize) -> bool {
        let Record { key, result, .. } = &self.requests[request];
        *key == self.offers[offer].key
            && match (self.values[offer], result) {
                (Value::Error, Some(Err(Error::Offered { code, .. }))) => *code == offer as u32,
                (Value::Dead, Some(Ok(tensor))) => tensor.is_dead(),
                (Value::Shaped(shape), Some(Ok(tensor))) => {
                    (tensor.element_type(), tensor.shape()) == (ElementType::U8, shape)
                        && tensor.bytes() == pattern(offer as u64, shape.iter().product())
                }
                _ => false,
            }
    }

    /// Aborts every step, after which every transfer must have ended.
    fn abort_all(&mut self) {
        for (node, step) in (0..NODES).flat_map(|node| (0..STEPS).map(move |step| (node, step))) {
            self.apply(Action::Abort { node, step });
        }
        until(&self.nodes, || {
            self.offers.iter_mut().all(Record::has_ended) && self.aborts.iter().all(Transfer::test)
        });
        assert!(self.requests.iter_mut().all(Record::has_ended));
        self.settle();
    }

    fn assert_nothing_is_left(mut self) {
        self.requests.clear();
        for node in &self.nodes {
            let counters = node.counters().unwrap();
            let left = [counters.open_requests, counters.waiting_offers, counters.waiting_requests];
            assert_eq!((left, node.pool().usage().used_bytes), ([0; 3], 0));
        }
        assert!(self.peers.values().all(|peer| peer.status().is_ok()));
    }
}

#[track_caller]
fn until(nodes: &[Exchange], done: impl FnMut() -> bool) {
    progress_until(&nodes.iter().map(Exchange::worker).collect::<Vec<_>>(), done);
}

/// What happens when each action has had its full effect before the next.
#[derive(Default)]
struct Model {
    waiting_offers: HashMap<Key, usize>,
    waiting_requests: HashMap<Key, usize>,
    offer_results: HashMap<usize, Result<()>>,
    /// The offer that each request has received.
    request_results: HashMap<usize, Result<usize>>,
}

impl Model {
    /// `world` has just applied the action.
    fn apply(&mut self, world: &World, action: Action, number: Option<usize>) {
        let refusal = |(producer, step, name): Key, node, is_taken: bool| {
            if [producer, node].iter().any(|&node| world.aborted.contains(&(node, step))) {
                return Some(Error::Aborted { step });
            }
            is_taken.then(|| Error::Duplicate { step, name: name.into() })
        };
        match (action, number) {
            (Action::Offer(key, _), Some(offer)) => {
                match refusal(key, key.0, self.waiting_offers.contains_key(&key)) {
                    Some(error) => _ = self.offer_results.insert(offer, Err(error)),
                    None => _ = self.waiting_offers.insert(key, offer),
                }
            }
            (Action::Request { consumer, key }, Some(request)) => {
                match refusal(key, consumer, self.waiting_requests.contains_key(&key)) {
                    Some(error) => _ = self.request_results.insert(request, Err(error)),
                    None => _ = self.waiting_requests.insert(key, request),
                }
            }
            (Action::CancelOffer(_), Some(offer)) => {
                self.waiting_offers.remove(&world.offers[offer].key);
                self.offer_results.insert(offer, Err(Error::Cancelled));
            }
            (Action::CancelRequest { .. }, Some(request)) => {
                let Record { key, stopped_with, .. } = &world.requests[request];
                self.waiting_requests.remove(key);
                self.request_results.insert(request, Err(stopped_with.clone().unwrap()));
            }
            (Action::Abort { node, step }, _) => {
                let offers =
                    self.waiting_offers.extract_if(|key, _| (key.0, key.1) == (node, step));
                self.offer_results.extend(offers.map(|(_, it)| (it, Err(Error::Aborted { step }))));
                let requests = self.waiting_requests.extract_if(|key, request| {
                    key.1 == step && [key.0, world.requests[*request].node].contains(&node)
                });
                let ended = requests.map(|(_, it)| (it, Err(Error::Aborted { step })));
                self.request_results.extend(ended);
            }
            _ => {}
        }
        self.waiting_offers.retain(|key, &mut offer| {
            let Some(request) = self.waiting_requests.remove(key) else { return true };
            self.offer_results.insert(offer, Ok(()));
            self.request_results.insert(request, Ok(offer));
            false
        });
    }
}

fn one_at_a_time_they_follow_the_model(setup: Setup) {
    check(setup, 64, |mut world, actions| {
        let mut model = Model::default();
        for &action in actions.iter().filter(|it| !matches!(it, Action::Progress { .. })) {
            let number = world.apply(action);
            model.apply(&world, action, number);
            world.settle();
            until(&world.nodes, || {
                model.offer_results.keys().all(|&it| world.offers[it].has_ended())
            });
            for (number, offer) in world.offers.iter_mut().enumerate() {
                offer.has_ended();
                assert_eq!(offer.result.as_ref(), model.offer_results.get(&number));
            }
            for (number, request) in world.requests.iter_mut().enumerate() {
                assert_eq!(request.has_ended(), model.request_results.contains_key(&number));
            }
            assert!(world.aborts.iter().all(Transfer::test));
        }
        for (request, expected) in model.request_results {
            let found = world.requests[request].result.as_ref().unwrap();
            match expected {
                Ok(offer) => assert!(world.is_delivery(offer, request), "{found:?}"),
                Err(error) => assert_eq!(found.as_ref().err(), Some(&error)),
            }
        }
        world.abort_all();
        world.assert_nothing_is_left();
    });
}

/// Messages cross here, so several outcomes are right. Every tensor is kept to the end, and only
/// then compared, so a put into a buffer that had been reused would show.
fn races_keep_the_promises(setup: Setup) {
    check(setup, 256, |mut world, actions| {
        actions.iter().for_each(|&action| _ = world.apply(action));
        world.settle();
        let open = world.requests.iter_mut().filter_map(|it| (!it.has_ended()).then_some(it.key));
        for key in open.collect::<Vec<_>>() {
            let mut rivals = world.offers.iter_mut().filter(|offer| offer.key == key);
            rivals.by_ref().for_each(|offer| until(&world.nodes, || offer.has_ended()));
        }
        let aborted = world.aborted.clone();
        let (late_offers, late_requests) =
            (still_open(&mut world.offers), still_open(&mut world.requests));
        world.abort_all();

        let mut unclaimed: Vec<_> =
            (0..world.offers.len()).filter(|&it| world.offers[it].result == Some(Ok(()))).collect();
        let mut given_up = Vec::new();
        for (number, request) in world.requests.iter().enumerate() {
            match request.result.as_ref().unwrap() {
                Ok(_) | Err(Error::Offered { .. }) => {
                    let place = unclaimed.iter().position(|&it| world.is_delivery(it, number));
                    unclaimed.swap_remove(place.expect("no offer had that, or it came twice"));
                }
                Err(error) => {
                    let is_late = late_requests.contains(&number);
                    assert_is_earned(&world.requests, number, error, is_late, &aborted);
                    given_up
                        .extend((!matches!(error, Error::Duplicate { .. })).then_some(request.key));
                }
            }
        }
        // A tensor is lost only to a request that was given up.
        for offer in unclaimed {
            let place = given_up.iter().position(|&key| key == world.offers[offer].key);
            given_up.swap_remove(place.expect("a tensor went to nobody"));
        }
        for (number, offer) in world.offers.iter().enumerate() {
            if let Some(Err(error)) = &offer.result {
                let is_late = late_offers.contains(&number);
                assert_is_earned(&world.offers, number, error, is_late, &aborted);
            }
        }
        world.assert_nothing_is_left();
    });
}

fn still_open<T>(records: &mut [Record<T>]) -> Vec<usize> {
    (0..records.len()).filter(|&it| !records[it].has_ended()).collect()
}

/// A transfer that `is_late` was still open at the final abort.
fn assert_is_earned<T>(
    records: &[Record<T>],
    number: usize,
    error: &Error,
    is_late: bool,
    aborted: &HashSet<(usize, u64)>,
) {
    let Record { node, key, stopped_with, .. } = &records[number];
    let is_earned = match error {
        Error::Aborted { step } => {
            *step == key.1
                && (is_late || [*node, key.0].iter().any(|&it| aborted.contains(&(it, *step))))
        }
        Error::Duplicate { .. } => records.iter().filter(|it| it.key == *key).count() > 1,
        error => stopped_with.as_ref() == Some(error),
    };
    assert!(is_earned, "transfer {number} of {key:?} ended with: {error}");
}

fn check(setup: Setup, cases: u32, property: fn(World, &[Action])) {
    // A named transport runs in an emulated guest, or else repeats shm.
    let cases = if setup.settings.len() == 1 { cases } else { cases / 8 };
    let (seed, context) = (RngSeed::Fixed(9), setup.context(&[]));
    let config = Config { cases, rng_seed: seed, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new(Config { max_shrink_time: 20_000, ..config });
    let outcome = runner.run(&proptest::collection::vec(action(), 1..150), |actions| {
        property(World::new(&context, setup.transport), &actions);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
