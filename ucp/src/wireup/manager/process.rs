//! A peer's process on this host.

use ucs::event::Liveness;

use crate::wireup::target::Target;

pub(crate) struct PeerProcess {
    /// `None` if the peer's kernel, or an emulator of one, has no robust futexes.
    pub(in crate::wireup) liveness: Option<Liveness>,
    /// The Unix socket of the peer's worker.
    pub(in crate::wireup) socket: Target,
}

impl PeerProcess {
    /// Whether the peer's service thread has ended.
    pub(in crate::wireup) fn is_dying(&self) -> bool {
        self.liveness.as_ref().is_some_and(|liveness| !liveness.is_alive())
    }

    /// Whether none of the peer's threads can write any longer. The kernel closes a process's sockets
    /// only once the last of them has ended.
    pub(crate) fn has_exited(&self) -> bool {
        !self.liveness.as_ref().is_some_and(Liveness::is_alive) && !self.socket.is_listening()
    }
}
