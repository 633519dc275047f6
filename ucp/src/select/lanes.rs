//! Lane selection: a pure function from two workers' interfaces to lanes and rejection reasons.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};
use uct::{Features, Reach};

use super::Atomics;
use crate::address::{Identity, InterfaceAttributes, InterfaceInfo};
use crate::report::Rejection;

/// A device that is more than this many times slower than the best is not used as a rail.
const SLOWEST_RAIL: f64 = 4.0;

/// What a lane is for. Several roles usually share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// Every message header, and whatever is emulated.
    Messages,
    /// Put and get.
    Rma,
    /// Atomic operations.
    Atomics,
    /// Reads of any registered memory.
    BulkRma,
    /// The data of a rendezvous that the sender sends.
    BulkMessages,
}

impl Role {
    pub(crate) const ALL: [Self; 5] =
        [Self::Messages, Self::Rma, Self::Atomics, Self::BulkRma, Self::BulkMessages];

    fn is_wanted(self, features: crate::Features) -> bool {
        match self {
            Self::Rma => features.contains(crate::Features::RMA),
            Self::Atomics => features.contains(crate::Features::ATOMIC),
            Self::Messages | Self::BulkRma | Self::BulkMessages => true,
        }
    }

    fn is_served_by(self, lane: &InterfaceAttributes) -> bool {
        let one_sided = |features| {
            lane.has(features) && (lane.has(Features::ALLOCATE) || lane.has(Features::REGISTER))
        };
        match self {
            Self::Messages | Self::BulkMessages => lane.has(Features::MESSAGES),
            Self::Rma => one_sided(Features::PUT | Features::GET),
            Self::Atomics => one_sided(Features::ATOMIC64),
            Self::BulkRma => one_sided(Features::GET | Features::REGISTER),
        }
    }

    /// The reciprocal of the time that the role's typical operation takes.
    fn score(self, lane: &InterfaceAttributes) -> f64 {
        let transfer = |bytes: usize| lane.latency + lane.overhead + bytes as f64 / lane.bandwidth;
        1.0 / match self {
            Self::Messages => transfer(0) + lane.overhead,
            Self::Atomics => transfer(0),
            Self::Rma => transfer(4096),
            Self::BulkRma => transfer(256 << 10) + lane.registration,
            Self::BulkMessages => transfer(256 << 10) + lane.overhead,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Messages => "messages",
            Self::Rma => "put and get",
            Self::Atomics => "atomics",
            Self::BulkRma => "bulk get",
            Self::BulkMessages => "bulk messages",
        })
    }
}

/// A local interface and a remote one, as indices into each worker's list of interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct InterfacePair {
    pub local: usize,
    pub remote: usize,
}

/// The lanes of a connection, and which has each role. The first has [`Role::Messages`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LanePlan {
    pub lanes: Vec<InterfacePair>,
    pub roles: [Option<usize>; Role::ALL.len()],
    /// The lanes that share [`Role::BulkMessages`] with the one that has it.
    pub more_rails: Vec<usize>,
}

impl InterfacePair {
    /// The same pair, as the peer sees it.
    pub(crate) fn mirrored(self) -> Self {
        Self { local: self.remote, remote: self.local }
    }
}

impl LanePlan {
    /// The same plan, as the peer sees it.
    pub(crate) fn mirrored(&self) -> Self {
        Self { lanes: self.lanes.iter().map(|pair| pair.mirrored()).collect(), ..self.clone() }
    }

    /// The lanes that carry the data of a rendezvous, the best first.
    pub(crate) fn rails(&self) -> impl Iterator<Item = usize> {
        let first = self.roles[Role::BulkMessages as usize].unwrap_or(0);
        [first].into_iter().chain(self.more_rails.iter().copied())
    }

    /// The lane for `pair`, which is added if it is new.
    fn lane_for(&mut self, pair: InterfacePair) -> usize {
        self.lanes.iter().position(|&lane| lane == pair).unwrap_or_else(|| {
            self.lanes.push(pair);
            self.lanes.len() - 1
        })
    }
}

pub(crate) struct Selector<'a> {
    pub local: &'a Identity,
    pub remote: &'a Identity,
    /// Whether the control connection can carry descriptors, to a process of our own user.
    pub is_local_socket: bool,
    pub expected_endpoints: usize,
    pub max_rails: usize,
    /// Rejects a pair, with a reason, on grounds that the addresses do not show.
    pub veto: &'a dyn Fn(InterfacePair) -> Option<String>,
}

impl Selector<'_> {
    /// The best lane for each role, or why no device can carry messages.
    pub(crate) fn select(&self) -> Result<LanePlan, String> {
        let usable: Vec<_> = self.usable().collect();
        let features =
            crate::Features::from_bits_truncate(self.local.features | self.remote.features);

        // Device atomics have one possible lane, so drop the pairs that conflict with that lane.
        let is_reserved = |pair: &&InterfacePair| {
            self.has_device_atomics() && self.can_serve(Role::Atomics, **pair)
        };
        let reserved = usable.iter().find(is_reserved).copied();
        let usable: Vec<_> = usable
            .into_iter()
            .filter(|&pair| reserved.is_none_or(|it| can_coexist(it, pair)))
            .collect();
        let mut plan = LanePlan::default();
        for role in Role::ALL.into_iter().filter(|role| role.is_wanted(features)) {
            let candidates = usable.iter().copied().filter(|&pair| {
                self.can_serve(role, pair)
                    && self.is_worth_adding(role, pair, &plan)
                    && plan.lanes.iter().all(|&lane| can_coexist(lane, pair))
            });
            // A tie goes to a lane that is already in the plan, and then to the earliest pair.
            let rank = |a: &InterfacePair, b: &InterfacePair| {
                self.compare(role, *a, *b).then(plan.lanes.contains(a).cmp(&plan.lanes.contains(b)))
            };
            let Some(best) = candidates.rev().max_by(rank) else {
                if role == Role::Messages {
                    let reasons: Vec<_> =
                        self.explain(&plan).iter().map(|r| r.to_string()).collect();
                    return Err(reasons.join("; "));
                }
                continue;
            };
            plan.roles[role as usize] = Some(plan.lane_for(best));
        }
        while plan.rails().count() < self.max_rails
            && let Some(rail) = self.next_rail(&plan, &usable)
        {
            let lane = plan.lane_for(rail);
            plan.more_rails.push(lane);
        }
        Ok(plan)
    }

    fn can_serve(&self, role: Role, pair: InterfacePair) -> bool {
        let lane = self.attributes(pair);
        let suits_both = match (self.local.atomics, self.remote.atomics) {
            // Only the device's owner decides: the other side does not use it for its own memory.
            (ours @ Atomics::Device(_), Atomics::Coherent | Atomics::Processor) => {
                ours.allows(pair.local, &lane)
            }
            (Atomics::Coherent | Atomics::Processor, theirs @ Atomics::Device(_)) => {
                theirs.allows(pair.remote, &lane)
            }
            (ours, theirs) => ours.allows(pair.local, &lane) && theirs.allows(pair.remote, &lane),
        };
        role.is_served_by(&lane) && (role != Role::Atomics || suits_both)
    }

    /// Rejects a network lane if the message lane is intra-host, or if that scales and the new lane
    /// does not, since this would undo the saving. The lane for device atomics is always accepted.
    fn is_worth_adding(&self, role: Role, pair: InterfacePair, plan: &LanePlan) -> bool {
        let Some(first) = plan.lanes.first().map(|&first| self.attributes(first)) else {
            return true;
        };
        let lane = self.attributes(pair);
        role == Role::Atomics && self.has_device_atomics()
            || !lane.reaches(Reach::Network)
            || first.reaches(Reach::Network) && (self.scales(&lane) || !self.scales(&first))
    }

    fn has_device_atomics(&self) -> bool {
        [self.local, self.remote].iter().any(|side| matches!(side.atomics, Atomics::Device(_)))
    }

    fn scales(&self, lane: &InterfaceAttributes) -> bool {
        !(1..self.expected_endpoints).contains(&lane.max_endpoints)
    }

    pub(crate) fn usable(&self) -> impl Iterator<Item = InterfacePair> {
        let pairs = (0..self.local.interfaces.len()).flat_map(|local| self.pairs_of(local));
        pairs.filter(|&pair| self.check(pair).is_ok())
    }

    /// Picks a further rail: a separate link of the same transport, with enough bandwidth. Sockets
    /// in one network namespace, or behind a router, are skipped because they may share one path.
    fn next_rail(&self, plan: &LanePlan, usable: &[InterfacePair]) -> Option<InterfacePair> {
        let first = plan.lanes[plan.rails().next()?];
        let is_rail = |&pair: &InterfacePair| {
            let attributes = self.attributes(pair);
            self.interfaces(pair).0.transport == self.interfaces(first).0.transport
                && attributes.reaches(Reach::Network)
                && !(attributes.has(Features::SOCKET)
                    && self.local.location.shares_network(&self.remote.location))
                && self.is_adjacent(pair)
                && Role::BulkMessages.is_served_by(&attributes)
                && attributes.bandwidth * SLOWEST_RAIL >= self.attributes(first).bandwidth
                && plan.rails().all(|rail| plan.lanes[rail] != pair)
                && plan.lanes.iter().all(|&lane| can_coexist(lane, pair))
        };
        let candidates = usable.iter().copied().filter(is_rail);
        candidates.rev().max_by(|&a, &b| self.compare(Role::BulkMessages, a, b))
    }

    /// Whether the peer's plan is self-consistent. Its lanes still need [`Self::check`].
    pub(crate) fn is_consistent(&self, plan: &LanePlan) -> bool {
        let exists = |lane: &InterfacePair| {
            lane.local < self.local.interfaces.len()
                && self.pairs_of(lane.local).any(|pair| pair == *lane)
        };
        let is_alone = |(index, &lane): (usize, &InterfacePair)| {
            plan.lanes[..index].iter().all(|&earlier| earlier != lane && can_coexist(earlier, lane))
        };
        let serves = |role: Role, lane: usize| {
            plan.lanes.get(lane).is_some_and(|&pair| self.can_serve(role, pair))
        };
        let is_served =
            |&role: &Role| plan.roles[role as usize].is_none_or(|lane| serves(role, lane));
        plan.lanes.iter().all(exists)
            && plan.lanes.iter().enumerate().all(is_alone)
            && plan.roles[Role::Messages as usize] == Some(0)
            && Role::ALL.iter().all(is_served)
            && plan.more_rails.len() < plan.lanes.len()
            && plan.rails().all(|rail| serves(Role::BulkMessages, rail))
    }

    /// Fails, with the reason, if the two interfaces cannot be connected.
    pub(crate) fn check(&self, pair: InterfacePair) -> Result<(), String> {
        let (ours, theirs) = self.interfaces(pair);
        let (here, there) = (&self.local.location, &self.remote.location);
        let (is_for_host, is_loopback) = (ours.attributes.reaches(Reach::Host), ours.is_loopback());
        let obstacles = [
            (
                ours.attributes.reaches(Reach::Worker) && self.local.worker != self.remote.worker,
                "it reaches only the worker itself",
            ),
            (
                (is_for_host || is_loopback) && here.host != there.host,
                "the peer is on another host",
            ),
            (
                is_loopback && !here.shares_network(there),
                "the peer is in another network namespace",
            ),
            (
                is_for_host && !here.shares_unix_sockets(there),
                "the peer is in other network and PID namespaces, with no UCX_POSIX_DIR in common",
            ),
            (is_for_host && here.has_another_user(there), "the peer runs as another user"),
            (is_for_host && !self.is_local_socket, "no Unix socket of our user leads to the peer"),
            (
                is_loopback != theirs.is_loopback() && !here.shares_network(there),
                "the peer has only loopback",
            ),
        ];
        match obstacles.into_iter().find(|(applies, _)| *applies) {
            Some((_, reason)) => Err(reason.to_owned()),
            None => (self.veto)(pair).map_or(Ok(()), Err),
        }
    }

    /// The reason for each local interface that has no lane in `plan`.
    pub(crate) fn explain(&self, plan: &LanePlan) -> Vec<Rejection> {
        let interfaces = self.local.interfaces.iter().enumerate();
        let unused =
            interfaces.filter(|(local, _)| plan.lanes.iter().all(|lane| lane.local != *local));
        let rejection = |(local, interface): (usize, &InterfaceInfo)| Rejection {
            transport: interface.transport.clone(),
            device: Some(interface.device.clone()),
            reason: self.reason(local, plan),
        };
        unused.map(rejection).collect()
    }

    fn reason(&self, local: usize, plan: &LanePlan) -> String {
        let best = |a: &InterfacePair, b: &InterfacePair| self.compare(Role::Messages, *a, *b);
        let Some(pair) = self.pairs_of(local).filter(|&pair| self.check(pair).is_ok()).max_by(best)
        else {
            let obstacle =
                self.pairs_of(local).max_by(best).and_then(|pair| self.check(pair).err());
            return obstacle.unwrap_or_else(|| {
                let mut names: Vec<_> =
                    self.remote.interfaces.iter().map(|interface| &*interface.transport).collect();
                names.dedup();
                format!("the peer has only {}", names.join(", "))
            });
        };
        let rival = Role::ALL.into_iter().filter(|role| role.is_served_by(&self.attributes(pair)));
        match rival.filter_map(|role| Some((role, plan.lanes[plan.roles[role as usize]?]))).next() {
            Some((role, lane)) => format!("{} ranks higher for {role}", self.interfaces(lane).0),
            None if plan.lanes.is_empty() => "it carries no messages".to_owned(),
            None => "no role needs it".to_owned(),
        }
    }

    /// A shared subnet comes first, then scaling to the expected endpoints, then the score.
    fn compare(&self, role: Role, a: InterfacePair, b: InterfacePair) -> Ordering {
        let (first, second) = (self.attributes(a), self.attributes(b));
        let ratio = role.score(&first) / role.score(&second);
        let by_score =
            if (ratio - 1.0).abs() > 1e-6 { ratio.total_cmp(&1.0) } else { Ordering::Equal };
        (self.is_adjacent(a), self.scales(&first))
            .cmp(&(self.is_adjacent(b), self.scales(&second)))
            .then(by_score)
            .then(first.priority.cmp(&second.priority))
            .then(first.bandwidth.total_cmp(&second.bandwidth))
    }

    /// Whether the two interfaces reach each other without a router. Equal IP addresses on two
    /// hosts do not count, since they belong to a private bridge on each.
    pub(super) fn is_adjacent(&self, pair: InterfacePair) -> bool {
        let (ours, theirs) = self.interfaces(pair);
        let is_one_network = self.local.location.shares_network(&self.remote.location);
        !ours.attributes.has(Features::SOCKET)
            || ours.socket_addresses().filter(|ours| !ours.is_link_local()).any(|ours| {
                theirs.socket_addresses().any(|theirs| {
                    ours.shares_subnet(theirs.ip) && (is_one_network || ours.ip != theirs.ip)
                })
            })
    }

    fn pairs_of(&self, local: usize) -> impl Iterator<Item = InterfacePair> {
        let transport = &self.local.interfaces[local].transport;
        let interfaces = self.remote.interfaces.iter().enumerate();
        let alike = interfaces.filter(move |(_, interface)| interface.transport == *transport);
        alike.map(move |(remote, _)| InterfacePair { local, remote })
    }

    pub(super) fn interfaces(&self, pair: InterfacePair) -> (&InterfaceInfo, &InterfaceInfo) {
        (&self.local.interfaces[pair.local], &self.remote.interfaces[pair.remote])
    }

    pub(super) fn attributes(&self, pair: InterfacePair) -> InterfaceAttributes {
        let (ours, theirs) = self.interfaces(pair);
        ours.attributes.intersect(&theirs.attributes)
    }
}

/// Whether two lanes can coexist: an interface has only one endpoint for each connection.
fn can_coexist(a: InterfacePair, b: InterfacePair) -> bool {
    (a.local == b.local) == (a.remote == b.remote)
}

#[cfg(test)]
mod tests;
