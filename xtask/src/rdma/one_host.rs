//! The scenarios on one host, whose device sends to itself.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::bench::{BOTH, Bench, RC, Scenario, count_of, with_lockable};

const END_TO_END: &str = "tests/tests/end_to_end";

pub(super) const SCENARIOS: &[Scenario] = &[
    Scenario { name: "ucx-info lists the device", transports: BOTH, run: is_listed },
    Scenario { name: "the conformance suite", transports: BOTH, run: conforms },
    Scenario { name: "the tests of ucp", transports: BOTH, run: passes_the_protocol_tests },
    Scenario { name: "the tests of tensors", transports: BOTH, run: exchanges_tensors },
    Scenario { name: "GPU memory", transports: BOTH, run: carries_gpu_memory },
    Scenario { name: "every benchmark", transports: BOTH, run: carries_every_benchmark },
    Scenario { name: "a plan and a scenario", transports: BOTH, run: carries_workloads },
    Scenario { name: "a message of 16 MiB", transports: BOTH, run: carries_a_long_message },
    Scenario { name: "a killed peer", transports: BOTH, run: notices_a_killed_peer },
    Scenario { name: "atomics on the device", transports: RC, run: does_atomics_itself },
    Scenario { name: "8 MiB of lockable memory", transports: RC, run: copies_what_it_cannot_pin },
    Scenario { name: "Open MPI", transports: RC, run: carries_open_mpi },
];

fn is_listed(bench: &Bench<'_>) -> Result<()> {
    let lines = [format!("Transport: {}", bench.transport), format!("Device: {}", bench.device)];
    let info = bench.run(&bench.only_ours(), &bench.tool("ucx-info"), "-d")?;
    info.expect(true, &[&lines[0], &lines[1]]).map(drop)
}

fn conforms(bench: &Bench<'_>) -> Result<()> {
    let source = format!("transports/{}/tests/conformance", bench.transport);
    // Check first that the suite does not fall back on a simulated adapter.
    let suite = bench.programs.test(&source)?;
    bench
        .run("TEST_DEVICE=absent:1", suite, "--skip simulated sane")?
        .expect(false, &["absent:1"])?;
    run_tests(bench, &source, &format!("TEST_DEVICE={}", bench.device), "--skip simulated")
}

fn passes_the_protocol_tests(bench: &Bench<'_>) -> Result<()> {
    run_tests(bench, END_TO_END, &format!("TEST_TRANSPORT={}", bench.transport), "::named")
}

fn exchanges_tensors(bench: &Bench<'_>) -> Result<()> {
    run_tests(bench, "ucp/tensor/tests", &format!("TEST_TRANSPORT={}", bench.transport), "::named")
}

/// The simulated driver's memory cannot be registered with a real device, so it is staged.
fn carries_gpu_memory(bench: &Bench<'_>) -> Result<()> {
    let tests = "tagged_messages_arrive::named a_list_lands_before_its_notice::named";
    run_tests(bench, "tests/tests/gpu", &format!("TEST_TRANSPORT={}", bench.transport), tests)
}

fn does_atomics_itself(bench: &Bench<'_>) -> Result<()> {
    let settings = format!("TEST_TRANSPORT={} TEST_ATOMIC_MODE=device", bench.transport);
    let program = bench.programs.test(END_TO_END)?;
    let tests =
        "--nocapture atomics_act_on_both_widths::named atomics_of_several_peers_add_up::named";
    let phrases = ["14 atomic operations went through the device", "2 passed"];
    bench.run(&settings, program, tests)?.expect(true, &phrases)?;
    run_tests(bench, END_TO_END, &settings, "the_library_agrees_with_the_model::named")
}

fn copies_what_it_cannot_pin(bench: &Bench<'_>) -> Result<()> {
    let settings = format!("TEST_TRANSPORT={} {}", bench.transport, with_lockable(8 << 20));
    let program = bench.programs.test(END_TO_END)?;
    let phrases = ["will copy what it cannot register", "ulimit -l", "1 passed"];
    bench.run(&settings, program, "pinned_memory::large")?.expect(true, &phrases)?;
    let settings = format!("{} {}", bench.only_ours(), with_lockable(8 << 20));
    bench.verify(&settings, "-t tag_bw -s 64M -n 1 -O 1 --user-memory").map(drop)
}

fn carries_open_mpi(bench: &Bench<'_>) -> Result<()> {
    let (words, [lane, success]) = crate::clients::open_mpi_on(bench.transport, bench.device)?;
    bench.machines[0].run(&words)?.expect(true, &[&lane, &success]).map(drop)
}

fn run_tests(bench: &Bench<'_>, source: &str, settings: &str, filter: &str) -> Result<()> {
    let mut job = bench.run(settings, bench.programs.test(source)?, filter)?;
    // One job runs a whole suite, which an emulated guest on a busy host does slowly.
    job.allow(Duration::from_secs(20 * 60));
    let output = job.expect(true, &[])?;
    println!("  {}", output.trim().lines().last().unwrap_or_default());
    ensure!(count_of("passed;", &output)? > 0, "no test ran");
    Ok(())
}

fn carries_every_benchmark(bench: &Bench<'_>) -> Result<()> {
    let help = bench.run("", &bench.tool("ucx-perftest"), "-h")?.expect(true, &["\nTests:\n"])?;
    let list = help.lines().skip_while(|&line| line != "Tests:").skip(1);
    let tests: Vec<_> = list.map_while(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    ensure!(tests.contains(&"tag_lat"), "the list of tests is not understood:\n{help}");
    // These sizes take several packets, or another protocol.
    let large = ["tag_lat -s 5000", "tag_bw -s 100K", "ucp_put_bw -s 100K", "ucp_get -s 100K"];
    let lines: Vec<_> = (tests.iter().map(|test| format!("'small -t {test} -n 100'")))
        .chain(large.map(|test| format!("'large -t {test} -n 10'")))
        .collect();

    // One batch runs them all, since a program takes seconds to start in a guest.
    let write = format!(r"cd $(mktemp -d); printf '%s\n' {} >batch; pwd", lines.join(" "));
    let folder = bench.machines[0].shell(&write)?.trim().to_owned();
    let flags = format!("-V -w 0 -b {folder}/batch --json {folder}/report");
    let (server, client) = bench.benchmark(&bench.only_ours(), &flags)?;
    client.expect(true, &[]).and_then(|_| server.expect(true, &[]))?;
    let report = bench.machines[0].shell(&format!("cat {folder}/report; rm -r {folder}"))?;
    let report: Value = serde_json::from_str(&report)?;
    let results = report["results"].as_array().map_or(&[][..], Vec::as_slice);
    ensure!(results.len() == lines.len(), "not every test has a result:\n{report:#}");
    for result in results {
        let is_right = result["status"] == "completed"
            && result["parameters"]["checked"] == true
            && result["route"]["transport"] == bench.transport
            && result["route"]["device"] == bench.device;
        ensure!(is_right, "a test was not checked on the device:\n{result:#}");
    }
    Ok(())
}

fn carries_workloads(bench: &Bench<'_>) -> Result<()> {
    let (settings, transport) = (bench.only_ours(), bench.transport);
    let flags = format!("--plan xtask/src/rdma/{transport}.toml");
    let route = format!("uct send on {transport}/{}", bench.device);
    bench.run(&settings, &bench.tool("ucx-perftest"), &flags)?.expect(true, &[&route])?;
    let flags = "-t tag_lat -s 5K --scenario multi-stream --mode accuracy --library 50 \
                 --log-dir /tmp/ucx-rs-scenario";
    let (server, client) = bench.benchmark(&settings, flags)?;
    client.expect(true, &[transport, "50 of 50 samples arrived intact"])?;
    server.expect(true, &[]).map(drop)
}

fn carries_a_long_message(bench: &Bench<'_>) -> Result<()> {
    bench.verify(&bench.only_ours(), "-t tag_bw -s 16M -n 1 -O 1").map(drop)
}

fn notices_a_killed_peer(bench: &Bench<'_>) -> Result<()> {
    let (server, client) = bench.endless(&bench.only_ours())?;
    server.signal("KILL")?;
    let output = client.expect(false, &[])?;
    // The benchmark's own control connection may report the death first.
    let is_clear = output.contains("lost the connection") || output.contains("server went away");
    ensure!(is_clear, "no reason in:\n{output}");
    Ok(())
}
