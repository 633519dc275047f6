//! The endpoint: sends, and access to the peer's regions.
#![forbid(unsafe_code)]

use std::sync::Arc;

use pyo3::prelude::*;
use ucp::mode::Multi;

use crate::background::Progress;
use crate::error::Result;
use crate::handle::Handle;
use crate::memory::Memory;
use crate::operation::Operation;
use crate::region::Blocks;
use crate::request::Request;

#[pyclass(frozen)]
pub struct Endpoint {
    #[pyo3(get)]
    id: u64,
    endpoint: Handle<ucp::Endpoint<Multi>>,
    progress: Arc<Progress>,
}

#[pyclass(frozen)]
pub struct RemoteKey {
    #[pyo3(get)]
    length: usize,
    key: Handle<ucp::RemoteKey>,
}

#[pymethods]
impl Endpoint {
    fn send(&self, py: Python<'_>, memory: Memory, tag: u64) -> Result<Request> {
        self.post(py, |endpoint| endpoint.tag_send(memory, tag))
    }

    fn unpack_key(&self, py: Python<'_>, packed: &[u8]) -> Result<RemoteKey> {
        let key = self.endpoint.with(py, |endpoint| Ok(endpoint.unpack_key(packed)?))?;
        Ok(RemoteKey { length: key.len(), key: Handle::new(key) })
    }

    fn get(&self, py: Python<'_>, memory: Memory, key: &RemoteKey, offset: u64) -> Result<Request> {
        let key = key.share(py)?;
        self.post(py, move |endpoint| endpoint.get(memory, &key, offset))
    }

    fn put(
        &self,
        py: Python<'_>,
        memory: Memory,
        key: &RemoteKey,
        offset: u64,
        notice: Option<u32>,
    ) -> Result<Request> {
        let key = key.share(py)?;
        self.post(py, move |endpoint| match notice {
            Some(notice) => endpoint.put_notify(memory, &key, offset, notice),
            None => endpoint.put(memory, &key, offset),
        })
    }

    fn transfer_list(
        &self,
        py: Python<'_>,
        memory: Memory,
        key: &RemoteKey,
        blocks: &Blocks,
        notice: Option<u32>,
        is_put: bool,
    ) -> Result<Request> {
        let key = key.share(py)?;
        self.post(py, move |endpoint| match is_put {
            true => endpoint.put_list(memory, &key, &blocks.0, notice),
            false => endpoint.get_list(memory, &key, &blocks.0, notice),
        })
    }

    fn connected(&self, py: Python<'_>) -> Result<Request> {
        self.post(py, ucp::Endpoint::connected)
    }

    fn peer_closed(&self, py: Python<'_>) -> Result<Request> {
        self.post(py, ucp::Endpoint::peer_closed)
    }

    fn flush(&self, py: Python<'_>) -> Result<Request> {
        self.post(py, ucp::Endpoint::flush)
    }

    fn report(&self, py: Python<'_>) -> Result<String> {
        self.endpoint.with(py, |endpoint| Ok(endpoint.report()?.to_string()))
    }

    fn close(&self, py: Python<'_>) -> Result<Request> {
        self.endpoint.consume(py, |endpoint| Request::new(endpoint.close(), Some(&self.progress)))
    }

    fn abort(&self, py: Python<'_>) -> Result<()> {
        self.endpoint.consume(py, ucp::Endpoint::abort)
    }
}

impl Endpoint {
    pub fn new(endpoint: ucp::Endpoint<Multi>, progress: &Arc<Progress>) -> Self {
        Self { id: endpoint.id(), endpoint: Handle::new(endpoint), progress: Arc::clone(progress) }
    }

    fn post<T: Operation + 'static>(
        &self,
        py: Python<'_>,
        post: impl FnOnce(&ucp::Endpoint<Multi>) -> T + Send,
    ) -> Result<Request> {
        self.endpoint.with(py, |endpoint| Ok(Request::new(post(endpoint), Some(&self.progress))))
    }
}

impl RemoteKey {
    fn share(&self, py: Python<'_>) -> Result<ucp::RemoteKey> {
        self.key.with(py, |key| Ok(key.clone()))
    }
}
