//! The task that acknowledges and retransmits while the worker does not progress.
#![forbid(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Instant;

use ucs::Result;
use ucs::event::{EventSet, Interest, Task, Wait};
use uct_verbs::{CompletionChannel, Subscription};

use crate::mux::Shared;

pub(crate) struct Service {
    /// Readable when any of the other three is.
    causes: EventSet,
    shared: Arc<Shared>,
    completions: Arc<CompletionChannel>,
    device: Subscription,
}

impl Service {
    pub(crate) fn new(
        shared: Arc<Shared>,
        completions: Arc<CompletionChannel>,
        device: Subscription,
    ) -> Result<Self> {
        let causes = EventSet::new()?;
        for descriptor in [shared.service.as_fd(), completions.as_fd(), device.as_fd()] {
            causes.add(descriptor, 0, Interest::READ)?;
        }
        Ok(Self { causes, shared, completions, device })
    }
}

impl Task for Service {
    fn run(&mut self, _now: Instant) -> Option<Wait> {
        while let Some(event) = self.device.take() {
            self.shared.with(|mux| mux.on_device_event(event));
        }
        self.shared.service.clear();
        self.completions.clear();
        let descriptor = Some((self.causes.as_fd().as_raw_fd(), Interest::READ));
        Some(Wait { descriptor, deadline: self.shared.serve().continue_value()? })
    }
}
