//! A plan's results: one for each pattern in each run, and the trace.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use serde_json::{Value, json};
use ucp::Config;
use ucs::{Error, OsContext, Result, Status};

use super::messages::TraceSpan;
use super::totals::{SeriesPoint, Totals, fairness};
use crate::base::{Location, console, units};
use crate::options::plan::{Flow, Pattern, Plan};
use crate::options::{Arguments, Completion};
use crate::report::{Record, csv_field, plan_text};

const TRACE_HEADER: &str = "pattern,point,initiator,target,thread,endpoint,operation,size,number,\
    count,due_ns,post_start_ns,post_end_ns,poll_start_ns,poll_end_ns";

pub(super) struct PlanOutput {
    record: Record,
    is_csv: bool,
    is_first: bool,
    has_interim_lines: bool,
    checked: bool,
    /// The trace's file and path, and the first error in writing it.
    trace: Option<(BufWriter<File>, PathBuf, io::Result<()>)>,
}

impl PlanOutput {
    pub(super) fn new(arguments: &Arguments, config: &Config) -> ucp::Result<Self> {
        let trace = arguments.plan.trace.clone().map(|path| {
            let file = File::create(&path).or_cannot(format_args!("create {}", path.display()))?;
            let mut file = BufWriter::new(file);
            let written = writeln!(file, "{TRACE_HEADER}");
            Ok::<_, Error>((file, path, written))
        });
        Ok(Self {
            trace: trace.transpose()?,
            record: Record::create(arguments, config)?,
            is_csv: arguments.csv,
            is_first: true,
            has_interim_lines: !arguments.final_only,
            checked: arguments.flags.checked,
        })
    }

    pub(super) fn interim(&self, name: &str, point: &SeriesPoint) {
        if self.has_interim_lines {
            let (second, rate) = (point.second, units::brief(point.messages_per_second));
            let p99 = point.p99_us.map(|it| format!(", p99 {it:.2} us")).unwrap_or_default();
            console::note(format_args!("[{second:5.1} s] {name}: {rate} operations/s{p99}"));
        }
    }

    /// Writes a row of the trace. `None` means that the pattern has no such subflow.
    pub(super) fn trace(&mut self, plan: &Plan, pattern: &Pattern, span: &TraceSpan) -> Option<()> {
        let TraceSpan { subflow, first, count, due, post: [before, after], poll } = *span;
        let Flow { initiator, target, thread, endpoint } =
            pattern.flows.get(subflow / pattern.mix.len())?;
        let (entry, point) = (pattern.mix[subflow % pattern.mix.len()], plan.labels.join(" "));
        let poll = poll.map_or(",".to_owned(), |[before, after]| format!("{before},{after}"));
        if let Some((file, _, written @ Ok(()))) = &mut self.trace {
            *written = writeln!(
                file,
                "{},{},{initiator},{target},{thread},{endpoint},{},{},{first},{count},{due},{before},{after},{poll}",
                csv_field(&pattern.name),
                csv_field(&point),
                entry.operation,
                entry.size
            );
        }
        Some(())
    }

    /// Takes a run's results, which are partial if it has a `failure`.
    pub(super) fn add(
        &mut self,
        plan: &Plan,
        locations: &[Location],
        totals: Vec<Totals<'_>>,
        failure: Option<&Error>,
    ) -> Result<()> {
        let mut text = String::new();
        for totals in totals {
            let has_figures = totals.seconds() > 0.0;
            let mut result = result(plan, totals);
            result["processes"] = json!(locations[..plan.processes as usize]);
            result["parameters"]["checked"] = json!(plan.checked || self.checked);
            result["status"] = json!(match failure.map(Error::status) {
                None => "completed",
                Some(Status::Cancelled) => "interrupted",
                Some(_) => "failed",
            });
            if let Some(failure) = failure {
                result["reason"] = json!(failure.to_string());
            }
            if has_figures && self.is_csv {
                text += &plan_text::csv(&result, std::mem::take(&mut self.is_first));
            } else if has_figures {
                text += &plan_text::table(&result);
            }
            self.record.add(result)?;
        }
        if self.record.is_on_standard_output() { Ok(()) } else { console::print(text) }
    }

    pub(super) fn close(self, is_complete: bool) -> Result<()> {
        let traced = self.trace.map_or(Ok(()), |(mut file, path, written)| {
            written.and(file.flush()).or_cannot(format_args!("write to {}", path.display()))
        });
        self.record.close(is_complete).and(traced)
    }
}

fn result(plan: &Plan, mut totals: Totals<'_>) -> Value {
    let (pattern, series) = (totals.pattern, json!(totals.series()));
    let (entries, subflows) = (pattern.mix.len(), totals.subflows.len());
    let entry = |index: usize| {
        let entry = pattern.mix[index % entries];
        json!({ "operation": entry.operation.to_string(), "size": entry.size, "weight": entry.weight })
    };
    let operations = (0..entries).map(|index| {
        let mut routes = Vec::new();
        for route in
            totals.subflows[index..].iter().step_by(entries).filter_map(|it| it.route.as_ref())
        {
            routes.extend((!routes.contains(&route)).then_some(route));
        }
        let mut operation = totals.sum((index..subflows).step_by(entries)).into_json(entry(index));
        operation["routes"] = json!(routes);
        operation
    });
    let mut shares = Vec::new();
    let flows = pattern.flows.iter().enumerate().map(|(index, flow)| {
        let subflows = index * entries..(index + 1) * entries;
        let operations = subflows.clone().map(|it| totals.sum(it..it + 1).into_json(entry(it)));
        let (operations, figures): (Vec<_>, _) = (operations.collect(), totals.sum(subflows));
        shares.push(figures.operations);
        let Flow { initiator, target, thread, endpoint } = flow;
        figures.into_json(json!({
            "initiator": initiator, "target": target, "thread": thread, "endpoint": endpoint,
            "operations": operations,
        }))
    });
    let flows: Vec<_> = flows.collect();
    let names: Vec<_> = [&pattern.name].into_iter().chain(&plan.labels).collect();
    totals.sum(0..subflows).into_json(json!({
        "kind": "plan",
        "plan": plan.name,
        "names": names,
        "lines": [pattern.origin],
        "seconds": totals.seconds(),
        "offered_per_second": pattern.arrivals.map(|(rate, _)| rate * pattern.sources() as f64),
        "unfinished": totals.unfinished,
        "fairness": fairness(&shares),
        "operations": operations.collect::<Vec<_>>(),
        "flows": flows,
        "series": series,
        "parameters": parameters(plan, pattern),
    }))
}

fn parameters(plan: &Plan, pattern: &Pattern) -> Value {
    let settings =
        pattern.settings.iter().map(|(name, value)| (format!("UCX_{name}"), json!(value)));
    json!({
        "pattern": pattern.kind.name(),
        "layer": pattern.layer.to_string(),
        "threads": pattern.threads,
        "endpoints": pattern.endpoints,
        "window": pattern.window,
        "rate": pattern.arrivals.map(|it| it.0),
        "arrivals": pattern.arrivals.map(|it| it.1.name()),
        "batch": pattern.batch,
        "completion": match pattern.completion {
            Completion::Local => "local",
            Completion::Confirmed => "confirmed",
            Completion::Echoed => "echoed",
        },
        "cpus": pattern.cpus,
        "completion_queues": if pattern.has_separate_queues { "separate" } else { "shared" },
        "settings": settings.collect::<serde_json::Map<_, _>>(),
        "seed": plan.seed,
        "warm_up": plan.timeline.warm_up.as_secs_f64(),
        "duration": plan.timeline.duration.as_secs_f64(),
        "cool_down": plan.timeline.cool_down.as_secs_f64(),
        "drain": plan.timeline.drain.as_secs_f64(),
    })
}
