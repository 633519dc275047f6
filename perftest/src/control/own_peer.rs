//! The server that a client starts for itself: this program again, on a socket pair.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, set_parent_process_death_signal};
use ucs::{OsContext, Result};

use super::{Control, Request, SET_UP_TIME, socket_pair};
use crate::parameters::Side;

/// How long a peer may take to exit once the test is over.
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The peer's process, which does not outlive this value.
pub(crate) struct OwnPeer {
    process: Child,
    pub control: Control,
}

impl OwnPeer {
    /// Starts the peer. It is quiet, since its failures reach the user through us.
    pub(crate) fn start() -> Result<Self> {
        let (ours, theirs) = socket_pair()?;
        let process = Command::new(std::env::current_exe().or_cannot("find this program")?)
            .args(["--own-peer", "-q"])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .or_cannot("start the peer process")?;
        Ok(Self { process, control: Control::new(ours, Side::Server) })
    }
}

impl Drop for OwnPeer {
    fn drop(&mut self) {
        // Its end of the socket closes when it has cleaned up and exited.
        let _ = self.control.await_end(EXIT_TIME);
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The peer's side: waits for the request of the process that started it.
pub(crate) fn accept() -> Result<(Control, Request)> {
    // If the parent died before this call, the socket shows it.
    set_parent_process_death_signal(Some(Signal::KILL)).or_cannot("tie the peer to its parent")?;
    let socket = io::stdin().as_fd().try_clone_to_owned().or_cannot("take the socket")?;
    let mut control = Control::new(socket.into(), Side::Client);
    let request = control.receive_request(SET_UP_TIME)?;
    Ok((control, request))
}
