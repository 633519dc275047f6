//! The `UCX_*` settings of this layer.
#![forbid(unsafe_code)]

use std::time::Duration;

use ucs::config::{Auto, Config, Description, Keyed, PortRange, Setting, Size, Value, choices};
use uct::filter::{Devices, Transports};
use uct::socket::Keepalive;

use crate::tls::Encryption;

choices! {
    /// How the data of a rendezvous moves.
    pub enum Scheme {
        Auto = "auto",
        Get = "get_zcopy" | "get_ppln" | "rkey_ptr",
        Send = "am",
        Put = "put_zcopy" | "put_ppln"
    }
}

impl Scheme {
    /// Whether the sender moves all data.
    pub(crate) fn is_pushed(self) -> bool {
        matches!(self, Self::Send | Self::Put)
    }
}

/// Whether the threshold tables are printed. All of them are in use, and none has a name that
/// UCX's patterns could choose, so `used` and a pattern mean `y`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProtocolInfo {
    No,
    Yes,
}

impl Value for ProtocolInfo {
    const SYNTAX: &'static str = "y or n; auto means n, and used or a pattern with * means y";

    fn parse(text: &str) -> Result<Self, String> {
        let is_on = match text.to_ascii_lowercase().as_str() {
            "auto" => false,
            word => word == "used" || word.contains('*') || bool::parse(word)?,
        };
        Ok(if is_on { Self::Yes } else { Self::No })
    }
}

choices! {
    /// Who carries out atomic operations on this context's memory.
    pub enum AtomicMode {
        Guess = "guess",
        Cpu = "cpu",
        Device = "device"
    }
}

/// Declares each setting once: as a field, as a way to read it, and as a line of the manual.
macro_rules! settings {
    ($($field:ident: $type:ty = $name:literal, $default:literal, $doc:literal;)*) => {
        /// The values, read when the context is built.
        #[derive(Debug)]
        pub(crate) struct Settings {
            $(pub $field: $type,)*
            pub keepalive: Option<Keepalive>,
            pub encryption: Option<Encryption>,
        }

        impl Settings {
            pub(crate) const DESCRIPTIONS: &[Description] =
                &[$(Setting::<$type>::new($name, $default, $doc).description(),)* Keepalive::DESCRIPTION];

            pub(crate) fn read(config: &Config) -> ucs::Result<Self> {
                Ok(Self {
                    $($field: Setting::new($name, $default, $doc).read(config)?,)*
                    keepalive: Keepalive::read(config)?,
                    encryption: Encryption::read(config)?,
                })
            }
        }
    };
}

impl Settings {
    /// The names in `UCX_TLS` of staging, and of copies between the GPU memory of one host.
    pub(crate) const CUDA: [&str; 2] = ["cuda_copy", "cuda_ipc"];

    /// Staging is the only way for some data, so it is off only if it has been left out by name.
    pub(crate) fn allows_cuda(&self) -> bool {
        !self.transports.excludes(Self::CUDA[0])
    }

    pub(crate) fn check_cuda_ipc(&self) -> ucs::Result<()> {
        if self.transports.allows(Self::CUDA[1]) {
            return Ok(());
        }
        Err(ucs::error!(NoDevice, "UCX_TLS={} leaves {} out", self.transports, Self::CUDA[1]))
    }
}

settings! {
    transports: Transports = "TLS", "all",
        "The transports to use. Aliases: sm and shm mean shm and cma; posix, sysv and mm mean shm; \
         cuda means cuda_copy and cuda_ipc. A backslash before a name bypasses the aliases.";
    network_devices: Devices = "NET_DEVICES", "all", "The network devices to use.";
    shared_memory_devices: Devices = "SHM_DEVICES", "all", "The shared-memory devices to use.";
    self_devices: Devices = "SELF_DEVICES", "all", "The devices for a worker's traffic to itself.";
    warn_of_absences: bool = "WARN_INVALID_CONFIG", "y",
        "Warn if a setting names a transport or device that cannot be used here.";
    expected_endpoints: Auto<usize> = "NUM_EPS", "auto",
        "How many endpoints a worker will have, in place of the program's own estimate. Transports \
         that scale that far are preferred.";
    copy_threshold: Auto<Size> = "BCOPY_THRESH", "auto",
        "The size from which messages are packed instead of sent as short ones.";
    zero_copy_threshold: Auto<Size> = "ZCOPY_THRESH", "auto",
        "The size from which data is sent from the caller's memory, where the transport can.";
    rendezvous_threshold: Keyed<Auto<Size>> = "RNDV_THRESH", "auto",
        "The size from which a message is a rendezvous: its data moves once it has been matched.";
    rendezvous_scheme: Scheme = "RNDV_SCHEME", "auto",
        "Who moves the data of a rendezvous. With get_zcopy, get_ppln or rkey_ptr the receiver \
         reads it, if a lane can. With am the sender sends it. With put_zcopy or put_ppln the \
         sender's RDMA adapter writes it, and otherwise the sender sends it.";
    collapses_pages: bool = "COLLAPSE_PAGES", "y",
        "Whether memory that has been in many large transfers is moved to transparent huge pages, \
         where the system gives those only on request. The kernel then copies it twice as fast.";
    max_rails: usize = "MAX_RNDV_RAILS", "2",
        "The most network devices over which the data of one large message, put or get, \
         or of a list of blocks, is striped.";
    fails_over: bool = "FAILOVER", "y",
        "Whether a connection with more than one network path keeps what it sends until that has \
         arrived, and goes on over another path when one breaks. RC on demand needs this too.";
    atomic_mode: AtomicMode = "ATOMIC_MODE", "guess",
        "Who carries out atomic operations on this process's memory. With cpu, the processor. \
         With guess, also an adapter whose atomics agree with the processor's; in C, the adapter \
         alone if it is the only way to other hosts. With device, the \
         first adapter that has atomics, for every peer, and the processor only if there is none.";
    unexpected_limit: Auto<Size> = "MAX_UNEXPECTED", "auto",
        "The memory that a worker spends on messages and stream data for which no receive is \
         posted, and on active messages that handlers keep. Past it, the peers that hold more than their share send only headers until \
         their messages are matched, and their streams pause. 'auto' is 256M, of which one \
         unread stream may take 4M, or inf under the C library.";
    overrun_limit: Size = "MAX_OVERRUN", "1G",
        "The memory that one connection may make a worker spend beyond UCX_MAX_UNEXPECTED: on \
         headers, on what was under way, or on one eager message. At half of it the sender \
         pauses altogether, and past it the connection fails.";
    connect_timeout: Auto<Duration> = "CONNECT_TIMEOUT", "auto",
        "How long making a connection may take. With 'auto', the peer's host has 30s to answer \
         (10m in C without error handling), and a peer that is stopped or busy is waited for.";
    close_timeout: Duration = "CLOSE_TIMEOUT", "inf",
        "How long closing an endpoint waits for a live peer to take the remaining data.";
    watchdog: Duration = "WATCHDOG", "inf",
        "Operations that have been pending for this long are listed in a warning, with what each \
         waits for. So is a worker that has not progressed for this long.";
    socket_folder: String = "POSIX_DIR", "",
        "A folder in which workers also listen, so that containers on one host which have it in \
         common, but not their network, can share memory.";
    port_range: PortRange = "TCP_PORT_RANGE", "0", "The TCP ports on which workers may listen.";
    protocol_info: ProtocolInfo = "PROTO_INFO", "n",
        "Whether to print, on standard error, the lanes and thresholds of each new kind of \
         endpoint.";
    inspect: bool = "INSPECT", "n",
        "Whether the same user may read this process's counters with ucx-info --pid.";
}
