//! The document of `--json`.
//!
//! It is a stored format, which `docs/benchmark.md` describes: fields may be added, but one that
//! goes or changes its meaning needs a new [`VERSION`]. So its names are spelt out here, and not
//! derived from the types that cross the control connection.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Value, json};
use ucp::Config;
use ucs::{OsContext, Result};

use super::figures::{Iteration, Speed};
use super::{Case, Trial};
use crate::arguments::batch::Job;
use crate::console;
use crate::host::Host;
use crate::meter::{Meter, Reading};
use crate::parameters::Parameters;

const VERSION: u32 = 1;

/// The ranks that every result has, beside that of `-R`.
const RANKS: [f64; 6] = [0.0, 50.0, 90.0, 99.0, 99.9, 100.0];

/// A document that grows by one result at a time.
pub(super) struct Json {
    /// `None` is standard output.
    file: Option<(File, PathBuf)>,
    is_empty: bool,
}

#[derive(Serialize)]
struct Head<'a> {
    format: &'a str,
    version: u32,
    library_version: &'a str,
    started: u64,
    command: Vec<String>,
    host: Host,
    settings: BTreeMap<String, &'a str>,
}

impl Json {
    /// Starts the document at `path`, or on standard output if that is `-`.
    pub(super) fn create(path: &Path, config: &Config) -> ucp::Result<Self> {
        let settings = ucp::settings(config)?;
        let value = |setting| config.in_force(setting).value.trim();
        let head = Head {
            format: "ucx-perftest",
            version: VERSION,
            library_version: env!("CARGO_PKG_VERSION"),
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            host: Host::this(),
            settings: settings.iter().map(|it| (format!("UCX_{}", it.name), value(it))).collect(),
        };
        let head = serde_json::to_string_pretty(&head).expect("its keys are strings");

        let create = || File::create(path).or_cannot(format_args!("create {}", path.display()));
        let file = (path != "-").then(create).transpose()?.map(|file| (file, path.into()));
        let mut json = Self { file, is_empty: true };
        json.append(&format!("{},\n  \"results\": [", head.trim_end_matches('}').trim_end()))?;
        Ok(json)
    }

    pub(super) fn is_on_standard_output(&self) -> bool {
        self.file.is_none()
    }

    /// Adds a trial that ran. `merged` has the laps of all `threads`.
    pub(super) fn completed(
        &mut self,
        case: &Case<'_>,
        trial: &Trial,
        threads: &[Reading],
        merged: &Meter,
    ) -> Result<()> {
        let (iteration, route) = (case.iteration(trial.size), &trial.route);
        let mut percentiles = serde_json::Map::new();
        for rank in RANKS.into_iter().chain([case.job.flags.rank]) {
            let latency = iteration.latency(merged.percentile(rank));
            percentiles.insert(rank.to_string(), latency.into());
        }
        let [client, server] = case.places;
        let mut result = figures(iteration, threads);
        result["percentiles_us"] = percentiles.into();
        result["threads"] = threads.iter().map(|&one| figures(iteration, &[one])).collect();
        result["parameters"] = parameters(case, trial.size);
        result["route"] = json!({
            "transport": route.transport,
            "device": route.device,
            "protocol": route.protocol,
            "emulated": route.is_emulated,
            "waiting": route.manner.name(),
        });
        result["client"] = json!(client);
        result["server"] = json!((!case.parameters.loopback).then_some(server));
        result["size"] = trial.size.into();
        self.add(case.job, "completed", result)
    }

    /// Adds a test that gave no figures.
    pub(super) fn missed(&mut self, job: &Job, status: &str, reason: &str) -> Result<()> {
        self.add(job, status, json!({ "reason": reason }))
    }

    /// Ends the document. It `is_complete` if no test is left out of it.
    pub(super) fn close(mut self, is_complete: bool) -> Result<()> {
        self.write(&tail(is_complete))?;
        if let Some((file, _)) = &mut self.file {
            // A device or a pipe has no end to cut off.
            let _ = file.stream_position().and_then(|end| file.set_len(end));
        }
        Ok(())
    }

    fn add(&mut self, job: &Job, status: &str, mut result: Value) -> Result<()> {
        result["status"] = status.into();
        result["test"] = json!(job.flags.test);
        result["names"] = json!(job.names);
        result["lines"] = json!(job.origins);
        let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
        self.append(&format!("{comma}\n    {result}"))
    }

    /// A file is left with an end, for the next piece to overwrite, so that an interrupted run
    /// keeps its results.
    fn append(&mut self, text: &str) -> Result<()> {
        let is_file = |file: &File| file.metadata().is_ok_and(|metadata| metadata.is_file());
        let can_go_back = self.file.as_ref().is_some_and(|(file, _)| is_file(file));
        let end = if can_go_back { tail(false) } else { String::new() };
        self.write(&format!("{text}{end}"))?;
        if let (Some((file, path)), true) = (&mut self.file, can_go_back) {
            let back = file.seek(SeekFrom::Current(-(end.len() as i64)));
            back.or_cannot(format_args!("write to {}", path.display()))?;
        }
        Ok(())
    }

    fn write(&mut self, text: &str) -> Result<()> {
        let Some((file, path)) = &mut self.file else { return console::print(text) };
        file.write_all(text.as_bytes()).or_cannot(format_args!("write to {}", path.display()))
    }
}

fn tail(is_complete: bool) -> String {
    format!("\n  ],\n  \"complete\": {is_complete}\n}}\n")
}

fn figures(iteration: Iteration, threads: &[Reading]) -> Value {
    let spans = threads.iter().map(|reading| reading.overall);
    let Speed { latency, rate, .. } = iteration.speed(spans.clone());
    json!({
        "iterations": spans.clone().map(|span| span.iterations).max(),
        "seconds": spans.map(|span| span.seconds).reduce(f64::max),
        "latency_us": latency,
        "bytes_per_second": rate * iteration.size as f64,
        "messages_per_second": rate,
    })
}

fn parameters(case: &Case<'_>, size: usize) -> Value {
    let it: &Parameters = case.parameters;
    json!({
        "warm_up": case.job.flags.schedule().warm_up,
        "window": it.window,
        "flow_window": it.flow_window,
        "threads": it.threads,
        "thread_mode": it.thread_mode,
        "segments": it.segments,
        "stride": it.stride,
        "gathered": it.gathers,
        "scattered": it.scatters,
        "layout": it.layout.map(|layout| layout.to_string()),
        "header": it.header(size),
        "loopback": it.loopback,
        "on_demand": it.on_demand,
        "user_memory": it.user_memory,
        "safe_api": it.safe_api,
        "wake_up": it.wake_up,
        "wildcard": it.wildcard,
        "probe": it.probes,
        "recv_data": it.takes_data,
        "copy_out": it.copy_out,
        "checked": it.checked,
    })
}
