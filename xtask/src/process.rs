//! Running cargo, and running the tools under a time limit.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The time-out of each program. It is far above the expected times, to allow for a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(180);

/// The examples bring in the features of `cargo test`, so that the two share one build.
pub(crate) const BUILD_TOOLS: [&str; 6] =
    ["build", "--locked", "--workspace", "--bin=ucx-perftest", "--bin=ucx-info", "--examples"];

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// Runs cargo in the workspace's root.
pub(crate) fn cargo(arguments: &[&str]) -> Result<()> {
    let status = Command::new(env!("CARGO")).args(arguments).current_dir(root()).status()?;
    ensure!(status.success(), "cargo {} failed", arguments.join(" "));
    Ok(())
}

/// Runs cargo, and returns its JSON description of each target that it has built or found fresh.
pub(crate) fn artifacts(arguments: &[&str]) -> Result<Vec<Value>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(arguments).arg("--message-format=json-render-diagnostics").current_dir(root());
    let ended = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(ended.status.success(), "cargo {} failed", arguments.join(" "));
    let messages = serde_json::Deserializer::from_slice(&ended.stdout).into_iter();
    Ok(messages.collect::<Result<_, _>>()?)
}

/// Builds the tools and the examples, and returns the tools' folder.
pub(crate) fn build_tools() -> Result<PathBuf> {
    cargo(&BUILD_TOOLS)?;
    Ok(target_folder()?.join("debug"))
}

/// Where cargo puts what it builds.
pub(crate) fn target_folder() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("cargo built this")?.to_owned())
}

/// Returns a command that runs its further arguments in a network namespace with only loopback.
/// `more` are further flags of `unshare`.
pub(crate) fn on_loopback(more: &[&str]) -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net"]).args(more);
    unshare.args(["sh", "-c", "ip link set lo up && exec \"$@\"", "-"]);
    unshare
}

/// Runs a program that must succeed, and returns what it prints.
pub(crate) fn output(command: Command) -> Result<String> {
    Running::start(command)?.output(true, &[])
}

/// A running program whose output is collected. Dropping this kills the program.
pub(crate) struct Running {
    child: Child,
    lines: Receiver<String>,
    output: String,
    deadline: Instant,
}

impl Running {
    pub(crate) fn start(mut command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self {
            child,
            lines: lines_of(reader),
            output: String::new(),
            deadline: Instant::now() + TIME_LIMIT,
        })
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits until the program has printed `phrase`.
    pub(crate) fn await_phrase(&mut self, phrase: &str) -> Result<()> {
        while !self.output.contains(phrase) {
            ensure!(self.read_line()?, "it ended without saying '{phrase}':\n{}", self.output);
        }
        Ok(())
    }

    /// Waits for the program to exit, and checks its status and that it has printed each of
    /// `phrases`.
    pub(crate) fn expect(self, success: bool, phrases: &[&str]) -> Result<()> {
        self.output(success, phrases).map(drop)
    }

    /// Checks the program like [`Self::expect`], and returns its output.
    pub(crate) fn output(mut self, success: bool, phrases: &[&str]) -> Result<String> {
        while self.read_line()? {}
        let status = self.child.wait()?;
        ensure!(
            status.success() == success && status.code().is_some(),
            "{status}:\n{}",
            self.output
        );
        phrases.iter().try_for_each(|phrase| self.await_phrase(phrase))?;
        self.finish()
    }

    /// Waits for the program to exit with any status, and returns its output.
    pub(crate) fn finish(mut self) -> Result<String> {
        while self.read_line()? {}
        Ok(std::mem::take(&mut self.output))
    }

    fn read_line(&mut self) -> Result<bool> {
        match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => self.output += &(line + "\n"),
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
            Err(RecvTimeoutError::Timeout) => {
                bail!("it is still running after {TIME_LIMIT:?}:\n{}", self.output)
            }
        }
        Ok(true)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The program has usually exited already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn lines_of(reader: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = channel();
    std::thread::spawn(move || {
        BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    lines
}
