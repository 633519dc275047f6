//! `process_vm_readv` and `process_vm_writev`, with proof that they reached the right process.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use uct::{Buffer, Error, Mapping, Result, Status};

/// A heap word with a unique value, which is cleared when the cookie is dropped.
///
/// A reader fetches the cookie after the data, in the same call. If it is intact, the owner had
/// neither revoked the memory nor died and left its PID to another process.
pub(crate) struct Cookie(Box<u64>);

impl Cookie {
    pub(crate) fn new() -> Self {
        static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| AtomicU64::new(ucs::random_u64() | 1));
        Self(Box::new(NEXT.fetch_add(2, Ordering::Relaxed)))
    }

    /// Returns the cookie's address and value.
    pub(crate) fn words(&self) -> [u64; 2] {
        [(&raw const *self.0).expose_provenance() as u64, *self.0]
    }
}

impl Drop for Cookie {
    fn drop(&mut self) {
        // SAFETY: The box is alive. The write is volatile because only another process reads it.
        unsafe { (&raw mut *self.0).write_volatile(0) };
        fence(Ordering::SeqCst);
    }
}

/// A process whose memory we may read and write.
#[derive(Clone, Copy)]
pub(crate) struct Peer(pub libc::pid_t);

impl Peer {
    /// Checks that the process `pid` holds `cookie`.
    pub(crate) fn probe(pid: u64, cookie: [u64; 2]) -> Result<Self> {
        let peer = Self(pid as libc::pid_t);
        // SAFETY: The buffer is empty.
        unsafe { peer.read(Buffer::new(std::ptr::null(), 0), 0, cookie) }?;
        Ok(peer)
    }

    /// Fills `destination` from the peer's `address`, or fails: a short copy is never success.
    ///
    /// # Safety
    /// `destination` must be writable.
    pub(crate) unsafe fn read(
        &self,
        destination: Buffer,
        address: u64,
        [place, value]: [u64; 2],
    ) -> Result<()> {
        let (mut done, mut seen) = (0, 0u64);
        loop {
            let rest = destination.length - done;
            let to = destination.pointer.wrapping_add(done).expose_provenance();
            let local = [span(to, rest), span((&raw mut seen).expose_provenance(), 8)];
            let remote =
                [span((address as usize).wrapping_add(done), rest), span(place as usize, 8)];
            // SAFETY: The local spans are the rest of `destination`, and `seen`.
            let count = unsafe { libc::process_vm_readv(self.0, &local[0], 2, &remote[0], 2, 0) };
            match usize::try_from(count) {
                Err(_) => {
                    let error = self.access_error(io::Error::last_os_error());
                    // Revoked memory may already be unmapped.
                    let is_revoked = error.status() == Status::OutOfRange
                        && (rest == 0 || Self::probe(self.0 as u64, [place, value]).is_err());
                    return Err(if is_revoked { Mapping::revoked() } else { error });
                }
                Ok(count) if count == rest + 8 && seen == value => return Ok(()),
                Ok(count) if count >= rest || count == 0 => return Err(Mapping::revoked()),
                Ok(count) => done += count,
            }
        }
    }

    /// Writes `source`, which is not empty, to the peer's `address`, with its last byte last.
    ///
    /// One system call writes the word at `guard`, the data, and a zero to `busy`. Only the peer
    /// has `guard` mapped, so nothing is written to a process that has taken over its PID. Because
    /// the kernel clears `busy`, a writer that is stopped as the call returns blocks no revocation.
    ///
    /// # Safety
    /// `source` must be readable.
    pub(crate) unsafe fn write(
        &self,
        source: Buffer,
        address: u64,
        [guard, busy]: [u64; 2],
    ) -> Result<()> {
        let zero = 0u64;
        let (word, last) = (span((&raw const zero).expose_provenance(), 8), source.length - 1);
        let local = [word, span(source.pointer.expose_provenance(), source.length), word];
        let remote = [(guard, 8), (address, last), (address + last as u64, 1), (busy, 8)];
        let remote = remote.map(|(place, length)| span(place as usize, length));
        // SAFETY: The call only reads the local spans, which are `zero` and `source`.
        let count =
            unsafe { libc::process_vm_writev(self.0, local.as_ptr(), 3, remote.as_ptr(), 4, 0) };
        match usize::try_from(count) {
            Ok(count) if count == source.length + 16 => Ok(()),
            Ok(_) => Err(self.access_error(io::Error::from_raw_os_error(libc::EFAULT))),
            Err(_) => match io::Error::last_os_error() {
                error if error.raw_os_error() == Some(libc::EFAULT) => {
                    Err(uct::transport::hung_up())
                }
                error => Err(self.access_error(error)),
            },
        }
    }

    fn access_error(&self, error: io::Error) -> Error {
        let pid = self.0;
        match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => ucs::error!(
                Unsupported,
                "the kernel does not let us access process {pid} ({error}); see \
                 kernel.yama.ptrace_scope and any seccomp filter"
            ),
            Some(libc::ESRCH) => ucs::error!(ConnectionReset, "process {pid} is gone"),
            Some(libc::EFAULT) => {
                ucs::error!(OutOfRange, "the memory of process {pid} is not accessible")
            }
            _ => Error::os(format_args!("access the memory of process {pid}"), error),
        }
    }
}

fn span(base: usize, iov_len: usize) -> libc::iovec {
    libc::iovec { iov_base: base as *mut _, iov_len }
}
