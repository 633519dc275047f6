//! Agreeing on lanes: a state machine for each side, with no I/O and no clock.
//!
//! The caller selects and offers. If any lane fails on either side it is excluded, and the caller
//! selects again, so the lanes are final before the first byte of data.

use std::mem;
use std::net::SocketAddr;

use ucs::fork::Fd;
use ucs::{Result, log_info};
use uct::{Connector, Features, Parcel};

use super::folder::Folder;
use super::message::{Frame, Message, printable};
use super::target::{SocketAddresses, Target};
use crate::address::InterfaceInfo;
use crate::report::Rejection;
use crate::select::{InterfacePair, LanePlan, Selector};
use crate::{Address, Context};

/// What wire-up knows of its own worker.
pub(super) struct LocalWorker {
    pub context: Context,
    pub address: Address,
    pub connectors: Vec<Result<Connector>>,
    pub client_id: Option<u64>,
    pub folder: Option<Folder>,
}

impl LocalWorker {
    /// The peer's Unix socket, if one is within reach.
    pub(super) fn unix_socket_of(&self, peer: &Address) -> Option<Target> {
        let (here, there) = (&self.address.identity().location, &peer.identity().location);
        if here.shares_network(there) {
            return Some(Target::Unix(peer.worker_id()));
        }
        let folder = self.folder.as_ref().filter(|_| here.shares_unix_sockets(there))?;
        Some(Target::File(folder.socket_of(peer.worker_id())))
    }

    fn connector(&self, pair: InterfacePair) -> Result<&Connector> {
        self.connectors[pair.local].as_ref().map_err(Clone::clone)
    }

    /// The best lanes to `peer`. Fails if no negotiation with it could succeed.
    pub(super) fn expected_plan(&self, peer: &Address) -> Result<LanePlan> {
        let guess = Address::new(peer.identity().completed_like(self.address.identity()));
        Negotiation::new(guess.map_err(|error| ucs::error!(Rejected, "{error}"))?, true)
            .select(self)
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
    /// The only socket that a lane can have, if the connection was dialled or accepted.
    lane_socket: Option<Fd>,
    /// The lanes that have failed, and why.
    excluded: Vec<(InterfacePair, String)>,
    /// The sockets for the coming offer, by our interface.
    sockets: Vec<(usize, Fd)>,
    state: State,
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
            lane_socket: None,
            excluded,
            sockets,
            state: State::Listening,
        }
    }

    /// Tells the callee that no socket will be dialled, and that `lane_socket` serves a lane that needs one.
    pub(super) fn set_lane_socket(&mut self, lane_socket: Option<Fd>) {
        self.lane_socket = lane_socket;
    }

    /// Tells the caller that no socket will be dialled, and that `lane_socket` runs between `ends`. Of
    /// the lanes that need a socket, one is kept: on the devices that have those addresses if they are allowed.
    pub(super) fn restrict_to(
        &mut self,
        local: &LocalWorker,
        lane_socket: Option<Fd>,
        ends: SocketAddresses,
    ) {
        let has = |interface: &InterfaceInfo, end: SocketAddr| {
            interface.socket_addresses().any(|a| a.ip == end.ip())
        };
        let (ours, theirs) =
            (&local.address.identity().interfaces, &self.peer.identity().interfaces);
        let mut pairs: Vec<_> = self.with_selector(local, |selector| {
            selector.usable().filter(|&pair| needs_socket(local, pair)).collect()
        });
        pairs.sort_by_key(|pair| {
            (!has(&ours[pair.local], ends.local), !has(&theirs[pair.remote], ends.peer))
        });
        let others = pairs.into_iter().skip(usize::from(lane_socket.is_some()));
        let reason = format!("only {} is dialled", ends.peer);
        self.excluded.extend(others.map(|pair| (pair, reason.clone())));
        self.lane_socket = lane_socket;
    }

    /// Makes this side the caller, which selects lanes and offers them.
    pub(super) fn start(&mut self, local: &LocalWorker) -> Result<Step> {
        self.sockets.clear();
        let plan = self.select(local)?;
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

    pub(super) fn on_frame(
        &mut self,
        local: &LocalWorker,
        Frame { message, parcels }: Frame,
    ) -> Result<Step> {
        match (message, mem::replace(&mut self.state, State::Listening)) {
            (Message::Offer { plan }, State::Listening | State::Answered(..))
                if parcels.len() == plan.lanes.len()
                    && self.with_selector(local, |s| s.is_consistent(&plan)) =>
            {
                Ok(Step::Send(self.answer(local, plan, parcels)))
            }
            (Message::Answer { refusals }, State::Offered(plan, offers))
                if parcels.len() == offers.len() && refusals.len() == offers.len() =>
            {
                let answers = refusals.into_iter().zip(parcels);
                self.complete(local, plan, offers.into_iter().zip(answers))
            }
            (Message::Ready, State::Answered(plan, endpoints)) => {
                Ok(self.done(local, plan, endpoints, false))
            }
            (other, _) => Err(other.into_error()),
        }
    }

    fn offer(&mut self, local: &LocalWorker, plan: LanePlan) -> Result<Step> {
        let lacks_socket = |pair: &&InterfacePair| {
            needs_socket(local, **pair)
                && self.lane_socket.is_none()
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
        let message = Message::Offer { plan: plan.mirrored() };
        self.state = State::Offered(plan, offers);
        Ok(Step::Send(Frame { message, parcels }))
    }

    fn answer(&mut self, local: &LocalWorker, plan: LanePlan, offers: Vec<Parcel>) -> Frame {
        let (mut endpoints, mut parcels, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
        for (&pair, offer) in plan.lanes.iter().zip(offers) {
            let accepted =
                self.with_selector(local, |selector| selector.check(pair)).and_then(|()| {
                    self.with_socket(local, pair, offer)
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
            let answer = self.with_socket(local, pair, answer);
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
        if self.excluded.iter().all(|(other, _)| *other != pair) {
            let interface = &local.address.identity().interfaces[pair.local];
            log_info!("not using {interface} for {}: {reason}", self.peer);
            self.excluded.push((pair, reason));
        }
    }

    fn select(&self, local: &LocalWorker) -> Result<LanePlan> {
        let plan = self.with_selector(local, |selector| selector.select());
        plan.map_err(|reasons| ucs::error!(Unreachable, "no transport leads there ({reasons})"))
    }

    fn with_selector<R>(&self, local: &LocalWorker, action: impl FnOnce(&Selector<'_>) -> R) -> R {
        let veto =
            |pair: InterfacePair| match self.excluded.iter().find(|(other, _)| *other == pair) {
                Some((_, reason)) => Some(reason.clone()),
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
            expected_endpoints: local.context.0.expected_endpoints,
            max_rails: local.context.0.settings.max_rails,
            veto: &veto,
        })
    }

    /// Adds the lane's socket to `parcel`. A client's one socket is passed as a copy, since the offer
    /// may have to be made again.
    fn with_socket(
        &mut self,
        local: &LocalWorker,
        pair: InterfacePair,
        mut parcel: Parcel,
    ) -> Result<Parcel> {
        if let Some(lane_socket) = self.lane_socket.as_ref().filter(|_| needs_socket(local, pair)) {
            parcel.descriptors.push(lane_socket.try_clone()?);
        }
        let ours = self.sockets.extract_if(.., |(interface, _)| *interface == pair.local);
        parcel.descriptors.extend(ours.map(|(_, socket)| socket));
        Ok(parcel)
    }

    fn remote_address(&self, pair: InterfacePair) -> &[u8] {
        &self.peer.identity().interfaces[pair.remote].address
    }
}

fn needs_socket(local: &LocalWorker, pair: InterfacePair) -> bool {
    local.address.identity().interfaces[pair.local].attributes.has(Features::SOCKET)
}

#[cfg(test)]
mod tests;
