//! An exchange's state: its connections, and what its producer and consumer roles share.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::mem;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashlink::LruCache;
use parking_lot::Mutex;
use ucp::mode::Multi;
use ucp::{ActiveMessage, Endpoint, Worker};

use crate::completion::{Completion, Confirmation};
use crate::connection::Connection;
use crate::consumer::{Cache, OpenRequest};
use crate::late::LateAnswers;
use crate::producer::{Key, Offer, PeerRequest};
use crate::wire::Message;
use crate::{Counters, Error, Peer, Pool, Result};

/// The aborted steps that are remembered, for offers and requests that come late.
const ABORTED_STEPS: usize = 4096;

/// Both locks are taken only under the worker's, so no thread ever waits for them. The state is in use when
/// a handler runs only if a waker has run its task inline. What the handler has to do is then deferred.
pub(crate) struct Shared {
    pub state: Mutex<State>,
    pub deferred: Mutex<VecDeque<Deferred>>,
    pub worker: Worker<Multi>,
}

type Deferred = Box<dyn FnOnce(&mut State) + Send>;

impl Shared {
    /// Runs `action` on the state, unless a waker that runs its task inline finds that in use.
    #[inline(always)]
    pub(crate) fn with<R>(&self, action: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.worker.exclusively(|| {
            let mut state = self.state.try_lock().ok_or(ucp::Error::Reentered)?;
            let (result, next) = (action(&mut state), || self.deferred.lock().pop_front());
            std::iter::from_fn(next).for_each(|deferred| deferred(&mut state));
            Ok(result)
        })?
    }
}

pub(crate) struct State {
    pub this: Handle,
    pub pool: Pool,
    /// The connections, by the id of their endpoints.
    pub peers: HashMap<u64, Connection>,
    pub counters: Counters,
    aborted: LruCache<u64, (), RandomState>,
    is_closed: bool,

    pub cache: Cache,
    pub wants_checksums: bool,
    pub late: LateAnswers,

    /// A key is in both of these tables only while its consumer allocates another buffer.
    pub offers: HashMap<Key, Offer>,
    pub peer_requests: HashMap<Key, PeerRequest>,
}

/// A weak reference to an exchange, for handlers and transfers, which must not keep it alive.
#[derive(Clone)]
pub(crate) struct Handle(pub Weak<Shared>);

impl Handle {
    #[inline(always)]
    pub(crate) fn get(&self) -> Result<Arc<Shared>> {
        self.0.upgrade().ok_or(Error::Closed)
    }

    /// Runs `action` now or, if the state is in use, at the end of that. It fails if the exchange has gone.
    #[inline(always)]
    pub(crate) fn post(&self, action: impl FnOnce(&mut State) + Send + 'static) -> Result<()> {
        let shared = self.get()?;
        shared.worker.exclusively(|| {
            if !shared.state.is_locked() {
                return shared.with(action);
            }
            shared.deferred.lock().push_back(Box::new(action));
            Ok(())
        })?
    }

    #[inline]
    pub(crate) fn on_message(&self, message: &ActiveMessage<'_, Multi>) -> Result<()> {
        let peer = message.endpoint_id()?;
        let bytes = match message.header() {
            [] => message.data().unwrap_or_default(),
            header => header,
        };
        self.get()?
            .with(|state| state.on_message(peer, || message.reply_endpoint(), bytes))
            .or_else(|_| {
                let (endpoint, bytes) = (message.reply_endpoint(), bytes.to_vec());
                self.post(move |state| drop(state.on_message(peer, || endpoint, &bytes))).map(Ok)
            })?
    }
}

/// Removes a connection when the endpoint's failure handler, which owns this, is called or dropped.
/// The handler is also dropped when the program closes its own endpoint on the same connection. The
/// connection then lives on, and the guard installs a new handler.
struct FailureGuard {
    state: Handle,
    peer: u64,
    reason: Error,
}

impl Drop for FailureGuard {
    fn drop(&mut self) {
        let (peer, reason) = (self.peer, self.reason.clone());
        let _ = self.state.post(move |state| {
            let endpoint = state.peers.get(&peer).and_then(|it| it.endpoint.as_ref());
            let live = endpoint.filter(|endpoint| endpoint.status().is_ok());
            if live.is_none_or(|endpoint| Self::set(&state.this, endpoint).is_err()) {
                state.drop_connection(peer, reason);
            }
        });
    }
}

impl FailureGuard {
    fn set(state: &Handle, endpoint: &Endpoint<Multi>) -> ucp::Result<()> {
        let guard = Self { state: state.clone(), peer: endpoint.id(), reason: Error::Disconnected };
        endpoint.on_failure(move |error| {
            let mut guard = guard;
            guard.reason = error.into();
        })
    }
}

impl State {
    pub(crate) fn new(
        this: Handle,
        pool: Pool,
        (cache, late): (Cache, LateAnswers),
        wants_checksums: bool,
    ) -> Self {
        Self {
            this,
            pool,
            peers: HashMap::default(),
            counters: Counters::default(),
            aborted: LruCache::with_hasher(ABORTED_STEPS, RandomState::default()),
            is_closed: false,
            cache,
            wants_checksums,
            late,
            offers: HashMap::default(),
            peer_requests: HashMap::default(),
        }
    }

    /// An endpoint of our own may take over a connection that the peer has made.
    pub(crate) fn add_connection(&mut self, endpoint: Endpoint<Multi>) -> Result<Peer> {
        let connection = match self.peers.entry(endpoint.id()) {
            Entry::Occupied(known) => {
                let connection = known.into_mut();
                connection.endpoint = Some(endpoint);
                connection
            }
            Entry::Vacant(place) => {
                FailureGuard::set(&self.this, &endpoint)?;
                place.insert(Connection::new(endpoint))
            }
        };
        Ok(connection.peer.clone())
    }

    /// Closes the connection by force, if it has not ended, and fails its transfers.
    pub(crate) fn drop_connection(&mut self, peer: u64, error: Error) {
        let Some(mut connection) = self.peers.remove(&peer) else { return };
        let error = connection.peer.set_failed(error);
        connection.abort(error.clone());
        for key in connection.waiting.values() {
            self.peer_requests.remove(key);
            if let Some(offer) = self.offers.remove(key) {
                offer.completion.end(Err(error.clone()));
            }
        }
        connection.requests.values().for_each(|it| it.completion.end(Err(error.clone())));
    }

    #[inline]
    fn on_message(
        &mut self,
        peer: u64,
        endpoint: impl FnOnce() -> ucp::Result<Endpoint<Multi>>,
        bytes: &[u8],
    ) -> Result<()> {
        if self.is_closed {
            return Ok(());
        }
        if !self.peers.contains_key(&peer) {
            self.add_connection(endpoint()?)?;
        }
        match Message::decode(bytes) {
            Ok(Message::Request { index, step, name, wants_checksum, target }) => {
                self.on_request((peer, index), (step, name), wants_checksum, target)
            }
            Ok(Message::Retry { index, target }) => self.on_retry(peer, index, target),
            Ok(Message::Cancel { index }) => self.on_cancel(peer, index),
            Ok(Message::Reshape { index, metadata }) => self.on_reshape(peer, index, metadata),
            Ok(Message::Checksum { index, value }) => self.on_checksum(peer, index, value),
            Ok(Message::Empty { index, metadata }) => self.on_empty(peer, index, metadata),
            Ok(Message::Failure { index, reason }) => self.on_failure(peer, index, &reason),
            // A bad message names no transfer, so fail them all rather than leave one waiting.
            Err(error) => self.drop_connection(peer, error),
        }
        Ok(())
    }

    pub(crate) fn is_aborted(&self, step: u64) -> bool {
        !self.aborted.is_empty() && self.aborted.contains_key(&step)
    }

    /// Fails if no transfer may have this key.
    #[inline]
    pub(crate) fn check_key(&self, step: u64, name: &str) -> Result<()> {
        match name.len() {
            length if length > crate::MAX_NAME => Err(Error::NameTooLong { length }),
            _ if self.is_aborted(step) => Err(Error::Aborted { step }),
            _ => Ok(()),
        }
    }

    pub(crate) fn abort_step(&mut self, step: u64, completion: Arc<Completion>) {
        self.aborted.insert(step, ());
        self.abort_requests(step, &Arc::new(Confirmation(completion)));
        self.abort_offers(step);
        self.late.remove_step(step);
    }

    /// Ends every transfer but the puts in flight, and returns the endpoints and the open requests.
    /// The requests must outlive the endpoints, since a write to a freed buffer fails its
    /// connection.
    pub(crate) fn close(&mut self) -> (Vec<Endpoint<Multi>>, Vec<OpenRequest>) {
        self.is_closed = true;
        self.offers.drain().for_each(|(_, offer)| offer.completion.end(Err(Error::Closed)));
        self.peer_requests.clear();
        let (peers, mut requests) = (mem::take(&mut self.peers).into_values(), Vec::new());
        let endpoints = peers.filter_map(|mut connection| {
            connection.peer.set_failed(Error::Closed);
            for index in mem::take(&mut connection.waiting).into_keys() {
                connection.refuse(index, Error::Closed);
            }
            for (index, request) in mem::take(&mut connection.requests) {
                connection.send(&Message::Cancel { index });
                request.completion.end(Err(Error::Closed));
                requests.push(request);
            }
            connection.endpoint
        });
        (endpoints.collect(), requests)
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            open_requests: self.peers.values().map(|it| it.requests.len()).sum(),
            waiting_offers: self.offers.len(),
            waiting_requests: self.peer_requests.len(),
            cached: self.cache.len(),
            peers: self.peers.len(),
            ..self.counters
        }
    }
}
