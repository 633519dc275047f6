//! Scenarios on the real transports. Their rules are tested on a virtual clock, beside the engine.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Folder, Running, all_tests, items, number, perftest, run, signal};

/// Limits that even a very slow host meets.
const EASY: &str = "--min-duration 50ms -w 10";

fn folder() -> Folder {
    Folder::with(&[("taken", "")])
}

fn failures(result: &Value) -> Vec<&Value> {
    let failed = items(&result["checks"]).iter().filter(|check| check["passed"] == false);
    failed.map(|check| &check["name"]).collect()
}

#[test]
fn each_scenario_is_valid_on_each_transport() {
    for transport in ["shm", "tcp"] {
        for (scenario, width) in [
            ("single-stream", Some(1.0)),
            ("multi-stream --samples-per-query 3", Some(3.0)),
            ("server --qps 20k --latency-bound 50s", Some(1.0)),
            ("offline --min-queries 1000", None),
        ] {
            let line =
                format!("UCX_TLS={transport} -t tag_lat {EASY} --scenario {scenario} --json");
            let result = &run(perftest(&line)).succeeded().results()[0];
            assert_eq!(result["verdict"], "VALID");
            assert_eq!(result["route"]["transport"], transport);
            let [queries, samples] = ["queries", "completed"].map(|key| number(&result[key]));
            match width {
                Some(width) => assert!(samples == width * queries && queries >= 64.0, "{result}"),
                None => assert!(queries == 1.0 && samples >= 1000.0, "{result}"),
            }
        }
    }
}

#[test]
fn accuracy_sends_each_sample_once_in_every_test() {
    let folder = folder();
    for (transport, test) in all_tests().flat_map(|test| [("shm", test), ("tcp", test)]) {
        let flags = "--scenario multi-stream --mode accuracy --library 21";
        let ended = folder.run(&format!("UCX_TLS={transport} -t {test} {flags}")).succeeded();
        ended.printed(&["Result: VALID", "21 of 21 samples arrived intact"]);
        let samples = folder.json("accuracy.json");
        assert!(items(&samples).iter().map(|it| it["qsl_idx"].as_u64().unwrap()).eq(0..21));
    }
}

#[test]
fn a_wrong_byte_fails_a_submission_before_it_is_timed() {
    let folder = folder();
    let line = format!("-t tag_bw -s 1K {EASY} --scenario offline --mode submission --json");
    let results = folder.run(&line).succeeded().results();
    let modes = results.iter().map(|result| &result["parameters"]["mode"]);
    assert_eq!(modes.collect::<Vec<_>>(), ["accuracy", "performance"]);

    let ended = folder.run(&format!("{line} --corrupt-client 9")).failed(&["(sample 9)"]);
    let [result] = &ended.results()[..] else { panic!("{ended:#?}") };
    assert_eq!(result["verdict"], "INVALID");
    assert!(items(&folder.json("accuracy.json")).len() <= 9);
}

#[test]
fn an_invalid_run_fails_and_says_what_to_change() {
    let line = format!("-t ucp_am_lat {EASY} --scenario server --qps 20k --latency-bound 1ns");
    let ended = run(perftest(&line)).failed(&["INVALID", "latency bound"]);
    ended.printed(&["Result: INVALID", "FAILED latency bound", "Lower --qps, or raise"]);

    let line = format!("-t get {EASY} --scenario server --qps 100 --min-queries 9 --json");
    let ended = run(perftest(&format!("{line} --latency-bound 50s"))).failed(&["INVALID"]);
    assert_eq!(failures(&ended.results()[0]), ["early stopping"]);
}

#[test]
fn the_peak_is_the_highest_valid_load() {
    let line = "-t ucp_get --scenario server --mode find-peak --qps 500 --percentile 90 --json \
                --min-duration 20ms --max-duration 400ms --min-queries 30 --latency-bound 300ms";
    let ended = run(perftest(line));
    let result = &ended.results()[0];
    let loads = |verdict: &str| {
        let probes = items(&result["probes"]).iter().filter(|it| it["verdict"] == verdict);
        probes.map(|probe| number(&probe["offered_per_second"])).collect::<Vec<_>>()
    };
    let lowest_failure = loads("INVALID").into_iter().reduce(f64::min).unwrap();
    // On a host that stalls, even the first load fails.
    match loads("VALID").into_iter().reduce(f64::max) {
        Some(peak) => {
            assert!(ended.status.success() && number(&result["offered_per_second"]) == peak);
            assert!(peak < lowest_failure && lowest_failure <= 1.02 * peak);
        }
        None => assert!(!ended.status.success() && lowest_failure == 500.0),
    }
}

#[test]
fn the_logs_agree_with_the_result_and_repeat_with_the_seed() {
    let folder = folder();
    let schedule = |seed: u32| {
        let flags = format!("--qps 20k --latency-bound 50s --log-dir a/b --seed {seed}");
        let ended = folder.run(&format!("-t tag_lat {EASY} --scenario server {flags} --json ./r"));
        assert_eq!(ended.succeeded().stdout, folder.read("a/b/summary.txt"));
        let queries = number(&folder.json("r")["results"][0]["queries"]);
        let detail = folder.read("a/b/detail.txt");
        let entry = |line: &str| serde_json::from_str(line.strip_prefix(":::MLLOG ").unwrap());
        let entries: Vec<Value> = detail.lines().map(|line| entry(line).unwrap()).collect();
        assert!(entries.iter().any(|it| it["key"] == "queries" && it["value"] == queries));

        let trace = folder.json("a/b/trace.json");
        let events =
            |phase| items(&trace["traceEvents"]).iter().filter(move |it| it["ph"] == phase);
        assert_eq!([events("b").count(), events("e").count()], [queries as usize; 2]);
        let query = |it: &Value| (number(&it["ts"]), number(&it["args"]["first_sample"]));
        events("b").map(query).collect::<Vec<_>>()
    };
    let first = schedule(1);
    assert!(first == schedule(1) && first != schedule(2));
}

#[test]
fn a_server_answers_a_scenario() {
    let (server, port) = Running::server(perftest("--listen=127.0.0.1 -p 0"));
    let line = format!("127.0.0.1 -p {port} -t put_lat {EASY} --scenario single-stream");
    run(perftest(&line)).succeeded().printed(&["Result: VALID"]);
    server.end().succeeded();
}

#[test]
fn a_run_that_is_cut_short_is_kept_and_is_invalid() {
    let folder = folder();
    for (kills_peer, status, code) in [(false, "interrupted", 130), (true, "failed", 1)] {
        let line = "-t tag_lat --scenario server --mode find-peak --qps 1k --min-duration 1s \
                    --latency-bound 5s --log-dir logs --json";
        let mut client = folder.start(perftest(line));
        client.stderr.find("1k queries/s: ");
        match kills_peer {
            true => signal(client.children()[0], Signal::KILL),
            false => signal(client.id(), Signal::INT),
        }
        let ended = client.end();
        assert_eq!(ended.status.code(), Some(code), "{ended:#?}");
        let result = &ended.results()[0];
        assert_eq!([&result["status"], &result["verdict"]], [status, "INVALID"]);
        assert!(folder.read("logs/summary.txt").contains("Cut short"));
    }
}

#[test]
fn flags_that_do_not_go_together_are_refused() {
    for (flags, phrase) in [
        ("--qps 5", "--scenario"),
        ("--scenario server", "needs --qps"),
        ("--scenario server --qps 0", "above zero"),
        ("--scenario server --qps 5 --latency-bound 200", "no unit"),
        ("--scenario offline --mode find-peak", "is for server"),
        ("--scenario single-stream --qps 5", "takes no --qps"),
        ("--scenario single-stream --percentile 100", "from 1 to 99.9999"),
        ("--scenario offline --max-duration 1s", "could never be valid"),
        ("--scenario server --qps 5", "300 queries are due in 60s"),
        ("--scenario offline -O 1e5", "at most 65536"),
        ("--scenario offline -n 5", "cannot be used with"),
        ("--scenario offline --log-dir taken/logs", "taken/logs"),
    ] {
        folder().run(&format!("-t tag_lat {flags}")).failed(&[phrase]);
    }
}
