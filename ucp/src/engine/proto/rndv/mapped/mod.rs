//! A rendezvous from memory that the library allocated: the receiver maps it, and each byte is
//! copied once.
//!
//! ```text
//! announcement, with the region and a ticket ->
//!                                            <- HELP, if the receive's buffer can be mapped too
//! copies from the back                          copies from the front
//! HELPED                                     ->
//!                                            <- DONE
//! ```
//!
//! The receiver never needs the sender, except to finish a chunk that it has claimed. One that has
//! no [view](super::views) of the memory yet says `READY`, as for any rendezvous.

use std::mem;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use ucs::log_debug;
use ucs::ptr_map::Key;
use uct::{Access, Buffer, Mapping};

use super::connection::Notice;
use super::dispatch::Step;
use super::operation::{Operation, Work};
use super::rendezvous::Claim;
use super::tags::{Receive, Stage};
use super::ticket::{MIN_SHARED, Ticket};
use super::views::View;
use super::{ConnectionId, Data, Engine, frame};
use crate::Region;

/// A send whose key has a higher index goes another way.
const TICKETS: usize = 8192;

/// A worker's tickets, in memory that its peers map.
#[derive(Default)]
pub(super) enum Board {
    #[default]
    Unused,
    Open(Region),
    Unavailable,
}

impl Board {
    fn word(&self, send: Key) -> Option<&AtomicU64> {
        let (Self::Open(region), index @ ..TICKETS) = (self, send.index() as usize) else {
            return None;
        };
        // SAFETY: The word is inside the region, which starts on a page.
        Some(unsafe { AtomicU64::from_ptr(region.as_ptr().cast::<u64>().add(index)) })
    }

    pub(super) fn ticket(&self, send: Key) -> Option<Ticket<'_>> {
        self.word(send).map(|word| Ticket::new(word, send.to_bits()))
    }
}

/// A receive that copies from the sender's memory.
pub(super) struct Copying {
    send: u64,
    source: View,
    address: u64,
    board: View,
    /// Inside `board`.
    word: *mut u64,
    /// Whether the sender has been asked to help.
    is_shared: bool,
    /// Whether its own part is done.
    is_waiting: bool,
}

impl Copying {
    pub(super) fn ticket(&self) -> Ticket<'_> {
        // SAFETY: The word was found to be aligned and inside the board, which this keeps mapped.
        Ticket::new(unsafe { AtomicU64::from_ptr(self.word) }, self.send)
    }

    /// Copies a part of the message, unless the sender has released its region.
    fn copy(&self, range: Range<usize>, data: &Data) {
        let mut offset = range.start;
        while let Some(part @ Buffer { length: 1.., .. }) = data.run(offset, range.end - offset) {
            let address = self.address.wrapping_add(offset as u64);
            // SAFETY: The receive's buffer is vouched for until it ends.
            let _ = unsafe { self.source.mapping().get(part, address) };
            offset += part.length;
        }
    }

    fn is_intact(&self) -> bool {
        self.ticket().is_valid()
            && [&self.source, &self.board].iter().all(|it| it.mapping().is_live())
    }
}

/// The sender.
impl Engine {
    /// If the peer can map a message's data: its region, and the region and address of its ticket.
    pub(super) fn offer_for_mapping(&mut self, id: ConnectionId, key: Key) -> Option<[u64; 3]> {
        let region = self.mappable_region(id, self.operations[key].data.whole()?, Access::READ)?;
        if let Board::Unused = self.board {
            let board = Region::allocate(&self.context, 8 * TICKETS, Access::all(), None);
            let board = board.inspect_err(|error| log_debug!("no message will be mapped: {error}"));
            self.board = board.map_or(Board::Unavailable, Board::Open);
        }
        let (Board::Open(board), word) = (&self.board, self.board.word(key)?) else { return None };
        Ticket::issue(word, key);
        Some([region, board.id(), word.as_ptr().addr() as u64])
    }

    /// The id of the region around `memory`, if the peer can map it and has that `access`.
    fn mappable_region(&mut self, id: ConnectionId, memory: Buffer, access: Access) -> Option<u64> {
        let port = self.connections[id].config().lanes[0].interface;
        let storage = self.regions.containing(&self.context.0.regions, memory)?;
        let address = memory.pointer.addr() as u64;
        let is_allowed = storage.mapping.locate(address, memory.length, access).is_ok();
        (is_allowed && storage.shared_by == Some(port)).then_some(storage.id)
    }

    pub(super) fn on_help(&mut self, id: ConnectionId, send: u64, [region, address]: [u64; 2]) {
        let (Some(view), Some(key)) = (self.view(id, region), self.announced(id, send)) else {
            return;
        };
        if let Some((ticket, source)) = self.board.ticket(key).zip(self.operations[key].data.whole())
            // SAFETY: The send's buffer is vouched for until it ends.
            && unsafe { help(ticket, source, view.mapping(), address) }
        {
            self.notify_peer(id, Notice::new(frame::HELPED, send, [0; 2]));
            // The next event may keep us as long again.
            self.dispatch(id);
        }
    }
}

/// Copies chunks of `source` to `address` while there are any, and says whether there were.
///
/// # Safety
/// `source` must be readable.
unsafe fn help(ticket: Ticket<'_>, source: Buffer, destination: &Mapping, address: u64) -> bool {
    let Ok(start) = destination.locate(address, source.length, Access::WRITE) else { return false };
    let mut has_helped = false;
    while let Some(chunk) = ticket.claim_back(source.length) {
        // SAFETY: The chunk is inside both.
        unsafe { uct::copy(source.pointer.add(chunk.start), start.add(chunk.start), chunk.len()) };
        has_helped = true;
    }
    if has_helped {
        ticket.rest();
    }
    has_helped
}

/// The receiver.
impl Engine {
    /// Sets about copying `length` bytes from the sender's `address`, or else asks for them.
    pub(super) fn claim_mapped(
        &mut self,
        (id, key): (ConnectionId, Key),
        (send, address, length): (u64, u64, usize),
        [region, board, word]: [u64; 3],
    ) {
        let data = &self.operations[key].data;
        let whole = data.whole().filter(|whole| (MIN_SHARED..=whole.length).contains(&length));
        let views = data.is_addressable().then(|| (self.view(id, region), self.view(id, board)));
        let help = whole.and_then(|whole| {
            let region = self.mappable_region(id, Buffer { length, ..whole }, Access::WRITE)?;
            Some(Notice::new(frame::HELP, send, [region, whole.pointer.addr() as u64]))
        });

        if let Some((Some(source), Some(board))) = views
            && source.mapping().locate(address, length, Access::READ).is_ok()
            && let Ok(word) = board.mapping().locate(word, 8, Access::all()).map(<*mut u8>::cast)
            && <*mut u64>::is_aligned(word)
        {
            let (is_shared, is_waiting) = (help.is_some(), false);
            let copying = Copying { send, source, address, board, word, is_shared, is_waiting };
            *self.stage(key) = Stage::Copying(Box::new(copying));
            self.connections[id].transfers.push_back(key);
            self.schedule(id);
        } else {
            self.say_ready(id, key, send);
        }
        // After `READY`, this only has the sender map our memory for the next time.
        help.into_iter().for_each(|help| self.notify_peer(id, help));
    }

    pub(super) fn step_copy(&mut self, id: ConnectionId, key: Key) -> Step {
        let Operation { work, data, end, holds, .. } = &mut self.operations[key];
        let Work::Receive(Receive { stage: Stage::Copying(copying), .. }) = work else {
            unreachable!("it is copying")
        };
        if copying.is_shared {
            while let Some(chunk) = copying.ticket().claim_front(*end) {
                copying.copy(chunk, data);
            }
            copying.is_waiting = copying.ticket().is_sender_copying();
        } else {
            copying.copy(0..*end, data);
        }
        match copying.is_waiting {
            true => *holds += 1,
            false => self.conclude_copy(id, key),
        }
        Step::Last
    }

    pub(super) fn on_helped(&mut self, id: ConnectionId, send: u64) {
        if let Some(&Claim::Receive(key)) = self.connections[id].claims.get(&send)
            && let Some(copying) = self.operations.get(key).and_then(Operation::copying)
            && copying.is_waiting
        {
            self.conclude_copy(id, key);
            self.release(key);
        }
    }

    /// If the sender has taken its memory back, what was copied may not be the message. Only the
    /// sender can then say what becomes of it.
    fn conclude_copy(&mut self, id: ConnectionId, key: Key) {
        let Stage::Copying(copying) = mem::replace(self.stage(key), Stage::Filled) else { return };
        if copying.is_intact() {
            self.say_done(id, key, copying.send);
        } else {
            self.operations[key].holds += 1;
            self.say_ready(id, key, copying.send);
        }
    }
}

impl Operation {
    pub(super) fn copying(&self) -> Option<&Copying> {
        match &self.work {
            Work::Receive(Receive { stage: Stage::Copying(copying), .. }) => Some(copying),
            _ => None,
        }
    }
}
