//! An interface's connections, by endpoint for the host and by queue pair for the device.
#![forbid(unsafe_code)]

use std::time::Instant;

use foldhash::HashMap;
use uct::transport::Endpoints;
use uct::{EndpointId, Result};

use crate::connection::Connection;

#[derive(Default)]
pub(crate) struct Table {
    open: Endpoints<Connection>,
    ids: HashMap<u32, EndpointId>,
    pub closing: HashMap<u32, Closing>,
}

/// A connection that the host has closed, and that may still hold receive buffers.
pub(crate) struct Closing {
    pub connection: Connection,
    /// When to stop waiting for `IBV_EVENT_QP_LAST_WQE_REACHED`.
    pub deadline: Instant,
    /// The pass over the completion queue, after that event, by which all buffers are back.
    pub cq_pass: Option<u64>,
}

impl Table {
    pub(crate) fn insert(&mut self, id: EndpointId, mut connection: Connection) {
        connection.id = Some(id);
        self.ids.insert(connection.pair.number(), id);
        self.open.insert(id, connection);
    }

    pub(crate) fn remove(&mut self, id: EndpointId) -> Option<Connection> {
        let mut connection = self.open.remove(id)?;
        self.ids.remove(&connection.pair.number());
        connection.id = None;
        Some(connection)
    }

    #[inline]
    pub(crate) fn get(&mut self, id: EndpointId) -> Result<&mut Connection> {
        self.open.get(id)
    }

    /// The connection with this queue pair, whether it is open or closing.
    #[inline]
    pub(crate) fn by_number(&mut self, number: u32) -> Option<&mut Connection> {
        match self.ids.get(&number) {
            Some(&id) => self.open.find(id),
            None => self.closing.get_mut(&number).map(|closing| &mut closing.connection),
        }
    }

    pub(crate) fn open(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.open.iter_mut().map(|(_, connection)| connection)
    }
}
