//! The command line of `ucx-info`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{ArgGroup, Parser, ValueEnum};
use ucp::Features;

use crate::base::units;
use crate::options::arguments::manuals::{ManualFlags, version_flag};
use crate::options::arguments::values;
use crate::options::arguments::values::Memory;
use crate::options::{MemoryType, NO_GPU_KERNELS, ONLY_CUDA};

const EXAMPLES: &str = "Examples:
  ucx-info --check        What will hurt on this host, and the fix
  ucx-info -d             The transports and their devices
  ucx-info -e -P inter    What an endpoint to another host would use, and why
  ucx-info -f -F TCP      The settings of tcp, with their documentation";

#[rustfmt::skip]
const ONLY_AS_TEXT: [&str; 13] = [
    "version", "build", "types", "system", "topology", "copying", "check_rdma", "make_key", "config", "context",
    "worker", "endpoint", "memory",
];

/// Show the transports, the settings, what an endpoint would use, and what a process is doing
#[derive(Debug, Parser)]
#[command(name = "ucx-info", arg_required_else_help = true, args_override_self = true)]
#[command(version, disable_version_flag = true, arg = version_flag(), after_help = EXAMPLES)]
#[command(group = ArgGroup::new("topic").required(true).multiple(true).args(["manual", "completions"]))]
#[command(group = ArgGroup::new("has_json").multiple(true).args(["pid", "devices", "check"]))]
#[command(group = ArgGroup::new("config").multiple(true))]
pub(super) struct Arguments {
    /// Point out what will hurt on this host, with the fix, and fail if there is anything
    #[arg(long, group = "topic")]
    pub check: bool,
    /// Run checked traffic on each RDMA port, with rails and fail-over, and write a report to send us
    #[arg(long, group = "topic", value_name = "FILE")]
    pub check_rdma: Option<PathBuf>,
    /// Write a new key for UCX_ENCRYPT_KEY, which a listener and its clients then share
    #[arg(long, group = "topic", value_name = "FILE")]
    pub make_key: Option<PathBuf>,
    /// Show the version
    #[arg(short = 'v', group = "topic")]
    pub version: bool,
    /// Show how this program was built
    #[arg(short = 'b', group = "topic")]
    pub build: bool,
    /// Show the sizes of the library's types
    #[arg(short = 'y', group = "topic")]
    pub types: bool,
    /// Show the processor, the kernel and the clock
    #[arg(short = 's', group = "topic")]
    pub system: bool,
    /// Show the NUMA nodes, and the network devices near each
    #[arg(short = 'T', group = "topic")]
    pub topology: bool,
    /// Measure the bandwidth of copying memory
    #[arg(short = 'M', group = "topic")]
    pub copying: bool,
    /// Show each device, its capabilities and its plugin file, and why the others are not used
    #[arg(short = 'd', group = "topic")]
    pub devices: bool,
    /// With -d, show this transport only
    #[arg(short = 't', value_name = "NAME", requires = "devices")]
    pub transport: Option<String>,

    /// Show the settings in force, in the form of ucx.conf
    #[arg(short = 'c', groups = ["topic", "config"], help_heading = "Settings")]
    pub settings: bool,
    /// Show them with their documentation
    #[arg(short = 'f', groups = ["topic", "config"], help_heading = "Settings")]
    pub documented: bool,
    /// Show them with those at their defaults commented out
    #[arg(short = 'C', groups = ["topic", "config"], help_heading = "Settings")]
    pub comments_defaults: bool,
    /// Show all of them, as -c does: none is hidden
    #[arg(short = 'a', groups = ["topic", "config"], help_heading = "Settings")]
    pub all_settings: bool,
    /// Of the settings, show those whose names hold this text
    #[arg(short = 'F', value_name = "TEXT", requires = "config", help_heading = "Settings")]
    pub filter: Option<String>,

    #[command(flatten)]
    pub objects: Objects,

    /// Show the workers, endpoints and counters of a process that runs with UCX_INSPECT=y
    #[arg(long, group = "topic", help_heading = "A live process")]
    pub pid: Option<u32>,
    /// With --pid alone, print the counters as Prometheus text
    #[arg(long, requires = "pid", help_heading = "A live process")]
    #[arg(conflicts_with_all = ONLY_AS_TEXT, conflicts_with_all = ["check", "devices", "json"])]
    pub prometheus: bool,
    /// With --pid, -d or --check, print JSON
    #[arg(long, requires = "has_json", conflicts_with_all = ONLY_AS_TEXT)]
    pub json: bool,

    #[command(flatten)]
    pub manuals: ManualFlags,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The library's objects")]
pub(super) struct Objects {
    /// Show a context
    #[arg(short = 'p', group = "topic")]
    pub context: bool,
    /// Show a worker
    #[arg(short = 'w', group = "topic")]
    pub worker: bool,
    /// Show an endpoint's lanes and thresholds, and why the other transports are not used
    #[arg(short = 'e', group = "topic")]
    pub endpoint: bool,
    /// Show an allocation of this size
    #[arg(short = 'm', value_name = "SIZE[,TYPE]", group = "topic", value_parser = allocation)]
    pub memory: Option<(usize, MemoryType)>,
    /// The features: t tags, m active messages, s streams, r put and get, a atomics, w wake-up
    #[arg(short = 'u', value_name = "LETTERS", default_value = "tmsra", value_parser = letters)]
    pub features: Features,
    /// The expected number of endpoints
    #[arg(short = 'n', value_name = "COUNT", default_value = "1", value_parser = units::count)]
    pub endpoints: u64,
    #[arg(short = 'N', hide = true, value_parser = endpoints_on_a_node)]
    _on_a_node: Option<()>,
    /// The kinds of device that the context may use
    #[arg(short = 'D', default_value = "all")]
    pub kind: Kind,
    /// With -e, where the peer is
    #[arg(short = 'P', default_value = "self")]
    pub peer: PeerLocation,
    /// With -e, connect through a listener on this address of the host's
    #[arg(short = 'A', value_name = "IP", requires = "endpoint")]
    pub address: Option<IpAddr>,
    /// With -A, insist that the address is IPv6
    #[arg(short = '6', requires = "address")]
    pub ipv6: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Kind {
    All,
    Shm,
    Net,
    #[value(name = "self")]
    Itself,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum PeerLocation {
    /// The worker itself
    #[value(name = "self")]
    Itself,
    /// Another worker on this host
    Intra,
    /// A worker that only the network reaches
    Inter,
}

fn letters(text: &str) -> Result<Features, String> {
    let refuse = |letter, why| Err(format!("the feature '{letter}' is not supported: {why}"));
    let feature = |letter| match letter {
        't' => Ok(Features::TAG),
        'm' => Ok(Features::AM),
        's' => Ok(Features::STREAM),
        'r' => Ok(Features::RMA),
        'a' => Ok(Features::ATOMIC),
        'w' => Ok(Features::WAKEUP),
        // UCX's letter for error handling is accepted, since that is always on.
        'e' => Ok(Features::empty()),
        'x' => refuse(letter, "ucx-rs exports no memory handle; a peer uses a region's key"),
        'd' => refuse(letter, NO_GPU_KERNELS),
        _ => Err(format!("there is no feature '{letter}'; the choices: t, m, s, r, a, w, e")),
    };
    text.chars().map(feature).collect()
}

fn allocation(text: &str) -> Result<(usize, MemoryType), String> {
    let (size, kind) = text.split_once(',').unwrap_or((text, "host"));
    match values::memory(kind)? {
        Memory(Err(name)) => Err(format!("{name} memory is not supported: {ONLY_CUDA}")),
        Memory(Ok([kind, _])) => Ok((units::size(size)?, kind)),
    }
}

fn endpoints_on_a_node(text: &str) -> Result<(), String> {
    match units::count(text)? {
        0 | 1 => Ok(()),
        _ => {
            Err("-N above 1 is not supported: lane selection does not share a device's bandwidth \
                  among the processes of a node"
                .into())
        }
    }
}
