//! What a control connection carries once it is up: requests for keys that have descriptors, and pings.
//!
//! ```text
//! KeyRequest(region)  ->                    Ping  ->
//!                     <-  KeyReply                <-  Pong
//! ```

use std::collections::VecDeque;
use std::mem;
use std::sync::mpsc::Sender;

use ucs::{Result, Status};
use uct::Parcel;

use crate::wireup::manager::ConnectionManager;
use crate::wireup::message::{Frame, Message};
use crate::wireup::{ControlEvent, ControlId, WireupEvent, proto};

#[derive(Default)]
pub(crate) struct Stage {
    /// Where the answers to our requests for keys go, in the order of the requests.
    awaiting_keys: VecDeque<Sender<Result<Parcel>>>,
    is_pinged: bool,
}

fn stage(manager: &mut ConnectionManager, id: ControlId) -> Option<&mut Stage> {
    let proto::Stage::Established(stage) = &mut manager.controls.get_mut(id)?.stage else {
        return None;
    };
    Some(stage)
}

/// Asks for the key of the peer's `resource` to `region`. If the connection ends, `answer` is dropped.
pub(crate) fn request_key(
    manager: &mut ConnectionManager,
    id: ControlId,
    region: u64,
    resource: usize,
    answer: Sender<Result<Parcel>>,
) {
    let Some(stage) = stage(manager, id) else { return };
    stage.awaiting_keys.push_back(answer);
    send(manager, id, Message::KeyRequest { region, resource });
}

pub(crate) fn ping(manager: &mut ConnectionManager, id: ControlId) {
    let Some(stage) = stage(manager, id) else { return };
    stage.is_pinged = true;
    send(manager, id, Message::Ping);
}

fn send(manager: &mut ConnectionManager, id: ControlId, message: Message) {
    if let Err(error) = manager.send(id, message) {
        proto::on_control_failed(manager, id, &error);
    }
}

pub(super) fn on_frame(
    manager: &mut ConnectionManager,
    id: ControlId,
    mut frame: Frame,
) -> Result<()> {
    let Some(stage) = stage(manager, id) else { return Ok(()) };
    match frame.message {
        Message::KeyRequest { region, resource } => {
            let entry = manager.local.context.0.regions.find(region);
            let key = entry.and_then(|entry| entry.with(|storage| storage.pack_key(resource)));
            let status = key.as_ref().map_or_else(|error| error.status().code(), |_| 0);
            let parcels = key.into_iter().collect();
            return manager.send(id, Frame { message: Message::KeyReply { status }, parcels });
        }
        Message::KeyReply { status } if let Some(answer) = stage.awaiting_keys.pop_front() => {
            let status = Status::from_code(status);
            let key =
                frame.parcels.pop().ok_or_else(|| ucs::Error::new(status, status.to_string()));
            // Whoever asked may have given up.
            let _ = answer.send(key);
            if manager.local.context.0.is_drop_in {
                manager.mailbox.post(WireupEvent::Control(id, ControlEvent::KeyArrived));
            }
        }
        Message::Ping => return manager.send(id, Message::Pong),
        Message::Pong if mem::take(&mut stage.is_pinged) => {
            manager.mailbox.post(WireupEvent::Control(id, ControlEvent::Pong));
        }
        other => return Err(other.into_error()),
    }
    Ok(())
}
