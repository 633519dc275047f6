//! What keeps a forked child from harming its parent, or hiding its death.
//!
//! A peer learns that we died when our end of a connection closes, which it does not while a
//! child holds a copy. So in a child every [`Fd`] is replaced, and [`Process`] tells inherited
//! handles to do nothing. Both rely on `pthread_atfork`, which a raw `clone` bypasses.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::{OsContext, Result, lock};

/// The number of forks between the first process that used this module and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// The descriptors of the [`Fd`]s made in this process.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// The process in which something was made.
///
/// ```
/// assert!(ucs::fork::Process::current().is_current());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        // Unlike `std::sync::Once`, this recovers when another thread forks in the middle.
        static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
        // SAFETY: only `pthread_once` touches `ONCE`.
        unsafe { libc::pthread_once(&raw mut ONCE, install_handlers) };
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Returns false in a forked child, and in its descendants.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// An owned descriptor that a forked child does not share.
///
/// In the child its number names an unconnected socket, on which every transfer fails at once.
/// Wrap a descriptor as soon as it is made, since a fork before that copies it as usual.
///
/// ```
/// use std::os::{fd::OwnedFd, unix::net::UnixStream};
///
/// let (ours, _theirs) = UnixStream::pair()?;
/// let connection = ucs::fork::Fd::from(OwnedFd::from(ours));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    process: Process,
}

impl Fd {
    /// Converts this into an ordinary descriptor, which children inherit.
    pub fn into_owned(self) -> OwnedFd {
        let this = ManuallyDrop::new(self);
        if this.process.is_current() {
            lock(&DESCRIPTORS).remove(&this.raw);
        }
        // SAFETY: `self` owned the descriptor, and will not be dropped.
        unsafe { OwnedFd::from_raw_fd(this.raw) }
    }

    /// Another close-on-exec descriptor for the same file.
    pub fn try_clone(&self) -> Result<Self> {
        self.as_fd().try_clone_to_owned().map(Self::from).or_cannot("duplicate a descriptor")
    }
}

impl From<OwnedFd> for Fd {
    fn from(owned: OwnedFd) -> Self {
        let process = Process::current();
        let raw = owned.into_raw_fd();
        lock(&DESCRIPTORS).insert(raw);
        Self { raw, process }
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Fd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.raw
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        // A child may have closed all that it inherited and reused the number, as daemons do.
        if !self.process.is_current() {
            return;
        }
        // Both steps are under one lock. A fork between them would either miss this descriptor or
        // replace the next one to get its number.
        let mut descriptors = lock(&DESCRIPTORS);
        descriptors.remove(&self.raw);
        // SAFETY: `self` owns the descriptor.
        unsafe { libc::close(self.raw) };
    }
}

/// A value that starts afresh in a forked child, where the thread that held the old one's lock
/// may not exist. The old value is never touched again.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    /// A value that is made at its first use.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// The calling process's value.
    pub fn get(&self) -> &T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: a published pointer comes from a box that only `drop` frees.
            if let Some((process, value)) = unsafe { seen.as_ref() }
                && process.is_current()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: another thread won, so this box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let pointer = *self.0.get_mut();
        // SAFETY: a published pointer comes from a box, and no reference to that is left.
        unsafe {
            if pointer.as_ref().is_some_and(|(process, _)| process.is_current()) {
                drop(Box::from_raw(pointer));
            }
        }
    }
}

/// Carries the guard of [`DESCRIPTORS`] from one fork handler to the next.
struct HeldAcrossFork(UnsafeCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>>);

// SAFETY: only the thread that holds the lock of `DESCRIPTORS` touches the cell.
unsafe impl Sync for HeldAcrossFork {}

static HELD: HeldAcrossFork = HeldAcrossFork(UnsafeCell::new(None));

thread_local! {
    /// Whether this thread is between the handlers. They are installed twice in a child that was
    /// forked just as its parent installed them, and must still act once.
    static FORKING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

extern "C" fn install_handlers() {
    // SAFETY: the handlers are sound on any thread, and the C library forgets them if this code
    // is unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

extern "C" fn before_fork() {
    if !FORKING.replace(true) {
        let guard = lock(&DESCRIPTORS);
        // SAFETY: this thread holds the lock.
        unsafe { *HELD.0.get() = Some(guard) };
    }
}

fn take_held() -> Option<MutexGuard<'static, BTreeSet<RawFd>>> {
    // SAFETY: `FORKING` was set, so this thread took the lock in `before_fork`.
    FORKING.replace(false).then(|| unsafe { (*HELD.0.get()).take() })?
}

extern "C" fn in_parent() {
    drop(take_held());
}

/// Only async-signal-safe calls are allowed here: no allocation, and no freeing.
extern "C" fn in_child() {
    let Some(mut held) = take_held() else { return };
    FORKS.fetch_add(1, Ordering::Relaxed);
    let inherited = ManuallyDrop::new(mem::take(&mut *held));
    let Some(&first) = inherited.first() else { return };
    let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the descriptors belong to `Fd`s, which in a child expect to have been replaced and
    // close nothing. No other thread exists that could take a number in between.
    unsafe {
        // Closing one first makes room in a full table.
        libc::close(first);
        let inert = libc::socket(libc::AF_UNIX, kind, 0);
        for &raw in inherited.iter().filter(|&&raw| raw != inert) {
            if libc::dup3(inert, raw, libc::O_CLOEXEC) < 0 {
                libc::close(raw);
            }
        }
        if !inherited.contains(&inert) {
            libc::close(inert);
        }
    }
}
