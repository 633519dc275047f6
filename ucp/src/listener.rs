//! Taking connections on a socket address.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;
use std::time::Instant;

use crate::engine::connection::next_serial;
use crate::engine::proto::listener;
use crate::mode::{Mode, Single};
use crate::raw::Options;
use crate::wireup::{ListenerId, WaitingClient};
use crate::worker::Shared;
use crate::{Request, Result};

/// A socket address that clients can [dial](crate::Worker::dial), from
/// [`Worker::listen`](crate::Worker::listen).
///
/// Up to 4,096 requests wait here for the program, and more are refused. A new one counts as work
/// for the worker, and so ends its sleep. Dropping the listener rejects those that wait, and leaves
/// accepted ones alone.
pub struct Listener<M: Mode = Single> {
    pub(crate) shared: Shared<M>,
    pub(crate) id: ListenerId,
    pub(crate) address: SocketAddr,
}

impl<M: Mode> Listener<M> {
    /// Where it listens, with the port that the system chose if it was asked for port 0.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// The oldest request, if one is waiting.
    pub fn try_next(&self) -> Result<Option<ConnectionRequest>> {
        Ok(listener::next_client(&mut *self.shared.engine()?, self.id)?
            .map(|client| ConnectionRequest(client, next_serial())))
    }

    /// Waits for a request. Dropping the future loses none.
    pub async fn next(&self) -> Result<ConnectionRequest> {
        loop {
            if let Some(request) = self.try_next()? {
                return Ok(request);
            }
            let posted =
                listener::await_client(&mut *self.shared.engine()?, self.id, Options::new());
            Request::new(&self.shared, posted).await?;
        }
    }

    /// Progresses the worker until there is a request.
    pub fn next_blocking(&self, deadline: Option<Instant>) -> Result<ConnectionRequest> {
        loop {
            if let Some(request) = self.try_next()? {
                return Ok(request);
            }
            self.shared.block(deadline, |options| {
                listener::await_client(&mut *self.shared.engine()?, self.id, options)
            })?;
        }
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        self.shared
            .engine()
            .into_iter()
            .for_each(|mut engine| listener::close(&mut engine, self.id));
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

/// A client that waits for an answer, without limit unless it has set `UCX_CONNECT_TIMEOUT`.
///
/// It can go to any thread, and any worker can [accept](crate::Worker::accept) it. Dropping it
/// rejects it.
pub struct ConnectionRequest(pub(crate) WaitingClient, pub(crate) u64);

impl ConnectionRequest {
    /// Where the client connects from.
    pub fn client_address(&self) -> SocketAddr {
        self.0.addresses.peer
    }

    /// The [id](crate::WorkerBuilder::client_id) of the client's worker, if it was given one. The
    /// client reports this itself, so it is not authenticated.
    pub fn client_id(&self) -> Option<u64> {
        self.0.client_id
    }

    /// The [id](crate::Endpoint::id) that the client's endpoint will have. If another thread progresses
    /// the worker, enter this in your tables first: a handler may run before `accept` returns.
    pub fn endpoint_id(&self) -> u64 {
        self.1
    }

    /// Fails the client's endpoint with [`Error::Rejected`](crate::Error::Rejected), which quotes
    /// the first 1,000 characters of `reason`.
    pub fn reject(mut self, reason: &str) {
        self.0.reject(reason);
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest({})", self.client_address())
    }
}
