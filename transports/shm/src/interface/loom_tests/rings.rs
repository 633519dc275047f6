//! Interfaces that only poll. They use no fence, so the ring's own orderings must suffice.

use super::*;

fn poll_thrice(reader: &mut Side) {
    (0..3).for_each(|_| reader.progress());
}

#[test]
fn a_record_is_whole_when_it_is_seen() {
    explore(|| {
        let (writer, reader) = Side::pair(false);
        let [writer, mut reader] = race([
            (writer, |writer| [SHORT, 100].into_iter().for_each(|length| writer.send(length))),
            (reader, poll_thrice),
        ]);
        reader.catch_up_with(&writer);
    });
}

#[test]
fn space_is_reused_only_after_its_loan_has_ended() {
    explore(|| {
        let (mut writer, reader) = Side::pair(false);
        while writer.try_send(QUARTER) {}
        let [mut writer, mut reader] = race([
            (writer, |writer| (0..2).for_each(|_| _ = writer.try_send(QUARTER))),
            (reader, poll_thrice),
        ]);
        reader.catch_up_with(&writer);
        writer.send(QUARTER);
    });
}

#[test]
fn a_record_that_would_cross_the_end_starts_a_new_lap() {
    explore(|| {
        let (mut writer, reader) = Side::pair(false);
        (0..3).for_each(|_| writer.send(MAX_PAYLOAD));
        let [mut writer, mut reader] =
            race([(writer, |writer| _ = writer.try_send(MAX_PAYLOAD)), (reader, poll_thrice)]);
        reader.catch_up_with(&writer);
        writer.send(MAX_PAYLOAD);
        reader.catch_up_with(&writer);
    });
}

#[test]
fn a_full_ring_does_not_wrap_over_an_unread_header() {
    explore(|| {
        let (mut writer, mut reader) = Side::pair(false);
        (0..3).for_each(|_| writer.send(QUARTER));
        reader.catch_up_with(&writer);
        while writer.try_send(QUARTER) {}
        let [writer, mut reader] =
            race([(writer, |writer| _ = writer.try_send(MAX_PAYLOAD)), (reader, poll_thrice)]);
        reader.catch_up_with(&writer);
    });
}

#[test]
fn a_short_record_skips_the_rest_of_the_lap() {
    explore(|| {
        let (mut writer, reader) = Side::pair(false);
        writer.send(QUARTER);
        let [writer, mut reader] = race([
            (writer, |writer| (0..2).for_each(|_| writer.send(SHORT))),
            (reader, poll_thrice),
        ]);
        reader.catch_up_with(&writer);
    });
}

#[test]
fn an_old_payload_never_passes_for_a_header() {
    explore(|| {
        let (mut writer, mut reader) = Side::pair(false);
        // Line 1 gets the sequence number that will be due there on the second lap.
        let forged = (CAPACITY as u64 / 64 + 2) << 32;
        assert!(writer.try_send_with(QUARTER, |room| {
            room.fill(1);
            room[payload_of(64)..][..8].copy_from_slice(&forged.to_ne_bytes());
        }));
        reader.catch_up_with(&writer);
        let [writer, mut reader] =
            race([(writer, |writer| writer.send(SHORT)), (reader, poll_thrice)]);
        reader.catch_up_with(&writer);
    });
}

#[test]
fn every_rung_bell_is_seen() {
    explore(|| {
        let (mut reader, first) = Side::pair(false);
        let second = reader.add_peer(false);
        (0..3).for_each(|_| reader.review());
        assert!(reader.interface.polled.is_empty());
        let send = |writer: &mut Side| writer.send(SHORT);
        let [mut reader, _first, _second] =
            race([(reader, Side::progress), (first, send), (second, send)]);
        reader.progress();
        assert_eq!(reader.received, [1, 1]);
    });
}

#[test]
fn the_sweep_finds_a_record_that_came_as_its_ring_went_idle() {
    explore(|| {
        let (mut reader, writer) = Side::pair(false);
        let _other = reader.add_peer(false);
        reader.review();
        let [mut reader, _writer] = race([
            (reader, |reader| (0..2).for_each(|_| reader.review())),
            (writer, |writer| writer.send(SHORT)),
        ]);
        (0..2).for_each(|_| reader.review());
        assert_eq!(reader.received, [1, 0]);
    });
}
