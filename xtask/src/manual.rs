//! The commands, plans and settings in the manual, each page's in a folder and namespaces of their own.
//!
//! A block is run unless it is marked `sh ignore`: it then needs other hosts or an adapter, or it
//! is a `cargo` command that another task runs.

use std::env;
use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result, ensure};

use crate::process::{Running, build_tools, on_loopback, root};

/// What a block leaves in the background ends with it.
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

/// A scenario's verdict on its latencies is about the host, and not about the command. No block has
/// another command after a scenario.
fn ignore_latency_verdict(error: anyhow::Error) -> Result<()> {
    let text = error.to_string();
    let last = text.trim_end().lines().last().unwrap_or_default();
    match last.strip_prefix("error: the result is INVALID: it fails the check of ") {
        Some("latency bound" | "early stopping") => Ok(()),
        _ => Err(error),
    }
}

/// The commands that try a block out, if it is of a kind that can be.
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
