//! Random mixes of operations, sizes, datatypes and thresholds give what a simple model says.
//!
//! A failure prints its seed, and `PROPTEST_RNG_SEED` runs that again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use ucp::{Access, AtomicOperation, Error, Region, RemoteKey, Request, TagFilter, TagInfo};
use ucx_tests::*;

on_every_transport!(the_library_agrees_with_the_model);

const REGION: usize = 1 << 20;

#[derive(Clone, Debug)]
enum Action {
    Send { tag: u64, is_synchronous: bool },
    Receive { filter: TagFilter, is_roomy: bool },
    Active { header: usize },
    Write,
    Read,
    Put { region: usize, offset: Index, notifies: bool },
    Get { region: usize, offset: Index },
    Add { region: usize, offset: Index },
    Progress { sender: u8, receiver: u8 },
}

/// With which of the sizes, and in which shape.
type Step = (Action, Index, Shape);

fn action() -> impl Strategy<Value = Action> {
    let filter = (0..4u64, select(&[0, 1, 2, !0, !0][..]));
    let place = || (0..2usize, any::<Index>());
    prop_oneof![
        3 => (0..4u64, any::<bool>()).prop_map(|(tag, is_synchronous)| Action::Send { tag, is_synchronous }),
        3 => (filter, any::<bool>()).prop_map(|((tag, mask), is_roomy)| {
            Action::Receive { filter: TagFilter::masked(tag, mask), is_roomy }
        }),
        1 => select(&[1, 100, 40_000][..]).prop_map(|header| Action::Active { header }),
        1 => Just(Action::Write),
        1 => Just(Action::Read),
        1 => (place(), any::<bool>()).prop_map(|((region, offset), notifies)| {
            Action::Put { region, offset, notifies }
        }),
        1 => place().prop_map(|(region, offset)| Action::Get { region, offset }),
        1 => place().prop_map(|(region, offset)| Action::Add { region, offset }),
        3 => (0..4u8, 0..4u8).prop_map(|(sender, receiver)| Action::Progress { sender, receiver }),
    ]
}

fn the_library_agrees_with_the_model(setup: Setup) {
    let steps = vec((action(), any::<Index>(), select(&Shape::ALL[..])), 1..60);
    let threshold = || select(&["auto", "auto", "0", "64", "3000", "100K", "inf"][..]);
    let mut config =
        ProptestConfig { cases: repeats(40), max_shrink_iters: 50, ..Default::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed =
            RngSeed::Fixed(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));
    }
    println!("seed: {:?}", config.rng_seed);
    let cases = (steps, [threshold(), threshold(), threshold()]);
    let result = TestRunner::new(config).run(&cases, |(steps, thresholds)| {
        let names = ["BCOPY_THRESH", "ZCOPY_THRESH", "RNDV_THRESH"];
        let settings: Vec<_> = names.into_iter().zip(thresholds).collect();
        Game::new(Pair::with(setup, &settings)).play(steps);
        Ok(())
    });
    result.unwrap();
}

/// Active messages and notices, in the order of their handlers.
#[derive(Debug, PartialEq)]
enum Heard {
    Message { header: Vec<u8>, length: usize },
    Notice(u32),
}

type Fetch = Request<Shaped, usize>;
type Receive = (TagFilter, usize, Request<Shaped, TagInfo>);

/// What was posted, each with what the model expects of it.
struct Game {
    pair: Pair,
    regions: [(Region, RemoteKey); 2],
    memory: [Vec<u8>; 2],
    messages: VecDeque<(u64, Vec<u8>)>,
    receives: Vec<Receive>,
    stream: Vec<u8>,
    reads: Vec<Fetch>,
    gets: Vec<(Request<Shaped>, Vec<u8>)>,
    adds: Vec<(Request<(), u64>, u64)>,
    sends: Vec<Request<Shaped>>,
    said: (Vec<Heard>, Vec<Vec<u8>>),
    heard: Rc<RefCell<(Vec<Heard>, Vec<Fetch>)>>,
}

impl Game {
    fn new(pair: Pair) -> Self {
        let heard = Rc::new(RefCell::new((Vec::new(), Vec::new())));
        let (messages, notices) = (Rc::clone(&heard), Rc::clone(&heard));
        let on_message = move |message: ucp::ActiveMessage<'_>| {
            let (header, length) = (message.header().to_vec(), message.len());
            let room = Shape::ALL[usize::from(header[0]) % 4].room(length);
            messages.borrow_mut().0.push(Heard::Message { header, length });
            messages.borrow_mut().1.push(message.receive(room));
        };
        pair.b().on_active_message(0, on_message).unwrap();
        pair.b()
            .on_notice(move |notice| notices.borrow_mut().0.push(Heard::Notice(notice.value())))
            .unwrap();
        let regions = [
            pair.context.allocate(REGION, Access::all()),
            pair.context.register(vec![0; REGION].into(), Access::all()),
        ];
        let regions = regions.map(Result::unwrap).map(|region| {
            let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
            (region, key)
        });
        let (messages, receives, stream, reads, gets, adds, sends, said) = Default::default();
        let memory = [vec![0; REGION], vec![0; REGION]];
        Self {
            pair,
            regions,
            memory,
            messages,
            receives,
            stream,
            reads,
            gets,
            adds,
            sends,
            said,
            heard,
        }
    }

    fn play(mut self, steps: Vec<Step>) {
        let mut sizes = self.pair.sizes();
        sizes.retain(|&size| size < REGION / 2);
        for (seed, (action, size, shape)) in (0..).zip(steps) {
            self.act(action, pattern(seed, *size.get(&sizes)), shape, seed);
        }
        self.check_tags();
        self.check_stream();
        self.check_memory();
        self.pair.until(|| self.heard.borrow().0.len() >= self.said.0.len());
        let (heard, fetches) = self.heard.take();
        assert!(heard == self.said.0);
        let data =
            fetches.into_iter().map(|fetch| self.pair.finish(fetch).unwrap().buffer.to_vec());
        assert!(data.eq(self.said.1));
        self.sends.into_iter().for_each(|send| _ = self.pair.finish(send).unwrap());
    }

    /// Each access is fenced, so the model can apply them in order.
    fn act(&mut self, action: Action, bytes: Vec<u8>, shape: Shape, seed: u64) {
        let (endpoint, size, data) = (&self.pair.endpoint, bytes.len(), shape.of(bytes.clone()));
        match action {
            Action::Send { tag, is_synchronous } => {
                self.messages.push_back((tag, bytes));
                self.sends.push(match is_synchronous {
                    true => endpoint.tag_send_sync(data, tag),
                    false => endpoint.tag_send(data, tag),
                });
            }
            Action::Receive { filter, is_roomy } => {
                let size = if is_roomy { REGION / 2 } else { size };
                self.receives.push((
                    filter,
                    size,
                    self.pair.b().tag_receive(shape.room(size), filter),
                ));
            }
            Action::Active { header } => {
                let header = pattern(seed + 1, header);
                self.sends.push(endpoint.am_send(0, &header, data));
                self.said.0.push(Heard::Message { header, length: size });
                self.said.1.push(bytes);
            }
            Action::Write => {
                self.stream.extend(bytes);
                self.sends.push(endpoint.stream_send(data));
            }
            Action::Read => self.reads.push(self.pair.back().stream_receive_all(shape.room(size))),
            Action::Put { region, offset, notifies } => {
                let (key, offset) = (&self.regions[region].1, offset.index(REGION / 8));
                self.memory[region][offset..][..size].copy_from_slice(&bytes);
                self.said.0.extend(notifies.then_some(Heard::Notice(seed as u32)));
                self.sends.push(match notifies {
                    true => endpoint.put_notify(data, key, offset as u64, seed as u32),
                    false => endpoint.put(data, key, offset as u64),
                });
                endpoint.fence().unwrap();
            }
            Action::Get { region, offset } => {
                let (key, offset) = (&self.regions[region].1, offset.index(REGION / 8));
                let expected = self.memory[region][offset..][..size].to_vec();
                self.gets.push((endpoint.get(shape.room(size), key, offset as u64), expected));
                endpoint.fence().unwrap();
            }
            Action::Add { region, offset } => {
                let (key, index) = (&self.regions[region].1, offset.index(REGION / 64));
                let word = &mut self.memory[region].as_chunks_mut().0[index];
                let earlier = u64::from_ne_bytes(*word);
                *word = earlier.wrapping_add(seed).to_ne_bytes();
                let add = endpoint.fetch_atomic(AtomicOperation::Add(seed), key, 8 * index as u64);
                self.adds.push((add, earlier));
                endpoint.fence().unwrap();
            }
            Action::Progress { sender, receiver } => {
                (0..sender).for_each(|_| _ = self.pair.a.progress());
                (0..receiver).for_each(|_| _ = self.pair.b().progress());
            }
        }
    }

    /// With one sender, each receive in turn gets the earliest message left that it accepts,
    /// however posting and arrival were interleaved.
    fn check_tags(&mut self) {
        for (filter, capacity, mut receive) in std::mem::take(&mut self.receives) {
            let place = self.messages.iter().position(|(tag, _)| filter.matches(*tag));
            let Some((tag, bytes)) = place.and_then(|place| self.messages.remove(place)) else {
                receive.cancel();
                assert_eq!(receive.wait().unwrap_err().error, Error::Cancelled);
                continue;
            };
            let length = bytes.len();
            match self.pair.finish(receive) {
                Ok(received) => {
                    assert_eq!((received.info.tag, received.info.length), (tag, length));
                    assert!(received.buffer.to_vec().starts_with(&bytes));
                }
                Err(failure) => {
                    assert_eq!(failure.error, Error::Truncated { tag, length, capacity });
                    assert!(
                        length > capacity && bytes.starts_with(&failure.buffer.unwrap().to_vec())
                    );
                }
            }
        }
        for (tag, bytes) in &self.messages {
            let receive = self.pair.b().tag_receive(vec![0; bytes.len()], TagFilter::ANY);
            let received = self.pair.finish(receive).unwrap();
            assert!((&received.info.tag, &received.buffer) == (tag, bytes));
        }
    }

    /// Pads the stream so that every read is filled, and reads what is left.
    fn check_stream(&mut self) {
        let padding = pattern(0, self.reads.len() * REGION / 2);
        self.stream.extend(&padding);
        drop(self.pair.endpoint.stream_send(padding));
        let reads =
            self.reads.drain(..).map(|read| self.pair.finish(read).unwrap().buffer.to_vec());
        let mut bytes = reads.collect::<Vec<_>>().concat();
        let rest = self.pair.back().stream_receive_all(vec![0; self.stream.len() - bytes.len()]);
        bytes.extend(self.pair.finish(rest).unwrap().buffer);
        assert!(bytes == self.stream);
    }

    fn check_memory(&mut self) {
        for (get, expected) in self.gets.drain(..) {
            assert!(self.pair.finish(get).unwrap().buffer.to_vec() == expected);
        }
        for (add, expected) in self.adds.drain(..) {
            assert_eq!(self.pair.finish(add).unwrap().info, expected);
        }
        self.pair.finish(self.pair.endpoint.flush()).unwrap();
        for ((region, _), expected) in self.regions.iter().zip(&self.memory) {
            let mut bytes = vec![0; REGION];
            region.read(0, &mut bytes).unwrap();
            assert!(bytes == *expected);
        }
    }
}
