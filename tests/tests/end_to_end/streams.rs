//! Streams on every transport.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use ucp::{Endpoint, Error, Features, Worker};
use ucx_tests::*;

on_every_transport!(
    every_size_reaches_a_waiting_receive,
    boundaries_mean_nothing,
    a_receive_takes_what_there_is,
    receives_are_served_in_order,
    bytes_can_be_taken_where_they_lie,
    a_cancelled_receive_loses_nothing,
    an_unread_stream_pauses_its_sender,
    dropping_the_endpoint_cancels_and_discards,
);

on_transports!(
    [shm, tcp, named],
    the_list_has_the_streams_with_data,
    a_close_is_the_end_of_the_stream,
    a_stream_outlasts_its_sender,
    a_failure_comes_after_the_data,
    nothing_follows_the_end_of_a_stream,
    a_death_after_our_shutdown_is_a_lost_connection,
    a_close_after_both_shutdowns_succeeds,
    a_ready_stream_can_be_answered_after_a_progress,
    an_unread_stream_does_not_stop_another,
    a_worker_without_streams_keeps_none,
    a_stream_is_listed_if_its_sender_left_unseen,
    a_reader_tells_a_failure_from_the_end,
);

on_transports!([shm], a_full_ring_does_not_lose_the_end_of_the_stream);

fn unread(endpoint: &Endpoint) -> usize {
    endpoint.counters().unwrap().unread_stream_bytes
}

/// Returns once all of `bytes` wait at the other end.
fn deliver(pair: &Pair, bytes: Vec<u8>) {
    let total = unread(pair.back()) + bytes.len();
    pair.finish(pair.endpoint.stream_send(bytes)).unwrap();
    pair.until(|| unread(pair.back()) == total);
}

fn every_size_reaches_a_waiting_receive(setup: Setup) {
    let pair = Pair::new(setup);
    for size in pair.sizes() {
        let receive = pair.back().stream_receive_all(vec![0; size]);
        pair.finish(pair.endpoint.stream_send(pattern(size as u64, size))).unwrap();
        let received = pair.finish(receive).unwrap();
        assert_eq!(received.info, size);
        assert_pattern(&received.buffer, size as u64);
    }
}

fn boundaries_mean_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    let mut sizes = pair.sizes();
    let whole = pattern(1, sizes.iter().sum());
    let mut rest = &whole[..];
    for &size in &sizes {
        drop(pair.endpoint.stream_send(rest.split_off(..size).unwrap().to_vec()));
    }
    sizes.reverse();
    let read = |size| pair.finish(pair.back().stream_receive_all(vec![0; size])).unwrap().buffer;
    assert_pattern(&sizes.into_iter().flat_map(read).collect::<Vec<_>>(), 1);
}

fn a_receive_takes_what_there_is(setup: Setup) {
    let pair = Pair::new(setup);
    let mut buffer = [0; 4];
    assert_eq!(pair.back().try_stream_receive(&mut buffer), Ok(None));
    let (readable, early) =
        (pair.back().stream_readable(), pair.back().stream_receive(vec![0; 99]));
    pair.until(|| pair.endpoint.try_stream_send(b"abc").unwrap());
    pair.finish(readable).unwrap();
    let early = pair.finish(early).unwrap();
    assert_eq!(&early.buffer[..early.info], b"abc");

    deliver(&pair, b"defghi".to_vec());
    assert!(pair.back().stream_readable().test());
    assert_eq!((pair.back().try_stream_receive(&mut buffer), &buffer), (Ok(Some(4)), b"defg"));
    assert_eq!(pair.back().stream_receive_blocking(&mut buffer, far_off()), Ok(2));
    assert_eq!(&buffer[..2], b"hi");
}

fn receives_are_served_in_order(setup: Setup) {
    let pair = Pair::new(setup);
    deliver(&pair, b"ab".to_vec());
    let receives = [3, 1, 2].map(|size| pair.back().stream_receive_all(vec![0; size]));
    pair.endpoint.stream_send_blocking(b"cdefg", far_off()).unwrap();
    let received = receives.map(|receive| pair.finish(receive).unwrap().buffer);
    assert_eq!(received, [&b"abc"[..], b"d", b"ef"]);
    assert_eq!(unread(pair.back()), 1);
}

fn bytes_can_be_taken_where_they_lie(setup: Setup) {
    let pair = Pair::new(setup);
    assert_eq!(pair.back().stream_take(), Ok(None));
    deliver(&pair, pattern(2, 3 << 20));
    let mut bytes = vec![0; 10];
    assert_eq!(pair.back().try_stream_receive(&mut bytes), Ok(Some(10)));
    bytes.extend(std::iter::from_fn(|| pair.back().stream_take().unwrap()).flatten());
    assert_eq!(bytes.len(), 3 << 20);
    assert_pattern(&bytes, 2);
    assert_eq!(pair.b().counters().unwrap().pools.unexpected_bytes, 0);
}

fn a_cancelled_receive_loses_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    let soon = || Some(Instant::now() + Duration::from_millis(5));
    let (mut first, mut buffer) = (pair.back().stream_receive(vec![0; 9]), [0; 9]);
    first.cancel();
    assert_eq!(first.wait().unwrap_err().error, Error::Cancelled);
    drop(pair.back().stream_receive(vec![0; 9]));
    assert_eq!(
        pair.back().stream_receive_blocking(&mut buffer, soon()),
        Err(Error::DeadlinePassed)
    );

    deliver(&pair, b"abc".to_vec());
    assert_eq!(pair.back().stream_receive_all_blocking(&mut buffer, soon()), Ok(3));
    assert_eq!(&buffer[..3], b"abc");
}

fn an_unread_stream_pauses_its_sender(setup: Setup) {
    let pair = Pair::with(setup, &[("MAX_UNEXPECTED", "1M"), ("LOG_LEVEL", "error")]);
    let mut send = pair.endpoint.stream_send(pattern(3, 64 << 20));
    pair.until(|| pair.endpoint.counters().unwrap().state == "paused by the peer");
    (0..1000).for_each(|_| _ = pair.a.progress() + pair.b().progress());
    assert!(!send.test() && unread(pair.back()) < 32 << 20);
    assert_pattern(
        &pair.finish(pair.back().stream_receive_all(vec![0; 64 << 20])).unwrap().buffer,
        3,
    );
    pair.finish(send).unwrap();
}

fn dropping_the_endpoint_cancels_and_discards(setup: Setup) {
    let worker = setup.context(&[]).worker().unwrap();
    let [waiting, full] = [0, 1].map(|_| worker.connect(worker.address()).unwrap());
    let receive = waiting.stream_receive(vec![0; 9]);
    finish(&[&worker], full.stream_send(vec![0; 100_000])).unwrap();
    progress_until(&[&worker], || unread(&full) == 100_000);
    drop((waiting, full));
    assert_eq!(finish(&[&worker], receive).unwrap_err().error, Error::Cancelled);
    progress_until(&[&worker], || worker.counters().unwrap().endpoints.is_empty());
    assert_eq!(worker.counters().unwrap().pools.unexpected_bytes, 0);
}

fn workers<const N: usize>(setup: Setup) -> [Worker; N] {
    std::array::from_fn(|_| setup.context(&[]).worker().unwrap())
}

fn the_list_has_the_streams_with_data(setup: Setup) {
    let [server, known, silent, unknown_client] = workers(setup);
    let all = [&server, &known, &silent, &unknown_client];
    let clients =
        [&known, &silent, &unknown_client].map(|client| client.connect(server.address()).unwrap());
    let own = server.connect(known.address()).unwrap();
    assert!(server.ready_streams().unwrap().is_empty());
    finish(&all, clients[0].stream_send("known")).unwrap();
    finish(&all, clients[2].stream_send("stranger")).unwrap();
    progress_until(&all, || server.ready_streams().unwrap().len() == 2);

    for ready in server.ready_streams().unwrap() {
        let text = ready.stream_take().unwrap().unwrap();
        assert_eq!(text == b"known", ready.id() == own.id());
        finish(&all, ready.stream_send(text)).unwrap();
    }
    assert!(server.ready_streams().unwrap().is_empty());
    assert_eq!(
        finish(&all, clients[2].stream_receive_all(vec![0; 8])).unwrap().buffer,
        b"stranger"
    );
}

fn a_close_is_the_end_of_the_stream(setup: Setup) {
    let [a, b] = workers(setup);
    let (mut asker, answerer) = (a.connect(b.address()).unwrap(), b.connect(a.address()).unwrap());
    let (question, departure) = (answerer.stream_receive_all(vec![0; 99]), answerer.peer_closed());
    drop(asker.stream_send("why?"));
    finish(&[&a, &b], asker.shutdown()).unwrap();
    assert_eq!(finish(&[&a, &b], question).unwrap().info, 4);
    finish(&[&a, &b], departure).unwrap();
    assert_eq!(answerer.stream_receive(vec![0; 9]).wait().unwrap().info, 0);
    assert_eq!(answerer.stream_take(), Ok(Some(Vec::new())));

    drop(answerer.stream_send("because"));
    finish(&[&a, &b], answerer.close()).unwrap();
    assert_eq!(finish(&[&a, &b], asker.stream_receive_all(vec![0; 99])).unwrap().info, 7);
    assert_eq!(asker.try_stream_receive(&mut [0]), Ok(Some(0)));
}

/// The receiver makes its endpoint only when the sender's worker is gone.
fn a_stream_outlasts_its_sender(setup: Setup) {
    let [a, b] = workers(setup);
    let (endpoint, address) = (a.connect(b.address()).unwrap(), a.address().clone());
    drop(endpoint.stream_send(pattern(4, 100_000)));
    finish(&[&a, &b], endpoint.close()).unwrap();
    drop(a);
    progress_until(&[&b], || b.counters().unwrap().endpoints.iter().any(|e| e.lanes.is_empty()));
    let late = b.connect(&address).unwrap();
    assert_pattern(&wait(late.stream_receive_all(vec![0; 100_000])).unwrap().buffer, 4);
    drop(late);
    assert_eq!(b.counters().unwrap().endpoints, []);
}

fn a_failure_comes_after_the_data(setup: Setup) {
    let [a, b] = workers(setup);
    let (sender, receiver) = (a.connect(b.address()).unwrap(), b.connect(a.address()).unwrap());
    let receives = [0, 1].map(|_| receiver.stream_receive_all(vec![0; 99]));
    finish(&[&a, &b], sender.stream_send("last words")).unwrap();
    finish(&[&a, &b], sender.flush()).unwrap();
    drop((a, sender));
    let [first, second] = receives.map(wait);
    assert_eq!(first.unwrap().info, 10);
    assert!(matches!(second.unwrap_err().error, Error::ConnectionLost(_)));
    assert!(matches!(receiver.stream_take(), Err(Error::ConnectionLost(_))));
}

#[test]
fn streams_need_their_feature() {
    let builder = ucp::Context::builder().config(config(Setup::loopback().settings));
    let worker = builder.features(Features::TAG).build().unwrap().worker().unwrap();
    let (endpoint, missing) = (worker.connect(worker.address()).unwrap(), Features::STREAM);
    assert_eq!(endpoint.stream_send("x").wait().unwrap_err().error, Error::FeatureMissing(missing));
    assert_eq!(endpoint.stream_take(), Err(Error::FeatureMissing(missing)));
    wait(endpoint.tag_send("still usable", 1)).unwrap();
}

fn nothing_follows_the_end_of_a_stream(setup: Setup) {
    let [a, b] = workers(setup);
    let (mut writer, reader) = joined(&a, &b);
    finish(&[&a, &b], writer.shutdown()).unwrap();
    assert_eq!(finish(&[&a, &b], reader.stream_receive(vec![0; 9])).unwrap().info, 0);
    let late = finish(&[&a, &b], writer.stream_send("late")).map(drop).map_err(Error::from);
    idle(&[&a, &b]);
    assert_eq!((late, reader.stream_take()), (Err(Error::Closed), Ok(Some(Vec::new()))));
}

fn a_death_after_our_shutdown_is_a_lost_connection(setup: Setup) {
    let [a, b] = workers(setup);
    let (mut client, server) = joined(&a, &b);
    finish(&[&a, &b], client.shutdown()).unwrap();
    finish(&[&a, &b], server.peer_closed()).unwrap();
    let answer = client.stream_receive(vec![0; 9]);
    drop((b, server));
    let (error, failed) = (wait(answer).unwrap_err().error, a.counters().unwrap().endpoints_failed);
    assert!(matches!((&error, failed), (Error::ConnectionLost(_), 1)), "{error:?}, {failed}");
}

fn a_close_after_both_shutdowns_succeeds(setup: Setup) {
    for is_late in [false, true] {
        let [a, b] = workers(setup);
        let (mut client, server) = joined(&a, &b);
        finish(&[&a, &b], client.shutdown()).unwrap();
        let close = server.close();
        if is_late {
            // The client then hears of the link's end before the stream's.
            idle(&[&b]);
        }
        finish(&[&a, &b], close).unwrap();
        assert_eq!(finish(&[&a, &b], client.stream_receive(vec![0])).unwrap().info, 0);
        finish(&[&a, &b], client.close()).unwrap();
    }
}

fn a_ready_stream_can_be_answered_after_a_progress(setup: Setup) {
    let [a, b] = workers(setup);
    let mut client = a.connect(b.address()).unwrap();
    drop(client.stream_send("why?"));
    finish(&[&a, &b], client.shutdown()).unwrap();
    progress_until(&[&a, &b], || !b.ready_streams().unwrap().is_empty());
    let ready = b.ready_streams().unwrap().remove(0);
    assert_eq!(finish(&[&a, &b], ready.stream_receive_all(vec![0; 99])).unwrap().info, 4);
    idle(&[&a, &b]);
    finish(&[&a, &b], ready.stream_send("because")).unwrap();
    assert_eq!(finish(&[&a, &b], client.stream_receive_all(vec![0; 7])).unwrap().info, 7);
}

fn an_unread_stream_does_not_stop_another(setup: Setup) {
    let limit = [("MAX_UNEXPECTED", "1M"), ("LOG_LEVEL", "error")];
    let (server, [hog, client]) = (setup.context(&limit).worker().unwrap(), workers(setup));
    let all = [&server, &hog, &client];
    let ((flood, _unread), (asker, answerer)) = (joined(&hog, &server), joined(&client, &server));
    drop(flood.stream_send(vec![0; 32 << 20]));
    progress_until(&all, || flood.counters().unwrap().state == "paused by the peer");

    // As `tokio::Stream` reads.
    for _ in 0..3 {
        let mut readable = answerer.stream_readable();
        drop(asker.stream_send("?"));
        progress_until(&all, || readable.test());
        assert_eq!(answerer.try_stream_receive(&mut [0; 9]), Ok(Some(1)));
    }
}

fn a_worker_without_streams_keeps_none(setup: Setup) {
    let builder = ucp::Context::builder().config(config(setup.settings));
    let server = builder.features(Features::AM).build().unwrap().worker().unwrap();
    let [client] = workers(setup);
    let endpoint = client.connect(server.address()).unwrap();
    drop(endpoint.stream_send("hello"));
    let _ = finish(&[&client, &server], endpoint.close());
    drop(client);
    progress_until(&[&server], || server.counters().unwrap().endpoints.is_empty());
    assert_eq!(server.counters().unwrap().pools.unexpected_bytes, 0);
}

fn a_full_ring_does_not_lose_the_end_of_the_stream(setup: Setup) {
    let [a, b] = workers(setup);
    let (sender, receiver) = joined(&a, &b);
    let mut count = 0;
    while a.progress() > 0 || sender.try_stream_send(b"!").unwrap().then(|| count += 1).is_some() {}
    let mut close = sender.close();
    // The receiver makes room only if the close needs that.
    progress_until(&[&a, &b], || close.test());
    close.wait().unwrap();
    drop(a);
    assert_eq!(wait(receiver.stream_receive_all(vec![0; count])).unwrap().info, count);
    assert_eq!(wait(receiver.stream_receive(vec![0])).unwrap().info, 0);
}

fn a_stream_is_listed_if_its_sender_left_unseen(setup: Setup) {
    let [a, b] = workers(setup);
    let endpoint = a.connect(b.address()).unwrap();
    wait(endpoint.stream_send("hello")).unwrap();
    wait(endpoint.close()).unwrap();
    drop(a);
    progress_until(&[&b], || !b.ready_streams().unwrap().is_empty());
    let ready = b.ready_streams().unwrap().remove(0);
    assert_eq!(wait(ready.stream_receive_all(vec![0; 99])).unwrap().info, 5);
    assert_eq!(wait(ready.stream_receive(vec![0])).unwrap().info, 0);
}

fn a_reader_tells_a_failure_from_the_end(setup: Setup) {
    let [a, b] = workers(setup);
    let (sender, receiver) = joined(&a, &b);
    assert_eq!((&receiver).read(&mut []).unwrap(), 0);
    (&sender).write_all(b"last words").unwrap();
    finish(&[&a, &b], sender.flush()).unwrap();
    drop((a, sender));
    let mut bytes = Vec::new();
    let error = (&receiver).read_to_end(&mut bytes).unwrap_err();
    assert_eq!((&bytes[..], error.kind()), (&b"last words"[..], ErrorKind::ConnectionReset));
}
