//! Carrying parcels between two connectors.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use ucs::fork::Fd;

use super::TIMEOUT;
use crate::conformance::Subject;
use crate::{Connector, Endpoint, Features, Parcel, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Offer,
    Answer,
}

pub(crate) struct Handshake<'a> {
    pub subject: &'a Subject,
    pub offering: &'a Connector,
    pub accepting: &'a Connector,
}

impl Handshake<'_> {
    /// Returns the offering and the accepting endpoint. `tamper` may change each parcel on its way.
    pub(crate) fn run(&self, mut tamper: impl FnMut(Step, &mut Parcel)) -> Result<[Endpoint; 2]> {
        let (offering, accepting) = (self.offering, self.accepting);
        let mut sockets = if self.subject.has(Features::SOCKET) { socket_pair() } else { vec![] };
        offering.reaches(&accepting.address()?)?;
        accepting.reaches(&offering.address()?)?;

        let (pending, mut offer) = offering.offer(&accepting.address()?)?;
        self.subject.check_may_carry(&offer);
        offer.descriptors.extend(sockets.pop());
        tamper(Step::Offer, &mut offer);

        let (accepted, mut answer) = accepting.accept(&offering.address()?, offer)?;
        self.subject.check_may_carry(&answer);
        answer.descriptors.extend(sockets.pop());
        tamper(Step::Answer, &mut answer);

        Ok([offering.complete(pending, answer)?, accepted])
    }
}

impl Subject {
    pub(super) fn check_may_carry(&self, parcel: &Parcel) {
        let is_local = self.capabilities.reach != crate::Reach::Network;
        assert!(is_local || parcel.descriptors.is_empty(), "descriptors cannot cross a network");
    }
}

fn socket_pair() -> Vec<Fd> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("listening on loopback");
    let dialled = TcpStream::connect_timeout(&listener.local_addr().unwrap(), TIMEOUT).unwrap();
    let (accepted, from) = listener.accept().unwrap();
    assert_eq!(from, dialled.local_addr().unwrap(), "a stranger dialled the suite's port");
    let prepare = |socket: TcpStream| {
        socket.set_nonblocking(true).unwrap();
        OwnedFd::from(socket).into()
    };
    vec![prepare(dialled), prepare(accepted)]
}
