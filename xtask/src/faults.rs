//! The tests of faults that `cargo test` leaves out, the chaos test, and the run under valgrind.

use std::hash::{BuildHasher, RandomState};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::process::root;

/// The choices for a chaos test.
#[derive(clap::Args)]
pub(crate) struct Chaos {
    /// Decides the faults and the operations [default: a new one, which is printed].
    #[arg(long)]
    seed: Option<u64>,
    /// How many processes are killed, among the other faults.
    #[arg(long, default_value_t = 100)]
    kills: u64,
    /// After the kills, go on without faults until this many minutes have passed.
    #[arg(long, default_value_t = 0)]
    minutes: u64,
}

pub(crate) fn test() -> Result<()> {
    // The tests of detection times mostly wait, so they run together, and apart from the busy ones.
    run(tests(&[], "--ignored --nocapture --test-threads=8 reliability::times::"))?;
    run(tests(&[], "--ignored reliability:: --skip reliability::times::"))
}

pub(crate) fn chaos(Chaos { seed, kills, minutes }: Chaos) -> Result<()> {
    let seed = seed.unwrap_or_else(|| RandomState::new().hash_one(0));
    println!("cargo xtask chaos-test --seed {seed} --kills {kills} --minutes {minutes}");
    let mut command = tests(&[], "--ignored --nocapture chaos::");
    let settings = [("CHAOS_SEED", seed), ("CHAOS_KILLS", kills), ("CHAOS_SECONDS", 60 * minutes)];
    command.envs(settings.map(|(name, value)| (name, value.to_string())));
    run(command)
}

/// Runs the tests that span processes under valgrind. A child that is killed cannot fail its test,
/// so each process writes a log, and every log must be empty.
pub(crate) fn valgrind() -> Result<()> {
    let logs = crate::process::target_folder()?.join("valgrind");
    let _ = std::fs::remove_dir_all(&logs);
    std::fs::create_dir(&logs)?;
    let runner = format!(
        "target.'cfg(unix)'.runner=['valgrind', '--quiet', '--fair-sched=yes', \
         '--trace-children=yes', '--suppressions={}', '--log-file={}/%p']",
        root().join("tests/valgrind.supp").display(),
        logs.display()
    );
    // Under valgrind, encryption takes half a minute for one of these tests' large messages.
    for module in ["processes::", "reliability::endings::", "reliability::access::"] {
        run(tests(&["--config", &runner], &format!("{module} --skip ::named --skip ::encrypted")))?;
    }
    let mut count = 0;
    for log in std::fs::read_dir(&logs)? {
        let text = std::fs::read_to_string(log?.path())?;
        ensure!(text.is_empty(), "valgrind has found something:\n{text}");
        count += 1;
    }
    ensure!(count > 3, "valgrind has followed no child");
    println!("ok: valgrind found nothing in {count} processes");
    Ok(())
}

/// Runs the end-to-end tests, with `flags` for cargo and `arguments` for the test program. The whole
/// workspace is named so that cargo reuses the build of `cargo test --workspace`.
fn tests(flags: &[&str], arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(root()).args(["test", "--locked", "--workspace", "--test", "end_to_end"]);
    command.args(flags).arg("--").args(arguments.split(' '));
    command
}

/// Runs a test command, and fails unless some tests ran and all of them passed.
pub(crate) fn run(mut command: Command) -> Result<()> {
    let ended = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
    let text = String::from_utf8_lossy(&ended.stdout);
    print!("{text}");
    ensure!(ended.status.success() && !text.contains("ok. 0 passed"), "{command:?} failed");
    Ok(())
}
