//! Leases: which of a process's exports are live, and which of them peers are writing.
//!
//! Both are locks on bytes of one empty file, which the owner passes to its peers. The kernel drops
//! the locks of a process that dies, so neither side waits for a dead one.
//!
//! | Byte | Locked by | Meaning |
//! |---|---|---|
//! | 0 | the owner | The owner is alive |
//! | an export's id | the owner | The export is live |
//! | [`WRITERS`] + that id | any peers | They have copies to it under way |
//!
//! A writer locks its byte and then tests the owner's. The owner unlocks its byte and then waits for
//! the writers'. So either the writer sees the revocation, or the owner sees the writer.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use ucs::fork::Fd;
use ucs::{OsContext, Result, log_warn};
use uct::Mapping;

const WRITERS: u64 = 1 << 62;

/// The owner's end of the file.
pub(crate) struct Lessor(Fd);

impl Lessor {
    pub(crate) fn new() -> Result<Self> {
        let file = memfd_create("ucx-rs-gpu-leases", MemfdFlags::CLOEXEC);
        let lessor = Self(file.or_cannot("make a file for leases")?.into());
        lessor.grant(0).map(|()| lessor)
    }

    /// Opens the file anew for a peer, since locks belong to an open file.
    pub(crate) fn share(&self) -> Result<Fd> {
        let file = File::open(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        Ok(OwnedFd::from(file.or_cannot("open the file of leases under /proc")?).into())
    }

    pub(crate) fn grant(&self, export: u64) -> Result<()> {
        lock(&self.0, libc::F_OFD_SETLK, libc::F_RDLCK, export).map(drop)
    }

    /// Ends a lease and, if the export `is_writable`, waits until no peer's copy can still land in it.
    pub(crate) fn revoke(&self, export: u64, is_writable: bool) {
        unlock(&self.0, export);
        let (start, mut has_warned) = (Instant::now(), false);
        while is_writable && is_locked(&self.0, WRITERS + export) {
            if start.elapsed() > Duration::from_secs(2) && !std::mem::replace(&mut has_warned, true)
            {
                log_warn!("waiting for a stopped peer, which is writing to a region of GPU memory");
            }
            thread::sleep((start.elapsed() / 2).min(Duration::from_millis(20)));
        }
    }
}

/// A peer's end of the file.
pub(crate) struct Lessee {
    file: Fd,
    /// The number of this process's [`Writer`]s of each export, which share one lock.
    writers: Mutex<HashMap<u64, usize>>,
}

impl Lessee {
    pub(crate) fn new(file: Fd) -> Self {
        Self { file, writers: Mutex::default() }
    }

    /// Fails if the owner has revoked `export`, or has died.
    pub(crate) fn check(&self, export: u64) -> Result<()> {
        match export {
            1..WRITERS if is_locked(&self.file, export) => Ok(()),
            _ if is_locked(&self.file, 0) => Err(Mapping::revoked()),
            _ => Err(ucs::error!(ConnectionReset, "the process that had the GPU memory has ended")),
        }
    }

    /// Keeps the owner from taking `export` back, unless it has done that already.
    pub(crate) fn write(self: &Arc<Self>, export: u64) -> Result<Writer> {
        let mut writers = self.writers.lock();
        if !writers.contains_key(&export) {
            lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, WRITERS | export)?;
        }
        *writers.entry(export).or_default() += 1;
        drop(writers);
        let writer = Writer { lessee: Arc::clone(self), export };
        self.check(export).map(|()| writer)
    }
}

/// The right to have a copy to an export under way.
pub(crate) struct Writer {
    lessee: Arc<Lessee>,
    export: u64,
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut writers = self.lessee.writers.lock();
        if writers.get(&self.export) == Some(&1) {
            writers.remove(&self.export);
            unlock(&self.lessee.file, WRITERS | self.export);
        }
        writers.entry(self.export).and_modify(|count| *count -= 1);
    }
}

/// Whether another open file holds a lock on `byte`.
fn is_locked(file: &Fd, byte: u64) -> bool {
    lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte).is_ok_and(|kind| kind != libc::F_UNLCK)
}

fn unlock(file: &Fd, byte: u64) {
    if let Err(error) = lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte) {
        log_warn!("{error}");
    }
}

/// Returns the kind of lock that `command` leaves in its argument.
fn lock(file: &Fd, command: c_int, kind: c_int, byte: u64) -> Result<c_int> {
    let (l_type, l_start) = (kind as i16, byte as libc::off_t);
    let mut range = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: These commands take one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) } {
        0 => Ok(range.l_type.into()),
        _ => Err(io::Error::last_os_error()).or_cannot("lock the file of leases"),
    }
}
