//! Recalling a small message's data, which a throttle has made its sender keep.
//!
//! A receiver that only tries has no buffer to leave with a rendezvous. It asks for the data to take
//! the place of the announcement instead, after which the message is an eager one like any other.
//!
//! ```text
//! announcement ->
//!              <- RECALL
//! RECALLED     ->
//!              <- DONE
//! ```
#![forbid(unsafe_code)]

use ucs::ptr_map::Key;
use uct::{EndpointId, Envelope, Flags, Outcome};

use super::connection::Notice;
use super::frame::{self, Violation};
use super::matching::Place;
use super::operation::{Operation, Work};
use super::rendezvous::{Claim, done};
use super::{Announcement, ConnectionId, Data, Engine};

/// The receiver.
impl Engine {
    #[cold]
    pub(super) fn recall(&mut self, id: ConnectionId, place: Place) {
        let waiting = self.unexpected.get_mut(place);
        if waiting.mark_recalled() {
            let send = Announcement::checked(&waiting.bytes).send;
            self.notify_peer(id, Notice::new(frame::RECALL, send, [0; 2]));
            self.dispatch(id);
        }
    }

    /// A receive that has matched the message meanwhile asks for the data by itself.
    #[cold]
    pub(super) fn on_recalled(&mut self, id: ConnectionId, send: u64, data: &[u8]) {
        if let Some(&Claim::Unexpected(place)) = self.connections[id].claims.get(&send)
            && self.keep_instead(id, place, data)
        {
            self.connections[id].claims.remove(&send);
            self.notify_peer(id, done(send, None));
        }
    }
}

/// The sender.
impl Engine {
    #[cold]
    pub(super) fn on_recall(&mut self, id: ConnectionId, send: u64) -> Result<(), Violation> {
        // It may have been withdrawn meanwhile.
        let Some(key) = self.announced(id, send) else { return Ok(()) };
        let longest = self.connections[id].config().lanes[0].attributes.max_packed;
        match &mut self.operations[key] {
            Operation {
                work: Work::Announced { needs_sender: needs @ true, .. }, data, ..
            } if data.len() <= longest && !matches!(data, Data::Pack(_)) => *needs = false,
            _ => return Err(Violation("a recall of data that was not offered")),
        }
        let notice = Notice::new(frame::RECALLED, send, [0; 2]);
        self.notify_peer(id, Notice { holds: Some(key), ..notice });
        Ok(())
    }

    /// Says whether there was room.
    #[cold]
    pub(super) fn send_recalled(&mut self, id: ConnectionId, send: Key) -> ucs::Result<bool> {
        let (lane, data) = (&mut self.connections[id].lanes[0], &self.operations[send].data);
        let envelope =
            Envelope { id: frame::RECALLED, word: send.to_bits(), flags: Flags::UNTRACKED };
        let interface = &mut self.ports[lane.port].interface;
        let pack = |room: &mut [u8]| data.read(0, room);
        let has_gone =
            interface.send_packed(EndpointId(id), envelope, data.len(), pack)? != Outcome::NoRoom;
        if has_gone {
            lane.sent.count(data.len());
        }
        Ok(has_gone)
    }
}
