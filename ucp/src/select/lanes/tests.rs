//! Which lanes are chosen between made-up workers, and what is said of the rest.

use std::sync::Arc;

use uct::Capabilities;

use super::*;
use crate::select::EndpointConfigs;
use crate::select::fixtures::*;

fn selector<'a>(local: &'a Identity, remote: &'a Identity) -> Selector<'a> {
    Selector {
        local,
        remote,
        is_local_socket: true,
        expected_endpoints: 1,
        max_rails: 1,
        veto: &|_| None,
    }
}

/// The local and the remote device for `role`.
fn chosen(selector: &Selector<'_>, role: Role) -> Option<String> {
    let plan = selector.select().unwrap();
    assert!(selector.is_consistent(&plan));
    let (ours, theirs) = selector.interfaces(plan.lanes[plan.roles[role as usize]?]);
    Some(format!("{}>{}", ours.device, theirs.device))
}

fn reasons(selector: &Selector<'_>) -> Vec<String> {
    selector.explain(&selector.select().unwrap()).iter().map(Rejection::to_string).collect()
}

fn usual(id: u64, host: u64, ip: &str) -> Identity {
    let interfaces = vec![
        interface("reader", "far", reader(9e9)),
        interface("ring", "memory", ring()),
        socket("lo", "127.0.0.1", stream(2e-6, 4e9)),
        socket("eth0", ip, stream(10e-6, 1e9)),
    ];
    worker(id, host, interfaces)
}

#[test]
fn on_one_host_shared_memory_wins() {
    let (a, b) = (usual(1, 1, "10.0.0.1"), usual(2, 1, "10.0.0.1"));
    let selector = selector(&a, &b);
    assert_eq!(chosen(&selector, Role::Messages).unwrap(), "memory>memory");
    assert_eq!(chosen(&selector, Role::Rma).unwrap(), "memory>memory");
    assert_eq!(chosen(&selector, Role::BulkRma).unwrap(), "far>far");
    assert_eq!(chosen(&selector, Role::Atomics), None);
    assert_eq!(selector.select().unwrap().lanes.len(), 2);
    assert_eq!(reasons(&selector)[0], "net/lo: ring/memory ranks higher for messages");
}

#[test]
fn between_hosts_only_the_network_is_left() {
    let (a, b) = (usual(1, 1, "10.0.0.1"), usual(2, 2, "10.0.0.2"));
    let selector = selector(&a, &b);
    assert_eq!(chosen(&selector, Role::Messages).unwrap(), "eth0>eth0");
    assert_eq!(chosen(&selector, Role::Rma), None);
    let expected = ["reader/far", "ring/memory", "net/lo"];
    assert_eq!(
        reasons(&selector),
        expected.map(|interface| format!("{interface}: the peer is on another host"))
    );
}

#[test]
fn another_user_gets_loopback() {
    let (a, mut b) = (usual(1, 1, "10.0.0.1"), usual(2, 1, "10.0.0.1"));
    b.location.user = 0;
    assert_eq!(chosen(&selector(&a, &b), Role::Messages).unwrap(), "lo>lo");
    assert!(
        reasons(&selector(&a, &b)).contains(&"ring/memory: the peer runs as another user".into())
    );
}

#[test]
fn a_vetoed_lane_gives_way_and_keeps_its_reason() {
    let (a, b) = (usual(1, 1, "10.0.0.1"), usual(2, 1, "10.0.0.1"));
    let veto = |pair: InterfacePair| (pair.local == 1).then(|| "no memory".to_owned());
    let selector = Selector { veto: &veto, ..selector(&a, &b) };
    assert_eq!(chosen(&selector, Role::Messages).unwrap(), "lo>lo");
    assert!(reasons(&selector).contains(&"ring/memory: no memory".into()));
}

#[test]
fn roles_take_different_devices_by_their_scores() {
    let host = |id: u64| {
        let quick = socket("quick", &format!("10.0.1.{id}"), stream(2e-6, 1e8));
        worker(id, id, vec![quick, socket("wide", &format!("10.0.2.{id}"), stream(9e-6, 4e9))])
    };
    let (a, b) = (host(1), host(2));
    assert_eq!(chosen(&selector(&a, &b), Role::Messages).unwrap(), "quick>quick");
    assert_eq!(chosen(&selector(&a, &b), Role::BulkMessages).unwrap(), "wide>wide");
}

#[test]
fn a_private_bridge_loses_to_a_shared_subnet() {
    let host = |id: u64| {
        let bridge = socket("bridge", "172.17.0.1", stream(1e-6, 4e9));
        worker(id, id, vec![bridge, socket("eth0", &format!("10.0.0.{id}"), stream(9e-6, 1e8))])
    };
    let (a, b) = (host(1), host(2));
    assert_eq!(selector(&a, &b).select().unwrap().lanes, [InterfacePair { local: 1, remote: 1 }]);
}

#[test]
fn many_endpoints_prefer_what_scales() {
    let few = Capabilities { max_endpoints: 64, latency: 1e-9, ..ring() };
    let host = |id| worker(id, 1, vec![interface("a", "few", few), interface("b", "many", ring())]);
    let (a, b) = (host(1), host(2));
    let expecting = |expected_endpoints| Selector { expected_endpoints, ..selector(&a, &b) };
    assert_eq!(chosen(&expecting(64), Role::Messages).unwrap(), "few>few");
    assert_eq!(chosen(&expecting(65), Role::Messages).unwrap(), "many>many");
}

#[test]
fn with_nothing_in_common_each_device_is_explained() {
    let a = worker(
        1,
        1,
        vec![interface("ring", "memory", ring()), interface("reader", "far", reader(1e9))],
    );
    let b =
        worker(2, 1, vec![socket("lo", "127.0.0.1", stream(2e-6, 4e9)), a.interfaces[1].clone()]);
    assert_eq!(
        selector(&a, &b).select().unwrap_err(),
        "ring/memory: the peer has only net, reader; reader/far: it carries no messages"
    );
}

#[test]
fn a_peers_nonsense_is_no_plan() {
    let (a, b) = (usual(1, 1, "10.0.0.1"), usual(2, 1, "10.0.0.1"));
    let good = selector(&a, &b).select().unwrap();
    let damages: [fn(&mut LanePlan); 6] = [
        |plan| plan.lanes.clear(),
        |plan| plan.lanes[0].local = 9,
        |plan| plan.lanes[0].remote = 2,
        |plan| plan.lanes.push(plan.lanes[0]),
        |plan| plan.lanes.swap(0, 1),
        |plan| plan.roles[Role::Rma as usize] = Some(7),
    ];
    for damage in damages {
        let mut plan = good.clone();
        damage(&mut plan);
        assert!(!selector(&a, &b).is_consistent(&plan), "{plan:?}");
    }
}

#[test]
fn endpoints_with_the_same_lanes_share_their_tables() {
    let (endpoint_configs, settings, a) =
        (EndpointConfigs::default(), settings(&[]), usual(1, 1, "10.0.0.1"));
    let config =
        |peer| endpoint_configs.get(&selector(&a, &peer).select().unwrap(), &a, &peer, &settings).0;
    let (near, far) = (config(usual(2, 1, "10.0.0.1")), config(usual(3, 2, "10.0.0.2")));
    assert!(Arc::ptr_eq(&near, &config(usual(4, 1, "10.0.0.1"))));
    assert!(Arc::ptr_eq(&far, &config(usual(5, 3, "10.0.0.3"))));
    assert!(!Arc::ptr_eq(&near, &far));
}

/// The local devices of the rails between two hosts that have a device for each bandwidth.
fn rails(bandwidths: &[f64], max_rails: usize, other_host: u64, their_network: u8) -> Vec<String> {
    let host = |id: u64, host, network| {
        let interface = |(index, &bandwidth)| {
            let ip = format!("10.{}.{index}.{id}", if index == 0 { 0 } else { network });
            socket(&format!("eth{index}"), &ip, stream(1e-5, bandwidth))
        };
        worker(id, host, bandwidths.iter().enumerate().map(interface).collect())
    };
    let (a, b) = (host(1, 1, 0), host(2, other_host, their_network));
    let selector = Selector { max_rails, ..selector(&a, &b) };
    let plan = selector.select().unwrap();
    assert!(selector.is_consistent(&plan));
    plan.rails().map(|rail| selector.interfaces(plan.lanes[rail]).0.device.clone()).collect()
}

#[test]
fn the_fastest_devices_become_rails() {
    assert_eq!(rails(&[1e9, 3e9, 2e9], 2, 2, 0), ["eth1", "eth2"]);
    assert_eq!(rails(&[1e9, 3e9, 2e9], 9, 2, 0), ["eth1", "eth2", "eth0"]);
    assert_eq!(rails(&[1e9, 3e9, 2e9], 1, 2, 0), ["eth1"]);
    assert_eq!(rails(&[1e9, 3e9, 2e9], 0, 2, 0), ["eth1"]);
}

#[test]
fn a_rail_must_be_a_wire_of_its_own_and_worth_it() {
    assert_eq!(rails(&[4e9, 0.9e9], 2, 2, 0), ["eth0"], "too slow");
    assert_eq!(rails(&[1e9, 1e9], 2, 1, 0), ["eth0"], "on one host");
    assert_eq!(rails(&[1e9, 1e9], 2, 2, 7), ["eth0"], "behind a router");
}

#[test]
fn a_peers_rails_must_exist() {
    let (a, b) = (usual(1, 1, "10.0.0.1"), usual(2, 1, "10.0.0.1"));
    let plan = selector(&a, &b).select().unwrap();
    for more_rails in [vec![plan.lanes.len()], vec![0; 100]] {
        assert!(!selector(&a, &b).is_consistent(&LanePlan { more_rails, ..plan.clone() }));
    }
}

/// A host with shared memory, and an adapter's connected and datagram transports.
fn rdma_host(id: u64, host: u64, atomics: Atomics) -> Identity {
    let has_atomics = Features::ATOMIC32 | Features::ATOMIC64;
    let memory = Capabilities {
        features: ring().features | has_atomics | Features::COHERENT_ATOMICS,
        ..ring()
    };
    let datagrams = Capabilities {
        features: Features::MESSAGES,
        reach: Reach::Network,
        latency: 2e-6,
        bandwidth: 40e9,
        ..ring()
    };
    let features = ring().features | has_atomics | Features::REGISTER;
    let connected = Capabilities { features, latency: 1e-6, max_endpoints: 256, ..datagrams };
    let interfaces = vec![
        interface("ring", "memory", memory),
        interface("rc", "rc", connected),
        interface("ud", "ud", datagrams),
    ];
    Identity { atomics, ..worker(id, host, interfaces) }
}

#[test]
fn no_lane_spoils_what_the_message_lane_saves() {
    let host = |id, host| rdma_host(id, host, Atomics::Coherent);
    let (a, near, far) = (host(1, 1), host(2, 1), host(3, 2));
    let only_lane = |selector: Selector<'_>| {
        assert_eq!(selector.select().unwrap().lanes.len(), 1);
        chosen(&selector, Role::Messages).unwrap()
    };
    assert_eq!(only_lane(selector(&a, &near)), "memory>memory");
    assert_eq!(only_lane(selector(&a, &far)), "rc>rc");
    assert_eq!(only_lane(Selector { expected_endpoints: 257, ..selector(&a, &far) }), "ud>ud");
}

#[test]
fn atomics_take_the_way_that_the_owner_chose() {
    let lane = |atomics, host| {
        let (a, b) = (rdma_host(1, 1, Atomics::Coherent), rdma_host(2, host, atomics));
        chosen(&selector(&a, &b), Role::Atomics)
    };
    assert_eq!(lane(Atomics::Coherent, 1).unwrap(), "memory>memory");
    assert_eq!(lane(Atomics::Coherent, 2), None, "the adapter does not agree with the processor");
    assert_eq!(lane(Atomics::Device(1), 1).unwrap(), "rc>rc");
    assert_eq!(lane(Atomics::Device(1), 2).unwrap(), "rc>rc");
}

#[test]
fn a_faster_adapter_does_not_displace_the_one_for_atomics() {
    let (mut a, b) = (rdma_host(1, 1, Atomics::Device(1)), rdma_host(2, 2, Atomics::Device(1)));
    let mut faster = InterfaceInfo { device: "faster".into(), ..a.interfaces[1].clone() };
    faster.attributes.latency /= 10.0;
    a.interfaces.push(faster);
    assert_eq!(chosen(&selector(&a, &b), Role::Atomics).unwrap(), "rc>rc");
}
