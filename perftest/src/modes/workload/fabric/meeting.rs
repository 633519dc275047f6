//! Finding the leader without `--leader`. A launcher does not tell the ranks where rank 0 runs, so
//! that rank writes its addresses to a file in the home folder, which a cluster's hosts share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ucs::{OsContext, Result, error};
use uct::socket::network_devices;

use crate::base::interrupt;
use crate::control::network::Listener;

/// The variables that name a job, the most specific first.
const JOB_NAMES: [&str; 5] =
    ["PMIX_NAMESPACE", "PMI_JOBID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

const ADVICE: &str = "give --leader HOST:PORT, with the host of rank 0";

/// The file of the leader's addresses. Dropping this removes it.
pub(super) struct Notice(PathBuf);

impl Notice {
    /// Listens on a free port, and writes the file.
    pub(super) fn post() -> Result<(Listener, Self)> {
        let (listener, mut devices) = (Listener::bind(None, 0, false)?, network_devices()?);
        let port = listener.port()?;
        devices.retain(|device| device.is_up);
        devices.sort_by_key(|device| device.addresses[0].ip.is_loopback());
        let addresses = devices.iter().map(|it| it.addresses[0]).filter(|it| !it.is_link_local());
        let lines = addresses.map(|address| format!("{}\n", SocketAddr::new(address.ip, port)));
        let notice = Self(path()?);
        let written = fs::write(&notice.0, lines.collect::<String>());
        let written = written.or_cannot(format_args!("write {}", notice.0.display()));
        written.map(|()| (listener, notice)).map_err(|error| error!(Io, "{error}; {ADVICE}"))
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Waits for the file, and returns the first connection that `dial` makes to one of its addresses.
pub(crate) fn find_leader<T>(timeout: Duration, dial: impl Fn(&str) -> Result<T>) -> Result<T> {
    let (path, deadline) = (path()?, Instant::now() + timeout);
    loop {
        // Opening the folder makes NFS forget that the file was absent.
        let _ = path.parent().map(fs::read_dir);
        let mut failure = error!(Unreachable, "{} has not appeared on this host", path.display());
        if path.is_file() {
            let text = ucs::trusted_path(&path).and_then(|it| ucs::read_text(&it, "file", 1 << 16));
            for address in text.map_err(|error| failure = error).unwrap_or_default().lines() {
                match dial(address) {
                    Ok(connection) => return Ok(connection),
                    Err(error) => failure = error,
                }
            }
        }
        if Instant::now() > deadline {
            return Err(error!(Unreachable, "no leader after {timeout:?}: {failure}; {ADVICE}"));
        }
        interrupt::check()?;
        thread::sleep(2 * interrupt::TICK);
    }
}

fn path() -> Result<PathBuf> {
    let home = env::home_dir().ok_or_else(|| error!(InvalidParam, "HOME is not set; {ADVICE}"))?;
    let job = JOB_NAMES.iter().find_map(env::var_os).unwrap_or_default();
    Ok(home.join(format!(".ucx-perftest-leader-{:08x}", crc32fast::hash(job.as_encoded_bytes()))))
}
