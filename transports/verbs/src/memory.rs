//! The memory that a transport's host allocates and registers, and the keys to it.
//!
//! A region's registration ends with it, since that revokes its key. An operation's own buffer is
//! registered through the [cache](crate::cache).

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use ucs::{Pages, Result, Status, log_info};
use uct::{Access, Buffer, DmaBuffer, Extent, Parcel, transport};

use crate::cache::{Cache, Lookup};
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
    /// The cache is started at its first use, and is `None` if it cannot be.
    cache: OnceLock<Option<Arc<Cache>>>,
}

pub(crate) struct Pinned {
    region: MemoryRegion,
    _pages: Option<Arc<Pages>>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.started_cache().into_iter().for_each(|cache| cache.forget_port(self.id()));
    }
}

impl Memory {
    /// Makes an empty set of registrations.
    pub fn new(port: &Arc<Port>) -> Self {
        Self { port: port.clone(), cache: OnceLock::new() }
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.port).addr()
    }

    /// A forked child has no monitor, and its copy of the cache may be locked.
    fn started_cache(&self) -> Option<&Cache> {
        self.port.domain.object.in_this_process().ok().and(self.cache.get()?.as_deref())
    }

    /// Implements [`MemoryDomain::allocate`](transport::MemoryDomain::allocate).
    pub fn allocate(
        &self,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Registration> {
        let pages = Arc::new(if fixed.is_some() {
            Pages::new(length, fixed)
        } else {
            Pages::huge(length)
        }?);
        // SAFETY: The region keeps the pages.
        unsafe { self.pin(Buffer::new(pages.start(), length), access, Some(pages)) }
    }

    /// Implements [`MemoryDomain::register`](transport::MemoryDomain::register).
    ///
    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    pub unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Registration> {
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        range_of(memory).and_then(|_| unsafe { self.pin(memory, access, None) })
    }

    /// Implements [`MemoryDomain::register_cached`](transport::MemoryDomain::register_cached).
    ///
    /// # Safety
    /// The memory must stay valid until the registration is dropped.
    pub unsafe fn register_cached(&self, memory: Buffer, access: Access) -> Result<Registration> {
        let (range, settings) = (range_of(memory)?, &self.port.settings);
        let start =
            || Cache::get().inspect_err(|error| log_info!("no registration is kept: {error}")).ok();
        let cache = ((1..=settings.max_cached).contains(&memory.length)
            && Access::READ.contains(access))
        .then(|| self.cache.get_or_init(start))
        .and_then(|_| self.started_cache());
        match cache.map(|cache| (cache, cache.find(self.id(), &range))) {
            Some((_, Lookup::Hit(pinned))) => {
                return Ok(Registration::new(memory, access, Some(pinned)));
            }
            Some((cache, Lookup::Miss)) => {
                // Pinning for writing gives the program pages of its own, which no later store replaces.
                let relaxed =
                    if settings.is_relaxed { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
                let flags = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_READ | relaxed;
                // SAFETY: The adapter is given the memory only while a caller keeps it valid.
                let region =
                    unsafe { MemoryRegion::new(&self.port, memory.pointer, memory.length, flags) };
                if let Ok(region) = region {
                    let pinned = Arc::new(Pinned { region, _pages: None });
                    cache.insert(self.id(), range, Arc::clone(&pinned), settings.max_cached);
                    return Ok(Registration::new(memory, access, Some(pinned)));
                }
            }
            Some((_, Lookup::Uncacheable)) | None => {}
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
        let mut flags = remote_flags(access);
        if access.is_all() && self.port.device().attributes().atomic_cap != sys::IBV_ATOMIC_NONE {
            flags |= sys::IBV_ACCESS_REMOTE_ATOMIC;
        }
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        let register =
            |flags| unsafe { MemoryRegion::new(&self.port, memory.pointer, memory.length, flags) };
        let region = match register(flags | sys::IBV_ACCESS_LOCAL_WRITE) {
            // A source may be in read-only pages.
            Err(error)
                if error.status() == Status::InvalidAddress && !access.contains(Access::WRITE) =>
            {
                register(flags)?
            }
            result => result?,
        };
        Ok(Registration::new(memory, access, Some(Arc::new(Pinned { region, _pages: pages }))))
    }
}

fn range_of(Buffer { pointer, length, .. }: Buffer) -> Result<Range<usize>> {
    let end = pointer.addr().checked_add(length);
    end.map(|end| pointer.addr()..end)
        .ok_or_else(|| ucs::error!(InvalidAddress, "there are no {length} bytes at {pointer:p}"))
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
}

impl Registration {
    fn new(memory: Buffer, access: Access, pinned: Option<Arc<Pinned>>) -> Self {
        let (address, length) = (memory.pointer.expose_provenance() as u64, memory.length as u64);
        let local_key = pinned.as_ref().map_or(0, |it| HAS_KEY | u64::from(it.region.lkey()));
        Self { extent: Extent { address, length, access }, local_key, pinned, pages: None }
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
