//! What `ucp` makes of RDMA adapters, shown by counts on simulated ones.

use std::time::{Duration, Instant};

use ucp::raw::drop_in;
use ucp::{Access, AtomicOperation, Block, Context, Endpoint, Error, Region, RemoteKey};
use uct_verbs::simulated::{Adapter, Faults, Model};
use ucx_tests::*;

const MIB: usize = 1 << 20;
const SOON: Duration = Duration::from_millis(200);

fn plug_in<const N: usize>() -> [Adapter; N] {
    [(); N].map(|()| Adapter::plug_in(Model::default()))
}

/// A port counts as lost after 30 ms, and is tried again after a second.
const SETTINGS: &[(&str, &str)] = &[
    ("TLS", "rc_verbs"),
    ("NET_DEVICES", "sim0:1,sim1:1,lo"),
    ("WARN_INVALID_CONFIG", "n"),
    ("RC_VERBS_TIMEOUT", "4ms"),
    ("KEEPALIVE_INTERVAL", "5s"),
];

fn pair(more: &[(&str, &str)]) -> Pair {
    Pair::with(Setup { transport: "rc_verbs", settings: SETTINGS }, more)
}

fn lanes(endpoint: &Endpoint) -> String {
    let lanes = endpoint.counters().unwrap().lanes.into_iter();
    lanes.map(|lane| format!("{}/{}", lane.transport, lane.device)).collect::<Vec<_>>().join(" ")
}

/// The bytes that each of the endpoint's lanes sends, puts or gets during `action`.
fn bytes_moved(endpoint: &Endpoint, action: impl FnOnce()) -> Vec<usize> {
    let bytes =
        || endpoint.counters().unwrap().lanes.into_iter().map(|lane| lane.sent.bytes as usize);
    let before = bytes();
    action();
    bytes().zip(before).map(|(now, before)| now - before).collect()
}

fn transfer(pair: &Pair, seed: u64, size: usize) {
    let send = pair.endpoint.tag_send(pattern(seed, size), 1);
    assert_pattern(&pair.finish(pair.b().tag_receive(vec![0; size], 1)).unwrap().buffer, seed);
    pair.finish(send).unwrap();
}

fn region(pair: &Pair, size: usize) -> (Region, RemoteKey) {
    let region = pair.context.allocate(size, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    (region, key)
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).map(|()| bytes).unwrap()
}

#[test]
fn reads_writes_and_lists_stripe() {
    with_linked_transports(|| {
        let (_adapters, pair) = (plug_in::<2>(), pair(&[]));
        let ((_region, key), endpoint) = (region(&pair, 4 * MIB), &pair.endpoint);
        let block = |index: usize| Block {
            local: index * 32768,
            remote: index as u64 * 32768,
            length: 32768,
        };
        let blocks: Vec<_> = (0..128).map(block).collect();
        let halves = |bytes: Vec<usize>| {
            assert!(
                bytes.len() == 2 && bytes.iter().all(|it| it.abs_diff(2 * MIB) < MIB / 8),
                "{bytes:?}"
            );
        };
        halves(bytes_moved(pair.back(), || transfer(&pair, 1, 4 * MIB)));
        halves(bytes_moved(endpoint, || {
            drop(pair.finish(endpoint.put(pattern(2, 4 * MIB), &key, 0)).unwrap())
        }));
        pair.finish(endpoint.flush()).unwrap();
        let get = || endpoint.get_list(vec![0; 4 * MIB], &key, &blocks, None);
        halves(bytes_moved(endpoint, || assert_pattern(&pair.finish(get()).unwrap().buffer, 2)));
        let put = || endpoint.put_list(pattern(3, 4 * MIB), &key, &blocks, None);
        halves(bytes_moved(endpoint, || drop(pair.finish(put()).unwrap())));
        pair.finish(endpoint.flush()).unwrap();
        let get = || endpoint.get(vec![0; 4 * MIB], &key, 0);
        halves(bytes_moved(endpoint, || assert_pattern(&pair.finish(get()).unwrap().buffer, 3)));
    });
}

#[test]
fn the_last_byte_of_a_striped_put_lands_last() {
    with_linked_transports(|| {
        let ([_first, second], pair) = (plug_in(), pair(&[]));
        let (region, key) = region(&pair, MIB);
        second.set_faults(Faults { hold_sends: true, ..Faults::default() });
        let put = pair.endpoint.put(vec![7; MIB], &key, 0);
        idle(&[&pair.a]);
        assert_eq!((contents(&region).contains(&7), contents(&region)[MIB - 1]), (true, 0));
        second.set_faults(Faults::default());
        pair.finish(put).unwrap();
        assert!(contents(&region) == [7; MIB]);
    });
}

#[test]
fn put_zcopy_writes_a_message_with_one_request() {
    with_linked_transports(|| {
        let ([adapter], pair) = (plug_in(), pair(&[("RNDV_SCHEME", "put_zcopy")]));
        transfer(&pair, 1, 4 * MIB);
        assert!(adapter.counters().sends < 10, "{:?}", adapter.counters());
        assert!(pair.endpoint.counters().unwrap().lanes[0].sent.bytes > 4 * MIB as u64);
    });
}

#[test]
fn an_eager_message_in_a_region_is_not_copied() {
    with_linked_transports(|| {
        let ([adapter], pair) = (plug_in(), pair(&[("RNDV_THRESH", "inf")]));
        let source = std::sync::Arc::new(pair.context.allocate(10_000, Access::all()).unwrap());
        let receive = pair.a.tag_receive(vec![0; 10_000], 1);
        pair.back().report().unwrap();
        adapter.set_faults(Faults { hold_sends: true, ..Faults::default() });
        let send = pair.back().tag_send(source.clone(), 1);
        pair.b().progress();
        source.write(0, &pattern(1, 10_000)).unwrap();
        adapter.set_faults(Faults::default());
        assert_pattern(&pair.finish(receive).unwrap().buffer, 1);
        pair.finish(send).unwrap();
    });
}

#[test]
fn pairs_that_move_bulk_data_get_connections_within_the_budget() {
    with_linked_transports(|| {
        let [adapter] = plug_in();
        let many = [("TLS", "ib"), ("NUM_EPS", "1000"), ("RC_VERBS_MAX_NUM_EPS", "2")];
        let workers =
            [(); 5].map(|()| context(&[SETTINGS, &many].concat()).unwrap().worker().unwrap());
        let (all, datagram_pairs) = (workers.each_ref(), adapter.counters().queue_pairs);
        let endpoints: Vec<_> =
            workers[1..].iter().map(|it| it.connect(workers[0].address()).unwrap()).collect();
        let send = |endpoint: &Endpoint, size| {
            let send = endpoint.tag_send(pattern(1, size), 1);
            assert_pattern(
                &finish(&all, workers[0].tag_receive(vec![0; size], 1)).unwrap().buffer,
                1,
            );
            finish(&all, send).unwrap();
        };
        endpoints.iter().for_each(|endpoint| send(endpoint, 100));
        for endpoint in &endpoints[..2] {
            send(endpoint, 2 * MIB);
            progress_until(&all, || lanes(endpoint) == "rc_verbs/sim0:1");
            let requests = adapter.counters().sends;
            send(endpoint, 2 * MIB);
            assert!(adapter.counters().sends - requests < 100);
        }
        send(&endpoints[2], 2 * MIB);
        idle(&all);
        assert_eq!([lanes(&endpoints[2]), lanes(&endpoints[3])], ["ud_verbs/sim0:1"; 2]);
        assert_eq!(adapter.counters().queue_pairs, datagram_pairs + 4);
    });
}

#[test]
fn a_cut_rail_warns_once_and_is_taken_back() {
    with_linked_transports(|| {
        let ([first, _second], log) = (plug_in(), Log::new());
        let pair = pair(&[log.setting()]);
        let (region, key) = region(&pair, MIB);
        first.set_link(false);
        let put = pair.endpoint.put(pattern(2, MIB), &key, 0);
        // The target of a put need not progress, even now.
        finish(&[&pair.a], put).unwrap();
        finish(&[&pair.a], pair.endpoint.flush()).unwrap();
        assert_pattern(&contents(&region), 2);
        transfer(&pair, 1, MIB);
        assert_eq!(lanes(&pair.endpoint), "rc_verbs/sim1:1");

        // The port is up, but nothing passes.
        first.set_faults(Faults { hold_sends: true, ..Faults::default() }).set_link(true);
        let before = first.counters().sends;
        pair.until(|| first.counters().sends > before);
        idle(&[&pair.a, pair.b()]);
        assert_eq!(lanes(&pair.endpoint), "rc_verbs/sim1:1");

        first.set_faults(Faults::default());
        pair.until(|| lanes(&pair.endpoint) == "rc_verbs/sim0:1 rc_verbs/sim1:1");
        transfer(&pair, 3, MIB);
        assert_eq!(log.count("over rc_verbs/sim0:1 is broken"), 2, "each worker warns once");
    });
}

#[test]
fn completed_sends_are_replayed_once_with_no_progress_by_their_sender() {
    with_linked_transports(|| {
        let ([adapter], pair) = (plug_in(), pair(&[("TLS", "rc_verbs,tcp")]));
        let send = |seed| assert!(pair.endpoint.try_tag_send(&pattern(seed, 100), 1).unwrap());
        (0..20).for_each(send);
        adapter.set_link(false);
        (20..40).for_each(send);
        let receive = || finish(&[pair.b()], pair.b().tag_receive(vec![0; 100], 1)).unwrap().buffer;
        (0..40).for_each(|seed| assert_pattern(&receive(), seed));
        transfer(&pair, 40, 100);
        assert_eq!(lanes(&pair.endpoint), "tcp/lo");
    });
}

#[test]
fn a_deadline_holds_and_frees_the_buffer_while_a_fail_over_waits_for_the_peer() {
    with_linked_transports(|| {
        let ([adapter], pair) = (plug_in(), pair(&[("TLS", "rc_verbs,tcp")]));
        let (region, key) = region(&pair, 32 * MIB);
        let (mut buffer, soon) = (pattern(1, 32 * MIB), || Some(Instant::now() + SOON));
        adapter.set_link(false);
        assert_eq!(pair.endpoint.put_blocking(&buffer, &key, 0, soon()), Err(Error::StillSending));
        buffer.fill(0);
        pair.finish(pair.endpoint.flush()).unwrap();
        assert_pattern(&contents(&region), 1);

        adapter.set_link(true);
        pair.until(|| lanes(&pair.endpoint).contains("rc_verbs"));
        adapter.set_link(false);
        let result = pair.endpoint.get_blocking(&mut buffer, &key, 0, soon());
        assert_eq!(result, Err(Error::DeadlinePassed));
        pair.finish(pair.endpoint.flush()).unwrap();
        assert!(buffer.iter().all(|&byte| byte == 0));
    });
}

#[test]
fn an_atomic_operation_of_unknown_fate_fails_alone() {
    with_linked_transports(|| {
        let ([adapter], pair) =
            (plug_in(), pair(&[("TLS", "rc_verbs,tcp"), ("ATOMIC_MODE", "device")]));
        let (region, key) = region(&pair, 16);
        adapter.set_faults(Faults { hold_completions: true, ..Faults::default() });
        let add = pair.endpoint.fetch_atomic(AtomicOperation::Add(1u64), &key, 0);
        adapter.set_faults(Faults {
            hold_completions: true,
            hold_sends: true,
            ..Faults::default()
        });
        pair.endpoint.put_blocking(&[2; 8], &key, 8, far_off()).unwrap();
        ucp::raw::break_lane(&pair.endpoint).unwrap();
        let error = pair.finish(add).unwrap_err().error;
        assert!(error.to_string().contains("may or may not have been applied"), "{error}");
        transfer(&pair, 1, 100);
        assert_eq!(contents(&region), [1u64.to_ne_bytes(), [2; 8]].concat());
    });
}

#[test]
fn with_no_path_left_only_an_endpoint_that_rides_out_outages_goes_on() {
    with_linked_transports(|| {
        let (adapters, watched) = (plug_in::<2>(), pair(&[]));
        let workers = [(); 2].map(|()| context(SETTINGS).unwrap().worker().unwrap());
        let options = drop_in::EndpointOptions { rides_out_outages: true, ..Default::default() };
        let patient = drop_in::connect(&workers[0], workers[1].address(), options).unwrap();
        patient.report().unwrap();
        adapters.iter().for_each(|adapter| adapter.set_link(false));
        let send = patient.tag_send_sync(pattern(1, MIB), 1);
        let error = watched.finish(watched.endpoint.tag_send_sync(b"lost", 1)).unwrap_err().error;
        assert!(error.to_string().contains("the link went down"), "{error}");

        idle(&workers.each_ref());
        adapters[1].set_link(true);
        let receive = workers[1].tag_receive(vec![0; MIB], 1);
        assert_pattern(&finish(&workers.each_ref(), receive).unwrap().buffer, 1);
        finish(&workers.each_ref(), send).unwrap();
    });
}

#[test]
fn in_c_the_adapter_does_atomics_if_every_peer_goes_through_it() {
    with_linked_transports(|| {
        let [adapter] = plug_in();
        for (transports, expected) in [("rc_verbs", 1), ("rc_verbs,tcp", 0)] {
            let config = config(&[SETTINGS, &[("TLS", transports)]].concat());
            let context = Context::builder().config(config).drop_in().build().unwrap();
            let [a, b] = [(); 2].map(|()| context.worker().unwrap());
            let (endpoint, region) =
                (a.connect(b.address()).unwrap(), context.allocate(8, Access::all()).unwrap());
            let (key, before) =
                (endpoint.unpack_key(region.packed_key()).unwrap(), adapter.counters().atomics);
            finish(&[&a, &b], endpoint.fetch_atomic(AtomicOperation::Add(5u64), &key, 0)).unwrap();
            assert_eq!(
                (adapter.counters().atomics - before, contents(&region)),
                (expected, 5u64.to_ne_bytes().into())
            );
        }
    });
}

#[test]
fn an_adapter_that_cannot_be_used_is_named_with_the_reason() {
    with_linked_transports(|| {
        Adapter::plug_in(Model::efa());
        let context = context(&[("TLS", "ib,tcp"), ("NET_DEVICES", "sim0:1,lo")]).unwrap();
        let reasons: Vec<_> =
            context.rejections().iter().filter(|it| it.reason.contains("as EFA does")).collect();
        assert_eq!((reasons.len(), context.resources().len()), (2, 1));
    });
}
