//! What a worker keeps for each peer endpoint.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::ptr_map::Key;

use super::body::Body;
use super::close::ClosePolicy;
use super::failures::Failures;
use super::frame;
use super::ledger::Ledger;
use super::operation::FailureHandler;
use super::rails::Stripes;
use super::receive::Assembly;
use super::rendezvous::Claim;
use super::silence::Silence;
use super::stream::Inbox;
use super::throttle::{Share, Throttle};
use crate::counters::Tally;
use crate::report::Rejection;
use crate::select::EndpointConfig;
use crate::wireup::{LinkId, Origin};
use crate::{Address, Error, Result};

/// A connection's place in the engine's pool, and its id on each of its lanes' interfaces.
pub(crate) type ConnectionId = u32;

pub(super) struct Connection {
    pub gate: Gate,
    pub ledger: Ledger,
    pub state: State,
    /// Empty until the link is up, and after the end. The first carries the messages.
    pub lanes: Vec<Lane>,
    pub config: Option<Arc<EndpointConfig>>,

    /// The program's operations that have not gone yet, in order.
    pub posted: VecDeque<Key>,
    /// Stream sends that wait for the peer to read, and the flushes behind them.
    pub parked: VecDeque<Key>,
    /// Small frames that steer the protocols. They go before anything else.
    pub notices: VecDeque<Notice>,
    /// Data that the peer has asked for, and reads of what it has announced. A pause lets them by.
    pub transfers: VecDeque<Key>,
    /// Gets, fetches and flushes that wait for the peer, which replies in order.
    pub requests: Waitlist,
    pub is_scheduled: bool,
    /// What the peer has asked this side to hold back.
    pub throttle: Throttle,
    /// Whether this side has not closed, and the peer has not said that nobody reads its stream.
    pub may_stream: bool,
    /// Whether a message or some of a stream has gone since the last flush.
    pub has_sent: bool,
    /// The program's sends that are announced and wait for the receiver.
    pub unmatched: usize,
    /// The matched sends in `transfers`.
    pub supplies: usize,
    pub failures: Failures,

    /// Whether a put or atomic operation has gone by message since the last flush.
    pub has_unconfirmed: bool,
    /// Whether a fence stands between those and the next operation that takes another way.
    pub is_fenced: bool,
    /// Whether `posted` waits for a flush.
    pub is_barred: bool,
    /// The flushes that have started and not completed.
    pub flushes: usize,
    /// A refusal that a fence's flush came upon, kept for the program's next flush.
    pub unreported: Option<Error>,
    /// Whether it is in the engine's list for flushes of the worker.
    pub is_listed: bool,

    /// The message whose fragments are arriving.
    pub assembly: Option<Assembly>,
    /// What became of each of the peer's announcements, by its id for the send.
    pub claims: foldhash::HashMap<u64, Claim>,
    /// What has begun to arrive for each receive, if several lanes bring it.
    pub stripes: foldhash::HashMap<Key, Stripes>,
    /// The replies in `transfers`.
    pub replies: usize,
    /// The first refusal of the peer's puts since its last flush, as a status code.
    pub refusal: i32,
    pub share: Share,
    pub inbox: Inbox,

    /// Unfinished operations that the program posted here.
    pub own_operations: usize,
    /// Those, and the ones that serve the peer.
    pub operations: usize,
    /// The [`Endpoint`](crate::Endpoint)s that refer to it.
    pub handles: usize,
    /// Whether one of them is the program's own, and keeps it open.
    pub is_owned: bool,
    /// Whether one ever was.
    pub was_owned: bool,
    pub on_failure: Option<FailureHandler>,
    pub closing: Closing,
    pub close_policy: ClosePolicy,
    /// Whether it fails once the peer has closed its endpoint.
    pub ends_with_peer: bool,
    /// Whether the close has passed its time-out.
    pub is_overdue: bool,
    /// Whether the peer has said that it has no endpoint here.
    pub has_heard_bye: bool,

    /// Whether the peer's service thread has let a brief wait run out, and has not answered since.
    pub is_slow: bool,
    /// Whether the peer's service thread owes us an answer.
    pub is_pinged: bool,

    /// Unique in the process, unlike the id.
    pub serial: u64,
    pub link: LinkId,
    pub peer: Address,
    pub origin: Origin,
    pub rejections: Vec<Rejection>,
}

/// All that the fast paths look at. Whatever must hold them back shuts them here.
#[derive(Clone, Copy, Default)]
pub(super) struct Gate {
    /// A message below this size is short, and gains nothing by waiting for others.
    pub instant_below: usize,
    /// A message below this size may go at once, as a short one.
    pub short_below: usize,
    /// A message below this size may go at once, as one packed frame.
    pub copied_below: usize,
    /// The port of the message lane.
    pub port: usize,
    /// Whether mapped memory may be accessed at once.
    pub is_direct: bool,
}

pub(super) enum State {
    Connecting,
    Open,
    /// The peer is gone. What has arrived is still being delivered.
    Draining(Error),
    /// It is over, but for closing the lanes and failing the operations.
    Doomed(Error),
    /// With whether the peer's side is known to hold all that was sent.
    Ended {
        error: Error,
        lost_nothing: bool,
    },
}

/// How far this side is with an orderly close.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Closing {
    No,
    /// This flush starts once the program's operations have ended.
    Waiting(Key),
    Flushing,
    /// `BYE` waits for the replies and flushes that were posted meanwhile.
    Flushed(Key),
    /// It has been said, and may not have arrived.
    Parting,
    SaidBye,
}

#[derive(Default)]
pub(super) struct Lane {
    pub port: usize,
    /// The index of the peer's port.
    pub remote: usize,
    pub carries_messages: bool,
    /// Operations that wait for the transport's completions.
    pub in_flight: Waitlist,
    /// Whether the next flush must ask the transport.
    pub needs_flush: bool,
    /// Whether the peer has been asked to poll this lane, and whether it has asked us to.
    pub has_asked_to_poll: bool,
    pub is_polled: bool,
    pub body: Option<Body>,
    pub has_failed: bool,
    pub silence: Silence,
    /// As a rail: the seconds of work that it has been given, beyond the least of any.
    pub load: f64,
    /// Without what the fast paths have counted.
    pub sent: Tally,
    pub received: Tally,
}

pub(super) struct Notice {
    pub id: u8,
    pub word: u64,
    pub numbers: [u64; 2],
    /// An operation on which it has a hold until it has gone.
    pub holds: Option<Key>,
}

impl Notice {
    pub(super) fn new(id: u8, word: u64, numbers: [u64; 2]) -> Self {
        Self { id, word, numbers, holds: None }
    }
}

impl Connection {
    pub(super) fn new(link: LinkId, peer: Address) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self {
            gate: Gate::default(),
            ledger: Ledger::default(),
            state: State::Connecting,
            lanes: Vec::new(),
            config: None,
            posted: VecDeque::new(),
            notices: VecDeque::new(),
            transfers: VecDeque::new(),
            requests: Waitlist::default(),
            is_scheduled: false,
            parked: VecDeque::new(),
            throttle: Throttle::empty(),
            may_stream: true,
            has_sent: false,
            unmatched: 0,
            supplies: 0,
            failures: Failures::default(),
            has_unconfirmed: false,
            is_fenced: false,
            is_barred: false,
            flushes: 0,
            unreported: None,
            is_listed: false,
            assembly: None,
            claims: foldhash::HashMap::default(),
            stripes: foldhash::HashMap::default(),
            replies: 0,
            refusal: 0,
            share: Share::default(),
            inbox: Inbox::default(),
            own_operations: 0,
            operations: 0,
            handles: 0,
            is_owned: false,
            was_owned: false,
            on_failure: None,
            closing: Closing::No,
            is_overdue: false,
            has_heard_bye: false,
            close_policy: ClosePolicy::AwaitAll,
            ends_with_peer: false,
            is_slow: false,
            is_pinged: false,
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            link,
            peer,
            origin: Origin::default(),
            rejections: Vec::new(),
        }
    }

    /// Fails if it takes no more operations.
    pub(super) fn status(&self) -> Result<()> {
        match &self.state {
            State::Connecting | State::Open => Ok(()),
            State::Draining(error) | State::Doomed(error) | State::Ended { error, .. } => {
                Err(error.clone())
            }
        }
    }

    /// Whether the program has an endpoint here, or may yet answer the stream.
    pub(super) fn is_wanted(&self) -> bool {
        self.is_owned || self.inbox.has_data() || self.inbox.is_used && self.handles > 0
    }

    pub(super) fn has_said_bye(&self) -> bool {
        matches!(self.closing, Closing::Parting | Closing::SaidBye)
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub(super) fn config(&self) -> &Arc<EndpointConfig> {
        self.config.as_ref().expect("only a connection that has come up has work to do")
    }

    /// Whether nothing that was posted earlier has yet to go.
    pub(super) fn is_caught_up(&self) -> bool {
        self.is_open() && self.posted.is_empty() && !self.is_barred
    }

    /// The program's operations that a close waits for.
    pub(super) fn awaited_operations(&self) -> usize {
        match self.close_policy {
            ClosePolicy::AwaitAll => self.own_operations,
            ClosePolicy::LeaveUnmatched => self.own_operations - self.unmatched,
        }
    }

    /// Whether the peer's throttle holds back an eager frame of this kind.
    pub(super) fn is_throttled(&self, kind: u8) -> bool {
        self.throttle.intersects(match kind {
            frame::TAG => Throttle::ALL | Throttle::TAGGED_DATA,
            frame::STREAM => Throttle::ALL | Throttle::STREAM,
            _ => Throttle::ALL,
        })
    }

    pub(super) fn update_gate(&mut self) {
        self.set_gate(self.throttle.is_empty());
    }

    pub(super) fn set_gate(&mut self, may_send: bool) {
        self.gate = Gate::default();
        if self.is_caught_up() {
            self.gate.is_direct = !self.is_fenced;
            if self.notices.is_empty() && may_send {
                let EndpointConfig { instant_below, short_below, copied_below, .. } =
                    **self.config();
                // The instant path does not note that there is something to flush.
                let instant_below = if self.has_sent { instant_below } else { 0 };
                let port = self.lanes[0].port;
                self.gate = Gate { instant_below, short_below, copied_below, port, ..self.gate };
            }
        }
    }
}

/// Takes `key` out of `queue`, and says whether it was there. That is quick near either end, which
/// is where a program that cancels many begins.
pub(super) fn leave_queue(queue: &mut VecDeque<Key>, key: Key) -> bool {
    let mut places = (0..queue.len().div_ceil(2)).flat_map(|step| [step, queue.len() - 1 - step]);
    places.find(|&place| queue[place] == key).and_then(|place| queue.remove(place)).is_some()
}

/// Operations that wait for events which come in order.
#[derive(Default)]
pub(super) struct Waitlist {
    /// With whether each has an event of its own, or ends with the one before it.
    entries: VecDeque<(Key, bool)>,
}

impl Waitlist {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = Key> {
        self.entries.iter().map(|(key, _)| *key)
    }

    /// The operation that the next event is for.
    pub(super) fn front(&self) -> Option<Key> {
        self.entries.front().map(|(key, _)| *key)
    }

    /// Adds an operation that waits for one more event.
    pub(super) fn push(&mut self, key: Key) {
        self.entries.push_back((key, true));
    }

    /// Adds an operation that waits for those before it, if there are any, and says so.
    pub(super) fn follow(&mut self, key: Key) -> bool {
        let must_wait = !self.is_empty();
        self.entries.extend(must_wait.then_some((key, false)));
        must_wait
    }

    /// Takes an operation whose wait is over, spending one of `events` if it needs one.
    pub(super) fn pop(&mut self, events: &mut u64) -> Option<Key> {
        let (key, has_event) =
            self.entries.pop_front_if(|(_, has_event)| !*has_event || *events > 0)?;
        *events -= u64::from(has_event);
        Some(key)
    }
}
