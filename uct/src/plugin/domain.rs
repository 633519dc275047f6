//! An open device, and the memory that it shares.

use std::ptr::{self, NonNull};

use ucs::config::Source;

use super::{Connector, Interface};
use crate::abi::{Object, Opened, RawParcel, RawSource, Table};
use crate::transport::unsupported;
use crate::{Access, Buffer, DmaBuffer, Mapping, Parcel, Result};

/// An open device. See [`MemoryDomain`](crate::transport::MemoryDomain).
#[derive(Debug)]
pub struct Domain {
    pub(super) table: &'static Table,
    pub(super) object: Object,
}

impl Domain {
    /// Makes an interface, and the connector that makes its endpoints.
    pub fn open_interface(
        &self,
        wakeup: bool,
        settings: &dyn Source,
    ) -> Result<(Interface, Connector)> {
        let table = self.table;
        let mut opened = Opened::default();
        // SAFETY: The object is this table's domain, and the arguments outlive the call.
        table.check(RawSource::lend(settings, |settings| unsafe {
            (table.open_interface)(self.object.handle, wakeup, settings, &mut opened)
        }))?;
        let Opened { interface, connector, descriptor } = opened;
        Ok((Interface::new(table, interface, descriptor), Connector { table, object: connector }))
    }

    /// Allocates zeroed, page-aligned memory that peers can reach, at `fixed` if that is given.
    pub fn allocate(
        &self,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Registration> {
        let (mut object, mut memory) = (Object::default(), Buffer::new(ptr::null(), 0));
        let (table, domain) = (self.table, self.object.handle);
        let address = fixed.map_or(ptr::null_mut(), NonNull::as_ptr);
        // SAFETY: The object is this table's domain.
        table.check(unsafe {
            (table.allocate)(domain, length, access, address, &mut object, &mut memory)
        })?;
        Registration { table, object, memory }.check_allocation(length, fixed)
    }

    /// Allocates memory in place of whatever is mapped at the page-aligned `address`.
    ///
    /// # Safety
    /// Nothing may still use what is mapped in that range.
    pub unsafe fn allocate_over(
        &self,
        length: usize,
        access: Access,
        address: NonNull<u8>,
    ) -> Result<Registration> {
        let allocate = self.table.allocate_over.ok_or_else(|| unsupported("replace a mapping"))?;
        let (mut object, mut memory) = (Object::default(), Buffer::new(ptr::null(), 0));
        // SAFETY: The object is this table's domain, and the caller gives up the range.
        self.table.check(unsafe {
            allocate(self.object.handle, length, access, address, &mut object, &mut memory)
        })?;
        Registration { table: self.table, object, memory }.check_allocation(length, Some(address))
    }

    /// Registers `memory` for access by peers.
    ///
    /// # Safety
    /// The memory must stay valid for `access` until the registration is dropped.
    pub unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Registration> {
        // SAFETY: The object is this table's domain, and the caller keeps the memory valid.
        self.registered(memory, |object, reported| unsafe {
            (self.table.register)(self.object.handle, access, object, reported)
        })
    }

    /// Registers one operation's `memory`, with a key that may outlive the registration.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn register_cached(&self, memory: Buffer, access: Access) -> Result<Registration> {
        let register = self.table.register_cached.unwrap_or(self.table.register);
        // SAFETY: The object is this table's domain, and the caller keeps the memory valid.
        self.registered(memory, |object, reported| unsafe {
            register(self.object.handle, access, object, reported)
        })
    }

    /// Registers a GPU's `memory`, through `dmabuf` if that is given.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn register_device(
        &self,
        memory: Buffer,
        dmabuf: Option<DmaBuffer<'_>>,
        access: Access,
    ) -> Result<Registration> {
        let register =
            self.table.register_device.ok_or_else(|| unsupported("register GPU memory"))?;
        // SAFETY: The object is this table's domain, and the caller keeps the memory valid.
        self.registered(memory, |object, reported| unsafe {
            register(self.object.handle, dmabuf.as_ref(), access, object, reported)
        })
    }

    fn registered(
        &self,
        memory: Buffer,
        register: impl FnOnce(&mut Object, &mut Buffer) -> i32,
    ) -> Result<Registration> {
        let (mut object, mut reported) = (Object::default(), memory);
        self.table.check(register(&mut object, &mut reported))?;
        // Only the key is taken from the transport: the range stays the one that the caller gave.
        let memory = Buffer { local_key: reported.local_key, ..memory };
        Ok(Registration { table: self.table, object, memory })
    }

    /// Unpacks a peer's remote key.
    pub fn unpack_key(&self, key: Parcel) -> Result<RemoteKey> {
        let (mut object, mut mapping) = (Object::default(), ptr::null());
        // SAFETY: The object is this table's domain, and the plugin takes the parcel once.
        self.table.check(RawParcel::pass(key, |key| unsafe {
            (self.table.unpack_key)(self.object.handle, key, &mut object, &mut mapping)
        }))?;
        Ok(RemoteKey { object, mapping })
    }
}

/// Memory that peers can reach, until this is dropped.
#[derive(Debug)]
pub struct Registration {
    table: &'static Table,
    object: Object,
    memory: Buffer,
}

// SAFETY: The buffer is only an address, and the trait requires `Sync` of the object.
unsafe impl Sync for Registration {}

impl Registration {
    /// Returns the registered range, with its local key.
    pub fn memory(&self) -> Buffer {
        self.memory
    }

    /// What a [`Buffer`] inside this memory carries as its local key.
    pub fn local_key(&self) -> u64 {
        self.memory.local_key
    }

    /// Packs the remote key that gives a peer access.
    pub fn pack_key(&self) -> Result<Parcel> {
        // SAFETY: The object is this table's registration.
        self.table.parcel(|to| unsafe { (self.table.pack_key)(self.object.handle, to) })
    }

    /// Refuses an allocation unless it is `length` mapped, page-aligned bytes, at `fixed` if given.
    fn check_allocation(self, length: usize, fixed: Option<NonNull<u8>>) -> Result<Self> {
        let Buffer { pointer, length: actual, .. } = self.memory;
        // SAFETY: This call changes nothing. It fails on a range that is unaligned or has a hole.
        let is_mapped = unsafe { libc::msync(pointer.cast(), length, libc::MS_ASYNC) } == 0;
        let is_placed = fixed.map_or(!pointer.is_null(), |fixed| fixed.as_ptr() == pointer);
        if !is_mapped || !is_placed || actual != length {
            let found = format!("{actual} bytes at {pointer:p}");
            return Err(ucs::error!(Io, "{:?} gave {found} as {length} new bytes", self.table));
        }
        Ok(self)
    }
}

/// A key to a peer's memory.
#[derive(Debug)]
pub struct RemoteKey {
    pub(super) object: Object,
    mapping: *const Mapping,
}

// SAFETY: The mapping is borrowed from the object, and both are `Send` and `Sync`.
unsafe impl Send for RemoteKey {}
// SAFETY: The mapping is `Sync`, and the trait requires `Sync` of the key.
unsafe impl Sync for RemoteKey {}

impl RemoteKey {
    /// The memory, if it is mapped here.
    #[inline]
    pub fn mapping(&self) -> Option<&Mapping> {
        // SAFETY: The mapping is borrowed from the boxed key, which lives as long as `self`.
        unsafe { self.mapping.as_ref() }
    }
}
