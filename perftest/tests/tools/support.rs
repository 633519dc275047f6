//! Running the real programs, on loopback, with a limit on every wait.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) const REMOTE: [&str; 7] =
    ["put_lat", "put_bw", "get", "get_bw", "ucp_put_lat", "ucp_put_bw", "ucp_get"];
pub(crate) const MESSAGES: [&str; 8] = [
    "tag_lat",
    "tag_bw",
    "tag_sync_lat",
    "tag_sync_bw",
    "stream_lat",
    "stream_bw",
    "ucp_am_lat",
    "ucp_am_bw",
];
pub(crate) const TRANSPORT_MESSAGES: [&str; 2] = ["am_lat", "am_bw"];
pub(crate) const ATOMICS: [&str; 9] =
    ["add_lat", "add_mr", "fadd", "swap", "cswap", "ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];

/// The tests that take any size.
pub(crate) fn data_tests() -> impl Iterator<Item = &'static str> {
    REMOTE.into_iter().chain(MESSAGES).chain(TRANSPORT_MESSAGES)
}

pub(crate) fn all_tests() -> impl Iterator<Item = &'static str> {
    data_tests().chain(ATOMICS)
}

/// A command for `ucx-perftest`, from a line such as `UCX_TLS=tcp -t get`.
pub(crate) fn perftest(line: &str) -> Command {
    command(env!("CARGO_BIN_EXE_ucx-perftest"), line)
}

pub(crate) fn info(line: &str) -> Command {
    command(env!("CARGO_BIN_EXE_ucx-info"), line)
}

/// A command for `program`. The words of `line` are arguments, or `UCX_*` settings.
pub(crate) fn command(program: &str, line: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("UCX_")) {
        command.env_remove(name);
    }
    command.env("UCX_NET_DEVICES", "lo");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    for word in line.split_whitespace() {
        match word.split_once('=').filter(|(name, _)| name.starts_with("UCX_")) {
            Some((name, value)) => command.env(name, value),
            None => command.arg(word),
        };
    }
    command
}

pub(crate) fn run(command: Command) -> Ended {
    Running::start(command).end()
}

/// Runs a test with `-V`, and returns its result from `--json`.
#[track_caller]
pub(crate) fn checked(line: &str) -> Value {
    let ended = run(perftest(&format!("-n 70 -w 3 -V {line} --json"))).succeeded();
    assert_eq!(ended.stderr, "", "{ended:#?}");
    let [result] = &ended.results()[..] else { panic!("not one result in {ended:#?}") };
    assert_eq!(result["status"], "completed", "{ended:#?}");
    result.clone()
}

/// A folder of files, in which programs run.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn with(files: &[(&str, impl AsRef<[u8]>)]) -> Self {
        let folder = Self(TempDir::new().unwrap());
        files.iter().for_each(|(name, bytes)| fs::write(folder.path(name), bytes).unwrap());
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn start(&self, mut command: Command) -> Running {
        command.current_dir(self.0.path());
        Running::start(command)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub(crate) fn run(&self, line: &str) -> Ended {
        self.start(perftest(line)).end()
    }
}

/// A folder with a short plan, `p.toml`, in which `text` starts on line 6.
pub(crate) fn plan(text: &str) -> Folder {
    let head = "version = 1\nwarm_up = 0\nduration = '60ms'\ncool_down = 0\ndrain = '50s'\n";
    Folder::with(&[("p.toml", format!("{head}{text}"))])
}

/// A process, which is killed if the test fails first.
pub(crate) struct Running {
    child: Child,
    command: String,
    pub stdout: Lines,
    pub stderr: Lines,
    /// A benchmark spins on two CPUs, so only one test at a time may have any running.
    _lock: Option<ReentrantMutexGuard<'static, ()>>,
}

pub(crate) struct Lines {
    source: Receiver<String>,
    seen: String,
}

#[derive(Debug)]
pub(crate) struct Ended {
    #[expect(dead_code, reason = "a failed assertion prints it")]
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub(crate) fn start(mut command: Command) -> Self {
        static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
        let _lock = (command.get_program() != env!("CARGO_BIN_EXE_ucx-info")).then(|| LOCK.lock());
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (Lines::new(child.stdout.take()), Lines::new(child.stderr.take()));
        Self { child, command: format!("{command:?}"), stdout, stderr, _lock }
    }

    /// Starts a server, and returns the port on which it says that it waits.
    pub(crate) fn server(command: Command) -> (Self, u16) {
        let mut server = Self::start(command);
        let line = server.stderr.find("Waiting for a client on port ");
        (server, line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn children(&self) -> Vec<u32> {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let processes = names.filter_map(|name| name.to_str()?.parse().ok());
        processes.filter(|&id| status(id, "PPid") == Some(self.id().to_string())).collect()
    }

    /// Waits for the process, and for whatever shares its output, to end.
    pub(crate) fn end(mut self) -> Ended {
        let (stdout, stderr) = (self.stdout.rest(&self.command), self.stderr.rest(&self.command));
        eventually("the process to exit", || self.child.try_wait().unwrap().is_some());
        Ended { command: self.command.clone(), status: self.child.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Lines {
    fn new(pipe: Option<impl Read + Send + 'static>) -> Self {
        let (sink, source) = channel();
        if let Some(pipe) = pipe {
            let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
            thread::spawn(move || lines.try_for_each(|line| sink.send(line)));
        }
        Self { source, seen: String::new() }
    }

    pub(crate) fn find(&mut self, text: &str) -> String {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.next(deadline) {
                Ok(line) if line.contains(text) => return line,
                Ok(_) => {}
                Err(error) => panic!("no {text:?} ({error}) in:\n{}", self.seen),
            }
        }
    }

    fn rest(&mut self, command: &str) -> String {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.next(deadline) {
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => return self.seen.clone(),
                Err(RecvTimeoutError::Timeout) => panic!("{command} hangs after:\n{}", self.seen),
            }
        }
    }

    fn next(&mut self, deadline: Instant) -> Result<String, RecvTimeoutError> {
        let line = self.source.recv_timeout(deadline.saturating_duration_since(Instant::now()))?;
        self.seen += &format!("{line}\n");
        Ok(line)
    }
}

impl Ended {
    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    /// Asserts that the process exited with one error message, which holds all of `phrases`.
    #[track_caller]
    pub(crate) fn failed(self, phrases: &[&str]) -> Self {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:#?}");
        let errors = self.stderr.lines().filter(|line| line.starts_with("error: "));
        assert_eq!(errors.count(), 1, "{self:#?}");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} in {self:#?}");
        }
        assert!(!self.stdout.contains("Final:"), "{self:#?}");
        self
    }

    /// Asserts that standard output holds all of `phrases`. Any run of blanks counts as one.
    #[track_caller]
    pub(crate) fn printed(self, phrases: &[&str]) -> Self {
        let text = self.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(text.contains(phrase), "no {phrase:?} in {self:#?}");
        }
        self
    }

    #[track_caller]
    pub(crate) fn results(&self) -> Vec<Value> {
        self.json()["results"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:#?}"))
    }

    /// The first `count` fields of each line of the CSV on standard output.
    pub(crate) fn first_fields(&self, count: usize) -> Vec<String> {
        let start = |line: &str| line.split(',').take(count).collect::<Vec<_>>().join(",");
        self.stdout.lines().map(start).collect()
    }

    /// A value in the last row of the CSV on standard output.
    #[track_caller]
    pub(crate) fn column(&self, name: &str) -> f64 {
        let rows: Vec<_> = self.stdout.lines().collect();
        let index = rows[0].split(',').position(|title| title == name).unwrap();
        rows[rows.len() - 1].split(',').nth(index).unwrap().parse().unwrap()
    }
}

#[track_caller]
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

#[track_caller]
pub(crate) fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// A field of a process's status, unless the process is gone.
pub(crate) fn status(process: u32, field: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

/// A number in a process's status, without its unit.
pub(crate) fn status_number(process: u32, field: &str) -> u64 {
    status(process, field).unwrap().split(' ').next().unwrap().parse().unwrap()
}

pub(crate) fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(1));
    }
}
