//! A fabric check's verdict, and a heat map of each rail by host name.

use std::collections::{BTreeSet, HashMap};

use maud::{Markup, html};
use serde_json::Value;

use crate::report::view::{MEBIBYTE, decimal, list, text};

/// Beyond this many hosts, each row and column stands for several.
const MAX_SIDE: usize = 50;
/// The most rows with which the cells still show their figures.
const MAX_SIDE_WITH_FIGURES: usize = 12;
const MAX_FINDINGS: usize = 1000;

/// Each fault's name in the record, its mark and its meaning, the gravest first.
const FAULTS: [[&str; 3]; 6] = [
    ["corrupt", "C", "corrupt"],
    ["stalled", "M", "small messages only"],
    ["dead", "X", "dead"],
    ["other_path", "P", "another path"],
    ["slow", "S", "slow"],
    ["high_latency", "L", "high latency"],
];
/// The first faults mean that no data arrived intact.
const FAILURES: usize = 3;

struct Map<'a> {
    rail: &'a Value,
    hosts: &'a [Value],
    /// The index in [`FAULTS`] for each sender and receiver.
    faults: HashMap<[usize; 2], usize>,
}

/// The worst of the pairs that a cell stands for.
#[derive(Default)]
struct Cell {
    fault: Option<usize>,
    bytes_per_second: Option<f64>,
    latency_us: Option<f64>,
}

pub(super) fn render(result: &Value) -> Markup {
    let (hosts, findings) = (list(&result["hosts"]), list(&result["findings"]));
    let item = |finding: &Value| html! { li { (text(&finding["text"])) "." } };
    let (first, rest) = findings.split_at(findings.len().min(20));
    html! {
        h2.bad[!findings.is_empty()] { (text(&result["summary"])) }
        ul.findings { @for finding in first { (item(finding)) } }
        @if !rest.is_empty() {
            details {
                summary { (rest.len()) " more" @if rest.len() > MAX_FINDINGS { ", of which --json has all" } }
                ul { @for finding in rest.iter().take(MAX_FINDINGS) { (item(finding)) } }
            }
        }
        ul.legend.heat {
            li { span.good {} "normal; paler is slower" }
            @for (fault, [_, mark, meaning]) in FAULTS.iter().enumerate() {
                li { span class=(class(fault)) { (mark) } (meaning) }
            }
            li { span.unmeasured {} "not measured" }
        }
        @for rail in list(&result["rails"]) { (Map::new(rail, hosts).render(findings)) }
    }
}

impl<'a> Map<'a> {
    fn new(rail: &'a Value, hosts: &'a [Value]) -> Self {
        let mut faults = HashMap::new();
        for pair in list(&rail["bad_pairs"]) {
            let fault = FAULTS.iter().position(|[name, ..]| pair["fault"] == *name);
            if let (&[a, b], Some(fault)) = (&indices(&pair["hosts"])[..], fault) {
                faults.extend([([a, b], fault), ([b, a], fault)]);
            }
        }
        Self { rail, hosts, faults }
    }

    fn render(&self, findings: &[Value]) -> Markup {
        let all = Vec::from_iter(0..self.hosts.len());
        let step = all.len().div_ceil(MAX_SIDE).max(1);
        let is_here = |it: &&Value| it["rail"].is_null() || it["rail"] == self.rail["name"];
        // Two hosts stand for a group, and the first few of all are there for comparison.
        let named = findings
            .iter()
            .filter(is_here)
            .flat_map(|it| indices(&it["hosts"]).into_iter().take(2));
        let named: BTreeSet<_> = named.take(MAX_SIDE - 3).collect();
        let shown = Vec::from_iter(&named | &BTreeSet::from([0, 1, 2]));
        let bandwidth = self.rail["normal_bytes_per_second"].as_f64().map(|it| it / MEBIBYTE);
        html! {
            h2 { (text(&self.rail["name"])) }
            p.quiet {
                "Normal: " (decimal(bandwidth)) " MiB/s and " (decimal(self.rail["normal_latency_us"].as_f64()))
                " µs. A row's host sends, and a column's receives."
                @if step > 1 { " Each stands for " (step) " hosts, and a cell shows its worst pair." }
            }
            (self.table(&all, step))
            @if step > 1 && !named.is_empty() {
                p.quiet { "The hosts in the findings, one by one:" }
                (self.table(&shown, 1))
            }
        }
    }

    fn table(&self, hosts: &[usize], step: usize) -> Markup {
        let has_figures = hosts.len().div_ceil(step) <= MAX_SIDE_WITH_FIGURES;
        let name = |host: usize| text(&self.hosts[host]["name"]);
        let label = |block: &[usize]| match block {
            [first, .., last] => format!("{} – {}", name(*first), name(*last)),
            _ => name(block[0]),
        };
        let blocks: Vec<_> = hosts.chunks(step).map(|block| (block, label(block))).collect();
        let is_out = |&host: &usize| {
            self.hosts[host]["lost"].is_string()
                || self.rail["devices"][host]["problem"].is_string()
        };
        html! {
            .wide { table.heat.dense[!has_figures] {
                tr { th {} @for (block, label) in &blocks { th.bad[block.iter().any(is_out)] scope="col" { span { (label) } } } }
                @for (senders, from) in &blocks {
                    tr {
                        th.bad[senders.iter().any(is_out)] scope="row" { (from) }
                        @for (receivers, to) in &blocks {
                            @if step == 1 && senders == receivers { td {} } @else {
                                (self.cell(self.worst(senders, receivers), &format!("{from} to {to}"), has_figures))
                            }
                        }
                    }
                }
            } }
        }
    }

    fn worst(&self, senders: &[usize], receivers: &[usize]) -> Cell {
        let mut cell = Cell::default();
        for &from in senders {
            let [rates, times] =
                ["bytes_per_second", "latency_us"].map(|it| list(&self.rail[it][from]));
            for &to in receivers {
                if let (Some(rate), Some(time)) = (rates[to].as_f64(), times[to].as_f64()) {
                    cell.bytes_per_second = Some(rate.min(cell.bytes_per_second.unwrap_or(rate)));
                    cell.latency_us = Some(time.max(cell.latency_us.unwrap_or(time)));
                }
                if let Some(&fault) = self.faults.get(&[from, to]) {
                    cell.fault = Some(fault.min(cell.fault.unwrap_or(fault)));
                }
            }
        }
        cell
    }

    fn cell(&self, cell: Cell, pair: &str, has_figures: bool) -> Markup {
        let Cell { fault, bytes_per_second: rate, latency_us } = cell;
        let (bandwidth, latency) = (decimal(rate.map(|it| it / MEBIBYTE)), decimal(latency_us));
        let [_, mark, meaning] = fault.map_or(["", "", "normal"], |fault| FAULTS[fault]);
        let (class, title) = match (fault, rate) {
            (None, None) => ("unmeasured", format!("{pair}: not measured")),
            (Some(fault), None) => (class(fault), format!("{pair}: {meaning}")),
            _ => (
                fault.map_or("good", class),
                format!("{pair}: {meaning}, {bandwidth} MiB/s, {latency} µs"),
            ),
        };
        let share =
            rate.zip(self.rail["normal_bytes_per_second"].as_f64()).filter(|_| fault.is_none());
        let shade = share.map(|(rate, normal)| 0.45 * (rate / normal).min(1.0).powi(2));
        html! {
            td class=(class) title=(title) style=[shade.map(|it| format!("background: rgba(68, 150, 220, {it:.2})"))] {
                (mark)
                @if has_figures && rate.is_some() { " " (bandwidth) small { (latency) " µs" } }
            }
        }
    }
}

fn class(fault: usize) -> &'static str {
    if fault < FAILURES { "failed" } else { "degraded" }
}

fn indices(hosts: &Value) -> Vec<usize> {
    list(hosts).iter().filter_map(|host| Some(host.as_u64()? as usize)).collect()
}
