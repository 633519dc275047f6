//! The scenarios between two guests, whose link can lose packets or be cut.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::bench::{BOTH, Bench, RC, ROW, Scenario, UD, count_of, with_lockable};
use super::machine::{Job, Machine};

pub(super) const SCENARIOS: &[Scenario] = &[
    Scenario { name: "chosen with no settings", transports: RC, run: is_chosen },
    Scenario { name: "chosen for many endpoints", transports: UD, run: is_chosen_for_a_crowd },
    Scenario { name: "gives way to tcp, and says why", transports: RC, run: gives_way },
    Scenario { name: "a peer with only tcp draws a warning", transports: RC, run: warns_of_tcp },
    Scenario { name: "5% loss with reordering", transports: UD, run: survives_loss },
    Scenario { name: "a connection keeps no socket", transports: BOTH, run: keeps_no_socket },
    Scenario { name: "a stopped peer", transports: BOTH, run: waits_for_a_stopped_peer },
    Scenario { name: "RoCE alone is cut", transports: BOTH, run: notices_a_broken_path },
    Scenario { name: "RoCE alone is cut, with a time-out", transports: UD, run: times_out },
    Scenario { name: "a path that drops long packets", transports: UD, run: notices_a_small_mtu },
    Scenario { name: "a failed completion", transports: UD, run: explains_a_failed_send },
    Scenario { name: "a lost address", transports: UD, run: names_a_lost_address },
    Scenario { name: "IP alone is cut", transports: BOTH, run: survives_an_ip_outage },
    Scenario { name: "a cut link", transports: BOTH, run: notices_a_cut_link },
    Scenario { name: "fail-over between two ports", transports: BOTH, run: fails_over },
    Scenario { name: "ucx-info --check-rdma", transports: RC, run: passes_the_check },
];

/// The shortest keepalive allowed, so that a scenario does not wait long for a silent host
/// to be reported.
const KEEPALIVE: &str = "UCX_KEEPALIVE_INTERVAL=5s";

/// A `u32` filter for RoCE v2, which is UDP to this port.
const ROCE: &str = "match ip protocol 17 0xff match ip dport 4791 0xffff";

fn is_chosen(bench: &Bench<'_>) -> Result<()> {
    let mut tests = ["tag_lat -n 100", "ucp_put_bw -s 100K -n 10"].into_iter();
    tests.try_for_each(|test| bench.verify("", &format!("-t {test}")).map(drop))
}

fn is_chosen_for_a_crowd(bench: &Bench<'_>) -> Result<()> {
    bench.verify("UCX_NUM_EPS=100000", "-t tag_lat -n 100").map(drop)
}

fn gives_way(bench: &Bench<'_>) -> Result<()> {
    let settings = with_lockable(64 << 10);
    let (server, client) = bench.benchmark(&settings, "-t tag_lat -V -w 0 -n 100")?;
    client.expect(true, &["tcp", "eth0", "Final:"])?;
    server.expect(true, &[])?;
    let reason = format!("{}/{}: ", bench.transport, bench.device);
    let info = bench.run(&settings, &bench.tool("ucx-info"), "-e -u t")?;
    info.expect(true, &[&reason, "ulimit -l"]).map(drop)
}

fn warns_of_tcp(bench: &Bench<'_>) -> Result<()> {
    let (server, client) =
        bench.benchmark_with(["UCX_TLS=tcp", "UCX_LOG_LEVEL=warn"], "-t tag_lat -w 0 -n 100")?;
    client.expect(true, &["does not use RDMA", "the peer has only tcp", "Final:"])?;
    server.expect(true, &[]).map(drop)
}

fn survives_loss(bench: &Bench<'_>) -> Result<()> {
    let settings = format!("{} UCX_LOG_LEVEL=info", bench.only_ours());
    let _netem = Netem::on(bench, ROCE, "loss 5% duplicate 1% delay 5ms reorder 25%")?;
    let output = bench.verify(&settings, "-t tag_bw -s 100K -n 100")?;
    // A slow guest retransmits a little even without loss, so a count above zero proves nothing.
    let (sent, again) = (count_of("messages sent", &output)?, count_of("retransmitted", &output)?);
    ensure!(sent > 2000 && again > sent / 30, "too few retransmissions for such loss:\n{output}");
    for test in ["tag_lat -n 200", "ucp_put_bw -s 10K -n 100", "ucp_get -s 10K -n 50"] {
        bench.verify(&settings, &format!("-t {test}"))?;
    }
    Ok(())
}

/// The one socket that stays is the benchmark's own.
fn keeps_no_socket(bench: &Bench<'_>) -> Result<()> {
    let _running = bench.endless(&bench.only_ours())?;
    let wait = "for _ in $(seq 100); do [ $(grep -c ' 01 ' /proc/net/tcp) -le 1 ] && exit; sleep 0.1; done; \
                cat /proc/net/tcp; false";
    bench.machines.iter().try_for_each(|machine| machine.shell(wait).map(drop))
}

fn waits_for_a_stopped_peer(bench: &Bench<'_>) -> Result<()> {
    let (server, mut client) = bench.endless(&format!("{} {KEEPALIVE}", bench.only_ours()))?;
    server.signal("STOP")?;
    // Wait longer than every time-out on the path, and than UD waits before it warns.
    thread::sleep(Duration::from_secs(25));
    client.skip_output()?;
    server.signal("CONT")?;
    await_iterations(&mut client)
}

/// Waits until a benchmark's count of iterations has grown.
fn await_iterations(client: &mut Job<'_>) -> Result<()> {
    let mut iterations = || -> Result<u64> {
        let row = client.await_phrase(ROW)?;
        Ok(row[ROW.len()..].split_whitespace().next().unwrap_or_default().parse()?)
    };
    let first = iterations()?;
    while iterations()? == first {}
    Ok(())
}

/// The benchmark's own connection is spared, and the workers' ports are not.
fn survives_an_ip_outage(bench: &Bench<'_>) -> Result<()> {
    let settings = format!("{} {KEEPALIVE} UCX_TCP_PORT_RANGE=7000-7007", bench.only_ours());
    let (_server, mut client) = bench.endless(&settings)?;
    let _netem =
        Netem::on(bench, "match ip protocol 6 0xff match ip dport 7000 0xfff8", "loss 100%")?;
    thread::sleep(Duration::from_secs(8));
    let statistics = |machine: &Machine| machine.shell("tc -s qdisc show dev eth0");
    let has_dropped =
        |text: String| text.contains("netem") && text.matches("dropped 0,").count() < 2;
    ensure!(bench.machines.iter().flat_map(statistics).any(has_dropped), "no ping was dropped");
    client.skip_output()?;
    await_iterations(&mut client)
}

fn fails_over(bench: &Bench<'_>) -> Result<()> {
    bench.add_second_port()?;
    let transport = bench.transport;
    let settings =
        format!("UCX_TLS={transport} {KEEPALIVE} UCX_RC_VERBS_TIMEOUT=500ms UCX_LOG_LEVEL=info");
    let (_server, mut client) =
        bench.benchmark(&settings, "-t tag_lat -s 200K -V -w 0 -n 0 -E sleep")?;
    await_iterations(&mut client)?;
    let netem = Netem::on(bench, ROCE, "loss 100%")?;
    client.await_phrase(&format!("going on over {transport}/rxe1:1"))?;
    await_iterations(&mut client)?;
    drop(netem);
    client.await_phrase(&format!("goes on over {transport}/rxe0:1 and {transport}/rxe1:1"))?;
    await_iterations(&mut client)
}

fn passes_the_check(bench: &Bench<'_>) -> Result<()> {
    bench.add_second_port()?;
    let settings = format!("{KEEPALIVE} UCX_NET_DEVICES=all");
    bench
        .run(&settings, &bench.tool("ucx-info"), "--check-rdma /tmp/report")?
        .expect(true, &["Every check passed"])?;
    let report = bench.machines[1].shell("cat /tmp/report")?;
    ensure!(
        report.matches(": passed").count() == 16 && report.contains("Device: rxe1:1"),
        "{report}"
    );
    Ok(())
}

fn times_out(bench: &Bench<'_>) -> Result<()> {
    let settings = format!("{} UCX_UD_VERBS_TIMEOUT=5s", bench.only_ours());
    let (server, client) = bench.endless(&settings)?;
    let _netem = Netem::on(bench, ROCE, "loss 100%")?;
    expect_reason([client, server], "silent for UCX_UD_VERBS_TIMEOUT=5s")
}

fn notices_a_broken_path(bench: &Bench<'_>) -> Result<()> {
    let (server, client) = bench.endless(&format!("{} {KEEPALIVE}", bench.only_ours()))?;
    let _netem = Netem::on(bench, ROCE, "loss 100%")?;
    let is_datagram = bench.transport == UD[0];
    let reason = if is_datagram { "the path is broken" } else { "IBV_WC_RETRY_EXC_ERR" };
    expect_reason([client, server], reason)
}

/// Checks that a side reports `reason`. The side that fails first makes the other fail too.
fn expect_reason([client, server]: [Job<'_>; 2], reason: &str) -> Result<()> {
    let outputs = client.expect(false, &[])? + &server.expect(false, &[])?;
    ensure!(outputs.contains(reason), "no '{reason}' in:\n{outputs}");
    Ok(())
}

fn notices_a_small_mtu(bench: &Bench<'_>) -> Result<()> {
    let long_packets = format!("{ROCE} match u16 0x1000 0xf000 at 2");
    let _netem = Netem::on(bench, &long_packets, "loss 100%")?;
    let (server, client) = bench.benchmark(&bench.only_ours(), "-t tag_lat -s 8K")?;
    client.expect(false, &["gets none of our messages", "UCX_IB_PATH_MTU"])?;
    server.expect(false, &[]).map(drop)
}

/// Soft-RoCE fails a send that an IPsec policy refuses to route. Protocol 17 is UDP.
fn explains_a_failed_send(bench: &Bench<'_>) -> Result<()> {
    let (server, client) =
        bench.endless(&format!("{} {KEEPALIVE} UCX_LOG_LEVEL=info", bench.only_ours()))?;
    bench.machines[1].shell("ip xfrm policy add src 10.77.0.2 proto 17 dir out action block")?;
    let end = client.expect(false, &["restarted after a fault", "rxe0:1, queue pair", "IBV_WC_"]);
    bench.machines[1].shell("ip xfrm policy flush")?;
    end.and_then(|_| server.expect(false, &[])).map(drop)
}

/// A RoCE port loses its GID with the address of its interface.
fn names_a_lost_address(bench: &Bench<'_>) -> Result<()> {
    let (server, client) =
        bench.endless(&format!("{} {KEEPALIVE} UCX_LOG_LEVEL=info", bench.only_ours()))?;
    let address =
        |verb| bench.machines[1].shell(&format!("ip address {verb} 10.77.0.2/24 dev eth0"));
    address("delete")?;
    let end = client.expect(false, &["rxe0:1: the port has lost its GID", "lost the connection"]);
    address("add")?;
    end.and_then(|_| server.expect(false, &[])).map(drop)
}

fn notices_a_cut_link(bench: &Bench<'_>) -> Result<()> {
    let (server, client) = bench.endless(&format!("{} {KEEPALIVE}", bench.only_ours()))?;
    // The interface must hold no packet when it goes down. Soft-RoCE in Linux 6.1 crashes if a
    // packet is freed after its queue pair, and virtio frees such packets when it comes up.
    let _netem = Netem::on(bench, "match u32 0 0", "loss 100%")?;
    bench.machines[0].shell("ip link set eth0 down")?;
    let ends = [client, server].map(|job| job.expect(false, &["lost the connection"]));
    bench.machines[0].shell("ip link set eth0 up")?;
    ends.into_iter().try_for_each(|end| end.map(drop))
}

/// Network faults that affect some packets in both directions, until this is dropped.
struct Netem<'a>(&'a Bench<'a>);

impl<'a> Netem<'a> {
    fn on(bench: &'a Bench<'a>, packets: &str, faults: &str) -> Result<Self> {
        let netem = Self(bench);
        for machine in bench.machines {
            machine.shell(&format!(
                "tc qdisc add dev eth0 root handle 1: prio bands 4; \
                 tc qdisc add dev eth0 parent 1:4 netem {faults}; \
                 tc filter add dev eth0 parent 1: protocol ip u32 {packets} flowid 1:4"
            ))?;
        }
        Ok(netem)
    }
}

impl Drop for Netem<'_> {
    fn drop(&mut self) {
        for machine in self.0.machines {
            // If this fails, so does the next scenario.
            let _ = machine.shell("tc qdisc delete dev eth0 root");
        }
    }
}
