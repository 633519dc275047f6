//! Several threads on each side, and one process that talks to itself.

use std::fs;

use crate::support::{Running, all_tests, checked, command, data_tests, perftest, run, status};

#[test]
fn every_test_runs_on_several_threads() {
    for test in all_tests() {
        for transport in ["shm", "tcp"] {
            let result = checked(&format!("UCX_TLS={transport} -t {test} -T 3 -n 30"));
            let threads = result["threads"].as_array().unwrap();
            assert!(threads.len() == 3 && threads.iter().all(|it| it["iterations"] == 30));
        }
    }
}

#[test]
fn rates_are_summed_and_latencies_averaged() {
    let result = checked("-t tag_lat -T 2 -s 1K");
    for (field, divisor) in
        [("messages_per_second", 1.0), ("bytes_per_second", 1.0), ("latency_us", 2.0)]
    {
        let threads = result["threads"].as_array().unwrap().iter();
        let sum: f64 = threads.map(|thread| thread[field].as_f64().unwrap()).sum();
        assert!((sum / divisor / result[field].as_f64().unwrap() - 1.0).abs() < 1e-9, "{result}");
    }
}

#[test]
fn the_final_row_of_several_threads_has_every_column() {
    let ended = run(perftest("-t tag_bw -T 2 -n 500 -v")).succeeded();
    let fields: Vec<_> = ended.stdout.lines().map(|line| line.split(',').count()).collect();
    assert_eq!((fields, ended.column("iterations")), (vec![8, 8], 500.0));
}

#[test]
fn each_thread_reports_and_has_a_cpu_of_its_own_if_there_are_enough() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = (0..1024).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu.to_string());
    let cpus: Vec<_> = cpus.cycle().take(2).collect();
    let mut client =
        Running::start(perftest(&format!("-l -t tag_lat -T 2 -n 0 -c {}", cpus.join(","))));
    client.stdout.find("[thread 0]");
    client.stdout.find("[thread 1]");
    let tasks = fs::read_dir(format!("/proc/{}/task", client.id())).unwrap().flatten();
    let mut places: Vec<_> = tasks
        .map(|task| task.file_name().to_str().unwrap().parse().unwrap())
        .filter_map(|id| Some((status(id, "Name")?, status(id, "Cpus_allowed_list")?)))
        .filter(|(name, _)| name.starts_with("perftest-"))
        .collect();
    places.sort();
    assert_eq!(places.into_iter().map(|(_, cpu)| cpu).collect::<Vec<_>>(), cpus);
    assert_eq!(client.children(), [0; 0]);
}

#[test]
fn one_threads_failure_ends_them_all_with_its_reason() {
    for (author, line) in
        [("client", "-t tag_bw"), ("server", "-t tag_lat"), ("client", "-l -t get")]
    {
        run(perftest(&format!("{line} -T 3 -n 0 -w 0 -V --corrupt-{author} 50")))
            .failed(&[&format!("byte 4 of 8 in the {author}'s message 50")]);
    }
    run(perftest("-t am_lat -T 3 -s 1M")).failed(&["shm cannot send 1048576 bytes"]);
}

#[test]
fn more_threads_than_there_are_descriptors_for_is_an_error() {
    let mut shell = command("sh", "-c");
    shell.args([
        "ulimit -n 100 && exec \"$0\" -t tag_lat -T 60",
        env!("CARGO_BIN_EXE_ucx-perftest"),
    ]);
    run(shell).failed(&["Too many open files"]);
}

#[test]
fn every_test_runs_in_loopback() {
    for transport in ["self", "shm", "tcp"] {
        for test in all_tests() {
            let line = format!("UCX_TLS={transport} -l -t {test}");
            let result = checked(&line);
            assert!(result["route"]["transport"] == transport && result["server"].is_null());
            run(perftest(&format!("{line} -n 600 -w 9"))).succeeded().printed(&["Final: 600"]);
        }
        for test in data_tests().filter(|test| transport == "tcp" || !test.starts_with("am_")) {
            checked(&format!("UCX_TLS={transport} -l -t {test} -s 300K -n 40"));
        }
    }
}

#[test]
fn loopback_takes_the_other_flags() {
    for flags in [
        "-t tag_sync_bw -U -T 2",
        "-t stream_bw -r recv_data -O 4",
        "-t ucp_am_lat -E sleep -M multi",
        "-t tag_lat -D iov,iov -s 5:5 -i 9",
        "-t put_lat -o -x self",
        "-t am_bw -W 2 -x posix",
    ] {
        checked(&format!("-l {flags}"));
    }
}

#[test]
fn an_iteration_in_loopback_is_one_message() {
    for (flags, legs) in [("-l", 1.0), ("", 2.0)] {
        let result = checked(&format!("-t tag_lat {flags}"));
        let number = |field: &str| result[field].as_f64().unwrap();
        let messages = number("messages_per_second") * number("seconds");
        assert!((messages - 70.0 * legs).abs() < 1e-6, "{result}");
    }
}
