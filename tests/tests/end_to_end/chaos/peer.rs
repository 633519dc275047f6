//! A node's sending half: one endpoint, its random operations, and its end.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use ucp::raw::{self, Options, Posted, Summary};
use ucp::{Address, AtomicOperation, Buffer, Endpoint, RemoteKey, Request, Result};

use super::books::Sum;
use super::node::NodeContext;
use super::payload::*;
use super::receiver::{FAULTS_ARE_EXPECTED, expect_fault};

const WINDOW: usize = 8;

/// What the operations of a session come to.
#[derive(Default)]
struct Outcome {
    sum: Sum,
    pending: usize,
    has_failed: bool,
    has_succeeded: bool,
}

/// A peer's address, and the key to its region.
pub(crate) type PeerInfo = (Address, Vec<u8>);

type Ending = Box<dyn FnOnce(Result<()>)>;

thread_local! {
    /// The sends whose callbacks are still to come, which must be once.
    static CALLBACKS: RefCell<HashMap<usize, (Counted, Ending)>> = RefCell::default();
}

fn on_sent(id: *mut (), result: Result<Summary>) {
    let entry = CALLBACKS.with_borrow_mut(|all| all.remove(&id.addr()));
    (entry.expect("a send has ended twice").1)(result.map(drop));
}

pub(crate) struct Session {
    id: u64,
    /// Gone once it is closing.
    endpoint: Option<Endpoint>,
    packed_key: Vec<u8>,
    key: Option<RemoteKey>,
    /// The next number of each kind of message, and the length of the stream.
    numbers: [u64; 5],
    written: usize,
    /// Each says whether it has ended. Its argument asks for a cancel, where that is allowed.
    requests: Vec<Box<dyn FnMut(bool) -> bool>>,
    outcome: Rc<RefCell<Outcome>>,
    /// Whether the books can follow its messages.
    is_followed: bool,
}

impl Session {
    pub(crate) fn open(
        tools: &mut NodeContext,
        (address, key): &PeerInfo,
        is_survivor: bool,
    ) -> Self {
        Self {
            id: tools.random.u64(..),
            endpoint: Some(tools.worker.connect(address).unwrap()),
            packed_key: key.clone(),
            key: None,
            numbers: [0; 5],
            written: 0,
            requests: Vec::new(),
            outcome: Rc::default(),
            is_followed: is_survivor,
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.endpoint.is_some()
    }

    pub(crate) fn is_up(&self) -> bool {
        self.is_open() && self.key.is_some()
    }

    /// Looks at its requests, and says whether it is over.
    pub(crate) fn collect(&mut self, tools: &mut NodeContext) -> bool {
        self.requests.retain_mut(|request| !request(tools.random.u8(..4) == 0));
        if self.outcome.borrow().has_failed {
            self.close();
        }
        let outcome = self.outcome.borrow();
        let is_over = self.endpoint.is_none() && outcome.pending == 0;
        if is_over && self.is_followed && !outcome.has_failed {
            tools.books.note("sent", self.id, outcome.sum);
        }
        is_over
    }

    pub(crate) fn close(&mut self) {
        if let Some(endpoint) = self.endpoint.take() {
            self.follow(endpoint.close(), None, drop);
        }
    }

    pub(crate) fn act(&mut self, tools: &mut NodeContext) {
        match tools.random.u16(if tools.is_steady { 5 } else { 0 }..1000) {
            0..3 => self.close(),
            3 => (self.endpoint, self.is_followed) = (None, false),
            4 if !tools.is_survivor && FAULTS_ARE_EXPECTED.get() => {
                self.endpoint.take().into_iter().for_each(Endpoint::abort);
                self.is_followed = false;
            }
            _ if self.outcome.borrow().pending >= WINDOW => {}
            _ => {
                let Some(endpoint) = self.endpoint.take() else { return };
                let most = [64, 64, 2000, 2000, 40_000, 40_000, LARGEST][tools.random.usize(..7)];
                let length = tools.random.usize(LABEL..=most);
                match tools.random.bool() {
                    true => self.send(tools, &endpoint, length),
                    false => self.access(tools, &endpoint, length),
                }
                self.endpoint = Some(endpoint);
            }
        }
    }

    fn send(&mut self, tools: &mut NodeContext, endpoint: &Endpoint, length: usize) {
        let tag = tools.random.u64(ORDERED..=ACTIVE);
        let label = Label { session: self.id, number: self.numbers[tag as usize], length };
        self.numbers[tag as usize] += 1;
        let context = (length > 30_000 && tools.random.bool()).then_some(&tools.context);
        let (data, digest) = (Counted::new(label.message(tag), context), Some(label.digest(tag)));
        match (tag, tools.random.bool()) {
            (ORDERED, true) => self.follow(endpoint.tag_send_sync(data, tag), digest, drop),
            (ORDERED, false) => self.send_with_callback(endpoint, data, digest),
            (CANCELLED, _) => {
                let (mut send, mut end) =
                    (Some(endpoint.tag_send(data, tag)), Some(self.ending(digest)));
                self.requests.push(Box::new(move |must_cancel| {
                    send.iter_mut().filter(|_| must_cancel).for_each(Request::cancel);
                    let Some(send) = send.take_if(|it| it.test()) else { return false };
                    end.take().unwrap()(send.wait().map(drop).map_err(Into::into));
                    true
                }));
            }
            (DROPPED, _) => drop(endpoint.tag_send(data, tag)),
            _ => {
                let header = [self.id, label.number].map(u64::to_le_bytes);
                self.follow(endpoint.am_send(1, header.as_flattened(), data), digest, drop);
            }
        }
    }

    fn send_with_callback(&mut self, endpoint: &Endpoint, data: Counted, digest: Option<u64>) {
        let (bytes, id) = (data.bytes(), digest.unwrap() as usize);
        CALLBACKS.with_borrow_mut(|all| all.insert(id, (data, self.ending(digest))));
        let id = std::ptr::without_provenance_mut(id);
        // SAFETY: The table keeps the data until the callback.
        match unsafe {
            raw::tag_send(endpoint, bytes.into(), ORDERED, Options::new().callback(on_sent, id))
        } {
            Ok(Posted::Pending(_)) => {}
            Ok(Posted::Done(summary)) => on_sent(id, Ok(summary)),
            Err(error) => on_sent(id, Err(error)),
        }
    }

    /// A region always holds the same noise, and then a counter. Unpacking its key waits for the
    /// connection, so that is left until the connection is up.
    fn access(&mut self, tools: &mut NodeContext, endpoint: &Endpoint, length: usize) {
        if self.key.is_none() && self.outcome.borrow().has_succeeded {
            self.key = endpoint.unpack_key(&self.packed_key).inspect_err(expect_fault).ok();
        }
        let offset = tools.random.usize(..=LARGEST - length);
        let bytes = |offset| Counted::new(noise(offset, length).collect::<Vec<_>>().concat(), None);
        match (&self.key, tools.random.u8(..5)) {
            (Some(key), 0) => {
                self.follow(endpoint.put(bytes(offset), key, offset as u64), None, drop)
            }
            (Some(key), 1) => {
                let get = endpoint.get(Counted::new(vec![0; length], None), key, offset as u64);
                let check = move |got: Counted| {
                    assert!(is_noise(offset, &got.start(length)), "a get is damaged")
                };
                self.follow(get, None, check);
            }
            (Some(key), 2) => {
                self.follow(
                    endpoint.fetch_atomic(AtomicOperation::Add(1u64), key, LARGEST as u64),
                    None,
                    drop,
                );
            }
            (_, 3) => self.follow(endpoint.flush(), None, drop),
            _ => {
                self.written += length;
                self.follow(endpoint.stream_send(bytes(self.written - length)), None, drop);
            }
        }
    }

    fn follow<B: Send, T: 'static>(
        &mut self,
        request: Request<B, T>,
        digest: Option<u64>,
        check: impl FnOnce(B) + 'static,
    ) {
        let mut state = Some((request, check, self.ending(digest)));
        self.requests.push(Box::new(move |_| {
            let Some((request, check, end)) = state.take_if(|(it, ..)| it.test()) else {
                return false;
            };
            end(request.wait().map(|done| check(done.buffer)).map_err(Into::into));
            true
        }));
    }

    fn ending(&self, digest: Option<u64>) -> Ending {
        let outcome = Rc::clone(&self.outcome);
        outcome.borrow_mut().pending += 1;
        Box::new(move |result| {
            let mut outcome = outcome.borrow_mut();
            outcome.pending -= 1;
            match result {
                Ok(()) => {
                    outcome.has_succeeded = true;
                    digest.into_iter().for_each(|digest| outcome.sum.add(digest));
                }
                Err(ucp::Error::Cancelled) => {}
                // The peer's own endpoint on this connection has been closed.
                Err(error) if error.to_string().ends_with("no longer reads the stream") => {}
                Err(error) => {
                    expect_fault(&error);
                    outcome.has_failed = true;
                }
            }
        })
    }
}
