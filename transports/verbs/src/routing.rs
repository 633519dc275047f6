//! Asking the kernel whether a network interface has a route to an address.
//!
//! A RoCE packet leaves by the interface of its source GID, whatever the best route is.
#![forbid(unsafe_code)]

use std::net::{IpAddr, UdpSocket};

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

const GET_ROUTE: u16 = 26;
const REQUEST: u16 = 1;
const ERROR: u16 = 2;
/// Without this flag, an interface with no route is taken to have the address on its link.
const FIB_MATCH: u32 = 0x2000;
const DESTINATION: u16 = 1;
const OUTPUT_INTERFACE: u16 = 4;

/// Whether it is certain that the interface with the index `interface` cannot reach `address`.
pub(crate) fn has_no_route(interface: u32, address: IpAddr) -> bool {
    let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let is_refused = |error| [libc::EHOSTUNREACH, libc::ENETUNREACH].contains(&error);
    // An address of this host is reached within it.
    interface != 0
        && !is_link_local
        && ask(interface, address).is_some_and(is_refused)
        && UdpSocket::bind((address, 0)).is_err()
}

/// The error number with which the kernel answers the query, if it has one.
fn ask(interface: u32, address: IpAddr) -> Option<i32> {
    let (family, bytes) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let attribute = |kind: u16, value: &[u8]| {
        [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    };
    let rest = [
        &GET_ROUTE.to_ne_bytes()[..],
        &REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family as u8, 8 * bytes.len() as u8, 0, 0, 0, 0, 0, 0],
        &FIB_MATCH.to_ne_bytes(),
        &attribute(DESTINATION, &bytes),
        &attribute(OUTPUT_INTERFACE, &interface.to_ne_bytes()),
    ]
    .concat();
    let request = [&(4 + rest.len() as u32).to_ne_bytes(), &rest[..]].concat();
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).ok()?;
    let mut answer = [0; 20];
    // The kernel answers within the call that asks.
    send(&socket, &request, SendFlags::empty()).ok()?;
    recv(&socket, &mut answer, RecvFlags::DONTWAIT).ok()?;
    let [_, _, _, _, low, high, .., a, b, c, d] = answer;
    (u16::from_ne_bytes([low, high]) == ERROR).then(|| -i32::from_ne_bytes([a, b, c, d]))
}

#[test]
fn loopback_reaches_only_this_host() {
    const LOOPBACK: u32 = 1;
    let answers = ["127.0.0.9", "203.0.113.9", "2001:db8::9", "fe80::9"];
    let answers = answers.map(|address| has_no_route(LOOPBACK, address.parse().unwrap()));
    assert_eq!(answers, [false, true, true, false]);
}
