//! Named tensors. An exchange lives on a thread of its own, and takes commands from Python's threads.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::future::pending;
use std::net::{IpAddr, SocketAddr};

use pyo3::prelude::*;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use ucp::mode::Multi;
use ucp::{Address, Context, Listener};
use ucp_tensor::ElementType::{self, *};
use ucp_tensor::{Peer, Pool, Tensor, Transfer};

use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::Memory;
use crate::operation::{Reporter, Task, Value, none, value};
use crate::request::Request;
use crate::worker::{Settings, context};
use crate::{background, gil};

const TYPES: [(&str, ElementType); 15] = [
    ("bool", Bool),
    ("uint8", U8),
    ("uint16", U16),
    ("uint32", U32),
    ("uint64", U64),
    ("int8", I8),
    ("int16", I16),
    ("int32", I32),
    ("int64", I64),
    ("float16", F16),
    ("bfloat16", Bf16),
    ("float32", F32),
    ("float64", F64),
    ("complex64", Complex64),
    ("complex128", Complex128),
];

type Peers = HashMap<u64, Peer>;
type Work = Box<dyn FnOnce(&ucp_tensor::Exchange, &mut Peers) + Send>;

enum Command {
    Run(Work),
    Close(Reporter),
}

#[pyclass(frozen)]
pub struct Exchange {
    #[pyo3(get)]
    port: Option<u16>,
    open: Handle<(mpsc::UnboundedSender<Command>, Pool)>,
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(
        py: Python<'_>,
        listen: Option<(IpAddr, u16)>,
        limits: (usize, usize),
        settings: Settings,
    ) -> Result<Self> {
        gil::without(py, || {
            let (context, listen) = (context(settings)?, listen.map(SocketAddr::from));
            let ((sender, commands), (report, started)) =
                (mpsc::unbounded_channel(), oneshot::channel());
            background::spawn(move || async move {
                match start(&context, listen, limits) {
                    Ok((exchange, listener)) => {
                        let port = listener.as_ref().map(|it| it.local_address().port());
                        drop(report.send(Ok((port, exchange.pool().clone()))));
                        serve(exchange, listener, commands).await;
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
            let (port, pool) = started.blocking_recv().map_err(|_| ucp::Error::Closed)??;
            Ok(Self { port, open: Handle::new((sender, pool)) })
        })
    }

    fn address(&self, py: Python<'_>) -> Result<Vec<u8>> {
        self.ask(py, |exchange, _| Ok(exchange.worker().address().as_bytes().into()))
    }

    fn connect(&self, py: Python<'_>, address: Vec<u8>) -> Result<u64> {
        self.ask(py, move |it, peers| Ok(add(peers, it.connect(&Address::from_bytes(&address)?)?)))
    }

    fn dial(&self, py: Python<'_>, address: (IpAddr, u16)) -> Result<u64> {
        self.ask(py, move |exchange, peers| Ok(add(peers, exchange.dial(address.into())?)))
    }

    fn offer(
        &self,
        py: Python<'_>,
        step: u64,
        name: String,
        memory: Memory,
        dtype: &str,
        shape: Vec<usize>,
    ) -> Result<Request> {
        let element = TYPES.iter().find(|it| it.0 == dtype).map(|it| it.1);
        let element =
            element.ok_or_else(|| Error::invalid(format!("a tensor cannot hold {dtype}")))?;
        let pool = self.open.with(py, |(_, pool)| Ok(pool.clone()))?;
        let tensor = gil::without(py, || -> Result<_> {
            Ok(match memory.gpu.clone() {
                Some(buffer) => Tensor::on_gpu(element, &shape, buffer)?,
                None => pool.tensor_of_bytes(element, &shape, &memory.into_body(())?)?,
            })
        })?;
        self.transfer(
            py,
            move |exchange, _| Ok(exchange.offer(step, &name, tensor)),
            |()| Ok(none()),
        )
    }

    fn request(
        &self,
        py: Python<'_>,
        peer: u64,
        step: u64,
        name: String,
        device: Option<u32>,
    ) -> Result<Request> {
        let post = move |exchange: &ucp_tensor::Exchange, peers: &Peers| {
            let peer = peers.get(&peer).ok_or(ucp_tensor::Error::Disconnected)?;
            Ok(match device {
                Some(device) => exchange.request_on_gpu(peer, step, &name, device),
                None => exchange.request(peer, step, &name),
            })
        };
        self.transfer(py, post, describe)
    }

    fn disconnect(&self, py: Python<'_>, peer: u64) -> Result<()> {
        self.ask(py, move |exchange, peers| {
            Ok(peers.remove(&peer).map_or(Ok(()), |peer| exchange.disconnect(&peer))?)
        })
    }

    fn abort_step(&self, py: Python<'_>, step: u64) -> Result<Request> {
        self.transfer(py, move |exchange, _| Ok(exchange.abort_step(step)), |()| Ok(none()))
    }

    fn close(&self, py: Python<'_>) -> Result<Request> {
        let (task, reporter) = Task::new();
        self.open.consume(py, |(commands, _)| drop(commands.send(Command::Close(reporter))))?;
        Ok(Request::new(task, None))
    }
}

impl Exchange {
    fn run(&self, py: Python<'_>, work: Work) -> Result<()> {
        self.open
            .with(py, |it| Ok(it.0.send(Command::Run(work)).map_err(|_| ucp::Error::Closed)?))
    }

    fn ask<T: Send + 'static>(
        &self,
        py: Python<'_>,
        ask: impl FnOnce(&ucp_tensor::Exchange, &mut Peers) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        self.run(py, Box::new(|exchange, peers| drop(sender.send(ask(exchange, peers)))))?;
        gil::without(py, || answer.blocking_recv()).map_err(|_| ucp::Error::Closed)?
    }

    fn transfer<T: 'static>(
        &self,
        py: Python<'_>,
        post: impl FnOnce(&ucp_tensor::Exchange, &Peers) -> Result<Transfer<T>> + Send + 'static,
        convert: fn(T) -> Result<Value>,
    ) -> Result<Request> {
        let (task, reporter) = Task::new();
        let stop = |mut transfer: Transfer<T>, is_cancelled: bool| {
            is_cancelled.then(|| transfer.cancel());
            transfer.test().then(|| transfer.wait())
        };
        let work: Work = Box::new(move |exchange, peers| match post(exchange, peers) {
            Ok(it) => drop(spawn_local(reporter.run_with(it, move |it| convert(it?), stop))),
            Err(error) => reporter.fail(error),
        });
        self.run(py, work).map(|()| Request::new(task, None))
    }
}

fn add(peers: &mut Peers, peer: Peer) -> u64 {
    let id = peer.id();
    peers.insert(id, peer);
    id
}

/// A tensor's memory, type and shape. Serialized data is described as bytes.
fn describe(tensor: Tensor) -> Result<Value> {
    if tensor.is_dead() {
        return Err(ucp_tensor::Error::Dead.into());
    }
    let known = TYPES.iter().find(|it| it.1 == tensor.element_type());
    let shape = tensor.shape().to_vec();
    let memory = Memory::try_from(tensor)?;
    let (dtype, shape) = known.map_or(("uint8", vec![memory.length]), |it| (it.0, shape));
    Ok(value(move || (memory, dtype, shape)))
}

fn start(
    context: &Context,
    listen: Option<SocketAddr>,
    (tensor_bytes, pool_bytes): (usize, usize),
) -> Result<(ucp_tensor::Exchange, Option<Listener<Multi>>)> {
    let builder = ucp_tensor::Exchange::builder(context).background_thread(false);
    let exchange = builder.max_tensor_bytes(tensor_bytes).max_pool_bytes(pool_bytes).build()?;
    spawn_local(ucp::tokio::drive(exchange.worker())?);
    let listener = listen.map(|address| exchange.worker().listen(address)).transpose()?;
    Ok((exchange, listener))
}

async fn serve(
    exchange: ucp_tensor::Exchange,
    listener: Option<Listener<Multi>>,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let mut peers = Peers::new();
    let next_client = async || match &listener {
        Some(listener) => listener.next().await,
        None => pending().await,
    };
    let reporter = loop {
        tokio::select! {
            Ok(client) = next_client() => if let Err(error) = exchange.accept(client) {
                ucs::log_warn!("cannot serve a client: {error}");
            },
            command = commands.recv() => match command {
                Some(Command::Run(work)) => work(&exchange, &mut peers),
                Some(Command::Close(reporter)) => break reporter,
                None => return,
            },
        }
    };
    drop(listener);
    reporter.run(async { Ok(exchange.close().await.map(|()| none())?) }).await;
}
