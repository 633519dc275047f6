//! A value of the library inside a Python object.
#![forbid(unsafe_code)]

use std::mem;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ucs::fork::Process;

use crate::error::Result;
use crate::gil;

/// A value that is used and dropped only without the GIL, and never in a forked child.
pub struct Handle<T: Send> {
    process: Process,
    value: Mutex<Option<T>>,
}

impl<T: Send> Handle<T> {
    pub fn new(value: T) -> Self {
        Self { process: Process::current(), value: Mutex::new(Some(value)) }
    }

    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&T) -> Result<R> + Send,
    ) -> Result<R> {
        self.check_process()?;
        gil::without(py, || work(self.value.lock().as_ref().ok_or(ucp::Error::Closed)?))
    }

    /// Gives the value to `work`. Each later use fails as closed.
    pub fn consume<R: Send>(&self, py: Python<'_>, work: impl FnOnce(T) -> R + Send) -> Result<R> {
        self.check_process()?;
        gil::without(py, || {
            let value = self.value.lock().take();
            Ok(work(value.ok_or(ucp::Error::Closed)?))
        })
    }

    fn check_process(&self) -> Result<()> {
        Ok(self.process.is_current().then_some(()).ok_or(ucp::Error::Forked)?)
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.get_mut().take() {
            discard(self.process, value);
        }
    }
}

/// Drops a value that `process` made. A forked child leaks it, since its locks may be held for ever.
pub fn discard(process: Process, value: impl Send) {
    if process.is_current() {
        Python::attach(|py| gil::without(py, || drop(value)));
    } else {
        mem::forget(value);
    }
}
