//! A judged run: its entry in the record, and its summary.

use serde_json::{Value, json};
use ucp::Error;
use ucs::Status;

use super::engine::Measurement;
use super::peer::RunRoute;
use super::verdict::{Check, Judge, word};
use crate::base::{Distribution, RANKS, units};
use crate::modes::session::{Placement, Setup};
use crate::options::scenario::name;
use crate::options::{Mode, Scenario, Settings};
use crate::report::view;
use crate::report::view::{decimal, list, text};

pub(super) struct Run {
    pub settings: Settings,
    pub measurement: Measurement,
    pub latencies: Distribution,
    pub checks: Vec<Check>,
    pub warnings: Vec<String>,
    estimate: Option<u64>,
}

impl Run {
    pub(super) fn new(settings: Settings, mut measurement: Measurement) -> Self {
        let (latencies, lag) = (measurement.latencies.take(), measurement.lag.take());
        let judge = Judge { settings: &settings, measurement: &measurement, latencies: &latencies };
        let (checks, warnings, estimate) = (judge.checks(), judge.warnings(&lag), judge.estimate());
        Self { settings, measurement, latencies, checks, warnings, estimate }
    }

    pub(super) fn is_valid(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }

    pub(super) fn is_last_of(&self, runs: &[Self]) -> bool {
        runs.last().is_some_and(|last| std::ptr::eq(last, self))
    }

    pub(super) fn result(
        &self,
        setup: &Setup,
        placement: &Placement,
        run_route: &RunRoute,
        probes: &[Self],
    ) -> Value {
        let (Settings { scenario, mode, spec, .. }, mut last) = (self.settings, (0, 0));
        let series = self.measurement.series.iter().map(|&(time, samples)| {
            let (since, before) = std::mem::replace(&mut last, (time, samples));
            let rate = (samples - before) as f64 * 1e9 / (time - since) as f64;
            json!({ "second": time as f64 / 1e9, "messages_per_second": rate, "bytes_per_second": rate * spec.size as f64 })
        });
        let names =
            [name(scenario)].into_iter().chain((mode != Mode::Performance).then(|| name(mode)));
        let is_stream = matches!(scenario, Scenario::SingleStream | Scenario::MultiStream);
        let mut result = self.figures();
        let mut route = json!(run_route.route);
        route["emulated"] = run_route.is_emulated.into();
        for (key, value) in [
            ("kind", json!("scenario")),
            ("status", json!("completed")),
            ("test", json!(setup.parameters.test)),
            ("names", names.collect()),
            ("size", json!(spec.size)),
            ("estimate_us", json!(self.estimate.filter(|_| is_stream).map(|it| it as f64 / 1e3))),
            ("warnings", json!(self.warnings)),
            ("series", series.collect()),
            ("probes", probes.iter().map(Self::figures).collect()),
            ("parameters", self.parameters()),
            ("route", route),
            ("client", json!(placement.locations[0])),
            ("server", json!(placement.locations[1])),
        ] {
            result[key] = value;
        }
        result
    }

    fn figures(&self) -> Value {
        let (Measurement { queries, samples, elapsed, .. }, settings) =
            (&self.measurement, &self.settings);
        let rate = *samples as f64 * 1e9 / *elapsed as f64;
        let checks = self.checks.iter().map(|Check { name, passed, numbers, advice }| {
            json!({ "name": name, "passed": passed, "numbers": numbers, "advice": (!passed).then_some(advice) })
        });
        let mut figures = json!({
            "verdict": word(self.is_valid()),
            "checks": checks.collect::<Value>(),
            "queries": queries,
            "completed": samples,
            "seconds": *elapsed as f64 / 1e9,
            "offered_per_second": settings.qps.filter(|_| settings.scenario == Scenario::Server),
            "messages_per_second": rate,
            "bytes_per_second": rate * settings.spec.size as f64,
        });
        self.latencies.describe(&mut figures);
        figures["percentiles_us"][settings.percentile.to_string()] =
            json!(self.latencies.percentile(settings.percentile));
        figures
    }

    fn parameters(&self) -> Value {
        let it = &self.settings;
        json!({
            "scenario": name(it.scenario),
            "mode": name(it.mode),
            "qps": it.qps,
            "latency_bound_us": it.latency_bound.map(|bound| bound.as_nanos() as f64 / 1e3),
            "percentile": it.percentile,
            "min_duration": it.min_duration.as_secs_f64(),
            "max_duration": it.max_duration.as_secs_f64(),
            "min_queries": it.min_queries,
            "samples_per_query": it.samples_per_query,
            "library": it.spec.library,
            "seed": it.spec.seed,
            "window": it.spec.window,
            "warm_up": it.warm_up,
            "checked": it.spec.checked,
        })
    }
}

/// Marks a result as INVALID because its run failed or was interrupted, whatever its checks say.
pub(super) fn mark_cut_short(result: &mut Value, failure: &Error) {
    result["status"] =
        json!(if failure.status() == Status::Cancelled { "interrupted" } else { "failed" });
    result["reason"] = json!(failure.to_string());
    result["verdict"] = json!(word(false));
}

pub(super) fn summary(result: &Value) -> String {
    let parameters = &result["parameters"];
    let emulation = if result["route"]["emulated"] == true { ", by ucp's emulation" } else { "" };
    let mut lines = vec![
        format!("{}: {}{emulation}", view::title(result), view::route(&result["route"])),
        format!("Result: {}", text(&result["verdict"])),
    ];
    lines.extend(headline(result).map(|line| format!("  {line}")));
    lines.extend(result.get("reason").map(|reason| format!("  Cut short: {}", text(reason))));
    lines.push("Checks:".into());
    for check in list(&result["checks"]) {
        let mark = if check["passed"] == true { "passed" } else { "FAILED" };
        lines.push(format!("  {mark}  {}: {}", text(&check["name"]), text(&check["numbers"])));
        lines.extend(check["advice"].as_str().map(|advice| format!("          {advice}")));
    }
    lines.extend(list(&result["warnings"]).iter().map(|it| format!("Warning: {}", text(it))));

    let ranks = RANKS.into_iter().filter(|rank| !(1.0..50.0).contains(rank) && *rank != 75.0);
    let times = ranks.map(|rank| {
        let title = match rank {
            0.0 => "min".into(),
            100.0 => "max".into(),
            _ => format!("p{rank}"),
        };
        (title, decimal(result["percentiles_us"][rank.to_string()].as_f64()))
    });
    let mean = ("mean".to_owned(), decimal(result["latency_us"].as_f64()));
    let (titles, times) = [mean].into_iter().chain(times).unzip();
    lines.push(format!("Latency of a query, µs:\n{}Settings:", view::columns(&[titles, times])));
    let given = parameters.as_object().into_iter().flatten().filter(|it| !it.1.is_null());
    let given: Vec<_> = given.map(|(key, value)| format!("{key}={}", text(value))).collect();
    lines.extend(given.chunks(5).map(|some| format!("  {}", some.join(" "))));
    lines.join("\n") + "\n"
}

fn headline(result: &Value) -> Option<String> {
    let parameters = &result["parameters"];
    let rate = units::brief(result["messages_per_second"].as_f64()?);
    let rank = parameters["percentile"].as_f64()?.to_string();
    let latency = format!("p{rank} {} µs", decimal(result["percentiles_us"][&rank].as_f64()));
    let offered = result["offered_per_second"].as_f64().map(units::brief);
    Some(match (parameters["mode"].as_str()?, offered, result["estimate_us"].as_f64()) {
        ("accuracy", ..) => return None,
        ("find-peak", Some(first), _)
            if result["verdict"] != word(true) && result["status"] == "completed" =>
        {
            format!("No peak: the first load, {first} queries/s, is not valid; {latency}")
        }
        ("find-peak", Some(peak), _) => format!("Peak: {peak} queries/s; {latency}"),
        (_, Some(offered), _) => {
            format!("{rate} queries/s completed, of {offered} offered; {latency}")
        }
        (.., Some(estimate)) => {
            format!(
                "{latency}, and with 99% confidence at most {} µs; {rate} samples/s",
                decimal(Some(estimate))
            )
        }
        _ => format!("{rate} samples/s"),
    })
}
