//! Sorting the hosts' ports into rails. A rail has at most one port of each host, and its ports are
//! expected to reach each other and to be equally fast.

use std::collections::BTreeMap;

use super::ports::{Inventory, Port, Scope};
use super::survey::{Device, Rail};

/// The ports of one rail, by host.
pub(super) type Members<'a> = BTreeMap<usize, &'a Port>;

/// Ports are on one rail if they share a subnet. Subnets, such as those of a routed network's
/// racks, are joined if their devices have the same name, or if their hosts have no other device.
pub(super) fn sort(hosts: &[Inventory], is_one_host: bool) -> Vec<Members<'_>> {
    let mut subnets = BTreeMap::<_, Vec<Members<'_>>>::new();
    for (host, inventory) in hosts.iter().enumerate() {
        for port in inventory.ports.iter().filter(|it| is_one_host || it.scope != Scope::Loopback) {
            let key = (&port.transport, port.subnet.as_ref().unwrap_or(&port.device));
            join(subnets.entry(key).or_default(), Members::from([(host, port)]), |_| true);
        }
    }
    let is_sole = |members: &Members<'_>| {
        members.iter().all(|(&host, &port)| {
            let is_rival = |it: &&Port| it.transport == port.transport && it.scope <= port.scope;
            hosts[host].ports.iter().filter(is_rival).count() == 1
        })
    };
    let (mut named, mut rails) = (Vec::new(), Vec::new());
    let names =
        |members: &Members<'_>| commonest(members, |it| format!("{}/{}", it.transport, it.device));
    for members in subnets.into_values().flatten() {
        let name = names(&members);
        join(&mut named, members, |other| names(other) == name);
    }
    for members in named {
        let kind = |it: &Members<'_>| is_sole(it).then(|| commonest(it, |it| it.transport.clone()));
        let own = kind(&members);
        join(&mut rails, members, |other| own.is_some() && kind(other) == own);
    }
    rails.retain(|members| members.len() > 1);
    let scope = |members: &Members<'_>| members.values().map(|port| port.scope).min();
    let widest = rails.iter().filter_map(scope).min();
    rails.retain(|members| scope(members) == widest);
    rails
}

/// Makes a rail's empty tables. A host is expected on a rail that most hosts are on.
pub(super) fn describe(members: &Members<'_>, hosts: &[Inventory]) -> Rail {
    let usual = commonest(members, |port| port.device.clone());
    let present = hosts.iter().filter(|host| !host.identity.is_empty()).count();
    let device = |(host, inventory): (usize, &Inventory)| match members.get(&host) {
        Some(port) => {
            let problem = (!port.is_up).then(|| "its link is down".into());
            Some(Device { name: port.device.clone(), problem })
        }
        None if 2 * members.len() > present && !inventory.identity.is_empty() => {
            let rejection = inventory.rejections.iter().find(|(device, _)| *device == usual);
            let absent = "it is missing, or has no address in this network";
            let problem = Some(rejection.map_or(absent, |(_, reason)| reason).into());
            Some(Device { name: usual.clone(), problem })
        }
        None => None,
    };
    let name = format!("{}/{usual}", commonest(members, |port| port.transport.clone()));
    let devices = hosts.iter().enumerate().map(device).collect();
    Rail::new(name, commonest(members, |port| port.path.clone()), devices)
}

/// Adds `members` to the first of `rails` that `fits` and has none of their hosts, or as a new one.
fn join<'a>(
    rails: &mut Vec<Members<'a>>,
    members: Members<'a>,
    fits: impl Fn(&Members<'a>) -> bool,
) {
    let is_disjoint = |rail: &Members<'_>| members.keys().all(|host| !rail.contains_key(host));
    match rails.iter_mut().find(|rail| is_disjoint(rail) && fits(rail)) {
        Some(rail) => rail.extend(members),
        None => rails.push(members),
    }
}

fn commonest(members: &Members<'_>, property: impl Fn(&Port) -> String) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    members.values().for_each(|port| *counts.entry(property(port)).or_default() += 1);
    counts.into_iter().rev().max_by_key(|&(_, count)| count).unwrap_or_default().0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host is a list such as `eth0=a eth1=b`, of devices and their subnets.
    fn rails(hosts: &[&str]) -> Vec<String> {
        let port = |text: &str| {
            let (device, subnet) = text.split_once('=').unwrap();
            let scope = match device {
                "lo" => Scope::Loopback,
                "docker0" => Scope::Containers,
                _ => Scope::OtherHosts,
            };
            let [transport, device, path] = ["tcp", device, "IPv4"].map(String::from);
            Port { transport, device, scope, subnet: Some(subnet.into()), path, is_up: true }
        };
        let host = |text: &&str| {
            let ports = text.split(' ').map(port).collect();
            Inventory { identity: "any".into(), ports, rejections: Vec::new() }
        };
        let hosts: Vec<_> = hosts.iter().map(host).collect();
        let device = |device: Option<Device>| match device {
            Some(Device { problem: Some(_), .. }) => "missing".into(),
            other => other.map_or("-".into(), |it| it.name),
        };
        let row = |it: &Members<'_>| describe(it, &hosts).devices.into_iter().map(device).collect();
        sort(&hosts, false).iter().map(row).map(|row: Vec<_>| row.join(" ")).collect()
    }

    #[test]
    fn a_subnet_counts_for_more_than_a_name() {
        let found = rails(&["eth0=a eth1=b", "eth0=a eth1=b", "eth0=b eth1=a"]);
        assert_eq!(found, ["eth0 eth0 eth1", "eth1 eth1 eth0"]);
        assert_eq!(rails(&["eth0=a eth1=a"; 2]), ["eth0 eth0", "eth1 eth1"]);
    }

    #[test]
    fn routed_subnets_are_one_rail() {
        assert_eq!(rails(&["eth0=a eth1=b", "eth0=c eth1=d"]), ["eth0 eth0", "eth1 eth1"]);
        assert_eq!(rails(&["eth0=a lo=l", "ens3=b docker0=d"]), ["eth0 ens3"]);
    }

    #[test]
    fn devices_within_a_host_are_left_out() {
        assert_eq!(rails(&["docker0=d eth0=a lo=l"; 2]), ["eth0 eth0"]);
        assert_eq!(rails(&["lo=l"; 2]), [""; 0]);
    }

    #[test]
    fn only_a_rail_that_most_hosts_have_can_be_missing() {
        let [both, one] = ["eth0=a eth1=b", "eth0=a"];
        assert_eq!(rails(&[both, both, one])[1], "eth1 eth1 missing");
        assert_eq!(rails(&[both, both, one, one])[1], "eth1 eth1 - -");
    }
}
