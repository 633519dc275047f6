//! Two channels joined by a network that misbehaves, on a virtual clock.

mod network;

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use self::network::{Faults, Network, TICK, message};
use super::header::{Body, Sequence};
use super::*;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
enum Step {
    Send { side: usize, count: usize },
    Flush { side: usize },
    Deliver { side: usize, count: usize },
    Stop { side: usize, milliseconds: u64 },
    Wait { microseconds: u64 },
}

fn step() -> impl Strategy<Value = Step> {
    let side = || 0..2usize;
    prop_oneof![
        6 => (side(), 1..100usize).prop_map(|(side, count)| Step::Send { side, count }),
        2 => side().prop_map(|side| Step::Flush { side }),
        3 => (side(), 1..300usize).prop_map(|(side, count)| Step::Deliver { side, count }),
        1 => (side(), 1..200u64).prop_map(|(side, milliseconds)| Step::Stop { side, milliseconds }),
        8 => (0..30_000u64).prop_map(|microseconds| Step::Wait { microseconds }),
    ]
}

fn faults() -> impl Strategy<Value = Faults> {
    (0.0..0.3, 0.0..0.3, 0.0..0.5, 1..50_000u64).prop_map(|(loss, repeats, delays, longest)| {
        Faults { loss, repeats, delays, longest_delay: Duration::from_micros(longest) }
    })
}

proptest! {
    /// The network checks each message, each flush and each limit as it goes.
    #[test]
    fn everything_arrives_once_and_in_order(
        seed: u64,
        faults in faults(),
        steps in vec(step(), 1..150),
    ) {
        let mut network = Network::new(seed, faults);
        for step in steps {
            match step {
                Step::Send { side, count } => _ = network.send(side, count),
                Step::Flush { side } => network.flush(side),
                Step::Deliver { side, count } => network.deliver(side, count),
                Step::Stop { side, milliseconds } => {
                    network.stop(side, Duration::from_millis(milliseconds));
                }
                Step::Wait { microseconds } => network.wait(Duration::from_micros(microseconds)),
            }
        }
        network.settle();
    }

    #[test]
    fn headers_survive(channel: u64, word: u64, ahead: u32, credit: u16, flags: [bool; 2]) {
        let sequence = Sequence::FIRST + ahead as usize;
        let (body, payload): (_, &[u8]) = match flags[0] {
            true => (Body::Message { sequence, id: word as u8 ^ 1, word }, b"payload"),
            false => (Body::Ack { sack: word }, b""),
        };
        let header = Header { expected: sequence + 7, credit, wants_ack: flags[1], body };
        let datagram = [&header.encode(channel), payload].concat();
        prop_assert_eq!(Header::decode(&datagram), Ok((channel, header, payload)));
    }

    /// Random headers may pass for the peer's and ruin the order, but must not cause a panic.
    #[test]
    fn any_header_is_taken_or_refused(
        headers in vec((0..400usize, 0..400usize, 0..300u16, any::<u64>()), 1..200),
    ) {
        let mut network = Network::new(0, Faults::default());
        let (now, side) = (network.now, &mut network.sides[0]);
        for (expected, sequence, credit, word) in headers {
            while side.channel.has_room() {
                side.channel.send(message(0), &mut side.common);
            }
            while side.channel.poll_transmit(now, &mut side.common).is_some() {}
            let body = match word % 2 {
                0 => Body::Ack { sack: word >> (sequence % 64) },
                _ => Body::Message { sequence: Sequence::FIRST + sequence, id: 0, word },
            };
            let expected = Sequence::FIRST + expected;
            let header = Header { expected, credit, wants_ack: false, body };
            let before = format!("{:?}", side.channel);
            if side.channel.handle_datagram(now, header, &[], &mut side.common).is_err() {
                prop_assert_eq!(format!("{:?}", side.channel), before);
            }
        }
    }
}

#[test]
fn each_malformation_is_named() {
    let first = Sequence::FIRST;
    let ack = |arrived, sack, credit| {
        let body = Body::Ack { sack };
        Header { expected: first + arrived, credit, wants_ack: false, body }.encode(1).to_vec()
    };
    let body = Body::Message { sequence: first + MAX_UNACKED, id: 0, word: 0 };
    let too_early = Header { expected: first, credit: 0, wants_ack: false, body };
    let cases = [
        (ack(0, 0, 0)[..Header::SIZE - 1].to_vec(), "shorter than a header"),
        ([ack(0, 0, 0), vec![0]].concat(), "a report with a payload"),
        (vec![0xff; Header::SIZE], "no known kind"),
        (ack(3, 0, 0), "was not sent"),
        (ack(1, 0b10, 0), "was not sent"),
        (ack(0, 0b1, 0), "both missing and present"),
        (ack(0, 0, CREDIT as u16 + 1), "more credit"),
        (too_early.encode(1).to_vec(), "beyond the window"),
    ];
    let mut network = Network::new(0, Faults::default());
    network.send(0, 2);
    for (datagram, phrase) in cases {
        let Malformed(reason) = network.sides[0].receive(network.now, &datagram).unwrap_err();
        assert!(reason.contains(phrase), "{reason}, not {phrase}");
    }
    network.settle();
}

#[test]
fn a_clean_stream_needs_no_repeat_and_few_acks() {
    let mut network = Network::new(0, Faults::default());
    network.stream(10_000);
    assert_eq!(network.sides[0].common.counters.retransmitted, 0);
    assert!(network.sides[1].common.counters.acks < 10_000 / 10);
    assert_eq!(network.sides[0].channel.sender.window(), MAX_UNACKED);
}

#[test]
fn the_acks_of_a_ping_pong_ride_on_its_messages() {
    let mut network = Network::new(0, Faults::default());
    for side in (0..2).cycle().take(2000) {
        assert_eq!(network.send(side, 1), 1);
        network.wait(network.latency);
        network.deliver(1 - side, 1);
    }
    let ticks = network.elapsed().div_duration_f64(TICK) as u64;
    assert!(network.sides.iter().all(|side| side.common.counters.acks <= ticks));
}

#[test]
fn one_loss_is_repaired_without_a_timeout_and_halves_the_window() {
    let mut network = Network::new(0, Faults::default());
    network.stream(1000);
    network.sides[0].losses_to_come = 1;
    assert_eq!(network.send(0, MAX_UNACKED), MAX_UNACKED);
    network.wait(4 * network.latency);
    let sender = &network.sides[0];
    assert!(sender.channel.is_flushed());
    assert_eq!(sender.common.counters.retransmitted, 1);
    assert_eq!(sender.channel.sender.window(), MAX_UNACKED / 2);

    network.stream(5000);
    assert_eq!(network.sides[0].channel.sender.window(), MAX_UNACKED);
}

#[test]
fn repeats_are_in_proportion_to_the_loss() {
    let mut network = Network::new(1, Faults { loss: 0.05, ..Faults::default() });
    network.stream(20_000);
    let repeats = network.sides[0].common.counters.retransmitted;
    assert!((800..1600).contains(&repeats), "{repeats} repeats");
}

#[test]
fn a_slow_path_is_learnt() {
    let mut network = Network::new(0, Faults::default());
    network.latency = Duration::from_millis(40);
    network.stream(200);
    let while_learning = network.sides[0].common.counters.retransmitted;
    network.stream(2000);
    assert_eq!(network.sides[0].common.counters.retransmitted, while_learning);
}

#[test]
fn a_flush_does_not_wait_for_a_delayed_ack() {
    let mut network = Network::new(0, Faults::default());
    network.send(0, 1);
    network.flush(0);
    network.wait(2 * network.latency);
    assert!(network.sides[0].flushes.is_empty());
}

#[test]
fn a_worker_that_takes_nothing_holds_the_sender_back_for_ever() {
    let mut network = Network::new(0, Faults::default());
    network.sides[0].common.timeout = 5 * SECOND;
    for _ in 0..100 {
        network.send(0, CREDIT);
        network.wait(SECOND);
    }
    assert_eq!(network.sides[0].sent, CREDIT);
    assert_eq!(network.sides[0].alarms, []);

    // The ACK that grants new credit is lost, and a probe brings another.
    network.sides[1].losses_to_come = 1;
    network.deliver(1, CREDIT);
    network.wait(RetransmitTimeout::LONGEST + TICK);
    assert!(network.sides[0].channel.has_room());
    network.settle();
}

#[test]
fn a_stopped_peer_is_probed_slowly_and_survives() {
    let mut network = Network::new(0, Faults::default());
    network.stop(1, 600 * SECOND);
    network.send(0, 10);
    network.wait(599 * SECOND);
    let sender = &mut network.sides[0];
    assert_eq!(
        sender.alarms.drain(..).map(|(_, alarm)| alarm).collect::<Vec<_>>(),
        [Alarm::LongSilence]
    );
    assert!((590..610).contains(&sender.common.counters.retransmitted));
    network.settle();
}

#[test]
fn each_silence_is_counted_from_one_however_late_the_host_looks() {
    let mut network = Network::new(0, Faults::default());
    for _ in 0..2 {
        network.stop(1, 60 * SECOND);
        network.send(0, 1);
        network.wait(30 * SECOND);
        for number in 1..10 {
            let channel = &mut network.sides[0].channel;
            assert_eq!([channel.poll_silence(), channel.poll_silence()], [Some(number), None]);
            network.wait(2 * SECOND);
        }
        network.sides[0].alarms.clear();
        network.settle();
        assert_eq!(network.sides[0].channel.poll_silence(), None);
    }
}

#[test]
fn the_timeout_runs_from_the_oldest_message() {
    let mut network = Network::new(0, Faults { loss: 1.0, ..Faults::default() });
    network.sides[0].common.timeout = 5 * SECOND;
    for _ in 0..MAX_UNACKED {
        assert_eq!(network.send(0, 1), 1);
        network.wait(SECOND / 10);
    }
    let (when, alarm) = network.sides[0].alarms[0];
    assert_eq!(alarm, Alarm::TimedOut);
    assert!((5 * SECOND..6 * SECOND).contains(&when), "after {when:?}");
}

#[test]
fn our_own_stop_is_not_the_peers_silence() {
    let mut network = Network::new(0, Faults::default());
    network.sides[0].common.timeout = 5 * SECOND;
    network.sides[0].losses_to_come = 1;
    network.send(0, 1);
    network.stop(0, 60 * SECOND);
    network.settle();
}

#[test]
fn a_path_that_passes_only_small_datagrams_is_broken() {
    let mut network = Network::new(0, Faults::default());
    network.longest_datagram = Header::SIZE;
    network.send(0, 10);
    network.wait(30 * SECOND);
    let (when, alarm) = network.sides[0].alarms[0];
    assert_eq!(alarm, Alarm::Unacknowledged);
    assert!(when > 20 * SECOND, "after {when:?}");
}
