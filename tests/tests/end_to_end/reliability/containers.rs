//! Peers in other namespaces, under other users, and with odd addresses.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ucx_tests::*;

const READING: &str = "RNDV_SCHEME=get_zcopy";

fn files_in(folder: impl AsRef<Path>) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
#[ignore = "needs root"]
fn each_namespace_leaves_the_best_lanes_that_work() {
    let (role, host) = (Agent::role(), Host::new());
    let start =
        |flags| Agent::start(&role, &format!("{} unshare {flags}", host.wrapper()), READING);
    for (flags, lanes) in [
        ("--ipc --uts --mount", "shm/memory cma/memory"),
        ("--pid --fork --kill-child --mount-proc", "shm/memory"),
        ("--pid --fork --kill-child", "shm/memory"),
        ("--map-root-user", "shm/memory"),
        ("--map-user=1234", "shm/memory"),
        // With no id of its own, it cannot tell its user from any other.
        ("--user", "tcp/lo"),
    ] {
        let [mut a, mut b, mut outside] = [flags, flags, ""].map(start);
        assert_eq!(a.join(&mut b), lanes, "{flags}");
        if flags.contains("--pid") {
            assert_eq!([a.ask("id"), b.ask("id")], ["1", "1"]);
        }
        assert_eq!(outside.join(&mut a), lanes, "{flags} and none");
    }
}

#[test]
#[ignore = "needs root"]
fn containers_that_share_their_pids_but_no_network_share_memory() {
    let (role, hosts) = (Agent::role(), [Host::new(), Host::new()]);
    let [mut a, mut b] = hosts.each_ref().map(|host| Agent::start(&role, &host.wrapper(), READING));
    assert_eq!(a.join(&mut b), "shm/memory cma/memory");
    a.tell("watch");
    b.child.kill();
    assert!(a.answer().starts_with("lost the connection"));
}

#[test]
#[ignore = "needs root"]
fn a_side_without_proc_is_seen_to_be_on_this_host() {
    let (role, host) = (Agent::role(), Host::new());
    let start = |more| Agent::start(&role, &host.wrapper(), &format!("{more} TLS=posix,tcp"));
    for (ours, theirs) in [("HIDE=/proc", ""), ("", "HIDE=/proc"), ("HIDE=/proc", "HIDE=/proc")] {
        assert_eq!(start(ours).join(&mut start(theirs)), "shm/memory");
        let [mut client, mut server] = [ours, theirs].map(start);
        server.ask("listen 127.0.0.1:13337");
        server.tell("accept");
        assert_eq!([client.ask("dial 127.0.0.1:13337"), server.answer()], ["shm/memory"; 2]);
    }
}

/// Each bridge looks like a neighbour of the other host's, and leads nowhere. Tried one after
/// another, they would take longer than the time-out.
#[test]
#[ignore = "needs root"]
fn thirty_bridges_hide_neither_the_real_device_nor_shared_memory() {
    let (role, hosts) = (Agent::role(), Host::pair(0));
    for (end, host) in (1..).zip(&hosts) {
        let script = tempfile::NamedTempFile::new().unwrap();
        let bridge = |n| {
            format!(
                "link add br{n} up type bridge\naddress add 172.16.{n}.{end}/24 dev br{n}\n\
             link add veth{n} up master br{n} type veth peer name inner{n}\nlink set inner{n} up\n"
            )
        };
        fs::write(&script, (0..30).map(bridge).collect::<String>()).unwrap();
        host.run(&format!("ip -batch {}", script.path().display()));
    }
    hosts[0].link("eth0", &hosts[1], "eth0");
    for (ours, theirs) in [(0, 1), (1, 0)] {
        hosts[ours].run(&format!("ip address add 10.77.{ours}.1/24 dev eth0"));
        hosts[ours].run(&format!("ip route add 10.77.{theirs}.0/24 dev eth0"));
        ["br29", "eth0"].into_iter().for_each(|link| hosts[ours].await_link(link));
    }
    let [mut a, mut b, mut near] =
        [0, 1, 0].map(|it| Agent::start(&role, &hosts[it].wrapper(), "CONNECT_TIMEOUT=10s"));
    assert_eq!(a.join(&mut b), "tcp/eth0");
    assert!(near.join(&mut a).starts_with("shm/memory"));
}

/// The time-out is too short for the dead links to be tried one after another.
#[test]
#[ignore = "needs root"]
fn addresses_are_tried_side_by_side() {
    let (role, hosts) = (Agent::role(), Host::pair(8));
    hosts[1].drop_incoming("iifname != link7");
    let [mut a, mut b] = hosts
        .each_ref()
        .map(|it| Agent::start(&role, &it.wrapper(), "TLS=tcp CONNECT_TIMEOUT=10s"));
    assert_eq!(a.join(&mut b), "tcp/link7");
}

#[test]
#[ignore = "needs root"]
fn a_common_folder_brings_shared_memory_across_network_namespaces() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [common, other] = [0, 1].map(|_| tempfile::tempdir().unwrap());
    let start = |host: usize, folder: &Path, more: &str| {
        let settings = format!("POSIX_DIR={} HIDE=/dev/shm {more}", folder.display());
        Agent::start(&role, &hosts[host].container(), &settings)
    };
    let [mut a, mut b] = [0, 1].map(|host| start(host, common.path(), "TLS=posix"));
    assert_eq!(a.join(&mut b), "shm/memory");
    let error = a.connect(&start(1, other.path(), "").address);
    assert!(error.contains("with no UCX_POSIX_DIR in common"), "{error}");
    assert_eq!(start(0, common.path(), "").join(&mut start(1, other.path(), "")), "tcp/link0");

    let [mut server, mut client] = [0, 1].map(|host| start(host, common.path(), "TLS=posix,tcp"));
    server.ask("listen 10.77.0.1:13337");
    server.tell("accept");
    assert_eq!([client.ask("dial 10.77.0.1:13337"), server.answer()], ["shm/memory"; 2]);
    client.converse(&mut server);

    // The next start removes the sockets of the killed, and nothing else.
    drop((a, b, client));
    fs::write(common.path().join("ucx-rs-notes"), "").unwrap();
    assert_eq!(files_in(&common), 5);
    let worker = context(&[("POSIX_DIR", common.path().to_str().unwrap())]).unwrap().worker();
    assert_eq!(files_in(&common), 3);
    drop(worker);
    assert_eq!(files_in(&common), 2);
}

#[test]
fn a_folder_that_cannot_be_used_is_an_error_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let deep = folder.path().join("x".repeat(100));
    fs::create_dir(&deep).unwrap();
    for path in ["/no/such/folder", "/proc/self/status", deep.to_str().unwrap()] {
        let error = context(&[("POSIX_DIR", path)]).unwrap().worker().unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot listen in UCX_POSIX_DIR={path}: ")), "{error}");
    }
}

/// The second is in a user namespace, where its address does not give it away.
#[test]
#[ignore = "needs root"]
fn another_user_cannot_attach_over_shared_memory() {
    let (role, host) = (Agent::role(), Host::new());
    let start = |wrapper: &str, settings: &str| {
        Agent::start(&role, &format!("{} {wrapper}", host.wrapper()), settings)
    };
    let mut owner = start("", "USER=4242");
    for (wrapper, settings) in [("", "USER=4243"), ("unshare --map-user=4242", "")] {
        assert_eq!(start(wrapper, settings).join(&mut owner), "tcp/lo");
        let error = start(wrapper, &format!("{settings} TLS=sm")).connect(&owner.address);
        assert!(error.contains("another user") || error.contains("of our user"), "{error}");
    }
    assert!(start("", "USER=4242").join(&mut owner).starts_with("shm/memory"));
}

/// `/dev/shm` and `/tmp` are new and tiny, and each child's mounts can be seen under `/proc`.
#[test]
#[ignore = "needs root"]
fn a_full_dev_shm_does_no_harm_and_a_kill_leaves_nothing_behind() {
    let (role, host) = (Agent::role(), Host::new());
    let script = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let text = "#!/bin/sh -e\nmount -t tmpfs -o size=1M none /dev/shm\n\
                head -c 1M /dev/zero >/dev/shm/full\nmount -t tmpfs none /tmp\nexec \"$@\"\n";
    fs::write(&script, text).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
    let wrapper = format!("{} unshare --mount --ipc sh -e {}", host.wrapper(), script.display());
    let keeper = Agent::start(&role, &wrapper, "");
    let inside = format!("nsenter --net --mount --ipc --target {}", keeper.child.id());
    let traces = || {
        let files = host.run(&format!("{inside} find /dev/shm /tmp"));
        let sockets = host.run("ss -Haxt exclude time-wait").lines().count();
        (files, host.run(&format!("{inside} ipcs")), sockets)
    };
    let at_rest = traces();

    for is_set_up in [false, true] {
        let [mut a, mut b] = [0, 1].map(|_| Agent::start(&role, &inside, ""));
        if is_set_up {
            assert!(a.join(&mut b).starts_with("shm/memory"));
            a.tell("flood");
            b.tell("drain");
        } else {
            b.child.stop();
            a.tell("connect");
            a.child.line.send(b.address.as_bytes());
        }
        idle(&[]);
        assert_ne!(traces(), at_rest);
        drop((a, b));
        progress_until(&[], || traces() == at_rest);
    }
}

#[test]
#[ignore = "needs root"]
fn every_kind_of_ipv6_host_connects() {
    let role = Agent::role();
    let lone = Host::new();
    lone.run("ip address delete 127.0.0.1/8 dev lo");
    let [mut a, mut b] = [0, 1].map(|_| Agent::start(&role, &lone.wrapper(), "TLS=tcp"));
    assert_eq!(a.join(&mut b), "tcp/lo");

    for addresses in [["fe80::1/64", "fe80::2/64"], ["10.77.0.1/24 fd77::1/64", "fd77::2/64"]] {
        let hosts = Host::pair(0);
        // The two ends of the link get different indices.
        hosts[0].link("spare0", &hosts[0], "spare1");
        hosts[0].link("link0", &hosts[1], "link0");
        for (host, addresses) in hosts.iter().zip(addresses) {
            for address in addresses.split(' ') {
                host.run(&format!("ip address add {address} dev link0 nodad"));
            }
            host.await_link("link0");
        }
        for order in [[0, 1], [1, 0]] {
            let [mut a, mut b] = order.map(|host| Agent::start(&role, &hosts[host].wrapper(), ""));
            assert_eq!(a.join(&mut b), "tcp/link0", "{addresses:?}");
        }
    }
}

/// The server's host takes nothing but one port, which it forwards to the listener's.
#[test]
#[ignore = "needs root"]
fn a_listener_behind_a_forwarder_needs_only_that_port() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    hosts[0].drop_incoming("iifname link0 meta l4proto tcp ct status ! dnat");
    hosts[0].run(
        "nft add table ip port_map ; add chain ip port_map in { type nat hook prerouting priority 0 ; } ; \
         add rule ip port_map in tcp dport 80 redirect to :13337",
    );
    let [mut server, mut client] =
        hosts.each_ref().map(|it| Agent::start(&role, &it.wrapper(), ""));
    server.ask("listen 0.0.0.0:13337");
    server.tell("accept");
    assert_eq!([client.ask("dial 10.77.0.1:80"), server.answer()], ["tcp/link0"; 2]);
    client.converse(&mut server);
}

#[test]
#[ignore = "needs root"]
fn running_out_of_ports_names_the_range_and_passes() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, mut b] = hosts.each_ref().map(|host| Agent::start(&role, &host.wrapper(), ""));
    let set_range = |last: u16| {
        let script = tempfile::NamedTempFile::new().unwrap();
        fs::write(&script, format!("40000 {last}")).unwrap();
        let (from, to) = (script.path().display(), "/proc/sys/net/ipv4/ip_local_port_range");
        hosts[0].run(&format!("dd status=none if={from} of={to}"));
    };
    // The first connection takes the one port, and the second finds none.
    set_range(40000);
    let mut first = Agent::start(&role, &hosts[0].wrapper(), "TCP_PORT_RANGE=13337");
    assert_eq!(first.connect(&b.address), "tcp/link0");
    let error = a.connect(&b.address);
    assert!(error.contains("net.ipv4.ip_local_port_range"), "{error}");
    set_range(40100);
    assert_eq!(a.join(&mut b), "tcp/link0");
}
