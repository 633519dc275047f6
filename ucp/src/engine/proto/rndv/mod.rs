//! Rendezvous: a message is announced, and its data moves once the receiver has a place for it.
//!
//! ```text
//! sent:   announcement ->          read:   announcement, with a key ->
//!                      <- READY                                     <- gets
//!         DATA ...     ->                                           <- DONE
//! ```
//!
//! A receiver that cannot read, or fails to, falls back on `READY`. One that wants no data says
//! `DONE` at once. So does one that finds the data enclosed, as it is for a small synchronous send.

use std::mem;

use smallvec::SmallVec;
use ucs::ptr_map::Key;
use ucs::{Status, log_debug};
use uct::transport::Target;
use uct::{EndpointId, Flags, Parcel};

use super::body::Destination;
use super::connection::Notice;
use super::dispatch::Step;
use super::frame::{self, Violation};
use super::matching::Place;
use super::operation::{Operation, Work};
use super::posting::{Options, Posted, Summary};
use super::tags::{Receive, Stage, copy_whole};
use super::{ConnectionId, Data, Engine};
use crate::select::{Lane, Role};
use crate::{Error, Result};

// In the place of a port: the key is the data itself, or says how to map it, or the data can be
// recalled.
const ENCLOSED: u64 = u32::MAX as u64;
const MAPPED: u64 = ENCLOSED - 1;
const RECALLABLE: u64 = ENCLOSED - 2;

/// What stands in for the data of a message.
pub(crate) struct Announcement<'a> {
    /// The sender's id for the send.
    pub send: u64,
    pub length: usize,
    address: u64,
    /// The sender's port that the key is for.
    port: usize,
    /// Empty if the data cannot be read.
    key: &'a [u8],
}

impl<'a> Announcement<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([send, length, address, port], key) = frame::split(bytes).ok()?;
        Some(Self { send, length: length.try_into().ok()?, address, port: port as usize, key })
    }

    pub(super) fn is_recallable(&self) -> bool {
        self.port as u64 == RECALLABLE
    }

    /// One that was parsed when it arrived.
    pub(crate) fn checked(bytes: &'a [u8]) -> Self {
        Self::parse(bytes).expect("only the length of an announcement can be wrong")
    }
}

type KeyBytes = SmallVec<[u8; 24]>;

/// The way to the data that an announcement gives the receiver, besides asking for it.
pub(super) enum Offer {
    Nothing,
    Recall,
    Reading,
    Mapping([u64; 3]),
}

/// What became of an announcement.
#[derive(Clone, Copy)]
pub(super) enum Claim {
    Unexpected(Place),
    Receive(Key),
}

/// A receive that reads the sender's memory.
pub(super) struct Fetch {
    send: u64,
    address: u64,
    lane: usize,
    key: uct::RemoteKey,
    failure: Option<ucs::Error>,
}

pub(super) fn done(send: u64, failure: Option<Status>) -> Notice {
    Notice::new(frame::DONE, send, [failure.map_or(0, |status| status.code() as u64), 0])
}

/// The sender.
impl Engine {
    /// Puts an announcement in the place of a message's data.
    pub(super) fn announce(&mut self, id: ConnectionId, key: Key, offer: Offer) -> Result<()> {
        let (place, transport_key) = match offer {
            Offer::Nothing => Default::default(),
            Offer::Recall => ([0, RECALLABLE], KeyBytes::new()),
            Offer::Reading => self.offer_for_reading(id, key).unwrap_or_default(),
            Offer::Mapping(numbers) => {
                let address = self.operations[key].data.whole().map_or(0, |it| it.pointer.addr());
                ([address as u64, MAPPED], numbers.map(u64::to_le_bytes).as_flattened().into())
            }
        };
        let operation = &mut self.operations[key];
        let Work::Message(message) = &mut operation.work else { unreachable!("it is a message") };
        let length = operation.data.len();
        message.is_readable = !transport_key.is_empty();
        let (enclosed, port) = if message.is_enclosed { (length, ENCLOSED) } else { (0, place[1]) };
        let numbers = [key.to_bits(), length as u64, place[0], port];
        let size = message.header.len() + 8 * numbers.len() + transport_key.len();
        operation.data.stage(0, enclosed, true)?;
        let mut bytes = self.buffers.take(size + enclosed)?;
        bytes.extend_from_slice(&message.header);
        bytes.extend(numbers.into_iter().flat_map(u64::to_le_bytes).chain(transport_key));
        if enclosed > 0 {
            bytes.resize(size + enclosed, 0);
            operation.data.read(0, &mut bytes[size..]);
        }
        (operation.end, message.id) = (bytes.len(), message.id | frame::RENDEZVOUS);
        self.buffers.give(mem::replace(&mut message.header, bytes));
        Ok(())
    }

    /// The address and the port of a message's data, and the key with which the peer can read it.
    fn offer_for_reading(&mut self, id: ConnectionId, key: Key) -> Option<([u64; 2], KeyBytes)> {
        let config = self.connections[id].config();
        let Lane { interface: port, attributes, .. } = config.lanes[config.lane(Role::BulkRma)?];
        let memory = self.operations[key].data.whole()?;
        let packed = self.lend(key, (port, &attributes), memory)?;
        Some(([memory.pointer.addr() as u64, port as u64], packed.into()))
    }

    /// The announcement has gone.
    pub(super) fn on_announced(&mut self, id: ConnectionId, key: Key) {
        let operation = &mut self.operations[key];
        let Work::Message(message) = mem::replace(&mut operation.work, Work::Join) else { return };
        let needs_sender = !message.is_readable && !message.is_enclosed;
        operation.work = Work::Announced { needs_sender, frame: (message.id, message.word) };
        operation.holds += 1;
        self.connections[id].unmatched += 1;
        self.buffers.give(message.header);
    }

    pub(super) fn on_ready(
        &mut self,
        id: ConnectionId,
        send: u64,
        [receive, length]: [u64; 2],
    ) -> Result<(), Violation> {
        // It may have been withdrawn meanwhile.
        let Some(key) = self.announced(id, send) else { return Ok(()) };
        let operation = &mut self.operations[key];
        if length > operation.data.len() as u64 {
            return Err(Violation("a request for more data than was announced"));
        }
        operation.work = Work::Supply { receive };
        (operation.done, operation.end, operation.flags) = (0, length as usize, Flags::empty());
        let connection = &mut self.connections[id];
        (connection.unmatched, connection.supplies) =
            (connection.unmatched - 1, connection.supplies + 1);
        connection.transfers.push_back(key);
        self.list_for_flush(id);
        self.schedule(id);
        Ok(())
    }

    pub(super) fn on_done(&mut self, id: ConnectionId, send: u64, failure: Option<Status>) {
        let Some(key) = self.announced(id, send) else { return };
        self.operations[key].work = Work::Join;
        self.connections[id].unmatched -= 1;
        match failure {
            None => self.release(key),
            Some(Status::Cancelled) => self.fail(key, Error::Cancelled),
            Some(status) => {
                let why = format!("the receiver refused the message: {status}");
                self.fail(key, ucs::Error::new(status, why).into())
            }
        }
    }

    /// Cancels a send that has been announced. If the receiver can get the data by itself, only the
    /// receiver can say whether it is too late.
    pub(super) fn withdraw(&mut self, id: ConnectionId, key: Key) {
        let is_final =
            matches!(self.operations[key].work, Work::Announced { needs_sender: true, .. });
        self.notify_peer(id, Notice::new(frame::WITHDRAW, key.to_bits(), [is_final.into(), 0]));
        if is_final {
            self.on_done(id, key.to_bits(), Some(Status::Cancelled));
        }
        self.dispatch(id);
    }

    /// The send that the peer names, if it is this connection's and waits to be matched.
    pub(super) fn announced(&self, id: ConnectionId, send: u64) -> Option<Key> {
        Key::from_bits(send).filter(|&key| {
            matches!(self.operations.get(key), Some(Operation { work: Work::Announced { .. }, connection, .. })
                if *connection == Some(id))
        })
    }
}

/// The receiver.
impl Engine {
    pub(super) fn check_announcement<'a>(
        &self,
        id: ConnectionId,
        bytes: &'a [u8],
    ) -> Result<Announcement<'a>, Violation> {
        let announcement =
            Announcement::parse(bytes).ok_or(Violation("a malformed announcement"))?;
        if self.connections[id].claims.contains_key(&announcement.send) {
            return Err(Violation("a send was announced twice"));
        }
        Ok(announcement)
    }

    /// Receives the data of an active message, from inside its handler.
    ///
    /// # Safety
    /// The data must stay writable until the receive ends.
    pub(crate) unsafe fn am_receive(
        &mut self,
        id: ConnectionId,
        (body, is_announced): (&[u8], bool),
        mut data: Data,
        options: Options,
    ) -> Result<Posted> {
        if !is_announced {
            return copy_whole(&mut data, 0, body).map(Posted::Done);
        }
        // If the connection is ending, its remaining frames or its end settle the receive.
        let key = self.add_receive(data, None);
        self.claim(id, key, 0, &Announcement::checked(body));
        self.hand_over_rendezvous(key, options)
    }

    /// Tells the sender of an active message that its data is not wanted.
    pub(crate) fn decline(
        &mut self,
        id: ConnectionId,
        announcement: &[u8],
        failure: Option<Status>,
    ) {
        self.notify_peer(id, done(Announcement::checked(announcement).send, failure));
    }

    /// Sets about getting the announced data for a receive.
    pub(super) fn claim(
        &mut self,
        id: ConnectionId,
        key: Key,
        tag: u64,
        announcement: &Announcement<'_>,
    ) {
        let &Announcement { send, length, .. } = announcement;
        self.bind(key, id);
        self.connections[id].claims.insert(send, Claim::Receive(key));
        let operation = &mut self.operations[key];
        (operation.summary, operation.end) =
            (Summary { word: tag, length }, length.min(operation.data.len()));

        let is_enclosed = announcement.port as u64 == ENCLOSED && announcement.key.len() == length;
        if is_enclosed {
            operation.data.write(0, announcement.key);
        }

        if is_enclosed || operation.end == 0 {
            self.say_done(id, key, send);
            self.release(key);
        } else if announcement.port as u64 == MAPPED
            && let Ok((numbers, _)) = frame::split(announcement.key)
        {
            self.claim_mapped((id, key), (send, announcement.address, length), numbers);
        } else if let Some(fetch) = self.prepare_fetch(id, key, announcement) {
            *self.stage(key) = Stage::Fetching(fetch);
            self.connections[id].transfers.push_back(key);
            self.schedule(id);
        } else {
            self.say_ready(id, key, send);
        }
    }

    fn prepare_fetch(
        &self,
        id: ConnectionId,
        key: Key,
        announcement: &Announcement<'_>,
    ) -> Option<Box<Fetch>> {
        let &Announcement { send, address, port, key: bytes, .. } = announcement;
        let connection = &self.connections[id];
        if bytes.is_empty() || !self.operations[key].data.is_coarse() {
            return None;
        }
        let lane = connection
            .config()
            .lane(Role::BulkRma)
            .filter(|&lane| connection.lanes[lane].remote == port)?;
        let domain = &self.context.0.inventory.domains[connection.lanes[lane].port];
        let key =
            domain.unpack_key(Parcel { bytes: bytes.to_vec(), descriptors: Vec::new() }).ok()?;
        Some(Box::new(Fetch { send, address, lane, key, failure: None }))
    }

    pub(super) fn step_fetch(&mut self, id: ConnectionId, key: Key) -> Step {
        let Stage::Fetching(fetch) = self.stage(key) else { unreachable!("it is a fetch") };
        let index = fetch.lane;
        let Lane { interface: port, attributes, .. } = self.connections[id].config().lanes[index];
        let part = self.next_transfer(key, (port, &attributes), attributes.max_packed);
        let Operation { work, done, .. } = &mut self.operations[key];
        let Work::Receive(Receive { stage: Stage::Fetching(fetch), .. }) = work else {
            unreachable!("it is a fetch")
        };
        let target = Target {
            key: &fetch.key,
            address: fetch.address.wrapping_add(*done as u64),
            flags: Flags::empty(),
        };
        // SAFETY: The key is from this lane's domain, and a hold keeps the buffer.
        match unsafe { self.ports[port].interface.get(EndpointId(id), part, target) } {
            Ok(outcome) => self.account(id, index, key, outcome, part.length),
            Err(error) => {
                fetch.failure = Some(error);
                Step::Last
            }
        }
    }

    /// The last get of a fetch has ended, and with it the receive's last hold.
    #[inline(never)]
    pub(super) fn on_fetched(&mut self, key: Key) {
        let id = self.operations[key].connection.expect("a fetch has a connection");
        let Stage::Fetching(fetch) = mem::replace(self.stage(key), Stage::Filled) else { return };
        let operation = &mut self.operations[key];
        match fetch.failure {
            None => self.say_done(id, key, fetch.send),
            // The sender would crash on the bytes that could not be read.
            Some(error) if error.status() == Status::OutOfRange => {
                operation.set_error(error.into());
                self.connections[id].claims.remove(&fetch.send);
                let refusal = done(fetch.send, Some(Status::InvalidAddress));
                self.notify_peer(id, Notice { holds: Some(key), ..refusal });
            }
            Some(error) => {
                log_debug!("asking for data that could not be read: {error}");
                (operation.done, operation.holds) = (0, 1);
                self.say_ready(id, key, fetch.send);
            }
        }
    }

    pub(super) fn say_ready(&mut self, id: ConnectionId, key: Key, send: u64) {
        *self.stage(key) = Stage::Claimed { send };
        let length = self.operations[key].end as u64;
        self.notify_peer(id, Notice::new(frame::READY, send, [key.to_bits(), length]));
    }

    /// The receive completes only once this has gone: the program may not progress again after it.
    pub(super) fn say_done(&mut self, id: ConnectionId, key: Key, send: u64) {
        self.mark_filled(key);
        self.connections[id].claims.remove(&send);
        self.notify_peer(id, Notice { holds: Some(key), ..done(send, None) });
    }

    /// Where `count` bytes of data for the peer's `receive` go.
    pub(super) fn on_data(
        &mut self,
        id: ConnectionId,
        receive: u64,
        offset: usize,
        count: usize,
    ) -> Result<Destination, Violation> {
        let unasked = Violation("data that was not asked for");
        let Some(key) = Key::from_bits(receive) else { return Err(unasked) };
        let Some(Operation {
            work: Work::Receive(Receive { stage: Stage::Claimed { .. }, .. }),
            connection,
            done,
            end,
            ..
        }) = self.operations.get_mut(key)
        else {
            return Err(unasked);
        };
        if *connection != Some(id) || offset > *end || count > *end - offset {
            return Err(unasked);
        }
        // A receive ends by its count of bytes, so any that came twice would leave a hole.
        let is_new = match self.connections[id].lanes[1..].iter().any(|it| it.carries_messages) {
            true => {
                self.connections[id].stripes.entry(key).or_default().add(offset..offset + count)
            }
            false => offset == *done,
        };
        is_new
            .then_some(Destination::Operation { key, offset })
            .ok_or(Violation("data out of place"))
    }

    pub(super) fn on_withdraw(&mut self, id: ConnectionId, send: u64, is_final: bool) {
        match self.connections[id].claims.get(&send).copied() {
            Some(Claim::Unexpected(place)) => {
                self.connections[id].claims.remove(&send);
                self.take_unexpected(place, |_, _, _| {});
                self.schedule(id);
                if !is_final {
                    self.notify_peer(id, done(send, Some(Status::Cancelled)));
                }
            }
            Some(Claim::Receive(key)) if is_final && self.is_claiming(id, key, send) => {
                self.connections[id].claims.remove(&send);
                self.repost(key);
            }
            Some(Claim::Receive(_)) | None => {}
        }
    }

    /// One whose stripes have begun cannot start again, since a lane may be in the middle of one.
    fn is_claiming(&self, id: ConnectionId, key: Key, send: u64) -> bool {
        self.operations.get(key).is_some_and(|operation| {
            operation.connection == Some(id)
                && !self.connections[id].stripes.contains_key(&key)
                && matches!(operation.work, Work::Receive(Receive { stage: Stage::Claimed { send: claimed } | Stage::Held { send: claimed }, .. }) if claimed == send)
        })
    }
}
