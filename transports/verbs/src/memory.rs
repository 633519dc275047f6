//! The memory that a transport's host allocates and registers, and the keys to it.
//!
//! Nothing tells us when the program unmaps memory, so no registration is kept past its owner's
//! use. The cache is the set of those that are alive: a buffer for local use that lies inside one
//! shares it, with no call to the kernel.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::{Pages, Result, Status};
use uct::{Access, Buffer, DmaBuffer, Extent, Parcel, transport};

use crate::region::MemoryRegion;
use crate::{Port, sys};

/// This bit is set in each local key, so that 0 can mean "none".
const HAS_KEY: u64 = 1 << 32;
/// This bit is set in the local key of a GPU's memory.
const IS_ON_GPU: u64 = 1 << 33;

/// Whether only the adapter can reach `buffer`, so that it cannot be sent inline.
#[inline]
pub fn is_on_gpu(buffer: &Buffer) -> bool {
    buffer.local_key & IS_ON_GPU != 0
}

/// The device's key for `buffer`, if that is registered.
#[inline]
pub fn lkey(buffer: &Buffer) -> Option<u32> {
    (buffer.local_key != 0).then_some(buffer.local_key as u32)
}

/// A port's registrations.
pub struct Memory {
    port: Arc<Port>,
    cache: Cache,
}

/// The writable registrations that are alive, by their first address, each with its end.
type Cache = Arc<Mutex<BTreeMap<usize, (usize, Arc<Pinned>)>>>;

struct Pinned {
    region: MemoryRegion,
    _pages: Option<Arc<Pages>>,
}

impl Memory {
    /// Makes an empty set of registrations.
    pub fn new(port: &Arc<Port>) -> Self {
        Self { port: port.clone(), cache: Cache::default() }
    }

    /// Implements [`MemoryDomain::allocate`](transport::MemoryDomain::allocate).
    pub fn allocate(
        &self,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Registration> {
        let pages = Arc::new(Pages::new(length, fixed)?);
        // SAFETY: The region keeps the pages.
        unsafe { self.pin(Buffer::new(pages.start(), length), access, Some(pages)) }
    }

    /// Implements [`MemoryDomain::register`](transport::MemoryDomain::register). With no `access`,
    /// the memory is for local use, and may share a registration, whose keys then last as long.
    ///
    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    pub unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Registration> {
        let start = memory.pointer.addr();
        let Some(end) = start.checked_add(memory.length).filter(|&end| end < usize::MAX - 8) else {
            let length = memory.length;
            return Err(ucs::error!(InvalidAddress, "there are no {length} bytes at {start:#x}"));
        };
        if access.is_empty()
            && let Some((_, (cached_end, pinned))) = self.cache.lock().range(..=start).next_back()
            && end <= *cached_end
        {
            return Ok(Registration::new(memory, access, Some(pinned.clone())));
        }
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        unsafe { self.pin(memory, access, None) }
    }

    /// Implements [`MemoryDomain::register_device`](transport::MemoryDomain::register_device).
    ///
    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    pub unsafe fn register_device(
        &self,
        memory: Buffer,
        dmabuf: Option<DmaBuffer<'_>>,
        access: Access,
    ) -> Result<Registration> {
        let flags = remote_flags(access) | sys::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        let region = unsafe {
            MemoryRegion::through(&self.port, dmabuf, memory.pointer, memory.length, flags)
        }?;
        let pinned = Arc::new(Pinned { region, _pages: None });
        let mut registration = Registration::new(memory, access, Some(pinned));
        registration.local_key |= IS_ON_GPU;
        Ok(registration)
    }

    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    unsafe fn pin(
        &self,
        memory: Buffer,
        access: Access,
        pages: Option<Arc<Pages>>,
    ) -> Result<Registration> {
        if memory.length == 0 {
            let mut registration = Registration::new(memory, access, None);
            registration.pages = pages;
            return Ok(registration);
        }
        let (mut start, mut length) = (memory.pointer, memory.length);
        let mut flags = remote_flags(access);
        if access.is_all() && self.port.device().attributes().atomic_cap != sys::IBV_ATOMIC_NONE {
            // A 32-bit atomic works on the 64-bit word around it, which is in the same page.
            let before = start.addr() % 8;
            (start, length) = (start.wrapping_sub(before), (before + length).next_multiple_of(8));
            flags |= sys::IBV_ACCESS_REMOTE_ATOMIC;
        }
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        let register = |flags| unsafe { MemoryRegion::new(&self.port, start, length, flags) };
        let (region, is_writable) = match register(flags | sys::IBV_ACCESS_LOCAL_WRITE) {
            // A source may be in read-only pages.
            Err(error)
                if error.status() == Status::InvalidAddress && !access.contains(Access::WRITE) =>
            {
                (register(flags)?, false)
            }
            result => (result?, true),
        };
        let pinned = Arc::new(Pinned { region, _pages: pages });
        let mut registration = Registration::new(memory, access, Some(pinned.clone()));
        if is_writable && !access.is_empty() {
            let start = memory.pointer.addr();
            self.cache.lock().entry(start).or_insert_with(|| {
                registration.cache = Some(self.cache.clone());
                (start + memory.length, pinned)
            });
        }
        Ok(registration)
    }
}

fn remote_flags(access: Access) -> u32 {
    let flag = |wanted, flag| if access.contains(wanted) { flag } else { 0 };
    flag(Access::READ, sys::IBV_ACCESS_REMOTE_READ)
        | flag(Access::WRITE, sys::IBV_ACCESS_REMOTE_WRITE)
}

/// Memory that the host has registered or allocated.
pub struct Registration {
    extent: Extent,
    local_key: u64,
    /// This is `None` for an empty range, which a device cannot register.
    pinned: Option<Arc<Pinned>>,
    /// What an empty allocation points to.
    pages: Option<Arc<Pages>>,
    /// The cache, if this registration has an entry there.
    cache: Option<Cache>,
}

impl Registration {
    fn new(memory: Buffer, access: Access, pinned: Option<Arc<Pinned>>) -> Self {
        let (address, length) = (memory.pointer.expose_provenance() as u64, memory.length as u64);
        let local_key = pinned.as_ref().map_or(0, |it| HAS_KEY | u64::from(it.region.lkey()));
        Self {
            extent: Extent { address, length, access },
            local_key,
            pinned,
            pages: None,
            cache: None,
        }
    }
}

impl transport::Registration for Registration {
    fn memory(&self) -> Buffer {
        Buffer {
            pointer: std::ptr::with_exposed_provenance_mut(self.extent.address as usize),
            length: self.extent.length as usize,
            local_key: self.local_key,
        }
    }

    fn pack_key(&self) -> Result<Parcel> {
        // A registration for local use does not give away the key of one that it shares.
        let pinned = self.pinned.as_ref().filter(|_| !self.extent.access.is_empty());
        let rkey = pinned.map_or(0, |pinned| pinned.region.rkey());
        let [address, length, access] = self.extent.to_words();
        Ok(Parcel::from_words(&[address, length, access << 32 | u64::from(rkey)]))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(cache) = &self.cache {
            cache.lock().remove(&(self.extent.address as usize));
        }
    }
}

/// A key to a peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct RemoteKey {
    extent: Extent,
    rkey: u32,
}

impl RemoteKey {
    /// Parses the packed key of a [`Registration`].
    pub fn unpack(key: &Parcel) -> Result<Self> {
        let [address, length, both] = key.words("RDMA key")?;
        Ok(Self { extent: Extent::from_words([address, length, both >> 32]), rkey: both as u32 })
    }

    /// The device's key for an access. A violation that reaches the peer's adapter breaks the
    /// connection, so those that can be seen from here are refused here.
    #[inline]
    pub fn rkey(&self, address: u64, length: usize, need: Access) -> Result<u32> {
        self.extent.locate(address, length, need).map(|_| self.rkey)
    }
}

impl transport::RemoteKey for RemoteKey {}
