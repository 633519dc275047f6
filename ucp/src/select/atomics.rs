//! Whether the processor or a device carries out atomic operations on a context's memory.
//!
//! An adapter's atomics are not atomic with respect to the processor's or another adapter's, unless
//! it says so. So the memory's owner chooses one kind, and its address tells every peer.

use serde::{Deserialize, Serialize};
use uct::{Features, Reach, Width};

use crate::address::InterfaceAttributes;
use crate::report::Resource;
use crate::settings::AtomicMode;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Atomics {
    /// The processor, and any device whose atomics are coherent with it.
    #[default]
    Coherent,
    /// The processor alone, directly or for a peer that asks by message.
    Processor,
    /// The device of this interface alone, for words of 64 bits. The processor has those of 32.
    Device(usize),
}

impl Atomics {
    /// `sole_peers` is the number of peers, if only they and not the program itself apply atomics.
    pub(crate) fn choose(
        mode: AtomicMode,
        resources: &[Resource],
        sole_peers: Option<usize>,
    ) -> Self {
        let is_adapter = |resource: &Resource| {
            let attributes = InterfaceAttributes::from(&resource.capabilities);
            attributes.reaches(Reach::Network) && attributes.has(Features::ATOMIC64)
        };
        // Every peer can go through an adapter that scales, if no other device leads to other hosts.
        let serves_all = |Resource { device, capabilities, .. }: &Resource| {
            let mut network = resources.iter().filter(|it| it.capabilities.reach == Reach::Network);
            !capabilities.features.contains(Features::COHERENT_ATOMICS)
                && sole_peers.is_some_and(|count| !(1..count).contains(&capabilities.max_endpoints))
                && network.all(|other| other.device == *device)
        };
        match (mode, resources.iter().position(is_adapter)) {
            (AtomicMode::Guess, Some(interface)) if serves_all(&resources[interface]) => {
                Self::Device(interface)
            }
            (AtomicMode::Guess, _) => Self::Coherent,
            (AtomicMode::Cpu, _) => Self::Processor,
            (AtomicMode::Device, Some(interface)) => Self::Device(interface),
            (AtomicMode::Device, None) => {
                ucs::log_warn!(
                    "UCX_ATOMIC_MODE=device, but no network device in use has atomics, so the \
                     processor does them"
                );
                Self::Processor
            }
        }
    }

    /// Whether a lane that ends at the owner's `interface` may carry out atomic operations.
    pub(crate) fn allows(self, interface: usize, lane: &InterfaceAttributes) -> bool {
        match self {
            Self::Coherent => lane.has(Features::COHERENT_ATOMICS),
            Self::Processor => {
                lane.has(Features::COHERENT_ATOMICS) && !lane.reaches(Reach::Network)
            }
            Self::Device(device) => interface == device,
        }
    }

    /// Whether operations of this `width` must go through the owner's device.
    pub(crate) fn needs_device(self, width: Width) -> bool {
        matches!((self, width), (Self::Device(_), Width::U64))
    }

    /// The error for an atomic operation that cannot go through its owner's [`Self::Device`].
    pub(crate) fn refusal() -> ucs::Error {
        ucs::error!(
            Unsupported,
            "the region's owner has its adapter do all atomic operations, and this one cannot go \
             through that; see UCX_ATOMIC_MODE"
        )
    }
}
