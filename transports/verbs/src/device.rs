//! Finding and opening devices, and asking them about themselves.

use std::ffi::CStr;
use std::sync::Arc;
use std::{io, slice};

use ucs::{Error, OsContext, Result};

use crate::object::{LibraryFd, Object, check};
use crate::sys::{self, Functions};

pub(crate) struct DeviceList {
    functions: &'static Functions,
    entries: *mut *mut sys::ibv_device,
    count: usize,
}

impl DeviceList {
    /// Fails, with the reason, if there are none.
    pub(crate) fn new() -> Result<Self> {
        #[cfg(feature = "simulated")]
        let functions = crate::simulated::functions().map_or_else(Functions::system, Ok)?;
        #[cfg(not(feature = "simulated"))]
        let functions = Functions::system()?;
        let mut count = 0;
        // SAFETY: This has no preconditions.
        let entries = unsafe { (functions.ibv_get_device_list)(&mut count) };
        if entries.is_null() {
            let error = io::Error::last_os_error();
            return Err(match error.raw_os_error() {
                Some(libc::ENOSYS) => {
                    ucs::error!(NoDevice, "the kernel has no RDMA support; is ib_uverbs loaded?")
                }
                _ => ucs::error!(NoDevice, "cannot list the RDMA devices: {error}"),
            });
        }
        let list = Self { functions, entries, count: count as usize };
        match count {
            0 => Err(ucs::error!(NoDevice, "libibverbs finds no RDMA device; see ibv_devices")),
            _ => Ok(list),
        }
    }

    fn entries(&self) -> &[*mut sys::ibv_device] {
        // SAFETY: The library gave that many, which live until the list is freed.
        unsafe { slice::from_raw_parts(self.entries, self.count) }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = String> {
        // SAFETY: Each entry is alive, and its name ends in a zero.
        let name =
            |&entry: &*mut sys::ibv_device| unsafe { CStr::from_ptr((*entry).name.as_ptr()) };
        self.entries().iter().map(move |entry| name(entry).to_string_lossy().into_owned())
    }

    pub(crate) fn open(&self, name: &str) -> Result<Arc<Device>> {
        let Some(index) = self.names().position(|other| other == name) else {
            return Err(ucs::error!(NoDevice, "there is no RDMA device {name}"));
        };
        let (functions, entry) = (self.functions, self.entries()[index]);
        // SAFETY: The entry is alive.
        if unsafe { (*entry).transport_type } != sys::IBV_TRANSPORT_IB {
            return Err(ucs::error!(
                Unsupported,
                "it speaks neither InfiniBand nor RoCE, but iWARP or a protocol of its own, as EFA does"
            ));
        }
        // SAFETY: The entry is alive, and `ibv_close_device` destroys what the other verb opens.
        let context =
            unsafe { Object::new((functions.ibv_open_device)(entry), functions.ibv_close_device) };
        let context = context.map_err(|error| {
            ucs::error!(NoDevice, "cannot open {name}: {error}; check access to /dev/infiniband")
        })?;
        let (raw, mut attributes) = (context.as_ptr(), sys::ibv_device_attr::default());
        // SAFETY: The context is open, and outlives the two descriptors' wrappers.
        let (code, commands, events) = unsafe {
            let code = check((functions.ibv_query_device)(raw, &mut attributes));
            (code, LibraryFd::new((*raw).cmd_fd), LibraryFd::new((*raw).async_fd))
        };
        code.or_cannot(format_args!("query {name}"))?;
        let (name, events) = (name.to_owned(), events.nonblocking()?);
        Ok(Arc::new(Device { events, _commands: commands, context, functions, name, attributes }))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: The list is ours, and an open device does not need it.
        unsafe { (self.functions.ibv_free_device_list)(self.entries) };
    }
}

/// An open adapter.
pub struct Device {
    pub(crate) events: LibraryFd,
    _commands: LibraryFd,
    pub(crate) context: Object<sys::ibv_context>,
    pub(crate) functions: &'static Functions,
    name: String,
    attributes: sys::ibv_device_attr,
}

impl Device {
    /// Returns the device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the device's limits.
    pub fn attributes(&self) -> &sys::ibv_device_attr {
        &self.attributes
    }

    /// Looks up a data-path function in the context's table.
    pub(crate) fn operation<F>(&self, pick: fn(&sys::ibv_context_ops) -> Option<F>) -> Result<F> {
        // SAFETY: The context is open, and its table does not change.
        pick(unsafe { &(*self.context.as_ptr()).ops })
            .ok_or_else(|| ucs::error!(Unsupported, "the provider of {} lacks a verb", self.name))
    }

    pub(crate) fn query_port(&self, port: u8) -> Result<sys::ibv_port_attr> {
        let (context, mut attributes) = (self.context.as_ptr(), sys::ibv_port_attr::default());
        // SAFETY: The context is open.
        check(unsafe { (self.functions.ibv_query_port)(context, port, &mut attributes) })
            .or_cannot(format_args!("query port {port} of {}", self.name))?;
        Ok(attributes)
    }

    /// The entry of a port's GID table, unless it is empty.
    pub(crate) fn query_gid(&self, port: u8, index: u8) -> Option<sys::ibv_gid_entry> {
        let (query, mut entry) = (self.functions._ibv_query_gid_ex, sys::ibv_gid_entry::default());
        let (context, size) = (self.context.as_ptr(), size_of_val(&entry));
        // SAFETY: The context is open, and the entry has that size.
        let code = unsafe { query(context, port.into(), index.into(), &mut entry, 0, size) };
        (code == 0 && entry.gid != sys::ibv_gid::default()).then_some(entry)
    }

    pub(crate) fn query_pkey(&self, port: u8, index: u16) -> Option<u16> {
        let (query, mut key) = (self.functions.ibv_query_pkey, 0);
        // SAFETY: The context is open.
        let code = unsafe { query(self.context.as_ptr(), port, index.into(), &mut key) };
        (code == 0).then_some(u16::from_be(key))
    }
}

/// The scope within which queue pairs may use registered memory.
pub struct ProtectionDomain {
    pub(crate) object: Object<sys::ibv_pd>,
    pub(crate) device: Arc<Device>,
}

impl ProtectionDomain {
    pub(crate) fn new(device: Arc<Device>) -> Result<Arc<Self>> {
        let &Functions { ibv_alloc_pd, ibv_dealloc_pd, .. } = device.functions;
        // SAFETY: The context is open, and outlives the domain.
        let object = unsafe { Object::new(ibv_alloc_pd(device.context.as_ptr()), ibv_dealloc_pd) };
        let object = object.map_err(|error| Error::os("allocate a protection domain", error))?;
        Ok(Arc::new(Self { object, device }))
    }
}
