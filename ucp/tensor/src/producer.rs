//! The producer's side of the protocol: offers and requests wait for each other, and meet.
#![forbid(unsafe_code)]

use std::rc::Rc;

use smallvec::SmallVec;
use ucp::{Access, RemoteKey};

use crate::link::Link;
use crate::metadata::Metadata;
use crate::put::{self, Put};
use crate::shelves::MAX_SLABS;
use crate::state::State;
use crate::ticket::Ticket;
use crate::wire::{Index, Message, Reason, Target};
use crate::{Error, MAX_REQUESTS, Result, Tensor};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    step: u64,
    name: SmallVec<[u8; 32]>,
}

pub(crate) struct Offer {
    pub ticket: Rc<Ticket<()>>,
    pub value: Value,
}

pub(crate) enum Value {
    Tensor(Tensor),
    Error { code: u32, text: Box<str> },
}

/// A peer's request.
pub(crate) struct Asker {
    peer: u64,
    index: Index,
    wants_checksum: bool,
    buffer: Buffer,
}

enum Buffer {
    None,
    /// The consumer has been sent metadata, and has yet to answer.
    Awaited,
    Lent {
        metadata: Metadata,
        key: RemoteKey,
        offset: u64,
    },
}

impl Key {
    fn new(step: u64, name: &str) -> Self {
        Self { step, name: SmallVec::from_slice(name.as_bytes()) }
    }
}

/// What the program does.
impl State {
    pub(crate) fn offer(&mut self, step: u64, name: &str, offer: Offer) -> Result<Key> {
        self.admit(step, name)?;
        let key = Key::new(step, name);
        if self.offers.contains_key(&key) {
            return Err(Error::Duplicate { step, name: name.into() });
        }
        match self.take_asker(&key) {
            Some(asker) => self.meet(&key, offer, asker),
            None => drop(self.offers.insert(key.clone(), offer)),
        }
        Ok(key)
    }

    /// Says whether it was still here. The key may be that of a later offer by now.
    pub(crate) fn withdraw_offer<T>(&mut self, key: &Key, ticket: &Rc<T>) -> bool {
        let is_it = |offer: &Offer| std::ptr::addr_eq(&*offer.ticket, &**ticket);
        self.offers.get(key).is_some_and(is_it) && self.offers.remove(key).is_some()
    }

    pub(crate) fn abort_offers(&mut self, step: u64) {
        for (_, offer) in self.offers.extract_if(|key, _| key.step == step) {
            offer.ticket.end(Err(Error::Aborted { step }));
        }
        for (_, Asker { peer, index, .. }) in self.askers.extract_if(|key, _| key.step == step) {
            if let Some(link) = self.links.get_mut(&peer) {
                link.waiting.remove(&index);
                link.fail(index, Reason::Aborted);
            }
        }
    }
}

/// What the consumer says.
impl State {
    #[inline]
    pub(crate) fn on_request(
        &mut self,
        (peer, index): (u64, Index),
        (step, name): (u64, &str),
        wants_checksum: bool,
        target: Option<Target<'_>>,
    ) {
        let admitted = self.admit(step, name);
        let Some(link) = self.links.get_mut(&peer) else { return };
        // First, since the key in it is not sent again.
        let buffer = target.map_or(Ok(Buffer::None), |target| link.resolve(target));
        // The answer cannot say which of the two it is for, so it ends both.
        if let Some(earlier) = link.waiting.remove(&index) {
            self.askers.remove(&earlier);
            return link.refuse(index, format_args!("request index {index} is in use"));
        }
        let buffer = match admitted.and(buffer) {
            Ok(_) if link.waiting.len() >= MAX_REQUESTS => {
                return link.refuse(index, Error::TooManyRequests);
            }
            Ok(buffer) => buffer,
            Err(Error::Aborted { .. }) => return link.fail(index, Reason::Aborted),
            Err(error) => return link.refuse(index, error),
        };
        let key = Key::new(step, name);
        if self.askers.contains_key(&key) {
            return link.fail(index, Reason::Duplicate { name });
        }
        self.look_for_offer(key, Asker { peer, index, wants_checksum, buffer });
    }

    pub(crate) fn on_retry(&mut self, peer: u64, index: Index, target: Target<'_>) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let buffer = link.resolve(target);
        let found = link.waiting.remove(&index).and_then(|key| self.askers.remove_entry(&key));
        match (found, buffer) {
            (Some((key, asker)), Ok(buffer)) => self.look_for_offer(key, Asker { buffer, ..asker }),
            (Some(_), Err(error)) => link.refuse(index, error),
            (None, _) => link.refuse(index, format_args!("request index {index} is unknown")),
        }
    }

    pub(crate) fn on_cancel(&mut self, peer: u64, index: Index) {
        if let Some(link) = self.links.get_mut(&peer)
            && let Some(key) = link.waiting.remove(&index)
        {
            self.askers.remove(&key);
            link.fail(index, Reason::Cancelled);
        }
    }
}

impl State {
    #[inline]
    fn look_for_offer(&mut self, key: Key, asker: Asker) {
        match self.offers.remove(&key) {
            Some(offer) => self.meet(&key, offer, asker),
            None => self.keep_asker(key, asker),
        }
    }

    /// Neither is in a table.
    #[inline]
    fn meet(&mut self, key: &Key, offer: Offer, asker: Asker) {
        let Asker { peer, index, wants_checksum, .. } = asker;
        let link = self.links.get_mut(&peer).expect("a peer's requests go with its link");
        match (offer.value, &asker.buffer) {
            (Value::Error { code, text }, _) => {
                let reason = Reason::Offered { code, text: &text };
                put::send_instead(link, &Message::Failure { index, reason }, offer.ticket);
            }
            (Value::Tensor(tensor), _) if tensor.metadata.length == 0 => {
                let message = Message::Empty { index, metadata: tensor.metadata };
                put::send_instead(link, &message, offer.ticket);
            }
            (Value::Tensor(tensor), Buffer::Lent { metadata, key, offset })
                if *metadata == tensor.metadata =>
            {
                if wants_checksum {
                    link.send(&Message::Checksum { index, value: crc32fast::hash(tensor.bytes()) });
                }
                self.counters.puts += 1;
                let (state, ticket) = (self.this.clone(), offer.ticket);
                Put { state, peer, index, tensor, ticket }.start(link, key, *offset);
            }
            (Value::Tensor(tensor), buffer) => {
                if !matches!(buffer, Buffer::Awaited) {
                    link.send(&Message::Reshape { index, metadata: tensor.metadata.clone() });
                }
                self.offers.insert(key.clone(), Offer { value: Value::Tensor(tensor), ..offer });
                self.keep_asker(key.clone(), Asker { buffer: Buffer::Awaited, ..asker });
            }
        }
    }

    fn keep_asker(&mut self, key: Key, asker: Asker) {
        if let Some(link) = self.links.get_mut(&asker.peer) {
            link.waiting.insert(asker.index, key.clone());
            self.askers.insert(key, asker);
        }
    }

    fn take_asker(&mut self, key: &Key) -> Option<Asker> {
        let asker = self.askers.remove(key)?;
        self.links.get_mut(&asker.peer)?.waiting.remove(&asker.index);
        Some(asker)
    }
}

impl Link {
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
        // A put would find these too, but only by spending the offer.
        let (length, size) = (metadata.length, key.len() as u64);
        if size.checked_sub(offset).is_none_or(|room| room < length as u64) {
            return Err(ucp::Error::OutOfRange { offset, length, size }.into());
        }
        if !key.access().contains(Access::WRITE) {
            return Err(ucp::Error::AccessDenied.into());
        }
        Ok(Buffer::Lent { metadata, key, offset })
    }
}
