//! Gathering what a test's threads measure, and showing the results of every kind of run.
#![forbid(unsafe_code)]

mod csv;
mod figures;
mod html;
mod json;
mod output;
pub(crate) mod plan_text;
mod progress;
pub(crate) mod record;
mod table;
mod test_result;
pub(crate) mod view;

use std::fmt::{self, Display, Formatter};

use parking_lot::Mutex;
use ucs::Result;

pub(crate) use self::csv::field as csv_field;
use self::figures::Iteration;
pub(crate) use self::html::comparison;
pub(crate) use self::output::Output;
use self::output::Style;
use self::progress::Progress;
pub(crate) use self::record::Record;
use crate::base::{Layer, Location, Meter, Test};
use crate::options::{Job, Parameters, WaitMode};

pub(crate) struct TestCase<'a> {
    pub job: &'a Job,
    pub parameters: &'a Parameters,
    /// The client's location, and then the server's.
    pub locations: &'a [Location; 2],
}

/// A test at one size. `Display` gives its heading in one line.
pub(crate) struct TestRun {
    pub test: Test,
    pub size: usize,
    pub route: Route,
}

/// The transport and the protocol that a test run uses.
#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    pub transport: String,
    pub device: String,
    pub protocol: String,
    /// Whether `ucp` emulates a one-sided operation by messages, because the transport lacks it.
    pub is_emulated: bool,
    pub wait_mode: WaitMode,
}

/// The results of one test, for all of its threads to add to.
pub(crate) struct Report<'a> {
    case: TestCase<'a>,
    output: &'a Mutex<Output>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_begun: bool,
    running: Option<Running>,
}

struct Running {
    test_run: TestRun,
    progress: Progress,
    /// The meters of the threads that have finished.
    meters: Vec<(usize, Meter)>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(case: TestCase<'a>, output: &'a Mutex<Output>) -> Self {
        Self { case, output, state: Mutex::default() }
    }

    /// Starts a test run, in which each thread runs `iterations`. `None` means no end.
    pub(crate) fn begin(&self, test_run: TestRun, iterations: Option<u64>) -> Result<()> {
        let TestCase { job, parameters, .. } = self.case;
        self.output.lock().heading(&self.case, &test_run)?;
        let title = match job.position {
            (_, 1) => format!("{} {}", test_run.test.name, self.case.label(test_run.size)),
            (index, count) => format!("{}/{count} {}", index + 1, self.case.label(test_run.size)),
        };
        let progress = Progress::new(title.trim().into(), parameters.threads as usize, iterations);
        let running = Some(Running { test_run, progress, meters: Vec::new() });
        *self.state.lock() = State { has_begun: true, running };
        Ok(())
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.state.lock().has_begun
    }

    pub(crate) fn interim(&self, thread: usize, meter: &mut Meter) -> Result<()> {
        let (mut state, output) = (self.state.lock(), self.output.lock());
        let Some(Running { test_run, progress, .. }) = &mut state.running else { return Ok(()) };
        progress.advance(thread, meter.iterations());
        if !output.wants_interim_rows(&self.case) {
            return Ok(());
        }
        let percentile = meter.laps().percentile(self.case.job.flags.rank);
        let figures = self.case.iteration(test_run.size).figures(&[meter.read()], percentile);
        progress.above(|| output.row(&self.case, test_run, Some(thread), &figures))
    }

    /// Takes a thread's final reading. After the last thread's, the result is shown.
    pub(crate) fn finish(&self, thread: usize, meter: Meter) -> Result<()> {
        let mut state = self.state.lock();
        let Some(Running { test_run, progress, mut meters }) = state.running.take_if(|running| {
            running.meters.push((thread, meter));
            running.meters.len() as u64 == self.case.parameters.threads
        }) else {
            return Ok(());
        };
        drop(progress);

        meters.sort_by_key(|&(thread, _)| thread);
        let readings: Vec<_> = meters.iter_mut().map(|(_, meter)| meter.read()).collect();
        let mut merged = meters[0].1.laps();
        meters[1..].iter_mut().for_each(|(_, other)| merged.merge(&other.laps()));
        let percentile = merged.percentile(self.case.job.flags.rank);
        let figures = self.case.iteration(test_run.size).figures(&readings, percentile);
        let mut output = self.output.lock();
        output.record.add(test_result::completed(&self.case, &test_run, &readings, &merged))?;
        output.row(&self.case, &test_run, None, &figures)
    }
}

impl TestCase<'_> {
    /// A test run's label: its names in the batch files, and its size in a sweep.
    fn label(&self, size: usize) -> String {
        let size = self.job.flags.sweeps().then(|| size.to_string());
        self.job.names.iter().cloned().chain(size).collect::<Vec<_>>().join("/")
    }

    /// Formats the rank of `-R` with one decimal, as UCX does, or more for a rank such as 99.99.
    fn rank(&self) -> String {
        format!("{:?}", self.job.flags.rank)
    }

    fn iteration(&self, size: usize) -> Iteration {
        Iteration { legs: self.parameters.legs(), size }
    }
}

impl TestRun {
    /// Explains that a `uct` test runs on ucp's emulation, if it does.
    fn emulation_note(&self) -> Option<String> {
        let Route { transport, is_emulated, .. } = &self.route;
        (*is_emulated && self.test.layer == Layer::Transport).then(|| {
            format!("{transport} lacks this operation, so the test runs on ucp's emulation")
        })
    }
}

impl Display for TestRun {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} of {} bytes: {}", self.test.name, self.size, self.route)?;
        self.emulation_note()
            .map_or(Ok(()), |emulation_note| write!(formatter, " ({emulation_note})"))
    }
}

impl Display for Route {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} on {}/{}", self.protocol, self.transport, self.device)
    }
}
