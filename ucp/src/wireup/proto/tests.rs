//! The frames of each handshake. The test is the peer, and runs the manager itself, so there is no
//! service thread and no transport.

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::fork::Fd;

use super::*;
use crate::wireup::channel::Channel;
use crate::wireup::negotiation::{LocalWorker, Negotiation, Step};
use crate::wireup::target::Target;
use crate::wireup::{ControlEvent, EndpointOptions, WireupEvent};

fn manager() -> ConnectionManager {
    let local = LocalWorker::for_test(1);
    let socket = Target::Unix(local.address.worker_id()).listen().unwrap();
    ConnectionManager::new(Arc::new(local), vec![socket]).unwrap()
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
    let hello =
        Message::Hello { to, from: peer.address.identity_bytes(), control: 1, is_watched: true };
    let answer = ask(manager, &mut channel, hello).message;
    (channel, answer)
}

#[test]
fn a_callee_connects_answers_requests_and_reports_the_loss() {
    let (manager, peer) = (&mut manager(), LocalWorker::for_test(1));
    let address = manager.local.address.clone();
    let (mut channel, welcome) = greet(manager, &peer, Credentials::of(&address));
    assert!(matches!(welcome, Message::Welcome { .. }), "{welcome:?}");
    let Ok(Step::Send(offer)) = Negotiation::new(address, true).start(&peer) else {
        panic!("no offer")
    };
    assert_eq!(ask(manager, &mut channel, offer).message, Message::Answer { refusals: vec![None] });
    assert!(!manager.mailbox.has_mail());
    channel.send(Message::Ready).unwrap();
    let WireupEvent::Connected { control, .. } = next_event(manager) else {
        panic!("not connected")
    };

    assert_eq!(peer::connect(manager, &peer.address, EndpointOptions::default()), control);
    assert_eq!(ask(manager, &mut channel, Message::Ping).message, Message::Pong);
    let reply = ask(manager, &mut channel, Message::KeyRequest { region: 1, resource: 0 }).message;
    assert_eq!(reply, Message::KeyReply { status: ucs::Status::InvalidAddress.code() });
    drop(channel);
    assert!(
        matches!(next_event(manager), WireupEvent::Control(id, ControlEvent::Lost(_)) if id == control)
    );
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
    let dial = |from: &mut _, to: &ConnectionManager| {
        peer::connect(from, &to.local.address, EndpointOptions::default())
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
fn a_listener_pairs_a_clients_sockets_and_waits_for_the_program() {
    let (manager, peer) = (&mut manager(), LocalWorker::for_test(1));
    let (_, address) = server::open(manager, ([127, 0, 0, 1], 0).into()).unwrap();
    let dial = || Channel::new(Fd::from(OwnedFd::from(TcpStream::connect(address).unwrap())));
    let connect = |cookie| Message::Connect {
        from: peer.address.identity_bytes(),
        client_id: Some(9),
        cookie,
        is_watched: true,
    };
    let (mut lane, mut control) = (dial(), dial());
    assert_eq!(
        ask(manager, &mut lane, Message::LaneSocket { cookie: 5 }).message,
        Message::LaneWelcome
    );
    assert!(matches!(ask(manager, &mut dial(), connect(Some(6))).message, Message::Refusal { .. }));

    control.send(connect(Some(5))).unwrap();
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
        &Address::placeholder(address),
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
