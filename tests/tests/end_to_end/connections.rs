//! Making and closing connections.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};

use ucp::{Address, Error, Worker};
use ucx_tests::*;

on_transports!(
    [shm, tcp, encrypted, named],
    both_sides_connect_at_once,
    a_peer_need_not_progress_to_be_reached,
    the_peers_endpoint_outlives_ours,
    a_close_waits_for_a_rendezvous,
    a_close_gives_up_at_its_time_out,
    an_abort_cancels_ours_and_fails_the_peers,
    a_close_is_not_blamed_on_the_peer_if_we_were_late,
    a_new_endpoint_avoids_a_connection_that_is_over,
    an_orderly_end_is_no_lost_connection,
    many_peers_are_all_heard,
    a_close_succeeds_after_the_peer_has_closed_and_left,
    a_worker_that_is_gone_is_unreachable,
);

fn two_workers(setup: Setup, more: &[(&str, &str)]) -> [Worker; 2] {
    [0, 1].map(|_| setup.context(more).worker().unwrap())
}

fn both_sides_connect_at_once(setup: Setup) {
    let context = setup.context(&[]);
    let side = |aborts: bool, tell: Sender<Address>, hear: Receiver<Address>| {
        for _ in 0..repeats(200) {
            let worker = context.worker().unwrap();
            let meet = || {
                tell.send(worker.address().clone()).unwrap();
                hear.recv_timeout(PATIENCE).unwrap()
            };
            let endpoint = worker.connect(&meet()).unwrap();
            let sends = [0, 1, 2].map(|seed| endpoint.tag_send(pattern(seed, 50), 1));
            for (seed, send) in (0..).zip(sends) {
                wait(send).unwrap();
                assert_pattern(&wait(worker.tag_receive(vec![0; 50], 1)).unwrap().buffer, seed);
            }
            meet();
            // They share one connection, so one side's abort is felt by the other.
            if aborts {
                endpoint.abort();
            } else {
                progress_until(&[&worker], || endpoint.status().is_err());
            }
            meet();
        }
    };
    let ((to_first, from_second), (to_second, from_first)) = (channel(), channel());
    std::thread::scope(|scope| {
        scope.spawn(|| side(true, to_second, from_second));
        side(false, to_first, from_first);
    });
}

fn a_peer_need_not_progress_to_be_reached(setup: Setup) {
    let [a, b] = two_workers(setup, &[]);
    let endpoint = a.connect(b.address()).unwrap();
    (0..100).for_each(|seed| drop(endpoint.tag_send(pattern(seed, 100), 1)));
    wait(endpoint.close()).unwrap();
    drop(a);
    (0..100).for_each(|seed| {
        assert_pattern(&wait(b.tag_receive(vec![0; 100], 1)).unwrap().buffer, seed)
    });
}

fn the_peers_endpoint_outlives_ours(setup: Setup) {
    let [a, b] = two_workers(setup, &[]);
    let ours = a.connect(b.address()).unwrap();
    ours.report().unwrap();
    let theirs = b.connect(a.address()).unwrap();
    finish(&[&a, &b], ours.close()).unwrap();

    let receive = a.tag_receive(vec![0; 4 << 20], 1);
    finish(&[&a, &b], theirs.tag_send(pattern(1, 4 << 20), 1)).unwrap();
    finish(&[&a, &b], theirs.close()).unwrap();
    assert_pattern(&finish(&[&a, &b], receive).unwrap().buffer, 1);
}

fn a_close_waits_for_a_rendezvous(setup: Setup) {
    let [a, b] = two_workers(setup, &[]);
    let endpoint = a.connect(b.address()).unwrap();
    drop(endpoint.tag_send(pattern(1, 4 << 20), 1));
    drop(endpoint.tag_send(b"", 2));
    let mut close = endpoint.close();
    finish(&[&a, &b], b.tag_receive(vec![], 2)).unwrap();
    assert!(!close.test());

    let receive = b.tag_receive(vec![0; 4 << 20], 1);
    finish(&[&a, &b], close).unwrap();
    drop(a);
    assert_pattern(&wait(receive).unwrap().buffer, 1);
}

fn a_close_gives_up_at_its_time_out(setup: Setup) {
    let [a, b] = two_workers(setup, &[("CLOSE_TIMEOUT", "100ms"), ("RNDV_THRESH", "inf")]);
    let endpoint = a.connect(b.address()).unwrap();
    let send = endpoint.tag_send(vec![0; 64 << 20], 1);
    assert_eq!(wait(endpoint.close()).unwrap_err().error, Error::CloseTimedOut);
    assert_eq!(send.wait().unwrap_err().error, Error::CloseTimedOut);
}

fn an_abort_cancels_ours_and_fails_the_peers(setup: Setup) {
    let [a, b] = two_workers(setup, &[]);
    let ours = a.connect(b.address()).unwrap();
    ours.report().unwrap();
    let theirs = b.connect(a.address()).unwrap();
    let (mut send, their_send) =
        (ours.tag_send(vec![0; 4 << 20], 1), theirs.tag_send(vec![0; 4 << 20], 1));
    ours.abort();
    assert!(send.test());
    assert_eq!(send.wait().unwrap_err().error, Error::Cancelled);
    assert!(matches!(wait(their_send).unwrap_err().error, Error::ConnectionLost(_)));

    // A new endpoint makes a new connection.
    drop(a.connect(b.address()).unwrap().tag_send(b"again", 2));
    assert_eq!(finish(&[&a, &b], b.tag_receive(vec![0; 5], 2)).unwrap().buffer, b"again");
}

fn many_peers_are_all_heard(setup: Setup) {
    let context = setup.context(&[]);
    let (server, clients) =
        (context.worker().unwrap(), [(); 20].map(|()| context.worker().unwrap()));
    let endpoints = clients.each_ref().map(|client| client.connect(server.address()).unwrap());
    for round in 0..3 {
        for (tag, endpoint) in (0..).zip(&endpoints) {
            endpoint.tag_send_blocking(&[round], tag, far_off()).unwrap();
        }
        (0..20).for_each(|tag| {
            assert_eq!(wait(server.tag_receive(vec![9], tag)).unwrap().buffer, [round])
        });
        // Long enough for every ring to be taken for idle.
        assert_eq!((0..10_000).map(|_| server.progress()).sum::<usize>(), 0);
    }
}

fn a_worker_that_is_gone_is_unreachable(setup: Setup) {
    let [a, b] = two_workers(setup, &[]);
    let address = b.address().clone();
    drop(b);
    let endpoint = a.connect(&address).unwrap();
    let error = wait(endpoint.tag_send(b"", 1)).unwrap_err().error;
    assert!(matches!(&error, Error::Unreachable(text) if text.contains("refused")), "{error}");
    assert_eq!(endpoint.status(), Err(error));
}

#[test]
fn workers_with_no_transport_in_common_say_so_at_once() {
    let [a, b] = [Setup::shm(), Setup::tcp()].map(|setup| setup.context(&[]).worker().unwrap());
    let error = a.connect(b.address()).unwrap_err().to_string();
    assert!(
        error.ends_with("no transport leads there (shm/memory: the peer has only tcp)"),
        "{error}"
    );
}

#[test]
fn a_damaged_address_is_refused() {
    let worker = context(&[]).unwrap().worker().unwrap();
    let bytes = worker.address().as_bytes();
    for index in 0..bytes.len() {
        let mut damaged = bytes.to_vec();
        damaged[index] ^= 4;
        for bad in [&damaged, &bytes[..index]] {
            assert!(
                matches!(Address::from_bytes(bad), Err(Error::BadAddress(_))),
                "at byte {index}"
            );
        }
    }
    let padded = [bytes, &[0; 100]].concat();
    assert_eq!(Address::from_bytes(&padded).unwrap().as_bytes(), bytes);
}

/// A worker that listens on a known port.
fn worker_with_port() -> (Worker, u16) {
    let mut attempts = (0..100).filter_map(|_| {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Some((Setup::tcp().context(&[("TCP_PORT_RANGE", &port.to_string())]).worker().ok()?, port))
    });
    attempts.next().unwrap()
}

#[test]
fn an_unknown_client_is_dropped_and_harms_nobody() {
    let (worker, port) = worker_with_port();
    worker.address();
    let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    for bytes in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"UCRC\x09\0\0\0",
        b"UCRC\x02\0\x02\0\xff\xff",
        b"UCRC\x02\0\x02\0\x06\0",
    ] {
        let mut unknown_client = TcpStream::connect(("127.0.0.1", port)).unwrap();
        unknown_client.set_read_timeout(Some(PATIENCE)).unwrap();
        unknown_client.write_all(bytes).unwrap();
        let end = unknown_client.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    let endpoint = worker.connect(worker.address()).unwrap();
    wait(endpoint.tag_send(b"fine", 1)).unwrap();
    assert_eq!(wait(worker.tag_receive(vec![0; 4], 1)).unwrap().buffer, b"fine");
}

#[test]
fn another_worker_at_the_port_is_not_taken_for_the_peer() {
    let (first, port) = worker_with_port();
    let (address, range) = (first.address().clone(), port.to_string());
    let context = Setup::tcp().context(&[("TCP_PORT_RANGE", &range)]);
    let taken = context.worker().unwrap_err().to_string();
    assert!(taken.contains(&format!("UCX_TCP_PORT_RANGE={port}-{port}")), "{taken}");

    drop(first);
    let mut second = None;
    progress_until(&[], || context.worker().map(|worker| second = Some(worker)).is_ok());
    let second = second.unwrap();
    second.address();
    let error = second.connect(&address).unwrap().report().unwrap_err().to_string();
    assert!(error.contains("this is not the worker that the address names"), "{error}");
}

fn a_close_is_not_blamed_on_the_peer_if_we_were_late(setup: Setup) {
    let [a, b] = two_workers(setup, &[("CLOSE_TIMEOUT", "10ms"), ("RNDV_THRESH", "0")]);
    let endpoint = a.connect(b.address()).unwrap();
    endpoint.report().unwrap();
    drop(endpoint.tag_send(b"", 1));
    let close = endpoint.close();
    wait(b.tag_receive(vec![], 1)).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(400));
    wait(close).unwrap();
}

fn a_new_endpoint_avoids_a_connection_that_is_over(setup: Setup) {
    for _ in 0..repeats(50) {
        let [a, b] = two_workers(setup, &[]);
        let endpoint = a.connect(b.address()).unwrap();
        drop(endpoint.tag_send(b"", 1));
        finish(&[&a, &b], b.tag_receive(vec![], 1)).unwrap();
        endpoint.abort();
        let back = b.connect(a.address()).unwrap();
        let send = back.tag_send_sync(b"", 2);
        finish(&[&a, &b], a.tag_receive(vec![], 2)).unwrap();
        finish(&[&a, &b], send).unwrap();
    }
}

/// The peer withdraws an active message and leaves, and only then does our handler see it.
fn an_orderly_end_is_no_lost_connection(setup: Setup) {
    let [a, b] = two_workers(setup, &[("RNDV_THRESH", "0")]);
    let (sender, fetches) = channel();
    a.on_active_message(1, move |message| sender.send(message.receive(vec![0])).unwrap()).unwrap();
    let ours = a.connect(b.address()).unwrap();
    ours.report().unwrap();
    let theirs = b.connect(a.address()).unwrap();
    finish(&[&a, &b], ours.close()).unwrap();

    theirs.report().unwrap();
    theirs.am_send(1, &[], vec![0; 9000]).cancel();
    wait(theirs.close()).unwrap();
    drop(b);
    let mut fetch = None;
    progress_until(&[&a], || fetches.try_recv().map(|request| fetch = Some(request)).is_ok());
    assert_eq!(wait(fetch.unwrap()).unwrap_err().error, Error::Cancelled);
}

/// As the ranks of a job do, of which one is slow.
fn a_close_succeeds_after_the_peer_has_closed_and_left(setup: Setup) {
    let [a, b] = two_workers(setup, &[]);
    let (ours, theirs) = joined(&a, &b);
    let receive = b.tag_receive(vec![0], 1);
    finish(&[&a, &b], ours.tag_send("!", 1)).unwrap();
    finish(&[&a, &b], receive).unwrap();
    finish(&[&a, &b], theirs.close()).unwrap();
    drop(b);
    progress_until(&[&a], || ours.counters().unwrap().lanes.is_empty());
    wait(ours.close()).unwrap();
}

/// After an exchange of messages the receiver's kernel delays its acknowledgement, and its close is a reset.
#[test]
fn a_close_succeeds_if_the_peer_takes_the_last_message_and_leaves_at_once() {
    for _ in 0..20 {
        let [a, b] = two_workers(Setup::tcp(), &[]);
        let (ours, theirs) = joined(&a, &b);
        for (endpoint, receiver) in [(&theirs, &a), (&ours, &b)].repeat(20) {
            endpoint.tag_send_blocking(b"!", 1, far_off()).unwrap();
            receiver.tag_receive_blocking(&mut [0], 1, far_off()).unwrap();
        }
        let close = ours.close();
        drop(b);
        wait(close).unwrap();
    }
}
