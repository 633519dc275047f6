//! The ring against a plain queue.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::segment::{self, Segment};

const CAPACITY: usize = 2 << 20;

struct Fixture {
    writer: Writer,
    reader: Reader,
    totals: Totals,
    _memory: Segment,
}

impl Fixture {
    fn new() -> Self {
        Self::with_laps(CAPACITY / 8)
    }

    fn with_laps(shortest: usize) -> Self {
        let size = CAPACITY + size_of::<Control>();
        let memory = Segment::map(&segment::create("test", size).unwrap(), size).unwrap();
        // SAFETY: The fixture keeps the memory.
        let ring =
            unsafe { Ring::new(memory.base().add(CAPACITY).cast(), memory.base(), CAPACITY) };
        let (writer, reader) = (Writer::new(ring, shortest), Reader::new(ring));
        Self { writer, reader, totals: Totals::default(), _memory: memory }
    }

    fn has_room(&mut self, length: usize) -> bool {
        self.writer.has_room(length) || self.writer.make_room(length, &mut self.totals)
    }

    fn write(&mut self, word: u64, payload: &[u8]) -> bool {
        let fits = self.has_room(payload.len());
        if fits {
            let fill = |room: &mut [u8]| room.copy_from_slice(payload);
            self.writer.write(Kind::Message(word as u8), word, payload.len(), fill);
        }
        fits
    }

    fn read(&mut self) -> Option<(u64, Vec<u8>)> {
        let mut quick = self.reader.clone();
        let short = quick
            .read_short::<false>()
            .or_else(|| quick.read_short::<true>())
            .map(|it| (it.id, it.word, it.payload.to_vec()));
        let record = self.reader.read().unwrap().map(|record| {
            assert_eq!(record.kind, Kind::Message(record.word as u8));
            (record.word, record.payload.to_vec())
        });
        if let Some((id, word, payload)) = short {
            assert_eq!((id, quick.position), (word as u8, self.reader.position));
            assert_eq!(record, Some((word, payload)));
        }
        self.reader.return_space();
        record
    }
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![0..64usize, 0..4096usize, 0..=MAX_PAYLOAD, Just(MAX_PAYLOAD)]
}

proptest! {
    #[test]
    fn behaves_as_a_queue(
        shortest_lap in prop_oneof![Just(128 << 10), Just(CAPACITY)],
        steps in vec((lengths(), lengths(), 0..40usize, 0..50usize), 1..60),
    ) {
        let (mut ring, mut model, mut word) = (Fixture::with_laps(shortest_lap), VecDeque::new(), 0);
        for (length, acquired, writes, reads) in steps {
            ring.writer.laps.may_be_long = acquired % 3 > 0;
            for _ in 0..writes {
                word += 1;
                let payload = vec![word as u8; length];
                // Whatever is unread must survive this.
                ring.writer.acquire_lines(acquired, writes as u32);
                if ring.write(word, &payload) {
                    model.push_back((word, payload));
                } else if model.is_empty() {
                    // The reader may still have to step over a wrap.
                    prop_assert_eq!(ring.read(), None);
                    prop_assert!(ring.has_room(length), "an empty ring refused a record");
                }
            }
            for _ in 0..reads {
                prop_assert_eq!(ring.read(), model.pop_front());
            }
        }
    }

    /// Every line of a payload holds the header that is due there some laps later.
    #[test]
    fn no_run_of_sizes_lets_a_payload_pass_for_a_header(
        runs in vec((prop_oneof![1..5u64, 1..80u64], 1..3000u64, 1..3u64, 1..1500u64), 1..12),
    ) {
        let mut ring = Fixture::new();
        for (lines, count, laps, lag) in runs {
            let mut payload = vec![0; (lines * LINE) as usize - PREFIX];
            for number in 0..count / lines + 1 {
                while !ring.has_room(payload.len()) {
                    ring.read();
                }
                for line in (LINE..lines * LINE).step_by(LINE as usize) {
                    let forged = sequence(ring.writer.position + line + laps * CAPACITY as u64);
                    let header = (u64::from(forged) << 32).to_ne_bytes();
                    payload[line as usize - PREFIX..][..8].copy_from_slice(&header);
                }
                prop_assert!(ring.write(7, &payload));
                let next = Reader { position: ring.writer.position, ..ring.reader.clone() };
                prop_assert!(next.is_empty(), "a payload passes for a header at {}", next.position);
                while number % lag == 0 && ring.read().is_some() {}
            }
        }
    }
}

#[test]
fn an_old_payload_cannot_pass_for_a_header() {
    let mut ring = Fixture::new();
    // Line 1 gets the header that will be due there on the second lap.
    let mut payload = vec![0; 4096];
    let forged = u64::from(sequence(CAPACITY as u64 + LINE)) << 32;
    payload[LINE as usize - PREFIX..][..8].copy_from_slice(&forged.to_ne_bytes());
    assert!(ring.write(0, &payload) && ring.read().is_some());

    while ring.writer.position <= CAPACITY as u64 {
        assert!(ring.write(7, b"short"));
        assert_eq!(ring.read(), Some((7, b"short".to_vec())));
    }
    assert_eq!(ring.writer.position, CAPACITY as u64 + LINE);
    assert_eq!(ring.read(), None);
}

#[test]
fn the_acquired_lines_are_those_that_the_next_records_fill() {
    for (length, count) in
        [(LINE_PAYLOAD, 50), (5 * LINE as usize - PREFIX, 7), (MOST_FETCHED_PAYLOAD, 1)]
    {
        let mut ring = Fixture::with_laps(CAPACITY);
        for word in 0..1000 {
            assert_eq!(ring.writer.acquire_lines(length, count), count);
            for index in 0..count {
                assert!(ring.has_room(length));
                let is_polled = index == 0 && length <= PAIR_PAYLOAD;
                ring.writer.write(Kind::Message(word as u8), word, length, |room| {
                    assert!(
                        is_polled
                            || room.iter().rev().step_by(LINE as usize).all(|&last| last == 0)
                    );
                    room.fill(1);
                });
            }
            (0..count).for_each(|_| assert_eq!(ring.read(), Some((word, vec![1; length]))));
        }
    }
}

#[test]
fn short_messages_stay_in_the_window_until_the_reader_lags() {
    let mut ring = Fixture::new();
    for word in 0..10_000 {
        assert!(ring.write(word, b"short") && ring.read().is_some());
        assert!(ring.writer.offset() <= WINDOW as usize);
    }
    let mut lagging = Fixture::new();
    let accepted = (0..).take_while(|&word| lagging.write(word, b"short")).count();
    assert_eq!(accepted, CAPACITY / 8 / LINE as usize);
}

#[test]
fn long_records_come_to_use_the_whole_ring_though_short_ones_lie_between() {
    let (mut ring, mut furthest) = (Fixture::new(), Vec::new());
    for word in 0..2000 {
        let payload = vec![word as u8; if word % 3 == 0 { 8 } else { MAX_PAYLOAD }];
        assert!(ring.write(word, &payload));
        assert_eq!(ring.read(), Some((word, payload)));
        furthest.push(ring.writer.offset());
    }
    assert!(furthest[..12].iter().all(|&offset| offset <= CAPACITY / 8));
    assert!(furthest.iter().any(|&offset| offset > CAPACITY - 2 * MAX_PAYLOAD));
}
