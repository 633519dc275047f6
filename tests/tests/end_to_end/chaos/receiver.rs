//! A node's receiving half, which checks all that comes.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucp::{ActiveMessage, Error, Request, TagInfo};

use super::books::Sum;
use super::node::NodeContext;
use super::payload::*;

/// Far longer than any fault. What is known of a session or a stream is forgotten after this.
const MEMORY: Duration = Duration::from_secs(60);

struct Session {
    /// The least number that the next ordered and the next active message may have.
    next: [u64; 2],
    sum: Sum,
    seen: Instant,
}

/// An active message's label, and the receive of its data.
type Active = (u64, u64, Request<Counted, usize>);

pub(crate) struct Receiver {
    /// For each tag, in the order of posting.
    receives: [VecDeque<Request<Counted, TagInfo>>; 3],
    active: Rc<RefCell<VecDeque<Active>>>,
    /// Active messages whose order has been checked.
    arriving: Vec<Request<Counted, usize>>,
    sessions: HashMap<u64, Session>,
    /// How much of each endpoint's stream has come.
    streams: HashMap<u64, (usize, Instant)>,
    pub count: usize,
}

impl Receiver {
    pub(crate) fn new(tools: &NodeContext) -> Self {
        let active = Rc::new(RefCell::new(VecDeque::new()));
        let queue = Rc::clone(&active);
        let handler = move |message: ActiveMessage<'_>| {
            let [session, number] =
                [0, 1].map(|it| u64::from_le_bytes(message.header().as_chunks().0[it]));
            let buffer = Counted::new(vec![0; message.len()], None);
            queue.borrow_mut().push_back((session, number, message.receive(buffer)));
        };
        tools.worker.on_active_message(1, handler).unwrap();
        let (receives, arriving, sessions, streams) = Default::default();
        Self { receives, active, arriving, sessions, streams, count: 0 }
    }

    /// Keeps receives posted, and cancels and drops some.
    pub(crate) fn post(&mut self, tools: &mut NodeContext) {
        for (tag, receives) in (ORDERED..).zip(&mut self.receives) {
            while receives.len() < 4 {
                let context = tools.random.bool().then_some(&tools.context);
                receives.push_back(
                    tools.worker.tag_receive(Counted::new(vec![0; LARGEST], context), tag),
                );
            }
        }
        match tools.random.u8(..200) {
            0 => self.receives[0][tools.random.usize(..4)].cancel(),
            1 => drop(self.receives[2].remove(tools.random.usize(..4))),
            _ => {}
        }
    }

    pub(crate) fn collect(&mut self, tools: &NodeContext) {
        for (index, tag) in (ORDERED..=DROPPED).enumerate() {
            while let Some(receive) = self.receives[index].pop_front_if(|it| it.test()) {
                match receive.wait() {
                    Ok(done) => {
                        let label = self.check(&done.buffer.start(done.info.length), tag);
                        if tag == ORDERED {
                            self.check_order(label.session, 0, label.number);
                        }
                        let receive = tools.worker.tag_receive(done.buffer, tag);
                        self.receives[index].push_back(receive);
                    }
                    Err(failure) => expect_fault(&failure.error),
                }
            }
        }
        for (session, number, receive) in self.active.take() {
            self.check_order(session, 1, number);
            self.arriving.push(receive);
        }
        let arrived: Vec<_> = self.arriving.extract_if(.., |it| it.test()).collect();
        for result in arrived.into_iter().map(Request::wait) {
            match result {
                Ok(done) => _ = self.check(&done.buffer.start(done.info), ACTIVE),
                Err(failure) => expect_fault(&failure.error),
            }
        }
        for endpoint in tools.worker.ready_streams().unwrap() {
            let (offset, seen) = self.streams.entry(endpoint.id()).or_insert((0, Instant::now()));
            while let Ok(Some(bytes @ [_, ..])) =
                endpoint.stream_take().as_ref().map(Option::as_deref)
            {
                assert!(is_noise(*offset, bytes), "a stream is damaged after {offset} bytes");
                (*offset, *seen) = (*offset + bytes.len(), Instant::now());
            }
        }
    }

    /// Writes the sessions that are over into the books: all of them, if `is_at_rest`.
    pub(crate) fn forget(&mut self, tools: &NodeContext, is_at_rest: bool) {
        let is_over = |seen: Instant| is_at_rest || seen.elapsed() > MEMORY;
        for (id, session) in self.sessions.extract_if(|_, session| is_over(session.seen)) {
            tools.books.note("got", id, session.sum);
        }
        self.streams.retain(|_, (_, seen)| !is_over(*seen));
        self.sessions.shrink_to_fit();
        self.streams.shrink_to_fit();
    }

    /// Ends every receive.
    pub(crate) fn cancel(&mut self, tools: &NodeContext) {
        // A receive whose message was withdrawn may precede receives that have their messages.
        self.receives.iter_mut().flatten().for_each(Request::cancel);
        self.collect(tools);
        for mut receive in self.receives.iter_mut().flat_map(std::mem::take) {
            receive.cancel();
            assert!(receive.test(), "a receive is pending with no connection");
            assert_eq!(receive.wait().err().map(|it| it.error), Some(Error::Cancelled));
        }
    }

    fn check(&mut self, message: &[u8], tag: u64) -> Label {
        let label = Label::check(message, tag);
        self.count += 1;
        if tag != DROPPED {
            self.session(label.session).sum.add(label.digest(tag));
        }
        label
    }

    /// A gap is for the books to judge, since a failed connection may leave one.
    fn check_order(&mut self, session: u64, kind: usize, number: u64) {
        let next = &mut self.session(session).next[kind];
        assert!(number >= *next, "message {number} came when {next} was due (kind {kind})");
        *next = number + 1;
    }

    fn session(&mut self, id: u64) -> &mut Session {
        let fresh = Session { next: [0; 2], sum: Sum::default(), seen: Instant::now() };
        let session = self.sessions.entry(id).or_insert(fresh);
        session.seen = Instant::now();
        session
    }
}

thread_local! {
    /// Whether there have been faults since the connections were last all closed.
    pub(crate) static FAULTS_ARE_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// No fault may look like a broken protocol or a bad call, and without one nothing may fail.
#[track_caller]
pub(crate) fn expect_fault(error: &Error) {
    use Error::*;
    let is_fault = matches!(error, Closed | CloseTimedOut | ConnectionLost(_) | Unreachable(_));
    assert!(
        *error == Cancelled || is_fault && FAULTS_ARE_EXPECTED.get(),
        "unexpected error: {error}"
    );
}
