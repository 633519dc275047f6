//! Each flag that changes the traffic does so, and the payloads stay intact.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    ATOMICS, MESSAGES, REMOTE, Running, checked, eventually, info, perftest, run, signal, status,
    status_number,
};

/// Starts an endless test, and returns once it is measuring.
fn endless(line: &str) -> Running {
    let mut client = Running::start(perftest(&format!("UCX_INSPECT=y -n 0 {line}")));
    client.stdout.find("[thread 0]");
    client
}

/// What `ucx-info` finds of a process's first worker, which may not be progressing.
fn inspect(process: u32) -> Value {
    run(info(&format!("--pid {process} --json"))).succeeded().json()["workers"][0].clone()
}

fn counters(process: u32) -> Value {
    let mut found = Value::Null;
    eventually("the worker's counters", || {
        found = inspect(process)["counters"].clone();
        !found.is_null()
    });
    found
}

#[test]
fn segments_arrive_whole_whichever_side_has_them() {
    for (transport, sizes, total) in [
        ("shm", "-s 16,0,48,3:5 -i 50", 79),
        ("shm", "-s 100K,1,300K -i 301K", 409_601),
        ("tcp", "-s 1K:70", 71_680),
    ] {
        for test in MESSAGES {
            for layout in ["iov", "contig,iov", "iov,iov"] {
                let result = checked(&format!("UCX_TLS={transport} -t {test} -D {layout} {sizes}"));
                assert_eq!(result["size"], total);
                assert_eq!(result["parameters"]["gathered"], layout.starts_with("iov"));
                assert_eq!(result["parameters"]["scattered"], layout.ends_with(",iov"));
            }
        }
        for test in ["ucp_put_lat", "ucp_put_bw", "ucp_get"] {
            let line = format!("UCX_TLS={transport} -t {test} -D iov {sizes}");
            assert_eq!(checked(&line)["route"]["emulated"], true);
            run(perftest(&format!("{line} -n 300 -w 0"))).succeeded().printed(&["Final: 300"]);
        }
        for (test, memory) in
            [("ucp_put_bw", ""), ("ucp_put_bw", "--user-memory"), ("ucp_get", "--user-memory")]
        {
            let result =
                checked(&format!("UCX_TLS={transport},cma -t {test} -D list {sizes} {memory}"));
            assert_eq!(
                (&result["size"], &result["parameters"]["list"]),
                (&total.into(), &true.into())
            );
        }
    }
    for flags in ["-x shm -D shortiov", "-x tcp -D shortiov", "-x tcp -D zcopy -H 3"] {
        for test in ["am_lat", "am_bw"] {
            assert_eq!(checked(&format!("-t {test} {flags} -s 9,0,20,1 -i 64"))["size"], 30);
        }
    }
    assert_eq!(checked("-t tag_lat -s 16,48")["size"], 64);
}

#[test]
fn a_wrong_byte_in_a_segment_is_located_in_the_message() {
    let line = "-t tag_bw -D iov,iov -s 10:5 -i 100 -n 9 -w 0 -V --corrupt-client 9";
    run(perftest(line)).failed(&["byte 25 of 50 in the client's message 9"]);
}

#[test]
fn probing_makes_every_message_unexpected() {
    for (flags, path, other) in [("", "expected", "unexpected"), ("-U", "unexpected", "expected")] {
        let client = endless(&format!("-t tag_lat {flags}"));
        for process in [client.id(), client.children()[0]] {
            let traffic = &counters(process)["traffic"];
            assert!(traffic[path]["messages"].as_u64() > Some(0), "{flags}: {traffic}");
            assert_eq!(traffic[other]["messages"], 0, "{flags}");
        }
    }
    for test in ["tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw"] {
        for more in ["-C", "-s 200K UCX_RNDV_THRESH=1K", "UCX_TLS=tcp"] {
            checked(&format!("-t {test} -U {more}"));
        }
    }
}

#[test]
fn a_synchronous_send_is_a_rendezvous_at_any_size() {
    let sent = |test| counters(endless(&format!("-t {test}")).id())["traffic"]["sent"].to_string();
    assert!(sent("tag_sync_bw").to_lowercase().contains("rendezvous"));
    assert!(!sent("tag_bw").to_lowercase().contains("rendezvous"));
}

#[test]
fn a_stream_is_received_or_taken() {
    for test in ["stream_lat", "stream_bw", "stream_bw -O 9"] {
        for more in ["-s 1", "-s 77K", "-s 1500K -n 9", "-s 999 UCX_TLS=tcp", "-s 5 -E sleep"] {
            for mode in ["recv", "recv_data"] {
                let result = checked(&format!("-t {test} -r {mode} {more}"));
                assert_eq!(result["parameters"]["recv_data"], mode == "recv_data");
            }
        }
    }
    let line = "-t stream_bw -r recv_data -s 1001 -n 40 -w 0 -V --corrupt-client 33";
    run(perftest(line)).failed(&["byte 500 of 1001 in the client's message 33"]);
}

#[test]
fn the_workers_have_the_mode_that_was_asked_for() {
    for (flag, mode) in [("", "single"), ("-M serialized", "serialized"), ("-M multi", "multi")] {
        let client = endless(&format!("-t ucp_am_lat {flag}"));
        assert_eq!(counters(client.id())["mode"], mode);
        assert_eq!(counters(client.children()[0])["mode"], mode);
        drop(client);
        for test in ["tag_bw", "stream_lat", "ucp_am_bw -s 1M", "ucp_put_lat", "ucp_get", "ucp_add"]
        {
            checked(&format!("-t {test} {flag} -n 20"));
        }
    }
}

#[test]
fn every_ucp_test_can_sleep() {
    let one_sided = REMOTE.into_iter().chain(ATOMICS).filter(|test| test.starts_with("ucp_"));
    for test in one_sided.chain(MESSAGES) {
        for transport in ["shm", "tcp"] {
            let result = checked(&format!("UCX_TLS={transport} -t {test} -I -E sleep"));
            let must_poll = (test, transport) == ("ucp_put_lat", "shm");
            assert_eq!(result["route"]["waiting"], if must_poll { "poll" } else { "sleep" });
        }
    }
    // The messages overfill a ring or a socket, so that the sender sleeps for room.
    for transport in ["shm", "tcp"] {
        checked(&format!("UCX_TLS={transport} -t tag_bw -s 1M -E sleep -U"));
    }
    assert_eq!(checked("-t tag_lat -I")["route"]["waiting"], "poll");
}

#[test]
fn a_side_that_sleeps_does_not_run_while_its_peer_is_stopped() {
    let client = endless("-t tag_lat -E sleep");
    let peer = client.children()[0];
    for (stopped, sleeper) in [(peer, client.id()), (client.id(), peer)] {
        signal(stopped, Signal::STOP);
        let mut asleep = 0;
        eventually("an unbroken sleep", || {
            let is_asleep = status(sleeper, "State").is_some_and(|it| it.starts_with('S'));
            asleep = if is_asleep { asleep + 1 } else { 0 };
            asleep == 50
        });
        signal(stopped, Signal::CONT);
    }
}

#[test]
fn an_unattended_target_does_not_progress() {
    for test in REMOTE.into_iter().chain(ATOMICS) {
        assert_eq!(checked(&format!("-t {test} -o"))["route"]["waiting"], "unattended");
    }
    assert_eq!(inspect(endless("-t ucp_get -o").children()[0])["counters"], Value::Null);
    counters(endless("-t ucp_get").children()[0]);
}

#[test]
fn buffers_on_demand_are_not_touched_ahead() {
    // The target of gets never uses its incoming buffer, nor reads its outgoing one itself.
    let mebibytes = |flags| {
        let client = endless(&format!("-t ucp_get -s 32M -w 0 {flags}"));
        status_number(client.children()[0], "VmRSS") >> 10
    };
    assert!(mebibytes("-B") + 48 < mebibytes(""));
    checked("-t ucp_put_bw -B -s 100K");
}

#[test]
fn user_memory_carries_every_payload() {
    let tests = ["tag_lat", "tag_bw", "ucp_am_bw", "stream_bw", "ucp_put_lat", "ucp_get"];
    for transports in ["sm", "shm", "tcp"] {
        let base = format!("UCX_TLS={transports} --user-memory");
        for (test, size) in tests.into_iter().flat_map(|it| [(it, "8"), (it, "300K")]) {
            let result = checked(&format!("{base} -t {test} -s {size}"));
            assert_eq!(result["parameters"]["user_memory"], true);
        }
        checked(&format!("{base} -t ucp_fadd"));
    }
}

#[test]
fn only_the_default_memory_is_mapped_by_the_peer() {
    // A get reads the server's buffer, so its route shows how that buffer was allocated.
    let route = |flag| checked(&format!("UCX_TLS=shm -t ucp_get {flag}"))["route"].clone();
    assert_eq!(route("")["protocol"], "direct access to mapped memory");
    assert_ne!(route("--user-memory")["protocol"], route("")["protocol"]);
}

#[test]
fn the_safe_api_carries_every_payload() {
    for transport in ["shm", "tcp"] {
        for test in ["tag_lat", "tag_bw"] {
            let base = format!("UCX_TLS={transport} -t {test} --safe-api");
            for flags in ["", "-s 300K", "-C -O 1 --user-memory", "-E sleep -M multi", "-l"] {
                assert_eq!(checked(&format!("{base} {flags}"))["parameters"]["safe_api"], true);
            }
            run(perftest(&format!("{base} -n 1000"))).succeeded().printed(&["Final: 1000"]);
            run(perftest(&format!("{base} -n 40 -w 0 -V --corrupt-client 40")))
                .failed(&["in the client's message 40"]);
        }
    }
    let ended = run(perftest("-t am_lat -n 9 --safe-api --user-memory")).succeeded();
    for flag in ["--safe-api", "--user-memory"] {
        assert!(ended.stderr.contains(&format!("am_lat ignores {flag};")), "{ended:#?}");
    }
}

#[test]
fn flags_for_what_is_always_so_are_taken() {
    checked("-t tag_lat -z -e -m host,host -D contig,contig -E poll -M single -T 1");
    checked("-t tag_lat -e peer");
    checked("-t tag_lat -enone");
    checked("-t am_lat -A thread_spinlock");
    checked("-t put_bw -A thread_mutex -D zcopy");
}

#[test]
fn a_flag_that_does_not_apply_draws_a_warning_and_is_left_out() {
    let ended =
        run(perftest("-t am_lat -n 9 -U -C -r recv_data -M multi -E sleep -o -i 64 --json"));
    for flag in ["-U", "-C", "-r", "-M", "-E", "-o", "-i"] {
        assert!(ended.stderr.contains(&format!("am_lat ignores {flag};")), "{ended:#?}");
    }
    let used = &ended.succeeded().results()[0]["parameters"];
    assert_eq!(
        json!([used["probe"], used["thread_mode"], used["stride"]]),
        json!([false, "single", 0])
    );
}
