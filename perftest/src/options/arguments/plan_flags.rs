//! The flags of `--plan`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::base::units;
use crate::options::plan::MAX_PROCESSES;

#[derive(Debug, Args)]
#[command(next_help_heading = "Many processes")]
pub(crate) struct PlanFlags {
    /// Run the concurrent traffic patterns of a TOML file, among many processes
    #[arg(long, value_name = "FILE", conflicts_with_all = NOT_FOR_PLANS, conflicts_with = "duration")]
    pub plan: Option<PathBuf>,
    /// Where rank 0 listens and the others meet it [default: start all processes on this host]
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = NOT_FOR_PLANS)]
    pub leader: Option<String>,
    /// This process's rank [default: from mpirun or srun]
    #[arg(id = "process_rank", long = "rank", value_name = "RANK", requires = "leader")]
    pub rank: Option<u32>,
    /// The number of processes [default: from mpirun or srun, or else the plan, or 2]
    #[arg(long, value_name = "COUNT", value_parser = process_count)]
    pub processes: Option<u32>,
    /// How long to wait for all ranks to meet, or for a server to start
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::time)]
    pub join_timeout: Duration,
    /// Write the due, post and poll times of the first measured operations as CSV, in nanoseconds since
    /// the start
    #[arg(long, value_name = "FILE", requires = "plan")]
    pub trace: Option<PathBuf>,
    /// Be a rank that a leader started, connected through standard input
    #[arg(long, hide = true)]
    pub own_rank: bool,
}

/// The flags of plain tests, which conflict with `--plan`. A plan has keys for those that apply.
#[rustfmt::skip]
pub(super) const NOT_FOR_PLANS: [&str; 32] = [
    "host", "test", "batch_files", "listen", "port", "size", "sweep", "iterations", "window",
    "threads", "loopback", "transport", "device", "scenario", "compare", "warm_up", "rank",
    "unattended", "layout", "stride", "on_demand", "user_memory", "flow_window", "thread_mode",
    "wake_up", "wait", "header", "copy_out", "wildcard", "probes", "safe_api", "stream_receive",
];

impl PlanFlags {
    pub(crate) fn is_given(&self) -> bool {
        self.plan.is_some() || self.leader.is_some()
    }

    /// Refuses `--processes` without a plan, which would start a server that waits for ever.
    pub(crate) fn validate(&self, is_fabric: bool) -> ucs::Result<()> {
        match self.processes.is_some() && !self.is_given() && !is_fabric {
            true => Err(ucs::error!(InvalidParam, "--processes is for --plan FILE or --fabric")),
            false => Ok(()),
        }
    }
}

pub(crate) fn process_count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (2..=MAX_PROCESSES as u32).contains(count));
    count.ok_or_else(|| format!("expected from 2 to {MAX_PROCESSES} processes"))
}
