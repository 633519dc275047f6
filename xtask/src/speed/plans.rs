//! `cargo xtask plan-speed`: a plan of one flow beside the plain test with the same traffic, and
//! the memory of a run as it goes on.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{spread, two_cpus};
use crate::process::{Running, cargo, root, target_folder};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The runs of each side in each case. They take turns.
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

const TARGET: f64 = 0.9;

/// A transport, a test with about half a second of iterations, and a pattern's keys for the same.
const CASES: [(&str, &str, &str); 7] = [
    ("shm", "ucp_am_bw -n 4e6", "operation = 'send'"),
    ("shm", "tag_bw -n 4e6", "operation = 'tag'"),
    ("shm", "ucp_put_bw -n 2e7", "operation = 'put'"),
    ("shm", "am_bw -n 4e6", "operation = 'send'\nlayer = 'uct'"),
    ("shm", "put_bw -n 2e7", "operation = 'put'\nlayer = 'uct'"),
    ("tcp", "ucp_am_bw -n 4e5", "operation = 'send'"),
    ("tcp", "tag_bw -n 4e5", "operation = 'tag'"),
];

/// Fails if a target is missed.
pub(crate) fn measure(Options { runs }: &Options) -> Result<()> {
    cargo(&["build", "--locked", "--release", "--package", "ucx-perftest"])?;
    let (folder, [first, second]) = (tempfile::tempdir()?, two_cpus()?);
    let (folder, mut missed) = (folder.path(), Vec::new());
    println!("Medians of {runs} runs on CPUs {first} and {second}, in millions a second.\n");
    println!("| Transport | Test, 1 KiB | Plain | Plan | Ratio (range) |\n|---|---|---|---|---|");
    for (transport, test, keys) in CASES {
        let head = "version = 1\nduration = '500ms'\n[[pattern]]\nkind = 'bandwidth'\nsize = 1024";
        fs::write(folder.join("plan"), format!("{head}\ncpus = [{first}, {second}]\n{keys}"))?;
        let rate = |flags: &str| -> Result<f64> {
            start(folder, transport, &format!("{flags} --json report"))?.expect(true, &[])?;
            let report: Value = serde_json::from_slice(&fs::read(folder.join("report"))?)?;
            Ok(report["results"][0]["messages_per_second"].as_f64().context("no rate")? / 1e6)
        };
        let plain = format!("-t {test} -s 1K -c {first},{second}");
        let pairs = (0..*runs).map(|_| Ok([rate(&plain)?, rate("--plan plan")?]));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let [plain, plan] = [0, 1].map(|side| spread(pairs.iter().map(|pair| pair[side]))[1]);
        let [low, ratio, high] = spread(pairs.iter().map(|[plain, plan]| plan / plain));
        let (test, _) = test.split_once(' ').context("a test has its iterations")?;
        println!(
            "| {transport} | `{test}` | {plain:.2} | {plan:.2} | {ratio:.2} ({low:.2}–{high:.2}) |"
        );
        missed.extend((ratio < TARGET).then(|| format!("{test} on {transport}")));
    }
    let [early, late] = resident_memory(folder)?;
    println!(
        "\nThe processes of an all-to-all hold {early} KiB after 10 s, and {late} after 50 s."
    );
    missed.extend((late > early + early / 20).then(|| "memory".to_owned()));
    ensure!(missed.is_empty(), "these miss their targets: {}", missed.join("; "));
    Ok(())
}

fn resident_memory(folder: &Path) -> Result<[u64; 2]> {
    let plan = fs::read_to_string(root().join("perftest/plans/all-to-all.toml"))?;
    fs::write(folder.join("plan"), plan.replace("\"2s\"", "\"52s\""))?;
    let mut leader = start(folder, "shm", "--plan plan")?;
    let mut after = |seconds: &str| -> Result<u64> {
        leader.await_phrase(&format!("[ {seconds}.0 s]"))?;
        let id = leader.id().to_string();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children"))?;
        let resident = |id| -> Result<u64> {
            let status = fs::read_to_string(format!("/proc/{id}/status"))?;
            let field = status.split_once("RssAnon:").and_then(|it| it.1.split_whitespace().next());
            Ok(field.context("a status has no RssAnon")?.parse()?)
        };
        children.split_whitespace().chain([&*id]).map(resident).sum()
    };
    let both = [after("10")?, after("50")?];
    leader.expect(true, &[]).map(|()| both)
}

fn start(folder: &Path, transport: &str, flags: &str) -> Result<Running> {
    let mut command = Command::new(target_folder()?.join("release/ucx-perftest"));
    command.args(flags.split(' ')).current_dir(folder);
    command.env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
    Running::start(command)
}
