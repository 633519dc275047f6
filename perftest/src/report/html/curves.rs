//! Turning results into the lines of charts.

use serde_json::Value;

use super::chart::{Chart, Line, MAX_LINES, Scale};
use crate::report::view;
use crate::report::view::{MEBIBYTE, list, text};

const LATENCY: (&str, Scale) = ("latency, µs", Scale::Logarithmic);
const GAP: (&str, Scale) = ("time between sends, µs", Scale::Logarithmic);
const PERCENTILE: (&str, Scale) = ("percentile", Scale::Percentile);
const SIZE: (&str, Scale) = ("message size", Scale::Bytes);

/// A chart with too many lines becomes several, and one with none is left out.
pub(super) fn charts(results: &[Value]) -> Vec<Chart> {
    let every: Vec<_> = results.iter().collect();
    let (gaps, latencies): (Vec<_>, Vec<_>) = results.iter().partition(|it| view::times_gaps(it));
    let each = |results: &[&Value], points: fn(&Value) -> Vec<(f64, f64)>| {
        results.iter().map(|it| (view::title(it), points(it))).collect::<Vec<Line>>()
    };
    let by_size = |results: &[&Value], figure: fn(&Value) -> Option<f64>| {
        let point = |it: &&Value| Some((view::name(it), (it["size"].as_f64()?, figure(it)?)));
        let mut lines = join(results.iter().filter_map(point));
        lines.retain(|(_, points)| points.len() > 1);
        lines
    };
    let mean = |it: &Value| it["latency_us"].as_f64();
    let time = [("seconds", Scale::Linear), ("operations a second", Scale::Linear)];
    let load = ("offered load, operations a second", Scale::Logarithmic);
    let bandwidth = by_size(&every, |it| Some(it["bytes_per_second"].as_f64()? / MEBIBYTE));
    let all = [
        ("Latency by size", [SIZE, LATENCY], by_size(&latencies, mean)),
        ("Time between sends by size", [SIZE, GAP], by_size(&gaps, mean)),
        ("Bandwidth by size", [SIZE, ("MiB/s", Scale::Linear)], bandwidth),
        ("Latency distribution", [PERCENTILE, LATENCY], each(&latencies, distribution)),
        ("Distribution of the time between sends", [PERCENTILE, GAP], each(&gaps, distribution)),
        ("Throughput over time", time, each(&every, throughput)),
        ("Latency against load", [load, LATENCY], join(results.iter().flat_map(under_load))),
    ];
    let mut bounds: Vec<_> =
        results.iter().filter_map(|it| it["parameters"]["latency_bound_us"].as_f64()).collect();
    bounds.dedup();
    let mut charts = Vec::new();
    for (title, axes, mut lines) in all {
        lines.retain(|(_, points)| !points.is_empty());
        lines.iter_mut().for_each(|(_, points)| points.sort_by(|a, b| a.0.total_cmp(&b.0)));
        let bounds = if axes[1] == LATENCY { &bounds[..] } else { &[] };
        let chart =
            |it: &[Line]| Chart { title, axes, lines: it.to_vec(), bounds: bounds.to_vec() };
        charts.extend(lines.chunks(MAX_LINES).map(chart));
    }
    charts
}

fn distribution(result: &Value) -> Vec<(f64, f64)> {
    let ranks = result["percentiles_us"].as_object().into_iter().flatten();
    ranks.filter_map(|(rank, time)| Some((rank.parse().ok()?, time.as_f64()?))).collect()
}

fn throughput(result: &Value) -> Vec<(f64, f64)> {
    let point = |it: &Value| Some((it["second"].as_f64()?, it["messages_per_second"].as_f64()?));
    list(&result["series"]).iter().filter_map(point).collect()
}

/// The points of latency against load: those of a peak search, or the result's own. A closed loop's
/// load is its achieved rate. A plan's runs share a line if they differ only in rate, window or
/// processes.
fn under_load(result: &Value) -> Vec<(String, (f64, f64))> {
    let is_load =
        |label: &String| ["rate=", "window=", "processes="].iter().any(|it| label.starts_with(it));
    let names = list(&result["names"]).iter().map(text).enumerate();
    let names: Vec<_> = names.filter(|(at, it)| *at == 0 || !is_load(it)).map(|it| it.1).collect();
    let runs = match list(&result["probes"]) {
        _ if result["kind"] == "test" => &[],
        [] => std::slice::from_ref(result),
        probes => probes,
    };
    let point = |run: &Value, rank| {
        let load = run["offered_per_second"].as_f64().or(run["messages_per_second"].as_f64())?;
        Some((
            format!("{}, p{rank}", names.join(" ")),
            (load, run["percentiles_us"][rank].as_f64()?),
        ))
    };
    runs.iter().flat_map(|run| [point(run, "50"), point(run, "99")]).flatten().collect()
}

fn join(points: impl Iterator<Item = (String, (f64, f64))>) -> Vec<Line> {
    let mut lines = Vec::<Line>::new();
    for (name, point) in points {
        match lines.iter_mut().find(|line| line.0 == name) {
            Some((_, points)) => points.push(point),
            None => lines.push((name, vec![point])),
        }
    }
    lines
}
