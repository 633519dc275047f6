//! What a device can do, and what that costs.

use crate::Result;

/// One piece of hardware, or a stand-in for one, that a transport can drive.
#[derive(Clone, Debug)]
pub struct Device {
    /// The name that `UCX_NET_DEVICES` and its siblings match, such as `eth0` or `memory`.
    pub name: String,
    /// What the device can do, or why it cannot be used.
    pub capabilities: Result<Capabilities>,
}

/// The facts from which `ucp` chooses lanes and protocols.
///
/// Fill in what applies and end with `..Capabilities::default()`, so that the code keeps building
/// when fields are added.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[doc(alias = "iface_attr")]
pub struct Capabilities {
    /// The operations on offer.
    pub features: Features,
    /// Where a peer may be.
    pub reach: Reach,
    /// The priority decides between devices that score alike; the higher wins.
    pub priority: u32,
    /// The largest payload of a short send.
    pub max_short: usize,
    /// The largest payload of a packed send; at least [`Self::MIN_PACKED`] with
    /// [`Features::MESSAGES`].
    pub max_packed: usize,
    /// The largest payload of a gathered send, its header included.
    pub max_gathered: usize,
    /// The largest put or get.
    pub max_transfer: usize,
    /// The number of endpoints beyond which the device slows down; 0 for no such limit.
    pub max_endpoints: usize,
    /// The one-way latency, in seconds.
    pub latency: f64,
    /// Seconds of processor time for each operation.
    pub overhead: f64,
    /// Bytes per second.
    pub bandwidth: f64,
    /// Seconds to register a buffer.
    pub registration: f64,
    #[doc(hidden)]
    pub reserved: [u64; 8],
}

impl Capabilities {
    /// The least that a transport with messages must carry in one packed send.
    pub const MIN_PACKED: usize = 256;
}

/// Where a device's peers may be.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Reach {
    /// Peers may be anywhere.
    #[default]
    Network,
    /// Peers are on this host, under the same user. Only such a transport may pass descriptors.
    Host,
    /// The only peer is the interface itself.
    Worker,
}

bitflags::bitflags! {
    /// The operations that a device offers, and what it asks for in return.
    #[repr(transparent)]
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// Short and packed sends, delivered reliably and in order.
        const MESSAGES = 1 << 0;
        /// Gathered sends, which read the caller's memory in place.
        const GATHER = 1 << 1;
        /// Writes to remote memory.
        const PUT = 1 << 2;
        /// Puts that raise an event at the target.
        const PUT_NOTIFY = 1 << 3;
        /// Reads of remote memory.
        const GET = 1 << 4;
        /// Every 32-bit atomic operation.
        const ATOMIC32 = 1 << 5;
        /// Every 64-bit atomic operation.
        const ATOMIC64 = 1 << 6;
        /// The atomics agree with those of the target's processor.
        const COHERENT_ATOMICS = 1 << 7;
        /// The domain allocates memory that peers can reach.
        const ALLOCATE = 1 << 8;
        /// The domain opens existing memory to peers.
        const REGISTER = 1 << 9;
        /// Gathered sends, puts and gets need their local buffers registered. The exceptions, which
        /// the transport copies, may have a local key of 0: a put of at most `max_short` bytes, and
        /// a get of at most `max_packed`. A registration with no [`Access`](crate::Access) is for
        /// such local use.
        const NEEDS_LOCAL_KEY = 1 << 10;
        /// Each endpoint is given a connected TCP socket; see [`socket`](crate::socket).
        const SOCKET = 1 << 11;
        /// Only the peer's adapter knows that a key is revoked. An operation with such a key is
        /// accepted and changes nothing, and then both ends of the connection fail.
        const KEY_FAULTS_ARE_FATAL = 1 << 12;
        /// A put may wait in a queue at the target, whose service thread applies it. It lands
        /// sooner if the target's interface is polled. A put is done with its source when the call
        /// returns, and one that fails leaves the endpoint intact, so the host may send it by message.
        const QUEUED_PUT = 1 << 13;
        /// An endpoint fails by itself once the peer has dropped its own, so the host need not
        /// pass that on. [`Self::SOCKET`] implies this.
        const REPORTS_CLOSE = 1 << 14;
        /// Puts and gets of lists of blocks. A device with [`Self::NEEDS_LOCAL_KEY`] is given none.
        const LISTS = 1 << 15;
        /// The processor copies a list, and the region's owner can [help](crate::transport::Interface::help).
        const SHARED_COPY = 1 << 16;
        /// The path can be [probed](crate::transport::Interface::probe), and the completion of a get or
        /// an atomic operation shows that all before it has arrived. The host fails over only between
        /// devices that have this or [`Self::SOCKET`].
        const PROBE = 1 << 17;
        /// With [`Self::SOCKET`], endpoints can be [encrypted](crate::transport::Connector::encrypt).
        const ENCRYPT = 1 << 18;
    }
}
