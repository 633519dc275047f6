//! The transport from a worker to itself, `self`.
//!
//! Both ends of a connection belong to one interface, so a send appends to a queue and the next
//! `progress` delivers it. Remote memory is this process's own.

mod interface;
mod memory;
mod queue;

use std::sync::atomic::{AtomicU64, Ordering};

use ucs::config::Source;
use uct::transport::{Connector, Transport};
use uct::{Capabilities, Device, Features, Parcel, Reach, Result};

use crate::memory::SelfDomain;

uct::export_plugin!(uct_plugin_self, SelfTransport);

struct SelfTransport;

impl Transport for SelfTransport {
    const NAME: &'static str = "self";

    type Domain = SelfDomain;

    fn devices(_settings: &dyn Source) -> Result<Vec<Device>> {
        let capabilities = Capabilities {
            features: Features::MESSAGES
                | Features::PUT
                | Features::PUT_NOTIFY
                | Features::GET
                | Features::ATOMIC32
                | Features::ATOMIC64
                | Features::COHERENT_ATOMICS
                | Features::REGISTER,
            reach: Reach::Worker,
            max_short: queue::MAX_PAYLOAD,
            max_packed: queue::MAX_PAYLOAD,
            max_transfer: usize::MAX,
            latency: 10e-9,
            overhead: 10e-9,
            bandwidth: 20e9,
            registration: 200e-9,
            ..Capabilities::default()
        };
        Ok(vec![Device { name: "memory".to_owned(), capabilities: Ok(capabilities) }])
    }

    fn open(_device: &str, _settings: &dyn Source) -> Result<SelfDomain> {
        Ok(SelfDomain::default())
    }
}

/// One end of a connection: the number that both ends share, and which of the two this is.
#[derive(Clone, Copy)]
struct End {
    connection: u64,
    side: usize,
}

#[derive(Default)]
struct SelfConnector {
    connections: AtomicU64,
}

impl Connector for SelfConnector {
    type Offer = End;
    type Endpoint = End;

    fn offer(&self, _address: &[u8]) -> Result<(End, Parcel)> {
        let connection = self.connections.fetch_add(1, Ordering::Relaxed);
        Ok((End { connection, side: 0 }, Parcel::from_words(&[connection])))
    }

    fn accept(&self, _address: &[u8], offer: Parcel) -> Result<(End, Parcel)> {
        let [connection] = offer.words("self handshake")?;
        Ok((End { connection, side: 1 }, Parcel::default()))
    }

    fn complete(&self, end: End, _answer: Parcel) -> Result<End> {
        Ok(end)
    }
}
