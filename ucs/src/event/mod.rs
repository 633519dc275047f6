//! The async context: waiting for descriptors and deadlines, and doing so in the background.
//!
//! [`spawn`] puts a [`Task`] on the service thread, which runs it whenever what it [`Wait`]s for
//! happens. A task hands its results to other threads through a [`Mailbox`], whose descriptor
//! they can sleep on in an [`EventSet`] of their own.
//!
//! ```
//! use std::sync::Arc;
//! use std::time::{Duration, Instant};
//! use ucs::event::{self, EventSet, Interest, Mailbox, Task, Wait};
//!
//! struct Alarm(Instant, Arc<Mailbox<&'static str>>);
//!
//! impl Task for Alarm {
//!     fn run(&mut self, now: Instant) -> Option<Wait> {
//!         if now < self.0 {
//!             return Some(Wait { descriptor: None, deadline: Some(self.0) });
//!         }
//!         self.1.post("ring");
//!         None
//!     }
//! }
//!
//! let mailbox = Arc::new(Mailbox::new()?);
//! let _task = event::spawn(Alarm(Instant::now() + Duration::from_millis(5), mailbox.clone()))?;
//!
//! let events = EventSet::new()?;
//! events.add(&mailbox, 0, Interest::READ)?;
//! events.wait(Some(Duration::from_secs(30)))?;
//! assert_eq!(mailbox.take(), Some("ring"));
//! # Ok::<(), ucs::Error>(())
//! ```

mod liveness;
mod mailbox;
mod service;
mod set;
#[cfg_attr(ucx_loom, path = "signal/loom.rs")]
mod signal;
mod ticker;
mod timers;

pub use liveness::Liveness;
pub use mailbox::Mailbox;
pub use service::{Task, TaskHandle, Wait, spawn};
pub use set::{Event, EventSet, Interest, Ready};
pub use signal::Signal;
pub use ticker::Ticker;
pub use timers::Timers;

#[cfg(test)]
fn is_readable(descriptor: impl std::os::fd::AsFd) -> bool {
    let events = EventSet::new().unwrap();
    events.add(&descriptor, 0, Interest::READ).unwrap();
    events.wait(Some(std::time::Duration::ZERO)).unwrap().any(|event| event.readable)
}
