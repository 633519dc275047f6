//! Noticing that the program has loaded the driver, at the cost of one comparison.
//!
//! A program may load CUDA at any time, and we neither hook the dynamic linker nor load CUDA
//! ourselves. But the linker appends each new library to a list. So we keep the last library of that
//! list loaded, and look for the driver again only when that has a successor.

use std::ffi::{CStr, CString, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::driver::Driver;

static NEVER: AtomicUsize = AtomicUsize::new(0);
static ALWAYS: AtomicUsize = AtomicUsize::new(1);

/// A word that is zero for as long as no address can be a GPU's.
static WATCHED: AtomicPtr<AtomicUsize> = AtomicPtr::new(ptr::from_ref(&NEVER).cast_mut());

/// The public start of the linker's `link_map`.
#[repr(C)]
struct LinkMap {
    address_name_and_dynamic: [usize; 3],
    next: AtomicUsize,
}

/// Whether this host has a CUDA driver, loaded or not.
pub fn has_driver() -> bool {
    Driver::open(libc::RTLD_NOLOAD).is_ok() || Path::new("/dev/nvidiactl").exists()
}

/// Makes [`may_be_loaded`] true from the moment at which the program loads the driver.
pub fn watch() {
    if has_driver() && look() {
        // UCX has found that setting a context's flags can deadlock later, amid the program's calls.
        crate::Gpu::running();
    }
}

/// Whether [`detect`](crate::detect) could find anything. This is false until [`watch`] is called.
#[inline(always)]
pub fn may_be_loaded() -> bool {
    // SAFETY: The word is static, or belongs to a library that is never unloaded.
    unsafe { &*WATCHED.load(Ordering::Acquire) }.load(Ordering::Relaxed) != 0
}

/// Whether the program has loaded the driver. This starts to [`watch`], so that it is cheap to ask again.
#[inline]
pub(crate) fn is_loaded() -> bool {
    let is_watched = || !ptr::eq(WATCHED.load(Ordering::Relaxed), &NEVER);
    Driver::get().is_some() || (may_be_loaded() || !is_watched()) && look()
}

#[cold]
fn look() -> bool {
    // The list is read first, so a driver that is loaded meanwhile comes after the watched library.
    let (last, is_loaded) = (keep_last_library(), Driver::loaded().is_some());
    let word = last.filter(|_| !is_loaded).map_or(&ALWAYS, |last| &last.next);
    WATCHED.store(ptr::from_ref(word).cast_mut(), Ordering::Release);
    is_loaded
}

fn keep_last_library() -> Option<&'static LinkMap> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, last: *mut c_void) -> c_int {
        // SAFETY: The linker passes a valid entry, and `last` is the string below.
        unsafe { *last.cast::<CString>() = CStr::from_ptr((*info).dlpi_name).to_owned() };
        0
    }
    let (mut name, mut map) = (CString::default(), ptr::null::<LinkMap>());
    // SAFETY: The handle is never closed, so the library and its entry stay.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut name).cast());
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if !library.is_null() {
            libc::dlinfo(library, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        }
        map.as_ref()
    }
}
