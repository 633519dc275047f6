//! The protocol of a tagged or active message, by kind of memory, datatype, mode and size.
//!
//! The [cost model](super::protocols) gives the cheapest protocol. These tables add what the caller
//! or the peer demands, so that a send needs only one lookup.

use super::Protocol;
use super::protocols::Table;

/// An active message's data is eager up to the first size whatever the settings. Unless a threshold is
/// set, the second size alone decides.
const ALWAYS_EAGER: usize = 8 << 10;
const MAX_EAGER_ACTIVE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Host,
    /// Memory that the library allocated, and that the peer can map.
    Mappable,
    Gpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DatatypeClass {
    /// One buffer, or several that are large enough to use in place.
    Contiguous,
    /// Small buffers, which are copied.
    Iov,
    /// Bytes that a pack callback makes.
    Generic,
}

/// What the caller, or the peer's flow control, demands of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendMode {
    Auto,
    /// A handler sees whether the data is there, so that must not depend on the transport.
    Active,
    /// The caller is blocked, and may count on the receiver to keep a message of moderate size.
    Buffered,
    Eager,
    /// The send completes only once it has been matched.
    Rendezvous,
    /// The peer has asked that the data stay here until the message is matched.
    Throttled,
    /// The send is a rendezvous whose RTS holds none of the data, and the peer cannot recall that.
    Deferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SendKey {
    pub memory: MemoryKind,
    pub datatype: DatatypeClass,
    pub mode: SendMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendProtocol {
    /// One of the four eager protocols.
    Eager(Protocol),
    Rendezvous(RndvVariant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RndvVariant {
    /// The sender sends the data in frames after the RTR.
    Am,
    /// The RTS itself holds the data, which saves a small message the round trip.
    Inline,
    /// As [`Self::Am`], but the receiver may also recall the data before it has a buffer.
    Recallable,
    /// The receiver reads the data with a key.
    Get,
    /// The receiver maps the sender's memory.
    Mapped,
    /// The receiver's GPU copies from the sender's.
    CudaIpc,
}

impl SendProtocol {
    /// The protocol under which counters and reports show this.
    pub(crate) fn reported(self) -> Protocol {
        match self {
            Self::Eager(protocol) => protocol,
            Self::Rendezvous(RndvVariant::Get) => Protocol::RendezvousGet,
            Self::Rendezvous(RndvVariant::Mapped) => Protocol::RendezvousMapped,
            Self::Rendezvous(RndvVariant::CudaIpc) => Protocol::CudaIpc,
            Self::Rendezvous(_) => Protocol::Rendezvous,
        }
    }
}

/// What the cost model has found for one set of lanes.
pub(super) struct Costs<'a> {
    /// The cheapest protocols for data that can be used in place.
    pub in_place: &'a Table,
    /// The cheapest protocols for data that must be copied.
    pub copied: &'a Table,
    pub zero_copy_from: usize,
    pub mapped_from: usize,
    pub buffered_below: usize,
    pub cuda_ipc_from: usize,
    /// Whether the user has set the size from which a message is a rendezvous.
    pub has_threshold: bool,
    /// Whether the bulk get lane is an adapter, which may be able to read GPU memory.
    pub has_gpu_direct: bool,
}

impl Costs<'_> {
    fn choose(&self, SendKey { memory, datatype, mode }: SendKey, size: usize) -> SendProtocol {
        use SendProtocol::{Eager, Rendezvous};
        let is_in_place = datatype == DatatypeClass::Contiguous;
        let mode = match mode {
            SendMode::Active if self.has_threshold && size > ALWAYS_EAGER => SendMode::Auto,
            SendMode::Active if size > MAX_EAGER_ACTIVE => SendMode::Rendezvous,
            SendMode::Active => SendMode::Eager,
            mode => mode,
        };
        if memory == MemoryKind::Gpu {
            return self.choose_for_gpu(is_in_place, mode, size);
        }
        let cheapest = if is_in_place { self.in_place } else { self.copied }.lookup(size);
        let is_mapped = memory == MemoryKind::Mappable && size >= self.mapped_from;
        let is_one_frame = matches!(cheapest, Protocol::Short | Protocol::Copied);
        let mode = match mode {
            SendMode::Buffered if size < self.buffered_below => SendMode::Eager,
            SendMode::Buffered => SendMode::Auto,
            mode => mode,
        };
        match (mode, cheapest) {
            (SendMode::Eager, Protocol::Rendezvous | Protocol::RendezvousGet) => {
                let is_large = is_in_place && size >= self.zero_copy_from;
                Eager(if is_large { Protocol::ZeroCopy } else { Protocol::Fragmented })
            }
            (SendMode::Eager, _) => Eager(cheapest),
            _ if is_mapped => Rendezvous(RndvVariant::Mapped),
            (_, Protocol::RendezvousGet) => Rendezvous(RndvVariant::Get),
            (_, Protocol::Rendezvous) => Rendezvous(RndvVariant::Am),
            (SendMode::Auto, _) => Eager(cheapest),
            (SendMode::Rendezvous, _) if is_one_frame => Rendezvous(RndvVariant::Inline),
            (SendMode::Throttled, _) if is_one_frame && datatype != DatatypeClass::Generic => {
                Rendezvous(RndvVariant::Recallable)
            }
            _ => Rendezvous(RndvVariant::Am),
        }
    }

    /// Eager data is staged on both sides. As on UCX, a blocked caller gets no more buffering.
    fn choose_for_gpu(&self, is_contiguous: bool, mode: SendMode, size: usize) -> SendProtocol {
        use SendMode::{Auto, Buffered};
        use SendProtocol::{Eager, Rendezvous};
        let is_read = self.has_gpu_direct && self.in_place.lookup(size) == Protocol::RendezvousGet;
        match (mode, self.copied.lookup(size)) {
            (SendMode::Eager, Protocol::Rendezvous) => Eager(Protocol::Fragmented),
            (SendMode::Eager, staged) => Eager(staged),
            _ if is_contiguous && size >= self.cuda_ipc_from => Rendezvous(RndvVariant::CudaIpc),
            _ if is_contiguous && is_read => Rendezvous(RndvVariant::Get),
            (Auto | Buffered, staged @ (Protocol::Copied | Protocol::Fragmented)) => Eager(staged),
            _ => Rendezvous(RndvVariant::Am),
        }
    }
}

/// A table of protocols by size for each [`SendKey`].
#[derive(Debug)]
pub(crate) struct SendTables(pub [[[Table<SendProtocol>; 7]; 3]; 3]);

impl SendTables {
    pub(super) fn new(costs: &Costs<'_>) -> Self {
        use DatatypeClass::{Contiguous, Generic, Iov};
        use SendMode::{Active, Auto, Buffered, Deferred, Eager, Rendezvous, Throttled};
        let ranges = costs.in_place.ranges().chain(costs.copied.ranges());
        let thresholds =
            [costs.zero_copy_from, costs.mapped_from, costs.buffered_below, costs.cuda_ipc_from]
                .map(|it| it.checked_sub(1));
        let lasts = ranges.map(|(sizes, _)| *sizes.end()).chain(thresholds.into_iter().flatten());
        let lasts: Vec<_> = lasts.chain([ALWAYS_EAGER, MAX_EAGER_ACTIVE]).collect();
        let row = |key| Table::from_fn(lasts.clone(), |size| costs.choose(key, size));
        Self([MemoryKind::Host, MemoryKind::Mappable, MemoryKind::Gpu].map(|memory| {
            [Contiguous, Iov, Generic].map(|datatype| {
                [Auto, Active, Buffered, Eager, Rendezvous, Throttled, Deferred]
                    .map(|mode| row(SendKey { memory, datatype, mode }))
            })
        }))
    }

    #[inline]
    pub(crate) fn lookup(&self, key: SendKey, size: usize) -> SendProtocol {
        self.table(key).lookup(size)
    }

    #[inline]
    pub(super) fn table(&self, key: SendKey) -> &Table<SendProtocol> {
        &self.0[key.memory as usize][key.datatype as usize][key.mode as usize]
    }
}

#[cfg(test)]
mod tests {
    use DatatypeClass::{Contiguous, Generic, Iov};
    use MemoryKind::{Gpu, Host, Mappable};
    use SendProtocol::{Eager, Rendezvous};

    use super::*;

    #[test]
    fn each_part_of_the_key_has_its_effect() {
        let table = |large| {
            Table::from_fn(vec![100, 1000], |size| match size {
                0..=100 => Protocol::Copied,
                101..=1000 => Protocol::Fragmented,
                _ => large,
            })
        };
        let (in_place, copied) = (&table(Protocol::RendezvousGet), &table(Protocol::Rendezvous));
        let tables = SendTables::new(&Costs {
            in_place,
            copied,
            zero_copy_from: 2000,
            mapped_from: 500,
            buffered_below: 1500,
            cuda_ipc_from: 1200,
            has_threshold: false,
            has_gpu_direct: true,
        });
        for (memory, datatype, mode, size, expected) in [
            (Host, Contiguous, SendMode::Auto, 1000, Eager(Protocol::Fragmented)),
            (Host, Contiguous, SendMode::Auto, 1001, Rendezvous(RndvVariant::Get)),
            (Host, Contiguous, SendMode::Buffered, 1499, Eager(Protocol::Fragmented)),
            (Host, Contiguous, SendMode::Buffered, 1500, Rendezvous(RndvVariant::Get)),
            (Host, Iov, SendMode::Auto, 1001, Rendezvous(RndvVariant::Am)),
            (Mappable, Contiguous, SendMode::Auto, 499, Eager(Protocol::Fragmented)),
            (Mappable, Contiguous, SendMode::Auto, 500, Rendezvous(RndvVariant::Mapped)),
            (Mappable, Contiguous, SendMode::Eager, 1999, Eager(Protocol::Fragmented)),
            (Host, Contiguous, SendMode::Eager, 2000, Eager(Protocol::ZeroCopy)),
            (Host, Generic, SendMode::Eager, 2000, Eager(Protocol::Fragmented)),
            (Host, Generic, SendMode::Rendezvous, 100, Rendezvous(RndvVariant::Inline)),
            (Host, Generic, SendMode::Rendezvous, 101, Rendezvous(RndvVariant::Am)),
            (Host, Iov, SendMode::Throttled, 100, Rendezvous(RndvVariant::Recallable)),
            (Host, Generic, SendMode::Throttled, 100, Rendezvous(RndvVariant::Am)),
            (Gpu, Contiguous, SendMode::Auto, 1000, Eager(Protocol::Fragmented)),
            (Gpu, Contiguous, SendMode::Buffered, 1199, Rendezvous(RndvVariant::Get)),
            (Gpu, Contiguous, SendMode::Auto, 1200, Rendezvous(RndvVariant::CudaIpc)),
            (Gpu, Contiguous, SendMode::Eager, 2000, Eager(Protocol::Fragmented)),
            (Gpu, Contiguous, SendMode::Rendezvous, 100, Rendezvous(RndvVariant::Am)),
            (Gpu, Iov, SendMode::Auto, 1200, Rendezvous(RndvVariant::Am)),
            (Host, Iov, SendMode::Deferred, 100, Rendezvous(RndvVariant::Am)),
        ] {
            let key = SendKey { memory, datatype, mode };
            assert_eq!(tables.lookup(key, size), expected, "{key:?}, {size} bytes");
        }
    }
}
