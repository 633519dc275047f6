//! The connected IP sockets of this process, those of the library included.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::net::{getpeername, getsockname};

#[derive(Debug, PartialEq)]
pub(crate) struct Ends {
    pub local: SocketAddr,
    peer: SocketAddr,
}

pub(crate) fn connected() -> Vec<Ends> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let ends = |number| {
        // SAFETY: The descriptor is only asked for its addresses. If another thread has closed it
        // meanwhile, the calls fail or describe another socket of this process.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        let peer = getpeername(socket).ok()??.try_into().ok()?;
        Some(Ends { local: getsockname(socket).ok()?.try_into().ok()?, peer })
    };
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter_map(ends).collect()
}
