//! A scenario's flags, their defaults, and the rules between them.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ucs::{Result, error};

use crate::base::units::count;
use crate::base::{Rate, stopping, units};
use crate::options::arguments::TestFlags;
use crate::options::parameters::Parameters;
use crate::options::scenario::{Mode, Scenario, Settings, name};
use crate::options::traffic::{Completion, MAX_WINDOW, Spec};

/// By default, the library of payloads, the window and the warm-up each take at most this much.
const USUAL_BYTES: u64 = 64 << 20;
/// The first load of a peak search, unless `--qps` gives it.
const FIRST_PEAK_LOAD: f64 = 1e4;

#[derive(Debug, Args)]
#[command(next_help_heading = "Scenarios")]
pub(crate) struct ScenarioFlags {
    /// Run the test's operation as queries, and judge the result VALID or INVALID
    #[arg(long, requires = "test", conflicts_with_all = NOT_FOR_SCENARIOS)]
    scenario: Option<Scenario>,
    /// Accuracy checks each sample once; submission is that and then performance; find-peak doubles
    /// the load of server until a run is INVALID, and bisects to 2%
    #[arg(long, requires = "scenario", default_value = "performance")]
    mode: Mode,
    /// server: the rate of queries, or a peak search's first [10k]. offline: the expected rate, of
    /// which it issues 1.1 times as much for the minimum duration
    #[arg(long, requires = "scenario", value_name = "RATE", value_parser = qps)]
    qps: Option<f64>,
    /// The most that the percentile may be, such as 200us [default: 100ms for server, else none]
    #[arg(long, requires = "scenario", value_name = "TIME", value_parser = units::time)]
    latency_bound: Option<Duration>,
    /// The percentile that is judged [default: 90 for single-stream, else 99]
    #[arg(long, requires = "scenario", value_name = "RANK", value_parser = percentile)]
    percentile: Option<f64>,
    /// The shortest run that is valid
    #[arg(long, requires = "scenario", value_name = "TIME", value_parser = units::time)]
    #[arg(default_value = "10s")]
    min_duration: Duration,
    /// Issue nothing after this time, and give what is under way 5s more
    /// [default: twice the minimum, and at least 60s]
    #[arg(long, requires = "scenario", value_name = "TIME", value_parser = units::time)]
    max_duration: Option<Duration>,
    /// The fewest queries that are valid; offline, samples [default: what the percentile needs]
    #[arg(long, requires = "scenario", value_name = "COUNT", value_parser = count)]
    min_queries: Option<u64>,
    /// The samples in a multi-stream query [default: 8]
    #[arg(long, requires = "scenario", value_name = "COUNT", value_parser = positive)]
    samples_per_query: Option<u64>,
    /// The payloads in the library [default: 1024, or what 64 MiB holds]
    #[arg(long, requires = "scenario", value_name = "COUNT", value_parser = positive)]
    library: Option<u64>,
    /// For the payloads, their choice and the schedule
    #[arg(long, requires = "scenario", default_value = "0")]
    seed: u64,
    /// Where to write the summary, the detail log, the trace and accuracy.json [default: only the last,
    /// in the working folder]
    #[arg(long, requires = "scenario", value_name = "FOLDER")]
    pub log_dir: Option<PathBuf>,
}

/// The flags of plain tests that conflict with `--scenario`.
#[rustfmt::skip]
const NOT_FOR_SCENARIOS: [&str; 24] = [
    "batch_files", "sweep", "iterations", "threads", "loopback", "unattended", "layout", "stride",
    "on_demand", "user_memory", "flow_window", "thread_mode", "wait", "header", "copy_out",
    "wildcard", "probes", "safe_api", "stream_receive", "csv", "compare", "corrupt_server", "wake_up",
    "duration",
];

impl ScenarioFlags {
    pub(crate) fn is_given(&self) -> bool {
        self.scenario.is_some()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        use Scenario::*;
        let Some(scenario) = self.scenario else { return Ok(()) };
        let is_stream = matches!(scenario, SingleStream | MultiStream);
        let lacks_rate = scenario == Server && self.qps.is_none();
        let objections = [
            (
                self.mode == Mode::FindPeak && scenario != Server,
                "has no load to search; --mode find-peak is for server",
            ),
            (lacks_rate && self.mode != Mode::FindPeak, "needs --qps, or --mode find-peak"),
            (
                is_stream && self.qps.is_some(),
                "issues a query when the last is complete, so it takes no --qps",
            ),
            (
                scenario != MultiStream && self.samples_per_query.is_some(),
                "takes no --samples-per-query; that is for multi-stream",
            ),
            (
                scenario == Offline && (self.latency_bound.is_some() || self.percentile.is_some()),
                "has one query, so it takes no --latency-bound or --percentile",
            ),
            (
                self.max_duration.is_some_and(|most| most <= self.min_duration)
                    && self.mode != Mode::Accuracy,
                "could never be valid: --max-duration must be above --min-duration, which is 10s unless given",
            ),
        ];
        match objections.into_iter().find(|objection| objection.0) {
            Some((_, why)) => Err(error!(InvalidParam, "--scenario {} {why}", name(scenario))),
            None => Ok(()),
        }
    }

    /// The scenario's settings, or `None` for a plain test.
    pub(crate) fn prepare(
        &self,
        flags: &TestFlags,
        parameters: &Parameters,
    ) -> Result<Option<Settings>> {
        let Some(scenario) = self.scenario else { return Ok(None) };
        let (mode, size) = (self.mode, parameters.sizes[0]);
        let usual = |most: u64| (USUAL_BYTES / size.max(1) as u64).clamp(1, most);
        let usual_rank = if scenario == Scenario::SingleStream { 90.0 } else { 99.0 };
        let percentile = self.percentile.unwrap_or(usual_rank);
        let needed =
            if scenario == Scenario::Offline { 1 } else { stopping::needed(1, percentile) };
        let usual_bound = (scenario == Scenario::Server).then_some(Duration::from_millis(100));
        let settings = Settings {
            scenario,
            mode,
            qps: self.qps.or((mode == Mode::FindPeak).then_some(FIRST_PEAK_LOAD)),
            latency_bound: self.latency_bound.or(usual_bound),
            percentile,
            min_duration: self.min_duration,
            max_duration: self
                .max_duration
                .unwrap_or((2 * self.min_duration).max(Duration::from_secs(60))),
            min_queries: self.min_queries.unwrap_or(needed).max(1),
            samples_per_query: self
                .samples_per_query
                .unwrap_or(if scenario == Scenario::MultiStream { 8 } else { 1 }),
            warm_up: flags.warm_up.min(usual(u64::MAX)),
            spec: Spec {
                operation: parameters.test.operation,
                size,
                window: flags.window.filter(|&window| window > 0).unwrap_or(usual(256)),
                batch: 1,
                completion: Completion::Confirmed,
                checked: flags.checked,
                library: self.library.unwrap_or(usual(1024)),
                draws: true,
                seed: self.seed,
                corrupt: flags.corrupt_client,
            },
        };
        settings.validate()?;
        Ok(Some(settings))
    }
}

impl Settings {
    /// Fails on what could never run, or never be valid.
    fn validate(&self) -> Result<()> {
        let Self { scenario, mode, qps, min_queries, max_duration, spec, .. } = *self;
        let is_scheduled = scenario == Scenario::Server && mode != Mode::Accuracy;
        match qps.map(|qps| qps * max_duration.as_secs_f64()).filter(|_| is_scheduled) {
            _ if spec.window > MAX_WINDOW => {
                Err(error!(InvalidParam, "-O is at most {MAX_WINDOW} in a scenario"))
            }
            Some(count) if count < min_queries as f64 => Err(error!(
                InvalidParam,
                "{count:.0} queries are due in {max_duration:?}, and a valid run needs \
                 {min_queries}; raise --qps or --max-duration"
            )),
            _ => Ok(()),
        }
    }
}

fn qps(text: &str) -> Result<f64, String> {
    match units::rate(text)? {
        Rate::Operations(rate) => Ok(rate),
        Rate::Bytes(_) => Err("expected queries a second, such as 50000 or 50k".into()),
    }
}

fn percentile(text: &str) -> Result<f64, String> {
    match units::percent(text.trim_start_matches(['p', 'P']))? {
        rank if (1.0..=99.9999).contains(&rank) => Ok(rank),
        _ => Err("expected a percentage from 1 to 99.9999, such as 99".into()),
    }
}

fn positive(text: &str) -> Result<u64, String> {
    match count(text)? {
        count @ 1..=0xffff_ffff => Ok(count),
        _ => Err("expected from 1 to 4294967295".into()),
    }
}
