//! Whole interfaces under loom, each driven as a worker would drive it.
//!
//! A test prepares its rings on one thread, and lets only the last few steps race.

mod rings;
mod sleep;

use loom::thread;
use uct::transport::Connector;
use uct::{Event, Flags};

use super::polling::REVIEW_PERIOD;
use super::*;
use crate::ring::KIB;
use crate::sync;

const CAPACITY: usize = 128 * KIB as usize;

/// The payload of a record of one line.
const SHORT: usize = 8;

/// The payload of a record that fills a quarter of the ring, which is also its window.
const QUARTER: usize = payload_of(CAPACITY / 4);

const FIRST: EndpointId = EndpointId(0);

/// Runs `test` in each order of its threads' steps, and with each value that a load may see. Orders
/// with over three pre-emptions are left out, unless `LOOM_MAX_PREEMPTIONS` allows them.
fn explore(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 10_000;
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        sync::reset();
        test();
    });
}

type Part = fn(&mut Side);

/// Runs each side's part on a thread of its own, and gives the sides back.
fn race<const N: usize>(parts: [(Side, Part); N]) -> [Side; N] {
    let threads = parts.map(|(mut side, part)| {
        thread::spawn(move || {
            part(&mut side);
            side
        })
    });
    threads.map(|thread| thread.join().unwrap())
}

/// An interface and its counts. A message carries its number as its word and in each byte.
struct Side {
    interface: ShmInterface,
    connections: u32,
    sent: u64,
    received: [u64; 2],
}

impl Side {
    fn new(wakeup: bool) -> Self {
        let interface = ShmInterface::new(wakeup, CAPACITY).unwrap();
        Self { interface, connections: 0, sent: 0, received: [0; 2] }
    }

    fn pair(wakeup: bool) -> (Self, Self) {
        let mut first = Self::new(wakeup);
        let second = first.add_peer(wakeup);
        (first, second)
    }

    fn add_peer(&mut self, wakeup: bool) -> Self {
        let mut peer = Self::new(wakeup);
        let (offer, parcel) = self.interface.connector().offer(&[]).unwrap();
        let (theirs, answer) = peer.interface.connector().accept(&[], parcel).unwrap();
        let ours = self.interface.connector().complete(offer, answer).unwrap();
        for (side, endpoint) in [(&mut *self, ours), (&mut peer, theirs)] {
            side.interface.attach(EndpointId(side.connections), endpoint).unwrap();
            side.connections += 1;
        }
        peer
    }

    fn try_send(&mut self, length: usize) -> bool {
        let number = self.sent + 1;
        self.try_send_with(length, |room| room.fill(number as u8))
    }

    fn try_send_with(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let envelope = Envelope { word: self.sent + 1, id: 0, flags: Flags::empty() };
        let outcome = self.interface.send_packed(FIRST, envelope, length, |room| {
            fill(room);
            sync::wrote(room);
        });
        let is_sent = outcome.unwrap() == Outcome::Done;
        self.sent += u64::from(is_sent);
        is_sent
    }

    fn send(&mut self, length: usize) {
        assert!(self.try_send(length), "no room for {length} bytes");
    }

    /// Checks that what arrives is whole, in order and free of races.
    fn progress(&mut self) {
        let mut events = Events::default();
        self.interface.progress(&mut events);
        // SAFETY: The payloads are used before the next call.
        for (id, event) in (0..).map_while(|index| unsafe { events.get(index) }) {
            let Event::Message(message) = event else { panic!("{event:?}") };
            let number = &mut self.received[id.0 as usize];
            *number += 1;
            sync::read(message.payload);
            assert_eq!((message.word, message.payload.first()), (*number, Some(&(*number as u8))));
        }
    }

    /// Makes the call of `progress` that reviews which rings to poll.
    fn review(&mut self) {
        (self.interface.countdown, self.interface.due_at) = (1, REVIEW_PERIOD);
        self.progress();
    }

    /// Takes all that has been sent, and gives its space back.
    fn catch_up_with(&mut self, writer: &Self) {
        (0..6).for_each(|_| self.progress());
        assert_eq!(self.received[0], writer.sent);
    }

    /// Sleeps whenever it may. A lost wake-up is a deadlock, which loom reports.
    fn sleep_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) {
            if self.interface.arm().unwrap() {
                self.interface.shared.doorbell.socket.0.wait();
            }
        }
    }

    fn await_messages(&mut self, counts: [u64; 2]) {
        self.sleep_until(|side| {
            side.progress();
            side.received == counts
        });
    }
}

/// The payload of a record of this many bytes.
const fn payload_of(record: usize) -> usize {
    record - 16
}
