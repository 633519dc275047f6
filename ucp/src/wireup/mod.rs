//! Wire-up: from a peer's address to connected lanes.
//!
//! All of it runs on the service thread, so neither worker need progress. Each pair of endpoints has
//! one *control connection*. Its socket carries the handshake, and is then closed or becomes a
//! lane's: see [`proto::established`]. The worker hears of results through a mailbox.
//!
//! | Layer | Job |
//! |---|---|
//! | this file | The worker's handle, and the events that the worker gets |
//! | [`proto`] | The handshakes, each with private state, behind one table |
//! | [`manager`] | Sockets, timers, dialling, and the life of a control connection |
//! | [`negotiation`] | Agreeing on lanes, with no I/O |
//! | [`channel`], [`message`] | Frames on a socket |
//! | [`listen`], [`folder`], [`target`] | Where a worker listens |
#![forbid(unsafe_code)]

mod channel;
mod folder;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod listen;
mod manager;
mod message;
mod negotiation;
mod proto;
mod target;

use std::net::SocketAddr;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucs::OsContext;
use ucs::event::{self, Mailbox, Task, TaskHandle, Wait};
use ucs::fork::Process;
use uct::{Capabilities, Connector, Features, Parcel, Reach};

use self::folder::Folder;
use self::listen::{Ports, control_addresses, listen_under_proc};
pub(crate) use self::manager::PeerProcess;
use self::manager::{ConnectionManager, Timer};
use self::message::Request;
pub(crate) use self::negotiation::Lanes;
use self::negotiation::LocalWorker;
pub use self::proto::inspection::inspect;
pub(crate) use self::proto::server::WaitingClient;
use self::proto::{client, established, failover, inspection, peer, server};
pub(crate) use self::target::SocketAddresses;
use self::target::Target;
use crate::address::{Identity, InterfaceInfo, Location};
use crate::counters::WorkerCounters;
use crate::journal::SharedJournal;
use crate::select::LanePlan;
use crate::{Address, Context, Error, Pending, Result};

/// Names a control connection.
pub(crate) type ControlId = ucs::ptr_map::Key;

/// Names a connected socket.
pub(crate) type SocketId = ucs::ptr_map::Key;

/// Names a listening socket. An id is never used again.
pub(crate) type ListenerId = u32;

/// The choices for a new endpoint. The defaults are those of the Rust API.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointOptions {
    /// Whether a silent host fails the endpoint only after a long outage, unless the peer asks otherwise.
    pub rides_out_outages: bool,
    /// Whether the endpoint fails once the peer has closed its own.
    pub ends_with_peer: bool,
    /// Whether an endpoint to its own worker leads to the next such endpoint, and not to itself.
    pub is_paired: bool,
    /// The address that a client connects from.
    pub local_address: Option<SocketAddr>,
    /// Whether a client keeps its worker's client id to itself.
    pub hides_client_id: bool,
}

/// What the service thread tells a worker.
pub(crate) enum WireupEvent {
    /// A connection is up. Either the worker asked for it, or a peer made it.
    Connected {
        control: ControlId,
        peer: Address,
        origin: Origin,
        lanes: Lanes,
        /// The peer's process, if it is on this host and of our user.
        process: Option<Arc<PeerProcess>>,
        /// Where the worker must keep what it sends, if the lanes may be replaced.
        journal: Option<SharedJournal>,
    },
    Control(ControlId, ControlEvent),
    /// The time given to [`Wireup::start_timer`] is over.
    Timer(WorkerTimer),
    /// A client waits at one of the program's listeners.
    Client(ListenerId, WaitingClient),
    /// Another process waits for [`Wireup::answer_inspector`].
    Inspect(SocketId),
    /// It is time to look for stalls. The worker shows that it has, by dropping this.
    Watchdog(Arc<()>),
}

/// What has happened on a control connection.
pub(crate) enum ControlEvent {
    /// The connection is gone, or could not be made.
    Lost(Error),
    /// The answer to [`Wireup::request_key`] or [`Wireup::request_export`] has come.
    KeyArrived,
    /// The GPU's driver, and not the service thread, says that a copy for the connection has ended.
    GpuCopyEnded,
    /// The answer to [`Wireup::ping`] has come.
    Pong,
    /// The peer's host does not answer over IP. The connection is lost too, unless a probe of its lane succeeds.
    Silent(ucs::Error),
    Switch(Box<Switch>),
}

/// Lanes that replace a connection's present ones.
pub(crate) struct Switch {
    pub lanes: Lanes,
    /// The peer's [replay](crate::journal), which comes between the frames of the old lanes and the new.
    pub replay: Vec<u8>,
    /// Whether the peer has our replay. If not, the lanes only receive, and another switch follows.
    pub may_send: bool,
}

/// The timers that the service thread runs for a worker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum WorkerTimer {
    /// The time-out of this connection's close.
    Close(ControlId),
    /// The next check of a shortage of memory.
    Memory,
    /// The next check of the receives that a stopped sender may still write to.
    Draining,
    /// The next probe of the idle lanes that could be replaced.
    Probe,
    /// The end of the wait for the probe that follows this connection's [`ControlEvent::Silent`].
    Silence(ControlId),
    /// The earliest of the program's timers.
    Program,
}

/// How a connection came about.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// The addresses of its socket, if it was dialled or accepted.
    pub addresses: Option<SocketAddresses>,
    /// The connecting end, if this is the accepting end of a worker's connection to itself.
    pub near_end: Option<ControlId>,
    /// When the caller's program made its endpoint, if it did that from a worker's address.
    pub created: Option<Instant>,
}

/// A worker's handle to its connection manager.
pub(crate) struct Wireup {
    // This is dropped first, so that the sockets close with this handle.
    task: TaskHandle,
    manager: Arc<Mutex<ConnectionManager>>,
    local: Arc<LocalWorker>,
    pub mailbox: Arc<Mailbox<WireupEvent>>,
}

impl Wireup {
    /// Starts to listen for a new worker. For each of the context's resources there is a connector,
    /// or the reason why there is none.
    pub(crate) fn start(
        context: &Context,
        connectors: Vec<ucs::Result<Connector>>,
        client_id: Option<u64>,
    ) -> Result<Self> {
        let mut identity = identify(context, &connectors)?;
        let ports = Ports::reserve(&identity, context.0.settings.port_range)?;
        identity.tcp_port = ports.tcp_port;
        let mut sockets =
            vec![Target::Unix(identity.worker).listen().or_cannot("listen on a Unix socket")?];
        let (mut folder, mut _proc_socket) = (None, None);
        if let Some(path) = Some(&context.0.settings.socket_folder).filter(|it| !it.is_empty()) {
            let (joined, socket) = Folder::join(path, identity.location.host, identity.worker)?;
            identity.location.folder = Some(folder.insert(joined).id);
            sockets.push(socket);
        }
        if identity.interfaces.iter().any(|it| it.attributes.reaches(Reach::Host)) {
            match listen_under_proc(identity.worker) {
                Ok((name, socket, file)) => {
                    (identity.location.proc_socket, _proc_socket) = (Some(name), Some(file));
                    sockets.push(socket);
                }
                Err(error) => ucs::log_debug!("not listening under /proc: {error}"),
            }
        }
        let (context, address) = (context.clone(), Address::new(identity)?);
        let local =
            Arc::new(LocalWorker { context, address, connectors, client_id, folder, _proc_socket });
        let manager = ConnectionManager::new(Arc::clone(&local), sockets, ports.sockets)?;
        let (mailbox, manager) = (Arc::clone(&manager.mailbox), Arc::new(Mutex::new(manager)));
        let task = event::spawn(ManagerTask(Arc::clone(&manager)))?;
        Ok(Self { task, manager, local, mailbox })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.local.address
    }

    pub(crate) fn port_opener(&self) -> PortOpener {
        PortOpener { manager: Arc::downgrade(&self.manager), process: Process::current() }
    }

    /// Takes the oldest connection that `peer` has made, and that no endpoint has taken.
    pub(crate) fn claim(&self, peer: &Address, options: EndpointOptions) -> Option<ControlId> {
        self.await_hangups(peer);
        let control = peer::take_unclaimed(&mut self.manager.lock(), peer, options)?;
        self.adopt(control, options);
        Some(control)
    }

    /// Takes a connection that the peer has made, for an endpoint with these `options`.
    pub(crate) fn adopt(&self, control: ControlId, options: EndpointOptions) {
        self.with(|manager| peer::claim(manager, control, !options.rides_out_outages));
    }

    /// Makes a control connection to `peer`, for an endpoint that was `created` then.
    pub(crate) fn connect(
        &self,
        peer: &Address,
        options: EndpointOptions,
        created: Instant,
    ) -> ControlId {
        self.await_hangups(peer);
        self.with(|manager| peer::connect(manager, peer, options, created))
    }

    /// Lets the service thread read what has arrived, if a `Hangup` among that could end a connection
    /// that a new endpoint to `peer` would take over. The program may know of that end already.
    fn await_hangups(&self, peer: &Address) {
        let deadline = Instant::now() + Duration::from_millis(100);
        while peer::may_have_hangup(&mut self.manager.lock(), peer) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    /// The lanes that a connection to `peer` will ask for first.
    pub(crate) fn expected_plan(&self, peer: &Address) -> Result<LanePlan> {
        self.local.expected_plan(peer).map_err(|error| manager::unreachable(peer, &error))
    }

    /// Connects to the listener at `address`. `placeholder` names the server until that answers.
    pub(crate) fn dial(
        &self,
        address: SocketAddr,
        placeholder: &Address,
        options: EndpointOptions,
    ) -> ControlId {
        self.with(|manager| client::connect(manager, address, placeholder, options))
    }

    /// Accepts a client of any worker's listener. If no transport leads there, the client is told.
    pub(crate) fn accept(
        &self,
        mut client: WaitingClient,
        options: EndpointOptions,
    ) -> Result<ControlId> {
        if !client.process.is_current() {
            return Err(Error::Forked);
        }
        if let Err(error) = self.local.expected_plan(&client.peer) {
            client.reject(&format!("from the server, {error}"));
            return Err(manager::unreachable(&client.peer, &error));
        }
        Ok(self.with(|manager| server::accept(manager, client, !options.rides_out_outages))?)
    }

    /// Starts to listen for the program, and says where.
    pub(crate) fn open_listener(&self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        Ok(self.with(|manager| server::open(manager, address))?)
    }

    pub(crate) fn close_listener(&self, listener: ListenerId) {
        server::close(&mut self.manager.lock(), listener);
    }

    pub(crate) fn answer_inspector(
        &self,
        socket: SocketId,
        answer: (WorkerCounters, Vec<Pending>),
    ) {
        inspection::answer(&mut self.manager.lock(), socket, Some(answer));
    }

    /// Asks for [`ControlEvent::Pong`], which comes once the peer's service thread runs.
    pub(crate) fn ping(&self, control: ControlId) {
        self.with(|manager| established::ping(manager, control));
    }

    /// Asks for a [`Switch`], since a `lane` has failed after as many switches as `generation` says.
    /// If no path is left, the connection is lost.
    pub(crate) fn replace_lanes(
        &self,
        control: ControlId,
        generation: u32,
        lane: usize,
        error: ucs::Error,
    ) {
        self.with(|manager| failover::on_lane_failed(manager, control, (generation, lane), error));
    }

    /// Asks for a [`Switch`] to lanes that suit bulk data better, if there are such and the budget allows.
    pub(crate) fn upgrade_lanes(&self, control: ControlId) {
        self.with(|manager| failover::on_bulk(manager, control));
    }

    /// Has the peer looked for more often, since it may exit at any moment now.
    pub(crate) fn expect_end(&self, control: ControlId) {
        if established::expect_end(&mut self.manager.lock(), control) {
            self.task.wake();
        }
    }

    /// Asks the peer's service thread for a transport's key to a region.
    /// [`ControlEvent::KeyArrived`] follows the answer.
    pub(crate) fn request_key(
        &self,
        control: ControlId,
        region: u64,
        resource: usize,
    ) -> mpsc::Receiver<ucs::Result<Parcel>> {
        self.request(control, Request::Key { region, resource })
    }

    /// Asks as [`Self::request_key`] does, for the handles of some GPU memory.
    pub(crate) fn request_export(
        &self,
        control: ControlId,
        request: uct_cuda::Request,
    ) -> mpsc::Receiver<ucs::Result<Parcel>> {
        self.request(control, Request::Export(request))
    }

    fn request(&self, control: ControlId, request: Request) -> mpsc::Receiver<ucs::Result<Parcel>> {
        let (sender, answer) = mpsc::channel();
        self.with(|manager| established::enqueue(manager, control, request, Some(sender)));
        answer
    }

    /// Keeps new endpoints from taking over a connection that either side has finished with.
    pub(crate) fn retire(&self, control: ControlId) {
        self.manager
            .lock()
            .controls
            .get_mut(control)
            .into_iter()
            .for_each(|it| it.is_claimed = true);
    }

    /// Ends a control connection whose lanes are closed, and has the peer told.
    pub(crate) fn release(&self, control: ControlId) {
        self.with(|manager| {
            established::hang_up(manager, control);
            manager.release(control);
        });
    }

    /// Asks for [`WireupEvent::Timer`] after `time`, in place of any earlier setting of `timer`.
    pub(crate) fn start_timer(&self, timer: WorkerTimer, time: Duration) {
        self.with(|manager| manager.set_timer(Timer::Worker(timer), time));
    }

    /// Acts on the manager, and wakes the service thread to see any new deadline.
    fn with<R>(&self, action: impl FnOnce(&mut ConnectionManager) -> R) -> R {
        let mut manager = self.manager.lock();
        let result = action(&mut manager);
        manager.start_queued_dials();
        drop(manager);
        self.task.wake();
        result
    }
}

/// Opens a worker's TCP port, which is only reserved until the program has taken its address.
pub(crate) struct PortOpener {
    manager: Weak<Mutex<ConnectionManager>>,
    process: Process,
}

impl PortOpener {
    pub(crate) fn open(&self) {
        if let Some(manager) = self.manager.upgrade().filter(|_| self.process.is_current()) {
            manager.lock().sockets.open_ports();
        }
    }
}

/// A new worker's identity, apart from where it listens.
fn identify(context: &Context, connectors: &[ucs::Result<Connector>]) -> Result<Identity> {
    let interfaces = context.resources().iter().zip(connectors).map(|(resource, connector)| {
        let (capabilities, address) = match connector {
            Ok(connector) => (resource.capabilities, connector.address()?),
            Err(error) => {
                ucs::log_warn!("a worker cannot use {resource}: {error}");
                (Capabilities { features: Features::empty(), ..resource.capabilities }, Vec::new())
            }
        };
        let (transport, device) = (resource.transport.clone(), resource.device.clone());
        Ok(InterfaceInfo { transport, device, attributes: (&capabilities).into(), address })
    });
    let interfaces = interfaces.collect::<Result<Vec<_>>>()?;
    if !interfaces.iter().any(|interface| interface.attributes.has(Features::MESSAGES))
        && let Some(Err(error)) = connectors.iter().find(|connector| connector.is_err())
    {
        return Err(error.clone().into());
    }
    Ok(Identity {
        worker: ucs::random_u64(),
        context: context.0.id,
        token: [ucs::random_u64(), ucs::random_u64()],
        pin: context.0.settings.encryption.as_ref().map(|it| it.pin),
        name: format!("{}:{}", ucs::host_name(), std::process::id()),
        location: Location::here()?,
        features: context.0.features.bits(),
        atomics: context.0.atomics,
        fails_over: context.0.settings.fails_over,
        tcp_port: 0,
        control_addresses: control_addresses(&interfaces, &context.0.settings.network_devices)?,
        interfaces,
    })
}

/// Runs a connection manager on the service thread.
struct ManagerTask(Arc<Mutex<ConnectionManager>>);

impl Task for ManagerTask {
    fn run(&mut self, now: Instant) -> Option<Wait> {
        Some(self.0.lock().run(now))
    }
}
