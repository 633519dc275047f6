//! Sharing the parts of a large transfer among a connection's rails.
//!
//! Each part goes to the rail that, at its nominal bandwidth, has been given the least to do.
#![forbid(unsafe_code)]

use smallvec::SmallVec;

use super::Connection;
use crate::engine::{ConnectionId, Engine, OperationId};

/// A stripe is large enough to be worth a system call, and small enough to be sent soon.
pub(crate) const MIN_STRIPE: usize = 64 << 10;
const MAX_STRIPE: usize = 512 << 10;

/// The most bytes in one stripe of a transfer of `length` bytes over this many `rails`.
pub(crate) fn stripe_size(length: usize, rails: usize) -> usize {
    if rails > 1 { length.div_ceil(rails).clamp(MIN_STRIPE, MAX_STRIPE) } else { usize::MAX }
}

impl Connection {
    /// Counts `bytes` that `rail` has taken.
    pub(crate) fn add_load(&mut self, rail: usize, bytes: usize) {
        let time = bytes as f64 / self.config().lanes[rail].attributes.bandwidth;
        // Loads are counted from this rail's and never fall below zero, so a rail that was passed over
        // is not given a burst later.
        let now = self.lanes[rail].load;
        self.lanes.iter_mut().for_each(|lane| lane.load = (lane.load - now).max(0.0));
        self.lanes[rail].load = time;
    }
}

impl Engine {
    /// Those of `lanes` that suit the buffer of `op`, the least loaded first. A GPU's memory takes the
    /// adapters that are nearest to that GPU.
    pub(crate) fn rails_for(
        &self,
        id: ConnectionId,
        op: OperationId,
        lanes: impl Iterator<Item = usize>,
    ) -> SmallVec<[usize; 4]> {
        let (all, mut rails) = (&self.connections[id].lanes, lanes.collect::<SmallVec<[_; 4]>>());
        if let Some(place) = self.operations[op].data.place().filter(|_| rails.len() > 1) {
            let distances = self.context.0.gpu_distances.of(place.gpu, self.context.resources());
            let nearest = rails.iter().map(|&lane| distances[all[lane].interface]).min();
            rails.retain(|lane| Some(distances[all[*lane].interface]) == nearest);
        }
        rails.sort_by(|&a, &b| all[a].load.total_cmp(&all[b].load));
        rails
    }
}
