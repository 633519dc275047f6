//! Keeping what a connection has sent until it has arrived, so that other lanes can take over.
//!
//! Frames go into the [journal](crate::journal), and a transport's own puts, gets and atomic operations
//! into a list. Both are trimmed at a *mark*: a completion which shows that the peer's side holds all
//! that went before it on its lane. An operation whose buffer would be needed again ends only then.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::Status;
use uct::{Buffer, EndpointId, Envelope, Interface, Outcome};
use uct_cuda::Place;

use super::LaneError;
use crate::Error;
use crate::engine::operation::Operation;
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::journal::{self, FRAME_OVERHEAD, LaneJournal, SharedJournal};
use crate::memory::UnpackedKey;
use crate::select::Paths;
use crate::wireup::Switch;

/// A lane is flushed for a mark once it has carried this much.
const MARK_BYTES: u64 = 16 << 10;
/// A lane takes nothing more while this much is unconfirmed.
const MAX_UNCONFIRMED: u64 = 32 << 20;

/// A connection asks for better lanes once it has moved this much by rendezvous, or in accesses to
/// remote memory. Each of those counts for at least a page.
const BULK_BYTES: usize = 256 << 10;
const PAGE: usize = 4 << 10;

pub(crate) struct Redundancy {
    journal: SharedJournal,
    /// The number of times that the lanes have been replaced.
    pub generation: u32,
    lanes: Vec<Unconfirmed>,
    /// A lane's failure in a send, until that has been acted on.
    fault: Option<LaneError>,
    /// The lanes that wait to take over, oldest first.
    pub switches: VecDeque<Box<Switch>>,
    /// The end of the connection, which waits until the switches have delivered their replays.
    pub loss: Option<Error>,
    /// The longest frame that any later lane will carry.
    pub longest_frame: usize,
    /// Whether there is another path, so that idle lanes are worth probing.
    pub has_spare: bool,
    /// The bytes that are still to move before better lanes are asked for.
    until_bulk: usize,
}

#[derive(Default)]
struct Unconfirmed {
    marks: VecDeque<Mark>,
    /// What has gone since the last mark, and whether an operation waits for any of that.
    unmarked: Vec<Repeatable>,
    has_loans: bool,
    /// The journal's count of frames.
    frames: u64,
    /// The bytes that the lane has had to keep, and how many of those have been confirmed.
    bytes: u64,
    confirmed_bytes: u64,
    atomics: usize,
}

struct Mark {
    /// The count of the lane's completions with which the mark is reached.
    completions: u64,
    frames: u64,
    bytes: u64,
    /// What went between the last mark and this one, the newest first.
    covers: SmallVec<[Repeatable; 1]>,
}

/// Something that a lane has taken, and that may have to be done again.
pub(crate) struct Repeatable {
    /// The operation that must not end until then.
    pub op: Option<OperationId>,
    /// This is `None` for a frame, which the journal has.
    pub access: Option<(Arc<UnpackedKey>, u64, Transfer)>,
}

/// The local end of an access to remote memory.
pub(crate) enum Transfer {
    CopiedPut(SmallVec<[u8; 24]>),
    Put(Buffer, Option<Place>),
    Get(Buffer, Option<Place>),
    Atomic,
}

/// Whether another path might do what has failed with `error`. A bad key or a bad length fails on all.
pub(crate) fn is_path_fault(error: &ucs::Error) -> bool {
    use Status::*;
    !matches!(
        error.status(),
        InvalidAddress | Rejected | InvalidParam | ExceedsLimit | OutOfRange | Unsupported
    )
}

impl Redundancy {
    pub(super) fn new(journal: SharedJournal, paths: &Paths<'_>) -> Self {
        Self {
            journal,
            generation: 0,
            lanes: Vec::new(),
            fault: None,
            switches: VecDeque::new(),
            loss: None,
            longest_frame: paths.longest_frame(),
            has_spare: paths.has_spare(),
            until_bulk: BULK_BYTES,
        }
    }

    /// Starts afresh with `count` lanes, and returns what the earlier ones have left unconfirmed.
    pub(super) fn restart(&mut self, count: usize) -> Vec<Repeatable> {
        let lanes =
            mem::replace(&mut self.lanes, (0..count).map(|_| Unconfirmed::default()).collect());
        self.fault = None;
        let in_order = |Unconfirmed { marks, unmarked, .. }| {
            marks.into_iter().flat_map(|mark| mark.covers.into_iter().rev()).chain(unmarked)
        };
        lanes.into_iter().flat_map(in_order).collect()
    }

    /// Sends a frame of `length` bytes, which `pack` writes.
    pub(super) fn send_packed(
        &mut self,
        (interface, endpoint, lane): (&mut Interface, EndpointId, usize),
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> ucs::Result<Outcome> {
        let send = |LaneJournal { bytes, .. }: &mut LaneJournal| {
            let start = bytes.len();
            bytes.resize(start + length, 0);
            pack(&mut bytes[start..]);
            interface.send_packed(endpoint, envelope, length, |room| {
                room.copy_from_slice(&bytes[start..])
            })
        };
        // SAFETY: Nothing is lent.
        unsafe { self.send(lane, envelope, None, send) }
    }

    /// Sends `header` and then `parts` from where they are. The last part is copied into the journal too,
    /// unless it has a `lender`, which must then gain a reference if the frame goes.
    ///
    /// # Safety
    /// The parts must stay readable until the send completes, and a lender's until that ends.
    pub(super) unsafe fn send_gathered(
        &mut self,
        (interface, endpoint, lane): (&mut Interface, EndpointId, usize),
        envelope: Envelope,
        (header, parts): (&[u8], &[Buffer]),
        lender: Option<OperationId>,
    ) -> ucs::Result<Outcome> {
        let lent = lender.zip(parts.last().copied());
        // SAFETY: The caller keeps the parts readable.
        unsafe {
            self.send(lane, envelope, lent, |LaneJournal { bytes, .. }| {
                bytes.extend_from_slice(header);
                let copied = &parts[..parts.len() - usize::from(lent.is_some())];
                copied.iter().for_each(|&part| journal::append(bytes, part));
                interface.send_gathered(endpoint, envelope, header, parts)
            })
        }
    }

    /// A frame that a broken lane has refused may have gone in part, so it counts as sent.
    ///
    /// # Safety
    /// A lent buffer must stay readable until its operation ends.
    unsafe fn send(
        &mut self,
        lane: usize,
        envelope: Envelope,
        lent: Option<(OperationId, Buffer)>,
        send: impl FnOnce(&mut LaneJournal) -> ucs::Result<Outcome>,
    ) -> ucs::Result<Outcome> {
        let (has_room, mut guard) = (self.has_room(lane), self.journal.lock());
        let Some(journal) = guard.open(self.generation, lane).filter(|_| has_room) else {
            return Ok(Outcome::NoRoom);
        };
        let outcome = match send(journal) {
            Err(error) if is_path_fault(&error) => {
                self.fault = Some(LaneError { lane, error });
                Outcome::Done
            }
            Ok(outcome @ (Outcome::Done | Outcome::Later)) => outcome,
            refusal => {
                journal.roll_back();
                return refusal;
            }
        };
        // SAFETY: The operation waits for a mark until the frame is trimmed, and dropping `self` clears
        // the journal.
        let length = unsafe { journal.commit(envelope, lent.map(|(_, buffer)| buffer)) };
        let unconfirmed = &mut self.lanes[lane];
        unconfirmed.frames = journal.count();
        unconfirmed.bytes += (length + FRAME_OVERHEAD) as u64;
        if let Some((op, _)) = lent {
            unconfirmed.unmarked.push(Repeatable { op: Some(op), access: None });
            unconfirmed.has_loans = true;
        }
        Ok(outcome)
    }

    fn has_room(&self, lane: usize) -> bool {
        let Unconfirmed { bytes, confirmed_bytes, .. } = self.lanes[lane];
        bytes - confirmed_bytes < MAX_UNCONFIRMED && self.fault.is_none()
    }

    /// Whether `lane` may start an access to remote memory now.
    pub(crate) fn admits_access(&mut self, lane: usize, is_atomic: bool) -> bool {
        let mut journal = self.journal.lock();
        let is_open = self.has_room(lane) && journal.open(self.generation, lane).is_some();
        journal.has_atomics |= is_open && is_atomic;
        is_open
    }

    /// Whether an operation waits for the next flush of `lane`.
    pub(crate) fn has_loans(&self, lane: usize) -> bool {
        self.lanes[lane].has_loans
    }

    fn wants_mark(&self, lane: usize) -> bool {
        let Unconfirmed { ref marks, has_loans, bytes, confirmed_bytes, .. } = self.lanes[lane];
        marks.is_empty() && (has_loans || bytes - confirmed_bytes >= MARK_BYTES)
    }

    /// The next operation that waits for no mark beyond the lane's count of `completions`.
    fn take_confirmed(&mut self, lane: usize, completions: u64) -> Option<OperationId> {
        let unconfirmed = &mut self.lanes[lane];
        while let Some(mark) =
            unconfirmed.marks.front_mut().filter(|it| it.completions <= completions)
        {
            // The journal lets go of the buffers before their operations end.
            if mem::replace(&mut unconfirmed.confirmed_bytes, mark.bytes) != mark.bytes {
                self.journal.lock().trim(lane, mark.frames);
            }
            let Some(Repeatable { op, access }) = mark.covers.pop() else {
                unconfirmed.marks.pop_front();
                continue;
            };
            if let Some((.., Transfer::Atomic)) = access {
                unconfirmed.atomics -= 1;
                self.journal.lock().has_atomics = unconfirmed.atomics > 0;
            }
            if op.is_some() {
                return op;
            }
        }
        None
    }
}

/// The service thread may outlive the operations whose buffers the journal borrows.
impl Drop for Redundancy {
    fn drop(&mut self) {
        self.journal.lock().clear();
    }
}

impl Engine {
    /// Keeps an access that `lane` has taken. The completion of one that fetches is a mark.
    pub(crate) fn keep_access(&mut self, id: ConnectionId, lane: usize, work: Repeatable) {
        let Some(redundancy) = &mut self.connections[id].redundancy else { return };
        let unconfirmed = &mut redundancy.lanes[lane];
        let transfer = work.access.as_ref().map(|(.., transfer)| transfer);
        let fetches = matches!(transfer, Some(Transfer::Get(..) | Transfer::Atomic));
        match transfer {
            Some(Transfer::CopiedPut(bytes)) => {
                unconfirmed.bytes += (bytes.len() + FRAME_OVERHEAD) as u64
            }
            Some(Transfer::Atomic) => unconfirmed.atomics += 1,
            _ => {}
        }
        if let Some(op) = work.op {
            self.operations[op].references += 1;
            unconfirmed.has_loans = true;
        }
        unconfirmed.unmarked.push(work);
        if fetches {
            self.set_mark(id, lane);
        }
    }

    /// Flushes a lane, and makes `op` wait for that unless there was no room.
    pub(crate) fn flush_lane(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
    ) -> Result<Outcome, LaneError> {
        let outcome =
            self.interfaces[self.connections[id].lanes[lane].interface].flush(EndpointId(id));
        match outcome.map_err(|error| LaneError { lane, error })? {
            Outcome::NoRoom => return Ok(Outcome::NoRoom),
            Outcome::Later => self.await_completion(id, lane, op),
            Outcome::Done => {}
        }
        self.set_mark(id, lane);
        Ok(Outcome::Done)
    }

    /// Makes the lane's last awaited completion a mark.
    fn set_mark(&mut self, id: ConnectionId, lane: usize) {
        let connection = &mut self.connections[id];
        let Some(redundancy) = &mut connection.redundancy else { return };
        let (unconfirmed, completions) =
            (&mut redundancy.lanes[lane], connection.lanes[lane].in_flight.awaited());
        let covers = unconfirmed.unmarked.drain(..).rev().collect();
        let Unconfirmed { frames, bytes, .. } = *unconfirmed;
        unconfirmed.marks.push_back(Mark { completions, frames, bytes, covers });
        unconfirmed.has_loans = false;
        self.reach_marks(id, lane);
    }

    /// Lets go of all that the lane's completions have confirmed.
    #[inline(never)]
    pub(super) fn reach_marks(&mut self, id: ConnectionId, lane: usize) {
        let completions = self.connections[id].lanes[lane].in_flight.ended();
        let mut was_full = false;
        while let Some(redundancy) = &mut self.connections[id].redundancy {
            was_full |= !redundancy.has_room(lane);
            match redundancy.take_confirmed(lane, completions) {
                Some(op) => self.release(op),
                None if was_full || redundancy.wants_mark(lane) => return self.schedule(id),
                None => return,
            }
        }
    }

    /// Follows a send that no dispatch is part of.
    pub(super) fn on_kept(&mut self, id: ConnectionId, lane: usize) {
        let redundancy = self.connections[id].redundancy.as_deref();
        if redundancy.is_some_and(|it| it.fault.is_some() || it.wants_mark(lane)) {
            self.schedule(id);
        }
    }

    /// Acts on a failed send, and sets the marks that are due. This ends each dispatch.
    #[inline(never)]
    pub(super) fn set_due_marks(&mut self, id: ConnectionId) {
        if let Some(LaneError { lane, error }) =
            self.connections[id].redundancy.as_mut().and_then(|it| it.fault.take())
        {
            return self.on_lane_error(id, lane, &error);
        }
        for lane in 0..self.connections[id].lanes.len() {
            let connection = &self.connections[id];
            if connection.can_send()
                && connection.redundancy.as_ref().is_some_and(|it| it.wants_mark(lane))
            {
                let op = self.add_operation(id, Operation::internal(Work::Join));
                match self.flush_lane(id, lane, op) {
                    Ok(Outcome::NoRoom) => self.schedule(id),
                    Ok(_) => {}
                    Err(LaneError { lane, error }) => self.on_lane_error(id, lane, &error),
                }
                self.release(op);
            }
        }
    }

    /// Counts a rendezvous, or an access to remote memory, of `length` bytes.
    pub(super) fn count_bulk(&mut self, id: ConnectionId, length: usize) {
        let connection = &mut self.connections[id];
        let Some(Redundancy { until_bulk: left @ 1.., .. }) = connection.redundancy.as_deref_mut()
        else {
            return;
        };
        *left = left.saturating_sub(length.max(PAGE));
        if *left == 0 {
            self.wireup.iter().for_each(|wireup| wireup.upgrade_lanes(connection.control));
        }
    }
}
