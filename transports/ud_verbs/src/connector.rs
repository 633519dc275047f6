//! Making endpoints. The two sides exchange only their keys for the connection.
#![forbid(unsafe_code)]

use std::sync::Arc;

use ucs::fork::Process;
use ucs::ptr_map::Key;
use uct::transport::Connector;
use uct::{Parcel, Result};
use uct_verbs::PortAddress;

use crate::mux::Shared;
use crate::queue::Destination;
use crate::route::Routes;

/// The version of the handshake and of the datagrams.
const FORMAT: u64 = 1;

#[derive(Clone)]
pub(crate) struct UdConnector {
    pub shared: Arc<Shared>,
    pub routes: Arc<Routes>,
    pub queue_pair: u32,
}

/// Owns a peer in the multiplexer.
pub(crate) struct Endpoint {
    pub key: Key,
    shared: Arc<Shared>,
    process: Process,
}

impl Connector for UdConnector {
    type Offer = Endpoint;
    type Endpoint = Endpoint;

    fn address(&self) -> Vec<u8> {
        [&self.queue_pair.to_le_bytes()[..], &self.routes.port.address().to_bytes()].concat()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.routes.port.path_to(&parse(address)?.1).map(drop)
    }

    fn offer(&self, address: &[u8]) -> Result<(Endpoint, Parcel)> {
        let (queue_pair, port) = parse(address)?;
        let destination = Destination { route: self.routes.to(&port)?, queue_pair };
        let key = self.shared.with(|mux| mux.add(destination))?;
        let endpoint = Endpoint { key, shared: self.shared.clone(), process: Process::current() };
        Ok((endpoint, Parcel::from_words(&[FORMAT, key.to_bits()])))
    }

    fn accept(&self, address: &[u8], offer: Parcel) -> Result<(Endpoint, Parcel)> {
        let (endpoint, answer) = self.offer(address)?;
        Ok((self.complete(endpoint, offer)?, answer))
    }

    fn complete(&self, endpoint: Endpoint, answer: Parcel) -> Result<Endpoint> {
        let [format, name] = answer.words("ud_verbs handshake")?;
        if format != FORMAT {
            let error =
                ucs::error!(Unsupported, "the peer has ud_verbs format {format}, and we {FORMAT}");
            return Err(error);
        }
        let remote = Key::from_bits(name).ok_or_else(|| {
            ucs::error!(InvalidParam, "the ud_verbs handshake names no connection")
        })?;
        self.shared.with(|mux| mux.set_remote(endpoint.key, remote));
        Ok(endpoint)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that was not copied.
        if self.process.is_current() {
            self.shared.with(|mux| mux.remove(self.key));
        }
    }
}

fn parse(address: &[u8]) -> Result<(u32, PortAddress)> {
    match address.split_first_chunk() {
        // Numbers have 24 bits. The first two are for management, and the last is multicast.
        Some((&number, port)) if (2..0xff_ffff).contains(&u32::from_le_bytes(number)) => {
            Ok((u32::from_le_bytes(number), PortAddress::parse(port)?))
        }
        _ => Err(ucs::error!(InvalidParam, "damaged ud_verbs address: it names no queue pair")),
    }
}
