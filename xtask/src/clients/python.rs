//! NIXL, ucxx and Dask from PyPI, on checking programs of ours.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::testbed::{TRANSPORTS, Testbed, check_traffic, proof};
use crate::process::{Running, output, root};

/// The interpreter that has the packages, relative to the testbed.
pub(super) const PYTHON: &str = "python/bin/python";

/// Mounts `$OURS` over each file that `$THEIRS` matches among the packages in `$TREE`, and runs its
/// arguments.
const REPLACE: &str = r#"
for file in "$TREE"/lib/python*/site-packages/$THEIRS; do mount --bind "$OURS" "$file"; done
exec "$@"
"#;

/// How our library gets into the process.
#[derive(Clone, Copy, Debug)]
enum Way {
    Preloaded,
    /// Our library replaces the files under `site-packages` that match this pattern.
    Replacing(&'static str),
}

const IN_NIXL: Way = Way::Replacing("nixl_cu12.libs/libucp-*");
const IN_UCXX: Way = Way::Replacing("libucx/lib/libucp.so*");

/// Makes a virtual environment with the packages, unless that has been done.
pub(super) fn install(testbed: &Testbed) -> Result<()> {
    let (list, receipt) = (source("requirements.txt"), testbed.path("python/packages.txt"));
    if fs::read(&receipt).ok() == Some(fs::read(&list)?) {
        return Ok(());
    }
    let mut create = Command::new("python3");
    create.args(["-m", "venv", "--clear"]).arg(testbed.path("python"));
    output(create)?;
    let mut pip = Command::new("timeout");
    pip.arg("10m").arg(testbed.path(PYTHON));
    pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "-r"]).arg(&list);
    ensure!(pip.status()?.success(), "cannot install the packages in {}", list.display());
    Ok(fs::copy(list, receipt).map(drop)?)
}

pub(super) fn source(name: &str) -> PathBuf {
    root().join("tests/python").join(name)
}

pub(super) fn nixl(testbed: &Testbed) -> Result<()> {
    check_both_ways(testbed, "nixl_check.py", IN_NIXL)
}

pub(super) fn nixl_on_gpu(testbed: &Testbed) -> Result<()> {
    ["shm,cuda", "tcp"].into_iter().try_for_each(|transports| {
        let mut command = script_command(testbed, "nixl_check.py", transports, Way::Preloaded);
        command.arg("VRAM").envs(crate::gpu::driver()?);
        Running::start(command)?.expect(true, &[&proof(&transports[..3]), "all checks passed"])
    })
}

pub(super) fn ucxx(testbed: &Testbed) -> Result<()> {
    check_both_ways(testbed, "ucxx_check.py", IN_UCXX)
}

/// A cluster is slow to start, so each transport is tested with only one way of loading our
/// library.
pub(super) fn dask(testbed: &Testbed) -> Result<()> {
    let mut cases = TRANSPORTS.into_iter().zip([Way::Preloaded, IN_UCXX]);
    cases.try_for_each(|(transport, way)| check(testbed, "dask_check.py", transport, way))
}

fn check_both_ways(testbed: &Testbed, script: &str, replacing: Way) -> Result<()> {
    let mut cases = TRANSPORTS.into_iter().flat_map(|it| [(it, Way::Preloaded), (it, replacing)]);
    cases.try_for_each(|(transport, way)| check(testbed, script, transport, way))
}

fn check(testbed: &Testbed, script: &str, transport: &str, way: Way) -> Result<()> {
    let command = script_command(testbed, script, transport, way);
    let run = || Running::start(command)?.output(true, &[&proof(transport), "all checks passed"]);
    check_traffic(transport, run).with_context(|| format!("{way:?}, over {transport}"))
}

fn script_command(testbed: &Testbed, script: &str, transport: &str, way: Way) -> Command {
    let [(preload, ours), settings @ ..] = testbed.settings(transport);
    let mut command = Command::new("unshare");
    // In a PID namespace of its own, a failed script leaves no process behind.
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]).envs(settings);
    match way {
        Way::Preloaded => command.arg("env").arg(format!("{preload}={ours}")),
        Way::Replacing(theirs) => command
            .args(["sh", "-ec", REPLACE, "-"])
            .envs([("OURS", &*ours), ("THEIRS", theirs)])
            .env("TREE", testbed.path("python")),
    };
    command.args([testbed.path(PYTHON), source(script)]);
    command
}
