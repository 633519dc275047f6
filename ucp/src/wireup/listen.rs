//! A worker's listening sockets: one Unix socket, and one TCP port on each address that it may use.

use std::io::{self, ErrorKind};

use socket2::SockRef;
use ucs::config::PortRange;
use ucs::fork::Fd;
use ucs::{Error, OsContext, Result, log_info};
use uct::filter::Devices;
use uct::socket::{DeviceAddress, network_devices};
use uct::{Features, Reach};

use super::target::Target;
use crate::address::{Identity, InterfaceInfo};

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

pub(super) struct WorkerSockets {
    pub sockets: Vec<Fd>,
    /// Zero if no interface needs sockets.
    pub tcp_port: u16,
}

impl WorkerSockets {
    pub(super) fn open(identity: &Identity, range: PortRange) -> Result<Self> {
        let mut addresses = Vec::<DeviceAddress>::new();
        for address in identity.ip_addresses() {
            if addresses.iter().all(|&other| Target::tcp(other, 0) != Target::tcp(address, 0)) {
                addresses.push(address);
            }
        }
        let mut opened = Self::open_tcp(&addresses, range)?;
        opened
            .sockets
            .push(Target::Unix(identity.worker).listen().or_cannot("listen on a Unix socket")?);
        Ok(opened)
    }

    fn open_tcp(addresses: &[DeviceAddress], PortRange { first, last }: PortRange) -> Result<Self> {
        let candidates: Vec<_> =
            if last == 0 { vec![0; ATTEMPTS] } else { (first..=last).collect() };
        for port in candidates {
            match Self::listen_on_all(addresses, port) {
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

    fn listen_on_all(addresses: &[DeviceAddress], port: u16) -> io::Result<Self> {
        let mut opened = Self { sockets: Vec::new(), tcp_port: 0 };
        for &address in addresses {
            let target = Target::tcp(address, opened.tcp_port.max(port));
            match target.listen() {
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
