//! Carrying a [negotiation](crate::wireup::negotiation) over a control connection.
//!
//! ```text
//! caller                           callee
//!   LaneHello                ->                  on a new socket, for each lane that needs one and
//!                                                cannot take over the handshake's
//!                            <-    LaneWelcome
//!   Offer(plan, parcels)     ->
//!                            <-    Answer(parcels, or why not)
//!   (if a lane has failed: select again without it, and make a new offer)
//!   Ready                    ->
//! ```

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use ucs::Result;
use ucs::event::Liveness;
use ucs::fork::Fd;
use uct::transport::Cipher;
use uct::{Features, Parcel};

use crate::select::InterfacePair;
use crate::tls::Session;
use crate::wireup::channel::Channel;
use crate::wireup::manager::{
    ConnectionManager, ControlConnection, Dial, DialPurpose, PeerProcess,
};
use crate::wireup::message::{Credentials, Frame, Message};
use crate::wireup::negotiation::{
    Lanes, LocalWorker, Negotiation, Replacement, Step, needs_socket,
};
use crate::wireup::proto::established::{self, Outcome};
use crate::wireup::target::Target;
use crate::wireup::{ControlId, SocketId, proto};

/// How long the addresses of a lane may stay silent. This covers one lost SYN.
const LANE_DIAL_TIME: Duration = Duration::from_millis(2500);

/// How long they may stay silent if the first of them has been silent once already.
const SECOND_CHANCE: Duration = Duration::from_millis(250);

pub(crate) struct Stage {
    negotiation: Negotiation,
    is_caller: bool,
    /// Whether the connection was watched before any lane had its socket.
    was_watched: bool,
    /// The peer's liveness page, and whether the peer has been sent ours.
    liveness: (Option<Liveness>, bool),
    /// What the caller's `Ready` has said.
    detaches: bool,
    /// The sessions of the sockets that were dialled for lanes, by our interface.
    sessions: HashMap<usize, Session>,
}

fn stage(manager: &ConnectionManager, id: ControlId) -> Option<&Stage> {
    let proto::Stage::Negotiating(stage) = &manager.controls.get(id)?.stage else { return None };
    Some(stage)
}

fn stage_mut(manager: &mut ConnectionManager, id: ControlId) -> Option<&mut Stage> {
    let proto::Stage::Negotiating(stage) = &mut manager.controls.get_mut(id)?.stage else {
        return None;
    };
    Some(stage)
}

/// Whether the connection is negotiating, and the peer has dialled it.
pub(super) fn is_callee(manager: &ConnectionManager, id: ControlId) -> bool {
    stage(manager, id).is_some_and(|stage| !stage.is_caller)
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

/// Starts to negotiate over `socket`. The caller must then [`offer`].
pub(super) fn begin(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    is_caller: bool,
) -> Result<()> {
    let is_local_socket = manager.set_socket(id, socket);
    let control = &mut manager.controls[id];
    let mut negotiation = Negotiation::new(control.peer.clone(), is_local_socket);
    let result = negotiation.set_socket(&manager.local, manager.sockets.fd(socket));
    control.has_spare_path =
        control.origin.addresses.is_none() && manager.local.paths(&control.peer).has_spare();
    set_stage(control, negotiation, is_caller);
    if control.has_spare_path { result.and(manager.watch(id, socket, false)) } else { result }
}

/// Starts to negotiate the lanes that replace those of an established connection. The socket then
/// carries the replays, so no lane takes it over.
pub(super) fn begin_again(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    is_caller: bool,
    terms: Replacement,
) -> Result<()> {
    let is_local_socket = manager.set_socket(id, socket);
    let control = &mut manager.controls[id];
    let mut negotiation = Negotiation::new(control.peer.clone(), is_local_socket);
    negotiation.replacement = Some(terms);
    set_stage(control, negotiation, is_caller);
    manager.watch(id, socket, false)
}

fn set_stage(control: &mut ControlConnection, negotiation: Negotiation, is_caller: bool) {
    let (was_watched, liveness) = (control.watches_sockets(), (None, false));
    let stage = Stage {
        negotiation,
        is_caller,
        was_watched,
        liveness,
        detaches: false,
        sessions: HashMap::new(),
    };
    control.stage = proto::Stage::Negotiating(Box::new(stage));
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
    channel: Result<Channel>,
) {
    let socket = channel.map(|channel| keep_session(manager, id, pair.local, channel));
    advance(manager, id, |negotiation, local| negotiation.on_dialled(local, pair, socket));
}

pub(super) fn on_frame(
    manager: &mut ConnectionManager,
    id: ControlId,
    mut frame: Frame,
) -> Result<()> {
    let Some(stage) = stage_mut(manager, id) else { return Err(frame.message.into_error()) };
    if let Message::Ready { detaches } = frame.message {
        stage.detaches = detaches;
    } else if let Some(page) = frame.parcels.pop().and_then(|mut parcel| parcel.descriptors.pop())
        && stage.negotiation.is_local_socket
    {
        stage.liveness.0 = Some(Liveness::map(&page)?);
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
    manager.set_options(manager.sockets.fd(socket), manager.controls[id].watches_sockets())?;
    manager.sockets.send(socket, Message::LaneWelcome)?;
    if let Some(channel) = manager.remove_socket(socket) {
        let socket = keep_session(manager, id, interface, channel);
        with_negotiation(manager, id, |negotiation, _| negotiation.add_socket(interface, socket));
    }
    Ok(())
}

/// Returns the socket of the lane at our `interface`. Its session waits for [`encrypt`].
fn keep_session(
    manager: &mut ConnectionManager,
    id: ControlId,
    interface: usize,
    channel: Channel,
) -> Fd {
    if let Some((stage, session)) = stage_mut(manager, id).zip(channel.session) {
        stage.sessions.insert(interface, session);
    }
    channel.socket
}

/// Gives each lane that has a socket the session of that socket, if the context encrypts.
fn encrypt(manager: &mut ConnectionManager, id: ControlId, lanes: &mut Lanes) -> Result<()> {
    let local = Arc::clone(&manager.local);
    for (&pair, endpoint) in lanes.plan.lanes.iter().zip(&mut lanes.endpoints) {
        if manager.settings().encryption.is_none() || !needs_socket(&local, pair) {
            continue;
        }
        let session = match stage_mut(manager, id) {
            Some(stage) if !stage.negotiation.is_heir(&lanes.plan, pair) => {
                stage.sessions.remove(&pair.local)
            }
            _ => manager.take_session(id),
        };
        let session = session.ok_or_else(|| ucs::error!(Rejected, "a lane has no TLS session"))?;
        local.connector(pair)?.encrypt(endpoint, Cipher::new(session))?;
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
        Some(Err(error)) if manager.controls[id].is_up => Err(error),
        Some(Err(error)) => return manager.give_up(id, &error),
        Some(Ok(Step::Dial(pair))) => return dial_lane(manager, id, pair),
        Some(Ok(Step::Send(frame))) => send(manager, id, frame),
        Some(Ok(Step::Done { lanes, is_caller })) => finish(manager, id, lanes, is_caller),
    };
    if let Err(error) = sent {
        proto::on_control_failed(manager, id, &error);
    }
}

/// Sends an offer or an answer, with our liveness page if the socket can carry that and no lane's own
/// socket will report our death.
fn send(manager: &mut ConnectionManager, id: ControlId, mut frame: Frame) -> Result<()> {
    let is_needed = with_negotiation(manager, id, |negotiation, local| {
        negotiation.is_local_socket && !negotiation.has_socket_lane(local)
    });
    let Some(stage) = stage_mut(manager, id) else { return Ok(()) };
    let page = (is_needed == Some(true)).then(Liveness::share).and_then(Result::ok);
    stage.liveness.1 = page.is_some();
    frame.parcels.push(Parcel { bytes: Vec::new(), descriptors: page.into_iter().collect() });
    manager.send(id, frame)
}

/// Ends the negotiation, and settles what becomes of its socket.
fn finish(
    manager: &mut ConnectionManager,
    id: ControlId,
    mut lanes: Lanes,
    is_caller: bool,
) -> Result<()> {
    let has_socket = established::any_lane(manager, &lanes.plan, Features::SOCKET);
    let route = route(manager, id);
    let (here, there) =
        (manager.local.address.identity().location, manager.controls[id].peer.identity().location);
    let Some(stage) = stage_mut(manager, id) else { return Ok(()) };
    let (liveness, has_shared) = (stage.liveness.0.take(), stage.liveness.1);
    let sees_death = liveness.is_some() && has_shared;
    // Within one network each side can dial the other. Elsewhere the callee has to try that first.
    let detaches = has_socket
        || if is_caller { sees_death && here.shares_network(&there) } else { stage.detaches };
    let may_detach = !is_caller && route.is_some() && (sees_death || here.host != there.host);
    let (was_watched, is_local) = (stage.was_watched, stage.negotiation.is_local_socket);
    let process = route
        .clone()
        .filter(|_| is_local && !has_socket)
        .map(|socket| Arc::new(PeerProcess { liveness, socket }));
    // The callee has its lanes only after `Ready`, so that goes before our worker can send.
    if is_caller {
        manager.send(id, Message::Ready { detaches })?;
    }
    if let Err(error) = encrypt(manager, id, &mut lanes) {
        // The socket may have lost its session, so nothing more is sent on it.
        manager.controls[id].socket.take().and_then(|socket| manager.remove_socket(socket));
        return Err(error);
    }
    manager.controls[id].route = route;
    proto::on_negotiated(
        manager,
        id,
        lanes,
        Outcome { process, detaches, may_detach, was_watched },
    );
    Ok(())
}

/// Where the peer's worker can be dialled, as far as is known. A client's or a server's TCP address
/// may belong to a NAT or a load balancer.
fn route(manager: &ConnectionManager, id: ControlId) -> Option<Target> {
    let control = &manager.controls[id];
    let source = SockRef::from(manager.sockets.fd(control.socket?)).peer_addr().ok()?.as_socket();
    control.route.clone().or_else(|| match source {
        None => manager.local.unix_socket_of(&control.peer),
        Some(mut address) => {
            address.set_port(control.peer.identity().tcp_port);
            control.origin.addresses.is_none().then_some(Target::Tcp(address))
        }
    })
}

fn dial_lane(manager: &mut ConnectionManager, id: ControlId, pair: InterfacePair) {
    let (peer, control) = (&manager.controls[id].peer, manager.controls[id].their_id);
    let (local, remote) = (manager.local.address.identity(), peer.identity());
    let ends = (&local.interfaces[pair.local], &remote.interfaces[pair.remote]);
    let hello = Message::LaneHello { to: Credentials::of(peer), control, interface: pair.remote };
    let targets = Target::for_lane(local, remote, ends);
    let was_silent =
        targets.first().is_some_and(|first| manager.controls[id].overtaken.contains(first));
    let mut dial = Dial::new(DialPurpose::Lane(pair), hello, targets);
    dial.timeout = Some(if was_silent { SECOND_CHANCE } else { LANE_DIAL_TIME });
    manager.start_dial(id, dial);
}
