//! Registering the buffers of operations: for a peer to read, and for devices that reach only
//! registered memory.
//!
//! A buffer inside one of the context's regions has its key already. Any other is registered for
//! one operation, and the transport may cache that. What is small, or cannot be
//! registered, goes in fragments that the transport copies, after staging if it is on a GPU.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::log_warn;
use uct::{Access, Buffer, Features, Parcel, Registration};
use uct_cuda::{Export, Ticket};

use crate::address::MAX_INTERFACES;
use crate::engine::operation::Data;
use crate::engine::{ConnectionId, Engine, OperationId};
use crate::memory::{SlowPath, Storage, warn_once};
use crate::select::LaneConfig;

/// From this size, a send from a region is not copied.
const MIN_IN_PLACE: usize = 4 << 10;

/// What keeps the keys of pending operations valid.
#[derive(Default)]
pub(crate) struct Registrations {
    by_operation: foldhash::HashMap<OperationId, SmallVec<[Registered; 1]>>,
    has_warned: bool,
}

enum Registered {
    /// The buffer lies in this region.
    Region(Arc<Storage>),
    /// The buffer was registered with this interface's device, for the operation.
    Own(usize, Registration),
    /// The buffer is on a GPU, and a peer on this host may read it.
    Exported(#[expect(dead_code, reason = "dropping it revokes it")] Export),
    /// Registering with this interface's device failed, and is not tried again for the later fragments.
    Refused(usize),
}

impl Registrations {
    #[inline]
    pub(super) fn release(&mut self, op: OperationId) {
        if !self.by_operation.is_empty() {
            self.by_operation.remove(&op);
        }
    }
}

impl Engine {
    /// The next of an operation's bytes, as far as one put or get on `lane` can take them.
    /// `keyless` is the most that the transport will copy if it has no key.
    pub(crate) fn next_transfer(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
        keyless: usize,
    ) -> Buffer {
        let LaneConfig { interface, attributes, .. } = self.connections[id].config().lanes[lane];
        let operation = &self.operations[op];
        let segment = operation.data.segment(operation.done, operation.end - operation.done);
        let segment = segment.expect("only a buffer in memory goes natively");
        let needs_key = attributes.has(Features::NEEDS_LOCAL_KEY) && segment.length > keyless;
        // Each rail registers the whole buffer, so that a cache finds it whichever stripe comes first.
        let whole = operation.data.contiguous().unwrap_or(segment);
        let (local_key, most) = match needs_key.then(|| self.local_key(op, interface, whole)) {
            None => (0, attributes.max_transfer),
            Some(Some(local_key)) => (local_key, attributes.max_transfer),
            Some(None) => (0, keyless.max(1)),
        };
        Buffer { local_key, length: segment.length.min(most), ..segment }
    }

    /// Does what [`Self::next_transfer`] does for data on a GPU, which is staged unless an adapter can
    /// reach it. With `None` the operation must wait for the lane, or has failed.
    #[cold]
    pub(crate) fn next_gpu_transfer(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
        (keyless, is_put): (usize, bool),
    ) -> ucs::Result<Option<Buffer>> {
        let attributes = self.connections[id].config().lanes[lane].attributes;
        let mut most = attributes.max_transfer;
        if attributes.has(Features::NEEDS_LOCAL_KEY) {
            if let Some(whole) = self.gpu_transfer_in_place(id, lane, op, keyless) {
                return Ok(Some(Buffer { length: whole.length.min(most), ..whole }));
            }
            most = keyless.max(1);
        }
        let operation = &mut self.operations[op];
        let (on_loan, done) = (operation.is_on_loan(), operation.done);
        let (most, Data::Gpu(data)) = (most.min(operation.end - done), &mut operation.data) else {
            unreachable!("the data is on a GPU");
        };
        if is_put {
            return data.stage(done, most, on_loan).map(|count| data.staged(done, count));
        }
        match data.room(done, most, on_loan) {
            None if !on_loan => data.settle().map(|()| None),
            room => Ok(room),
        }
    }

    /// The rest of an operation's GPU buffer with a key for the adapter of `lane`, if it can have
    /// one. A buffer of at most `keyless` bytes is worth no registration of its own.
    pub(crate) fn gpu_transfer_in_place(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
        keyless: usize,
    ) -> Option<Buffer> {
        let (interface, operation) =
            (self.connections[id].lanes[lane].interface, &self.operations[op]);
        let (spans, left) = (operation.data.spans(), operation.end - operation.done);
        let (whole, rest) = (spans.contiguous()?, spans.segment(operation.done, left)?);
        let is_small = whole.length <= keyless;
        if is_small && self.regions.containing(&self.context.0.regions, whole).is_none() {
            return None;
        }
        Some(Buffer { local_key: self.local_key(op, interface, whole)?, ..rest })
    }

    /// Lets a peer on this host read an operation's GPU buffer until the operation ends.
    pub(crate) fn export_for_peer(&mut self, op: OperationId) -> Option<(u64, Ticket)> {
        let data = &self.operations[op].data;
        let (place, memory) = data.place().zip(data.spans().contiguous())?;
        let export = Export::new(place, memory, Access::READ);
        let export = export.map_err(|error| warn_once(SlowPath::Export, &error)).ok()?;
        let ticket = export.ticket();
        self.registrations.by_operation.entry(op).or_default().push(Registered::Exported(export));
        Some((memory.pointer.addr() as u64, ticket))
    }

    /// The packed key with which the peer has `access` to `memory` through `lane`, until the operation ends.
    pub(crate) fn register_for_peer(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
        memory: Buffer,
        access: Access,
    ) -> Option<Vec<u8>> {
        let LaneConfig { interface, attributes, .. } = self.connections[id].config().lanes[lane];
        // Where registering is cheap, a new key is safer than a region's: it ends with the operation.
        let is_costly = attributes.has(Features::NEEDS_LOCAL_KEY);
        let region = is_costly.then(|| self.open_region(interface, memory, access)).flatten();
        let (registered, packed) = match region {
            Some((storage, packed)) => (Registered::Region(storage), packed),
            None => {
                let own = self.register(op, interface, memory, access)?;
                let packed =
                    own.pack_key().map_err(|error| self.warn_unregistered(interface, &error));
                (Registered::Own(interface, own), packed.ok()?)
            }
        };
        self.registrations.by_operation.entry(op).or_default().push(registered);
        Some(packed.bytes)
    }

    fn open_region(
        &mut self,
        interface: usize,
        memory: Buffer,
        access: Access,
    ) -> Option<(Arc<Storage>, Parcel)> {
        let storage = self.regions.containing(&self.context.0.regions, memory)?;
        storage.mapping.locate(memory.pointer.addr() as u64, memory.length, access).ok()?;
        let packed = storage.pack_key(interface).ok()?;
        Some((storage, packed))
    }

    /// The key with which the device of `interface` can send the program's buffer, if that is in a
    /// region and large enough.
    #[inline(never)]
    pub(super) fn key_of_region(&mut self, op: OperationId, interface: usize) -> Option<u64> {
        let operation =
            Some(&self.operations[op]).filter(|it| it.is_user && it.end >= MIN_IN_PLACE)?;
        self.regions_key(op, interface, operation.data.contiguous()?)
    }

    fn regions_key(&mut self, op: OperationId, interface: usize, memory: Buffer) -> Option<u64> {
        let storage = self.regions.containing(&self.context.0.regions, memory)?;
        let local_key = storage.local_key(interface)?;
        let kept = self.registrations.by_operation.entry(op).or_default();
        if !matches!(kept.last(), Some(Registered::Region(it)) if Arc::ptr_eq(it, &storage)) {
            kept.push(Registered::Region(storage));
        }
        Some(local_key)
    }

    /// The key with which the device of `interface` can use `memory` until the operation ends.
    fn local_key(&mut self, op: OperationId, interface: usize, memory: Buffer) -> Option<u64> {
        let kept = self.registrations.by_operation.get(&op).into_iter().flatten();
        for registered in kept.rev().take(MAX_INTERFACES) {
            match registered {
                Registered::Refused(it) if *it == interface => return None,
                Registered::Own(it, own) if *it == interface && covers(own.memory(), memory) => {
                    return Some(own.local_key());
                }
                _ => {}
            }
        }
        self.regions_key(op, interface, memory).or_else(|| {
            let own = self.register(op, interface, memory, Access::empty());
            let local_key = own.as_ref().map(Registration::local_key);
            let kept = self.registrations.by_operation.entry(op).or_default();
            kept.push(
                own.map_or(Registered::Refused(interface), |own| Registered::Own(interface, own)),
            );
            local_key
        })
    }

    /// Registers `memory`, which is part of the operation's buffer, or says once why that failed.
    fn register(
        &mut self,
        op: OperationId,
        interface: usize,
        memory: Buffer,
        access: Access,
    ) -> Option<Registration> {
        let domain = &self.context.0.inventory.domains[interface];
        let Some(place) = self.operations[op].data.place() else {
            // SAFETY: The buffer is valid until the operation ends, which drops the registration.
            let own = unsafe { domain.register_cached(memory, access) };
            return own.map_err(|error| self.warn_unregistered(interface, &error)).ok();
        };
        // SAFETY: The buffer is at that place until the operation ends, which drops the registration.
        let (own, resource) = (
            unsafe { place.register(domain, memory, access) },
            &self.context.resources()[interface],
        );
        own.map_err(|error| warn_once(SlowPath::Adapter, &error.context(resource))).ok()
    }

    #[cold]
    fn warn_unregistered(&mut self, interface: usize, error: &ucs::Error) {
        if !mem::replace(&mut self.registrations.has_warned, true) {
            let resource = &self.context.resources()[interface];
            log_warn!("{resource} will copy what it cannot register: {error}");
        }
    }
}

fn covers(outer: Buffer, inner: Buffer) -> bool {
    let offset = inner.pointer.addr().wrapping_sub(outer.pointer.addr());
    outer.length.checked_sub(offset).is_some_and(|room| inner.length <= room)
}
