//! The RDMA transport over reliable connections, `rc_verbs`: one queue pair for each endpoint.
//!
//! The adapter orders, acknowledges and retransmits. What is left to us is never to overrun a
//! queue, our own or the peer's (`flow`), and to spend few doorbells and completions (`sender`).
//!
//! | Operation | Verb | Local memory |
//! |---|---|---|
//! | Message | send with immediate | Copied, inline if it fits. A gathered send reads up to three registered parts in place. |
//! | Put, and put with a notice | write, and write with immediate | Copied if it fits inline, or is unregistered and fits a buffer. Otherwise read in place. |
//! | Get | read | Written in place, or through a buffer if it is unregistered and fits one |
//! | 64-bit add and compare-swap | the adapter's own | |
//! | Every other 64-bit atomic | a loop of compare-swaps | |
//! | Flush, and probe | a write of no bytes, unless a completion is coming anyway | |
//! | Fence | the fence flag on the next request, if a read may be outstanding | |
//!
//! While a compare-swap loop runs, its endpoint takes no other operation. Unless the adapter reports `IBV_ATOMIC_GLOB`, its
//! atomics are not atomic with the processor's, so the owner must not write to that word meanwhile.
//!
//! # Credits with a shared receive queue
//!
//! Each peer has its own window of credits, and the queue doubles whenever its endpoints' windows outgrow it, up to `RX_QUEUE_LEN`.
//!
//! - **Up to that limit** (32 endpoints by default), every credit stands for a posted buffer.
//! - **Beyond it**, the credits are overdrawn. They still keep any one peer from taking more than a window. If many send at
//!   once and the queue runs empty, their adapters try again every 0.64 ms, without end, and nothing is lost. Raise
//!   `RX_QUEUE_LEN` or lower `FC_WND_SIZE` if that is frequent.
//!
//! Messages for an endpoint that is still being set up keep their buffers, and the queue gets others in their place.
//!
//! # The cost of a message
//!
//! The first operation of a burst is posted at once, and the rest in chains of up to 16. These counts are checked by
//! `cargo test -p uct-rc-verbs counts`. In steady state nothing is allocated or registered.
//!
//! | Traffic | Posts | Signalled | Acknowledgements |
//! |---|---|---|---|
//! | A stream of messages, one at a time | 1 each | 1 in 31 | 1 for 63 |
//! | Bursts of 31 messages | 3 for each burst | 1 in 31 | |
//! | Ping-pong | 1 each | 1 in 31 | none |
//! | Chains of 16 puts, gets or gathered sends in place | 1 for each chain | 1 for each chain | |
//!
//! Endpoints share the send buffers and the completion queue. Once half of either is in use every request is signalled, so
//! that idle endpoints cannot hold it all. When either runs out, the endpoints take turns.
//!
//! Closing puts the queue pair into the error state, and waits until the adapter has let go of the caller's memory. The queue
//! pair is destroyed later, once the receive buffers that it took are back.

mod arbiter;
mod atomic;
mod connection;
mod connector;
mod flow;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod injected_bug;
mod interface;
mod progress;
mod receiver;
mod sender;
mod settings;
mod table;
mod teardown;
#[cfg(test)]
mod tests;
mod wire;
mod work_request;

use std::ptr::NonNull;
use std::sync::Arc;

use ucs::config::{Description, Source};
use uct::transport::{MemoryDomain, Registration, Transport};
use uct::{Access, Buffer, Capabilities, Device, DmaBuffer, Features, Parcel, Result};
use uct_verbs::{Kind, Memory, Port, QueuePair, RemoteKey, sys};

use crate::interface::RcInterface;
use crate::settings::Settings;

#[cfg(fuzzing)]
pub use crate::fuzz::fuzz_wire;

uct::export_plugin!(uct_plugin_rc_verbs, RcVerbs);

struct RcVerbs;

impl Transport for RcVerbs {
    const NAME: &'static str = "rc_verbs";
    const SETTINGS: &'static [Description] = &settings::ALL;

    type Domain = RcDomain;

    fn devices(source: &dyn Source) -> Result<Vec<Device>> {
        uct_verbs::list(source, &uct_verbs::RC, |port| {
            let settings = Settings::read(source)?;
            QueuePair::probe(port, Kind::Connected)?;
            Ok(capabilities(port, &settings))
        })
    }

    fn open(device: &str, source: &dyn Source) -> Result<RcDomain> {
        let port = Port::open(device, source, &uct_verbs::RC)?;
        Ok(RcDomain { memory: Memory::new(&port), port })
    }
}

fn capabilities(port: &Port, settings: &Settings) -> Capabilities {
    let device = port.device().attributes();
    let mut features = Features::MESSAGES | Features::GATHER | Features::PUT | Features::PUT_NOTIFY;
    features |= Features::ALLOCATE | Features::REGISTER | Features::PROBE;
    features |= Features::NEEDS_LOCAL_KEY | Features::KEY_FAULTS_ARE_FATAL;
    if device.max_qp_rd_atom.min(device.max_qp_init_rd_atom) > 0 {
        features |= Features::GET;
        // Verbs has no 32-bit atomics, and one of 64 bits would rewrite the operand's neighbour.
        features.set(Features::ATOMIC64, device.atomic_cap != sys::IBV_ATOMIC_NONE);
        features.set(Features::COHERENT_ATOMICS, device.atomic_cap == sys::IBV_ATOMIC_GLOB);
    }
    let payload = settings.segment - wire::WORD;
    Capabilities {
        features,
        max_short: payload,
        max_packed: payload,
        max_gathered: payload,
        max_transfer: port.attributes().max_msg_sz.min(1 << 30) as usize,
        max_endpoints: settings.max_endpoints,
        ..port.capabilities()
    }
}

struct RcDomain {
    port: Arc<Port>,
    memory: Memory,
}

impl MemoryDomain for RcDomain {
    type Interface = RcInterface;

    fn open_interface(&self, _wakeup: bool, source: &dyn Source) -> Result<RcInterface> {
        let settings = Settings::read(source)?.within(self.port.device().attributes());
        RcInterface::new(&self.port, settings, capabilities(&self.port, &settings))
    }

    fn allocate(
        &self,
        length: usize,
        access: Access,
        fixed: Option<NonNull<u8>>,
    ) -> Result<Box<dyn Registration>> {
        Ok(Box::new(self.memory.allocate(length, access, fixed)?))
    }

    unsafe fn register(&self, memory: Buffer, access: Access) -> Result<Box<dyn Registration>> {
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        Ok(Box::new(unsafe { self.memory.register(memory, access) }?))
    }

    unsafe fn register_cached(
        &self,
        memory: Buffer,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        Ok(Box::new(unsafe { self.memory.register_cached(memory, access) }?))
    }

    unsafe fn register_device(
        &self,
        memory: Buffer,
        dmabuf: Option<DmaBuffer<'_>>,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: The caller keeps the memory valid until the registration is dropped.
        Ok(Box::new(unsafe { self.memory.register_device(memory, dmabuf, access) }?))
    }

    fn unpack_key(&self, key: Parcel) -> Result<RemoteKey> {
        RemoteKey::unpack(&key)
    }
}
