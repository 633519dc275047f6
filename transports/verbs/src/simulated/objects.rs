//! The C objects of the simulated library, and the way from one of them to its adapter.

use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::MutexGuard;

use super::fabric::{Fabric, Hardware};
use super::{SharedFabric, Verb, lock};
use crate::sys;

/// What the library's callers see as a `T`.
#[repr(C)]
pub(super) struct Wrapped<T> {
    pub public: T,
    pub fabric: SharedFabric,
    pub adapter: usize,
    pub handle: u32,
    /// A context's command descriptor.
    pub descriptor: Option<OwnedFd>,
}

/// An object's view of the locked fabric.
pub(super) struct Call<'a> {
    pub fabric: MutexGuard<'a, Fabric>,
    pub adapter: usize,
    /// The handle of the object that the call was made on.
    pub handle: u32,
    shared: &'a SharedFabric,
}

impl Call<'_> {
    /// # Safety
    /// `object` must come from [`Self::make`], and outlive the call.
    pub(super) unsafe fn on<T>(object: *mut T) -> Self {
        // SAFETY: The caller passes a live `Wrapped<T>`.
        let Wrapped { fabric, adapter, handle, .. } = unsafe { &*object.cast::<Wrapped<T>>() };
        Self { fabric: lock(fabric), adapter: *adapter, handle: *handle, shared: fabric }
    }

    pub(super) fn hardware(&mut self) -> &mut Hardware {
        &mut self.fabric.adapters[self.adapter]
    }

    pub(super) fn refuses(&mut self, verb: Verb) -> bool {
        self.hardware().faults.refuse == Some(verb)
    }

    /// Makes an object from its handle, and gives both.
    pub(super) fn make<T>(&mut self, public: impl FnOnce(u32) -> T) -> (*mut T, u32) {
        self.hardware().counters.objects += 1;
        self.fabric.last_handle += 1;
        let (handle, fabric, adapter) =
            (self.fabric.last_handle, self.shared.clone(), self.adapter);
        let object = Wrapped { public: public(handle), fabric, adapter, handle, descriptor: None };
        (Box::into_raw(Box::new(object)).cast(), handle)
    }
}

/// # Safety
/// `object` must come from [`Call::make`], and be alive.
pub(super) unsafe fn handle_of<T>(object: *mut T) -> u32 {
    // SAFETY: The caller passes a live `Wrapped<T>`.
    unsafe { (*object.cast::<Wrapped<T>>()).handle }
}

/// Frees an object, after `forget` has taken it out of the fabric.
///
/// # Safety
/// `object` must come from [`Call::make`], and not be used again.
pub(super) unsafe fn destroy<T>(object: *mut T, forget: impl FnOnce(&mut Call<'_>, u32)) -> c_int {
    // SAFETY: The caller passes a boxed `Wrapped<T>`, and gives it up.
    unsafe {
        let mut call = Call::on(object);
        call.hardware().counters.objects -= 1;
        forget(&mut call, handle_of(object));
        drop(call);
        drop(Box::from_raw(object.cast::<Wrapped<T>>()));
    }
    0
}

/// What a verb that makes an object returns on failure.
pub(super) fn fail<T>(errno: c_int) -> *mut T {
    // SAFETY: This is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
    ptr::null_mut()
}

/// The entries of the device list, which are not counted as objects.
pub(super) fn device(fabric: &SharedFabric, adapter: usize) -> *mut sys::ibv_device {
    let transport_type = lock(fabric).adapters[adapter].model.transport;
    let mut public = sys::ibv_device { transport_type, ..Default::default() };
    let name = format!("sim{adapter}");
    public.name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
    let entry = Wrapped { public, fabric: fabric.clone(), adapter, handle: 0, descriptor: None };
    Box::into_raw(Box::new(entry)).cast()
}
