//! Fuzzing of the ring: both ends at work, and a peer that corrupts the ring between their steps.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::collections::VecDeque;

use ucx_fuzzing::Input;

use super::*;

const CAPACITY: usize = crate::laps::capacity(SHORTEST_LAP);
const SHORTEST_LAP: usize = 128 << 10;

/// The records are on the heap, where AddressSanitizer sees any access outside them.
type Records = Vec<Padded<[u8; 128]>>;

struct Ends {
    writer: Writer,
    reader: Reader,
    totals: Totals,
    /// The kind, word and length of each record under way, until the first corruption.
    unread: Option<VecDeque<(Kind, u64, usize)>>,
}

/// The body of the target `shm_ring`.
pub fn fuzz_ring(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let control = Box::<Control>::default();
    let mut records: Records = (0..CAPACITY / 128).map(|_| Padded([0; 128])).collect();
    // SAFETY: Both are aligned, and outlive the ends.
    let ring = unsafe { Ring::new(&*control, records.as_mut_ptr().cast(), CAPACITY) };
    let (mut writer, mut reader) =
        (Writer::new(ring, input.pick(&[SHORTEST_LAP, CAPACITY])), Reader::new(ring));
    // The sequence numbers wrap after 2^32 lines.
    let start = input.pick(&[0, (LINE << 32) - CAPACITY as u64]);
    (writer.position, reader.position, reader.returned) = (start, start, start);
    writer.history.lap = start;
    control.returned.0.store(start, Ordering::Relaxed);

    let mut ends =
        Ends { writer, reader, totals: Totals::default(), unread: Some(VecDeque::new()) };
    while !input.is_empty() {
        let times = input.pick(&[1, 1, 3, 40]);
        match input.below(8) {
            0..3 => {
                let kind = if input.one_in(8) { Kind::Notice } else { Kind::Message(input.byte()) };
                let limit = input.pick(&[49, 256, 4096, MAX_PAYLOAD + 1]);
                let (word, length) = (input.number(), limit - 1 - input.below(limit));
                (0..times).for_each(|_| ends.write(kind, word, length));
            }
            3..6 => (0..times).for_each(|_| ends.read()),
            6 if input.one_in(2) => ends.writer.forget_room(),
            6 => drop(ends.writer.acquire_lines(input.below(MOST_FETCHED_PAYLOAD + 1), times)),
            _ => ends.scribble(&mut input),
        }
    }
}

impl Ends {
    fn write(&mut self, kind: Kind, word: u64, length: usize) {
        let ring = self.writer.ring;
        if self.writer.has_room(length) || self.writer.make_room(length, &mut self.totals) {
            self.writer.write(kind, word, length, |room| {
                assert_inside(ring, room);
                room.fill(word as u8);
            });
            self.writer.prefetch_ahead(length);
            self.unread.iter_mut().for_each(|unread| unread.push_back((kind, word, length)));
        }
    }

    fn read(&mut self) {
        let (ring, before, mut quick) =
            (self.reader.ring, self.reader.position, self.reader.clone());
        // SAFETY: The memory outlives the ends.
        assert_eq!(unsafe { self.reader.poll_slot().has_record() }, !self.reader.is_empty());
        let short = quick.read_short::<false>().or_else(|| quick.read_short::<true>());
        let record = self.reader.read();
        if let Some(Message { id, word, payload, .. }) = short {
            assert_eq!(record, Ok(Some(Record { kind: Kind::Message(id), word, payload })));
        }
        if let Ok(Some(record)) = &record {
            assert_inside(ring, record.payload);
            record.prefetch();
        }
        if let Some(unread) = &mut self.unread {
            let record = record.expect("nobody has scribbled");
            let read = record.as_ref().map(|it| (it.kind, it.word, it.payload.len()));
            assert_eq!(read, unread.pop_front());
            assert!(record.is_none_or(|it| it.payload == vec![it.word as u8; it.payload.len()]));
        }
        assert!(self.reader.position - before <= 2 * CAPACITY as u64);
        self.reader.return_space();
    }

    fn scribble(&mut self, input: &mut Input<'_>) {
        self.unread = None;
        let ring = self.reader.ring;
        let near = input.pick(&[self.reader.position, self.writer.position]);
        let near = input.pick(&[near, near, ring.end_of_lap(near), ring.end_of_lap(near) - LINE]);
        let position = near + LINE * input.pick(&[0, 0, 0, 1, 2, 64]);
        let (header, returned) = (&ring.prefix(position)[0], &ring.control().returned.0);
        let (word, value) = match input.below(6) {
            0 => (returned, input.number()),
            1 => (returned, position.wrapping_add(input.number())),
            2 => (header, input.number()),
            _ => {
                let kind = input.pick(&[0, 0xff, NOTICE, WRAP, WRAP | NOTICE, NOTICE + 1]);
                let to_end = ring.end_of_lap(position) - position;
                let near = input.pick(&[0, 48, MAX_PAYLOAD as u64, to_end - PREFIX as u64]);
                let description = (near.wrapping_add(input.number()) << KIND_BITS | kind) as u32;
                (header, u64::from(sequence(position)) << 32 | u64::from(description))
            }
        };
        word.store(value, Ordering::Relaxed);
    }
}

fn assert_inside(ring: Ring, payload: &[u8]) {
    let offset = payload.as_ptr().addr() - ring.records.addr();
    assert!(payload.len() <= MAX_PAYLOAD && offset + payload.len() <= CAPACITY);
}

#[test]
fn no_scribble_leads_either_end_outside() {
    ucx_fuzzing::check(1000, 600, fuzz_ring);
}
