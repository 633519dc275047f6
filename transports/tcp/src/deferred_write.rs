//! The rest of a frame that the kernel took only in part, when its sender has been told that it is
//! done. The sender may never progress again, so the service thread finishes the write.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use ucs::event::{Interest, Task, Wait};
use uct::Result;
use uct::transport::{Background, spawn};

use crate::socket::Socket;

/// A write on the service thread. Until it is done, nothing else may write to the socket.
pub(crate) struct DeferredWrite {
    done: Arc<AtomicBool>,
    _task: Background,
}

impl DeferredWrite {
    pub(crate) fn start(socket: &Arc<Socket>, rest: &[u8]) -> Result<Self> {
        let done = Arc::new(AtomicBool::new(false));
        let writer =
            Writer { socket: Arc::clone(socket), rest: rest.to_vec(), done: Arc::clone(&done) };
        Ok(Self { done, _task: spawn(writer)? })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.done.load(Ordering::Acquire)
    }
}

struct Writer {
    socket: Arc<Socket>,
    rest: Vec<u8>,
    done: Arc<AtomicBool>,
}

impl Task for Writer {
    fn run(&mut self, _now: Instant) -> Option<Wait> {
        match net::send(&*self.socket, &self.rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(count) => drop(self.rest.drain(..count)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            // The stream must not go on after half a frame. The worker then finds it broken.
            Err(_) => {
                let _ = net::shutdown(&*self.socket, net::Shutdown::Write);
                self.rest.clear();
            }
        }
        if self.rest.is_empty() {
            self.done.store(true, Ordering::Release);
            return None;
        }
        Some(Wait {
            descriptor: Some((self.socket.as_fd().as_raw_fd(), Interest::WRITE)),
            deadline: None,
        })
    }
}
