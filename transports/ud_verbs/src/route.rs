//! The paths to other ports. All peers behind one port share its address handle.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucs::Result;
use uct_verbs::{AddressHandle, Port, PortAddress};

use crate::reliability::Header;

pub(crate) struct Route {
    pub handle: AddressHandle,
    /// What the smaller of the two ports' MTUs leaves for a message.
    pub max_payload: usize,
}

pub(crate) struct Routes {
    pub port: Arc<Port>,
    known: Mutex<HashMap<Vec<u8>, Weak<Route>>>,
}

impl Routes {
    pub(crate) fn new(port: Arc<Port>) -> Self {
        Self { port, known: Mutex::default() }
    }

    pub(crate) fn to(&self, peer: &PortAddress) -> Result<Arc<Route>> {
        let mut known = self.known.lock();
        let name = peer.to_bytes();
        if let Some(route) = known.get(&name).and_then(Weak::upgrade) {
            return Ok(route);
        }
        let path = self.port.path_to(peer)?;
        let handle = AddressHandle::new(&self.port, &path)?;
        let route = Arc::new(Route { handle, max_payload: path.mtu_bytes() - Header::SIZE });
        if known.len() == known.capacity() {
            known.retain(|_, route| route.strong_count() > 0);
        }
        known.insert(name, Arc::downgrade(&route));
        Ok(route)
    }
}
