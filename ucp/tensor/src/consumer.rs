//! The consumer's side of the protocol: requests, their buffers, and the cache of metadata.
#![forbid(unsafe_code)]

use std::hash::BuildHasher;
use std::rc::Rc;

use foldhash::fast::RandomState;
use foldhash::quality::FixedState;
use hashlink::LruCache;

use crate::link::Link;
use crate::metadata::Metadata;
use crate::pool::Loan;
use crate::state::State;
use crate::ticket::{Confirmation, Ticket};
use crate::wire::{Index, Message, Reason, Target};
use crate::{Error, MAX_REQUESTS, Peer, Pool, Result, Tensor};

/// The last metadata for each name of each peer. An entry is only a guess, which the producer
/// checks, so a hash serves as its key.
pub(crate) type Cache = LruCache<u64, Metadata, RandomState>;

/// A request with no final answer. If its ticket has ended, it has been cancelled.
pub(crate) struct Fetch {
    pub ticket: Rc<Ticket<Tensor>>,
    step: u64,
    cache_key: u64,
    buffer: Option<(Metadata, Loan)>,
    checksum: Option<u32>,
    /// After the buffer, so that an abort is confirmed only once that is free.
    aborts: Vec<Rc<Confirmation>>,
}

/// What the program does.
impl State {
    pub(crate) fn request(
        &mut self,
        peer: &Peer,
        (step, name): (u64, &str),
        ticket: &Rc<Ticket<Tensor>>,
    ) -> Result<Index> {
        self.admit(step, name)?;
        let link = self.links.get_mut(&peer.id()).ok_or_else(|| peer.absence())?;
        let index = link.new_index()?;
        let cache_key = FixedState::default().hash_one((peer.id(), name));
        // The guess may be too large by now, so a full pool is not yet an error.
        let guess = self.cache.get(&cache_key);
        let buffer = guess.and_then(|it| Some((it.clone(), link.borrow(&self.pool, it).ok()?)));
        let target = buffer.as_ref().map(|buffer| link.target(buffer));
        let wants_checksum = self.wants_checksums;
        link.send(&Message::Request { index, step, name, wants_checksum, target });

        let ticket = Rc::clone(ticket);
        let fetch = Fetch { ticket, step, cache_key, buffer, checksum: None, aborts: Vec::new() };
        link.fetches.insert(index, fetch);
        self.counters.requests += 1;
        Ok(index)
    }

    /// The buffer stays on loan until the final answer. Says whether the peer was told.
    pub(crate) fn cancel_request(&mut self, peer: u64, index: Index) -> bool {
        self.links.get_mut(&peer).map(|link| link.send(&Message::Cancel { index })).is_some()
    }

    pub(crate) fn abort_requests(&mut self, step: u64, confirmation: &Rc<Confirmation>) {
        for link in self.links.values_mut() {
            let mut cancelled = Vec::new();
            for (&index, fetch) in link.fetches.iter_mut().filter(|(_, it)| it.step == step) {
                cancelled.extend((!fetch.ticket.has_ended()).then_some(index));
                fetch.ticket.end(Err(Error::Aborted { step }));
                fetch.aborts.push(Rc::clone(confirmation));
            }
            cancelled.into_iter().for_each(|index| link.send(&Message::Cancel { index }));
        }
    }
}

/// What the producer says.
impl State {
    pub(crate) fn on_reshape(&mut self, peer: u64, index: Index, metadata: Metadata) {
        let Some(mut fetch) = self.take_fetch(peer, index) else { return };
        let Some(link) = self.links.get_mut(&peer) else { return };
        fetch.free_buffer();
        if !fetch.ticket.has_ended() {
            self.counters.misses += 1;
            match metadata.check().and_then(|()| link.borrow(&self.pool, &metadata)) {
                Ok(loan) => {
                    self.cache.insert(fetch.cache_key, metadata.clone());
                    let target = link.target(fetch.buffer.insert((metadata, loan)));
                    link.send(&Message::Retry { index, target });
                }
                Err(error) => {
                    link.send(&Message::Cancel { index });
                    fetch.ticket.end(Err(error));
                }
            }
        }
        link.fetches.insert(index, fetch);
    }

    pub(crate) fn on_checksum(&mut self, peer: u64, index: Index, value: u32) {
        match self.links.get_mut(&peer).and_then(|link| link.fetches.get_mut(&index)) {
            Some(fetch) => fetch.checksum = Some(value),
            None => self.counters.strays += 1,
        }
    }

    #[inline]
    pub(crate) fn on_notice(&mut self, peer: u64, index: Index) {
        let Some(mut fetch) = self.take_fetch(peer, index) else { return };
        let Some((metadata, loan)) = fetch.buffer.take() else {
            return fetch.ticket.end(Err(Error::protocol("a notice, though it had no buffer")));
        };
        let lease = loan.redeem();
        let verdict = match fetch.checksum {
            _ if !self.wants_checksums || fetch.ticket.has_ended() => Ok(()),
            Some(expected) => match crc32fast::hash(lease.bytes()) {
                found if found == expected => Ok(()),
                found => Err(Error::WrongChecksum { expected, found }),
            },
            None => Err(Error::protocol("a tensor without its checksum")),
        };
        fetch.ticket.end(verdict.map(|()| Tensor::new(metadata, Some(lease))));
    }

    /// The cache keeps its entry, since the next tensor may well be like the one before this.
    pub(crate) fn on_empty(&mut self, peer: u64, index: Index, metadata: Metadata) {
        let Some(mut fetch) = self.take_fetch(peer, index) else { return };
        fetch.free_buffer();
        fetch.ticket.end(metadata.check().and_then(|()| match metadata.length {
            0 => Ok(Tensor::new(metadata, None)),
            length => Err(Error::protocol(format!("a tensor of {length} bytes without its data"))),
        }));
    }

    pub(crate) fn on_failure(&mut self, peer: u64, index: Index, reason: &Reason<'_>) {
        let Some(mut fetch) = self.take_fetch(peer, index) else { return };
        fetch.free_buffer();
        if !fetch.ticket.has_ended() {
            fetch.ticket.end(Err(reason.to_error(fetch.step)));
        }
    }

    #[inline(always)]
    fn take_fetch(&mut self, peer: u64, index: Index) -> Option<Fetch> {
        let fetch = self.links.get_mut(&peer).and_then(|link| link.fetches.remove(&index));
        self.counters.strays += u64::from(fetch.is_none());
        fetch
    }
}

impl Fetch {
    fn free_buffer(&mut self) {
        drop(self.buffer.take().map(|(_, loan)| loan.redeem()));
    }
}

impl Link {
    /// An index comes again only after four billion others, so a late answer finds nothing.
    fn new_index(&mut self) -> Result<Index> {
        if self.fetches.len() >= MAX_REQUESTS {
            return Err(Error::TooManyRequests);
        }
        loop {
            let index = self.next_index;
            self.next_index = index.wrapping_add(1);
            if !self.fetches.contains_key(&index) {
                return Ok(index);
            }
        }
    }

    fn borrow(&self, pool: &Pool, metadata: &Metadata) -> Result<Loan> {
        let lease = pool.lease(metadata.length)?;
        let lease = lease.ok_or_else(|| Error::protocol("it wants a buffer for no bytes"))?;
        lease.lend(self.endpoint()?)
    }

    /// The caller must send it, since it may hold a key that is not sent again.
    fn target<'a>(&mut self, (metadata, loan): &'a (Metadata, Loan)) -> Target<'a> {
        let (slab, offset) = loan.place();
        let slot = usize::from(slab.slot);
        let key = (self.announced.get(slot) != Some(&slab.serial)).then(|| {
            self.announced.resize(self.announced.len().max(slot + 1), 0);
            self.announced[slot] = slab.serial;
            slab.region.packed_key()
        });
        Target { metadata: metadata.clone(), slot: slab.slot, key, offset: offset as u64 }
    }
}
