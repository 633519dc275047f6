//! The parts of guarded regions that each peer may write or read by message.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use crate::engine::{ConnectionId, Engine};
use crate::{Access, Region, Result};

#[derive(Clone, Copy)]
pub(crate) struct GrantId {
    /// The id of the endpoint to the peer.
    pub endpoint: u64,
    /// The address of the first byte.
    pub start: u64,
    /// A number that tells the grant from a later one for the same bytes.
    serial: u64,
}

#[derive(Default)]
pub(super) struct Grants {
    /// The end, the serial number and the access of each grant, by its endpoint and its start.
    by_start: BTreeMap<(u64, u64), (u64, u64, Access)>,
    count: u64,
}

impl Grants {
    /// The grant that covers a range. Of grants that overlap, only the one that starts nearest below
    /// `address` is tried.
    pub(super) fn find(
        &self,
        endpoint: u64,
        address: u64,
        length: usize,
        need: Access,
    ) -> Option<GrantId> {
        let (&(_, start), &(end, serial, access)) =
            self.by_start.range((endpoint, 0)..=(endpoint, address)).next_back()?;
        (address.saturating_add(length as u64) <= end && access == need).then_some(GrantId {
            endpoint,
            start,
            serial,
        })
    }

    pub(super) fn is_live(&self, grant: GrantId) -> bool {
        self.by_start.get(&(grant.endpoint, grant.start)).is_some_and(|it| it.1 == grant.serial)
    }
}

/// Lets the peer write or read `range`, which the caller has checked to be inside `region`.
pub(crate) fn grant(
    engine: &mut Engine,
    id: ConnectionId,
    region: &Region,
    range: Range<usize>,
    access: Access,
) -> Result<GrantId> {
    if !region.belongs_to(&engine.context) {
        return Err(ucs::error!(InvalidParam, "the region belongs to another context").into());
    }
    let (endpoint, base) = (engine.endpoint_id(id), region.as_ptr().addr() as u64);
    let (grants, start) = (&mut engine.protocols.rma.grants, base + range.start as u64);
    let Entry::Vacant(entry) = grants.by_start.entry((endpoint, start)) else {
        let offset = range.start;
        return Err(ucs::error!(InvalidParam, "the peer has a grant at offset {offset}").into());
    };
    grants.count += 1;
    entry.insert((base + range.end as u64, grants.count, access));
    Ok(GrantId { endpoint, start, serial: grants.count })
}

/// Ends a grant. The rest of an access that has begun under it is refused too.
pub(crate) fn withdraw_grant(engine: &mut Engine, grant: GrantId) {
    engine.protocols.rma.grants.by_start.remove(&(grant.endpoint, grant.start));
}
