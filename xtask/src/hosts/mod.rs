//! Hosts, which are network namespaces joined by veth pairs. Here the handshake goes over TCP,
//! and the right address has to be found among several.

mod fabric;
mod network;
mod plans;

use anyhow::{Context, Result, ensure};

use self::network::{CLIENT, Hosts, SERVER};
use crate::process::build_tools;

type Scenario = fn(&Hosts) -> Result<()>;

pub(crate) fn test() -> Result<()> {
    let (tools, examples) = (build_tools()?, crate::examples::build()?);
    fabric::test(&tools)?;
    let scenarios: [(&str, Scenario); 13] = [
        ("the shared link is found with no settings", finds_the_shared_link),
        ("IPv6 alone is enough", works_over_ipv6),
        ("so is a link-local address, or ::1", works_with_lesser_addresses),
        ("loopback alone is refused with the reason", explains_no_route),
        ("a cut link fails the endpoint", notices_a_cut_link),
        ("large messages are striped over two rails", stripes_over_two_rails),
        ("a slow rail takes a small share", spares_a_slow_rail),
        ("UCX_MAX_RNDV_RAILS=1 keeps to one", keeps_to_one_rail),
        ("a client uses only the address that it dials", dials_one_address),
        ("a plan runs on both hosts", plans::runs_on_both_hosts),
        ("a cut link ends a plan, which keeps its results", plans::notices_a_cut_link),
        ("mpirun launches a plan", plans::runs_under_mpirun),
        ("and a fabric check, with no flag for the leader", fabric::runs_under_mpirun),
    ];
    for (name, scenario) in scenarios {
        scenario(&Hosts::new(&tools, &examples)?).context(name)?;
        println!("ok: {name}");
    }
    Ok(())
}

/// Each host also has a bridge with the same address as the other's.
fn finds_the_shared_link(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("10.77.0.", "/24")?;
    for host in [SERVER, CLIENT] {
        hosts.ip(host, "link add docker0 up type bridge")?;
        hosts.ip(host, "link add stub up master docker0 type veth peer name stub-end")?;
        hosts.ip(host, "link set stub-end up")?;
        hosts.ip(host, "address add 172.17.0.1/16 dev docker0")?;
    }
    for test in ["tag_lat -n 1000", "tag_bw -s 4M -n 20", "put_lat -n 1000", "ucp_get -s 1M -n 20"]
    {
        let (server, client) = hosts.benchmark(&format!("10.77.0.1 -t {test} -V"), &[])?;
        client.expect(true, &["tcp", "link0", "Final:"])?;
        server.expect(true, &[])?;
    }
    Ok(())
}

fn works_over_ipv6(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("fd77::", "/64 nodad")?;
    let (server, client) = hosts.benchmark("fd77::1 -t ucp_am_lat -n 1000 -V", &[])?;
    client.expect(true, &["link0", "Final:"])?;
    server.expect(true, &[])
}

fn works_with_lesser_addresses(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("fe80::", "/64 nodad")?;
    let (server, client) = hosts.benchmark("fe80::1%link0 -t tag_lat -n 1000 -V", &[])?;
    client.expect(true, &["link0", "Final:"])?;
    server.expect(true, &[])?;

    hosts.ip(SERVER, "address delete 127.0.0.1/8 dev lo")?;
    let settings = [("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")];
    let mut server = hosts.start(SERVER, &hosts.perftest, "--listen", &settings)?;
    server.await_phrase("Waiting")?;
    let client = hosts.start(SERVER, &hosts.perftest, "::1 -t tag_lat -n 1000 -V", &settings)?;
    client.expect(true, &["Device:       lo ", "Final:"])?;
    server.expect(true, &[])
}

fn explains_no_route(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("10.77.0.", "/24")?;
    let (server, client) = hosts.benchmark("10.77.0.1 -t tag_lat", &[("UCX_NET_DEVICES", "lo")])?;
    client.expect(false, &["tcp/lo: the peer is on another host"])?;
    server.expect(false, &[])
}

fn notices_a_cut_link(hosts: &Hosts) -> Result<()> {
    hosts.add_addresses("10.77.0.", "/24")?;
    let (server, mut client) =
        hosts.benchmark("10.77.0.1 -t tag_lat -n 0", &[("UCX_KEEPALIVE_INTERVAL", "5s")])?;
    client.await_phrase("[thread 0]")?;
    hosts.ip(SERVER, "link set link0 down")?;
    client.expect(false, &["lost the connection"])?;
    server.expect(false, &["lost the connection"])
}

fn stripes_over_two_rails(hosts: &Hosts) -> Result<()> {
    hosts.add_rails(["400mbit", "400mbit"])?;
    let share = second_rails_share(hosts, &[])?;
    ensure!((0.35..0.65).contains(&share), "the second rail carried {share} of the data");
    Ok(())
}

/// Both rails report the same speed, so only their measured rates tell them apart.
fn spares_a_slow_rail(hosts: &Hosts) -> Result<()> {
    hosts.add_rails(["400mbit", "40mbit"])?;
    let share = second_rails_share(hosts, &[("UCX_TCP_SNDBUF", "128K")])?;
    ensure!((0.01..0.35).contains(&share), "the slow rail carried {share} of the data");
    Ok(())
}

fn keeps_to_one_rail(hosts: &Hosts) -> Result<()> {
    hosts.add_rails(["400mbit", "400mbit"])?;
    let share = second_rails_share(hosts, &[("UCX_MAX_RNDV_RAILS", "1")])?;
    ensure!(!(0.01..0.99).contains(&share), "the second rail carried {share} of the data");
    Ok(())
}

/// Sends large messages, whose contents are checked.
fn second_rails_share(hosts: &Hosts, settings: &[(&str, &str)]) -> Result<f64> {
    let (server, client) = hosts.benchmark("10.77.0.1 -t tag_bw -s 8M -n 6 -w 0 -V", settings)?;
    client.expect(true, &["Final:"])?;
    server.expect(true, &[])?;
    let [first, second] = [hosts.sent_by_client("link0")?, hosts.sent_by_client("link1")?];
    Ok(second as f64 / (first + second) as f64)
}

fn dials_one_address(hosts: &Hosts) -> Result<()> {
    hosts.add_rails(["400mbit", "400mbit"])?;
    let greeter = hosts.examples.join("hello_world");
    let mut server = hosts.start(SERVER, &greeter, "listen 0.0.0.0:13337", &[])?;
    server.await_phrase("listening")?;
    let client = hosts.start(CLIENT, &greeter, "dial 10.77.1.1:13337", &[])?;
    client.expect(true, &["over tcp/link1"])?;
    server.expect(true, &["hello, server"])?;
    // The ARP table shows which addresses the client has tried to reach.
    let neighbours = std::fs::read_to_string(hosts.network_file(CLIENT, "arp"))?;
    ensure!(neighbours.contains("10.77.1.1") && !neighbours.contains("10.77.0.1"), "{neighbours}");
    Ok(())
}
