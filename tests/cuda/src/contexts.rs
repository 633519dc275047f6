//! Devices and contexts.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;

use crate::*;

#[derive(Default)]
pub(crate) struct Context {
    pub device: i32,
    /// This is zero while the context does not exist.
    pub id: u64,
    references: u32,
    flags: u32,
}

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
}

fn check_device(device: i32) -> Result<usize> {
    require((0..DEVICES).contains(&device), INVALID_DEVICE).map(|()| device as usize + 1)
}

unsafe fn write_text(text: String, room: *mut c_char, size: i32) {
    libc::snprintf(room, size as usize, c"%.*s".as_ptr(), text.len() as i32, text.as_ptr());
}

impl Driver {
    pub(crate) fn context(&mut self, handle: usize) -> Result<&mut Context> {
        self.contexts.get_mut(handle.wrapping_sub(1)).filter(|it| it.id != 0).ok_or(INVALID_CONTEXT)
    }

    /// The handle of the thread's context.
    pub(crate) fn current(&mut self) -> Result<usize> {
        let handle = STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0));
        self.context(handle).map(|_| handle)
    }

    pub(crate) fn current_context(&mut self) -> Result<&mut Context> {
        self.current().and_then(|handle| self.context(handle))
    }

    fn destroy(&mut self, handle: usize) -> Result {
        *self.context(handle)? = Context::default();
        self.ranges.retain(|_, range| range.context != handle);
        Ok(())
    }
}

export! {
    fn cuInit(driver, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        if driver.process == 0 {
            driver.process = std::process::id();
            driver.contexts.resize_with(DEVICES as usize, Context::default);
            std::thread::spawn(streams::run_late);
        }
        require(driver.process == std::process::id(), NOT_INITIALIZED)?;
    }

    fn cuDeviceGetCount(_, count: *mut i32) {
        *count = DEVICES;
    }

    fn cuDeviceGetName(_, name: *mut c_char, size: i32, device: i32) {
        check_device(device)?;
        write_text("Simulated GPU".into(), name, size);
    }

    fn cuDeviceGetPCIBusId(_, name: *mut c_char, size: i32, device: i32) {
        write_text(format!("0000:{:02x}:00.0", check_device(device)?), name, size);
    }

    fn cuDeviceGetAttribute(_, value: *mut i32, attribute: i32, device: i32) {
        const DMA_BUF_SUPPORTED: i32 = 124;
        check_device(device).and(require(attribute == DMA_BUF_SUPPORTED, INVALID_VALUE))?;
        *value = (device != ISOLATED).into();
    }

    fn cuDevicePrimaryCtxGetState(driver, device: i32, flags: *mut u32, is_active: *mut i32) {
        let context = driver.context(check_device(device)?);
        (*flags, *is_active) = context.map_or((0, 0), |context| (context.flags, 1));
    }

    fn cuDevicePrimaryCtxRetain(driver, context: *mut usize, device: i32) {
        *context = check_device(device)?;
        if driver.context(*context).is_err() {
            driver.contexts[device as usize] = Context { device, id: driver.new_id(), ..Context::default() };
        }
        driver.context(*context)?.references += 1;
    }

    fn cuDevicePrimaryCtxRelease_v2(driver, device: i32) {
        let handle = check_device(device)?;
        driver.context(handle)?.references -= 1;
        if driver.context(handle)?.references == 0 {
            driver.destroy(handle)?;
        }
    }

    fn cuCtxCreate_v2(driver, context: *mut usize, flags: u32, device: i32) {
        check_device(device)?;
        let new = Context { device, id: driver.new_id(), references: 1, flags };
        driver.contexts.pop_if(|last| last.id == 0);
        driver.contexts.resize_with(driver.contexts.len().max(DEVICES as usize), Context::default);
        driver.contexts.push(new);
        *context = driver.contexts.len();
        STACK.with_borrow_mut(|stack| stack.push(*context));
    }

    fn cuCtxDestroy_v2(driver, context: usize) {
        driver.destroy(context)?;
        STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
    }

    fn cuCtxPushCurrent_v2(driver, context: usize) {
        driver.context(context)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
    }

    fn cuCtxPopCurrent_v2(_, context: *mut usize) {
        *context = STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
    }

    fn cuCtxGetCurrent(driver, context: *mut usize) {
        *context = driver.current().unwrap_or(0);
    }

    fn cuCtxGetDevice(driver, device: *mut i32) {
        *device = driver.current_context()?.device;
    }

    fn cuCtxGetId(driver, context: usize, id: *mut u64) {
        *id = driver.context(context)?.id;
    }

    fn cuCtxGetFlags(driver, flags: *mut u32) {
        *flags = driver.current_context()?.flags;
    }

    fn cuCtxSetFlags(driver, flags: u32) {
        driver.current_context()?.flags = flags;
    }

    fn cuThreadExchangeStreamCaptureMode(_, mode: *mut i32) {
        *mode = CAPTURE_MODE.replace(*mode);
    }
}
