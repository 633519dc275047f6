//! Releasing the GIL, and letting go of Python objects without it.
#![forbid(unsafe_code)]

use std::mem;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ucs::fork::PerProcess;

/// The objects that nothing uses any longer. A forked child could inherit the lock of pyo3's own list.
static UNUSED: PerProcess<Mutex<Vec<Py<PyAny>>>> = PerProcess::new();

/// A reference that any thread may drop, under any lock. The next [`without`] releases it.
pub struct Owner(Option<Py<PyAny>>);

impl From<Py<PyAny>> for Owner {
    fn from(object: Py<PyAny>) -> Self {
        Self(Some(object))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        UNUSED.get().lock().extend(self.0.take());
    }
}

/// Runs `work` without the GIL, and then releases the objects that are no longer in use.
pub fn without<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    let result = py.detach(work);
    // A finalizer may call this module, so the objects are dropped after the lock.
    let unused = mem::take(&mut *UNUSED.get().lock());
    drop(unused);
    result
}
