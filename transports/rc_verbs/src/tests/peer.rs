//! A minimal host, with a simulated adapter of its own.

use std::time::{Duration, Instant};

use ucs::config::Config;
use ucs::event::{EventSet, Interest};
use uct::transport::Target;
use uct::*;
use uct_verbs::simulated::{Adapter, Counters, Faults, Model};

/// The default depth of each queue, less the reserve.
pub(super) const WINDOW: u64 = 125;
pub(super) const FIRST: EndpointId = EndpointId(0);

pub(super) struct Peer {
    pub interface: Interface,
    pub connector: Connector,
    pub domain: Domain,
    pub adapter: Adapter,
    events: Events,
    /// The counts of each endpoint. A message's word is its sequence number on its endpoint.
    pub stats: Vec<Stats>,
}

#[derive(Debug, Default)]
pub(super) struct Stats {
    pub sent: u64,
    pub received: u64,
    pub later: u64,
    pub completed: u64,
    pub failure: Option<Error>,
}

pub(super) fn plugin() -> Plugin {
    // SAFETY: The entry point is one that `export_plugin!` made.
    unsafe { Plugin::linked(crate::uct_plugin_rc_verbs) }.unwrap()
}

impl Peer {
    pub(super) fn new(model: Model, settings: &[(&str, &str)]) -> Self {
        Self::open(Adapter::plug_in(model), settings).unwrap()
    }

    pub(super) fn open(adapter: Adapter, settings: &[(&str, &str)]) -> Result<Self> {
        // The sizes of the pools must not depend on this process's limit.
        let mut config = Config::default();
        config.set("IB_TX_MAX_BUFS", 4096).set("IB_RX_QUEUE_LEN", 4096);
        settings.iter().for_each(|(name, value)| _ = config.set(name, value));
        let domain = plugin().open(&adapter.port(), &config)?;
        let (interface, connector) = domain.open_interface(true, &config)?;
        Ok(Self { interface, connector, domain, adapter, events: Events::default(), stats: vec![] })
    }

    pub(super) fn pair(settings: &[(&str, &str)]) -> [Self; 2] {
        let [mut a, mut b] = [(); 2].map(|()| Self::new(Model::default(), settings));
        a.connect(&mut b);
        [a, b]
    }

    pub(super) fn handshake(&self, other: &Self) -> Result<[Endpoint; 2]> {
        let (pending, offer) = self.connector.offer(&other.connector.address()?)?;
        let (theirs, answer) = other.connector.accept(&self.connector.address()?, offer)?;
        Ok([self.connector.complete(pending, answer)?, theirs])
    }

    pub(super) fn connect(&mut self, other: &mut Self) -> (EndpointId, EndpointId) {
        let [ours, theirs] = self.handshake(other).unwrap();
        (self.attach(ours), other.attach(theirs))
    }

    pub(super) fn attach(&mut self, endpoint: Endpoint) -> EndpointId {
        let id = EndpointId(self.stats.len() as u32);
        self.interface.attach(id, endpoint).unwrap();
        self.stats.push(Stats::default());
        id
    }

    pub(super) fn stats(&self, id: EndpointId) -> &Stats {
        &self.stats[id.0 as usize]
    }

    pub(super) fn counters(&self) -> Counters {
        self.adapter.counters()
    }

    pub(super) fn hold_completions(&self, hold_completions: bool) {
        self.adapter.set_faults(Faults { hold_completions, ..Faults::default() });
    }

    /// Sends a message, and says whether there was room.
    pub(super) fn send(&mut self, id: EndpointId, length: usize, flags: Flags) -> bool {
        let envelope = Envelope { word: self.stats(id).sent, id: 1, flags };
        let outcome = self.interface.send_packed(id, envelope, length, |room| room.fill(1));
        let has_room = self.count(id, outcome);
        self.stats[id.0 as usize].sent += u64::from(has_room);
        has_room
    }

    /// Sends until there is no room, and gives the count.
    pub(super) fn flood(&mut self, id: EndpointId, length: usize) -> u64 {
        (0..).take_while(|_| self.send(id, length, Flags::empty())).count() as u64
    }

    /// Notes the outcome of an operation, and says whether there was room for it.
    pub(super) fn count(&mut self, id: EndpointId, outcome: Result<Outcome>) -> bool {
        let outcome = outcome.unwrap_or_else(|error| panic!("an operation failed: {error}"));
        self.stats[id.0 as usize].later += u64::from(outcome == Outcome::Later);
        outcome != Outcome::NoRoom
    }

    pub(super) fn progress(&mut self) {
        self.interface.progress(&mut self.events).unwrap();
        for index in 0..self.events.len() {
            // SAFETY: No payload is kept.
            let (id, event) = unsafe { self.events.get(index) }.unwrap();
            let stats = &mut self.stats[id.0 as usize];
            assert_eq!(stats.failure, None, "{event:?} followed a failure");
            match event {
                Event::Message(message) => {
                    assert_eq!(message.word, stats.received);
                    stats.received += 1;
                }
                Event::Completed(count) => stats.completed += count,
                Event::Failed(error) => stats.failure = Some(error),
                _ => panic!("{event:?} is not expected"),
            }
            assert!(stats.completed <= stats.later);
        }
    }

    /// Progresses often enough to take in a window of messages, and to answer them.
    pub(super) fn settle(&mut self) {
        (0..20).for_each(|_| self.progress());
    }

    /// Progresses until `done`, for what comes by way of the service thread.
    #[track_caller]
    pub(super) fn wait(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while !done(self) {
            assert!(Instant::now() < deadline, "waited in vain");
            self.progress();
            std::thread::yield_now();
        }
    }

    #[track_caller]
    pub(super) fn failure(&mut self, id: EndpointId) -> Error {
        self.wait(|peer| peer.stats(id).failure.is_some());
        self.stats(id).failure.clone().unwrap()
    }

    pub(super) fn is_woken(&self, timeout: Duration) -> bool {
        let set = EventSet::new().unwrap();
        set.add(self.interface.descriptor().unwrap(), 0, Interest::READ).unwrap();
        set.wait(Some(timeout)).unwrap().len() > 0
    }
}

/// Memory of one peer's, with another's key to it.
pub(super) struct Region {
    pub registration: Registration,
    pub key: RemoteKey,
}

impl Region {
    pub(super) fn new(owner: &Peer, user: &Peer) -> Self {
        let registration = owner.domain.allocate(1 << 16, Access::all(), None).unwrap();
        let key = user.domain.unpack_key(registration.pack_key().unwrap()).unwrap();
        Self { registration, key }
    }

    pub(super) fn at(&self, offset: u64, flags: Flags) -> Target<'_, RemoteKey> {
        let address = self.registration.memory().pointer as u64 + offset;
        Target { key: &self.key, address, flags }
    }

    /// Returns the first `length` bytes, as a local buffer of the owner.
    pub(super) fn buffer(&self, length: usize) -> Buffer {
        Buffer { length, ..self.registration.memory() }
    }

    pub(super) fn first_word(&self) -> u64 {
        // SAFETY: The memory is alive and aligned.
        unsafe { self.registration.memory().pointer.cast::<u64>().read_volatile() }
    }
}
