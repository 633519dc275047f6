//! A region on one side of a connection, and operations on it from the other.

use std::ptr::NonNull;

use super::history::LocalBuffer;
use super::{End, Item, Rig, assert_fails, eventually, pattern};
use crate::conformance::Subject;
use crate::transport::Target;
use crate::{
    Access, Atomic, AtomicOperation, Buffer, Domain, Features, Flags, Interface, Outcome, Parcel,
    Registration, RemoteKey, Result, Status, Width,
};

pub(crate) struct Region {
    /// Dropping the registration revokes the keys.
    pub registration: Option<Registration>,
    pub memory: Buffer,
    /// The registered memory, held as words for their alignment.
    pub backing: Vec<u64>,
}

impl Region {
    /// The length is no multiple of a page, so that a range check which rounds is caught.
    pub(crate) const LENGTH: usize = (1 << 20) + 1000;

    /// `source` is [`Features::ALLOCATE`] or [`Features::REGISTER`].
    fn new(domain: &Domain, source: Features, access: Access) -> Result<Self> {
        let mut backing = Vec::new();
        let registration = if source == Features::ALLOCATE {
            domain.allocate(Self::LENGTH, access, None)?
        } else {
            // A word to spare on each side takes the accesses that should have been refused.
            backing = vec![0u64; Self::LENGTH / 8 + 2];
            let memory = Buffer::new(backing.as_mut_ptr().wrapping_add(1).cast(), Self::LENGTH);
            // SAFETY: The registration is dropped before the backing.
            unsafe { domain.register(memory, access) }?
        };
        let memory = registration.memory();
        assert_eq!(memory.length, Self::LENGTH, "the length of a registration's memory");
        // SAFETY: The memory has that length, and no peer has a key yet.
        unsafe { memory.pointer.copy_from(Self::first_contents().as_ptr(), Self::LENGTH) };
        Ok(Self { registration: Some(registration), memory, backing })
    }

    pub(crate) fn first_contents() -> Vec<u8> {
        pattern(1, Self::LENGTH)
    }

    pub(crate) fn address(&self, offset: i64) -> u64 {
        (self.memory.pointer.addr() as u64).wrapping_add_signed(offset)
    }

    pub(crate) fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(self.registration.is_some() && offset + length <= Self::LENGTH);
        let mut bytes = vec![0; length];
        // SAFETY: The range is inside the live memory. A peer may write it, so no slice is made.
        unsafe { self.memory.pointer.add(offset).copy_to(bytes.as_mut_ptr(), length) };
        bytes
    }

    pub(crate) fn pack_key(&self) -> Parcel {
        self.registration.as_ref().unwrap().pack_key().expect("pack_key")
    }
}

/// A connection whose `initiator` holds a key to a region of its `owner`.
pub(crate) struct RmaRig<'a> {
    pub key: RemoteKey,
    pub region: Region,
    pub rig: Rig<'a>,
    pub initiator: End,
    pub owner: End,
}

impl<'a> RmaRig<'a> {
    /// Makes a rig for each source of regions that the device has, if it has the operation
    /// `needed`. Checks that the device refuses whatever it lacks.
    pub(crate) fn each(subject: &'a Subject, needed: Features, access: Access) -> Vec<Self> {
        let sources = [Features::ALLOCATE, Features::REGISTER].into_iter();
        let mut rigs: Vec<_> =
            sources.filter_map(|source| Self::new(subject, source, access)).collect();
        if rigs.is_empty() {
            let key = Rig::new(subject, false).nodes[0].domain.unpack_key(Parcel::default());
            assert_fails(key, Status::Unsupported, "a key for a device with no regions");
        }
        if !subject.has(needed) {
            for mut rma in rigs.drain(..) {
                let what = format!("{needed:?}, which is not among the features,");
                assert_fails(rma.touch(needed, 0), Status::Unsupported, &what);
            }
        }
        rigs
    }

    fn new(subject: &'a Subject, source: Features, access: Access) -> Option<Self> {
        let mut rig = Rig::new(subject, false);
        let (initiator, owner) = rig.connect();
        let region = Region::new(&rig.node(owner).domain, source, access);
        if !subject.has(source) {
            assert_fails(region.map(drop), Status::Unsupported, &format!("{source:?}"));
            return None;
        }
        let region = region.expect("making a region");
        let key = region.pack_key();
        subject.check_may_carry(&key);
        let key = rig.node(initiator).domain.unpack_key(key).expect("unpack_key");
        Some(Self { key, region, rig, initiator, owner })
    }

    /// Carries out the operation that `feature` names, on at most eight bytes at `offset`.
    pub(crate) fn touch(&mut self, feature: Features, offset: i64) -> Result<()> {
        let add = |width| Atomic { operation: AtomicOperation::Add, width, value: 1, compare: 0 };
        match feature {
            Features::PUT => self.put(offset, vec![0xee; 8], None),
            Features::PUT_NOTIFY => self.put(offset, vec![0xee; 8], Some(1)),
            Features::GET => self.get(offset, 8).map(drop),
            Features::ATOMIC32 => self.atomic(offset, add(Width::U32), true).map(drop),
            Features::ATOMIC64 => self.atomic(offset, add(Width::U64), true).map(drop),
            Features::LISTS => self.list(true, vec![0; 7], Flags::empty()).map(drop),
            _ => unreachable!("{feature:?} is not an operation on remote memory"),
        }
    }

    /// Starts a put, whose source is overwritten as soon as it is complete.
    pub(crate) fn put(&mut self, offset: i64, bytes: Vec<u8>, notice: Option<u32>) -> Result<()> {
        let mut source = self.local(bytes);
        let buffer = source.buffer(0, source.bytes.len());
        let id = self.initiator.id;
        // SAFETY: The history keeps the source until the put is complete.
        let outcome = self.start(offset, |interface, target| unsafe {
            interface.put(id, buffer, target, notice)
        })?;
        self.rig[self.initiator].record(outcome, notice.map(Item::Notice), Some(source));
        Ok(())
    }

    /// Gets, and checks that the bytes around the destination are left alone.
    pub(crate) fn get(&mut self, offset: i64, length: usize) -> Result<Vec<u8>> {
        let mut destination = self.local(vec![0xaa; length + 2]);
        let buffer = destination.buffer(1, length);
        let id = self.initiator.id;
        // SAFETY: The destination outlives `finish`.
        let outcome =
            self.start(offset, |interface, target| unsafe { interface.get(id, buffer, target) })?;
        self.finish(outcome)?;
        let [0xaa, bytes @ .., 0xaa] = &destination.bytes[..] else {
            panic!("a get of {length} bytes wrote outside its destination");
        };
        Ok(bytes.to_vec())
    }

    /// Puts or gets `bytes` as blocks of 7, which start 8 apart in the region, and gives them back.
    pub(crate) fn list(&mut self, is_put: bool, bytes: Vec<u8>, flags: Flags) -> Result<Vec<u8>> {
        let (count, id, mut local) = (bytes.len() / 7, self.initiator.id, self.local(bytes));
        let buffers: Vec<_> = (0..count).map(|index| local.buffer(7 * index, 7)).collect();
        let outcome = self.start(0, |interface, target| {
            let blocks = buffers.iter().zip((target.address..).step_by(8));
            let blocks: Vec<_> =
                blocks.map(|(&local, address)| crate::Block { local, address }).collect();
            // SAFETY: The local bytes outlive `finish`.
            unsafe {
                match is_put {
                    true => interface.put_list(id, &blocks, target.key, flags),
                    false => interface.get_list(id, &blocks, target.key, flags),
                }
            }
        })?;
        self.finish(outcome).map(|()| local.bytes.to_vec())
    }

    /// Applies `atomic`, and gives the word's earlier value if `fetch` is set.
    pub(crate) fn atomic(&mut self, offset: i64, atomic: Atomic, fetch: bool) -> Result<u64> {
        let mut earlier = u64::MAX;
        let fetched = fetch.then_some(NonNull::from(&mut earlier));
        let id = self.initiator.id;
        // SAFETY: The word outlives `finish`.
        let outcome = self.start(offset, |interface, target| unsafe {
            interface.atomic(id, &atomic, target, fetched)
        })?;
        self.finish(outcome)?;
        Ok(earlier)
    }

    /// Waits for the initiator's operations, and then for the region to hold `bytes` at `offset`.
    #[track_caller]
    pub(crate) fn expect(&mut self, offset: usize, bytes: &[u8]) {
        self.finish(Outcome::Done).expect("the initiator's operations");
        eventually("the region to hold the right bytes", || {
            self.rig.node(self.owner).progress();
            self.region.read(offset, bytes.len()) == bytes
        });
    }

    fn local(&mut self, bytes: Vec<u8>) -> LocalBuffer {
        self.rig.node(self.initiator).local(bytes)
    }

    /// Repeats `operation` until there is room for it.
    fn start(
        &mut self,
        offset: i64,
        mut operation: impl FnMut(&mut Interface, Target<'_, RemoteKey>) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let (end, key, address) = (self.initiator, &self.key, self.region.address(offset));
        let mut result = Ok(Outcome::NoRoom);
        self.rig.wait("room", |rig| {
            let target = Target { key, address, flags: Flags::empty() };
            result = operation(&mut rig.node(end).interface, target);
            result != Ok(Outcome::NoRoom)
        });
        result
    }

    /// Waits for completion. A failed endpoint is closed, which frees the operation's memory.
    fn finish(&mut self, outcome: Outcome) -> Result<()> {
        let end = self.initiator;
        self.rig[end].record(outcome, None, None);
        self.rig.wait("an operation on remote memory", |rig| {
            rig[end].is_settled() || rig[end].failure.is_some()
        });
        let Some(failure) = self.rig[end].failure.clone() else { return Ok(()) };
        self.rig.close(end, self.owner);
        Err(failure)
    }
}
