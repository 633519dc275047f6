//! The parts of guarded regions that each peer may write by message.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use super::{ConnectionId, Engine};
use crate::{Region, Result};

/// The id of a grant's endpoint, and its first address.
pub(crate) type GrantId = (u64, u64);

/// The end of each grant.
#[derive(Default)]
pub(super) struct Grants(BTreeMap<GrantId, u64>);

impl Grants {
    /// Of grants that overlap, only the one that starts nearest below `address` is tried.
    pub(super) fn cover(&self, connection: u64, address: u64, length: usize) -> bool {
        let nearest = self.0.range((connection, 0)..=(connection, address)).next_back();
        nearest.is_some_and(|(_, &end)| address.saturating_add(length as u64) <= end)
    }
}

impl Engine {
    /// The caller has checked that `range` is inside `region`.
    pub(crate) fn grant(
        &mut self,
        id: ConnectionId,
        region: &Region,
        range: Range<usize>,
    ) -> Result<GrantId> {
        if !region.belongs_to(&self.context) {
            return Err(ucs::error!(InvalidParam, "the region belongs to another context").into());
        }
        let base = region.as_ptr().addr() as u64;
        let grant = (self.endpoint_id(id), base + range.start as u64);
        let Entry::Vacant(place) = self.grants.0.entry(grant) else {
            let start = range.start;
            return Err(ucs::error!(InvalidParam, "the peer has a grant at offset {start}").into());
        };
        place.insert(base + range.end as u64);
        Ok(grant)
    }

    /// Also stops a put that has begun to arrive.
    pub(crate) fn withdraw_grant(&mut self, grant @ (serial, start): GrantId) {
        let Some(end) = self.grants.0.remove(&grant) else { return };
        for index in 0..self.reading.len() {
            let (id, lane) = self.reading[index];
            if self.endpoint_id(id) == serial {
                self.cut_put(id, lane, start..end);
            }
        }
    }
}
