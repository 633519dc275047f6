//! What a forked child inherits, and what it can still do.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Instant;
use std::{iter, thread};

use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use ucs::event::{self, Mailbox, Task, Wait};
use ucs::fork::{Fd, Process};

use crate::support::{TIMEOUT, isolated};

fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only the allocator, which the C library prepares for a fork, and
    // the code under test. It leaves without returning, and the alarm bounds its life.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(TIMEOUT.as_secs() as u32);
                libc::_exit(panic::catch_unwind(AssertUnwindSafe(body)).is_err().into())
            }
            id => Pid::from_raw(id.max(0)).expect("fork failed"),
        }
    }
}

#[track_caller]
fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

fn connection() -> (Fd, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_read_timeout(Some(TIMEOUT)).unwrap();
    (OwnedFd::from(ours).into(), theirs)
}

struct Report(Sender<()>);

impl Task for Report {
    fn run(&mut self, _: Instant) -> Option<Wait> {
        self.0.send(()).ok().map(|()| Wait::default())
    }
}

#[test]
fn a_lingering_child_does_not_hide_a_close() {
    isolated(&[], "", || {
        let parent = Process::current();
        let (ours, mut peer) = connection();
        let copy = ours.try_clone().unwrap();
        let (released, mut release) = connection();
        let mut released = File::from(released.into_owned());
        let child = fork(|| {
            assert!(!parent.is_current() && Process::current().is_current());
            for inert in [&ours, &copy] {
                assert_eq!(fcntl_getfd(inert), Ok(FdFlags::CLOEXEC));
                assert!(rustix::io::write(inert, b"x").is_err());
            }
            released.read_exact(&mut [0]).unwrap();
        });
        drop((ours, copy));
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
        release.write_all(b"x").unwrap();
        assert_succeeds(child);
        assert!(parent.is_current());
    });
}

#[test]
fn descriptors_are_replaced_even_in_a_full_table() {
    isolated(&[], "", || {
        let (ours, _peer) = connection();
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        let copies: Vec<_> = iter::from_fn(|| ours.try_clone().ok()).collect();
        assert!(ours.try_clone().unwrap_err().message().contains("limited to 64 open files"));
        assert_succeeds(fork(|| {
            for inert in copies.iter().chain([&ours]) {
                assert_eq!(rustix::io::write(inert, b"x"), Err(rustix::io::Errno::NOTCONN));
            }
        }));
    });
}

#[test]
fn a_number_that_the_child_reused_is_left_alone() {
    isolated(&[], "", || {
        let (ours, _peer) = connection();
        assert_succeeds(fork(|| {
            let (number, null) = (ours.as_raw_fd(), File::create("/dev/null").unwrap());
            // SAFETY: this takes the number from `ours`, as a daemon would, to see that it copes.
            assert_eq!(unsafe { libc::dup2(null.as_raw_fd(), number) }, number);
            drop(ours);
            // SAFETY: the buffer holds the one byte.
            let write = || unsafe { libc::write(number, c"x".as_ptr().cast(), 1) };
            assert_succeeds(fork(|| assert_eq!(write(), 1)));
        }));
    });
}

#[test]
fn a_child_of_a_busy_parent_has_its_own_service() {
    isolated(&[], "", || {
        let (sender, runs) = mpsc::channel();
        let mut inherited = Some(event::spawn(Report(sender)).unwrap());
        runs.recv_timeout(TIMEOUT).unwrap();
        let (mailbox, done) =
            (Mailbox::new().unwrap(), &*Box::leak(Box::new(AtomicBool::new(false))));
        mailbox.post(1);
        let busy = thread::spawn(|| {
            while !done.load(Ordering::Relaxed) {
                drop((connection(), event::spawn(Report(mpsc::channel().0))));
            }
        });
        for _ in 0..50 {
            assert_succeeds(fork(|| {
                inherited.take().unwrap().wake();
                assert_eq!((mailbox.take(), mailbox.has_mail()), (None, false));
                let (sender, runs) = mpsc::channel();
                let _own = event::spawn(Report(sender)).unwrap();
                runs.recv_timeout(TIMEOUT).unwrap();
            }));
        }
        done.store(true, Ordering::Relaxed);
        busy.join().unwrap();
        inherited.as_ref().unwrap().wake();
        runs.recv_timeout(TIMEOUT).unwrap();
        assert_eq!(mailbox.take(), Some(1));
    });
}
