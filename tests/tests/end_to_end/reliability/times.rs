//! How soon a death or a cut is reported, and that a slow peer is not taken for dead.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ucx_tests::*;

const SECOND: Duration = Duration::from_secs(1);
const SHORT: &str = "KEEPALIVE_INTERVAL=10s";

fn agents(role: &Role, hosts: &[Host; 2], settings: &str) -> [Agent; 2] {
    hosts.each_ref().map(|host| Agent::start(role, &host.wrapper(), settings))
}

/// Each is to fail within `limit` of the fault, and one of them with `reason`.
#[track_caller]
fn expect_failures(agents: &mut [Agent], fault: impl FnOnce(), limit: Duration, reason: &str) {
    fault();
    let start = Instant::now();
    let errors: Vec<_> = agents.iter_mut().map(Agent::answer).collect();
    let time = start.elapsed();
    println!("after {time:.3?}: {errors:?}");
    assert!(errors.iter().all(|error| error.starts_with("lost the connection")), "{errors:?}");
    assert!(errors.iter().any(|error| error.contains(reason)), "{errors:?}");
    assert!(time < limit, "it took {time:?}");
}

#[test]
#[ignore = "needs root"]
fn a_killed_peer_is_reported_within_a_second() {
    let (role, host) = (Agent::role(), Host::new());
    for settings in ["TLS=posix", "TLS=sm RNDV_SCHEME=get_zcopy", "TLS=tcp"] {
        for (ours, theirs) in [("watch", "watch"), ("flood", "drain"), ("drain", "flood")] {
            let [mut a, mut b] = [0, 1].map(|_| Agent::start(&role, &host.wrapper(), settings));
            a.join(&mut b);
            a.tell(ours);
            b.tell(theirs);
            sleep(SECOND / 10);
            expect_failures(&mut [a], || b.child.kill(), SECOND, "");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn an_idle_cut_link_is_reported_within_the_default_time() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = agents(&role, &hosts, "");
    a.join(&mut b);
    a.tell("watch");
    b.tell("watch");
    let cut = || hosts.iter().for_each(|host| host.drop_incoming("iifname link0"));
    expect_failures(&mut [a, b], cut, 20 * SECOND, "silent for UCX_KEEPALIVE_INTERVAL");
}

#[test]
#[ignore = "needs root"]
fn a_link_that_is_cut_one_way_under_load_is_reported() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = agents(&role, &hosts, SHORT);
    a.join(&mut b);
    a.tell("flood");
    b.tell("drain");
    let cut = || hosts[0].drop_incoming("iifname link0");
    expect_failures(&mut [a, b], cut, 10 * SECOND, "silent for UCX_KEEPALIVE_INTERVAL");
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_drops_its_packets_is_reported_without_fail_over() {
    lose_the_second_rail(|host, link| host.drop_incoming(&format!("iifname {link}")));
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_loses_its_route_is_reported_without_fail_over() {
    lose_the_second_rail(|host, link| _ = host.run(&format!("ip link set {link} down")));
}

/// Cuts the rail that does not carry the headers. The receiver's own kernel would notice
/// too, so only the sender has a keepalive time.
fn lose_the_second_rail(cut: fn(&Host, &str)) {
    let (role, hosts) = (Agent::role(), Host::pair(2));
    let mut a = Agent::start(&role, &hosts[0].wrapper(), "FAILOVER=n");
    let mut b = Agent::start(&role, &hosts[1].wrapper(), "KEEPALIVE_INTERVAL=inf");
    assert_eq!(a.join(&mut b), "tcp/link0 tcp/link1");

    a.tell("flood");
    b.tell("drain");
    let cut = || hosts.iter().for_each(|host| cut(host, "link1"));
    expect_failures(&mut [a, b], cut, 20 * SECOND, "its tcp lane was silent");
}

#[test]
#[ignore = "needs root"]
fn a_stream_goes_on_over_the_other_rail_while_its_link_is_down() {
    take_a_link_down_and_up("KEEPALIVE_INTERVAL=5s");
}

#[test]
#[ignore = "needs root"]
fn an_encrypted_stream_goes_on_too() {
    take_a_link_down_and_up("KEEPALIVE_INTERVAL=5s ENCRYPT=y");
}

fn take_a_link_down_and_up(settings: &str) {
    let (role, hosts) = (Agent::role(), Host::pair(2));
    let [mut a, mut b] = agents(&role, &hosts, settings);
    assert_eq!([a.ask("tolerate"), b.ask("tolerate")], ["", ""]);
    assert_eq!(a.join(&mut b), "tcp/link0 tcp/link1");
    fill_the_window(&mut a, &hosts[0]);
    hosts[1].run("ip link set link0 down");
    assert_eq!(
        [b.ask("read 67108864"), a.answer(), a.ask("lanes")],
        ["intact", "intact", "tcp/link1"]
    );

    hosts[1].run("ip link set link0 up");
    progress_until(&[], || {
        a.converse(&mut b);
        a.ask("lanes") == "tcp/link0 tcp/link1"
    });
    a.converse(&mut b);
}

#[test]
#[ignore = "needs root"]
fn completed_sends_pass_a_cut_link_with_no_progress_by_their_sender() {
    let (role, hosts) = (Agent::role(), Host::pair(2));
    let [mut a, mut b] = agents(&role, &hosts, "KEEPALIVE_INTERVAL=5s");
    a.join(&mut b);
    hosts[1].drop_incoming("iifname link0");
    assert_eq!([a.ask("complete 10"), b.ask("collect 10")], ["intact", "intact"]);
    a.converse(&mut b);
}

#[test]
#[ignore = "needs root"]
fn the_loss_of_every_rail_is_reported_in_time() {
    let (role, hosts) = (Agent::role(), Host::pair(2));
    let [mut a, mut b] = agents(&role, &hosts, "");
    a.join(&mut b);
    a.tell("flood");
    b.tell("drain");
    let cut = || hosts.iter().for_each(|host| host.drop_incoming("iifname != lo"));
    expect_failures(&mut [a, b], cut, 20 * SECOND, "silent for UCX_KEEPALIVE_INTERVAL");
}

#[test]
#[ignore = "needs root"]
fn a_lane_that_is_cut_behind_a_full_window_is_reported() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = agents(&role, &hosts, SHORT);
    a.join(&mut b);
    let [ours, theirs] = fill_the_window(&mut a, &hosts[0]);
    let cut = || hosts[0].drop_incoming(&format!("tcp dport {ours} tcp sport {theirs}"));
    expect_failures(&mut [a], cut, 10 * SECOND, "its tcp lane was silent");
}

/// By then our kernel's own probes of the window are too rare to show anything.
#[test]
#[ignore = "needs root"]
fn a_host_that_falls_silent_behind_a_window_that_has_long_been_full_is_reported() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = agents(&role, &hosts, SHORT);
    a.join(&mut b);
    a.tell("write 67108864");
    sleep(28 * SECOND);
    expect_failures(
        &mut [a],
        || hosts[0].drop_incoming("iifname link0"),
        10 * SECOND,
        "silent for",
    );
}

#[test]
#[ignore = "needs root"]
fn an_endpoint_that_takes_over_an_unwatched_connection_hears_of_a_cut() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = agents(&role, &hosts, SHORT);
    a.ask("tolerate");
    a.join(&mut b);
    b.tell("watch");
    sleep(SECOND);
    expect_failures(
        &mut [b],
        || hosts[0].drop_incoming("iifname link0"),
        10 * SECOND,
        "silent for",
    );
}

/// A close would wait behind the bytes that are under way, so it has to be a reset.
#[test]
#[ignore = "needs root"]
fn a_peer_that_can_still_hear_us_learns_that_we_have_given_up() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let mut a = Agent::start(&role, &hosts[0].wrapper(), SHORT);
    let mut b = Agent::start(&role, &hosts[1].wrapper(), "KEEPALIVE_INTERVAL=inf");
    a.join(&mut b);
    fill_the_window(&mut a, &hosts[0]);
    hosts[0].drop_incoming("iifname link0 meta l4proto tcp");
    b.tell("watch");
    expect_failures(&mut [a, b], || {}, 10 * SECOND, "silent for UCX_KEEPALIVE_INTERVAL");
}

/// Has `writer` write until its peer takes no more, and gives the two ports of that lane.
fn fill_the_window(writer: &mut Agent, host: &Host) -> [String; 2] {
    writer.tell("write 67108864");
    let mut ports = None;
    progress_until(&[], || {
        let sockets = host.run("ss -Htno state established");
        let stalled = sockets.lines().find(|line| line.contains("persist"));
        let port = |line: &str, field| {
            line.split_whitespace().nth(field).unwrap().rsplit(':').next().unwrap().to_owned()
        };
        ports = stalled.map(|line| [port(line, 2), port(line, 3)]);
        ports.is_some()
    });
    ports.unwrap()
}

/// Both with a full window, for five times the keepalive time.
#[test]
#[ignore = "needs root"]
fn a_peer_that_is_stopped_or_computes_is_not_taken_for_dead() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let mut pairs = [0, 1].map(|_| agents(&role, &hosts, "KEEPALIVE_INTERVAL=5s"));
    pairs.iter_mut().for_each(|[a, b]| drop(a.join(b)));
    pairs[0][1].child.stop();
    pairs.iter_mut().for_each(|[a, _]| a.tell("write 67108864"));
    sleep(25 * SECOND);
    pairs[0][1].child.resume();
    for [a, b] in &mut pairs {
        assert!(!a.child.line.has_message(), "the window never filled: {}", a.answer());
        assert_eq!([b.ask("read 67108864"), a.answer()], ["intact", "intact"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_short_outage_harms_nothing() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = agents(&role, &hosts, "");
    a.join(&mut b);
    hosts[1].drop_incoming("iifname link0");
    a.tell("write 67108864");
    b.tell("read 67108864");
    sleep(7 * SECOND);
    hosts[1].heal();
    assert_eq!([a.answer(), b.answer()], ["intact", "intact"]);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_drops_everything_costs_the_connect_time_out() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, b] = agents(&role, &hosts, "CONNECT_TIMEOUT=1s");
    hosts[1].drop_incoming("iifname link0");
    for error in [a.connect(&b.address), a.ask("dial 10.77.0.2:13337")] {
        assert!(error.ends_with("(UCX_CONNECT_TIMEOUT is 1s)"), "{error}");
    }
}

/// Longer than any time-out that the library has by default.
const LONG: Duration = Duration::from_secs(35);

#[test]
#[ignore = "needs root"]
fn a_connection_waits_for_a_stopped_peer_and_a_busy_server() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let near = [0, 1].map(|_| Agent::start(&role, &hosts[0].wrapper(), ""));
    let mut pairs = [near, agents(&role, &hosts, "")];
    for [a, b] in &mut pairs {
        b.child.stop();
        a.tell("connect");
        a.child.line.send(b.address.as_bytes());
    }
    let [mut client, mut server] = agents(&role, &hosts, "");
    server.ask("listen 10.77.0.2:13337");
    client.tell("dial 10.77.0.2:13337");
    sleep(LONG);

    assert_eq!([server.ask("accept"), client.answer()], ["tcp/link0", "tcp/link0"]);
    client.converse(&mut server);
    for [a, b] in &mut pairs {
        b.child.resume();
        assert_eq!(a.answer(), b.connect(&a.address));
        a.converse(b);
    }
}

#[test]
#[ignore = "needs root"]
fn a_close_waits_for_a_peer_that_computes() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let near = [0, 1].map(|_| Agent::start(&role, &hosts[0].wrapper(), ""));
    // Left to itself, the kernel may grow the buffer of the peer until that holds every message.
    let mut pairs = [near, agents(&role, &hosts, "TCP_RCVBUF=1M")];
    for [a, b] in &mut pairs {
        a.join(b);
        a.ask("post 5000");
        a.tell("close");
    }
    sleep(LONG);
    for [a, b] in &mut pairs {
        assert!(!a.child.line.has_message(), "the close did not wait: {}", a.answer());
        assert_eq!([b.ask("collect 5000"), a.answer()], ["intact", "intact"]);
    }
}

/// Without a flush, the sender's kernel must keep what the receiver's window has no room for.
#[test]
#[ignore = "needs root"]
fn a_receiver_that_starts_late_gets_what_a_dead_sender_completed() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let mut pairs = [0, 1].map(|_| agents(&role, &hosts, "TCP_SNDBUF=1M TCP_RCVBUF=32K"));
    for [a, b] in &mut pairs {
        a.join(b);
        assert_eq!(a.ask("complete 100"), "intact");
    }
    let [[flusher, first], [other, second]] = &mut pairs;
    flusher.tell("flush");
    other.child.kill();
    sleep(15 * SECOND);
    assert!(!flusher.child.line.has_message(), "the flush did not wait");
    assert_eq!(
        [first.ask("collect 100"), flusher.answer(), second.ask("collect 100")],
        ["intact"; 3]
    );
}

/// `OUTAGE_SECONDS=300` shows the whole of the promised time.
#[test]
#[ignore = "needs root"]
fn an_endpoint_without_error_handling_rides_out_an_outage() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let mut pairs = [0, 1].map(|_| agents(&role, &hosts, "KEEPALIVE_INTERVAL=5s"));
    for [a, b] in &mut pairs {
        assert_eq!([a.ask("tolerate"), b.ask("tolerate")], ["", ""]);
        a.join(b);
    }
    hosts.iter().for_each(|host| host.drop_incoming("iifname link0"));
    let [[sender, receiver], [idle, other]] = &mut pairs;
    sender.ask("post 1000");
    sender.tell("flush");
    receiver.tell("collect 1000");
    let outage = std::env::var("OUTAGE_SECONDS").map_or(22, |seconds| seconds.parse().unwrap());
    sleep(outage * SECOND);
    hosts.iter().for_each(Host::heal);

    // The kernel's next attempt may be two minutes away.
    (0..1500).take_while(|_| !sender.child.line.has_message()).for_each(|_| sleep(SECOND / 10));
    assert_eq!([sender.answer(), receiver.answer()], ["intact", "intact"]);
    idle.converse(other);
    idle.tell("watch");
    expect_failures(std::slice::from_mut(idle), || other.child.kill(), SECOND, "");
}

#[test]
#[ignore = "needs root"]
fn heavy_packet_loss_fails_no_endpoint() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let mut pairs = [(); 6].map(|()| agents(&role, &hosts, ""));
    pairs.iter_mut().for_each(|[a, b]| drop(a.join(b)));
    hosts.iter().for_each(|host| {
        host.drop_incoming("iifname link0 meta l4proto tcp numgen random mod 100 < 30")
    });
    let (busy, idle) = pairs.split_at_mut(3);
    for [a, b] in &mut *busy {
        a.ask("post 20000");
        a.tell("flush");
        b.tell("collect 20000");
    }
    sleep(LONG);
    hosts.iter().for_each(Host::heal);
    for [a, b] in busy {
        (0..1500).take_while(|_| !a.child.line.has_message()).for_each(|_| sleep(SECOND / 10));
        assert_eq!([a.answer(), b.answer()], ["intact", "intact"]);
    }
    idle.iter_mut().for_each(|[a, b]| a.converse(b));
}
