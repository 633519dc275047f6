//! `ucx-info`'s flags.

use std::fs;
use std::path::Path;

use crate::support::{Ended, Folder, Running, command, eventually, info, perftest, run};

#[track_caller]
fn show(line: &str) -> Ended {
    run(info(line)).succeeded()
}

#[test]
fn the_version() {
    show("-v").printed(&[&format!("Library version: {}", env!("CARGO_PKG_VERSION"))]);
}

#[test]
fn devices_come_with_capabilities_and_their_plugin_files() {
    let shown = show("-d").printed(&["Transport: shm # Device: memory", "Device: lo", "latency:"]);
    for name in ["self", "shm", "tcp"] {
        let line = shown.stdout.lines().find(|line| line.ends_with(&format!("libuct_{name}.so")));
        let file = line.and_then(|line| line.split_once("Plugin: ")).map(|(_, file)| file);
        assert!(file.is_some_and(|file| Path::new(file).is_file()), "{shown:#?}");
    }
    show("-d UCX_TLS=sm").printed(&["Not used", "tcp: UCX_TLS=sm leaves it out"]);
}

#[test]
fn a_name_picks_one_transport() {
    for name in ["shm", "posix"] {
        let shown = show(&format!("-d -t {name}")).printed(&["Transport: shm", "put: any size"]);
        assert_eq!(shown.stdout.matches("Transport:").count(), 1, "{shown:#?}");
    }
    run(info("-d -t tpc")).failed(&["\"tpc\"", "did you mean tcp?"]);
}

#[test]
fn with_no_usable_transport_the_reasons_are_listed() {
    run(info("-d UCX_TLS=cma")).failed(&["cma/memory carries no messages", "tcp: UCX_TLS="]);
    run(info("-d UCX_TLS=tcp UCX_NET_DEVICES=eth77")).failed(&["'eth77'", "lo"]);
}

#[test]
fn a_foreign_plugin_is_named_and_the_rest_go_on() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libuct_junk.so"), "not a library").unwrap();
    let mut command = info("-d");
    command.env("UCX_PLUGIN_PATH", folder.path());
    run(command).succeeded().printed(&["Transport: shm", "junk:", "libuct_junk.so"]);
}

#[test]
fn settings_are_shown_filtered_and_documented() {
    let plain = show("-c UCX_RNDV_THRESH=4K");
    assert!(plain.stdout.lines().all(|line| line.starts_with("UCX_")), "{plain:#?}");
    plain.printed(&["UCX_TLS=all", "UCX_RNDV_THRESH=4K", "UCX_SHM_RING_SIZE="]);
    assert_eq!(show("-c -F net_dev").stdout, "UCX_NET_DEVICES=lo\n");
    for flags in ["-c -f", "-f"] {
        show(&format!("{flags} -F NET_DEV")).printed(&[
            "# syntax:",
            "default: all",
            "the environment",
        ]);
    }
    run(info("-c -F nothing")).failed(&["\"nothing\""]);
    run(info("-c UCX_RNDV_THRESH=12abc"))
        .failed(&["UCX_RNDV_THRESH", "12abc"])
        .printed(&["=12abc"]);
}

#[test]
fn printed_settings_read_back() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ucx.conf"), show("-f UCX_TLS=^cma").stdout).unwrap();
    let mut command = info("-c");
    command.current_dir(folder.path());
    let again = run(command).succeeded();
    assert_eq!((again.stdout, again.stderr), (show("-c UCX_TLS=^cma").stdout, String::new()));
}

#[test]
fn an_endpoint_shows_lanes_thresholds_and_rejections() {
    show("-e").printed(&["lane[0]: self/", "..inf"]);
    show("-e -P intra -u tr -n 16").printed(&[
        "lane[0]: shm/memory",
        "rendezvous",
        "Not used",
        "tcp/lo:",
    ]);
    show("-e -P inter").printed(&["lane[0]: tcp/lo", "shm/memory:"]);
    show("-e -P intra UCX_RNDV_THRESH=4K").printed(&["4K.."]);
    run(info("-e -P inter UCX_TLS=sm")).failed(&["needs a network device"]);
}

#[test]
fn the_build_and_the_machine() {
    show("-b").printed(&[std::env::consts::ARCH, "compiler: rustc 1.", "profile:"]);
    show("-y").printed(&[&format!("uct::Buffer: {} bytes", size_of::<uct::Buffer>())]);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    show("-s").printed(&[&format!("Kernel: {}", kernel.trim()), "Timer frequency:", "Page size:"]);
    show("-T").printed(&["NUMA nodes", "Network devices"]);
    let copies = show("-M").printed(&["4K:", "1M:"]).stdout;
    let figures = copies.lines().filter_map(|line| line.strip_suffix(" MB/s")?.rsplit(' ').next());
    assert!(figures.map(|it| it.parse::<u64>().unwrap()).min() > Some(0), "{copies}");
}

#[test]
fn a_section_of_ucx_conf_can_depend_on_what_the_system_shows() {
    let system = show("-s").stdout;
    let model = system.lines().find_map(|line| line.split_once("CPU model: ")).unwrap().1;
    let text = format!("[a]\nCPU model={model}\nUCX_NUM_EPS=7\n[b]\nCPU model=z\nUCX_NUM_EPS=8\n");
    let ended = Folder::with(&[("ucx.conf", text)]).start(info("-c -F UCX_NUM_EPS")).end();
    assert_eq!(ended.succeeded().stdout, "UCX_NUM_EPS=7\n");
}

#[test]
fn ucx_conf_is_read_as_editors_save_it_and_its_errors_stop_a_test() {
    let text = "\u{feff}# mine\r\n\r\n\tUCX_NUM_EPS\t=\t7\t# why\r\n; more\r\n";
    let ended =
        Folder::with(&[("ucx.conf", text)]).start(info("-c -F UCX_NUM_EPS")).end().succeeded();
    assert_eq!((&*ended.stdout, &*ended.stderr), ("UCX_NUM_EPS=7\n", ""));

    let stray = Folder::with(&[("ucx.conf", format!("{text}UCX_TLS tcp"))]);
    let ended = stray.start(info("-c -F UCX_NUM_EPS")).end().succeeded();
    assert_eq!(ended.stdout, "UCX_NUM_EPS=7\n");
    assert!(ended.stderr.contains("ucx.conf:5: ignoring a line"), "{ended:#?}");

    for (line, phrase) in [("UCX_TLS=all,tcp", "alone"), ("UCX_NUM_EPS=x", "\"x\"")] {
        let folder = Folder::with(&[("ucx.conf", format!("{text}{line}")), ("b", "a\nb".into())]);
        for flags in ["-t get", "-t get -b b", "--listen=127.0.0.1 -p 0"] {
            assert_eq!(folder.run(flags).failed(&["ucx.conf:5", phrase]).stdout, "");
        }
    }
}

#[test]
fn defaults_are_commented_out_and_none_is_hidden() {
    let shown = show("-C UCX_TLS=all").stdout;
    let active: Vec<_> = shown.lines().filter(|line| !line.starts_with("# UCX_")).collect();
    assert_eq!(active, ["UCX_NET_DEVICES=lo"]);
    assert_eq!(shown.replace("# UCX_", "UCX_"), show("-c").stdout);
    assert!(show("-f -C -F UCX_TLS").stdout.ends_with("\n# UCX_TLS=all\n\n"));
    assert_eq!(show("-c -a").stdout, show("-c").stdout);
}

#[test]
fn a_context_a_worker_and_an_allocation() {
    show("-p -u sw -N 1").printed(&["stream", "wakeup", "resource 0:", "tcp/lo"]);
    show("-w -u te").printed(&["thread mode: single", "address:", "descriptors:"]);
    show("-m 1M,host -u r").printed(&["size: 1M", "allocated by: shm/memory", "key:"]);
    show("-m 5 UCX_TLS=tcp").printed(&["size: 5", "allocated by: the kernel"]);
}

#[test]
fn a_kind_of_device_narrows_the_context() {
    for (kind, lane) in [("shm", "shm/memory"), ("net", "tcp/lo"), ("self", "self/")] {
        show(&format!("-e -D {kind}")).printed(&[&format!("lane[0]: {lane}")]);
    }
    assert_eq!(show("-p -D net").stdout.matches("resource").count(), 1);
}

#[test]
fn an_endpoint_is_made_through_a_listener() {
    show("-e -A 127.0.0.1").printed(&["sockets: 127.0.0.1:", "lane[0]:"]);
    show("-e -A 127.0.0.1 -P inter").printed(&["sockets: 127.0.0.1:", "lane[0]: tcp/lo"]);
    if std::net::TcpListener::bind("[::1]:0").is_ok() {
        show("-e -A ::1 -6").printed(&["sockets: [::1]:"]);
    }
}

#[test]
fn a_live_process_shows_its_counters_if_it_has_opted_in() {
    let start = |line: &str| {
        let mut process = Running::start(perftest(&format!("-t tag_lat -n 0 {line}")));
        process.stdout.find("[thread");
        process
    };
    let open = start("UCX_INSPECT=y -T 2");
    // A worker that gets no CPU for a while has no counters to give.
    eventually("both workers' counters", || {
        let text = show(&format!("--pid {}", open.id())).stdout;
        ["perftest-0", "perftest-1", "Endpoint", "shm/memory"].iter().all(|it| text.contains(it))
    });
    eventually("the same as JSON", || {
        let json = show(&format!("--pid {} --json", open.id())).json();
        assert!(json["version"] == 1 && json["pid"] == open.id(), "{json}");
        json["workers"][1]["counters"]["traffic"]["expected"]["messages"].as_u64() > Some(0)
    });
    eventually("the same for Prometheus", || {
        let text = show(&format!("--pid {} --prometheus", open.id())).stdout;
        let sample = text.lines().find(|line| line.contains(r#""perftest-1",kind="expected"}"#));
        sample
            .is_some_and(|it| it.starts_with("ucx_received_messages_total{") && !it.ends_with(" 0"))
    });
    drop(open);

    let closed = start("");
    run(info(&format!("--pid {}", closed.id()))).failed(&["UCX_INSPECT"]);
}

#[test]
fn bad_flags_are_refused() {
    for (line, phrases) in [
        ("-e -u tz", &["no feature 'z'", "t, m, s, r, a"][..]),
        ("-e -u tx", &["'x' is not supported", "exports no memory handle"]),
        ("-e -u d", &["'d' is not supported", "no GPU"]),
        ("-m 1M,rocm", &["rocm memory is not supported", "cuda-managed"]),
        ("-m lots", &["lots", "whole number"]),
        ("-e -N 8", &["-N above 1 is not supported", "bandwidth"]),
        ("-e -P moon", &["moon", "self, intra, inter"]),
        ("-e -A 127.0.0.1 -6", &["127.0.0.1 is not an IPv6 address"]),
        ("-p -D net UCX_TLS=sm", &["-D net needs a network device"]),
        ("-v --json", &["--pid"]),
        ("-c --pid 1 --json", &["--json", "cannot be used with"]),
    ] {
        run(info(line)).failed(phrases);
    }
    run(info("-v -t shm")).failed(&["-d"]);
    let bare = run(info(""));
    assert!(!bare.status.success() && bare.stderr.contains("Usage"), "{bare:#?}");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let mut command = info("-d -c");
    command.stdout(std::io::pipe().unwrap().1);
    assert_eq!(run(command).succeeded().stderr, "");
}

/// `cargo install` delivers no plugin files.
#[test]
fn a_program_without_its_plugin_files_has_them_linked_in() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("ucx-info");
    fs::hard_link(env!("CARGO_BIN_EXE_ucx-info"), &program).unwrap();
    let shown = run(command(program.to_str().unwrap(), "-d -e -P intra")).succeeded();
    assert!(!shown.stdout.contains("libuct_"), "{shown:#?}");
    shown.printed(&["Plugin: linked into this program", "lane[0]: shm/memory"]);
}

#[test]
fn the_check_fails_on_a_setting_that_names_nothing() {
    for (setting, problem) in [
        ("UCX_NET_DEVICES=eht0", "Problem: UCX_NET_DEVICES names 'eht0'"),
        ("UCX_TLS=^tpc", "leaves out 'tpc', which names nothing here; did you mean tcp?"),
        ("UCX_NET_DEVICES=^ol", "did you mean lo?"),
        ("UCX_TSL=tcp", "did you mean UCX_TLS?"),
        ("UCX_RNDV_THRESH=lots", "Problem: invalid UCX_RNDV_THRESH"),
    ] {
        run(info(&format!("--check {setting}")))
            .failed(&["problems on this host"])
            .printed(&[problem]);
    }
    assert!(show("-p UCX_TLS=^tpc").stderr.contains("did you mean tcp?"));
    assert_eq!(show("-p UCX_TLS=^cuda,rc").stderr, "");
}

#[test]
fn the_devices_and_the_check_come_as_json() {
    let json = show("-d -t tcp --json").json();
    let [device] = crate::support::items(&json["devices"]) else { panic!("{json}") };
    let fields = ["transport", "device", "reach", "latency_us", "max_put"].map(|it| &device[it]);
    assert_eq!(serde_json::json!(fields), serde_json::json!(["tcp", "lo", "network", 2.0, null]));
    let json = show("-d -t tcp --json UCX_TLS=sm").json();
    assert_eq!(json["not_used"][0]["reason"], "UCX_TLS=sm leaves it out");

    let json = run(info("--check --json UCX_NET_DEVICES=eht0")).failed(&["problems"]).json();
    assert!(json["format"] == "ucx-info" && json["problems"][0]["fix"].is_string(), "{json}");
    assert!(json["problems"][0]["problem"].to_string().contains("'eht0'"), "{json}");
}
