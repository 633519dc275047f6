//! `UCX_POSIX_DIR`: where workers meet that share a host, but no network namespace.
//!
//! Each worker has a Unix socket there. A killed worker leaves its socket behind, so each new worker
//! removes the sockets at which nobody listens.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use ucs::fork::{Fd, Process};
use ucs::{OsContext, Result};

use super::target::Target;

/// How often another worker's sweep may take our socket in the moment before it listens.
const ATTEMPTS: usize = 16;

/// A worker's place in the folder. Dropping it removes the socket's name.
pub(super) struct Folder {
    path: PathBuf,
    /// What the names of this host's sockets start with. Those of another host would look dead.
    prefix: String,
    /// The folder's device and inode, which are the same wherever it is mounted.
    pub id: [u64; 2],
    worker: u64,
    process: Process,
}

impl Folder {
    /// Removes dead sockets from the folder, and returns it with a listening socket for `worker`.
    pub(super) fn join(path: &str, host: u64, worker: u64) -> Result<(Self, Fd)> {
        let join = || -> io::Result<_> {
            let path = fs::canonicalize(path)?;
            let file = fs::metadata(&path)?;
            let (prefix, id) = (format!("ucx-rs-{:08x}-", host as u32), [file.dev(), file.ino()]);
            let folder = Self { path, prefix, id, worker, process: Process::current() };
            folder.sweep()?;
            folder.listen().map(|socket| (folder, socket))
        };
        join().or_cannot(format_args!("listen in UCX_POSIX_DIR={path}"))
    }

    pub(super) fn socket_of(&self, worker: u64) -> PathBuf {
        self.path.join(format!("{}{worker:016x}", self.prefix))
    }

    fn sweep(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)?.flatten() {
            let is_dead = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
            if entry.file_name().as_encoded_bytes().starts_with(self.prefix.as_bytes())
                && entry.file_type().is_ok_and(|kind| kind.is_socket())
                && Target::File(entry.path()).dial().is_err_and(is_dead)
            {
                // Another worker may have been faster.
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// The socket gets its real name only once it listens, so no sweep can take that away.
    fn listen(&self) -> io::Result<Fd> {
        let path = self.socket_of(self.worker);
        let temporary = path.with_extension("new");
        let attempt = || {
            let socket = Target::File(temporary.clone()).listen()?;
            fs::rename(&temporary, &path).map(|()| socket)
        };
        let is_swept = |result: &io::Result<Fd>| {
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let mut attempts = std::iter::repeat_with(attempt).take(ATTEMPTS);
        attempts.find(|result| !is_swept(result)).unwrap_or_else(|| Err(ErrorKind::NotFound.into()))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.process.is_current() {
            // If this fails, the next worker's sweep does it.
            let _ = fs::remove_file(self.socket_of(self.worker));
        }
    }
}
