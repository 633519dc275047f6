//! Runs the loom tests, in a build where loom provides the atomics.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::process::root;

/// Each package with the module of its loom tests. No other test can run in this build.
const SUITES: [(&str, &str); 2] =
    [("ucs", "event::mailbox::loom_tests::"), ("uct-shm", "interface::loom_tests::")];

pub(crate) fn test() -> Result<()> {
    let list = cargo_test().arg("--list").stderr(Stdio::inherit()).output()?;
    ensure!(list.status.success(), "cannot build the loom tests");
    let list = String::from_utf8(list.stdout)?;
    for (package, module) in SUITES {
        ensure!(list.contains(module), "{package} has no tests in {module}");
    }

    // Loom can abort the process after a deadlock, and captured output would go with it.
    let status = cargo_test().args(["--include-ignored", "--nocapture"]).status()?;
    ensure!(status.success(), "the loom tests failed");
    Ok(())
}

fn cargo_test() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(root()).env("CARGO_ENCODED_RUSTFLAGS", "--cfg=ucx_loom");
    command.args(["test", "--locked", "--lib", "--target-dir", "target/loom"]);
    // Most of the dependencies belong to benchmarks, and never run here.
    command.args(["--config", "profile.dev.package.'*'.opt-level=0"]);
    command.args(["--config", "profile.dev.package.loom.opt-level=1"]);
    command.args(SUITES.iter().flat_map(|(package, _)| ["--package", package]));
    command.arg("--").args(SUITES.map(|(_, module)| module));
    command
}
