//! Cross-memory attach, `cma`: gets from any memory of a process on this host, in one copy and
//! with no help from that process.
//!
//! It never puts: `process_vm_writev` takes a bare PID, and cannot be revoked.

mod read;

use std::os::unix::fs::MetadataExt;

use ucs::OsContext;
use ucs::config::Source;
use uct::transport::{
    Connector, Endpoints, Interface, MemoryDomain, Registration, RemoteKey, Target, Transport,
    hung_up,
};
use uct::{
    Access, Buffer, Capabilities, Device, EndpointId, Events, Extent, Features, Outcome, Parcel,
    Reach, Result,
};

use crate::read::{Peer, Witness};

uct::export_plugin!(uct_plugin_cma, Cma);

struct Cma;

impl Transport for Cma {
    const NAME: &'static str = "cma";

    type Domain = Self;

    fn devices(_settings: &dyn Source) -> Result<Vec<Device>> {
        let capabilities = Capabilities {
            features: Features::GET | Features::REGISTER,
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
        pid_namespace().map(|_| Self)
    }
}

impl MemoryDomain for Cma {
    type Interface = CmaInterface;

    fn open_interface(&self, _wakeup: bool, _settings: &dyn Source) -> Result<CmaInterface> {
        let namespace = pid_namespace()?;
        Ok(CmaInterface { namespace, peers: Endpoints::default(), hung_up: Vec::new() })
    }

    unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Box<dyn Registration>> {
        let address = memory.pointer.expose_provenance() as u64;
        let extent = Extent { address, length: memory.length as u64, access };
        Ok(Box::new(CmaRegistration { extent, witness: Witness::new() }))
    }

    fn unpack_key(&self, key: Parcel) -> Result<CmaKey> {
        let [extent @ .., address, value] = key.words::<5>("cma key")?;
        Ok(CmaKey { extent: Extent::from_words(extent), witness: [address, value] })
    }
}

fn pid_namespace() -> Result<u64> {
    Ok(std::fs::metadata("/proc/self/ns/pid").or_cannot("read /proc/self/ns/pid")?.ino())
}

struct CmaRegistration {
    extent: Extent,
    witness: Witness,
}

impl Registration for CmaRegistration {
    fn memory(&self) -> Buffer {
        let pointer = std::ptr::with_exposed_provenance(self.extent.address as usize);
        Buffer::new(pointer, self.extent.length as usize)
    }

    fn pack_key(&self) -> Result<Parcel> {
        let ([address, length, access], [place, value]) =
            (self.extent.to_words(), self.witness.words());
        Ok(Parcel::from_words(&[address, length, access, place, value]))
    }
}

struct CmaKey {
    extent: Extent,
    witness: [u64; 2],
}

impl RemoteKey for CmaKey {}

/// Each side reads the other's witness, which shows that the kernel allows it and that the PID is
/// the peer's.
struct CmaConnector {
    namespace: u64,
    witness: Witness,
}

impl CmaConnector {
    fn introduce(&self) -> Parcel {
        let [place, value] = self.witness.words();
        Parcel::from_words(&[std::process::id().into(), place, value])
    }

    fn probe(introduction: &Parcel) -> Result<Peer> {
        let [pid, witness @ ..] = introduction.words::<3>("cma handshake")?;
        Peer::probe(pid, witness)
    }
}

impl Connector for CmaConnector {
    type Offer = ();
    type Endpoint = Peer;

    fn address(&self) -> Vec<u8> {
        self.namespace.to_le_bytes().to_vec()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        if address != self.namespace.to_le_bytes() {
            return Err(ucs::error!(Unreachable, "the peer is in another PID namespace"));
        }
        Ok(())
    }

    fn offer(&self, address: &[u8]) -> Result<((), Parcel)> {
        self.reaches(address)?;
        Ok(((), self.introduce()))
    }

    fn accept(&self, address: &[u8], offer: Parcel) -> Result<(Peer, Parcel)> {
        self.reaches(address)?;
        Ok((Self::probe(&offer)?, self.introduce()))
    }

    fn complete(&self, (): (), answer: Parcel) -> Result<Peer> {
        Self::probe(&answer)
    }
}

struct CmaInterface {
    namespace: u64,
    /// `None` for a peer that has hung up.
    peers: Endpoints<Option<Peer>>,
    /// Those of them whose failure is not yet reported.
    hung_up: Vec<EndpointId>,
}

impl Interface for CmaInterface {
    type Connector = CmaConnector;
    type RemoteKey = CmaKey;

    fn connector(&self) -> CmaConnector {
        CmaConnector { namespace: self.namespace, witness: Witness::new() }
    }

    fn attach(&mut self, id: EndpointId, peer: Peer) -> Result<()> {
        self.peers.insert(id, Some(peer));
        Ok(())
    }

    fn hang_up(&mut self, id: EndpointId) {
        if self.peers.find(id).and_then(Option::take).is_some() {
            self.hung_up.push(id);
        }
    }

    fn close(&mut self, id: EndpointId) {
        self.peers.remove(id);
        self.hung_up.retain(|&other| other != id);
    }

    unsafe fn get(
        &mut self,
        id: EndpointId,
        destination: Buffer,
        Target { key, address, .. }: Target<'_, CmaKey>,
    ) -> Result<Outcome> {
        let peer = self.peers.get(id)?.as_ref().ok_or_else(hung_up)?;
        key.extent.locate(address, destination.length, Access::READ)?;
        // SAFETY: The caller vouches for the destination.
        unsafe { peer.read(destination, address, key.witness) }.map(|()| Outcome::Done)
    }

    fn progress(&mut self, events: &mut Events) {
        if let Some(id) = self.hung_up.pop() {
            events.failed(id, &hung_up());
        }
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.hung_up.is_empty())
    }
}
