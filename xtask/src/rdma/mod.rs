//! RDMA on real kernel verbs: the host's device if it has one, and Soft-RoCE in guests otherwise.

mod bench;
mod guest;
pub(crate) mod layout;
mod machine;
mod one_host;
mod packages;
mod two_hosts;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use self::bench::{Bench, Check, Programs, Scenario};
use self::guest::Site;

/// Downloads the packages of the guests, unless an earlier run has.
pub(crate) fn fetch() -> Result<()> {
    guest::packages().map(drop)
}

/// The arguments of `rdma-test`.
#[derive(clap::Args)]
pub(crate) struct Test {
    /// Use a guest even if this host has a device.
    #[arg(long)]
    guest: bool,
    /// This host's port to test, such as mlx5_0:1 [default: the first that is active]
    #[arg(long, conflicts_with = "guest")]
    device: Option<String>,
    /// Run only the scenarios whose names contain one of these.
    filters: Vec<String>,
}

pub(crate) fn test(Test { guest, device, filters }: &Test) -> Result<()> {
    let is_wanted =
        |name: &String| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    let choose = |scenarios: &[Scenario]| {
        let mut chosen = Vec::new();
        for &Scenario { name, transports, run } in scenarios {
            let named = transports.iter().map(|&it| (format!("{it}: {name}"), it, run));
            chosen.extend(named.filter(|(name, ..)| is_wanted(name)));
        }
        chosen
    };
    let plans = [(1, choose(one_host::SCENARIOS)), (2, choose(two_hosts::SCENARIOS))];
    ensure!(plans.iter().any(|(_, plan)| !plan.is_empty()), "no scenario has such a name");

    let programs = &Programs::build()?;
    let device = device.clone().or_else(host_device).filter(|_| !guest);
    // The scenarios between two hosts mostly wait, so they run beside the others.
    let failures = thread::scope(|scope| {
        let sites = plans.map(|(count, plan)| {
            let device = device.as_deref().filter(|_| count == 1);
            scope.spawn(move || run_on_site(count, device, programs, plan))
        });
        let outcomes = sites.into_iter().map(|site| site.join().expect("no scenario panics"));
        outcomes.collect::<Result<Vec<_>>>().map(|failures| failures.concat())
    })?;
    ensure!(failures.is_empty(), "these failed:\n{}", failures.join("\n"));
    Ok(())
}

/// Runs the scenarios of `plan` on this host's `device`, or else in `count` guests. Returns the names
/// of those that fail, each with the end of its error.
fn run_on_site(
    count: usize,
    device: Option<&str>,
    programs: &Programs,
    plan: Vec<(String, &str, Check)>,
) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    if plan.is_empty() {
        return Ok(failures);
    }
    let site = if device.is_some() { Site::here() } else { Site::guests(count) }?;
    let device = device.unwrap_or(guest::DEVICE);
    for (name, transport, run) in plan {
        let start = Instant::now();
        match run(&Bench { machines: &site.machines, programs, device, transport }) {
            Ok(()) => println!("ok: {name} ({} s)", start.elapsed().as_secs()),
            Err(error) => {
                let text = format!("{error:#}");
                println!("FAILED: {name}: {text}");
                let (first, end) =
                    (text.lines().next(), text.lines().rev().take(12).collect::<Vec<_>>());
                let end: Vec<_> = first.into_iter().chain(end.into_iter().rev()).collect();
                failures.push(format!("{name}: {}", end.join("\n    ")));
                site.check()?;
            }
        }
    }
    Ok(failures)
}

/// The arguments of `rdma-run`.
#[derive(clap::Args)]
pub(crate) struct Run {
    /// Use a guest even if this host has a device.
    #[arg(long)]
    guest: bool,
    /// Boot two guests on one link. This shell command runs in the first, 10.77.0.1, and the main
    /// command in the second.
    #[arg(long, value_name = "LINE")]
    peer: Option<String>,
    /// The seconds after which the command is killed.
    #[arg(long, default_value_t = 600)]
    timeout: u32,
    /// A program and its arguments, after any NAME=VALUE settings. It starts in the workspace's
    /// root, which a guest cannot write to.
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

pub(crate) fn run(Run { guest, peer, timeout, command }: Run) -> Result<ExitCode> {
    let is_here = !guest && peer.is_none() && host_device().is_some();
    let site = if is_here { Site::here() } else { Site::guests(1 + usize::from(peer.is_some())) }?;
    let machines = &site.machines;
    let peer = peer.map(|line| machines[0].run(&["bash", "-c", &line])).transpose()?;
    let own = machines[machines.len() - 1].run(&command)?;
    let mut jobs: Vec<_> =
        [("", own)].into_iter().chain(peer.map(|job| ("[peer] ", job))).collect();
    jobs.iter_mut().for_each(|(_, job)| job.allow(Duration::from_secs(timeout.into())));
    let mut worst = 0;
    for (prefix, mut job) in jobs {
        while let Some(line) = job.next_line()? {
            println!("{prefix}{line}");
        }
        worst = worst.max(job.status()?);
    }
    Ok(worst.into())
}

/// The first active port on this host, named like `mlx5_0:1`.
fn host_device() -> Option<String> {
    let entries =
        |folder: std::path::PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let ports = entries("/sys/class/infiniband".into()).flat_map(|device| {
        let name = device.file_name();
        entries(device.path().join("ports")).filter_map(move |port| {
            let state = std::fs::read_to_string(port.path().join("state")).ok()?;
            let name = format!("{}:{}", name.display(), port.file_name().display());
            state.contains("ACTIVE").then_some(name)
        })
    });
    ports.min()
}
