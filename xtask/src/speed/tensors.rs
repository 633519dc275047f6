//! `cargo xtask tensor-speed`: transfers of tensors beside the puts and active messages that they
//! are made of.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{spread, two_cpus};
use crate::process::{cargo, output, target_folder};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The runs of each side in each case. They take turns.
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The transports to measure.
    #[arg(long, value_delimiter = ',', default_value = "shm,tcp")]
    transports: Vec<String>,
}

struct Case {
    name: &'static str,
    bytes: usize,
    /// On shared memory, and on anything else.
    counts: [u32; 2],
    in_flight: u32,
    is_read: bool,
    /// The flags of `ucx-perftest`.
    baseline: &'static str,
    /// The most that the ratio of times may be.
    target: Option<f64>,
}

const SMALL: Case = Case {
    name: "1 KiB",
    bytes: 1 << 10,
    counts: [500_000, 20_000],
    in_flight: 1,
    is_read: false,
    baseline: "-t ucp_am_lat",
    target: Some(1.5),
};

const LARGE: Case = Case {
    name: "16 MiB",
    bytes: 16 << 20,
    counts: [400, 100],
    baseline: "-t ucp_put_bw",
    target: Some(1.0 / 0.9),
    ..SMALL
};

const CASES: [Case; 4] = [
    SMALL,
    Case {
        name: "1 KiB, read",
        is_read: true,
        baseline: "-t ucp_am_lat -y",
        target: None,
        ..SMALL
    },
    LARGE,
    Case { name: "16 MiB, 2 in flight", in_flight: 2, target: None, ..LARGE },
];

/// Fails if a target is missed.
pub(crate) fn measure(Options { runs, transports }: &Options) -> Result<()> {
    let build = ["build", "--locked", "--release", "--package"];
    cargo(&[&build[..], &["ucx-perftest", "--bin", "ucx-perftest"]].concat())?;
    cargo(&[&build[..], &["ucp-tensor", "--example", "tensor_speed"]].concat())?;
    let [first, second] = two_cpus()?;

    println!(
        "Medians of {runs} runs on CPUs {first} and {second}. A ping-pong counts both ways.\n"
    );
    println!("| Transport | Tensor | µs | Beside | µs | Ratio of times (range) | Target |");
    println!("|---|---|---|---|---|---|---|");
    let mut missed = Vec::new();
    for (transport, case) in transports.iter().flat_map(|it| CASES.iter().map(move |c| (it, c))) {
        let pairs = (0..*runs).map(|_| case.run(transport, [first, second]));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let [ours, theirs] = [0, 1].map(|side| spread(pairs.iter().map(|pair| pair[side]))[1]);
        let [low, ratio, high] = spread(pairs.iter().map(|[ours, theirs]| ours / theirs));
        let (name, baseline) = (case.name, &case.baseline[3..]);
        let target = case.target.map_or(String::new(), |target| format!("{target:.2}"));
        println!(
            "| {transport} | {name} | {ours:.2} | `{baseline}` | {theirs:.2} | \
             {ratio:.2} ({low:.2}–{high:.2}) | {target} |"
        );
        if case.target.is_some_and(|target| ratio > target) {
            missed.push(format!("{name} on {transport}"));
        }
    }
    ensure!(missed.is_empty(), "these miss their targets: {}", missed.join("; "));
    Ok(())
}

impl Case {
    /// The microseconds for a tensor, and then for a put or a round trip.
    fn run(&self, transport: &str, [first, second]: [usize; 2]) -> Result<[f64; 2]> {
        let run = |program: &str, arguments: String| {
            let mut command = Command::new(target_folder()?.join("release").join(program));
            command.args(arguments.split(' ')).env("UCX_TLS", transport);
            if std::env::var_os("UCX_NET_DEVICES").is_none() {
                command.env("UCX_NET_DEVICES", "lo");
            }
            output(command)
        };
        let Self { bytes, in_flight, baseline, .. } = self;
        let count = self.counts[usize::from(transport != "shm")];
        let reading = if self.is_read { "read" } else { "skip" };

        let arguments = format!("{bytes} {count} {in_flight} {reading} {first} {second}");
        let printed = run("examples/tensor_speed", arguments)?;
        let ours = printed.lines().find_map(|line| line.split_once(" µs")?.0.parse().ok());
        let ours = ours.with_context(|| format!("there is no time in:\n{printed}"))?;

        let arguments = format!("{baseline} -s {bytes} -n {count} -c {first},{second} -f -v");
        let printed = run("ucx-perftest", arguments)?;
        let theirs =
            latency(&printed).with_context(|| format!("there is no time in:\n{printed}"))?;
        Ok([ours, if baseline.contains("_lat") { 2.0 * theirs } else { theirs }])
    }
}

/// The overall latency in the benchmark's CSV.
fn latency(printed: &str) -> Option<f64> {
    let mut rows = printed.lines().map(|line| line.split(',').map(str::trim));
    let column = rows.find_map(|mut row| row.position(|name| name == "overall_lat"))?;
    rows.find_map(|mut row| row.nth(column)?.parse().ok()).filter(|&time| time > 0.0)
}
