//! The chaos test's traffic between three workers on simulated adapters, whose links are cut in turn.
//! No operation may fail.

use std::time::{Duration, Instant};

use uct_verbs::simulated::{Adapter, Faults, Model};
use ucx_tests::*;

use super::books;
use super::node::Node;

const CUTS: usize = 6;

fn survive_cuts(models: &[Model], settings: &[(&str, &str)]) {
    let (log, folder, seed) = (Log::new(), tempfile::tempdir().unwrap(), fastrand::u64(..));
    eprintln!("the seed is {seed}");
    let (mut random, books) = (fastrand::Rng::with_seed(seed), folder.path().join("books"));
    let adapters: Vec<_> = models.iter().cloned().map(Adapter::plug_in).collect();
    let quick =
        [("RC_VERBS_TIMEOUT", "4ms"), ("UD_VERBS_TIMEOUT", "1s"), ("KEEPALIVE_INTERVAL", "5s")];
    let common = [
        ("NET_DEVICES", "sim0:1,sim1:1,lo"),
        ("MAX_UNEXPECTED", "2M"),
        ("LOG_LEVEL", "info"),
        log.setting(),
    ];
    let node = |index| {
        Node::new(index, config(&[&common, &quick[..], settings].concat()), random.u64(..), &books)
    };
    let (mut nodes, peer_infos): (Vec<_>, Vec<_>) = (0..3).map(node).unzip();
    for (index, node) in nodes.iter_mut().enumerate() {
        (0..3).filter(|&peer| peer != index).for_each(|peer| node.meet(&peer_infos[peer]));
    }

    let received = |nodes: &[Node]| nodes.iter().map(Node::received).min().unwrap();
    let run_on = |nodes: &mut [Node]| {
        let goal = received(nodes) + 200;
        step_until(nodes, |nodes| received(nodes) >= goal);
    };
    for adapter in adapters.iter().cycle().take(CUTS) {
        // Some of what is under way has arrived but is not confirmed, and some has not arrived.
        let (late_sends, completion_lag) = (random.bool(), random.u32(..20));
        adapter.set_faults(Faults { late_sends, completion_lag, ..Faults::default() });
        run_on(&mut nodes);
        adapter.set_link(false);
        run_on(&mut nodes);
        let end = Instant::now() + Duration::from_millis(random.u64(..100));
        step_until(&mut nodes, |_| Instant::now() > end);
        adapter.set_link(true);
    }
    nodes.iter_mut().for_each(Node::close);
    step_until(&mut nodes, |nodes| nodes.iter().all(|node| node.has_closed() && node.is_at_rest()));
    nodes.iter_mut().for_each(Node::finish);
    books::audit(&books);
    assert!(log.count("is broken") > 0);
}

#[track_caller]
fn step_until(nodes: &mut [Node], done: impl Fn(&[Node]) -> bool) {
    let deadline = Instant::now() + 2 * PATIENCE;
    while !done(nodes) {
        assert!(
            Instant::now() < deadline,
            "it has stalled:\n{}",
            nodes.iter().map(Node::state).collect::<String>()
        );
        nodes.iter_mut().for_each(Node::step);
    }
}

#[test]
fn two_rails_of_reliable_connections() {
    with_linked_transports(|| {
        survive_cuts(&[Model::mlx5(), Model::mlx5()], &[("TLS", "rc_verbs")])
    });
}

#[test]
fn an_adapter_beside_tcp() {
    let settings = [("TLS", "rc_verbs,tcp"), ("RNDV_SCHEME", "put_zcopy")];
    with_linked_transports(|| survive_cuts(&[Model::bnxt_re()], &settings));
}

#[test]
fn datagrams_with_connections_on_demand() {
    let settings = [("TLS", "ib"), ("NUM_EPS", "1000"), ("RC_VERBS_MAX_NUM_EPS", "1")];
    with_linked_transports(|| survive_cuts(&[Model::irdma(), Model::irdma()], &settings));
}
