//! Registering the buffers of operations: for a peer to read, and for devices that reach only
//! registered memory.
//!
//! A buffer inside one of the context's regions has its key already. Any other is registered for
//! one operation, since nothing tells us when the program unmaps it. What is small, or cannot be
//! registered, goes in fragments that the transport copies.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::log_warn;
use uct::{Access, Buffer, Features, Parcel, Registration};

use crate::engine::{ConnectionId, Engine, OperationId};
use crate::memory::Storage;
use crate::select::LaneConfig;

/// What keeps the keys of pending operations valid.
#[derive(Default)]
pub(crate) struct Registrations {
    by_operation: foldhash::HashMap<OperationId, SmallVec<[Registered; 1]>>,
    has_warned: bool,
}

enum Registered {
    /// The buffer lies in this region.
    Region(Arc<Storage>),
    /// The buffer was registered for the operation.
    Own(Registration),
    /// Registering failed, and is not tried again for the later fragments.
    Refused,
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
        let (local_key, most) = match needs_key.then(|| self.local_key(op, interface, segment)) {
            None => (0, attributes.max_transfer),
            Some(Some(local_key)) => (local_key, attributes.max_transfer),
            Some(None) => (0, keyless.max(1)),
        };
        Buffer { local_key, length: segment.length.min(most), ..segment }
    }

    /// The packed key with which the peer can read `memory` through `lane` until the operation ends.
    pub(crate) fn register_for_peer(
        &mut self,
        id: ConnectionId,
        lane: usize,
        op: OperationId,
        memory: Buffer,
    ) -> Option<Vec<u8>> {
        let LaneConfig { interface, attributes, .. } = self.connections[id].config().lanes[lane];
        // Where registering is cheap, a new key is safer than a region's: it ends with the operation.
        let is_costly = attributes.has(Features::NEEDS_LOCAL_KEY);
        let region = is_costly.then(|| self.readable_region(interface, memory)).flatten();
        let (registered, packed) = match region {
            Some((storage, packed)) => (Registered::Region(storage), packed),
            None => {
                let domain = &self.context.0.inventory.domains[interface];
                // SAFETY: The buffer is valid until the operation ends, which drops the registration.
                let own = unsafe { domain.register(memory, Access::READ) };
                let both = own.and_then(|own| Ok((own.pack_key()?, own)));
                let (packed, own) =
                    both.map_err(|error| self.warn_unregistered(interface, &error)).ok()?;
                (Registered::Own(own), packed)
            }
        };
        self.registrations.by_operation.entry(op).or_default().push(registered);
        Some(packed.bytes)
    }

    fn readable_region(
        &mut self,
        interface: usize,
        memory: Buffer,
    ) -> Option<(Arc<Storage>, Parcel)> {
        let storage = self.regions.containing(&self.context.0.regions, memory)?;
        storage.mapping.locate(memory.pointer.addr() as u64, memory.length, Access::READ).ok()?;
        let packed = storage.pack_key(interface).ok()?;
        Some((storage, packed))
    }

    /// The key with which the device of `interface` can use `memory` until the operation ends.
    fn local_key(&mut self, op: OperationId, interface: usize, memory: Buffer) -> Option<u64> {
        let kept = self.registrations.by_operation.entry(op).or_default();
        match kept.last() {
            Some(Registered::Refused) => return None,
            Some(Registered::Own(own)) if covers(own.memory(), memory) => {
                return Some(own.local_key());
            }
            _ => {}
        }
        if let Some(storage) = self.regions.containing(&self.context.0.regions, memory)
            && let Some(local_key) = storage.local_key(interface)
        {
            if !matches!(kept.last(), Some(Registered::Region(it)) if Arc::ptr_eq(it, &storage)) {
                kept.push(Registered::Region(storage));
            }
            return Some(local_key);
        }
        let domain = &self.context.0.inventory.domains[interface];
        // SAFETY: The buffer is valid until the operation ends, which drops the registration.
        match unsafe { domain.register(memory, Access::empty()) } {
            Ok(registration) => {
                let local_key = registration.local_key();
                kept.push(Registered::Own(registration));
                Some(local_key)
            }
            Err(error) => {
                kept.push(Registered::Refused);
                self.warn_unregistered(interface, &error);
                None
            }
        }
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
