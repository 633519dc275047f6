//! The files of `--log-dir`. They are written when the traffic is over.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};
use ucs::{OsContext, Result};

use super::engine::Query;
use super::results::Run;
use crate::base::Operation;
use crate::options::Mode;
use crate::report::view::list;

pub(crate) struct Logs {
    summary: Log,
    detail: Log,
    trace: Log,
    accuracy: Log,
}

/// The path of a log, or `None` if that log is not wanted.
struct Log(Option<PathBuf>);

impl Logs {
    /// Makes each file empty, so that none is left from an earlier run.
    pub(crate) fn create(folder: Option<&Path>, mode: Mode) -> Result<Self> {
        let checks = matches!(mode, Mode::Accuracy | Mode::Submission);
        let for_accuracy = checks.then(|| folder.unwrap_or(Path::new(".")));
        if let Some(folder) = folder {
            fs::create_dir_all(folder).or_cannot(format_args!("create {}", folder.display()))?;
        }
        let log = |folder: Option<&Path>, name| {
            let log = Log(folder.map(|folder| folder.join(name)));
            log.write(false, |_| Ok(())).map(|()| log)
        };
        Ok(Self {
            summary: log(folder, "summary.txt")?,
            detail: log(folder, "detail.txt")?,
            trace: log(folder, "trace.json")?,
            accuracy: log(for_accuracy, "accuracy.json")?,
        })
    }

    /// Logs a run. The trace is overwritten, so it shows the last run.
    pub(super) fn add(&self, run: &Run, result: &Value) -> Result<()> {
        if run.settings.mode == Mode::Accuracy {
            self.accuracy.write(false, |file| write_array(file, samples(run)))?;
        }
        self.detail.write(true, |file| {
            details(result).try_for_each(|it| writeln!(file, ":::MLLOG {it}"))
        })?;
        self.trace.write(false, |file| {
            write!(file, r#"{{"displayTimeUnit": "ns", "traceEvents": "#)?;
            write_array(file, events(run))?;
            writeln!(file, "}}")
        })
    }

    pub(super) fn finish(self, summary: &str) -> Result<()> {
        self.summary.write(false, |file| file.write_all(summary.as_bytes()))
    }
}

impl Log {
    fn write(
        &self,
        appends: bool,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let Some(path) = &self.0 else { return Ok(()) };
        let file =
            if appends { File::options().append(true).open(path) } else { File::create(path) };
        let written = file.map(BufWriter::new).and_then(|mut it| write(&mut it).and(it.flush()));
        written.or_cannot(format_args!("write to {}", path.display()))
    }
}

fn write_array(file: &mut dyn Write, items: impl Iterator<Item = Value>) -> io::Result<()> {
    write!(file, "[")?;
    for (index, item) in items.enumerate() {
        write!(file, "{}\n{item}", if index == 0 { "" } else { "," })?;
    }
    writeln!(file, "\n]")
}

/// The entries of `accuracy.json`, one for each checked sample. An atomic has no payload.
fn samples(run: &Run) -> impl Iterator<Item = Value> {
    let spec = run.settings.spec;
    (0..run.measurement.samples).map(move |number| {
        let (sample, has_payload) = (spec.sample(number), !matches!(spec.operation, Operation::Atomic(_)));
        let sum = has_payload.then(|| crc32fast::hash(&spec.payload(sample).collect::<Vec<_>>()));
        json!({ "seq_id": number, "qsl_idx": sample, "data": sum.map(|it| format!("{it:08X}")).unwrap_or_default() })
    })
}

/// A line for each field of the result, and for each item of one that is a list.
fn details(result: &Value) -> impl Iterator<Item = Value> {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let fields = result.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    fields.flat_map(move |(key, value)| {
        let items = if value.is_array() { list(value) } else { std::slice::from_ref(value) };
        items.iter().map(move |value| {
            let is_error = key == "reason" || key == "checks" && value["passed"] == false;
            json!({
                "key": key,
                "value": value,
                "time_ms": time,
                "namespace": result["parameters"]["mode"],
                "event_type": "POINT_IN_TIME",
                "metadata": { "is_error": is_error, "is_warning": key == "warnings", "pid": std::process::id() },
            })
        })
    })
}

/// Chrome's trace events: a span for each query from when it was due, and a counter of latency.
fn events(run: &Run) -> impl Iterator<Item = Value> {
    let (spec, warm_up, mut first) = (run.settings.spec, run.settings.warm_up, 0);
    let micros = |nanos: u64| nanos as f64 / 1e3;
    run.measurement.trace.iter().enumerate().flat_map(move |(id, &Query { due, issued, complete, end })| {
        let first = std::mem::replace(&mut first, end);
        let event = |phase, name, time, arguments| {
            json!({ "ph": phase, "name": name, "cat": "query", "ts": micros(time), "pid": 1, "tid": 1, "args": arguments })
        };
        let about = json!({
            "samples": end - first,
            "first_sample": spec.sample(warm_up + first),
            "issue_delay_us": micros(issued - due),
        });
        let mut span = [event("b", "query", due, about), event("e", "query", complete, json!({}))];
        span.iter_mut().for_each(|event| event["id"] = json!(id));
        span.into_iter().chain([event("C", "latency", complete, json!({ "us": micros(complete - due) }))])
    })
}
