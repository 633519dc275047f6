//! An example transport, `unix`: messages over a `SOCK_SEQPACKET` socket pair.
//!
//! This file describes the transport and makes its connections, and `interface.rs` moves the
//! messages. `docs/plugins.md` walks through both.

mod interface;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair, sockopt};
use uct::transport::{Connector, MemoryDomain, Transport};
use uct::ucs::config::{Description, Setting, Size, Source};
use uct::ucs::fork::Fd;
use uct::ucs::{self, OsContext};
use uct::{Capabilities, Device, Features, Parcel, Reach, Result};

use crate::interface::{MAX_PAYLOAD, UnixInterface};

uct::export_plugin!(uct_plugin_unix, Unix);

/// The version of the handshake and of the packets.
const FORMAT: u64 = 1;

const SEND_BUFFER: Setting<Size> =
    Setting::new("UNIX_SNDBUF", "128K", "The size of each socket's send buffer, from 16K to 1G.");

/// The transport needs no state for its device, so this type is its memory domain too.
struct Unix;

impl Transport for Unix {
    const NAME: &'static str = "unix";
    const SETTINGS: &'static [Description] = &[SEND_BUFFER.description()];

    type Domain = Self;

    fn devices(settings: &dyn Source) -> Result<Vec<Device>> {
        // A bad value should stop the program here, before anything is opened.
        send_buffer(settings)?;
        let capabilities = Capabilities {
            features: Features::MESSAGES,
            reach: Reach::Host,
            max_short: MAX_PAYLOAD,
            max_packed: MAX_PAYLOAD,
            // These estimates lie between those of `shm` and those of `tcp` over loopback.
            latency: 1e-6,
            overhead: 1e-6,
            bandwidth: 5e9,
            ..Capabilities::default()
        };
        Ok(vec![Device { name: "memory".to_owned(), capabilities: Ok(capabilities) }])
    }

    fn open(_device: &str, _settings: &dyn Source) -> Result<Self> {
        Ok(Self)
    }
}

impl MemoryDomain for Unix {
    type Interface = UnixInterface;

    fn open_interface(&self, _wakeup: bool, settings: &dyn Source) -> Result<UnixInterface> {
        UnixInterface::new(UnixConnector { send_buffer: send_buffer(settings)? })
    }
}

/// The kernel refuses a packet that is larger than the buffer.
fn send_buffer(settings: &dyn Source) -> Result<usize> {
    match SEND_BUFFER.read(settings)? {
        Size(bytes) if (2 * MAX_PAYLOAD..=1 << 30).contains(&bytes) => Ok(bytes),
        size => Err(ucs::error!(InvalidParam, "UCX_UNIX_SNDBUF={size} is not from 16K to 1G")),
    }
}

/// The offering side makes the socket pair, and sends one end to the peer in its parcel.
#[derive(Clone, Copy)]
struct UnixConnector {
    send_buffer: usize,
}

impl UnixConnector {
    fn prepare(&self, socket: Fd) -> Result<Fd> {
        sockopt::set_socket_send_buffer_size(&socket, self.send_buffer)
            .or_cannot("apply UCX_UNIX_SNDBUF")?;
        Ok(socket)
    }
}

impl Connector for UnixConnector {
    type Offer = Fd;
    type Endpoint = Fd;

    fn offer(&self, _address: &[u8]) -> Result<(Fd, Parcel)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .or_cannot("make a socket pair")?;
        let parcel = Parcel { descriptors: vec![theirs.into()], ..Parcel::from_words(&[FORMAT]) };
        Ok((ours.into(), parcel))
    }

    /// The parcel came from the peer, so nothing in it is taken on trust.
    fn accept(&self, _address: &[u8], mut offer: Parcel) -> Result<(Fd, Parcel)> {
        let [format] = offer.words("unix handshake")?;
        if format != FORMAT {
            return Err(ucs::error!(
                Unsupported,
                "the peer has unix format {format}, not {FORMAT}"
            ));
        }
        match offer.descriptors.pop() {
            Some(socket) if sockopt::socket_type(&socket) == Ok(SocketType::SEQPACKET) => {
                Ok((self.prepare(socket)?, Parcel::default()))
            }
            _ => Err(ucs::error!(InvalidParam, "the unix handshake came without its socket")),
        }
    }

    fn complete(&self, socket: Fd, _answer: Parcel) -> Result<Fd> {
        self.prepare(socket)
    }
}
