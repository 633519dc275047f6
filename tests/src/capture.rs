//! Recording the packets of a simulated host.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_recv_buffer_size_force, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};
use rustix::thread::move_into_link_name_space;

use crate::Host;

/// Records every packet that a [`Host`] sends or receives.
pub struct Capture {
    is_over: Arc<AtomicBool>,
    reader: JoinHandle<Vec<u8>>,
}

impl Capture {
    /// Starts to record on `host`.
    pub fn start(host: &Host) -> Self {
        let open = || {
            move_into_link_name_space(host.network.as_fd(), None).unwrap();
            socket_with(
                AddressFamily::PACKET,
                SocketType::RAW,
                SocketFlags::CLOEXEC,
                Some(eth::ALL),
            )
        };
        let socket = std::thread::scope(|scope| scope.spawn(open).join()).unwrap().unwrap();
        set_socket_recv_buffer_size_force(&socket, 256 << 20).unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_millis(20))).unwrap();
        let is_over = Arc::new(AtomicBool::new(false));
        let (mut socket, is_stopped) = (File::from(socket), Arc::clone(&is_over));
        let reader = std::thread::spawn(move || {
            let (mut all, mut packet) = (Vec::new(), vec![0; 1 << 17]);
            loop {
                let is_last = is_stopped.load(Ordering::Acquire);
                match socket.read(&mut packet) {
                    Ok(length) => all.extend(&packet[..length]),
                    Err(_) if is_last => return all,
                    Err(_) => {}
                }
            }
        });
        Self { is_over, reader }
    }

    /// Returns the packets so far, end to end.
    pub fn finish(self) -> Vec<u8> {
        self.is_over.store(true, Ordering::Release);
        self.reader.join().unwrap()
    }
}
