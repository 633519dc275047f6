//! RDMA on real kernel verbs: the host's device if it has one, and Soft-RoCE in guests otherwise.

mod guest;
mod machine;
mod packages;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use self::guest::Guests;
use self::machine::Machine;

/// The arguments of `rdma-run`.
#[derive(clap::Args)]
pub(crate) struct Run {
    /// Use a guest even if this host has a device.
    #[arg(long)]
    guest: bool,
    /// Boot two guests on one link. This line of shell runs in the first, 10.77.0.1, and the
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
    let (guests, here);
    let machines = if guest || peer.is_some() || host_device().is_none() {
        guests = Guests::boot(1 + usize::from(peer.is_some()))?;
        &guests.machines[..]
    } else {
        here = [Machine::here()?];
        &here[..]
    };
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
