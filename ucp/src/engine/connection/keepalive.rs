//! Finding out whether a lane without a socket still works.
//!
//! - For each second of a lane's silence, the peer's service thread is pinged over IP. A stopped peer
//!   does not answer. One that keeps answering there would also answer on the lane, if the path worked.
//! - If the peer's host is silent over IP, a probe of the lane decides whether it is gone.
//! - Lanes that could be replaced are probed regularly. The peer may have sent on a broken path, and
//!   may not be progressing to notice.
#![forbid(unsafe_code)]

use std::mem;
use std::time::Duration;

use uct::{EndpointId, Features, Flags, Outcome};

use crate::engine::{ConnectionId, Engine};
use crate::wireup::WorkerTimer;

/// Regular probes take turns no faster than this, however many connections there are.
const PROBE_GAP: Duration = Duration::from_millis(2);

/// The time that a probe or a close is given after its time-out. It counts from our next progress, since the
/// delay may have been ours.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_millis(200);

/// What is known of a lane's present silence.
#[derive(Default)]
pub(super) struct Keepalive {
    /// Whether the lane has been reported silent since the last pong.
    is_silent: bool,
    /// The pongs that have come during this silence.
    pongs: u64,
    doubt: Option<Box<Doubt>>,
}

/// A host's silence over IP, while a probe of the lane is under way.
struct Doubt {
    error: ucs::Error,
    /// The count of the lane's completions before the probe. Any further one clears the doubt.
    completions: u64,
    is_overdue: bool,
}

impl Engine {
    /// The transport has reported the `second`th second of a silence.
    #[cold]
    pub(crate) fn on_lane_silent(&mut self, id: ConnectionId, lane: usize, second: u32) {
        let connection = &mut self.connections[id];
        let keepalive = &mut connection.lanes[lane].keepalive;
        (keepalive.is_silent, keepalive.pongs) =
            (true, if second > 1 { keepalive.pongs } else { 0 });
        if !mem::replace(&mut connection.is_pinged, true) {
            self.wireup.iter().for_each(|wireup| wireup.ping(connection.control));
        }
    }

    pub(super) fn on_pong(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.is_pinged = false;
        let Some(setting) = self.context.0.settings.keepalive else { return };
        for lane in &mut connection.lanes {
            lane.keepalive.pongs += u64::from(mem::take(&mut lane.keepalive.is_silent));
        }
        // The first ping is sent up to two seconds into the silence.
        let enough = setting.patience().as_secs() - 1;
        if let Some(lane) = connection.lanes.iter().position(|it| it.keepalive.pongs >= enough) {
            let resource = &self.context.resources()[connection.lanes[lane].interface];
            let error = ucs::error!(
                EndpointTimeout,
                "it runs, but {resource} was silent for UCX_KEEPALIVE_INTERVAL: the path is broken"
            );
            self.on_lane_error(id, lane, &error);
        }
    }

    pub(super) fn on_host_silent(&mut self, id: ConnectionId, error: ucs::Error) {
        let connection = &self.connections[id];
        let (control, lane) = (connection.control, connection.message_lane);
        // A lane with no room has operations of its own that would fail.
        if connection.can_send()
            && connection.lanes[lane].keepalive.doubt.is_none()
            && self.probe(id, lane, Flags::empty()) == Some(Outcome::Later)
        {
            self.ignore_completion(id, lane);
            let lane = &mut self.connections[id].lanes[lane];
            let doubt = Doubt { error, completions: lane.in_flight.ended(), is_overdue: false };
            lane.keepalive.doubt = Some(Box::new(doubt));
            let step = self.context.0.settings.keepalive.map_or(GRACE_PERIOD, |it| it.step);
            self.start_timer(WorkerTimer::Silence(control), step / 2);
        }
    }

    pub(crate) fn on_silence_timer(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let (control, index) = (connection.control, connection.message_lane);
        let Some(lane) = connection.lanes.get_mut(index) else { return };
        match lane.keepalive.doubt.take().filter(|it| it.completions == lane.in_flight.ended()) {
            Some(doubt) if doubt.is_overdue => self.on_lane_error(id, index, &doubt.error),
            Some(doubt) => {
                lane.keepalive.doubt = Some(Box::new(Doubt { is_overdue: true, ..*doubt }));
                self.start_timer(WorkerTimer::Silence(control), GRACE_PERIOD);
            }
            None => {}
        }
    }

    /// Starts the regular probes, if the connection's lanes are the first to need them.
    pub(super) fn start_probes(&mut self, id: ConnectionId) {
        if let Some(keepalive) = self.context.0.settings.keepalive
            && !self.lanes_to_probe(id).is_empty()
            && !mem::replace(&mut self.connections.is_probing, true)
        {
            let count = self.connections.len().try_into().unwrap_or(u32::MAX);
            self.start_timer(WorkerTimer::Probe, keepalive.step.max(PROBE_GAP * count));
        }
    }

    pub(crate) fn on_probe_timer(&mut self) {
        self.connections.is_probing = false;
        for id in self.connections.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.start_probes(id);
            for lane in self.lanes_to_probe(id) {
                if self.connections[id].can_send() {
                    self.probe(id, lane, Flags::UNTRACKED);
                }
            }
        }
    }

    fn lanes_to_probe(&self, id: ConnectionId) -> Vec<usize> {
        let connection = &self.connections[id];
        let has_spare = connection.redundancy.as_ref().is_some_and(|it| it.has_spare);
        let can_probe = |&lane: &usize| {
            has_spare && connection.config().lanes[lane].attributes.has(Features::PROBE)
        };
        (0..connection.lanes.len()).filter(can_probe).collect()
    }

    fn probe(&mut self, id: ConnectionId, lane: usize, flags: Flags) -> Option<Outcome> {
        let interface = &mut self.interfaces[self.connections[id].lanes[lane].interface];
        interface
            .probe(EndpointId(id), flags)
            .map_err(|error| self.on_lane_error(id, lane, &error))
            .ok()
    }
}
