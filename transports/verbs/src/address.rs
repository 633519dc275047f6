//! A port's address, and the choice of a path between two of them.
//!
//! A RoCE port has a GID for each IP address and RoCE version, in an order that differs from host
//! to host. So an address lists a few, and both sides work out the same pair from the two lists.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use ucs::Result;

use crate::sys::{self, ibv_gid_entry};

/// What a peer must know to reach a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortAddress {
    pub(crate) lid: u16,
    /// The port's MTU, as an `IBV_MTU_*`.
    pub(crate) mtu: u8,
    /// The P_Key, without the bit for full membership.
    pub(crate) partition: u16,
    /// Whether packets need a global header even within the subnet.
    pub(crate) is_global: bool,
    pub(crate) gids: Vec<Gid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub bits: Ipv6Addr,
    /// The entry's `IBV_GID_TYPE_*`.
    pub version: u8,
    /// The index in its port's GID table.
    pub index: u8,
}

/// The path to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The address vector for a queue pair or an address handle.
    pub attributes: sys::ibv_ah_attr,
    /// An `IBV_MTU_*` that both ports allow.
    pub mtu: u32,
}

impl Path {
    /// The largest payload of one packet.
    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }
}

/// The address families, from the least to the most likely to be routed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    LinkLocal,
    Ipv6,
    Ipv4,
}

const HEAD: usize = 6;
const GID: usize = 18;

impl PortAddress {
    /// Serialises the address.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [self.lid.to_le_bytes(), self.partition.to_le_bytes()].concat();
        bytes.extend([self.mtu, u8::from(self.is_global) << 7 | self.gids.len() as u8]);
        for gid in &self.gids {
            bytes.extend(gid.bits.octets().into_iter().chain([gid.version, gid.index]));
        }
        bytes
    }

    /// Parses the result of [`Self::to_bytes`], which is not trusted.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged = || ucs::error!(InvalidParam, "damaged RDMA address of {} bytes", bytes.len());
        let (head, rest) = bytes.split_first_chunk::<HEAD>().ok_or_else(damaged)?;
        let &[lid_low, lid_high, partition_low, partition_high, mtu, count] = head;
        if rest.len() != GID * usize::from(count & 0x7f)
            || !(sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&mtu.into())
        {
            return Err(damaged());
        }
        let gid =
            |&[bits @ .., version, index]: &[u8; GID]| Gid { bits: bits.into(), version, index };
        Ok(Self {
            lid: u16::from_le_bytes([lid_low, lid_high]),
            partition: u16::from_le_bytes([partition_low, partition_high]),
            mtu,
            is_global: count >> 7 == 1,
            gids: rest.as_chunks().0.iter().map(gid).collect(),
        })
    }

    /// Chooses our GID and the peer's. The peer chooses the same two.
    pub(crate) fn pair_with(&self, peer: &Self) -> Result<(Gid, Gid)> {
        if self.partition != peer.partition {
            let (ours, theirs) = (self.partition, peer.partition);
            return Err(ucs::error!(
                Unreachable,
                "the peer is in partition {theirs:#x}, and we in {ours:#x}; see UCX_IB_PKEY"
            ));
        }
        let pairs =
            self.gids.iter().flat_map(|&ours| peer.gids.iter().map(move |&gid| (ours, gid)));
        let best = pairs.filter(|(ours, theirs)| ours.can_reach(theirs)).max_by_key(|(a, b)| {
            // Addresses that start alike are the likeliest to share a subnet.
            let common = (a.bits.to_bits() ^ b.bits.to_bits()).leading_zeros();
            // The peer has `a` and `b` the other way round, and on InfiniBand their families may differ.
            (a.family().min(b.family()), common, a.bits.min(b.bits), a.bits.max(b.bits), a.version)
        });
        best.ok_or_else(|| {
            ucs::error!(Unreachable, "none of our GIDs ({self}) suits the peer's ({peer})")
        })
    }
}

impl Display for PortAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gids: Vec<_> = self.gids.iter().map(Gid::to_string).collect();
        formatter.write_str(&gids.join(", "))?;
        if self.lid != 0 { write!(formatter, ", LID {}", self.lid) } else { Ok(()) }
    }
}

impl Gid {
    /// The few entries of a port's table that go into its address.
    pub(crate) fn candidates(table: impl Iterator<Item = ibv_gid_entry>) -> Vec<Self> {
        let mut all: Vec<Self> = table.map(Self::from).collect();
        let newest = all.iter().map(|gid| gid.version).max();
        all.retain(|gid| Some(gid.version) == newest);
        all.sort_by_key(|gid| Reverse(gid.family()));
        let families = all.chunk_by(|a, b| a.family() == b.family());
        let most = |gids: &[Self]| if gids[0].family() == Family::LinkLocal { 1 } else { 2 };
        families.flat_map(|gids| gids.iter().copied().take(most(gids))).collect()
    }

    pub(crate) fn subnet(&self) -> u64 {
        (self.bits.to_bits() >> 64) as u64
    }

    fn can_reach(&self, other: &Self) -> bool {
        let is_infiniband = u32::from(self.version) == sys::IBV_GID_TYPE_IB;
        self.version == other.version && (is_infiniband || self.family() == other.family())
    }

    fn family(&self) -> Family {
        match self.bits.to_ipv4_mapped() {
            Some(_) => Family::Ipv4,
            None if self.bits.is_unicast_link_local() => Family::LinkLocal,
            None => Family::Ipv6,
        }
    }
}

impl From<ibv_gid_entry> for Gid {
    fn from(ibv_gid_entry { gid, gid_type, gid_index, .. }: ibv_gid_entry) -> Self {
        Self { bits: gid.raw.into(), version: gid_type as u8, index: gid_index as u8 }
    }
}

impl Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = match self.version.into() {
            sys::IBV_GID_TYPE_IB => "InfiniBand",
            sys::IBV_GID_TYPE_ROCE_V1 => "RoCE v1",
            sys::IBV_GID_TYPE_ROCE_V2 => "RoCE v2",
            _ => "unknown",
        };
        write!(formatter, "{version} {} at index {}", self.bits.to_canonical(), self.index)
    }
}

#[test]
fn both_sides_pair_infiniband_gids_of_mixed_scope_alike() {
    let port = |ips: &[&str]| {
        let gid = |ip: &&str| Gid { bits: ip.parse().unwrap(), version: 0, index: 0 };
        let gids = ips.iter().map(gid).collect();
        PortAddress { lid: 1, mtu: 3, partition: 0x7fff, is_global: false, gids }
    };
    let (ours, theirs) = (port(&["fec0::1", "fe80::1"]), port(&["fe80::2"]));
    let (near, far) = ours.pair_with(&theirs).unwrap();
    assert_eq!(theirs.pair_with(&ours).unwrap(), (far, near));
}
