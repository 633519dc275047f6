//! Sleeping until a worker has work. These functions need UCP_FEATURE_WAKEUP.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use ucp::{Alarm, Result};
use ucs::OsContext;

use crate::api::*;
use crate::entry::{Bits, borrow, borrow_mut, checked, entry, invalid, unsupported};
use crate::masked::{Masked, field};
use crate::worker::Worker;

pub(crate) struct Wakeup {
    /// Wakes the worker. Any thread may use it without the worker's lock.
    alarm: Result<Alarm>,
    /// Whether the descriptor is in the program's epoll set. Closing the descriptor removes it from
    /// there.
    is_external: bool,
    /// Whether a thread may be asleep on the descriptor.
    is_armed: Cell<bool>,
}

impl Wakeup {
    pub(crate) unsafe fn new(
        worker: &ucp::Worker,
        params: Masked<ucp_worker_params_t>,
    ) -> Result<Self> {
        let set = field!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD);
        if let (Some(set), Ok(descriptor)) = (set, worker.descriptor()) {
            if set < 0 {
                return Err(invalid(format!("event_fd is {set}")));
            }
            let events = field!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let data = field!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA);
            let (data, mut flags) = (data.unwrap_or(ptr::null_mut()), EventFlags::IN);
            flags.set(EventFlags::ET, events.has(UCP_WAKEUP_EDGE));
            epoll::add(BorrowedFd::borrow_raw(set), descriptor, EventData::new_ptr(data), flags)
                .or_cannot("add the worker to event_fd")?;
        }
        Ok(Self { alarm: worker.alarm(), is_external: set.is_some(), is_armed: Cell::new(false) })
    }

    /// Wakes a sleeping thread, because another thread's call may disarm the worker or complete
    /// what the sleeper waits for.
    #[inline]
    pub(crate) fn wake_sleeper(&self) {
        if self.is_armed.take()
            && let Ok(alarm) = &self.alarm
        {
            alarm.ring();
        }
    }
}

impl Worker {
    fn arm(&self) -> Result<bool> {
        self.inner.arm().inspect(|&is_armed| self.wakeup.is_armed.set(is_armed))
    }
}

/// Gives the descriptor that turns readable, after ucp_worker_arm, when there is work.
///
/// Difference: Every kind of event wakes the worker, whichever were asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    checked("ucp_worker_get_efd", || {
        let worker = Worker::enter(worker)?;
        if worker.wakeup.is_external {
            return Err(unsupported("asking a worker with event_fd for its descriptor"));
        }
        *borrow_mut(fd, "fd")? = worker.inner.descriptor()?.as_raw_fd();
        Ok(())
    })
}

/// Prepares for a wait on the descriptor. After UCS_ERR_BUSY, progress the worker and arm it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    entry("ucp_worker_arm", || {
        Ok(if Worker::enter(worker)?.arm()? { UCS_OK } else { UCS_ERR_BUSY })
    })
}

/// Sleeps until there may be work, or a signal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    checked("ucp_worker_wait", || {
        let guard = Worker::enter(worker)?;
        let (descriptor, is_armed) = (guard.inner.descriptor()?.as_raw_fd(), guard.arm()?);
        drop(guard);
        if is_armed {
            // An error is ignored, since the program progresses after any wake-up.
            let _ =
                poll(&mut [PollFd::new(&BorrowedFd::borrow_raw(descriptor), PollFlags::IN)], None);
        }
        Ok(())
    })
}

/// Hints that the caller is spinning on a word that a peer will write, and returns at once.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    std::hint::spin_loop();
}

/// Wakes the worker or, if it is awake, ends its next sleep. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    checked("ucp_worker_signal", || {
        borrow(worker, "worker")?.wakeup.alarm.as_ref().map(Alarm::ring).map_err(Clone::clone)
    })
}
