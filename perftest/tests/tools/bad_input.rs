//! `ucx-perftest` refuses bad input with one message, which gives the cause and the choices.

use crate::support::{perftest, run};

#[track_caller]
fn refuses(cases: &[(&str, &[&str])]) {
    for (line, phrases) in cases {
        assert_eq!(run(perftest(line)).failed(phrases).stdout, "", "{line}");
    }
}

#[test]
fn unknown_and_unsupported_names() {
    refuses(&[
        ("-t tag_lot", &["\"tag_lot\"", "did you mean tag_lat?", "put_lat, put_bw"]),
        ("127.0.0.1", &["needs -t", "ucp_am_lat"]),
        ("-l", &["needs -t"]),
        ("-t get -l 127.0.0.1", &["-l runs in one process"]),
        ("-t get -m hots", &["\"hots\"", "did you mean host?"]),
        ("-t get -D contig,short", &["shortiov", "contig and iov"]),
        ("-t get -M many", &["many", "single, serialized, multi"]),
        ("-t get -E nap", &["nap", "poll, sleep"]),
        ("-t get --frobnicate", &["--frobnicate"]),
    ]);
}

#[test]
fn what_ucx_alone_has_is_refused_by_name_and_with_the_reason() {
    for (flags, name, reason) in [
        ("-A signal", "-A signal", "no signal handler"),
        ("-g 127.0.0.1", "-g", "no daemon"),
        ("--daemon-local 127.0.0.1:1338", "--daemon-local", "no daemon"),
        ("-G 127.0.0.1", "-G", "no daemon"),
        ("--daemon-remote 127.0.0.1", "--daemon-remote", "no daemon"),
        ("-K mlx5_0:1", "-K", "meet over TCP"),
        ("-P 1", "-P", "does not link MPI"),
        ("-a cuda:0", "-a", "no GPU"),
        ("-L warp", "-L", "no GPU"),
        ("-F 4", "-F", "no GPU"),
        ("-Y random:7", "-Y", "no GPU"),
        ("-T 2:4", "-T with GPU blocks", "no GPU"),
        ("-m host,rocm-managed", "-m rocm-managed", "cuda-managed"),
    ] {
        // A server also refuses these flags, before it waits for a client.
        for role in ["-t get", "--listen=127.0.0.1 -p 0"] {
            let ended = run(perftest(&format!("{role} {flags}")));
            assert_eq!(ended.failed(&[name, "is not supported", reason]).status.code(), Some(2));
        }
    }
}

#[test]
fn an_emulated_operation_needs_its_target_to_progress() {
    for line in ["-t put_lat", "-t ucp_get", "-t ucp_fadd"].map(|it| format!("{it} -o UCX_TLS=tcp"))
    {
        refuses(&[(&line, &["-o is not supported", "emulated on tcp", "must progress"])]);
    }
    refuses(&[("-t ucp_put_bw -o -D iov -s 8,8", &["-o is not supported", "emulated on shm"])]);
}

#[test]
fn bad_numbers() {
    refuses(&[
        ("-t get -s 12abc", &["12abc", "K, M, G"]),
        ("-t get -s -1", &["-1", "whole number"]),
        ("-t get -s inf", &["inf", "whole number"]),
        ("-t get -s 8:4M", &["8:4M", "SIZE:COUNT", "--sweep"]),
        ("-t get -s 18446744073709551614,9", &["too large"]),
        ("-t tag_lat -D iov -s 8,16 -i 12", &["-i 12", "segment of 16"]),
        ("-t tag_lat -D iov -s 8:3 -i 900T", &["spread by -i", "above the limit"]),
        ("-t tag_lat -D iov -s 8:3 -i 18446744073709551614", &["-s and -i"]),
        ("-t get --sweep 64:8", &["no power of two"]),
        ("-t get --sweep 8:900T", &["above the limit"]),
        ("-t get --sweep 8:16 -n 0", &["-n 0", "first size"]),
        ("-t fadd -s 1K", &["fadd", "-s 4 or -s 8", "1024"]),
        ("-t stream_bw -s 0", &["-s 1 or more"]),
        ("-t get -T 0", &["-T 0", "1024"]),
        ("-t get -T 1e6", &["-T 1000000", "1024"]),
        ("-t get -T 1000 -s 1G", &["-T 1000", "above the limit"]),
        ("-t get -s 900T", &["989560464998400 bytes", "above the limit"]),
        ("-t get -s 18446744073709551614", &["above the limit"]),
        ("-t tag_bw -s 1G -O 60000 -V", &["-O 60000", "above the limit"]),
        ("-t put_lat -s 0", &["-s 1 or more"]),
        ("-t get -n 1.5", &["1.5", "1e6"]),
        ("-t get -O 1e9", &["-O 1000000000", "65536"]),
        ("-t am_bw -W 0", &["-W 0", "at least 1"]),
        ("-t ucp_am_lat -H 1G", &["-H 1073741824", "65536"]),
        ("-t get -R 101", &["101", "0 to 100"]),
        ("-t get -p 70000", &["70000"]),
        ("-t get -c 99999", &["CPU 99999", "the choices"]),
        ("-t get -c 0,0,0", &["3 CPUs", "two"]),
    ]);
}

#[test]
fn transports_and_devices_that_cannot_be_had() {
    refuses(&[
        ("-t get -x tpc", &["\"tpc\"", "did you mean tcp?", "shm"]),
        ("-t get -x self", &["no transport \"self\" can reach a peer", "shm"]),
        ("-t get -x tcp -d eth77", &["\"eth77\"", "the choices: lo"]),
        ("-t get -x tcp UCX_TLS=sm", &["UCX_TLS=sm leaves it out", "shm"]),
        ("-t add_lat -x cma", &["cma/memory cannot run add_lat", "get"]),
        ("-t get UCX_TLS=rc", &["no usable transport", "'rc'", "tcp"]),
        ("-t get UCX_TLS=tcp UCX_NET_DEVICES=eth77", &["no usable transport", "eth77", "lo"]),
        ("-t get UCX_TLS=self", &["cannot reach", "self"]),
    ]);
}

#[test]
fn bad_settings_stop_a_server_before_it_waits() {
    let phrases: &[_] = &["UCX_RNDV_THRESH", "12abc", "expected"];
    refuses(&[("UCX_RNDV_THRESH=12abc -t get", phrases), ("UCX_RNDV_THRESH=12abc -p 0", phrases)]);
}

#[test]
fn sizes_that_a_transport_cannot_carry() {
    refuses(&[
        ("-t am_lat -s 1M", &["shm cannot send 1048576 bytes", "carries up to", "ucp_am_lat"]),
        ("-t am_bw -D zcopy", &["-D zcopy", "it has no zcopy"]),
        ("-t am_lat -x tcp -D short -s 1M", &["-D short", "short carries up to"]),
        ("-t am_lat -H 9", &["-H 9", "limit of 8"]),
        ("-t am_lat -D shortiov -s 1M", &["-D shortiov", "short carries up to"]),
        ("-t am_lat -x tcp -D zcopy -s 4,100 -H 5", &["-H 5", "limit of 4"]),
    ]);
}

#[test]
fn each_warning_comes_once_and_the_test_runs() {
    let line = "UCX_TLS=sm,rc UCX_RNDV_TRESH=1 -t tag_lat -n 10 -w 0 -x tcp";
    let ended = run(perftest(line)).succeeded().printed(&["Final: 10"]);
    for warning in ["'rc'", "UCX_RNDV_TRESH", "tag_lat ignores -x"] {
        assert_eq!(ended.stderr.matches(warning).count(), 1, "{ended:#?}");
    }
}

#[test]
fn quiet_keeps_the_status_and_drops_the_message() {
    let ended = run(perftest("-t get -x tpc -q"));
    assert_eq!((ended.status.code(), ended.stderr.as_str()), (Some(1), ""));
}
