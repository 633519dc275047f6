//! Agreeing on lanes: a state machine for each side, with no I/O and no clock.
//!
//! The caller selects and offers. If any lane fails on either side it is excluded, and the caller
//! selects again, so the lanes are final before the first byte of data.

use std::mem;

use ucs::fork::Fd;
use ucs::{Result, log_info};
use uct::{Connector, Features, Parcel};

use super::folder::Folder;
use super::message::{Frame, Message, encryption_differs, printable};
use super::target::{SocketAddresses, Target, is_unix};
use crate::address::{Identity, InterfaceInfo, ProcSocket};
use crate::report::Rejection;
use crate::select::{InterfacePair, LanePlan, Paths, Selector};
use crate::{Address, Context};

/// What wire-up knows of its own worker.
pub(super) struct LocalWorker {
    pub context: Context,
    pub address: Address,
    pub connectors: Vec<Result<Connector>>,
    pub client_id: Option<u64>,
    pub folder: Option<Folder>,
    /// The descriptor that keeps the file of the socket under `/proc`.
    pub _proc_socket: Option<Fd>,
}

impl LocalWorker {
    /// The peer's Unix socket, if one is within reach.
    pub(super) fn unix_socket_of(&self, peer: &Address) -> Option<Target> {
        let (here, there) = (&self.address.identity().location, &peer.identity().location);
        if here.shares_network(there) {
            return Some(Target::Unix(peer.worker_id()));
        }
        match (&self.folder, there.proc_socket) {
            (Some(folder), _) if here.shares_folder(there) => {
                Some(Target::File(folder.socket_of(peer.worker_id())))
            }
            (_, Some(ProcSocket { pid, descriptor, .. })) if here.shares_pids(there) => {
                Some(Target::File(format!("/proc/{pid}/fd/{descriptor}").into()))
            }
            _ => None,
        }
    }

    /// Everywhere that the peer's worker listens, the likeliest first.
    pub(super) fn targets_of(&self, peer: &Address) -> Vec<Target> {
        let over_ip = Target::for_control(self.address.identity(), peer.identity());
        self.unix_socket_of(peer).into_iter().chain(over_ip).collect()
    }

    /// Settles where `peer` is, if either side could not read its own location from `/proc`. A peer
    /// whose abstract socket is within reach shares our host and our network.
    pub(super) fn locate(&self, peer: Address) -> Address {
        let (here, mut there) = (self.address.identity().location, peer.identity().location);
        if here.is_known() && there.is_known() {
            return peer;
        }
        if Target::Unix(peer.worker_id()).is_listening() {
            (there.host, there.network) = (here.host, here.network);
        } else if here.shares_network(&there) {
            there.network = !here.network;
        }
        peer.with_identity(Identity { location: there, ..peer.identity().clone() })
    }

    /// Reads the identity that a handshake has brought.
    pub(super) fn read_peer(&self, identity: &[u8]) -> Result<Address> {
        let peer = Address::from_identity_bytes(identity)?;
        self.check_encryption(&peer).map(|()| self.locate(peer))
    }

    /// Fails unless both sides encrypt, or neither does.
    pub(super) fn check_encryption(&self, peer: &Address) -> Result<()> {
        let is_alike = self.address.identity().pin.is_some() == peer.identity().pin.is_some();
        is_alike.then_some(()).ok_or_else(encryption_differs)
    }

    pub(super) fn paths<'a>(&'a self, peer: &'a Address) -> Paths<'a> {
        Paths { local: self.address.identity(), remote: peer.identity() }
    }

    pub(super) fn connector(&self, pair: InterfacePair) -> Result<&Connector> {
        self.connectors[pair.local].as_ref().map_err(Clone::clone)
    }

    /// The best lanes to `peer`. Fails if no negotiation with it could succeed.
    pub(super) fn expected_plan(&self, peer: &Address) -> Result<LanePlan> {
        self.check_encryption(peer)?;
        let guess = peer.with_identity(peer.identity().completed_like(self.address.identity()));
        Negotiation::new(self.locate(guess), true).select(self)
    }
}

/// The result of a negotiation.
pub(crate) struct Lanes {
    pub plan: LanePlan,
    /// The transport's endpoint for each lane of the plan.
    pub endpoints: Vec<uct::Endpoint>,
    pub rejections: Vec<Rejection>,
}

/// What a negotiation needs next.
pub(super) enum Step {
    /// A socket should be dialled for this lane, and given to [`Negotiation::on_dialled`].
    Dial(InterfacePair),
    /// This frame should be sent, and the reply given to [`Negotiation::on_frame`].
    Send(Frame),
    /// The lanes are connected. The caller must still tell the callee [`Message::Ready`].
    Done { lanes: Lanes, is_caller: bool },
}

pub(super) struct Negotiation {
    peer: Address,
    pub is_local_socket: bool,
    /// The handshake's TCP socket with its addresses, if a lane could take that over.
    tcp_socket: Option<(Fd, SocketAddresses)>,
    /// Whether no other socket may be dialled, since this side is a client.
    is_client: bool,
    /// The lane of the present offer that takes the socket over.
    heir: Option<usize>,
    /// The lanes that have failed, and why.
    excluded: Vec<(InterfacePair, String)>,
    /// The sockets for the coming offer, by our interface.
    sockets: Vec<(usize, Fd)>,
    pub replacement: Option<Replacement>,
    state: State,
}

/// The terms for lanes that replace those of an established connection.
#[derive(Clone, Default)]
pub(super) struct Replacement {
    /// The paths that have failed. The caller avoids their devices.
    pub broken: Vec<InterfacePair>,
    /// Whether the connection moves so much that its lanes need not scale.
    pub is_bulk: bool,
}

enum State {
    /// The callee, before an offer that it can take.
    Listening,
    /// The callee, which has taken the last offer.
    Answered(LanePlan, Vec<uct::Endpoint>),
    /// The caller, which is collecting sockets.
    Dialling(LanePlan),
    /// The caller, which has made an offer.
    Offered(LanePlan, Vec<uct::Offer>),
}

impl Negotiation {
    /// Makes the callee's side, until [`Self::start`] makes it the caller's.
    pub(super) fn new(peer: Address, is_local_socket: bool) -> Self {
        let (excluded, sockets) = (Vec::new(), Vec::new());
        Self {
            peer,
            is_local_socket,
            tcp_socket: None,
            is_client: false,
            heir: None,
            excluded,
            sockets,
            replacement: None,
            state: State::Listening,
        }
    }

    /// Lets a lane take over the handshake's `socket`, if that is a TCP one.
    pub(super) fn set_socket(&mut self, local: &LocalWorker, socket: &Fd) -> Result<()> {
        let mut interfaces = local.address.identity().interfaces.iter();
        if interfaces.any(|it| it.attributes.has(Features::SOCKET)) && !is_unix(socket) {
            self.tcp_socket = Some((socket.try_clone()?, SocketAddresses::of(socket)?));
        }
        Ok(())
    }

    /// Tells a client's side that no socket will be dialled. Of the lanes that need one, one is kept:
    /// on the devices that have the addresses of the handshake's socket, if they are allowed.
    pub(super) fn restrict_to_socket(&mut self, local: &LocalWorker) {
        self.is_client = true;
        let Some((_, ends)) = self.tcp_socket else { return };
        let (ours, theirs) =
            (&local.address.identity().interfaces, &self.peer.identity().interfaces);
        let mut pairs: Vec<_> = self.with_selector(local, |selector| {
            selector.usable().filter(|&pair| needs_socket(local, pair)).collect()
        });
        pairs.sort_by_key(|pair| {
            (!ours[pair.local].has_ip(ends.local), !theirs[pair.remote].has_ip(ends.peer))
        });
        let reason = format!("only {} is dialled", ends.peer);
        self.excluded.extend(pairs.into_iter().skip(1).map(|pair| (pair, reason.clone())));
    }

    /// Makes this side the caller, which selects lanes and offers them.
    pub(super) fn start(&mut self, local: &LocalWorker) -> Result<Step> {
        self.sockets.clear();
        let plan = self.select(local)?;
        let can_inherit = |&pair: &InterfacePair| {
            let theirs = &self.peer.identity().interfaces[pair.remote];
            let ours = &local.address.identity().interfaces;
            // The kernel may have chosen the address of a device that is not allowed.
            let starts_here =
                |end| ours[pair.local].has_ip(end) || !ours.iter().any(|it| it.has_ip(end));
            let leads_there = |(_, ends): &(_, SocketAddresses)| {
                self.is_client || theirs.has_ip(ends.peer) && starts_here(ends.local)
            };
            needs_socket(local, pair) && self.tcp_socket.as_ref().is_some_and(leads_there)
        };
        self.heir = plan.lanes.iter().position(can_inherit);
        self.offer(local, plan)
    }

    /// Gives the caller the outcome of a [`Step::Dial`].
    pub(super) fn on_dialled(
        &mut self,
        local: &LocalWorker,
        pair: InterfacePair,
        socket: Result<Fd>,
    ) -> Result<Step> {
        match (socket, mem::replace(&mut self.state, State::Listening)) {
            (Ok(socket), State::Dialling(plan)) => {
                self.add_socket(pair.local, socket);
                self.offer(local, plan)
            }
            (Ok(_), _) => Err(Message::LaneWelcome.into_error()),
            (Err(error), _) => self.retry(local, pair, error.to_string()),
        }
    }

    /// Keeps a socket for the lane at our `interface`.
    pub(super) fn add_socket(&mut self, interface: usize, socket: Fd) {
        self.sockets.retain(|(other, _)| *other != interface);
        self.sockets.push((interface, socket));
    }

    /// Whether `pair` has failed in this negotiation.
    pub(super) fn has_excluded(&self, pair: InterfacePair) -> bool {
        self.excluded.iter().any(|(other, _)| *other == pair)
    }

    /// Whether a lane that has been offered, or agreed to, has a socket.
    pub(super) fn has_socket_lane(&self, local: &LocalWorker) -> bool {
        let (State::Offered(plan, _) | State::Answered(plan, _)) = &self.state else {
            return false;
        };
        plan.lanes.iter().any(|&pair| needs_socket(local, pair))
    }

    pub(super) fn on_frame(
        &mut self,
        local: &LocalWorker,
        Frame { message, parcels }: Frame,
    ) -> Result<Step> {
        match (message, mem::replace(&mut self.state, State::Listening)) {
            (Message::Offer { plan, heir }, State::Listening | State::Answered(..))
                if parcels.len() == plan.lanes.len()
                    && self.with_selector(local, |s| s.is_consistent(&plan)) =>
            {
                self.heir = heir;
                Ok(Step::Send(self.answer(local, plan, parcels)))
            }
            (Message::Answer { refusals }, State::Offered(plan, offers))
                if parcels.len() == offers.len() && refusals.len() == offers.len() =>
            {
                let answers = refusals.into_iter().zip(parcels);
                self.complete(local, plan, offers.into_iter().zip(answers))
            }
            (Message::Ready { .. }, State::Answered(plan, endpoints)) => {
                Ok(self.done(local, plan, endpoints, false))
            }
            (other, _) => Err(other.into_error()),
        }
    }

    fn offer(&mut self, local: &LocalWorker, plan: LanePlan) -> Result<Step> {
        let lacks_socket = |pair: &&InterfacePair| {
            needs_socket(local, **pair)
                && !self.is_heir(&plan, **pair)
                && self.sockets.iter().all(|(interface, _)| *interface != pair.local)
        };
        if let Some(&pair) = plan.lanes.iter().find(lacks_socket) {
            self.state = State::Dialling(plan);
            return Ok(Step::Dial(pair));
        }
        let (mut offers, mut parcels) = (Vec::new(), Vec::new());
        for &pair in &plan.lanes {
            match local.connector(pair)?.offer(self.remote_address(pair)) {
                Ok((offer, parcel)) => {
                    offers.push(offer);
                    parcels.push(parcel);
                }
                Err(error) => return self.retry(local, pair, error.to_string()),
            }
        }
        let message = Message::Offer { plan: plan.mirrored(), heir: self.heir };
        self.state = State::Offered(plan, offers);
        Ok(Step::Send(Frame { message, parcels }))
    }

    fn answer(&mut self, local: &LocalWorker, plan: LanePlan, offers: Vec<Parcel>) -> Frame {
        let (mut endpoints, mut parcels, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        for (&pair, offer) in plan.lanes.iter().zip(offers) {
            let accepted =
                self.with_selector(local, |selector| selector.check(pair)).and_then(|()| {
                    self.with_socket(local, &plan, pair, offer)
                        .and_then(|offer| {
                            local.connector(pair)?.accept(self.remote_address(pair), offer)
                        })
                        .map_err(|error| error.to_string())
                });
            match accepted {
                Ok((endpoint, parcel)) => {
                    endpoints.push(endpoint);
                    parcels.push(parcel);
                    refusals.push(None);
                }
                Err(reason) => {
                    self.exclude(local, pair, reason.clone());
                    parcels.push(Parcel::default());
                    refusals.push(Some(reason));
                }
            }
        }
        if endpoints.len() == plan.lanes.len() {
            self.state = State::Answered(plan, endpoints);
        }
        Frame { message: Message::Answer { refusals }, parcels }
    }

    fn complete(
        &mut self,
        local: &LocalWorker,
        plan: LanePlan,
        answers: impl Iterator<Item = (uct::Offer, (Option<String>, Parcel))>,
    ) -> Result<Step> {
        let mut endpoints = Vec::new();
        for (&pair, (offer, (refusal, answer))) in plan.lanes.iter().zip(answers) {
            if let Some(reason) = refusal {
                return self.retry(local, pair, format!("the peer says: {}", printable(&reason)));
            }
            let answer = self.with_socket(local, &plan, pair, answer);
            match answer.and_then(|answer| local.connector(pair)?.complete(offer, answer)) {
                Ok(endpoint) => endpoints.push(endpoint),
                Err(error) => return self.retry(local, pair, error.to_string()),
            }
        }
        Ok(self.done(local, plan, endpoints, true))
    }

    fn done(
        &self,
        local: &LocalWorker,
        plan: LanePlan,
        endpoints: Vec<uct::Endpoint>,
        is_caller: bool,
    ) -> Step {
        let rejections = self.with_selector(local, |selector| selector.explain(&plan));
        Step::Done { lanes: Lanes { plan, endpoints, rejections }, is_caller }
    }

    fn retry(&mut self, local: &LocalWorker, pair: InterfacePair, reason: String) -> Result<Step> {
        self.exclude(local, pair, reason);
        self.start(local)
    }

    fn exclude(&mut self, local: &LocalWorker, pair: InterfacePair, reason: String) {
        if !self.has_excluded(pair) {
            let interface = &local.address.identity().interfaces[pair.local];
            log_info!("not using {interface} for {}: {reason}", self.peer);
            self.excluded.push((pair, reason));
        }
    }

    pub(super) fn select(&self, local: &LocalWorker) -> Result<LanePlan> {
        let plan = self.with_selector(local, |selector| selector.select());
        plan.map_err(|reasons| ucs::error!(Unreachable, "no transport leads there ({reasons})"))
    }

    fn with_selector<R>(&self, local: &LocalWorker, action: impl FnOnce(&Selector<'_>) -> R) -> R {
        let veto =
            |pair: InterfacePair| match self.excluded.iter().find(|(other, _)| *other == pair) {
                Some((_, reason)) => Some(reason.clone()),
                None if let Some(reason) = self.obstacle_to_replacement(local, pair) => {
                    Some(reason.to_owned())
                }
                None if self.is_passed_over(local, pair) => Some(
                    "it leads to containers, and another device has reached the peer".to_owned(),
                ),
                None => {
                    let connector = local.connector(pair);
                    connector
                        .and_then(|it| it.reaches(self.remote_address(pair)))
                        .err()
                        .map(|error| error.to_string())
                }
            };
        action(&Selector {
            local: local.address.identity(),
            remote: self.peer.identity(),
            is_local_socket: self.is_local_socket,
            expected_endpoints: match self.replacement {
                Some(Replacement { is_bulk: true, .. }) => 1,
                _ => local.context.0.expected_endpoints,
            },
            max_rails: local.context.0.settings.max_rails,
            veto: &veto,
        })
    }

    fn obstacle_to_replacement(&self, local: &LocalWorker, pair: InterfacePair) -> Option<&str> {
        let (broken, paths) = (&self.replacement.as_ref()?.broken, local.paths(&self.peer));
        if !paths.contains(pair) {
            return Some("it cannot take over from another lane");
        }
        broken.iter().any(|&other| paths.overlap(pair, other)).then_some("its path is broken")
    }

    /// Whether `pair` is of lower priority, on both hosts, than the devices which carry the handshake.
    /// Two hosts' container bridges look like neighbours, and dialling each in turn would take long.
    fn is_passed_over(&self, local: &LocalWorker, pair: InterfacePair) -> bool {
        let is_lower = |all: &[InterfaceInfo], index: usize, end| {
            all.iter()
                .any(|it| it.has_ip(end) && it.attributes.priority > all[index].attributes.priority)
        };
        self.tcp_socket.as_ref().is_some_and(|(_, ends)| {
            needs_socket(local, pair)
                && is_lower(&local.address.identity().interfaces, pair.local, ends.local)
                && is_lower(&self.peer.identity().interfaces, pair.remote, ends.peer)
                && !ends.peer.ip().is_loopback()
        })
    }

    /// Whether the lane of `plan` between `pair` takes over the handshake's socket.
    pub(super) fn is_heir(&self, plan: &LanePlan, pair: InterfacePair) -> bool {
        self.tcp_socket.is_some() && self.heir.and_then(|lane| plan.lanes.get(lane)) == Some(&pair)
    }

    /// Adds the lane's socket to `parcel`. The handshake's is passed as a copy, since the offer may
    /// have to be made again.
    fn with_socket(
        &mut self,
        local: &LocalWorker,
        plan: &LanePlan,
        pair: InterfacePair,
        mut parcel: Parcel,
    ) -> Result<Parcel> {
        if let Some((socket, _)) = &self.tcp_socket
            && self.is_heir(plan, pair)
            && needs_socket(local, pair)
        {
            parcel.descriptors.push(socket.try_clone()?);
            return Ok(parcel);
        }
        let ours = self.sockets.extract_if(.., |(interface, _)| *interface == pair.local);
        parcel.descriptors.extend(ours.map(|(_, socket)| socket));
        Ok(parcel)
    }

    fn remote_address(&self, pair: InterfacePair) -> &[u8] {
        &self.peer.identity().interfaces[pair.remote].address
    }
}

pub(super) fn needs_socket(local: &LocalWorker, pair: InterfacePair) -> bool {
    local.address.identity().interfaces[pair.local].attributes.has(Features::SOCKET)
}

#[cfg(test)]
mod tests;
