//! Endpoints that have not been used yet, and so have no connection.
//!
//! MPI libraries make an endpoint to every rank, and use few of them. Such an endpoint keeps little
//! more than its peer's packed address. It gets a connection at its first use, or when the peer connects.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::time::{Duration, Instant};

use ucs::mpool::Pool;

use super::{Connection, State, next_serial};
use crate::engine::operation::{FailureHandler, Upcall};
use crate::engine::{ConnectionId, Engine, proto};
use crate::wireup::{ControlId, EndpointOptions};
use crate::{Address, Error};

/// An endpoint's id is this plus an index into [`UnusedEndpoints`], until it has learnt its connection's.
pub(crate) const UNUSED: ConnectionId = 1 << 31;

/// Two workers' endpoints to each other share connections in the order of their making. So up to
/// this many older endpoints to the same peer connect before one that is used first.
const MAX_OLDER: usize = 16;

/// The most peers for which a close is remembered.
const MAX_CLOSED: usize = 1 << 16;

/// The most that the age of a peer's endpoint is taken to lose on its way here.
const TRANSIT_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct UnusedEndpoints {
    pool: Pool<Entry>,
    /// The entries that are waiting, by their peer's worker and their serial number.
    waiting: BTreeMap<(u64, u64), u32>,
    /// When an unused endpoint to each worker was closed, and whether by force. If the peer had an
    /// endpoint by then, that must still learn of the close when it connects.
    closed: HashMap<u64, (Instant, bool)>,
}

enum Entry {
    Waiting(Unused),
    /// The endpoint has been given this connection, and has not asked since.
    Connected(ConnectionId),
}

struct Unused {
    address: Box<[u8]>,
    /// The key in [`UnusedEndpoints::waiting`].
    key: (u64, u64),
    created: Instant,
    on_failure: Option<FailureHandler>,
    rides_out_outages: bool,
    is_on_this_host: bool,
}

impl Unused {
    fn options(&self) -> EndpointOptions {
        EndpointOptions { rides_out_outages: self.rides_out_outages, ..EndpointOptions::default() }
    }
}

impl UnusedEndpoints {
    pub(super) fn add(
        &mut self,
        peer: &Address,
        options: EndpointOptions,
        is_on_this_host: bool,
    ) -> ConnectionId {
        let key = (peer.worker_id(), next_serial());
        let index = self.pool.insert(Entry::Waiting(Unused {
            address: peer.as_bytes().into(),
            key,
            created: Instant::now(),
            on_failure: None,
            rides_out_outages: options.rides_out_outages,
            is_on_this_host,
        }));
        self.waiting.insert(key, index);
        UNUSED + index
    }

    pub(super) fn forget_close(&mut self, worker: u64) {
        self.closed.remove(&worker);
    }

    fn get(&mut self, id: ConnectionId) -> Option<&mut Unused> {
        match self.pool.get_mut(id.checked_sub(UNUSED)?)? {
            Entry::Waiting(unused) => Some(unused),
            Entry::Connected(_) => None,
        }
    }

    /// The indices of the endpoints to `worker` that are older than `serial`, oldest first.
    fn older(&self, worker: u64, serial: u64) -> impl Iterator<Item = u32> {
        self.waiting.range((worker, 0)..(worker, serial)).map(|(_, &index)| index)
    }
}

impl Engine {
    /// The serial number of the endpoint `id`, if that has no connection.
    pub(crate) fn unused_serial(&mut self, id: ConnectionId) -> Option<u64> {
        self.unused.get(id).map(|unused| unused.key.1)
    }

    /// Whether the endpoint `id` has no connection, and leads to another host.
    pub(crate) fn is_unused_and_remote(&mut self, id: ConnectionId) -> bool {
        self.unused.get(id).is_some_and(|unused| !unused.is_on_this_host)
    }

    /// Where an endpoint that has no connection keeps its handler.
    pub(super) fn unused_handler(
        &mut self,
        id: ConnectionId,
    ) -> Option<&mut Option<FailureHandler>> {
        self.unused.get(id).map(|unused| &mut unused.on_failure)
    }

    /// Returns the id that takes the place of the endpoint's `id`, which is its connection's if it has one.
    pub(crate) fn update_id(&mut self, id: ConnectionId) -> ConnectionId {
        let Some(index) = id.checked_sub(UNUSED) else { return id };
        self.poll_wireup();
        let Entry::Connected(connection) = self.unused.pool[index] else { return id };
        self.unused.pool.remove(index);
        connection
    }

    /// Gives the endpoint `id` a connection unless it has one, and returns that in place of `id`.
    pub(crate) fn connect_unused(&mut self, id: ConnectionId) -> ConnectionId {
        let id = self.update_id(id);
        let Some(&mut Unused { key: (worker, serial), .. }) = self.unused.get(id) else {
            return id;
        };
        let older: Vec<_> = self.unused.older(worker, serial).take(MAX_OLDER + 1).collect();
        if older.len() <= MAX_OLDER {
            older.into_iter().for_each(|index| self.dial_for(index));
        }
        self.dial_for(id - UNUSED);
        self.update_id(id)
    }

    fn dial_for(&mut self, index: u32) {
        let Entry::Waiting(unused) = &self.unused.pool[index] else { return };
        let peer = Address::from_bytes(&unused.address).expect("these bytes are from an address");
        let id = match self
            .live_wireup()
            .map(|it| it.connect(&peer, unused.options(), unused.created))
        {
            Ok(control) => self.connection_of(control, &peer),
            Err(_) => {
                let mut connection =
                    Connection::new(ControlId::from_bits(u64::MAX).expect("it is a key"), peer);
                connection.state = State::Ended { error: Error::Closed, lost_nothing: true };
                self.connections.insert(connection)
            }
        };
        self.hand_over(index, id);
    }

    /// Makes the connection `id` that of the endpoint at `index`.
    fn hand_over(&mut self, index: u32, id: ConnectionId) {
        let Entry::Waiting(unused) =
            mem::replace(&mut self.unused.pool[index], Entry::Connected(id))
        else {
            return;
        };
        self.unused.waiting.remove(&unused.key);
        self.connections[id].serial = unused.key.1;
        self.take_ownership(id);
        self.add_handle(id);
        unused.on_failure.into_iter().for_each(|handler| self.set_failure_handler(id, handler));
    }

    /// A peer has made the connection `id` from our address. It goes to the oldest unused endpoint to that peer.
    pub(super) fn on_incoming(&mut self, id: ConnectionId) {
        let Connection { peer, control, origin, .. } = &self.connections[id];
        let (Some(created), Ok(wireup)) = (origin.created, self.live_wireup()) else { return };
        let worker = peer.worker_id();
        if worker == wireup.address().worker_id() {
            return;
        }
        let oldest = self.unused.older(worker, u64::MAX).next();
        if let Some(index) = oldest
            && let Entry::Waiting(unused) = &self.unused.pool[index]
        {
            wireup.adopt(*control, unused.options());
            return self.hand_over(index, id);
        }
        match self.unused.closed.remove(&worker).filter(|(time, _)| created < *time + TRANSIT_TIME)
        {
            Some((_, true)) => self.set_failed(id, Error::Closed),
            Some((_, false)) => proto::close_unowned(self, id),
            None => {}
        }
    }

    /// Frees the endpoint `id` if it has no connection, and says whether it did.
    pub(crate) fn close_unused(&mut self, id: ConnectionId, is_forced: bool) -> bool {
        let Some(unused) = self.unused.get(id) else { return false };
        let (key, handler) = (unused.key, unused.on_failure.take());
        self.upcalls.extend(handler.map(Upcall::discard));
        // UCX tells a peer nothing of an endpoint that never connected.
        if self.unused.waiting.remove(&key).is_some() && !self.context.0.is_drop_in {
            if self.unused.closed.len() == MAX_CLOSED {
                self.unused.closed.clear();
            }
            self.unused.closed.insert(key.0, (Instant::now(), is_forced));
        }
        self.unused.pool.remove(id - UNUSED);
        true
    }
}
