//! Every test runs, with its own peer, and reports what it did.

use crate::support::{
    ATOMICS, Running, TRANSPORT_MESSAGES, all_tests, checked, data_tests, perftest, run, status,
};

/// Runs a checked test, and returns what its heading says.
#[track_caller]
fn check(line: &str, size: usize) -> String {
    let count = if size > 100_000 { 12 } else { 70 };
    let ended = run(perftest(&format!("{line} -s {size} -n {count} -w 3 -V -f -v"))).succeeded();
    assert_eq!(ended.column("iterations"), f64::from(count), "{ended:#?}");
    assert_eq!(ended.stderr.lines().count(), 1, "{ended:#?}");
    ended.stderr
}

/// The sizes on both sides of each threshold in `ucx-info -e`, and a few more.
fn sizes(settings: &str) -> Vec<usize> {
    let report = run(crate::support::info(&format!("{settings} -e -P intra"))).succeeded().stdout;
    let firsts = report.split_whitespace().filter_map(|word| word.split_once(".."));
    let firsts = firsts.map(|(first, _)| first.parse::<ucs::config::Size>().unwrap().0);
    let mut sizes: Vec<_> = firsts.flat_map(|first| [first.saturating_sub(1), first]).collect();
    assert!(sizes.iter().any(|&size| size > 0), "{report}");
    sizes.retain(|&size| size < 8 << 20);
    sizes.extend([1, 8, (1 << 20) + 3]);
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

fn check_every_test(settings: &str, largest_message: usize) {
    for size in sizes(settings) {
        for test in data_tests() {
            let is_too_small =
                size == 0 && (test.ends_with("put_lat") || test.starts_with("stream"));
            let is_too_large = size > largest_message && TRANSPORT_MESSAGES.contains(&test);
            if !is_too_small && !is_too_large {
                check(&format!("{settings} -t {test}"), size);
            }
        }
    }
}

#[test]
fn every_test_delivers_its_payloads_over_shm() {
    check_every_test("UCX_TLS=shm", 32 << 10);
}

#[test]
fn every_test_delivers_its_payloads_over_tcp() {
    check_every_test("UCX_TLS=tcp", usize::MAX);
}

#[test]
fn help_lists_all_26_tests() {
    let help = run(perftest("-h")).succeeded().stdout;
    let lines = help.lines().skip_while(|&line| line != "Tests:").skip(1);
    let mut listed: Vec<_> = lines.map_while(|line| line.split_whitespace().next()).collect();
    let mut known: Vec<_> = all_tests().collect();
    listed.sort_unstable();
    known.sort_unstable();
    assert_eq!((listed.len(), listed), (26, known));
}

#[test]
fn each_test_has_ucxs_window_and_title() {
    for test in all_tests() {
        let is_wide = test.ends_with("_bw") && !["am_bw", "stream_bw"].contains(&test);
        let is_overhead = test.ends_with("_bw") || ["add_mr", "ucp_add"].contains(&test);
        run(perftest(&format!("-t {test} -n 300 -w 5"))).succeeded().printed(&[
            if is_wide { "Window size: 32 " } else { "Window size: 1 " },
            if is_overhead { "overhead (usec)" } else { "latency (usec)" },
            "Final: 300 ",
        ]);
    }
}

#[test]
fn atomics_of_both_widths_leave_and_fetch_the_right_values() {
    for (transport, size, window) in [("shm", 4, 1), ("shm", 8, 5), ("tcp", 4, 5), ("tcp", 8, 1)] {
        for test in ATOMICS {
            let window = if test == "add_lat" { 1 } else { window };
            let line = format!("UCX_TLS={transport} -t {test} -s {size} -O {window} -n 1100");
            let route = &checked(&line)["route"];
            assert!(route["transport"] == transport && route["emulated"] == (transport == "tcp"));
        }
    }
}

#[test]
fn one_wrong_operand_fails_every_atomic_test() {
    let wrong = |test: &str, author: &str, number: u32| {
        let line = format!("-t {test} -n 40 -w 0 -V --corrupt-{author} {number}");
        run(perftest(&line)).failed(&[&format!("after the {author}'s operation {number} it is")]);
    };
    ATOMICS.into_iter().for_each(|test| wrong(test, "client", 40));
    wrong("add_lat", "server", 7);
    // The next swap overwrites the wrong value, so only its fetched value shows it.
    ["swap", "ucp_swap", "ucp_swap UCX_TLS=tcp"].into_iter().for_each(|it| wrong(it, "client", 7));
}

#[test]
fn every_test_runs_unchecked_for_longer_than_its_marks_count() {
    for transport in ["shm", "tcp"] {
        for test in data_tests() {
            let line = format!("UCX_TLS={transport} -t {test} -n 6e2 -w 10 -s 1K -f -v");
            let ended = run(perftest(&line)).succeeded();
            assert_eq!(ended.column("iterations"), 600.0);
            assert!(ended.stderr.contains(&format!(" on {transport}/")), "{ended:#?}");
            let (rate, bandwidth) = (ended.column("overall_mr"), ended.column("overall_bw"));
            assert!((rate / 1024.0 - bandwidth).abs() < 0.01, "{ended:#?}");
        }
    }
}

#[test]
fn a_checked_run_reuses_its_slots() {
    for test in data_tests() {
        let ended = run(perftest(&format!("-t {test} -s 20K -n 600 -w 0 -V -v"))).succeeded();
        assert_eq!(ended.column("iterations"), 600.0);
    }
}

#[test]
fn one_wrong_byte_fails_every_test() {
    for (transport, size) in [("shm", 1), ("shm", 3000), ("tcp", 70_000)] {
        for test in data_tests() {
            let authors: &[_] = match test {
                _ if test.ends_with("_lat") => &["client", "server"],
                _ if test.contains("get") => &["server"],
                _ => &["client"],
            };
            for author in authors {
                let flags = format!("-s {size} -n 40 -w 0 -V --corrupt-{author} 40");
                let fault = format!("byte {} of {size} in the {author}'s message 40", size / 2);
                run(perftest(&format!("UCX_TLS={transport} -t {test} {flags}"))).failed(&[&fault]);
            }
        }
    }
}

#[test]
fn flags_that_shape_the_traffic_keep_it_intact() {
    for transport in ["shm", "tcp"] {
        for flags in [
            "-t tag_bw -C -O 5",
            "-t tag_lat -C -m host",
            "-t ucp_am_lat -H 40",
            "-t ucp_am_bw -H 64K",
            "-t ucp_am_bw -y -O 1",
            "-t ucp_am_bw UCX_RNDV_THRESH=1",
            "-t ucp_get -O 7",
            "-t am_bw -W 1",
            "-t am_bw -W 6 -O 16",
        ] {
            check(&format!("UCX_TLS={transport} {flags}"), 300);
        }
    }
    for (flags, size, heading) in [
        ("-x posix -d memory", 8, "short active message on shm/memory"),
        ("-x shm -D bcopy", 8, "bcopy active message on shm/memory"),
        ("-d lo", 8, "short active message on tcp/lo"),
        ("-x tcp -D zcopy -H 20", 21, "zcopy active message on tcp/lo"),
        ("-x tcp", 300_000, "zcopy active message on tcp/lo"),
    ] {
        assert!(check(&format!("-t am_lat {flags}"), size).contains(heading), "{flags}");
    }
}

#[test]
fn cma_gets_from_the_heap_where_the_kernel_lets_it() {
    let ended = run(perftest("-t get -x cma -s 100K -n 50 -V"));
    // Yama keeps a child from reading its parent.
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if ended.status.success() || matches!(scope.trim(), "" | "0") {
        ended.succeeded().printed(&["Transport: cma", "Protocol: native", "Final: 50"]);
    } else {
        ended.failed(&["cma/memory cannot reach the peer"]);
    }
}

#[test]
fn the_heading_names_the_route() {
    let table = |line: &str| run(perftest(&format!("{line} -n 100 -w 0"))).succeeded();
    let plain = table("-t put_lat").printed(&[
        "API: transport layer",
        "Transport: shm",
        "Device: memory",
        "Protocol: direct",
        "latency (usec)",
        "| Stage | # iterations | 50.0%ile |",
        "Final: 100 ",
    ]);
    assert_eq!(plain.stderr, "");
    table("UCX_TLS=tcp -t put_lat").printed(&[
        "runs on ucp's emulation",
        "Transport: tcp",
        "Device: lo",
    ]);
    table("-t tag_bw -s 1M -R 99 UCX_RNDV_THRESH=1K").printed(&[
        "Message size: 1048576",
        "Protocol: rendezvous",
        "overhead (usec)",
        "99.0%ile",
    ]);
}

#[test]
fn the_sides_are_pinned_apart_and_report_every_second() {
    let mut client = Running::start(perftest("-t put_lat -n 0"));
    client.stdout.find("[thread 0]");
    let cpu = |id| status(id, "Cpus_allowed_list").unwrap().parse::<usize>().unwrap();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap().count();
    assert_eq!(cpu(client.id()) != cpu(client.children()[0]), allowed > 1);
}

#[test]
fn two_sides_get_on_with_one_cpu() {
    let cpu = rustix::thread::sched_getcpu();
    run(perftest(&format!("-t tag_lat -n 300 -w 0 -c {cpu},{cpu}")))
        .succeeded()
        .printed(&[&format!("client {cpu}, server {cpu}"), "Final: 300"]);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let mut command = perftest("-t tag_lat -n 0");
    command.stdout(std::io::pipe().unwrap().1);
    assert_eq!(run(command).succeeded().stderr, "");
}
