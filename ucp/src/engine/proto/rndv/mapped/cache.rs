//! Peers' regions that are mapped here because their messages lie in them.
//!
//! Mapping one takes a descriptor from the peer's service thread. Nobody waits for that: until it
//! has come, messages take another way.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use ucs::log_debug;
use uct::{Mapping, Parcel, RemoteKey};

use super::{ConnectionId, Engine};

/// For each worker. The kernel allows a process about 65,000 mappings.
const CAPACITY: usize = 4096;

/// For each connection. Its control channel fails if too much waits in it.
const MOST_AWAITED: usize = 16;

/// A connection, and the id of one of its peer's regions.
type Name = (ConnectionId, u64);

#[derive(Default)]
pub(super) struct Views {
    /// `None` for one that is awaited, or cannot be had.
    known: foldhash::HashMap<Name, Option<View>>,
    awaited: Vec<(Name, Receiver<ucs::Result<Parcel>>)>,
}

#[derive(Clone)]
pub(super) struct View(Arc<RemoteKey>);

impl View {
    pub(super) fn mapping(&self) -> &Mapping {
        self.0.mapping().expect("a key without a mapping makes no view")
    }
}

impl Views {
    pub(super) fn forget(&mut self, id: ConnectionId) {
        self.known.retain(|name, _| name.0 != id);
        self.awaited.retain(|(name, _)| name.0 != id);
    }

    /// Unmaps what its owner has released, and says whether there is room for one more.
    fn make_room(&mut self) -> bool {
        let is_full = self.known.len() >= CAPACITY;
        self.known.retain(|name, view| match view {
            Some(view) => view.mapping().is_live(),
            None => !is_full || self.awaited.iter().any(|(other, _)| other == name),
        });
        self.known.len() < CAPACITY
    }
}

impl Engine {
    /// The peer's `region`, if it is mapped already. If not, that is set in motion.
    pub(super) fn view(&mut self, id: ConnectionId, region: u64) -> Option<View> {
        if !self.views.awaited.is_empty() {
            self.take_up_views();
        }
        if let Some(view) = self.views.known.get(&(id, region)) {
            return view.clone();
        }
        let connection = &self.connections[id];
        let lane = connection.lanes.first()?;
        let awaited = self.views.awaited.iter().filter(|(name, _)| name.0 == id).count();
        if awaited < MOST_AWAITED && self.views.make_room() {
            let answer = self.control().ask_for_key(connection.link, region, lane.remote);
            self.views.known.insert((id, region), None);
            self.views.awaited.push(((id, region), answer));
        }
        None
    }

    #[cold]
    fn take_up_views(&mut self) {
        self.views.awaited.retain(|(name, answer)| {
            let parcel = match answer.try_recv() {
                Ok(parcel) => parcel,
                Err(error) => return error == TryRecvError::Empty,
            };
            let port = self.connections[name.0].config().lanes[0].interface;
            let domain = &self.context.0.inventory.domains[port];
            match parcel.and_then(|parcel| domain.unpack_key(parcel)) {
                Ok(key) if key.mapping().is_some() => {
                    self.views.known.insert(*name, Some(View(Arc::new(key))));
                }
                Ok(_) => {}
                Err(error) => log_debug!("a peer's messages will not be mapped: {error}"),
            }
            false
        });
    }
}
