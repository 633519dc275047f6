//! Explaining a stall: what each pending operation is, and what it waits for.
//!
//! All is worked out from the queues when somebody asks, so operations keep only their date.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use ucs::clock::Moment;
use ucs::log_warn;
use ucs::ptr_map::Key;

use super::connection::{Connection, State};
use super::flush::Purpose;
use super::operation::{Operation, Work};
use super::tags::{Receive, Stage};
use super::throttle::Throttle;
use super::watch::Subject;
use super::{Engine, frame};
use crate::{Awaited, Pending, TagFilter};

/// The most that the watchdog lists at a time.
const MAX_LISTED: usize = 10;

impl Engine {
    /// The `most` operations that have been pending longest, of those that are `old` or older.
    pub(crate) fn pending(&mut self, old: Duration, most: usize) -> Vec<Pending> {
        self.recent.date();
        let now = Moment::now();
        let mut operations: Vec<_> = self.unfinished(now).filter(|(age, _)| *age >= old).collect();
        operations.sort_by_key(|(age, _)| Reverse(*age));
        operations.truncate(most);

        let places = self.connections.iter().flat_map(|(_, connection)| places(self, connection));
        let places: HashMap<_, _> = places.collect();
        let operations = operations.into_iter().map(|(age, key)| self.explain(key, age, &places));
        let receives = self.recent.waiting().map(|(filter, length, seen)| Pending {
            operation: describe_receive(filter, length),
            awaits: Awaited::Message,
            peer: None,
            endpoint: None,
            lane: None,
            age: now.since(seen),
        });
        let mut all: Vec<_> = operations.chain(receives.filter(|it| it.age >= old)).collect();
        all.sort_by_key(|pending| Reverse(pending.age));
        all.truncate(most);
        all
    }

    /// Warns if an operation has reached the age of `UCX_WATCHDOG` since the last look.
    pub(super) fn look_for_stalls(&mut self) {
        self.recent.date();
        let (now, limit) = (Moment::now(), self.context.0.settings.watchdog);
        let interval = now.since(mem::replace(&mut self.last_look, now));
        let moves_data = |key| !matches!(self.operations[key].work, Work::Watch(_));
        let ages = self.unfinished(now).filter(|&(_, key)| moves_data(key)).map(|(age, _)| age);
        let ages = ages.chain(self.recent.waiting().map(|(.., seen)| now.since(seen)));
        let overdue: Vec<_> = ages.filter_map(|age| age.checked_sub(limit)).collect();
        if overdue.iter().any(|&time| time < interval) {
            let (name, count) = (&self.totals.name, overdue.len());
            log_warn!("worker {name:?} has operations older than UCX_WATCHDOG={limit:?}: {count}");
            self.pending(limit, MAX_LISTED).iter().for_each(|pending| log_warn!("  {pending}"));
        }
    }

    fn unfinished(&self, now: Moment) -> impl Iterator<Item = (Duration, Key)> {
        let operations =
            self.operations.iter().filter(|(_, it)| !matches!(it.work, Work::Finished));
        operations.map(move |(key, operation)| (now.since(operation.posted), key))
    }

    fn explain(&self, key: Key, age: Duration, places: &HashMap<Key, Place>) -> Pending {
        let operation = &self.operations[key];
        let id = match operation.work {
            Work::Watch(Subject::Departure(id)) => Some(id),
            _ => operation.connection,
        };
        let connection = id.map(|id| &self.connections[id]);
        let (awaits, lane) = match connection {
            Some(Connection { state: State::Connecting, .. }) => (Awaited::Connection, 0),
            _ => places.get(&key).copied().unwrap_or((awaited_outside_queues(operation), 0)),
        };
        let lane = connection.and_then(|connection| connection.lanes.get(lane));
        Pending {
            operation: describe(operation),
            awaits,
            peer: connection.map(|connection| connection.peer.to_string()),
            endpoint: id.map(|id| self.endpoint_id(id)),
            lane: lane.map(|lane| self.context.resources()[lane.port].to_string()),
            age,
        }
    }
}

/// What is awaited, and on which lane.
type Place = (Awaited, usize);

/// The operations in a connection's queues. Of two places that one has, the later holds it up.
fn places(engine: &Engine, connection: &Connection) -> impl Iterator<Item = (Key, Place)> {
    let in_flight = connection.lanes.iter().enumerate().flat_map(|(index, lane)| {
        lane.in_flight.keys().map(move |key| (key, (Awaited::Transport, index)))
    });
    let notices = connection.notices.iter().filter_map(|notice| notice.holds);
    let queued = connection.transfers.iter().chain(&connection.posted);
    let first_posted = connection.posted.front().filter(|_| !connection.is_barred).map(|&key| {
        let Operation { work, done, .. } = &engine.operations[key];
        match (work, done) {
            (Work::Message(_), 0) | (Work::StreamSend, _)
                if connection.throttle.contains(Throttle::ALL) =>
            {
                (key, Awaited::Resumption)
            }
            _ if connection.requests.len() >= frame::MAX_REQUESTS => (key, Awaited::Reply),
            _ => (key, Awaited::Room),
        }
    });
    let on_first_lane = (connection.requests.keys().map(|key| (key, Awaited::Reply)))
        .chain(queued.map(|&key| (key, Awaited::Turn)))
        .chain(notices.chain(connection.transfers.front().copied()).map(|key| (key, Awaited::Room)))
        .chain(connection.parked.iter().map(|&key| (key, Awaited::Resumption)))
        .chain(first_posted);
    in_flight.chain(on_first_lane.map(|(key, awaits)| (key, (awaits, 0))))
}

fn awaited_outside_queues(operation: &Operation) -> Awaited {
    match &operation.work {
        Work::Receive(Receive { stage: Stage::Posted, .. }) => Awaited::Message,
        Work::Receive(Receive { stage: Stage::Held { .. }, .. }) => Awaited::Program,
        Work::Receive(_) if operation.connection.is_none() => Awaited::StoppedSender,
        Work::Receive(_) | Work::StreamReceive { .. } => Awaited::Data,
        Work::Announced { .. } => Awaited::Receive,
        Work::Watch(_) => Awaited::Event,
        _ => Awaited::Turn,
    }
}

fn describe(operation: &Operation) -> String {
    let length = operation.data.len();
    let message = |id: u8, word| match id & frame::AM {
        0 => format!("send of {length} bytes with tag {word:#x}"),
        _ => {
            format!("active message of {length} bytes to handler {}", frame::split_am_word(word).0)
        }
    };
    match &operation.work {
        Work::Message(outgoing) => message(outgoing.id, outgoing.word),
        &Work::Announced { frame: (id, word), .. } => message(id, word),
        Work::Supply { .. } => format!("matched send, at {} of {length} bytes", operation.done),
        &Work::Receive(Receive { filter: Some(filter), stage: Stage::Posted, .. }) => {
            describe_receive(filter, length)
        }
        Work::Receive(_) => {
            let (done, total, tag) = (operation.done, operation.end, operation.summary.word);
            format!("matched receive with tag {tag:#x}, at {done} of {total} bytes")
        }
        Work::StreamSend => format!("stream send of {length} bytes"),
        Work::StreamReceive { .. } => format!("stream receive of {length} bytes"),
        Work::Put { .. } => format!("put of {length} bytes"),
        Work::Get { .. } => format!("get of {length} bytes"),
        Work::Notice { .. } => "notice of a put".to_owned(),
        Work::Atomic(_) | Work::FetchAtomic(_) => "atomic operation".to_owned(),
        Work::Reply(_) => format!("reply of {} bytes", operation.end),
        Work::Fence | Work::Flush { purpose: Purpose::Barrier, .. } => "fence".to_owned(),
        Work::Flush { purpose: Purpose::Request, .. } => "flush".to_owned(),
        Work::Flush { .. } => "close".to_owned(),
        Work::Watch(Subject::Departure(_)) => "wait for the peer's close".to_owned(),
        Work::Watch(Subject::Caller(_)) => "wait for a client".to_owned(),
        Work::Watch(Subject::Unexpected) => "wait for any message".to_owned(),
        Work::Watch(Subject::Trigger) => "wait for a trigger".to_owned(),
        Work::Join | Work::Finished if operation.connection.is_some() => "send".to_owned(),
        Work::Join | Work::Finished => "flush of the worker".to_owned(),
    }
}

fn describe_receive(filter: TagFilter, length: usize) -> String {
    let tags = match filter.mask() {
        0 => "any tag".to_owned(),
        u64::MAX => format!("tag {:#x}", filter.tag()),
        mask => format!("tag {:#x} under mask {mask:#x}", filter.tag()),
    };
    format!("receive of up to {length} bytes with {tags}")
}
