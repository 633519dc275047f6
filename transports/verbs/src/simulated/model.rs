//! What a simulated adapter is like, how it misbehaves, and what it counts.

use std::net::Ipv6Addr;

use crate::sys;

/// The features and limits of an adapter. The default is a RoCE adapter that has everything.
#[derive(Clone, Debug)]
pub struct Model {
    /// The protocol that the adapter speaks, as an `IBV_TRANSPORT_*`.
    pub transport: i32,
    /// Whether the port is InfiniBand, and not Ethernet.
    pub is_infiniband: bool,
    /// The GID table, each entry with its `IBV_GID_TYPE_*`. `None` gives a typical one.
    pub gids: Option<Vec<(Ipv6Addr, u32)>>,
    /// The table of partition keys.
    pub partitions: Vec<u16>,
    /// The active `IBV_MTU_*`.
    pub mtu: u32,
    /// Whether the adapter has reliable connections.
    pub has_rc: bool,
    /// Whether the adapter has datagrams.
    pub has_ud: bool,
    /// Whether the adapter has shared receive queues.
    pub has_srq: bool,
    /// Whether the adapter registers dmabufs.
    pub has_dmabuf: bool,
    /// The atomic capability, as an `IBV_ATOMIC_*`.
    pub atomics: u32,
    /// The most inline bytes in a send, up to 256.
    pub max_inline: u32,
    /// The error number with which a queue pair that asks for more is refused.
    pub inline_refusal: i32,
    /// The most parts in a send, up to 8.
    pub max_parts: u32,
    /// The most entries in a completion queue.
    pub max_completions: u32,
    /// The most bytes that may be registered at once.
    pub locked_memory: usize,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            transport: sys::IBV_TRANSPORT_IB,
            is_infiniband: false,
            gids: None,
            partitions: vec![0xffff],
            mtu: sys::IBV_MTU_4096,
            has_rc: true,
            has_ud: true,
            has_srq: true,
            has_dmabuf: true,
            atomics: sys::IBV_ATOMIC_HCA,
            max_inline: 220,
            inline_refusal: libc::EINVAL,
            max_parts: 8,
            max_completions: 1 << 22,
            locked_memory: usize::MAX,
        }
    }
}

/// The limits that rdma-core's providers enforce, as far as the model can show them.
impl Model {
    /// NVIDIA's ConnectX, on InfiniBand.
    pub fn mlx5() -> Self {
        Self { is_infiniband: true, max_inline: 256, ..Self::default() }
    }

    /// Broadcom's NetXtreme-E, whose requests have a fixed size.
    pub fn bnxt_re() -> Self {
        Self { max_inline: 96, max_parts: 6, atomics: sys::IBV_ATOMIC_NONE, ..Self::default() }
    }

    /// Intel's E810 in its RoCE mode, on an Ethernet of 1,500 bytes.
    pub fn irdma() -> Self {
        let (mtu, atomics) = (sys::IBV_MTU_1024, sys::IBV_ATOMIC_NONE);
        Self { max_inline: 101, has_srq: false, mtu, atomics, ..Self::default() }
    }

    /// Amazon's EFA, which has a protocol of its own and no reliable connections.
    pub fn efa() -> Self {
        const UNSPECIFIED: i32 = 4;
        Self {
            transport: UNSPECIFIED,
            has_rc: false,
            has_srq: false,
            max_inline: 32,
            ..Self::default()
        }
    }
}

/// How an adapter misbehaves. By default it does all work at once, and loses nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Sends stay in their queues.
    pub hold_sends: bool,
    /// Sends wait for the next poll on the network, unless somebody may be asleep. Then their
    /// memory is read late, and a write overtakes the read before it unless it is fenced.
    pub late_sends: bool,
    /// Send completions stay hidden, so that the peer's answers come first.
    pub hold_completions: bool,
    /// A send completion stays hidden for this many polls of its queue, or until that is armed.
    pub completion_lag: u32,
    /// The share of its datagrams that are lost, from 0 to 1.
    pub drop: f64,
    /// The share of datagrams that arrive twice.
    pub duplicate: f64,
    /// The share of datagrams that arrive only after the next one.
    pub reorder: f64,
    /// A queue pair to which every datagram's send fails, as with Soft-RoCE when there is no route.
    pub fail_datagrams_to: Option<u32>,
    /// A verb that fails.
    pub refuse: Option<Verb>,
}

/// A verb that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Verb {
    Register,
    CreateQueuePair,
    ConnectQueuePair,
    CreateAddressHandle,
    PostSend,
    PostReceive,
}

/// What an adapter has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Calls that posted sends: each would ring a doorbell.
    pub posts: u64,
    /// The work requests in those calls.
    pub sends: u64,
    /// The work requests with inline data.
    pub inline: u64,
    /// The work requests that asked for a completion.
    pub signalled: u64,
    /// The work requests that were atomic operations.
    pub atomics: u64,
    /// Calls that posted receives.
    pub receive_posts: u64,
    /// Calls that registered memory.
    pub registrations: u64,
    /// The bytes that are registered now.
    pub registered_bytes: usize,
    /// Posts that found their queue full, and completions that did.
    pub overflows: u64,
    /// Reliable sends that found no receive buffer at first.
    pub not_ready: u64,
    /// Datagrams that were lost, by chance or for want of a buffer.
    pub dropped: u64,
    /// Queue pairs that exist now.
    pub queue_pairs: usize,
    /// Objects of every kind that exist now.
    pub objects: usize,
}
