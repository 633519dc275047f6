//! One side of a test: opening the library, connecting to the peer, and picking the link.

use std::rc::Rc;

use ucp::report::Path;
use ucp::{
    Access, Address, Config, Context, Endpoint, Features, Region, RemoteKey, Result, Worker, raw,
};
use ucs::error;

use crate::affinity;
use crate::catalog::{Layer, Operation};
use crate::control::{Control, Message};
use crate::driver::{Driver, Part, Waiter};
use crate::link::active::{Active, Inbox};
use crate::link::remote;
use crate::link::requests::{Connection, Requests};
use crate::link::tag::Tagged;
use crate::link::transport::{self, Lane};
use crate::link::transport_message::{GATHERED, Messages, PACKED, SHORT, choose_layout};
use crate::parameters::{Layout, Parameters, Side};
use crate::payload::{Buffers, Slots};
use crate::report::Route;
use crate::selection::Selection;

/// A side that is ready to meet its peer.
pub(crate) struct Session {
    // First, because dropping it ends the operations that use the other fields.
    worker: Worker,
    requests: Requests,
    inbox: Rc<Inbox>,
    buffers: Buffers,
    outgoing: Region,
    incoming: Region,
    selection: Option<Selection>,
    parameters: Parameters,
}

/// The peer, once it is connected.
struct Peer {
    endpoint: Endpoint,
    /// For puts and gets.
    key: Option<RemoteKey>,
    cpus: Vec<usize>,
}

impl Session {
    pub(crate) fn open(parameters: Parameters, mut config: Config) -> Result<Self> {
        let geometry = parameters.validate()?;
        let features = match parameters.test.operation {
            Operation::Put | Operation::Get => Features::RMA,
            Operation::ActiveMessage => Features::AM,
            Operation::Tag => Features::TAG,
        };
        let builder = Context::builder().features(features).expected_endpoints(1);
        let mut context = builder.clone().config(config.clone()).build()?;
        let selection = Selection::new(&context, &parameters)?;
        if let Some(selection) = &selection {
            selection.apply(&mut config);
            context = builder.config(config).build()?;
        }

        let allocate = |access| match selection.as_ref().is_some_and(Selection::needs_heap) {
            true => context.register(vec![0; geometry.length()].into(), access),
            false => context.allocate(geometry.length(), access),
        };
        let (outgoing, incoming) = (allocate(Access::READ)?, allocate(Access::WRITE)?);
        // SAFETY: The regions have that length, and the slots are used only while the session
        // lives. No peer has a key yet. Writing gives each page its own memory before the clock
        // starts, where all untouched ones would be read from one page of zeros.
        let slots = |region: &Region| unsafe {
            region.as_ptr().write_bytes(0, region.len());
            Slots::new(region.as_ptr(), geometry)
        };
        let buffers = Buffers { outgoing: slots(&outgoing), incoming: slots(&incoming) };
        Ok(Self {
            worker: context.worker()?,
            requests: Requests::new(parameters.window),
            inbox: Rc::new(Inbox::new(buffers.incoming, parameters.header)),
            buffers,
            outgoing,
            incoming,
            selection,
            parameters,
        })
    }

    pub(crate) fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Runs the test. If either side fails, both learn why.
    pub(crate) fn run(self, control: &mut Control, part: Part) -> Result<()> {
        let peer = self.connect(control).map_err(|error| control.fail(error))?;
        let outcome = self.drive(&peer, control, part).map_err(|error| control.fail(error));
        // Nothing is on its way after the last round, and after a failure nothing is wanted.
        peer.endpoint.abort();
        outcome
    }

    fn connect(&self, control: &mut Control) -> Result<Peer> {
        let test = self.parameters.test;
        let exposed =
            if test.operation == Operation::Get { &self.outgoing } else { &self.incoming };
        let introduction = Message::Introduction {
            address: self.worker.address().as_bytes().to_vec(),
            key: if test.is_one_sided() { exposed.packed_key().to_vec() } else { Vec::new() },
            cpus: affinity::allowed()?,
        };
        let Message::Introduction { address, key, cpus } = control.exchange(&introduction)? else {
            return Err(control.out_of_turn().into());
        };
        let endpoint = self.worker.connect(&Address::from_bytes(&address)?)?;
        let key = test.is_one_sided().then(|| endpoint.unpack_key(&key)).transpose()?;
        Ok(Peer { endpoint, key, cpus })
    }

    fn drive(&self, peer: &Peer, control: &mut Control, part: Part) -> Result<()> {
        let parameters = &self.parameters;
        let Path { transport, device, protocol, .. } = self.path(peer)?;
        let connected = Message::Connected { is_native: !protocol.is_emulated() };
        let Message::Connected { is_native } = control.exchange(&connected)? else {
            return Err(control.out_of_turn().into());
        };

        let mut cpus = [affinity::allowed()?, peer.cpus.clone()];
        let shares_cpu = control.is_local() && cpus[0].len() == 1 && cpus[0] == cpus[1];
        if control.side() == Side::Server {
            cpus.reverse();
        }
        let is_uct = parameters.test.layer == Layer::Transport;
        let fell_back = is_uct && (protocol.is_emulated() || !is_native);
        let route = Route { transport, device, protocol: protocol.to_string(), fell_back, cpus };
        let waiter = Waiter::new(control, shares_cpu);
        let driver = Driver { parameters, buffers: self.buffers, waiter, part };
        if !is_uct || fell_back {
            return self.drive_protocol(peer, driver, &route);
        }
        // SAFETY: Neither side has started anything through ucp. A run finishes its operations and
        // reads every message, unless it fails, and the endpoint is aborted straight after.
        unsafe {
            raw::with_transport(&peer.endpoint, peer.key.as_ref(), |transport| {
                self.drive_transport(transport, peer, driver, route)
            })?
        }
    }

    /// How the test's operations travel. This waits for the wire-up.
    fn path(&self, peer: &Peer) -> Result<Path> {
        let Parameters { test, size, .. } = self.parameters;
        let report = peer.endpoint.report()?;
        let mut path = match &peer.key {
            Some(key) if test.operation == Operation::Get => key.get_path(size),
            Some(key) => key.put_path(size),
            None => report.message_path(size),
        };
        // A transport's own messages take the first lane, whichever ucp would give the data to.
        if peer.key.is_none() && test.layer == Layer::Transport {
            path.transport.clone_from(&report.lanes[0].transport);
            path.device.clone_from(&report.lanes[0].device);
        }
        match self.selection.as_ref().map(|selection| &selection.chosen) {
            Some(chosen) if chosen.iter().all(|resource| resource.transport != path.transport) => {
                let wanted = &chosen[0];
                let rejection =
                    report.rejections.iter().find(|it| it.transport == wanted.transport);
                let reason = rejection.map_or("the peer does not offer it", |it| &it.reason);
                Err(error!(Unreachable, "{wanted} cannot reach the peer: {reason}").into())
            }
            _ => Ok(path),
        }
    }

    fn drive_protocol(&self, peer: &Peer, driver: Driver<'_>, route: &Route) -> Result<()> {
        let Self { worker, requests, parameters, .. } = self;
        let connection =
            Connection { worker, endpoint: &peer.endpoint, requests, buffers: self.buffers };
        match (&peer.key, parameters.test.operation) {
            (Some(key), Operation::Get) => {
                driver.run(remote::Remote::<true> { connection, key }, route)
            }
            (Some(key), _) => driver.run(remote::Remote::<false> { connection, key }, route),
            (None, Operation::Tag) => {
                driver.run(Tagged::new(connection, parameters.wildcard), route)
            }
            (None, _) => driver.run(Active::new(connection, &self.inbox, parameters)?, route),
        }
    }

    /// The control messages before each round keep this side's frames from a peer that is still
    /// inside ucp.
    fn drive_transport(
        &self,
        transport: raw::Transport<'_>,
        peer: &Peer,
        driver: Driver<'_>,
        mut route: Route,
    ) -> Result<()> {
        let parameters = &self.parameters;
        let raw::Transport { interface, endpoint, key, capabilities, .. } = transport;
        let lane = Lane::new(interface, endpoint, self.buffers, parameters.window);
        if let Some((key, address)) = key.zip(peer.key.as_ref().map(RemoteKey::address)) {
            let (size, limit, name) =
                (parameters.size, capabilities.max_transfer, &route.transport);
            return match parameters.test.operation {
                _ if size > limit => Err(error!(
                    ExceedsLimit,
                    "{name} moves up to {limit} bytes at once, not {size}"
                )
                .into()),
                Operation::Get => {
                    driver.run(transport::Remote::<true> { lane, key, address }, &route)
                }
                _ => driver.run(transport::Remote::<false> { lane, key, address }, &route),
            };
        }

        let layout = choose_layout(parameters, &capabilities, &route.transport)?;
        route.protocol = format!("{layout} active message");
        match layout {
            Layout::Short => drive_messages::<SHORT>(lane, driver, &route),
            Layout::Packed => drive_messages::<PACKED>(lane, driver, &route),
            Layout::Gathered => drive_messages::<GATHERED>(lane, driver, &route),
        }
    }
}

fn drive_messages<const LAYOUT: u8>(
    lane: Lane<'_>,
    driver: Driver<'_>,
    route: &Route,
) -> Result<()> {
    let parameters = driver.parameters;
    match parameters.copy_out || parameters.checked {
        true => driver.run(Messages::<LAYOUT, true>::new(lane, parameters), route),
        false => driver.run(Messages::<LAYOUT, false>::new(lane, parameters), route),
    }
}
