//! `libcuda.so.1` with three GPUs in software. It follows NVIDIA's documentation, and shares no
//! declaration with `uct-cuda`.
//!
//! It is strict where the real driver is, and where that would only misbehave:
//!
//! - The processor faults on a device address. An address is used again after a free.
//! - A copy happens late: at a wait, or after a delay. One on memory that was freed aborts.
//! - A call needs a current context, which must be that of its stream, event or opened handle.
//! - A process cannot open its own handle. GPU 2 reaches no other GPU, and has no dmabuf.
//!
//! Each function has the contract of the driver's. Those that start with `sim` are the tests' controls.
#![expect(unsafe_op_in_unsafe_fn, reason = "see above")]

mod contexts;
mod memory;
mod sharing;
mod streams;

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Condvar, Mutex};

const DEVICES: i32 = 3;
const ISOLATED: i32 = 2;

const INVALID_VALUE: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
const NOT_INITIALIZED: i32 = 3;
const INVALID_DEVICE: i32 = 101;
const INVALID_CONTEXT: i32 = 201;
const PEER_ACCESS_UNSUPPORTED: i32 = 217;
const INVALID_HANDLE: i32 = 400;
const NOT_FOUND: i32 = 500;
const NOT_READY: i32 = 600;
const ILLEGAL_ADDRESS: i32 = 700;
const NOT_SUPPORTED: i32 = 801;

type Result<T = ()> = std::result::Result<T, i32>;

#[derive(Default)]
struct Driver {
    /// The process that has called `cuInit`. A forked child cannot use the driver.
    process: u32,
    /// A context's handle is its index plus one. The primary ones come first.
    contexts: Vec<contexts::Context>,
    ranges: BTreeMap<u64, memory::Range>,
    reservations: BTreeMap<u64, usize>,
    handles: HashMap<u64, Arc<memory::Physical>>,
    streams: Vec<streams::Stream>,
    events: Vec<streams::Event>,
    last_id: u64,
    /// Whether work waits even after its delay, and whether it is dropped with an error.
    is_held: bool,
    has_faulted: bool,
    lacks_batches: bool,
    calls: HashMap<&'static str, u64>,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
static HAS_WORK: Condvar = Condvar::new();

fn require(condition: bool, code: i32) -> Result {
    if condition { Ok(()) } else { Err(code) }
}

fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> i32 {
    let mut driver = DRIVER.lock().unwrap();
    let driver = driver.get_or_insert_default();
    *driver.calls.entry(name).or_default() += 1;
    let is_ready =
        driver.process == std::process::id() || ["cuInit", "cuGetErrorName"].contains(&name);
    require(is_ready || name.starts_with("sim"), NOT_INITIALIZED)
        .and_then(|()| body(driver))
        .err()
        .unwrap_or(0)
}

/// Exports functions whose bodies get the locked driver, and may fail with a code.
macro_rules! export {
    ($(fn $name:ident($driver:pat $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            $crate::call(stringify!($name), |$driver| {
                $body;
                Ok(())
            })
        }
    )*};
}
use export;

impl Driver {
    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

export! {
    fn cuGetErrorName(_, code: i32, name: *mut *const c_char) {
        *name = match code {
            OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
            INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
            PEER_ACCESS_UNSUPPORTED => c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED",
            ILLEGAL_ADDRESS => c"CUDA_ERROR_ILLEGAL_ADDRESS",
            _ => return Err(INVALID_VALUE),
        }
        .as_ptr();
    }

    // Counts the calls of the function `name` or, for `imports`, the ranges of other processes that are mapped.
    fn simCount(driver, name: *const c_char, count: *mut u64) {
        *count = match CStr::from_ptr(name).to_str().unwrap() {
            "imports" => driver.ranges.values().filter(|it| it.physical.is_imported).count() as u64,
            name => driver.calls.get(name).copied().unwrap_or(0),
        };
    }

    // Turns one of the conditions `held`, `faulted` and `old` on or off.
    fn simSet(driver, name: *const c_char, is_on: i32) {
        *match CStr::from_ptr(name).to_bytes() {
            b"held" => &mut driver.is_held,
            b"faulted" => &mut driver.has_faulted,
            b"old" => &mut driver.lacks_batches,
            _ => return Err(INVALID_VALUE),
        } = is_on != 0;
        HAS_WORK.notify_all();
    }
}
