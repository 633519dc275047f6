//! A plain test's entry in the [record](super::Record).

use serde_json::{Value, json};

use super::figures::{Iteration, Speed};
use super::{TestCase, TestRun};
use crate::base::{Laps, RANKS, Reading};
use crate::options::{Job, Parameters};

/// The entry for a test run that completed. `merged` has the laps of all `threads`.
pub(super) fn completed(
    case: &TestCase<'_>,
    test_run: &TestRun,
    threads: &[Reading],
    merged: &Laps,
) -> Value {
    let (iteration, route) = (case.iteration(test_run.size), &test_run.route);
    let mut percentiles = serde_json::Map::new();
    for rank in RANKS.into_iter().chain([case.job.flags.rank]) {
        let latency = iteration.latency(merged.percentile(rank));
        percentiles.insert(rank.to_string(), latency.into());
    }
    let [client, server] = case.locations;
    let mut result = figures(iteration, threads);
    result["percentiles_us"] = percentiles.into();
    result["threads"] = threads.iter().map(|&one| figures(iteration, &[one])).collect();
    result["parameters"] = parameters(case, test_run.size);
    result["route"] = json!({
        "transport": route.transport,
        "device": route.device,
        "protocol": route.protocol,
        "emulated": route.is_emulated,
        "waiting": route.wait_mode.name(),
    });
    result["client"] = json!(client);
    result["server"] = json!((!case.parameters.loopback).then_some(server));
    result["size"] = test_run.size.into();
    label(case.job, "completed", result)
}

pub(super) fn missed(job: &Job, status: &str, reason: &str) -> Value {
    label(job, status, json!({ "reason": reason }))
}

fn label(job: &Job, status: &str, mut result: Value) -> Value {
    result["kind"] = "test".into();
    result["status"] = status.into();
    result["test"] = json!(job.flags.test);
    result["names"] = json!(job.names);
    result["lines"] = json!(job.origins);
    result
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

fn parameters(case: &TestCase<'_>, size: usize) -> Value {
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
        "list": it.lists,
        "user_memory": it.user_memory,
        "memory": it.memory,
        "safe_api": it.safe_api,
        "wake_up": it.wake_up,
        "wildcard": it.wildcard,
        "probe": it.probes,
        "recv_data": it.takes_data,
        "copy_out": it.copy_out,
        "checked": it.checked,
    })
}
