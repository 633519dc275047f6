//! Runs the commands, plans and settings in the manual. Each page gets its own folder and
//! namespaces.
//!
//! A block is run unless it is marked `sh ignore`, which is for commands that need other hosts, an
//! adapter or cargo.

use std::env;
use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result, ensure};

use crate::process::{Running, build_tools, on_loopback, root};

/// A PID namespace ends whatever a block has left running in the background.
const OWN_PROCESSES: [&str; 4] = ["--pid", "--mount-proc", "--fork", "--kill-child"];

pub(crate) fn test() -> Result<()> {
    let path = format!("{}:{}", build_tools()?.display(), env::var("PATH")?);
    let mut count = 0;
    for page in fs::read_dir(root().join("docs"))? {
        let page = page?.path();
        let (text, folder) = (fs::read_to_string(&page)?, tempfile::tempdir()?);
        symlink(root().join("perftest"), folder.path().join("perftest"))?;
        for block in text.split("```").filter_map(script) {
            let mut shell = on_loopback(&OWN_PROCESSES);
            shell.args(["bash", "-exo", "pipefail", "-c", &block]).current_dir(folder.path());
            shell.env_clear().env("PATH", &path);
            let ran = Running::start(shell)?.expect(true, &[]).or_else(ignore_latency_verdict);
            ran.with_context(|| format!("in {}:\n{block}", page.display()))?;
            println!("ok: {}", block.lines().next().unwrap_or_default());
            count += 1;
        }
    }
    ensure!(count > 0, "the manual has no commands");
    Ok(())
}

/// Accepts a scenario that failed only its latency checks, since those judge the host and not the
/// command. No block has another command after a scenario.
fn ignore_latency_verdict(error: anyhow::Error) -> Result<()> {
    let text = error.to_string();
    let last = text.trim_end().lines().last().unwrap_or_default();
    match last.strip_prefix("error: the result is INVALID: it fails the check of ") {
        Some("latency bound" | "early stopping") => Ok(()),
        _ => Err(error),
    }
}

/// Returns the shell commands that test a block, or `None` if its language is not tested.
fn script(block: &str) -> Option<String> {
    let (language, text) = block.split_once('\n')?;
    let (file, command) = match language {
        "sh" => return Some(text.to_owned()),
        "toml" if text.starts_with("version") => ("plan.toml", "ucx-perftest --plan plan.toml"),
        "ini" => ("ucx.conf", "ucx-info -c 2>&1 >/dev/null | diff - /dev/null"),
        _ => return None,
    };
    Some(format!("cat > {file} <<'END'\n{text}END\n{command}\n"))
}
