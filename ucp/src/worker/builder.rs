//! Building a worker.

#![forbid(unsafe_code)]

use super::{SerializedWorker, Worker};
use crate::mode::Multi;
use crate::{Context, Result};

/// Options for a new [`Worker`]. The call that builds the worker chooses its [mode](crate::mode).
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    pub(super) context: Context,
    pub(super) name: Option<String>,
    pub(super) client_id: Option<u64>,
}

impl Context {
    /// Makes a worker for the calling thread alone.
    pub fn worker(&self) -> Result<Worker> {
        self.worker_builder().single()
    }

    /// Starts to build a worker with a name, a client id, or another thread [mode](crate::mode).
    pub fn worker_builder(&self) -> WorkerBuilder {
        WorkerBuilder { context: self.clone(), name: None, client_id: None }
    }
}

impl WorkerBuilder {
    /// Sets the name that the worker's counters show, in place of `host:pid`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the id that the worker sends to the listeners that it [dials](Worker::dial).
    pub fn client_id(self, client_id: u64) -> Self {
        Self { client_id: Some(client_id), ..self }
    }

    /// Makes a worker for the calling thread alone.
    pub fn single(self) -> Result<Worker> {
        Worker::new(self)
    }

    /// Makes a worker that any thread may use, one at a time.
    pub fn serialized(self) -> Result<SerializedWorker> {
        Worker::new(self).map(SerializedWorker::new)
    }

    /// Makes a worker that threads use at once.
    pub fn multi(self) -> Result<Worker<Multi>> {
        Worker::new(self)
    }
}
