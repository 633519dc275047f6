//! Interfaces, mostly on simulated adapters, driven as a worker would drive them.
#![allow(dead_code, reason = "each test file uses a part")]

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use ucs::config::Config;
use uct::{
    Connector, EndpointId, Envelope, Error, Event, Events, Flags, Interface, Outcome, Plugin,
    Result,
};
use uct_verbs::simulated::{Adapter, Model};

pub(crate) fn plugin() -> Plugin {
    // SAFETY: `export_plugin!` made the entry point.
    unsafe { Plugin::linked(uct_ud_verbs::uct_plugin_ud_verbs) }.unwrap()
}

/// One interface, and the controls of its adapter if that is simulated.
pub(crate) struct Host<A = Adapter> {
    pub interface: Interface,
    pub connector: Connector,
    pub adapter: A,
    pub ends: BTreeMap<u32, End>,
    events: Events,
}

/// What has happened on an endpoint. Each message's word is its place in the order.
#[derive(Debug, Default)]
pub(crate) struct End {
    pub sent: u64,
    pub received: u64,
    pub completed: u64,
    /// The number of each report of silence.
    pub silences: Vec<u32>,
    pub failure: Option<Error>,
    /// The connection key that datagrams for this endpoint carry.
    pub name: u64,
}

impl Host {
    pub(crate) fn new() -> Self {
        Self::with(Model::default(), &[]).unwrap()
    }

    pub(crate) fn with(model: Model, settings: &[(&str, &str)]) -> Result<Self> {
        let adapter = Adapter::plug_in(model);
        Self::open(&adapter.port(), adapter, settings)
    }
}

impl<A> Host<A> {
    pub(crate) fn open(port: &str, adapter: A, settings: &[(&str, &str)]) -> Result<Self> {
        let mut config = Config::default();
        for (name, value) in settings {
            config.set(name, value);
        }
        let (interface, connector) = plugin().open(port, &config)?.open_interface(true, &config)?;
        Ok(Self { interface, connector, adapter, ends: BTreeMap::new(), events: Events::default() })
    }

    pub(crate) fn queue_pair(&self) -> u32 {
        u32::from_le_bytes(*self.connector.address().unwrap().first_chunk().unwrap())
    }

    /// Makes a connection that has the id `id` on both sides.
    pub(crate) fn connect(&mut self, peer: &mut Self, id: u32) -> Result<()> {
        let address = peer.connector.address()?;
        self.connect_at(&address, peer, id)
    }

    pub(crate) fn connect_at(&mut self, address: &[u8], peer: &mut Self, id: u32) -> Result<()> {
        let (offer, parcel) = self.connector.offer(address)?;
        let [_, our_name] = parcel.words("offer")?;
        let (theirs, answer) = peer.connector.accept(&self.connector.address()?, parcel)?;
        let [_, their_name] = answer.words("answer")?;
        let ours = self.connector.complete(offer, answer)?;
        for (host, endpoint, name) in [(self, ours, our_name), (peer, theirs, their_name)] {
            host.interface.attach(EndpointId(id), endpoint)?;
            host.ends.insert(id, End { name, ..End::default() });
        }
        Ok(())
    }

    /// Sends a message, and says whether there was room.
    pub(crate) fn send(&mut self, id: u32, length: usize, flags: Flags) -> Result<bool> {
        let sent = &mut self.ends.get_mut(&id).unwrap().sent;
        let envelope = Envelope { word: *sent, id: 0, flags };
        let fill = |room: &mut [u8]| room.fill(envelope.word as u8);
        let outcome = self.interface.send_packed(EndpointId(id), envelope, length, fill)?;
        *sent += u64::from(outcome != Outcome::NoRoom);
        Ok(outcome != Outcome::NoRoom)
    }

    pub(crate) fn ping(&mut self, id: u32) {
        assert!(self.send(id, 8, Flags::empty()).unwrap(), "no room");
    }

    pub(crate) fn progress(&mut self) {
        self.interface.progress(&mut self.events).unwrap();
        for index in 0..self.events.len() {
            // SAFETY: The event is used before the next call on the interface.
            let (EndpointId(id), event) = unsafe { self.events.get(index) }.unwrap();
            let end = self.ends.get_mut(&id).unwrap();
            assert_eq!(end.failure, None, "{event:?} follows a failure");
            match event {
                Event::Message(message) => {
                    assert_eq!(message.word, end.received);
                    assert!(message.payload.iter().all(|&byte| byte == message.word as u8));
                    end.received += 1;
                }
                Event::Completed(count) => end.completed += count,
                Event::Silent(number) => end.silences.push(number),
                Event::Failed(error) => end.failure = Some(error),
                _ => panic!("{event:?}"),
            }
        }
    }

    /// Sends `count` messages, and progresses both hosts until all have arrived.
    #[track_caller]
    pub(crate) fn stream(&mut self, peer: &mut Self, id: u32, count: u64, length: usize) {
        let total = self.ends[&id].sent + count;
        eventually("the messages", || {
            while self.ends[&id].sent < total && self.send(id, length, Flags::empty()).unwrap() {}
            peer.progress();
            self.progress();
            peer.ends[&id].received == total
        });
    }

    /// Progresses only this host, until its peer holds all that it has sent.
    #[track_caller]
    pub(crate) fn flush(&mut self, id: u32) {
        let before = self.ends[&id].completed;
        if self.interface.flush(EndpointId(id)).unwrap() == Outcome::Later {
            eventually("a flush", || {
                self.progress();
                self.ends[&id].completed > before
            });
        }
    }

    #[track_caller]
    pub(crate) fn await_failure(&mut self, id: u32) -> Error {
        eventually("a failure", || {
            self.progress();
            self.ends[&id].failure.is_some()
        });
        self.ends[&id].failure.clone().unwrap()
    }
}

pub(crate) fn pair() -> (Host, Host) {
    let (mut a, mut b) = (Host::new(), Host::new());
    a.connect(&mut b, 0).unwrap();
    (a, b)
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut attempt: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !attempt() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::yield_now();
    }
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, phrases: &[&str]) {
    for phrase in phrases {
        assert!(error.message().contains(phrase), "no '{phrase}' in: {error}");
    }
}
