//! Registrations. A key is a number in the domain's table, never a pointer.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::{Mutex, RwLock};
use ucs::config::Source;
use uct::transport::{MemoryDomain, Registration, RemoteKey};
use uct::{Access, Buffer, Extent, Mapping, Parcel, Result};

use crate::interface::SelfInterface;

/// The memory, or `None` once it is revoked. Another thread may revoke and free it at any time, so
/// operations hold the lock.
#[derive(Clone)]
pub(crate) struct SelfKey(Arc<RwLock<Option<Mapping>>>);

impl SelfKey {
    pub(crate) fn with<R>(&self, operation: impl FnOnce(&Mapping) -> Result<R>) -> Result<R> {
        let memory = self.0.read();
        operation(memory.as_ref().ok_or_else(Mapping::revoked)?)
    }
}

impl RemoteKey for SelfKey {}

#[derive(Clone, Default)]
pub(crate) struct SelfDomain(Arc<Mutex<HashMap<u64, SelfKey>>>);

impl MemoryDomain for SelfDomain {
    type Interface = SelfInterface;

    fn open_interface(&self, _wakeup: bool, _settings: &dyn Source) -> Result<SelfInterface> {
        Ok(SelfInterface::default())
    }

    unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Box<dyn Registration>> {
        static LIVE: AtomicU32 = AtomicU32::new(1);
        let address = memory.pointer.expose_provenance() as u64;
        let extent = Extent { address, length: memory.length as u64, access };
        // SAFETY: The mapping is taken away when the registration ends.
        let mapping = unsafe { Mapping::new(extent, memory.pointer, &LIVE) };
        let number = ucs::random_u64();
        self.0.lock().insert(number, SelfKey(Arc::new(RwLock::new(Some(mapping)))));
        Ok(Box::new(SelfRegistration { domain: self.clone(), number, extent }))
    }

    fn unpack_key(&self, key: Parcel) -> Result<SelfKey> {
        let [number] = key.words("self key")?;
        self.0.lock().get(&number).cloned().ok_or_else(Mapping::revoked)
    }
}

struct SelfRegistration {
    domain: SelfDomain,
    number: u64,
    extent: Extent,
}

impl Registration for SelfRegistration {
    fn memory(&self) -> Buffer {
        let pointer = std::ptr::with_exposed_provenance(self.extent.address as usize);
        Buffer::new(pointer, self.extent.length as usize)
    }

    fn pack_key(&self) -> Result<Parcel> {
        Ok(Parcel::from_words(&[self.number]))
    }
}

impl Drop for SelfRegistration {
    fn drop(&mut self) {
        let key = self.domain.0.lock().remove(&self.number);
        if let Some(SelfKey(memory)) = key {
            *memory.write() = None;
        }
    }
}
