//! Counts the instructions of a short message through the C library, and compares them with a
//! recorded count. Also checks that a batch of operations costs in proportion to its size.
//!
//! Unlike a time, the count does not depend on what else the machine is doing.
//!
//! Two workers take turns on one thread. A message is the posting of the
//! receive, one progress that finds nothing, the send, and the progress that delivers it, with the callback and the payload
//! check. The count is the mean of 16,384 messages after a warm-up.
//!
//! CI fails on a rise of more than 5% over `tests/instructions.json`. `--record` rewrites that file, which a new compiler
//! may also call for. To see where the instructions go, run `callgrind_annotate target/instructions/callgrind.tag`.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::clients::Testbed;
use crate::process::{Running, root};

const BASELINE: &str = "tests/instructions.json";
const KINDS: [&str; 2] = ["tag", "am"];
/// Enough messages to average in occasional work, such as returning a ring's space.
const MESSAGES: u64 = 16_384;
const TOLERANCE: f64 = 0.05;
const OWN_THREAD: &str = "--collect-atstart=no";

const LOADS: [&str; 6] = [
    "expected",
    "unexpected",
    "rendezvous",
    "cancelled-receives",
    "cancelled-sends",
    "cancelled-reads",
];
const BATCHES: [u64; 2] = [10_000, 100_000];
/// The limit is above ten because much of the smaller batch fits in the ring, and so is never
/// queued.
const MOST_GROWTH: f64 = 14.0;

/// Work that is done once for each peer or region, and the numbers of those.
const PEER_LOADS: [&str; 9] = [
    "unused",
    "connects",
    "accepts",
    "turns",
    "fences",
    "stream-polls",
    "unmaps",
    "forced-closes",
    "regions",
];
const PEERS: [u64; 2] = [100, 1000];

/// For each architecture, the instructions of each kind of message.
type Baseline = BTreeMap<String, BTreeMap<String, u64>>;

/// The choices for a run.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Write the counts to tests/instructions.json instead of checking them.
    #[arg(long)]
    record: bool,
    /// Use this tree from `cargo xtask install` instead of building one.
    #[arg(long, value_name = "PREFIX")]
    ours: Option<PathBuf>,
}

pub(crate) fn test(options: &Options) -> Result<()> {
    let testbed = Testbed::named("instructions")?;
    let tree = testbed.our_tree(options.ours.as_deref())?;
    let program = testbed.compile("gcc", &Testbed::source("instructions.c"), &tree)?;
    let path = root().join(BASELINE);
    let baseline = fs::read_to_string(&path).map_err(anyhow::Error::from);
    let mut baseline: Baseline = baseline
        .and_then(|text| Ok(serde_json::from_str(&text)?))
        .with_context(|| format!("cannot read {BASELINE}"))?;
    let recorded = baseline.entry(ARCH.to_owned()).or_default();

    let mut risen = Vec::new();
    for kind in KINDS {
        let profile = testbed.path(&format!("callgrind.{kind}"));
        let count = count(&program, kind, &profile)?;
        println!("{kind}: {count} instructions; the profile is {}", profile.display());
        if options.record {
            recorded.insert(kind.to_owned(), count);
            continue;
        }
        let &before = recorded
            .get(kind)
            .with_context(|| format!("{BASELINE} has no {kind} for {ARCH}: run with --record"))?;
        let change = count as f64 / before as f64 - 1.0;
        let advice = if change < -TOLERANCE { "; keep the gain with --record" } else { "" };
        println!("{kind}: {:+.1}% from the recorded {before}{advice}", 100.0 * change);
        if change > TOLERANCE {
            risen.push(kind);
        }
    }
    ensure!(
        risen.is_empty(),
        "a rise of more than {}% for {}. Read the profile with callgrind_annotate, or accept the \
         rise with --record",
        100.0 * TOLERANCE,
        risen.join(" and ")
    );
    if options.record {
        fs::write(&path, serde_json::to_string_pretty(&baseline)? + "\n")?;
    }
    check_growth(&testbed, &tree)
}

fn check_growth(testbed: &Testbed, tree: &Path) -> Result<()> {
    // The first counts its own thread between two toggles, and the second every thread.
    let programs = [
        ("load.c", &LOADS[..], BATCHES, OWN_THREAD),
        ("peers.c", &PEER_LOADS, PEERS, "--instr-atstart=no"),
    ];
    for (source, kinds, sizes, scope) in programs {
        let program = testbed.compile("gcc", &Testbed::source(source), tree)?;
        for kind in kinds {
            let profile = testbed.path(&format!("callgrind.{kind}"));
            let [small, large] = sizes.map(|size| {
                total(&program, (kind, size), scope, &format!("{size} are done"), &profile)
            });
            let growth = large? as f64 / small? as f64;
            println!("{kind}: ten times the operations take {growth:.1} times the instructions");
            ensure!(growth < MOST_GROWTH, "that is too much; the profile is {}", profile.display());
        }
    }
    Ok(())
}

/// The instructions for one message, sent and received.
fn count(program: &Path, kind: &str, profile: &Path) -> Result<u64> {
    let proof = format!("{MESSAGES} messages arrived over shm and shm");
    let total = total(program, (kind, MESSAGES), OWN_THREAD, &proof, profile)?;
    let has_sends = fs::read_to_string(profile)?.contains(&format!("ucp_{kind}_send_nbx"));
    ensure!(has_sends, "callgrind has not seen the sends");
    Ok((total + MESSAGES / 2) / MESSAGES)
}

/// Runs `program` under callgrind, checks that it prints `proof`, and returns the instruction
/// count.
fn total(
    program: &Path,
    (kind, count): (&str, u64),
    scope: &str,
    proof: &str,
    profile: &Path,
) -> Result<u64> {
    let mut command = Command::new("valgrind");
    // The caller's settings or libraries would change what is counted.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("UCX_TLS", "shm").env("UCX_NET_DEVICES", "lo");
    command.args(["--tool=callgrind", scope, "--dump-instr=yes"]);
    command.args(["--fair-sched=yes", &format!("--callgrind-out-file={}", profile.display())]);
    command.arg(program).args([kind, &count.to_string()]);
    Running::start(command)?.expect(true, &[proof])?;

    let text = fs::read_to_string(profile)?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("callgrind has written no total")?.trim().parse()?)
}
