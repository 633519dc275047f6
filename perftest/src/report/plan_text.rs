//! A pattern's result on standard output.

use serde_json::Value;

use super::view::{FIGURES, RANKS, list, text};
use super::{csv_field, view};
use crate::base::units;

/// With more flows than this, the table shows only the slowest and the fastest.
const MAX_FLOWS: usize = 16;

const HEADER: &str = "pattern,point,initiator,target,thread,endpoint,operation,size,completed,\
    messages_per_second,bytes_per_second,mean_us,p50_us,p99_us,p99.9_us,p99.99_us,max_us\n";

pub(crate) fn table(result: &Value) -> String {
    let (parameters, flows) = (&result["parameters"], list(&result["flows"]));
    let load = match result["offered_per_second"].as_f64() {
        Some(rate) => {
            format!("{} ops/s offered, {}", units::brief(rate), text(&parameters["arrivals"]))
        }
        None => format!("a window of {}", parameters["window"]),
    };
    let mut lines = format!(
        "\n{}: {} through {}, {} flow{}, {load}, {} s\n",
        view::name(result),
        text(&parameters["pattern"]),
        text(&parameters["layer"]),
        flows.len(),
        if flows.len() == 1 { "" } else { "s" },
        view::decimal(result["seconds"].as_f64()),
    );

    let row = |label: String, part| [vec![label], view::figures(part)].concat();
    let mut rows = vec![[""].iter().chain(&FIGURES).map(|&it| it.to_owned()).collect()];
    let operations = list(&result["operations"]);
    rows.push(row("all".into(), result));
    if operations.len() > 1 {
        rows.extend(operations.iter().map(|it| row(view::operation(it), it)));
    }
    let mut ranked: Vec<_> = flows.iter().collect();
    let rate = |flow: &Value| flow["messages_per_second"].as_f64().unwrap_or(0.0);
    ranked.sort_by(|one, other| rate(one).total_cmp(&rate(other)));
    match ranked[..] {
        [slowest, .., fastest] if flows.len() > MAX_FLOWS => {
            let ends = [("slowest", slowest), ("fastest", fastest)];
            rows.extend(ends.map(|(word, it)| row(format!("{word}, {}", view::flow(it)), it)));
        }
        [_, _, ..] => rows.extend(flows.iter().map(|it| row(view::flow(it), it))),
        _ => {}
    }
    lines += &view::columns(&rows);

    for entry in operations {
        lines += &format!("  {}: {}\n", view::operation(entry), view::routes(entry));
    }
    if flows.len() > 1 {
        lines +=
            &format!("  Fairness between flows: {}\n", view::decimal(result["fairness"].as_f64()));
    }
    if result["unfinished"] != 0 {
        lines += &format!("  Unfinished operations: {}\n", result["unfinished"]);
    }
    if result["status"] != "completed" {
        lines += &format!("  Status: {}\n", text(&result["status"]));
    }
    lines
}

/// A row for each operation of each flow.
pub(crate) fn csv(result: &Value, has_header: bool) -> String {
    let names: Vec<_> = list(&result["names"]).iter().map(text).collect();
    let Some((name, point)) = names.split_first() else { return String::new() };
    let start = format!("{},{}", csv_field(name), csv_field(&point.join(" ")));
    let mut lines = if has_header { HEADER } else { "" }.to_owned();
    for flow in list(&result["flows"]) {
        for entry in list(&flow["operations"]) {
            let place = ["initiator", "target", "thread", "endpoint"].map(|it| &flow[it]);
            let keys =
                ["operation", "size", "completed", "messages_per_second", "bytes_per_second"];
            let times = [&entry["latency_us"]]
                .into_iter()
                .chain(RANKS.map(|it| &entry["percentiles_us"][it]));
            let cells = place.into_iter().chain(keys.map(|it| &entry[it])).chain(times);
            let cells = cells.map(|it| if it.is_null() { String::new() } else { text(it) });
            lines += &format!("{start},{}\n", cells.collect::<Vec<_>>().join(","));
        }
    }
    lines
}
