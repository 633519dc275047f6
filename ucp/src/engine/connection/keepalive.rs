//! Telling a broken path from a stopped peer, for a lane whose transport cannot.
//!
//! Each second of the lane's silence, the peer's service thread is called on the control connection.
//! A stopped peer does not answer. One that keeps answering there would on the lane, if it could.
#![forbid(unsafe_code)]

use std::mem;

use super::{ConnectionId, Engine};

/// What is known of a lane's present silence.
#[derive(Default)]
pub(super) struct Silence {
    /// Whether it has gone on since the last answer.
    is_fresh: bool,
    answers: u64,
}

impl Engine {
    #[cold]
    pub(super) fn on_lane_silent(&mut self, id: ConnectionId, lane: usize, number: u32) {
        let connection = &mut self.connections[id];
        let silence = &mut connection.lanes[lane].silence;
        *silence =
            Silence { is_fresh: true, answers: if number > 1 { silence.answers } else { 0 } };
        if !mem::replace(&mut connection.is_pinged, true) {
            self.control().ping(self.connections[id].link);
        }
    }

    pub(super) fn on_pong(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.is_pinged = false;
        let Some(keepalive) = self.context.0.settings.keepalive else { return };
        for lane in &mut connection.lanes {
            lane.silence.answers += u64::from(mem::take(&mut lane.silence.is_fresh));
        }
        // The first call is made up to two seconds into the silence.
        let enough = keepalive.patience().as_secs() - 1;
        if let Some(lane) = connection.lanes.iter().find(|lane| lane.silence.answers >= enough) {
            let resource = &self.context.resources()[lane.port];
            let error = ucs::error!(
                EndpointTimeout,
                "it runs, but {resource} was silent for UCX_KEEPALIVE_INTERVAL: the path is broken"
            );
            self.on_lane_error(id, &error);
        }
    }
}
