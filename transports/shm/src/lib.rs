//! The shared-memory transport, `shm`.
//!
//! Two endpoints share one sealed `memfd` with a ring for each direction. A few busy rings are
//! polled, and the writers of the others use the interface's doorbell, so progress does not grow
//! with the number of peers. An endpoint holds no descriptor.
//!
//! Memory that the domain allocates is mapped by the peer, which then puts, gets and does
//! atomics with its own processor.
//!
//! - The mark that a record is ready is in the cache line of its payload, and space is returned in steps of 4 KiB.
//! - An idle writer acquires the cache lines of its next sends. How to acquire a reply's line, and whether to use streaming stores,
//!   depend on the processors and their distance, so each way is timed for each peer.
//! - The rings that carry most of a worker's traffic grow beyond the reader's own cache, which doubles their rate.
//! - Up to 16 busy rings are polled; the writers of the others use a shared doorbell, and wake a sleeper with a datagram. A send pays for a memory fence only
//!   towards a context with `Features::WAKEUP`. Other blocking waits sleep for at most 5 ms at a time.

mod connector;
mod doorbell;
mod endpoint;
mod interface;
mod laps;
mod region;
mod reply_prefetch;
mod ring;
mod segment;
mod send_prefetch;
mod slab;
mod stores;
#[cfg_attr(ucx_loom, path = "sync/loom.rs")]
mod sync;
#[cfg_attr(ucx_loom, path = "wakeup/loom.rs")]
mod wakeup;

use std::ptr::NonNull;

use parking_lot::Mutex;
use ucs::config::{Description, Setting, Size, Source};
use uct::transport::{MemoryDomain, Registration, Transport};
use uct::{Access, Capabilities, Device, Features, Parcel, Reach, Result};

use crate::interface::ShmInterface;
use crate::region::{Allocation, MappedKey};
use crate::segment::Placement;
use crate::slab::{Arena, MappedSlabs};

#[cfg(fuzzing)]
pub use crate::ring::fuzz::fuzz_ring;

uct::export_plugin!(uct_plugin_shm, Shm);

const RING_SIZE: Setting<Size> = Setting::new(
    "SHM_RING_SIZE",
    "256K",
    "The bytes that may be in flight to each peer: a power of two from 128K to 64M. Short messages \
     use only 32K while the peer keeps up. Rings that carry most of a worker's long messages may grow to 2M, \
     and by 8M in all.",
);

#[derive(Default)]
struct Shm {
    /// Each kind of access has files of its own, since a peer gets a descriptor for a whole file.
    arenas: [Mutex<Arena>; 4],
    mapped: Mutex<MappedSlabs>,
}

impl Shm {
    fn place(
        &self,
        length: usize,
        access: Access,
        placement: Placement,
    ) -> Result<Box<dyn Registration>> {
        let arena = &mut self.arenas[(access & Access::all()).bits() as usize].lock();
        Ok(Box::new(Allocation::new(arena, length, access, placement)?))
    }
}

impl Transport for Shm {
    const NAME: &'static str = "shm";
    const SETTINGS: &'static [Description] = &[RING_SIZE.description()];

    type Domain = Self;

    fn devices(settings: &dyn Source) -> Result<Vec<Device>> {
        ring_size(settings)?;
        let capabilities = Capabilities {
            features: Features::MESSAGES
                | Features::PUT
                | Features::PUT_NOTIFY
                | Features::GET
                | Features::ATOMIC32
                | Features::ATOMIC64
                | Features::COHERENT_ATOMICS
                | Features::ALLOCATE
                | Features::REPORTS_CLOSE,
            reach: Reach::Host,
            max_short: ring::MAX_PAYLOAD,
            max_packed: ring::MAX_PAYLOAD,
            max_transfer: usize::MAX,
            latency: 100e-9,
            overhead: 10e-9,
            bandwidth: 15e9,
            ..Capabilities::default()
        };
        Ok(vec![Device { name: "memory".to_owned(), capabilities: Ok(capabilities) }])
    }

    fn open(_device: &str, _settings: &dyn Source) -> Result<Self> {
        Ok(Self::default())
    }
}

impl MemoryDomain for Shm {
    type Interface = ShmInterface;

    fn open_interface(&self, wakeup: bool, settings: &dyn Source) -> Result<ShmInterface> {
        ShmInterface::new(wakeup, ring_size(settings)?)
    }

    fn allocate(
        &self,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Box<dyn Registration>> {
        self.place(length, access, fixed.map_or(Placement::Anywhere, Placement::At))
    }

    unsafe fn allocate_over(
        &self,
        length: usize,
        access: Access,
        address: NonNull<u8>,
    ) -> Result<Box<dyn Registration>> {
        self.place(length, access, Placement::Over(address))
    }

    fn unpack_key(&self, key: Parcel) -> Result<MappedKey> {
        MappedKey::new(&mut self.mapped.lock(), &key)
    }
}

fn ring_size(settings: &dyn Source) -> Result<usize> {
    let size = RING_SIZE.read(settings)?;
    if !ring::is_valid_capacity(size.0) {
        return Err(ucs::error!(
            InvalidParam,
            "UCX_SHM_RING_SIZE={size} is not a power of two from 128K to 64M"
        ));
    }
    Ok(size.0)
}
