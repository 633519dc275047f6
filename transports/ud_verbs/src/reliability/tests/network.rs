//! The network of the tests, which also checks what the channels do.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::reliability::*;

pub(super) const TICK: Duration = Duration::from_millis(2);

/// The first three fields are the probabilities that a datagram is lost, duplicated and delayed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Faults {
    pub loss: f64,
    pub repeats: f64,
    pub delays: f64,
    pub longest_delay: Duration,
}

pub(super) struct Network {
    pub now: Instant,
    pub sides: [Side; 2],
    pub latency: Duration,
    pub longest_datagram: usize,
    start: Instant,
    next_tick: Instant,
    faults: Faults,
    random: TestRng,
    /// The receiver of each datagram, by time of arrival and then in order of departure.
    wire: BTreeMap<(Instant, usize), (usize, Vec<u8>)>,
    departures: usize,
}

pub(super) struct Side {
    pub channel: Channel,
    pub common: Common,
    pub sent: usize,
    /// How many messages had been sent before each flush that is not complete.
    pub flushes: VecDeque<usize>,
    pub alarms: Vec<(Duration, Alarm)>,
    /// This many of the side's next datagrams are lost.
    pub losses_to_come: usize,
    delivered: usize,
    stopped_until: Instant,
}

pub(super) fn message(place: usize) -> Message {
    let payload = (0..=place % 23).map(|index| (place + index) as u8).collect();
    Message { id: place as u8, word: !(place as u64), payload }
}

impl Network {
    pub(super) fn new(seed: u64, faults: Faults) -> Self {
        let now = Instant::now();
        Self {
            now,
            sides: [Side::new(now), Side::new(now)],
            latency: Duration::from_micros(5),
            longest_datagram: usize::MAX,
            start: now,
            next_tick: now + TICK,
            faults,
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            wire: BTreeMap::new(),
            departures: 0,
        }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.now - self.start
    }

    /// Sends up to `count` messages, and says how many there was room for.
    pub(super) fn send(&mut self, from: usize, count: usize) -> usize {
        let side = &mut self.sides[from];
        let before = side.sent;
        while side.sent < before + count && side.channel.has_room() {
            side.channel.send(message(side.sent), &mut side.common);
            side.sent += 1;
        }
        let sent = side.sent;
        assert!(sent <= self.sides[1 - from].delivered + CREDIT, "the credit is overdrawn");
        self.transmit(from);
        sent - before
    }

    pub(super) fn flush(&mut self, from: usize) {
        let side = &mut self.sides[from];
        if side.channel.is_flushed() {
            let sent = side.sent;
            return self.assert_holds(1 - from, sent);
        }
        side.channel.flush();
        side.flushes.push_back(side.sent);
        self.transmit(from);
    }

    /// The worker takes up to `count` messages.
    pub(super) fn deliver(&mut self, to: usize, count: usize) {
        let side = &mut self.sides[to];
        for _ in 0..count {
            let Some(arrival) = side.channel.poll_message(&mut side.common) else { break };
            assert_eq!(arrival, message(side.delivered));
            side.delivered += 1;
            side.common.free_lists.recycle(arrival);
        }
        self.transmit(to);
    }

    /// Stops a side for `time`: it gets no tick, and what is sent to it is lost.
    pub(super) fn stop(&mut self, side: usize, time: Duration) {
        self.sides[side].stopped_until = self.now + time;
    }

    pub(super) fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            let arrival = self.wire.first_key_value().map(|(&(when, _), _)| when);
            self.now = arrival.unwrap_or(end).min(self.next_tick).min(end);
            if arrival == Some(self.now) {
                let (_, (to, datagram)) = self.wire.pop_first().unwrap();
                self.arrive(to, &datagram);
            } else if self.next_tick == self.now {
                self.next_tick += TICK;
                (0..2).for_each(|side| self.tick(side));
            } else {
                return;
            }
        }
    }

    /// Sends `count` messages from the first side to a worker that keeps up.
    pub(super) fn stream(&mut self, count: usize) {
        let (mut left, deadline) = (count, self.now + Duration::from_secs(3600));
        while left > 0 {
            assert!(self.now < deadline, "the stream is stuck");
            left -= self.send(0, left);
            self.wait(self.latency);
            self.deliver(1, CREDIT);
        }
        self.settle();
    }

    /// Runs until both sides are at rest, and checks that nothing is left over.
    pub(super) fn settle(&mut self) {
        let deadline = self.now + Duration::from_secs(3600);
        while !self.wire.is_empty() || !self.sides.iter().all(Side::is_at_rest) {
            assert!(self.now < deadline, "they do not come to rest");
            (0..2).for_each(|side| self.deliver(side, CREDIT));
            self.wait(TICK);
        }
        for (side, peer) in self.sides.iter().zip(self.sides.iter().rev()) {
            assert_eq!(side.sent, peer.delivered);
            assert!(side.flushes.is_empty() && side.channel.has_room());
            assert_eq!(side.alarms, []);
        }
    }

    fn arrive(&mut self, to: usize, datagram: &[u8]) {
        let side = &mut self.sides[to];
        if self.now < side.stopped_until {
            return;
        }
        side.receive(self.now, datagram).expect("a correct peer sent it");
        let flushed = side.channel.poll_flushed() as usize;
        let covered = side.flushes.drain(..flushed).next_back();
        if let Some(count) = covered {
            self.assert_holds(1 - to, count);
        }
        self.transmit(to);
    }

    fn tick(&mut self, index: usize) {
        let (elapsed, side) = (self.elapsed(), &mut self.sides[index]);
        if self.now >= side.stopped_until {
            let alarm = side.channel.handle_tick(self.now, &side.common);
            side.alarms.extend(alarm.map(|alarm| (elapsed, alarm)));
            self.transmit(index);
        }
    }

    fn transmit(&mut self, from: usize) {
        let side = &mut self.sides[from];
        while let Some((header, payload)) = side.channel.poll_transmit(self.now, &mut side.common) {
            let datagram = [&header.encode(1), payload].concat();
            if side.losses_to_come > 0 || datagram.len() > self.longest_datagram {
                side.losses_to_come = side.losses_to_come.saturating_sub(1);
                continue;
            }
            let Faults { loss, repeats, delays, longest_delay } = self.faults;
            let mut chance = || f64::from(self.random.next_u32()) / (f64::from(u32::MAX) + 1.0);
            for _ in 0..usize::from(chance() >= loss) + usize::from(chance() < repeats) {
                let delay = longest_delay.mul_f64(if chance() < delays { chance() } else { 0.0 });
                self.departures += 1;
                let place = (self.now + self.latency + delay, self.departures);
                self.wire.insert(place, (1 - from, datagram.clone()));
            }
        }
        assert!(!side.channel.can_transmit());
    }

    /// The first `count` messages must be at `side`, ready for its worker.
    fn assert_holds(&self, side: usize, count: usize) {
        let side = &self.sides[side];
        assert!(side.delivered + side.channel.receiver.ready() >= count, "a flush ended early");
    }
}

impl Side {
    fn new(now: Instant) -> Self {
        let (free_lists, counters) = Default::default();
        let min_rto = Duration::from_millis(10);
        Self {
            channel: Channel::default(),
            common: Common { min_rto, timeout: Duration::MAX, free_lists, counters },
            sent: 0,
            flushes: VecDeque::new(),
            alarms: Vec::new(),
            losses_to_come: 0,
            delivered: 0,
            stopped_until: now,
        }
    }

    pub(super) fn receive(&mut self, now: Instant, datagram: &[u8]) -> Result<(), Malformed> {
        let (_, header, payload) = Header::decode(datagram)?;
        self.channel.handle_datagram(now, header, payload, &mut self.common)
    }

    fn is_at_rest(&self) -> bool {
        let channel = &self.channel;
        channel.deadline().is_none() && !channel.owes_ack() && !channel.has_events()
    }
}
