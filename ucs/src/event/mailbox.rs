//! Handing values to a thread that either polls or sleeps.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
#[cfg(not(ucx_loom))]
use std::sync::{Mutex, atomic::AtomicBool};

#[cfg(ucx_loom)]
use loom::sync::{Mutex, atomic::AtomicBool};

use super::Signal;
use crate::Result;
use crate::fork::Process;

/// Entries that an emptied queue keeps room for.
const KEPT_CAPACITY: usize = 64;

/// A queue whose descriptor is readable while it holds mail. In a forked child it gives no mail
/// and accepts none.
#[derive(Debug)]
pub struct Mailbox<T> {
    queue: Mutex<VecDeque<T>>,
    // These two change only under the lock of the queue, so they never disagree with it for long.
    has_mail: AtomicBool,
    signal: Signal,
    process: Process,
}

impl<T> Mailbox<T> {
    /// An empty mailbox.
    pub fn new() -> Result<Self> {
        Ok(Self {
            queue: Mutex::default(),
            has_mail: AtomicBool::new(false),
            signal: Signal::new()?,
            process: Process::current(),
        })
    }

    /// Adds `mail` behind any that is waiting.
    pub fn post(&self, mail: T) {
        if !self.process.is_current() {
            return;
        }
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.push_back(mail);
        if queue.len() == 1 {
            // The flag is set first, so that whoever the signal wakes sees it.
            self.has_mail.store(true, Ordering::Release);
            self.signal.raise();
        }
    }

    /// Whether [`Mailbox::take`] is worth calling. It costs one load.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire)
    }

    /// Takes the oldest mail.
    pub fn take(&self) -> Option<T> {
        if !self.process.is_current() {
            self.has_mail.store(false, Ordering::Release);
            return None;
        }
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let mail = queue.pop_front()?;
        if queue.is_empty() {
            queue.shrink_to(KEPT_CAPACITY);
            self.has_mail.store(false, Ordering::Release);
            self.signal.clear();
        }
        Some(mail)
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl<T> Drop for Mailbox<T> {
    fn drop(&mut self) {
        // The fork may have caught another thread half way through changing the queue.
        if !self.process.is_current() {
            mem::forget(mem::take(self.queue.get_mut().unwrap_or_else(PoisonError::into_inner)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::event::{EventSet, Interest, is_readable};

    #[test]
    fn it_is_readable_exactly_while_it_holds_mail() {
        let mailbox = Mailbox::new().unwrap();
        mailbox.post(1);
        mailbox.post(2);
        for expected in [Some(1), Some(2), None] {
            assert_eq!(mailbox.has_mail(), expected.is_some());
            assert_eq!(is_readable(&mailbox), expected.is_some());
            assert_eq!(mailbox.take(), expected);
        }
    }

    #[test]
    fn a_sleeper_misses_no_mail() {
        let (mailbox, set) = (Mailbox::new().unwrap(), EventSet::new().unwrap());
        set.add(&mailbox, 0, Interest::READ).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| (0..10_000).for_each(|number| mailbox.post(number)));
            for number in 0..10_000 {
                assert_eq!(set.wait(Some(Duration::from_secs(30))).unwrap().len(), 1);
                assert!(mailbox.has_mail());
                assert_eq!(mailbox.take(), Some(number));
            }
        });
    }
}

#[cfg(all(test, ucx_loom))]
mod loom_tests {
    use std::sync::Arc;

    use loom::thread;

    use super::*;

    #[test]
    fn a_sleeper_wakes_for_all_mail_and_for_nothing_else() {
        loom::model(|| {
            let mailbox = Arc::new(Mailbox::new().unwrap());
            let posters = [1, 2].map(|mail| {
                let mailbox = Arc::clone(&mailbox);
                thread::spawn(move || mailbox.post(mail))
            });
            let taken = [(); 2].map(|()| {
                mailbox.signal.wait();
                assert!(mailbox.has_mail());
                mailbox.take()
            });
            assert!(matches!(taken, [Some(1), Some(2)] | [Some(2), Some(1)]));
            posters.into_iter().for_each(|poster| poster.join().unwrap());
            assert!(!mailbox.has_mail() && !mailbox.signal.clear());
        });
    }

    #[test]
    fn a_poller_leaves_the_signal_raised_only_for_mail_that_it_missed() {
        loom::model(|| {
            let mailbox = Arc::new(Mailbox::new().unwrap());
            let shared = Arc::clone(&mailbox);
            let poster = thread::spawn(move || shared.post(1));
            let is_taken = mailbox.take().is_some();
            poster.join().unwrap();
            assert_eq!((mailbox.has_mail(), mailbox.signal.clear()), (!is_taken, !is_taken));
        });
    }
}
