//! Remote memory: ranges and permissions, and access to a range that is mapped here.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use crate::{Buffer, Error, Result, copy, copy_in_order};

bitflags::bitflags! {
    /// What peers may do to a range of memory. Atomics need both.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Peers may get.
        const READ = 1 << 0;
        /// Peers may put.
        const WRITE = 1 << 1;
    }
}

/// A range in its owner's address space, with what peers may do to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
    /// The permissions.
    pub access: Access,
}

impl Extent {
    /// The offset of `length` bytes at `address`, if they lie inside and `need` is permitted.
    #[inline]
    pub fn locate(&self, address: u64, length: usize, need: Access) -> Result<usize> {
        let offset = address.wrapping_sub(self.address);
        match self.length.checked_sub(offset) {
            Some(room) if length as u64 <= room && self.access.contains(need) => Ok(offset as _),
            _ => Err(self.refusal(offset, length, need)),
        }
    }

    #[cold]
    fn refusal(&self, offset: u64, length: usize, need: Access) -> Error {
        if !self.access.contains(need) {
            let denied =
                if (need - self.access).contains(Access::WRITE) { "write" } else { "read" };
            return ucs::error!(Rejected, "the region's owner does not let peers {denied} it");
        }
        let (offset, size) = (offset as i64, self.length);
        ucs::error!(OutOfRange, "{length} bytes at offset {offset} leave a region of {size} bytes")
    }

    /// Converts the extent into words for a [`Parcel`](crate::Parcel).
    pub fn to_words(self) -> [u64; 3] {
        [self.address, self.length, self.access.bits().into()]
    }

    /// Reads the result of [`Self::to_words`].
    pub fn from_words([address, length, access]: [u64; 3]) -> Self {
        Self { address, length, access: Access::from_bits_truncate(access as u32) }
    }
}

/// A peer's memory that is mapped into this process, so that the processor reaches it directly.
#[repr(C)]
#[derive(Debug)]
pub struct Mapping {
    base: *mut u8,
    live: *const AtomicU32,
    extent: Extent,
}

// SAFETY: The memory is shared between processes as it is, and is never made into a reference
// other than an atomic one.
unsafe impl Send for Mapping {}
// SAFETY: A shared mapping reaches the memory only through raw pointers and atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The memory of `extent`, seen at `base`. Its owner revokes it by setting `live` to zero.
    ///
    /// # Safety
    /// `live`, and `extent.length` bytes at `base`, must be valid whenever the mapping is used.
    pub unsafe fn new(extent: Extent, base: *mut u8, live: *const AtomicU32) -> Self {
        Self { base, live, extent }
    }

    /// The local address of `length` bytes at the owner's `address`.
    #[inline]
    pub fn locate(&self, address: u64, length: usize, need: Access) -> Result<*mut u8> {
        let offset = self.extent.locate(address, length, need)?;
        self.check_live()?;
        Ok(self.base.wrapping_add(offset))
    }

    /// Writes `source` to `address`, as [`copy_in_order`] does.
    ///
    /// # Safety
    /// `source` must be readable.
    #[inline]
    pub unsafe fn put(&self, source: Buffer, address: u64) -> Result<()> {
        let Buffer { pointer: from, length, .. } = source;
        let to = self.locate(address, length, Access::WRITE)?;
        // SAFETY: `locate` has checked `to`, and the caller keeps `from` readable.
        unsafe { copy_in_order(from, to, length) };
        Ok(())
    }

    /// Fills `destination` from `address`.
    ///
    /// # Safety
    /// `destination` must be writable.
    #[inline]
    pub unsafe fn get(&self, destination: Buffer, address: u64) -> Result<()> {
        let from = self.locate(address, destination.length, Access::READ)?;
        // SAFETY: `locate` has checked `from`, and the caller keeps `destination` writable.
        unsafe { copy(from, destination.pointer, destination.length) };
        // If the owner revoked the memory during the copy, the bytes are not valid.
        fence(Ordering::Acquire);
        self.check_live()
    }

    /// Applies `atomic` to the word at `address`, and returns the word's earlier value.
    pub fn atomic(&self, atomic: &Atomic, address: u64) -> Result<u64> {
        let size = atomic.width as usize;
        let word = self.locate(address, size, Access::all())?;
        if !word.addr().is_multiple_of(size) {
            return Err(ucs::error!(InvalidParam, "{address:#x} is not aligned to {size} bytes"));
        }
        // SAFETY: The word is in range and aligned.
        Ok(unsafe { atomic.apply(word) })
    }

    /// Whether the owner has not yet revoked the memory.
    #[inline]
    pub fn is_live(&self) -> bool {
        // SAFETY: The caller of `new` keeps `live` valid.
        unsafe { &*self.live }.load(Ordering::Relaxed) != 0
    }

    #[inline]
    fn check_live(&self) -> Result<()> {
        if self.is_live() { Ok(()) } else { Err(Self::revoked()) }
    }

    /// The error for memory that its owner has taken back.
    #[cold]
    pub fn revoked() -> Error {
        ucs::error!(InvalidAddress, "the region's owner has released it")
    }
}

/// An atomic operation with its operands.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// What to do.
    pub operation: AtomicOperation,
    /// The size of the word.
    pub width: Width,
    /// The operand, or the new value.
    pub value: u64,
    /// For [`AtomicOperation::CompareSwap`], the value that the word must hold.
    pub compare: u64,
}

/// What an [`Atomic`] does to its word.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOperation {
    /// Wrapping addition.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Replacement.
    Swap,
    /// Replacement, if the word holds the expected value.
    CompareSwap,
}

/// The size of an atomic word. The discriminant is the number of bytes.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// 32 bits.
    U32 = 4,
    /// 64 bits.
    U64 = 8,
}

impl Atomic {
    /// Carries the operation out on the processor, and returns the word's earlier value.
    ///
    /// # Safety
    /// `word` must be writable and aligned to the width.
    pub unsafe fn apply(&self, word: *mut u8) -> u64 {
        macro_rules! apply {
            ($atomic:ty) => {{
                // SAFETY: The caller passes a writable word that is aligned to the width.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let (value, order) = (self.value as _, Ordering::SeqCst);
                match self.operation {
                    AtomicOperation::Add => word.fetch_add(value, order),
                    AtomicOperation::And => word.fetch_and(value, order),
                    AtomicOperation::Or => word.fetch_or(value, order),
                    AtomicOperation::Xor => word.fetch_xor(value, order),
                    AtomicOperation::Swap => word.swap(value, order),
                    AtomicOperation::CompareSwap => word
                        .compare_exchange(self.compare as _, value, order, order)
                        .unwrap_or_else(|found| found),
                }
            }};
        }
        match self.width {
            Width::U32 => apply!(AtomicU32).into(),
            Width::U64 => apply!(AtomicU64),
        }
    }
}
