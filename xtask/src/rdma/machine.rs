//! Running programs on this host or in a guest, in the same way.
//!
//! A machine is a shell at the far end of two pipes. It runs each job in the background, and puts
//! the job's number before each line of its output.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::process::root;

/// How long a boot or a job may take. Emulation on a busy host is slow.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// A job reports its process id, then its output, then its status. When the shell's input ends, so
/// does every job.
const SHELL_FUNCTIONS: &str = r#"
trap 'kill -KILL 0' EXIT
job() {
  local number=$1
  shift
  {
    (echo "$number process $BASHPID" >&3; exec env "$@" 3>&-) </dev/null 2>&1 |
      while IFS= read -r line || [[ $line ]]; do printf '%s line %s\n' "$number" "$line"; done
    echo "$number status ${PIPESTATUS[0]}"
  } 3>&1 2>/dev/null &
}
"#;

type Listeners = Arc<Mutex<Option<HashMap<u32, Sender<String>>>>>;

/// A shell on this host or in a guest. Dropping this ends everything that the shell has started.
pub(super) struct Machine {
    process: RefCell<Child>,
    is_guest: bool,
    /// The channel for each job's reports. This becomes `None` when the machine has ended.
    listeners: Listeners,
    jobs: Cell<u32>,
}

impl Machine {
    /// Starts a shell on this host.
    pub(super) fn here() -> Result<Self> {
        let mut shell = Command::new("bash");
        shell.current_dir(root()).process_group(0);
        Self::attach(shell, false)
    }

    /// Boots a guest with `emulator`, which the kernel kills if this process dies.
    pub(super) fn start(mut emulator: Command) -> Result<Self> {
        // SAFETY: The closure makes one system call, which is allowed between fork and exec.
        unsafe { emulator.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Self::attach(emulator, true)
    }

    fn attach(mut command: Command, is_guest: bool) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        let reports = process.stdout.take().expect("it is piped");
        let listeners = Arc::new(Mutex::new(Some(HashMap::new())));
        let shared = Arc::clone(&listeners);
        std::thread::spawn(move || distribute(reports, &shared));
        let machine = Self { process: process.into(), is_guest, listeners, jobs: Cell::new(0) };
        machine.tell(SHELL_FUNCTIONS).map(|()| machine)
    }

    /// Starts a job. As for `env`, settings may stand before the program.
    pub(super) fn run(&self, words: &[impl AsRef<OsStr>]) -> Result<Job<'_>> {
        let number = self.jobs.replace(self.jobs.get() + 1);
        let (sender, reports) = channel();
        let mut listeners = self.listeners.lock().expect("no holder panics");
        listeners.as_mut().context("the machine has ended")?.insert(number, sender);
        drop(listeners);
        let command = words.iter().map(quoted).collect::<Vec<_>>().join(" ");
        self.tell(&format!("job {number} {command}"))?;
        let deadline = Instant::now() + TIME_LIMIT;
        let (process, status, output) = Default::default();
        Ok(Job { machine: self, command, reports, deadline, process, status, output })
    }

    /// Runs a line of shell, which must succeed, and gives its output.
    pub(super) fn shell(&self, line: &str) -> Result<String> {
        self.run(&["bash", "-ec", line])?.expect(true, &[])
    }

    fn tell(&self, line: &str) -> Result<()> {
        let mut process = self.process.borrow_mut();
        let input = process.stdin.as_mut().expect("it is piped");
        writeln!(input, "{line}").context("the machine has ended")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let process = self.process.get_mut();
        if self.is_guest {
            let _ = process.kill();
        }
        // `wait` first closes the shell's input, which makes the shell exit.
        let _ = process.wait();
    }
}

fn distribute(reports: impl Read, listeners: &Listeners) {
    for line in BufReader::new(reports).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let listeners = listeners.lock().expect("no holder panics");
        if let Some((number, report)) = line.split_once(' ')
            && let Some(listener) = number.parse().ok().and_then(|n| listeners.as_ref()?.get(&n))
        {
            // Nobody listens to a job that was dropped.
            let _ = listener.send(report.to_owned());
        }
    }
    *listeners.lock().expect("no holder panics") = None;
}

/// A program that runs on a machine. Dropping this kills the program.
pub(super) struct Job<'a> {
    machine: &'a Machine,
    command: String,
    reports: Receiver<String>,
    deadline: Instant,
    process: Option<u32>,
    status: Option<u8>,
    output: String,
}

impl Job<'_> {
    pub(super) fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    /// Waits for the next line of output, unless the job has ended.
    pub(super) fn next_line(&mut self) -> Result<Option<String>> {
        while self.status.is_none() {
            // A job that never stops printing must run out of time too.
            let left = self.deadline.checked_duration_since(Instant::now());
            let report = match left.map(|left| self.reports.recv_timeout(left)) {
                Some(Ok(report)) => report,
                Some(Err(RecvTimeoutError::Disconnected)) => {
                    bail!(self.describe_failure("lost its machine"))
                }
                Some(Err(RecvTimeoutError::Timeout)) | None => {
                    bail!(self.describe_failure("ran out of time"))
                }
            };
            if let Some(line) = self.record(&report)? {
                return Ok(Some(line.to_owned()));
            }
        }
        Ok(None)
    }

    /// Skips what the job has printed so far.
    pub(super) fn skip_output(&mut self) -> Result<()> {
        while let Ok(report) = self.reports.try_recv() {
            self.record(&report)?;
        }
        Ok(())
    }

    /// Waits until the job prints a further line with `phrase`, and returns that line.
    pub(super) fn await_phrase(&mut self, phrase: &str) -> Result<String> {
        while let Some(line) = self.next_line()? {
            if line.contains(phrase) {
                return Ok(line);
            }
        }
        bail!(self.describe_failure(&format!("ended without saying '{phrase}'")))
    }

    /// Waits for the job's exit status. As in a shell, a status above 128 stands for a signal.
    pub(super) fn status(&mut self) -> Result<u8> {
        while self.next_line()?.is_some() {}
        Ok(self.status.expect("it has ended"))
    }

    /// Waits for the job to end, checks its status and that it has printed each of `phrases`, and
    /// returns its output.
    pub(super) fn expect(mut self, success: bool, phrases: &[&str]) -> Result<String> {
        let status = self.status()?;
        let is_right = (status == 0) == success && status < 126;
        ensure!(is_right, self.describe_failure(&format!("ended with status {status}")));
        if let Some(phrase) = phrases.iter().find(|&phrase| !self.output.contains(phrase)) {
            bail!(self.describe_failure(&format!("did not say '{phrase}'")));
        }
        Ok(std::mem::take(&mut self.output))
    }

    /// Sends a signal to a job that has printed something.
    pub(super) fn signal(&self, name: &str) -> Result<()> {
        let process = self.process.context("the job has not started")?;
        self.machine.shell(&format!("kill -{name} {process}")).map(drop)
    }

    /// Records a report, and returns its text if it is a line of output.
    fn record<'r>(&mut self, report: &'r str) -> Result<Option<&'r str>> {
        match report.split_once(' ') {
            Some(("process", id)) => self.process = Some(id.parse()?),
            Some(("status", status)) => self.status = Some(status.parse()?),
            Some(("line", line)) => {
                self.output.extend([line, "\n"]);
                return Ok(Some(line));
            }
            _ => bail!("the machine reports '{report}'"),
        }
        Ok(None)
    }

    fn describe_failure(&self, what: &str) -> String {
        format!("{} {what}:\n{}", self.command, self.output)
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if let (Ok(()), Some(process), None) = (self.skip_output(), self.process, self.status) {
            let _ = self.machine.tell(&format!("kill -KILL {process} 2>/dev/null"));
        }
    }
}

/// Quotes `word` for a shell.
pub(super) fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::try_quote(&word).expect("no argument or path holds a NUL").into_owned()
}
