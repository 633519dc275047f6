//! A follower's part in a check: a thread that carries out the leader's orders.
//!
//! Each measurement has a new worker, so nothing is left over from one that failed. A worker stays
//! until the next order, so that no peer takes its closing for a failure.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde::{Deserialize, Serialize};
use ucp::{Address, Config, Context, Endpoint, Features, Worker};
use ucs::config::{Source, Value};
use ucs::{OsContext, error};
use uct::filter::Devices;

use super::ports::{Inventory, Port};
use super::survey::Failure;
use super::transfer::{Settings, Transfer};
use crate::ops::sockets;
use crate::options::selection::silence_warnings;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Describe,
    Open { port: Port, connect_timeout: Duration },
    Measure { peer: Vec<u8>, goes_first: bool, settings: Settings },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Inventory(Inventory),
    Opened(Vec<u8>),
    Measured { latency_us: f64, bytes_per_second: f64, path: String, cpu_wait: f64 },
    Failed(Failure),
}

#[derive(Default)]
struct Prober {
    contexts: HashMap<String, Context>,
    open: Option<(Worker, Port)>,
    endpoint: Option<Endpoint>,
    /// The sockets that the process had before the worker was made.
    earlier_sockets: Vec<sockets::Ends>,
}

/// Starts the thread. It gives each order's number to `reply`, with the answer.
pub(crate) fn start(
    reply: impl Fn(u64, Answer) + Send + 'static,
) -> ucs::Result<Sender<(u64, Order)>> {
    let (sender, orders) = mpsc::channel();
    let run = move || {
        let mut prober = Prober::default();
        for (number, order) in orders {
            reply(number, prober.obey(order).unwrap_or_else(Answer::Failed));
        }
    };
    thread::Builder::new().spawn(run).map(|_| sender).or_cannot("start a thread")
}

impl Prober {
    fn obey(&mut self, order: Order) -> Result<Answer, Failure> {
        match order {
            Order::Describe => Ok(Answer::Inventory(describe()?)),
            Order::Open { port, connect_timeout } => Ok(self.open(port, connect_timeout)?),
            Order::Measure { peer, goes_first, settings } => {
                let outcome = self.measure(&peer, goes_first, settings);
                // The peer then fails at once, and does not wait for its time-out.
                self.endpoint.take_if(|_| outcome.is_err()).into_iter().for_each(Endpoint::abort);
                outcome
            }
        }
    }

    fn open(&mut self, port: Port, connect_timeout: Duration) -> ucp::Result<Answer> {
        self.endpoint.take().into_iter().for_each(Endpoint::abort);
        self.open = None;
        if !self.contexts.contains_key(&port.device) {
            let mut config = quiet_config()?;
            config.set("TLS", format!("\\{}", port.transport)).set("NET_DEVICES", &port.device);
            config.set("CONNECT_TIMEOUT", connect_timeout.as_secs_f64());
            let builder =
                Context::builder().config(config).features(Features::TAG | Features::WAKEUP);
            self.contexts.insert(port.device.clone(), builder.build()?);
        }
        self.earlier_sockets = sockets::connected();
        let (worker, _) = self.open.insert((self.contexts[&port.device].worker()?, port));
        Ok(Answer::Opened(worker.address().as_bytes().into()))
    }

    fn measure(
        &mut self,
        peer: &[u8],
        goes_first: bool,
        settings: Settings,
    ) -> Result<Answer, Failure> {
        let out_of_turn = || ucp::Error::from(error!(Io, "the leader's order came out of turn"));
        let (worker, port) = self.open.as_ref().ok_or_else(out_of_turn)?;
        let endpoint = &*self.endpoint.insert(worker.connect(&Address::from_bytes(peer)?)?);
        let transfer = Transfer { worker, endpoint, settings };
        transfer.connect()?;
        let (start, waited_before) = (Instant::now(), time_waiting_for_a_cpu());
        if !goes_first {
            transfer.answer()?;
        }
        let (latency_us, bytes_per_second) = transfer.measure()?;
        if goes_first {
            transfer.answer()?;
        }
        let waited = time_waiting_for_a_cpu().saturating_sub(waited_before);
        let cpu_wait = waited.div_duration_f64(start.elapsed());
        // A connection falls back on a device's other addresses, and only its socket shows that.
        let socket = sockets::connected().into_iter().find(|it| !self.earlier_sockets.contains(it));
        let socket = socket.filter(|_| port.path != port.transport);
        let path =
            socket.map_or(port.path.clone(), |it| port.path_from(it.local.ip().to_canonical()));
        Ok(Answer::Measured { latency_us, bytes_per_second, path, cpu_wait })
    }
}

/// How long this thread has been ready to run without a CPU, or zero if the kernel does not count.
fn time_waiting_for_a_cpu() -> Duration {
    let text = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(text.split(' ').nth(1).and_then(|it| it.parse().ok()).unwrap_or(0))
}

fn describe() -> ucp::Result<Inventory> {
    let config = quiet_config()?;
    let devices = config.lookup("NET_DEVICES").and_then(|it| Devices::parse(it.value.trim()).ok());
    let context = Context::builder().config(config).build()?;
    Inventory::of_this_host(&context, |name| devices.as_ref().is_none_or(|it| it.allows(name)))
}

/// The leader has shown the warnings of the settings, and reports each failure itself.
fn quiet_config() -> ucs::Result<Config> {
    let mut config = Config::from_env()?;
    silence_warnings(&mut config);
    Ok(config)
}
