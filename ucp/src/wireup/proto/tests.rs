//! The frames of each handshake. The test is the peer, and runs the manager itself, so there is no
//! service thread and no transport.

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::fork::Fd;
use uct::Parcel;

use super::*;
use crate::Address;
use crate::wireup::channel::Channel;
use crate::wireup::message::Request;
use crate::wireup::negotiation::{LocalWorker, Negotiation, Step};
use crate::wireup::target::Target;
use crate::wireup::{ControlEvent, EndpointOptions, WireupEvent};

fn manager() -> ConnectionManager {
    let local = LocalWorker::for_test(1);
    let socket = Target::Unix(local.address.worker_id()).listen().unwrap();
    ConnectionManager::new(Arc::new(local), vec![socket], Vec::new()).unwrap()
}

/// Runs `managers` until `find` gives something.
fn run_until<T>(
    managers: &mut [&mut ConnectionManager],
    mut find: impl FnMut(&[&mut ConnectionManager]) -> Option<T>,
) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = find(managers) {
            return found;
        }
        assert!(Instant::now() < deadline, "nothing has come");
        managers.iter_mut().for_each(|manager| _ = manager.run(Instant::now()));
    }
}

fn next_event(manager: &mut ConnectionManager) -> WireupEvent {
    run_until(&mut [manager], |managers| managers[0].mailbox.take())
}

/// Sends `frame`, and returns the manager's answer.
fn ask(manager: &mut ConnectionManager, channel: &mut Channel, frame: impl Into<Frame>) -> Frame {
    channel.send(frame).unwrap();
    run_until(&mut [manager], |_| channel.receive().unwrap())
}

/// Dials the manager's worker as `peer`, and returns the socket with the answer to the `Hello`.
fn greet(
    manager: &mut ConnectionManager,
    peer: &LocalWorker,
    to: Credentials,
) -> (Channel, Message) {
    let mut channel = Channel::new(Target::Unix(to.worker).dial().unwrap());
    let hello = Message::Hello {
        to,
        from: peer.address.identity_bytes(),
        control: 1,
        is_watched: true,
        age: Duration::ZERO,
    };
    let answer = ask(manager, &mut channel, hello).message;
    (channel, answer)
}

/// Makes a connection as `peer`, and returns its socket and its id.
fn connect(
    manager: &mut ConnectionManager,
    peer: &LocalWorker,
    detaches: bool,
) -> (Channel, ControlId) {
    let address = manager.local.address.clone();
    let (mut channel, welcome) = greet(manager, peer, Credentials::of(&address));
    assert!(matches!(welcome, Message::Welcome { .. }), "{welcome:?}");
    let Ok(Step::Send(mut offer)) = Negotiation::new(address, true).start(peer) else {
        panic!("no offer")
    };
    offer.parcels.push(Parcel::default());
    assert_eq!(ask(manager, &mut channel, offer).message, Message::Answer { refusals: vec![None] });
    assert!(!manager.mailbox.has_mail());
    channel.send(Message::Ready { detaches }).unwrap();
    let WireupEvent::Connected { control, .. } = next_event(manager) else {
        panic!("not connected")
    };
    (channel, control)
}

fn request(
    manager: &ConnectionManager,
    peer: &LocalWorker,
    id: ControlId,
    request: Request,
) -> Message {
    let (to, from) = (Credentials::of(&manager.local.address), peer.address.worker_id());
    Message::Request { to, from, control: id.to_bits(), request }
}

fn expect_loss(manager: &mut ConnectionManager, control: ControlId) {
    let event = next_event(manager);
    assert!(matches!(event, WireupEvent::Control(id, ControlEvent::Lost(_)) if id == control));
}

#[test]
fn a_kept_socket_carries_requests_and_its_loss_ends_the_connection() {
    let (manager, peer) = (&mut manager(), LocalWorker::for_test(1));
    let (mut channel, control) = connect(manager, &peer, false);
    assert_eq!(
        peer::take_unclaimed(manager, &peer.address, EndpointOptions::default()),
        Some(control)
    );
    let key = Request::Key { region: 1, resource: 0 };
    for (asked, status) in [(Request::Ping, 0), (key, ucs::Status::InvalidAddress.code())] {
        let message = request(manager, &peer, control, asked);
        assert_eq!(ask(manager, &mut channel, message).message, Message::Reply { status });
    }
    drop(channel);
    expect_loss(manager, control);
}

#[test]
fn a_detached_connection_answers_dials_until_a_hangup() {
    let (manager, peer) = (&mut manager(), LocalWorker::for_test(1));
    let (_, control) = connect(manager, &peer, true);
    assert!(manager.controls[control].socket.is_none());
    let dial = |manager: &mut ConnectionManager, from: &LocalWorker, asked| {
        let socket = Target::Unix(manager.local.address.worker_id()).dial().unwrap();
        let message = request(manager, from, control, asked);
        ask(manager, &mut Channel::new(socket), message).message
    };
    assert_eq!(dial(manager, &LocalWorker::for_test(1), Request::Hangup), Message::Gone);
    assert_eq!(dial(manager, &peer, Request::Ping), Message::Reply { status: 0 });
    assert!(!manager.mailbox.has_mail());
    dial(manager, &peer, Request::Hangup);
    expect_loss(manager, control);
    assert_eq!(dial(manager, &peer, Request::Ping), Message::Gone);
}

#[test]
fn a_ping_that_finds_nobody_listening_ends_the_connection() {
    let (manager, peer) = (&mut manager(), LocalWorker::for_test(1));
    let (_, control) = connect(manager, &peer, true);
    established::ping(manager, control);
    expect_loss(manager, control);
}

#[test]
fn a_hello_with_the_wrong_token_is_refused() {
    let manager = &mut manager();
    let to = Credentials { token: [0; 2], ..Credentials::of(&manager.local.address) };
    let (_, answer) = greet(manager, &LocalWorker::for_test(1), to);
    assert_eq!(
        answer,
        Message::Refusal { reason: "this is not the worker that the address names".to_owned() }
    );
    assert!(manager.controls.is_empty());
}

#[test]
fn dials_that_cross_make_one_connection() {
    let (mut a, mut b) = (manager(), manager());
    let dial = |from: &mut ConnectionManager, to: &ConnectionManager| {
        let id = peer::connect(from, &to.local.address, EndpointOptions::default(), Instant::now());
        from.start_queued_dials();
        id
    };
    let ids = [dial(&mut a, &b), dial(&mut b, &a)];
    run_until(&mut [&mut a, &mut b], |managers| {
        managers.iter().all(|it| it.mailbox.has_mail()).then_some(())
    });
    for (mut manager, id) in [a, b].into_iter().zip(ids) {
        assert!(
            matches!(next_event(&mut manager), WireupEvent::Connected { control, .. } if control == id)
        );
        assert_eq!(manager.controls.len(), 1);
    }
}

#[test]
fn a_listener_waits_for_the_program() {
    let (manager, peer) = (&mut manager(), LocalWorker::for_test(1));
    let (_, address) = server::open(manager, ([127, 0, 0, 1], 0).into()).unwrap();
    let dial = || Channel::new(Fd::from(OwnedFd::from(TcpStream::connect(address).unwrap())));
    let (from, mut control) = (peer.address.identity_bytes(), dial());
    control
        .send(Message::Connect { from, client_id: Some(9), control: 1, is_watched: true })
        .unwrap();
    let WireupEvent::Client(_, client) = next_event(manager) else { panic!("no client") };
    assert_eq!(client.client_id, Some(9));
    assert!(control.receive().unwrap().is_none());
    server::accept(manager, client, true).unwrap();
    let answer = run_until(&mut [manager], |_| control.receive().unwrap());
    assert!(matches!(answer.message, Message::Accepted { .. }), "{answer:?}");
}

#[test]
fn a_client_hears_the_reason_for_its_rejection() {
    let (mut server, mut client) = (manager(), manager());
    let (_, address) = server::open(&mut server, ([127, 0, 0, 1], 0).into()).unwrap();
    client::connect(
        &mut client,
        address,
        &Address::placeholder(address.to_string()),
        EndpointOptions::default(),
    );
    let event = run_until(&mut [&mut server, &mut client], |managers| managers[0].mailbox.take());
    let WireupEvent::Client(_, mut waiting) = event else { panic!("no client") };
    waiting.reject("not today");
    let WireupEvent::Control(_, ControlEvent::Lost(error)) = next_event(&mut client) else {
        panic!("not lost")
    };
    assert_eq!(error, Error::Rejected(format!("{address}: not today").into()));
}
