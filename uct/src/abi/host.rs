//! The host table. A plugin has its own statics, so it reaches the log and the service thread
//! through these functions.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ucs::event::{self, Interest, Task, Wait};
use ucs::logging::{self, Level};

use super::{Bytes, Handle, Object};
use crate::{Error, Result, Status};

/// The host's functions. Like the plugin's table, this one only grows at its end.
#[repr(C)]
pub(crate) struct Table {
    size: usize,
    log_enabled: extern "C" fn(u32) -> bool,
    log: unsafe extern "C" fn(u32, Bytes, Bytes),
    spawn: unsafe extern "C" fn(RawTask, &mut Object) -> i32,
}

/// This image's own functions. The host hands them to each plugin.
pub(crate) static OWN: Table =
    Table { size: size_of::<Table>(), log_enabled, log, spawn: spawn_here };

static HOST: OnceLock<&'static Table> = OnceLock::new();

fn host() -> &'static Table {
    HOST.get().unwrap_or(&&OWN)
}

/// Stores the host's table in a loaded plugin. A linked-in one already shares the host's statics.
pub(super) unsafe extern "C" fn initialize(table: &'static Table) {
    if !ptr::eq(table, &OWN) && HOST.set(table).is_ok() {
        logging::forward_to(
            |level| (host().log_enabled)(level as u32),
            // SAFETY: Both strings outlive the call.
            |level, target, text| unsafe {
                (host().log)(level as u32, Bytes::text(target), Bytes::text(text));
            },
        );
    }
}

/// A task on the service thread. Dropping it cancels the task, and waits if it is running.
#[derive(Debug)]
#[must_use = "dropping this cancels the task"]
#[doc(alias = "async_handler")]
pub struct Background {
    _handle: Object,
}

/// Runs `task` on the host's service thread, where it goes on while the worker does not progress.
pub fn spawn<T: Task>(task: T) -> Result<Background> {
    unsafe extern "C" fn run<T: Task>(task: Handle, out: &mut RawWait) -> bool {
        let now = Instant::now();
        // SAFETY: `spawn` paired this function with a `T`, which only the service thread runs.
        let task = unsafe { &mut *task.cast::<T>() };
        let Ok(Some(wait)) = catch_unwind(AssertUnwindSafe(|| task.run(now))) else { return false };
        if let Some((descriptor, interest)) = wait.descriptor {
            out.descriptor = descriptor;
            out.read = interest.contains(Interest::READ);
            out.write = interest.contains(Interest::WRITE);
        }
        if let Some(deadline) = wait.deadline {
            out.nanoseconds = deadline.saturating_duration_since(now).as_nanos() as u64;
        }
        true
    }

    let mut handle = Object::default();
    let task = RawTask { task: Object::new(task), run: run::<T> };
    // SAFETY: The task and its function belong together.
    match unsafe { (host().spawn)(task, &mut handle) } {
        0 => Ok(Background { _handle: handle }),
        code => Err(Error::new(Status::from_code(code), "cannot start the service thread")),
    }
}

#[repr(C)]
struct RawTask {
    task: Object,
    run: unsafe extern "C" fn(Handle, &mut RawWait) -> bool,
}

#[repr(C)]
struct RawWait {
    /// The descriptor to wait for, or a negative number for none.
    descriptor: RawFd,
    read: bool,
    write: bool,
    /// The time until the deadline, or `u64::MAX` for none.
    nanoseconds: u64,
}

impl Task for RawTask {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        let mut wait = RawWait { descriptor: -1, read: false, write: false, nanoseconds: u64::MAX };
        // SAFETY: The task and its function belong together.
        unsafe { (self.run)(self.task.handle, &mut wait) }.then(|| {
            let mut interest = Interest::empty();
            interest.set(Interest::READ, wait.read);
            interest.set(Interest::WRITE, wait.write);
            Wait {
                descriptor: (wait.descriptor >= 0).then_some((wait.descriptor, interest)),
                deadline: (wait.nanoseconds != u64::MAX)
                    .then(|| now + Duration::from_nanos(wait.nanoseconds)),
            }
        })
    }
}

unsafe extern "C" fn spawn_here(task: RawTask, out: &mut Object) -> i32 {
    match event::spawn(task) {
        Ok(handle) => {
            *out = Object::new(handle);
            0
        }
        Err(error) => error.status().code(),
    }
}

extern "C" fn log_enabled(level: u32) -> bool {
    catch_unwind(|| logging::enabled(level_from(level))).unwrap_or(false)
}

unsafe extern "C" fn log(level: u32, target: Bytes, text: Bytes) {
    // SAFETY: The plugin lends both strings for the call.
    let (target, text) = unsafe { (target.get_text(), text.get_text()) };
    // The application's logger may panic, and that must not unwind into the plugin.
    let _ = catch_unwind(|| logging::write(level_from(level), target, format_args!("{text}")));
}

fn level_from(number: u32) -> Level {
    Level::iter().find(|&level| level as u32 == number).unwrap_or(Level::Trace)
}
