//! Wire-up: from a peer's address to connected lanes.
//!
//! All of it runs on the service thread, so neither worker need progress. Each pair of endpoints
//! has one control connection, a *link*. It carries the handshake and requests for descriptors, and
//! its loss is the death notice for every lane. The worker hears of results through a mailbox.
//!
//! ```text
//! caller                          callee
//!   Hello(token, address)   ->
//!                           <-    Welcome
//!   (a new socket for each lane that needs one: LaneHello, LaneWelcome)
//!   Offer(plan, parcels)    ->
//!                           <-    Answer(parcels, or why not)
//!   (if a lane failed: select again without it, and make a new offer)
//!   Ready                   ->
//! ```
//!
//! A link to a socket address opens differently: see [`doors`].

#![forbid(unsafe_code)]

#[path = "manager/dial.rs"]
mod calls;
mod channel;
#[path = "proto/client.rs"]
mod dial;
#[path = "proto/server.rs"]
mod doors;
mod folder;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
#[path = "proto/inspection.rs"]
mod inspection;
#[path = "manager/keepalive.rs"]
mod keepalive;
#[path = "manager/control.rs"]
mod links;
#[path = "listen.rs"]
mod listener;
mod message;
mod negotiation;
#[path = "target.rs"]
mod socket;
#[path = "manager/mod.rs"]
mod switchboard;
#[path = "proto/watchdog.rs"]
mod watchdog;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use ucs::event::{self, Mailbox, Task, TaskHandle, Wait};
use ucs::fork::Fd;
use ucs::ptr_map::Key;
use uct::{Capabilities, Connector, Features, Parcel};

pub(crate) use self::doors::Caller;
use self::folder::Folder;
pub use self::inspection::inspect;
use self::listener::{Listeners, control_addresses};
use self::negotiation::Local;
pub(crate) use self::socket::{Sockets, has_hung_up};
use self::switchboard::{LineId, Switchboard, Timer};
use crate::address::{Identity, InterfaceInfo, Location};
use crate::counters::WorkerCounters;
use crate::raw::drop_in::EndpointOptions;
use crate::report::Rejection;
use crate::select::LanePlan;
use crate::{Address, Context, Error, Pending, Result};

/// Names a link.
pub(crate) type LinkId = Key;

/// Names a listening socket. It is never used again.
pub(crate) type DoorId = u32;

/// What the service thread tells a worker.
pub(crate) enum Mail {
    /// A link is up: one that the worker asked for, or one that a peer made.
    Connected { link: LinkId, peer: Address, origin: Origin, lanes: Lanes },
    /// A link is gone, or could not be made.
    Lost { link: LinkId, error: Error },
    /// A key that was asked for has come.
    Key { link: LinkId },
    /// The time that [`Control::start_straggler_timer`] allowed is over.
    StragglerTimer,
    /// The time that [`Control::start_close_timer`] allowed is over.
    CloseExpired { link: LinkId },
    /// The same for [`Control::start_memory_timer`].
    MemoryTimer,
    /// The same for [`Control::start_program_timer`].
    ProgramTimer,
    /// A client waits at one of the program's listeners.
    Caller { door: DoorId, caller: Caller },
    /// The answer to [`Control::ping`].
    Pong { link: LinkId },
    /// It is time to look for stalls. The service thread sees from `receipt` whether that was done.
    Watchdog { receipt: Arc<()> },
    /// Another process waits for [`Control::answer_inspector`].
    Inspect { line: LineId },
}

/// How a link came about.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// The addresses of its socket, if it was dialled or accepted.
    pub sockets: Option<Sockets>,
    /// The calling end, if this is the other end of a worker's call to itself.
    pub twin: Option<LinkId>,
}

/// The result of a handshake.
pub(crate) struct Lanes {
    pub plan: LanePlan,
    /// One for each lane of the plan.
    pub endpoints: Vec<uct::Endpoint>,
    pub rejections: Vec<Rejection>,
}

/// A worker's handle to its links.
pub(crate) struct Control {
    // Dropped first, so that the sockets close with this handle.
    task: TaskHandle,
    switchboard: Arc<Mutex<Switchboard>>,
    local: Arc<Local>,
    pub mailbox: Arc<Mailbox<Mail>>,
}

impl Control {
    /// Starts to listen for a new worker, which has a connector for each of the context's resources,
    /// or the reason why not.
    pub(crate) fn start(
        context: &Context,
        connectors: Vec<ucs::Result<Connector>>,
        client_id: Option<u64>,
    ) -> Result<Self> {
        let interfaces =
            context.resources().iter().zip(&connectors).map(|(resource, connector)| {
                let (capabilities, address) = match connector {
                    Ok(connector) => (resource.capabilities, connector.address()?),
                    Err(error) => {
                        ucs::log_warn!("a worker cannot use {resource}: {error}");
                        (
                            Capabilities { features: Features::empty(), ..resource.capabilities },
                            Vec::new(),
                        )
                    }
                };
                let (transport, device) = (resource.transport.clone(), resource.device.clone());
                Ok(InterfaceInfo { transport, device, attributes: (&capabilities).into(), address })
            });
        let (worker, interfaces) = (ucs::random_u64(), interfaces.collect::<Result<Vec<_>>>()?);
        if !interfaces.iter().any(|interface| interface.attributes.has(Features::MESSAGES))
            && let Some(Err(error)) = connectors.iter().find(|connector| connector.is_err())
        {
            return Err(error.clone().into());
        }
        let mut identity = Identity {
            worker,
            context: context.0.id,
            token: [ucs::random_u64(), ucs::random_u64()],
            name: format!("{}:{}", ucs::host_name(), std::process::id()),
            location: Location::here()?,
            features: context.0.features.bits(),
            atomics: context.0.atomics,
            tcp_port: 0,
            control_addresses: control_addresses(&interfaces, &context.0.settings.network_devices)?,
            interfaces,
        };
        let mut listeners = Listeners::open(&identity, context.0.settings.port_range)?;
        identity.tcp_port = listeners.tcp_port;
        let mut folder = None;
        if let Some(path) = Some(&context.0.settings.socket_folder).filter(|it| !it.is_empty()) {
            let (entered, socket) = Folder::enter(path, identity.location.host, worker)?;
            identity.location.folder = Some(folder.insert(entered).id);
            listeners.sockets.push(socket);
        }
        let address = Address::new(identity)?;
        let local =
            Arc::new(Local { context: context.clone(), address, connectors, client_id, folder });
        let mailbox = Arc::new(Mailbox::new()?);
        let switchboard = Switchboard::new(Arc::clone(&local), listeners, Arc::clone(&mailbox))?;
        let switchboard = Arc::new(Mutex::new(switchboard));
        let task = event::spawn(Operator(Arc::clone(&switchboard)))?;
        Ok(Self { task, switchboard, local, mailbox })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.local.address
    }

    /// A link for a new endpoint to `peer`: one that the peer has made, or else a new one. Fails at
    /// once if the addresses show that there is no way.
    pub(crate) fn connect(&self, peer: &Address, options: EndpointOptions) -> Result<LinkId> {
        self.foresee(peer)?;
        Ok(self.with(|switchboard| switchboard.connect(peer, options)))
    }

    /// The lanes that a link to `peer` will ask for first.
    pub(crate) fn foresee(&self, peer: &Address) -> Result<LanePlan> {
        self.local.foresee(peer).map_err(|error| unreachable(peer, &error))
    }

    /// A link to the listener at `address`, for which `placeholder` stands until it answers.
    pub(crate) fn dial(
        &self,
        address: SocketAddr,
        placeholder: &Address,
        options: EndpointOptions,
    ) -> LinkId {
        self.with(|switchboard| switchboard.dial(address, placeholder, options))
    }

    /// A link to a client of any worker's listener. One that there is no way to is told so.
    pub(crate) fn accept(&self, mut caller: Caller, options: EndpointOptions) -> Result<LinkId> {
        if !caller.process.is_current() {
            return Err(Error::Forked);
        }
        if let Err(error) = self.local.foresee(&caller.peer) {
            caller.reject(&format!("from the server, {error}"));
            return Err(unreachable(&caller.peer, &error));
        }
        Ok(self.with(|switchboard| switchboard.accept_caller(caller, !options.rides_out_outages))?)
    }

    /// Starts to listen for the program, and says where.
    pub(crate) fn open_door(&self, address: SocketAddr) -> Result<(DoorId, SocketAddr)> {
        Ok(self.with(|switchboard| switchboard.open_door(address))?)
    }

    pub(crate) fn close_door(&self, door: DoorId) {
        lock(&self.switchboard).remove_door(door);
    }

    pub(crate) fn answer_inspector(&self, line: LineId, answer: (WorkerCounters, Vec<Pending>)) {
        lock(&self.switchboard).answer_inspector(line, Some(answer));
    }

    /// Asks for [`Mail::Pong`], which comes once the peer's service thread runs.
    pub(crate) fn ping(&self, link: LinkId) {
        self.with(|switchboard| switchboard.ping(link));
    }

    /// Keeps new endpoints off a link that the peer has finished with.
    pub(crate) fn retire(&self, link: LinkId) {
        lock(&self.switchboard).retire(link);
    }

    /// Ends a link. The peer learns of that when the socket is dropped. There is none if the peer has
    /// closed a Unix socket already.
    pub(crate) fn release(&self, link: LinkId) -> Option<Fd> {
        self.with(|switchboard| switchboard.release(link))
    }

    /// Asks for [`Mail::StragglerTimer`] after `time`.
    pub(crate) fn start_straggler_timer(&self, time: Duration) {
        self.with(|switchboard| switchboard.set_timer(Timer::Stragglers, time));
    }

    /// Asks for [`Mail::CloseExpired`] after `time`.
    pub(crate) fn start_close_timer(&self, link: LinkId, time: Duration) {
        self.with(|switchboard| switchboard.start_close_timer(link, time));
    }

    /// Asks for [`Mail::MemoryTimer`] after `time`.
    pub(crate) fn start_memory_timer(&self, time: Duration) {
        self.with(|switchboard| switchboard.set_timer(Timer::Memory, time));
    }

    /// Asks for [`Mail::ProgramTimer`] at `due`, and no longer at any other time.
    pub(crate) fn start_program_timer(&self, due: Instant) {
        self.with(|switchboard| switchboard.timers.set(Timer::Program, due));
    }

    /// Asks the peer's service thread for a transport's key to a region. Under the C
    /// library, [`Mail::Key`] follows the answer.
    pub(crate) fn ask_for_key(
        &self,
        link: LinkId,
        region: u64,
        resource: usize,
    ) -> mpsc::Receiver<ucs::Result<Parcel>> {
        let (sender, answer) = mpsc::channel();
        self.with(|switchboard| switchboard.request_key(link, region, resource, sender));
        answer
    }

    /// Acts on the switchboard, and has the service thread look at the new deadlines.
    fn with<R>(&self, action: impl FnOnce(&mut Switchboard) -> R) -> R {
        let result = action(&mut lock(&self.switchboard));
        self.task.wake();
        result
    }
}

struct Operator(Arc<Mutex<Switchboard>>);

impl Task for Operator {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        Some(lock(&self.0).run(now))
    }
}

fn lock(switchboard: &Mutex<Switchboard>) -> MutexGuard<'_, Switchboard> {
    switchboard.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unreachable(peer: &Address, reason: &ucs::Error) -> Error {
    Error::Unreachable(format!("{peer}: {reason}").into())
}
