//! One process of the chaos test, which keeps a session to each peer and obeys its parent.

use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ucp::{Access, Address, Config, Context, Features, Worker};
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
}

struct Node {
    /// With when a session to each last began.
    peers: [Option<(PeerInfo, Instant)>; GROUPS.len()],
    sessions: Vec<(usize, Session)>,
    receiver: Receiver,
    tools: NodeContext,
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
    let context = Context::builder().config(config).features(Features::all()).build().unwrap();

    let region = match index % 2 {
        0 => context.allocate(LARGEST + 8, Access::all()).unwrap(),
        _ => context.register(vec![0; LARGEST + 8].into(), Access::all()).unwrap(),
    };
    region.write(0, noise(0, LARGEST).next().unwrap()).unwrap();
    let (worker, random) = (context.worker().unwrap(), Rng::with_seed(seed.parse().unwrap()));
    let peer_info = (index, worker.address().as_bytes(), region.packed_key());
    parent.send(&postcard::to_stdvec(&peer_info).unwrap());

    let (books, is_survivor) = (Books::open(&folder.join("books")), index < SURVIVORS);
    let tools = NodeContext { worker, context, random, books, is_survivor };
    let receiver = Receiver::new(&tools);
    let mut node = Node { peers: Default::default(), sessions: Vec::new(), receiver, tools };
    loop {
        while !parent.has_message() {
            node.step();
        }
        match &parent.receive()[..] {
            b"close" => {
                node.peers.fill(None);
                node.sessions.iter_mut().for_each(|(_, session)| session.close());
                node.step_until(|node| node.sessions.is_empty());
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
            peer_info => {
                let (peer, address, key): (usize, &[u8], _) =
                    postcard::from_bytes(peer_info).unwrap();
                node.peers[peer] =
                    Some(((Address::from_bytes(address).unwrap(), key), Instant::now()));
                let earlier = node.sessions.iter_mut().filter(|(other, _)| *other == peer);
                earlier.for_each(|(_, session)| session.close());
            }
        }
    }
}

impl Node {
    fn step(&mut self) {
        let Self { peers, sessions, receiver, tools } = self;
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
            let worker = &self.tools.worker;
            let state =
                || format!("{}{:#?}", worker.counters().unwrap(), worker.pending().unwrap());
            assert!(Instant::now() < deadline, "it has stalled:\n{}", state());
            self.step();
        }
    }

    /// Every node has closed its endpoints, so nothing at all may be left.
    fn measure(&mut self) -> String {
        let counters = |node: &Self| node.tools.worker.counters().unwrap();
        self.step_until(|node| {
            counters(node).endpoints.is_empty() && counters(node).pools.unexpected_bytes == 0
        });
        self.receiver.cancel(&self.tools);
        self.receiver.forget(&self.tools, true);
        self.tools.worker.progress();
        let pools = counters(self).pools;
        assert_eq!((pools.requests, Counted::live()), (0, 0), "operations or buffers are left");

        // SAFETY: It has no preconditions.
        unsafe { libc::malloc_trim(0) };
        // cma may have a timer, and tcp makes one at a first use that depends on the faults.
        let timers = usage::descriptors_of("timerfd");
        assert!(timers <= 2, "{timers} timers are left");
        let (descriptors, mappings) = (usage::descriptors() - timers, usage::shared_mappings());
        let [heap, resident] =
            [usage::heap(), usage::memory("VmRSS")].map(|it| it.saturating_sub(pools.spare_bytes));
        format!("{descriptors} {mappings} {heap} {resident} {}", self.receiver.count)
    }
}
