//! The table of the library's exported functions, and filling it at run time.

use std::ffi::{CStr, c_int, c_void};
use std::mem;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use ucs::Result;

use super::*;

const LIBRARY: &str = "libibverbs.so.1";

/// The arguments are a domain, an offset, a length, the first byte's address, a descriptor and flags.
type RegisterDmaBuffer =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

macro_rules! functions {
    ($($version:literal fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The control path. The data path is in each context's [`ibv_context_ops`].
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// This is `None` before rdma-core 34.
            pub ibv_reg_dmabuf_mr: Option<RegisterDmaBuffer>,
        }

        impl Functions {
            /// # Safety
            /// `library` must be a handle to libibverbs that is never closed.
            unsafe fn resolve(library: *mut c_void) -> Result<Self> {
                Ok(Self {
                    $($name: {
                        type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                        let name = concat!(stringify!($name), "\0").as_bytes();
                        let name = CStr::from_bytes_with_nul(name).expect("it ends in a zero");
                        // SAFETY: The handle stays open, and the version fixes the signature.
                        unsafe {
                            let address = symbol(library, name, $version)?;
                            mem::transmute::<*mut c_void, Function>(address)
                        }
                    },)*
                    // SAFETY: The handle stays open, and the version fixes the signature.
                    ibv_reg_dmabuf_mr: unsafe {
                        let address = symbol(library, c"ibv_reg_dmabuf_mr", c"IBVERBS_1.12").ok();
                        address.map(|it| mem::transmute::<*mut c_void, RegisterDmaBuffer>(it))
                    },
                })
            }
        }
    };
}

// Most names also exist at IBVERBS_1.0, with other structures.
functions! {
    c"IBVERBS_1.1" fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    c"IBVERBS_1.1" fn ibv_free_device_list(*mut *mut ibv_device);
    c"IBVERBS_1.1" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    c"IBVERBS_1.1" fn ibv_close_device(*mut ibv_context) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    c"IBVERBS_1.1" fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    c"IBVERBS_1.11"
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    c"IBVERBS_1.1" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    c"IBVERBS_1.1" fn ibv_ack_async_event(*mut ibv_async_event);
    c"IBVERBS_1.1" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    c"IBVERBS_1.1" fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    c"IBVERBS_1.1" fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    c"IBVERBS_1.1" fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    c"IBVERBS_1.0" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    c"IBVERBS_1.0" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    c"IBVERBS_1.1" fn ibv_create_cq(
        *mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int
    ) -> *mut ibv_cq;
    c"IBVERBS_1.1" fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    c"IBVERBS_1.1" fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    c"IBVERBS_1.1"
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    c"IBVERBS_1.1" fn ibv_ack_cq_events(*mut ibv_cq, u32);
    c"IBVERBS_1.1" fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    c"IBVERBS_1.1" fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    c"IBVERBS_1.1" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    c"IBVERBS_1.1" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    c"IBVERBS_1.1" fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    c"IBVERBS_1.1" fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    c"IBVERBS_1.1" fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
}

impl Functions {
    /// The functions of the system's libibverbs, which is opened once and never closed.
    pub fn system() -> Result<&'static Self> {
        static SYSTEM: OnceLock<Result<Functions>> = OnceLock::new();
        SYSTEM.get_or_init(|| Self::load(LIBRARY)).as_ref().map_err(Clone::clone)
    }

    fn load(file: &str) -> Result<Self> {
        // SAFETY: The initialisers of libibverbs have no preconditions.
        let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            ucs::error!(NoDevice, "{cause}; install rdma-core (libibverbs1 and ibverbs-providers)")
        })?;
        let library = library.into_raw();
        // SAFETY: The handle is not closed.
        unsafe { Self::resolve(library).inspect(|_| make_forks_safe(library)) }
    }
}

/// Before Linux 5.12, a `fork` can leave the adapter with the child's copy of a registered page.
///
/// # Safety
/// `library` must be an open handle to libibverbs.
unsafe fn make_forks_safe(library: *mut c_void) {
    if crate::kernel_version() >= (5, 12) {
        return;
    }
    // SAFETY: The handle is open, and the version fixes the signature.
    let code = unsafe {
        let address = symbol(library, c"ibv_fork_init", c"IBVERBS_1.1");
        address.map(|it| mem::transmute::<*mut c_void, unsafe extern "C" fn() -> c_int>(it)())
    };
    if code != Ok(0) {
        ucs::log_warn!("on this kernel a fork can damage RDMA transfers; set RDMAV_FORK_SAFE=1");
    }
}

/// # Safety
/// `library` must be an open handle.
unsafe fn symbol(library: *mut c_void, name: &CStr, version: &CStr) -> Result<*mut c_void> {
    // SAFETY: The handle is open, and both names are C strings.
    let address = unsafe { libc::dlvsym(library, name.as_ptr(), version.as_ptr()) };
    if address.is_null() {
        let (name, version) = (name.to_string_lossy(), version.to_string_lossy());
        let advice = "rdma-core 32 or later is needed";
        return Err(ucs::error!(Unsupported, "{LIBRARY} lacks {name}@{version}; {advice}"));
    }
    Ok(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_its_package() {
        let error = Functions::load("libibverbs-absent.so.1").map(drop).unwrap_err();
        assert!(error.message().starts_with("libibverbs-absent.so.1: cannot open"), "{error}");
        assert!(error.message().contains("install rdma-core"), "{error}");
    }

    #[test]
    fn a_missing_symbol_is_named_with_its_version() {
        let error = Functions::load("libc.so.6").map(drop).unwrap_err();
        assert!(error.message().contains("lacks ibv_get_device_list@IBVERBS_1.1"), "{error}");
    }
}
