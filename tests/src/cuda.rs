//! The CUDA driver of the tests: the simulated one or, with `TEST_REAL_GPU` set, the host's.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, OnceLock};

use ucp::GpuBuffer;

/// The size of each chunk of [`chunks`].
pub const CHUNK: usize = 2 << 20;

/// Loads the driver, as a program that uses CUDA would have.
pub fn load() -> *mut c_void {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    let library = *LIBRARY.get_or_init(|| {
        let path = match std::env::var_os("TEST_REAL_GPU") {
            Some(_) => "libcuda.so.1".into(),
            None => std::env::current_exe().unwrap().with_file_name("libsimulated_cuda.so"),
        };
        let name = CString::new(path.as_os_str().as_bytes()).unwrap();
        // SAFETY: The driver's initializers have no preconditions.
        let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        assert!(!library.is_null(), "cannot load {}", path.display());
        library.expose_provenance()
    });
    std::ptr::with_exposed_provenance_mut(library)
}

/// Calls a function of the driver, which must succeed.
///
/// # Safety
/// The function must take these integers and pointers.
#[track_caller]
pub unsafe fn call(name: &CStr, arguments: &[usize]) {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> i32;
    let [a, b, c, d, e] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: The arguments travel in registers, and a function ignores those that it lacks.
    let code = unsafe {
        let function = libc::dlsym(load(), name.as_ptr());
        std::mem::transmute::<*mut c_void, Option<Function>>(function).unwrap()(a, b, c, d, e)
    };
    assert_eq!(code, 0, "{name:?} failed");
}

/// Calls a function that stores a word through its first argument, and returns that word.
///
/// # Safety
/// As for [`call`].
#[track_caller]
pub unsafe fn make(name: &CStr, arguments: &[usize]) -> usize {
    let mut made = 0usize;
    // SAFETY: The caller passes the other arguments that the function takes.
    unsafe { call(name, &[&[(&raw mut made).expose_provenance()], arguments].concat()) };
    made
}

/// A buffer on the GPU `device` that holds `bytes`.
pub fn upload(device: u32, bytes: &[u8]) -> GpuBuffer {
    load();
    let buffer = GpuBuffer::new(device, bytes.len()).unwrap();
    buffer.write(0, bytes).map(|()| buffer).unwrap()
}

/// What `buffer` holds.
pub fn download(buffer: &GpuBuffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(0, &mut bytes).map(|()| bytes).unwrap()
}

/// Maps `count` new chunks side by side on GPU 0, as PyTorch's expandable segments are. They replace
/// those of the last call, at the same address. `handle_types` are the `CUmemAllocationHandleType`s.
pub fn chunks(count: usize, handle_types: i32) -> GpuBuffer {
    static RANGE: Mutex<(usize, usize)> = Mutex::new((0, 0));
    let _context = upload(0, &[]);
    let (start, mapped) = &mut *RANGE.lock().unwrap();
    let (properties, access) = ([1, handle_types, 1, 0, 0, 0, 0, 0], [1, 0, 3]);
    // SAFETY: The arguments are those of `cuda.h`. The tests use no earlier buffer after this call.
    unsafe {
        if *start == 0 {
            *start = make(c"cuMemAddressReserve", &[64 * CHUNK]);
        }
        (0..*mapped).for_each(|index| call(c"cuMemUnmap", &[*start + index * CHUNK, CHUNK]));
        for index in 0..count {
            let handle = make(c"cuMemCreate", &[CHUNK, properties.as_ptr().expose_provenance()]);
            call(c"cuMemMap", &[*start + index * CHUNK, CHUNK, 0, handle]);
            call(c"cuMemRelease", &[handle]);
        }
        call(c"cuMemSetAccess", &[*start, count * CHUNK, access.as_ptr().expose_provenance(), 1]);
        *mapped = count;
        GpuBuffer::from_raw(*start as *mut u8, count * CHUNK, ()).unwrap()
    }
}

/// How often this process has called the simulated driver's function `name`. For `imports`, it is
/// the number of other processes' allocations that are mapped now.
pub fn count(name: &CStr) -> u64 {
    let mut count = 0u64;
    // SAFETY: The function takes a string, and stores a count.
    unsafe { call(c"simCount", &[name.as_ptr() as usize, (&raw mut count).expose_provenance()]) };
    count
}

/// Sets a condition of the simulated driver: its work is `held`, it has `faulted`, or it is `old`.
pub fn set(condition: &CStr, is_on: bool) {
    // SAFETY: The function takes a string and a flag.
    unsafe { call(c"simSet", &[condition.as_ptr() as usize, is_on.into()]) };
}
