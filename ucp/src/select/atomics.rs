//! Who carries out atomic operations on a context's memory.
//!
//! An adapter's are not atomic against the processor's, or against another adapter's, unless it
//! says so. So the owner of the memory chooses one way, and its address tells every peer.

use serde::{Deserialize, Serialize};
use uct::{Features, Reach};

use crate::address::InterfaceAttributes;
use crate::report::Resource;
use crate::settings::AtomicMode;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Atomics {
    /// The processor, and whatever agrees with it.
    #[default]
    Coherent,
    /// The processor alone, directly or for a peer that asks by message.
    Processor,
    /// The device of this interface alone.
    Device(usize),
}

impl Atomics {
    pub(crate) fn choose(mode: AtomicMode, resources: &[Resource]) -> Self {
        let is_adapter = |resource: &Resource| {
            let attributes = InterfaceAttributes::from(&resource.capabilities);
            attributes.reaches(Reach::Network)
                && attributes.has(Features::ATOMIC32 | Features::ATOMIC64)
        };
        match (mode, resources.iter().position(is_adapter)) {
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

    /// Whether a lane that ends at the owner's `interface` may do them.
    pub(crate) fn allows(self, interface: usize, lane: &InterfaceAttributes) -> bool {
        match self {
            Self::Coherent => lane.has(Features::COHERENT_ATOMICS),
            Self::Processor => {
                lane.has(Features::COHERENT_ATOMICS) && !lane.reaches(Reach::Network)
            }
            Self::Device(device) => interface == device,
        }
    }

    /// The error for one that would have to be done by the processor of a [`Self::Device`] owner.
    pub(crate) fn refusal() -> ucs::Error {
        ucs::error!(
            Unsupported,
            "the region's owner has UCX_ATOMIC_MODE=device, and this atomic operation cannot go \
             through that device"
        )
    }
}
