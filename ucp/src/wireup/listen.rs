//! Where a worker listens: on Unix sockets, and on one TCP port at each address that it may use.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Mode, OFlags};
use socket2::SockRef;
use ucs::config::PortRange;
use ucs::fork::Fd;
use ucs::{Error, OsContext, Result, log_info};
use uct::filter::Devices;
use uct::socket::{DeviceAddress, network_devices};
use uct::{Features, Reach};

use super::target::Target;
use crate::address::{Identity, InterfaceInfo, ProcSocket};

/// The kernel picks a port that is free on the first address, and that may be taken on another.
/// This many ports are tried.
const ATTEMPTS: usize = 64;

/// A worker's address lists these, and must stay small.
const MAX_CONTROL_ADDRESSES: usize = 24;

/// A device without sockets still needs a control connection. That takes the IP interfaces that
/// `allowed` names or, if it names only such devices, any.
pub(super) fn control_addresses(
    interfaces: &[InterfaceInfo],
    allowed: &Devices,
) -> Result<Vec<u8>> {
    let is_socketless = |it: &InterfaceInfo| {
        it.attributes.reaches(Reach::Network) && !it.attributes.has(Features::SOCKET)
    };
    if !interfaces.iter().any(is_socketless) {
        return Ok(Vec::new());
    }
    let mut devices = network_devices()?;
    if devices.iter().any(|device| allowed.allows(&device.name)) {
        devices.retain(|device| allowed.allows(&device.name));
    }
    devices.retain(|device| device.is_up && interfaces.iter().all(|it| it.device != device.name));
    let addresses = devices.into_iter().flat_map(|device| device.addresses);
    Ok(DeviceAddress::pack(&addresses.take(MAX_CONTROL_ADDRESSES).collect::<Vec<_>>()))
}

/// Listens where a process can reach us that shares our PID namespace, but not our network or our
/// files. The socket's file has no name: a descriptor keeps it, which the peer follows under `/proc`.
/// Returns the socket and that descriptor.
pub(super) fn listen_under_proc(worker: u64) -> io::Result<(ProcSocket, Fd, Fd)> {
    let namespace = fs::metadata("/proc/self/ns/pid")?.ino() as u32;
    let pid = fs::read_link("/proc/self")?.to_string_lossy().parse().map_err(io::Error::other)?;
    let path = format!("/dev/shm/ucx-rs-{worker:016x}");
    let socket = Target::File(path.as_str().into()).listen();
    let file = rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Fd::from);
    fs::remove_file(&path)?;
    let file = file?;
    Ok((ProcSocket { namespace, pid, descriptor: file.as_raw_fd() as u32 }, socket?, file))
}

/// A TCP port that is reserved at each of a worker's IP addresses. Nothing listens there yet.
pub(super) struct Ports {
    pub sockets: Vec<Fd>,
    /// Zero if no interface needs sockets.
    pub tcp_port: u16,
}

impl Ports {
    pub(super) fn reserve(identity: &Identity, range: PortRange) -> Result<Self> {
        let mut addresses = Vec::<DeviceAddress>::new();
        for address in identity.ip_addresses() {
            if addresses.iter().all(|&other| Target::tcp(other, 0) != Target::tcp(address, 0)) {
                addresses.push(address);
            }
        }
        Self::search(&addresses, range)
    }

    fn search(addresses: &[DeviceAddress], PortRange { first, last }: PortRange) -> Result<Self> {
        let candidates: Vec<_> =
            if last == 0 { vec![0; ATTEMPTS] } else { (first..=last).collect() };
        for port in candidates {
            match Self::reserve_at_all(addresses, port) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                result => return result.or_cannot(format_args!("listen on TCP port {port}")),
            }
        }
        let range = match last {
            0 => "net.ipv4.ip_local_port_range".to_owned(),
            _ => format!("UCX_TCP_PORT_RANGE={first}-{last}"),
        };
        Err(Error::os(format_args!("find a free port in {range}"), ErrorKind::AddrInUse))
    }

    fn reserve_at_all(addresses: &[DeviceAddress], port: u16) -> io::Result<Self> {
        let mut opened = Self { sockets: Vec::new(), tcp_port: 0 };
        for &address in addresses {
            let target = Target::tcp(address, opened.tcp_port.max(port));
            match target.reserve(port != 0) {
                Ok(socket) => {
                    let bound = SockRef::from(&socket).local_addr()?.as_socket();
                    opened.tcp_port = bound.map_or(port, |address| address.port());
                    opened.sockets.push(socket);
                }
                // An IPv6 address that is still being checked for duplicates, say. Peers that are
                // refused there try the next.
                Err(error) if error.kind() == ErrorKind::AddrNotAvailable => {
                    log_info!("not listening on {target}: {error}");
                }
                Err(error) => return Err(error),
            }
        }
        Ok(opened)
    }
}
