//! `--compare`: what has changed between two reports.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::process::ExitCode;

use serde_json::Value;
use ucs::{Result, error};

use crate::base::{console, units};
use crate::options::{CompareFlags, Figure};
use crate::report::comparison::Comparison;
use crate::report::view::text;
use crate::report::{record, view};

pub(crate) fn main(flags: &CompareFlags, page: Option<&Path>) -> ExitCode {
    let reports = flags.compare.iter().map(|path| record::read(path)).collect::<Result<Vec<_>>>();
    match reports {
        Ok(reports) => {
            console::exit_code(flags.compare_reports(&reports, page).map_err(Into::into))
        }
        Err(error) => console::usage_error(&error),
    }
}

impl CompareFlags {
    fn compare_reports(&self, reports: &[Value], page: Option<&Path>) -> Result<()> {
        let [before, after] = [0, 1].map(|side| view::list(&reports[side]["results"]));
        // Each difference is said once, with the number of results that have it and the first one.
        let mut unlike = BTreeMap::<_, (usize, String)>::new();
        // Results with the same title are paired in order.
        let mut unpaired = HashMap::<_, VecDeque<_>>::new();
        after.iter().for_each(|it| unpaired.entry(view::title(it)).or_default().push_back(it));
        let mut rows = vec![["", "", "A", "B", "change", ""].map(String::from).to_vec()];
        let (mut compared, mut regressions) = (0, 0);
        for old in before {
            let mut title = view::title(old);
            let new =
                unpaired.get_mut(&title).and_then(VecDeque::pop_front).unwrap_or(&Value::Null);
            for difference in differences(&conditions(old), &conditions(new)) {
                unlike.entry(difference).or_insert_with(|| (0, title.clone())).0 += 1;
            }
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
        let settings = [0, 1].map(|side| fields(&reports[side]["settings"]));
        let of_results = unlike.into_iter().map(|(difference, (count, first))| match count {
            1 => format!("{difference}, for {first}"),
            _ => format!("{difference}, for {first} and {} more", count - 1),
        });
        let differences: Vec<_> =
            of_results.chain(differences(&settings[0], &settings[1])).collect();
        let comparison =
            Comparison { files: &self.compare, reports, differences: &differences, rows: &rows };
        page.map_or(Ok(()), |path| comparison.write(path))?;
        let notes: String = differences.iter().map(|it| format!("Not alike: {it}\n")).collect();
        let shown = console::print(view::columns(&rows) + &notes);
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

/// What a result's figures depend on, apart from what its title says.
fn conditions(result: &Value) -> BTreeMap<String, String> {
    let mut conditions = fields(&result["parameters"]);
    let routes = view::list(&result["operations"]).iter().flat_map(|it| view::list(&it["routes"]));
    let routes: Vec<_> = routes.chain([&result["route"]]).collect();
    let processes = view::list(&result["processes"]);
    let sides = processes.iter().chain([&result["client"], &result["server"]]);
    let mut add = |name: &str, values: Vec<&Value>| {
        let texts = BTreeSet::from_iter(values.into_iter().filter(|it| !it.is_null()).map(text));
        conditions
            .extend((!texts.is_empty()).then(|| (name.into(), Vec::from_iter(texts).join("+"))));
    };
    for name in ["transport", "device", "protocol"] {
        add(name, routes.iter().map(|route| &route[name]).collect());
    }
    add("host", sides.map(|side| &side["host"]["name"]).collect());
    conditions
        .extend((!processes.is_empty()).then(|| ("processes".into(), processes.len().to_string())));
    conditions
}

fn fields(object: &Value) -> BTreeMap<String, String> {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(name, value)| (name.replace(char::is_control, " "), text(value))).collect()
}

/// A sentence for each name with two values. A name that one side lacks is from another release.
fn differences(old: &BTreeMap<String, String>, new: &BTreeMap<String, String>) -> Vec<String> {
    let sentence = |(name, old)| {
        let new = new.get(name).filter(|&new| new != old)?;
        Some(format!("{name} is {old} in A and {new} in B"))
    };
    old.iter().filter_map(sentence).collect()
}

fn outcome(result: &Value) -> String {
    match result.get("verdict").or(result.get("status")) {
        Some(word) => text(word),
        None => "absent".into(),
    }
}
