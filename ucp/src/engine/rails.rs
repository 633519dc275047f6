//! Sending the data of a rendezvous, striped if the connection has several rails.
//!
//! Each piece goes to the rail that, at its nominal bandwidth, has been given the least to do. One
//! that is slower than it says falls behind, is passed over, and so gets the share that it can take.

#![forbid(unsafe_code)]

use smallvec::SmallVec;
use ucs::ptr_map::Key;

use super::dispatch::{Piece, Step};
use super::{ConnectionId, Engine, frame};

/// The bounds of a stripe: worth a system call, and soon sent.
const MIN_STRIPE: usize = 64 << 10;
const MAX_STRIPE: usize = 512 << 10;
/// A rail with this many unfinished sends is passed over.
const WINDOW: usize = 2;

impl Engine {
    pub(super) fn step_supply(
        &mut self,
        id: ConnectionId,
        key: Key,
        receive: u64,
    ) -> ucs::Result<Step> {
        let connection = &self.connections[id];
        let mut rails: SmallVec<[usize; 4]> = connection.layout().rails[..].into();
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
        let time = bytes as f64 / connection.layout().lanes[rail].profile.bandwidth;
        // Loads are counted from this rail's, and one that was passed over saves up no credit.
        let now = connection.lanes[rail].load;
        connection.lanes.iter_mut().for_each(|lane| lane.load = (lane.load - now).max(0.0));
        connection.lanes[rail].load = time;
    }
}
