//! A lane's socket, and the task that notices when its path has been cut.
//!
//! The service thread reads the state of each socket that the host wants [watched](uct::keepalive),
//! and shuts down one that has been silent for too long.
//!
//! `TCP_USER_TIMEOUT` is not used, since it would end the connection of a live peer that is not reading.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_linger;
use rustix::net::{Shutdown, shutdown};
use ucs::event::{Task, Wait};
use ucs::fork::Fd;
use uct::keepalive::{self, Watch};
use uct::socket::Keepalive;
use uct::transport::{Background, hung_up, spawn};
use uct::{Error, Result};

pub(crate) struct Socket {
    descriptor: Fd,
    timed_out: AtomicBool,
}

impl Socket {
    pub(crate) fn new(descriptor: Fd) -> Arc<Self> {
        Arc::new(Self { descriptor, timed_out: AtomicBool::new(false) })
    }

    /// Converts the error of a read or a write into the reason why the connection ended.
    #[cold]
    pub(crate) fn to_error(&self, error: io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
        match error.kind() {
            kind if kind == TimedOut || self.timed_out.load(Ordering::Acquire) => {
                ucs::error!(EndpointTimeout, "its tcp lane was silent for UCX_KEEPALIVE_INTERVAL")
            }
            BrokenPipe | ConnectionReset | UnexpectedEof => hung_up(),
            _ => Error::os("use the data socket", error),
        }
    }

    /// Ends the outgoing stream. A FIN would never leave behind unacknowledged bytes, so in that
    /// case the close is made a reset, which reaches a peer that can still hear us.
    pub(crate) fn finish(&self) {
        if keepalive::is_unanswered(self) {
            let _ = set_socket_linger(self, Some(Duration::ZERO));
        }
        let _ = shutdown(self, Shutdown::Write);
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Hands sockets to the keepalive task, which watches each for as long as it lives.
pub(crate) struct KeepaliveHandle {
    new_sockets: Sender<(Weak<Socket>, Watch)>,
    _task: Background,
}

impl KeepaliveHandle {
    pub(crate) fn start(keepalive: Keepalive) -> Result<Self> {
        let (sender, new_sockets) = mpsc::channel();
        let task = spawn(KeepaliveTask { keepalive, new_sockets, sockets: Vec::new() })?;
        Ok(Self { new_sockets: sender, _task: task })
    }

    pub(crate) fn watch(&self, socket: &Arc<Socket>, peer_probes: bool) {
        // The send cannot fail, since the task lives as long as this handle.
        let _ = self.new_sockets.send((Arc::downgrade(socket), Watch::new(peer_probes)));
    }
}

struct KeepaliveTask {
    keepalive: Keepalive,
    new_sockets: Receiver<(Weak<Socket>, Watch)>,
    sockets: Vec<(Weak<Socket>, Watch)>,
}

impl Task for KeepaliveTask {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        self.sockets.extend(self.new_sockets.try_iter());
        self.sockets.retain_mut(|(socket, watch)| {
            let Some(socket) = socket.upgrade() else { return false };
            let timed_out = watch.is_silent(&*socket, self.keepalive, now);
            if timed_out {
                socket.timed_out.store(true, Ordering::Release);
                // The shutdown wakes the worker, which reads what has arrived and then the end.
                let _ = shutdown(&*socket, Shutdown::Both);
            }
            !timed_out
        });
        Some(Wait { descriptor: None, deadline: Some(now + keepalive::period(self.keepalive)) })
    }
}
