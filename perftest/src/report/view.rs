//! Formatting a recorded result of any kind for people. A missing field shows as a dash.

use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::base::{Pattern, Test, units};

pub(super) const FIGURES: [&str; 8] =
    ["ops/s", "MiB/s", "mean µs", "p50 µs", "p99 µs", "p99.9 µs", "p99.99 µs", "max µs"];
pub(super) const RANKS: [&str; 5] = ["50", "99", "99.9", "99.99", "100"];
pub(crate) const MEBIBYTE: f64 = (1 << 20) as f64;

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A value as text, without control characters that a terminal would obey.
pub(crate) fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(char::is_control, " "),
        other => other.to_string(),
    }
}

/// A result's test and names. The sizes of a sweep all have the same name.
pub(crate) fn name(result: &Value) -> String {
    let parts = [&result["test"]].into_iter().filter(|it| !it.is_null());
    parts.chain(list(&result["names"])).map(text).collect::<Vec<_>>().join(" ")
}

/// A result's name and size, which identify it in a report and pair it in a comparison.
pub(crate) fn title(result: &Value) -> String {
    let size = result["size"].as_u64().map(|size| format!(", {}", units::bytes(size)));
    name(result) + &size.unwrap_or_default()
}

/// Whether a result's times are the gaps between sends, as in a one-way test, and not latencies.
pub(crate) fn times_gaps(result: &Value) -> bool {
    let test = result["test"].as_str().and_then(|name| Test::named(name).ok());
    result["kind"] == "test" && test.is_some_and(|test| test.pattern == Pattern::OneWay)
}

/// Formats the seconds since 1970 as a date and a time.
pub(crate) fn date(seconds: u64) -> String {
    // The formatter fails after the year 9999.
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(253_402_300_799));
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
}

pub(crate) fn operation(entry: &Value) -> String {
    format!("{} {}", text(&entry["operation"]), units::bytes(entry["size"].as_u64().unwrap_or(0)))
}

pub(super) fn flow(flow: &Value) -> String {
    let [from, to, thread, endpoint] =
        ["initiator", "target", "thread", "endpoint"].map(|it| &flow[it]);
    let more = (thread != 0 || endpoint != 0).then(|| format!(" t{thread} e{endpoint}"));
    format!("{from} -> {to}{}", more.unwrap_or_default())
}

pub(crate) fn route(route: &Value) -> String {
    let [protocol, transport, device] =
        ["protocol", "transport", "device"].map(|it| text(&route[it]));
    format!("{protocol} on {transport}/{device}")
}

pub(super) fn routes(entry: &Value) -> String {
    list(&entry["routes"]).iter().map(route).collect::<Vec<_>>().join("; ")
}

/// The cells for a result, or for one of its flows or operations.
pub(super) fn figures(part: &Value) -> Vec<String> {
    let bandwidth = part["bytes_per_second"].as_f64().map(|it| it / MEBIBYTE);
    let times =
        [&part["latency_us"]].into_iter().chain(RANKS.map(|it| &part["percentiles_us"][it]));
    let numbers = [bandwidth].into_iter().chain(times.map(Value::as_f64)).map(decimal);
    let rate = part["messages_per_second"].as_f64().map_or("-".into(), units::brief);
    [rate].into_iter().chain(numbers).collect()
}

/// Formats a number with at least three digits.
pub(crate) fn decimal(number: Option<f64>) -> String {
    let Some(number) = number else { return "-".into() };
    let decimals = [100.0, 10.0, 1.0].iter().position(|&it| number >= it).unwrap_or(3);
    format!("{number:.decimals$}")
}

/// Aligns rows of cells: the first column to the left, and the others to the right.
pub(crate) fn columns(rows: &[Vec<String>]) -> String {
    let width = |at: usize| rows.iter().filter_map(|row| Some(row.get(at)?.chars().count())).max();
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(at, (cell, &width))| match at {
            0 => format!("  {cell:width$}"),
            _ => format!("  {cell:>width$}"),
        });
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
