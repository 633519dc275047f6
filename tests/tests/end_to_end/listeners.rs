//! Clients and servers: listening, dialling, accepting, rejecting, and hearing of failures.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucp::{ConnectionRequest, Endpoint, Error, Listener, Worker};
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, encrypted, named],
    a_client_is_served_over_both_ip_versions,
    any_worker_can_accept_after_the_listener_has_gone,
    each_client_of_many_gets_its_own_stream,
    a_failure_handler_is_called_once_and_last,
    a_failure_handler_is_not_called_for_our_own_close,
);

fn worker(setup: Setup) -> Worker {
    setup.context(&[]).worker().unwrap()
}

fn listen(worker: &Worker) -> Listener {
    worker.listen("127.0.0.1:0".parse().unwrap()).unwrap()
}

fn next(listener: &Listener) -> ConnectionRequest {
    listener.next_blocking(far_off()).unwrap()
}

/// Why a client's first operation fails.
fn refusal(endpoint: &Endpoint) -> Error {
    wait(endpoint.tag_send("hello?", 1)).unwrap_err().error
}

fn a_client_is_served_over_both_ip_versions(setup: Setup) {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let client = setup.context(&[]).worker_builder().client_id(77).single().unwrap();
        let server = worker(setup);
        let listener = server.listen(address.parse().unwrap()).unwrap();
        let endpoint = client.dial(listener.local_address()).unwrap();
        let early = endpoint.tag_send(pattern(1, 1 << 20), 1);

        let request = next(&listener);
        assert_eq!(request.client_id(), Some(77));
        let (from, accepted) = (request.client_address(), server.accept(request).unwrap());
        let receive = server.tag_receive(vec![0; 1 << 20], 1);
        finish(&[&client, &server], early).unwrap();
        assert_pattern(&finish(&[&client, &server], receive).unwrap().buffer, 1);

        let (ours, theirs) = (endpoint.report().unwrap(), accepted.report().unwrap());
        let ends = (Some(from), Some(listener.local_address()));
        assert_eq!((ours.local_address, ours.peer_address), ends);
        assert_eq!((theirs.peer_address, theirs.local_address), ends);
        assert_eq!(ours.peer_worker, server.address().worker_id());
        assert_eq!(ours.lanes[0].transport, setup.transport);
    }
}

#[test]
fn a_worker_can_be_its_own_client() {
    let worker = worker(Setup::loopback());
    let listener = listen(&worker);
    let client = worker.dial(listener.local_address()).unwrap();
    let request = next(&listener);
    assert_eq!(request.client_id(), None);
    let server = worker.accept(request).unwrap();
    wait(client.stream_send("ping")).unwrap();
    assert_eq!(wait(server.stream_receive_all(vec![0; 4])).unwrap().buffer, b"ping");
    assert_eq!(client.stream_take(), Ok(None));
}

fn any_worker_can_accept_after_the_listener_has_gone(setup: Setup) {
    let (client, porter) = (worker(setup), worker(setup));
    let listener = listen(&porter);
    let endpoint = client.dial(listener.local_address()).unwrap();
    let request = next(&listener);
    drop((listener, porter));
    let server = std::thread::spawn(move || {
        let server = worker(setup);
        let accepted = server.accept(request).unwrap();
        wait(accepted.stream_send("welcome")).unwrap();
        wait(accepted.close()).unwrap();
    });
    assert_eq!(wait(endpoint.stream_receive_all(vec![0; 7])).unwrap().buffer, b"welcome");
    wait(endpoint.peer_closed()).unwrap();
    server.join().unwrap();
}

fn each_client_of_many_gets_its_own_stream(setup: Setup) {
    let (client, server) = (worker(setup), worker(setup));
    let (listener, both) = (listen(&server), [&client, &server]);
    let clients: Vec<_> = (0..40).map(|_| client.dial(listener.local_address()).unwrap()).collect();
    let accepted: Vec<_> = (0..40).map(|_| server.accept(next(&listener)).unwrap()).collect();
    (0..).zip(&clients).for_each(|(number, endpoint)| drop(endpoint.stream_send(vec![number])));
    for endpoint in &accepted {
        let number = finish(&both, endpoint.stream_receive(vec![0])).unwrap().buffer;
        drop(endpoint.stream_send(number));
    }
    for (number, endpoint) in (0..).zip(&clients) {
        assert_eq!(finish(&both, endpoint.stream_receive(vec![0])).unwrap().buffer, [number]);
    }
}

#[test]
fn a_rejection_carries_its_reason() {
    let (client, server) = (worker(Setup::tcp()), worker(Setup::tcp()));
    let listener = listen(&server);
    let address = listener.local_address();
    let rejected = |reason| Error::Rejected(format!("{address}: {reason}").into());

    let endpoint = client.dial(address).unwrap();
    next(&listener).reject("we are\nfull");
    assert_eq!(refusal(&endpoint), rejected("we are?full"));

    let endpoint = client.dial(address).unwrap();
    drop(next(&listener));
    assert_eq!(refusal(&endpoint), rejected("the server did not accept it"));

    let endpoint = client.dial(address).unwrap();
    progress_until(&[], || server.progress() > 0);
    drop(listener);
    assert_eq!(refusal(&endpoint), rejected("the server did not accept it"));
    assert!(refusal(&client.dial(address).unwrap()).to_string().contains("refused"));
}

#[test]
fn with_no_transport_in_common_both_sides_are_told() {
    let (client, server) = (worker(Setup::tcp()), worker(Setup::shm()));
    let listener = listen(&server);
    let endpoint = client.dial(listener.local_address()).unwrap();
    for error in [server.accept(next(&listener)).unwrap_err(), refusal(&endpoint)] {
        assert!(error.to_string().contains("shm/memory: the peer has only tcp"), "{error}");
    }
}

#[test]
fn a_client_gives_up_on_a_server_that_does_not_answer() {
    let client = Setup::tcp().context(&[("CONNECT_TIMEOUT", "1s")]).worker().unwrap();
    let server = worker(Setup::tcp());
    let listener = listen(&server);
    let endpoint = client.dial(listener.local_address()).unwrap();
    let request = next(&listener);
    assert!(refusal(&endpoint).to_string().contains("UCX_CONNECT_TIMEOUT"));
    assert!(matches!(refusal(&server.accept(request).unwrap()), Error::Unreachable(_)));
}

#[test]
fn what_is_no_listener_or_no_client_is_told_apart() {
    let (client, server) = (worker(Setup::tcp()), worker(Setup::tcp()));
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = client.dial(other.local_addr().unwrap()).unwrap();
    let (mut socket, _) = other.accept().unwrap();
    socket.write_all(b"SSH-2.0-something\r\n").unwrap();
    assert!(refusal(&endpoint).to_string().contains("does not speak the ucx-rs protocol"));

    let listener = listen(&server);
    let mut browser = TcpStream::connect(listener.local_address()).unwrap();
    browser.set_read_timeout(Some(PATIENCE)).unwrap();
    browser.write_all(b"GET / HT").unwrap();
    browser.read_to_end(&mut Vec::new()).unwrap();
    let soon = Instant::now() + Duration::from_millis(10);
    assert_eq!(listener.next_blocking(Some(soon)).unwrap_err(), Error::DeadlinePassed);
}

#[test]
fn an_address_that_is_taken_is_an_error_until_it_is_free() {
    let worker = worker(Setup::tcp());
    let listener = listen(&worker);
    let address: SocketAddr = listener.local_address();
    let error = worker.listen(address).unwrap_err().to_string();
    assert!(error.contains(&format!("cannot listen on {address}")) && error.contains("in use"));
    drop(worker);
    assert_eq!(listener.try_next().unwrap_err(), Error::Closed);
}

fn a_failure_handler_is_called_once_and_last(setup: Setup) {
    let (a, b) = (worker(setup), worker(setup));
    let (endpoint, calls) = (a.connect(b.address()).unwrap(), Rc::new(RefCell::new(Vec::new())));
    let mut pending = endpoint.tag_send_sync("unmatched", 1);
    let log = Rc::clone(&calls);
    endpoint.on_failure(|_| panic!("it was replaced")).unwrap();
    endpoint.on_failure(move |error| log.borrow_mut().push((error, pending.test()))).unwrap();
    endpoint.report().unwrap();
    let departure = endpoint.peer_closed();
    drop(b);
    let error = wait(departure).unwrap_err().error;
    progress_until(&[&a], || !calls.borrow().is_empty());

    let log = Rc::clone(&calls);
    endpoint.on_failure(move |error| log.borrow_mut().push((error, true))).unwrap();
    (0..100).for_each(|_| _ = a.progress());
    assert_eq!(calls.take(), [(error.clone(), true), (error, true)]);
}

fn a_failure_handler_is_not_called_for_our_own_close(setup: Setup) {
    let (a, b, witness) = (worker(setup), worker(setup), Rc::new(()));
    let [closed, aborted, _left] = [0, 1, 2].map(|_| {
        let (endpoint, witness) = (a.connect(b.address()).unwrap(), Rc::clone(&witness));
        endpoint.on_failure(move |error| panic!("{error} {witness:?}")).unwrap();
        endpoint
    });
    finish(&[&a, &b], closed.close()).unwrap();
    aborted.abort();
    drop(a);
    assert_eq!(Rc::strong_count(&witness), 1);
}
