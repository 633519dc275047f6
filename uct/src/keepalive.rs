//! Noticing that the host behind a TCP socket has fallen silent.
//!
//! The kernel's own time-outs do not serve. `TCP_USER_TIMEOUT` kills a live peer that is not
//! reading, and a few lost probes in a row are common on a lossy path. So the kernel only sends the
//! probes, and a [`Watch`] decides. Any segment from the peer, even a probe, is a sign of life.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::net::sockopt;

use crate::socket::Keepalive;

/// The silence that a socket without a [`Watch`] survives. The kernel repeats unacknowledged bytes
/// for longer than this.
pub const LONG_SILENCE: Duration = Duration::from_secs(600);

/// The kernel's largest count of probes. It also tells a transport which sockets to watch.
const WATCHED_PROBES: u32 = 127;
const UNWATCHED_PROBES: u32 = 30;

/// The option that limits the time between two probes of a full window, from Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

const SECOND: Duration = Duration::from_secs(1);

/// Has the kernel probe `socket` while it is idle: often enough for a [`Watch`] with `keepalive`,
/// and without that so rarely that the kernel gives up after [`LONG_SILENCE`].
pub fn start_probes(socket: impl AsFd, keepalive: Option<Keepalive>) -> io::Result<()> {
    let (interval, count) = match keepalive {
        Some(keepalive) => (period(keepalive).max(SECOND), WATCHED_PROBES),
        None => (LONG_SILENCE / UNWATCHED_PROBES, UNWATCHED_PROBES),
    };
    let idle = keepalive.map_or(interval, |keepalive| (keepalive.step / 2).max(SECOND));
    let whole_seconds = |time: Duration| Duration::from_secs(time.as_secs());
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepintvl(&socket, whole_seconds(interval))?;
    sockopt::set_tcp_keepcnt(&socket, count)?;
    Ok(sockopt::set_tcp_keepidle(&socket, whole_seconds(idle))?)
}

/// Whether [`start_probes`] has prepared `socket` for a [`Watch`].
pub fn is_watched(socket: impl AsFd) -> bool {
    sockopt::tcp_keepcnt(socket) == Ok(WATCHED_PROBES)
}

/// The time between two calls of [`Watch::is_silent`].
pub fn period(keepalive: Keepalive) -> Duration {
    keepalive.step / 4
}

/// Whether the kernel has retransmitted or probed repeatedly, with no answer.
pub fn is_unanswered(socket: impl AsFd) -> bool {
    let state = State::of(socket);
    state.retransmits.max(state.probes) >= 2
}

/// When a socket last received a segment.
#[derive(Debug, Default)]
pub struct Watch {
    /// The count of segments, and when it was first seen.
    heard: Option<(u32, Instant)>,
    is_probing_often: bool,
    /// Whether the peer's kernel probes at least as often as ours, unless it has bytes to send.
    peer_probes: bool,
    /// Whether bytes have lain unread during this silence, so that the peer may be waiting for room.
    may_block_peer: bool,
}

impl Watch {
    /// A watch of a socket whose peer, if `peer_probes`, has a keepalive time no longer than ours.
    pub fn new(peer_probes: bool) -> Self {
        Self { peer_probes, ..Self::default() }
    }

    /// Whether the peer has been probed repeatedly, and has been silent for the whole time-out.
    pub fn is_silent(&mut self, socket: impl AsFd, keepalive: Keepalive, now: Instant) -> bool {
        let State { retransmits, probes, unsent_bytes, segments_in, .. } = State::of(&socket);
        self.may_block_peer &= self.heard.take_if(|(count, _)| *count != segments_in).is_none();
        self.may_block_peer |= unsent_bytes > 0 && rustix::io::ioctl_fionread(&socket) != Ok(0);
        let silence = now - self.heard.get_or_insert((segments_in, now)).1;
        // The kernel probes a full window as rarely as every two minutes. A lower limit also makes
        // it drop the data of a process that has exited, so that limit lasts only while in doubt.
        let is_in_doubt = unsent_bytes > 0 && probes > 0 && silence >= period(keepalive);
        if std::mem::replace(&mut self.is_probing_often, is_in_doubt) != is_in_doubt {
            limit_probe_interval(
                &socket,
                if is_in_doubt { period(keepalive) } else { Duration::MAX },
            );
        }
        let enough_probes = (keepalive.patience().as_secs() / 2).min(8) as u8;
        // Behind a full window our next probe may be minutes away, but the peer's should still come.
        let misses_probes = unsent_bytes > 0 && self.peer_probes && !self.may_block_peer;
        silence >= keepalive.patience()
            && (retransmits >= 2 || probes >= enough_probes || misses_probes)
    }
}

/// The start of the kernel's `tcp_info`, of which the C library's type has less.
#[repr(C)]
struct State {
    _states: [u8; 2],
    retransmits: u8,
    probes: u8,
    _times_and_windows: [u32; 25],
    _rates_and_byte_counts: [u64; 4],
    _segments_out: u32,
    segments_in: u32,
    unsent_bytes: u32,
}

impl State {
    /// Reads the state. If that fails it is all zeros, which stand for a healthy socket.
    fn of(socket: impl AsFd) -> Self {
        // SAFETY: The state has only integers.
        let mut state: Self = unsafe { std::mem::zeroed() };
        let (socket, mut size) = (socket.as_fd().as_raw_fd(), size_of::<Self>() as _);
        // SAFETY: The call writes at most `size` bytes.
        unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut state).cast(),
                &mut size,
            )
        };
        state
    }
}

/// An older kernel refuses the option, and keeps its own limit.
fn limit_probe_interval(socket: impl AsFd, time: Duration) {
    let millis = time.as_millis().clamp(1000, 120_000) as libc::c_int;
    let (socket, size) = (socket.as_fd().as_raw_fd(), size_of_val(&millis) as _);
    // SAFETY: The call reads `size` bytes.
    unsafe {
        libc::setsockopt(socket, libc::SOL_TCP, TCP_RTO_MAX_MS, (&raw const millis).cast(), size)
    };
}
