//! Striping the frames of a rendezvous over a connection's rails.
//!
//! A rail that is slower than it claims falls behind and is passed over, so it gets the share that it
//! can take.
//!
//! A further rail is of the same transport, leads to another host or namespace without a router, and has at
//! least a quarter of the best bandwidth.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use crate::engine::connection::{Fragment, Step, StepResult, stripe_size};
use crate::engine::{ConnectionId, Engine, OperationId, frame};

/// A rail with this many unfinished sends is passed over.
const WINDOW: usize = 2;

/// The parts of a receive that have begun to arrive: the end of each, by its start.
#[derive(Default)]
pub(super) struct Stripes(BTreeMap<usize, usize>);

impl Stripes {
    /// Adds a part, unless it overlaps another, and says whether it did.
    pub(super) fn add(&mut self, part: Range<usize>) -> bool {
        match self.0.range_mut(..part.end).next_back() {
            _ if part.is_empty() => {}
            Some((_, end)) if *end > part.start => return false,
            Some((_, end)) if *end == part.start => *end = part.end,
            _ => _ = self.0.insert(part.start, part.end),
        }
        true
    }
}

/// Sends the next of the bytes of `op` to the peer's `receive`, on the rail whose turn it is.
pub(super) fn send_stripe(
    engine: &mut Engine,
    id: ConnectionId,
    op: OperationId,
    receive: u64,
) -> StepResult {
    let done = engine.operations[op].done;
    let send = |engine: &mut Engine, lane, most| {
        let (numbers, in_place) = (&[done as u64], engine.suits_zero_copy(id, lane, op));
        let data = Fragment::new(lane, frame::RNDV_DATA, receive);
        engine.send_fragment(id, op, Fragment { numbers, in_place, most, ..data })
    };
    let connection = &engine.connections[id];
    if let [lane] = connection.config().rails[..] {
        return send(engine, lane, usize::MAX);
    }
    let mut rails = engine.rails_for(id, op, connection.config().rails.iter().copied());
    let most = stripe_size(engine.operations[op].end, rails.len());
    // A lane that may be replaced also waits for a mark.
    let window = WINDOW + usize::from(connection.redundancy.is_some());
    rails.retain(|lane| connection.lanes[*lane].in_flight.len() < window);
    for lane in rails {
        let step = send(engine, lane, most)?;
        if step != Step::NoRoom {
            engine.connections[id].add_load(lane, engine.operations[op].done - done);
            return Ok(step);
        }
    }
    Ok(Step::NoRoom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_come_in_any_order_but_never_overlap() {
        let mut stripes = Stripes::default();
        for part in [20..30, 0..5, 30..40, 10..20, 25..25] {
            assert!(stripes.add(part));
        }
        for part in [0..5, 4..6, 9..11, 22..23, 39..50, 5..50] {
            assert!(!stripes.add(part));
        }
        assert!(stripes.add(5..10));
    }
}
