//! The command line of `ucx-perftest`.

use std::net::IpAddr;
use std::path::Path;

use clap::{ArgAction, Parser};
use ucs::config::Size;
use ucs::{Result, error};

use crate::catalog::{Layer, Operation, Pattern, Test};
use crate::console;
use crate::driver::Schedule;
use crate::parameters::{Layout, Parameters};
use crate::report::Style;

const DEFAULT_PORT: u16 = 13337;

/// The flags that only UCX's `ucx_perftest` has.
pub(crate) const UNSUPPORTED: &[(&str, &str)] = &[
    ("-b", "batch files"),
    ("-T", "threads"),
    ("-M", "thread mode"),
    ("-l", "loopback in one process"),
    ("-U", "probing before each receive"),
    ("-I", "wake-up"),
    ("-E", "wait mode"),
    ("-r", "stream receive mode"),
    ("-i", "segment stride"),
    ("-o", "a responder that does not progress"),
    ("-B", "non-blocking registration"),
    ("-e", "error handling mode"),
    ("-z", "pre-registered memory"),
    ("-A", "asynchronous progress mode"),
    ("-g", "offload daemon"),
    ("-G", "offload daemon"),
    ("--daemon-local", "offload daemon"),
    ("--daemon-remote", "offload daemon"),
    ("-P", "launch by MPI"),
    ("-K", "set-up over management datagrams"),
    ("-a", "GPU devices"),
    ("-L", "GPU cooperation level"),
    ("-F", "GPU flow window"),
    ("-Y", "GPU channel mode"),
];

/// Measures latency, bandwidth and message rate between two processes. With a test alone, it starts
/// its own peer. With a host it is the client, and sends the test to the server there. With
/// --listen, with -p and no host, or with no test, it is the server.
#[derive(Debug, Parser)]
#[command(
    name = "ucx-perftest",
    after_help = Test::help(),
    args_override_self = true
)]
pub(crate) struct Arguments {
    /// The server's name or address
    host: Option<String>,
    /// The test to run, from the list below
    #[arg(short = 't', value_parser = Test::named)]
    test: Option<Test>,
    /// Bytes in a message, such as 8 or 1M
    #[arg(short = 's', default_value = "8", value_parser = size, allow_hyphen_values = true)]
    size: usize,
    /// Iterations, such as 1000 or 1e6; 0 for no end
    #[arg(short = 'n', value_name = "COUNT", default_value = "1000000", value_parser = count)]
    #[arg(allow_hyphen_values = true)]
    iterations: u64,
    /// Warm-up iterations, cut short after 100 ms
    #[arg(short = 'w', value_name = "COUNT", default_value = "10000", value_parser = count)]
    warm_up: u64,
    /// Operations that may be incomplete at once [default: 32 in *_bw but am_bw, else 1]
    #[arg(short = 'O', value_name = "COUNT", value_parser = count)]
    window: Option<u64>,
    /// Check every payload
    #[arg(short = 'V')]
    checked: bool,
    /// Memory type, for both sides or for each: host
    #[arg(short = 'm', value_name = "TYPE", value_parser = memory_type)]
    _memory_type: Option<()>,
    /// CPUs to run on; with its own peer, one for each side
    #[arg(short = 'c', value_name = "CPU,...", value_delimiter = ',', action = ArgAction::Set)]
    pub cpus: Vec<usize>,

    /// Be the server, on every address or on one
    #[arg(long, value_name = "IP", require_equals = true, conflicts_with = "host")]
    #[arg(help_heading = "Connection")]
    listen: Option<Option<IpAddr>>,
    /// The server's TCP port; 0 lets the server pick one [default: 13337]
    #[arg(short = 'p', help_heading = "Connection")]
    port: Option<u16>,
    /// Meet over IPv6 only
    #[arg(short = '6', help_heading = "Connection")]
    pub ipv6_only: bool,

    /// The percentile in the first column of times
    #[arg(short = 'R', default_value = "50", value_parser = rank, help_heading = "Output")]
    rank: f64,
    /// Print the final row only
    #[arg(short = 'f', help_heading = "Output")]
    final_only: bool,
    /// Print CSV
    #[arg(short = 'v', help_heading = "Output")]
    csv: bool,
    /// Separate thousands in the table
    #[arg(short = 'N', help_heading = "Output")]
    separators: bool,
    /// Add the protocol to the rows
    #[arg(short = 'X', help_heading = "Output")]
    with_protocol: bool,
    /// Print no errors or notes
    #[arg(short = 'q', help_heading = "Output")]
    pub quiet: bool,

    /// The transport [default: the best that UCX_TLS allows]
    #[arg(short = 'x', help_heading = "uct tests")]
    transport: Option<String>,
    /// The device [default: the best that the settings allow]
    #[arg(short = 'd', help_heading = "uct tests")]
    pub device: Option<String>,
    /// short, bcopy or zcopy [default: the first that carries the size]
    #[arg(short = 'D', value_parser = layout, help_heading = "uct tests")]
    layout: Option<Choice>,
    /// Messages by which am_bw may run ahead of the receiver
    #[arg(short = 'W', value_name = "COUNT", default_value = "127", value_parser = count)]
    #[arg(help_heading = "uct tests")]
    flow_window: u64,

    /// Bytes of an active message's header [default: in uct, 8 of the size; in ucp, 0 more]
    #[arg(short = 'H', value_name = "SIZE", value_parser = size, help_heading = "Message tests")]
    header: Option<usize>,
    /// Copy each active message out of the transport's memory
    #[arg(short = 'y', help_heading = "Message tests")]
    copy_out: bool,
    /// Receive with a wildcard tag
    #[arg(short = 'C', help_heading = "Message tests")]
    wildcard: bool,

    /// Be the peer that a client started, connected through standard input
    #[arg(long, hide = true)]
    own_peer: bool,
    /// Send this message of the client's with one wrong byte, to show that -V sees it
    #[arg(long, hide = true, requires = "checked")]
    corrupt_client: Option<u64>,
    /// The same for a message of the server's
    #[arg(long, hide = true, requires = "checked")]
    corrupt_server: Option<u64>,
}

/// A value of `-D`: `None` is `contig`, the one layout of ucp tests.
#[derive(Clone, Copy, Debug)]
struct Choice(Option<Layout>);

/// What this process is to do.
#[derive(Debug, PartialEq)]
pub(crate) enum Role<'a> {
    /// Start a peer, and be its client.
    Alone(Test),
    /// Serve the process that started this one.
    OwnPeer,
    Client(Test, &'a str),
    Server(Option<IpAddr>),
}

impl Arguments {
    /// `program` is the name under which this process was run.
    pub(crate) fn role(&self, program: &Path) -> Result<Role<'_>> {
        // Scripts written for UCX start the server with the same flags as the client.
        let as_ucx = program.file_name().is_some_and(|name| name == "ucx_perftest");
        let serves = self.listen.is_some() || self.port.is_some() || as_ucx;
        Ok(match (self.test, &self.host) {
            _ if self.own_peer => Role::OwnPeer,
            (Some(test), Some(host)) => Role::Client(test, host),
            (Some(test), None) if !serves => Role::Alone(test),
            (_, None) => Role::Server(self.listen.flatten()),
            (None, Some(host)) => {
                let tests = Test::help();
                return Err(error!(InvalidParam, "a client of {host:?} needs -t TEST.\n{tests}"));
            }
        })
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }

    /// The parameters for `test`, with a warning for each flag that does not apply to it.
    pub(crate) fn parameters(&self, test: Test) -> Parameters {
        let is_uct = test.layer == Layer::Transport;
        let is_active = test.operation == Operation::ActiveMessage;
        let is_ping_pong = test.pattern == Pattern::PingPong;
        let layout = self.layout.and_then(|Choice(layout)| layout);
        for (ignored, flag, reason) in [
            (self.transport.is_some() && !is_uct, "-x", "set UCX_TLS"),
            (self.device.is_some() && !is_uct, "-d", "set UCX_NET_DEVICES"),
            (layout.is_some() && !is_uct, "-D", "ucp picks the protocol"),
            (self.window > Some(1) && is_ping_pong, "-O", "a ping-pong has a window of 1"),
            (self.header.is_some() && !is_active, "-H", "it is for active messages"),
            (self.copy_out && !is_active, "-y", "it is for active messages"),
            (self.wildcard && test.operation != Operation::Tag, "-C", "it is for tags"),
        ] {
            if ignored {
                console::note(format_args!("warning: {} ignores {flag}; {reason}", test.name));
            }
        }
        Parameters {
            test,
            size: self.size,
            // As in UCX, 0 stands for the default.
            window: self.window.filter(|&count| count > 0 && !is_ping_pong).unwrap_or(test.window),
            flow_window: self.flow_window,
            header: self.header.unwrap_or(if is_uct { self.size.min(8) } else { 0 }),
            layout: layout.filter(|_| is_uct),
            transport: self.transport.clone().filter(|_| is_uct),
            device: self.device.clone().filter(|_| is_uct),
            wildcard: self.wildcard,
            copy_out: self.copy_out,
            checked: self.checked,
            corrupt: [self.corrupt_client, self.corrupt_server],
        }
    }

    pub(crate) fn schedule(&self) -> Schedule {
        let iterations = if self.iterations == 0 { u64::MAX } else { self.iterations };
        Schedule { warm_up: self.warm_up, iterations }
    }

    pub(crate) fn style(&self) -> Style {
        let Self { rank, final_only, csv, separators, with_protocol, .. } = *self;
        Style { rank, final_only, csv, separators, with_protocol }
    }
}

fn size(text: &str) -> Result<usize, String> {
    if text.contains([',', ':']) {
        return Err("lists of segments are not supported; give one size, such as 8 or 1M".into());
    }
    match text.parse() {
        Ok(Size(usize::MAX)) | Err(_) => {
            Err("expected a whole number of bytes, with an optional K, M, G or T".into())
        }
        Ok(Size(bytes)) => Ok(bytes),
    }
}

fn count(text: &str) -> Result<u64, String> {
    // Above 2^53 a float no longer holds every whole number.
    let is_exact = |number: &f64| number.fract() == 0.0 && (0.0..=2f64.powi(53)).contains(number);
    let scientific = || text.parse().ok().filter(is_exact).map(|number| number as u64);
    let count = text.parse().ok().or_else(scientific);
    count.ok_or_else(|| "expected a whole number, such as 1000 or 1e6".into())
}

fn rank(text: &str) -> Result<f64, String> {
    let rank = text.parse().ok().filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or_else(|| "expected a percentile from 0 to 100".into())
}

fn memory_type(text: &str) -> Result<(), String> {
    match text {
        "host" | "host,host" => Ok(()),
        _ => Err("that memory type is not supported; the only one is host".into()),
    }
}

fn layout(text: &str) -> Result<Choice, String> {
    match Layout::ALL.into_iter().find(|layout| layout.to_string() == text) {
        None if !matches!(text, "contig" | "contig,contig") => {
            Err("that layout is not supported; the choices: short, bcopy, zcopy, contig".into())
        }
        layout => Ok(Choice(layout)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Arguments {
        Arguments::try_parse_from(line.split(' ')).unwrap()
    }

    #[test]
    fn counts_may_be_scientific_but_must_be_whole() {
        assert_eq!(count("1e6"), Ok(1_000_000));
        assert_eq!(count("2.5E3"), Ok(2500));
        assert_eq!(count("18446744073709551615"), Ok(u64::MAX));
        for text in ["", "-1", "1.5", "1e-1", "1e30", "inf", "nan", "12abc"] {
            assert!(count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_role_follows_the_flags_and_the_name() {
        let test = Test::named("get").unwrap();
        for (line, role) in [
            ("ucx-perftest -t get", Role::Alone(test)),
            ("ucx-perftest -t get node7 -p 9", Role::Client(test, "node7")),
            ("/bin/ucx_perftest node7 -t get", Role::Client(test, "node7")),
            ("ucx-perftest", Role::Server(None)),
            ("ucx-perftest -6", Role::Server(None)),
            ("ucx-perftest -t get -p 9", Role::Server(None)),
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
        let arguments = parse("ucx-perftest -s 1 -c 0,1 -s 1M -c 2");
        assert_eq!((arguments.size, arguments.cpus), (1 << 20, vec![2]));
    }
}
