//! The consumer's side of the protocol: requests, their buffers, and the cache of metadata.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::quality::FixedState;
use hashlink::LruCache;

use crate::completion::{Completion, Confirmation};
use crate::connection::Connection;
use crate::late::Wish;
use crate::metadata::Metadata;
use crate::pool::GrantedBuffer;
use crate::state::State;
use crate::tensor::Storage;
use crate::wire::{Index, Message, Reason, Target};
use crate::{Error, MAX_REQUESTS, Peer, Pool, Result, Tensor};

/// The last metadata for each name of each peer. An entry is only a guess, which the producer
/// checks, so a hash serves as its key.
pub(crate) type Cache = LruCache<u64, Metadata, RandomState>;

/// A request with no final answer yet. If its completion has ended, it was cancelled.
pub(crate) struct OpenRequest {
    pub completion: Arc<Completion>,
    wish: Wish,
    cache_key: u64,
    buffer: Option<(Metadata, GrantedBuffer)>,
    checksum: Option<u32>,
    /// This follows `buffer` in drop order, so that an abort completes only once that is freed.
    aborts: Vec<Arc<Confirmation>>,
}

/// Calls from the program.
impl State {
    /// Returns no index if an answer was here already.
    pub(crate) fn request(
        &mut self,
        peer: &Peer,
        name: &str,
        wish: Wish,
        completion: &Arc<Completion>,
    ) -> Result<Option<Index>> {
        let (step, gpu) = (wish.1.step, wish.2);
        self.check_key(step, name)?;
        if let Some(answer) = self.late.take(&wish) {
            completion.answer(answer);
            return Ok(None);
        }
        let connection = self.peers.get_mut(&peer.id()).ok_or_else(|| peer.not_connected())?;
        let index = connection.new_index()?;
        let cache_key = FixedState::default().hash_one((peer.id(), name));
        // The guess may be too large by now, so a full pool is not yet an error.
        let guess = self.cache.get(&cache_key);
        let buffer = guess
            .and_then(|it| Some((it.clone(), connection.grant_buffer(&self.pool, it, gpu).ok()?)));
        let target = buffer.as_ref().map(|buffer| connection.target(buffer));
        let wants_checksum = self.wants_checksums;
        connection.send(&Message::Request { index, step, name, wants_checksum, target });

        connection.has_cancelled &= !connection.requests.is_empty();
        if connection.has_cancelled {
            connection.retries.insert(wish.clone(), index);
        }
        let completion = Arc::clone(completion);
        let request =
            OpenRequest { completion, wish, cache_key, buffer, checksum: None, aborts: Vec::new() };
        connection.requests.insert(index, request);
        self.counters.requests += 1;
        Ok(Some(index))
    }

    /// Cancels a request, and says whether the peer was told. The buffer stays granted until the
    /// final answer.
    pub(crate) fn cancel_request(&mut self, peer: u64, index: Index) -> bool {
        let Some(connection) = self.peers.get_mut(&peer) else { return false };
        connection.has_cancelled = true;
        connection.send(&Message::Cancel { index });
        true
    }

    pub(crate) fn abort_requests(&mut self, step: u64, confirmation: &Arc<Confirmation>) {
        for connection in self.peers.values_mut() {
            let mut cancelled = Vec::new();
            for (&index, request) in
                connection.requests.iter_mut().filter(|(_, it)| it.wish.1.step == step)
            {
                cancelled.extend((!request.completion.has_ended()).then_some(index));
                request.completion.end(Err(Error::Aborted { step }));
                request.aborts.push(Arc::clone(confirmation));
            }
            cancelled.into_iter().for_each(|index| connection.send(&Message::Cancel { index }));
        }
    }
}

/// Messages from the producer.
impl State {
    pub(crate) fn on_reshape(&mut self, peer: u64, index: Index, metadata: Metadata) {
        let Some(mut request) = self.take_request(peer, index) else { return };
        let Some(connection) = self.peers.get_mut(&peer) else { return };
        request.free_buffer();
        if !request.completion.has_ended() {
            self.counters.misses += 1;
            let grant = || connection.grant_buffer(&self.pool, &metadata, request.wish.2);
            let grant_after_clearing = |_| {
                self.late.clear();
                grant()
            };
            match metadata.check().and_then(|()| grant().or_else(grant_after_clearing)) {
                Ok(granted) => {
                    self.cache.insert(request.cache_key, metadata.clone());
                    let target = connection.target(request.buffer.insert((metadata, granted)));
                    connection.send(&Message::Retry { index, target });
                }
                Err(error) => {
                    connection.send(&Message::Cancel { index });
                    request.completion.end(Err(error));
                }
            }
        }
        connection.requests.insert(index, request);
    }

    pub(crate) fn on_checksum(&mut self, peer: u64, index: Index, value: u32) {
        match self.peers.get_mut(&peer).and_then(|it| it.requests.get_mut(&index)) {
            Some(request) => request.checksum = Some(value),
            None => self.counters.strays += 1,
        }
    }

    #[inline]
    pub(crate) fn on_notice(&mut self, peer: u64, index: Index, length: Option<usize>) {
        let Some(mut request) = self.take_request(peer, index) else { return };
        let Some((metadata, granted)) = request.buffer.take() else {
            return request
                .completion
                .end(Err(Error::protocol("a notice, though it had no buffer")));
        };
        let (buffer, whole) = (granted.revoke(), metadata.length);
        if let Some(length) = length.filter(|&length| length != whole) {
            let error =
                Error::protocol(format!("a put of {length} bytes, for a tensor of {whole}"));
            return request.completion.end(Err(error));
        }
        let tensor = buffer.into_storage().map(|storage| Tensor::new(metadata, storage));
        let answer = tensor.and_then(|tensor| match request.checksum {
            _ if !self.wants_checksums => Ok(tensor),
            Some(expected) => match tensor.checksum()? {
                found if found == expected => Ok(tensor),
                found => Err(Error::WrongChecksum { expected, found }),
            },
            None => Err(Error::protocol("a tensor without its checksum")),
        });
        self.deliver(request, answer);
    }

    /// The cache keeps its entry, since the next tensor may well have the earlier shape again.
    pub(crate) fn on_empty(&mut self, peer: u64, index: Index, metadata: Metadata) {
        let Some(mut request) = self.take_request(peer, index) else { return };
        request.free_buffer();
        let answer = metadata.check().and_then(|()| match metadata.length {
            0 => Ok(Tensor::new(metadata, Storage::Empty)),
            length => Err(Error::protocol(format!("a tensor of {length} bytes without its data"))),
        });
        self.deliver(request, answer);
    }

    pub(crate) fn on_failure(&mut self, peer: u64, index: Index, reason: &Reason<'_>) {
        let Some(mut request) = self.take_request(peer, index) else { return };
        request.free_buffer();
        let error = reason.to_error(request.wish.1.step);
        match reason {
            Reason::Offered { .. } => self.deliver(request, Err(error)),
            _ => request.completion.end(Err(error)),
        }
    }

    /// Gives an offer's answer to its request or, if that has ended, to a retry, now or later.
    #[inline]
    fn deliver(&mut self, request: OpenRequest, answer: Result<Tensor>) {
        if !request.completion.has_ended() {
            return request.completion.answer(answer);
        }
        self.take_back(request.wish, answer);
    }

    /// Passes an answer that its request's owner will not see to a retry, now or later.
    pub(crate) fn take_back(&mut self, wish: Wish, answer: Result<Tensor>) {
        let retry = self.peers.get(&wish.0).and_then(|connection| {
            let index = *connection.retries.get(&wish)?;
            let completion = &connection.requests.get(&index)?.completion;
            (!completion.has_ended()).then(|| (index, Arc::clone(completion)))
        });
        match retry {
            Some((index, completion)) => {
                self.cancel_request(wish.0, index);
                completion.answer(answer);
            }
            None if self.is_aborted(wish.1.step) => {}
            None => self.late.keep(wish, answer),
        }
    }

    #[inline(always)]
    fn take_request(&mut self, peer: u64, index: Index) -> Option<OpenRequest> {
        let request = self.peers.get_mut(&peer).and_then(|connection| {
            let request = connection.requests.remove(&index)?;
            if !connection.retries.is_empty()
                && connection.retries.get(&request.wish) == Some(&index)
            {
                connection.retries.remove(&request.wish);
            }
            Some(request)
        });
        self.counters.strays += u64::from(request.is_none());
        request
    }
}

impl OpenRequest {
    fn free_buffer(&mut self) {
        drop(self.buffer.take().map(|(_, granted)| granted.revoke()));
    }
}

impl Connection {
    /// Picks an index. Indices repeat only after four billion, so a late answer matches no request.
    fn new_index(&mut self) -> Result<Index> {
        if self.requests.len() >= MAX_REQUESTS {
            return Err(Error::TooManyRequests);
        }
        loop {
            let index = self.next_index;
            self.next_index = index.wrapping_add(1);
            if !self.requests.contains_key(&index) {
                return Ok(index);
            }
        }
    }

    fn grant_buffer(
        &self,
        pool: &Pool,
        metadata: &Metadata,
        gpu: Option<u32>,
    ) -> Result<GrantedBuffer> {
        let buffer = pool.allocate(metadata.length, gpu)?;
        let buffer = buffer.ok_or_else(|| Error::protocol("it wants a buffer for no bytes"))?;
        buffer.grant_to(self.endpoint()?)
    }

    /// Describes a buffer for the peer. This must be sent, since a slab's key is included once.
    fn target<'a>(&mut self, (metadata, granted): &'a (Metadata, GrantedBuffer)) -> Target<'a> {
        let (slab, offset) = granted.place();
        let slot = usize::from(slab.slot);
        let key = (self.sent_keys.get(slot) != Some(&slab.serial)).then(|| {
            self.sent_keys.resize(self.sent_keys.len().max(slot + 1), 0);
            self.sent_keys[slot] = slab.serial;
            slab.memory.region().packed_key()
        });
        Target { metadata: metadata.clone(), slot: slab.slot, key, offset: offset as u64 }
    }
}
