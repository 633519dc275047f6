//! The places where a worker listens, and questions about a connected socket.

use std::net::{IpAddr, Shutdown, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockAddr, SockRef, Socket, Type};
use ucs::OsContext;
use ucs::fork::Fd;
use uct::socket::DeviceAddress;

use crate::address::{Identity, InterfaceInfo};

const UNIX_PREFIX: &str = "ucx-rs/";

/// The two ends of a TCP connection. IPv4 is shown as such, also on an IPv6 socket.
#[derive(Clone, Copy)]
pub(crate) struct SocketAddresses {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl SocketAddresses {
    pub(super) fn of(socket: &Fd) -> ucs::Result<Self> {
        let read = |address: io::Result<SockAddr>| -> ucs::Result<SocketAddr> {
            let address = address.or_cannot("read a socket's address")?.as_socket();
            let mut address =
                address.ok_or_else(|| ucs::error!(Io, "a socket has no IP address"))?;
            address.set_ip(address.ip().to_canonical());
            Ok(address)
        };
        let socket = SockRef::from(socket);
        Ok(Self { local: read(socket.local_addr())?, peer: read(socket.peer_addr())? })
    }
}

/// A place where a worker listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Target {
    /// The Unix socket of this worker. Its name is abstract, so no file is ever left behind.
    Unix(u64),
    /// A Unix socket in `UCX_POSIX_DIR`, or under `/proc`.
    File(PathBuf),
    Tcp(SocketAddr),
}

impl Target {
    /// The IP addresses to try for a control connection to `remote`, the likeliest first.
    pub(super) fn for_control(local: &Identity, remote: &Identity) -> Vec<Self> {
        let ends = (local.ip_addresses().collect(), remote.ip_addresses().collect());
        Self::between(local, remote, ends).collect()
    }

    /// Where to try for the socket of a lane between two interfaces.
    pub(super) fn for_lane(
        local: &Identity,
        remote: &Identity,
        pair: (&InterfaceInfo, &InterfaceInfo),
    ) -> Vec<Self> {
        let ends = (pair.0.socket_addresses().collect(), pair.1.socket_addresses().collect());
        Self::between(local, remote, ends).collect()
    }

    fn between(
        local: &Identity,
        remote: &Identity,
        (ours, theirs): (Vec<DeviceAddress>, Vec<DeviceAddress>),
    ) -> impl Iterator<Item = Self> {
        let is_one_network = local.location.shares_network(&remote.location);
        // Hosts give their container bridges the same subnets, so those show no neighbour.
        let internal = local.interfaces.iter().filter(|it| it.attributes.priority == 0);
        let internal: Vec<_> = internal.flat_map(InterfaceInfo::socket_addresses).collect();
        let own: Vec<_> = local.ip_addresses().map(|address| address.ip).collect();
        let mut ranked = Vec::new();
        for to in theirs {
            for &from in &ours {
                // From another network, loopback and our own addresses lead back to this one.
                let leads_back =
                    from.ip.is_loopback() || to.ip.is_loopback() || own.contains(&to.ip);
                let is_alike = from.ip.is_ipv4() == to.ip.is_ipv4()
                    && (from.is_link_local() || !to.is_link_local());
                if is_alike && (is_one_network || !leads_back) {
                    let is_neighbour = from.shares_subnet(to.ip) && !internal.contains(&from);
                    let rank = (!to.ip.is_loopback(), to.is_link_local(), !is_neighbour);
                    let address = DeviceAddress { scope: from.scope, ..to };
                    ranked.push((rank, Self::tcp(address, remote.tcp_port)));
                }
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let mut seen = Vec::new();
        ranked.into_iter().map(|(_, target)| target).filter(move |target| {
            !seen.contains(target) && {
                seen.push(target.clone());
                true
            }
        })
    }

    pub(super) fn tcp(address: DeviceAddress, port: u16) -> Self {
        Self::Tcp(match address.ip {
            IpAddr::V6(ip) if address.is_link_local() => {
                SocketAddrV6::new(ip, port, 0, address.scope).into()
            }
            ip => (ip, port).into(),
        })
    }

    /// The worker whose Unix socket has this abstract name.
    pub(super) fn worker_of(name: &str) -> Option<u64> {
        u64::from_str_radix(name.strip_prefix(UNIX_PREFIX)?, 16).ok()
    }

    /// Starts to connect. The socket turns writable when that has ended.
    pub(super) fn dial(&self) -> io::Result<Fd> {
        self.dial_from(None)
    }

    /// Starts to connect, from a `local` address if one is given.
    pub(super) fn dial_from(&self, local: Option<SocketAddr>) -> io::Result<Fd> {
        let (socket, address) = self.socket()?;
        if let Some(local) = local {
            socket.set_reuse_address(local.port() != 0)?;
            socket.bind(&local.into())?;
        }
        match socket.connect(&address) {
            Err(error)
                if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
            {
                Err(error)
            }
            _ => Ok(OwnedFd::from(socket).into()),
        }
    }

    pub(super) fn listen(&self) -> io::Result<Fd> {
        let (socket, address) = self.socket()?;
        if let Self::Tcp(_) = self {
            // Otherwise a narrow port range is used up by the connections of earlier runs.
            socket.set_reuse_address(true)?;
        }
        socket.bind(&address)?;
        let socket = Fd::from(OwnedFd::from(socket));
        start_listening(&socket).map(|()| socket)
    }

    /// Takes a TCP port, at which nothing listens until [`start_listening`]. With `is_reused`, the
    /// closed connections of earlier runs do not stand in the way.
    pub(super) fn reserve(&self, is_reused: bool) -> io::Result<Fd> {
        if is_reused {
            // Only listening shows that no other socket which allows reuse has the port.
            let socket = self.listen()?;
            SockRef::from(&socket).shutdown(Shutdown::Read)?;
            return SockRef::from(&socket).set_reuse_address(false).map(|()| socket);
        }
        let (socket, address) = self.socket()?;
        socket.bind(&address).map(|()| OwnedFd::from(socket).into())
    }

    /// Whether a worker listens at this Unix socket. In doubt, it does.
    pub(super) fn is_listening(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound, PermissionDenied};
        !self
            .dial()
            .is_err_and(|it| matches!(it.kind(), ConnectionRefused | NotFound | PermissionDenied))
    }

    fn socket(&self) -> io::Result<(Socket, SockAddr)> {
        let address = match self {
            Self::Unix(worker) => SockAddr::unix(format!("\0{UNIX_PREFIX}{worker:016x}"))?,
            Self::File(path) => SockAddr::unix(path)?,
            Self::Tcp(address) => (*address).into(),
        };
        Ok((Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?, address))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(_) => f.write_str("its Unix socket"),
            Self::File(path) => path.display().fmt(f),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

pub(super) fn start_listening(socket: &Fd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    socket.set_reuse_address(true)?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)
}

/// Makes the close of a TCP socket a reset. That leaves no port in `TIME_WAIT`, and it reaches a
/// peer that can still hear us even behind unacknowledged bytes.
pub(super) fn reset_on_close(socket: &Fd) {
    let _ = SockRef::from(socket).set_linger(Some(std::time::Duration::ZERO));
}

/// Whether `socket` can carry descriptors, and leads to a process of our own user.
pub(super) fn is_local(socket: &Fd) -> bool {
    let user = rustix::process::geteuid().as_raw();
    is_unix(socket) && ucs::peer_uid(socket) == Some(user) && !could_be_anybody(user)
}

/// In a user namespace, all users who have no id there are shown as one.
fn could_be_anybody(user: u32) -> bool {
    static UNMAPPED: LazyLock<u32> =
        LazyLock::new(|| read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534));
    fn read(path: &str) -> String {
        std::fs::read_to_string(path).unwrap_or_default()
    }
    user == *UNMAPPED && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

/// Whether the peer has closed `socket`, even if what it sent first is unread.
pub(super) fn has_hung_up(socket: &Fd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

pub(super) fn is_unix(socket: &Fd) -> bool {
    SockRef::from(socket).domain().is_ok_and(|domain| domain == socket2::Domain::UNIX)
}
