//! Waiting for any of several descriptors.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use crate::fork::Fd;
use crate::{Error, OsContext, Result, error};

const BATCH: usize = 32;
/// The most that `epoll_wait` takes: 24 days.
const LONGEST_WAIT: Duration = Duration::from_millis(i32::MAX as u64);

bitflags::bitflags! {
    /// What to watch a descriptor for. Hang-ups and errors are always reported.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Interest: u32 {
        /// A read would not block.
        const READ = 1;
        /// A write would not block.
        const WRITE = 2;
    }
}

/// A level-triggered set of descriptors. It is readable while any of them is ready, so sets nest.
#[derive(Debug)]
pub struct EventSet(Fd);

/// A descriptor that is ready. A hang-up or an error counts as both readable and writable, so
/// that the next transfer reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The number that the descriptor was added with.
    pub token: u64,
    /// A read would not block.
    pub readable: bool,
    /// A write would not block.
    pub writable: bool,
}

/// The events of one [`EventSet::wait`], at most 32. Any others are reported by the next.
#[derive(Debug)]
pub struct Ready {
    events: [MaybeUninit<epoll::Event>; BATCH],
    unread: Range<usize>,
}

impl EventSet {
    /// An empty set.
    pub fn new() -> Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC).or_cannot("create an event set")?.into()))
    }

    /// Starts to watch a descriptor, whose events will carry `token`.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        match epoll::add(&self.0, fd, EventData::new_u64(token), flags(interest)) {
            Err(Errno::NOSPC) => Err(error!(
                ExceedsLimit,
                "cannot watch a descriptor: this user has reached fs.epoll.max_user_watches"
            )),
            result => result.or_cannot("watch a descriptor"),
        }
    }

    /// Changes the token and the interest of a descriptor in the set.
    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        epoll::modify(&self.0, fd, EventData::new_u64(token), flags(interest))
            .or_cannot("change the watch on a descriptor")
    }

    /// Watches a descriptor for one event. Renewing a watch takes constant time, whereas adding a
    /// nested set makes the kernel visit every descriptor in that.
    pub(super) fn watch_once(
        &self,
        fd: BorrowedFd<'_>,
        token: u64,
        interest: Interest,
    ) -> Result<()> {
        let flags = flags(interest) | EventFlags::ONESHOT;
        let renew = || epoll::modify(&self.0, fd, EventData::new_u64(token), flags);
        renew().or_else(|_| {
            self.add(fd, token, interest).and_then(|()| renew().or_cannot("watch a descriptor"))
        })
    }

    /// Stops watching the descriptor with this number, which may have been closed.
    pub(super) fn forget(&self, fd: RawFd) {
        // SAFETY: The call takes only numbers, and fails on one that is not in the set.
        unsafe {
            libc::epoll_ctl(self.0.as_raw_fd(), libc::EPOLL_CTL_DEL, fd, std::ptr::null_mut())
        };
    }

    /// Stops watching a descriptor, if it is in the set. Do this before closing it: closing is
    /// enough only when no duplicate exists in any process.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Sleeps until a descriptor is ready. There are no events if a signal arrived or `timeout`,
    /// rounded up to a millisecond, passed.
    #[inline]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Ready> {
        let milliseconds =
            |time: Duration| time.min(LONGEST_WAIT).as_nanos().div_ceil(1_000_000) as i32;
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
        // The wrapper in `rustix` leaves an argument undefined, which valgrind reports.
        // SAFETY: Both event types have the kernel's layout, and there is room for that many.
        let count = unsafe {
            let (set, room) = (self.0.as_fd().as_raw_fd(), events.as_mut_ptr().cast());
            libc::epoll_wait(set, room, BATCH as i32, timeout.map_or(-1, milliseconds))
        };
        let count = match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            Err(error) => return Err(Error::os("wait for events", error)),
        };
        Ok(Ready { events, unread: 0..count })
    }
}

impl AsFd for EventSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Iterator for Ready {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        // SAFETY: `unread` covers only entries that the kernel filled.
        let epoll::Event { flags, data, .. } =
            unsafe { self.events[self.unread.next()?].assume_init() };
        let broken = EventFlags::HUP | EventFlags::ERR;
        Some(Event {
            token: data.u64(),
            readable: flags.intersects(EventFlags::IN | broken),
            writable: flags.intersects(EventFlags::OUT | broken),
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.unread.size_hint()
    }
}

impl ExactSizeIterator for Ready {}

fn flags(interest: Interest) -> EventFlags {
    let mut flags = EventFlags::empty();
    flags.set(EventFlags::IN, interest.contains(Interest::READ));
    flags.set(EventFlags::OUT, interest.contains(Interest::WRITE));
    flags
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::event::{Signal, is_readable};

    fn poll(set: &EventSet) -> Vec<(u64, bool, bool)> {
        let ready = set.wait(Some(Duration::ZERO)).unwrap();
        ready.map(|event| (event.token, event.readable, event.writable)).collect()
    }

    #[test]
    fn events_follow_the_interest_and_repeat() {
        let set = EventSet::new().unwrap();
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        set.add(&ours, u64::MAX, Interest::READ).unwrap();
        assert_eq!(poll(&set), []);
        theirs.write_all(b"x").unwrap();
        assert_eq!(poll(&set), [(u64::MAX, true, false)]);
        assert!(is_readable(&set));
        assert_eq!(set.wait(Some(Duration::MAX)).unwrap().len(), 1);
        set.modify(&ours, 2, Interest::WRITE).unwrap();
        assert_eq!(poll(&set), [(2, false, true)]);
        set.remove(&ours);
        assert_eq!(poll(&set), []);
    }

    #[test]
    fn a_hang_up_is_readable_and_writable() {
        let set = EventSet::new().unwrap();
        let (ours, _) = UnixStream::pair().unwrap();
        set.add(&ours, 1, Interest::empty()).unwrap();
        assert_eq!(poll(&set), [(1, true, true)]);
    }

    #[test]
    fn events_beyond_a_batch_come_next() {
        let set = EventSet::new().unwrap();
        let signals: Vec<_> = (0..40).map(|_| Signal::new().unwrap()).collect();
        for (token, signal) in (0..).zip(&signals) {
            signal.raise();
            set.add(signal, token, Interest::READ).unwrap();
        }
        for expected in [32, 8, 0] {
            let cleared = poll(&set).into_iter().filter(|event| signals[event.0 as usize].clear());
            assert_eq!(cleared.count(), expected);
        }
    }
}
