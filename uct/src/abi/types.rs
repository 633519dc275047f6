//! The C forms of the values that cross the plugin ABI.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, ptr, slice};

use ucs::config::{self, Source};

use super::Handle;
use crate::{Capabilities, Flags, Parcel};

#[repr(C)]
pub(crate) struct Slice<T> {
    pointer: *const T,
    length: usize,
}

pub(crate) type Bytes = Slice<u8>;

impl<T> Slice<T> {
    #[inline]
    pub(crate) const fn new(items: &[T]) -> Self {
        Self { pointer: items.as_ptr(), length: items.len() }
    }

    /// # Safety
    /// The slice that this was made from must live for `'a`.
    #[inline]
    pub(crate) unsafe fn get<'a>(&self) -> &'a [T] {
        // SAFETY: The caller keeps the original slice alive for `'a`.
        unsafe { slice::from_raw_parts(self.pointer, self.length) }
    }
}

impl Bytes {
    pub(crate) const fn text(text: &str) -> Self {
        Self::new(text.as_bytes())
    }

    /// # Safety
    /// The slice that this was made from must live for `'a`.
    pub(crate) unsafe fn get_text<'a>(&self) -> &'a str {
        // SAFETY: The caller keeps the original slice alive for `'a`.
        str::from_utf8(unsafe { self.get() }).unwrap_or("(not UTF-8)")
    }
}

/// A closure on the other side. Results of varying size are lent to one, so that each side
/// allocates its own copy.
#[repr(C)]
pub(crate) struct Callback<T> {
    context: *mut c_void,
    function: unsafe extern "C" fn(*mut c_void, &T) -> bool,
}

impl<T> Callback<T> {
    #[inline]
    pub(crate) fn new<F: FnMut(&T)>(closure: &mut F) -> Self {
        unsafe extern "C" fn call<T, F: FnMut(&T)>(closure: *mut c_void, value: &T) -> bool {
            // SAFETY: `new` paired this function with an `F`.
            let closure = unsafe { &mut *closure.cast::<F>() };
            catch_unwind(AssertUnwindSafe(|| closure(value))).is_ok()
        }
        Self { context: ptr::from_mut(closure).cast(), function: call::<T, F> }
    }

    /// Runs the closure. If that panicked, the panic starts again on this side.
    ///
    /// # Safety
    /// The closure must still be borrowed.
    #[inline]
    pub(crate) unsafe fn call(&self, value: &T) {
        // SAFETY: The closure is still borrowed, and `new` paired it with this function.
        if !unsafe { (self.function)(self.context, value) } {
            std::panic::resume_unwind(Box::new("a callback of the host panicked"));
        }
    }
}

/// A value that one side of the ABI has boxed, with that side's function to free it.
#[repr(C)]
#[derive(Debug, Default)]
pub(crate) struct Object {
    pub handle: Handle,
    free: Option<unsafe extern "C" fn(Handle)>,
}

impl Object {
    pub(crate) fn new<T>(value: T) -> Self {
        unsafe extern "C" fn free<T>(handle: Handle) {
            // SAFETY: `new` paired this function with a boxed `T`.
            let value = unsafe { Box::from_raw(handle.cast::<T>()) };
            // The panic hook has reported any panic, and there is nobody to return an error to.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
        }
        Self { handle: Box::into_raw(Box::new(value)).cast(), free: Some(free::<T>) }
    }

    /// Gives the value up, for a function that consumes it.
    pub(crate) fn into_handle(self) -> Handle {
        mem::ManuallyDrop::new(self).handle
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some(free) = self.free {
            // SAFETY: This is the only owner.
            unsafe { free(self.handle) }
        }
    }
}

// SAFETY: The traits require `Send` of everything that is boxed here.
unsafe impl Send for Object {}
// SAFETY: A shared `Object` yields only an address. The wrappers follow it through `&self` only
// for the kinds of which the traits require `Sync`.
unsafe impl Sync for Object {}

#[repr(C)]
#[derive(Default)]
pub(crate) struct Opened {
    pub interface: Object,
    pub connector: Object,
    /// The descriptor to sleep on, or a negative number for none.
    pub descriptor: RawFd,
}

#[repr(C)]
pub(crate) struct RawTarget {
    pub key: Handle,
    pub address: u64,
    pub flags: Flags,
}

#[repr(C)]
pub(crate) struct RawDevice {
    pub name: Bytes,
    /// Zero, or the status that goes with `reason`.
    pub status: i32,
    pub reason: Bytes,
    pub capabilities: Capabilities,
}

/// The description of a setting. Every string in it is static.
#[repr(C)]
pub(crate) struct RawDescription {
    pub name: Bytes,
    pub default: Bytes,
    pub doc: Bytes,
    pub syntax: Bytes,
    pub other_names: Slice<Bytes>,
    pub trusted: bool,
}

#[repr(C)]
pub(crate) struct RawParcel {
    bytes: Bytes,
    descriptors: Slice<RawFd>,
}

impl RawParcel {
    /// Passes `parcel` to `receive`, which must [take](Self::take) it once.
    pub(crate) fn pass<R>(parcel: Parcel, receive: impl FnOnce(&Self) -> R) -> R {
        let descriptors: Vec<_> =
            parcel.descriptors.into_iter().map(|fd| fd.into_owned().into_raw_fd()).collect();
        receive(&Self { bytes: Slice::new(&parcel.bytes), descriptors: Slice::new(&descriptors) })
    }

    /// # Safety
    /// The parcel must come from [`Self::pass`], and be taken only once.
    pub(crate) unsafe fn take(&self) -> Parcel {
        // SAFETY: `pass` lends the slices, and has given up the descriptors.
        unsafe {
            let descriptors = self.descriptors.get().iter();
            Parcel {
                bytes: self.bytes.get().to_vec(),
                descriptors: descriptors.map(|&fd| OwnedFd::from_raw_fd(fd).into()).collect(),
            }
        }
    }
}

/// The host's settings, as a plugin reads them.
#[repr(C)]
pub(crate) struct RawSource {
    context: *const c_void,
    lookup: unsafe extern "C" fn(*const c_void, Bytes, &mut RawEntry) -> bool,
}

#[repr(C)]
struct RawEntry {
    value: Bytes,
    origin: Bytes,
    trusted: bool,
}

impl RawSource {
    pub(crate) fn lend<R>(source: &dyn Source, borrow: impl FnOnce(&Self) -> R) -> R {
        unsafe extern "C" fn lookup(
            source: *const c_void,
            name: Bytes,
            out: &mut RawEntry,
        ) -> bool {
            // SAFETY: `lend` has not returned, so its source lives; so does the caller's name.
            let (source, name) = unsafe { (*source.cast::<&dyn Source>(), name.get_text()) };
            let Ok(Some(entry)) = catch_unwind(AssertUnwindSafe(|| source.lookup(name))) else {
                return false;
            };
            let (value, origin) = (Bytes::text(entry.value), Bytes::text(entry.origin));
            *out = RawEntry { value, origin, trusted: entry.trusted };
            true
        }
        borrow(&Self { context: (&raw const source).cast(), lookup })
    }
}

impl Source for RawSource {
    fn lookup(&self, name: &str) -> Option<config::Entry<'_>> {
        let mut out = RawEntry { value: Bytes::text(""), origin: Bytes::text(""), trusted: false };
        // SAFETY: A `RawSource` exists only inside `lend`, whose source owns the strings.
        unsafe {
            (self.lookup)(self.context, Bytes::text(name), &mut out).then(|| config::Entry {
                value: out.value.get_text(),
                origin: out.origin.get_text(),
                trusted: out.trusted,
            })
        }
    }
}
