//! `--plan`: concurrent patterns of traffic among many processes.
//!
//! The `leader` sends no traffic. It takes the `follower`s through each run in step, and merges
//! what they measure into `totals`. A follower has a `seat`, which is a thread, for each of its
//! parts in a pattern, and there a `generator` makes the load.
#![forbid(unsafe_code)]

mod follower;
mod generator;
mod group;
mod launch;
mod leader;
mod messages;
mod results;
mod seat;
mod tally;
mod totals;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use ucp::Config;

pub(crate) use self::follower::follow_parent;
use self::launch::Launch;
use crate::arguments::Arguments;
use crate::plan::{Document, Text};
use crate::{console, interrupt, units};

#[derive(Debug, Args)]
#[command(next_help_heading = "Plans")]
pub(crate) struct PlanFlags {
    /// Run the concurrent traffic patterns of a TOML file, among many processes
    #[arg(long, value_name = "FILE", conflicts_with_all = NOT_FOR_PLANS)]
    plan: Option<PathBuf>,
    /// Where rank 0 listens and the others meet it [default: start all processes on this host]
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = NOT_FOR_PLANS)]
    leader: Option<String>,
    /// This process's rank [default: from mpirun or srun]
    #[arg(id = "process_rank", long = "rank", value_name = "RANK", requires = "leader")]
    rank: Option<u32>,
    /// The number of processes [default: from mpirun or srun, or else the plan]
    #[arg(long, value_name = "COUNT", value_parser = launch::processes)]
    processes: Option<u32>,
    /// How long to wait for all ranks to meet
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::time)]
    join_timeout: Duration,
    /// Write the post and poll times of the first measured operations, as CSV
    #[arg(long, value_name = "FILE", requires = "plan")]
    trace: Option<PathBuf>,
    /// Be a rank that a leader started, connected through standard input
    #[arg(long, hide = true)]
    pub own_rank: bool,
}

/// These shape the plain tests. A plan has its own way to say those that apply.
#[rustfmt::skip]
const NOT_FOR_PLANS: [&str; 32] = [
    "host", "test", "batch_files", "listen", "port", "size", "sweep", "iterations", "window",
    "threads", "loopback", "transport", "device", "scenario", "compare", "warm_up", "rank",
    "unattended", "layout", "stride", "on_demand", "user_memory", "flow_window", "thread_mode",
    "wake_up", "wait", "header", "copy_out", "wildcard", "probes", "safe_api", "stream_receive",
];

impl PlanFlags {
    pub(crate) fn is_given(&self) -> bool {
        self.plan.is_some() || self.leader.is_some()
    }

    /// Without a plan, the process would become a server and wait for ever.
    pub(crate) fn admit(&self) -> ucs::Result<()> {
        match self.processes.is_some() && !self.is_given() {
            true => Err(ucs::error!(InvalidParam, "--processes is for --plan FILE")),
            false => Ok(()),
        }
    }
}

/// Runs this process's part of a plan.
pub(crate) fn main(arguments: &Arguments) -> ExitCode {
    let flags = &arguments.plan;
    let run = || {
        let launch = Launch::find(flags)?;
        interrupt::catch()?;
        if let (Some(leader), 1..) = (&flags.leader, launch.rank) {
            return Ok(follower::join(leader, &launch, arguments));
        }
        let no_plan = || ucs::error!(InvalidParam, "rank 0 needs --plan FILE");
        let text = Text::read(flags.plan.as_deref().map(Path::new).ok_or_else(no_plan)?)?;
        let document = Document::parse(&text)?;
        // Every point is checked before the first one runs.
        let mut points = (0..document.points()).map(|it| document.plan(it, launch.processes));
        let needed = points.try_fold(0, |most, plan| plan.map(|it| it.processes.max(most)))?;
        let job = leader::Job { arguments, text: &text, document: &document, launch: &launch };
        let config = Config::from_env().map_err(Into::into);
        Ok(config.and_then(|config| job.run(launch.processes.unwrap_or(needed), &config)))
    };
    run().map_or_else(|error| console::refuse(&error), interrupt::conclude)
}
