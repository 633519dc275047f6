//! A worker's endpoints, and the handshake that makes them.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs::event::Ticker;
use uct::transport::{Connector, Endpoints, Interface, Target, check_list, hung_up, unsupported};
use uct::{Access, Block, Buffer, EndpointId, Events, Flags, Outcome, Parcel, Result};

use crate::initiator::Initiator;
use crate::peer::{Cookie, Peer};
use crate::regions::Regions;
use crate::target::{InboxInfo, OpenInbox, Service};
use crate::{CmaKey, MAX_TRANSFER};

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
    initiator: Initiator,
    inbox: OpenInbox,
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
        Ok(Endpoint { initiator: Initiator::new(peer, [place, value], target), inbox })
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
    regions: Arc<Regions>,
    /// An entry is `None` once its peer has hung up.
    endpoints: Endpoints<Option<Endpoint>>,
    /// The endpoints that have hung up, and whose failure is not yet reported.
    hung_up: Vec<EndpointId>,
    /// The endpoints that have refused an operation, or have one that is not complete.
    waiting: BTreeSet<u32>,
    /// Only a worker that may sleep without a time-out needs a ticker.
    ticker: Option<Ticker>,
}

impl CmaInterface {
    pub(crate) fn new(
        namespace: u64,
        service: Arc<Service>,
        regions: Arc<Regions>,
        wakeup: bool,
    ) -> Result<Self> {
        let (endpoints, hung_up, waiting) = Default::default();
        let ticker = wakeup.then(Ticker::new).transpose()?;
        Ok(Self { namespace, service, regions, endpoints, hung_up, waiting, ticker })
    }

    fn operate(
        &mut self,
        id: EndpointId,
        operation: impl FnOnce(&mut Initiator, &Service) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let endpoint = self.endpoints.get(id)?.as_mut().ok_or_else(hung_up)?;
        let outcome = operation(&mut endpoint.initiator, &self.service)?;
        if outcome != Outcome::Done {
            self.waiting.insert(id.0);
        }
        Ok(outcome)
    }

    /// # Safety
    /// The local buffers must stay valid until the list completes or the endpoint is closed.
    unsafe fn transfer(
        &mut self,
        id: EndpointId,
        (blocks, key, flags): (&[Block], &CmaKey, Flags),
        need: Access,
    ) -> Result<Outcome> {
        check_list(blocks, MAX_TRANSFER)?;
        for block in blocks {
            key.extent.locate(block.address, block.local.length, need)?;
        }
        let (is_put, is_shared) = (need == Access::WRITE, flags.contains(Flags::SHARED));
        // SAFETY: The caller keeps the buffers valid, and the ranges have been checked.
        self.operate(id, |it, service| unsafe {
            it.transfer(service, blocks, key, is_put, is_shared)
        })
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
        self.operate(id, |it, service| unsafe { it.put(service, source, key, address) })
    }

    unsafe fn get(
        &mut self,
        id: EndpointId,
        destination: Buffer,
        Target { key, address, .. }: Target<'_, CmaKey>,
    ) -> Result<Outcome> {
        let blocks = [Block { local: destination, address }];
        // SAFETY: The caller keeps the destination writable.
        unsafe { self.get_list(id, &blocks, key, Flags::empty()) }
    }

    unsafe fn put_list(
        &mut self,
        id: EndpointId,
        blocks: &[Block],
        key: &CmaKey,
        flags: Flags,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps the buffers readable.
        unsafe { self.transfer(id, (blocks, key, flags), Access::WRITE) }
    }

    unsafe fn get_list(
        &mut self,
        id: EndpointId,
        blocks: &[Block],
        key: &CmaKey,
        flags: Flags,
    ) -> Result<Outcome> {
        // SAFETY: The caller keeps the buffers writable.
        unsafe { self.transfer(id, (blocks, key, flags), Access::READ) }
    }

    fn help(&mut self, id: EndpointId) {
        if let Some(Some(Endpoint { initiator, inbox })) = self.endpoints.find(id) {
            inbox.job().help(initiator.peer, &self.regions);
        }
    }

    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        self.operate(id, |initiator, _| Ok(initiator.flush()))
    }

    fn progress(&mut self, events: &mut Events) {
        self.service.inboxes.progress();
        if let Some(id) = self.hung_up.pop() {
            events.failed(id, &hung_up());
        }
        self.waiting.retain(|&id| {
            let id = EndpointId(id);
            let Some(Some(Endpoint { initiator, .. })) = self.endpoints.find(id) else {
                return false;
            };
            match if events.is_full() { Ok(0) } else { initiator.progress(&self.service) } {
                Ok(0) => {}
                Ok(count) => events.completed(id, count),
                Err(error) => {
                    events.failed(id, &error);
                    return false;
                }
            }
            initiator.has_unfinished() || !initiator.is_drained()
        });
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.ticker.as_ref().map(Ticker::as_fd)
    }

    fn arm(&mut self) -> Result<bool> {
        let is_due = |&id: &u32| !matches!(self.endpoints.find(EndpointId(id)), Some(Some(endpoint)) if !endpoint.initiator.is_drained());
        let has_work = !self.hung_up.is_empty() || self.waiting.iter().any(is_due);
        let time = (!has_work && !self.waiting.is_empty()).then_some(TICK);
        self.ticker.iter_mut().try_for_each(|ticker| ticker.set(time)).map(|()| !has_work)
    }
}
