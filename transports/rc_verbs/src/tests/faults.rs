//! Devices that lack something, or fail, and peers that break the protocol.

use std::time::Duration;

use ucs::config::Config;
use uct::{Buffer, Envelope, Features, Flags, Status};
use uct_verbs::simulated::{Adapter, Faults, Model, Verb};
use uct_verbs::sys::{self, ibv_send_wr};
use uct_verbs::{BufferPool, CompletionQueue, Kind, Port, PortAddress, QpInitAttr, QueuePair};

use super::peer::{FIRST, Peer, Region, WINDOW, plugin};
use crate::wire::Hello;

#[track_caller]
fn assert_says(error: &uct::Error, status: Status, parts: &[&str]) {
    assert_eq!(error.status(), status, "{error}");
    assert!(parts.iter().all(|part| error.message().contains(part)), "{error}");
}

#[test]
fn the_features_follow_the_device_and_a_skipped_one_has_a_reason() {
    for atomics in [sys::IBV_ATOMIC_NONE, sys::IBV_ATOMIC_HCA, sys::IBV_ATOMIC_GLOB] {
        Adapter::plug_in(Model { atomics, ..Model::default() });
    }
    Adapter::plug_in(Model { has_rc: false, ..Model::default() });
    let devices = plugin().devices(&Config::default()).unwrap();
    let coherent = Features::ATOMIC64 | Features::COHERENT_ATOMICS;
    let all = coherent | Features::ATOMIC32;
    let features =
        [0, 1, 2].map(|index| devices[index].capabilities.clone().unwrap().features & all);
    assert_eq!(features, [Features::empty(), Features::ATOMIC64, coherent]);
    let reason = devices[3].capabilities.clone().unwrap_err();
    assert_says(&reason, Status::Unsupported, &["a queue pair for RC on sim3:1"]);
}

#[test]
fn a_failure_during_the_handshake_is_an_error_and_harms_nothing() {
    for verb in [Verb::CreateQueuePair, Verb::ConnectQueuePair, Verb::Register, Verb::PostReceive] {
        let [mut a, mut b] = Peer::pair(&[("RC_SRQ_ENABLE", "n")]);
        for faulty in [&a, &b] {
            faulty.adapter.set_faults(Faults { refuse: Some(verb), ..Faults::default() });
            let error = a.handshake(&b).map(drop).unwrap_err();
            assert!(error.message().contains(&faulty.adapter.port()), "{verb:?}: {error}");
            faulty.adapter.set_faults(Faults::default());
        }
        [&mut a, &mut b]
            .into_iter()
            .for_each(|peer| peer.wait(|it| it.counters().queue_pairs == 1));
        assert_eq!(a.flood(FIRST, 8), WINDOW);
    }
}

#[test]
fn with_little_lockable_memory_it_fails_once_or_goes_on_with_less() {
    let model = |locked_memory| Model { locked_memory, ..Model::default() };
    let error = Peer::open(Adapter::plug_in(model(64 << 10)), &[]).map(drop).unwrap_err();
    assert_says(&error, Status::NoMemory, &["cannot register 264192 bytes with sim0:1"]);

    let [mut a, mut b] = [(); 2].map(|()| Peer::new(model(1400 << 10), &[]));
    let ids = [(); 4].map(|()| a.connect(&mut b).0);
    for _ in 0..500 {
        ids.iter().for_each(|&id| _ = a.flood(id, 8000));
        a.progress();
        b.progress();
    }
    assert!(ids.iter().all(|&id| b.stats(id).received > WINDOW), "{:?}", b.stats);
}

#[test]
fn a_failed_completion_fails_one_endpoint_and_names_its_cause() {
    for shares in ["y", "n"] {
        let [mut a, mut b] = Peer::pair(&[("RC_SRQ_ENABLE", shares)]);
        let (gone, theirs) = a.connect(&mut b);
        b.interface.close(theirs).unwrap();
        a.send(gone, 8, Flags::empty());
        let parts = ["sim", ":1, queue pair 0x", "IBV_WC_RETRY_EXC_ERR", "the peer has gone"];
        assert_says(&a.failure(gone), Status::EndpointTimeout, &parts);

        let (careless, _) = a.connect(&mut b);
        let (local, remote) = (Region::new(&a, &b), Region::new(&b, &a));
        let beyond =
            Buffer { pointer: local.buffer(0).pointer.wrapping_add(1), ..local.buffer(1 << 16) };
        // SAFETY: The device checks the range before it reads it.
        let put = unsafe { a.interface.put(careless, beyond, remote.at(0, Flags::empty()), None) };
        a.count(careless, put);
        assert_says(&a.failure(careless), Status::InvalidAddress, &["IBV_WC_LOC_PROT_ERR"]);

        assert_eq!((a.stats(careless).completed, a.flood(FIRST, 8)), (0, WINDOW));
    }
}

#[test]
fn the_owner_of_a_revoked_key_hears_of_its_use() {
    let [mut a, mut b] = Peer::pair(&[]);
    let region = Region::new(&b, &a);
    let (address, key) = (region.at(0, Flags::empty()).address, region.key);
    drop(region.registration);
    let target = uct::transport::Target { key: &key, address, flags: Flags::empty() };
    // SAFETY: The bytes are static.
    let put = unsafe { a.interface.put(FIRST, Buffer::new(b"x".as_ptr(), 1), target, None) };
    a.count(FIRST, put);
    assert_says(&b.failure(FIRST), Status::Io, &["the peer used a key that is not valid"]);
}

#[test]
fn a_refused_post_fails_the_endpoint_and_completes_nothing() {
    let [mut a, _b] = Peer::pair(&[]);
    a.send(FIRST, 8, Flags::MORE);
    a.adapter.set_faults(Faults { refuse: Some(Verb::PostSend), ..Faults::default() });
    assert_says(&a.failure(FIRST), Status::Io, &["cannot post a send"]);
    assert_eq!(a.stats(FIRST).completed, 0);
    a.interface.close(FIRST).unwrap();
    a.wait(|peer| peer.counters().queue_pairs == 0);
}

#[test]
fn a_flap_within_the_retry_time_harms_nothing() {
    let [mut a, mut b] = Peer::pair(&[("RC_TIMEOUT", "100s")]);
    b.adapter.set_link(false);
    assert_eq!(a.flood(FIRST, 8), WINDOW);
    assert!(b.is_woken(Duration::from_secs(20)));
    b.progress();
    assert!(b.stats(FIRST).failure.is_none() && b.stats(FIRST).received == 0);
    b.adapter.set_link(true);
    b.wait(|peer| peer.stats(FIRST).received == WINDOW);
    assert!(b.send(FIRST, 8, Flags::empty()));
}

#[test]
fn a_port_that_keeps_another_gid_fails_its_endpoints() {
    let [mut a, _b] = Peer::pair(&[("RC_TIMEOUT", "1ms")]);
    a.adapter.renumber();
    assert_says(&a.failure(FIRST), Status::Unreachable, &["sim0:1: the port has lost its GID"]);
}

#[test]
fn a_lost_link_wakes_the_host_and_fails_its_endpoints_after_what_arrived() {
    let [mut a, mut b] = Peer::pair(&[("RC_TIMEOUT", "1ms")]);
    a.flood(FIRST, 8);
    b.adapter.set_link(false);
    assert!(b.is_woken(Duration::from_secs(20)));
    assert_says(&b.failure(FIRST), Status::Unreachable, &["sim1:1: the link went down"]);
    assert_eq!(b.stats(FIRST).received, WINDOW);

    b.adapter.set_link(true);
    let (ours, theirs) = a.connect(&mut b);
    assert_eq!(a.flood(ours, 8), WINDOW);
    b.wait(|peer| peer.stats(theirs).received == WINDOW);
    while !b.interface.arm().unwrap() {
        b.progress();
    }
    b.adapter.set_link(false);
    assert!(b.is_woken(Duration::from_secs(20)));
    assert_eq!(b.failure(theirs).status(), Status::Unreachable);
}

#[test]
fn a_dead_device_fails_every_endpoint_and_takes_no_more() {
    let [mut a, mut b] = Peer::pair(&[]);
    let (second, _) = a.connect(&mut b);
    let [late, _] = a.handshake(&b).unwrap();
    a.adapter.announce(sys::IBV_EVENT_DEVICE_FATAL);
    for id in [FIRST, second] {
        assert_says(&a.failure(id), Status::Io, &["sim0:1: the device failed"]);
    }
    assert!(a.interface.attach(uct::EndpointId(9), late).is_err());
    assert!(a.interface.arm().unwrap() && !a.is_woken(Duration::ZERO));
}

#[test]
fn a_message_fits_the_smaller_of_the_two_buffer_sizes() {
    let [mut a, mut b] =
        ["8K", "1K"].map(|size| Peer::new(Model::default(), &[("RC_SEG_SIZE", size)]));
    a.connect(&mut b);
    let envelope = Envelope { word: 0, id: 0, flags: Flags::empty() };
    let error = a.interface.send_short(FIRST, envelope, &[0; 1017]).unwrap_err();
    assert_says(&error, Status::ExceedsLimit, &["limit of 1016"]);
    assert!(a.send(FIRST, 1016, Flags::empty()));
    b.wait(|peer| peer.stats(FIRST).received == 1);
}

#[test]
fn a_malformed_message_fails_its_endpoint_and_ends_delivery() {
    for (opcode, length, credits, fault) in [
        (sys::IBV_WR_SEND, 8, 0u32, "no immediate"),
        (sys::IBV_WR_SEND_WITH_IMM, 7, 0, "truncated"),
        (sys::IBV_WR_SEND_WITH_IMM, 8, 1, "more credits"),
        (sys::IBV_WR_SEND_WITH_IMM, 8257, 0, "IBV_WC_LOC_LEN_ERR"),
    ] {
        let [mut a, mut b] = Peer::pair(&[]);
        let port = Port::open(&a.adapter.port(), &Config::default(), &uct_verbs::RC).unwrap();
        let pool = BufferPool::new(&port, 9000, 1).unwrap();
        let (pair, id) = connect_by_hand(&port, &mut b);
        let good = (sys::IBV_WR_SEND_WITH_IMM, 8, 0);
        for (opcode, length, credits) in [good, (opcode, length, credits), good] {
            let mut part = pool.sge(0, length);
            let (sg_list, imm_data) = (&raw mut part, credits.to_be());
            let mut request =
                ibv_send_wr { opcode, sg_list, imm_data, num_sge: 1, ..Default::default() };
            // SAFETY: The pool outlives the queue pair.
            unsafe { pair.post_send(&mut request) }.unwrap();
        }
        assert_says(&b.failure(id), Status::Io, &["queue pair 0x", fault]);
        assert_eq!(b.stats(id).received, 1);
        assert_eq!(a.flood(FIRST, 8), WINDOW);
        b.wait(|peer| peer.stats(FIRST).received == WINDOW);
    }
}

fn connect_by_hand(port: &Port, peer: &mut Peer) -> (QueuePair, uct::EndpointId) {
    let queue = &CompletionQueue::new(port, 16, None).unwrap();
    let pair = QueuePair::new(port, QpInitAttr::simple(Kind::Connected, 4, 1, queue)).unwrap();
    let hello = Hello { number: pair.number(), psn: 0, window: 16, segment: 512, reads: 0 };
    let (endpoint, answer) =
        peer.connector.accept(&port.address().to_bytes(), hello.to_parcel()).unwrap();
    let (theirs, address) = (Hello::parse(&answer).unwrap(), peer.connector.address().unwrap());
    let path = port.path_to(&PortAddress::parse(&address).unwrap()).unwrap();
    let params = uct_verbs::ConnectParams::simple(path, theirs.number);
    pair.connect(&uct_verbs::ConnectParams { rq_psn: theirs.psn, ..params }).unwrap();
    (pair, peer.attach(endpoint))
}
