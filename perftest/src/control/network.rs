//! Connecting a client to a server over TCP, and rejecting other programs that connect.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, TcpKeepalive, Type};
use ucp::tls::{Encryption, MISMATCH, Session};
use ucs::config::Config;
use ucs::{Error, OsContext, Result, error};

use super::{Control, Link, Request, await_input};
use crate::base::{console, interrupt};
use crate::options::Side;
use crate::options::plan::MAX_PROCESSES;

/// Each side's first bytes. The last byte is the version of the control protocol.
pub(super) const GREETING: &[u8; 16] = b"ucx-rs perftest\x05";

/// The time allowed for connecting, and again for the greeting.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The most connections that may be in their handshake. A new one evicts the oldest.
const MAX_HANDSHAKES: usize = 64;

/// Connects to the server, which may take `timeout` to begin listening.
pub(crate) fn connect(
    host: &str,
    port: u16,
    ipv6_only: bool,
    timeout: Duration,
) -> Result<Control> {
    let mut addresses = resolve(host, port)?;
    addresses.retain(|address| address.is_ipv6() || !ipv6_only);
    if addresses.is_empty() {
        return Err(error!(Unreachable, "{host:?} has no IPv6 address (-6)"));
    }
    let advice = format!("start it there with `ucx-perftest -p {port}`");
    let announce = |why: &str| {
        console::note(format_args!("Waiting up to {timeout:?} for the server at {why}; {advice}"));
    };
    let give_up = |why| error!(Unreachable, "cannot reach the server at {why}; {advice}");
    Ok(Control::new(reach(host, &addresses, timeout, announce, give_up)?, Side::Server))
}

/// Connects to the leader of a plan at `HOST:PORT`, which may take `timeout` to begin listening.
pub(crate) fn await_leader(address: &str, timeout: Duration) -> Result<Link> {
    let (host, port) = split(address)?;
    let give_up = |why| error!(Unreachable, "no leader after {timeout:?} at {why}");
    reach(host, &resolve(host, port)?, timeout, |_| {}, give_up)
}

/// Dials until one of the `addresses` of `host` answers, and greets it. `announce` is told of the first failure
/// if there is time for another try, and `give_up` of the last.
fn reach(
    host: &str,
    addresses: &[SocketAddr],
    timeout: Duration,
    announce: impl FnOnce(&str),
    give_up: impl FnOnce(String) -> Error,
) -> Result<Link> {
    let (session, start, mut announce) = (session_to(host)?, Instant::now(), Some(announce));
    loop {
        match dial(addresses) {
            Ok(answered) => return greet(answered, session),
            Err(why) if start.elapsed() >= timeout => return Err(give_up(why)),
            Err(why) => announce.take().into_iter().for_each(|announce| announce(&why)),
        }
        std::thread::sleep(Duration::from_millis(100));
        interrupt::check()?;
    }
}

fn session_to(host: &str) -> Result<Option<Session>> {
    Encryption::read(&Config::from_env()?)?.map(|it| it.to_listener(host)).transpose()
}

fn split(address: &str) -> Result<(&str, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    parts.ok_or_else(|| error!(InvalidParam, "--leader {address:?} is not HOST:PORT"))
}

fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (unbracketed(host), port).to_socket_addrs();
    Ok(found.or_cannot(format!("find the host {host:?}"))?.collect())
}

fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

/// Connects to the first address that answers. An error lists each address with its failure.
fn dial(addresses: &[SocketAddr]) -> Result<(Socket, SocketAddr), String> {
    let mut failures = Vec::new();
    for &address in addresses {
        let dial =
            |socket: Socket| socket.connect_timeout(&address.into(), TIMEOUT).map(|()| socket);
        match Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(dial) {
            Ok(socket) => return Ok((socket, address)),
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    Err(failures.join("; "))
}

fn greet((socket, address): (Socket, SocketAddr), session: Option<Session>) -> Result<Link> {
    let mut server = Handshake::new(Link::new(socket, session), address);
    let address = server.address;
    let wrong = |error: Error| {
        if error.message() == MISMATCH || error.message().starts_with("TLS") {
            return error.context(format_args!("cannot use the server at {address}"));
        }
        let advice = "both sides must be the same ucx-perftest, and neither can be UCX's";
        error!(Rejected, "{address} is not a server for this program: {error}; {advice}")
    };
    server.link.write(GREETING).map_err(wrong)?;
    while !server.has_greeted().map_err(wrong)? {
        await_input([&server.link], Some(server.deadline))?;
    }
    server.into_link()
}

/// The listening socket of a server or of a plan's leader, with its unfinished handshakes.
pub(crate) struct Listener {
    socket: Socket,
    handshakes: VecDeque<Handshake>,
    encryption: Option<Encryption>,
}

impl Listener {
    /// Listens on `ip`, or else on every address of the families that the host has.
    pub(crate) fn bind(ip: Option<IpAddr>, port: u16, ipv6_only: bool) -> Result<Self> {
        let bind = |ip: IpAddr| -> io::Result<Socket> {
            let address = SocketAddr::new(ip, port);
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if ip.is_ipv6() {
                socket.set_only_v6(ipv6_only)?;
            }
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            socket.listen(MAX_PROCESSES as i32).map(|()| socket)
        };
        let socket = match bind(ip.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
            Err(_) if ip.is_none() && !ipv6_only => bind(Ipv4Addr::UNSPECIFIED.into()),
            result => result,
        };
        let place = ip.map(|ip| format!(" of {ip}")).unwrap_or_default();
        let socket = socket.or_cannot(format!("listen on port {port}{place}"))?;
        let encryption = Encryption::read(&Config::from_env()?)?;
        encryption.as_ref().map(Encryption::as_listener).transpose()?;
        Ok(Self { socket, handshakes: VecDeque::new(), encryption })
    }

    /// Listens at the address of `--leader`. For a host name that means every address, because the
    /// name may resolve differently here than on the other hosts.
    pub(crate) fn for_leader(address: &str) -> Result<Self> {
        let (host, port) = split(address)?;
        let ip = if host == "localhost" { "127.0.0.1" } else { unbracketed(host) }.parse().ok();
        Self::bind(ip, port, false).map_err(|error| error.context("--leader"))
    }

    pub(crate) fn port(&self) -> Result<u16> {
        let address = self.socket.local_addr().or_cannot("read the port")?;
        Ok(address.as_socket().map_or(0, |address| address.port()))
    }

    pub(crate) fn accept(mut self) -> Result<(Control, Request)> {
        loop {
            let Some((socket, address)) = self.accept_next(None)? else { continue };
            let mut control = Control::new(socket, Side::Client);
            match control.receive_request(TIMEOUT) {
                Ok(request) => return Ok((control, request)),
                Err(error) => console::note(format_args!("Dropped {address}: {error}")),
            }
        }
    }

    /// Waits for any input or for `deadline`, and returns a peer that has greeted, if there is one.
    /// Other programs are dropped, and a silent connection does not delay the rest.
    pub(crate) fn accept_next(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<Option<(Link, SocketAddr)>> {
        let sockets =
            self.handshakes.iter().map(|handshake| &handshake.link.socket).chain([&self.socket]);
        await_input(
            sockets,
            self.handshakes.front().map(|it| it.deadline).into_iter().chain(deadline).min(),
        )?;
        let mut greeted = None;
        for mut handshake in std::mem::take(&mut self.handshakes) {
            let address = handshake.address;
            let outcome = match if greeted.is_some() { Ok(false) } else { handshake.has_greeted() }
            {
                Ok(false) => {
                    self.handshakes.push_back(handshake);
                    continue;
                }
                Ok(true) => handshake.answer(),
                Err(error) => Err(handshake.reject(error)),
            };
            match outcome {
                Ok(socket) => greeted = Some((socket, address)),
                Err(error) => console::note(format_args!("Dropped {address}: {error}")),
            }
        }
        if let Some(handshake) = self.next_handshake()? {
            self.handshakes.drain(..self.handshakes.len().saturating_sub(MAX_HANDSHAKES - 1));
            self.handshakes.push_back(handshake);
        }
        Ok(greeted)
    }

    fn next_handshake(&self) -> Result<Option<Handshake>> {
        match self.socket.accept() {
            Ok((socket, address)) => {
                let session = self.encryption.as_ref().map(Encryption::as_listener).transpose()?;
                Ok(address.as_socket().map(|from| Handshake::new(Link::new(socket, session), from)))
            }
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::ConnectionAborted => Ok(None),
                _ => Err(Error::os("accept a connection", error)),
            },
        }
    }
}

/// A connection whose peer has not finished its greeting.
pub(super) struct Handshake {
    link: Link,
    address: SocketAddr,
    deadline: Instant,
    received: Vec<u8>,
}

impl Handshake {
    pub(super) fn new(link: Link, mut address: SocketAddr) -> Self {
        address.set_ip(address.ip().to_canonical());
        Self { link, address, deadline: Instant::now() + TIMEOUT, received: Vec::new() }
    }

    /// Reads what has come of the greeting, without waiting.
    pub(super) fn has_greeted(&mut self) -> Result<bool> {
        if await_input([&self.link], Some(Instant::now()))? {
            let rest = GREETING.len() - self.received.len();
            self.link.read(&mut self.received, rest)?;
        }
        match self.other_version() {
            _ if self.received == GREETING => Ok(true),
            Some(theirs) => {
                let ours = GREETING[GREETING.len() - 1];
                Err(error!(Rejected, "it speaks version {theirs} of the protocol, not {ours}"))
            }
            None if Session::is_start(&self.received) => Err(error!(Rejected, "{MISMATCH}")),
            None if !GREETING.starts_with(&self.received) => {
                Err(error!(Rejected, "it said \"{}\"", self.received.escape_ascii()))
            }
            None if Instant::now() >= self.deadline => {
                Err(error!(TimedOut, "it was silent for {} seconds", TIMEOUT.as_secs()))
            }
            None => Ok(false),
        }
    }

    fn other_version(&self) -> Option<u8> {
        self.received.strip_prefix(&GREETING[..GREETING.len() - 1])?.first().copied()
    }

    /// Sends our greeting to a client of another version, or with TLS, so that its error can name the cause.
    fn reject(self, reason: Error) -> Error {
        if self.other_version().is_some() || Session::is_start(&self.received) {
            let _ = self.link.write(GREETING);
        }
        reason
    }

    fn answer(self) -> Result<Link> {
        self.link.write(GREETING)?;
        self.into_link()
    }

    fn into_link(self) -> Result<Link> {
        let socket = &self.link.socket;
        // Use keepalives, because a host that crashes sends no FIN.
        let second = Duration::from_secs(1);
        let keepalive = TcpKeepalive::new().with_time(2 * second).with_interval(second);
        socket
            .set_tcp_keepalive(&keepalive)
            .and_then(|()| socket.set_tcp_user_timeout(Some(2 * TIMEOUT)))
            .and_then(|()| socket.set_tcp_nodelay(true))
            .or_cannot("set up the control connection")?;
        Ok(self.link)
    }
}
