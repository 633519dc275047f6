//! A device's asynchronous events: read on the service thread, and passed to each interface.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use ucs::event::{Interest, Mailbox, Task, Wait};
use ucs::{Error, Result};
use uct::transport::{Background, spawn};

use crate::device::Device;
use crate::sys;

/// Something that happened apart from any work request.
#[derive(Clone, Debug)]
pub enum DeviceEvent {
    /// The link went down, or the port's LID changed. What was connected through it is cut off.
    PortLost(Error),
    /// The link is up again.
    PortActive,
    /// The device, or one of its completion or shared receive queues, is unusable.
    Fatal(Error),
    /// The queue pair with this number, which may be another subscriber's, is in the error state.
    QueuePairFailed(u32, Error),
    /// The queue pair with this number will take no more from its shared receive queue.
    LastWqeReached(u32),
}

/// A port's events. Its descriptor is readable while one waits.
pub struct Subscription(Arc<Mailbox<DeviceEvent>>);

impl Subscription {
    /// The oldest event. With none, this costs one load.
    #[inline]
    pub fn take(&self) -> Option<DeviceEvent> {
        if self.0.has_mail() { self.0.take() } else { None }
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

type Subscribers = Arc<Mutex<Vec<Weak<Mailbox<DeviceEvent>>>>>;

/// The task starts with the first subscriber, so that listing devices starts no thread.
#[derive(Default)]
pub(crate) struct AsyncEvents {
    task: Mutex<Option<Background>>,
    subscribers: Subscribers,
}

impl AsyncEvents {
    pub(crate) fn subscribe(&self, device: &Arc<Device>, port: u8) -> Result<Subscription> {
        let mailbox = Arc::new(Mailbox::new()?);
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&mailbox));
        drop(subscribers);
        let mut task = self.task.lock();
        if task.is_none() {
            let (device, subscribers) = (device.clone(), self.subscribers.clone());
            *task = Some(spawn(Reader { device, port, subscribers })?);
        }
        Ok(Subscription(mailbox))
    }
}

struct Reader {
    device: Arc<Device>,
    port: u8,
    subscribers: Subscribers,
}

impl Task for Reader {
    fn run(&mut self, _now: Instant) -> Option<Wait> {
        let (functions, mut raw) = (self.device.functions, sys::ibv_async_event::default());
        // SAFETY: The context is open, and its descriptor does not block.
        while unsafe { (functions.ibv_get_async_event)(self.device.context.as_ptr(), &mut raw) }
            == 0
        {
            // SAFETY: Destroying the event's object waits for the acknowledgement.
            let event = unsafe { self.interpret(&raw) };
            // SAFETY: The event is acknowledged once.
            unsafe { (functions.ibv_ack_async_event)(&mut raw) };
            let Some(event) = event else { continue };
            for subscriber in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
                subscriber.post(event.clone());
            }
            // The descriptor of a device that has gone stays readable for ever.
            if raw.event_type == sys::IBV_EVENT_DEVICE_FATAL {
                return None;
            }
        }
        let descriptor = self.device.events.as_fd().as_raw_fd();
        Some(Wait { descriptor: Some((descriptor, Interest::READ)), deadline: None })
    }
}

impl Reader {
    /// # Safety
    /// The event must come from the library, and not be acknowledged yet.
    unsafe fn interpret(&self, event: &sys::ibv_async_event) -> Option<DeviceEvent> {
        // SAFETY: Each closure is called only for the kinds of event that have that member.
        let (number, is_our_port) = unsafe {
            (|| (*event.element.qp).qp_num, || event.element.port_num == self.port.into())
        };
        let name = format!("{}:{}", self.device.name(), self.port);
        let lost = |what| {
            ucs::log_warn!("{name}: {what}");
            DeviceEvent::PortLost(ucs::error!(Unreachable, "{name}: {what}"))
        };
        let fatal = |what| DeviceEvent::Fatal(ucs::error!(Io, "{name}: {what}; see dmesg"));
        let failed = |what| {
            let error = ucs::error!(Io, "{name}, queue pair {:#x}: {what}", number());
            DeviceEvent::QueuePairFailed(number(), error)
        };
        Some(match event.event_type {
            sys::IBV_EVENT_PORT_ERR if is_our_port() => lost("the link went down"),
            sys::IBV_EVENT_LID_CHANGE if is_our_port() => lost("the port was given another LID"),
            sys::IBV_EVENT_PORT_ACTIVE if is_our_port() => DeviceEvent::PortActive,
            sys::IBV_EVENT_DEVICE_FATAL => fatal("the device failed or was removed"),
            sys::IBV_EVENT_CQ_ERR => fatal("a completion queue failed"),
            sys::IBV_EVENT_SRQ_ERR => fatal("a shared receive queue failed"),
            sys::IBV_EVENT_QP_FATAL => failed("the device reports a fatal error"),
            sys::IBV_EVENT_QP_REQ_ERR => failed("the peer sent an invalid request"),
            sys::IBV_EVENT_QP_ACCESS_ERR => failed("the peer used a key that is not valid here"),
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => DeviceEvent::LastWqeReached(number()),
            other => {
                ucs::log_debug!("{name}: ignoring an event of type {other}");
                return None;
            }
        })
    }
}
