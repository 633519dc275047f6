//! A host's network devices, as the leader needs to know them.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use ucp::report::Resource;
use ucp::{Context, Result};
use uct::socket::{DeviceAddress, NetworkDevice, network_devices};
use uct::{Features, Reach};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Inventory {
    /// The kernel's boot and the network namespace. Processes that share both are on one host.
    pub identity: String,
    pub ports: Vec<Port>,
    /// The devices that are not in use, each with the reason.
    pub rejections: Vec<(String, String)>,
}

/// A network device, with the transport that will drive it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    pub transport: String,
    pub device: String,
    pub scope: Scope,
    /// The IP subnet, if the transport uses sockets and the device has more than a link-local address.
    pub subnet: Option<String>,
    /// The path that a connection should take.
    pub path: String,
    pub is_up: bool,
}

/// How far a device probably leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Scope {
    OtherHosts,
    Containers,
    Loopback,
}

impl Inventory {
    /// `wanted` is the context of the user's settings, and `allows` their list of devices.
    pub(super) fn of_this_host(wanted: &Context, allows: impl Fn(&str) -> bool) -> Result<Self> {
        let (interfaces, mut seen) = (network_devices()?, HashSet::new());
        let mut resources: Vec<_> = wanted.resources().iter().filter(|it| is_network(it)).collect();
        // Of the transports on one device, the fastest is measured.
        resources.sort_by(|a, b| b.capabilities.bandwidth.total_cmp(&a.capabilities.bandwidth));
        resources.retain(|resource| seen.insert(&resource.device));
        let interface = |name: &str| interfaces.iter().find(|it| it.name == name);
        let port = |it: &Resource| {
            let has_sockets = it.capabilities.features.contains(Features::SOCKET);
            Port::new(&it.transport, &it.device, interface(&it.device).filter(|_| has_sockets))
        };
        let mut ports: Vec<_> = resources.into_iter().map(port).collect();

        let mut rejections = Vec::new();
        for rejection in wanted.rejections() {
            let Some(device) = &rejection.device else { continue };
            // An interface that has been given an address is meant to have a link.
            let down = interface(device).filter(|it| !it.is_up && allows(device));
            ports.extend(down.map(|it| Port::new(&rejection.transport, device, Some(it))));
            rejections.push((device.clone(), rejection.reason.clone()));
        }
        ports.sort_by(|a, b| a.device.cmp(&b.device));
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        Ok(Self { identity: format!("{boot}{}", namespace.display()), ports, rejections })
    }
}

impl Port {
    fn new(transport: &str, device: &str, interface: Option<&NetworkDevice>) -> Self {
        let address = interface.map(|it| it.addresses[0]);
        let scope = match interface {
            Some(it) if it.addresses[0].ip.is_loopback() => Scope::Loopback,
            Some(it) if it.is_internal => Scope::Containers,
            _ => Scope::OtherHosts,
        };
        Self {
            transport: transport.into(),
            device: device.into(),
            scope,
            subnet: address.filter(|it| !it.is_link_local()).map(subnet),
            path: address.map_or(transport, |it| family(it.ip)).into(),
            is_up: interface.is_none_or(|it| it.is_up),
        }
    }

    /// The path that a socket has taken, if `local` is its address on this side.
    pub(super) fn path_from(&self, local: IpAddr) -> String {
        let has_it = |it: &NetworkDevice| it.addresses.iter().any(|address| address.ip == local);
        let owners: Vec<_> = network_devices().into_iter().flatten().filter(has_it).collect();
        match owners.first().filter(|_| owners.iter().all(|it| it.name != self.device)) {
            Some(other) => format!("{} through {}", family(local), other.name),
            None => family(local).into(),
        }
    }
}

fn is_network(resource: &Resource) -> bool {
    let capabilities = &resource.capabilities;
    capabilities.reach == Reach::Network && capabilities.features.contains(Features::MESSAGES)
}

fn family(ip: IpAddr) -> &'static str {
    match ip {
        IpAddr::V4(_) => "IPv4",
        IpAddr::V6(ip) if ip.is_unicast_link_local() => "link-local IPv6",
        IpAddr::V6(_) => "IPv6",
    }
}

fn subnet(DeviceAddress { ip, prefix, .. }: DeviceAddress) -> String {
    let mask = !u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    match ip {
        IpAddr::V4(ip) => format!("{}/{prefix}", ip & Ipv4Addr::from_bits((mask >> 96) as u32)),
        IpAddr::V6(ip) => format!("{}/{prefix}", ip & Ipv6Addr::from_bits(mask)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_keeps_the_bits_of_its_prefix() {
        let of =
            |ip: &str, prefix| subnet(DeviceAddress { ip: ip.parse().unwrap(), prefix, scope: 0 });
        assert_eq!([of("10.1.3.7", 23), of("10.1.3.7", 32)], ["10.1.2.0/23", "10.1.3.7/32"]);
        assert_eq!([of("fd00::1:5", 112), of("fd00::5", 128)], ["fd00::1:0/112", "fd00::5/128"]);
    }
}
