//! The interface. Each message is one packet, which the kernel takes whole or not at all.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use uct::transport::{Endpoints, Interface, hung_up, too_long};
use uct::ucs::event::{EventSet, Interest};
use uct::ucs::fork::Fd;
use uct::{EndpointId, Envelope, Error, Events, Message, Outcome, Result, ucs};

use crate::UnixConnector;

pub(crate) const MAX_PAYLOAD: usize = 8 << 10;

/// A packet starts with the envelope's id and word.
const HEADER: usize = 9;

pub(crate) struct UnixInterface {
    endpoints: Endpoints<Endpoint>,
    /// Tells `progress` which sockets are ready, and is what the host sleeps on.
    sockets: EventSet,
    outgoing: Vec<u8>,
    connector: UnixConnector,
}

struct Endpoint {
    socket: Fd,
    /// The last packet, whose payload is lent to the host.
    incoming: Vec<u8>,
}

impl UnixInterface {
    pub(crate) fn new(connector: UnixConnector) -> Result<Self> {
        let (endpoints, outgoing) = (Endpoints::default(), vec![0; HEADER + MAX_PAYLOAD]);
        Ok(Self { endpoints, sockets: EventSet::new()?, outgoing, connector })
    }
}

impl Interface for UnixInterface {
    type Connector = UnixConnector;
    type RemoteKey = Infallible;

    fn connector(&self) -> UnixConnector {
        self.connector
    }

    fn attach(&mut self, id: EndpointId, socket: Fd) -> Result<()> {
        self.sockets.add(&socket, id.0.into(), Interest::READ)?;
        self.endpoints.insert(id, Endpoint { socket, incoming: vec![0; HEADER + MAX_PAYLOAD] });
        Ok(())
    }

    /// A socket that is shut down still returns its queued packets, and then end-of-file.
    fn hang_up(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.find(id) {
            let _ = net::shutdown(&endpoint.socket, Shutdown::Both);
        }
    }

    fn close(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.remove(id) {
            self.sockets.remove(&endpoint.socket);
        }
    }

    /// Nothing is ever queued here, so a send is `Done` or refused, and its flags do not matter.
    fn send_packed(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        length: usize,
        pack: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome> {
        if length > MAX_PAYLOAD {
            return Err(too_long(length, MAX_PAYLOAD));
        }
        let socket = &self.endpoints.get(id)?.socket;
        let packet = &mut self.outgoing[..HEADER + length];
        packet[0] = envelope.id;
        packet[1..HEADER].copy_from_slice(&envelope.word.to_le_bytes());
        pack(&mut packet[HEADER..]);
        match net::send(socket, packet, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(_) => Ok(Outcome::Done),
            Err(Errno::AGAIN) => {
                // The host may now sleep, and must wake when the socket turns writable.
                self.sockets.modify(socket, id.0.into(), Interest::READ | Interest::WRITE)?;
                Ok(Outcome::NoRoom)
            }
            Err(error) => Err(Error::os("send to the peer", error)),
        }
    }

    /// Takes one packet from each ready socket. The event set rotates them, so none starves.
    fn progress(&mut self, events: &mut Events) {
        for ready in self.sockets.wait(Some(Duration::ZERO)).into_iter().flatten() {
            if events.is_full() {
                return;
            }
            let id = EndpointId(ready.token as u32);
            let Some(endpoint) = self.endpoints.find(id) else { continue };
            let mut result = Ok(());
            if ready.writable {
                result = self.sockets.modify(&endpoint.socket, ready.token, Interest::READ);
            }
            if ready.readable {
                result = result.and_then(|()| endpoint.receive(id, events));
            }
            if let Err(error) = result {
                // Removing the socket from the set ensures that the endpoint has no further event.
                self.sockets.remove(&endpoint.socket);
                self.hang_up(id);
                events.failed(id, &error);
            }
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.as_fd())
    }

    /// Unread packets are in the kernel, which keeps the descriptor readable until they are read.
    fn arm(&mut self) -> Result<bool> {
        Ok(true)
    }
}

impl Endpoint {
    fn receive(&mut self, endpoint: EndpointId, events: &mut Events) -> Result<()> {
        let flags = RecvFlags::DONTWAIT | RecvFlags::TRUNC;
        let length = match net::recv(&self.socket, &mut self.incoming[..], flags) {
            Ok((_, 0)) => return Err(hung_up()),
            Ok((_, length)) => length,
            // A reset is reported once, ahead of the packets that came before it.
            Err(Errno::AGAIN | Errno::CONNRESET) => return Ok(()),
            Err(error) => return Err(Error::os("receive from the peer", error)),
        };
        let packet = self.incoming.get(..length).and_then(<[u8]>::split_first_chunk::<HEADER>);
        let Some((&[id, word @ ..], payload)) = packet else {
            return Err(ucs::error!(Io, "the peer sent a malformed packet of {length} bytes"));
        };
        let message = Message { id, word: u64::from_le_bytes(word), payload, remaining: 0 };
        // SAFETY: Only a later `progress` writes to `incoming`, and only `close` frees it.
        unsafe { events.message(endpoint, message) };
        Ok(())
    }
}
