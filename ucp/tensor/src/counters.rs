//! Snapshots of an exchange and of its pool.

/// An exchange's counters, from [`Exchange::counters`](crate::Exchange::counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests that this side has sent.
    pub requests: u64,
    /// Extra round trips for those requests, because the metadata was not cached or had changed.
    pub misses: u64,
    /// Tensors that this side has written into a consumer's buffer, or begun to.
    pub puts: u64,
    /// Answers and notices that named no request of ours, and were ignored.
    pub strays: u64,
    /// This side's requests with no final answer, including cancelled ones that are unconfirmed.
    pub open_requests: usize,
    /// This side's offers whose data has not started to be sent.
    pub waiting_offers: usize,
    /// Peers' requests that wait here.
    pub waiting_requests: usize,
    /// Entries in the cache of metadata.
    pub cached: usize,
    /// Connected peers, whichever side made the connection.
    pub peers: usize,
}

/// A pool's use of memory, from [`Pool::usage`](crate::Pool::usage).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// The memory that the pool holds.
    pub registered_bytes: usize,
    /// The part of that memory which is in tensors, or granted to producers.
    pub used_bytes: usize,
    /// How often the pool has allocated and registered memory.
    pub registrations: u64,
}
