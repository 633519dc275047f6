//! The regions of peers that are mapped here because their messages lie in them.
//!
//! Mapping a region takes a descriptor from the peer's service thread. Nobody waits for that: until
//! it has come, messages take another variant.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use ucs::log_debug;
use uct::{Mapping, Parcel, RemoteKey};

use crate::engine::{ConnectionId, Engine};

/// The most regions that one worker maps. The kernel allows a process about 65,000 mappings.
const CAPACITY: usize = 16_384;

/// The most requests for descriptors that one connection has under way. Each answer holds a
/// descriptor until the worker progresses.
const MAX_REQUESTED: usize = 16;

/// A connection, and the id of one of its peer's regions.
type RegionName = (ConnectionId, u64);

fn regions_of(id: ConnectionId) -> RangeInclusive<RegionName> {
    (id, 0)..=(id, u64::MAX)
}

#[derive(Default)]
pub(super) struct MappedRegionCache {
    /// The value is `None` for a region that has been requested, or cannot be mapped.
    known: BTreeMap<RegionName, Option<MappedRegion>>,
    requested: BTreeMap<RegionName, Receiver<ucs::Result<Parcel>>>,
    /// The number of misses since released regions were last unmapped.
    misses: usize,
}

#[derive(Clone)]
pub(crate) struct MappedRegion(Arc<RemoteKey>);

impl MappedRegion {
    pub(super) fn mapping(&self) -> &Mapping {
        self.0.mapping().expect("only keys with a mapping are cached")
    }
}

impl MappedRegionCache {
    pub(super) fn clear(&mut self, id: ConnectionId) {
        self.known.extract_if(regions_of(id), |_, _| true).for_each(drop);
        self.requested.extract_if(regions_of(id), |_, _| true).for_each(drop);
    }

    /// Says whether there is room for one more. The regions that their owners have released are unmapped
    /// here, so rarely that each miss pays for a few.
    fn make_room(&mut self) -> bool {
        self.misses += 1;
        if 4 * self.misses >= self.known.len() {
            let is_full = self.known.len() >= CAPACITY;
            self.known.retain(|name, region| match region {
                Some(region) => region.mapping().is_live(),
                None => !is_full || self.requested.contains_key(name),
            });
            self.misses = 0;
        }
        self.known.len() < CAPACITY
    }
}

/// The peer's `region`, if it is mapped already. Otherwise its descriptor is requested.
pub(super) fn find(engine: &mut Engine, id: ConnectionId, region: u64) -> Option<MappedRegion> {
    if !super::state(engine).cache.requested.is_empty() {
        map_arrivals(engine, id);
    }
    let (cache, connection) = (&mut engine.protocols.rndv.mapped.cache, &engine.connections[id]);
    if let Some(known) = cache.known.get(&(id, region)) {
        return known.clone();
    }
    let lane = connection.lanes.get(connection.message_lane)?;
    let requested = cache.requested.range(regions_of(id)).count();
    if requested < MAX_REQUESTED && cache.make_room() {
        let answer = engine.wireup.as_ref()?.request_key(connection.control, region, lane.remote);
        cache.known.insert((id, region), None);
        cache.requested.insert((id, region), answer);
    }
    None
}

/// Maps the regions whose descriptors have arrived.
#[cold]
pub(crate) fn map_arrivals(engine: &mut Engine, id: ConnectionId) {
    let MappedRegionCache { known, requested, .. } = &mut engine.protocols.rndv.mapped.cache;
    let is_answered = |name: &RegionName, answer: &mut Receiver<ucs::Result<Parcel>>| {
        let parcel = match answer.try_recv() {
            Ok(parcel) => parcel,
            Err(error) => return error != TryRecvError::Empty,
        };
        let domain =
            &engine.context.0.inventory.domains[engine.connections[name.0].message_interface()];
        match parcel.and_then(|parcel| domain.unpack_key(parcel)) {
            Ok(key) if key.mapping().is_some() => {
                _ = known.insert(*name, Some(MappedRegion(Arc::new(key))))
            }
            Ok(_) => {}
            Err(error) => log_debug!("a peer's messages will not be mapped: {error}"),
        }
        true
    };
    requested.extract_if(regions_of(id), is_answered).for_each(drop);
}
