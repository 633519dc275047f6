//! `--scenario`: one test's operation under the rules of MLPerf's load generator.
//!
//! The `engine` issues queries to the system under test, which is the `peer` or, in tests, a model.
//! The `verdict` judges the measurements, and `logs` writes them to files.
#![forbid(unsafe_code)]

mod engine;

mod logs;
mod peak;
mod peer;
mod results;
mod schedule;

mod verdict;

use ucp::Result;
use ucs::error;

use self::engine::{Load, Measurement};
use crate::options::{Mode, Settings};

pub(crate) use self::logs::Logs;
pub(crate) use self::peer::respond;
use self::peer::{Peer, RunRoute};
use self::results::Run;
use self::verdict::Check;
use crate::base::{console, interrupt, units};
use crate::control::{Control, Message};
use crate::modes::session::{Placement, Setup};
use crate::options::Spec;
use crate::report::Record;

struct Client<'a> {
    settings: Settings,
    peer: Peer<'a>,
    logs: Logs,
    run_route: Option<RunRoute>,
}

/// Runs and reports the scenario. The inner error is a verdict of INVALID, or the failure that cut
/// a reported run short.
pub(crate) fn run_client(
    (settings, logs): (Settings, Logs),
    setup: &Setup,
    control: &mut Control,
    placement: &Placement,
    record: &mut Record,
) -> Result<Result<()>> {
    interrupt::catch()?;
    let mut client =
        Client { settings, peer: Peer { setup, control, placement }, logs, run_route: None };
    let mut runs = Vec::new();
    let outcome = client
        .run_all(&mut runs)
        .and_then(|()| Ok(client.peer.control.send(&Message::Finished)?));
    // Ctrl-C also kills the client's own peer, so report the interrupt and not the lost peer.
    let outcome = outcome.map_err(|error| client.peer.control.fail(error));
    let outcome = outcome.map_err(|error| interrupt::check().err().map_or(error, Into::into));

    let Client { logs, run_route, .. } = client;
    let Some(run_route) = run_route else { return outcome.map(Ok) };
    let (mut verdict, mut summary) = (Ok(()), String::new());
    for (run, probes) in peak::reported(&runs) {
        let mut result = run.result(setup, placement, &run_route, probes);
        if let Some(failure) =
            outcome.as_ref().err().filter(|_| run.is_last_of(&runs) || !probes.is_empty())
        {
            results::mark_cut_short(&mut result, failure);
        }
        if let Some(Check { name, .. }) = run.checks.iter().find(|check| !check.passed) {
            verdict = verdict.and(Err(error!(
                Rejected,
                "the result is INVALID: it fails the check of {name}"
            )
            .into()));
        }
        summary += &results::summary(&result);
        logs.add(run, &result)?;
        record.add(result)?;
    }
    logs.finish(&summary)?;
    let shown = if record.is_on_standard_output() { Ok(()) } else { console::print(summary) };
    Ok(outcome.and(verdict).and(shown.map_err(Into::into)))
}

impl Client<'_> {
    fn run_all(&mut self, runs: &mut Vec<Run>) -> Result<()> {
        let settings = self.settings;
        if matches!(settings.mode, Mode::Accuracy | Mode::Submission) {
            let spec = Spec { checked: true, draws: false, ..settings.spec };
            self.run(Settings { mode: Mode::Accuracy, spec, warm_up: 0, ..settings }, runs)?;
        }
        match (settings.mode, settings.qps) {
            _ if runs.iter().any(|run| !run.is_valid()) => Ok(()),
            (Mode::Accuracy, _) => Ok(()),
            (Mode::FindPeak, Some(start)) => peak::search(start, |qps| {
                let is_valid = self.run(Settings { qps: Some(qps), ..settings }, runs)?;
                console::note(format_args!(
                    "{:>7} queries/s: {}",
                    units::brief(qps),
                    verdict::word(is_valid)
                ));
                Ok(is_valid)
            }),
            _ => self.run(Settings { mode: Mode::Performance, ..settings }, runs).map(drop),
        }
    }

    /// Adds one run, even if it is cut short, and says whether it is valid.
    fn run(&mut self, settings: Settings, runs: &mut Vec<Run>) -> Result<bool> {
        let (load, mut measured) = (Load::of(&settings), None::<Measurement>);
        let outcome = self.peer.drive(settings.spec, |system, run_route| {
            self.run_route = Some(run_route);
            if settings.warm_up > 0 {
                engine::run(system, &Load::all_at_once(settings.warm_up, &settings)).1?;
            }
            let (measurement, outcome) = engine::run(system, &load);
            let unfinished = measured.insert(measurement).unfinished;
            let stuck = || error!(TimedOut, "the peer left {unfinished} queries unanswered").into();
            outcome.and_then(|()| if unfinished > 0 { Err(stuck()) } else { Ok(()) })
        });
        let run = measured.map(|measurement| &*runs.push_mut(Run::new(settings, measurement)));
        outcome.map(|()| run.is_some_and(Run::is_valid))
    }
}
