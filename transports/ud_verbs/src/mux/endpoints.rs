//! The life of one endpoint: how it is made, what the worker does with it, and how it ends.

use std::time::{Duration, Instant};

use ucs::ptr_map::Key;
use uct::transport::{hung_up, too_long};
use uct::{EndpointId, Envelope, Events, Flags, Outcome, Result};

use super::Mux;
use super::peers::{List, Peer, State};
use crate::queue::Destination;
use crate::reliability::Message;

/// How long a peer's last datagrams may trail its hang-up, which takes another path.
const DRAIN_TIME: Duration = Duration::from_millis(20);

/// The most messages that one peer delivers before the next is served.
const DELIVERY_QUOTA: usize = 8;

/// A closing endpoint sends its last ACK this often, since it cannot resend it if it is lost.
const FINAL_ACKS: usize = 3;

impl Mux {
    /// Makes an endpoint, which takes messages from now on.
    pub(crate) fn add(&mut self, destination: Destination) -> Result<Key> {
        match &self.outage {
            Some(error) => Err(error.clone()),
            None => Ok(self.peers.all.insert(Peer::new(destination))),
        }
    }

    /// Sets the peer's key for the connection, without which the endpoint cannot send.
    pub(crate) fn set_remote(&mut self, key: Key, remote: Key) {
        self.peers.all[key].remote = Some(remote);
        self.peers.reschedule(key, Instant::now());
    }

    pub(crate) fn attach(&mut self, key: Key, id: EndpointId) {
        self.peers.all[key].id = Some(id);
        self.peers.reschedule(key, Instant::now());
    }

    /// Queues a message. That is [`Outcome::Done`], because the service thread transmits and
    /// retransmits it if the worker does not.
    pub(crate) fn send(
        &mut self,
        key: Key,
        Envelope { word, id, flags }: Envelope,
        length: usize,
        pack: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Outcome> {
        let peer = &mut self.peers.all[key];
        peer.check()?;
        if length > peer.destination.route.max_payload {
            return Err(too_long(length, peer.destination.route.max_payload));
        }
        let has_room = peer.channel.has_room();
        if has_room {
            let mut payload = self.common.free_lists.payload();
            pack(&mut payload);
            peer.channel.send(Message { id, word, payload }, &mut self.common);
        }
        peer.was_refused = !has_room;

        let now = Instant::now();
        if has_room && flags.contains(Flags::MORE) {
            self.peers.reschedule(key, now);
        } else {
            self.stage(key, now);
            self.transmit(now);
        }
        Ok(if has_room { Outcome::Done } else { Outcome::NoRoom })
    }

    pub(crate) fn flush(&mut self, key: Key) -> Result<Outcome> {
        let peer = &mut self.peers.all[key];
        if peer.channel.is_flushed() {
            return Ok(Outcome::Done);
        }
        peer.check()?;
        peer.channel.flush();
        let now = Instant::now();
        self.stage(key, now);
        self.post(false);
        Ok(Outcome::Later)
    }

    pub(crate) fn probe(&mut self, key: Key, is_tracked: bool) -> Result<Outcome> {
        let (peer, now) = (&mut self.peers.all[key], Instant::now());
        peer.check()?;
        peer.channel.probe(now, is_tracked, &self.common);
        self.stage(key, now);
        self.post(false);
        Ok(if is_tracked { Outcome::Later } else { Outcome::Done })
    }

    /// Fills `events`, each peer in turn. `lend` adds a message, and keeps it for as long as the
    /// loan lasts.
    pub(super) fn deliver(
        &mut self,
        now: Instant,
        events: &mut Events,
        mut lend: impl FnMut(&mut Events, EndpointId, Message),
    ) {
        while !events.is_full()
            && let Some((key, peer)) = self.peers.pop(List::Ready)
        {
            let id = peer.id.expect("only an attached endpoint is ready");
            if let flushed @ 1.. = peer.channel.poll_flushed() {
                events.completed(id, flushed);
            }
            if !events.is_full()
                && let Some(number) = peer.channel.poll_silence()
            {
                events.silent(id, number);
            }
            for _ in 0..DELIVERY_QUOTA {
                if !events.is_full()
                    && let Some(message) = peer.channel.poll_message(&mut self.common)
                {
                    lend(events, id, message);
                }
            }
            if let State::Failing(error) = &peer.state
                && !peer.channel.has_events()
                && !events.is_full()
            {
                events.failed(id, error);
                peer.state = State::Failed(error.clone());
            }
            self.peers.reschedule(key, now);
        }
    }

    /// Ends the loan of delivered messages.
    pub(crate) fn recycle(&mut self, messages: &mut Vec<Message>) {
        messages.drain(..).for_each(|message| self.common.free_lists.recycle(message));
    }

    pub(crate) fn hang_up(&mut self, key: Key) {
        let (peer, now) = (&mut self.peers.all[key], Instant::now());
        if let State::Open = peer.state {
            peer.state = State::HangingUp(now + DRAIN_TIME);
            self.peers.reschedule(key, now);
        }
    }

    /// Destroys the endpoint. Messages that have not reached the peer are lost.
    pub(crate) fn remove(&mut self, key: Key) {
        if self.peers.all[key].channel.has_received() {
            let now = Instant::now();
            for _ in 0..FINAL_ACKS {
                self.peers.all[key].channel.force_ack();
                self.stage(key, now);
            }
            self.post(true);
        }
        self.peers.all.delete(key);
    }
}

impl Peer {
    fn check(&self) -> Result<()> {
        match &self.state {
            State::Open => Ok(()),
            State::HangingUp(_) => Err(hung_up()),
            State::Failing(error) | State::Failed(error) => Err(error.clone()),
        }
    }
}
