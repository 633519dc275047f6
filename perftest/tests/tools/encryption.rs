//! The key file, and the control connections that `UCX_ENCRYPT` covers.

use std::os::unix::fs::PermissionsExt;

use crate::support::{Folder, Running, info, perftest, plan, run};

/// Makes a key file, and returns the setting that names it.
fn make_key(folder: &Folder, name: &str) -> String {
    folder.start(info(&format!("--make-key {name}"))).end().succeeded();
    format!("UCX_ENCRYPT_KEY={}", folder.path(name).display())
}

#[test]
fn a_key_is_private_and_is_never_overwritten() {
    let folder = plan("");
    make_key(&folder, "key");
    assert_eq!(folder.path("key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let text = folder.read("key");
    folder.start(info("--make-key key")).end().failed(&["create key", "exists"]);
    assert_eq!(folder.read("key"), text);
}

#[test]
fn a_server_takes_only_the_client_that_has_its_key() {
    let folder = plan("");
    let (ours, other) = (make_key(&folder, "ours"), make_key(&folder, "other"));
    let server = |key: &str| Running::server(perftest(&format!("{key} --listen=127.0.0.1 -p 0")));
    let client = |key: &str, port: u16| {
        run(perftest(&format!(
            "{key} UCX_TLS=tcp 127.0.0.1 -p {port} -t tag_bw -s 300000 -n 20 -w 2 -V"
        )))
    };
    let (_clear, port) = server("");
    client(&ours, port).failed(&["UCX_ENCRYPT is on at only one"]);
    let (server, port) = server(&ours);
    client("", port).failed(&["UCX_ENCRYPT is on at only one"]);
    client(&other, port).failed(&["its key is not the one"]);
    client("UCX_ENCRYPT=y", port).failed(&["--make-key"]);
    client(&ours, port).succeeded();
    server.end().succeeded();
}

#[test]
fn a_leader_takes_only_the_ranks_that_have_its_key() {
    let folder = plan("[[pattern]]\nkind = 'flows'");
    let key = make_key(&folder, "key");
    let mut leader =
        folder.start(perftest(&format!("{key} --plan p.toml --leader 127.0.0.1:0 --rank 0")));
    let line = leader.stderr.find(" ranks on port ");
    let rank = format!("--leader 127.0.0.1:{} --rank 1", line.rsplit(' ').next().unwrap());
    folder.run(&rank).failed(&["UCX_ENCRYPT is on at only one"]);
    folder.run(&format!("{key} {rank}")).succeeded();
    leader.end().succeeded();
}

#[test]
fn the_working_directory_can_turn_encryption_on_but_never_off() {
    let encrypts = |file: &str, has_key: bool| {
        let folder = Folder::with(&[("ucx.conf", file)]);
        let key = if has_key { make_key(&folder, "key") } else { String::new() };
        let ended = folder.start(info(&format!("{key} UCX_TLS=tcp -e -P intra"))).end().succeeded();
        ended.stdout.contains("encrypted with TLS")
    };
    assert!(!encrypts("", false));
    for (file, has_key) in [
        ("UCX_ENCRYPT=y", false),
        ("UCX_ENCRYPT_KEY=/no/such/file", false),
        ("UCX_ENCRYPT=n", true),
        ("UCX_ENCRYPT_CA=/no/such/file", true),
    ] {
        assert!(encrypts(file, has_key), "{file}");
    }
}
