//! Carrying a [negotiation](crate::wireup::negotiation) over a control connection.
//!
//! ```text
//! caller                           callee
//!   LaneHello                ->                  on a new socket, for each lane that needs one
//!                            <-    LaneWelcome
//!   Offer(plan, parcels)     ->
//!                            <-    Answer(parcels, or why not)
//!   (if a lane has failed: select again without it, and make a new offer)
//!   Ready                    ->
//! ```

use ucs::Result;
use ucs::fork::Fd;
use uct::Features;

use crate::select::InterfacePair;
use crate::wireup::manager::{ConnectionManager, Dial, DialPurpose};
use crate::wireup::message::{Credentials, Frame, Message};
use crate::wireup::negotiation::{LocalWorker, Negotiation, Step};
use crate::wireup::target::Target;
use crate::wireup::{ControlId, SocketId, proto};

pub(crate) struct Stage {
    negotiation: Negotiation,
    /// The callee's id for the connection, if this side is the caller.
    callee_id: Option<u64>,
}

fn stage(manager: &ConnectionManager, id: ControlId) -> Option<&Stage> {
    let proto::Stage::Negotiating(stage) = &manager.controls.get(id)?.stage else { return None };
    Some(stage)
}

/// Whether the connection is negotiating, and the peer has dialled it.
pub(super) fn is_callee(manager: &ConnectionManager, id: ControlId) -> bool {
    stage(manager, id).is_some_and(|stage| stage.callee_id.is_none())
}

/// Acts on the connection's negotiation, if it has one.
pub(super) fn with_negotiation<R>(
    manager: &mut ConnectionManager,
    id: ControlId,
    action: impl FnOnce(&mut Negotiation, &LocalWorker) -> R,
) -> Option<R> {
    let proto::Stage::Negotiating(stage) = &mut manager.controls[id].stage else { return None };
    Some(action(&mut stage.negotiation, &manager.local))
}

/// Starts to negotiate over `socket`. The caller has a `callee_id`, and must then [`offer`].
pub(super) fn begin(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    callee_id: Option<u64>,
) {
    let is_local_socket = manager.set_socket(id, socket);
    let control = &mut manager.controls[id];
    let negotiation = Negotiation::new(control.peer.clone(), is_local_socket);
    control.stage = proto::Stage::Negotiating(Box::new(Stage { negotiation, callee_id }));
}

/// Moves the negotiation to another socket, before the first offer.
pub(super) fn move_to(manager: &mut ConnectionManager, id: ControlId, socket: SocketId) {
    let is_local_socket = manager.set_socket(id, socket);
    with_negotiation(manager, id, |negotiation, _| negotiation.is_local_socket = is_local_socket);
}

pub(super) fn offer(manager: &mut ConnectionManager, id: ControlId) {
    advance(manager, id, Negotiation::start);
}

pub(super) fn on_dialled(
    manager: &mut ConnectionManager,
    id: ControlId,
    pair: InterfacePair,
    socket: Result<Fd>,
) {
    advance(manager, id, |negotiation, local| negotiation.on_dialled(local, pair, socket));
}

pub(super) fn on_frame(manager: &mut ConnectionManager, id: ControlId, frame: Frame) -> Result<()> {
    if stage(manager, id).is_none() {
        return Err(frame.message.into_error());
    }
    advance(manager, id, |negotiation, local| negotiation.on_frame(local, frame));
    Ok(())
}

/// The caller has dialled `socket` for the lane that ends at our `interface`.
pub(super) fn on_lane_hello(
    manager: &mut ConnectionManager,
    socket: SocketId,
    id: u64,
    interface: usize,
) -> Result<()> {
    let info = manager.local.address.identity().interfaces.get(interface);
    let has_sockets = info.is_some_and(|info| info.attributes.has(Features::SOCKET));
    let id = ControlId::from_bits(id).filter(|&id| has_sockets && is_callee(manager, id));
    let id = id.ok_or_else(|| ucs::error!(Rejected, "no handshake expects this lane"))?;
    manager.set_options(manager.sockets.fd(socket), manager.controls[id].is_watched)?;
    manager.sockets.send(socket, Message::LaneWelcome)?;
    if let Some(socket) = manager.remove_socket(socket) {
        with_negotiation(manager, id, |negotiation, _| negotiation.add_socket(interface, socket));
    }
    Ok(())
}

/// Gives the negotiation an `event`, and does what it then asks for.
fn advance(
    manager: &mut ConnectionManager,
    id: ControlId,
    event: impl FnOnce(&mut Negotiation, &LocalWorker) -> Result<Step>,
) {
    let sent = match with_negotiation(manager, id, event) {
        None => return,
        Some(Err(error)) => return manager.give_up(id, &error),
        Some(Ok(Step::Dial(pair))) => return dial_lane(manager, id, pair),
        Some(Ok(Step::Send(frame))) => manager.send(id, frame),
        Some(Ok(Step::Done { lanes, is_caller })) => {
            // The callee has its lanes only after `Ready`, so that goes before our worker can send.
            let sent = if is_caller { manager.send(id, Message::Ready) } else { Ok(()) };
            sent.map(|()| manager.establish(id, lanes))
        }
    };
    if let Err(error) = sent {
        proto::on_control_failed(manager, id, &error);
    }
}

fn dial_lane(manager: &mut ConnectionManager, id: ControlId, pair: InterfacePair) {
    let Some(control) = stage(manager, id).and_then(|stage| stage.callee_id) else { return };
    let peer = &manager.controls[id].peer;
    let (local, remote) = (manager.local.address.identity(), peer.identity());
    let ends = (&local.interfaces[pair.local], &remote.interfaces[pair.remote]);
    let hello = Message::LaneHello { to: Credentials::of(peer), control, interface: pair.remote };
    let dial = Dial::new(DialPurpose::Lane(pair), hello, Target::for_lane(local, remote, ends));
    manager.start_dial(id, dial);
}
