//! `UCX_ENCRYPT`: who is admitted, and what the network sees. The other modules run their protocols on
//! [`Setup::encrypted`].

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

use ucp::call::{Client, Server};
use ucp::{Address, Context, Features, Result, Worker};
use uct_verbs::simulated::{Adapter, Model};
use ucx_tests::*;

type Settings<'a> = &'a [(&'a str, &'a str)];

const MISMATCH: &str = "UCX_ENCRYPT is on at only one of the two ends";

fn worker(settings: Settings<'_>) -> Worker {
    Setup::tcp().context(settings).worker().unwrap()
}

/// Sends a message from a client to a server, at the address that `detour` gives for its listener.
fn visit_by(
    client: Settings<'_>,
    server: Settings<'_>,
    detour: impl FnOnce(SocketAddr) -> SocketAddr,
) -> Result<()> {
    let (client, server) = (worker(client), worker(server));
    let listener = server.listen("127.0.0.1:0".parse().unwrap())?;
    let endpoint = client.dial(detour(listener.local_address()))?;
    let (_send, mut accepted) = (endpoint.tag_send(pattern(1, 1 << 20), 1), None);
    let mut receive = server.tag_receive(vec![0; 1 << 20], 1);
    progress_until(&[&client, &server], || {
        if let Some(request) = listener.try_next().unwrap() {
            accepted = Some(server.accept(request).unwrap());
        }
        receive.test() || endpoint.status().is_err() && accepted.is_none()
    });
    accepted.as_ref().unwrap_or(&endpoint).status()?;
    assert_pattern(&receive.wait()?.buffer, 1);
    Ok(())
}

fn visit(client: Settings<'_>, server: Settings<'_>) -> Result<()> {
    visit_by(client, server, |address| address)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "no {cause:?} in: {error}");
}

#[test]
fn a_shared_key_admits_only_those_who_have_it() {
    let files = Authority::default();
    let (ours, other, authority) = (files.key("a"), files.key("b"), files.certificate());
    let server: Settings<'_> = &[("ENCRYPT_KEY", &ours)];
    visit(server, server).unwrap();
    assert_fails(visit(&[("ENCRYPT_KEY", &other)], server), "its key is not the one");
    let trusting = [("ENCRYPT_CA", &*authority), ("ENCRYPT_NAME", "a"), ("ENCRYPT_KEY", &other)];
    assert_fails(visit(&trusting, server), "it does not trust our key");
    assert_fails(visit(&[], server), MISMATCH);
    assert_fails(visit(server, &[]), MISMATCH);
    assert_fails(visit(&[("ENCRYPT", "y")], server), "client needs a key");
    assert_fails(visit(server, &[("ENCRYPT", "y")]), "a listener needs a key");
}

#[test]
fn an_authority_vouches_for_both_ends() {
    let (authority, stranger) = (Authority::default(), Authority::default());
    let paths = [authority.certificate(), authority.key("127.0.0.1"), authority.key("client")];
    let [trust, server, client] = paths.each_ref().map(String::as_str);
    let (trust, forged) = (("ENCRYPT_CA", trust), stranger.key("127.0.0.1"));
    let [server, client, forged] =
        [server, client, &forged].map(|key| [trust, ("ENCRYPT_KEY", key)]);
    visit(&client, &server).unwrap();
    assert_fails(visit(&forged, &server), "it does not trust our key");
    assert_fails(visit(&client, &forged), "its certificate does not pass");
    assert_fails(visit(&server, &client), "its certificate is for another name");
    visit(&[trust, server[1], ("ENCRYPT_NAME", "client")], &client).unwrap();
    assert_fails(visit(&[trust], &server), "it asks for a certificate");
    visit(&[trust], &[trust, server[1], ("ENCRYPT_ANY_CLIENT", "y")]).unwrap();
}

#[tokio::test]
async fn a_call_checks_the_host_name_that_was_dialled() {
    let authority = Authority::default();
    let (trust, key) = (authority.certificate(), authority.key("localhost"));
    let config = config(&[("ENCRYPT_CA", &trust), ("ENCRYPT_KEY", &key)]);
    let context = Context::builder().config(config).features(Features::all()).build().unwrap();
    let server = Server::bind(&context, "127.0.0.1:0".parse().unwrap()).unwrap();
    let address = server.local_address();
    tokio::spawn(async move { server.accept().await.unwrap().next().await.unwrap().reply("yes") });
    assert_fails(Client::connect(&context, address).await, "for another name");
    let client = Client::connect(&context, format!("localhost:{}", address.port())).await.unwrap();
    assert_eq!(client.call(0, "", PATIENCE).await.unwrap(), "yes");
}

#[test]
fn key_files_are_read_as_saved_or_refused_with_the_cause() {
    let files = Authority::default();
    let [text, other] = ["a", "b"].map(|name| std::fs::read_to_string(files.key(name)).unwrap());
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let paths = [files.write("unix", &text), files.write("windows", windows)];
    visit(&[("ENCRYPT_KEY", &paths[0])], &[("ENCRYPT_KEY", &paths[1])]).unwrap();

    let (certificate, key) = text.split_at(text.find("-----BEGIN PRIVATE").unwrap());
    for (path, cause) in [
        (files.write("certificate", certificate), "it has no private key"),
        (files.write("key", key), "it has no certificate"),
        (files.write("mixed", format!("{key}{other}")), "not that of its key"),
        ("/no/such/file".to_owned(), "No such file"),
        ("/dev/zero".to_owned(), "too large"),
    ] {
        assert_fails(context(&[("ENCRYPT_KEY", &path)]), cause);
    }
}

#[test]
fn workers_that_differ_do_not_connect() {
    let [a, clear] = ["y", "n"].map(|value| worker(&[("ENCRYPT", value)]));
    let reach = |from: &Worker, address: &Address| from.connect(address)?.report();
    assert_fails(reach(&a, clear.address()), MISMATCH);
    assert_fails(reach(&clear, a.address()), MISMATCH);
}

#[test]
fn a_changed_byte_fails_the_connection() {
    let key = Authority::default();
    let path = key.key("a");
    let corrupt = |server: SocketAddr| {
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = proxy.local_addr().unwrap();
        std::thread::spawn(move || {
            let (client, server) = (proxy.accept().unwrap().0, TcpStream::connect(server).unwrap());
            std::thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut &server, &mut &client));
                let mut byte = [0];
                std::io::copy(&mut (&client).take(300_000), &mut &server).unwrap();
                (&client)
                    .read_exact(&mut byte)
                    .and_then(|()| (&server).write_all(&[!byte[0]]))
                    .unwrap();
                let _ = std::io::copy(&mut &client, &mut &server);
                let _ = server.shutdown(Shutdown::Both);
            });
        });
        address
    };
    let settings: Settings<'_> = &[("ENCRYPT_KEY", &path)];
    assert_fails(visit_by(settings, settings, corrupt), "the data was changed on its way");
}

#[test]
fn an_adapter_is_used_only_if_it_is_named() {
    with_linked_transports(|| {
        let _adapter = Adapter::plug_in(Model::default());
        let settings = [("TLS", "rc_verbs,tcp"), ("NET_DEVICES", "sim0:1,lo"), ("ENCRYPT", "y")];
        let open = |except| context(&[&settings[..], &[("ENCRYPT_EXCEPT", except)]].concat());
        let transports = |context: &Context| -> Vec<_> {
            context.resources().iter().map(|it| it.transport.clone()).collect()
        };
        let closed = open("ud").unwrap();
        assert_eq!(transports(&closed), ["tcp"]);
        let says_how =
            |it: &ucp::report::Rejection| it.reason.contains("UCX_ENCRYPT_EXCEPT=rc_verbs");
        assert!(closed.rejections().iter().any(says_how));
        assert_eq!(transports(&open("rc").unwrap()), ["rc_verbs", "tcp"]);
        ["all", "^ud"].into_iter().for_each(|it| assert_fails(open(it), "by name"));
    });
}

/// Which of the things that must stay secret a capture shows.
fn exposed(settings: &str, role: &Role) -> [bool; 4] {
    let hosts = Host::pair(2);
    let capture = Capture::start(&hosts[0]);
    let [mut a, mut b, mut client] =
        [0, 1, 0].map(|it| Agent::start(role, &hosts[it].wrapper(), settings));
    assert_eq!(a.join(&mut b), "tcp/link0 tcp/link1");
    b.ask("listen 10.77.0.2:13337");
    b.tell("accept");
    assert_eq!([client.ask("dial 10.77.0.2:13337"), b.answer()], ["tcp/link0"; 2]);
    client.converse(&mut b);
    let packets = capture.finish();
    assert!(packets.len() > 4 << 20, "only {} bytes were captured", packets.len());
    let token = u64::from_le_bytes(b.address.as_bytes()[20..28].try_into().unwrap());
    let (token, name) = (postcard::to_stdvec(&token).unwrap(), b.address.to_string());
    let secrets = [&pattern(1, 4096)[4080..], &token, name.as_bytes(), b"UCRC\x02\0"];
    secrets.map(|secret| memchr::memmem::find(&packets, secret).is_some())
}

#[test]
#[ignore = "needs root"]
fn no_data_token_or_handshake_crosses_the_network_in_clear() {
    let (role, files) = (Agent::role(), Authority::default());
    assert_eq!(exposed("", &role), [true; 4]);
    assert_eq!(exposed(&format!("ENCRYPT_KEY={}", files.key("a")), &role), [false; 4]);
}

#[test]
#[ignore = "needs root"]
fn a_worker_must_have_the_key_that_its_address_names() {
    let (role, hosts) = (Agent::role(), Host::pair(1));
    let [mut a, b] = hosts.each_ref().map(|host| Agent::start(&role, &host.wrapper(), "ENCRYPT=y"));
    // After the envelope's header come the worker's id, the token, a flag and the pin.
    let mut bytes = b.address.as_bytes().to_vec();
    bytes[12 + 8 + 16 + 1] ^= 1;
    let checksum = crc32fast::hash(&bytes[12..]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    let error = a.connect(&Address::from_bytes(&bytes).unwrap());
    assert!(error.contains("its key is not the one in its address"), "{error}");
    assert_eq!(a.connect(&b.address), "tcp/link0");
}
