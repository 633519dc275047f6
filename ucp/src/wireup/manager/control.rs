//! The life of a link, and how the two sides' endpoints come to share one.
//!
//! A new endpoint takes the oldest link that its peer has made and no endpoint has claimed. Failing
//! that it calls, one call to a peer at a time. When two calls cross, the worker with the lower id
//! holds the incoming one, and the other drops its own and answers.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::time::Duration;

use ucs::fork::Fd;
use ucs::{Result, Status};
use uct::{Features, Parcel};

use super::calls::{Aim, Call};
use super::dial::Visit;
use super::message::{Credentials, Frame, Message};
use super::negotiation::{Negotiation, Step};
use super::socket::{self, Target};
use super::switchboard::{LineId, Purpose, Switchboard, Timer};
use super::{LinkId, Mail, Origin};
use crate::raw::drop_in::EndpointOptions;
use crate::select::InterfacePair;
use crate::{Address, Error};

pub(super) struct Link {
    pub peer: Address,
    pub origin: Origin,
    /// Whether it is out of the running for new endpoints.
    is_claimed: bool,
    /// Whether it was dialled or accepted, and so has nothing to do with the peer's other links.
    pub is_private: bool,
    /// Whether a silent host ends it within `UCX_KEEPALIVE_INTERVAL`. Either side may ask for that.
    pub is_watched: bool,
    /// How often a call has been repeated because the peer gave up waiting for it.
    pub redials: u32,
    is_pinged: bool,
    pub control: Option<LineId>,
    /// An earlier control connection. The peer would take its end for the link's until it has
    /// heard of the change, so it lasts as long as the handshake.
    former_control: Option<Fd>,
    pub call: Option<Call>,
    pub stage: Stage,
}

pub(super) enum Stage {
    /// It waits for an earlier call to the same peer.
    Queued,
    Calling,
    /// It is to be the far end of this link, which the worker makes to itself.
    Pairing(LinkId),
    /// We called a listener.
    Visiting(Visit),
    /// We called. The number is the peer's name for the link.
    Offering(Negotiation, u64),
    /// The peer called.
    Answering(Negotiation),
    /// With those who wait for keys, in the order of their requests.
    Established(VecDeque<Sender<Result<Parcel>>>),
}

/// What the worker asks for.
impl Switchboard {
    pub(super) fn connect(&mut self, peer: &Address, options: EndpointOptions) -> LinkId {
        let (worker, is_watched) = (peer.identity().worker, !options.rides_out_outages);
        let is_own = worker == self.local.address.worker_id();
        // The service thread may not have come to a hang-up that the program knows of.
        let is_over = |line: LineId| socket::has_hung_up(&self.lines[line].channel.socket);
        let free =
            self.find_link(worker, |link| !link.is_claimed && !link.control.is_some_and(is_over));
        if let Some(id) = free.filter(|_| !is_own || options.is_paired) {
            let link = &mut self.links[id];
            link.is_claimed = true;
            if let Some(line) = link.control
                && let Err(error) = self.watch_link(id, line, is_watched)
            {
                self.on_control_failed(id, &error);
            }
            return id;
        }
        let link = self.add_link(peer, true, is_watched);
        if is_own && options.is_paired {
            let far_end = self.add_link(peer, false, is_watched);
            self.links[far_end].stage = Stage::Pairing(link);
        }
        self.move_queue(worker);
        link
    }

    /// Starts to watch the link, whose control connection is `line`, if one more side asks for that.
    pub(super) fn watch_link(&mut self, id: LinkId, line: LineId, is_asked: bool) -> Result<()> {
        self.links[id].is_watched |= is_asked;
        self.watch(line, self.links[id].is_watched)
    }

    pub(super) fn retire(&mut self, link: LinkId) {
        self.links.get_mut(link).into_iter().for_each(|link| link.is_claimed = true);
    }

    pub(super) fn start_close_timer(&mut self, link: LinkId, time: Duration) {
        if self.links.contains(link) {
            self.set_timer(Timer::Close(link), time);
        }
    }

    /// If the link is gone, or goes, `answer` is dropped.
    pub(super) fn request_key(
        &mut self,
        id: LinkId,
        region: u64,
        resource: usize,
        answer: Sender<Result<Parcel>>,
    ) {
        if let Some(Link { stage: Stage::Established(waiting), .. }) = self.links.get_mut(id) {
            waiting.push_back(answer);
            if let Err(error) = self.tell(id, Message::KeyRequest { region, resource }) {
                self.on_control_failed(id, &error);
            }
        }
    }

    pub(super) fn ping(&mut self, id: LinkId) {
        if let Some(link @ Link { stage: Stage::Established(_), .. }) = self.links.get_mut(id) {
            link.is_pinged = true;
            if let Err(error) = self.tell(id, Message::Ping) {
                self.on_control_failed(id, &error);
            }
        }
    }

    pub(super) fn release(&mut self, id: LinkId) -> Option<Fd> {
        self.end_link(id, Error::Closed);
        self.broken.remove(&id)
    }

    pub(super) fn end_link(&mut self, id: LinkId, error: Error) {
        self.end_call(id);
        let Some(link) = self.links.remove(id) else { return };
        let socket = link.control.and_then(|line| self.remove_line(line));
        let socket = socket.filter(|it| socket::is_unix(it) && !socket::has_hung_up(it));
        self.timers.cancel(Timer::WireUp(id));
        self.timers.cancel(Timer::Close(id));
        if link.is_claimed || matches!(link.stage, Stage::Established(_)) {
            self.mailbox.post(Mail::Lost { link: id, error: error.clone() });
        }
        if let (Stage::Established(_), Some(socket)) = (&link.stage, socket) {
            self.broken.insert(id, socket);
        }
        let worker = link.peer.identity().worker;
        let others = self.links_to.entry(worker).or_default();
        others.retain(|&other| other != id);
        if others.is_empty() {
            self.links_to.remove(&worker);
        }
        if let Some(far_end) =
            self.find_link(worker, |link| matches!(link.stage, Stage::Pairing(near) if near == id))
        {
            self.end_link(far_end, error);
        }
        self.move_queue(worker);
    }
}

/// What arrives.
impl Switchboard {
    /// The first message of a connection to one of the worker's own sockets.
    pub(super) fn on_greeting(&mut self, line: LineId, message: Message) -> Result<()> {
        let to = match message {
            Message::Hello { to, .. }
            | Message::LaneHello { to, .. }
            | Message::Shortcut { to, .. } => to,
            Message::Inspect => return self.on_inspect(line),
            Message::Spare { .. } | Message::Knock { .. } => {
                return Err(ucs::error!(
                    Rejected,
                    "this is a worker's own interface, not a listener"
                ));
            }
            _ => return Err(message.into_error()),
        };
        if to != credentials(&self.local.address) {
            return Err(ucs::error!(Rejected, "this is not the worker that the address names"));
        }
        match message {
            Message::Hello { from, link, is_watched, .. } => {
                let peer = Address::from_identity_bytes(&from)?;
                let is_own = peer.worker_id() == self.local.address.worker_id();
                self.tune(&self.lines[line].channel.socket, is_watched)?;
                self.on_hello(line, peer, LinkId::from_bits(link).filter(|_| is_own), is_watched);
                Ok(())
            }
            Message::LaneHello { link, interface, .. } => self.on_lane_hello(line, link, interface),
            Message::Shortcut { link, .. } => self.on_shortcut(line, link),
            other => Err(other.into_error()),
        }
    }

    fn on_hello(&mut self, line: LineId, peer: Address, twin: Option<LinkId>, is_watched: bool) {
        let (ours, theirs) = (self.local.address.identity().worker, peer.identity().worker);
        // A worker's call to itself is not a crossing: its two ends are two links.
        let waiting =
            |link: &Link| matches!(link.stage, Stage::Queued | Stage::Calling) && ours != theirs;
        let has_greeted =
            |link: &Link| waiting(link) && link.call.as_ref().is_some_and(|call| call.has_greeted);
        if ours < theirs && self.find_link(theirs, has_greeted).is_some() {
            self.repurpose(line, Some(Purpose::Held(peer, is_watched)));
            return self.held.push(line);
        }

        let pair = self.find_link(
            theirs,
            |link| matches!(link.stage, Stage::Pairing(near) if Some(near) == twin),
        );
        let id = pair.or_else(|| self.find_link(theirs, waiting));
        let id = id.unwrap_or_else(|| self.add_link(&peer, ours == theirs, is_watched));
        self.end_call(id);
        self.on_host_answered(id);
        self.links[id].peer = peer;
        let negotiation = self.take_control(id, line);
        self.links[id].stage = Stage::Answering(negotiation);
        self.links[id].origin.twin = twin.filter(|_| pair.is_none());
        let welcomed = self.watch_link(id, line, is_watched).and_then(|()| {
            let (address, is_watched) =
                (self.local.address.identity_bytes(), self.links[id].is_watched);
            self.tell(id, Message::Welcome { address, link: id.to_bits(), is_watched })
        });
        match welcomed {
            Ok(()) => self.move_queue(theirs),
            Err(error) => self.on_control_failed(id, &error),
        }
    }

    fn on_lane_hello(&mut self, line: LineId, link: u64, interface: usize) -> Result<()> {
        let interfaces = &self.local.address.identity().interfaces;
        let link = LinkId::from_bits(link).filter(|&link| {
            matches!(self.links.get(link), Some(Link { stage: Stage::Answering(_), .. }))
                && interfaces
                    .get(interface)
                    .is_some_and(|interface| interface.attributes.has(Features::SOCKET))
        });
        let link = link.ok_or_else(|| ucs::error!(Rejected, "no handshake expects this lane"))?;
        self.tune(&self.lines[line].channel.socket, self.links[link].is_watched)?;
        self.send(line, Message::LaneWelcome)?;
        if let (Some(socket), Stage::Answering(negotiation)) =
            (self.remove_line(line), &mut self.links[link].stage)
        {
            negotiation.add_socket(interface, socket);
        }
        Ok(())
    }

    pub(super) fn on_welcome(&mut self, id: LinkId, line: LineId, their_name: u64) {
        let worker = self.links[id].peer.identity().worker;
        self.links[id].stage = Stage::Offering(self.take_control(id, line), their_name);
        self.make_offer(id);
        self.move_queue(worker);
    }

    pub(super) fn make_offer(&mut self, id: LinkId) {
        if let Stage::Offering(negotiation, _) = &mut self.links[id].stage {
            let step = negotiation.start(&self.local);
            self.follow(id, step);
        }
    }

    pub(super) fn on_lane_dialled(&mut self, id: LinkId, pair: InterfacePair, socket: Result<Fd>) {
        if let Stage::Offering(negotiation, _) = &mut self.links[id].stage {
            let step = negotiation.on_dialled(&self.local, pair, socket);
            self.follow(id, step);
        }
    }

    pub(super) fn on_control_frame(&mut self, id: LinkId, mut frame: Frame) -> Result<()> {
        let Link { stage, is_pinged, .. } = &mut self.links[id];
        match (stage, &frame.message) {
            (Stage::Offering(negotiation, _) | Stage::Answering(negotiation), _) => {
                let step = negotiation.on_frame(&self.local, frame);
                self.follow(id, step);
                Ok(())
            }
            (Stage::Established(_), &Message::KeyRequest { region, resource }) => {
                let entry = self.local.context.0.regions.find(region);
                let key = entry.and_then(|entry| entry.with(|storage| storage.pack_key(resource)));
                let status = key.as_ref().map_or_else(|error| error.status().code(), |_| 0);
                let parcels = key.into_iter().collect();
                self.tell(id, Frame { message: Message::KeyReply { status }, parcels })
            }
            (Stage::Established(waiting), &Message::KeyReply { status }) if !waiting.is_empty() => {
                let status = Status::from_code(status);
                let key =
                    frame.parcels.pop().ok_or_else(|| ucs::Error::new(status, status.to_string()));
                // Whoever asked may have given up.
                let _ = waiting.pop_front().map(|answer| answer.send(key));
                if self.local.context.0.is_drop_in {
                    self.mailbox.post(Mail::Key { link: id });
                }
                Ok(())
            }
            (Stage::Established(_), Message::Ping) => self.tell(id, Message::Pong),
            (Stage::Established(_), Message::Pong) if *is_pinged => {
                *is_pinged = false;
                self.mailbox.post(Mail::Pong { link: id });
                Ok(())
            }
            _ => Err(frame.message.into_error()),
        }
    }

    pub(super) fn on_control_failed(&mut self, id: LinkId, error: &ucs::Error) {
        let link = &mut self.links[id];
        let worker = link.peer.identity().worker;
        match link.stage {
            Stage::Established(_) => {
                let error = Error::ConnectionLost(format!("{}: {error}", link.peer).into());
                self.end_link(id, error);
            }
            // The peer dropped its call, perhaps in a crossing, and our endpoint still wants a link.
            Stage::Answering(_)
                if link.is_claimed
                    && !link.is_private
                    && worker != self.local.address.identity().worker =>
            {
                link.stage = Stage::Queued;
                link.control.take().and_then(|line| self.remove_line(line));
                self.move_queue(worker);
            }
            _ => self.give_up(id, error),
        }
    }

    pub(super) fn on_wire_up_timer(&mut self, id: LinkId) {
        let time = self.connect_timeout(id);
        let call = self.links.get(id).and_then(|link| link.call.as_ref());
        let story = call.map_or_else(|| "the handshake stalled".to_owned(), Call::story);
        self.give_up(id, &ucs::error!(TimedOut, "{story} (UCX_CONNECT_TIMEOUT is {time:?})"));
    }
}

impl Switchboard {
    /// Ends a link that never came up, and tells both the peer and the worker why.
    pub(super) fn give_up(&mut self, id: LinkId, reason: &ucs::Error) {
        let Some(link) = self.links.get_mut(id) else { return };
        let error = match super::unreachable(&link.peer, reason) {
            error if self.local.context.0.is_drop_in && reason.status() == Status::NotConnected => {
                ucs::error!(NotConnected, "{error}").into()
            }
            error => error,
        };
        if let Some(line) = link.control.take() {
            self.refuse(line, reason);
        }
        self.end_link(id, error);
    }

    /// Does what the negotiation asks for.
    fn follow(&mut self, id: LinkId, step: Result<Step>) {
        let result = match step {
            Err(error) => return self.give_up(id, &error),
            Ok(Step::Dial(pair)) => return self.call_for_lane(id, pair),
            Ok(Step::Send(frame)) => self.tell(id, frame),
            Ok(Step::Done { lanes, is_caller }) => {
                // The callee has the lanes only with this, so it goes before the worker can send.
                let told = if is_caller { self.tell(id, Message::Ready) } else { Ok(()) };
                told.map(|()| {
                    let link = &mut self.links[id];
                    (link.stage, link.former_control) = (Stage::Established(VecDeque::new()), None);
                    self.timers.cancel(Timer::WireUp(id));
                    let (peer, origin) = (link.peer.clone(), link.origin);
                    self.mailbox.post(Mail::Connected { link: id, peer, origin, lanes });
                })
            }
        };
        if let Err(error) = result {
            self.on_control_failed(id, &error);
        }
    }

    fn call_for_lane(&mut self, id: LinkId, pair: InterfacePair) {
        let Link { peer, stage: Stage::Offering(_, link), .. } = &self.links[id] else { return };
        let (local, remote) = (self.local.address.identity(), peer.identity());
        let targets = Target::for_lane(
            local,
            remote,
            (&local.interfaces[pair.local], &remote.interfaces[pair.remote]),
        );
        let hello =
            Message::LaneHello { to: credentials(peer), link: *link, interface: pair.remote };
        self.start_call(id, Call::new(Aim::Lane(pair), hello, targets));
    }

    /// Once no call to `worker` is under way: takes a hello that was held, or makes the next call.
    fn move_queue(&mut self, worker: u64) {
        if self.find_link(worker, |link| matches!(link.stage, Stage::Calling)).is_some() {
            return;
        }
        let held = self.held.iter().find_map(|&line| match &self.lines[line].purpose {
            Purpose::Held(peer, is_watched) if peer.identity().worker == worker => {
                Some((line, peer.clone(), *is_watched))
            }
            _ => None,
        });
        if let Some((line, peer, is_watched)) = held {
            return self.on_hello(line, peer, None, is_watched);
        }
        if let Some(id) = self.find_link(worker, |link| matches!(link.stage, Stage::Queued)) {
            let &mut Link { ref peer, ref mut stage, is_watched, .. } = &mut self.links[id];
            *stage = Stage::Calling;
            let mut targets = Vec::from_iter(self.local.unix_socket_of(peer));
            targets.extend(Target::for_link(self.local.address.identity(), peer.identity()));
            let from = self.local.address.identity_bytes();
            let hello =
                Message::Hello { to: credentials(peer), from, link: id.to_bits(), is_watched };
            self.start_call(id, Call::new(Aim::Link, hello, targets));
        }
    }

    fn add_link(&mut self, peer: &Address, is_claimed: bool, is_watched: bool) -> LinkId {
        let id = self.add_private_link(peer, is_watched);
        (self.links[id].is_claimed, self.links[id].is_private) = (is_claimed, false);
        self.links_to.entry(peer.identity().worker).or_default().push(id);
        id
    }

    pub(super) fn add_private_link(&mut self, peer: &Address, is_watched: bool) -> LinkId {
        let id = self.links.insert(Link {
            peer: peer.clone(),
            origin: Origin::default(),
            is_claimed: true,
            is_private: true,
            is_watched,
            redials: 0,
            is_pinged: false,
            control: None,
            former_control: None,
            call: None,
            stage: Stage::Queued,
        });
        if let Some(time) = self.local.context.0.settings.connect_timeout.get() {
            self.set_timer(Timer::WireUp(id), time);
        }
        id
    }

    /// Makes `line` the control connection of a link that has one, before the first offer.
    pub(super) fn move_control(&mut self, id: LinkId, line: LineId) {
        self.repurpose(line, Some(Purpose::Control(id)));
        let former = self.links[id].control.replace(line).and_then(|line| self.remove_line(line));
        let link = &mut self.links[id];
        link.former_control = former;
        if let Stage::Offering(negotiation, _) | Stage::Answering(negotiation) = &mut link.stage {
            negotiation.is_local_socket = socket::is_local(&self.lines[line].channel.socket);
        }
    }

    /// Makes `line` the link's control connection.
    pub(super) fn take_control(&mut self, id: LinkId, line: LineId) -> Negotiation {
        self.repurpose(line, Some(Purpose::Control(id)));
        self.links[id].control = Some(line);
        Negotiation::new(
            self.links[id].peer.clone(),
            socket::is_local(&self.lines[line].channel.socket),
        )
    }

    fn find_link(&self, worker: u64, is_it: impl Fn(&Link) -> bool) -> Option<LinkId> {
        self.links_to.get(&worker)?.iter().copied().find(|&id| is_it(&self.links[id]))
    }

    fn tell(&mut self, id: LinkId, frame: impl Into<Frame>) -> Result<()> {
        self.send(self.links[id].control.ok_or_else(uct::transport::hung_up)?, frame)
    }
}

pub(super) fn credentials(address: &Address) -> Credentials {
    Credentials { worker: address.identity().worker, token: address.identity().token }
}
