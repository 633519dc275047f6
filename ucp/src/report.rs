//! What the library chose, and why, for people to read.
#![forbid(unsafe_code)]

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use ucs::config::Size;

pub use crate::select::{Protocol, Role};
pub use crate::topology::{Distance, PciPlace};

/// A device that a context has opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resource {
    /// The transport's name.
    pub transport: String,
    /// The device's name.
    pub device: String,
    /// Where the transport's code came from.
    pub origin: uct::Origin,
    /// What the device can do.
    pub capabilities: uct::Capabilities,
}

impl Resource {
    /// Whether it leads to other hosts by a way of its own, without sockets. Such a device can run
    /// out of queues or locked memory while the others still work.
    pub(crate) fn is_adapter(&self) -> bool {
        let uct::Capabilities { reach, features, .. } = self.capabilities;
        reach == uct::Reach::Network && !features.contains(uct::Features::SOCKET)
    }
}

impl Display for Resource {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// A transport or device that is not used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The transport's name.
    pub transport: String,
    /// The device's name, unless all of them are meant.
    pub device: Option<String>,
    /// Why.
    pub reason: String,
}

impl Display for Rejection {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.device {
            Some(device) => write!(f, "{}/{device}: {}", self.transport, self.reason),
            None => write!(f, "{}: {}", self.transport, self.reason),
        }
    }
}

/// One of an endpoint's connections through a transport.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lane {
    /// The transport's name.
    pub transport: String,
    /// The device on this side.
    pub device: String,
    /// The device on the peer's side.
    pub peer_device: String,
    /// What it is used for.
    pub roles: Vec<Role>,
    /// Whether it passes through TLS.
    pub is_encrypted: bool,
}

/// How some data travels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The transport that carries the data.
    pub transport: String,
    /// Its device on this side.
    pub device: String,
    /// The method.
    pub protocol: Protocol,
}

impl Path {
    pub(crate) fn cuda_ipc() -> Self {
        Self { transport: "cuda_ipc".into(), device: "cuda".into(), protocol: Protocol::CudaIpc }
    }
}

impl Display for Path {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}/{}", self.protocol, self.transport, self.device)
    }
}

/// An endpoint's lanes and thresholds. It prints as `ucx-info -e` shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointReport {
    /// The peer's host and process.
    pub peer: String,
    /// The random id of its worker.
    pub peer_worker: u64,
    /// If it was dialled or accepted: this side's socket address.
    pub local_address: Option<SocketAddr>,
    /// If it was dialled or accepted: the peer's socket address.
    pub peer_address: Option<SocketAddr>,
    /// The lanes. The first carries the messages.
    pub lanes: Vec<Lane>,
    /// The path of a tagged message, for each range of sizes from zero up.
    pub messages: Vec<(RangeInclusive<usize>, Path)>,
    /// Where that differs for data in memory that the library allocated.
    pub allocated_messages: Vec<(RangeInclusive<usize>, Path)>,
    /// The same for data on a GPU. This is empty on a host with no CUDA driver.
    pub gpu_messages: Vec<(RangeInclusive<usize>, Path)>,
    /// The path of an active message from host memory. The C library sends those as it does tagged ones.
    pub active_messages: Vec<(RangeInclusive<usize>, Path)>,
    /// The path of the data of puts and gets that no lane can do natively.
    pub emulation: Vec<(RangeInclusive<usize>, Path)>,
    /// What is not used for this peer.
    pub rejections: Vec<Rejection>,
}

impl EndpointReport {
    /// The path of a tagged message of `size` bytes.
    pub fn message_path(&self, size: usize) -> Path {
        let range = self.messages.iter().find(|(sizes, _)| sizes.contains(&size));
        range.expect("the ranges cover every size").1.clone()
    }
}

impl Display for EndpointReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Endpoint to {}\n#", self.peer)?;
        if let Some((local, peer)) = self.local_address.zip(self.peer_address) {
            writeln!(f, "#   sockets: {local} -> {peer}")?;
        }
        for (index, lane) in self.lanes.iter().enumerate() {
            let Lane { transport, device, peer_device, roles, is_encrypted } = lane;
            let tls = if *is_encrypted { ", encrypted with TLS" } else { "" };
            let roles = roles.iter().map(Role::to_string).collect::<Vec<_>>().join(", ");
            writeln!(f, "#   lane[{index}]: {transport}/{device} -> {peer_device}{tls}: {roles}")?;
        }
        let tables = [
            ("Tagged messages, and active ones in C", &self.messages),
            ("The same, from memory that the library allocated", &self.allocated_messages),
            ("The same, from a GPU", &self.gpu_messages),
            ("Active messages in Rust", &self.active_messages),
            ("Emulated put and get", &self.emulation),
        ];
        for (title, table) in tables.into_iter().filter(|(_, table)| !table.is_empty()) {
            writeln!(f, "#\n# {title}")?;
            for (sizes, path) in table {
                let sizes = format!("{}..{}", Size(*sizes.start()), Size(*sizes.end()));
                writeln!(f, "#   {sizes:>16}  {path}")?;
            }
        }
        if !self.rejections.is_empty() {
            writeln!(f, "#\n# Not used")?;
        }
        self.rejections.iter().try_for_each(|rejection| writeln!(f, "#   {rejection}"))
    }
}
