//! The client: each test in turn, over one control connection.
#![forbid(unsafe_code)]

use std::collections::HashSet;

use parking_lot::Mutex;
use ucp::{Config, Context, Error, Result};
use ucs::error;

use crate::base::{affinity, console};
use crate::control::own_peer::OwnPeer;
use crate::control::{Control, Message, Request, network};
use crate::modes::driver::ClientShared;
use crate::modes::scenario;
use crate::modes::scenario::Logs;
use crate::modes::session::Setup;
use crate::options::selection::silence_warnings;
use crate::options::{Arguments, Batch, Job, Parameters, Settings};
use crate::report::{Output, Report, TestCase};

struct Client<'a> {
    arguments: &'a Arguments,
    host: Option<&'a str>,
    config: Config,
    allowed: Vec<usize>,
    /// The server is connected or started when the first test needs it.
    server: Option<Server>,
    warnings: HashSet<String>,
}

enum Server {
    Own(OwnPeer),
    Remote(Control),
}

/// Why a test gave no result.
enum TestError {
    /// The test cannot run here.
    Skipped(Error),
    /// The test started, and then failed.
    Failed(Error),
    /// The test failed, and its recorded result says so already.
    Reported(Error),
    /// Neither this test nor any later one can run.
    Fatal(Error),
}

/// Runs the tests against the server on `host`, or else against a peer of its own.
pub(crate) fn run(arguments: &Arguments, host: Option<&str>, batch: &Batch) -> Result<()> {
    let (mut config, allowed) = (Config::from_env()?, affinity::allowed()?);
    // Check the CPUs and the settings first, so that their errors are shown only once.
    affinity::pin(&arguments.cpus)?;
    Context::builder().config(config.clone()).build()?;
    let output = Mutex::new(Output::new(arguments, batch, &config)?);
    silence_warnings(&mut config);

    let warnings = HashSet::new();
    let mut client = Client { arguments, host, config, allowed, server: None, warnings };
    let outcome = client.run_all(batch, &output);
    if let Some(server) = &mut client.server {
        // Ignore an error, since a server that has gone needs no goodbye.
        let _ = server.control().send(&Message::Goodbye);
    }
    let closed = output.into_inner().close(outcome.is_ok());
    match outcome? {
        None => Ok(closed?),
        Some(error) => Err(error),
    }
}

impl Client<'_> {
    /// Runs every test, and returns an error to show if any was skipped or failed. The outer error
    /// means that some tests were never tried.
    fn run_all(&mut self, batch: &Batch, output: &Mutex<Output>) -> Result<Option<Error>> {
        let (mut skipped, mut failed) = (0, 0);
        for job in batch.jobs() {
            console::set_quiet(job.flags.quiet);
            let (count, status, error) = match self.run_one(&job, output) {
                Ok(()) => continue,
                Err(TestError::Reported(error)) => return Ok(Some(error)),
                Err(TestError::Skipped(error)) if !console::is_closed_pipe(&error) => {
                    (&mut skipped, "skipped", error)
                }
                Err(TestError::Failed(error)) if !console::is_closed_pipe(&error) => {
                    (&mut failed, "failed", error)
                }
                Err(
                    TestError::Skipped(error) | TestError::Failed(error) | TestError::Fatal(error),
                ) => {
                    console::set_quiet(self.arguments.flags.quiet);
                    return Err(error);
                }
            };
            *count += 1;
            let recorded = output.lock().missed(&job, status, &error.to_string());
            if !batch.has_files() {
                return Ok(Some(error));
            }
            let (origins, names) = (job.origins.join(", "), job.names.join("/"));
            console::note(format_args!("{origins}: {status} {names}: {error}"));
            recorded?;
        }
        console::set_quiet(self.arguments.flags.quiet);
        let all = batch.len();
        let summary = error!(Rejected, "of {all} tests, {skipped} skipped and {failed} failed");
        Ok((skipped + failed > 0).then_some(summary.into()))
    }

    /// Runs one test. It is set up before the server is contacted, so that a local error does not
    /// make a waiting server exit.
    fn run_one(&mut self, job: &Job, output: &Mutex<Output>) -> Result<(), TestError> {
        let (setup, [ours, theirs]) = self.set_up(job).map_err(TestError::Skipped)?;
        let parameters = &setup.parameters;
        let scenario = self.prepare_scenario(job, parameters);
        let scenario = scenario.map_err(|error| TestError::Skipped(error.into()))?;
        let mut to_itself;
        let control = if parameters.loopback {
            to_itself = Control::to_itself().map_err(|error| TestError::Skipped(error.into()))?;
            &mut to_itself
        } else {
            let request = Request { parameters: parameters.clone(), cpus: theirs };
            self.ask_server(request).map_err(|error| TestError::Fatal(error.into()))?
        };
        let placement = setup
            .exchange_locations(control)
            .map_err(|error| TestError::Skipped(control.fail(error)))?;
        if let Some(scenario) = scenario {
            let outcome = scenario::run_client(
                scenario,
                &setup,
                control,
                &placement,
                &mut output.lock().record,
            );
            return outcome.map_err(TestError::Failed)?.map_err(TestError::Reported);
        }
        let report =
            Report::new(TestCase { job, parameters, locations: &placement.locations }, output);
        let outcome = setup.run(
            control,
            &placement,
            &ours,
            Some(&ClientShared::new(job.flags.schedule(), &report)),
        );
        outcome.map_err(if report.has_begun() { TestError::Failed } else { TestError::Skipped })
    }

    /// Sets up a test, and returns the CPUs for this side and for its own peer. The thread is
    /// pinned before the context is made, so that the memory is on the CPU's NUMA node.
    fn set_up(&mut self, job: &Job) -> Result<(Setup, [Vec<usize>; 2])> {
        let test = job.flags.test.ok_or_else(|| error!(InvalidParam, "no test is named (-t)"))?;
        let in_scenario = self.arguments.scenario.is_given();
        let parameters = job.flags.parameters(test, |flag, reason| {
            let warning = format!("warning: {} ignores {flag}; {reason}", test.name);
            // A scenario uses `-O` even with a ping-pong test.
            if !(in_scenario && flag == "-O") && self.warnings.insert(warning.clone()) {
                console::note(warning);
            }
        })?;
        if let Some(warning) =
            job.flags.size_warning().filter(|it| self.warnings.insert(it.clone()))
        {
            console::note(warning);
        }
        let parameters = Parameters { in_scenario, ..parameters };
        parameters.validate()?;
        let given = &self.arguments.cpus;
        let cpus = match self.host.is_none() && !parameters.loopback {
            true => affinity::divide(given, &self.allowed, parameters.threads as usize)?,
            false => [given.clone(), Vec::new()],
        };
        affinity::pin(if cpus[0].is_empty() { &self.allowed } else { &cpus[0] })?;
        Ok((Setup::open(parameters, self.config.clone())?, cpus))
    }

    /// Creates the logs before the run, so that no run is wasted on a bad path.
    fn prepare_scenario(
        &self,
        job: &Job,
        parameters: &Parameters,
    ) -> ucs::Result<Option<(Settings, Logs)>> {
        let flags = &self.arguments.scenario;
        let Some(settings) = flags.prepare(&job.flags, parameters)? else { return Ok(None) };
        Ok(Some((settings, Logs::create(flags.log_dir.as_deref(), settings.mode)?)))
    }

    fn ask_server(&mut self, request: Request) -> ucs::Result<&mut Control> {
        let server = match (self.server.take(), self.host) {
            (Some(server), _) => server,
            (None, Some(host)) => Server::Remote(network::connect(
                host,
                self.arguments.port(),
                self.arguments.ipv6_only,
                self.arguments.plan.join_timeout,
            )?),
            (None, None) => Server::Own(OwnPeer::start()?),
        };
        let control = self.server.insert(server).control();
        control.begin(request).map(|()| control)
    }
}

impl Server {
    fn control(&mut self) -> &mut Control {
        match self {
            Self::Own(peer) => &mut peer.control,
            Self::Remote(control) => control,
        }
    }
}
