//! Trying whether a broken path carries packets again, with no harm to the connection's traffic.
//!
//! For sockets an answered dial shows that. Two adapters can be connected although nothing passes
//! between them. So the caller opens an interface for the trial alone, connects that to the peer's, and
//! probes it:
//!
//! ```text
//! Rewire(Try, offer)  ->
//!                     <-  Tried(answer)       The callee keeps its endpoint until the socket closes.
//! (a probe on the path)
//! ```

use std::time::Duration;

use ucs::Result;
use uct::{Connector, EndpointId, Event, Events, Features, Flags, Interface, Parcel};

use crate::select::InterfacePair;
use crate::wireup::manager::{ConnectionManager, Timer};
use crate::wireup::message::{Errand, Message, TrialOffer};
use crate::wireup::target::Target;
use crate::wireup::{ControlId, SocketId, proto};

/// How often a probe's answer is looked for, and how many times.
const POLL_PERIOD: Duration = Duration::from_millis(10);
const POLLS: u32 = 100;

const ENDPOINT: EndpointId = EndpointId(0);

pub(crate) struct Stage {
    /// The connection whose path is tried.
    pub of: ControlId,
    pub pair: InterfacePair,
    side: Side,
}

enum Side {
    Socket,
    Offered(Interface, Connector, uct::Offer),
    Probing(Interface, u32),
    Callee(#[expect(dead_code, reason = "dropping it ends the endpoint")] uct::Endpoint),
}

impl Stage {
    pub(super) fn has_interface(&self) -> bool {
        matches!(self.side, Side::Offered(..) | Side::Probing(..))
    }
}

/// Prepares the trial of `pair` for the connection `of`. Returns its stage, its errand and, if only
/// some of the peer's addresses may be dialled, those.
pub(super) fn prepare(
    manager: &ConnectionManager,
    of: ControlId,
    pair: InterfacePair,
) -> Result<(Stage, Errand, Option<Vec<Target>>)> {
    let (local, remote) = (manager.local.address.identity(), manager.controls[of].peer.identity());
    let ends @ (ours, theirs) = (&local.interfaces[pair.local], &remote.interfaces[pair.remote]);
    let errand = |offer| Errand::Try { pair: pair.mirrored(), offer };
    if ours.attributes.has(Features::SOCKET) {
        let targets = Target::for_lane(local, remote, ends);
        return Ok((Stage { of, pair, side: Side::Socket }, errand(None), Some(targets)));
    }
    manager.local.connector(pair)?.reaches(&theirs.address)?;
    let context = &manager.local.context.0;
    let (interface, connector) =
        context.inventory.domains[pair.local].open_interface(false, &context.config)?;
    let (offer, parcel) = connector.offer(&theirs.address)?;
    let errand = errand(Some((connector.address()?, parcel.bytes)));
    Ok((Stage { of, pair, side: Side::Offered(interface, connector, offer) }, errand, None))
}

/// Answers the peer's trial of a path of the connection `of`.
pub(super) fn on_greeting(
    manager: &mut ConnectionManager,
    socket: SocketId,
    of: ControlId,
    (pair, offer): (InterfacePair, Option<TrialOffer>),
) -> Result<()> {
    let Some((address, bytes)) = offer else {
        manager.answer_and_close(socket, Message::LaneWelcome);
        return Ok(());
    };
    let offer = Parcel { bytes, descriptors: Vec::new() };
    let (endpoint, answer) = manager.local.connector(pair)?.accept(&address, offer)?;
    manager.sockets.send(socket, Message::Tried { answer: answer.bytes })?;
    let stage = Stage { of, pair, side: Side::Callee(endpoint) };
    let id = manager.add_errand(of, proto::Stage::Trying(Box::new(stage)));
    manager.set_socket(id, socket);
    manager.set_timer(Timer::Rewire(id), 10 * POLLS * POLL_PERIOD);
    Ok(())
}

pub(super) fn on_answer(manager: &mut ConnectionManager, id: ControlId, answer: Message) {
    let proto::Stage::Trying(stage) = &mut manager.controls[id].stage else { return };
    let result = match (std::mem::replace(&mut stage.side, Side::Socket), answer) {
        (Side::Socket, Message::LaneWelcome) => Ok(()),
        (Side::Offered(mut interface, connector, offer), Message::Tried { answer: bytes }) => {
            let endpoint = connector.complete(offer, Parcel { bytes, descriptors: Vec::new() });
            let attached = endpoint.and_then(|endpoint| interface.attach(ENDPOINT, endpoint));
            match attached.and_then(|()| interface.probe(ENDPOINT, Flags::empty())) {
                Ok(_) => {
                    stage.side = Side::Probing(interface, POLLS);
                    return on_timer(manager, id);
                }
                Err(error) => Err(error),
            }
        }
        (_, other) => Err(other.into_error()),
    };
    proto::on_tried(manager, id, result);
}

/// Looks for the probe's completion. On the callee's side, the caller has taken too long.
pub(super) fn on_timer(manager: &mut ConnectionManager, id: ControlId) {
    let proto::Stage::Trying(stage) = &mut manager.controls[id].stage else { return };
    let mut events = Events::default();
    if let Side::Probing(interface, polls @ 1..) = &mut stage.side
        && interface.progress(&mut events).is_ok()
    {
        *polls -= 1;
        if events.is_empty() {
            return manager.set_timer(Timer::Rewire(id), POLL_PERIOD);
        }
    }
    let result = match events.first_without_payload() {
        Some(Event::Completed(_)) => Ok(()),
        Some(Event::Failed(error)) => Err(error),
        _ => Err(ucs::error!(TimedOut, "a probe had no answer")),
    };
    proto::on_tried(manager, id, result);
}
