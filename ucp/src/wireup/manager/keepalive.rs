//! Watching a worker's TCP control connections for a host that has fallen silent.

use std::time::{Duration, Instant};

use socket2::SockRef;
use ucs::fork::Fd;
use ucs::{OsContext, Result};
use uct::keepalive::{self, Watch};

use super::Sockets;
use super::socket::is_unix;
use super::switchboard::{LineId, Switchboard, Timer};

impl Switchboard {
    /// Sets the options of a TCP socket. One that is not `watched` rides out a long outage.
    pub(super) fn tune(&self, socket: &Fd, is_watched: bool) -> Result<()> {
        if is_unix(socket) {
            return Ok(());
        }
        SockRef::from(socket).set_tcp_nodelay(true).or_cannot("set TCP_NODELAY")?;
        let Some(keepalive) = self.local.context.0.settings.keepalive else { return Ok(()) };
        keepalive::start_probes(socket, is_watched.then_some(keepalive)).or_cannot("set keepalive")
    }

    /// Tunes the socket of `line` and, if that is watched and leaves the host, starts to watch it.
    pub(super) fn watch(&mut self, line: LineId, is_watched: bool) -> Result<()> {
        let socket = &self.lines[line].channel.socket;
        self.tune(socket, is_watched)?;
        if is_watched && Sockets::of(socket).is_ok_and(|ends| ends.local.ip() != ends.peer.ip()) {
            if self.watches.is_empty() {
                self.set_timer(Timer::Keepalive, Duration::ZERO);
            }
            self.watches.entry(line).or_default();
        }
        Ok(())
    }

    pub(super) fn on_keepalive_timer(&mut self, now: Instant) {
        let Some(keepalive) = self.local.context.0.settings.keepalive else { return };
        let is_silent = |line: &LineId, watch: &mut Watch| {
            watch.is_silent(&self.lines[*line].channel.socket, keepalive, now)
        };
        let silent: Vec<_> = self.watches.extract_if(is_silent).map(|(line, _)| line).collect();
        for line in silent {
            // A reset reaches a peer that can still hear us, also behind unanswered bytes.
            let socket = self.lines.get(line).map(|line| SockRef::from(&line.channel.socket));
            let _ = socket.map(|socket| socket.set_linger(Some(Duration::ZERO)));
            self.on_line_failed(line, &silent_host());
        }
        if !self.watches.is_empty() {
            self.set_timer(Timer::Keepalive, keepalive::period(keepalive));
        }
    }
}

pub(super) fn silent_host() -> ucs::Error {
    ucs::error!(EndpointTimeout, "its host was silent for UCX_KEEPALIVE_INTERVAL")
}
