//! A worker's endpoints, and the handshake that makes them.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs::event::Ticker;
use uct::transport::{Connector, Endpoints, Interface, Target, hung_up, unsupported};
use uct::{Access, Buffer, EndpointId, Events, Outcome, Parcel, Result};

use crate::CmaKey;
use crate::peer::{Cookie, Peer};
use crate::target::{InboxInfo, OpenInbox, Service};
use crate::writer::Writer;

/// How often a sleeping worker checks whether the target has applied its puts.
const TICK: Duration = Duration::from_millis(1);

/// Each side reads the other's cookie, which shows that the kernel allows cross-memory access and
/// that the PID is the peer's.
pub(crate) struct CmaConnector {
    namespace: u64,
    service: Arc<Service>,
    cookie: Cookie,
}

pub(crate) struct Endpoint {
    writer: Writer,
    _inbox: OpenInbox,
}

impl CmaConnector {
    fn local_parcel(&self) -> Result<(OpenInbox, Parcel)> {
        let (inbox, InboxInfo { file, offset, session, doorbell, guard_words: [guard, busy] }) =
            self.service.open_inbox()?;
        let ([place, value], pid) = (self.cookie.words(), std::process::id().into());
        Ok((
            inbox,
            Parcel::from_words(&[pid, place, value, file, offset, session, doorbell, guard, busy]),
        ))
    }

    fn connect(inbox: OpenInbox, parcel: &Parcel) -> Result<Endpoint> {
        let [pid, place, value, file, offset, session, doorbell, guard_words @ ..] =
            parcel.words::<9>("cma handshake")?;
        let peer = Peer::probe(pid, [place, value])?;
        inbox.set_writer(peer, [place, value]);
        let target = InboxInfo { file, offset, session, doorbell, guard_words };
        Ok(Endpoint { writer: Writer::new(peer, target), _inbox: inbox })
    }
}

impl Connector for CmaConnector {
    type Offer = OpenInbox;
    type Endpoint = Endpoint;

    fn address(&self) -> Vec<u8> {
        self.namespace.to_le_bytes().to_vec()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        if address != self.namespace.to_le_bytes() {
            return Err(ucs::error!(Unreachable, "the peer is in another PID namespace"));
        }
        Ok(())
    }

    fn offer(&self, address: &[u8]) -> Result<(OpenInbox, Parcel)> {
        self.reaches(address)?;
        self.local_parcel()
    }

    fn accept(&self, address: &[u8], offer: Parcel) -> Result<(Endpoint, Parcel)> {
        let (inbox, answer) = self.offer(address)?;
        Ok((Self::connect(inbox, &offer)?, answer))
    }

    fn complete(&self, inbox: OpenInbox, answer: Parcel) -> Result<Endpoint> {
        Self::connect(inbox, &answer)
    }
}

pub(crate) struct CmaInterface {
    namespace: u64,
    service: Arc<Service>,
    /// An entry is `None` once its peer has hung up.
    endpoints: Endpoints<Option<Endpoint>>,
    /// The endpoints that have hung up, and whose failure is not yet reported.
    hung_up: Vec<EndpointId>,
    /// The endpoints that have refused an operation, or have one that is not complete.
    waiting: BTreeSet<u32>,
    ticker: Ticker,
}

impl CmaInterface {
    pub(crate) fn new(namespace: u64, service: Arc<Service>) -> Result<Self> {
        let (endpoints, hung_up, waiting) = Default::default();
        Ok(Self { namespace, service, endpoints, hung_up, waiting, ticker: Ticker::new()? })
    }

    fn operate(
        &mut self,
        id: EndpointId,
        operation: impl FnOnce(&mut Writer, &Service) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let endpoint = self.endpoints.get(id)?.as_mut().ok_or_else(hung_up)?;
        let outcome = operation(&mut endpoint.writer, &self.service)?;
        if outcome != Outcome::Done {
            self.waiting.insert(id.0);
        }
        Ok(outcome)
    }
}

impl Interface for CmaInterface {
    type Connector = CmaConnector;
    type RemoteKey = CmaKey;

    fn connector(&self) -> CmaConnector {
        CmaConnector {
            namespace: self.namespace,
            service: Arc::clone(&self.service),
            cookie: Cookie::new(),
        }
    }

    fn attach(&mut self, id: EndpointId, endpoint: Endpoint) -> Result<()> {
        self.endpoints.insert(id, Some(endpoint));
        Ok(())
    }

    fn hang_up(&mut self, id: EndpointId) {
        if self.endpoints.find(id).and_then(Option::take).is_some() {
            self.hung_up.push(id);
        }
    }

    fn close(&mut self, id: EndpointId) {
        self.endpoints.remove(id);
        self.hung_up.retain(|&other| other != id);
        self.waiting.remove(&id.0);
    }

    unsafe fn put(
        &mut self,
        id: EndpointId,
        source: Buffer,
        Target { key, address, .. }: Target<'_, CmaKey>,
        notice: Option<u32>,
    ) -> Result<Outcome> {
        if notice.is_some() {
            return Err(unsupported("send the notice of a put"));
        }
        key.extent.locate(address, source.length, Access::WRITE)?;
        // SAFETY: The caller keeps the source readable, and the range has been checked.
        self.operate(id, |writer, service| unsafe { writer.put(service, source, key, address) })
    }

    unsafe fn get(
        &mut self,
        id: EndpointId,
        destination: Buffer,
        Target { key, address, .. }: Target<'_, CmaKey>,
    ) -> Result<Outcome> {
        key.extent.locate(address, destination.length, Access::READ)?;
        self.operate(id, |writer, _| match writer.is_drained() {
            // SAFETY: The caller keeps the destination writable.
            true => unsafe { writer.peer.read(destination, address, key.cookie) }
                .map(|()| Outcome::Done),
            false => Ok(Outcome::NoRoom),
        })
    }

    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        self.operate(id, |writer, _| Ok(writer.flush()))
    }

    fn progress(&mut self, events: &mut Events) {
        self.service.inboxes.progress();
        if let Some(id) = self.hung_up.pop() {
            events.failed(id, &hung_up());
        }
        self.waiting.retain(|&id| {
            let id = EndpointId(id);
            let Some(Some(Endpoint { writer, .. })) = self.endpoints.find(id) else { return false };
            if !events.is_full()
                && let count @ 1.. = writer.progress(&self.service)
            {
                events.completed(id, count);
            }
            writer.has_unfinished() || !writer.is_drained()
        });
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ticker.as_fd())
    }

    fn arm(&mut self) -> Result<bool> {
        let is_due = |&id: &u32| !matches!(self.endpoints.find(EndpointId(id)), Some(Some(endpoint)) if !endpoint.writer.is_drained());
        let has_work = !self.hung_up.is_empty() || self.waiting.iter().any(is_due);
        self.ticker.set((!has_work && !self.waiting.is_empty()).then_some(TICK)).map(|()| !has_work)
    }
}
