//! The memory and the descriptors that idle peers cost a worker.
//!
//! They are counted for the whole process, so the hub and its peers each have a process of their own.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucp::{Endpoint, Worker};
use ucx_tests::*;

/// The peers that are added in each step.
const STEPS: [usize; 3] = [10, 40, 200];
/// For all of the child's workers, with room to spare.
const DESCRIPTORS_NEEDED: u64 = 8000;

#[test]
fn an_idle_peer_costs_little_and_no_more_in_a_crowd() {
    let role = Role::new(
        |parent| if parent.receive() == b"hub" { hub(parent) } else { host_peers(parent) },
    );
    let (mut hub, mut peers) = (role.start(""), role.start(""));
    hub.line.send(b"hub");
    peers.line.send(b"peers");
    hub.relay(&peers);
    hub.join();
    peers.join();
}

fn hub(peers: &mut Parent) {
    prepare_process();
    // Nothing is freed, since that would be taken off a later step's cost.
    let mut kept = Vec::new();
    for setup in [Setup::shm(), Setup::tcp()] {
        let hub = setup.context(&[]).worker().unwrap();
        let mut endpoints = Vec::new();
        let costs = STEPS.map(|count| {
            let before = Usage::now(peers);
            endpoints.extend((0..count).map(|_| greet(&hub, peers, setup)));
            Usage::now(peers).since(before, count)
        });
        kept.push((endpoints, hub));

        println!("{}: {costs:?}", setup.transport);
        for cost in costs {
            assert!(setup.transport != "shm" || cost.memory <= 64 << 10);
            assert_eq!(cost.descriptors, usize::from(setup.transport == "tcp"));
        }
        assert!(costs[2].memory <= 2 * costs[1].memory);
    }
    peers.send(&[]);
}

fn host_peers(parent: &mut Parent) {
    prepare_process();
    let mut kept = Vec::new();
    let report = |parent: &mut Parent| {
        parent.send(&share_of("Pss_Shmem:").to_le_bytes());
        parent.receive();
    };
    for setup in [Setup::shm(), Setup::tcp()] {
        let context = setup.context(&[]);
        for count in STEPS {
            let workers: Vec<_> = (0..count).map(|_| context.worker().unwrap()).collect();
            report(parent);
            kept.extend(workers.into_iter().map(|peer| (greet(&peer, parent, setup), peer)));
            report(parent);
        }
    }
    parent.receive();
    std::mem::forget(kept);
}

fn prepare_process() {
    let hard = getrlimit(Resource::Nofile).maximum;
    let is_enough = hard.is_none_or(|hard| hard >= DESCRIPTORS_NEEDED);
    assert!(is_enough, "raise `ulimit -Hn` to at least {DESCRIPTORS_NEEDED}");
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).unwrap();
    // A huge page would count 2 MiB for one byte that is touched.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
}

/// Connects to the other side's worker, and passes one message each way.
fn greet(worker: &Worker, line: &mut Parent, setup: Setup) -> Endpoint {
    line.send(worker.address().as_bytes());
    let address = line.receive_address();
    let endpoint = worker.connect(&address).unwrap();
    wait(endpoint.tag_send(pattern(worker.address().worker_id(), 8), 0)).unwrap();
    assert_pattern(&wait(worker.tag_receive(vec![0; 8], 0)).unwrap().buffer, address.worker_id());
    assert_eq!(endpoint.report().unwrap().lanes[0].transport, setup.transport);
    endpoint
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    /// Bytes of our private memory, and of shared memory that either side has touched.
    memory: usize,
    descriptors: usize,
}

impl Usage {
    /// The child stands still between its report and our answer.
    fn now(child: &mut Parent) -> Self {
        let theirs = usize::from_le_bytes(child.receive().try_into().unwrap());
        let memory = share_of("Pss_Anon:") + share_of("Pss_Shmem:") + theirs;
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        child.send(&[]);
        Self { memory, descriptors }
    }

    /// For each of `peers`. The descriptors are rounded, since the process needs a few of its own.
    fn since(self, before: Self, peers: usize) -> Self {
        Self {
            memory: (self.memory - before.memory) / peers,
            descriptors: (self.descriptors + 3 - before.descriptors) / peers,
        }
    }
}

/// This process's proportional share of a kind of memory. Two shares of one page add up to it.
fn share_of(kind: &str) -> usize {
    let table = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = table.lines().find_map(|line| line.strip_prefix(kind)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
