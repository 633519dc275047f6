//! Interfaces that sleep without a time-out, and must never miss their wake-up.

use super::*;

fn await_room(writer: &mut Side, length: usize) {
    writer.sleep_until(|writer| {
        writer.progress();
        writer.try_send(length)
    });
}

#[test]
fn a_reader_wakes_for_each_record() {
    explore(|| {
        let (writer, reader) = Side::pair(true);
        race([
            (writer, |writer| (0..2).for_each(|_| writer.send(SHORT))),
            (reader, |reader| reader.await_messages([2, 0])),
        ]);
    });
}

#[test]
fn a_reader_wakes_for_a_ring_that_is_going_idle() {
    explore(|| {
        let (mut reader, writer) = Side::pair(true);
        let _other = reader.add_peer(true);
        reader.review();
        race([
            (writer, |writer| writer.send(SHORT)),
            (reader, |reader| {
                (0..2).for_each(|_| reader.review());
                reader.await_messages([1, 0]);
            }),
        ]);
    });
}

#[test]
fn a_reader_wakes_for_each_of_its_idle_rings() {
    explore(|| {
        let (mut reader, first) = Side::pair(true);
        let second = reader.add_peer(true);
        (0..3).for_each(|_| reader.review());
        assert!(reader.interface.polled.is_empty());
        let send = |writer: &mut Side| writer.send(SHORT);
        race([(reader, |reader| reader.await_messages([1, 1])), (first, send), (second, send)]);
    });
}

#[test]
fn a_blocked_writer_wakes_for_each_return_of_space() {
    explore(|| {
        let (mut writer, mut reader) = Side::pair(true);
        while writer.try_send(QUARTER) {}
        reader.progress();
        race([
            (writer, |writer| (0..2).for_each(|_| await_room(writer, QUARTER))),
            (reader, |reader| (0..2).for_each(|_| reader.progress())),
        ]);
    });
}

#[test]
fn a_reader_returns_space_before_it_sleeps() {
    explore(|| {
        let (mut writer, mut reader) = Side::pair(true);
        while writer.try_send(QUARTER) {}
        reader.progress();
        race([
            (writer, |writer| await_room(writer, QUARTER)),
            (reader, |reader| _ = reader.interface.arm().unwrap()),
        ]);
    });
}

#[test]
fn a_failed_put_does_not_leave_both_sides_asleep() {
    explore(|| {
        let (mut writer, mut reader) = Side::pair(true);
        writer.send(QUARTER);
        reader.catch_up_with(&writer);
        race([
            (writer, |writer| {
                // The room for the notice is in the next lap, and the reader must follow.
                let refusal = || Err(ucs::error!(InvalidAddress, "outside the region"));
                writer.interface.notify_after(refusal, FIRST, 0).unwrap_err();
                await_room(writer, MAX_PAYLOAD);
            }),
            (reader, |reader| reader.await_messages([2, 0])),
        ]);
    });
}
