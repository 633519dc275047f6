//! The part of a worker's identity that programs carry as its address: enough to call the worker,
//! and to foresee that no transport leads there. The handshake brings the rest.
//!
//! MPICH's `MPI_Open_port` has room for [`MPI_LIMIT`] bytes, which tcp on one interface keeps to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use uct::socket::DeviceAddress;
use uct::{Capabilities, Features};

use super::{Identity, InterfaceInfo, Location, ProcSocket};
use crate::sealed::seal;
use crate::tls::Pin;

pub(super) const MAGIC: [u8; 4] = *b"UCRA";
const MPI_LIMIT: usize = 118;
const LINK_LOCAL: u128 = 0xfe80 << 112;

/// Random numbers are arrays, which take less room than varints.
#[derive(Serialize, Deserialize)]
pub(super) struct PackedAddress {
    worker: [u8; 8],
    token: [[u8; 8]; 2],
    pin: Option<Pin>,
    name: String,
    host: [u8; 8],
    network: u64,
    folder: Option<[u64; 2]>,
    proc_socket: Option<ProcSocket>,
    tcp_port: u16,
    control_addresses: Vec<Ip>,
    interfaces: Vec<(String, Way)>,
}

/// How an interface is reached.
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

impl PackedAddress {
    /// The host's name is cut short if that keeps the address within [`MPI_LIMIT`].
    pub(super) fn seal(identity: &Identity) -> ucs::Result<Vec<u8>> {
        let way = |interface: &InterfaceInfo| match interface.attributes.features {
            0 => Way::Unusable,
            _ if interface.attributes.has(Features::SOCKET) => {
                Way::Socket(Ip::all(&interface.address))
            }
            _ => Way::Own(interface.address.clone()),
        };
        let mut packed = Self {
            worker: identity.worker.to_le_bytes(),
            token: identity.token.map(u64::to_le_bytes),
            pin: identity.pin,
            name: identity.name.clone(),
            host: identity.location.host.to_le_bytes(),
            network: identity.location.network,
            folder: identity.location.folder,
            proc_socket: identity.location.proc_socket,
            tcp_port: identity.tcp_port,
            control_addresses: Ip::all(&identity.control_addresses),
            interfaces: identity
                .interfaces
                .iter()
                .map(|interface| (interface.transport.clone(), way(interface)))
                .collect(),
        };
        let bytes = seal(MAGIC, &packed)?;
        let (excess, host) =
            (bytes.len().saturating_sub(MPI_LIMIT), packed.name.rfind(':').unwrap_or(0));
        if !(1..=host).contains(&excess) {
            return Ok(bytes);
        }
        packed.name.drain(packed.name.floor_char_boundary(host - excess)..host);
        seal(MAGIC, &packed)
    }

    /// What the packed form lacks is left blank, for [`Identity::completed_like`] to guess.
    pub(super) fn into_identity(self) -> Identity {
        let interface = |(transport, way)| {
            let (features, address) = match way {
                Way::Unusable => (Features::empty(), Vec::new()),
                Way::Socket(ips) => (Features::REGISTER | Features::SOCKET, Ip::pack(ips)),
                Way::Own(address) => (Features::REGISTER, address),
            };
            let attributes =
                (&Capabilities { features, bandwidth: 1.0, ..Capabilities::default() }).into();
            InterfaceInfo { transport, device: String::new(), attributes, address }
        };
        let (host, network, folder) = (u64::from_le_bytes(self.host), self.network, self.folder);
        Identity {
            worker: u64::from_le_bytes(self.worker),
            token: self.token.map(u64::from_le_bytes),
            pin: self.pin,
            name: self.name,
            location: Location {
                host,
                network,
                folder,
                proc_socket: self.proc_socket,
                ..Location::default()
            },
            tcp_port: self.tcp_port,
            control_addresses: Ip::pack(self.control_addresses),
            interfaces: self.interfaces.into_iter().map(interface).collect(),
            ..Identity::default()
        }
    }
}

impl Identity {
    /// Whether it is all that the worker says of itself, and not only its address.
    pub(crate) fn is_complete(&self) -> bool {
        self.context != 0
    }

    /// An identity that came from an address, with its blanks filled in as if it were like `local`.
    pub(crate) fn completed_like(&self, local: &Self) -> Self {
        let mut guess = self.clone();
        if self.is_complete() {
            return guess;
        }
        (guess.location.users, guess.location.user) = (local.location.users, local.location.user);
        for interface in
            guess.interfaces.iter_mut().filter(|interface| interface.attributes.features != 0)
        {
            let is_like = |ours: &&InterfaceInfo| {
                ours.transport == interface.transport
                    && ours.attributes.features != 0
                    && ours.attributes.has(Features::SOCKET)
                        == interface.attributes.has(Features::SOCKET)
            };
            let like = local
                .interfaces
                .iter()
                .filter(is_like)
                .min_by_key(|ours| ours.is_loopback() != interface.is_loopback());
            if let Some(like) = like {
                (interface.device, interface.attributes) = (like.device.clone(), like.attributes);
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
