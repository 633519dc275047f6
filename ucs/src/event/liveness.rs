//! Telling that a process on this host has died, with no descriptor and no system call.
//!
//! A thread holds a robust futex in a shared page for as long as it lives. However the thread ends,
//! the kernel clears the futex, so a peer that has mapped the page needs only a load.

use std::cell::OnceCell;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::fork::Fd;
use crate::{OsContext, Result, error};

const SIZE: usize = size_of::<AtomicU32>();

/// The bits of a robust futex that hold its owner's thread id.
const OWNER: u32 = 0x3fff_ffff;

/// A mapping of the page that shows whether a thread is alive.
///
/// The other threads of a killed process may run for a moment longer.
#[derive(Debug)]
pub struct Liveness(NonNull<AtomicU32>);

// SAFETY: The value is the address of an atomic word, which any thread may read or unmap.
unsafe impl Send for Liveness {}
// SAFETY: The word is atomic.
unsafe impl Sync for Liveness {}

impl Liveness {
    /// The page of the calling thread, for a peer to [map](Self::map). It takes over the thread's
    /// list of robust futexes, so call this only on the service thread.
    pub fn share() -> Result<Fd> {
        thread_local!(static HOLDER: OnceCell<Box<Holder>> = const { OnceCell::new() });
        HOLDER.with(|holder| match holder.get() {
            Some(holder) => holder.file.try_clone(),
            None => Holder::new().and_then(|new| holder.get_or_init(|| new).file.try_clone()),
        })
    }

    /// Maps a page that a peer has shared.
    pub fn map(file: &Fd) -> Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|it| it.contains(SealFlags::SHRINK));
        if !is_sealed || fs::fstat(file).is_ok_and(|it| it.st_size < SIZE as _) {
            return Err(error!(InvalidParam, "the peer's liveness page is unsealed or empty"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: With these flags no existing mapping is replaced.
        let page = unsafe { mm::mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, file, 0) };
        let page = page.or_cannot("map a liveness page")?;
        Ok(Self(NonNull::new(page.cast()).expect("mmap was not asked for address zero")))
    }

    /// Whether the thread has not ended. A stopped thread is alive.
    pub fn is_alive(&self) -> bool {
        self.word().load(Ordering::Acquire) & OWNER != 0
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: The word is mapped and aligned.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Liveness {
    fn drop(&mut self) {
        // SAFETY: This is the mapping's only owner.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}

/// A thread's hold on its futex. The first four fields are the kernel's `robust_list_head` and the
/// list's one entry.
#[repr(C)]
struct Holder {
    first: usize,
    futex_offset: usize,
    pending: usize,
    entry: usize,
    /// The C library's list, which is put back before this is freed.
    earlier: usize,
    page: Liveness,
    file: Fd,
}

impl Holder {
    const HEAD_SIZE: usize = 3 * size_of::<usize>();

    fn new() -> Result<Box<Self>> {
        let make = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = Fd::from(fs::memfd_create("ucx-liveness", flags)?);
            fs::ftruncate(&file, SIZE as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file)
        };
        let file = make().or_cannot("make a liveness page")?;
        let page = Liveness::map(&file)?;
        let (mut earlier, mut size) = (0usize, 0usize);
        // SAFETY: The call writes one word through each pointer.
        if unsafe { libc::syscall(libc::SYS_get_robust_list, 0, &mut earlier, &mut size) } != 0 {
            return Err(io::Error::last_os_error()).or_cannot("read the list of robust futexes");
        }

        page.word().store(rustix::thread::gettid().as_raw_pid() as u32, Ordering::Release);
        let mut holder =
            Box::new(Self { first: 0, futex_offset: 0, pending: 0, entry: 0, earlier, page, file });
        let head = (&raw const *holder).expose_provenance();
        (holder.first, holder.entry) = ((&raw const holder.entry).addr(), head);
        holder.futex_offset = holder.page.0.addr().get().wrapping_sub(holder.first);
        // SAFETY: The list stays in its box until `drop` has replaced it.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, head, Self::HEAD_SIZE) } != 0 {
            return Err(io::Error::last_os_error()).or_cannot("hold a robust futex");
        }
        Ok(holder)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.page.word().store(0, Ordering::Release);
        // SAFETY: The earlier list is the C library's for this thread, which is still running.
        unsafe { libc::syscall(libc::SYS_set_robust_list, self.earlier, Self::HEAD_SIZE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_alive_until_it_ends() {
        let watch = || Liveness::map(&Liveness::share().unwrap()).unwrap();
        let ended = std::thread::spawn(watch).join().unwrap();
        assert_eq!((watch().is_alive(), ended.is_alive()), (true, false));
    }
}
