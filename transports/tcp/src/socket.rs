//! A lane's socket, and the task that notices when its path has been cut.
//!
//! The service thread reads the state of each socket that the host wants [watched](uct::keepalive),
//! and shuts down one that has been silent for too long.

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

/// Has the service thread watch sockets, for as long as each of them lives.
pub(crate) struct Sentry {
    newcomers: Sender<Weak<Socket>>,
    _task: Background,
}

impl Sentry {
    pub(crate) fn post(keepalive: Keepalive) -> Result<Self> {
        let (sender, newcomers) = mpsc::channel();
        let task = spawn(Patrol { keepalive, newcomers, sockets: Vec::new() })?;
        Ok(Self { newcomers: sender, _task: task })
    }

    pub(crate) fn watch(&self, socket: &Arc<Socket>) {
        // The task lasts as long as this does.
        let _ = self.newcomers.send(Arc::downgrade(socket));
    }
}

struct Patrol {
    keepalive: Keepalive,
    newcomers: Receiver<Weak<Socket>>,
    sockets: Vec<(Weak<Socket>, Watch)>,
}

impl Task for Patrol {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        self.sockets.extend(self.newcomers.try_iter().map(|socket| (socket, Watch::default())));
        self.sockets.retain_mut(|(socket, watch)| {
            let Some(socket) = socket.upgrade() else { return false };
            let is_cut = watch.is_silent(&*socket, self.keepalive, now);
            if is_cut {
                socket.is_cut.store(true, Ordering::Release);
                // That wakes the worker, which reads what has arrived and then finds the end.
                let _ = shutdown(&*socket, Shutdown::Both);
            }
            !is_cut
        });
        Some(Wait { descriptor: None, deadline: Some(now + keepalive::period(self.keepalive)) })
    }
}
