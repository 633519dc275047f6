//! A client and a server: connecting, rejecting other programs, and the exit of either.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::support::{Running, TIMEOUT, eventually, perftest, run, signal, status};

const GREETING: &[u8] = b"ucx-rs perftest\x05";

fn local_server(settings: &str) -> (Running, u16) {
    Running::server(perftest(&format!("{settings} --listen=127.0.0.1 -p 0")))
}

fn client(port: u16, line: &str) -> std::process::Command {
    perftest(&format!("127.0.0.1 -p {port} {line}"))
}

/// Runs a test against `server`, which must then exit.
#[track_caller]
fn serve(server: Running, host: &str, port: u16) -> String {
    let line = format!("{host} -p {port} -t tag_bw -s 100 -n 200 -w 5 -V -f -v");
    let client = run(perftest(&line)).succeeded();
    assert_eq!((client.stdout.lines().count(), client.column("iterations")), (2, 200.0));
    let server = server.end().succeeded();
    assert!(
        server.stdout.is_empty() && server.stderr.contains("tag_bw of 100 bytes"),
        "{server:#?}"
    );
    server.stderr
}

fn dial(port: u16) -> TcpStream {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn a_port_with_no_host_makes_a_server_that_runs_the_clients_test() {
    let (server, port) = Running::server(perftest("-t put_lat -x posix -d memory -n 5 -p 0 -f -v"));
    serve(server, "localhost", port);
}

#[test]
fn listen_no_test_and_ucxs_name_each_make_a_server_on_the_default_port() {
    let mut renamed = perftest("-t get");
    renamed.arg0("ucx_perftest");
    for command in [perftest("-t get --listen"), perftest(""), renamed] {
        let mut server = Running::start(command);
        // If another program has the port, the failed attempt to listen shows the role too.
        match server.stderr.find("port 13337").starts_with("Waiting") {
            true => drop(serve(server, "127.0.0.1", 13337)),
            false => drop(server.end().failed(&["cannot listen on port 13337"])),
        }
    }
}

#[test]
fn the_sides_meet_over_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this host has no ::1");
    }
    for (flags, host) in [("", "::1"), ("-6", "[::1] -6"), ("--listen=::1", "::1")] {
        let (server, port) = Running::server(perftest(&format!("-p 0 {flags}")));
        serve(server, host, port);
    }
}

#[test]
fn other_programs_are_dropped_and_the_server_keeps_waiting() {
    let (server, port) = local_server("");
    let absurd_length = [GREETING, &[0xff; 4]].concat();
    let nonsense = [GREETING, &[2, 0, 0, 0, 0x7f, 0x7f]].concat();
    for words in [b"GET / HTTP/1.0\r\n\r\n", &b"ucx-rs perftest\x09"[..], &absurd_length, &nonsense]
    {
        let mut other_program = dial(port);
        other_program.write_all(words).unwrap();
        let end = other_program.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    drop(dial(port));
    let silent: Vec<_> = (0..100).map(|_| dial(port)).collect();
    (&silent[99]).write_all(&GREETING[..5]).unwrap();

    let notes = serve(server, "127.0.0.1", port);
    for reason in ["GET / HTTP", "version 9", "4294967295 bytes", "damaged", "hung up"] {
        assert!(notes.contains(reason), "no {reason:?} in {notes}");
    }
}

#[test]
fn the_server_refuses_to_allocate_whatever_it_is_asked_for() {
    let (server, port) = local_server("");
    // This encodes a request for one size with no segments, its windows and threads, and zeros.
    let start = (0u8, "tag_bw", vec![1u64 << 50], [0u8; 6], 32u64, 127u64, 1u64);
    let request = postcard::to_stdvec(&(start, [0u8; 22])).unwrap();
    let mut client = dial(port);
    client
        .write_all(&[GREETING, &(request.len() as u32).to_le_bytes(), &request].concat())
        .unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut answer = Vec::new();
    client.read_to_end(&mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("above the limit"));
    server.end().failed(&["1125899906842624 bytes", "above the limit"]);
}

#[test]
fn a_wrong_or_silent_server_is_an_error() {
    for (answer, reason) in [
        (&b"SSH-2.0-OpenSSH_9.2p1\r\n"[..], "it said \"SSH-2.0"),
        (b"ucx-rs perftest\x09", "version 9 of the protocol, not 5"),
        (b"", "silent for 5 seconds"),
    ] {
        let (listener, port) = listen();
        let client = Running::start(client(port, "-t tag_lat"));
        listener.set_nonblocking(true).unwrap();
        let mut accepted = None;
        eventually("the client", || {
            accepted = listener.accept().ok();
            accepted.is_some()
        });
        let (mut stream, _) = accepted.unwrap();
        stream.write_all(answer).unwrap();
        client.end().failed(&[&format!("127.0.0.1:{port} is not a server"), reason]);
    }
}

#[test]
fn a_client_waits_for_its_server() {
    // Two sockets that allow reuse may have one port, while only one of them listens.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    let mut early = Running::start(client(port, "-t tag_lat -n 10 -w 1"));
    early.stderr.find("for the server at");
    run(perftest(&format!("--listen=127.0.0.1 -p {port}"))).succeeded();
    early.end().succeeded().printed(&["Final:"]);
}

#[test]
fn an_absent_server_and_a_taken_port_are_errors() {
    // A bound socket that does not listen refuses connections, and keeps others off the port.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    let place = format!("cannot reach the server at 127.0.0.1:{port}");
    run(client(port, "-t tag_lat --join-timeout 200ms")).failed(&[&place, "refused"]);
    run(client(port, "-t tag_lat -6")).failed(&["no IPv6 address"]);
    run(perftest(&format!("--listen=127.0.0.1 -p {port}"))).failed(&["cannot listen", "in use"]);
}

#[test]
fn a_failure_on_one_side_reaches_both() {
    let (server, port) = local_server("UCX_TLS=tcp");
    run(client(port, "-t put_lat -x shm")).failed(&["the server failed", "no transport \"shm\""]);
    server.end().failed(&["UCX_TLS=tcp leaves it out"]);

    let (server, port) = local_server("UCX_TLS=tcp");
    run(client(port, "UCX_TLS=shm -t tag_lat")).failed(&["cannot reach"]);
    server.end().failed(&["cannot reach"]);
}

/// An endless test for each way of waiting, and for never waiting.
const ENDLESS: [&str; 12] = [
    "-t put_lat",
    "-t put_bw",
    "-t am_bw",
    "-t tag_bw -s 1M",
    "-t tag_lat UCX_TLS=tcp",
    "-t ucp_get UCX_TLS=tcp",
    "-t add_lat -o",
    "-t ucp_fadd -o",
    "-t tag_sync_lat -E sleep",
    "-t ucp_put_bw -E sleep UCX_TLS=tcp",
    "-t stream_bw -r recv_data",
    "-t tag_lat -T 2",
];

#[track_caller]
fn assert_reports_loss(survivor: Running, lost: &str) {
    survivor.end().failed(&[&format!("the {lost} went away")]);
}

#[test]
fn when_either_side_is_killed_the_other_fails() {
    for (line, kills_server) in ENDLESS.into_iter().flat_map(|line| [(line, true), (line, false)]) {
        let (mut server, port) = local_server("");
        let mut client = Running::start(client(port, &format!("{line} -n 0 -w 0")));
        server.stderr.find("Serving");
        client.stdout.find("Stage");
        thread::sleep(Duration::from_millis(100));
        if kills_server {
            drop(server);
            assert_reports_loss(client, "server");
        } else {
            drop(client);
            assert_reports_loss(server, "client");
        }
    }
}

#[test]
fn a_client_and_its_own_peer_do_not_outlive_each_other() {
    for line in ["-t put_bw", "-t tag_lat UCX_TLS=tcp"] {
        let start = || {
            let mut client = Running::start(perftest(&format!("{line} -n 0")));
            client.stdout.find("Stage");
            let [peer] = client.children()[..] else { panic!("{line}: not one peer") };
            (client, peer)
        };
        let (client, peer) = start();
        signal(peer, Signal::KILL);
        assert_reports_loss(client, "server");
        assert_eq!(status(peer, "State"), None);

        // The peer must die even if it is stopped, and so cannot see its socket close.
        let (client, peer) = start();
        signal(peer, Signal::STOP);
        drop(client);
        eventually("the peer to die", || {
            status(peer, "State").is_none_or(|it| it.starts_with('Z'))
        });
    }
}

/// A relay stops the server just as it reports that it is ready. The client's sends then all fit
/// in its window and complete at once, but the run must last until the server goes on.
#[test]
fn the_clock_runs_until_the_receiver_confirms() {
    const READY: &[u8] = &[1, 0, 0, 0, 4];
    for test in [
        "tag_bw",
        "ucp_am_bw",
        "am_bw",
        "stream_bw",
        "ucp_put_bw UCX_TLS=tcp",
        "ucp_add UCX_TLS=tcp",
    ] {
        let (server, port) = local_server("");
        let (relay, relay_port) = listen();
        let id = server.id();
        thread::spawn(move || -> io::Result<u64> {
            let (mut client, mut server) = (relay.accept()?.0, dial(port));
            let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || io::copy(&mut from, &mut to));
            let mut bytes = [0; 4096];
            while let count @ 1.. = server.read(&mut bytes)? {
                if bytes[..count].ends_with(READY) {
                    signal(id, Signal::STOP);
                    eventually("the stop", || {
                        status(id, "State").is_some_and(|it| it.starts_with('T'))
                    });
                    client.write_all(&bytes[..count])?;
                    thread::sleep(Duration::from_secs(1));
                    signal(id, Signal::CONT);
                    break;
                }
                client.write_all(&bytes[..count])?;
            }
            io::copy(&mut server, &mut client)
        });
        let ended =
            run(client(relay_port, &format!("-t {test} -n 10 -O 64 -w 0 -f -v"))).succeeded();
        let seconds = ended.column("overall_lat") * 10.0 / 1e6;
        assert!(seconds > 0.25, "{ended:#?}");
        server.end().succeeded();
    }
}

#[test]
fn with_keep_listening_a_server_outlives_its_clients() {
    let (mut server, port) = local_server("--keep-listening");
    let mut killed = Running::start(client(port, "-t tag_lat -n 0"));
    killed.stdout.find("[thread 0]");
    drop(killed);
    for count in [20, 30] {
        server.stderr.find(&format!("Waiting for a client on port {port}"));
        let ended = run(client(port, &format!("-t tag_lat -w 0 -n {count} --json"))).succeeded();
        assert_eq!(ended.results()[0]["iterations"], count);
    }
    server.stderr.find("Waiting");
    run(perftest(&format!("--keep-listening --listen=127.0.0.1 -p {port}")))
        .failed(&["cannot listen"]);
}
