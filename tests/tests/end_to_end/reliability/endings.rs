//! Closes and deaths at awkward moments: each operation still ends, once, and in bounded time.

use std::cell::RefCell;
use std::rc::Rc;

use ucp::{Access, Address, AtomicOperation, Endpoint, Error, RemoteKey, Result};
use ucx_tests::*;

on_transports!(
    [shm, shm_and_cma, tcp, encrypted, named],
    every_call_on_a_dead_endpoint_is_an_error,
    a_close_ends_whatever_the_peer_does,
    what_was_closed_by_force_arrives_or_fails,
    a_cancelled_receive_that_has_matched_ends_once,
);

/// Far more than a ring or a socket holds, where those are used, and little enough for a guest.
fn backlog(setup: Setup) -> usize {
    if setup.transport.ends_with("verbs") { 4 << 20 } else { 32 << 20 }
}

/// A child that makes a worker and a region, and never progresses.
fn idle_peer(setup: Setup) -> Role {
    Role::new(|parent| {
        let context = setup.context(&[]);
        let (worker, region) = (
            context.worker().unwrap(),
            context.register(vec![0; 64].into(), Access::all()).unwrap(),
        );
        parent.send(worker.address().as_bytes());
        parent.send(region.packed_key());
        parent.receive();
    })
}

fn start(role: &Role) -> (Child, Address, Vec<u8>) {
    let mut child = role.start("");
    let (address, key) = (child.line.receive_address(), child.line.receive());
    (child, address, key)
}

/// What comes of a call: at once, or once `test` finds that its request has ended.
type Outcome = Box<dyn FnMut() -> Option<Result<()>>>;

fn call_everything(endpoint: &Endpoint, key: &RemoteKey, packed: &[u8]) -> Vec<Outcome> {
    fn later<B: Send, T: 'static>(request: ucp::Request<B, T>) -> Outcome {
        let mut request = Some(request);
        Box::new(move || {
            Some(request.take_if(|it| it.test())?.wait().map(drop).map_err(Error::from))
        })
    }
    fn now<T>(result: Result<T>) -> Outcome {
        let result = result.map(drop);
        Box::new(move || Some(result.clone()))
    }
    let add = AtomicOperation::Add(1u64);
    vec![
        later(endpoint.get(vec![0], key, 0)),
        later(endpoint.tag_send(b"small", 1)),
        later(endpoint.tag_send(vec![0; 1 << 20], 1)),
        later(endpoint.tag_send_sync(b"small", 1)),
        later(endpoint.am_send(1, b"header", b"data")),
        later(endpoint.stream_send(b"bytes")),
        later(endpoint.stream_receive(vec![0; 8])),
        later(endpoint.put(b"x", key, 0)),
        later(endpoint.put_notify(b"x", key, 0, 1)),
        later(endpoint.atomic(add, key, 0)),
        later(endpoint.fetch_atomic(add, key, 0)),
        later(endpoint.flush()),
        later(endpoint.peer_closed()),
        now(endpoint.try_tag_send(b"", 1)),
        now(endpoint.try_am_send(1, b"", b"")),
        now(endpoint.try_stream_send(b"x")),
        now(endpoint.try_stream_receive(&mut [0])),
        now(endpoint.try_put(b"x", key, 0)),
        now(endpoint.fence()),
        now(endpoint.report()),
        now(endpoint.unpack_key(packed)),
    ]
}

fn every_call_on_a_dead_endpoint_is_an_error(setup: Setup) {
    let (mut child, address, packed) = start(&idle_peer(setup));
    let pair = Pair::new(setup);
    let endpoint = Rc::new(pair.a.connect(&address).unwrap());
    let key = endpoint.unpack_key(&packed).unwrap();
    let inside = Rc::new(RefCell::new(Vec::new()));
    let captured = (Rc::clone(&endpoint), key.clone(), packed.clone(), Rc::clone(&inside));
    let handler = move |_| {
        let (endpoint, key, packed, inside) = captured;
        *inside.borrow_mut() = call_everything(&endpoint, &key, &packed);
    };
    endpoint.on_failure(handler).unwrap();
    child.kill();

    // These may succeed, since the death has not been noticed.
    let before = call_everything(&endpoint, &key, &packed);
    pair.until(|| !inside.borrow().is_empty());
    for (index, mut outcome) in before.into_iter().enumerate() {
        let result = outcome();
        let is_right = matches!(result, Some(Ok(()) | Err(Error::ConnectionLost(_))));
        assert!(is_right, "call {index}: {result:?}");
    }
    let after = call_everything(&endpoint, &key, &packed);
    for (index, mut outcome) in inside.take().into_iter().chain(after).enumerate() {
        let result = outcome();
        assert!(matches!(result, Some(Err(Error::ConnectionLost(_)))), "call {index}: {result:?}");
    }
    pair.settle();
    assert_eq!(pair.a.pending().unwrap(), []);
}

fn a_close_ends_whatever_the_peer_does(setup: Setup) {
    let role = idle_peer(setup);
    let worker = setup.context(&[("CLOSE_TIMEOUT", "300ms")]).worker().unwrap();
    for fault in ["never polls", "stopped in wire-up", "stopped later", "exited"] {
        let (mut child, address, _) = start(&role);
        if fault == "stopped in wire-up" {
            child.stop();
        }
        let endpoint = worker.connect(&address).unwrap();
        if fault != "stopped in wire-up" {
            endpoint.report().unwrap();
        }
        let send = endpoint.stream_send(vec![0; backlog(setup)]);
        match fault {
            "stopped later" => child.stop(),
            "exited" => child.kill(),
            _ => {}
        }
        for error in [wait(endpoint.close()).unwrap_err().error, wait(send).unwrap_err().error] {
            let is_lost = matches!(error, Error::ConnectionLost(_));
            assert!(
                if fault == "exited" { is_lost } else { error == Error::CloseTimedOut },
                "{fault}"
            );
        }
    }
}

fn what_was_closed_by_force_arrives_or_fails(setup: Setup) {
    let size = |seed| if seed % 100 == 99 { 300_000 } else { 40 };
    let mut child = Child::spawn(|parent| {
        let worker = setup.context(&[]).worker().unwrap();
        parent.send(worker.address().as_bytes());
        let endpoint = worker.connect(&parent.receive_address()).unwrap();
        parent.receive();
        endpoint.report().unwrap();
        let _sends: Vec<_> =
            (0..1000).map(|seed| endpoint.tag_send(pattern(seed, size(seed)), seed)).collect();
        worker.progress();
        endpoint.abort();
    });
    let worker = setup.context(&[]).worker().unwrap();
    child.line.send(worker.address().as_bytes());
    let endpoint = worker.connect(&child.line.receive_address()).unwrap();
    endpoint.report().unwrap();
    let receives: Vec<_> =
        (0..1000).map(|tag| worker.tag_receive(vec![0; size(tag)], tag)).collect();
    child.line.send(b"go");
    child.join();

    assert!(matches!(wait(endpoint.peer_closed()).unwrap_err().error, Error::ConnectionLost(_)));
    for (seed, mut receive) in (0..).zip(receives) {
        // An unmatched receive belongs to no peer.
        receive.cancel();
        match wait(receive) {
            Ok(received) => assert_pattern(&received.buffer, seed),
            Err(failure) => {
                // An adapter drops what it has not sent yet.
                assert!(seed > 0 || setup.transport.ends_with("verbs"), "nothing has arrived");
                assert!(matches!(failure.error, Error::Cancelled | Error::ConnectionLost(_)));
            }
        }
    }
    assert_eq!(worker.counters().unwrap().pools.unexpected_bytes, 0);
}

fn a_cancelled_receive_that_has_matched_ends_once(setup: Setup) {
    let pair = Pair::new(setup);
    let send = pair.endpoint.tag_send(pattern(1, 2 << 20), 1);
    pair.until(|| pair.b().tag_probe(1).unwrap().is_some());
    let mut receive = pair.b().tag_receive(vec![0; 2 << 20], 1);
    receive.cancel();
    let mut buffer = pair.finish(receive).unwrap().buffer;
    assert_pattern(&buffer, 1);
    buffer.fill(0);
    pair.finish(send).unwrap();
    pair.settle();
    assert!(buffer.iter().all(|&byte| byte == 0), "it was written after its end");
}
