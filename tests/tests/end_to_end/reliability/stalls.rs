//! A stall explains itself.

use std::fs;

use ucp::{Access, Awaited, TagFilter, Worker};
use ucx_tests::*;

on_transports!(
    [shm, tcp_copying],
    each_operation_says_what_it_waits_for,
    a_pause_and_a_close_are_explained,
);

fn summary(worker: &Worker) -> Vec<(String, Awaited)> {
    let mut all = worker.pending().unwrap();
    all.sort_by(|a, b| a.operation.cmp(&b.operation));
    all.into_iter().map(|pending| (pending.operation, pending.awaits)).collect()
}

fn each_operation_says_what_it_waits_for(setup: Setup) {
    let pair = Pair::with(setup, &[("ZCOPY_THRESH", "inf")]);
    let region = pair.context.register(vec![0; 8].into(), Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    let oldest = pair.a.tag_receive(vec![0; 4], TagFilter::masked(0x50, 0xf0));
    idle(&[&pair.a]);
    let requests = [
        pair.endpoint.tag_send_sync(vec![0; 5], 7),
        pair.endpoint.get(vec![0; 8], &key, 0),
        pair.endpoint.stream_send(vec![0; 64 << 20]),
        pair.endpoint.am_send(3, b"", vec![0; 6]),
    ];
    let read = pair.endpoint.stream_receive(vec![0; 9]);
    idle(&[&pair.a]);

    let expected = [
        ("active message of 6 bytes to handler 3", Awaited::Turn),
        ("get of 8 bytes", Awaited::Reply),
        ("receive of up to 4 bytes with tag 0x50 under mask 0xf0", Awaited::Message),
        ("send of 5 bytes with tag 0x7", Awaited::Receive),
        ("stream receive of 9 bytes", Awaited::Data),
        ("stream send of 67108864 bytes", Awaited::Room),
    ];
    assert_eq!(summary(&pair.a), expected.map(|(text, awaits)| (text.to_owned(), awaits)));
    let all = pair.a.pending().unwrap();
    assert!(all[0].peer.is_none() && all[0].age > all[1].age && all[5].age.as_millis() >= 180);
    for pending in &all[1..] {
        let (id, peer) = (pair.endpoint.id(), pair.b().address());
        let place = format!("(endpoint {id} to {peer} on {}/", setup.transport);
        assert!(pending.to_string().contains(&place), "{pending}");
    }

    drop((oldest, requests, read));
    pair.endpoint.abort();
    assert_eq!(pair.a.pending().unwrap(), []);
}

fn a_pause_and_a_close_are_explained(setup: Setup) {
    let pair = Pair::with(setup, &[("MAX_UNEXPECTED", "1"), ("LOG_LEVEL", "error")]);
    pair.finish(pair.endpoint.tag_send(b"first", 1)).unwrap();
    pair.until(|| pair.endpoint.counters().unwrap().state == "paused by the peer");
    pair.finish(pair.endpoint.stream_send(b"unread")).unwrap();
    idle(&[pair.b(), &pair.a]);
    let sends = (pair.endpoint.stream_send(b"more"), pair.endpoint.tag_send(b"second", 1));
    let _requests = (sends, pair.endpoint.close());
    let expected = [
        ("close", Awaited::Turn),
        ("send of 6 bytes with tag 0x1", Awaited::Receive),
        ("stream send of 4 bytes", Awaited::Resumption),
    ];
    assert_eq!(summary(&pair.a), expected.map(|(text, awaits)| (text.to_owned(), awaits)));
}

#[test]
fn another_process_can_ask() {
    let mut child = Child::spawn(|parent| {
        let worker = Setup::shm().context(&[("INSPECT", "y")]).worker().unwrap();
        let _receives: Vec<_> = (0..150).map(|tag| worker.tag_receive(vec![], tag)).collect();
        parent.send(b"posted");
        progress_until(&[&worker], || parent.has_message());
    });
    child.line.receive();
    let mut text = String::new();
    progress_until(&[], || {
        text = ucp::counters::inspect(child.id()).unwrap()[0].to_string();
        !text.contains("is not progressing")
    });
    assert_eq!(text.matches("Pending: receive of up to 0 bytes").count(), 100, "{text}");
}

#[test]
fn the_watchdog_names_the_operation_and_the_worker_that_holds_it_up() {
    Child::spawn(|_| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let settings = [("WATCHDOG", "200ms"), ("LOG_FILE", log.path().to_str().unwrap())];
        let pair = Pair::with(Setup::shm(), &settings);
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let _sends = [
            pair.endpoint.tag_send_sync(b"hello", 7),
            pair.a.dial(listener.local_addr().unwrap()).unwrap().tag_send(b"hello", 8),
        ];
        let phrases = [
            "has operations older than UCX_WATCHDOG=200ms".to_owned(),
            format!("waits for the peer to receive it (endpoint {} to", pair.endpoint.id()),
            "waits for the connection to come up".to_owned(),
            format!("worker {:016x} has not progressed", pair.b().address().worker_id()),
        ];
        let text = || fs::read_to_string(&log).unwrap();
        progress_until(&[&pair.a], || phrases.iter().all(|phrase| text().contains(phrase)));

        // The watchdog logs nothing more until there is something new.
        (0..2).for_each(|_| idle(&[&pair.a]));
        let listings = || text().matches(&phrases[0]).count();
        let earlier = listings();
        (0..3).for_each(|_| idle(&[&pair.a]));
        assert_eq!((listings(), text().matches(&phrases[3]).count()), (earlier, 1));
        let _receive = pair.a.tag_receive(vec![], 9);
        progress_until(&[&pair.a], || text().contains("receive of up to 0 bytes with tag 0x9"));
    })
    .join();
}
