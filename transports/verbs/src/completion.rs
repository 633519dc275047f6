//! Completion queues, the channel that wakes their owner, and what a failed completion means.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::{Error, OsContext, Result, Status};

use crate::Port;
use crate::device::Device;
use crate::object::{LibraryFd, Object, cannot_pin, check};
use crate::sys::{self, Functions};

/// A descriptor that turns readable when an [armed](CompletionQueue::arm) queue gets a completion.
pub struct CompletionChannel {
    descriptor: LibraryFd,
    object: Object<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

impl CompletionChannel {
    /// Makes a channel with no queues.
    pub fn new(port: &Port) -> Result<Arc<Self>> {
        let device = port.domain.device.clone();
        let &Functions {
            ibv_create_comp_channel: create, ibv_destroy_comp_channel: destroy, ..
        } = device.functions;
        // SAFETY: The context is open, and outlives the channel.
        let object = unsafe { Object::new(create(device.context.as_ptr()), destroy) }
            .or_cannot("create a completion channel")?;
        // SAFETY: The channel outlives the wrapper.
        let descriptor = unsafe { LibraryFd::new((*object.as_ptr()).fd) }.nonblocking()?;
        Ok(Arc::new(Self { descriptor, object, device }))
    }

    /// Makes the descriptor quiet. Before sleeping, do this, arm each queue, and poll each again.
    pub fn clear(&self) {
        let &Functions { ibv_get_cq_event, ibv_ack_cq_events, .. } = self.device.functions;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The channel is alive, and destroying a queue waits for the acknowledgement.
        unsafe {
            while ibv_get_cq_event(self.object.as_ptr(), &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Where the device reports finished work. An overflow breaks every queue pair that uses it, and in
/// the error state even unsignalled requests complete, so leave room for all that is posted.
pub struct CompletionQueue {
    pub(crate) object: Object<sys::ibv_cq>,
    poll: sys::PollCq,
    notify: sys::ReqNotifyCq,
    capacity: Mutex<usize>,
    _channel: Option<Arc<CompletionChannel>>,
    device: Arc<Device>,
}

impl CompletionQueue {
    /// A queue of at least `capacity` entries.
    pub fn new(
        port: &Port,
        capacity: usize,
        channel: Option<&Arc<CompletionChannel>>,
    ) -> Result<Arc<Self>> {
        let device = port.domain.device.clone();
        let poll = device.operation(|table| table.poll_cq)?;
        let notify = device.operation(|table| table.req_notify_cq)?;
        let &Functions { ibv_create_cq: create, ibv_destroy_cq: destroy, .. } = device.functions;
        let (context, entries) = (device.context.as_ptr(), entries(&device, capacity)?);
        let raw = channel.map_or(ptr::null_mut(), |channel| channel.object.as_ptr());
        // SAFETY: The context and the channel outlive the queue.
        let object =
            unsafe { Object::new(create(context, entries, ptr::null_mut(), raw, 0), destroy) }
                .map_err(|error| {
                    cannot_pin(format_args!("create a queue for {capacity} completions"), error)
                })?;
        let (capacity, _channel) = (Mutex::new(capacity), channel.cloned());
        Ok(Arc::new(Self { object, poll, notify, capacity, _channel, device }))
    }

    /// Enlarges the queue, if it has fewer than `needed` entries.
    pub fn reserve(&self, needed: usize) -> Result<()> {
        let mut capacity = self.capacity.lock();
        if needed > *capacity {
            let limit = self.device.attributes().max_cqe as usize;
            let wanted = (2 * *capacity).min(limit).max(needed);
            let entries = entries(&self.device, wanted)?;
            // SAFETY: The queue is alive.
            check(unsafe { (self.device.functions.ibv_resize_cq)(self.object.as_ptr(), entries) })
                .map_err(|error| cannot_pin("enlarge a completion queue", error))?;
            *capacity = wanted;
        }
        Ok(())
    }

    /// Moves the oldest completions to the start of `into`, and returns their count. In a failed
    /// completion, only `wr_id`, `status`, `qp_num` and `vendor_err` mean anything.
    #[inline]
    pub fn poll(&self, into: &mut [sys::ibv_wc]) -> Result<usize> {
        let (queue, room) = (self.object.in_this_process()?, into.len().min(1 << 16) as c_int);
        // SAFETY: The queue is alive, and `into` has that much room.
        let count = unsafe { (self.poll)(queue, room, into.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| self.broken())
    }

    /// Asks for one event on the channel, at the next completion. Completions already in the queue
    /// raise none.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: The queue is alive.
        check(unsafe { (self.notify)(self.object.in_this_process()?, 0) })
            .or_cannot("arm a completion queue")
    }

    #[cold]
    fn broken(&self) -> Error {
        ucs::error!(Io, "{}: cannot poll a completion queue; see dmesg", self.device.name())
    }
}

fn entries(device: &Device, count: usize) -> Result<c_int> {
    let limit = device.attributes().max_cqe;
    c_int::try_from(count).ok().filter(|&count| count <= limit).ok_or_else(|| {
        let name = device.name();
        ucs::error!(ExceedsLimit, "a completion queue of {name} holds {limit} entries, not {count}")
    })
}

/// Describes a failed completion: the device, the queue pair, the status and its likely cause.
#[cold]
pub fn completion_error(port: &Port, completion: &sys::ibv_wc) -> Error {
    macro_rules! table {
        ($($name:ident => $status:ident, $cause:literal;)*) => {
            match completion.status {
                $(sys::$name => (stringify!($name), Status::$status, $cause),)*
                _ => ("an unusual status", Status::Io, "see dmesg"),
            }
        };
    }
    let (name, status, cause) = table! {
        IBV_WC_LOC_LEN_ERR => Io, "a message is longer than the buffer or the port allows";
        IBV_WC_LOC_QP_OP_ERR => Io, "the device does not accept the request";
        IBV_WC_LOC_PROT_ERR => InvalidAddress, "a local buffer is not inside its registration";
        IBV_WC_WR_FLUSH_ERR => ConnectionReset, "an earlier fault stopped the queue pair";
        IBV_WC_BAD_RESP_ERR => Io, "the peer's adapter gave an unexpected answer";
        IBV_WC_LOC_ACCESS_ERR => Io, "the peer used a key that is not valid here";
        IBV_WC_REM_INV_REQ_ERR => Rejected, "the peer's buffer is too short, or it lacks the verb";
        IBV_WC_REM_ACCESS_ERR => InvalidAddress, "the region's owner has probably released it";
        IBV_WC_REM_OP_ERR => Rejected, "the peer's adapter could not finish the operation";
        IBV_WC_RETRY_EXC_ERR => EndpointTimeout,
            "the peer has gone, or the path is broken: check the link, the GIDs and the MTU";
        IBV_WC_RNR_RETRY_EXC_ERR => EndpointTimeout, "the peer posts no receive buffers";
        IBV_WC_REM_ABORT_ERR => Rejected, "the peer's adapter gave the operation up";
        IBV_WC_FATAL_ERR => Io, "the device has failed; see dmesg";
        IBV_WC_RESP_TIMEOUT_ERR => EndpointTimeout, "the peer's adapter did not answer";
        IBV_WC_GENERAL_ERR => Io, "see dmesg";
    };
    let &sys::ibv_wc { qp_num, status: code, vendor_err, .. } = completion;
    let place = format!("{}, queue pair {qp_num:#x}", port.name());
    Error::new(status, format!("{place}: {name} ({code}, vendor {vendor_err:#x}): {cause}"))
}
