//! Hearing from `userfaultfd` that the program has given pages back, with no hook in libc.
//!
//! Memory is watched in write-protect mode with nothing protected, so no page fault ever comes here.
//! A thread that unmaps watched memory waits until the monitor's thread has read the event, and may
//! hold a lock of `malloc` meanwhile. So the monitor never allocates or frees, and takes only one
//! lock, under which nobody else does.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, mem, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{read, write};
use ucs::fork::{Fd, Process};
use ucs::{OsContext, Result};

const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;
/// The events of `mremap`, of `madvise`, and of whatever unmaps.
const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const MODE_WRITE_PROTECT: u64 = 2;

const UFFDIO_API: u32 = 0xc018_aa3f;
const UFFDIO_REGISTER: u32 = 0xc020_aa00;
const UFFDIO_WRITEPROTECT: u32 = 0xc018_aa06;

/// Addresses whose pages are no longer the same.
#[derive(Clone, Default)]
pub(crate) struct Unmap {
    pub range: Range<usize>,
    /// Whether the addresses are still watched, as they are after `madvise`.
    pub keeps_mapping: bool,
}

/// The events that have been read. Once there is no room, the last one covers every address.
#[derive(Default)]
pub(crate) struct Unmaps([Unmap; 32], usize);

impl Unmaps {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Unmap> {
        self.0[..self.1].iter()
    }

    fn push(&mut self, unmap: Unmap) {
        match self.0.get_mut(self.1) {
            Some(place) => (*place, self.1) = (unmap, self.1 + 1),
            None => self.0[self.1 - 1] = Unmap { range: 0..usize::MAX, keeps_mapping: false },
        }
    }
}

/// The thread that reads the events, until this is dropped. Its descriptor is readable while some wait.
pub(crate) struct Monitor(Arc<Shared>, Process);

struct Shared {
    events: Fd,
    has_news: Fd,
    must_stop: Fd,
    has_started: AtomicBool,
    unmaps: Mutex<Unmaps>,
}

impl Monitor {
    /// Fails, with the reason, unless this kernel lets us watch memory.
    pub(crate) fn probe() -> Result<OwnedFd> {
        // Earlier kernels lose count of the events that are pending.
        if crate::kernel_version() < (5, 15) {
            return Err(ucs::error!(Unsupported, "watching memory needs Linux 5.15"));
        }
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: The call takes only flags.
        let events = match unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: The descriptor is new.
            raw => Ok(unsafe { OwnedFd::from_raw_fd(raw as i32) }),
        };
        let events = events.or_cannot("open a userfaultfd")?;
        control(&events, UFFDIO_API, [API, FEATURES, 0, 0]).or_cannot("ask for unmap events")?;
        Ok(events)
    }

    pub(crate) fn start() -> Result<Self> {
        let signal = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let shared = Arc::new(Shared {
            events: Self::probe()?.into(),
            has_news: signal().or_cannot("make an eventfd")?.into(),
            must_stop: signal().or_cannot("make an eventfd")?.into(),
            has_started: AtomicBool::new(false),
            unmaps: Mutex::default(),
        });
        let theirs = Arc::clone(&shared);
        ucs::spawn_thread(move || theirs.run()).or_cannot("start a thread")?;
        // A thread allocates as it starts.
        while !shared.has_started.load(Ordering::Acquire) {
            thread::yield_now();
        }
        Ok(Self(shared, Process::current()))
    }

    /// Watches whole pages. Unless they make up a mapping or lie in a watched one, this splits their
    /// mapping, and the program's `mremap` of that would fail.
    pub(crate) fn watch(&self, pages: &Range<usize>) -> bool {
        let request = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        control(&self.0.events, UFFDIO_REGISTER, request).is_ok()
    }

    /// Whether every unmap so far is among those that the next [`Self::take`] gives. Another thread can
    /// map an address again before the event of its unmap has been read.
    pub(crate) fn is_up_to_date(&self) -> bool {
        // The kernel looks for pending events before it refuses the empty range.
        let refusal = control(&self.0.events, UFFDIO_WRITEPROTECT, [0; 4]);
        refusal.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    pub(crate) fn take(&self) -> Unmaps {
        let mut unmaps = self.0.unmaps.lock().unwrap_or_else(PoisonError::into_inner);
        if unmaps.1 > 0 {
            let _ = read(&self.0.has_news, &mut [0; 8]);
        }
        mem::take(&mut unmaps)
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.has_news.as_fd()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if self.1.is_current() && write(&self.0.must_stop, &1u64.to_ne_bytes()).is_ok() {
            while Arc::strong_count(&self.0) > 1 {
                thread::yield_now();
            }
        }
    }
}

impl Shared {
    fn run(&self) {
        self.has_started.store(true, Ordering::Release);
        loop {
            let mut waits =
                [&self.events, &self.must_stop].map(|it| PollFd::new(it, PollFlags::IN));
            if poll(&mut waits, None).is_ok() && !waits[1].revents().is_empty() {
                break;
            }
            // The kernel counts an event as handled once it is read, so the lock is taken first.
            let mut unmaps = self.unmaps.lock().unwrap_or_else(PoisonError::into_inner);
            let mut message = [0; 32];
            if read(&self.events, &mut message).is_ok() {
                unmaps.push(parse(&message));
                let _ = write(&self.has_news, &1u64.to_ne_bytes());
            }
        }
        // Dropping the descriptor frees memory, so this first ends the watch by replacing its file.
        // SAFETY: Both descriptors are ours, and stay open.
        unsafe { libc::dup3(self.must_stop.as_raw_fd(), self.events.as_raw_fd(), libc::O_CLOEXEC) };
    }
}

fn parse(message: &[u8; 32]) -> Unmap {
    let word = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]) as usize;
    let end = if message[0] == EVENT_REMAP { word(1) + word(3) } else { word(2) };
    Unmap { range: word(1)..end, keeps_mapping: message[0] == EVENT_REMOVE }
}

fn control(events: &impl AsRawFd, request: u32, mut words: [u64; 4]) -> io::Result<()> {
    // SAFETY: Each of the requests takes at most four words.
    match unsafe { libc::ioctl(events.as_raw_fd(), request as _, words.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The mappings that hold `pages`, if all are private and anonymous. A file's pages can be taken away
/// through the file, with no event.
pub(crate) fn anonymous_mappings(pages: &Range<usize>) -> Option<Range<usize>> {
    let mut found: Option<Range<usize>> = None;
    for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split([' ', '-']).take(2).map(|it| usize::from_str_radix(it, 16));
        let (start, end) = (fields.next()?.ok()?, fields.next()?.ok()?);
        if end <= pages.start {
            continue;
        }
        let fields: Vec<_> = line.split(' ').take(5).collect();
        let is_next = found.as_ref().map_or(start <= pages.start, |it| it.end == start);
        (is_next && matches!(fields[..], [_, mode, _, _, "0"] if mode.ends_with('p')))
            .then_some(())?;
        found.get_or_insert(start..end).end = end;
        if end >= pages.end {
            return found;
        }
    }
    None
}
