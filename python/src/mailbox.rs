//! Waking an asyncio loop from a thread that has no GIL.
#![forbid(unsafe_code)]

use std::mem;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;
use ucs::event::Signal;

use crate::error::Result;

/// The tokens of the requests that have news, behind a descriptor that is readable if there are any.
#[pyclass(frozen)]
pub struct Mailbox(Arc<(Signal, Mutex<Vec<u64>>)>);

#[pymethods]
impl Mailbox {
    #[new]
    fn new() -> Result<Self> {
        Ok(Self(Arc::new((Signal::new()?, Mutex::default()))))
    }

    fn fileno(&self) -> RawFd {
        self.0.0.as_fd().as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let (signal, tokens) = &*self.0;
        signal.clear();
        mem::take(&mut tokens.lock())
    }
}

impl Mailbox {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Delivery(Self(Arc::clone(&self.0)), token)).into()
    }
}

struct Delivery(Mailbox, u64);

impl Wake for Delivery {
    fn wake(self: Arc<Self>) {
        let (signal, tokens) = &*self.0.0;
        tokens.lock().push(self.1);
        signal.raise();
    }
}
