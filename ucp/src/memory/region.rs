//! The owner's handle to memory that peers can reach.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ucs::log_info;
use uct::{Atomic, Capabilities, Extent, Features, Reach, Registration};
use uct_cuda::{Export, Place};

use super::atomic_copy::{load, store};
use super::key::{GpuKey, PackedKey, Part, check_range};
use super::{SlowPath, Storage, warn_once};
use crate::select::Atomics;
use crate::{Access, AtomicOperation, Context, Error, Result, Word};

/// Memory that peers can reach with its [key](Self::packed_key). Dropping it revokes the key.
///
/// A peer may write it at any moment, so it is never lent as a slice: [`read`](Self::read) and
/// [`write`](Self::write) copy. It can also be the buffer of a request.
pub struct Region {
    context: Context,
    id: u64,
    base: *mut u8,
    length: usize,
    packed_key: Vec<u8>,
    /// Safe code never gets a region that has a place. It gets a `GpuRegion`.
    place: Option<Place>,
    export: Option<Box<Export>>,
}

// SAFETY: The memory belongs to the context's table, and is only ever copied from and to.
unsafe impl Send for Region {}
// SAFETY: The methods that take `&self` reach the memory only with atomic accesses.
unsafe impl Sync for Region {}

impl Region {
    /// What a peer passes to [`Endpoint::unpack_key`](crate::Endpoint::unpack_key). Whoever has it,
    /// and can connect, has the access that the region grants.
    pub fn packed_key(&self) -> &[u8] {
        &self.packed_key
    }

    /// From now on, refuses the accesses that come by message, but for one inside a
    /// [grant](crate::Endpoint::grant) to its sender. Peers that map the region, or reach it through
    /// an adapter, are not held to that.
    pub fn guard(&self) -> Result<()> {
        self.context.check_process()?;
        self.stop_queued_puts()?.is_guarded.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Has the puts that a transport would queue come by message instead, where they are checked.
    fn stop_queued_puts(&self) -> Result<Arc<Storage>> {
        let storage =
            self.context.0.regions.find(self.id)?.with(|storage| Ok(Arc::clone(storage)))?;
        let queues = |index: usize| {
            self.context.resources()[index].capabilities.features.contains(Features::QUEUED_PUT)
        };
        storage.deregister(|index| queues(index) && storage.shared_by != Some(index));
        Ok(storage)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.base
    }

    /// Copies out the bytes from `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.context.check_process()?;
        check_range(offset as u64, into.len(), self.length as u64)?;
        // SAFETY: The range was checked.
        unsafe { load(self.base.add(offset), into) };
        // A caller that has seen a flag here must then see the data that the flag stands for.
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` in, from `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.context.check_process()?;
        check_range(offset as u64, bytes.len(), self.length as u64)?;
        // SAFETY: The range was checked.
        unsafe { store(bytes, self.base.add(offset)) };
        Ok(())
    }

    /// Applies `operation` to the aligned word at `offset`, atomically for this process and for all
    /// peers, and returns the word's earlier value. With `UCX_ATOMIC_MODE=device` that cannot be
    /// had for 64 bits, and it fails: use an endpoint to one's own worker.
    pub fn atomic<W: Word>(&self, operation: AtomicOperation<W>, offset: usize) -> Result<W> {
        self.context.check_process()?;
        if self.context.0.atomics.needs_device(Atomic::from(operation).width) {
            return Err(Atomics::refusal().into());
        }
        let width = size_of::<W>();
        check_range(offset as u64, width, self.length as u64)?;
        let word = self.base.wrapping_add(offset);
        if !word.addr().is_multiple_of(width) {
            return Err(Error::Misaligned { offset: offset as u64, width });
        }
        // SAFETY: The word is in range and aligned.
        Ok(W::truncate(unsafe { Atomic::from(operation).apply(word) }))
    }
}

impl Region {
    pub(crate) fn allocate(
        context: &Context,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Self> {
        match sharing_resource(context) {
            Some(index) => Self::on_allocation(
                context,
                index,
                context.0.inventory.domains[index].allocate(length, access, fixed)?,
                access,
            ),
            None => Self::on_pages(context, ucs::Pages::new(length, fixed)?, length, access),
        }
    }

    /// # Safety
    /// Nothing may still use what is mapped in the range.
    pub(crate) unsafe fn allocate_over(
        context: &Context,
        length: usize,
        access: Access,
        address: NonNull<u8>,
    ) -> Result<Self> {
        if let Some(index) = sharing_resource(context) {
            // SAFETY: The caller's promise.
            match unsafe {
                context.0.inventory.domains[index].allocate_over(length, access, address)
            } {
                Err(error) if error.status() == ucs::Status::Unsupported => {}
                allocation => return Self::on_allocation(context, index, allocation?, access),
            }
        }
        // SAFETY: The caller's promise.
        Self::on_pages(context, unsafe { ucs::Pages::over(length, address) }?, length, access)
    }

    fn on_allocation(
        context: &Context,
        index: usize,
        allocation: Registration,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: The allocation owns the memory.
        unsafe { Self::new(context, allocation.memory(), access, Owner::Domain(index, allocation)) }
    }

    fn on_pages(
        context: &Context,
        pages: ucs::Pages,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let memory = uct::Buffer::new(pages.start(), length);
        // SAFETY: `pages` owns the memory.
        unsafe { Self::new(context, memory, access, Owner::Value(Box::new(pages))) }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn belongs_to(&self, context: &Context) -> bool {
        self.context.0.id == context.0.id
    }

    pub(crate) fn local_key(&self, resource: usize) -> Option<u64> {
        let entry = self.context.0.regions.find(self.id).ok()?;
        entry.with(|storage| Ok(storage.local_key(resource))).ok()?
    }

    pub(crate) fn adopt(context: &Context, bytes: Box<[u8]>, access: Access) -> Result<Self> {
        let length = bytes.len();
        let bytes = RawBox(NonNull::from(Box::leak(bytes)));
        let memory = uct::Buffer::new(bytes.0.as_ptr().cast(), length);
        // SAFETY: `bytes` owns the memory.
        unsafe { Self::new(context, memory, access, Owner::Value(Box::new(bytes))) }
    }

    /// # Safety
    /// As for [`raw::register`](crate::raw::register).
    pub(crate) unsafe fn borrow(
        context: &Context,
        memory: uct::Buffer,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: The caller's promise.
        unsafe { Self::new(context, memory, access, Owner::Caller) }
    }

    /// Registers a GPU's `memory`. Without an `owner`, the caller keeps that valid.
    ///
    /// # Safety
    /// The memory must be at `place`, and the processor must never be made to reach it through the region.
    pub(crate) unsafe fn on_gpu(
        context: &Context,
        (memory, place): (uct::Buffer, Place),
        access: Access,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        // SAFETY: The caller's promise.
        unsafe {
            Self::at(
                context,
                memory,
                Some(place),
                access,
                owner.map_or(Owner::Caller, Owner::Value),
            )
        }
    }

    pub(crate) fn place(&self) -> Option<Place> {
        self.place
    }

    /// # Safety
    /// `owner` must keep the memory valid.
    unsafe fn new(
        context: &Context,
        memory: uct::Buffer,
        access: Access,
        owner: Owner,
    ) -> Result<Self> {
        // SAFETY: The caller's promise.
        unsafe { Self::at(context, memory, None, access, owner) }
    }

    /// # Safety
    /// `owner` must keep the memory valid, and `place` must say where it is.
    unsafe fn at(
        context: &Context,
        memory: uct::Buffer,
        place: Option<Place>,
        access: Access,
        owner: Owner,
    ) -> Result<Self> {
        let inventory = &context.0.inventory;
        let mut registrations = Vec::new();
        for (index, resource) in inventory.resources.iter().enumerate() {
            let is_owner = matches!(owner, Owner::Domain(domain, _) if domain == index);
            if !resource.capabilities.features.contains(Features::REGISTER) || is_owner {
                continue;
            }
            let domain = &inventory.domains[index];
            // SAFETY: The storage drops its registrations before their memory.
            let registration = unsafe {
                match place {
                    None => domain.register(memory, access),
                    Some(place) if resource.is_adapter() => place.register(domain, memory, access),
                    Some(_) => continue,
                }
            };
            match (registration, place) {
                (Ok(registration), _) => registrations.push((index, registration)),
                (Err(error), None) => {
                    log_info!("{resource} will emulate access to a region: {error}")
                }
                (Err(error), Some(_)) => warn_once(SlowPath::Adapter, &error.context(resource)),
            }
        }
        let export = place.and_then(|place| {
            let allowed = context.0.settings.check_cuda_ipc();
            let export = allowed.and_then(|()| Export::new(place, memory, access));
            export.map_err(|error| warn_once(SlowPath::Export, &error)).ok().map(Box::new)
        });
        let is_owned = !matches!(owner, Owner::Caller);
        let shared_by = if let Owner::Domain(index, _) = owner { Some(index) } else { None };
        let owner = match owner {
            Owner::Caller => Box::new(()),
            Owner::Value(value) => value,
            Owner::Domain(index, allocation) => {
                registrations.push((index, allocation));
                Box::new(())
            }
        };

        let (id, base, length) = (ucs::random_u64(), memory.pointer, memory.length);
        let extent = Extent { address: base.addr() as u64, length: length as u64, access };
        let parts = registrations.iter().map(|(resource, registration)| {
            let key = registration.pack_key()?;
            Ok(Part { resource: *resource, bytes: key.descriptors.is_empty().then_some(key.bytes) })
        });
        let parts = parts.collect::<Result<_>>()?;
        let key = PackedKey {
            context: context.0.id,
            region: id,
            extent: extent.to_words(),
            parts,
            may_run_on: context.0.is_drop_in && !is_owned && place.is_none(),
            gpu: place.map(|_| GpuKey { ticket: export.as_ref().map(|it| it.ticket()) }),
        };
        let packed_key = key.to_bytes()?;
        // SAFETY: The caller's promise; dropping the region revokes the entry.
        let storage = unsafe {
            Storage::new((id, extent), (base, place), (registrations, shared_by), is_owned, owner)
        };
        context.0.regions.insert(storage);
        Ok(Self { context: context.clone(), id, base, length, packed_key, place, export })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.context.check_process().is_ok() {
            drop((self.export.take(), self.stop_queued_puts()));
            self.context.0.regions.revoke(self.id, self.base);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:p}, {} bytes)", self.base, self.length)
    }
}

/// The resource that allocates regions. Any other can register the pages afterwards, but cannot share them.
fn sharing_resource(context: &Context) -> Option<usize> {
    context.resources().iter().position(|resource| {
        let Capabilities { features, reach, .. } = resource.capabilities;
        features.contains(Features::ALLOCATE)
            && (reach == Reach::Host || !features.contains(Features::REGISTER))
    })
}

enum Owner {
    Caller,
    Value(Box<dyn Send + Sync>),
    Domain(usize, Registration),
}

/// A box that makes no claim to be the only way to its bytes.
struct RawBox(NonNull<[u8]>);

// SAFETY: The value owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for RawBox {}
// SAFETY: A shared reference gives no access to the bytes.
unsafe impl Sync for RawBox {}

impl Drop for RawBox {
    fn drop(&mut self) {
        // SAFETY: The pointer came from `Box::leak`.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
