//! The flags of `--compare`.

use std::path::PathBuf;

use clap::{ArgAction, Args, ValueEnum};

use crate::base::units;

#[derive(Debug, Args)]
#[command(next_help_heading = "Comparing")]
pub(crate) struct CompareFlags {
    /// Show the changes from one report of --json to another
    #[arg(long, num_args = 2, value_names = ["A.json", "B.json"], action = ArgAction::Set)]
    #[arg(conflicts_with_all = ["host", "test", "batch_files", "listen", "port", "json", "csv"])]
    pub compare: Vec<PathBuf>,
    /// Fail if a figure is worse by more than this, or a result is no longer good
    #[arg(long, value_name = "PERCENT", requires = "compare", value_parser = units::percent)]
    pub max_regression: Option<f64>,
    /// The figures to compare
    #[arg(long, value_name = "NAME,...", requires = "compare", value_delimiter = ',')]
    #[arg(default_value = "rate,p50,p99", action = ArgAction::Set)]
    pub figures: Vec<Figure>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Figure {
    Rate,
    Mean,
    P50,
    P99,
    #[value(name = "p99.9")]
    P999,
}
