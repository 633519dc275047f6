//! A worker's address: who it is, where it listens, and what its interfaces can do.
#![forbid(unsafe_code)]

mod packed;

use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};
use uct::socket::DeviceAddress;
use uct::{Capabilities, Features, Reach};

use self::packed::PackedAddress;
use crate::sealed::{seal, unseal};
use crate::select::Atomics;
use crate::tls::Pin;
use crate::{Error, Result};

/// Starts a whole identity, as a handshake carries it.
const MAGIC: [u8; 4] = *b"UCRI";

/// An address must stay within what MPI libraries allow for it.
pub(crate) const MAX_INTERFACES: usize = 24;
/// Above what its interfaces and its control connections can have. Pairing them takes quadratic time.
const MAX_IP_ADDRESSES: usize = 128;

/// What a peer needs to [connect](crate::Worker::connect) to a worker.
///
/// It holds a secret token, and whoever has it can send to the worker.
#[derive(Clone)]
pub struct Address(Arc<(Identity, Box<[u8]>)>);

impl Address {
    /// Reads what [`Self::as_bytes`] gave. Padding may follow it.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (packed, bytes): (PackedAddress, _) =
            unseal(packed::MAGIC, bytes).map_err(|reason| Error::BadAddress(reason.into()))?;
        Ok(Self(Arc::new((Self::check(packed.into_identity())?, bytes.into()))))
    }

    /// Reads what [`Self::identity_bytes`] gave.
    pub(crate) fn from_identity_bytes(bytes: &[u8]) -> ucs::Result<Self> {
        let identity = unseal(MAGIC, bytes).map_err(|reason| Error::BadAddress(reason.into()));
        let address = identity.and_then(|(identity, _)| Self::new(Self::check(identity)?));
        address.map_err(|error| ucs::error!(Rejected, "{error}"))
    }

    /// The whole identity, for a handshake.
    pub(crate) fn identity_bytes(&self) -> Vec<u8> {
        seal(MAGIC, self.identity()).expect("making the address has checked its size")
    }

    fn check(identity: Identity) -> Result<Identity> {
        let names = identity
            .interfaces
            .iter()
            .flat_map(|interface| [&interface.transport, &interface.device]);
        if names.chain([&identity.name]).any(|name| name.contains(char::is_control))
            || !identity.interfaces.iter().all(|interface| interface.attributes.is_sane())
            || identity.interfaces.len() > MAX_INTERFACES
            || identity.ip_addresses().count() > MAX_IP_ADDRESSES
        {
            return Err(Error::BadAddress("its contents make no sense".into()));
        }
        Ok(identity)
    }

    /// The form to send to a peer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.1
    }

    /// The random id of its worker.
    pub fn worker_id(&self) -> u64 {
        self.identity().worker
    }

    pub(crate) fn new(identity: Identity) -> Result<Self> {
        seal(MAGIC, &identity)?;
        let bytes = PackedAddress::seal(&identity)?;
        Ok(Self(Arc::new((identity, bytes.into()))))
    }

    /// The same address, with more known of its worker.
    pub(crate) fn with_identity(&self, identity: Identity) -> Self {
        Self(Arc::new((identity, self.0.1.clone())))
    }

    /// Stands for the worker behind the listener at `HOST:PORT`, until that says who it is.
    pub(crate) fn placeholder(listener: String) -> Self {
        let identity = Identity { name: listener, ..Identity::default() };
        Self(Arc::new((identity, Box::default())))
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.0.0
    }
}

/// Shows the worker's host and process, as `host:pid`.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.identity().name)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}

/// All that a worker says of itself. Its address has [part](packed) of this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub worker: u64,
    /// It is never zero in a whole identity.
    pub context: u64,
    /// A connection must present this.
    pub token: [u64; 2],
    /// The hash of its public key, if it encrypts.
    pub pin: Option<Pin>,
    pub name: String,
    pub location: Location,
    /// The bits of the context's [`crate::Features`].
    pub features: u64,
    pub atomics: Atomics,
    /// The value of `UCX_FAILOVER`.
    pub fails_over: bool,
    /// Where it listens on each of its [IP addresses](Self::ip_addresses), if it has any.
    pub tcp_port: u16,
    /// Packed IP addresses for control connections alone, if it has network interfaces without sockets.
    pub control_addresses: Vec<u8>,
    /// One for each of its context's resources, in their order.
    pub interfaces: Vec<InterfaceInfo>,
}

impl Identity {
    pub(crate) fn ip_addresses(&self) -> impl Iterator<Item = DeviceAddress> {
        let of_interfaces = self.interfaces.iter().flat_map(InterfaceInfo::socket_addresses);
        of_interfaces.chain(DeviceAddress::unpack(&self.control_addresses))
    }
}

/// Where a process runs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Location {
    /// Half of the kernel's boot id.
    pub host: u64,
    /// The inode of the network namespace, or zero without `/proc`.
    pub network: u64,
    /// The device and inode of `UCX_POSIX_DIR`.
    pub folder: Option<[u64; 2]>,
    pub proc_socket: Option<ProcSocket>,
    /// The inode of the user namespace, outside of which `user` means nothing.
    pub users: u64,
    pub user: u32,
}

/// A Unix socket at `/proc/PID/fd/DESCRIPTOR`.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProcSocket {
    /// The inode of the PID namespace.
    pub namespace: u32,
    pub pid: u32,
    pub descriptor: u32,
}

impl Location {
    /// Without `/proc`, the host name stands in, and wire-up has to try whether a peer is near.
    pub(crate) fn here() -> ucs::Result<Self> {
        let boot_id = match fs::read_to_string("/proc/sys/kernel/random/boot_id") {
            Ok(id) => {
                u128::from_str_radix(&id.trim().replace('-', ""), 16).ok().map(|id| id as u64)
            }
            Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => None,
            Err(error) => return Err(ucs::Error::os("read the host's boot id", error)),
        };
        let namespace =
            |kind| fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |it| it.ino());
        Ok(Self {
            host: boot_id.unwrap_or_else(|| crc32fast::hash(ucs::host_name().as_bytes()).into()),
            network: namespace("net"),
            folder: None,
            proc_socket: None,
            users: namespace("user"),
            user: rustix::process::geteuid().as_raw(),
        })
    }

    pub(crate) fn is_known(&self) -> bool {
        self.network != 0
    }

    pub(crate) fn shares_unix_sockets(&self, other: &Self) -> bool {
        self.shares_network(other) || self.shares_folder(other) || self.shares_pids(other)
    }

    pub(crate) fn shares_folder(&self, other: &Self) -> bool {
        self.host == other.host && self.folder.is_some() && self.folder == other.folder
    }

    /// Whether each can follow the other's socket under `/proc`.
    pub(crate) fn shares_pids(&self, other: &Self) -> bool {
        let sockets = self.proc_socket.zip(other.proc_socket);
        self.host == other.host && sockets.is_some_and(|(a, b)| a.namespace == b.namespace)
    }

    /// Across user namespaces only a Unix socket can tell.
    pub(crate) fn has_another_user(&self, other: &Self) -> bool {
        self.users == other.users && self.user != other.user
    }

    /// Whether the two share loopback and abstract Unix sockets.
    pub(crate) fn shares_network(&self, other: &Self) -> bool {
        (self.host, self.network) == (other.host, other.network)
    }
}

/// One interface of a worker.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct InterfaceInfo {
    pub transport: String,
    pub device: String,
    pub attributes: InterfaceAttributes,
    /// In the transport's own format.
    pub address: Vec<u8>,
}

impl InterfaceInfo {
    /// Its IP addresses, if the host dials for it.
    pub(crate) fn socket_addresses(&self) -> impl Iterator<Item = DeviceAddress> {
        DeviceAddress::unpack(if self.attributes.has(Features::SOCKET) {
            &self.address
        } else {
            &[]
        })
    }

    pub(crate) fn has_ip(&self, of: SocketAddr) -> bool {
        self.socket_addresses().any(|address| address.ip == of.ip())
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.socket_addresses().any(|address| address.ip.is_loopback())
    }
}

impl fmt::Display for InterfaceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// [`Capabilities`], in the form that travels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InterfaceAttributes {
    features: u64,
    reach: u32,
    pub priority: u32,
    pub max_short: usize,
    pub max_packed: usize,
    pub max_gathered: usize,
    pub max_transfer: usize,
    pub max_endpoints: usize,
    pub latency: f64,
    pub overhead: f64,
    pub bandwidth: f64,
    pub registration: f64,
}

impl InterfaceAttributes {
    pub(crate) fn has(&self, features: Features) -> bool {
        Features::from_bits_retain(self.features).contains(features)
    }

    pub(crate) fn reaches(&self, reach: Reach) -> bool {
        self.reach == reach as u32
    }

    /// Whether selection and the protocols can work with these figures.
    pub(crate) fn is_sane(&self) -> bool {
        let times = [self.latency, self.overhead, self.registration];
        times.iter().all(|seconds| (0.0..1e3).contains(seconds))
            && (1.0..1e18).contains(&self.bandwidth)
            && (!self.has(Features::MESSAGES) || self.max_packed >= Capabilities::MIN_PACKED)
            && (!self.has(Features::GATHER) || self.max_gathered >= Capabilities::MIN_PACKED)
            && (!self.has(Features::PUT) && !self.has(Features::GET) || self.max_transfer > 0)
    }

    /// What a lane between the two can do: the lesser of each limit, and the mean of each time.
    pub(crate) fn intersect(&self, other: &Self) -> Self {
        let limited =
            [self.max_endpoints, other.max_endpoints].into_iter().filter(|&most| most > 0);
        Self {
            features: self.features & other.features
                | self.features & Features::NEEDS_LOCAL_KEY.bits(),
            reach: self.reach,
            priority: self.priority.saturating_add(other.priority),
            max_short: self.max_short.min(other.max_short),
            max_packed: self.max_packed.min(other.max_packed),
            max_gathered: self.max_gathered.min(other.max_gathered),
            max_transfer: self.max_transfer.min(other.max_transfer),
            max_endpoints: limited.min().unwrap_or(0),
            latency: self.latency.midpoint(other.latency),
            overhead: self.overhead.midpoint(other.overhead),
            bandwidth: self.bandwidth.min(other.bandwidth),
            registration: self.registration.midpoint(other.registration),
        }
    }
}

impl From<&Capabilities> for InterfaceAttributes {
    fn from(device: &Capabilities) -> Self {
        Self {
            features: device.features.bits(),
            reach: device.reach as u32,
            priority: device.priority,
            max_short: device.max_short,
            max_packed: device.max_packed,
            max_gathered: device.max_gathered,
            max_transfer: device.max_transfer,
            max_endpoints: device.max_endpoints,
            latency: device.latency,
            overhead: device.overhead,
            bandwidth: device.bandwidth,
            registration: device.registration,
        }
    }
}
