//! What the examples share: copies of the running program, whose exchanges are connected to ours.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use ucp::{Address, Config, Context};
use ucp_tensor::{Exchange, Peer};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The limit of every wait.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// An exchange with the environment's settings. The default device is loopback.
pub(crate) fn exchange() -> Result<Exchange> {
    let mut config = Config::from_env()?;
    if std::env::var_os("UCX_NET_DEVICES").is_none() {
        config.set("NET_DEVICES", "lo");
    }
    Ok(Exchange::new(&Context::builder().config(config).build()?)?)
}

/// A child process, which is killed when this is dropped.
pub(crate) struct Child {
    process: Process,
    pub peer: Peer,
}

struct Process(std::process::Child);

impl Child {
    /// Starts this program with `arguments`, which must make it call [`join_parent`].
    pub(crate) fn start(exchange: &Exchange, arguments: &[String]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let program = std::env::current_exe()?;
        let process = Command::new(program).args(arguments).stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { process: Process(process), peer: connect(exchange, ours)? })
    }

    /// Waits for the child to exit, and fails unless it succeeded.
    pub(crate) fn join(mut self) -> Result {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            match self.process.0.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(format!("a child ended with {status}").into()),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Err("a child does not end".into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The child has usually exited already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The child's side of [`Child::start`].
pub(crate) fn join_parent(exchange: &Exchange) -> Result<Peer> {
    connect(exchange, std::io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Swaps addresses over `socket`, and connects.
fn connect(exchange: &Exchange, mut socket: UnixStream) -> Result<Peer> {
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(exchange.worker().address().as_bytes())?;
    socket.shutdown(Shutdown::Write)?;
    let mut address = Vec::new();
    socket.read_to_end(&mut address)?;
    Ok(exchange.connect(&Address::from_bytes(&address)?)?)
}
