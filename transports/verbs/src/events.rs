//! A device's asynchronous events: read on the service thread, and passed to each interface.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucs::event::{Interest, Mailbox, Task, Wait};
use ucs::{Error, Result};
use uct::transport::{Background, spawn};

use crate::device::Device;
use crate::port::Identity;
use crate::sys;

/// Something that happened apart from any work request.
#[derive(Clone, Debug)]
pub enum DeviceEvent {
    /// The port carries nothing for now. Its connections may yet go on.
    PortDown,
    /// The link has stayed down, or the port has kept another address, for the subscriber's patience.
    /// What was connected through it is cut off.
    PortLost(Error),
    /// The port is usable again.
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

struct Subscriber {
    mailbox: Weak<Mailbox<DeviceEvent>>,
    patience: Duration,
    knows_of_loss: bool,
}

impl Subscriber {
    fn post(&self, event: DeviceEvent) {
        self.mailbox.upgrade().into_iter().for_each(|mailbox| mailbox.post(event.clone()));
    }
}

type Subscribers = Arc<Mutex<Vec<Subscriber>>>;

/// The task starts with the first subscriber, so that listing devices starts no thread.
#[derive(Default)]
pub(crate) struct AsyncEvents {
    task: Mutex<Option<Background>>,
    subscribers: Subscribers,
}

impl AsyncEvents {
    /// Whether the port has been unusable for longer than a subscriber's patience.
    pub(crate) fn is_lost(&self) -> bool {
        self.subscribers.lock().iter().any(|subscriber| subscriber.knows_of_loss)
    }

    pub(crate) fn subscribe(
        &self,
        device: &Arc<Device>,
        port: Identity,
        patience: Duration,
    ) -> Result<Subscription> {
        let mailbox = Arc::new(Mailbox::new()?);
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.mailbox.strong_count() > 0);
        subscribers.push(Subscriber {
            mailbox: Arc::downgrade(&mailbox),
            patience,
            knows_of_loss: false,
        });
        drop(subscribers);
        let mut task = self.task.lock();
        if task.is_none() {
            let (device, subscribers) = (device.clone(), self.subscribers.clone());
            *task = Some(spawn(Reader { device, port, subscribers, outage: None })?);
        }
        Ok(Subscription(mailbox))
    }
}

struct Reader {
    device: Arc<Device>,
    port: Identity,
    subscribers: Subscribers,
    /// Since when the port has been unusable, and why.
    outage: Option<(Instant, &'static str)>,
}

const PORT_EVENTS: [u32; 5] = [
    sys::IBV_EVENT_PORT_ERR,
    sys::IBV_EVENT_PORT_ACTIVE,
    sys::IBV_EVENT_LID_CHANGE,
    sys::IBV_EVENT_GID_CHANGE,
    sys::IBV_EVENT_PKEY_CHANGE,
];

impl Task for Reader {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        let (functions, mut raw) = (self.device.functions, sys::ibv_async_event::default());
        // SAFETY: The context is open, and its descriptor does not block.
        while unsafe { (functions.ibv_get_async_event)(self.device.context.as_ptr(), &mut raw) }
            == 0
        {
            // SAFETY: Destroying the event's object waits for the acknowledgement.
            let event = unsafe { self.interpret(&raw) };
            // SAFETY: The event is acknowledged once.
            unsafe { (functions.ibv_ack_async_event)(&mut raw) };
            if PORT_EVENTS.contains(&raw.event_type) {
                self.examine_port(now);
            }
            let Some(event) = event else { continue };
            self.subscribers.lock().iter().for_each(|subscriber| subscriber.post(event.clone()));
            // The descriptor of a device that has gone stays readable for ever.
            if raw.event_type == sys::IBV_EVENT_DEVICE_FATAL {
                return None;
            }
        }
        let descriptor = self.device.events.as_fd().as_raw_fd();
        Some(Wait {
            descriptor: Some((descriptor, Interest::READ)),
            deadline: self.report_port(now),
        })
    }
}

impl Reader {
    fn name(&self) -> String {
        format!("{}:{}", self.device.name(), self.port.number)
    }

    fn examine_port(&mut self, now: Instant) {
        let (since, what) = (self.outage.map(|(since, _)| since), self.port.outage(&self.device));
        match (since, what) {
            (None, Some(what)) => ucs::log_warn!("{}: {what}", self.name()),
            (Some(since), None) => {
                ucs::log_info!("{} is back after {:?}", self.name(), now - since)
            }
            _ => {}
        }
        self.outage = what.map(|what| (since.unwrap_or(now), what));
        // The port may have been up unseen, and have new endpoints, so a loss is reported again.
        for subscriber in self.subscribers.lock().iter_mut() {
            subscriber.knows_of_loss = false;
            subscriber.post(what.map_or(DeviceEvent::PortActive, |_| DeviceEvent::PortDown));
        }
    }

    /// Tells each subscriber of an outage that has outlasted its patience, and returns when the next is due.
    fn report_port(&self, now: Instant) -> Option<Instant> {
        let ((since, what), mut subscribers) = (self.outage?, self.subscribers.lock());
        let report = |subscriber: &mut Subscriber| {
            let due = since.checked_add(subscriber.patience)?;
            if due <= now && !std::mem::replace(&mut subscriber.knows_of_loss, true) {
                subscriber.post(DeviceEvent::PortLost(ucs::error!(
                    Unreachable,
                    "{}: {what}",
                    self.name()
                )));
            }
            (due > now).then_some(due)
        };
        subscribers.iter_mut().filter_map(report).min()
    }

    /// # Safety
    /// The event must come from the library, and not be acknowledged yet.
    unsafe fn interpret(&self, event: &sys::ibv_async_event) -> Option<DeviceEvent> {
        // SAFETY: The closure is called only for the kinds of event that have that member.
        let (number, name) = (|| unsafe { (*event.element.qp).qp_num }, self.name());
        let fatal = |what| DeviceEvent::Fatal(ucs::error!(Io, "{name}: {what}; see dmesg"));
        let failed = |what| {
            let error = ucs::error!(Io, "{name}, queue pair {:#x}: {what}", number());
            DeviceEvent::QueuePairFailed(number(), error)
        };
        Some(match event.event_type {
            sys::IBV_EVENT_DEVICE_FATAL => fatal("the device failed or was removed"),
            sys::IBV_EVENT_CQ_ERR => fatal("a completion queue failed"),
            sys::IBV_EVENT_SRQ_ERR => fatal("a shared receive queue failed"),
            sys::IBV_EVENT_QP_FATAL => failed("the device reports a fatal error"),
            sys::IBV_EVENT_QP_REQ_ERR => failed("the peer sent an invalid request"),
            sys::IBV_EVENT_QP_ACCESS_ERR => failed("the peer used a key that is not valid here"),
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => DeviceEvent::LastWqeReached(number()),
            other if PORT_EVENTS.contains(&other) => return None,
            other => {
                ucs::log_debug!("{name}: ignoring an event of type {other}");
                return None;
            }
        })
    }
}
