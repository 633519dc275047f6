//! Registering the buffers of operations: for a peer to read, and for devices that reach only
//! registered memory.
//!
//! A buffer inside one of the context's regions has its key already. Any other is registered for
//! one operation, since nothing tells us when the program unmaps it. What is small, or cannot be
//! registered, goes in pieces that the transport copies.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::log_warn;
use ucs::ptr_map::Key;
use uct::{Access, Buffer, Parcel, Registration};

use super::Engine;
use crate::address::InterfaceAttributes;
use crate::memory::Storage;

/// What keeps the keys of pending operations valid.
#[derive(Default)]
pub(super) struct Pins {
    by_operation: foldhash::HashMap<Key, SmallVec<[Pin; 1]>>,
    has_warned: bool,
}

enum Pin {
    Region(Arc<Storage>),
    Own(Registration),
    /// Registering failed, and is not tried again for the later pieces.
    Refused,
}

impl Pins {
    #[inline]
    pub(super) fn release(&mut self, key: Key) {
        if !self.by_operation.is_empty() {
            self.by_operation.remove(&key);
        }
    }
}

impl Engine {
    /// The next of an operation's bytes, as far as one put or get on `port` can take them.
    /// `keyless` is the most that the transport will copy.
    pub(super) fn next_transfer(
        &mut self,
        key: Key,
        (port, attributes): (usize, &InterfaceAttributes),
        keyless: usize,
    ) -> Buffer {
        let operation = &self.operations[key];
        let run = operation.data.run(operation.done, operation.end - operation.done);
        let run = run.expect("only a buffer in memory goes natively");
        let needs_key = attributes.has(uct::Features::NEEDS_LOCAL_KEY) && run.length > keyless;
        let (local_key, most) = match needs_key.then(|| self.pin(key, port, run)) {
            None => (0, attributes.max_transfer),
            Some(Some(local_key)) => (local_key, attributes.max_transfer),
            Some(None) => (0, keyless.max(1)),
        };
        Buffer { local_key, length: run.length.min(most), ..run }
    }

    /// The key with which a peer can read `memory` through `port` until the operation ends.
    pub(super) fn lend(
        &mut self,
        key: Key,
        (port, attributes): (usize, &InterfaceAttributes),
        memory: Buffer,
    ) -> Option<Vec<u8>> {
        // Where registering is cheap, a key of its own is better: it ends with the operation.
        let is_dear = attributes.has(uct::Features::NEEDS_LOCAL_KEY);
        let (pin, packed) = match is_dear.then(|| self.readable_region(port, memory)).flatten() {
            Some((storage, packed)) => (Pin::Region(storage), packed),
            None => {
                let domain = &self.context.0.inventory.domains[port];
                // SAFETY: The buffer is vouched for until the operation ends, which drops the pin.
                let own = unsafe { domain.register(memory, Access::READ) };
                let both = own.and_then(|own| Ok((own.pack_key()?, own)));
                let (packed, own) =
                    both.map_err(|error| self.warn_unregistered(port, &error)).ok()?;
                (Pin::Own(own), packed)
            }
        };
        self.pins.by_operation.entry(key).or_default().push(pin);
        Some(packed.bytes)
    }

    fn readable_region(&mut self, port: usize, memory: Buffer) -> Option<(Arc<Storage>, Parcel)> {
        let storage = self.regions.containing(&self.context.0.regions, memory)?;
        storage.mapping.locate(memory.pointer.addr() as u64, memory.length, Access::READ).ok()?;
        let packed = storage.pack_key(port).ok()?;
        Some((storage, packed))
    }

    fn pin(&mut self, key: Key, port: usize, memory: Buffer) -> Option<u64> {
        let pins = self.pins.by_operation.entry(key).or_default();
        match pins.last() {
            Some(Pin::Refused) => return None,
            Some(Pin::Own(own)) if covers(own.memory(), memory) => return Some(own.local_key()),
            _ => {}
        }
        if let Some(storage) = self.regions.containing(&self.context.0.regions, memory)
            && let Some(local_key) = storage.local_key(port)
        {
            if !matches!(pins.last(), Some(Pin::Region(last)) if Arc::ptr_eq(last, &storage)) {
                pins.push(Pin::Region(storage));
            }
            return Some(local_key);
        }
        // SAFETY: The buffer is vouched for until the operation ends, which drops the pin.
        match unsafe { self.context.0.inventory.domains[port].register(memory, Access::empty()) } {
            Ok(registration) => {
                let local_key = registration.local_key();
                pins.push(Pin::Own(registration));
                Some(local_key)
            }
            Err(error) => {
                pins.push(Pin::Refused);
                self.warn_unregistered(port, &error);
                None
            }
        }
    }

    #[cold]
    fn warn_unregistered(&mut self, port: usize, error: &ucs::Error) {
        if !mem::replace(&mut self.pins.has_warned, true) {
            let resource = &self.context.resources()[port];
            log_warn!("{resource} will copy what it cannot register: {error}");
        }
    }
}

fn covers(outer: Buffer, inner: Buffer) -> bool {
    let offset = inner.pointer.addr().wrapping_sub(outer.pointer.addr());
    outer.length.checked_sub(offset).is_some_and(|room| inner.length <= room)
}
