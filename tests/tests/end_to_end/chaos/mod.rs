//! Five processes on five hosts run mixed, checked traffic while they are killed, stopped and cut off.
//! Each host has two links, and the loss of one must fail nothing.
//!
//! This file is the parent process, which injects the faults. `cargo xtask chaos-test` runs it. The
//! seed decides the faults and each node's operations, but not how the kernel interleaves them.

mod adapters;
mod books;
mod node;
mod payload;
mod peer;
mod receiver;

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tempfile::TempDir;
use ucx_tests::*;

/// The nodes of one group have a `UCX_POSIX_DIR` in common, and the others use tcp.
const GROUPS: [usize; 5] = [0, 1, 0, 0, 1];
/// This many nodes, counted from the first, are never killed and close nothing by force.
const SURVIVORS: usize = 2;
const LINKS: [&str; 2] = ["link0", "link1"];
const WARM_UP: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(5);

/// How much a node's idle heap and resident memory may grow after the warm-up.
const HEAP_SLACK: usize = 2 << 20;
const RESIDENT_SLACK: usize = 32 << 20;

fn setting(name: &str) -> u64 {
    std::env::var(name).expect("run this with cargo xtask chaos-test").parse().unwrap()
}

#[test]
#[ignore = "needs root"]
fn chaos() {
    let role = Role::new(node::run);
    let (seed, kills) = (setting("CHAOS_SEED"), setting("CHAOS_KILLS"));
    let end = Instant::now() + Duration::from_secs(setting("CHAOS_SECONDS"));
    let mut cluster = Cluster::new(role, seed);
    let untouched = cluster.rest();
    cluster.play(|_| sleep(WARM_UP));
    let warm = cluster.rest();
    cluster.play(Cluster::cut_each_rail);
    cluster.rest();

    let (mut killed, mut earlier) = (0, warm.clone());
    while killed < kills || Instant::now() < end {
        let batch = (kills - killed).min(100);
        match batch {
            0 => cluster
                .play(|_| sleep(Duration::from_secs(60).min(end - Instant::now()).max(WARM_UP))),
            _ => cluster.play(|cluster| cluster.inject_faults(batch)),
        }
        killed += batch;
        let now = cluster.rest();
        println!("after {killed} kills: {now:?}");
        for (node, now) in now.iter().enumerate() {
            // A node keeps its liveness page, and the control words of its large sends. Those share a
            // file with the region of an even node, which has allocated that.
            let kept = untouched[node].handles.map(|it| it + 1 + node % 2);
            assert_eq!(now.handles, kept, "node {node}");
            assert!(now.heap < warm[node].heap + HEAP_SLACK, "node {node} had {:?}", warm[node]);
            assert!(now.resident < warm[node].resident + RESIDENT_SLACK, "{:?}", warm[node]);
            assert!(now.received > earlier[node].received + 100, "node {node} has stalled");
        }
        earlier = now;
    }
    println!("{}", books::audit(&cluster.folder.path().join("books")));
}

/// What a node has when all of its connections are closed.
#[derive(Clone, Debug)]
struct IdleUsage {
    /// Descriptors, and mappings of shared memory.
    handles: [usize; 2],
    heap: usize,
    resident: usize,
    /// The messages that it has checked so far.
    received: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Stopped,
    Cut,
}

struct Cluster {
    nodes: Vec<(Child, Vec<u8>)>,
    /// The fault that each node is under, and when it ends.
    faults: [Option<(Fault, Instant)>; GROUPS.len()],
    hosts: Vec<Host>,
    _switch: Host,
    folder: TempDir,
    role: Role,
    random: Rng,
}

impl Cluster {
    fn new(role: Role, seed: u64) -> Self {
        let switch = Host::new();
        LINKS
            .iter()
            .for_each(|link| _ = switch.run(&format!("ip link add name {link} up type bridge")));
        let plug_in = |node: usize| {
            let host = Host::new().on_machine(GROUPS[node]);
            for (subnet, link) in LINKS.iter().enumerate() {
                switch.link(&format!("port{subnet}{node}"), &host, link);
                switch.run(&format!("ip link set port{subnet}{node} master {link}"));
                host.run(&format!("ip address add 10.77.{subnet}.{}/24 dev {link}", node + 1));
            }
            host
        };
        let hosts: Vec<_> = (0..GROUPS.len()).map(plug_in).collect();
        hosts.iter().for_each(|host| LINKS.iter().for_each(|link| host.await_link(link)));
        let (folder, random) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
        let (nodes, faults) = Default::default();
        let mut cluster = Self { nodes, faults, hosts, _switch: switch, folder, role, random };
        cluster.nodes = (0..GROUPS.len()).map(|node| cluster.start(node)).collect();
        cluster
    }

    fn start(&mut self, node: usize) -> (Child, Vec<u8>) {
        // What `malloc` keeps in a thread's cache would count as in use.
        let wrapper = format!(
            "env GLIBC_TUNABLES=glibc.malloc.tcache_count=0 {}",
            self.hosts[node].wrapper()
        );
        let mut child = self.role.start(&wrapper);
        let folder = self.folder.path().display();
        child.line.send(format!("{node} {} {folder}", self.random.u64(..)).as_bytes());
        let peer_info = child.line.receive();
        (child, peer_info)
    }

    /// Tells `listener` how to reach `node`.
    fn introduce(&mut self, node: usize, listener: usize) {
        if node != listener {
            let peer_info = self.nodes[node].1.clone();
            self.nodes[listener].0.line.send(&peer_info);
        }
    }

    fn play(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        for (node, listener) in
            (0..GROUPS.len()).flat_map(|a| (0..GROUPS.len()).map(move |b| (a, b)))
        {
            self.introduce(node, listener);
        }
        meanwhile(self);
    }

    /// Cuts each link of a node in turn, until its connections have left that, and heals it until they are back.
    fn cut_each_rail(&mut self) {
        self.ask_all(b"steady");
        for link in LINKS {
            let node = self.random.usize(..GROUPS.len());
            let mut await_lanes = |count: &str| {
                progress_until(&[], || {
                    sleep(Duration::from_millis(50));
                    self.nodes[node].0.line.send(b"lanes");
                    self.nodes[node].0.line.receive_text() == count
                });
            };
            self.hosts[node].drop_incoming(&format!("iifname {link}"));
            await_lanes("1");
            self.hosts[node].heal();
            await_lanes("2");
        }
    }

    fn inject_faults(&mut self, mut kills: u64) {
        self.ask_all(b"trouble");
        while kills > 0 || self.faults.iter().any(Option::is_some) {
            sleep(Duration::from_millis(self.random.u64(..100)));
            for node in 0..GROUPS.len() {
                match self.faults[node].take_if(|(_, end)| *end < Instant::now()) {
                    Some((Fault::Stopped, _)) => self.nodes[node].0.resume(),
                    Some((Fault::Cut, _)) => self.hosts[node].heal(),
                    None => {}
                }
            }
            // Some faults outlast the keepalive time.
            let (node, is_long) = (self.random.usize(..GROUPS.len()), self.random.u8(..12) == 0);
            let time =
                self.random.u64(..500) + if is_long { KEEPALIVE.as_millis() as u64 } else { 0 };
            let end = Instant::now() + Duration::from_millis(time);
            match self.random.u8(..10) {
                _ if kills == 0 => {}
                ..2 if self.faults[node].is_some() => {}
                0 => {
                    self.nodes[node].0.stop();
                    self.faults[node] = Some((Fault::Stopped, end));
                }
                1 => {
                    let links = ["link0", "link1", "{ link0, link1 }", "{ link0, link1 }"];
                    self.hosts[node]
                        .drop_incoming(&format!("iifname {}", links[self.random.usize(..4)]));
                    self.faults[node] = Some((Fault::Cut, end));
                }
                _ if node < SURVIVORS => {}
                _ => {
                    self.restart(node);
                    kills -= 1;
                }
            }
        }
    }

    fn restart(&mut self, node: usize) {
        assert!(!self.nodes[node].0.line.has_message(), "node {node} has ended by itself");
        self.nodes[node].0.kill();
        self.faults[node].take_if(|(fault, _)| *fault == Fault::Stopped);
        self.nodes[node] = self.start(node);
        self.nodes[node].0.line.send(b"trouble");
        self.nodes[node].0.line.receive();
        for other in 0..GROUPS.len() {
            self.introduce(node, other);
            self.introduce(other, node);
        }
    }

    /// Has every node close its endpoints, and then returns what the survivors still hold.
    fn rest(&mut self) -> Vec<IdleUsage> {
        self.ask_all(b"close");
        let parse = |text: &String| {
            let numbers: Vec<_> = text.split(' ').map(|it| it.parse().unwrap()).collect();
            let [descriptors, mappings, heap, resident, received] = numbers[..] else { panic!() };
            IdleUsage { handles: [descriptors, mappings], heap, resident, received }
        };
        self.ask_all(b"measure")[..SURVIVORS].iter().map(parse).collect()
    }

    fn ask_all(&mut self, command: &[u8]) -> Vec<String> {
        self.nodes.iter_mut().for_each(|(child, _)| child.line.send(command));
        self.nodes.iter_mut().map(|(child, _)| child.line.receive_text()).collect()
    }
}
