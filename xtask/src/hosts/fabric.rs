//! `ucx-perftest --fabric` on hosts behind switches, with faults that it has to name.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::network::{Hosts, SERVER};
use crate::process::Running;

const COUNT: usize = 4;
/// The host that has the switches.
const SWITCH: usize = COUNT;

/// These hosts share their processors with each other and with whatever else runs, so their
/// bandwidths differ more than those of real hosts. A throttled link has a few hundredths.
const FLAGS: &str = "--fabric --slow-below 30 --pair-timeout 2s --duration 40ms";

/// A running check, with the leader first.
struct Check {
    ranks: Vec<Running>,
    folder: tempfile::TempDir,
}

pub(super) fn test(tools: &Path) -> Result<()> {
    type Scenario = fn(&Hosts) -> Result<()>;
    let scenarios: [(&str, usize, Scenario); 5] = [
        ("a fabric check accuses nobody on a healthy fabric", 2, accuses_nobody),
        ("it names a cut link, and a host that is killed", 1, names_a_cut_link_and_a_dead_host),
        ("a throttled link, and a device without a link", 2, names_a_slow_link_and_a_dead_port),
        ("a throttled device", 1, names_a_slow_device),
        ("and a pair that falls back on link-local IPv6", 1, names_another_path),
    ];
    for (name, rails, scenario) in scenarios {
        scenario(&Hosts::switched(tools, COUNT, rails)?).context(name)?;
        println!("ok: {name}");
    }
    Ok(())
}

/// The fifth rank is a second one on the first host, and so has nothing to do.
fn accuses_nobody(hosts: &Hosts) -> Result<()> {
    let phrases = ["tcp/eth1: round 1 of 3", "Nothing is dead or slow among 4 hosts."];
    let result = Check::start(hosts, COUNT + 1)?.expect(&phrases, json!([]))?;
    ensure!(measured(&result) == json!([6, 6]), "{result}");
    Ok(())
}

/// The cut link is in the first round, and holds the check up for seconds after the kill.
fn names_a_cut_link_and_a_dead_host(hosts: &Hosts) -> Result<()> {
    for host in [1, 2] {
        hosts.ip(SWITCH, &format!("link set port0-{host} type bridge_slave isolated on"))?;
    }
    let mut check = Check::start(hosts, COUNT)?;
    check.ranks[0].await_phrase("round 1 of 3")?;
    drop(check.ranks.remove(3));
    let phrases = ["Host node3 is dead", "The link between node1 and node2 on tcp/eth0 is dead"];
    let findings = json!([["host", "dead", [3], null], ["link", "dead", [1, 2], "tcp/eth0"]]);
    let result = check.expect(&phrases, findings)?;
    let from_leader = &result["rails"][0]["bytes_per_second"][0];
    ensure!([1, 2].iter().all(|&to| from_leader[to].as_f64() > Some(0.0)), "{result}");
    Ok(())
}

fn names_a_slow_link_and_a_dead_port(hosts: &Hosts) -> Result<()> {
    hosts.tc(1, "qdisc add dev eth0 root handle 1: htb")?;
    hosts.tc(1, "class add dev eth0 parent 1: classid 1:1 htb rate 40mbit")?;
    hosts.tc(1, "filter add dev eth0 parent 1: u32 match ip dst 10.78.0.4 flowid 1:1")?;
    hosts.ip(SWITCH, "link set port1-2 down")?;
    hosts.await_links(2, "eth1:.*state UP")?;
    let phrases = [
        "Device eth1 of node2 is dead: its link is down",
        "The link between node1 and node3 on tcp/eth0 is slow",
        "MiB/s from node1 to node3",
    ];
    let findings =
        json!([["device", "dead", [2], "tcp/eth1"], ["link", "slow", [1, 3], "tcp/eth0"]]);
    let result = Check::start(hosts, COUNT)?.expect(&phrases, findings)?;
    ensure!(measured(&result) == json!([6, 3]), "{result}");
    Ok(())
}

fn names_a_slow_device(hosts: &Hosts) -> Result<()> {
    hosts.tc(2, "qdisc add dev eth0 root tbf rate 40mbit burst 128k limit 8m")?;
    let phrases = ["Device eth0 of node2 is slow, in 3 pairs"];
    Check::start(hosts, COUNT)?.expect(&phrases, json!([["device", "slow", [2], "tcp/eth0"]]))?;
    Ok(())
}

fn names_another_path(hosts: &Hosts) -> Result<()> {
    hosts.ip(1, "route add unreachable 10.78.0.4")?;
    let phrases = ["node1 and node3 on tcp/eth0 took another path: link-local IPv6, and not IPv4"];
    let findings = json!([["link", "other_path", [1, 3], "tcp/eth0"]]);
    let result = Check::start(hosts, COUNT)?.expect(&phrases, findings)?;
    ensure!(measured(&result) == json!([6]), "{result}");
    Ok(())
}

pub(super) fn runs_under_mpirun(hosts: &Hosts) -> Result<()> {
    let (mpirun, home) =
        (crate::clients::open_mpi_tree()?.join("bin/mpirun"), tempfile::tempdir()?);
    let perftest = hosts.perftest.display();
    let line =
        format!("--allow-run-as-root --oversubscribe --bind-to none -n 3 {perftest} {FLAGS}");
    let settings = [("HOME", &*home.path().to_string_lossy()), ("UCX_NET_DEVICES", "lo")];
    let job = hosts.start(SERVER, &mpirun, &line, &settings)?;
    job.expect(true, &["tcp/lo: 3 of 3 pairs measured, 0 bad"])
}

impl Check {
    fn start(hosts: &Hosts, processes: usize) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let report = folder.path().join("report.json");
        let flags = format!("{FLAGS} --leader 10.78.0.1:13337 --json {}", report.display());
        let start = |rank| {
            let flags = format!("{flags} --processes {processes} --rank {rank}");
            hosts.start(rank % COUNT, &hosts.perftest, &flags, &[])
        };
        Ok(Self { ranks: (0..processes).map(start).collect::<Result<_>>()?, folder })
    }

    /// Checks the leader's words and status, and that it has these findings and no others.
    fn expect(mut self, phrases: &[&str], expected: Value) -> Result<Value> {
        let output = self.ranks.remove(0).output(expected == json!([]), phrases)?;
        self.ranks.into_iter().try_for_each(|rank| rank.expect(true, &[]))?;
        let mut report: Value =
            serde_json::from_slice(&fs::read(self.folder.path().join("report.json"))?)?;
        let result = report["results"][0].take();
        let brief = |it: &Value| json!([it["part"], it["fault"], it["hosts"], it["rail"]]);
        let findings: Value =
            result["findings"].as_array().into_iter().flatten().map(brief).collect();
        ensure!(findings == expected, "{findings} is not {expected}:\n{output}");
        Ok(result)
    }
}

/// The number of measured pairs on each rail.
fn measured(result: &Value) -> Value {
    result["rails"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| it["measured_pairs"].clone())
        .collect()
}
