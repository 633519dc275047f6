//! A worker's listening sockets: one Unix socket, and one TCP port on each address that it may use.

use std::io::{self, ErrorKind};

use socket2::SockRef;
use ucs::config::PortRange;
use ucs::fork::Fd;
use ucs::{Error, OsContext, Result, log_info};
use uct::filter::Devices;
use uct::socket::{DeviceAddress, network_devices};
use uct::{Features, Reach};

use super::socket::Target;
use crate::address::{Identity, InterfaceInfo};

/// The kernel picks a port that is free on the first address. This is how often it may turn out to
/// be taken on another.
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
    devices
        .retain(|device| device.is_up && interfaces.iter().all(|port| port.device != device.name));
    let addresses = devices.into_iter().flat_map(|device| device.addresses);
    Ok(DeviceAddress::pack(&addresses.take(MAX_CONTROL_ADDRESSES).collect::<Vec<_>>()))
}

pub(super) struct Listeners {
    pub sockets: Vec<Fd>,
    /// Zero if no port needs sockets.
    pub tcp_port: u16,
}

impl Listeners {
    pub(super) fn open(identity: &Identity, range: PortRange) -> Result<Self> {
        let mut addresses = Vec::<DeviceAddress>::new();
        for address in identity.ip_addresses() {
            if addresses.iter().all(|&other| Target::tcp(other, 0) != Target::tcp(address, 0)) {
                addresses.push(address);
            }
        }
        let mut listeners = Self::open_tcp(&addresses, range)?;
        listeners
            .sockets
            .push(Target::Unix(identity.worker).listen().or_cannot("listen on a Unix socket")?);
        Ok(listeners)
    }

    fn open_tcp(addresses: &[DeviceAddress], PortRange { first, last }: PortRange) -> Result<Self> {
        let wishes: Vec<_> = if last == 0 { vec![0; ATTEMPTS] } else { (first..=last).collect() };
        for port in wishes {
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

    fn listen_on_all(addresses: &[DeviceAddress], wish: u16) -> io::Result<Self> {
        let mut listeners = Self { sockets: Vec::new(), tcp_port: 0 };
        for &address in addresses {
            let target = Target::tcp(address, listeners.tcp_port.max(wish));
            match target.listen() {
                Ok(socket) => {
                    let bound = SockRef::from(&socket).local_addr()?.as_socket();
                    listeners.tcp_port = bound.map_or(wish, |address| address.port());
                    listeners.sockets.push(socket);
                }
                // An IPv6 address that is still being checked for duplicates, say. Peers that are
                // refused there try the next.
                Err(error) if error.kind() == ErrorKind::AddrNotAvailable => {
                    log_info!("not listening on {target}: {error}");
                }
                Err(error) => return Err(error),
            }
        }
        Ok(listeners)
    }
}
