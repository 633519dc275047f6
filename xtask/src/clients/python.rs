//! NIXL, ucxx and Dask from PyPI, on checking programs of ours.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::stage::{Stage, TRANSPORTS, check_traffic, proof};
use crate::process::{Running, output, root};

/// The interpreter that has the packages, within the stage.
pub(super) const PYTHON: &str = "python/bin/python";

/// Mounts `$OURS` over each file that `$THEIRS` matches in `$PACKAGES`, and runs its arguments.
const REPLACE: &str =
    r#"for file in "$PACKAGES"/$THEIRS; do mount --bind "$OURS" "$file"; done; exec "$@""#;

/// Makes a virtual environment with the packages, unless that has been done.
pub(super) fn install(stage: &Stage) -> Result<()> {
    let (list, receipt) = (source("requirements.txt"), stage.path("python/packages.txt"));
    if fs::read(&receipt).ok() == Some(fs::read(&list)?) {
        return Ok(());
    }
    let mut create = Command::new("python3");
    create.args(["-m", "venv", "--clear"]).arg(stage.path("python"));
    output(create)?;
    let mut pip = Command::new("timeout");
    pip.arg("10m").arg(stage.path(PYTHON));
    pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "-r"]).arg(&list);
    ensure!(pip.status()?.success(), "cannot install the packages in {}", list.display());
    Ok(fs::copy(list, receipt).map(drop)?)
}

pub(super) fn source(name: &str) -> PathBuf {
    root().join("tests/python").join(name)
}

pub(super) fn nixl(stage: &Stage) -> Result<()> {
    check(stage, "nixl_check.py", "NIXL passed", "nixl_cu12.libs/libucp-*")
}

pub(super) fn ucxx(stage: &Stage) -> Result<()> {
    check(stage, "ucxx_check.py", "ucxx passed", "libucx/lib/libucp.so*")
}

pub(super) fn dask(stage: &Stage) -> Result<()> {
    check(stage, "dask_check.py", "Dask passed", "libucx/lib/libucp.so*")
}

/// Runs `script` on each transport, with our library preloaded, and then in place of the files
/// that match `theirs`.
fn check(stage: &Stage, script: &str, phrase: &str, theirs: &str) -> Result<()> {
    let mut ask = Command::new(stage.path(PYTHON));
    ask.args(["-c", "import site; print(site.getsitepackages()[0])"]);
    let packages = output(ask)?;
    for (transport, way) in
        TRANSPORTS.into_iter().flat_map(|it| [(it, "preloaded"), (it, "replaced")])
    {
        let [(preload, ours), settings @ ..] = stage.settings(transport);
        let mut command = Command::new("unshare");
        // In a PID namespace of its own, a failed script leaves no process behind.
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]).envs(settings);
        if way == "replaced" {
            command.args(["sh", "-ec", REPLACE, "-"]);
            command.envs([("OURS", &*ours), ("THEIRS", theirs), ("PACKAGES", packages.trim_end())]);
        } else {
            command.arg("env").arg(format!("{preload}={ours}"));
        }
        command.args([stage.path(PYTHON), source(script)]);
        let run = || Running::start(command)?.output(true, &[&proof(transport), phrase]);
        check_traffic(transport, run).with_context(|| format!("{way}, over {transport}"))?;
    }
    Ok(())
}
