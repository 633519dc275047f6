//! Sending the data of a rendezvous, striped if the connection has several rails.
//!
//! Each piece goes to the rail that, at its nominal bandwidth, has been given the least to do. One
//! that is slower than it says falls behind, is passed over, and so gets the share that it can take.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;
use ucs::ptr_map::Key;

use super::dispatch::{Piece, Step};
use super::{ConnectionId, Engine, frame};

/// The bounds of a stripe: worth a system call, and soon sent.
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

impl Engine {
    pub(super) fn step_supply(
        &mut self,
        id: ConnectionId,
        key: Key,
        receive: u64,
    ) -> ucs::Result<Step> {
        let connection = &self.connections[id];
        let mut rails: SmallVec<[usize; 4]> = connection.config().rails[..].into();
        if let [lane] = rails[..] {
            return self.supply(id, key, receive, lane, usize::MAX);
        }
        let most = (self.operations[key].end / rails.len()).clamp(MIN_STRIPE, MAX_STRIPE);
        rails.retain(|lane| connection.lanes[*lane].in_flight.len() < WINDOW);
        rails.sort_by(|&a, &b| connection.lanes[a].load.total_cmp(&connection.lanes[b].load));
        for lane in rails {
            let before = self.operations[key].done;
            let step = self.supply(id, key, receive, lane, most)?;
            if step != Step::NoRoom {
                self.load_rail(id, lane, self.operations[key].done - before);
                return Ok(step);
            }
        }
        Ok(Step::NoRoom)
    }

    fn supply(
        &mut self,
        id: ConnectionId,
        key: Key,
        receive: u64,
        lane: usize,
        most: usize,
    ) -> ucs::Result<Step> {
        let (numbers, in_place) =
            (&[self.operations[key].done as u64], self.suits_zero_copy(id, lane, key));
        let piece = Piece { lane, numbers, in_place, most, ..Piece::new(frame::DATA, receive) };
        self.send_piece(id, key, piece)
    }

    fn load_rail(&mut self, id: ConnectionId, rail: usize, bytes: usize) {
        let connection = &mut self.connections[id];
        let time = bytes as f64 / connection.config().lanes[rail].attributes.bandwidth;
        // Loads are counted from this rail's, and one that was passed over saves up no credit.
        let now = connection.lanes[rail].load;
        connection.lanes.iter_mut().for_each(|lane| lane.load = (lane.load - now).max(0.0));
        connection.lanes[rail].load = time;
    }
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
