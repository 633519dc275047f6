//! Cross-memory attach, `cma`: puts to and gets from any memory of a process on this host, while
//! that process does not progress. If it does progress, it copies a share of a large transfer.
//!
//! Before a `cma` transfer of 32 KiB or more, its initiator asks the peer for help. An idle peer copies chunks from the
//! back, and a busy one is not waited for. A peer that has messages of ours to read is asked only from 2 MiB, and after
//! transfers with little help, up to seven are not shared.
//!
//! - The kernel may copy a word byte by byte, so a put of up to 4 KiB goes through a queue in shared memory. The target's
//!   worker stores it or, within a millisecond, its service thread.
//! - A longer put is a `process_vm_writev`, whose first word goes to a page that only the target has, so it cannot reach a
//!   process that has taken over the PID. Dropping a region waits for a writer that is inside it.

mod backoff;
mod initiator;
mod interface;
mod peer;
mod queue;
mod regions;
mod share;
mod target;

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucs::OsContext;
use ucs::config::Source;
use ucs::fork::Process;
use uct::transport::{MemoryDomain, Registration, RemoteKey, Transport};
use uct::{Access, Buffer, Capabilities, Device, Extent, Features, Parcel, Reach, Result};

use crate::interface::CmaInterface;
use crate::peer::Cookie;
use crate::regions::{OpenRegion, Regions};
use crate::target::{Inboxes, Service};

uct::export_plugin!(uct_plugin_cma, Cma);

/// One system call copies a little less than 2 GiB at most.
const MAX_TRANSFER: usize = 1 << 30;

struct Cma {
    inboxes: Arc<Inboxes>,
    regions: Arc<Regions>,
    service: Mutex<Weak<Service>>,
}

impl Transport for Cma {
    const NAME: &'static str = "cma";

    type Domain = Self;

    fn devices(_settings: &dyn Source) -> Result<Vec<Device>> {
        let capabilities = Capabilities {
            features: Features::PUT
                | Features::QUEUED_PUT
                | Features::GET
                | Features::REGISTER
                | Features::LISTS
                | Features::SHARED_COPY,
            reach: Reach::Host,
            max_transfer: MAX_TRANSFER,
            latency: 100e-9,
            overhead: 1e-6,
            bandwidth: 9e9,
            registration: 50e-9,
            ..Capabilities::default()
        };
        Ok(vec![Device { name: "memory".to_owned(), capabilities: Ok(capabilities) }])
    }

    fn open(_device: &str, _settings: &dyn Source) -> Result<Self> {
        pid_namespace()?;
        let (regions, service) = Default::default();
        Ok(Self { inboxes: Arc::new(Inboxes::new()?), regions, service })
    }
}

impl MemoryDomain for Cma {
    type Interface = CmaInterface;

    fn open_interface(&self, wakeup: bool, _settings: &dyn Source) -> Result<CmaInterface> {
        let mut current = self.service.lock();
        let service =
            current.upgrade().map_or_else(|| Service::start(&self.inboxes).map(Arc::new), Ok)?;
        *current = Arc::downgrade(&service);
        CmaInterface::new(pid_namespace()?, service, Arc::clone(&self.regions), wakeup)
    }

    unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Box<dyn Registration>> {
        let address = memory.pointer.expose_provenance() as u64;
        let extent = Extent { address, length: memory.length as u64, access };
        let cookie = Cookie::new();
        let revoker = access.contains(Access::WRITE).then(|| Revoker {
            inboxes: Arc::clone(&self.inboxes),
            region: cookie.words()[1],
            process: Process::current(),
        });
        let open = self.regions.open(cookie.words()[1], extent);
        Ok(Box::new(CmaRegistration { extent, _open: open, cookie, _revoker: revoker }))
    }

    fn unpack_key(&self, key: Parcel) -> Result<CmaKey> {
        let [extent @ .., address, value] = key.words::<5>("cma key")?;
        let (extent, checked_at) = (Extent::from_words(extent), AtomicU64::new(0));
        Ok(CmaKey { extent, cookie: [address, value], checked_at })
    }
}

fn pid_namespace() -> Result<u64> {
    Ok(std::fs::metadata("/proc/self/ns/pid").or_cannot("read /proc/self/ns/pid")?.ino())
}

/// The fields are dropped in order, which ends our own help, revokes the keys, and awaits writers.
struct CmaRegistration {
    extent: Extent,
    _open: OpenRegion,
    cookie: Cookie,
    _revoker: Option<Revoker>,
}

/// Dropping a revoker waits for the puts to its region that are under way.
struct Revoker {
    inboxes: Arc<Inboxes>,
    region: u64,
    process: Process,
}

impl Drop for Revoker {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.inboxes.revoke(self.region);
        }
    }
}

impl Registration for CmaRegistration {
    fn memory(&self) -> Buffer {
        let pointer = std::ptr::with_exposed_provenance(self.extent.address as usize);
        Buffer::new(pointer, self.extent.length as usize)
    }

    fn pack_key(&self) -> Result<Parcel> {
        let ([address, length, access], [place, value]) =
            (self.extent.to_words(), self.cookie.words());
        Ok(Parcel::from_words(&[address, length, access, place, value]))
    }
}

struct CmaKey {
    extent: Extent,
    cookie: [u64; 2],
    /// The target's epoch at which the region was last seen to be live.
    checked_at: AtomicU64,
}

impl CmaKey {
    fn duplicate(&self) -> Self {
        Self { checked_at: AtomicU64::new(0), ..*self }
    }
}

impl RemoteKey for CmaKey {}
