//! `ucs_log_dispatch`, which ucxx calls and expects to get by linking `libucp.so.0`.
//!
//! Once this library is preloaded, UCX's own libraries call our function too. So if UCX's `libucs`
//! is loaded, the call is forwarded to it unchanged, and reaches the log handlers that programs
//! have pushed.
//!
//! Stable Rust cannot define a variadic function, and no language can pass `...` on. So the entry
//! is assembly: it saves the argument registers, and either restores them and jumps to UCX, or
//! returns after the message has gone to our log.

use std::arch::naked_asm;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use ucs::logging::{self, Level};

use crate::convert::text;

/// Longer messages are cut, as they are in UCX.
const LONGEST_MESSAGE: usize = 1024;

unsafe extern "C" {
    fn vsnprintf(room: *mut c_char, size: usize, format: *const c_char, list: *mut VaList)
    -> c_int;
}

/// The registers that hold the six named arguments.
#[repr(C)]
struct Named {
    file: *const c_char,
    line: usize,
    _function: *const c_char,
    level: usize,
    _component: *const c_void,
    format: *const c_char,
}

/// The `va_list` of the System V ABI.
#[cfg(target_arch = "x86_64")]
#[repr(C)]
struct VaList {
    general_offset: u32,
    vector_offset: u32,
    stack: *const u8,
    saved: *const Named,
}

#[cfg(target_arch = "x86_64")]
impl VaList {
    /// Six general registers were saved, all of them named, and then eight vector registers.
    fn new(saved: *const Named, stack: *const u8) -> Self {
        Self { general_offset: 48, vector_offset: 48, stack, saved }
    }
}

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    naked_asm!(
        ".cfi_startproc",
        "sub $184, %rsp; .cfi_adjust_cfa_offset 184",
        "mov %rdi, (%rsp); mov %rsi, 8(%rsp); mov %rdx, 16(%rsp)",
        "mov %rcx, 24(%rsp); mov %r8, 32(%rsp); mov %r9, 40(%rsp); mov %rax, 176(%rsp)",
        ".irp n,0,1,2,3,4,5,6,7; movaps %xmm\\n, 48+16*\\n(%rsp); .endr",
        "mov %rsp, %rdi; lea 192(%rsp), %rsi; call {dispatch}; mov %rax, %r11",
        ".irp n,0,1,2,3,4,5,6,7; movaps 48+16*\\n(%rsp), %xmm\\n; .endr",
        "mov (%rsp), %rdi; mov 8(%rsp), %rsi; mov 16(%rsp), %rdx",
        "mov 24(%rsp), %rcx; mov 32(%rsp), %r8; mov 40(%rsp), %r9; mov 176(%rsp), %rax",
        "add $184, %rsp; .cfi_adjust_cfa_offset -184",
        "test %r11, %r11; jz 2f; jmp *%r11",
        "2: ret",
        ".cfi_endproc",
        dispatch = sym dispatch,
        options(att_syntax),
    )
}

/// The `va_list` of Arm's procedure call standard.
#[cfg(target_arch = "aarch64")]
#[repr(C)]
struct VaList {
    stack: *const u8,
    general_end: *const u8,
    vector_end: *const u8,
    general_offset: i32,
    vector_offset: i32,
}

#[cfg(target_arch = "aarch64")]
impl VaList {
    /// Eight general registers were saved, six of them named, and then eight vector registers.
    fn new(saved: *const Named, stack: *const u8) -> Self {
        let [general_end, vector_end] = [64, 192].map(|end| saved.cast::<u8>().wrapping_add(end));
        Self { stack, general_end, vector_end, general_offset: -16, vector_offset: -128 }
    }
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    naked_asm!(
        "stp x29, x30, [sp, #-208]!; mov x29, sp",
        "stp x0, x1, [sp, #16]; stp x2, x3, [sp, #32]; stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
        "stp q0, q1, [sp, #80]; stp q2, q3, [sp, #112]; stp q4, q5, [sp, #144]; stp q6, q7, [sp, #176]",
        "add x0, sp, #16; add x1, sp, #208; bl {dispatch}; mov x16, x0",
        "ldp q0, q1, [sp, #80]; ldp q2, q3, [sp, #112]; ldp q4, q5, [sp, #144]; ldp q6, q7, [sp, #176]",
        "ldp x0, x1, [sp, #16]; ldp x2, x3, [sp, #32]; ldp x4, x5, [sp, #48]; ldp x6, x7, [sp, #64]",
        "ldp x29, x30, [sp], #208",
        "cbz x16, 2f; br x16",
        "2: ret",
        dispatch = sym dispatch,
    )
}

/// Returns UCX's function, or else logs the message and returns null. `stack` points to the
/// arguments that did not fit in registers.
unsafe extern "C" fn dispatch(saved: *const Named, stack: *const u8) -> *mut c_void {
    // A format may hold `%m`, which reads the caller's error number.
    let error_number = *libc::__errno_location();
    let theirs = function_of_ucx();
    *libc::__errno_location() = error_number;
    let Named { file, line, level, format, .. } = *saved;
    if theirs.is_null() && !format.is_null() {
        let mut room = [0; LONGEST_MESSAGE];
        vsnprintf(room.as_mut_ptr(), room.len() - 1, format, &mut VaList::new(saved, stack));
        // The caller has already filtered by its own level, so every message is logged.
        let level = match level as c_uint {
            0 | 1 => Level::Error,
            2 => Level::Warn,
            3 | 4 => Level::Info,
            5 => Level::Debug,
            _ => Level::Trace,
        };
        let [file, message] = [file, room.as_ptr()].map(|it| text(it, "").unwrap_or_default());
        let place = format!("{}:{}", file.rsplit('/').next().unwrap_or_default(), line as c_uint);
        logging::write_unfiltered(level, &place, &message);
    }
    theirs
}

/// Finds `ucs_log_dispatch` in UCX's `libucs`, if that is loaded. Python packages load the library
/// privately, and some rename it, so `RTLD_NEXT` would miss it.
unsafe fn function_of_ucx() -> *mut c_void {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    if FOUND.load(Ordering::Acquire).is_null() {
        let mut path = None::<CString>;
        libc::dl_iterate_phdr(Some(find_libucs), (&raw mut path).cast());
        let open = |path: CString| libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        // The handle is never closed, so the function stays valid.
        if let Some(library) = path.map(open).filter(|library| !library.is_null()) {
            FOUND.store(libc::dlsym(library, c"ucs_log_dispatch".as_ptr()), Ordering::Release);
        }
    }
    FOUND.load(Ordering::Acquire)
}

/// Stores the path of a loaded `libucs` in the `Option<CString>` at `path`, and ends the search.
unsafe extern "C" fn find_libucs(
    object: *mut libc::dl_phdr_info,
    _: usize,
    path: *mut c_void,
) -> c_int {
    let whole = CStr::from_ptr((*object).dlpi_name);
    let name = whole.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let is_it = name.starts_with(b"libucs.so") || name.starts_with(b"libucs-");
    *path.cast::<Option<CString>>() = is_it.then(|| whole.to_owned());
    is_it.into()
}
