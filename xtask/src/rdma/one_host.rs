//! The scenarios on one host, whose device sends to itself.

use anyhow::{Result, ensure};

use super::bench::{BOTH, Bench, Scenario, count_of};

pub(super) const SCENARIOS: &[Scenario] = &[
    Scenario { name: "ucx-info lists the device", transports: BOTH, run: is_listed },
    Scenario { name: "the conformance suite", transports: BOTH, run: conforms },
    Scenario { name: "every benchmark", transports: BOTH, run: carries_every_benchmark },
    Scenario { name: "a message of 16 MiB", transports: BOTH, run: carries_a_long_message },
    Scenario { name: "a killed peer", transports: BOTH, run: notices_a_killed_peer },
];

fn is_listed(bench: &Bench<'_>) -> Result<()> {
    let lines = [format!("Transport: {}", bench.transport), format!("Device: {}", bench.device)];
    let info = bench.run(&bench.only_ours(), &bench.tool("ucx-info"), "-d")?;
    info.expect(true, &[&lines[0], &lines[1]]).map(drop)
}

fn conforms(bench: &Bench<'_>) -> Result<()> {
    let source = format!("transports/{}/tests/conformance.rs", bench.transport);
    let suite = bench.programs.tests_in(&source)?[0];
    let run = |device: &str, filter: &str| {
        bench.run(&format!("TEST_DEVICE={device}"), suite, &format!("{filter} --skip simulated"))
    };
    // It must not quietly run on a simulated adapter.
    run("absent:1", "capabilities")?.expect(false, &["has no device"])?;
    let output = run(bench.device, "")?.expect(true, &[])?;
    ensure!(count_of("passed", &output)? > 0, "no test ran");
    Ok(())
}

fn carries_every_benchmark(bench: &Bench<'_>) -> Result<()> {
    let help = bench.run("", &bench.tool("ucx-perftest"), "-h")?.expect(true, &["\nTests:\n"])?;
    let list = help.lines().skip_while(|&line| line != "Tests:").skip(1);
    let tests: Vec<_> = list.map_while(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    ensure!(tests.contains(&"tag_lat"), "the list of tests is not understood:\n{help}");
    for test in tests {
        bench.verify(&bench.only_ours(), &format!("-t {test} -n 100"))?;
    }
    // Sizes that take several packets, or another protocol.
    for test in ["tag_lat -s 5000", "tag_bw -s 100K", "ucp_put_bw -s 100K", "ucp_get -s 100K"] {
        bench.verify(&bench.only_ours(), &format!("-t {test} -n 10"))?;
    }
    Ok(())
}

fn carries_a_long_message(bench: &Bench<'_>) -> Result<()> {
    bench.verify(&bench.only_ours(), "-t tag_bw -s 16M -n 1 -O 1").map(drop)
}

fn notices_a_killed_peer(bench: &Bench<'_>) -> Result<()> {
    let (server, client) = bench.endless(&bench.only_ours())?;
    server.signal("KILL")?;
    client.expect(false, &["lost the connection"]).map(drop)
}
