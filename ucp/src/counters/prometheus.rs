//! Counters in the text format of Prometheus.

use std::fmt::Write;

use super::{Tally, WorkerCounters};

/// A metric's values for one worker, each with its further label, if it has one.
type Samples = Vec<(Option<(&'static str, String)>, u64)>;

/// A metric's name, its help, and how to read it. The name of a counter ends in `_total`.
type Metric = (&'static str, &'static str, fn(&WorkerCounters) -> Samples);

#[rustfmt::skip]
const METRICS: [Metric; 15] = [
    ("sent_messages_total", "Sends, puts, gets and atomic operations.", |it| sent(it, |it| it.messages)),
    ("sent_bytes_total", "The bytes of what was sent.", |it| sent(it, |it| it.bytes)),
    ("received_messages_total", "Messages that have come.", |it| received(it, |it| it.messages)),
    ("received_bytes_total", "The bytes of what has come.", |it| received(it, |it| it.bytes)),
    ("failed_operations_total", "Operations that failed.", |it| one(it.traffic.failures)),
    ("dropped_messages_total", "Messages that no handler or receive took.", |it| one(it.dropped_messages)),
    ("endpoints_opened_total", "Connections that were made.", |it| one(it.endpoints_opened)),
    ("endpoints_closed_total", "Connections that were closed.", |it| one(it.endpoints_closed)),
    ("endpoints_failed_total", "Connections that failed.", |it| one(it.endpoints_failed)),
    ("pending_operations", "Operations that have not ended.", |it| one(it.pending as u64)),
    ("queued_operations", "Operations that wait for their turn or for room.",
        |it| one(it.endpoints.iter().map(|endpoint| endpoint.queued as u64).sum())),
    ("requests", "Operations that are pending or uncollected.", |it| one(it.pools.requests as u64)),
    ("spare_bytes", "Buffers that are kept for reuse.", |it| one(it.pools.spare_bytes as u64)),
    ("unexpected_messages", "Tagged messages that wait for a receive.",
        |it| one(it.pools.unexpected_messages as u64)),
    ("unexpected_bytes", "Data that the program has not taken.",
        |it| one(it.pools.unexpected_bytes as u64)),
];

/// Formats the counters of `workers` as the body of one scrape. Each sample has the labels `worker`
/// (the id) and `name`. Endpoints have no samples of their own, since they come and go without bound.
///
/// ```
/// # let mut config = ucp::Config::default();
/// # config.set("NET_DEVICES", "lo");
/// # let context = ucp::Context::builder().config(config).build()?;
/// let worker = context.worker_builder().name("say \"hi\"").single()?;
/// let endpoint = worker.connect(worker.address())?;
/// let receive = worker.tag_receive(vec![0u8; 5], 7);
/// endpoint.tag_send_blocking(b"hello", 7, None)?;
/// receive.wait()?;
///
/// let text = ucp::counters::prometheus(&[worker.counters()?]);
/// assert!(text.contains("# TYPE ucx_received_bytes_total counter\n"));
/// assert!(text.contains(r#"name="say \"hi\"",kind="expected"} 5"#));
/// # Ok::<(), ucp::Error>(())
/// ```
pub fn prometheus(workers: &[WorkerCounters]) -> String {
    let mut text = String::new();
    for (metric, help, read) in METRICS {
        let kind = if metric.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP ucx_{metric} {help}\n# TYPE ucx_{metric} {kind}");
        for worker in workers {
            let name = worker.name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            for (label, value) in read(worker) {
                let label = label.map(|(key, it)| format!(",{key}=\"{it}\"")).unwrap_or_default();
                let labels = format!("worker=\"{:016x}\",name=\"{name}\"{label}", worker.id);
                let _ = writeln!(text, "ucx_{metric}{{{labels}}} {value}");
            }
        }
    }
    text
}

fn one(value: u64) -> Samples {
    vec![(None, value)]
}

fn sent(worker: &WorkerCounters, part: fn(Tally) -> u64) -> Samples {
    let tallies = worker.traffic.sent.iter();
    tallies.map(|(protocol, &it)| (Some(("protocol", protocol.to_string())), part(it))).collect()
}

fn received(worker: &WorkerCounters, part: fn(Tally) -> u64) -> Samples {
    let it = &worker.traffic;
    let tallies = [
        ("expected", it.expected),
        ("unexpected", it.unexpected),
        ("active", it.active),
        ("stream", it.stream),
    ];
    tallies.map(|(kind, tally)| (Some(("kind", kind.to_owned())), part(tally))).into()
}
