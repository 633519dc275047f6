//! The TCP transport, `tcp`: framed messages over a socket that the host has connected.
//!
//! The first send of a burst goes at once, and the rest share one system call at the next progress.
//! Large payloads are written from, and read into, the caller's memory. There is no put or get:
//! `ucp` builds those on messages.

mod deferred_write;
mod devices;
mod encrypted;
mod endpoint;
mod frame;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod inbox;
mod interface;
mod outbox;
mod socket;

use std::net::SocketAddr;
use std::os::fd::AsFd;

use rustix::net::{getpeername, getsockname, sockopt};
use ucs::OsContext;
use ucs::config::{Auto, Description, Setting, Size, Source};
use uct::socket::{DeviceAddress, Keepalive, network_devices};
use uct::transport::{Cipher, Connector, MemoryDomain, Transport};
use uct::{Device, Parcel, Result};

use crate::endpoint::Endpoint;
use crate::interface::TcpInterface;

#[cfg(fuzzing)]
pub use crate::fuzz::fuzz_frames;

uct::export_plugin!(uct_plugin_tcp, Tcp);

const SEND_BUFFER: Setting<Auto<Size>> = Setting::new(
    "TCP_SNDBUF",
    "auto",
    "The size of each data socket's send buffer. With 'auto' the kernel tunes it, except within \
     a host, where it is 512K.",
);

/// Within a host, a larger buffer only pushes the data out of the caches.
const LOCAL_SEND_BUFFER: Size = Size(512 << 10);

const RECEIVE_BUFFER: Setting<Auto<Size>> = Setting::new(
    "TCP_RCVBUF",
    "auto",
    "The size of each data socket's receive buffer. With 'auto' the kernel tunes it.",
);

struct Tcp;

impl Transport for Tcp {
    const NAME: &'static str = "tcp";
    const SETTINGS: &'static [Description] =
        &[SEND_BUFFER.description(), RECEIVE_BUFFER.description(), Keepalive::DESCRIPTION];

    type Domain = TcpDomain;

    fn devices(_settings: &dyn Source) -> Result<Vec<Device>> {
        Ok(network_devices()?.iter().map(devices::describe).collect())
    }

    fn open(name: &str, settings: &dyn Source) -> Result<TcpDomain> {
        let device = network_devices()?.into_iter().find(|device| device.name == name);
        let device = device.ok_or_else(|| ucs::error!(NoDevice, "{name} has no IP address"))?;
        let domain = TcpDomain { address: DeviceAddress::pack(&device.addresses) };
        domain.connector(settings).map(|_| domain)
    }
}

struct TcpDomain {
    address: Vec<u8>,
}

impl TcpDomain {
    fn connector(&self, settings: &dyn Source) -> Result<TcpConnector> {
        Ok(TcpConnector {
            address: self.address.clone(),
            send_buffer: SEND_BUFFER.read(settings)?.get(),
            receive_buffer: RECEIVE_BUFFER.read(settings)?.get(),
            keepalive: Keepalive::read(settings)?,
        })
    }
}

impl MemoryDomain for TcpDomain {
    type Interface = TcpInterface;

    fn open_interface(&self, _wakeup: bool, settings: &dyn Source) -> Result<TcpInterface> {
        TcpInterface::new(self.connector(settings)?)
    }
}

#[derive(Clone)]
struct TcpConnector {
    address: Vec<u8>,
    send_buffer: Option<Size>,
    receive_buffer: Option<Size>,
    keepalive: Option<Keepalive>,
}

impl TcpConnector {
    fn parcel(&self) -> Parcel {
        Parcel::from_words(&[frame::FORMAT, self.keepalive_step()])
    }

    fn keepalive_step(&self) -> u64 {
        self.keepalive.map_or(u64::MAX, |keepalive| keepalive.step.as_secs())
    }

    /// Takes the socket that the host has put into the peer's parcel.
    fn adopt(&self, mut parcel: Parcel) -> Result<Endpoint> {
        let ([theirs, keepalive_step], ours) = (parcel.words("tcp handshake")?, frame::FORMAT);
        if theirs != ours {
            return Err(ucs::error!(
                Unsupported,
                "the peer has tcp format {theirs}, and we {ours}"
            ));
        }
        let Some(socket) = parcel.descriptors.pop() else {
            return Err(ucs::error!(InvalidParam, "the tcp handshake came without a socket"));
        };
        sockopt::set_tcp_nodelay(&socket, true).or_cannot("set TCP_NODELAY")?;
        if is_local(&socket) {
            // Within a host nothing is congested, and the pacing of an algorithm such as BBR only delays.
            let _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        // The kernel has a lower limit of its own, which it applies silently.
        let capped = |Size(bytes)| bytes.min(i32::MAX as usize);
        if let Some(size) =
            self.send_buffer.or_else(|| is_local(&socket).then_some(LOCAL_SEND_BUFFER)).map(capped)
        {
            sockopt::set_socket_send_buffer_size(&socket, size)
                .or_cannot("apply UCX_TCP_SNDBUF")?;
        }
        if let Some(size) = self.receive_buffer.map(capped) {
            sockopt::set_socket_recv_buffer_size(&socket, size)
                .or_cannot("apply UCX_TCP_RCVBUF")?;
        }
        let mut endpoint = Endpoint::new(socket);
        endpoint.peer_probes = keepalive_step <= self.keepalive_step();
        Ok(endpoint)
    }
}

fn is_local(socket: &impl AsFd) -> bool {
    let host = |address| SocketAddr::try_from(address).ok().map(|address| address.ip());
    let peer = getpeername(socket).ok().flatten().and_then(host);
    peer.is_some() && peer == getsockname(socket).ok().and_then(host)
}

impl Connector for TcpConnector {
    type Offer = ();
    type Endpoint = Endpoint;

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn offer(&self, _address: &[u8]) -> Result<((), Parcel)> {
        Ok(((), self.parcel()))
    }

    fn accept(&self, _address: &[u8], offer: Parcel) -> Result<(Endpoint, Parcel)> {
        Ok((self.adopt(offer)?, self.parcel()))
    }

    fn complete(&self, (): (), answer: Parcel) -> Result<Endpoint> {
        self.adopt(answer)
    }

    fn encrypt(&self, endpoint: &mut Endpoint, cipher: Cipher) -> Result<()> {
        endpoint.encrypt(cipher);
        Ok(())
    }
}
