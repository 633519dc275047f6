//! Telling a broken path from a stopped peer, for a lane whose transport cannot.
//!
//! For each second of the lane's silence, the peer's service thread is pinged on the control
//! connection. A stopped peer does not answer. A peer that keeps answering there would also answer
//! on the lane, if the path worked.
#![forbid(unsafe_code)]

use std::mem;

use crate::engine::{ConnectionId, Engine};

/// What is known of a lane's present silence.
#[derive(Default)]
pub(super) struct Keepalive {
    /// Whether the lane has been reported silent since the last pong.
    is_silent: bool,
    /// The pongs that have come during this silence.
    pongs: u64,
}

impl Engine {
    /// The transport has reported the `second`th second of a silence.
    #[cold]
    pub(crate) fn on_lane_silent(&mut self, id: ConnectionId, lane: usize, second: u32) {
        let connection = &mut self.connections[id];
        let keepalive = &mut connection.lanes[lane].keepalive;
        *keepalive =
            Keepalive { is_silent: true, pongs: if second > 1 { keepalive.pongs } else { 0 } };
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
}
