//! Measures an MPI program on our library, on UCX, and on Open MPI's own shared-memory path.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::bench::{Bench, RUNS, alternate};
use super::perftest::{PROOF, usable};
use super::report::{Report, figure};
use super::statistics::{Quantity, median};
use crate::process::{output, root};

pub(super) const NAME: &str = "mpi";

/// The tests, in the order in which the program takes their iterations and prints their figures.
const TESTS: [(&str, Quantity, u64); 3] = [
    ("Latency, 8 bytes", Quantity::Latency, 300_000),
    ("Message rate, 8 bytes", Quantity::Rate, 30_000),
    ("Bandwidth, 1 MiB", Quantity::Bandwidth, 30),
];

/// The ranks have a CPU each, even where Open MPI counts the two as one core and would yield.
const LAUNCH: &str = "--allow-run-as-root --oversubscribe --bind-to none \
    --mca mpi_yield_when_idle 0";
/// Without the last two flags, Open MPI uses UCX only where there is an RDMA adapter.
const THROUGH_UCP: &str = "--mca pml ucx --mca btl self --mca opal_common_ucx_tls any \
    --mca opal_common_ucx_devices any";
const BY_ITSELF: &str = "--mca pml ob1 --mca btl self,sm";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Carrier {
    Ours,
    Ucx,
    OpenMpi,
}

pub(super) fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let Some(prefix) = &bench.trees.mpi else { return Ok(()) };
    report.section("Open MPI on shared memory", bench.runs(RUNS))?;
    let results = compile(bench, prefix).and_then(|program| {
        alternate(bench.runs(RUNS), &[Carrier::Ours, Carrier::Ucx, Carrier::OpenMpi], |&carrier| {
            run(bench, prefix, &program, carrier).with_context(|| format!("{carrier:?}"))
        })
    });
    let Some(results) = report.keep(NAME, results) else { return Ok(()) };

    let columns = ["On ucx-rs", "On UCX", "Our speed-up", "On `ob1` and `sm`", "Our speed-up"];
    report.table(&["Test", "Unit"], &columns)?;
    for (index, (name, quantity, _)) in TESTS.into_iter().enumerate() {
        let [ours, others @ ..] =
            [0, 1, 2].map(|it| results[it].iter().map(|run| run[index]).collect::<Vec<_>>());
        let mut cells = vec![name.to_owned(), quantity.unit().to_owned(), figure(median(&ours))];
        for other in others {
            cells.extend([figure(median(&other)), quantity.speed_up(&other, &ours).to_string()]);
        }
        report.row(&cells)?;
    }
    Ok(())
}

fn compile(bench: &Bench, prefix: &Path) -> Result<PathBuf> {
    let program = bench.scratch.path().join("mpi_speed");
    let mut build = Command::new(prefix.join("bin/mpicc"));
    build.env("OMPI_CC", "gcc").args(["-O2", "-Wall", "-o"]).arg(&program);
    build.arg(root().join("tests/c/mpi_speed.c"));
    build.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(prefix.join("lib"));
    output(build).context("cannot build the MPI benchmark").map(|_| program)
}

fn run(bench: &Bench, prefix: &Path, program: &Path, carrier: Carrier) -> Result<[f64; 3]> {
    let preload = |libraries| format!("LD_PRELOAD={libraries}");
    let (flags, settings) = match carrier {
        Carrier::Ours => {
            (THROUGH_UCP, vec![preload(bench.trees.our_library()), "UCX_PROTO_INFO=y".to_owned()])
        }
        Carrier::Ucx => (THROUGH_UCP, vec![preload(bench.trees.ucx_libraries()?)]),
        Carrier::OpenMpi => (BY_ITSELF, Vec::new()),
    };
    let mut launch = Command::new(prefix.join("bin/mpirun"));
    launch.args(LAUNCH.split(' ')).args(flags.split(' '));
    // Each rank has a command of its own, to be on the same CPU as in the other parts.
    for (separator, cpu) in [None, Some(":")].into_iter().zip(bench.cpus) {
        launch.args(separator).args(["-n", "1", "taskset", "-c", &cpu.to_string()]);
        launch.args(["env", "UCX_TLS=sm,self"]).args(&settings).arg(program);
        launch.args(TESTS.map(|(.., iterations)| bench.iterations(iterations).to_string()));
    }
    let printed = output(launch)?;
    let is_as_meant = printed.contains(PROOF) == (carrier == Carrier::Ours);
    ensure!(is_as_meant, "Open MPI ran on the wrong library:\n{printed}");
    parse(&printed)
}

fn parse(printed: &str) -> Result<[f64; 3]> {
    let line = printed.lines().find_map(|line| Some(line.split_once("results:")?.1));
    let words = line.unwrap_or_default().split_whitespace();
    let Ok(&[latency, rate, bandwidth]) =
        words.map(str::parse).collect::<Result<Vec<f64>, _>>().as_deref()
    else {
        bail!("the benchmark did not print three figures:\n{printed}");
    };
    Ok([usable(latency)?, usable(rate)?, usable(bandwidth)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_results_are_found_among_other_lines() {
        assert_eq!(parse("a warning\nresults: 0.25 12.5 9e3\nbye\n").unwrap(), [0.25, 12.5, 9e3]);
    }

    #[test]
    fn missing_or_absurd_results_are_refused() {
        for text in ["", "results: 1 2", "results: 1 2 x", "results: 1 inf 3", "results: 0 2 3"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
