//! A lane's socket, and the task that notices when its path has been cut.
//!
//! The kernel probes only idle sockets, and repeats unacknowledged bytes for a quarter of an hour.
//! `TCP_USER_TIMEOUT` would shorten that, but also kills a live peer that is not reading. So the
//! service thread reads each socket's state, and shuts down one on which nothing is answered.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_linger;
use rustix::net::{Shutdown, shutdown};
use ucs::event::{Task, Wait};
use ucs::fork::Fd;
use uct::socket::Keepalive;
use uct::transport::{Background, hung_up, spawn};
use uct::{Error, Result};

/// From Linux 6.15. Without it, a full window is probed as rarely as every two minutes.
const TCP_RTO_MAX_MS: libc::c_int = 44;

pub(crate) struct Socket {
    descriptor: Fd,
    is_cut: AtomicBool,
}

impl Socket {
    pub(crate) fn new(descriptor: Fd) -> Arc<Self> {
        Arc::new(Self { descriptor, is_cut: AtomicBool::new(false) })
    }

    /// Why it has ended, from what a read or a write said.
    #[cold]
    pub(crate) fn explain(&self, error: io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
        match error.kind() {
            kind if kind == TimedOut || self.is_cut.load(Ordering::Acquire) => {
                ucs::error!(EndpointTimeout, "its tcp lane was silent for UCX_KEEPALIVE_INTERVAL")
            }
            BrokenPipe | ConnectionReset | UnexpectedEof => hung_up(),
            _ => Error::os("use the data socket", error),
        }
    }

    /// Ends the outgoing stream. Behind bytes that go unanswered that end would never leave, so the
    /// close is then a reset: a peer that can still hear us learns of it.
    pub(crate) fn finish(&self) {
        if self.is_unanswered(Duration::ZERO) {
            let _ = set_socket_linger(self, Some(Duration::ZERO));
        }
        let _ = shutdown(self, Shutdown::Write);
    }

    /// Whether the kernel has asked again and again, and had no answer for `patience`.
    fn is_unanswered(&self, patience: Duration) -> bool {
        // SAFETY: It has only integers.
        let mut state: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (socket, mut size) = (self.descriptor.as_raw_fd(), size_of_val(&state) as _);
        // SAFETY: It writes at most `size` bytes. If it fails, the zeros say that all is well.
        unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut state).cast(),
                &mut size,
            )
        };
        state.tcpi_retransmits.max(state.tcpi_probes) >= 2
            && Duration::from_millis(state.tcpi_last_ack_recv.into()) >= patience
    }

    fn ask_at_least_every(&self, time: Duration) {
        let millis = time.as_millis().clamp(1000, 120_000) as libc::c_int;
        let (socket, size) = (self.descriptor.as_raw_fd(), size_of_val(&millis) as _);
        // SAFETY: It reads `size` bytes. An older kernel refuses, and keeps its own limit.
        unsafe {
            libc::setsockopt(
                socket,
                libc::SOL_TCP,
                TCP_RTO_MAX_MS,
                (&raw const millis).cast(),
                size,
            )
        };
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Has the service thread watch sockets, for as long as each of them lives.
pub(crate) struct Sentry {
    keepalive: Keepalive,
    newcomers: Sender<Weak<Socket>>,
    _task: Background,
}

impl Sentry {
    pub(crate) fn post(keepalive: Keepalive) -> Result<Self> {
        let (sender, newcomers) = mpsc::channel();
        let task = spawn(Patrol { keepalive, newcomers, sockets: Vec::new() })?;
        Ok(Self { keepalive, newcomers: sender, _task: task })
    }

    pub(crate) fn watch(&self, socket: &Arc<Socket>) {
        socket.ask_at_least_every(self.keepalive.step / 2);
        // The task lasts as long as this does.
        let _ = self.newcomers.send(Arc::downgrade(socket));
    }
}

struct Patrol {
    keepalive: Keepalive,
    newcomers: Receiver<Weak<Socket>>,
    sockets: Vec<Weak<Socket>>,
}

impl Task for Patrol {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        self.sockets.extend(self.newcomers.try_iter());
        self.sockets.retain(|socket| {
            let Some(socket) = socket.upgrade() else { return false };
            let is_cut = socket.is_unanswered(self.keepalive.patience());
            if is_cut {
                socket.is_cut.store(true, Ordering::Release);
                // That wakes the worker, which reads what has arrived and then finds the end.
                let _ = shutdown(&*socket, Shutdown::Both);
            }
            !is_cut
        });
        Some(Wait { descriptor: None, deadline: Some(now + self.keepalive.step / 4) })
    }
}
