//! The variant for memory that the library allocated: the receiver maps the sender's region, and
//! each byte is copied once.
//!
//! ```text
//! RTS, with the region and a control word  ->
//!                                          <-  COPY_REQUEST, if the sender can map the buffer too
//! (copies from the back)                       (copies from the front)
//! COPY_DONE                                ->
//!                                          <-  ATS
//! ```
//!
//! The receiver never needs the sender, except to finish a chunk that the sender has claimed. A
//! receiver whose [`cache`] does not have the region yet sends an RTR, as for any rendezvous.

mod cache;
mod control;
mod draining;

use std::mem;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use ucs::log_debug;
use uct::{Access, Buffer, Mapping};

pub(crate) use self::cache::map_arrivals;
use self::cache::{MappedRegion, MappedRegionCache};
use self::control::{CopyControl, MIN_SHARED};
use self::draining::Draining;
pub(super) use self::draining::drain_if_written;
pub(crate) use self::draining::{abort_shared_copies, await_draining, on_draining_timer};
use super::receive::{self, RndvReceive, Stage, Waiting};
use super::rts::{ControlWord, MappedSource};
use super::{am, send};
use crate::Region;
use crate::engine::connection::{ControlFrame, Step};
use crate::engine::operation::{Data, Operation};
use crate::engine::proto::Work;
use crate::engine::{ConnectionId, Engine, OperationId, frame};
use crate::memory::{SlowPath, warn_once};
use crate::select::MemoryKind;

/// The number of control words. A send whose slot in the operation pool is past them is not mapped.
const CONTROL_WORDS: usize = 8192;

#[derive(Default)]
pub(super) struct WorkerState {
    controls: CopyControlTable,
    cache: MappedRegionCache,
    draining: Vec<Draining>,
}

fn state(engine: &mut Engine) -> &mut WorkerState {
    &mut engine.protocols.rndv.mapped
}

/// The control words of a worker's sends, in a region that its peers map.
#[derive(Default)]
enum CopyControlTable {
    #[default]
    Unused,
    Allocated(Region),
    Unavailable,
}

impl CopyControlTable {
    /// The id of the table's region, and the word for `send`.
    fn word(&self, send: OperationId) -> Option<(u64, &AtomicU64)> {
        let (Self::Allocated(region), index @ ..CONTROL_WORDS) = (self, send.index() as usize)
        else {
            return None;
        };
        // SAFETY: The word is inside the region, which starts on a page.
        Some((region.id(), unsafe {
            AtomicU64::from_ptr(region.as_ptr().cast::<u64>().add(index))
        }))
    }

    fn control(&self, send: OperationId) -> Option<CopyControl<'_>> {
        self.word(send).map(|(_, word)| CopyControl::new(word, send.to_bits()))
    }
}

// The sender's side.

/// Classifies the memory of a send. Data that is too short to be mapped counts as `Host`.
pub(crate) fn memory_kind(engine: &mut Engine, id: ConnectionId, op: OperationId) -> MemoryKind {
    let (data, config) = (&engine.operations[op].data, engine.connections[id].config());
    let is_long = data.len() >= config.mapped_from;
    if data.place().is_some() {
        if config.is_same_host
            && let Err(reason) = engine.context.0.settings.check_cuda_ipc()
        {
            warn_once(SlowPath::Export, &reason);
        }
        MemoryKind::Gpu
    } else if is_long && locate(engine, id, op).is_some() {
        MemoryKind::Mappable
    } else {
        MemoryKind::Host
    }
}

/// Where the peer will find the data of a send and its control word, if it can map both.
fn locate(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Option<MappedSource> {
    let memory = engine.operations[op].data.contiguous()?;
    let region = mappable_region(engine, id, memory, Access::READ)?;
    Some(MappedSource {
        address: memory.pointer.addr() as u64,
        region,
        control: locate_control(engine, op)?,
    })
}

fn locate_control(engine: &mut Engine, op: OperationId) -> Option<ControlWord> {
    if let CopyControlTable::Unused = state(engine).controls {
        let table = Region::allocate(&engine.context, 8 * CONTROL_WORDS, Access::all(), None);
        let table = table.inspect_err(|error| log_debug!("no message will be mapped: {error}"));
        state(engine).controls =
            table.map_or(CopyControlTable::Unavailable, CopyControlTable::Allocated);
    }
    let (region, word) = state(engine).controls.word(op)?;
    Some(ControlWord { region, address: word.as_ptr().addr() as u64 })
}

/// Resets the control word of a send, and returns the source to put in its RTS.
pub(super) fn offer(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
) -> Option<MappedSource> {
    offer_control(engine, op).and_then(|_| locate(engine, id, op))
}

/// Resets the control word of a send, and returns its place.
pub(super) fn offer_control(engine: &mut Engine, op: OperationId) -> Option<ControlWord> {
    let control = locate_control(engine, op)?;
    CopyControl::reset(state(engine).controls.word(op)?.1, op);
    Some(control)
}

/// Takes back a send that has a control word and that no receive has claimed, and says whether it did.
pub(super) fn withdraw(engine: &mut Engine, op: OperationId) -> bool {
    state(engine).controls.control(op).is_some_and(CopyControl::withdraw)
}

/// Tells the receiver, if it is copying, that the send's buffer no longer holds the message.
pub(super) fn revoke(engine: &mut Engine, op: OperationId) {
    state(engine).controls.control(op).into_iter().for_each(CopyControl::revoke);
}

/// The id of the region that contains `memory`, if the peer can map it with `access`.
fn mappable_region(
    engine: &mut Engine,
    id: ConnectionId,
    memory: Buffer,
    access: Access,
) -> Option<u64> {
    let interface = engine.connections[id].message_interface();
    let storage = engine.regions.containing(&engine.context.0.regions, memory)?;
    let is_allowed =
        storage.mapping.locate(memory.pointer.addr() as u64, memory.length, access).is_ok();
    (is_allowed && storage.shared_by == Some(interface)).then_some(storage.id)
}

/// Copies the sender's share of `send` to `address` in the receiver's `region`, if that is mapped.
pub(crate) fn on_copy_request(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    [region, address]: [u64; 2],
) {
    let (Some(region), Some(op)) =
        (cache::find(engine, id, region), send::find_unmatched(engine, id, send))
    else {
        return;
    };
    let source = engine.operations[op].data.contiguous();
    if let Some((control, source)) = state(engine).controls.control(op).zip(source)
        // SAFETY: The send's buffer is readable until the send ends.
        && unsafe { copy_from_back(control, source, region.mapping(), address) }
    {
        engine.send_control(id, ControlFrame::new(frame::COPY_DONE, send, [0; 2]));
        // Send `COPY_DONE` now, since the next event of this progress may be another long copy.
        engine.dispatch(id);
    }
}

/// Claims and copies chunks of `source` until none is left. Returns whether it copied any.
///
/// # Safety
/// `source` must be readable.
unsafe fn copy_from_back(
    control: CopyControl<'_>,
    source: Buffer,
    destination: &Mapping,
    address: u64,
) -> bool {
    let Ok(start) = destination.locate(address, source.length, Access::WRITE) else { return false };
    let mut has_copied = false;
    while let Some(chunk) = control.claim_back(source.length) {
        // SAFETY: The chunk is inside both the source and the destination.
        unsafe { uct::copy(source.pointer.add(chunk.start), start.add(chunk.start), chunk.len()) };
        has_copied = true;
    }
    if has_copied {
        control.end_copying();
    }
    has_copied
}

// The receiver's side.

pub(super) struct MappedCopy {
    send: u64,
    source: MappedRegion,
    address: u64,
    control_region: MappedRegion,
    /// The control word, inside `control_region`.
    word: *mut u64,
    /// Whether the sender has been asked to copy a share.
    is_shared: bool,
    /// Whether this side has copied its share, and waits for `COPY_DONE`.
    awaits_sender: bool,
}

impl MappedCopy {
    fn of(operation: &Operation) -> Option<&Self> {
        match &operation.work {
            Work::RndvReceive(RndvReceive { stage: Stage::Mapped(copy), .. }) => Some(copy),
            _ => None,
        }
    }

    fn control(&self) -> CopyControl<'_> {
        // SAFETY: The word was found to be aligned and inside a region that this keeps mapped.
        CopyControl::new(unsafe { AtomicU64::from_ptr(self.word) }, self.send)
    }

    /// Copies `range` of the message, unless the sender has released its region.
    fn copy(&self, range: Range<usize>, data: &Data) {
        let mut offset = range.start;
        while let Some(part @ Buffer { length: 1.., .. }) = data.segment(offset, range.end - offset)
        {
            let address = self.address.wrapping_add(offset as u64);
            // SAFETY: The receive's buffer is writable until the receive ends.
            let _ = unsafe { self.source.mapping().get(part, address) };
            offset += part.length;
        }
    }

    /// Whether the copy is valid: the sender has neither revoked the send nor released a region.
    fn is_intact(&self) -> bool {
        self.control().is_valid()
            && [&self.source, &self.control_region].iter().all(|it| it.mapping().is_live())
    }
}

/// Claims the peer's `send`, unless that has been withdrawn or its control word is not mapped yet.
/// Returns the word, with the region that keeps it mapped.
pub(super) fn claim(
    engine: &mut Engine,
    id: ConnectionId,
    send: u64,
    control: ControlWord,
) -> Option<(MappedRegion, *mut u64)> {
    let region = cache::find(engine, id, control.region)?;
    let word = region.mapping().locate(control.address, 8, Access::all()).ok()?.cast::<u64>();
    // SAFETY: The word is aligned, and inside a region that is mapped.
    let is_claimed = word.is_aligned()
        && CopyControl::new(unsafe { AtomicU64::from_ptr(word) }, send).mark_matched();
    is_claimed.then_some((region, word))
}

/// Starts to copy the data of the peer's `send` if its regions are mapped, and else sends an RTR.
pub(super) fn start(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    send: u64,
    source: MappedSource,
) {
    let Operation { data, summary, .. } = &engine.operations[op];
    let (length, address) = (summary.length, source.address);
    let buffer = data.contiguous().filter(|buffer| (MIN_SHARED..=buffer.length).contains(&length));
    let regions = (data.is_addressable())
        .then(|| [source.region, source.control.region].map(|it| cache::find(engine, id, it)));
    let request = buffer.and_then(|buffer| {
        let region = mappable_region(engine, id, Buffer { length, ..buffer }, Access::WRITE)?;
        Some(ControlFrame::new(frame::COPY_REQUEST, send, [region, buffer.pointer.addr() as u64]))
    });

    if let Some([Some(region), Some(_)]) = regions
        && region.mapping().locate(address, length, Access::READ).is_ok()
        && let Some((control_region, word)) = claim(engine, id, send, source.control)
    {
        let (source, is_shared, awaits_sender) = (region, request.is_some(), false);
        let copy =
            MappedCopy { send, source, address, control_region, word, is_shared, awaits_sender };
        *receive::stage(engine, op) = Stage::Mapped(Box::new(copy));
        engine.enqueue_transfer(id, op);
    } else {
        am::send_rtr(engine, id, op, send);
    }
    // After an RTR, the request only makes the sender map our region for the next message.
    request.into_iter().for_each(|request| engine.send_control(id, request));
}

/// Copies every chunk that the sender has not claimed.
pub(super) fn advance(engine: &mut Engine, id: ConnectionId, op: OperationId) -> Step {
    let Operation { work, data, end, references, .. } = &mut engine.operations[op];
    let Stage::Mapped(copy) = &mut work.rndv_receive().stage else { return Step::Last };
    if copy.is_shared {
        while let Some(chunk) = copy.control().claim_front(*end) {
            copy.copy(chunk, data);
        }
        copy.awaits_sender = copy.control().is_sender_copying();
    } else {
        copy.copy(0..*end, data);
    }
    match copy.awaits_sender {
        true => *references += 1,
        false => finish_copy(engine, id, op),
    }
    Step::Last
}

pub(crate) fn on_copy_done(engine: &mut Engine, id: ConnectionId, send: u64) {
    if let Some(&Waiting::Matched(op)) = super::state(engine, id).waiting.get(&send)
        && engine.operations.get(op).and_then(MappedCopy::of).is_some_and(|it| it.awaits_sender)
    {
        finish_copy(engine, id, op);
        engine.release(op);
    }
}

/// Sends the ATS if the copy is intact, and otherwise an RTR, so that the sender decides.
fn finish_copy(engine: &mut Engine, id: ConnectionId, op: OperationId) {
    let Stage::Mapped(copy) = mem::replace(receive::stage(engine, op), Stage::Acknowledging) else {
        return;
    };
    if copy.is_intact() {
        receive::send_ats(engine, id, op, copy.send);
    } else {
        engine.operations[op].references += 1;
        am::send_rtr(engine, id, op, copy.send);
    }
}

pub(super) fn clear(engine: &mut Engine, id: ConnectionId) {
    state(engine).cache.clear(id);
}

/// Whether the peer's `region` is mapped here. A miss requests the region from the peer.
#[cfg(any(test, fuzzing))]
pub(crate) fn is_mapped(engine: &mut Engine, id: ConnectionId, region: u64) -> bool {
    cache::find(engine, id, region).is_some()
}
