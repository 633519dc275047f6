//! `process_vm_readv` and `process_vm_writev`, with proof that they reached the right process.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use libc::{c_ulong, iovec};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use smallvec::SmallVec;
use uct::transport::hung_up;
use uct::{Block, Buffer, Error, Mapping, Result, Status};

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
        // SAFETY: There is no block.
        unsafe { peer.read([], cookie) }.map(|()| peer)
    }

    /// Whether every thread of the process that held `cookie` has ended, or it has dropped that.
    pub(crate) fn has_exited(&self, cookie: [u64; 2]) -> bool {
        let status = Self::probe(self.0 as u64, cookie).err().map(|error| error.status());
        if matches!(status, None | Some(Status::InvalidAddress)) {
            return status.is_some();
        }
        // A probe also fails under a seccomp filter, and once the first thread has ended.
        match Pid::from_raw(self.0).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            Some(Ok(process)) => {
                poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default()))
                    == Ok(1)
            }
            Some(Err(Errno::SRCH)) => true,
            _ => status == Some(Status::ConnectionReset),
        }
    }

    /// Whether a signal or a debugger has stopped the peer's `thread`. Neither stops it inside a copy.
    pub(crate) fn is_stopped(&self, thread: u64) -> bool {
        let status =
            std::fs::read(format!("/proc/{}/task/{thread}/stat", self.0)).unwrap_or_default();
        // The state follows the thread's name, which is in brackets and may hold any byte.
        matches!(status.rsplit(|&byte| byte == b')').next(), Some([b' ', b'T' | b't', ..]))
    }

    /// Fills `blocks` from the peer, or fails: a short copy is never success.
    ///
    /// # Safety
    /// The blocks' local buffers must be writable.
    pub(crate) unsafe fn read(
        &self,
        blocks: impl IntoIterator<Item = Block>,
        cookie @ [place, value]: [u64; 2],
    ) -> Result<()> {
        let mut seen = 0;
        let call = Call::new(blocks.into_iter().chain([word(&raw mut seen, place)]));
        // SAFETY: The local spans are the caller's blocks, and `seen`.
        match unsafe { call.make(libc::process_vm_readv, *self) } {
            Ok(true) if seen == value => Ok(()),
            Ok(true) => Err(Mapping::revoked()),
            Err(error) if error.raw_os_error() != Some(libc::EFAULT) => {
                Err(self.access_error(error))
            }
            // Revoked memory may already be unmapped.
            _ if call.local.len() == 1 || Self::probe(self.0 as u64, cookie).is_err() => {
                Err(Mapping::revoked())
            }
            _ => Err(self.access_error(io::Error::from_raw_os_error(libc::EFAULT))),
        }
    }

    /// Writes `blocks` to the peer, in order.
    ///
    /// One system call writes the word at `guard`, the data, and a zero to `busy`. Only the peer
    /// has `guard` mapped, so nothing is written to a process that has taken over its PID. Because
    /// the kernel clears `busy`, a writer that is stopped as the call returns keeps nobody waiting.
    ///
    /// # Safety
    /// The blocks' local buffers must be readable.
    pub(crate) unsafe fn write(
        &self,
        blocks: impl IntoIterator<Item = Block>,
        [guard, busy]: [u64; 2],
    ) -> Result<()> {
        let mut zero = 0;
        let [first, last] = [guard, busy].map(|place| word(&raw mut zero, place));
        let call = Call::new([first].into_iter().chain(blocks).chain([last]));
        // SAFETY: The call only reads the local spans, which are `zero` and the caller's blocks.
        self.check_guarded(unsafe { call.make(libc::process_vm_writev, *self) })
    }

    /// Does for reading what [`Self::write`] does. Here `busy` is in our own memory.
    ///
    /// # Safety
    /// The blocks' local buffers must be writable.
    pub(crate) unsafe fn read_guarded(
        &self,
        blocks: impl IntoIterator<Item = Block>,
        guard: u64,
        busy: &AtomicU64,
    ) -> Result<()> {
        let mut zero = 0;
        let [first, last] = [&raw mut zero, busy.as_ptr()].map(|local| word(local, guard));
        let call = Call::new([first].into_iter().chain(blocks).chain([last]));
        // SAFETY: The local spans are `zero`, the caller's blocks, and an atomic word.
        self.check_guarded(unsafe { call.make(libc::process_vm_readv, *self) })
    }

    fn check_guarded(&self, is_whole: io::Result<bool>) -> Result<()> {
        match is_whole {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.access_error(io::Error::from_raw_os_error(libc::EFAULT))),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Err(hung_up()),
            Err(error) => Err(self.access_error(error)),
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

fn word(local: *mut u64, address: u64) -> Block {
    Block { local: Buffer::new(local.cast(), 8), address }
}

/// The arguments of one system call.
#[derive(Default)]
struct Call {
    local: SmallVec<[iovec; 4]>,
    remote: SmallVec<[iovec; 4]>,
    length: usize,
}

type SystemCall = unsafe extern "C" fn(
    libc::pid_t,
    *const iovec,
    c_ulong,
    *const iovec,
    c_ulong,
    c_ulong,
) -> isize;

impl Call {
    fn new(blocks: impl Iterator<Item = Block>) -> Self {
        let mut call = Self::default();
        for Block { local: Buffer { pointer, length, .. }, address } in blocks {
            call.local.push(iovec { iov_base: pointer.cast(), iov_len: length });
            call.remote.push(iovec { iov_base: address as *mut _, iov_len: length });
            call.length += length;
        }
        call
    }

    /// Makes the call, and says whether it copied every byte.
    ///
    /// # Safety
    /// The local spans must be valid for what `function` does to them.
    unsafe fn make(&self, function: SystemCall, Peer(pid): Peer) -> io::Result<bool> {
        let count = self.local.len() as c_ulong;
        // SAFETY: Both arrays have `count` spans, and the caller keeps the local ones valid.
        let copied =
            unsafe { function(pid, self.local.as_ptr(), count, self.remote.as_ptr(), count, 0) };
        usize::try_from(copied).map(|it| it == self.length).map_err(|_| io::Error::last_os_error())
    }
}
