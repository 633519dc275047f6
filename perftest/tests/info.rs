//! `ucx-info`'s flags.

mod support;

use std::fs;
use std::path::Path;

use support::{Ended, command, info, run};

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
fn bad_flags_are_refused() {
    run(info("-e -u ts")).failed(&["'s' is not supported", "t, m, r, a"]);
    run(info("-e -P moon")).failed(&["moon", "self, intra, inter"]);
    run(info("-b")).failed(&["-b (build configuration) is not supported"]);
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

/// As after `cargo install`, which delivers no plugin file.
#[test]
fn a_program_without_its_plugin_files_has_them_linked_in() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("ucx-info");
    fs::hard_link(env!("CARGO_BIN_EXE_ucx-info"), &program).unwrap();
    let shown = run(command(program.to_str().unwrap(), "-d -e -P intra")).succeeded();
    assert!(!shown.stdout.contains(".so"), "{shown:#?}");
    shown.printed(&["Plugin: linked into this program", "lane[0]: shm/memory"]);
}
