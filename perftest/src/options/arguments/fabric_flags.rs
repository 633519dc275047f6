//! The flags of `--fabric`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::plan_flags::NOT_FOR_PLANS;
use super::values;
use crate::base::units;

#[derive(Debug, Args)]
#[command(next_help_heading = "Fabric check")]
pub(crate) struct FabricFlags {
    /// Measure every pair of hosts on every network, and say what is dead or slow. Run it under
    /// mpirun or srun, or with --leader, --processes and --rank
    #[arg(long = "fabric", id = "fabric", conflicts_with_all = NOT_FOR_PLANS)]
    #[arg(conflicts_with_all = ["plan", "csv", "memory"])]
    pub is_given: bool,
    /// A pair is slow if it has less than this part of the normal bandwidth
    #[arg(long, value_name = "PERCENT", default_value = "60", requires = "fabric")]
    #[arg(value_parser = share)]
    pub slow_below: f64,
    /// A pair is dead if a connection or a message takes longer than this
    #[arg(long, value_name = "TIME", default_value = "5s", requires = "fabric")]
    #[arg(value_parser = values::positive_time)]
    pub pair_timeout: Duration,
    /// Measure nothing, and judge the figures in this report of --fabric --json
    #[arg(long, value_name = "FILE", requires = "fabric")]
    #[arg(conflicts_with_all = ["leader", "processes", "duration", "pair_timeout"])]
    pub rejudge: Option<PathBuf>,
}

fn share(text: &str) -> Result<f64, String> {
    let percent = Some(units::percent(text)?).filter(|&percent| percent < 100.0);
    percent.ok_or_else(|| "expected a percentage below 100".into())
}
