//! Striping the data of a rendezvous over a connection's rails.
//!
//! Each stripe goes to the rail that, at its nominal bandwidth, has been given the least to do. A
//! rail that is slower than it claims falls behind and is passed over, so it gets the share that it
//! can take.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::engine::connection::{Connection, Fragment, Step, StepResult};
use crate::engine::{ConnectionId, Engine, OperationId, frame};

/// A stripe is large enough to be worth a system call, and small enough to be sent soon.
const MIN_STRIPE: usize = 64 << 10;
const MAX_STRIPE: usize = 512 << 10;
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
    let mut rails: SmallVec<[usize; 4]> = connection.config().rails[..].into();
    if let [lane] = rails[..] {
        return send(engine, lane, usize::MAX);
    }
    let most = (engine.operations[op].end / rails.len()).clamp(MIN_STRIPE, MAX_STRIPE);
    rails.retain(|lane| connection.lanes[*lane].in_flight.len() < WINDOW);
    rails.sort_by(|&a, &b| connection.lanes[a].load.total_cmp(&connection.lanes[b].load));
    for lane in rails {
        let step = send(engine, lane, most)?;
        if step != Step::NoRoom {
            add_load(&mut engine.connections[id], lane, engine.operations[op].done - done);
            return Ok(step);
        }
    }
    Ok(Step::NoRoom)
}

fn add_load(connection: &mut Connection, rail: usize, bytes: usize) {
    let time = bytes as f64 / connection.config().lanes[rail].attributes.bandwidth;
    // Loads are counted from this rail's and never fall below zero, so a rail that was passed over
    // is not given a burst later.
    let now = connection.lanes[rail].load;
    connection.lanes.iter_mut().for_each(|lane| lane.load = (lane.load - now).max(0.0));
    connection.lanes[rail].load = time;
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
