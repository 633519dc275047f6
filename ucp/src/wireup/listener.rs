//! A worker's listening sockets: one Unix socket, and one TCP port on each address that it may use.

use std::io::{self, ErrorKind};

use socket2::SockRef;
use ucs::config::PortRange;
use ucs::fork::Fd;
use ucs::{Error, OsContext, Result, log_info};
use uct::socket::DeviceAddress;

use super::socket::Target;
use crate::address::Port;

/// The kernel picks a port that is free on the first address. This is how often it may turn out to
/// be taken on another.
const ATTEMPTS: usize = 64;

pub(super) struct Listeners {
    pub sockets: Vec<Fd>,
    /// Zero if no port needs sockets.
    pub tcp_port: u16,
}

impl Listeners {
    pub(super) fn open(worker: u64, ports: &[Port], range: PortRange) -> Result<Self> {
        let mut addresses = Vec::<DeviceAddress>::new();
        for address in ports.iter().flat_map(Port::socket_addresses) {
            if addresses.iter().all(|&other| Target::tcp(other, 0) != Target::tcp(address, 0)) {
                addresses.push(address);
            }
        }
        let mut listeners = Self::open_tcp(&addresses, range)?;
        listeners.sockets.push(Target::Unix(worker).listen().or_cannot("listen on a Unix socket")?);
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
        let what = format_args!("find a free port in UCX_TCP_PORT_RANGE={first}-{last}");
        Err(Error::os(what, ErrorKind::AddrInUse))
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
