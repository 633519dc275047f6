//! Flow control: throttling peers whose unexpected messages or unread streams use too much memory.
//!
//! Each connection's share is an equal part of `UCX_MAX_UNEXPECTED`. Once the worker is past that
//! limit, it throttles each peer that is past its share. Such a peer sends only the RTS of a tagged
//! message and keeps the data, so order and matching go on. Its stream pauses, and nothing else
//! waits behind that. The peer pauses altogether only if its RTSs fill half of `UCX_MAX_OVERRUN`, or
//! if the host runs short of memory, or if the program keeps more than its share of the data of its
//! active messages.
//!
//! By default a stream also pauses once a few megabytes of it are unread, whatever the worker's load.
//!
//! No throttle holds back a peer that has gone. The messages of a dialled or accepted connection that
//! has ended, and whose endpoint the program has dropped, are *abandoned*. They are the one thing that
//! a worker past its limit discards.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

use std::mem;
use std::time::Duration;

use ucs::config::Size;
use ucs::log_warn;

use crate::Context;
use crate::engine::connection::{Connection, ControlFrame, Step};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::MemoryGuard;
use crate::engine::{ConnectionId, Engine};
use crate::wireup::WorkerTimer;

/// How often a worker that is short of memory checks again.
const SHORTAGE_PERIOD: Duration = Duration::from_millis(20);
const DEFAULT_LIMIT: usize = 256 << 20;
const STREAM_WINDOW: usize = 4 << 20;
/// What a kept active message takes beside its bytes, roughly.
const KEPT_OVERHEAD: usize = 256;

bitflags::bitflags! {
    /// What a peer is asked to hold back. This is the word of a [`frame::THROTTLE`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Throttle: u8 {
        /// The data of tagged messages, until they are matched.
        const TAGGED_DATA = 1 << 0;
        const STREAM = 1 << 1;
        /// Every new message.
        const ALL = 1 << 2;
    }
}

pub(crate) struct WorkerState {
    /// The memory that the worker holds for unexpected messages and unread streams.
    load: usize,
    /// The part of that which abandoned messages take.
    abandoned: usize,
    limit: usize,
    overrun_limit: usize,
    /// The memory for one unread stream, past which its sender pauses.
    stream_window: usize,
    memory_guard: MemoryGuard,
    throttled: Vec<ConnectionId>,
    has_warned: bool,
    is_low_on_memory: bool,
    /// Whether the warning about a shortage of memory has been logged.
    has_warned_of_memory: bool,
}

#[derive(Default)]
pub(crate) struct ConnectionState {
    /// What the peer has asked this side to hold back.
    received_throttle: Throttle,
    /// What this side has asked the peer to hold back.
    sent_throttle: Throttle,
    /// The memory for the connection's unexpected messages.
    messages: usize,
    /// The memory for the connection's unread stream.
    stream: usize,
    /// The memory for the connection's active messages that handlers have kept.
    kept: usize,
    /// The part of that for messages that have their data.
    kept_data: usize,
    /// The sum of the first three when the peer was first throttled.
    baseline: usize,
}

/// The memory that is counted for a kept active message.
pub(crate) struct Kept {
    sender: ConnectionId,
    serial: u64,
    bytes: usize,
    has_data: bool,
}

impl WorkerState {
    /// C programs count on UCX to buffer small sends without limit, so the C library has none.
    pub(super) fn new(Context(context): &Context) -> Self {
        let default = if context.is_drop_in { usize::MAX } else { DEFAULT_LIMIT };
        let has_window = !context.is_drop_in && context.settings.unexpected_limit.get().is_none();
        Self {
            stream_window: if has_window { STREAM_WINDOW } else { usize::MAX },
            load: 0,
            abandoned: 0,
            limit: context.settings.unexpected_limit.get().map_or(default, |Size(bytes)| bytes),
            overrun_limit: context.settings.overrun_limit.0,
            memory_guard: MemoryGuard::default(),
            throttled: Vec::new(),
            has_warned: false,
            is_low_on_memory: false,
            has_warned_of_memory: false,
        }
    }

    /// Fails if there may be too little memory for the messages that arrive before a pause works.
    fn check_memory(&mut self) -> ucs::Result<()> {
        const STEP: usize = 4 << 20;
        // The room covers 16 send budgets that are under way, and the doubling of every queue.
        self.memory_guard.check(self.load, STEP, 16 * STEP + self.load)
    }

    fn has_room(&self) -> bool {
        self.load <= self.limit / 4 * 3
    }
}

pub(crate) fn load(engine: &Engine) -> usize {
    engine.protocols.flow.load
}

/// The length of the longest eager message that may be kept.
pub(super) fn longest_message(engine: &Engine) -> usize {
    engine.protocols.flow.limit.saturating_add(engine.protocols.flow.overrun_limit)
}

pub(super) fn charge_message(engine: &mut Engine, id: ConnectionId, bytes: usize) {
    engine.connections[id].protocols.flow.messages += bytes;
    charge(engine, id, bytes, Throttle::TAGGED_DATA);
}

/// A message that a dropped receive has given back counts towards no peer's share.
pub(super) fn charge_returned(engine: &mut Engine, bytes: usize) {
    engine.protocols.flow.load += bytes;
}

pub(super) fn charge_returned_stream(engine: &mut Engine, reader: ConnectionId, bytes: usize) {
    engine.connections[reader].protocols.flow.stream += bytes;
    charge_returned(engine, bytes);
}

pub(super) fn charge_kept(
    engine: &mut Engine,
    sender: ConnectionId,
    bytes: usize,
    has_data: bool,
) -> Kept {
    let (connection, bytes) = (&mut engine.connections[sender], bytes + KEPT_OVERHEAD);
    connection.protocols.flow.kept += bytes;
    connection.protocols.flow.kept_data += if has_data { bytes } else { 0 };
    let kept = Kept { sender, serial: connection.serial, bytes, has_data };
    charge(engine, sender, bytes, Throttle::TAGGED_DATA);
    kept
}

pub(super) fn discharge_kept(engine: &mut Engine, kept: &Kept) {
    let &Kept { sender, serial, bytes, has_data } = kept;
    let connection = engine.connections.get_mut(sender).filter(|it| it.serial == serial);
    let sender = connection.map(|it| {
        it.protocols.flow.kept -= bytes;
        it.protocols.flow.kept_data -= if has_data { bytes } else { 0 };
        sender
    });
    discharge(engine, sender, bytes);
}

/// `sender` is `None` if the message has outlived its connection.
pub(super) fn discharge_message(engine: &mut Engine, sender: Option<ConnectionId>, bytes: usize) {
    if let Some(id) = sender {
        let messages = &mut engine.connections[id].protocols.flow.messages;
        *messages = messages.saturating_sub(bytes);
    }
    discharge(engine, sender, bytes);
}

/// Whether the connection's unexpected messages are abandoned once it has been freed.
pub(super) fn can_abandon(engine: &Engine, id: ConnectionId) -> bool {
    engine.connections[id].origin.addresses.is_some() && !engine.context.0.is_drop_in
}

pub(super) fn on_freed(engine: &mut Engine, id: ConnectionId) {
    if can_abandon(engine, id) {
        engine.protocols.flow.abandoned += engine.connections[id].protocols.flow.messages;
    }
}

pub(super) fn discharge_abandoned(engine: &mut Engine, bytes: usize) {
    let abandoned = &mut engine.protocols.flow.abandoned;
    *abandoned = abandoned.saturating_sub(bytes);
}

/// The bytes of abandoned messages to discard now. The newest stay, since the program may yet want those.
#[inline]
pub(super) fn excess_abandoned(engine: &Engine) -> Option<usize> {
    let WorkerState { load, abandoned, limit, .. } = engine.protocols.flow;
    (load > limit && abandoned > limit / 4).then(|| (abandoned - limit / 8).min(load - limit / 2))
}

/// The bytes arrived on `carrier` and are read from `reader`. These differ on a connection to self.
pub(super) fn charge_stream(
    engine: &mut Engine,
    carrier: ConnectionId,
    reader: ConnectionId,
    bytes: usize,
) {
    engine.connections[reader].protocols.flow.stream += bytes;
    charge(engine, carrier, bytes, Throttle::STREAM);
    if engine.connections[reader].protocols.flow.stream > engine.protocols.flow.stream_window {
        review(engine, carrier, Throttle::STREAM);
    }
}

pub(super) fn discharge_stream(engine: &mut Engine, reader: ConnectionId, bytes: usize) {
    engine.connections[reader].protocols.flow.stream -= bytes;
    discharge(engine, Some(reader), bytes);
    // On a worker's connection to itself, the end that is throttled is not the end that reads.
    let connection = &engine.connections[reader];
    if connection.protocols.flow.stream == 0 && connection.peer.worker_id() == engine.stats.id {
        review_all(engine);
    }
}

/// `throttle_for_load` is the throttle that would stop more of this kind of load from `id`.
fn charge(engine: &mut Engine, id: ConnectionId, bytes: usize, throttle_for_load: Throttle) {
    let state = &mut engine.protocols.flow;
    state.load += bytes;
    if !state.is_low_on_memory
        && let Err(error) = state.check_memory()
    {
        on_shortage(engine, &error);
    }
    if !engine.protocols.flow.has_room() || engine.protocols.flow.is_low_on_memory {
        review(engine, id, throttle_for_load);
    }
}

fn discharge(engine: &mut Engine, sender: Option<ConnectionId>, bytes: usize) {
    let state = &mut engine.protocols.flow;
    let had_room = state.has_room();
    state.load -= bytes;
    match sender {
        _ if state.throttled.is_empty() => {}
        _ if state.has_room() && !had_room => review_all(engine),
        Some(id) => review(engine, id, Throttle::empty()),
        None => {}
    }
}

fn review_all(engine: &mut Engine) {
    for id in engine.protocols.flow.throttled.clone() {
        review(engine, id, Throttle::empty());
    }
}

/// Recomputes the peer's throttle and sends any change. `throttle_for_load` is empty unless the load grew.
#[cold]
fn review(engine: &mut Engine, id: ConnectionId, throttle_for_load: Throttle) {
    let reader = engine.near_end(id);
    let stream = reader.map_or(0, |reader| engine.connections[reader].protocols.flow.stream);
    let worker = &engine.protocols.flow;
    let share = worker.limit / engine.connections.len();
    let state = &mut engine.connections[id].protocols.flow;
    let (held, was_paused) =
        (state.messages + state.kept + stream, state.sent_throttle.contains(Throttle::ALL));
    if state.sent_throttle.is_empty() {
        state.baseline = held;
    }
    let overrun = held.saturating_sub(state.baseline);
    if overrun > worker.overrun_limit {
        let violation = Violation("it sent more than UCX_MAX_OVERRUN after a pause");
        return engine.on_violation(id, violation);
    }

    let mut wanted = state.sent_throttle - Throttle::ALL;
    if worker.load > worker.limit && held > share {
        wanted |= throttle_for_load;
    } else if worker.has_room() || held <= share / 2 {
        wanted = Throttle::empty();
    }
    if stream == 0 {
        wanted -= Throttle::STREAM;
    } else if stream > worker.stream_window / 2 && state.sent_throttle.contains(Throttle::STREAM)
        || stream > worker.stream_window && throttle_for_load.contains(Throttle::STREAM)
    {
        wanted |= Throttle::STREAM;
    }
    // An active message's data cannot be held back, since its handler may count on that.
    let keeps_too_much = match was_paused {
        true => !worker.has_room() && state.kept_data > share / 2,
        false => worker.load > worker.limit && state.kept_data > share,
    };
    let is_flooding =
        !wanted.is_empty() && overrun > worker.overrun_limit / if was_paused { 4 } else { 2 };
    let adds_to_shortage =
        worker.is_low_on_memory && held > 0 && (was_paused || !throttle_for_load.is_empty());
    wanted.set(Throttle::ALL, is_flooding || adds_to_shortage || keeps_too_much);
    send_throttle(engine, id, wanted);
}

fn send_throttle(engine: &mut Engine, id: ConnectionId, wanted: Throttle) {
    let (worker, connection) = (&mut engine.protocols.flow, &mut engine.connections[id]);
    if connection.protocols.flow.sent_throttle == wanted || !connection.is_open() {
        return;
    }
    if worker.load > worker.limit && !mem::replace(&mut worker.has_warned, true) {
        log_warn!(
            "messages with no posted receive have reached UCX_MAX_UNEXPECTED={}; {} and others \
             will keep their data until it is received",
            Size(worker.limit),
            connection.peer
        );
    }
    if mem::replace(&mut connection.protocols.flow.sent_throttle, wanted).is_empty() {
        worker.throttled.push(id);
    } else if wanted.is_empty() {
        worker.throttled.retain(|&other| other != id);
    }
    engine.send_control(id, ControlFrame::new(frame::THROTTLE, wanted.bits().into(), [0; 2]));
    // Send the frame now: the program may keep receiving queued messages without a progress.
    if !engine.is_progressing {
        engine.dispatch(id);
    }
}

#[cold]
fn on_shortage(engine: &mut Engine, error: &ucs::Error) {
    engine.protocols.flow.is_low_on_memory = true;
    if !mem::replace(&mut engine.protocols.flow.has_warned_of_memory, true) {
        log_warn!("senders of messages with no posted receive will pause: {error}");
    }
    engine.start_timer(WorkerTimer::Memory, SHORTAGE_PERIOD);
}

pub(super) fn on_memory_timer(engine: &mut Engine) {
    match engine.protocols.flow.check_memory() {
        Err(error) => on_shortage(engine, &error),
        Ok(()) => {
            engine.protocols.flow.is_low_on_memory = false;
            review_all(engine);
        }
    }
}

pub(super) fn clear(engine: &mut Engine, id: ConnectionId) {
    engine.protocols.flow.throttled.retain(|&other| other != id);
}

// The rest is the sender's side.

pub(super) fn on_throttle(engine: &mut Engine, id: ConnectionId, word: u64) {
    let (connection, asked) =
        (&mut engine.connections[id], Throttle::from_bits_truncate(word as u8));
    (connection.protocols.flow.received_throttle, connection.is_throttled) =
        (asked, !asked.is_empty());
    if !asked.contains(Throttle::STREAM) {
        engine.unpark(id);
    }
    engine.schedule(id);
}

pub(crate) fn throttle(connection: &Connection) -> Throttle {
    connection.protocols.flow.received_throttle
}

/// Whether the peer's throttle forbids an eager frame with this id.
pub(super) fn forbids(connection: &Connection, frame: u8) -> bool {
    throttle(connection).intersects(match frame {
        frame::TAG => Throttle::ALL | Throttle::TAGGED_DATA,
        frame::STREAM => Throttle::ALL | Throttle::STREAM,
        _ => Throttle::ALL,
    })
}

/// Returns a step if no new message may start: the peer has paused us, or the send budget is spent.
pub(super) fn hold_back(engine: &Engine, id: ConnectionId) -> Option<Step> {
    match throttle(&engine.connections[id]).contains(Throttle::ALL) {
        true => Some(Step::Blocked),
        false => (engine.send_budget < 0).then_some(Step::NoRoom),
    }
}
