//! A bare `pthread`. A thread of the standard library maps a signal stack once it runs, and aborts
//! the process if there is no room for that.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

const STACK_SIZE: usize = 2 << 20;

/// A running thread. Dropping the value detaches the thread.
pub(crate) struct Thread(libc::pthread_t);

impl Thread {
    /// Starts a thread with every signal blocked, so that it takes none meant for the application.
    pub(crate) fn spawn<F: FnOnce() + Send + 'static>(work: F) -> io::Result<Self> {
        extern "C" fn run<F: FnOnce()>(work: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` made the box, and gave it to this thread.
            let work = unsafe { Box::from_raw(work.cast::<F>()) };
            // The panic hook has already reported any panic.
            let _ = catch_unwind(AssertUnwindSafe(work));
            ptr::null_mut()
        }

        let work = Box::into_raw(Box::new(work));
        let (mut id, mut attributes) = (0, MaybeUninit::uninit());
        let (mut all, mut mask) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: The attributes and the sets are initialised before they are read. The box goes to
        // the thread if that starts, and is taken back otherwise.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(
                attributes.as_mut_ptr(),
                STACK_SIZE + overhead(attributes.as_ptr()),
            );
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), mask.as_mut_ptr());
            let code = libc::pthread_create(&mut id, attributes.as_ptr(), run::<F>, work.cast());
            libc::pthread_sigmask(libc::SIG_SETMASK, mask.as_ptr(), ptr::null_mut());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            if code != 0 {
                drop(Box::from_raw(work));
                return Err(io::Error::from_raw_os_error(code));
            }
        }
        Ok(Self(id))
    }

    pub(crate) fn is_current(&self) -> bool {
        // SAFETY: `pthread_self` has no preconditions.
        self.0 == unsafe { libc::pthread_self() }
    }

    pub(crate) fn join(self) {
        // SAFETY: The thread has been neither joined nor detached.
        unsafe { libc::pthread_join(self.0, ptr::null_mut()) };
        mem::forget(self);
    }
}

/// What glibc takes out of a stack, which includes the whole program's thread-local variables.
///
/// # Safety
/// The attributes must be initialised.
unsafe fn overhead(attributes: *const libc::pthread_attr_t) -> usize {
    type Function = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    // SAFETY: `Function` is the symbol's type where it exists, and the attributes are initialised.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        mem::transmute::<*mut c_void, Option<Function>>(address).map_or(0, |it| it(attributes))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: The thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}
