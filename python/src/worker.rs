//! The worker, and its listeners.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::{Mutex, mpsc, watch};
use ucp::mode::Multi;
use ucp::{Address, Config, Context, Features, TagFilter};

use crate::background::Progress;
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::gil;
use crate::handle::Handle;
use crate::memory::Memory;
use crate::message::Inbox;
use crate::operation::{Lazy, Value, value};
use crate::region::Region;
use crate::request::Request;

/// A peer that sends a notice while this many are unread loses its connection.
const MAX_NOTICES: usize = 1 << 20;

pub type Settings = HashMap<String, String>;

pub fn context(settings: Settings) -> Result<Context> {
    let mut config = Config::from_env()?;
    settings.into_iter().for_each(|(name, value)| _ = config.set(name, value));
    Ok(Context::builder().config(config).features(Features::all()).build()?)
}

/// Runs `work`, but fails once the sender of `closed` has been dropped.
pub async fn unless_closed<F: Future>(
    mut closed: watch::Receiver<()>,
    work: F,
) -> Result<F::Output> {
    tokio::select! {
        biased;
        _ = closed.changed() => Err(ucp::Error::Closed.into()),
        outcome = work => Ok(outcome),
    }
}

#[pyclass(frozen)]
pub struct Worker {
    open: Handle<Open>,
    progress: Arc<Progress>,
}

struct Open {
    context: Context,
    worker: Arc<ucp::Worker<Multi>>,
    inbox: Arc<Inbox>,
    notices: Arc<Mutex<mpsc::Receiver<(u32, u64)>>>,
    closing: watch::Sender<()>,
}

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> Result<Self> {
        gil::without(py, || {
            let context = context(settings)?;
            let worker = Arc::new(context.worker_builder().multi()?);
            let (sender, notices) = mpsc::channel(MAX_NOTICES);
            worker.on_notice(move |notice| {
                if let Ok(id) = notice.endpoint_id()
                    && sender.try_send((notice.value(), id)).is_err()
                {
                    ucs::log_warn!("closing endpoint {id}, since {MAX_NOTICES} notices are unread");
                    notice.reply_endpoint().into_iter().for_each(ucp::Endpoint::abort);
                }
            })?;
            let progress = Arc::new(Progress::start(&worker)?);
            let (notices, inbox, closing) =
                (Arc::new(notices.into()), Arc::default(), Default::default());
            Ok(Self {
                open: Handle::new(Open { context, worker, inbox, notices, closing }),
                progress,
            })
        })
    }

    fn address(&self, py: Python<'_>) -> Result<Vec<u8>> {
        self.open.with(py, |open| Ok(open.worker.address().as_bytes().into()))
    }

    fn connect(&self, py: Python<'_>, address: &[u8]) -> Result<Endpoint> {
        let endpoint =
            self.open.with(py, |it| Ok(it.worker.connect(&Address::from_bytes(address)?)?));
        Ok(Endpoint::new(endpoint?, &self.progress))
    }

    fn dial(&self, py: Python<'_>, address: (IpAddr, u16)) -> Result<Endpoint> {
        let endpoint = self.open.with(py, |open| Ok(open.worker.dial(address.into())?))?;
        Ok(Endpoint::new(endpoint, &self.progress))
    }

    fn listen(&self, py: Python<'_>, address: (IpAddr, u16)) -> Result<Listener> {
        let listener = self.open.with(py, |open| Ok(open.worker.listen(address.into())?))?;
        let address = listener.local_address();
        Ok(Listener {
            port: address.port(),
            open: Handle::new((listener.into(), Default::default())),
        })
    }

    fn accept(&self, py: Python<'_>, listener: &Listener) -> Result<Request> {
        let worker = self.open.with(py, |open| Ok(Arc::downgrade(&open.worker)))?;
        let progress = Arc::clone(&self.progress);
        listener.open.with(py, |(listener, closing)| {
            let (listener, closed) = (Arc::downgrade(listener), closing.subscribe());
            Ok(self.lazy(async move {
                let listener = listener.upgrade().ok_or(ucp::Error::Closed)?;
                let client = unless_closed(closed, listener.next()).await??;
                let endpoint = worker.upgrade().ok_or(ucp::Error::Closed)?.accept(client)?;
                Ok(value(move || Endpoint::new(endpoint, &progress)))
            }))
        })
    }

    fn receive_into(&self, py: Python<'_>, memory: Memory, tag: u64, mask: u64) -> Result<Request> {
        self.open.with(py, |open| {
            let receive = open.worker.tag_receive(memory, TagFilter::masked(tag, mask));
            Ok(self.lazy(async {
                let info = receive.await?.info;
                Ok(value(move || (info.tag, info.length)))
            }))
        })
    }

    fn receive(&self, py: Python<'_>, tag: u64, mask: u64) -> Result<Request> {
        self.open.with(py, |open| {
            let (worker, inbox) = (Arc::downgrade(&open.worker), Arc::clone(&open.inbox));
            let closed = open.closing.subscribe();
            Ok(self.lazy(async move {
                let worker = worker.upgrade().ok_or(ucp::Error::Closed)?;
                let next = inbox.receive(&worker, TagFilter::masked(tag, mask));
                let (tag, data) = unless_closed(closed, next).await??;
                Ok(value(move || (tag, Memory::from(data))))
            }))
        })
    }

    fn notice(&self, py: Python<'_>) -> Result<Request> {
        let notices = self.open.with(py, |open| Ok(Arc::clone(&open.notices)))?;
        Ok(self.lazy(async move {
            let notice = notices.lock().await.recv().await.ok_or(ucp::Error::Closed)?;
            Ok(value(move || notice))
        }))
    }

    fn register(&self, py: Python<'_>, memory: Memory, is_writable: bool) -> Result<Region> {
        let context = self.open.with(py, |open| Ok(open.context.clone()))?;
        gil::without(py, || Region::register(&context, memory, is_writable))
    }

    fn allocate(&self, py: Python<'_>, length: usize, writable: bool) -> Result<(Region, Memory)> {
        let context = self.open.with(py, |open| Ok(open.context.clone()))?;
        gil::without(py, || Region::allocate(&context, length, writable))
    }

    fn flush(&self, py: Python<'_>) -> Result<Request> {
        self.open.with(py, |open| Ok(Request::new(open.worker.flush(), Some(&self.progress))))
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.open.consume(py, drop)
    }
}

impl Worker {
    fn lazy(&self, future: impl Future<Output = Result<Value>> + Send + 'static) -> Request {
        Request::new(Lazy::new(future), Some(&self.progress))
    }
}

#[pyclass(frozen)]
pub struct Listener {
    #[pyo3(get)]
    port: u16,
    open: Handle<(Arc<ucp::Listener<Multi>>, watch::Sender<()>)>,
}

#[pymethods]
impl Listener {
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.open.consume(py, drop)
    }
}
