//! Two interfaces, or one for [`Reach::Worker`], and the connections between them.

use std::ops::{Index, IndexMut};
use std::thread;
use std::time::Instant;

use super::history::{History, Item};
use super::{Handshake, Node, SHORT_WAIT, SendKind, assert_fails, eventually};
use crate::conformance::Subject;
use crate::{Endpoint, EndpointId, Features, Flags, Outcome, Reach, Status};

/// No transport may queue this many bytes for a peer that receives nothing.
const FLOOD_BYTES: usize = 1 << 29;

#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    node: usize,
    pub id: EndpointId,
}

pub(crate) struct Unattached {
    node: usize,
    endpoint: Endpoint,
    history: History,
}

pub(crate) struct Rig<'a> {
    pub subject: &'a Subject,
    pub nodes: Vec<Node>,
    connections: u64,
}

/// Making and ending connections.
impl<'a> Rig<'a> {
    pub(crate) fn new(subject: &'a Subject, wakeup: bool) -> Self {
        let count = if subject.capabilities.reach == Reach::Worker { 1 } else { 2 };
        let nodes = (0..count).map(|_| Node::new(subject, wakeup)).collect();
        Self { subject, nodes, connections: 0 }
    }

    /// A rig with one connection, if the device has messages. If not, checks that it refuses them.
    pub(crate) fn with_messages(subject: &'a Subject, wakeup: bool) -> Option<(Self, End, End)> {
        let mut rig = Self::new(subject, wakeup);
        let (a, b) = rig.connect();
        (rig.offers(a, SendKind::Short) | rig.offers(a, SendKind::Packed)).then_some((rig, a, b))
    }

    /// Whether the device has this kind of send. If not, checks that it refuses it.
    pub(crate) fn offers(&mut self, end: End, kind: SendKind) -> bool {
        let offered = self.kinds().contains(&kind);
        if !offered {
            let result = self.node(end).send(end.id, kind, 0, Flags::empty());
            assert_fails(result, Status::Unsupported, "a send that is not among the features");
        }
        offered
    }

    pub(crate) fn handshake(&self) -> Handshake<'_> {
        let (first, last) = (&self.nodes[0], &self.nodes[self.nodes.len() - 1]);
        Handshake { subject: self.subject, offering: &first.connector, accepting: &last.connector }
    }

    pub(crate) fn connect(&mut self) -> (End, End) {
        let endpoints = self.handshake().run(|_, _| {}).expect("connecting");
        let (a, b) = self.adopt(endpoints);
        (self.attach(a), self.attach(b))
    }

    pub(crate) fn connect_many(&mut self, count: usize) -> Vec<(End, End)> {
        (0..count).map(|_| self.connect()).collect()
    }

    /// Takes the result of a [handshake](Self::handshake).
    pub(crate) fn adopt(&mut self, [first, second]: [Endpoint; 2]) -> (Unattached, Unattached) {
        self.connections += 1;
        let (even, odd) = (2 * self.connections, 2 * self.connections + 1);
        (
            Unattached { node: 0, endpoint: first, history: History::new(even, odd) },
            Unattached {
                node: self.nodes.len() - 1,
                endpoint: second,
                history: History::new(odd, even),
            },
        )
    }

    pub(crate) fn attach(&mut self, Unattached { node, endpoint, history }: Unattached) -> End {
        // The two ends get different ids, and one side leaves a gap.
        End { node, id: self.nodes[node].attach(3 * node as u32, endpoint, history) }
    }

    /// Closes `end`, and gives what it had sent. Its peer may notice, and fail.
    pub(crate) fn close(&mut self, end: End, peer: End) -> Vec<Item> {
        self[peer].may_fail = true;
        self.node(end).close(end.id)
    }

    pub(crate) fn close_both(&mut self, a: End, b: End) {
        self.close(a, b);
        self.node(b).close(b.id);
    }

    pub(crate) fn hang_up(&mut self, end: End) {
        self[end].may_fail = true;
        self.node(end).interface.hang_up(end.id).expect("hang_up");
    }

    pub(crate) fn node(&mut self, end: End) -> &mut Node {
        &mut self.nodes[end.node]
    }
}

/// Sending and receiving.
impl Rig<'_> {
    pub(crate) fn kinds(&self) -> &'static [SendKind] {
        match self.subject.has(Features::MESSAGES) {
            false => &[],
            true => &[SendKind::Short, SendKind::Packed, SendKind::Gathered],
        }
    }

    pub(crate) fn limit(&self, kind: SendKind) -> usize {
        let capabilities = &self.subject.capabilities;
        match kind {
            SendKind::Short => capabilities.max_short,
            SendKind::Gathered if self.subject.has(Features::GATHER) => capabilities.max_gathered,
            SendKind::Packed | SendKind::Gathered => capabilities.max_packed,
        }
    }

    /// Tries once to send, and says whether that was accepted. `length` is cut to the limit.
    pub(crate) fn try_send(
        &mut self,
        end: End,
        kind: SendKind,
        length: usize,
        flags: Flags,
    ) -> bool {
        let length = length.min(self.limit(kind));
        let outcome = self.node(end).send(end.id, kind, length, flags);
        outcome.unwrap_or_else(|error| panic!("{kind:?} send of {length} bytes: {error}"))
            != Outcome::NoRoom
    }

    /// Sends, and progresses both sides only if there is no room.
    pub(crate) fn send(&mut self, end: End, kind: SendKind, length: usize, flags: Flags) {
        if !self.try_send(end, kind, length, flags) {
            self.wait("room", |rig| rig.try_send(end, kind, length, flags));
        }
    }

    /// Sends a small message that needs no further call.
    pub(crate) fn ping(&mut self, end: End) {
        self.send(end, SendKind::Packed, 8, Flags::UNTRACKED);
    }

    /// Sends messages of several sizes, with no progress, until even a pause brings no room.
    pub(crate) fn flood(&mut self, end: End, kind: SendKind, flags: Flags) {
        let (mut bytes, mut has_paused) = (0, false);
        loop {
            let length = [30_011, 5, 7001, 1021, 8191][self[end].sent.len() % 5];
            if self.try_send(end, kind, length, flags) {
                bytes += length.min(self.limit(kind)).max(64);
                assert!(bytes < FLOOD_BYTES, "{bytes} bytes were accepted, and none received");
                has_paused = false;
            } else if has_paused {
                return;
            } else {
                thread::sleep(SHORT_WAIT);
                has_paused = true;
            }
        }
    }

    pub(crate) fn flush(&mut self, end: End) {
        self.wait("room for a flush", |rig| rig.node(end).flush(end.id));
        self.wait("a flush", |rig| rig[end].is_settled());
    }

    /// Progresses both sides until all that `from` sent is complete, and has reached `to`.
    #[track_caller]
    pub(crate) fn deliver(&mut self, from: End, to: End) {
        self.wait("messages", |rig| rig[to].received.len() >= rig[from].sent.len());
        self.wait("completions", |rig| rig[from].is_settled());
        assert!(self[to].received == self[from].sent, "what arrived is not what was sent");
    }

    /// Progresses only the receiver, until it has `count` items in all.
    #[track_caller]
    pub(crate) fn receive_unaided(&mut self, to: End, count: usize) {
        eventually("messages that need no further call by their sender", || {
            self.node(to).progress();
            self[to].received.len() >= count
        });
    }

    /// Checks that the connection works both ways, if the device has messages.
    #[track_caller]
    pub(crate) fn exchange(&mut self, a: End, b: End) {
        for &kind in self.kinds() {
            self.send(a, kind, 100, Flags::empty());
            self.send(b, kind, 200, Flags::empty());
        }
        self.deliver(a, b);
        self.deliver(b, a);
    }

    /// Progresses both sides until `done`, which is asked first.
    #[track_caller]
    pub(crate) fn wait(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        eventually(what, || {
            let done = done(self);
            if !done {
                self.nodes.iter_mut().for_each(Node::progress);
            }
            done
        });
    }

    /// Progresses only the side of `end`, until `done` or for a short time.
    pub(crate) fn progress_briefly(&mut self, end: End, done: impl Fn(&History) -> bool) {
        let deadline = Instant::now() + 10 * SHORT_WAIT;
        while !done(&self[end]) && Instant::now() < deadline {
            self.node(end).progress();
        }
    }

    /// Progresses for long enough that stray events show, and silent endpoints count as idle.
    pub(crate) fn idle(&mut self) {
        for _ in 0..10_000 {
            self.nodes.iter_mut().for_each(Node::progress);
        }
    }
}

impl Index<End> for Rig<'_> {
    type Output = History;

    fn index(&self, end: End) -> &History {
        &self.nodes[end.node][end.id]
    }
}

impl IndexMut<End> for Rig<'_> {
    fn index_mut(&mut self, end: End) -> &mut History {
        &mut self.nodes[end.node][end.id]
    }
}
