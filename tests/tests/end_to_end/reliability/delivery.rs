//! What a flush promises, and that flow control lets a correct program finish.

use std::time::{Duration, Instant};

use ucp::{Access, Error, Pack, Packed, Status, Unpack};
use ucx_tests::*;

on_every_transport!(
    unpack_gets_the_pieces_that_pack_made,
    a_flush_covers_a_matched_send_and_no_other,
    a_later_message_passes_those_that_wait_for_room,
    a_message_passes_a_paused_stream,
);
on_transports!(
    [shm, shm_and_cma, tcp, encrypted],
    a_flush_reports_a_get_that_nobody_looked_at,
    a_peer_within_its_share_is_not_throttled,
    a_receiver_that_only_tries_gets_what_was_kept_back,
    stream_sends_fail_once_nobody_reads,
    a_sender_may_exit_after_a_flush,
);

const SMALL_LIMIT: [(&str, &str); 2] = [("MAX_UNEXPECTED", "1M"), ("LOG_LEVEL", "error")];

/// Bytes that are packed and unpacked only in whole elements.
struct Elements {
    bytes: Vec<u8>,
    width: usize,
}

impl Pack for Elements {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        room.copy_from_slice(&self.bytes[offset..][..room.len()]);
    }

    fn pack_some(&mut self, offset: usize, room: &mut [u8]) -> usize {
        let count = room.len() / self.width * self.width;
        self.pack(offset, &mut room[..count]);
        count
    }
}

impl Unpack for Elements {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        assert_eq!([offset % self.width, bytes.len() % self.width], [0, 0]);
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn unpack_gets_the_pieces_that_pack_made(setup: Setup) {
    let pair = Pair::new(setup);
    let elements = |bytes, width| Packed::new(Elements { bytes, width });
    for (width, count) in
        [12, 16, 100].into_iter().flat_map(|it| [(it, 7), (it, 3000), (it, 100_000)])
    {
        for is_expected in [true, false] {
            let post = || pair.b().tag_receive(elements(vec![0; width * count], width), 1);
            let early = is_expected.then(post);
            let send = pair.endpoint.tag_send(elements(pattern(1, width * count), width), 1);
            pair.until(|| is_expected || pair.b().tag_probe(1).unwrap().is_some());
            let received = pair.finish(early.unwrap_or_else(post)).unwrap();
            assert_pattern(&received.buffer.into_inner().bytes, 1);
            pair.finish(send).unwrap();
        }
    }
    // A plain buffer has no pieces of its own, and is never cut inside an aligned word.
    let receive = pair.b().tag_receive(elements(vec![0; 8 << 20], 16), 1);
    drop(pair.endpoint.tag_send(pattern(2, 8 << 20), 1));
    assert_pattern(&pair.finish(receive).unwrap().buffer.into_inner().bytes, 2);
}

fn a_flush_covers_a_matched_send_and_no_other(setup: Setup) {
    const SIZE: usize = 16 << 20;
    let pair = Pair::with(setup, &[("RNDV_SCHEME", "am")]);
    let mut unmatched = pair.endpoint.tag_send(pattern(1, SIZE), 1);
    let mut matched = pair.endpoint.tag_send(pattern(2, SIZE), 2);
    pair.finish(pair.endpoint.flush()).unwrap();
    assert!(!unmatched.test() && !matched.test());

    let receive = pair.b().tag_receive(vec![0; SIZE], 2);
    let is_moving =
        || pair.a.pending().unwrap().iter().any(|it| it.operation.starts_with("matched send"));
    pair.until(|| is_moving() || matched.test());
    pair.finish(pair.endpoint.flush()).unwrap();
    assert!(matched.test() && !unmatched.test());
    assert_pattern(&pair.finish(receive).unwrap().buffer, 2);
}

/// The pattern of many `MPI_Isend`, a barrier, and then the receives.
fn a_later_message_passes_those_that_wait_for_room(setup: Setup) {
    const COUNT: u64 = 4000;
    let pair = Pair::with(setup, &SMALL_LIMIT);
    let sends: Vec<_> =
        (0..COUNT).map(|seed| pair.endpoint.tag_send(pattern(seed, 4096), 1)).collect();
    pair.settle();
    let kept = pair.b().counters().unwrap().pools;
    assert!(
        kept.unexpected_messages as u64 == COUNT && kept.unexpected_bytes < 12 << 20,
        "{kept:?}"
    );
    for seed in 0..COUNT {
        assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; 4096], 1)).unwrap().buffer, seed);
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
    pair.until(|| pair.endpoint.counters().unwrap().state == "open");
}

fn a_message_passes_a_paused_stream(setup: Setup) {
    const SIZE: usize = 32 << 20;
    let pair = Pair::with(setup, &SMALL_LIMIT);
    let (first, second) = (pattern(1, SIZE), b"and the rest");
    let sends = (pair.endpoint.stream_send(first), pair.endpoint.stream_send(second));
    let mut flush = pair.endpoint.flush();
    pair.settle();
    pair.until(|| pair.endpoint.try_tag_send(b"now", 1).unwrap());
    assert!(!flush.test(), "the flush left out the stream");

    let read = pair.finish(pair.back().stream_receive_all(vec![0; SIZE + second.len()])).unwrap();
    assert_pattern(&read.buffer[..SIZE], 1);
    assert_eq!(&read.buffer[SIZE..], second);
    pair.finish(flush).unwrap();
    drop(sends);
}

fn a_receiver_that_only_tries_gets_what_was_kept_back(setup: Setup) {
    let pair = Pair::with(setup, &SMALL_LIMIT);
    let mut sends: Vec<_> = (0..3000)
        .map(|seed| {
            (0..3).for_each(|_| _ = pair.a.progress() + pair.b().progress());
            pair.endpoint.tag_send(pattern(seed, 1000), 1)
        })
        .collect();
    assert!(!sends[2999].test());
    let mut bytes = [0; 1000];
    for seed in 0..3000 {
        // Now and then a posted receive takes a message whose data is already on its way.
        if pair.b().try_tag_receive(&mut bytes, 1).unwrap().is_none() {
            match seed % 7 {
                0 => {
                    bytes = pair
                        .finish(pair.b().tag_receive(vec![0; 1000], 1))
                        .unwrap()
                        .buffer
                        .try_into()
                        .unwrap()
                }
                _ => pair.until(|| pair.b().try_tag_receive(&mut bytes, 1).unwrap().is_some()),
            }
        }
        assert_pattern(&bytes, seed);
    }
    sends.into_iter().for_each(|send| drop(pair.finish(send).unwrap()));
}

fn a_peer_within_its_share_is_not_throttled(setup: Setup) {
    let pair = Pair::with(setup, &SMALL_LIMIT);
    (0..4000).for_each(|_| drop(pair.endpoint.tag_send(vec![0; 1000], 1)));
    pair.until(|| pair.endpoint.counters().unwrap().state == "paused by the peer");

    let other = setup.context(&[]).worker().unwrap();
    let endpoint = other.connect(pair.b().address()).unwrap();
    for _ in 0..100 {
        finish(&[&other, pair.b()], endpoint.tag_send(b"never received", 2)).unwrap();
        (0..10).for_each(|_| _ = pair.b().progress() + other.progress());
    }
}

fn a_flush_reports_a_get_that_nobody_looked_at(setup: Setup) {
    let pair = Pair::new(setup);
    let [live, released] =
        [0, 1].map(|_| pair.context.register(vec![0; 64].into(), Access::all()).unwrap());
    let [good, bad] =
        [&live, &released].map(|it| pair.endpoint.unpack_key(it.packed_key()).unwrap());
    drop(released);
    let flushes: [&dyn Fn() -> ucp::Request; 2] = [&|| pair.endpoint.flush(), &|| pair.a.flush()];
    for (flush, is_late) in flushes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        drop(pair.endpoint.get(vec![0; 8], &good, 0));
        let before = flush();
        drop([&bad, &good].map(|key| pair.endpoint.get(vec![0; 8], key, 0)));
        if is_late {
            pair.settle();
        }
        let behind = flush();
        pair.finish(before).unwrap();
        assert_eq!(pair.finish(behind).unwrap_err().error, Error::Revoked);
        pair.finish(flush()).unwrap();
    }
}

fn stream_sends_fail_once_nobody_reads(setup: Setup) {
    let [a, b] = [0, 1].map(|_| setup.context(&[]).worker().unwrap());
    let (writer, reader) = joined(&a, &b);
    finish(&[&a, &b], reader.close()).unwrap();
    let mut refusal = None;
    progress_until(&[&a, &b], || {
        refusal = finish(&[&a, &b], writer.stream_send("anybody?")).err();
        refusal.is_some()
    });
    assert_eq!(refusal.unwrap().error.status(), Status::ConnectionReset);
    assert_eq!(writer.try_stream_send(b"!").unwrap_err().status(), Status::ConnectionReset);
    // The peer's worker can still receive a message.
    drop(writer.tag_send(b"hello", 1));
    finish(&[&a, &b], b.tag_receive(vec![0; 5], 1)).unwrap();
}

/// The sender exits with bytes unread, so its kernel resets the connection and drops what it holds.
fn a_sender_may_exit_after_a_flush(setup: Setup) {
    const COUNT: u64 = 100;
    let mut child = Child::spawn(|parent| {
        let worker = setup.context(&[("TCP_SNDBUF", "1M")]).worker().unwrap();
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        parent.send(worker.address().as_bytes());
        (0..COUNT).for_each(|seed| {
            endpoint.tag_send_blocking(&pattern(seed, 2000), 1, far_off()).unwrap()
        });
        wait(worker.flush()).unwrap();
        parent.send(b"flushed");
        parent.receive();
    });
    let worker = setup.context(&[("TCP_RCVBUF", "16K")]).worker().unwrap();
    child.line.send(worker.address().as_bytes());
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    let start = Instant::now();
    progress_until(&[], || {
        child.line.has_message() || start.elapsed() > Duration::from_millis(300)
    });
    progress_until(&[], || child.line.has_message() || worker.progress() == usize::MAX);
    endpoint.report().unwrap();
    drop(endpoint.try_tag_send(b"unread", 2));
    child.kill();
    for seed in 0..COUNT {
        assert_pattern(&wait(worker.tag_receive(vec![0; 2000], 1)).unwrap().buffer, seed);
    }
}
