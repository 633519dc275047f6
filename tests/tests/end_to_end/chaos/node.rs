//! One process of the chaos test, which keeps a session to each peer and obeys its parent.

use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ucp::{Access, Address, Config, Context, Features, Region, Worker};
use ucx_tests::{PATIENCE, Parent, usage};

use super::books::Books;
use super::payload::{Counted, LARGEST, noise};
use super::peer::{PeerInfo, Session};
use super::receiver::{FAULTS_ARE_EXPECTED, Receiver};
use super::{GROUPS, KEEPALIVE, SURVIVORS};

/// How long it rests when it has nothing to do, and between a failed session and the next.
const NAP: Duration = Duration::from_millis(1);
const RETRY: Duration = Duration::from_millis(20);

pub(crate) struct NodeContext {
    pub worker: Worker,
    pub context: Context,
    pub random: Rng,
    pub books: Books,
    pub is_survivor: bool,
    /// Whether sessions stay open.
    pub is_steady: bool,
}

pub(super) struct Node {
    /// With when a session to each last began.
    peers: [Option<(PeerInfo, Instant)>; GROUPS.len()],
    sessions: Vec<(usize, Session)>,
    receiver: Receiver,
    tools: NodeContext,
    _region: Region,
}

pub(crate) fn run(parent: &mut Parent) {
    let line = parent.receive_text();
    let [index, seed, folder] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
    let (index, folder): (usize, _) = (index.parse().unwrap(), Path::new(folder));
    let sockets = folder.join(GROUPS[index].to_string());
    std::fs::create_dir_all(&sockets).unwrap();
    let mut config = Config::default();
    config.set("POSIX_DIR", sockets.display()).set("KEEPALIVE_INTERVAL", KEEPALIVE.as_secs());
    config.set("CONNECT_TIMEOUT", "8s").set("CLOSE_TIMEOUT", "8s").set("LOG_LEVEL", "error");
    config.set("MAX_UNEXPECTED", "2M").set("RNDV_SCHEME", ["auto", "get_zcopy"][index / 3]);
    let (mut node, peer_info) =
        Node::new(index, config, seed.parse().unwrap(), &folder.join("books"));
    parent.send(&peer_info);
    loop {
        while !parent.has_message() {
            node.step();
        }
        match &parent.receive()[..] {
            b"close" => {
                node.close();
                node.step_until(Node::has_closed);
                parent.send(b"closed");
            }
            b"trouble" => {
                FAULTS_ARE_EXPECTED.set(true);
                parent.send(b"ready");
            }
            b"measure" => {
                parent.send(node.measure().as_bytes());
                FAULTS_ARE_EXPECTED.set(false);
            }
            b"steady" => {
                node.tools.is_steady = true;
                node.step_until(|node| {
                    node.sessions.len() == GROUPS.len() - 1
                        && node.sessions.iter().all(|(_, it)| it.is_up())
                });
                parent.send(b"ready");
            }
            b"lanes" => parent.send(node.tcp_lanes().to_string().as_bytes()),
            peer_info => node.meet(peer_info),
        }
    }
}

impl Node {
    /// Also returns what its peers must know.
    pub(super) fn new(index: usize, config: Config, seed: u64, books: &Path) -> (Self, Vec<u8>) {
        let context = Context::builder().config(config).features(Features::all()).build().unwrap();
        let region = match index % 2 {
            0 => context.allocate(LARGEST + 8, Access::all()).unwrap(),
            _ => context.register(vec![0; LARGEST + 8].into(), Access::all()).unwrap(),
        };
        region.write(0, noise(0, LARGEST).next().unwrap()).unwrap();
        let (worker, random) = (context.worker().unwrap(), Rng::with_seed(seed));
        let peer_info =
            postcard::to_stdvec(&(index, worker.address().as_bytes(), region.packed_key()))
                .unwrap();

        let (books, is_survivor) = (Books::open(books), index < SURVIVORS);
        let tools = NodeContext { worker, context, random, books, is_survivor, is_steady: false };
        let (receiver, peers, sessions) = (Receiver::new(&tools), Default::default(), Vec::new());
        (Self { peers, sessions, receiver, tools, _region: region }, peer_info)
    }

    pub(super) fn meet(&mut self, peer_info: &[u8]) {
        let (peer, address, key): (usize, &[u8], _) = postcard::from_bytes(peer_info).unwrap();
        self.peers[peer] = Some(((Address::from_bytes(address).unwrap(), key), Instant::now()));
        let earlier = self.sessions.iter_mut().filter(|(other, _)| *other == peer);
        earlier.for_each(|(_, session)| session.close());
    }

    pub(super) fn close(&mut self) {
        self.peers.fill(None);
        self.tools.is_steady = false;
        self.sessions.iter_mut().for_each(|(_, session)| session.close());
    }

    pub(super) fn has_closed(&self) -> bool {
        self.sessions.is_empty()
    }

    pub(super) fn is_at_rest(&self) -> bool {
        let counters = self.tools.worker.counters().unwrap();
        counters.endpoints.is_empty() && counters.pools.unexpected_bytes == 0
    }

    pub(super) fn received(&self) -> usize {
        self.receiver.count
    }

    /// Ends the receives of a node that is at rest, and completes its books.
    pub(super) fn finish(&mut self) {
        self.receiver.cancel(&self.tools);
        self.receiver.forget(&self.tools, true);
        self.tools.worker.progress();
    }

    pub(super) fn state(&self) -> String {
        format!(
            "{}{:#?}",
            self.tools.worker.counters().unwrap(),
            self.tools.worker.pending().unwrap()
        )
    }

    /// The fewest lanes that any of its connections over tcp has.
    fn tcp_lanes(&self) -> usize {
        let endpoints = self.tools.worker.counters().unwrap().endpoints.into_iter();
        let over_tcp =
            endpoints.filter(|it| it.lanes.first().is_some_and(|lane| lane.transport == "tcp"));
        over_tcp.map(|it| it.lanes.len()).min().unwrap_or(0)
    }

    pub(super) fn step(&mut self) {
        let Self { peers, sessions, receiver, tools, .. } = self;
        for (index, peer) in peers.iter_mut().enumerate() {
            let is_open =
                |(other, session): &(usize, Session)| *other == index && session.is_open();
            if let Some((peer_info, since)) = peer
                && since.elapsed() > RETRY
                && !sessions.iter().any(is_open)
            {
                sessions.push((index, Session::open(tools, peer_info, index < SURVIVORS)));
                *since = Instant::now();
            }
        }
        sessions.iter_mut().for_each(|(_, session)| session.act(tools));
        receiver.post(tools);
        if tools.worker.progress() == 0 {
            tools.worker.sleep(Some(NAP)).unwrap();
        }
        sessions.retain_mut(|(_, session)| !session.collect(tools));
        receiver.collect(tools);
        if tools.random.u16(..) == 0 {
            receiver.forget(tools, false);
        }
    }

    #[track_caller]
    fn step_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE - Duration::from_secs(5);
        while !done(self) {
            assert!(Instant::now() < deadline, "it has stalled:\n{}", self.state());
            self.step();
        }
    }

    /// Every node has closed its endpoints, so nothing at all may be left.
    fn measure(&mut self) -> String {
        self.step_until(Self::is_at_rest);
        self.finish();
        let pools = self.tools.worker.counters().unwrap().pools;
        assert_eq!((pools.requests, Counted::live()), (0, 0), "operations or buffers are left");

        // SAFETY: It has no preconditions.
        unsafe { libc::malloc_trim(0) };
        // cma may have a timer, and tcp makes one for each link, at a first use that depends on the faults.
        let timers = usage::descriptors_of("timerfd");
        assert!(timers <= 1 + super::LINKS.len(), "{timers} timers are left");
        let (descriptors, mappings) = (usage::descriptors() - timers, usage::shared_mappings());
        let [heap, resident] =
            [usage::heap(), usage::memory("VmRSS")].map(|it| it.saturating_sub(pools.spare_bytes));
        format!("{descriptors} {mappings} {heap} {resident} {}", self.receiver.count)
    }
}
