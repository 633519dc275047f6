//! The network paths between two workers, among which a connection can change its lanes.
//!
//! Both sides must come to the same answers, so these depend on nothing but the two identities.

use std::collections::HashSet;

use uct::{Features, Reach};

use super::{InterfacePair, LanePlan, Selector};
use crate::address::{Identity, InterfaceInfo};

pub(crate) struct Paths<'a> {
    pub local: &'a Identity,
    pub remote: &'a Identity,
}

impl<'a> Paths<'a> {
    /// Whether a lane between the two interfaces can hand its work to another, and take it back.
    pub(crate) fn contains(&self, pair: InterfacePair) -> bool {
        let is_path = |InterfaceInfo { attributes, .. }: &InterfaceInfo| {
            // A socket device of no priority leads to containers.
            let is_socket = attributes.has(Features::SOCKET) && attributes.priority > 0;
            attributes.reaches(Reach::Network) && (is_socket || attributes.has(Features::PROBE))
        };
        let ends = [self.local.interfaces.get(pair.local), self.remote.interfaces.get(pair.remote)];
        ends.into_iter().all(|end| end.is_some_and(is_path))
    }

    /// Whether each side has two devices that lead to the other. The kernel's routes choose a socket's
    /// device, so sockets count once, unless they join several subnets.
    pub(crate) fn has_spare(&self) -> bool {
        let (selector, mut devices) = (self.selector(), [HashSet::new(), HashSet::new()]);
        let is_one_network = self.local.location.shares_network(&self.remote.location);
        let mut sockets = 0;
        for pair in self.all() {
            let (first, second) = selector.interfaces(pair);
            let is_socket = first.attributes.has(Features::SOCKET);
            sockets |= usize::from(is_socket);
            if !is_socket || !is_one_network && selector.is_adjacent(pair) {
                devices[0].insert((is_socket, &first.device));
                devices[1].insert((is_socket, &second.device));
            }
        }
        devices.iter().all(|devices| {
            let adapters = devices.iter().filter(|(is_socket, _)| !is_socket).count();
            devices.len().max(adapters + sockets) > 1
        })
    }

    /// How many connections may leave the lanes of `plan`, which scale, for better ones that do not.
    pub(crate) fn budget(&self, plan: &LanePlan) -> Option<usize> {
        let (selector, first) = (self.selector(), plan.lanes[0]);
        let ends = [&self.local.interfaces[first.local], &self.remote.interfaces[first.remote]];
        let limits = self.all().map(|pair| selector.attributes(pair).max_endpoints);
        let scales = ends.iter().all(|end| end.attributes.max_endpoints == 0);
        limits.filter(|&limit| scales && limit > 0).min()
    }

    /// Whether a connection that starts with `plan` may come to have other lanes.
    pub(crate) fn may_replace(&self, plan: &LanePlan) -> bool {
        plan.lanes.iter().all(|&lane| self.contains(lane))
            && (self.has_spare() || self.budget(plan).is_some())
    }

    /// The longest frame that every path carries.
    pub(crate) fn longest_frame(&self) -> usize {
        let selector = self.selector();
        self.all().map(|pair| selector.attributes(pair).max_packed).min().unwrap_or(0)
    }

    /// Whether the two pairs have a device in common, on either side. Transports that share a port
    /// give it one name.
    pub(crate) fn overlap(&self, a: InterfacePair, b: InterfacePair) -> bool {
        let (ours, theirs) = (&self.local.interfaces, &self.remote.interfaces);
        ours[a.local].device == ours[b.local].device
            || theirs[a.remote].device == theirs[b.remote].device
    }

    /// The pairs that lead to each other, as [`Self::selector`] sees them.
    fn all(&self) -> impl Iterator<Item = InterfacePair> + use<> {
        let Selector { local, remote, .. } = self.selector();
        let is_on = local.fails_over && remote.fails_over && local.worker != remote.worker;
        let is_path = |&pair: &InterfacePair| is_on && Self { local, remote }.contains(pair);
        self.selector().usable().filter(is_path).collect::<Vec<_>>().into_iter()
    }

    /// The view of the worker with the lower id.
    fn selector(&self) -> Selector<'a> {
        let (local, remote) = match self.local.worker < self.remote.worker {
            true => (self.local, self.remote),
            false => (self.remote, self.local),
        };
        let veto = &|_| None;
        Selector {
            local,
            remote,
            is_local_socket: false,
            expected_endpoints: 1,
            max_rails: 1,
            veto,
        }
    }
}

#[test]
fn a_spare_path_needs_two_devices_on_each_side() {
    use super::fixtures::{interface, socket, stream, worker};
    let tcp = uct::Capabilities { priority: 1, ..stream(1e-5, 1e9) };
    let rdma = uct::Capabilities { features: Features::MESSAGES | Features::PROBE, ..tcp };
    let host = |number: u64, devices: &str| {
        let device = |name: &str| match name.split_once('/') {
            Some((transport, port)) => interface(transport, port, rdma),
            None if name == "bridge" => {
                socket(name, &format!("172.17.0.{number}"), stream(1e-5, 1e9))
            }
            None if name == "routed" => socket(name, &format!("10.9.{number}.1"), tcp),
            None => socket(name, &format!("10.0.{name}.{number}"), tcp),
        };
        Identity {
            fails_over: true,
            ..worker(number, number, devices.split(' ').map(device).collect())
        }
    };
    for (ours, theirs, expected) in [
        ("0 1", "0 1", true),
        ("0 1", "0", false),
        ("0 bridge", "0 bridge", false),
        ("0 routed", "0 routed", false),
        ("rc/a ud/a", "rc/a ud/a", false),
        ("rc/a rc/b", "rc/a rc/b", true),
        ("rc/a routed", "rc/a routed", true),
        ("rc/a 0", "0", false),
    ] {
        let (a, b) = (host(1, ours), host(2, theirs));
        let answers =
            [(&a, &b), (&b, &a)].map(|(local, remote)| Paths { local, remote }.has_spare());
        assert_eq!(answers, [expected; 2], "{ours} and {theirs}");
    }
}
