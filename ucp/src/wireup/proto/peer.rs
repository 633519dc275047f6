//! Connecting to a worker's address, so that the endpoints of both sides share one connection.
//!
//! ```text
//! caller                           callee
//!   Hello(token, identity)   ->
//!                            <-    Welcome(identity)
//!   (then the negotiation of lanes)
//! ```
//!
//! A new endpoint takes the oldest connection that its peer has made and that no endpoint has
//! claimed. If there is none it dials, and a worker has one dial to each peer at a time. When two
//! dials cross, the worker with the lower id holds the incoming one back, and the other worker drops
//! its own and answers.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ucs::Result;

use crate::wireup::manager::{ConnectionManager, ControlConnection, Dial, DialPurpose, Role};
use crate::wireup::message::{Credentials, Message};
use crate::wireup::proto::{self, established, lanes};
use crate::wireup::target::has_hung_up;
use crate::wireup::{ControlId, EndpointOptions, SocketId};
use crate::{Address, Error};

/// Connections by their peer's worker and their sequence number, so the oldest to each comes first.
type Queue = BTreeMap<(u64, u64), ControlId>;

#[derive(Default)]
pub(crate) struct State {
    /// The connections that peers have made. One that has been claimed since may still be here.
    unclaimed: Queue,
    /// The connections that wait for an earlier dial to the same worker.
    queued: Queue,
    /// The connection that is dialling each worker.
    dialling: HashMap<u64, ControlId>,
    /// For a connection of the worker to itself, the one that is to be its other end.
    pairing: HashMap<ControlId, ControlId>,
    /// The incoming `Hello`s that have crossed ours.
    crossed: Vec<Hello>,
}

#[derive(Clone)]
struct Hello {
    socket: SocketId,
    peer: Address,
    their_id: u64,
    is_watched: bool,
    created: Option<Instant>,
}

fn key(control: &ControlConnection) -> (u64, u64) {
    (control.peer.worker_id(), control.sequence)
}

fn pop_oldest(queue: &mut Queue, worker: u64) -> Option<ControlId> {
    queue.extract_if((worker, 0)..=(worker, u64::MAX), |_, _| true).next().map(|(_, id)| id)
}

/// Finds the oldest connection from `peer` that a new endpoint with these `options` may [`claim`].
pub(crate) fn take_unclaimed(
    manager: &mut ConnectionManager,
    peer: &Address,
    options: EndpointOptions,
) -> Option<ControlId> {
    if peer.worker_id() == manager.local.address.worker_id() && !options.is_paired {
        return None;
    }
    loop {
        let id = pop_oldest(&mut manager.protocols.peer.unclaimed, peer.worker_id())?;
        let control = &manager.controls[id];
        // The program may know of a hang-up that the service thread has not come to yet. During the
        // handshake that may be the orderly close after `Ready`, and otherwise this side dials back.
        let is_over = matches!(control.stage, proto::Stage::Established(_))
            && control.socket.is_some_and(|socket| has_hung_up(manager.sockets.fd(socket)));
        if !control.is_claimed && !is_over && !established::is_dying(manager, id) {
            return Some(id);
        }
    }
}

/// Whether a socket has unread input, while an unclaimed connection from `peer` would end by a `Hangup`.
pub(crate) fn may_have_hangup(manager: &mut ConnectionManager, peer: &Address) -> bool {
    let all = (peer.worker_id(), 0)..=(peer.worker_id(), u64::MAX);
    let oldest = manager.protocols.peer.unclaimed.range(all).next().map(|(_, &id)| id);
    oldest.is_some_and(|id| established::ends_by_hangup(manager, id)) && manager.sockets.has_ready()
}

/// Gives a connection that the peer has made to an endpoint of ours.
pub(crate) fn claim(manager: &mut ConnectionManager, id: ControlId, is_watched: bool) {
    let Some(control) = manager.controls.get_mut(id) else { return };
    (control.is_claimed, control.is_watched) = (true, control.is_watched || is_watched);
    match control.socket.map(|socket| manager.watch(id, socket, is_watched)) {
        Some(Err(error)) => proto::on_control_failed(manager, id, &error),
        _ => established::on_watched(manager, id),
    }
}

/// Finds or makes the connection for an endpoint to `peer` that was `created` then.
pub(crate) fn connect(
    manager: &mut ConnectionManager,
    peer: &Address,
    options: EndpointOptions,
    created: Instant,
) -> ControlId {
    let is_watched = !options.rides_out_outages;
    if let Some(id) = take_unclaimed(manager, peer, options) {
        claim(manager, id, is_watched);
        return id;
    }
    let peer = manager.local.locate(peer.clone());
    let id = manager.add_control(&peer, proto::Stage::Peer, is_watched);
    manager.controls[id].origin.created = Some(created);
    if peer.worker_id() == manager.local.address.worker_id() && options.is_paired {
        let other_end = add_unclaimed(manager, &peer, is_watched);
        manager.protocols.peer.pairing.insert(id, other_end);
    }
    enqueue(manager, id);
    id
}

fn add_unclaimed(manager: &mut ConnectionManager, peer: &Address, is_watched: bool) -> ControlId {
    let id = manager.add_control(peer, proto::Stage::Peer, is_watched);
    manager.controls[id].is_claimed = false;
    manager.protocols.peer.unclaimed.insert(key(&manager.controls[id]), id);
    id
}

fn enqueue(manager: &mut ConnectionManager, id: ControlId) {
    let (worker, sequence) = key(&manager.controls[id]);
    manager.protocols.peer.queued.insert((worker, sequence), id);
    dial_next(manager, worker);
}

/// Unless a dial to `worker` is under way: answers a `Hello` that has crossed ours, or starts the next dial.
fn dial_next(manager: &mut ConnectionManager, worker: u64) {
    let state = &mut manager.protocols.peer;
    if state.dialling.contains_key(&worker) {
        return;
    }
    if let Some(hello) = state.crossed.iter().find(|it| it.peer.worker_id() == worker).cloned() {
        return welcome(manager, hello);
    }
    let Some(id) = pop_oldest(&mut state.queued, worker) else { return };
    state.dialling.insert(worker, id);
    let (local, control) = (&manager.local, &manager.controls[id]);
    let targets = local.targets_of(&control.peer);
    let hello = Message::Hello {
        to: Credentials::of(&control.peer),
        from: local.address.identity_bytes(),
        control: id.to_bits(),
        is_watched: control.is_watched,
        age: control.origin.created.map_or(Duration::ZERO, |created| created.elapsed()),
    };
    manager.start_dial(id, Dial::new(DialPurpose::Peer, hello, targets));
}

/// A worker whose identity is `from` has dialled, for the connection that it calls `their_id`.
pub(super) fn on_hello(
    manager: &mut ConnectionManager,
    socket: SocketId,
    from: &[u8],
    their_id: u64,
    is_watched: bool,
    age: Duration,
) -> Result<()> {
    let peer = manager.local.read_peer(from)?;
    let (ours, theirs) = (manager.local.address.worker_id(), peer.worker_id());
    manager.set_options(manager.sockets.fd(socket), is_watched)?;
    let hello =
        Hello { socket, peer, their_id, is_watched, created: Instant::now().checked_sub(age) };
    let our_dial = manager.protocols.peer.dialling.get(&theirs);
    if ours < theirs && our_dial.is_some_and(|&id| manager.controls[id].has_greeted()) {
        manager.change_role(socket, Role::Crossed);
        manager.protocols.peer.crossed.push(hello);
    } else {
        welcome(manager, hello);
    }
    Ok(())
}

/// Answers a `Hello`. A connection that was waiting to dial the same peer takes the socket over.
fn welcome(
    manager: &mut ConnectionManager,
    Hello { socket, peer, their_id, is_watched, created }: Hello,
) {
    let (worker, state) = (peer.worker_id(), &mut manager.protocols.peer);
    let is_own = worker == manager.local.address.worker_id();
    // A worker's dial to itself is not a crossing: its two ends are two connections.
    let near_end = ControlId::from_bits(their_id).filter(|_| is_own);
    let waiting = match is_own {
        true => near_end.and_then(|near_end| state.pairing.remove(&near_end)),
        false => state.dialling.remove(&worker).or_else(|| pop_oldest(&mut state.queued, worker)),
    };
    let id = waiting.unwrap_or_else(|| match is_own {
        true => manager.add_control(&peer, proto::Stage::Peer, is_watched),
        false => add_unclaimed(manager, &peer, is_watched),
    });
    manager.end_dial(id);
    manager.on_host_answered(id);
    let control = &mut manager.controls[id];
    (control.peer, control.their_id, control.is_watched) =
        (peer, their_id, control.is_watched || is_watched);
    control.origin.near_end = near_end.filter(|_| waiting.is_none());
    control.origin.created = control.origin.created.or(created);
    let welcomed = lanes::begin(manager, id, socket, false)
        .and_then(|()| manager.watch(id, socket, false))
        .and_then(|()| {
            let (address, is_watched) =
                (manager.local.address.identity_bytes(), manager.controls[id].is_watched);
            manager.send(id, Message::Welcome { address, control: id.to_bits(), is_watched })
        });
    match welcomed {
        Ok(()) => dial_next(manager, worker),
        Err(error) => proto::on_control_failed(manager, id, &error),
    }
}

pub(super) fn on_welcome(
    manager: &mut ConnectionManager,
    id: ControlId,
    socket: SocketId,
    identity: &[u8],
    their_id: u64,
) -> Result<()> {
    let (peer, worker) =
        (manager.local.read_peer(identity)?, manager.controls[id].peer.worker_id());
    if peer.worker_id() != worker {
        return Err(ucs::error!(Rejected, "another worker has answered"));
    }
    let route = manager.complete_dial(id);
    let control = &mut manager.controls[id];
    (control.peer, control.their_id, control.route) = (peer, their_id, route);
    manager.protocols.peer.dialling.remove(&worker);
    let begun = lanes::begin(manager, id, socket, true).map(|()| lanes::offer(manager, id));
    dial_next(manager, worker);
    begun
}

/// The socket of a connection that is not up has failed. If the peer had dialled, perhaps in a
/// crossing, or if there is another path, and an endpoint of ours wants the connection, this side dials
/// and says so.
pub(super) fn dial_back(
    manager: &mut ConnectionManager,
    id: ControlId,
    error: &ucs::Error,
) -> bool {
    let control = &manager.controls[id];
    let has_lost_path = control.has_spare_path && error.status() == ucs::Status::EndpointTimeout;
    let is_wanted = (lanes::is_callee(manager, id) || has_lost_path)
        && control.is_claimed
        && control.origin.addresses.is_none()
        && control.peer.worker_id() != manager.local.address.worker_id()
        && error.status() != ucs::Status::ExceedsLimit;
    if is_wanted {
        manager.end_dial(id);
        manager.controls[id].stage = proto::Stage::Peer;
        manager.controls[id].socket.take().and_then(|socket| manager.remove_socket(socket));
        enqueue(manager, id);
    }
    is_wanted
}

pub(super) fn on_ended(
    manager: &mut ConnectionManager,
    id: ControlId,
    control: &ControlConnection,
    error: Error,
) {
    let (state, worker) = (&mut manager.protocols.peer, control.peer.worker_id());
    state.unclaimed.remove(&key(control));
    state.queued.remove(&key(control));
    if state.dialling.get(&worker) == Some(&id) {
        state.dialling.remove(&worker);
    }
    if let proto::Stage::Peer = control.stage {
        state.pairing.retain(|_, other_end| *other_end != id);
    }
    if let Some(other_end) = state.pairing.remove(&id) {
        manager.end_control(other_end, error);
    }
    dial_next(manager, worker);
}

pub(super) fn forget_crossed(manager: &mut ConnectionManager, socket: SocketId) {
    manager.protocols.peer.crossed.retain(|hello| hello.socket != socket);
}
