//! Making connections: each side makes a queue pair, and connects it once it has the other's hello.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;
use ucs::event::Mailbox;
use uct::transport::Connector;
use uct::{Parcel, Result};
use uct_verbs::{
    CompletionQueue, Kind, Port, PortAddress, QpInitAttr, QueuePair, Receives, SharedReceiveQueue,
};

use crate::connection::Connection;
use crate::flow::Flow;
use crate::injected_bug::InjectedBug;
use crate::receiver::Ring;
use crate::settings::Settings;
use crate::wire::{self, Hello, NUMBER_MASK};

/// More reads in flight than this gain nothing, and each takes memory on the adapter.
const MAX_READS: i32 = 16;

pub(crate) struct Shared {
    pub port: Arc<Port>,
    pub settings: Settings,
    pub send_completions: Arc<CompletionQueue>,
    pub receive_completions: Arc<CompletionQueue>,
    pub receives: Option<Arc<SharedReceiveQueue>>,
    /// The numbers of the queue pairs that are connected, but not yet attached to the interface.
    pub unattached: Mutex<HashSet<u32>>,
    /// Connections that the host dropped unattached. The interface recovers their receive buffers.
    pub abandoned: Mailbox<Box<Connection>>,
    /// Each connection holds a clone, so the reference count gives their number.
    pub ref_count: Arc<()>,
}

impl Shared {
    /// The number of connections, whether attached or not.
    pub(crate) fn connections(&self) -> usize {
        Arc::strong_count(&self.ref_count) - 1
    }
}

pub(crate) struct RcConnector(pub Arc<Shared>);

/// A queue pair that is not yet connected.
pub(crate) struct Offer {
    pair: QueuePair,
    hello: Hello,
    path: uct_verbs::Path,
}

/// A connection that is ready to be attached to the interface.
pub(crate) struct Endpoint {
    connection: Option<Box<Connection>>,
    shared: Arc<Shared>,
}

impl Endpoint {
    /// Fails if the endpoint was made for an interface other than that of `shared`.
    pub(crate) fn into_connection(mut self, shared: &Arc<Shared>) -> Result<Box<Connection>> {
        let connection = self.connection.take_if(|_| Arc::ptr_eq(&self.shared, shared));
        connection.ok_or_else(|| ucs::error!(InvalidParam, "the endpoint is another interface's"))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            // If this fails, the interface tries again.
            let _ = connection.pair.stop();
            self.shared.abandoned.post(connection);
        }
    }
}

impl Connector for RcConnector {
    type Offer = Offer;
    type Endpoint = Endpoint;

    fn address(&self) -> Vec<u8> {
        self.0.port.address().to_bytes()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.0.port.path_to(&PortAddress::parse(address)?).map(drop)
    }

    fn offer(&self, address: &[u8]) -> Result<(Offer, Parcel)> {
        let Shared { port, settings, send_completions, receive_completions, receives, .. } =
            &*self.0;
        let path = port.path_to(&PortAddress::parse(address)?)?;
        let init = QpInitAttr {
            kind: Kind::Connected,
            sends: (settings.sends as u32) << u32::from(InjectedBug::OneWindow.is_present()),
            parts: settings.parts as u32,
            inline: settings.inline as u32,
            receives: receives
                .as_ref()
                .map_or(Receives::Own(settings.window as u32), Receives::Shared),
            send_completions,
            receive_completions,
        };
        let pair = QueuePair::new(port, init)?;
        let hello = Hello {
            number: pair.number(),
            psn: ucs::random_u64() as u32 & NUMBER_MASK,
            window: settings.window,
            segment: settings.segment,
            reads: port.device().attributes().max_qp_rd_atom.clamp(0, MAX_READS) as u8,
        };
        Ok((Offer { pair, hello, path }, hello.to_parcel()))
    }

    fn accept(&self, address: &[u8], offer: Parcel) -> Result<(Endpoint, Parcel)> {
        let (ours, answer) = self.offer(address)?;
        Ok((self.complete(ours, offer)?, answer))
    }

    fn complete(&self, Offer { pair, hello, path }: Offer, answer: Parcel) -> Result<Endpoint> {
        let (shared, theirs) = (&self.0, Hello::parse(&answer)?);
        let Shared { port, settings, .. } = &**shared;
        let ref_count = shared.ref_count.clone();
        let ring = match shared.receives {
            Some(_) => None,
            None => {
                shared.receive_completions.reserve(shared.connections() * settings.window)?;
                let mut ring = Ring::new(port, settings)?;
                ring.refill(&pair, settings.window)?;
                Some(ring)
            }
        };
        let most_reads = port.device().attributes().max_qp_init_rd_atom;
        let params = uct_verbs::ConnectParams {
            path,
            peer: theirs.number,
            sq_psn: hello.psn,
            rq_psn: theirs.psn,
            reads_out: most_reads.clamp(0, theirs.reads.into()) as u8,
            reads_in: hello.reads,
            timeout: settings.timeout,
            retries: settings.retries,
        };
        let flow = Flow::new(settings.sends, settings.window, theirs.window);
        let flow = flow.signalling_every(settings.signal_every);
        let max_payload = settings.segment.min(theirs.segment) - wire::WORD;
        let connection = Connection::new(pair, ring, flow, max_payload, settings.sends, ref_count);

        // The first message can arrive as soon as the queue pair is connected.
        shared.unattached.lock().insert(hello.number);
        let connected = connection.pair.connect(&params);
        let endpoint = Endpoint { connection: Some(Box::new(connection)), shared: shared.clone() };
        connected.map(|()| endpoint)
    }
}
