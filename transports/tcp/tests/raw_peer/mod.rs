//! Cases that only a peer which writes raw bytes to the socket can produce.

use std::io::Write;
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ucs::config::Config;
use uct::{EndpointId, Event, Events, Interface, Plugin};

const ID: EndpointId = EndpointId(0);
const TIMEOUT: Duration = Duration::from_secs(20);

/// An interface with one endpoint, and the other end of its socket.
fn connect() -> (Interface, TcpStream) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    peer.set_nodelay(true).unwrap();
    let (socket, _) = listener.accept().unwrap();
    socket.set_nonblocking(true).unwrap();

    let settings = Config::default();
    // SAFETY: `export_plugin!` made the entry point.
    let plugin = unsafe { Plugin::linked(uct_tcp::uct_plugin_tcp) }.unwrap();
    let domain = plugin.open("lo", &settings).unwrap();
    let (mut interface, connector) = domain.open_interface(true, &settings).unwrap();
    let (_, mut offer) = connector.offer(&[]).unwrap();
    offer.descriptors.push(OwnedFd::from(socket).into());
    interface.attach(ID, connector.accept(&[], offer).unwrap().0).unwrap();
    (interface, peer)
}

fn header(length: u32) -> Vec<u8> {
    u128::from(length).to_le_bytes().to_vec()
}

fn with_next_event(interface: &mut Interface, check: impl FnOnce(Event<'_>)) {
    let (mut events, deadline) = (Events::default(), Instant::now() + TIMEOUT);
    while events.is_empty() {
        assert!(Instant::now() < deadline, "no event came");
        interface.progress(&mut events).unwrap();
    }
    // SAFETY: The event is used before the next call on the interface.
    check(unsafe { events.get(0) }.unwrap().1);
}

#[test]
fn the_end_of_a_body_that_was_read_ahead_prevents_sleep() {
    let (mut interface, mut peer) = connect();
    peer.write_all(&[header(10_064), vec![1; 64]].concat()).unwrap();
    with_next_event(&mut interface, |event| {
        assert!(matches!(event, Event::Message(start) if start.remaining == 10_000), "{event:?}");
    });

    peer.write_all(&[2; 10_000]).unwrap();
    let (mut missing, deadline) = (9990, Instant::now() + TIMEOUT);
    while missing > 0 {
        assert!(Instant::now() < deadline, "the body did not come");
        missing -= interface.read_body(ID, &mut vec![MaybeUninit::uninit(); missing]).unwrap();
    }
    assert!(!interface.arm().unwrap(), "the socket is empty, so nothing would end that sleep");
    assert_eq!(interface.read_body(ID, &mut [MaybeUninit::uninit(); 10]), Ok(10));
}

#[test]
fn a_frame_above_the_limit_fails_the_endpoint() {
    let (mut interface, mut peer) = connect();
    peer.write_all(&header(0xff_ffff)).unwrap();
    with_next_event(&mut interface, |event| {
        let Event::Failed(error) = event else { panic!("{event:?}") };
        assert!(error.message().starts_with("the peer's frame: a message of 16777215"), "{error}");
    });
}
