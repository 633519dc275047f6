//! Cross-memory attach, `cma`: puts to and gets from any memory of a process on this host, while
//! that process does not progress.

mod interface;
mod peer;
mod queue;
mod target;
mod writer;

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
use crate::target::{Inboxes, Service};

uct::export_plugin!(uct_plugin_cma, Cma);

struct Cma {
    inboxes: Arc<Inboxes>,
    service: Mutex<Weak<Service>>,
}

impl Transport for Cma {
    const NAME: &'static str = "cma";

    type Domain = Self;

    fn devices(_settings: &dyn Source) -> Result<Vec<Device>> {
        let capabilities = Capabilities {
            features: Features::PUT | Features::QUEUED_PUT | Features::GET | Features::REGISTER,
            reach: Reach::Host,
            max_transfer: 1 << 30,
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
        Ok(Self { inboxes: Arc::new(Inboxes::new()?), service: Mutex::default() })
    }
}

impl MemoryDomain for Cma {
    type Interface = CmaInterface;

    fn open_interface(&self, _wakeup: bool, _settings: &dyn Source) -> Result<CmaInterface> {
        let mut current = self.service.lock();
        let service =
            current.upgrade().map_or_else(|| Service::start(&self.inboxes).map(Arc::new), Ok)?;
        *current = Arc::downgrade(&service);
        CmaInterface::new(pid_namespace()?, service)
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
        Ok(Box::new(CmaRegistration { extent, cookie, _revoker: revoker }))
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

/// The fields are dropped in order: first the cookie, which revokes the keys.
struct CmaRegistration {
    extent: Extent,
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

impl RemoteKey for CmaKey {}
