//! A blocking socket, whose bytes pass through TLS if it has a session.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;
use ucp::tls::{MISMATCH, Session};
use ucs::{OsContext, Result, error};
use uct::transport::Records;

/// The most that one read takes from the socket.
pub(super) const READ_SIZE: usize = 8192;

/// One thread may read while another writes, once the first bytes have been read.
pub(crate) struct Link {
    pub(super) socket: Socket,
    session: Option<Arc<Mutex<Session>>>,
}

impl From<Socket> for Link {
    fn from(socket: Socket) -> Self {
        Self::new(socket, None)
    }
}

impl Link {
    pub(super) fn new(socket: Socket, session: Option<Session>) -> Self {
        Self { socket, session: session.map(|it| Arc::new(Mutex::new(it))) }
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { socket: self.socket.try_clone()?, session: self.session.clone() })
    }

    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.socket.shutdown(how)
    }

    pub(crate) fn set_write_timeout(&self, time: Option<Duration>) -> io::Result<()> {
        self.socket.set_write_timeout(time)
    }

    pub(super) fn write(&self, plain: &[u8]) -> Result<()> {
        let mut records = Vec::new();
        let mut bytes = plain;
        if let Some(session) = &self.session {
            session.lock().seal(plain, &mut |it| records.extend_from_slice(it))?;
            bytes = &records;
        }
        (&self.socket).write_all(bytes).or_cannot("write to it")
    }

    /// Reads once, and adds what has come to `input`. In clear, that is at `most` so many bytes.
    pub(super) fn read(&self, input: &mut Vec<u8>, most: usize) -> Result<()> {
        let mut bytes = [0; READ_SIZE];
        let room = if self.session.is_some() { READ_SIZE } else { most };
        let bytes = match (&self.socket).read(&mut bytes[..room]) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            Ok(0) | Err(_) => return Err(error!(Rejected, "it hung up")),
            Ok(count) => &bytes[..count],
        };
        let Some(session) = &self.session else {
            input.extend(bytes);
            return Ok(());
        };
        let was_handshaking = session.lock().is_handshaking();
        let opened = session.lock().open(bytes, &mut |it| input.extend(it));
        if was_handshaking {
            // A peer that has closed may have said why, so the next read reports a failure here.
            let _ = self.write(&[]);
            if opened.is_err() && bytes.starts_with(b"ucx-rs") {
                return Err(error!(Rejected, "{MISMATCH}"));
            }
        }
        opened
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
