//! What a scenario works with: the machines, the programs under test, and one transport.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::guest::FIRST_ADDRESS;
use super::machine::{Job, Machine};
use crate::process::{artifacts, root, target_folder};

pub(super) const BOTH: &[&str] = &["rc_verbs", "ud_verbs"];
pub(super) const RC: &[&str] = &["rc_verbs"];
pub(super) const UD: &[&str] = &["ud_verbs"];

pub(super) struct Scenario {
    pub name: &'static str,
    /// The scenario runs once for each of these transports.
    pub transports: &'static [&'static str],
    pub run: Check,
}

pub(super) type Check = fn(&Bench<'_>) -> Result<()>;

pub(super) struct Programs {
    tools: PathBuf,
    /// The source file and the program of each integration test.
    tests: Vec<(PathBuf, PathBuf)>,
}

impl Programs {
    pub(super) fn build() -> Result<Self> {
        let mut tests = Vec::new();
        for message in artifacts(&["test", "--locked", "--workspace", "--no-run"])? {
            let target = &message["target"];
            if target["kind"][0] == "test"
                && let Some(source) = target["src_path"].as_str()
                && let Some(program) = message["executable"].as_str()
            {
                tests.push((source.into(), program.into()));
            }
        }
        // Cargo builds the tools for their own tests.
        Ok(Self { tools: target_folder()?.join("debug"), tests })
    }

    /// The one test program whose source is `place.rs`, or lies in the folder `place`. The path is
    /// relative to the workspace.
    pub(super) fn test(&self, place: &str) -> Result<&Path> {
        let path = root().join(place);
        let found = self.tests.iter().filter(|(it, _)| it.with_extension("").starts_with(&path));
        match found.collect::<Vec<_>>()[..] {
            [(_, program)] => Ok(program),
            ref all => bail!("there are {} test programs in {place}, not one", all.len()),
        }
    }
}

pub(super) struct Bench<'a> {
    /// The first machine runs the server, and the last the client.
    pub machines: &'a [Machine],
    pub programs: &'a Programs,
    pub device: &'a str,
    pub transport: &'a str,
}

impl<'a> Bench<'a> {
    /// The settings that allow only the transport and the device under test.
    pub(super) fn only_ours(&self) -> String {
        format!("UCX_TLS={} UCX_NET_DEVICES={}", self.transport, self.device)
    }

    /// Starts a program on the client's machine.
    pub(super) fn run(&self, settings: &str, program: &Path, arguments: &str) -> Result<Job<'a>> {
        start(&self.machines[self.machines.len() - 1], settings, program, arguments)
    }

    pub(super) fn tool(&self, name: &str) -> PathBuf {
        self.programs.tools.join(name)
    }

    /// Starts a server, and then a client with `arguments`.
    pub(super) fn benchmark(&self, settings: &str, arguments: &str) -> Result<(Job<'a>, Job<'a>)> {
        self.benchmark_with([settings; 2], arguments)
    }

    /// Does the same, with the server's settings and then the client's.
    pub(super) fn benchmark_with(
        &self,
        settings: [&str; 2],
        arguments: &str,
    ) -> Result<(Job<'a>, Job<'a>)> {
        let address = if self.machines.len() == 1 { "127.0.0.1" } else { FIRST_ADDRESS };
        let (perftest, listen) = (self.tool("ucx-perftest"), format!("--listen={address} -p 0"));
        let mut server = start(&self.machines[0], settings[0], &perftest, &listen)?;
        let invitation = server.await_phrase("Waiting for a client on port")?;
        let port = invitation.rsplit(' ').next().context("a line has a last word")?;
        let client =
            self.run(settings[1], &perftest, &format!("{address} -p {port} {arguments}"))?;
        Ok((server, client))
    }

    /// Runs a benchmark that checks its payloads, sees that it used the transport and the device
    /// under test, and gives the client's output.
    pub(super) fn verify(&self, settings: &str, arguments: &str) -> Result<String> {
        let (server, client) = self.benchmark(settings, &format!("-V -w 0 {arguments}"))?;
        let [transport, device] = self.heading();
        let output = client.expect(true, &[&transport, &device, "checked", "Final:"])?;
        server.expect(true, &[]).map(|_| output)
    }

    /// Starts a ping-pong without end, and waits until it is under way. Both sides sleep while they wait,
    /// so that a scenario which lasts until a time-out leaves the processors to others.
    pub(super) fn endless(&self, settings: &str) -> Result<(Job<'a>, Job<'a>)> {
        let (server, mut client) = self.benchmark(settings, "-t tag_lat -V -w 0 -n 0 -E sleep")?;
        client.await_phrase(&self.heading()[0])?;
        client.await_phrase(ROW)?;
        Ok((server, client))
    }

    /// Gives each guest the port `rxe1:1`, on a link of its own. That stays for the later scenarios.
    pub(super) fn add_second_port(&self) -> Result<()> {
        (1..).zip(self.machines).try_for_each(|(number, machine)| {
            let line = format!(
                "[ -e /sys/class/infiniband/rxe1 ] && exit; ip address add 10.77.1.{number}/24 dev eth1; \
                 ip link set eth1 mtu 4200 up; rdma link add rxe1 type rxe netdev eth1"
            );
            machine.shell(&line).map(drop)
        })
    }

    fn heading(&self) -> [String; 2] {
        [format!("Transport:    {} ", self.transport), format!("Device:       {} ", self.device)]
    }
}

/// The start of the row that a running benchmark prints every second.
pub(super) const ROW: &str = "[thread 0]";

fn start<'a>(
    machine: &'a Machine,
    settings: &str,
    program: &Path,
    arguments: &str,
) -> Result<Job<'a>> {
    let program = program.to_str().context("the target folder's name is not UTF-8")?;
    let words = settings.split_whitespace().chain([program]).chain(arguments.split_whitespace());
    machine.run(&words.collect::<Vec<_>>())
}

/// The number that stands before `noun` in a program's output.
pub(super) fn count_of(noun: &str, output: &str) -> Result<u64> {
    let before = output.split_once(&format!(" {noun}")).map(|(before, _)| before);
    let number = before.and_then(|before| before.rsplit(' ').next()?.parse().ok());
    number.with_context(|| format!("there is no count of '{noun}' in:\n{output}"))
}

/// Returns the wrapper command that lets a program lock only this many bytes, even as root.
pub(super) fn with_lockable(bytes: usize) -> String {
    format!("prlimit --memlock={bytes} setpriv --bounding-set=-ipc_lock")
}
