//! The part of a worker's identity that programs carry as its address: enough to call the worker,
//! and to foresee that no transport leads there. The handshake brings the rest.
//!
//! MPICH's `MPI_Open_port` has room for [`MPI_LIMIT`] bytes, which tcp on one interface keeps to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use uct::socket::DeviceAddress;
use uct::{Capabilities, Features};

use super::{Identity, Place, Port};
use crate::sealed::seal;

pub(super) const MAGIC: [u8; 4] = *b"UCRA";
const MPI_LIMIT: usize = 118;
const LINK_LOCAL: u128 = 0xfe80 << 112;

/// Random numbers are arrays, which take less room than varints.
#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    worker: [u8; 8],
    token: [[u8; 8]; 2],
    name: String,
    host: [u8; 8],
    network: u64,
    folder: Option<[u64; 2]>,
    tcp_port: u16,
    control_addresses: Vec<Ip>,
    ports: Vec<(String, Way)>,
}

/// How a port is reached.
#[derive(Serialize, Deserialize)]
enum Way {
    Unusable,
    Socket(Vec<Ip>),
    /// By an address in the transport's own format.
    Own(Vec<u8>),
}

/// An IP address, with the length of its prefix.
#[derive(Serialize, Deserialize)]
enum Ip {
    V4([u8; 4], u8),
    V6([u8; 16], u8),
    /// The low half of one in fe80::/64.
    LinkLocal([u8; 8]),
}

impl Brief {
    /// The host's name is cut short if that keeps the address within [`MPI_LIMIT`].
    pub(super) fn seal(identity: &Identity) -> ucs::Result<Vec<u8>> {
        let way = |port: &Port| match port.profile.features {
            0 => Way::Unusable,
            _ if port.profile.has(Features::SOCKET) => Way::Socket(Ip::all(&port.address)),
            _ => Way::Own(port.address.clone()),
        };
        let mut brief = Self {
            worker: identity.worker.to_le_bytes(),
            token: identity.token.map(u64::to_le_bytes),
            name: identity.name.clone(),
            host: identity.place.host.to_le_bytes(),
            network: identity.place.network,
            folder: identity.place.folder,
            tcp_port: identity.tcp_port,
            control_addresses: Ip::all(&identity.control_addresses),
            ports: identity.ports.iter().map(|port| (port.transport.clone(), way(port))).collect(),
        };
        let bytes = seal(MAGIC, &brief)?;
        let (excess, host) =
            (bytes.len().saturating_sub(MPI_LIMIT), brief.name.rfind(':').unwrap_or(0));
        if !(1..=host).contains(&excess) {
            return Ok(bytes);
        }
        brief.name.drain(brief.name.floor_char_boundary(host - excess)..host);
        seal(MAGIC, &brief)
    }

    /// What the brief lacks is left blank, for [`Identity::filled_in`] to guess.
    pub(super) fn into_identity(self) -> Identity {
        let port = |(transport, way)| {
            let (features, address) = match way {
                Way::Unusable => (Features::empty(), Vec::new()),
                Way::Socket(ips) => (Features::REGISTER | Features::SOCKET, Ip::pack(ips)),
                Way::Own(address) => (Features::REGISTER, address),
            };
            let profile =
                (&Capabilities { features, bandwidth: 1.0, ..Capabilities::default() }).into();
            Port { transport, device: String::new(), profile, address }
        };
        let (host, network, folder) = (u64::from_le_bytes(self.host), self.network, self.folder);
        Identity {
            worker: u64::from_le_bytes(self.worker),
            token: self.token.map(u64::from_le_bytes),
            name: self.name,
            place: Place { host, network, folder, ..Place::default() },
            tcp_port: self.tcp_port,
            control_addresses: Ip::pack(self.control_addresses),
            ports: self.ports.into_iter().map(port).collect(),
            ..Identity::default()
        }
    }
}

impl Identity {
    /// Whether it is all that the worker says of itself, and not only its address.
    pub(crate) fn is_whole(&self) -> bool {
        self.context != 0
    }

    /// An identity that came from an address, with its blanks filled in as if it were like `local`.
    pub(crate) fn filled_in(&self, local: &Self) -> Self {
        let mut guess = self.clone();
        if self.is_whole() {
            return guess;
        }
        (guess.place.users, guess.place.user) = (local.place.users, local.place.user);
        for port in guess.ports.iter_mut().filter(|port| port.profile.features != 0) {
            let is_like = |ours: &&Port| {
                ours.transport == port.transport
                    && ours.profile.features != 0
                    && ours.profile.has(Features::SOCKET) == port.profile.has(Features::SOCKET)
            };
            let like = local
                .ports
                .iter()
                .filter(is_like)
                .min_by_key(|ours| ours.is_loopback() != port.is_loopback());
            if let Some(like) = like {
                (port.device, port.profile) = (like.device.clone(), like.profile);
            }
        }
        guess
    }
}

impl Ip {
    fn all(packed: &[u8]) -> Vec<Self> {
        let shorten = |DeviceAddress { ip, prefix, .. }| match ip {
            IpAddr::V4(ip) => Self::V4(ip.octets(), prefix),
            IpAddr::V6(ip) if prefix == 64 && ip.to_bits() >> 64 << 64 == LINK_LOCAL => {
                Self::LinkLocal((ip.to_bits() as u64).to_be_bytes())
            }
            IpAddr::V6(ip) => Self::V6(ip.octets(), prefix),
        };
        DeviceAddress::unpack(packed).map(shorten).collect()
    }

    /// A device's index means nothing on another host, so it is left at zero.
    fn pack(all: Vec<Self>) -> Vec<u8> {
        let widen = |ip| {
            let (ip, prefix) = match ip {
                Self::V4(octets, prefix) => (Ipv4Addr::from(octets).into(), prefix),
                Self::V6(octets, prefix) => (Ipv6Addr::from(octets).into(), prefix),
                Self::LinkLocal(low) => (
                    Ipv6Addr::from_bits(LINK_LOCAL | u128::from(u64::from_be_bytes(low))).into(),
                    64,
                ),
            };
            DeviceAddress { ip, prefix, scope: 0 }
        };
        DeviceAddress::pack(&all.into_iter().map(widen).collect::<Vec<_>>())
    }
}
