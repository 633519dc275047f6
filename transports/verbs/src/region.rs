//! Registered ranges of memory.

use std::ffi::c_int;
use std::sync::Arc;

use ucs::Result;

use crate::Port;
use crate::device::ProtectionDomain;
use crate::object::{Object, cannot_pin};
use crate::sys::{self, Functions};

/// Memory that is pinned, and that the device knows under a pair of keys.
pub struct MemoryRegion {
    object: Object<sys::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    /// Registers `length` bytes, at least one, with the `IBV_ACCESS_*` flags in `access`.
    ///
    /// # Safety
    /// The memory must stay valid for that access until the region is dropped.
    pub unsafe fn new(port: &Port, start: *mut u8, length: usize, access: u32) -> Result<Self> {
        let domain = port.domain.clone();
        let &Functions { ibv_reg_mr, ibv_dereg_mr, .. } = domain.device.functions;
        // SAFETY: The caller keeps the memory valid, and the domain outlives the region.
        let object = unsafe {
            let raw = ibv_reg_mr(domain.object.as_ptr(), start.cast(), length, access as c_int);
            Object::new(raw, ibv_dereg_mr)
        };
        let object = object.map_err(|error| {
            cannot_pin(format_args!("register {length} bytes with {}", port.name()), error)
        })?;
        Ok(Self { object, _domain: domain })
    }

    /// The key for our own work requests.
    pub fn lkey(&self) -> u32 {
        // SAFETY: The region is alive.
        unsafe { (*self.object.as_ptr()).lkey }
    }

    /// The key for a peer's work requests.
    pub fn rkey(&self) -> u32 {
        // SAFETY: The region is alive.
        unsafe { (*self.object.as_ptr()).rkey }
    }
}
