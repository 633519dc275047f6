//! `cargo xtask compare`: this library beside an installed UCX, on this machine.
//!
//! What is needed is fetched and built first. The task then runs itself again in a network
//! namespace with only loopback, where each part measures and prints its tables.

mod bench;
mod cases;
mod modes;
mod mpi;
mod perftest;
mod plot;
mod report;
mod statistics;
mod sweep;
mod trees;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;

use self::bench::Bench;
use self::report::Report;
use self::trees::Trees;
use crate::process::{on_loopback, target_folder};

/// The choices for a run.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where UCX is installed [default: UCX 1.22 is fetched from conda-forge]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// A tree from `cargo xtask install` [default: one is built]
    #[arg(long, value_name = "PREFIX")]
    ours: Option<PathBuf>,
    /// Where an Open MPI with UCX support is installed [default: beside UCX, or else fetched]
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
    /// Runs of each contender; an interval takes 4 or more [default: 10; in the sweep, 6]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    runs: Option<u32>,
    /// The length of each run, in percent of the usual iterations
    #[arg(long, value_name = "PERCENT", default_value = "100")]
    #[arg(value_parser = value_parser!(u64).range(1..=1000))]
    length: u64,
    /// The server's CPU and the client's [default: the first two that are allowed]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// The sizes of the sweep, in bytes [default: each power of two from 1 to 64 MiB]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u64).range(1..=1 << 30))]
    sizes: Vec<u64>,
    /// The folder that gets comparison.md and sweep.svg [default: target/compare]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// List the parts and their cases, and measure nothing
    #[arg(long)]
    list: bool,
    /// Parts (cases, sweep, mpi, modes), or cases by their names or first words [default: all]
    #[arg(value_name = "PART or CASE")]
    only: Vec<String>,
    /// The task passes this to itself in the namespace, after it has fetched and installed
    /// everything.
    #[arg(long, hide = true)]
    inside: bool,
}

struct Part {
    name: &'static str,
    cases: fn() -> Vec<&'static str>,
    measure: fn(&Bench, &mut Report) -> Result<()>,
}

const PARTS: [Part; 4] = [
    Part { name: "cases", cases: cases::names, measure: cases::measure },
    Part { name: "sweep", cases: sweep::names, measure: sweep::measure },
    Part { name: "mpi", cases: || vec![mpi::NAME], measure: mpi::measure },
    Part { name: "modes", cases: modes::names, measure: modes::measure },
];

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.list {
        PARTS.iter().for_each(|part| println!("{}: {}", part.name, (part.cases)().join(" ")));
        return Ok(());
    }
    let (chosen, cpus) = (choose(&options.only)?, bench::cpus(&options.cpus)?);
    let folder = options.output.clone().unwrap_or(target_folder()?.join("compare"));
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    let trees = Trees::find(options, chosen.contains(&mpi::NAME))?;
    if !options.inside {
        return isolate(options, &trees);
    }

    let bench = Bench::new(options, trees, cpus, chosen)?;
    let introduction = bench.describe()?;
    perftest::check_preloading(&bench)?;
    let mut report = Report::create(&folder)?;
    report.line(&introduction)?;
    PARTS.iter().try_for_each(|part| (part.measure)(&bench, &mut report))?;
    report.finish()
}

/// Returns the cases that `words` name. A case's whole name does not also select longer names.
fn choose(words: &[String]) -> Result<Vec<&'static str>> {
    let all: Vec<_> = PARTS.iter().flat_map(|part| (part.cases)()).collect();
    let mut chosen = Vec::new();
    for word in words {
        let start = format!("{word}-");
        if let Some(part) = PARTS.iter().find(|part| part.name == word) {
            chosen.extend((part.cases)());
        } else if let Some(name) = all.iter().find(|&name| name == word) {
            chosen.push(name);
        } else if all.iter().any(|name| name.starts_with(&start)) {
            chosen.extend(all.iter().filter(|name| name.starts_with(&start)));
        } else {
            bail!("'{word}' is no part or case; --list shows them");
        }
    }
    Ok(if words.is_empty() { all } else { chosen })
}

fn isolate(options: &Options, trees: &Trees) -> Result<()> {
    let mut inside = on_loopback(&[]);
    inside.arg(std::env::current_exe()?).args(["compare", "--inside"]);
    for (flag, given, found) in [
        ("--ucx", &options.ucx, Some(&trees.ucx)),
        ("--ours", &options.ours, Some(&trees.ours)),
        ("--mpi", &options.mpi, trees.mpi.as_ref()),
    ] {
        if let (None, Some(found)) = (given, found) {
            inside.arg(flag).arg(found);
        }
    }
    inside.args(std::env::args_os().skip(2));

    // The comparison is of defaults, so the caller's settings stay outside.
    let is_setting =
        |name: &OsString| name == "LD_PRELOAD" || name.as_encoded_bytes().starts_with(b"UCX_");
    for name in std::env::vars_os().map(|(name, _)| name).filter(is_setting) {
        inside.env_remove(name);
    }
    inside.envs([("UCX_NET_DEVICES", "lo"), ("UCX_WARN_UNUSED_ENV_VARS", "n")]);
    let status = inside.status().context("cannot run unshare")?;
    ensure!(status.success(), "the comparison is not complete");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(line: &str) -> Result<Vec<&'static str>> {
        choose(&line.split_whitespace().map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn words_name_parts_cases_or_their_first_words() {
        assert_eq!(chosen("cases").unwrap().len(), 19);
        assert_eq!(chosen("shm-tag-lat mpi").unwrap(), ["shm-tag-lat", "mpi"]);
        assert_eq!(chosen("tcp-tag-bw").unwrap(), ["tcp-tag-bw-64k", "tcp-tag-bw-1m"]);
        assert_eq!(chosen("").unwrap(), chosen("cases sweep mpi modes").unwrap());
    }

    #[test]
    fn one_unknown_word_is_refused() {
        assert!(chosen("shm tc").unwrap_err().to_string().contains("'tc'"));
    }
}
