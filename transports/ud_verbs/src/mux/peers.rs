//! An interface's peers, and the lists that say which of them need attention. No work is in
//! proportion to the number of idle peers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{iter, mem};

use ucs::Error;
use ucs::ptr_map::{Key, PtrMap};
use uct::EndpointId;

use crate::queue::Destination;
use crate::reliability::Channel;

/// How long an ACK, or a message that waits for its successor, may be delayed. The service thread
/// also checks on a polling worker at this interval.
pub(super) const TICK: Duration = Duration::from_millis(4);

pub(super) struct Peer {
    pub channel: Channel,
    pub destination: Destination,
    /// The peer's key for this connection, once the handshake has brought it.
    pub remote: Option<Key>,
    /// The host's id for the endpoint, once it is attached.
    pub id: Option<EndpointId>,
    pub state: State,
    pub was_refused: bool,
    is_listed: [bool; 3],
}

pub(super) enum State {
    Open,
    /// The peer has gone. Until this time, its last datagrams may still be on their way.
    HangingUp(Instant),
    /// What has arrived is delivered, and then the error.
    Failing(Error),
    Failed(Error),
}

#[derive(Clone, Copy)]
pub(super) enum List {
    /// The peers with a datagram to send.
    Sending,
    /// The peers with an event for the worker.
    Ready,
    /// The peers that need a tick.
    Timed,
}

#[derive(Default)]
pub(super) struct Peers {
    pub all: PtrMap<Peer>,
    /// A key may be stale, or its peer may no longer need what it is listed for.
    lists: [VecDeque<Key>; 3],
    /// When the first of [`List::Timed`] needs its tick.
    pub next_tick: Option<Instant>,
    /// Whether `next_tick` is earlier than the service thread knows.
    pub has_earlier_tick: bool,
    /// Whether a peer that refused a send would now take it.
    pub has_new_room: bool,
}

impl Peer {
    pub(super) fn new(destination: Destination) -> Self {
        let (channel, state, is_listed) = (Channel::default(), State::Open, [false; 3]);
        Self { channel, destination, remote: None, id: None, state, was_refused: false, is_listed }
    }

    pub(super) fn is_alive(&self) -> bool {
        matches!(self.state, State::Open | State::HangingUp(_))
    }

    /// Returns the peer's key for this connection, if we may send to it.
    pub(super) fn send_key(&self) -> Option<Key> {
        self.remote.filter(|_| self.is_alive())
    }

    fn has_events(&self) -> bool {
        self.id.is_some() && (self.channel.has_events() || matches!(self.state, State::Failing(_)))
    }

    fn wanted_tick(&self, now: Instant) -> Option<Instant> {
        self.send_key()?;
        let is_holding_back = self.channel.owes_ack() || self.channel.can_transmit();
        let end = if let State::HangingUp(end) = self.state { Some(end) } else { None };
        earlier(earlier(self.channel.deadline(), end), is_holding_back.then(|| now + TICK))
    }
}

impl Peers {
    /// Puts a peer into each list that it belongs in. Every change to a peer ends with this.
    pub(super) fn reschedule(&mut self, key: Key, now: Instant) {
        let Some(peer) = self.all.get_mut(key) else { return };
        let tick = peer.wanted_tick(now);
        for (list, belongs) in [
            (List::Sending, peer.send_key().is_some() && peer.channel.can_transmit()),
            (List::Ready, peer.has_events()),
            (List::Timed, tick.is_some()),
        ] {
            if belongs && !mem::replace(&mut peer.is_listed[list as usize], true) {
                self.lists[list as usize].push_back(key);
            }
        }
        if peer.was_refused && peer.channel.has_room() {
            (peer.was_refused, self.has_new_room) = (false, true);
        }
        if let Some(tick) = tick {
            self.tick_by(tick);
        }
    }

    pub(super) fn count(&self, list: List) -> usize {
        self.lists[list as usize].len()
    }

    pub(super) fn pop(&mut self, list: List) -> Option<(Key, &mut Peer)> {
        let mut keys = iter::from_fn(|| self.lists[list as usize].pop_front());
        let key = keys.find(|&key| self.all.contains(key))?;
        let peer = &mut self.all[key];
        peer.is_listed[list as usize] = false;
        Some((key, peer))
    }

    pub(super) fn tick_by(&mut self, time: Instant) {
        if self.next_tick.is_none_or(|next| time < next) {
            (self.next_tick, self.has_earlier_tick) = (Some(time), true);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, key: Key, error: Error, now: Instant) {
        if let Some(peer) = self.all.get_mut(key).filter(|peer| peer.is_alive()) {
            peer.state = State::Failing(error);
            self.reschedule(key, now);
        }
    }
}

fn earlier(first: Option<Instant>, second: Option<Instant>) -> Option<Instant> {
    first.into_iter().chain(second).min()
}
