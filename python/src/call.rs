//! Calls, whose servers and clients run on the shared background thread.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use ucp::{Bytes, call};

use crate::background::shared_runtime;
use crate::error::Result;
use crate::gil;
use crate::handle::Handle;
use crate::memory::Memory;
use crate::operation::{Lazy, Task, Value, none, value};
use crate::request::Request;
use crate::worker::{Settings, context, unless_closed};

fn spawn(work: impl Future<Output = Result<Value>> + Send + 'static) -> Result<Request> {
    let (task, reporter) = Task::new();
    shared_runtime()?.spawn(reporter.run(work));
    Ok(Request::new(task, None))
}

/// A received body has one owner, so this conversion does not copy it.
fn received(body: Bytes) -> Memory {
    Vec::from(body).into()
}

#[pyclass(frozen)]
pub struct Client(Handle<(call::Client, watch::Sender<()>)>);

#[pyfunction]
pub fn connect_client(
    py: Python<'_>,
    address: (IpAddr, u16),
    settings: Settings,
) -> Result<Request> {
    gil::without(py, || {
        let context = context(settings)?;
        spawn(async move {
            let client = call::Client::connect(&context, SocketAddr::from(address)).await?;
            Ok(value(|| Client(Handle::new((client, Default::default())))))
        })
    })
}

#[pymethods]
impl Client {
    fn call(&self, py: Python<'_>, method: u32, body: Memory) -> Result<Request> {
        self.0.with(py, |(client, closing)| {
            let (client, closed, body) = (client.clone(), closing.subscribe(), body.into_body(())?);
            spawn(async move {
                let reply =
                    unless_closed(closed, client.call(method, body, Duration::MAX)).await??;
                Ok(value(|| received(reply)))
            })
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.0.consume(py, drop)
    }
}

type Arrived = (call::Call, Bytes, SocketAddr);

#[pyclass(frozen)]
pub struct Server {
    #[pyo3(get)]
    port: u16,
    open: Handle<Open>,
}

struct Open {
    server: Arc<call::Server>,
    calls: Arc<Mutex<mpsc::Receiver<Arrived>>>,
    _closing: watch::Sender<()>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python<'_>, address: (IpAddr, u16), settings: Settings) -> Result<Self> {
        gil::without(py, || {
            let runtime = shared_runtime()?;
            let _entered = runtime.enter();
            let server = Arc::new(call::Server::bind(&context(settings)?, address.into())?);
            let ((queue, calls), (_closing, closed)) = (mpsc::channel(1), watch::channel(()));
            runtime
                .spawn(unless_closed(closed.clone(), accept(Arc::clone(&server), queue, closed)));
            let (port, calls) = (server.local_address().port(), Arc::new(calls.into()));
            Ok(Self { port, open: Handle::new(Open { server, calls, _closing }) })
        })
    }

    fn next(&self, py: Python<'_>) -> Result<Request> {
        let calls = self.open.with(py, |open| Ok(Arc::clone(&open.calls)))?;
        let next = Lazy::new(async move {
            let (call, body, from) = calls.lock().await.recv().await.ok_or(ucp::Error::Closed)?;
            let from = (from.ip().to_string(), from.port());
            Ok(value(|| (call.method(), received(body), from, Call(Handle::new(call.into())))))
        });
        Ok(Request::new(next, None))
    }

    fn flush(&self, py: Python<'_>) -> Result<Request> {
        self.open.with(py, |open| Ok(Request::new(open.server.worker().flush(), None)))
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.open.consume(py, drop)
    }
}

async fn accept(
    server: Arc<call::Server>,
    queue: mpsc::Sender<Arrived>,
    closed: watch::Receiver<()>,
) {
    while let Ok(calls) = server.accept().await {
        tokio::spawn(unless_closed(closed.clone(), serve(calls, queue.clone())));
    }
}

/// Receives one body at a time, so a slow program holds its clients back.
async fn serve(mut calls: call::Calls, queue: mpsc::Sender<Arrived>) {
    while let Some(mut call) = calls.next().await {
        match call.body().await {
            Ok(body) => drop(queue.send((call, body, calls.client_address())).await),
            Err(error) => call.fail(error),
        }
    }
}

#[pyclass(frozen)]
pub struct Call(Handle<RefCell<call::Call>>);

#[pymethods]
impl Call {
    fn is_cancelled(&self, py: Python<'_>) -> Result<bool> {
        self.0.with(py, |call| Ok(call.borrow().is_cancelled()))
    }

    /// The request ends when the library has let go of `body`.
    fn reply(&self, py: Python<'_>, body: Memory) -> Result<Request> {
        let (in_use, released) = oneshot::channel::<()>();
        let body = body.into_body(in_use)?;
        self.0.consume(py, |call| call.into_inner().reply(body))?;
        let sent = Lazy::new(async {
            released.await.unwrap_or_default();
            Ok(none())
        });
        Ok(Request::new(sent, None))
    }

    fn fail(&self, py: Python<'_>, reason: &str) -> Result<()> {
        self.0.consume(py, |call| call.into_inner().fail(reason))
    }
}
