//! Running a test in a process of its own, for those that change or count what a process has.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs `body` in a new process, with only `variables` in its environment and in a folder that
/// holds `ucx_conf`, and returns the lines of its standard error.
pub(crate) fn isolated(
    variables: &[(&str, &str)],
    ucx_conf: &str,
    body: impl FnOnce(),
) -> Vec<String> {
    const MARK: &str = "UCS_TEST_ISOLATED";
    const FINISHED: i32 = 42;
    if env::var_os(MARK).is_some() {
        body();
        std::process::exit(FINISHED);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ucx.conf"), ucx_conf).unwrap();
    let errors = folder.path().join("errors");
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env_clear()
        .env(MARK, "1")
        .envs(variables.iter().copied())
        .current_dir(&folder)
        .stdout(Stdio::null())
        .stderr(fs::File::create(&errors).unwrap())
        .spawn()
        .unwrap();
    if !eventually(|| child.try_wait().unwrap().is_some()) {
        child.kill().unwrap();
    }
    let status = child.wait().unwrap();
    let errors = fs::read_to_string(errors).unwrap();
    assert_eq!(status.code(), Some(FINISHED), "{status}\n{errors}");
    errors.lines().map(str::to_owned).collect()
}

pub(crate) fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}
