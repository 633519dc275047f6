//! Input past a limit is refused with bounded memory, and load below one costs in proportion.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use ucp::{Error, Worker};
use ucx_tests::*;

on_transports!(
    [shm, tcp],
    a_peer_that_overruns_loses_its_connection,
    ten_million_unexpected_messages_are_kept_small_and_given_back,
    ten_times_the_load_takes_ten_times_the_memory,
);

// The ids of frames.
const TAG: u8 = 0;
const AM_RTS: u8 = 3;
const FIRST_OF_TAG: u8 = 4;
const GET: u8 = 14;
const STREAM: u8 = 21;

/// The peer keeps sending one frame, and reads nothing.
fn a_peer_that_overruns_loses_its_connection(setup: Setup) {
    let numbers = |all: &[u64]| all.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
    let cases = [
        (TAG, vec![0; 1000], "it sent more than UCX_MAX_OVERRUN after a pause"),
        (STREAM, vec![0; 1000], "it sent more than UCX_MAX_OVERRUN after a pause"),
        (FIRST_OF_TAG, numbers(&[1 << 60]), "with no receive is above UCX_MAX_OVERRUN"),
        (AM_RTS, numbers(&[1, 1, 0, 0]), "leaves unread fill UCX_MAX_OVERRUN"),
        (GET, numbers(&[1, 1]), "too many requests at once"),
    ];
    Child::spawn(|_| {
        for (id, payload, reason) in cases {
            let limits = [
                ("MAX_UNEXPECTED", "1M"),
                ("MAX_OVERRUN", "1M"),
                ("TCP_RCVBUF", "128K"),
                ("LOG_LEVEL", "error"),
            ];
            let pair = Pair::with(setup, &limits);
            let (back, frames) = (pair.back(), vec![(id, 0, payload); 64]);
            let at_rest = usage::heap();
            progress_until(&[pair.b()], || {
                inject(&pair.endpoint, &frames);
                assert!(usage::heap() < at_rest + (8 << 20), "frame {id} is not bounded");
                back.status().is_err()
            });
            let Err(Error::PeerMisbehaved(text)) = back.status() else { panic!("frame {id}") };
            assert!(text.ends_with(reason), "{text}");
        }
    })
    .join();
}

/// Sends numbers until they reach `end`, or the receiver asks for a pause, and says whether it did.
fn send_numbers(pair: &Pair, next: &mut u64, end: u64) -> bool {
    while *next < end {
        // In batches, which share a system call on tcp.
        for number in *next..end.min(*next + 1024) {
            drop(pair.endpoint.tag_send(number.to_le_bytes().to_vec(), 1));
            *next += 1;
        }
        let mut is_paused = false;
        pair.until(|| {
            while pair.b().progress() > 0 {}
            let counters = pair.endpoint.counters().unwrap();
            is_paused = counters.state == "paused by the peer";
            is_paused || counters.pending == 0
        });
        if is_paused {
            return true;
        }
    }
    false
}

fn receive_numbers(worker: &Worker, next: &mut u64) {
    let mut bytes = [0; 8];
    while worker.try_tag_receive(&mut bytes, 1).unwrap().is_some() {
        assert_eq!(u64::from_le_bytes(bytes), *next);
        *next += 1;
    }
}

fn ten_million_unexpected_messages_are_kept_small_and_given_back(setup: Setup) {
    const COUNT: u64 = 10_000_000;
    const LIMIT: usize = 256 << 20;
    Child::spawn(|_| {
        let pair = Pair::with(setup, &[("LOG_LEVEL", "error")]);
        pair.settle();
        let (at_rest, mut sent, mut received, mut pauses) = (usage::heap(), 0u64, 0, 0);
        while received < COUNT {
            pauses += u32::from(send_numbers(&pair, &mut sent, COUNT));
            let (kept, heap) = (pair.b().counters().unwrap().pools, usage::heap() - at_rest);
            assert!(heap < LIMIT + LIMIT / 8, "{heap} bytes for {kept:?}");
            assert!(heap < 80 * kept.unexpected_messages + (8 << 20), "{heap} for {kept:?}");
            pair.until(|| {
                receive_numbers(pair.b(), &mut received);
                received == sent
            });
            pair.settle();
        }
        assert!(pauses > 0, "the limit was never reached");
        assert!(usage::heap() < at_rest + (4 << 20), "{} bytes are kept", usage::heap() - at_rest);
    })
    .join();
}

fn ten_times_the_load_takes_ten_times_the_memory(setup: Setup) {
    Child::spawn(|_| {
        let cost = |count: u64| {
            let pair = Pair::new(setup);
            pair.settle();
            let (at_rest, mut sent) = (usage::heap(), 0);
            let _receives: Vec<_> =
                (2..count).map(|tag| pair.b().tag_receive(Vec::new(), tag)).collect();
            assert!(!send_numbers(&pair, &mut sent, count));
            pair.settle();
            usage::heap() - at_rest
        };
        let (small, large) = (cost(20_000), cost(200_000));
        assert!(large < 12 * small, "{small} and {large} bytes");
    })
    .join();
}

/// Of 600 who say nothing, or half a frame, 256 are let in at a time.
#[test]
fn unknown_clients_are_bounded_and_harm_no_connection() {
    let mut child = Child::spawn(|parent| {
        let pair = Pair::new(Setup::tcp());
        let listener = pair.b().listen("127.0.0.1:0".parse().unwrap()).unwrap();
        // The accepting side may still hold the handshake's socket.
        pair.settle();
        let (descriptors, heap) = (usage::descriptors(), usage::heap());
        parent.send(listener.local_address().to_string().as_bytes());
        parent.receive();
        pair.until(|| usage::descriptors() >= descriptors + 128);
        idle(&[&pair.a]);
        assert!(usage::descriptors() <= descriptors + 129 && usage::heap() < heap + (1 << 20));
        pair.settle();
        parent.send(b"bounded");
        parent.receive();
        let _client = pair.a.dial(listener.local_address()).unwrap();
        listener.next_blocking(far_off()).unwrap();
    });
    let address = child.line.receive_text();
    let openings: [&[u8]; 3] = [b"", b"UCRC\x02", b"UCRC\x02\0\xff\xffand no more"];
    let mut unknown_clients: Vec<_> =
        (0..600).map(|_| TcpStream::connect(&address).unwrap()).collect();
    for (unknown_client, opening) in unknown_clients.iter_mut().zip(openings.iter().cycle()) {
        // The oldest have made way already.
        let _ = unknown_client.write_all(opening);
    }
    child.line.send(b"they are here");
    child.line.receive();

    // The last are sent away once their time to say who they are is over.
    for unknown_client in &mut unknown_clients[597..] {
        unknown_client.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = unknown_client.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
    }
    drop(unknown_clients);
    child.line.send(b"they are gone");
    child.join();
}
