//! Waking a peer that sleeps, with a datagram to its address. That takes no descriptor for each peer.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use ucs::OsContext;
use ucs::fork::Fd;
use uct::Result;

/// A datagram socket. An interface sleeps on its own, and sends through it to wake others.
#[derive(Debug)]
pub(crate) struct WakeupSocket(Fd);

impl WakeupSocket {
    pub(crate) fn bind(name: u64) -> Result<Self> {
        let socket = Self::unbound()?;
        net::bind(&socket, &address(name)).or_cannot("bind a Unix socket").map(|()| socket)
    }

    fn unbound() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None);
        Ok(Self(socket.or_cannot("make a Unix socket")?.into()))
    }

    /// Whether `name` is in this network namespace.
    pub(crate) fn is_within_reach(name: u64) -> Result<bool> {
        Ok(net::connect(Self::unbound()?, &address(name)).is_ok())
    }

    /// Makes the socket `name` readable.
    pub(crate) fn wake(&self, name: u64) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let send = |socket: &Self| net::sendto(socket, &[0], flags, &address(name));
        // Datagrams count against their sender until they are read, and a few hundred fill its buffer.
        if send(self) == Err(Errno::AGAIN) {
            let _ = Self::unbound().map(|fresh| send(&fresh));
        }
    }

    pub(crate) fn clear(&self) {
        // Anyone may send to the socket, so the loop has a limit.
        (0..64)
            .take_while(|_| net::recv(self, &mut [0], RecvFlags::DONTWAIT).is_ok())
            .for_each(drop);
    }
}

impl From<Fd> for WakeupSocket {
    fn from(socket: Fd) -> Self {
        Self(socket)
    }
}

impl AsFd for WakeupSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn address(name: u64) -> SocketAddrUnix {
    let mut bytes = *b"ucx-rs-shm/................";
    let digits = (0..16).map(|place| b"0123456789abcdef"[(name >> (4 * place)) as usize % 16]);
    bytes.iter_mut().rev().zip(digits).for_each(|(to, digit)| *to = digit);
    SocketAddrUnix::new_abstract_name(&bytes).expect("the name is short")
}
