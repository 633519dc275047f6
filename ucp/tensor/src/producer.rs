//! The producer's side of the protocol: matching offers with peers' requests.

use std::sync::Arc;

use smallvec::SmallVec;
use ucp::{Access, RemoteKey};

use crate::allocator::MAX_SLABS;
use crate::completion::Completion;
use crate::connection::Connection;
use crate::metadata::Metadata;
use crate::put::{self, Put};
use crate::state::State;
use crate::wire::{Index, Message, Reason, Target};
use crate::{Error, MAX_REQUESTS, Result, Tensor};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub step: u64,
    name: SmallVec<[u8; 32]>,
}

pub(crate) struct Offer {
    pub completion: Arc<Completion>,
    pub value: Value,
}

pub(crate) enum Value {
    Tensor(Tensor),
    Error { code: u32, text: Box<str> },
}

pub(crate) struct PeerRequest {
    peer: u64,
    index: Index,
    wants_checksum: bool,
    buffer: Buffer,
}

enum Buffer {
    None,
    /// The consumer has been sent metadata, and has yet to answer.
    Awaited,
    Granted {
        metadata: Metadata,
        key: RemoteKey,
        offset: u64,
    },
}

impl Key {
    pub(crate) fn new(step: u64, name: &str) -> Self {
        Self { step, name: SmallVec::from_slice(name.as_bytes()) }
    }
}

/// Calls from the program.
impl State {
    pub(crate) fn offer(&mut self, step: u64, name: &str, offer: Offer) -> Result<Key> {
        self.check_key(step, name)?;
        let key = Key::new(step, name);
        if self.offers.contains_key(&key) {
            return Err(Error::Duplicate { step, name: name.into() });
        }
        match self.take_peer_request(&key) {
            Some(request) => self.answer(&key, offer, request),
            None => drop(self.offers.insert(key.clone(), offer)),
        }
        Ok(key)
    }

    /// Removes an offer, and says whether it was still waiting. A later offer may have its key.
    pub(crate) fn withdraw_offer(&mut self, key: &Key, completion: &Arc<Completion>) -> bool {
        let is_it = |offer: &Offer| Arc::ptr_eq(&offer.completion, completion);
        self.offers.get(key).is_some_and(is_it) && self.offers.remove(key).is_some()
    }

    pub(crate) fn abort_offers(&mut self, step: u64) {
        for (_, offer) in self.offers.extract_if(|key, _| key.step == step) {
            offer.completion.end(Err(Error::Aborted { step }));
        }
        for (_, PeerRequest { peer, index, .. }) in
            self.peer_requests.extract_if(|key, _| key.step == step)
        {
            if let Some(connection) = self.peers.get_mut(&peer) {
                connection.waiting.remove(&index);
                connection.fail(index, Reason::Aborted);
            }
        }
    }
}

/// Messages from the consumer.
impl State {
    #[inline]
    pub(crate) fn on_request(
        &mut self,
        (peer, index): (u64, Index),
        (step, name): (u64, &str),
        wants_checksum: bool,
        target: Option<Target<'_>>,
    ) {
        let admitted = self.check_key(step, name);
        let Some(connection) = self.peers.get_mut(&peer) else { return };
        // Resolve the target before any early return, since its key is not sent again.
        let buffer = target.map_or(Ok(Buffer::None), |target| connection.resolve(target));
        // An answer cannot tell two requests with one index apart, so refuse both.
        if let Some(earlier) = connection.waiting.remove(&index) {
            self.peer_requests.remove(&earlier);
            return connection.refuse(index, format_args!("request index {index} is in use"));
        }
        let buffer = match admitted.and(buffer) {
            Ok(_) if connection.waiting.len() >= MAX_REQUESTS => {
                return connection.refuse(index, Error::TooManyRequests);
            }
            Ok(buffer) => buffer,
            Err(Error::Aborted { .. }) => return connection.fail(index, Reason::Aborted),
            Err(error) => return connection.refuse(index, error),
        };
        let key = Key::new(step, name);
        if self.peer_requests.contains_key(&key) {
            return connection.fail(index, Reason::Duplicate { name });
        }
        self.look_for_offer(key, PeerRequest { peer, index, wants_checksum, buffer });
    }

    pub(crate) fn on_retry(&mut self, peer: u64, index: Index, target: Target<'_>) {
        let Some(connection) = self.peers.get_mut(&peer) else { return };
        let buffer = connection.resolve(target);
        let found =
            connection.waiting.remove(&index).and_then(|key| self.peer_requests.remove_entry(&key));
        match (found, buffer) {
            (Some((key, request)), Ok(buffer)) => {
                self.look_for_offer(key, PeerRequest { buffer, ..request })
            }
            (Some(_), Err(error)) => connection.refuse(index, error),
            (None, _) => connection.refuse(index, format_args!("request index {index} is unknown")),
        }
    }

    pub(crate) fn on_cancel(&mut self, peer: u64, index: Index) {
        if let Some(connection) = self.peers.get_mut(&peer)
            && let Some(key) = connection.waiting.remove(&index)
        {
            self.peer_requests.remove(&key);
            connection.fail(index, Reason::Cancelled);
        }
    }
}

impl State {
    #[inline]
    fn look_for_offer(&mut self, key: Key, request: PeerRequest) {
        match self.offers.remove(&key) {
            Some(offer) => self.answer(&key, offer, request),
            None => self.keep_request(key, request),
        }
    }

    /// Answers `request` with `offer`. The caller has removed both from their tables.
    #[inline]
    fn answer(&mut self, key: &Key, offer: Offer, request: PeerRequest) {
        let PeerRequest { peer, index, wants_checksum, .. } = request;
        let connection =
            self.peers.get_mut(&peer).expect("a peer's requests go with its connection");
        match (offer.value, &request.buffer) {
            (Value::Error { code, text }, _) => {
                let message =
                    Message::Failure { index, reason: Reason::Offered { code, text: &text } };
                put::send_instead(connection, &message, offer.completion);
            }
            (Value::Tensor(tensor), _) if tensor.metadata.length == 0 => {
                let message = Message::Empty { index, metadata: tensor.metadata };
                put::send_instead(connection, &message, offer.completion);
            }
            (Value::Tensor(tensor), Buffer::Granted { metadata, key, offset })
                if *metadata == tensor.metadata =>
            {
                if wants_checksum {
                    match tensor.checksum() {
                        Ok(value) => connection.send(&Message::Checksum { index, value }),
                        Err(error) => {
                            connection.refuse(index, &error);
                            return offer.completion.end(Err(error));
                        }
                    }
                }
                self.counters.puts += 1;
                let (state, completion) = (self.this.clone(), offer.completion);
                Put { state, peer, index, tensor, completion }.start(connection, key, *offset);
            }
            (Value::Tensor(tensor), buffer) => {
                if !matches!(buffer, Buffer::Awaited) {
                    connection.send(&Message::Reshape { index, metadata: tensor.metadata.clone() });
                }
                self.offers.insert(key.clone(), Offer { value: Value::Tensor(tensor), ..offer });
                self.keep_request(key.clone(), PeerRequest { buffer: Buffer::Awaited, ..request });
            }
        }
    }

    fn keep_request(&mut self, key: Key, request: PeerRequest) {
        if let Some(connection) = self.peers.get_mut(&request.peer) {
            connection.waiting.insert(request.index, key.clone());
            self.peer_requests.insert(key, request);
        }
    }

    fn take_peer_request(&mut self, key: &Key) -> Option<PeerRequest> {
        let request = self.peer_requests.remove(key)?;
        self.peers.get_mut(&request.peer)?.waiting.remove(&request.index);
        Some(request)
    }
}

impl Connection {
    #[inline]
    fn resolve(&mut self, Target { metadata, slot, key, offset }: Target<'_>) -> Result<Buffer> {
        if let Some(packed) = key.filter(|_| usize::from(slot) < MAX_SLABS) {
            let key = self.endpoint()?.unpack_key(packed);
            self.keys.insert(slot, key.map_err(Error::from));
        }
        let key = match self.keys.get(&slot) {
            Some(key) => key.clone()?,
            None => return Err(Error::protocol(format!("slab {slot} has no key"))),
        };
        metadata.check()?;
        // Check the range and the access now, since a failed put would use up the offer.
        let (length, size) = (metadata.length, key.len() as u64);
        if size.checked_sub(offset).is_none_or(|room| room < length as u64) {
            return Err(ucp::Error::OutOfRange { offset, length, size }.into());
        }
        if !key.access().contains(Access::WRITE) {
            return Err(ucp::Error::AccessDenied.into());
        }
        Ok(Buffer::Granted { metadata, key, offset })
    }
}
