//! The functions of `libcuda.so.1`, with the types and constants of `cuda.h` that they need.
#![expect(non_snake_case, reason = "these are the driver's names")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{mem, ptr};

use ucs::{Error, Result, Status};

pub(crate) const LIBRARY: &CStr = c"libcuda.so.1";

pub(crate) type Code = c_int;
pub(crate) const OUT_OF_MEMORY: Code = 2;
pub(crate) const NOT_READY: Code = 600;
pub(crate) const NOT_SUPPORTED: Code = 801;

/// A context, a stream or an event.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Handle(pub usize);

/// The values of `CUpointer_attribute`.
pub(crate) mod attribute {
    pub(crate) const CONTEXT: i32 = 1;
    pub(crate) const MEMORY_TYPE: i32 = 2;
    pub(crate) const BUFFER_ID: i32 = 7;
    pub(crate) const IS_MANAGED: i32 = 8;
    pub(crate) const DEVICE_ORDINAL: i32 = 9;
    pub(crate) const ALLOWED_HANDLE_TYPES: i32 = 14;
    pub(crate) const MEMPOOL_HANDLE: i32 = 17;
}

pub(crate) const HANDLE_TYPE_FD: c_int = 1;
pub(crate) const HANDLE_TYPE_FABRIC: c_int = 8;

/// A `CUipcMemHandle` or a `CUmemFabricHandle`.
#[repr(C)]
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct SharedHandle([u64; 8]);

/// A `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct AccessDescription {
    pub location_type: c_int,
    pub location: c_int,
    pub flags: c_int,
}

/// A `CUmemcpyAttributes`.
#[repr(C)]
pub(crate) struct CopyAttributes {
    pub source_access_order: c_int,
    pub location_hints: [c_int; 4],
    pub flags: c_uint,
}

pub(crate) type StreamCallback = unsafe extern "C" fn(Handle, Code, *mut c_void);

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*);)*) => {
        /// A function is `None` if the driver is too old to have it.
        pub(crate) struct Driver {
            $(pub $name: Option<unsafe extern "C" fn($($argument),*) -> Code>,)*
        }

        impl Driver {
            /// # Safety
            /// `library` must be a handle to the driver that is never closed.
            unsafe fn resolve(library: *mut c_void) -> Self {
                Self {$(
                    // SAFETY: The handle stays open, and a symbol's name fixes its signature.
                    $name: unsafe {
                        type Function = unsafe extern "C" fn($($argument),*) -> Code;
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(library, name))
                    },
                )*}
            }
        }
    };
}

functions! {
    fn cuInit(c_uint);
    fn cuGetErrorName(Code, *mut *const c_char);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGetName(*mut c_char, c_int, c_int);
    fn cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    fn cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    fn cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    fn cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    fn cuDevicePrimaryCtxRelease_v2(c_int);
    fn cuCtxGetCurrent(*mut Handle);
    fn cuCtxGetDevice(*mut c_int);
    fn cuCtxGetId(Handle, *mut u64);
    fn cuCtxGetFlags(*mut c_uint);
    fn cuCtxSetFlags(c_uint);
    fn cuCtxPushCurrent_v2(Handle);
    fn cuCtxPopCurrent_v2(*mut Handle);
    fn cuThreadExchangeStreamCaptureMode(*mut c_int);
    fn cuPointerGetAttributes(c_uint, *const c_int, *const *mut u64, u64);
    fn cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
    fn cuMemGetHandleForAddressRange(*mut c_int, u64, usize, c_int, u64);
    fn cuMemAlloc_v2(*mut u64, usize);
    fn cuMemAllocManaged(*mut u64, usize, c_uint);
    fn cuMemFree_v2(u64);
    fn cuMemHostRegister_v2(*mut u8, usize, c_uint);
    fn cuStreamCreate(*mut Handle, c_uint);
    fn cuStreamSynchronize(Handle);
    fn cuStreamAddCallback(Handle, StreamCallback, *mut c_void, c_uint);
    fn cuEventCreate(*mut Handle, c_uint);
    fn cuEventRecord(Handle, Handle);
    fn cuEventQuery(Handle);
    fn cuMemsetD8Async(u64, u8, usize, Handle);
    fn cuMemcpyAsync(u64, u64, usize, Handle);
    fn cuMemcpyBatchAsync(
        *const u64, *const u64, *const usize, usize, *const CopyAttributes, *const usize, usize,
        *mut usize, Handle
    );
    fn cuIpcGetMemHandle(*mut SharedHandle, u64);
    fn cuIpcOpenMemHandle_v2(*mut u64, SharedHandle, c_uint);
    fn cuIpcCloseMemHandle(u64);
    fn cuMemRetainAllocationHandle(*mut u64, u64);
    fn cuMemRelease(u64);
    fn cuMemExportToShareableHandle(*mut c_void, u64, c_int, u64);
    fn cuMemImportFromShareableHandle(*mut u64, *const c_void, c_int);
    fn cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    fn cuMemAddressFree(u64, usize);
    fn cuMemMap(u64, usize, usize, u64, u64);
    fn cuMemUnmap(u64, usize);
    fn cuMemSetAccess(u64, usize, *const AccessDescription, usize);
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Calls a function of the driver, and returns its [`Code`]. Using this is unsafe.
macro_rules! code {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match $crate::driver::Driver::get().and_then(|driver| driver.$name) {
            Some(function) => function($($argument),*),
            None => $crate::driver::NOT_SUPPORTED,
        }
    };
}

/// Calls a function of the driver, and names it in any error. Using this is unsafe.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($name), $crate::driver::code!($name($($argument),*)))
    };
}

pub(crate) use {call, code};

impl Driver {
    /// The driver, if one of the other functions here has found it.
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        DRIVER.get()
    }

    /// The driver, if the program has loaded it.
    pub(crate) fn loaded() -> Option<&'static Self> {
        Self::open(libc::RTLD_NOLOAD).ok()?
    }

    /// Loads and initializes the driver, for a program that has asked for a GPU.
    pub(crate) fn start() -> Result<()> {
        Self::open(0)?;
        // SAFETY: The call has no preconditions.
        unsafe { call!(cuInit(0)) }
    }

    /// With `RTLD_NOLOAD`, the dynamic linker reports no error if it finds a file that is not loaded.
    pub(crate) fn open(flags: c_int) -> Result<Option<&'static Self>> {
        if let Some(driver) = Self::get() {
            return Ok(Some(driver));
        }
        // SAFETY: The driver's initializers have no preconditions, and the handle is never closed.
        unsafe {
            let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | flags);
            if !library.is_null() {
                return Ok(Some(DRIVER.get_or_init(|| Self::resolve(library))));
            }
            match libc::dlerror().as_ref() {
                Some(text) => {
                    let text = CStr::from_ptr(text).to_string_lossy();
                    Err(ucs::error!(NoDevice, "there is no CUDA driver ({text})"))
                }
                None => Ok(None),
            }
        }
    }
}

#[inline]
pub(crate) fn check(function: &str, code: Code) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(function, code)) }
}

#[cold]
fn failure(function: &str, code: Code) -> Error {
    let mut name = ptr::null();
    // SAFETY: The driver stores a static string, or leaves the pointer null.
    let name = unsafe {
        code!(cuGetErrorName(code, &mut name));
        name.as_ref().map_or("an unknown error".into(), |it| CStr::from_ptr(it).to_string_lossy())
    };
    let status = match code {
        OUT_OF_MEMORY => Status::NoMemory,
        NOT_SUPPORTED => Status::Unsupported,
        _ => Status::Io,
    };
    Error::new(status, format!("{function} failed with {name} ({code})"))
}
