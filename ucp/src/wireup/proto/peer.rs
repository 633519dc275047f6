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

use std::collections::HashMap;

use ucs::Result;

use crate::wireup::manager::{ConnectionManager, Dial, DialPurpose, Role};
use crate::wireup::message::{Credentials, Message};
use crate::wireup::proto::{self, lanes};
use crate::wireup::target::{Target, has_hung_up};
use crate::wireup::{ControlId, EndpointOptions, SocketId};
use crate::{Address, Error};

#[derive(Default)]
pub(crate) struct State {
    /// The connections to each worker, oldest first. Those of clients and servers are not here.
    by_worker: HashMap<u64, Vec<ControlId>>,
    /// The incoming `Hello`s that have crossed ours.
    crossed: Vec<Hello>,
}

#[derive(Clone)]
struct Hello {
    socket: SocketId,
    peer: Address,
    /// The connection that has dialled, if that is this worker's own.
    own: Option<ControlId>,
    is_watched: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stage(Phase);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The connection waits for an earlier dial to the same peer.
    Queued,
    Dialling,
    /// The connection is to be the other end of this one, which the worker makes to itself.
    Pairing(ControlId),
}

/// Finds or makes the connection for a new endpoint to `peer`.
pub(crate) fn connect(
    manager: &mut ConnectionManager,
    peer: &Address,
    options: EndpointOptions,
) -> ControlId {
    let (worker, is_watched) = (peer.worker_id(), !options.rides_out_outages);
    let is_own = worker == manager.local.address.worker_id();
    // The program may know of a hang-up that the service thread has not come to yet.
    let is_over = |socket| has_hung_up(manager.sockets.fd(socket));
    let is_free = |&id: &ControlId| {
        !manager.controls[id].is_claimed && !manager.controls[id].socket.is_some_and(is_over)
    };
    let free = connections_to(manager, worker).find(is_free);
    if let Some(id) = free.filter(|_| !is_own || options.is_paired) {
        manager.controls[id].is_claimed = true;
        if let Some(socket) = manager.controls[id].socket
            && let Err(error) = manager.watch(id, socket, is_watched)
        {
            proto::on_control_failed(manager, id, &error);
        }
        return id;
    }
    let id = add(manager, peer, Phase::Queued, true, is_watched);
    if is_own && options.is_paired {
        add(manager, peer, Phase::Pairing(id), false, is_watched);
    }
    dial_next(manager, worker);
    id
}

fn add(
    manager: &mut ConnectionManager,
    peer: &Address,
    phase: Phase,
    is_claimed: bool,
    is_watched: bool,
) -> ControlId {
    let id = manager.add_control(peer, proto::Stage::Peer(Stage(phase)), is_watched);
    manager.controls[id].is_claimed = is_claimed;
    manager.protocols.peer.by_worker.entry(peer.worker_id()).or_default().push(id);
    id
}

fn connections_to(manager: &ConnectionManager, worker: u64) -> impl Iterator<Item = ControlId> {
    manager.protocols.peer.by_worker.get(&worker).into_iter().flatten().copied()
}

/// The oldest connection to `worker` that is in one of `phases`.
fn find(manager: &ConnectionManager, worker: u64, phases: &[Phase]) -> Option<ControlId> {
    let is_it = |&id: &ControlId| matches!(manager.controls[id].stage, proto::Stage::Peer(Stage(it)) if phases.contains(&it));
    connections_to(manager, worker).find(is_it)
}

/// Unless a dial to `worker` is under way: answers a `Hello` that has crossed ours, or starts the next dial.
fn dial_next(manager: &mut ConnectionManager, worker: u64) {
    if find(manager, worker, &[Phase::Dialling]).is_some() {
        return;
    }
    if let Some(hello) =
        manager.protocols.peer.crossed.iter().find(|it| it.peer.worker_id() == worker)
    {
        return welcome(manager, hello.clone());
    }
    let Some(id) = find(manager, worker, &[Phase::Queued]) else { return };
    let (local, control) = (&manager.local, &mut manager.controls[id]);
    control.stage = proto::Stage::Peer(Stage(Phase::Dialling));
    let mut targets = Vec::from_iter(local.unix_socket_of(&control.peer));
    targets.extend(Target::for_control(local.address.identity(), control.peer.identity()));
    let hello = Message::Hello {
        to: Credentials::of(&control.peer),
        from: local.address.identity_bytes(),
        control: id.to_bits(),
        is_watched: control.is_watched,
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
) -> Result<()> {
    let peer = Address::from_identity_bytes(from)?;
    let (ours, theirs) = (manager.local.address.worker_id(), peer.worker_id());
    manager.set_options(manager.sockets.fd(socket), is_watched)?;
    let hello = Hello {
        socket,
        peer,
        own: ControlId::from_bits(their_id).filter(|_| ours == theirs),
        is_watched,
    };
    let our_dial = find(manager, theirs, &[Phase::Dialling]);
    if ours < theirs && our_dial.is_some_and(|id| manager.controls[id].has_greeted()) {
        manager.change_role(socket, Role::Crossed);
        manager.protocols.peer.crossed.push(hello);
    } else {
        welcome(manager, hello);
    }
    Ok(())
}

/// Answers a `Hello`. A connection that was waiting to dial the same peer takes the socket over.
fn welcome(manager: &mut ConnectionManager, Hello { socket, peer, own, is_watched }: Hello) {
    let worker = peer.worker_id();
    let is_own = worker == manager.local.address.worker_id();
    // A worker's dial to itself is not a crossing: its two ends are two connections.
    let waiting = match own {
        Some(near_end) => find(manager, worker, &[Phase::Pairing(near_end)]),
        None => find(manager, worker, &[Phase::Queued, Phase::Dialling]).filter(|_| !is_own),
    };
    let id = waiting.unwrap_or_else(|| add(manager, &peer, Phase::Queued, is_own, is_watched));
    manager.end_dial(id);
    manager.on_host_answered(id);
    manager.controls[id].peer = peer;
    manager.controls[id].origin.near_end = own.filter(|_| waiting.is_none());
    lanes::begin(manager, id, socket, None);
    let welcomed = manager.watch(id, socket, is_watched).and_then(|()| {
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
        (Address::from_identity_bytes(identity)?, manager.controls[id].peer.worker_id());
    if peer.worker_id() != worker {
        return Err(ucs::error!(Rejected, "another worker has answered"));
    }
    manager.controls[id].peer = peer;
    manager.complete_dial(id);
    lanes::begin(manager, id, socket, Some(their_id));
    lanes::offer(manager, id);
    dial_next(manager, worker);
    Ok(())
}

/// The socket of a connection that is not up has failed. If the peer had dialled, perhaps in a
/// crossing, and an endpoint of ours wants the connection, this side dials instead and says so.
pub(super) fn dial_back(manager: &mut ConnectionManager, id: ControlId) -> bool {
    let worker = manager.controls[id].peer.worker_id();
    let is_wanted = lanes::is_callee(manager, id)
        && manager.controls[id].is_claimed
        && worker != manager.local.address.worker_id()
        && connections_to(manager, worker).any(|other| other == id);
    if is_wanted {
        manager.controls[id].stage = proto::Stage::Peer(Stage(Phase::Queued));
        manager.controls[id].socket.take().and_then(|socket| manager.remove_socket(socket));
        dial_next(manager, worker);
    }
    is_wanted
}

pub(super) fn on_ended(manager: &mut ConnectionManager, id: ControlId, worker: u64, error: Error) {
    let by_worker = &mut manager.protocols.peer.by_worker;
    let others = by_worker.entry(worker).or_default();
    others.retain(|&other| other != id);
    if others.is_empty() {
        by_worker.remove(&worker);
    }
    if let Some(other_end) = find(manager, worker, &[Phase::Pairing(id)]) {
        manager.end_control(other_end, error);
    }
    dial_next(manager, worker);
}

pub(super) fn forget_crossed(manager: &mut ConnectionManager, socket: SocketId) {
    manager.protocols.peer.crossed.retain(|hello| hello.socket != socket);
}
