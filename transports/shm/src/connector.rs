//! The handshake. Each side hands over its doorbell, and the offering side the rings too.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ucs::OsContext;

use ucs::fork::Fd;
use uct::transport::Connector;
use uct::{Parcel, Result};

use crate::doorbell::{self, Doorbell};
use crate::endpoint::{Endpoint, Peer, Rings};
use crate::wakeup::WakeupSocket;
use crate::{ring, segment};

/// The version of the handshake and of everything in shared memory.
pub(crate) const FORMAT: u64 = 4;

pub(crate) struct Shared {
    pub doorbell: Doorbell,
    doorbell_file: Fd,
    next_bell: AtomicU32,
    wakeup: bool,
    ring_size: usize,
}

impl Shared {
    pub(crate) fn new(wakeup: bool, ring_size: usize) -> Result<Self> {
        let doorbell_file = segment::create("ucx-doorbell", doorbell::SIZE)?;
        let name = ucs::random_u64();
        let doorbell = Doorbell::new(&doorbell_file, name, Arc::new(WakeupSocket::bind(name)?))?;
        Ok(Self { doorbell, doorbell_file, next_bell: AtomicU32::new(0), wakeup, ring_size })
    }

    /// Picks a bell for a new endpoint, and makes the parcel that tells the peer at `address`.
    fn local_parcel(&self, address: &[u8]) -> Result<(u32, Parcel)> {
        let bell = self.next_bell.fetch_add(1, Ordering::Relaxed) % doorbell::BELLS;
        let words =
            [FORMAT, bell.into(), self.wakeup.into(), self.ring_size as u64, self.doorbell.name];
        let mut descriptors = vec![self.doorbell_file.try_clone()?];
        // A peer in another network namespace can reach our socket only through the socket itself.
        if let Ok(name) = address.try_into().map(u64::from_le_bytes)
            && !WakeupSocket::is_within_reach(name)?
        {
            let socket = self.doorbell.socket.as_fd().try_clone_to_owned();
            descriptors.push(socket.or_cannot("share a socket")?.into());
        }
        Ok((bell, Parcel { descriptors, ..Parcel::from_words(&words) }))
    }

    /// Returns the peer that `parcel` describes, and the shortest lap of the rings that it offers.
    fn parse_parcel(&self, parcel: Parcel) -> Result<(Peer, usize)> {
        let [format, bell, wakeup, size, name] = parcel.words("shm handshake")?;
        check_format(format)?;
        let mut descriptors = parcel.descriptors.into_iter();
        let page = descriptors.next().filter(|_| ring::is_valid_capacity(size as usize));
        let socket = descriptors
            .next()
            .map_or_else(|| Arc::clone(&self.doorbell.socket), |it| Arc::new(it.into()));
        let doorbell = Doorbell::new(&page.ok_or_else(damaged)?, name, socket)?;
        Ok((Peer { doorbell, bell: bell as u32, sleeps: wakeup != 0 }, size as usize))
    }
}

pub(crate) struct ShmConnector(pub Arc<Shared>);

impl Connector for ShmConnector {
    type Offer = (Rings, u32);
    type Endpoint = Endpoint;

    fn address(&self) -> Vec<u8> {
        self.0.doorbell.name.to_le_bytes().to_vec()
    }

    fn offer(&self, address: &[u8]) -> Result<(Self::Offer, Parcel)> {
        let size = self.0.ring_size;
        let file = segment::create("ucx-rings", Rings::file_size(size))?;
        let rings = Rings::map(&file, size)?;
        let (bell, mut parcel) = self.0.local_parcel(address)?;
        parcel.descriptors.push(file);
        Ok(((rings, bell), parcel))
    }

    fn accept(&self, address: &[u8], mut offer: Parcel) -> Result<(Endpoint, Parcel)> {
        let file = offer.descriptors.pop().ok_or_else(damaged)?;
        let (peer, size) = self.0.parse_parcel(offer)?;
        let rings = Rings::map(&file, size)?.reversed();
        let (bell, answer) = self.0.local_parcel(address)?;
        Ok((Endpoint::new(rings, bell, peer), answer))
    }

    fn complete(&self, (rings, bell): Self::Offer, answer: Parcel) -> Result<Endpoint> {
        Ok(Endpoint::new(rings, bell, self.0.parse_parcel(answer)?.0))
    }
}

pub(crate) fn check_format(format: u64) -> Result<()> {
    if format == FORMAT {
        return Ok(());
    }
    Err(ucs::error!(Unsupported, "the peer has shm format {format}, and this library {FORMAT}"))
}

fn damaged() -> uct::Error {
    ucs::error!(InvalidParam, "damaged shm handshake: its descriptors or its ring size are wrong")
}
