//! The scenarios on one host, whose device sends to itself.

use anyhow::{Result, ensure};

use super::bench::{BOTH, Bench, Scenario, count_of};

pub(super) const SCENARIOS: &[Scenario] = &[
    Scenario { name: "ucx-info lists the device", transports: BOTH, run: is_listed },
    Scenario { name: "the conformance suite", transports: BOTH, run: conforms },
    Scenario { name: "the tests of ucp", transports: BOTH, run: passes_the_protocol_tests },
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
    // It must not quietly run on a simulated adapter.
    let suite = bench.programs.tests_in(&source)?[0];
    bench
        .run("TEST_DEVICE=absent:1", suite, "--skip simulated sane")?
        .expect(false, &["absent:1"])?;
    run_tests(bench, &source, &format!("TEST_DEVICE={}", bench.device), "--skip simulated")
}

fn passes_the_protocol_tests(bench: &Bench<'_>) -> Result<()> {
    run_tests(bench, "tests/tests", &format!("TEST_TRANSPORT={}", bench.transport), "::named")
}

fn run_tests(bench: &Bench<'_>, place: &str, settings: &str, filter: &str) -> Result<()> {
    let (mut passed, mut failures) = (0, String::new());
    for program in bench.programs.tests_in(place)? {
        match bench.run(settings, program, filter)?.expect(true, &[]) {
            Ok(output) => passed += count_of("passed;", &output)?,
            Err(error) => failures += &error.to_string(),
        }
    }
    ensure!(failures.is_empty(), failures);
    ensure!(passed > 0, "no test ran");
    println!("{passed} tests passed");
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
    let output = client.expect(false, &[])?;
    // The benchmark has a connection of its own, which may tell it first.
    let is_clear = output.contains("lost the connection") || output.contains("server went away");
    ensure!(is_clear, "no reason in:\n{output}");
    Ok(())
}
