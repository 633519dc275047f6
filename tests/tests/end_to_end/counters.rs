//! Counters, and reading them from another process.

use std::cell::OnceCell;
use std::process::Command;
use std::rc::Rc;

use ucp::counters::{Tally, WorkerCounters, inspect};
use ucp::{Access, Endpoint, Error, Worker};
use ucx_tests::*;

on_every_transport!(
    messages_are_counted_by_protocol_and_fate,
    accesses_and_streams_are_counted,
    both_ends_of_a_connection_to_oneself_have_the_id_of_its_endpoint,
);
on_transports!(
    [shm, tcp, named],
    closed_connections_leave_their_counts_and_nothing_else,
    both_ends_of_a_lane_count_alike,
    a_truncated_receive_counts_as_a_failure
);

fn tally(sizes: &[usize]) -> Tally {
    Tally { messages: sizes.len() as u64, bytes: sizes.iter().sum::<usize>() as u64 }
}

fn messages_are_counted_by_protocol_and_fate(setup: Setup) {
    let pair = Pair::new(setup);
    let (sizes, report) = (pair.sizes(), pair.endpoint.report().unwrap());
    pair.b().on_active_message(0, |message| message.discard()).unwrap();
    for &size in &sizes {
        let receive = pair.b().tag_receive(vec![0; size], 1);
        pair.finish(pair.endpoint.tag_send(vec![0; size], 1)).unwrap();
        pair.finish(receive).unwrap();
        let send = pair.endpoint.tag_send(vec![0; size], 2);
        pair.until(|| pair.b().counters().unwrap().pools.unexpected_messages == 1);
        pair.finish(pair.b().tag_receive(vec![0; size], 2)).unwrap();
        pair.finish(send).unwrap();
    }
    let sender = pair.endpoint.counters().unwrap();
    assert_eq!(sender.traffic.total_sent(), tally(&sizes) + tally(&sizes));
    for (protocol, sent) in &sender.traffic.sent {
        let takes_it = |&size: &usize| report.message_path(size).protocol == *protocol;
        let sizes: Vec<_> = sizes.iter().copied().filter(takes_it).collect();
        assert_eq!(*sent, tally(&sizes) + tally(&sizes), "{protocol}");
    }

    for size in [3, 5 << 20] {
        pair.finish(pair.endpoint.am_send(0, b"header", vec![0; size])).unwrap();
    }
    let receiver = pair.b().counters().unwrap();
    assert_eq!(receiver.traffic.expected, tally(&sizes));
    assert_eq!(receiver.traffic.unexpected, tally(&sizes));
    assert_eq!(receiver.traffic.active, tally(&[6 + 3, 6 + (5 << 20)]));
    assert_eq!(
        (receiver.pending, receiver.pools.requests, receiver.pools.unexpected_bytes),
        (0, 0, 0)
    );
}

fn accesses_and_streams_are_counted(setup: Setup) {
    let pair = Pair::new(setup);
    let region = pair.context.allocate(1 << 20, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    pair.finish(pair.endpoint.put(vec![0; 1 << 20], &key, 0)).unwrap();
    pair.finish(pair.endpoint.get(vec![0; 1 << 20], &key, 0)).unwrap();
    let sent = pair.endpoint.counters().unwrap().traffic.sent;
    assert!(sent.into_iter().eq([(key.put_path(1 << 20).protocol, tally(&[1 << 20; 2]))]));

    let before = pair.endpoint.counters().unwrap().lanes[0].sent;
    for size in [5, 300_000] {
        pair.finish(pair.endpoint.stream_send(vec![0; size])).unwrap();
    }
    pair.until(|| pair.back().counters().unwrap().unread_stream_bytes == 300_005);
    let on_the_lane = pair.endpoint.counters().unwrap().lanes[0].sent - before;
    assert_eq!(
        (on_the_lane.bytes, pair.b().counters().unwrap().traffic.stream),
        (300_005, on_the_lane)
    );
}

fn both_ends_of_a_connection_to_oneself_have_the_id_of_its_endpoint(setup: Setup) {
    let worker = setup.context(&[]).worker().unwrap();
    let (endpoint, reply) = (worker.connect(worker.address()).unwrap(), Rc::new(OnceCell::new()));
    let kept = Rc::clone(&reply);
    worker.on_active_message(0, move |it| drop(kept.set(it.reply_endpoint().unwrap()))).unwrap();
    drop(endpoint.am_send(0, &[], b""));
    progress_until(&[&worker], || reply.get().is_some());

    let _unmatched = [&endpoint, reply.get().unwrap()].map(|end| end.tag_send_sync(b"", 1));
    let counted = worker.counters().unwrap().endpoints.into_iter().map(|it| it.id);
    let pending = worker.pending().unwrap().into_iter().map(|it| it.endpoint.unwrap());
    assert_eq!(counted.chain(pending).collect::<Vec<_>>(), [endpoint.id(); 4]);
    worker.on_active_message(0, |message| message.discard()).unwrap();
}

fn closed_connections_leave_their_counts_and_nothing_else(setup: Setup) {
    let context = setup.context(&[("LOG_LEVEL", "error")]);
    let (a, b) =
        (context.worker_builder().name("alpha").single().unwrap(), context.worker().unwrap());
    let connect = |peer: &Worker| -> Endpoint {
        let endpoint = a.connect(peer.address()).unwrap();
        finish(&[&a, peer], endpoint.tag_send("12345", 1)).unwrap();
        endpoint
    };
    for _ in 0..10 {
        finish(&[&a, &b], connect(&b).close()).unwrap();
        let (aborted, doomed) = (connect(&b), context.worker().unwrap());
        let (failed, cancelled) = (connect(&doomed), aborted.tag_send(vec![0; 8 << 20], 2));
        let unmatched = failed.tag_send_sync("", 3);
        assert_eq!(a.counters().unwrap().pending, 2);
        aborted.abort();
        drop(doomed);
        assert!(wait(cancelled).is_err() && wait(unmatched).is_err());
    }
    let is_bare = |worker: &Worker| worker.counters().unwrap().endpoints.is_empty();
    progress_until(&[&a, &b], || is_bare(&a) && is_bare(&b));
    let counters = a.counters().unwrap();
    assert_eq!((&*counters.name, &*counters.mode), ("alpha", "single"));
    let fates = (counters.endpoints_opened, counters.endpoints_closed, counters.endpoints_failed);
    assert_eq!((fates, counters.traffic.failures), ((30, 20, 10), 10));
    assert_eq!(counters.traffic.total_sent().messages, 50);
    assert_eq!((counters.pools.requests, b.counters().unwrap().pools.requests), (0, 0));
}

#[test]
fn a_snapshot_survives_json() {
    let pair = Pair::new(Setup::shm());
    pair.settle();
    let counters = pair.a.counters().unwrap();
    let json = serde_json::to_string(&counters).unwrap();
    assert!(json.contains(r#""sent":{"short":{"messages":2,"bytes":2}}"#), "{json}");
    assert_eq!(serde_json::from_str::<WorkerCounters>(&json).unwrap(), counters);
}

#[test]
fn a_live_process_shows_its_workers() {
    let mut child = Child::spawn(|parent| {
        let pair = Pair::with(Setup::shm(), &[("INSPECT", "y")]);
        pair.settle();
        parent.send(&std::process::id().to_le_bytes());
        // Only one of the two goes on progressing.
        progress_until(&[&pair.a], || false);
    });
    let pid = u32::from_le_bytes(child.line.receive().try_into().unwrap());
    let mut workers = Vec::new();
    // On a busy machine the one that progresses may still be too late.
    progress_until(&[], || {
        workers = inspect(pid).unwrap();
        workers.sort_by_key(|worker| worker.counters.is_none());
        workers[0].counters.is_some()
    });
    let [busy, stuck] = [0, 1].map(|index| workers[index].to_string());
    assert_eq!(workers.len(), 2);
    assert!(
        busy.contains("sent, eager short: 2 (2 bytes)") && busy.contains("shm/memory"),
        "{busy}"
    );
    assert!(stuck.contains("not progressing") && stuck.contains(&format!(":{pid}")), "{stuck}");
}

#[test]
fn a_process_that_has_not_opted_in_shows_nothing() {
    let mut child = Child::spawn(|parent| {
        parent.send(&std::process::id().to_le_bytes());
        parent.receive();
        let _worker = Setup::shm().context(&[]).worker().unwrap();
        parent.send(&[]);
        parent.receive();
    });
    let pid = u32::from_le_bytes(child.line.receive().try_into().unwrap());
    let refusal = || inspect(pid).unwrap_err().to_string();
    assert_eq!(refusal(), format!("cannot inspect process {pid}: it has no ucx-rs worker"));
    child.line.send(&[]);
    child.line.receive();
    assert!(refusal().contains("UCX_INSPECT=y"), "{}", refusal());
    assert!(inspect(u32::MAX).unwrap_err().to_string().contains("No such file"));
}

#[test]
fn the_tables_are_printed_once_for_each_kind_of_endpoint() {
    if let Ok(value) = std::env::var("TEST_PROTO_INFO") {
        let worker = Setup::tcp().context(&[("PROTO_INFO", &value)]).worker().unwrap();
        return (0..3).for_each(|_| _ = worker.connect(worker.address()).unwrap().report());
    }
    for (value, count) in [("y", 1), ("n", 0)] {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["the_tables_are_printed", "--nocapture"]).env("TEST_PROTO_INFO", value);
        let output = again.output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{text}");
        assert_eq!(text.matches("# Tagged messages").count(), count, "{text}");
        assert_eq!(text.contains("eager short on tcp/lo"), count == 1, "{text}");
    }
}

fn both_ends_of_a_lane_count_alike(setup: Setup) {
    let pair = Pair::new(setup);
    pair.b().on_active_message(0, |message| message.discard()).unwrap();
    pair.settle();
    pair.finish(pair.endpoint.am_send(0, &[0; 100], "!")).unwrap();
    pair.settle();
    let lane = |endpoint: &Endpoint| endpoint.counters().unwrap().lanes.remove(0);
    assert_eq!(lane(&pair.endpoint).sent, lane(pair.back()).received);
}

fn a_truncated_receive_counts_as_a_failure(setup: Setup) {
    let pair = Pair::new(setup);
    for size in [9 << 20, 9] {
        let receive = pair.b().tag_receive(vec![0], 1);
        pair.finish(pair.endpoint.tag_send(vec![0; size], 1)).unwrap();
        assert!(matches!(pair.finish(receive).unwrap_err().error, Error::Truncated { .. }));
    }
    assert_eq!(pair.b().counters().unwrap().traffic.failures, 2);
}
