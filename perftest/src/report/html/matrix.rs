//! A pattern's flows as a heat map of its ranks.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use serde_json::Value;

use crate::base::units;
use crate::report::view::{decimal, list};

/// Beyond this many rows or columns, each stands for a range of ranks.
const MAX_SIDE: u64 = 64;

#[derive(Default)]
struct Cell {
    rate: f64,
    worst_p99: Option<f64>,
}

pub(super) fn render(result: &Value) -> Markup {
    let step = (list(&result["processes"]).len() as u64).div_ceil(MAX_SIDE).max(1);
    let mut cells = BTreeMap::<_, Cell>::new();
    for flow in list(&result["flows"]) {
        let pair = ["initiator", "target"].map(|end| flow[end].as_u64().unwrap_or(0) / step * step);
        let Cell { rate, worst_p99 } = cells.entry(pair).or_default();
        *rate += flow["messages_per_second"].as_f64().unwrap_or(0.0);
        *worst_p99 =
            worst_p99.iter().copied().chain(flow["percentiles_us"]["99"].as_f64()).reduce(f64::max);
    }
    let [rows, columns] = [0, 1].map(|end| cells.keys().map(|it| it[end]).collect::<BTreeSet<_>>());
    let most = cells.values().map(|cell| cell.rate).fold(f64::MIN_POSITIVE, f64::max);
    let label = |first: u64| {
        if step == 1 { first.to_string() } else { format!("{first}–{}", first + step - 1) }
    };
    html! {
        .wide { table.matrix {
            caption {
                b { "Flow matrix" } ": operations a second, and the worst p99. Fairness: "
                (decimal(result["fairness"].as_f64()))
            }
            tr { th { "from \\ to" } @for &column in &columns { th { (label(column)) } } }
            @for &row in &rows {
                tr {
                    th { (label(row)) }
                    @for &column in &columns {
                        @if let Some(Cell { rate, worst_p99 }) = cells.get(&[row, column]) {
                            td style=(format!("background: rgba(68, 150, 220, {:.2})", 0.6 * rate / most)) {
                                (units::brief(*rate)) small { (decimal(*worst_p99)) " µs" }
                            }
                        } @else {
                            td {}
                        }
                    }
                }
            }
        } }
    }
}
