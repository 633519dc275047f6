//! Measures an MPI program on our library, on UCX, and on Open MPI's own transports.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::bench::{Bench, RUNS, alternate};
use super::perftest::{PROOF, usable};
use super::report::{Report, figure, size};
use super::statistics::{Quantity, median};
use crate::process::{output, root};

pub(super) const NAME: &str = "mpi";

/// The patterns of `mpi_speed.c`, with their sizes, and their steps on shared memory.
const TESTS: [(&str, u64, u64); 21] = [
    ("ping-pong", 8, 40_000),
    ("ping-pong", 8 << 10, 5000),
    ("ping-pong", 16 << 10, 4000),
    ("ping-pong", 32 << 10, 2000),
    ("ping-pong", 64 << 10, 1000),
    ("ping-pong", 128 << 10, 600),
    ("ping-pong", 256 << 10, 300),
    ("ping-pong", 512 << 10, 200),
    ("ping-pong", 1 << 20, 100),
    ("ping-pong", 16 << 20, 8),
    ("burst", 8, 5000),
    ("burst", 1 << 10, 2000),
    ("burst", 256 << 10, 12),
    ("halo", 8 << 10, 2000),
    ("halo", 32 << 10, 800),
    ("halo", 128 << 10, 250),
    ("halo", 512 << 10, 60),
    ("all-reduce", 8, 40_000),
    ("all-reduce", 1 << 20, 100),
    ("put", 1 << 20, 150),
    ("lock", 8, 8000),
];

/// Each transport's title, its name in both UCX and Open MPI, and how many times fewer steps it takes.
const TRANSPORTS: [(&str, &str, u64); 2] = [("shared memory", "sm", 1), ("TCP", "tcp", 4)];

/// The ranks have a CPU each, even where Open MPI counts the two as one core and would yield.
const LAUNCH: &str = "--allow-run-as-root --oversubscribe --bind-to none \
    --mca mpi_yield_when_idle 0";
/// Without the last two flags, Open MPI uses UCX only where there is an RDMA adapter.
const THROUGH_UCP: &str = "--mca pml ucx --mca osc ucx --mca btl self --mca opal_common_ucx_tls any \
    --mca opal_common_ucx_devices any";
const BY_ITSELF: &str = "--mca pml ob1 --mca osc ^ucx --mca btl_tcp_if_include lo --mca btl";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Carrier {
    Ours,
    Ucx,
    OpenMpi,
}

pub(super) fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let Some(prefix) = &bench.trees.mpi else { return Ok(()) };
    let Some(program) = report.keep(NAME, compile(bench, prefix)) else { return Ok(()) };
    for (title, transport, divisor) in TRANSPORTS {
        report.section(&format!("Open MPI on {title}"), bench.runs(RUNS))?;
        let carriers = [Carrier::Ours, Carrier::Ucx, Carrier::OpenMpi];
        let results = alternate(bench.runs(RUNS), &carriers, |&carrier| {
            run(bench, (prefix, &program), (transport, divisor), carrier)
                .with_context(|| format!("{carrier:?}"))
        });
        if let Some(results) = report.keep(NAME, results) {
            tabulate(report, &results)?;
        }
    }
    Ok(())
}

fn tabulate(report: &mut Report, results: &[Vec<Vec<f64>>]) -> Result<()> {
    let columns = ["µs on ucx-rs", "On UCX", "Our speed-up", "On `ob1`", "Our speed-up"];
    report.table(&["Pattern", "Size"], &columns)?;
    let mut logarithms = 0.0;
    for (index, (name, bytes, _)) in TESTS.into_iter().enumerate() {
        let [ours, others @ ..] =
            [0, 1, 2].map(|it| results[it].iter().map(|run| run[index]).collect::<Vec<_>>());
        let (mut cells, mut least) =
            (vec![name.to_owned(), size(bytes), figure(median(&ours))], f64::MAX);
        for other in others {
            let speed_up = Quantity::Latency.speed_up(&other, &ours);
            least = least.min(speed_up.estimate);
            cells.extend([figure(median(&other)), speed_up.to_string()]);
        }
        logarithms += least.ln();
        report.row(&cells)?;
    }
    let mean = (logarithms / TESTS.len() as f64).exp();
    report.line(&format!(
        "\nThe geometric mean of the speed-up over the faster of the two is {mean:.2}."
    ))
}

fn compile(bench: &Bench, prefix: &Path) -> Result<PathBuf> {
    let program = bench.scratch.path().join("mpi_speed");
    let mut build = Command::new(prefix.join("bin/mpicc"));
    build.env("OMPI_CC", "gcc").args(["-O2", "-Wall", "-o"]).arg(&program);
    build.arg(root().join("tests/c/mpi_speed.c"));
    build.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(prefix.join("lib"));
    output(build).context("cannot build the MPI benchmark").map(|_| program)
}

fn run(
    bench: &Bench,
    (prefix, program): (&Path, &Path),
    (transport, divisor): (&str, u64),
    carrier: Carrier,
) -> Result<Vec<f64>> {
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
    launch.args((carrier == Carrier::OpenMpi).then(|| format!("self,{transport}")));
    // Each rank has a command of its own, to be on the same CPU as in the other parts.
    for (separator, cpu) in [None, Some(":")].into_iter().zip(bench.cpus) {
        launch.args(separator).args(["-n", "1", "taskset", "-c", &cpu.to_string()]);
        launch.args(["env", &format!("UCX_TLS={transport},self")]).args(&settings).arg(program);
        for (name, bytes, steps) in TESTS {
            launch.args([name, &bytes.to_string(), &bench.iterations(steps / divisor).to_string()]);
        }
    }
    let printed = output(launch)?;
    let is_as_meant = printed.contains(PROOF) == (carrier == Carrier::Ours);
    ensure!(is_as_meant, "Open MPI ran on the wrong library:\n{printed}");
    parse(&printed, TESTS.len())
}

fn parse(printed: &str, count: usize) -> Result<Vec<f64>> {
    let line = printed.lines().find_map(|line| Some(line.split_once("results:")?.1));
    let words = line.unwrap_or_default().split_whitespace();
    match words.map(str::parse).collect::<Result<Vec<f64>, _>>() {
        Ok(figures) if figures.len() == count => figures.into_iter().map(usable).collect(),
        _ => bail!("the benchmark did not print {count} figures:\n{printed}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_results_are_found_among_other_lines() {
        assert_eq!(
            parse("a warning\nresults: 0.25 12.5 9e3\nbye\n", 3).unwrap(),
            [0.25, 12.5, 9e3]
        );
    }

    #[test]
    fn missing_or_absurd_results_are_refused() {
        for text in ["", "results: 1 2", "results: 1 2 x", "results: 1 inf 3", "results: 0 2 3"] {
            assert!(parse(text, 3).is_err(), "{text}");
        }
    }
}
