//! What becomes of the endpoints when a peer, the queue pair, the port or the device fails.

use std::time::Instant;

use ucs::ptr_map::Key;
use ucs::{Error, error};
use uct_verbs::DeviceEvent;

use super::Mux;
use crate::queue::{Fault, FaultSource};
use crate::reliability::{Alarm, LONG_SILENCE};

/// A queue pair is unusable once it has failed this often, by no peer's fault and with nothing
/// received in between.
const MOST_RESTARTS: u8 = 8;

impl Mux {
    #[cold]
    pub(super) fn on_alarm(&mut self, key: Key, alarm: Alarm, now: Instant) {
        let (ours, theirs) = (self.queue.name(), self.peers.all[key].destination.queue_pair);
        let peer = format!("{ours}: the peer's queue pair {theirs:#x}");
        let error = match alarm {
            Alarm::LongSilence => {
                return ucs::log_warn!(
                    "{peer} has been silent for {LONG_SILENCE:?}: its process seems to be \
                     stopped; UCX_UD_VERBS_TIMEOUT limits the wait"
                );
            }
            Alarm::TimedOut => error!(
                EndpointTimeout,
                "{peer} has been silent for UCX_UD_VERBS_TIMEOUT={:?}: its process is stopped, or \
                 the path is broken",
                self.common.timeout
            ),
            Alarm::Unacknowledged => error!(
                EndpointTimeout,
                "{peer} is heard, but gets none of our messages: the path is broken one way, or \
                 its MTU is too small; see UCX_IB_PATH_MTU"
            ),
        };
        self.peers.fail(key, error, now);
    }

    /// Restarts the queue pair. Only the peer that caused the fault loses its endpoint: to the
    /// others it is a loss of some datagrams.
    #[cold]
    pub(super) fn recover(&mut self, fault: Fault) {
        let Fault { error, source } = match self.queue.restart() {
            Ok(Some(cause)) if fault.source == FaultSource::Unknown => cause,
            Ok(_) => fault,
            Err(error) => return self.set_fatal(error.context(fault.error)),
        };
        ucs::log_info!("restarted after a fault: {error}");
        match source {
            FaultSource::Peer(key) => self.peers.fail(key, error, Instant::now()),
            FaultSource::Arrival => (self.malformed, self.restarts) = (self.malformed + 1, 0),
            FaultSource::Unknown if self.restarts == MOST_RESTARTS => self.set_fatal(error),
            FaultSource::Unknown => self.restarts += 1,
        }
    }

    pub(crate) fn on_device_event(&mut self, event: DeviceEvent) {
        match event {
            _ if self.is_broken => {}
            DeviceEvent::PortLost(error) => self.fail_all(error),
            DeviceEvent::PortDown => self.queue.is_port_down = true,
            DeviceEvent::PortActive => (self.outage, self.queue.is_port_down) = (None, false),
            DeviceEvent::Fatal(error) => self.set_fatal(error),
            DeviceEvent::QueuePairFailed(number, error) if number == self.queue.number() => {
                self.recover(error.into());
            }
            DeviceEvent::QueuePairFailed(..) | DeviceEvent::LastWqeReached(_) => {}
        }
    }

    #[cold]
    pub(super) fn set_fatal(&mut self, error: Error) {
        self.is_broken = true;
        self.fail_all(error);
    }

    fn fail_all(&mut self, error: Error) {
        let keys: Vec<_> = self.peers.all.iter().map(|(key, _)| key).collect();
        let now = Instant::now();
        keys.into_iter().for_each(|key| self.peers.fail(key, error.clone(), now));
        self.outage = Some(error);
    }
}
