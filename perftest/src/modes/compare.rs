//! `--compare`: what has changed between two reports.
#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::process::ExitCode;

use serde_json::Value;
use ucs::{Result, error};

use crate::base::{console, units};
use crate::options::{CompareFlags, Figure};
use crate::report::view::text;
use crate::report::{record, view};

pub(crate) fn main(flags: &CompareFlags) -> ExitCode {
    let reports = flags.compare.iter().map(|path| record::read(path)).collect::<Result<Vec<_>>>();
    match reports {
        Ok(reports) => console::exit_code(
            flags
                .compare_results(
                    view::list(&reports[0]["results"]),
                    view::list(&reports[1]["results"]),
                )
                .map_err(Into::into),
        ),
        Err(error) => console::usage_error(&error),
    }
}

impl CompareFlags {
    fn compare_results(&self, before: &[Value], after: &[Value]) -> Result<()> {
        // Results with the same title are paired in order.
        let mut unpaired = HashMap::<_, VecDeque<_>>::new();
        after.iter().for_each(|it| unpaired.entry(view::title(it)).or_default().push_back(it));
        let mut rows = vec![["", "", "A", "B", "change", ""].map(String::from).to_vec()];
        let (mut compared, mut regressions) = (0, 0);
        for old in before {
            let mut title = view::title(old);
            let new =
                unpaired.get_mut(&title).and_then(VecDeque::pop_front).unwrap_or(&Value::Null);
            let mut row = |name: &str, [old, new]: [String; 2], change: String, is_worse: bool| {
                let is_regression = is_worse && self.max_regression.is_some();
                regressions += usize::from(is_regression);
                let mark = if is_regression { "REGRESSION" } else { "" };
                rows.push(vec![
                    std::mem::take(&mut title),
                    name.into(),
                    old,
                    new,
                    change,
                    mark.into(),
                ]);
            };
            let outcomes = [old, new].map(outcome);
            if outcomes[0] != outcomes[1] {
                let was_good = matches!(&*outcomes[0], "completed" | "VALID");
                row("outcome", outcomes, String::new(), was_good);
            }
            let traffic =
                [old, new].map(|it| view::list(&it["operations"]).iter().map(view::operation));
            let traffic = traffic.map(|entries| entries.collect::<Vec<_>>().join(", "));
            if traffic[0] != traffic[1] && !new.is_null() {
                row("traffic", traffic, String::new(), false);
            }
            for figure in &self.figures {
                let (name, old, new) = match (figure.of(old), figure.of(new)) {
                    (Some((name, old)), Some((_, new))) => (name, old, new),
                    (Some((name, old)), None) if new["status"] == "completed" => {
                        row(name, [units::brief(old), "absent".into()], String::new(), true);
                        continue;
                    }
                    _ => continue,
                };
                let change = if old == new { 0.0 } else { 100.0 * (new - old) / old };
                let loss = if *figure == Figure::Rate { -change } else { change };
                let shown = [old, new].map(|it| {
                    if *figure == Figure::Rate { units::brief(it) } else { view::decimal(Some(it)) }
                });
                row(
                    name,
                    shown,
                    format!("{change:+.1}%"),
                    self.max_regression.is_some_and(|most| loss > most),
                );
                compared += 1;
            }
        }
        for new in after {
            if let Some(new) = unpaired.get_mut(&view::title(new)).and_then(VecDeque::pop_front) {
                rows.push(vec![
                    view::title(new),
                    "outcome".into(),
                    outcome(&Value::Null),
                    outcome(new),
                ]);
            }
        }
        let shown = console::print(view::columns(&rows));
        match (compared, regressions, self.max_regression) {
            (0, ..) => Err(error!(InvalidParam, "the reports have no figures in common")),
            (_, 1.., Some(most)) => {
                Err(error!(Rejected, "regressions past {most}%: {regressions}"))
            }
            _ => shown,
        }
    }
}

impl Figure {
    fn of(self, result: &Value) -> Option<(&'static str, f64)> {
        let (name, value) = match self {
            Self::Rate => ("ops/s", &result["messages_per_second"]),
            Self::Mean => ("mean µs", &result["latency_us"]),
            Self::P50 => ("p50 µs", &result["percentiles_us"]["50"]),
            Self::P99 => ("p99 µs", &result["percentiles_us"]["99"]),
            Self::P999 => ("p99.9 µs", &result["percentiles_us"]["99.9"]),
        };
        Some((name, value.as_f64()?))
    }
}

fn outcome(result: &Value) -> String {
    match result.get("verdict").or(result.get("status")) {
        Some(word) => text(word),
        None => "absent".into(),
    }
}
