//! One round of progress: the service thread's events, each interface's events, the bodies that are
//! arriving, the queues, and then the upcalls.
//!
//! The worker drives a round, because the round must stop for each handler and callback:
//!
//! 1. [`begin`] polls, and says whether there is anything to do.
//! 2. [`next_short_delivery`] handles single-frame messages. After those, [`try_leave`] ends most rounds.
//! 3. [`advance`] takes one step of any other kind.
//! 4. [`dispatch`], [`next_upcall`] and [`leave`] end a round that had such steps.

mod sleep;

use std::hint::cold_path;
use std::mem;
use std::ops::ControlFlow::{self, Break, Continue};

use uct::{EndpointId, Event, Message};

pub(crate) use self::sleep::{arm, event_set, longest_sleep, sleep};
use crate::engine::connection::{EagerStats, SEND_BUDGET, State};
use crate::engine::frame::{self, Violation};
use crate::engine::operation::{Delivery, Upcall};
use crate::engine::proto::{self, am, rma, stream, tag};
use crate::engine::{ConnectionId, Engine};

/// Where a round has got to.
#[derive(Default)]
pub(crate) struct Round {
    /// The position of the next interface in the list of those that are polled.
    next_polled: usize,
    /// The interface whose events are being handled, and the index of the next of those.
    interface: usize,
    next_event: usize,
    next_body: usize,
    /// The number of things that have happened.
    count: usize,
}

/// Whether a round is under way, which means that the caller is a handler or a callback.
#[inline]
pub(crate) fn is_running(engine: &Engine) -> bool {
    engine.is_progressing
}

/// Polls until something turns up, and then begins a round and says so. With nothing to do, this is
/// all that a progress costs.
#[inline(always)]
pub(crate) fn begin(engine: &mut Engine) -> bool {
    if engine.is_progressing {
        return false;
    }
    engine.send_budget = SEND_BUDGET;
    tag::tick(engine);
    let is_busy = (engine.has_wireup_events() || engine.interfaces.must_prune())
        && catch_up(engine)
        || poll_interfaces(engine, 0)
        || has_other_work(engine);
    if is_busy {
        engine.is_progressing = true;
    }
    is_busy
}

/// Begins a round that only runs upcalls, unless one is under way.
pub(crate) fn begin_without_polling(engine: &mut Engine) -> bool {
    !mem::replace(&mut engine.is_progressing, true)
}

/// Handles the service thread's events, and says whether there were any.
#[cold]
fn catch_up(engine: &mut Engine) -> bool {
    (engine.round.count, engine.round.next_polled) = (engine.handle_wireup_events(), 0);
    engine.interfaces.prune();
    engine.round.count > 0
}

/// Polls the interfaces from position `next` on, up to the first that has events.
#[inline(always)]
fn poll_interfaces(engine: &mut Engine, mut next: usize) -> bool {
    while let Some(&interface) = engine.interfaces.polled().get(next) {
        next += 1;
        if let Err(error) = engine.interfaces[interface].progress(&mut engine.events) {
            engine.on_interface_error(interface, &error);
        }
        if !engine.events.is_empty() {
            let round = &mut engine.round;
            (round.interface, round.next_polled, round.next_event) = (interface, next, 0);
            round.count += engine.events.len();
            return true;
        }
    }
    engine.round.next_polled = next;
    false
}

#[inline(always)]
fn has_other_work(engine: &Engine) -> bool {
    engine.protocols.bodies.len() | engine.connections.due() | engine.upcalls.len() != 0
}

/// Handles the next events for as long as they are single-frame eager messages, up to one that has
/// something for the program. This is the receiving fast path, and it bypasses the protocol table.
#[inline(always)]
pub(crate) fn next_short_delivery(engine: &mut Engine) -> Option<Delivery> {
    loop {
        // SAFETY: Until the round ends no lane closes, and the interface is not polled again.
        let (EndpointId(id), message) =
            unsafe { engine.events.get_message(engine.round.next_event) }?;
        if message.remaining > 0 || engine.connections.failed_count() > 0 {
            cold_path();
            return None;
        }
        match message.id {
            frame::TAG => {
                engine.round.next_event += 1;
                engine.count_eager(id, EagerStats::TAGGED, message.payload.len());
                if let Some(delivery) = tag::on_message(engine, id, message.word, message.payload) {
                    return Some(delivery);
                }
            }
            frame::AM => {
                let arrival = am::parse(id, message.word, message.payload, false).ok()?;
                engine.round.next_event += 1;
                engine.count_eager(id, EagerStats::ACTIVE, message.payload.len());
                return Some(Delivery::Message(arrival));
            }
            frame::STREAM => {
                engine.round.next_event += 1;
                engine.count_eager(id, EagerStats::STREAM, message.payload.len());
                if let Some(delivery) = stream::on_whole_frame(engine, id, message.payload) {
                    return Some(delivery);
                }
            }
            _ => return None,
        }
    }
}

/// Ends the round if nothing is left of it, and returns how much has happened.
#[inline(always)]
pub(crate) fn try_leave(engine: &mut Engine) -> Option<usize> {
    // SAFETY: No call of an interface is running, and closing a lane forgets the answer.
    unsafe { engine.events.prepare_answer() };
    let is_drained = engine.round.next_event >= engine.events.len()
        && engine.round.next_polled >= engine.interfaces.polled().len();
    engine.is_progressing = !is_drained || has_other_work(engine) || engine.is_shut_down;
    (!engine.is_progressing).then(|| mem::take(&mut engine.round.count))
}

/// Takes one step that [`next_short_delivery`] does not, or says that everything has been received.
#[inline(always)]
pub(crate) fn advance(engine: &mut Engine) -> ControlFlow<(), Option<Delivery>> {
    // SAFETY: Until the round ends no lane closes, and the interface is not polled again.
    let next = unsafe { engine.events.get_message(engine.round.next_event) };
    if let Some((EndpointId(id), message)) = next
        && matches!(message.id, frame::ATOMIC | frame::REPLY)
        && let Some(delivery) = try_atomic_frame(engine, id, message)
    {
        return Continue(delivery);
    }
    advance_slowly(engine)
}

/// The fast path of an atomic operation, and of the reply to one. With `None` it has done nothing.
#[inline(always)]
fn try_atomic_frame(
    engine: &mut Engine,
    id: ConnectionId,
    message: Message<'_>,
) -> Option<Option<Delivery>> {
    let connection = &engine.connections[id];
    let lane = connection.message_lane;
    if message.remaining > 0
        || !connection.is_open()
        || connection.lanes[lane].interface != engine.round.interface
    {
        return None;
    }
    let delivery = match message.id {
        frame::ATOMIC => rma::try_atomic(engine, id, message).then_some(None)?,
        _ => Some(rma::try_end_fetch(engine, id, message)?),
    };
    engine.connections[id].lanes[lane].received.count(message.payload.len());
    engine.round.next_event += 1;
    Some(delivery)
}

#[inline(never)]
fn advance_slowly(engine: &mut Engine) -> ControlFlow<(), Option<Delivery>> {
    // SAFETY: Until the round ends no lane closes, and the interface is not polled again.
    if let Some((EndpointId(id), event)) = unsafe { engine.events.get(engine.round.next_event) } {
        engine.round.next_event += 1;
        return Continue(on_event(engine, id, event));
    }
    if poll_interfaces(engine, engine.round.next_polled) {
        return Continue(None);
    }
    let Round { mut next_body, mut count, .. } = engine.round;
    let delivery = proto::read_bodies(engine, &mut next_body, &mut count);
    (engine.round.next_body, engine.round.count) = (next_body, count);
    let delivery = delivery.or_else(|| proto::next_replayed(engine));
    delivery.map_or(Break(()), |delivery| Continue(Some(delivery)))
}

fn on_event(engine: &mut Engine, id: ConnectionId, event: Event<'_>) -> Option<Delivery> {
    let connection = &mut engine.connections[id];
    if matches!(connection.state, State::Failed(_)) {
        return None;
    }
    let lane = connection.lanes.iter().position(|lane| lane.interface == engine.round.interface);
    let lane = lane.expect("an event has a lane");
    match event {
        Event::Message(message) => {
            connection.lanes[lane].received.count(message.payload.len() + message.remaining);
            // The protocols rely on the order of all frames but those of a rendezvous's data.
            let is_stripe =
                connection.lanes[lane].carries_messages && message.id == frame::RNDV_DATA;
            let result = match lane == connection.message_lane || is_stripe {
                true => proto::on_frame(engine, id, lane, message),
                false => Err(Violation("a frame on the wrong lane")),
            };
            match result {
                Ok(delivery) => return delivery,
                Err(violation) => engine.on_violation(id, violation),
            }
        }
        Event::Notified(value) => return Some(Delivery::Notice(id, value, None)),
        Event::Completed(count) => engine.on_completed(id, lane, count),
        Event::Silent(second) => engine.on_lane_silent(id, lane, second),
        Event::Failed(error) => engine.on_lane_ended(id, lane, &error),
        _ => {}
    }
    None
}

/// Sends what the round's events have called for, and returns how much has happened in the round.
pub(crate) fn dispatch(engine: &mut Engine) -> usize {
    engine.round.next_body = 0;
    engine.round.count += engine.dispatch_scheduled();
    mem::take(&mut engine.round.count) + engine.connections.failed_count() + engine.upcalls.len()
}

/// The next upcall. No payload is on loan any more, so this is also where failed connections end.
pub(crate) fn next_upcall(engine: &mut Engine) -> Option<Upcall> {
    if engine.connections.failed_count() > 0 {
        engine.purge();
    }
    engine.upcalls.pop_front()
}

pub(crate) fn leave(engine: &mut Engine) {
    engine.is_progressing = false;
    if engine.is_shut_down {
        engine.purge_unless_progressing();
    }
}
