//! How a client and a server find each other over TCP, and tell each other from strangers.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, TcpKeepalive, Type};
use ucs::{Error, OsContext, Result, error};

use super::{Control, Request, await_input};
use crate::console;
use crate::parameters::Side;

/// Each side's first bytes. The last is the version of all that follows.
pub(super) const GREETING: &[u8; 16] = b"ucx-rs perftest\x03";

/// The time allowed for connecting, and again for the greeting.
const PATIENCE: Duration = Duration::from_secs(5);

/// The most connections that may be waiting to greet. The oldest makes way for a new one.
const MAX_CALLERS: usize = 64;

/// Connects to the server, at the first of its addresses that answers.
pub(crate) fn connect(host: &str, port: u16, ipv6_only: bool) -> Result<Control> {
    let name = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let addresses = (name, port).to_socket_addrs().or_cannot(format!("find the host {host:?}"))?;
    let mut failures = Vec::new();
    for address in addresses.filter(|address| address.is_ipv6() || !ipv6_only) {
        let dial =
            |socket: Socket| socket.connect_timeout(&address.into(), PATIENCE).map(|()| socket);
        match Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(dial) {
            Ok(socket) => return greet(Caller::new(socket, address)),
            Err(error) => failures.push(format!("{address}: {error}")),
        }
    }
    Err(match failures.join("; ") {
        none if none.is_empty() => error!(Unreachable, "{host:?} has no IPv6 address (-6)"),
        failures => error!(
            Unreachable,
            "cannot reach the server at {failures}; start it there with `ucx-perftest -p {port}`"
        ),
    })
}

fn greet(mut server: Caller) -> Result<Control> {
    let address = server.address;
    let wrong = |error: Error| {
        let advice = "both sides must be the same ucx-perftest, and neither can be UCX's";
        error!(Rejected, "{address} is not a server for this program: {error}; {advice}")
    };
    server.socket.write_all(GREETING).or_cannot("greet it").map_err(wrong)?;
    while !server.has_greeted().map_err(wrong)? {
        await_input([&server.socket], Some(server.deadline))?;
    }
    server.into_control(Side::Server)
}

/// A server that has no client yet.
pub(crate) struct Listener(Socket);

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
            socket.listen(MAX_CALLERS as i32).map(|()| socket)
        };
        let socket = match bind(ip.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
            Err(_) if ip.is_none() && !ipv6_only => bind(Ipv4Addr::UNSPECIFIED.into()),
            result => result,
        };
        let place = ip.map(|ip| format!(" of {ip}")).unwrap_or_default();
        socket.map(Self).or_cannot(format!("listen on port {port}{place} (-p)"))
    }

    pub(crate) fn port(&self) -> Result<u16> {
        let address = self.0.local_addr().or_cannot("read the port")?;
        Ok(address.as_socket().map_or(0, |address| address.port()))
    }

    /// Waits for a client and its request. Whoever else connects is dropped, and a silent one
    /// holds nobody up.
    pub(crate) fn accept(self) -> Result<(Control, Request)> {
        let mut callers = VecDeque::<Caller>::new();
        loop {
            let sockets = callers.iter().map(|caller| &caller.socket).chain([&self.0]);
            await_input(sockets, callers.front().map(|oldest| oldest.deadline))?;
            for mut caller in std::mem::take(&mut callers) {
                let address = caller.address;
                let outcome = match caller.has_greeted() {
                    Ok(false) => {
                        callers.push_back(caller);
                        continue;
                    }
                    Ok(true) => caller.into_client(),
                    Err(error) => Err(caller.turn_away(error)),
                };
                match outcome {
                    Ok(client) => return Ok(client),
                    Err(error) => console::note(format_args!("Dropped {address}: {error}")),
                }
            }
            if let Some(caller) = self.next_caller()? {
                callers.drain(..callers.len().saturating_sub(MAX_CALLERS - 1));
                callers.push_back(caller);
            }
        }
    }

    fn next_caller(&self) -> Result<Option<Caller>> {
        match self.0.accept() {
            Ok((socket, address)) => Ok(address.as_socket().map(|from| Caller::new(socket, from))),
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::ConnectionAborted => Ok(None),
                _ => Err(Error::os("accept a connection", error)),
            },
        }
    }
}

/// The other end of a connection, until it has greeted.
pub(super) struct Caller {
    socket: Socket,
    address: SocketAddr,
    deadline: Instant,
    heard: Vec<u8>,
}

impl Caller {
    pub(super) fn new(socket: Socket, mut address: SocketAddr) -> Self {
        address.set_ip(address.ip().to_canonical());
        Self { socket, address, deadline: Instant::now() + PATIENCE, heard: Vec::new() }
    }

    /// Reads what has come of the greeting, without waiting.
    pub(super) fn has_greeted(&mut self) -> Result<bool> {
        if await_input([&self.socket], Some(Instant::now()))? {
            let bytes = &mut [0; GREETING.len()][self.heard.len()..];
            match self.socket.read(bytes) {
                Ok(0) | Err(_) => return Err(error!(Rejected, "it hung up")),
                Ok(count) => self.heard.extend(&bytes[..count]),
            }
        }
        match self.other_version() {
            _ if self.heard == GREETING => Ok(true),
            Some(theirs) => {
                let ours = GREETING[GREETING.len() - 1];
                Err(error!(Rejected, "it speaks version {theirs} of the protocol, not {ours}"))
            }
            None if !GREETING.starts_with(&self.heard) => {
                Err(error!(Rejected, "it said \"{}\"", self.heard.escape_ascii()))
            }
            None if Instant::now() >= self.deadline => {
                Err(error!(TimedOut, "it was silent for {} seconds", PATIENCE.as_secs()))
            }
            None => Ok(false),
        }
    }

    fn other_version(&self) -> Option<u8> {
        self.heard.strip_prefix(&GREETING[..GREETING.len() - 1])?.first().copied()
    }

    /// A client of another version is told ours, so that it can name both.
    fn turn_away(mut self, reason: Error) -> Error {
        if self.other_version().is_some() {
            let _ = self.socket.write_all(GREETING);
        }
        reason
    }

    fn into_client(mut self) -> Result<(Control, Request)> {
        self.socket.write_all(GREETING).or_cannot("greet it")?;
        let mut control = self.into_control(Side::Client)?;
        let request = control.receive_request(PATIENCE)?;
        Ok((control, request))
    }

    fn into_control(self, peer: Side) -> Result<Control> {
        // A host that vanishes sends no FIN.
        let second = Duration::from_secs(1);
        let keepalive = TcpKeepalive::new().with_time(2 * second).with_interval(second);
        (self.socket.set_tcp_keepalive(&keepalive))
            .and_then(|()| self.socket.set_tcp_user_timeout(Some(2 * PATIENCE)))
            .and_then(|()| self.socket.set_tcp_nodelay(true))
            .or_cannot("set up the control connection")?;
        Ok(Control::new(self.socket, peer))
    }
}
