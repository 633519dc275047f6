//! What goes wrong with networks, peers and adapters, and what becomes of the endpoints.

use ucs::config::Config;
use uct::{EndpointId, Flags, Status};
use uct_verbs::simulated::{Adapter, Faults, Model, Verb};
use uct_verbs::sys;

use crate::support::*;

fn cut() -> Faults {
    Faults { drop: 1.0, ..Faults::default() }
}

#[test]
fn everything_arrives_over_a_bad_network() {
    let (mut a, mut b) = pair();
    let faults = Faults { drop: 0.05, duplicate: 0.05, reorder: 0.2, ..Faults::default() };
    a.adapter.set_faults(faults);
    b.adapter.set_faults(faults);
    a.stream(&mut b, 0, 2000, 1000);
    b.stream(&mut a, 0, 2000, 8);
    assert!(a.adapter.counters().dropped > 50 && b.adapter.counters().dropped > 50);
}

#[test]
fn a_loss_is_repaired_while_the_sender_does_not_progress() {
    let (mut a, mut b) = pair();
    a.adapter.set_faults(cut());
    a.ping(0);
    assert!(a.adapter.counters().dropped > 0);
    a.adapter.set_faults(Faults::default());
    eventually("the repeat", || {
        b.progress();
        b.ends[&0].received == 1
    });
}

#[test]
fn a_flush_ends_while_the_receiver_does_not_progress() {
    let (mut a, _b) = pair();
    for _ in 0..100 {
        a.ping(0);
        a.flush(0);
    }
}

#[test]
fn a_lost_ack_is_repeated_at_the_close() {
    let (mut a, mut b) = pair();
    b.adapter.set_faults(cut());
    a.stream(&mut b, 0, 1, 8);
    a.adapter.set_faults(cut());
    b.adapter.set_faults(Faults::default());
    drop(b);
    a.flush(0);
}

#[test]
fn silent_peers_do_not_hold_up_the_others() {
    let (mut a, mut b) = pair();
    let mut silent = Host::new();
    silent.adapter.set_faults(cut());
    for id in 1..=40 {
        a.connect(&mut silent, id).unwrap();
        while a.send(id, 4000, Flags::empty()).unwrap() {}
    }
    a.stream(&mut b, 0, 5000, 4000);

    silent.adapter.set_faults(Faults::default());
    (1..=40).for_each(|id| a.stream(&mut silent, id, 1, 8));
}

#[test]
fn a_peer_that_stays_silent_times_out_alone() {
    let mut a = Host::with(Model::default(), &[("UCX_UD_TIMEOUT", "500ms")]).unwrap();
    let (mut b, mut gone) = (Host::new(), Host::new());
    a.connect(&mut b, 0).unwrap();
    a.connect(&mut gone, 1).unwrap();
    let number = format!("{:#x}", gone.queue_pair());
    drop(gone);
    eventually("a send to fail", || a.send(1, 8, Flags::empty()).is_err());
    let error = a.await_failure(1);
    assert_eq!(error.status(), Status::EndpointTimeout);
    assert_says(&error, &["sim0:1", &number, "UCX_UD_VERBS_TIMEOUT=500ms"]);
    assert!(a.interface.flush(EndpointId(1)).is_err());
    a.stream(&mut b, 0, 100, 8);
}

#[test]
fn the_host_is_told_of_a_silence() {
    let (mut a, gone) = pair();
    drop(gone);
    a.ping(0);
    eventually("two reports", || {
        a.progress();
        a.ends[&0].silences == [1, 2]
    });
    assert_eq!(a.ends[&0].failure, None);
}

#[test]
fn a_failed_send_fails_its_endpoint_alone() {
    let (mut a, mut b) = pair();
    let mut lost = Host::new();
    a.connect(&mut lost, 1).unwrap();
    let fail_datagrams_to = Some(lost.queue_pair());
    // The other endpoint's datagrams are behind the bad one, and are flushed with it.
    a.adapter.set_faults(Faults { hold_sends: true, ..Faults::default() });
    [0, 1, 0, 0].into_iter().for_each(|id| a.ping(id));
    a.adapter.set_faults(Faults { fail_datagrams_to, ..Faults::default() });

    let number = format!("queue pair {:#x}", a.queue_pair());
    assert_says(&a.await_failure(1), &["sim0:1", &number, "IBV_WC_LOC_QP_OP_ERR", "not accept"]);
    a.stream(&mut b, 0, 2000, 100);
    b.stream(&mut a, 0, 2000, 100);
    assert_eq!(a.adapter.counters().overflows, 0);
}

#[test]
fn a_queue_pair_that_keeps_failing_is_given_up() {
    for verb in [Verb::PostSend, Verb::PostReceive] {
        let (mut a, mut b) = pair();
        a.adapter.set_faults(Faults { refuse: Some(verb), ..Faults::default() });
        let sender = if verb == Verb::PostSend { &mut a } else { &mut b };
        while sender.send(0, 8, Flags::empty()) == Ok(true) {}
        assert_says(&a.await_failure(0), &["sim", "queue pair", "cannot post"]);
        assert!(a.connect(&mut b, 1).is_err());
    }
}

#[test]
fn a_brief_flap_harms_nothing() {
    let (mut a, mut b) = pair();
    a.adapter.set_link(false);
    a.ping(0);
    std::thread::sleep(std::time::Duration::from_millis(100));
    a.adapter.set_link(true);
    a.stream(&mut b, 0, 100, 8);
}

#[test]
fn a_port_that_goes_down_fails_its_endpoints_until_it_is_back() {
    let (mut a, mut b) = pair();
    b.ping(0);
    b.flush(0);
    a.adapter.set_link(false);
    assert_says(&a.await_failure(0), &["sim0:1", "the link went down"]);
    assert_eq!(a.ends[&0].received, 1);
    assert_says(&a.connect(&mut b, 1).unwrap_err(), &["the link went down"]);

    a.adapter.set_link(true);
    eventually("a new connection", || a.connect(&mut b, 1).is_ok());
    a.stream(&mut b, 1, 100, 8);
}

#[test]
fn a_device_that_fails_takes_its_endpoints_with_it() {
    let (mut a, _b) = pair();
    a.adapter.announce(sys::IBV_EVENT_DEVICE_FATAL);
    assert_says(&a.await_failure(0), &["sim0:1", "the device failed"]);
    assert!(a.send(0, 8, Flags::empty()).is_err());
}

#[test]
fn the_smaller_mtu_is_the_limit() {
    let small = Model { mtu: sys::IBV_MTU_1024, ..Model::default() };
    let (mut a, mut b) = (Host::new(), Host::with(small, &[]).unwrap());
    a.connect(&mut b, 0).unwrap();
    assert_eq!(a.send(0, 997, Flags::empty()).unwrap_err().status(), Status::ExceedsLimit);
    a.stream(&mut b, 0, 10, 996);
}

#[test]
fn an_unsuitable_device_is_listed_with_the_reason() {
    Adapter::plug_in(Model { has_ud: false, ..Model::default() });
    Adapter::plug_in(Model { mtu: sys::IBV_MTU_256, ..Model::default() });
    Adapter::plug_in(Model { has_rc: false, has_srq: false, ..Model::default() });
    let devices = plugin().devices(&Config::default()).unwrap();
    let reason = |index: usize| devices[index].capabilities.clone().unwrap_err();
    assert_says(&reason(0), &["cannot create a queue pair for UD on sim0:1"]);
    assert_says(&reason(1), &["MTU of 256 bytes"]);
    assert_eq!(devices[2].capabilities.as_ref().unwrap().max_packed, 4068);
}

#[test]
fn too_little_locked_memory_is_one_error_and_shorter_queues_fit() {
    let model = || Model { locked_memory: 64 << 10, mtu: sys::IBV_MTU_1024, ..Model::default() };
    let error = Host::with(model(), &[]).map(drop).unwrap_err();
    assert_says(&error, &["cannot register 557056 bytes with sim0:1"]);

    let short = [("UCX_UD_RX_QUEUE_LEN", "32"), ("UCX_UD_TX_QUEUE_LEN", "16")];
    let (mut a, mut b) = (Host::with(model(), &short).unwrap(), Host::new());
    a.connect(&mut b, 0).unwrap();
    b.stream(&mut a, 0, 1000, 900);
}

#[test]
fn a_route_that_cannot_be_made_fails_the_handshake() {
    let (mut a, mut b) = (Host::new(), Host::new());
    a.adapter.set_faults(Faults { refuse: Some(Verb::CreateAddressHandle), ..Faults::default() });
    assert_says(&a.connect(&mut b, 0).unwrap_err(), &["cannot reach", "sim0:1"]);
    assert_says(&b.connect(&mut a, 0).unwrap_err(), &["cannot reach", "sim0:1"]);
}

#[test]
fn nothing_is_left_on_the_adapter() {
    let (mut a, mut b) = pair();
    a.stream(&mut b, 0, 100, 8);
    a.adapter.set_faults(Faults { hold_sends: true, ..Faults::default() });
    a.ping(0);
    let adapter = a.adapter.clone();
    drop(a);
    assert_eq!((adapter.counters().objects, adapter.counters().registered_bytes), (0, 0));
}
