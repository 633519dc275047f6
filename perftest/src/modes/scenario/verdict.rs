//! The checks that make a run VALID, and what is only worth a warning.

use std::time::Duration;

use super::engine::Measurement;
use crate::base::distribution::position_of;
use crate::base::{Distribution, stopping};
use crate::options::{Mode, Scenario, Settings};
use crate::report::view::decimal;

/// The fraction by which the two clocks may differ, and the shortest run that is checked for it.
const DRIFT: (f64, Duration) = (1e-3, Duration::from_millis(100));

pub(super) struct Check {
    pub name: &'static str,
    pub passed: bool,
    pub numbers: String,
    /// What the user should change if the check has failed.
    pub advice: String,
}

pub(super) struct Judge<'a> {
    pub settings: &'a Settings,
    pub measurement: &'a Measurement,
    pub latencies: &'a Distribution,
}

pub(super) fn word(is_valid: bool) -> &'static str {
    if is_valid { "VALID" } else { "INVALID" }
}

impl Judge<'_> {
    pub(super) fn checks(&self) -> Vec<Check> {
        let all = match (self.settings.mode, self.settings.scenario) {
            (Mode::Accuracy, _) => return vec![self.accuracy()],
            (_, Scenario::Offline) => [None, None],
            _ => [self.bound(), Some(self.early_stopping())],
        };
        let first = [self.duration(), self.count(), self.completion()];
        first.into_iter().chain(all.into_iter().flatten()).collect()
    }

    /// The early-stopping estimate: with 99% confidence, the percentile is no higher than this.
    pub(super) fn estimate(&self) -> Option<u64> {
        let count = self.measurement.queries;
        let over = stopping::allowed(count, self.settings.percentile).filter(|&over| over > 0)?;
        self.latencies.nth(count - over)
    }

    /// `lag` is how late the generator was.
    pub(super) fn warnings(&self, lag: &Distribution) -> Vec<String> {
        let (Settings { percentile, latency_bound, .. }, mut warnings) =
            (self.settings, Vec::new());
        let lag = lag.nth(position_of(*percentile, lag.count())).map(Duration::from_nanos);
        if let Some((lag, _)) = lag.zip(*latency_bound).filter(|&(lag, bound)| lag > bound / 10) {
            warnings.push(format!(
                "the generator itself fell behind, by {lag:.1?} at p{percentile}, which is in the \
                 latencies; give it a CPU of its own with -c, or lower --qps"
            ));
        }
        let elapsed = Duration::from_nanos(self.measurement.elapsed);
        let wall_clock = self.measurement.wall_clock.unwrap_or_default();
        if elapsed >= DRIFT.1 && elapsed.abs_diff(wall_clock) > elapsed.mul_f64(DRIFT.0) {
            warnings.push(format!(
                "the clock drifted: it timed {elapsed:.4?}, and the time of day moved {wall_clock:.4?}"
            ));
        }
        warnings
    }

    fn accuracy(&self) -> Check {
        let (samples, library) = (self.measurement.samples, self.settings.spec.library);
        Check {
            name: "accuracy",
            passed: samples == library,
            numbers: format!("{samples} of {library} samples arrived intact"),
            advice: self.if_cut_off("Raise --max-duration", "See the error"),
        }
    }

    fn duration(&self) -> Check {
        let Measurement { elapsed, last_due, samples, .. } = *self.measurement;
        let (least, is_offline) =
            (self.settings.min_duration, self.settings.scenario == Scenario::Offline);
        let lasted = Duration::from_nanos(if is_offline { elapsed } else { last_due });
        Check {
            name: "minimum duration",
            passed: lasted >= least,
            numbers: format!("{lasted:.2?}, of at least {least:?}"),
            advice: match is_offline {
                true => format!(
                    "Give --qps {:.0} or more, or leave it out",
                    samples as f64 / lasted.as_secs_f64()
                ),
                false => self.if_cut_off(
                    "The queries fell behind their schedule; lower the load",
                    "Let it run to its end",
                ),
            },
        }
    }

    fn count(&self) -> Check {
        let (count, unit) = match self.settings.scenario {
            Scenario::Offline => (self.measurement.samples, "samples"),
            _ => (self.measurement.queries, "queries"),
        };
        Check {
            name: "minimum queries",
            passed: count >= self.settings.min_queries,
            numbers: format!("{count} {unit}, of at least {}", self.settings.min_queries),
            advice: self.if_cut_off(
                "Raise --max-duration, or lower --min-queries",
                "Let it run to its end",
            ),
        }
    }

    fn completion(&self) -> Check {
        let Measurement { unfinished, is_cut_off, elapsed, .. } = *self.measurement;
        let end = is_cut_off
            .then(|| format!(", and it was cut off after {:.2?}", Duration::from_nanos(elapsed)));
        Check {
            name: "completion",
            passed: unfinished == 0 && !is_cut_off,
            numbers: format!("{unfinished} queries unfinished{}", end.unwrap_or_default()),
            advice: self.if_cut_off(
                "Lower the load, or raise --max-duration",
                "See that the peer is running",
            ),
        }
    }

    fn bound(&self) -> Option<Check> {
        let (Settings { percentile, scenario, .. }, bound) =
            (*self.settings, self.settings.latency_bound?);
        let Measurement { queries, unfinished, over, .. } = *self.measurement;
        let queries = queries + unfinished;
        let found = decimal(self.latencies.percentile(percentile));
        let lower = if scenario == Scenario::Server { "Lower --qps, or raise" } else { "Raise" };
        Some(Check {
            name: "latency bound",
            // Judge by the count of slow queries, which the histogram does not round.
            passed: over < queries - position_of(percentile, queries),
            numbers: format!(
                "p{percentile} is {found} µs, and {over} of {queries} queries are over {bound:?}"
            ),
            advice: format!("{lower} --latency-bound"),
        })
    }

    fn early_stopping(&self) -> Check {
        let Settings { percentile, scenario, .. } = *self.settings;
        let queries = self.measurement.queries;
        let over = self.measurement.over.max(u64::from(scenario != Scenario::Server));
        let needed = stopping::needed(over, percentile);
        let reason = match over == self.measurement.over {
            true => format!("with {over} over the bound"),
            false => "for an estimate".into(),
        };
        Check {
            name: "early stopping",
            passed: queries >= needed,
            numbers: format!(
                "{queries} queries, of the {needed} that p{percentile} needs {reason}"
            ),
            advice: match self.bound() {
                Some(Check { passed: false, advice, .. }) => advice,
                _ => format!("Give --min-queries {needed} or more"),
            },
        }
    }

    fn if_cut_off(&self, advice: &str, otherwise: &str) -> String {
        match self.measurement {
            Measurement { has_too_many_slow: true, .. } => {
                "It was stopped for its latencies; see the bound"
            }
            Measurement { is_cut_off: true, unfinished: 0, .. } => advice,
            _ => otherwise,
        }
        .to_owned()
    }
}
