//! The program's CUDA contexts, and the streams and events that we keep in each.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::AtomicUsize;

use parking_lot::{Mutex, RwLock};
use ucs::fork::PerProcess;
use ucs::{Pages, Result, log_debug};

use crate::driver::{Driver, Handle, call, code};
use crate::loaded::is_loaded;

const SYNC_MEMOPS: u32 = 0x80;
const CAPTURE_MODE_RELAXED: c_int = 2;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const DMA_BUF_SUPPORTED: c_int = 124;

/// Every context that we have met. The program may destroy one at any time, which frees our streams
/// and events in it, so we never destroy those ourselves.
static KNOWN: PerProcess<RwLock<Vec<&'static Gpu>>> = PerProcess::new();

/// A context on a GPU.
#[derive(Debug)]
pub struct Gpu {
    context: Handle,
    /// The driver reuses the handle of a destroyed context, but not its id.
    pub(crate) id: u64,
    pub(crate) ordinal: c_int,
    streams: Mutex<Vec<Handle>>,
    events: Mutex<Vec<Handle>>,
    /// The pinned [fragments](crate::Fragment) that are free, and the number that have been pinned.
    pub(crate) fragments: Mutex<Vec<Pages>>,
    pub(crate) pinned: AtomicUsize,
}

impl Gpu {
    /// The device's number in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal as u32
    }

    /// The primary context of the device `ordinal`. This loads and starts CUDA.
    pub fn start(ordinal: u32) -> Result<&'static Self> {
        Driver::start()?;
        let (ordinal, mut context) = (ordinal.try_into().unwrap_or(-1), Handle::default());
        // SAFETY: The call stores one handle. The reference is kept for good.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, ordinal)) }
            .map_err(|error| error.context(format_args!("GPU {ordinal}")))?;
        Ok(Self::of(context, ordinal))
    }

    /// This thread's context or else any primary one that is in use, if the program has started CUDA.
    pub fn running() -> Option<&'static Self> {
        let mut count = 0;
        // SAFETY: The call stores one number.
        (is_loaded() && unsafe { code!(cuDeviceGetCount(&mut count)) } == 0).then_some(())?;
        Self::current().or_else(|| (0..count).find_map(Self::primary))
    }

    /// A context for memory on the device `ordinal` that belongs to none.
    pub(crate) fn on(ordinal: c_int) -> Option<&'static Self> {
        Self::primary(ordinal)
            .or_else(|| Self::current().filter(|gpu| gpu.ordinal == ordinal))
            .or_else(|| Self::start(ordinal as u32).ok())
    }

    fn current() -> Option<&'static Self> {
        let (mut context, mut ordinal) = (Handle::default(), 0);
        // SAFETY: Each call stores one value. The second fails if there is no context.
        let code =
            unsafe { code!(cuCtxGetCurrent(&mut context)) | code!(cuCtxGetDevice(&mut ordinal)) };
        (code == 0).then(|| Self::of(context, ordinal))
    }

    fn primary(ordinal: c_int) -> Option<&'static Self> {
        let (mut flags, mut is_active, mut context) = (0, 0, Handle::default());
        // SAFETY: The calls store these values. The program's own reference keeps the context.
        unsafe {
            code!(cuDevicePrimaryCtxGetState(ordinal, &mut flags, &mut is_active));
            if is_active == 0 || code!(cuDevicePrimaryCtxRetain(&mut context, ordinal)) != 0 {
                return None;
            }
            code!(cuDevicePrimaryCtxRelease_v2(ordinal));
        }
        Some(Self::of(context, ordinal))
    }

    pub(crate) fn of(context: Handle, ordinal: c_int) -> &'static Self {
        let id = id_of(context);
        let is_it = |gpu: &&Self| (gpu.context, gpu.id) == (context, id);
        if let Some(gpu) = KNOWN.get().read().iter().copied().find(is_it) {
            return gpu;
        }
        let (streams, events, fragments, pinned) = Default::default();
        let gpu = Self { context, id, ordinal, streams, events, fragments, pinned };
        // This may wait for other threads' calls, so no lock is held.
        gpu.synchronize_memory_operations().unwrap_or_else(|error| log_debug!("{error}"));
        let mut known = KNOWN.get().write();
        for destroyed in known.extract_if(.., |gpu| gpu.context == context && gpu.id != id) {
            destroyed.fragments.lock().clear();
        }
        known.iter().copied().find(is_it).unwrap_or_else(|| {
            known.push(Box::leak(Box::new(gpu)));
            known[known.len() - 1]
        })
    }

    /// Makes the program's `cudaMemcpy` return only once the data has landed, as UCX does. Programs
    /// send a buffer straight after that call.
    fn synchronize_memory_operations(&self) -> Result<()> {
        let mut flags = 0;
        // SAFETY: The context is current, and the first call stores one value.
        self.enter(|| unsafe {
            call!(cuCtxGetFlags(&mut flags))?;
            if flags & SYNC_MEMOPS == 0 {
                call!(cuCtxSetFlags(flags | SYNC_MEMOPS))
            } else {
                Ok(())
            }
        })
    }

    /// Whether the program has not destroyed the context.
    pub(crate) fn is_alive(&self) -> bool {
        id_of(self.context) == self.id
    }

    /// Runs `calls` with the context current, and leaves the thread as it was. In the relaxed mode,
    /// a wait does not spoil a graph that another thread is capturing.
    pub(crate) fn enter<R>(&self, calls: impl FnOnce() -> Result<R>) -> Result<R> {
        if Driver::get().is_some_and(|driver| driver.cuCtxSetFlags.is_none()) {
            return Err(ucs::error!(
                Unsupported,
                "GPU memory needs a driver for CUDA 12.1 or later"
            ));
        }
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: The driver checks the context. The first exchange stores the mode for the second.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.context))?;
            code!(cuThreadExchangeStreamCaptureMode(&mut mode));
            let result = calls();
            code!(cuThreadExchangeStreamCaptureMode(&mut mode));
            code!(cuCtxPopCurrent_v2(&mut Handle::default()));
            result
        }
    }

    pub(crate) fn stream(&'static self) -> Result<Pooled> {
        // SAFETY: The context is current, and the call stores one handle.
        self.take(&self.streams, |new| unsafe { call!(cuStreamCreate(new, STREAM_NON_BLOCKING)) })
    }

    pub(crate) fn event(&'static self) -> Result<Pooled> {
        // SAFETY: The context is current, and the call stores one handle.
        self.take(&self.events, |new| unsafe { call!(cuEventCreate(new, EVENT_DISABLE_TIMING)) })
    }

    fn take(
        &self,
        pool: &'static Mutex<Vec<Handle>>,
        create: impl FnOnce(&mut Handle) -> Result<()>,
    ) -> Result<Pooled> {
        let mut handle = pool.lock().pop().unwrap_or_default();
        if handle == Handle::default() {
            self.enter(|| create(&mut handle))?;
        }
        Ok(Pooled { handle, pool })
    }

    /// Blocks until everything on `stream` has finished.
    pub(crate) fn wait(&self, stream: &Pooled) -> Result<()> {
        // SAFETY: The stream belongs to the current context.
        self.enter(|| unsafe { call!(cuStreamSynchronize(stream.handle)) })
    }

    pub(crate) fn has_dmabuf(&self) -> bool {
        has_dmabuf(self.ordinal)
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

/// A stream or an event, which goes back to its context's pool.
pub(crate) struct Pooled {
    pub handle: Handle,
    pool: &'static Mutex<Vec<Handle>>,
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.pool.lock().push(self.handle);
    }
}

/// Returns zero for a context that has been destroyed.
fn id_of(context: Handle) -> u64 {
    let mut id = 0;
    // SAFETY: The driver checks the context, and stores one number.
    unsafe { code!(cuCtxGetId(context, &mut id)) };
    id
}

fn has_dmabuf(ordinal: c_int) -> bool {
    let mut is_supported = 0;
    // SAFETY: The call stores one number.
    unsafe { code!(cuDeviceGetAttribute(&mut is_supported, DMA_BUF_SUPPORTED, ordinal)) };
    is_supported != 0
}

/// A GPU, as `ucx-info` shows it.
#[derive(Clone, Debug)]
pub struct Device {
    /// The product's name.
    pub name: String,
    /// The device's place on the PCI bus.
    pub bus_id: String,
    /// Whether its memory can be exported to an adapter as a dmabuf.
    pub has_dmabuf: bool,
}

/// Lists the GPUs by ordinal. This loads and initializes the driver, but makes no context.
pub fn devices() -> Result<Vec<Device>> {
    Driver::start()?;
    let mut count = 0;
    // SAFETY: The call stores one number.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    let describe = |ordinal| {
        let mut texts = [[0u8; 256]; 2];
        // SAFETY: Each call stores fewer bytes than its array has.
        unsafe {
            call!(cuDeviceGetName(texts[0].as_mut_ptr().cast(), 255, ordinal))?;
            call!(cuDeviceGetPCIBusId(texts[1].as_mut_ptr().cast(), 255, ordinal))?;
        }
        let [name, bus_id] = texts.map(|text| {
            CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
        });
        Ok(Device { name, bus_id, has_dmabuf: has_dmabuf(ordinal) })
    };
    (0..count).map(describe).collect()
}
