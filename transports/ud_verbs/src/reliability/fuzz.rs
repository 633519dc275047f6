//! Fuzzing of two channels, whose datagrams are lost, repeated, reordered and altered.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucx_fuzzing::Input;

use super::header::Body;
use super::{CREDIT, Channel, Common, Header, MAX_UNACKED, Message};

struct Side {
    channel: Channel,
    common: Common,
    /// The datagrams on their way to this side.
    wire: VecDeque<Vec<u8>>,
    sent: u64,
    delivered: u64,
    flushes: u64,
}

/// The body of the target `ud_datagrams`.
pub fn fuzz_datagrams(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let (mut sides, mut now, mut is_honest) = ([Side::new(), Side::new()], Instant::now(), true);
    while !input.is_empty() {
        let index = input.below(2);
        let [side, peer] = sides.get_disjoint_mut([index, 1 - index]).unwrap();
        let times = input.pick(&[1, 1, 4, 70]);
        match input.below(16) {
            0..3 => (0..times).for_each(|_| side.send()),
            3..8 => {
                for datagram in side.wire.drain(..times.min(side.wire.len())).collect::<Vec<_>>() {
                    assert!(side.receive(now, &datagram) || !is_honest);
                }
            }
            8 => (0..times).for_each(|_| side.deliver(is_honest)),
            9 => drop(side.wire.drain(..times.min(side.wire.len()))),
            10 => side.wire.extend(side.wire.front().cloned()),
            11 => side.wire.rotate_left(times.min(side.wire.len())),
            12 if !side.channel.is_flushed() => {
                side.channel.flush();
                side.flushes += 1;
            }
            12 | 13 => {
                now += Duration::from_millis(input.pick(&[1, 10, 1000, 30_000]));
                side.channel.handle_tick(now, &side.common);
            }
            _ => {
                peer.channel.force_ack();
                peer.transmit(now, &mut side.wire);
                is_honest = false;
                let forged = forge(side.wire.back().unwrap(), &mut input);
                side.receive(now, &forged);
            }
        }
        side.transmit(now, &mut peer.wire);
        assert!(side.channel.receiver.ready() <= CREDIT);
        side.flushes = side.flushes.checked_sub(side.channel.poll_flushed()).unwrap();
        assert!(side.flushes == 0 || !side.channel.is_flushed());
    }
}

fn forge(datagram: &[u8], input: &mut Input<'_>) -> Vec<u8> {
    if input.one_in(4) {
        return input.mutate(datagram);
    }
    let (channel, Header { expected, .. }, _) = Header::decode(datagram).unwrap();
    let mut near = |place| place + input.number() as usize;
    let (sequence, expected) = (near(super::header::Sequence::FIRST), near(expected));
    let body = match input.one_in(2) {
        true => Body::Message { sequence, id: 0, word: 0 },
        false => Body::Ack { sack: input.number() },
    };
    let (credit, wants_ack) = (input.number() as u16, input.one_in(2));
    Header { expected, credit, wants_ack, body }.encode(channel).to_vec()
}

impl Side {
    fn new() -> Self {
        let (free_lists, counters) = Default::default();
        let (min_rto, timeout) = (Duration::from_millis(10), Duration::from_secs(60));
        let common = Common { min_rto, timeout, free_lists, counters };
        let (channel, wire) = (Channel::default(), VecDeque::new());
        Self { channel, common, wire, sent: 0, delivered: 0, flushes: 0 }
    }

    fn send(&mut self) {
        if self.channel.has_room() {
            self.channel.send(message(self.sent), &mut self.common);
            self.sent += 1;
        }
    }

    fn deliver(&mut self, is_honest: bool) {
        if let Some(arrival) = self.channel.poll_message(&mut self.common) {
            assert!(arrival == message(self.delivered) || !is_honest);
            self.delivered += 1;
            self.common.free_lists.recycle(arrival);
        }
    }

    /// Handles a datagram, and says whether it was well-formed.
    fn receive(&mut self, now: Instant, datagram: &[u8]) -> bool {
        let Ok((name, header, payload)) = Header::decode(datagram) else { return false };
        assert_eq!(Header::decode(&header.encode(name)), Ok((name, header, &[][..])));
        let outside = |it: &Channel| (it.deadline(), it.can_transmit(), it.receiver.ready());
        let before = (outside(&self.channel), self.common.counters);
        let outcome = self.channel.handle_datagram(now, header, payload, &mut self.common);
        assert!(outcome.is_ok() || (outside(&self.channel), self.common.counters) == before);
        outcome.is_ok()
    }

    fn transmit(&mut self, now: Instant, wire: &mut VecDeque<Vec<u8>>) {
        let before = wire.len();
        while let Some((header, payload)) = self.channel.poll_transmit(now, &mut self.common) {
            wire.push_back([&header.encode(1), payload].concat());
            assert!(wire.len() - before <= MAX_UNACKED + 1, "it floods the network");
        }
        assert!(!self.channel.can_transmit());
        assert!(self.channel.is_flushed() || self.channel.deadline().is_some(), "it is stuck");
    }
}

fn message(place: u64) -> Message {
    Message { id: place as u8, word: place, payload: vec![place as u8; place as usize % 5] }
}

#[test]
fn no_datagram_breaks_a_channel() {
    ucx_fuzzing::check(1500, 800, fuzz_datagrams);
}
