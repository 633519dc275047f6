//! Listing ports, and choosing a path between two.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use ucs::config::Config;
use ucs::{Result, Status};
use uct_verbs::simulated::{Adapter, Model};
use uct_verbs::{
    CompletionQueue, Kind, Path, Port, PortAddress, QpInitAttr, QueuePair, RC, UD, sys,
};

fn open(model: Model, settings: &[(&str, &str)]) -> Result<Arc<Port>> {
    let mut config = Config::default();
    settings.iter().for_each(|(name, value)| _ = config.set(name, value));
    Port::open(&Adapter::plug_in(model).port(), &config, &RC)
}

/// A RoCE adapter with both versions of each address, as the kernel lists them.
fn roce(addresses: &str) -> Model {
    let gids = addresses.split(' ').flat_map(|text| {
        let bits = match text.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        [(bits, sys::IBV_GID_TYPE_ROCE_V1), (bits, sys::IBV_GID_TYPE_ROCE_V2)]
    });
    Model { gids: Some(gids.collect()), ..Model::default() }
}

fn path(from: &Port, to: &Port) -> Result<Path> {
    from.path_to(&PortAddress::parse(&to.address().to_bytes())?)
}

/// The index of our GID, and the peer's address.
fn ends(from: &Port, to: &Port) -> (u8, String) {
    let route = path(from, to).unwrap().attributes.grh;
    (route.sgid_index, Ipv6Addr::from(route.dgid.raw).to_canonical().to_string())
}

#[test]
fn both_sides_choose_the_same_roce_v2_pair_whatever_their_tables() {
    for (first, second, chosen) in [
        ("192.0.2.1", "192.0.2.2", [0, 0]),
        ("fe80::1 2001:db8::1", "2001:db8::2 fe80::2", [1, 0]),
        ("fe80::1 2001:db8::1 192.0.2.1", "192.0.2.2 fe80::2 2001:db8::2", [2, 0]),
        ("fe80::1 192.0.2.1 2001:db8::1", "fe80::2 2001:db8::2", [2, 1]),
        ("fe80::1 192.0.2.1", "2001:db8::2 fe80::2", [0, 1]),
        ("198.51.100.1 192.0.2.1", "192.0.2.2 203.0.113.2", [1, 0]),
    ] {
        let [a, b] = [first, second].map(|table| open(roce(table), &[]).unwrap());
        let address = |table: &str, index| table.split(' ').nth(index as usize).unwrap().to_owned();
        assert_eq!(ends(&a, &b), (2 * chosen[0] + 1, address(second, chosen[1])));
        assert_eq!(ends(&b, &a), (2 * chosen[1] + 1, address(first, chosen[0])));
    }
}

#[test]
fn tables_with_nothing_in_common_are_shown() {
    let [a, b] = ["192.0.2.1", "2001:db8::2"].map(|table| open(roce(table), &[]).unwrap());
    assert_eq!(
        path(&a, &b).unwrap_err().message(),
        "none of our GIDs (RoCE v2 192.0.2.1 at index 1) suits the peer's \
         (RoCE v2 2001:db8::2 at index 1)"
    );
}

#[test]
fn the_settings_shape_the_path() {
    let settings = [
        ("IB_GID_INDEX", "1"),
        ("IB_SL", "3"),
        ("IB_TRAFFIC_CLASS", "106"),
        ("IB_HOP_LIMIT", "9"),
        ("IB_PATH_MTU", "2048"),
    ];
    let (a, b) = (open(Model::default(), &settings).unwrap(), open(Model::default(), &[]).unwrap());
    assert_eq!([ends(&a, &b), ends(&b, &a)], [(1, "fe80::2".into()), (1, "fe80::1".into())]);
    let sys::ibv_ah_attr { sl, grh, .. } = path(&a, &b).unwrap().attributes;
    assert_eq!((sl, grh.traffic_class, grh.hop_limit), (3, 106, 9));
    let small = open(Model { mtu: sys::IBV_MTU_1024, ..Model::default() }, &[]).unwrap();
    assert_eq!([&b, &small].map(|other| path(other, &a).unwrap().mtu_bytes()), [2048, 1024]);
}

#[test]
fn the_traffic_class_is_ucxs_and_each_transport_may_have_its_own_settings() {
    let (port, mut config) = (Adapter::plug_in(Model::default()).port(), Config::default());
    let shape = |config: &Config| {
        [RC, UD].map(|overrides| {
            let port = Port::open(&port, config, &overrides).unwrap();
            let sys::ibv_ah_attr { sl, grh, .. } = path(&port, &port).unwrap().attributes;
            (sl, grh.traffic_class)
        })
    };
    assert_eq!(shape(&config), [(0, 106), (0, 106)]);
    config.set("IB_SL", 1).set("RC_SL", 2).set("RC_VERBS_SL", 3).set("RC_TRAFFIC_CLASS", 0);
    assert_eq!(shape(&config), [(3, 0), (1, 106)]);
}

#[test]
fn infiniband_ports_in_two_subnets_are_not_paired() {
    let [a, b] = ["fe80::1", "fec0:0:0:1::2"].map(|gid| {
        let gids = Some(vec![(gid.parse().unwrap(), sys::IBV_GID_TYPE_IB)]);
        open(Model { is_infiniband: true, gids, ..Model::default() }, &[]).unwrap()
    });
    assert!(
        path(&a, &b).unwrap_err().message().starts_with("no route leads from InfiniBand fe80::1")
    );
}

#[test]
fn an_inline_size_is_found_whatever_error_refuses_it() {
    for inline_refusal in [libc::EINVAL, libc::ENOMEM, libc::EOPNOTSUPP] {
        let port = open(Model { max_inline: 48, inline_refusal, ..Model::default() }, &[]).unwrap();
        let queue = CompletionQueue::new(&port, 2, None).unwrap();
        let pair = QueuePair::new(&port, QpInitAttr::simple(Kind::Connected, 1, 1, &queue));
        assert_eq!(pair.unwrap().max_inline(), 32);
    }
}

#[test]
fn a_bad_setting_is_named() {
    for (name, value, status) in [
        ("IB_SL", "16", Status::InvalidParam),
        ("IB_TRAFFIC_CLASS", "high", Status::InvalidParam),
        ("IB_PATH_MTU", "1500", Status::InvalidParam),
        ("IB_PKEY", "8001", Status::InvalidParam),
        ("IB_GID_INDEX", "9", Status::NoDevice),
    ] {
        let error = open(Model::default(), &[(name, value)]).map(drop).unwrap_err();
        assert!(error.status() == status && error.message().contains(name), "{error:?}");
    }
}

#[test]
fn infiniband_goes_by_lid_within_a_partition() {
    let model =
        Model { is_infiniband: true, partitions: vec![0x7fff, 0, 0x8002], ..Model::default() };
    let [a, b] = [(); 2].map(|()| open(model.clone(), &[]).unwrap());
    let sys::ibv_ah_attr { dlid, is_global, .. } = path(&a, &b).unwrap().attributes;
    assert_eq!((dlid, is_global), (b.attributes().lid, 0));

    let apart = open(model.clone(), &[("IB_PKEY", "0xffff")]).unwrap();
    assert!(path(&a, &apart).unwrap_err().message().contains("partition 0x7fff, and we in 0x2"));
    assert!(open(model, &[("IB_PKEY", "0x3")]).is_err());
    assert!(path(&a, &open(Model::default(), &[]).unwrap()).is_err());
}

#[test]
fn an_unusable_port_is_listed_with_the_reason() {
    Adapter::plug_in(Model::default());
    Adapter::plug_in(Model::default()).set_link(false);
    Adapter::plug_in(Model { gids: Some(vec![]), ..Model::default() });
    Adapter::plug_in(Model::default());
    let mut config = Config::default();
    let ports =
        uct_verbs::list(config.set("NET_DEVICES", "^sim3"), &RC, |port| Ok(port.capabilities()))
            .unwrap();
    let lines = ports.into_iter().map(|port| match port.capabilities {
        Ok(capabilities) => format!("{} {}", port.name, capabilities.bandwidth),
        Err(reason) => format!("{} {reason}", port.name),
    });
    assert!(lines.eq([
        "sim0:1 12500000000",
        "sim1:1 its link is down",
        "sim2:1 it has no GID; give its interface an IP address",
        "sim3:1 UCX_NET_DEVICES=^sim3 leaves it out",
    ]));
}

#[test]
fn a_damaged_address_is_an_error() {
    let bytes = open(Model::default(), &[]).unwrap().address().to_bytes();
    assert!((0..bytes.len()).all(|length| PortAddress::parse(&bytes[..length]).is_err()));
    assert!(PortAddress::parse(&[&bytes[..], &[0]].concat()).is_err());
}
