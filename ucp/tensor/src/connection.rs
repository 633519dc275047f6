//! What an exchange keeps for one peer, and the sending of messages to it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use ucp::mode::Multi;
use ucp::{Endpoint, RemoteKey, Request};

use crate::consumer::OpenRequest;
use crate::late::Wish;
use crate::producer::Key;
use crate::wire::{Index, Message, Reason, clip};
use crate::{Error, MAX_REQUESTS, MESSAGE_ID, Result};

/// A peer that keeps to [`MAX_REQUESTS`] never makes us queue this many messages.
const MAX_UNSENT: usize = 8 * MAX_REQUESTS;

/// Another exchange, or this one, that tensors can be [requested](crate::Exchange::request) from.
///
/// Clones refer to the same connection. The connection lasts, even if they are all dropped, until
/// the peer goes, it is [disconnected](crate::Exchange::disconnect), or the exchange ends.
#[derive(Clone)]
pub struct Peer {
    id: u64,
    /// Why the connection has ended.
    failure: Arc<OnceLock<Error>>,
}

impl Peer {
    /// The [id](Endpoint::id) of the peer's endpoint, as the worker's counters show it.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Fails, with the reason, once the worker has progressed and found that the peer is gone.
    pub fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Records why the connection ended, unless that is known, and returns the first reason.
    pub(crate) fn set_failed(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    /// The error for an exchange that has no endpoint to this peer.
    pub(crate) fn not_connected(&self) -> Error {
        self.status().err().unwrap_or(Error::Disconnected)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer").field("id", &self.id).field("status", &self.status()).finish()
    }
}

pub(crate) struct Connection {
    pub peer: Peer,
    /// This is `None` from a forced close until the worker reports that the connection has ended.
    pub endpoint: Option<Endpoint<Multi>>,
    /// Messages for which the lane had no room.
    unsent: VecDeque<Request<&'static [u8], (), Multi>>,
    scratch: Vec<u8>,

    /// Our requests that have no final answer.
    pub requests: HashMap<Index, OpenRequest>,
    pub next_index: Index,
    /// Whether any of those may have been cancelled, and the ones that were made since.
    pub has_cancelled: bool,
    pub retries: HashMap<Wish, Index>,
    /// For each slot, the serial number of our slab whose key the peer has.
    pub sent_keys: Vec<u64>,

    /// The peer's requests that wait here.
    pub waiting: HashMap<Index, Key>,
    /// For each slot, the key to the peer's slab.
    pub keys: HashMap<u16, Result<RemoteKey>>,
}

impl Connection {
    pub(crate) fn new(endpoint: Endpoint<Multi>) -> Self {
        Self {
            peer: Peer { id: endpoint.id(), failure: Arc::default() },
            endpoint: Some(endpoint),
            unsent: VecDeque::new(),
            scratch: Vec::new(),
            requests: HashMap::default(),
            next_index: 0,
            has_cancelled: false,
            retries: HashMap::default(),
            sent_keys: Vec::new(),
            waiting: HashMap::default(),
            keys: HashMap::default(),
        }
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> Result<&Endpoint<Multi>> {
        self.endpoint.as_ref().ok_or_else(|| self.peer.not_connected())
    }

    /// Sends a message in order. If that fails the connection ends, which fails its transfers.
    pub(crate) fn send(&mut self, message: &Message<'_>) {
        let Some(endpoint) = &self.endpoint else { return };
        message.encode(&mut self.scratch);
        if endpoint.try_am_send(MESSAGE_ID, &[], &self.scratch) != Ok(true) {
            self.enqueue();
        }
    }

    pub(crate) fn fail(&mut self, index: Index, reason: Reason<'_>) {
        self.send(&Message::Failure { index, reason });
    }

    #[cold]
    pub(crate) fn refuse(&mut self, index: Index, why: impl fmt::Display) {
        self.fail(index, Reason::Refused { text: clip(&why.to_string()) });
    }

    pub(crate) fn abort(&mut self, error: Error) {
        self.peer.set_failed(error);
        self.endpoint.take().into_iter().for_each(Endpoint::abort);
    }

    /// Queues the scratch buffer as a header, which `ucp` copies and never sends by rendezvous.
    #[cold]
    fn enqueue(&mut self) {
        let Some(endpoint) = &self.endpoint else { return };
        let mut send = endpoint.am_send(MESSAGE_ID, &self.scratch, &[][..]);
        if !send.test() {
            // Only the end of the connection fails a send that was accepted.
            while self.unsent.pop_front_if(Request::test).is_some() {}
            self.unsent.push_back(send);
            if self.unsent.len() > MAX_UNSENT {
                self.abort(Error::protocol(format!("it leaves {MAX_UNSENT} messages unread")));
            }
        } else if let Err(failure) = send.wait()
            // A connection that is ending may still deliver what has arrived.
            && endpoint.status().is_ok()
        {
            self.abort(failure.error.into());
        }
    }
}
