//! The flags that describe one test. A line of a batch file may hold these, and no others.

use std::time::Duration;

use clap::Args;
use ucs::{Result, error};

use super::values;
use super::values::{
    Background, DataLayout, ErrorHandling, Memory, MessageSize, Sizes, StreamReceive, Threads, Wait,
};
use crate::base::units::{count, size};
use crate::base::{Layer, Operation, Pattern, Test};

use crate::options::parameters::{Layout, MemoryType, Parameters, ThreadMode};

pub(crate) const NO_GPU_KERNELS: &str = "no GPU kernel can call ucx-rs; -m cuda sends GPU memory";
pub(crate) const ONLY_CUDA: &str = "ucx-rs moves host, cuda and cuda-managed memory";

#[derive(Clone, Debug, Args)]
pub(crate) struct TestFlags {
    /// The test to run, from the list below
    #[arg(short = 't', value_parser = Test::named)]
    pub test: Option<Test>,
    /// Bytes in a message, such as 8, 1.5K or 1M, and 4 or 8 for an atomic; or in each of its segments,
    /// such as 16,48,1K:4, where :4 repeats
    #[arg(short = 's', default_value = "8", value_parser = values::message_size)]
    #[arg(allow_negative_numbers = true)]
    size: MessageSize,
    /// Run at each power of two in a range of sizes, such as 8:4M, over one connection. Implies -f
    #[arg(long, value_name = "FROM:TO", value_parser = values::sweep, overrides_with = "size")]
    sweep: Option<Sizes>,
    /// Iterations, such as 1000 or 1e6; 0 for no end [default: 1000000; in a sweep, 1 GiB's
    /// worth, from 16 to 100000]
    #[arg(short = 'n', value_name = "COUNT", value_parser = count, allow_negative_numbers = true)]
    iterations: Option<u64>,
    /// Run each size for this long, such as 10s, or until -n is reached. With --fabric, the time
    /// for each direction of a pair [default there: 100ms]
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    pub duration: Option<Duration>,
    /// Warm-up iterations, cut short after 100 ms
    #[arg(short = 'w', value_name = "COUNT", default_value = "10000", value_parser = count)]
    pub warm_up: u64,
    /// Operations that may be incomplete at once, and receives that are kept posted [default: 32 in *_bw
    /// but am_bw and stream_bw, else 1; in a scenario 256, or what 64 MiB holds]
    #[arg(short = 'O', value_name = "COUNT", value_parser = count)]
    pub window: Option<u64>,
    /// Threads on each side, each with its own worker
    #[arg(short = 'T', value_name = "COUNT", default_value = "1", value_parser = values::threads)]
    threads: Threads,
    /// Have one worker talk to itself. An iteration is then one operation, in a ping-pong too
    #[arg(short = 'l')]
    pub loopback: bool,
    /// Check every payload
    #[arg(short = 'V')]
    pub checked: bool,
    /// The percentile in the first column of times
    #[arg(short = 'R', default_value = "50", value_parser = values::rank)]
    pub rank: f64,
    /// Do not progress the target of puts, gets and atomics. Emulated ones need that, and refuse it
    #[arg(short = 'o')]
    unattended: bool,
    /// Print no errors, notes or progress
    #[arg(short = 'q')]
    pub quiet: bool,

    /// uct: short, shortiov, bcopy or zcopy [default: the first that carries the size].
    /// ucp: SENDER[,RECEIVER] of contig and iov, or list to put or get the segments as a list of
    /// blocks [default: contig]
    #[arg(short = 'D', value_parser = values::data_layout, help_heading = "Memory")]
    layout: Option<DataLayout>,
    /// Bytes from the start of one segment to the next; 0 for no gaps
    #[arg(short = 'i', default_value = "0", value_parser = size, help_heading = "Memory")]
    stride: usize,
    /// Memory type, for both buffers or as SEND,RECEIVE: host, cuda or cuda-managed. GPU memory is on
    /// the first device of CUDA_VISIBLE_DEVICES, and is not for atomics, scenarios, --safe-api or
    /// -r recv_data
    #[arg(short = 'm', value_name = "TYPE", value_parser = values::memory, help_heading = "Memory")]
    memory: Option<Memory>,
    /// Leave the buffers' pages to be faulted in on demand
    #[arg(short = 'B', help_heading = "Memory")]
    on_demand: bool,
    /// Take the buffers from the program's heap [default: the library allocates them]
    #[arg(long, help_heading = "Memory")]
    user_memory: bool,
    /// Use registered buffers, as every test does without --user-memory
    #[arg(short = 'z', help_heading = "Memory")]
    _registered: bool,

    /// The transport. posix means shm; cma runs only puts and gets, from the heap, and needs a second
    /// transport to connect the sides [default: the best that UCX_TLS allows]
    #[arg(short = 'x', help_heading = "uct tests")]
    transport: Option<String>,
    /// The device [default: the best that the settings allow]
    #[arg(short = 'd', help_heading = "uct tests")]
    pub device: Option<String>,
    /// Messages by which am_bw may run ahead of the receiver
    #[arg(short = 'W', value_name = "COUNT", default_value = "127", value_parser = count)]
    #[arg(help_heading = "uct tests")]
    flow_window: u64,
    /// Either names the library's one service thread
    #[arg(short = 'A', value_name = "MODE", help_heading = "uct tests")]
    background: Option<Background>,

    /// The workers' thread mode. UCX's default is serialized
    #[arg(short = 'M', value_name = "MODE", default_value = "single", help_heading = "ucp tests")]
    thread_mode: ThreadMode,
    /// Enable wake-up in the context
    #[arg(short = 'I', help_heading = "ucp tests")]
    wake_up: bool,
    /// How to wait; sleep implies -I. A direct put wakes nobody, so ucp_put_lat sleeps only if emulated
    #[arg(short = 'E', value_name = "MODE", default_value = "poll", help_heading = "ucp tests")]
    wait: Wait,
    /// Handle a peer's failure, as every endpoint does. The benchmark's own socket does not fail over
    #[arg(short = 'e', value_name = "MODE", require_equals = true, help_heading = "ucp tests")]
    error_handling: Option<Option<ErrorHandling>>,

    /// Bytes of an active message's header [default: in uct, 8 of the size; in ucp, 0 more]
    #[arg(short = 'H', value_name = "SIZE", value_parser = size, help_heading = "Message tests")]
    header: Option<usize>,
    /// Copy each active message out of the transport's memory
    #[arg(short = 'y', help_heading = "Message tests")]
    copy_out: bool,
    /// Receive with a wildcard tag
    #[arg(short = 'C', help_heading = "Message tests")]
    wildcard: bool,
    /// Probe for each tagged message before receiving it, so that it arrives unexpected
    #[arg(short = 'U', help_heading = "Message tests")]
    probes: bool,
    /// Send and receive tagged messages with the safe Rust API [default: the raw one]
    #[arg(long, help_heading = "Message tests")]
    safe_api: bool,
    /// Receive a stream into a buffer, or take the library's own
    #[arg(short = 'r', value_name = "MODE", default_value = "recv")]
    #[arg(help_heading = "Message tests")]
    stream_receive: StreamReceive,

    /// Send this message of the client's with one wrong byte, to show that -V sees it
    #[arg(long, hide = true)]
    pub corrupt_client: Option<u64>,
    /// Send this message of the server's with one wrong byte
    #[arg(long, hide = true)]
    corrupt_server: Option<u64>,

    #[command(flatten)]
    unsupported: UnsupportedFlags,
}

/// UCX's flags for what this library does not have. They are parsed, so that a batch line with one
/// is skipped and the file is still good.
#[derive(Clone, Debug, Args)]
struct UnsupportedFlags {
    #[arg(short = 'g', long, hide = true)]
    daemon_local: Option<String>,
    #[arg(short = 'G', long, hide = true)]
    daemon_remote: Option<String>,
    #[arg(short = 'K', hide = true)]
    management_port: Option<String>,
    #[arg(short = 'P', hide = true)]
    mpi: Option<String>,
    #[arg(short = 'a', hide = true)]
    accelerator: Option<String>,
    #[arg(short = 'L', hide = true)]
    cooperation: Option<String>,
    #[arg(short = 'F', hide = true)]
    accelerator_window: Option<String>,
    #[arg(short = 'Y', hide = true)]
    channel: Option<String>,
}

impl TestFlags {
    pub(crate) fn validate(&self) -> Result<()> {
        let (unsupported, memory) =
            (&self.unsupported, self.memory.and_then(|Memory(types)| types.err()));
        let no_daemon = "ucx-rs has no daemon to offload operations to";
        let refusals = [
            (memory.is_some(), &*format!("-m {}", memory.unwrap_or_default()), ONLY_CUDA),
            (unsupported.accelerator.is_some(), "-a (GPU devices)", NO_GPU_KERNELS),
            (unsupported.cooperation.is_some(), "-L (GPU cooperation level)", NO_GPU_KERNELS),
            (unsupported.accelerator_window.is_some(), "-F (GPU flow window)", NO_GPU_KERNELS),
            (unsupported.channel.is_some(), "-Y (GPU channel mode)", NO_GPU_KERNELS),
            (self.threads.has_blocks, "-T with GPU blocks", NO_GPU_KERNELS),
            (unsupported.daemon_local.is_some(), "-g (--daemon-local)", no_daemon),
            (unsupported.daemon_remote.is_some(), "-G (--daemon-remote)", no_daemon),
            (
                unsupported.management_port.is_some(),
                "-K (set-up over management datagrams)",
                "the sides meet over TCP; give the server's host",
            ),
            (
                unsupported.mpi.is_some(),
                "-P (launch by MPI)",
                "this program does not link MPI; start a server and a client",
            ),
            (
                self.background == Some(Background::Signal),
                "-A signal",
                "the library installs no signal handler, and does its background work on a thread",
            ),
        ];
        match refusals.into_iter().find(|&(is_given, ..)| is_given) {
            Some((_, flag, why)) => Err(error!(Unsupported, "{flag} is not supported: {why}")),
            None => Ok(()),
        }
    }

    /// The parameters for `test`. A flag that does not apply is left out, and is passed to `ignore`
    /// with the reason.
    pub(crate) fn parameters(
        &self,
        test: Test,
        mut ignore: impl FnMut(&str, &str),
    ) -> Result<Parameters> {
        self.validate()?;
        if self.sweep.is_some() && self.iterations == Some(0) && self.duration.is_none() {
            return Err(error!(
                InvalidParam,
                "with -n 0, --sweep would never leave its first size"
            ));
        }
        let mut honour = |is_given: bool, applies: bool, flag, reason| {
            if is_given && !applies {
                ignore(flag, reason);
            }
            is_given && applies
        };
        let (is_uct, is_ucp) = (test.layer == Layer::Transport, test.layer == Layer::Protocol);
        let is_active = test.operation == Operation::ActiveMessage;
        let is_stream = test.operation == Operation::Stream;
        let (for_ucp, for_tags) = ("it is for ucp tests", "it is for tags");
        let for_active = "it is for active messages";

        let takes_data = self.stream_receive == StreamReceive::RecvData;
        let takes_data = honour(takes_data, is_stream, "-r", "it is for streams");
        let (mut layout, mut gathers, mut scatters) = (None, false, false);
        let is_get = test.operation == Operation::Get;
        let has_list = is_ucp
            && (is_get || test.operation == Operation::Put && test.pattern != Pattern::PingPong);
        let is_list = matches!(self.layout, Some(DataLayout::List));
        let lists = honour(is_list, has_list, "-D list", "it is for ucp_put_bw and ucp_get");
        match self.layout {
            Some(DataLayout::List) => (gathers, scatters) = (lists && !is_get, lists && is_get),
            Some(DataLayout::Transport(choice)) => {
                layout = honour(true, is_uct, "-D", "ucp picks the protocol").then_some(choice);
                gathers = is_active && layout.is_some_and(Layout::takes_segments);
            }
            Some(DataLayout::Protocol { gathers: sender, scatters: receiver }) => {
                let applies = is_ucp && !test.is_atomic();
                if !honour(sender || receiver, applies, "-D iov", "its data is in one piece") {
                } else if is_get {
                    scatters = true;
                } else {
                    let has_sink = test.operation != Operation::Put && !takes_data;
                    gathers = sender;
                    scatters = honour(receiver, has_sink, "-D ...,iov", "it posts no receive");
                }
            }
            None => {}
        }
        let is_strided = honour(self.stride > 0, gathers || scatters, "-i", "-D names no segments");

        let Sizes(lengths) = &self.size.segments;
        let total = lengths.iter().try_fold(0usize, |sum, &length| sum.checked_add(length));
        let total = total.ok_or_else(|| error!(ExceedsLimit, "the sum of -s is too large"))?;
        let is_windowed = test.pattern != Pattern::PingPong;
        honour(self.window > Some(1), is_windowed, "-O", "a ping-pong has a window of 1");
        let sleeps = honour(self.wait == Wait::Sleep, is_ucp, "-E", for_ucp);
        let has_mode = honour(self.thread_mode != ThreadMode::Single, is_ucp, "-M", for_ucp);
        let has_safe_form =
            test.operation == Operation::Tag && !(gathers || scatters || self.probes);
        let for_plain_tags = "it is for tag_lat and tag_bw, without -U or -D iov";
        let mut memory =
            self.memory.and_then(|Memory(it)| it.ok()).unwrap_or([MemoryType::Host; 2]);
        if is_get {
            // As in UCX, the first type is that of the side which posts.
            memory.reverse();
        }
        Ok(Parameters {
            memory,
            test,
            sizes: self.sweep.clone().map_or(vec![total], |Sizes(sizes)| sizes),
            segments: if lengths.len() > 1 { lengths.clone() } else { Vec::new() },
            stride: if is_strided { self.stride } else { 0 },
            gathers,
            scatters,
            lists,
            layout,
            // As in UCX, 0 stands for the default.
            window: self.window.filter(|&count| count > 0 && is_windowed).unwrap_or(test.window),
            flow_window: self.flow_window,
            threads: self.threads.count,
            thread_mode: if has_mode { self.thread_mode } else { ThreadMode::Single },
            header: self.header.filter(|_| honour(true, is_active, "-H", for_active)),
            transport: self.transport.clone().filter(|_| honour(true, is_uct, "-x", "set UCX_TLS")),
            device: self
                .device
                .clone()
                .filter(|_| honour(true, is_uct, "-d", "set UCX_NET_DEVICES")),
            loopback: self.loopback,
            unattended: honour(self.unattended, test.is_one_sided(), "-o", "it is not one-sided"),
            on_demand: self.on_demand,
            user_memory: honour(self.user_memory, is_ucp, "--user-memory", for_ucp),
            safe_api: honour(self.safe_api, has_safe_form, "--safe-api", for_plain_tags),
            wake_up: honour(self.wake_up, is_ucp, "-I", for_ucp) || sleeps,
            sleeps,
            wildcard: honour(self.wildcard, test.is_tagged(), "-C", for_tags),
            probes: honour(self.probes, test.is_tagged(), "-U", for_tags),
            takes_data,
            copy_out: honour(self.copy_out, is_active, "-y", for_active),
            checked: self.checked,
            in_scenario: false,
            corrupt: [self.corrupt_client, self.corrupt_server],
        })
    }

    /// Says how `-s` was read, if it looks like a number with commas and `-D` asks for no segments.
    pub(crate) fn size_warning(&self) -> Option<String> {
        let MessageSize { segments: Sizes(lengths), ambiguous } = &self.size;
        let text = ambiguous.as_ref().filter(|_| self.layout.is_none())?;
        let sum = lengths.iter().fold(0usize, |sum, &length| sum.saturating_add(length));
        let parts: Vec<_> = lengths.iter().map(usize::to_string).collect();
        let (parts, whole) = (parts.join(" + "), text.replace(',', ""));
        Some(format!(
            "warning: -s {text} is a list of segments, as in UCX, so a message has {parts} = {sum} \
             bytes; for one number, write -s {whole}"
        ))
    }

    pub(crate) fn schedule(&self) -> Schedule {
        let Self { warm_up, duration, .. } = *self;
        let iterations = self.iterations.or(duration.map(|_| 0));
        Schedule { warm_up, iterations, duration, sweeps: self.sweeps() }
    }

    pub(crate) fn sweeps(&self) -> bool {
        self.sweep.is_some()
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub warm_up: u64,
    pub iterations: Option<u64>,
    pub duration: Option<Duration>,
    pub sweeps: bool,
}

impl Schedule {
    /// The iterations at `size`. `None` means that the test runs for its duration, or until it is
    /// interrupted.
    pub(crate) fn iterations(self, size: usize) -> Option<u64> {
        // About a gibibyte at each size, so that the largest do not take hours.
        let in_a_sweep = ((1 << 30) / size.max(1) as u64).clamp(16, 100_000);
        let count = self.iterations.unwrap_or(if self.sweeps { in_a_sweep } else { 1_000_000 });
        (count > 0).then_some(count)
    }
}
