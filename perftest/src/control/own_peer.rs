//! Starting this program again as a server or a rank, connected by a socket pair.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, set_parent_process_death_signal};
use socket2::Socket;
use ucs::{OsContext, Result};

use super::{Control, Link, Request, SET_UP_TIME, socket_pair};
use crate::options::Side;

const EXIT_TIME: Duration = Duration::from_secs(2);

/// The peer's process, which does not outlive this value.
pub(crate) struct OwnPeer {
    process: Child,
    pub control: Control,
}

impl OwnPeer {
    pub(crate) fn start() -> Result<Self> {
        let (process, ours) = spawn("--own-peer", false)?;
        Ok(Self { process, control: Control::new(ours, Side::Server) })
    }
}

impl Drop for OwnPeer {
    fn drop(&mut self) {
        // The peer's end of the socket closes when it has cleaned up and exited.
        let _ = self.control.await_end(EXIT_TIME);
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// In the peer, waits for the request of the process that started it.
pub(crate) fn accept() -> Result<(Control, Request)> {
    let mut control = Control::new(inherited_socket()?, Side::Client);
    let request = control.receive_request(SET_UP_TIME)?;
    Ok((control, request))
}

/// Starts this program with `flag`, and with `-q`, since the parent reports the child's failures.
/// In its own process group the child does not get Ctrl-C, and can still deliver its results.
pub(crate) fn spawn(flag: &str, in_own_process_group: bool) -> Result<(Child, Link)> {
    let (ours, theirs) = socket_pair()?;
    let mut command = Command::new(std::env::current_exe().or_cannot("find this program")?);
    command.args([flag, "-q"]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    if in_own_process_group {
        command.process_group(0);
    }
    Ok((command.spawn().or_cannot("start the peer process")?, ours.into()))
}

/// Takes the socket to the parent, and has the kernel kill this process when the parent dies.
pub(crate) fn inherited_socket() -> Result<Link> {
    // If the parent died before this call, the socket shows it.
    set_parent_process_death_signal(Some(Signal::KILL)).or_cannot("tie the peer to its parent")?;
    Ok(Socket::from(io::stdin().as_fd().try_clone_to_owned().or_cannot("take the socket")?).into())
}
