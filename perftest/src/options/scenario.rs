//! The scenarios and their modes, and the settings of one run.

use std::time::Duration;

use clap::ValueEnum;

use super::traffic::Spec;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Scenario {
    SingleStream,
    MultiStream,
    Server,
    Offline,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    Performance,
    Accuracy,
    Submission,
    FindPeak,
}

/// A scenario's flags, checked and with their defaults.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub scenario: Scenario,
    pub mode: Mode,
    pub qps: Option<f64>,
    pub latency_bound: Option<Duration>,
    pub percentile: f64,
    pub min_duration: Duration,
    pub max_duration: Duration,
    pub min_queries: u64,
    pub samples_per_query: u64,
    pub warm_up: u64,
    /// The traffic of a performance run.
    pub spec: Spec,
}

/// A value's name on the command line.
pub(crate) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
