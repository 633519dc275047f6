//! The targets of `fuzz/`, one after another under libFuzzer and AddressSanitizer.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::process::root;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long each target runs.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run only this target.
    target: Option<String>,
}

pub(crate) fn run(Options { seconds, target }: &Options) -> Result<()> {
    let advice = "fuzzing needs `rustup toolchain install nightly` and `cargo install cargo-fuzz`";
    let list = cargo_fuzz("list").stderr(Stdio::inherit()).output().context(advice)?;
    ensure!(list.status.success(), advice);
    let list = String::from_utf8(list.stdout)?;
    let mut targets: Vec<_> = list.lines().collect();
    if let Some(name) = target {
        ensure!(targets.contains(&&**name), "no target {name}; there are {}", targets.join(", "));
        targets = vec![name];
    }

    let mut failed = Vec::new();
    for target in targets {
        eprintln!("fuzzing {target} for {seconds} s");
        let mut command = cargo_fuzz("run");
        command.args(["--codegen-units=16", target, "--", &format!("-max_total_time={seconds}")]);
        // A target builds its case from the input, so starting with short inputs gains nothing.
        command.args(["-len_control=0", "-max_len=1024", "-timeout=30", "-print_final_stats=1"]);
        if !command.status()?.success() {
            failed.push(target);
        }
    }
    ensure!(failed.is_empty(), "{} failed; the inputs are in fuzz/artifacts", failed.join(", "));
    Ok(())
}

fn cargo_fuzz(action: &str) -> Command {
    let mut command = Command::new("rustup");
    command.args(["run", "nightly", "cargo", "fuzz", action]).current_dir(root());
    command
}
