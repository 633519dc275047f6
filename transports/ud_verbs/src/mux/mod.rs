//! The multiplexer, which moves datagrams between one queue pair and a channel for each peer. An
//! interface's worker and the service thread share it.
#![forbid(unsafe_code)]

mod endpoints;
mod faults;
mod peers;
mod shared;

use std::time::{Duration, Instant};

use ucs::Error;
use ucs::ptr_map::Key;
use uct::transport::hung_up;

use self::peers::{List, Peers, State, TICK};
pub(crate) use self::shared::Shared;
use crate::queue::Queue;
use crate::reliability::{Common, Counters, Header, Malformed};
use crate::settings::Settings;

/// The least retransmit time-out exceeds the delay of an ACK, with room for a late tick.
const MIN_RTO: Duration = TICK.saturating_mul(3);

pub(crate) struct Mux {
    queue: Queue,
    peers: Peers,
    common: Common,
    /// The error that refuses new peers while the port is down or the device is unusable.
    outage: Option<Error>,
    is_broken: bool,
    /// Restarts of the queue that no peer has caused, since a datagram last arrived.
    restarts: u8,
    /// Whether a datagram has come or gone since the service thread last looked.
    has_traffic: bool,
    malformed: u64,
    /// The count of datagrams for a connection that has ended or never existed.
    unmatched: u64,
}

impl Mux {
    pub(crate) fn new(queue: Queue, settings: &Settings) -> Self {
        let (free_lists, counters) = Default::default();
        Self {
            queue,
            peers: Peers::default(),
            common: Common { min_rto: MIN_RTO, timeout: settings.timeout, free_lists, counters },
            outage: None,
            is_broken: false,
            restarts: 0,
            has_traffic: false,
            malformed: 0,
            unmatched: 0,
        }
    }

    /// Hands one batch of datagrams to their channels, and says whether there may be more. The
    /// clock is read only if there is a datagram.
    fn receive(&mut self, now: &mut Option<Instant>) -> bool {
        if self.is_broken {
            return false;
        }
        let mut first_error = None;
        let polled = self.queue.poll(|source, datagram| {
            (self.has_traffic, self.restarts) = (true, 0);
            let now = *now.get_or_insert_with(Instant::now);
            match dispatch(&mut self.peers, &mut self.common, now, source, datagram) {
                Ok(is_known) => self.unmatched += u64::from(!is_known),
                Err(Malformed(why)) => {
                    // Only the first malformed datagram is worth a warning.
                    first_error = first_error.or((self.malformed == 0).then_some((source, why)));
                    self.malformed += 1;
                }
            }
        });
        if let Some((source, why)) = first_error {
            let name = self.queue.name();
            ucs::log_warn!("{name}: dropped a datagram from queue pair {source:#x}: {why}");
        }
        polled.unwrap_or_else(|fault| {
            self.recover(fault);
            false
        })
    }

    /// Sends what is due, for as long as the queue has room.
    fn transmit(&mut self, now: Instant) {
        while self.queue.has_room()
            && let Some((key, _)) = self.peers.pop(List::Sending)
        {
            self.stage(key, now);
        }
        self.post(false);
    }

    fn stage(&mut self, key: Key, now: Instant) {
        let peer = &mut self.peers.all[key];
        while let Some(remote) = peer.send_key()
            && self.queue.has_room()
            && let Some((header, payload)) = peer.channel.poll_transmit(now, &mut self.common)
        {
            self.queue.stage(key, &peer.destination, &header.encode(remote.to_bits()), payload);
            self.has_traffic = true;
        }
        self.peers.reschedule(key, now);
    }

    fn post(&mut self, is_awaited: bool) {
        if !self.is_broken
            && let Err(fault) = self.queue.post(is_awaited)
        {
            self.recover(fault);
        }
    }

    /// Gives each peer that needs one its tick, if the time for that has come.
    fn tick(&mut self, now: Instant) {
        if self.peers.next_tick.take_if(|&mut next| next <= now).is_none() {
            return;
        }
        for _ in 0..self.peers.count(List::Timed) {
            let Some((key, peer)) = self.peers.pop(List::Timed) else { break };
            match peer.state {
                State::HangingUp(end) if end <= now => peer.state = State::Failing(hung_up()),
                State::Open | State::HangingUp(_) => {
                    if let Some(alarm) = peer.channel.handle_tick(now, &self.common) {
                        self.on_alarm(key, alarm, now);
                    }
                }
                State::Failing(_) | State::Failed(_) => {}
            }
            self.peers.reschedule(key, now);
        }
        // A tick visits every timed peer, so deadlines that lie close together share one.
        self.peers.next_tick = self.peers.next_tick.map(|next| next.max(now + TICK));
    }

    /// Waits a moment for the last datagrams to leave, and logs the counters.
    pub(crate) fn finish(&mut self) {
        let deadline = Instant::now() + MIN_RTO;
        while self.queue.is_sending() && !self.is_broken && Instant::now() < deadline {
            self.receive(&mut None);
        }
        let Counters { sent, retransmitted, acks, received, duplicates } = self.common.counters;
        let (name, malformed, unmatched) = (self.queue.name(), self.malformed, self.unmatched);
        if sent + received + malformed + unmatched > 0 {
            ucs::log_info!(
                "{name}: {sent} messages sent, {retransmitted} retransmitted, {acks} \
                 acknowledgements; {received} received, {duplicates} duplicates, {malformed} \
                 malformed, {unmatched} for no endpoint"
            );
        }
    }
}

/// Gives a datagram to its channel, and says whether there is one.
fn dispatch(
    peers: &mut Peers,
    common: &mut Common,
    now: Instant,
    source: u32,
    datagram: &[u8],
) -> Result<bool, Malformed> {
    let (name, header, payload) = Header::decode(datagram)?;
    let found = Key::from_bits(name).and_then(|key| Some((key, peers.all.get_mut(key)?)));
    let Some((key, peer)) = found.filter(|(_, peer)| peer.is_alive()) else { return Ok(false) };
    if source != peer.destination.queue_pair {
        return Err(Malformed("it names the connection of another queue pair"));
    }
    peer.channel.handle_datagram(now, header, payload, common)?;
    peers.reschedule(key, now);
    Ok(true)
}
