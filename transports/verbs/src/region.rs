//! Registered ranges of memory.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ucs::Result;
use uct::DmaBuffer;

use crate::Port;
use crate::cache::make_room_for;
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
        // SAFETY: The caller keeps the memory valid.
        unsafe { Self::through(port, None, start, length, access) }
    }

    /// Registers as [`Self::new`] does, but takes the pages from `dmabuf` if that is given.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub(crate) unsafe fn through(
        port: &Port,
        dmabuf: Option<DmaBuffer<'_>>,
        start: *mut u8,
        length: usize,
        access: u32,
    ) -> Result<Self> {
        let domain = port.domain.clone();
        let &Functions { ibv_reg_mr, ibv_reg_dmabuf_mr, ibv_dereg_mr, .. } =
            domain.device.functions;
        let (pd, access) = (domain.object.as_ptr(), access as c_int);
        // SAFETY: The caller keeps the memory valid, and the domain outlives the region.
        let register = || unsafe {
            let raw = match (dmabuf, ibv_reg_dmabuf_mr) {
                (None, _) => ibv_reg_mr(pd, start.cast(), length, access),
                (Some(DmaBuffer { descriptor, offset }), Some(register)) => register(
                    pd,
                    offset,
                    length,
                    start.addr() as u64,
                    descriptor.as_raw_fd(),
                    access,
                ),
                (Some(_), None) => {
                    return Err(ucs::error!(Unsupported, "a dmabuf needs rdma-core 34 or later"));
                }
            };
            Object::new(raw, ibv_dereg_mr).map_err(|error| {
                let kind = if dmabuf.is_some() { " of a dmabuf" } else { "" };
                cannot_pin(
                    format_args!("register {length} bytes{kind} with {}", port.name()),
                    error,
                )
            })
        };
        Ok(Self { object: make_room_for(register)?, _domain: domain })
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
