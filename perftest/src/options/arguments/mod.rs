//! The command line of `ucx-perftest`.

pub(crate) mod batch;
mod compare_flags;
mod fabric_flags;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod manuals;
mod plan_flags;
mod scenario_flags;
mod test_flags;
pub(crate) mod values;

use std::ffi::OsString;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use clap::{ArgAction, Parser, ValueEnum};
use ucs::{Result, error};

pub(crate) use self::compare_flags::{CompareFlags, Figure};
use self::fabric_flags::FabricFlags;
use self::manuals::ManualFlags;
pub(crate) use self::plan_flags::{PlanFlags, process_count};
use self::scenario_flags::ScenarioFlags;
pub(crate) use self::test_flags::{NO_GPU_KERNELS, ONLY_CUDA, Schedule, TestFlags};
use self::values::ErrorHandling;
use crate::base::Test;

const DEFAULT_PORT: u16 = 13337;

const EXAMPLES: &str = "Examples:
  ucx-perftest -t put_lat                         Latency, against a peer of its own
  UCX_TLS=tcp ucx-perftest -t tag_bw --sweep 8:1M Bandwidth at each size, over TCP
  ucx-perftest --listen                           The server, on node1
  ucx-perftest node1 -t tag_lat --json a.json     Its client, on another host
  srun -N 64 ucx-perftest --fabric --html f.html  What is dead or slow in a cluster
  ucx-perftest --plan incast.toml --html a.html   A workload among many processes
  ucx-perftest -t tag_lat --scenario server --mode find-peak --latency-bound 1ms";

/// Measure latency, bandwidth and message rate between processes
///
/// With a test alone, it starts its own peer. With a host it is the client, and sends the test to
/// the server there. With --listen, with -p and no host, or with no test, it is the server. With
/// --plan it runs a workload among many processes, and with --fabric it checks a cluster.
#[derive(Debug, Parser)]
#[command(name = "ucx-perftest", version, disable_version_flag = true, args_override_self = true)]
#[command(arg = manuals::version_flag())]
#[command(after_help = format!("{}\n\n{EXAMPLES}", Test::help()))]
pub(crate) struct Arguments {
    /// The server's name or address
    host: Option<String>,
    #[command(flatten)]
    pub flags: TestFlags,
    /// Run each line of a file: a name, then flags. Several files nest, the first outermost
    #[arg(short = 'b', value_name = "FILE")]
    pub batch_files: Vec<PathBuf>,
    /// CPUs to run on; with its own peer, half of them for each side
    #[arg(short = 'c', value_name = "CPU,...", value_delimiter = ',', action = ArgAction::Set)]
    pub cpus: Vec<usize>,

    /// Be the server, on every address or on one
    #[arg(long, value_name = "IP", require_equals = true, conflicts_with = "host")]
    #[arg(help_heading = "Connection")]
    listen: Option<Option<IpAddr>>,
    /// As the server, wait for the next client after each one, until interrupted
    #[arg(long, conflicts_with_all = ["host", "loopback", "plan", "leader", "fabric", "compare"])]
    #[arg(help_heading = "Connection")]
    pub keep_listening: bool,
    /// The server's TCP port; 0 lets the server pick one [default: 13337]
    #[arg(short = 'p', help_heading = "Connection")]
    port: Option<u16>,
    /// Meet over IPv6 only
    #[arg(short = '6', help_heading = "Connection")]
    pub ipv6_only: bool,

    /// Print the final row only
    #[arg(short = 'f', help_heading = "Output")]
    pub final_only: bool,
    /// Print CSV
    #[arg(short = 'v', help_heading = "Output")]
    pub csv: bool,
    /// Print JSON in place of the table, or write it to a file as well
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    #[arg(help_heading = "Output")]
    pub json: Option<PathBuf>,
    /// Write the results as one self-contained page as well
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub html: Option<PathBuf>,
    /// Separate thousands in the table
    #[arg(short = 'N', help_heading = "Output")]
    pub separators: bool,
    /// Add the protocol to the rows
    #[arg(short = 'X', help_heading = "Output")]
    pub with_protocol: bool,

    #[command(flatten)]
    pub plan: PlanFlags,
    #[command(flatten)]
    pub fabric: FabricFlags,
    #[command(flatten)]
    pub scenario: ScenarioFlags,
    #[command(flatten)]
    pub comparison: CompareFlags,
    #[command(flatten)]
    pub manuals: ManualFlags,

    /// Be the peer that a client started, connected through standard input
    #[arg(long, hide = true)]
    own_peer: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Role<'a> {
    /// Run tests against the server on this host, or else against a peer of its own.
    Client(Option<&'a str>),
    Server(Option<IpAddr>),
    OwnPeer,
    /// Take part in a plan or a fabric check, as its leader if the rank is 0.
    Rank,
    /// Take part in the plan of the leader that started this process.
    OwnRank,
    Compare,
    Manual,
}

impl Arguments {
    /// `program` is the name under which this process was run.
    pub(crate) fn role(&self, program: &Path) -> Result<Role<'_>> {
        // Scripts written for UCX start the server with the same flags as the client.
        let as_ucx = program.file_name().is_some_and(|name| name == "ucx_perftest");
        let serves = self.listen.is_some() || self.keep_listening || self.port.is_some() || as_ucx;
        let has_test = self.flags.test.is_some() || !self.batch_files.is_empty();
        // With batch files this waits, since a line may override an unsupported flag.
        if self.batch_files.is_empty() {
            self.flags.validate()?;
        }
        self.plan.validate(self.fabric.is_given).and(self.scenario.validate())?;
        match (self.host.as_deref(), self.flags.loopback) {
            _ if self.manuals.is_given() => Ok(Role::Manual),
            _ if self.own_peer => Ok(Role::OwnPeer),
            _ if self.plan.own_rank => Ok(Role::OwnRank),
            _ if self.plan.is_given() || self.fabric.is_given => Ok(Role::Rank),
            _ if !self.comparison.compare.is_empty() => Ok(Role::Compare),
            (host, true) if host.is_some() || self.listen.is_some() => {
                Err(error!(InvalidParam, "-l runs in one process; give no host and no --listen"))
            }
            (None, false) if serves || !has_test => Ok(Role::Server(self.listen.flatten())),
            (host, _) if has_test => Ok(Role::Client(host)),
            _ => Err(error!(InvalidParam, "a client needs -t TEST or -b FILE.\n{}", Test::help())),
        }
    }

    /// Refuses `--json HOST`, which would measure this host and write a file with the other's name.
    pub(crate) fn check_json(&self, role: &Role<'_>) -> Result<()> {
        let lacks_host =
            matches!(role, Role::Client(None) | Role::Server(None)) && !self.flags.loopback;
        let word = self.json.as_deref().and_then(Path::to_str).filter(|_| lacks_host);
        // The resolver takes a bare number for an address.
        let is_file = |it: &str| {
            it == "-" || it.contains('/') || it.ends_with(".json") || it.parse::<u64>().is_ok()
        };
        match word.filter(|&it| !is_file(it) && (it, 0).to_socket_addrs().is_ok()) {
            Some(host) => Err(error!(
                InvalidParam,
                "--json takes a file, and {host} is a host; put the host before --json, or write ./{host} for a file"
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }
}

/// Rewrites `-e MODE` as `-e=MODE`, so that `clap` can tell an optional mode from a host.
pub(crate) fn normalize_arguments(
    words: impl IntoIterator<Item = impl Into<OsString>>,
) -> Vec<OsString> {
    let is_mode = |text: &str| ErrorHandling::from_str(text, false).is_ok();
    let mut result = Vec::<OsString>::new();
    for word in words.into_iter().map(Into::into) {
        let text = word.to_str().unwrap_or_default();
        if let Some(mode) = text.strip_prefix("-e").filter(|rest| is_mode(rest)) {
            result.push(format!("-e={mode}").into());
        } else if let Some(flag) = result.last_mut().filter(|last| *last == "-e" && is_mode(text)) {
            flag.push(format!("={text}"));
        } else {
            result.push(word);
        }
    }
    result
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::options::parameters::Parameters;

    pub(crate) fn parse(line: &str) -> Arguments {
        Arguments::try_parse_from(normalize_arguments(line.split(' '))).unwrap()
    }

    pub(crate) fn parameters(flags: &str) -> Parameters {
        let flags = parse(&format!("ucx-perftest {flags}")).flags;
        flags.parameters(flags.test.unwrap(), |_, _| {}).unwrap()
    }

    #[test]
    fn the_role_follows_the_flags_and_the_name() {
        for (line, role) in [
            ("ucx-perftest -t get", Role::Client(None)),
            ("ucx-perftest -b tests", Role::Client(None)),
            ("ucx-perftest -t get node7 -p 9", Role::Client(Some("node7"))),
            ("ucx-perftest -t get -e node7", Role::Client(Some("node7"))),
            ("ucx-perftest -t get -e peer", Role::Client(None)),
            ("ucx-perftest -t get -enone", Role::Client(None)),
            ("/bin/ucx_perftest node7 -t get", Role::Client(Some("node7"))),
            ("/bin/ucx_perftest -t get -l -p 9", Role::Client(None)),
            ("ucx-perftest", Role::Server(None)),
            ("ucx-perftest -6", Role::Server(None)),
            ("ucx-perftest -t get -p 9", Role::Server(None)),
            ("ucx-perftest -b tests -p 9", Role::Server(None)),
            ("ucx-perftest -t get --listen", Role::Server(None)),
            ("ucx-perftest --listen=::1", Role::Server("::1".parse().ok())),
            ("/bin/ucx_perftest -t get", Role::Server(None)),
        ] {
            let program = Path::new(line.split(' ').next().unwrap());
            assert_eq!(parse(line).role(program), Ok(role), "{line}");
        }
    }

    #[test]
    fn the_last_of_a_repeated_flag_wins() {
        assert_eq!(parse("ucx-perftest -c 0,1 -c 2").cpus, [2]);
        assert_eq!(parameters("-t get -s 1 -s 1M").sizes, [1 << 20]);
        assert_eq!(parameters("-t get --sweep 1:2 -s 5").sizes, [5]);
        let swept = parameters("-t get -s 5,5 --sweep 1:2");
        assert_eq!((swept.sizes, swept.segments), (vec![1, 2], vec![]));
    }
}
