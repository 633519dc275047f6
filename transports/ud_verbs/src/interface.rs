//! The interface: the worker's side of the multiplexer.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ucs::fork::Process;
use uct::transport::{Background, Endpoints, Interface, spawn};
use uct::{EndpointId, Envelope, Events, Flags, Outcome, Result};
use uct_verbs::CompletionChannel;

use crate::connector::{Endpoint, UdConnector};
use crate::mux::{Mux, Shared};
use crate::queue::Queue;
use crate::reliability::Message;
use crate::route::Routes;
use crate::service::Service;
use crate::settings::Settings;

/// How long the port may be down. This is about as long as a reliable connection tries by default.
const MAX_FLAP: std::time::Duration = std::time::Duration::from_secs(8);

pub(crate) struct UdInterface {
    _service: Background,
    endpoints: Endpoints<Endpoint>,
    /// The messages that the last progress lent to the host.
    lent: Vec<Message>,
    connector: UdConnector,
    process: Process,
}

impl UdInterface {
    pub(crate) fn new(routes: &Arc<Routes>, settings: &Settings) -> Result<Self> {
        let port = &routes.port;
        let (device, completions) =
            (port.subscribe(settings.timeout.min(MAX_FLAP))?, CompletionChannel::new(port)?);
        let queue = Queue::new(port, settings, &completions)?;
        let queue_pair = queue.number();
        let shared = Arc::new(Shared::new(Mux::new(queue, settings))?);
        Ok(Self {
            _service: spawn(Service::new(shared.clone(), completions, device)?)?,
            endpoints: Endpoints::default(),
            lent: Vec::new(),
            connector: UdConnector { shared, routes: routes.clone(), queue_pair },
            process: Process::current(),
        })
    }

    fn shared(&self) -> &Shared {
        &self.connector.shared
    }
}

impl Interface for UdInterface {
    type Connector = UdConnector;
    type RemoteKey = Infallible;

    fn connector(&self) -> UdConnector {
        self.connector.clone()
    }

    fn attach(&mut self, id: EndpointId, endpoint: Endpoint) -> Result<()> {
        self.shared().with(|mux| mux.attach(endpoint.key, id));
        self.endpoints.insert(id, endpoint);
        Ok(())
    }

    fn hang_up(&mut self, id: EndpointId) {
        if let Some(&mut Endpoint { key, .. }) = self.endpoints.find(id) {
            self.shared().with(|mux| mux.hang_up(key));
        }
    }

    fn close(&mut self, id: EndpointId) {
        self.endpoints.remove(id);
    }

    fn send_short(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<Outcome> {
        let key = self.endpoints.get(id)?.key;
        let copy = |buffer: &mut Vec<u8>| buffer.extend_from_slice(payload);
        self.shared().with(|mux| mux.send(key, envelope, payload.len(), copy))
    }

    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        let key = self.endpoints.get(id)?.key;
        let fill = |buffer: &mut Vec<u8>| {
            buffer.resize(length, 0);
            pack(buffer);
        };
        self.shared().with(|mux| mux.send(key, envelope, length, fill))
    }

    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        let key = self.endpoints.get(id)?.key;
        self.shared().with(|mux| mux.flush(key))
    }

    fn probe(&mut self, id: EndpointId, flags: Flags) -> Result<Outcome> {
        let key = self.endpoints.get(id)?.key;
        self.shared().with(|mux| mux.probe(key, !flags.contains(Flags::UNTRACKED)))
    }

    fn progress(&mut self, events: &mut Events) {
        self.connector.shared.progress(events, &mut self.lent, |events, endpoint, message| {
            let &Message { id, word, ref payload } = message;
            // SAFETY: The message is in `lent`, which only `progress` and `arm` empty.
            unsafe { events.message(endpoint, uct::Message { id, word, payload, remaining: 0 }) };
        });
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared().worker.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.connector.shared.arm(&mut self.lent))
    }
}

impl Drop for UdInterface {
    fn drop(&mut self) {
        self.endpoints = Endpoints::default();
        if self.process.is_current() {
            self.shared().with(Mux::finish);
        }
    }
}
