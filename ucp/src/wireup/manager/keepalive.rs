//! Watching TCP control connections for a host that has fallen silent.

use std::time::{Duration, Instant};

use socket2::SockRef;
use ucs::fork::Fd;
use ucs::{OsContext, Result};
use uct::keepalive::{self, Watch};

use super::{ConnectionManager, Timer};
use crate::wireup::channel::silent_host;
use crate::wireup::target::{SocketAddresses, is_unix, reset_on_close};
use crate::wireup::{ControlId, SocketId};

impl ConnectionManager {
    /// Sets the options of a TCP socket. Unless it is watched, the socket survives a long outage.
    pub(crate) fn set_options(&self, socket: &Fd, is_watched: bool) -> Result<()> {
        if is_unix(socket) {
            return Ok(());
        }
        SockRef::from(socket).set_tcp_nodelay(true).or_cannot("set TCP_NODELAY")?;
        let Some(keepalive) = self.settings().keepalive else { return Ok(()) };
        keepalive::start_probes(socket, is_watched.then_some(keepalive)).or_cannot("set keepalive")
    }

    /// Sets the options of a connection's `socket`. If the connection is watched or that `is_asked`
    /// now, and the socket leaves the host, this also starts to watch it.
    pub(crate) fn watch(&mut self, id: ControlId, socket: SocketId, is_asked: bool) -> Result<()> {
        self.controls[id].is_watched |= is_asked;
        let (fd, is_watched) = (self.sockets.fd(socket), self.controls[id].watches_sockets());
        self.set_options(fd, is_watched)?;
        if is_watched && SocketAddresses::of(fd).is_ok_and(|ends| ends.local.ip() != ends.peer.ip())
        {
            if self.watches.is_empty() {
                self.set_timer(Timer::Keepalive, Duration::ZERO);
            }
            self.watches.entry(socket).or_default();
        }
        Ok(())
    }

    pub(super) fn on_keepalive_timer(&mut self, now: Instant) {
        let Some(keepalive) = self.settings().keepalive else { return };
        let is_silent = |socket: &SocketId, watch: &mut Watch| {
            watch.is_silent(self.sockets.fd(*socket), keepalive, now)
        };
        let silent: Vec<_> = self.watches.extract_if(is_silent).map(|(socket, _)| socket).collect();
        for socket in silent {
            if self.sockets.role(socket).is_some() {
                reset_on_close(self.sockets.fd(socket));
                self.on_socket_failed(socket, &silent_host());
            }
        }
        if !self.watches.is_empty() {
            self.set_timer(Timer::Keepalive, keepalive::period(keepalive));
        }
    }
}
