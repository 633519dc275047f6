//! The interface: its operations, and which sockets each progress visits.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ucs::event::{EventSet, Interest, Ticker};
use uct::transport::{Endpoints, InPlaceRead, Interface, gathered_length, too_long};
use uct::{Buffer, EndpointId, Envelope, Events, Flags, Outcome, Result, keepalive};

use crate::endpoint::Endpoint;
use crate::frame::{ALIGNMENT, Header, MAX_COPIED, MAX_PAYLOAD};
use crate::socket::KeepaliveHandle;
use crate::{TcpConnector, is_local};

/// Up to this many sockets are simply read in turn: asking `epoll` first would put a second system
/// call in front of each message.
const FEW_SOCKETS: usize = 2;

/// With more sockets, one that has had `STREAK` arrivals in a row is *hot*, and is read directly.
/// `epoll` is then asked about the others once in `OTHERS_PERIOD` calls.
const STREAK: u32 = 16;
const OTHERS_PERIOD: u32 = 16;

/// How often a sleeping worker checks for what no descriptor signals.
const TICK: Duration = Duration::from_millis(2);
const TIMER_TOKEN: u64 = u64::MAX;

pub(crate) struct TcpInterface {
    endpoints: Endpoints<Endpoint>,
    count: usize,
    /// The endpoints that the next progress visits.
    active: VecDeque<EndpointId>,
    /// A socket is added only when necessary, since `epoll` slows its deliveries.
    sockets: EventSet,
    /// The endpoint that had the last arrival, and how many in a row.
    last_active: (EndpointId, u32),
    calls: u32,
    /// The first sleep that needs a timer makes it.
    timer: Option<Ticker>,
    /// The keepalive task starts with the first socket to another host.
    keepalive: Option<KeepaliveHandle>,
    connector: TcpConnector,
}

impl TcpInterface {
    pub(crate) fn new(connector: TcpConnector) -> Result<Self> {
        let (endpoints, active) = (Endpoints::default(), VecDeque::new());
        Ok(Self {
            endpoints,
            count: 0,
            active,
            sockets: EventSet::new()?,
            last_active: (EndpointId(0), 0),
            calls: 0,
            timer: None,
            keepalive: None,
            connector,
        })
    }

    /// Returns the endpoint, and has the next progress visit it.
    #[inline]
    fn activate(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let endpoint = self.endpoints.get(id)?;
        if !endpoint.is_active {
            endpoint.is_active = true;
            self.active.push_back(id);
        }
        Ok(endpoint)
    }

    fn hot_endpoint(&self) -> Option<EndpointId> {
        (self.last_active.1 >= STREAK).then_some(self.last_active.0)
    }

    fn find_readable(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        if self.hot_endpoint().is_some() && !self.calls.is_multiple_of(OTHERS_PERIOD) {
            return;
        }
        // Waiting on a set that we own cannot fail.
        for event in self.sockets.wait(Some(Duration::ZERO)).into_iter().flatten() {
            if event.readable
                && event.token != TIMER_TOKEN
                && let Ok(endpoint) = self.activate(EndpointId(event.token as u32))
            {
                endpoint.readable = true;
                let (id, (last, streak)) = (EndpointId(event.token as u32), self.last_active);
                self.last_active = (id, if id == last { STREAK.min(streak + 1) } else { 0 });
            }
        }
    }
}

fn watch(
    set: &EventSet,
    id: EndpointId,
    endpoint: &mut Endpoint,
    interest: Interest,
) -> Result<()> {
    let socket = &*endpoint.socket;
    if interest == endpoint.watched {
        return Ok(());
    } else if interest.is_empty() {
        set.remove(socket);
    } else if endpoint.watched.is_empty() {
        set.add(socket, id.0.into(), interest)?;
    } else {
        set.modify(socket, id.0.into(), interest)?;
    }
    endpoint.watched = interest;
    Ok(())
}

impl Interface for TcpInterface {
    type Connector = TcpConnector;
    type RemoteKey = Infallible;

    // SAFETY: `Endpoint::read_body` writes the bytes that it counts, through raw pointers.
    const READ_BODY_IN_PLACE: Option<InPlaceRead<Self>> = Some(unsafe {
        InPlaceRead::new(|this, id, into| Ok(Self::activate(this, id)?.read_body(into)))
    });

    fn connector(&self) -> TcpConnector {
        self.connector.clone()
    }

    fn attach(&mut self, id: EndpointId, mut endpoint: Endpoint) -> Result<()> {
        let is_watched = || !is_local(&endpoint.socket) && keepalive::is_watched(&*endpoint.socket);
        if let Some(keepalive) = self.connector.keepalive.filter(|_| is_watched()) {
            let task =
                self.keepalive.take().map_or_else(|| KeepaliveHandle::start(keepalive), Ok)?;
            self.keepalive.insert(task).watch(&endpoint.socket, endpoint.peer_probes);
        }
        if self.count == FEW_SOCKETS {
            for &id in &self.active {
                let other = self.endpoints.get(id)?;
                watch(&self.sockets, id, other, other.watched | Interest::READ)?;
            }
        }
        if self.count >= FEW_SOCKETS {
            watch(&self.sockets, id, &mut endpoint, Interest::READ)?;
        }
        self.endpoints.insert(id, endpoint);
        self.count += 1;
        self.activate(id).map(drop)
    }

    fn hang_up(&mut self, id: EndpointId) {
        if let Ok(endpoint) = self.activate(id) {
            endpoint.hang_up();
        }
    }

    fn is_connected(&mut self, id: EndpointId) -> bool {
        self.endpoints.find(id).is_some_and(|endpoint| endpoint.is_connected())
    }

    fn close(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.remove(id) else { return };
        if !endpoint.watched.is_empty() {
            self.sockets.remove(&*endpoint.socket);
        }
        if endpoint.is_active
            && let Some(index) = self.active.iter().rposition(|&other| other == id)
        {
            self.active.remove(index);
        }
        endpoint.close();
        self.last_active.1 = 0;
        self.count -= 1;
        if self.count == FEW_SOCKETS {
            for (id, endpoint) in self.endpoints.iter_mut().filter(|(_, other)| !other.is_active) {
                endpoint.is_active = true;
                self.active.push_back(id);
            }
        }
    }

    #[inline]
    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        if length > MAX_COPIED {
            return Err(too_long(length, MAX_COPIED));
        }
        let header = Header { length, id: envelope.id, padding: 0, word: envelope.word };
        self.activate(id)?.send(envelope.flags, |outbox| {
            outbox.copy(Header::SIZE + length, |room| {
                room[..Header::SIZE].copy_from_slice(&header.encode());
                pack(&mut room[Header::SIZE..]);
            });
        })
    }

    unsafe fn send_gathered(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        prefix: &[u8],
        parts: &[Buffer],
    ) -> Result<Outcome> {
        let length = gathered_length(prefix, parts)?;
        if length > MAX_PAYLOAD {
            return Err(too_long(length, MAX_PAYLOAD));
        }
        let padding = if length > MAX_COPIED { prefix.len().wrapping_neg() % ALIGNMENT } else { 0 };
        let header = Header { length, id: envelope.id, padding, word: envelope.word };
        self.activate(id)?.send(envelope.flags - Flags::UNTRACKED, |outbox| {
            outbox.copy(Header::SIZE + padding + prefix.len(), |room| {
                room[..Header::SIZE].copy_from_slice(&header.encode());
                room[Header::SIZE..][..padding].fill(0);
                room[Header::SIZE + padding..].copy_from_slice(prefix);
            });
            // SAFETY: The caller keeps the parts until they are written or the endpoint is gone.
            parts.iter().for_each(|&part| unsafe { outbox.lend(part) });
        })
    }

    fn read_body(&mut self, id: EndpointId, into: &mut [MaybeUninit<u8>]) -> Result<usize> {
        let into = Buffer::new(into.as_mut_ptr().cast(), into.len());
        // SAFETY: The buffer is a mutable slice.
        Ok(unsafe { self.activate(id)?.read_body(into) })
    }

    fn flush(&mut self, id: EndpointId) -> Result<Outcome> {
        self.activate(id)?.flush()
    }

    fn progress(&mut self, events: &mut Events) {
        let few = self.count <= FEW_SOCKETS;
        if !few {
            self.find_readable();
        }
        for _ in 0..self.active.len() {
            let Some(id) = self.active.pop_front_if(|_| !events.is_full()) else { return };
            let is_hot = !few && self.hot_endpoint() == Some(id);
            let Some(endpoint) = self.endpoints.find(id) else { continue };
            // A socket that is not in the event set is read at each progress.
            let is_unwatched = few || !endpoint.watched.contains(Interest::READ);
            if is_unwatched || is_hot || endpoint.is_draining() {
                endpoint.expect_input();
            }
            endpoint.progress(id, events);
            if !few {
                let interest = if is_hot { Interest::empty() } else { endpoint.interest_at_rest() };
                let _ = watch(&self.sockets, id, endpoint, interest);
            }
            endpoint.is_active = few
                || is_hot
                || endpoint.needs_visit()
                || endpoint.watched != endpoint.interest_at_rest();
            if endpoint.is_active {
                self.active.push_back(id);
            }
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.as_fd())
    }

    /// Only active endpoints need arming: the others have failed, or are watched for reading.
    fn arm(&mut self) -> Result<bool> {
        // Other sockets may have turned readable unseen, and will make no new edge.
        if mem::take(&mut self.last_active.1) >= STREAK {
            return Ok(false);
        }
        let mut timer = false;
        for &id in &self.active {
            let endpoint = self.endpoints.get(id)?;
            let Some(sleep) = endpoint.arm() else { return Ok(false) };
            watch(&self.sockets, id, endpoint, sleep.interest)?;
            timer |= sleep.timer;
        }
        if timer && self.timer.is_none() {
            // A process that is out of descriptors polls instead.
            let Ok(ticker) = Ticker::new() else { return Ok(false) };
            self.sockets.add(&ticker, TIMER_TOKEN, Interest::READ)?;
            self.timer = Some(ticker);
        }
        self.timer.iter_mut().try_for_each(|it| it.set(timer.then_some(TICK))).map(|()| true)
    }
}
