//! Rules for remote memory. Each runs on allocated and on registered memory, as the device offers.

use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use super::Subject;
use super::host::{Damage, Item, Region, Rig, RmaRig, SendKind, assert_fails, pattern, sizes};
use crate::{
    Access, Atomic, AtomicOperation, Block, Buffer, Capabilities, Features, Flags, Status, Width,
};

const END: i64 = Region::LENGTH as i64;

/// Each operation on remote memory, what it needs, and the bytes that [`RmaRig::touch`] touches.
const OPERATIONS: [(Features, Access, i64); 5] = [
    (Features::PUT, Access::WRITE, 8),
    (Features::PUT_NOTIFY, Access::WRITE, 8),
    (Features::GET, Access::READ, 8),
    (Features::ATOMIC32, Access::all(), 4),
    (Features::ATOMIC64, Access::all(), 8),
];

/// A put of any size and alignment changes its range, and nothing else.
pub fn puts_land(subject: &Subject) {
    for mut rma in RmaRig::each(subject, Features::PUT, Access::WRITE) {
        let mut expected = Region::first_contents();
        for (offset, length) in ranges(subject) {
            let bytes = pattern((offset + 7 * length) as u64, length);
            expected[offset..][..length].copy_from_slice(&bytes);
            rma.put(offset as i64, bytes, None).expect("put");
            let around = offset.saturating_sub(16)..(offset + length + 16).min(Region::LENGTH);
            rma.expect(around.start, &expected[around]);
        }
        rma.expect(0, &expected);
    }
}

/// A get of any size and alignment fills its destination, and nothing else.
pub fn gets_fetch(subject: &Subject) {
    for mut rma in RmaRig::each(subject, Features::GET, Access::READ) {
        let contents = Region::first_contents();
        for (offset, length) in ranges(subject) {
            let bytes = rma.get(offset as i64, length).expect("get");
            assert!(bytes == contents[offset..][..length], "{length} bytes at offset {offset}");
        }
    }
}

/// A list moves each of its blocks with no help from the peer, and one that is too long is refused.
pub fn lists_move_each_block(subject: &Subject) {
    for mut rma in RmaRig::each(subject, Features::LISTS, Access::all()) {
        let mut expected = Region::first_contents();
        for (count, flags) in [(1, Flags::empty()), (Block::MAX_LIST, Flags::SHARED)] {
            let bytes = pattern(count as u64, 7 * count);
            for (index, block) in bytes.chunks(7).enumerate() {
                expected[8 * index..][..7].copy_from_slice(block);
            }
            rma.list(true, bytes.clone(), flags).expect("put");
            rma.expect(0, &expected);
            assert!(rma.list(false, vec![0; bytes.len()], flags).expect("get") == bytes);
        }
        let too_long = rma.list(true, vec![0; 7 * (Block::MAX_LIST + 1)], Flags::empty());
        assert_eq!(too_long.unwrap_err().status(), Status::ExceedsLimit);
    }
}

/// A put's notice comes after its data, in order with messages, also when room runs out.
pub fn a_notice_follows_its_data(subject: &Subject) {
    const COUNT: usize = 20_000;
    for mut rma in RmaRig::each(subject, Features::PUT_NOTIFY, Access::WRITE) {
        let (from, to) = (rma.initiator, rma.owner);
        let mut checked = 0;
        let mut check_notices = |rma: &RmaRig<'_>| {
            for &item in &rma.rig[to].received[checked..] {
                let Item::Notice(notice) = item else { continue };
                let slot = !notice as usize;
                assert_eq!(rma.region.read(slot * 8, 8), pattern(slot as u64, 8), "put {slot}");
            }
            checked = rma.rig[to].received.len();
        };
        for slot in 0..COUNT {
            let (bytes, notice) = (pattern(slot as u64, 8), !(slot as u32));
            rma.put(slot as i64 * 8, bytes, Some(notice)).expect("a put with a notice");
            if slot % 3 == 0 && subject.has(Features::MESSAGES) {
                rma.rig.send(from, SendKind::Packed, slot % 100, Flags::MAY_WAIT);
            }
            check_notices(&rma);
        }
        rma.put(0, Vec::new(), Some(u32::MAX)).expect("an empty put with a notice");
        rma.rig.deliver(from, to);
        check_notices(&rma);
    }
}

/// Of two puts to one place with a fence between them, the second stays.
pub fn a_fence_orders_puts(subject: &Subject) {
    for mut rma in RmaRig::each(subject, Features::PUT, Access::WRITE) {
        let (end, length) = (rma.initiator, subject.capabilities.max_transfer.min(100_000));
        for round in 0..20 {
            rma.put(0, pattern(round, length), None).expect("put");
            rma.rig.node(end).interface.fence(end.id).expect("fence");
            rma.put(length as i64 - 8, vec![round as u8; 8], None).expect("put");
            rma.rig.flush(end);
            rma.expect(0, &[pattern(round, length - 8), vec![round as u8; 8]].concat());
        }
    }
}

/// Every 32-bit operation gives the right result, and leaves the neighbouring words alone.
pub fn atomics_of_32_bits_work(subject: &Subject) {
    atomics_work(subject, Features::ATOMIC32, Width::U32);
}

/// Every 64-bit operation gives the right result, and leaves the neighbouring words alone.
pub fn atomics_of_64_bits_work(subject: &Subject) {
    atomics_work(subject, Features::ATOMIC64, Width::U64);
}

/// A key that offers a mapping shows the owner's memory there, until that is revoked.
pub fn a_mapping_is_the_owners_memory(subject: &Subject) {
    for mut rma in RmaRig::each(subject, Features::empty(), Access::all()) {
        let address = rma.region.address(END - 100);
        let Some(mapping) = rma.key.mapping() else { continue };
        let bytes = pattern(5, 100);
        // SAFETY: The source is readable.
        unsafe { mapping.put(Buffer::new(bytes.as_ptr(), 100), address) }.expect("a direct put");
        assert_eq!(rma.region.read(Region::LENGTH - 100, 100), bytes);
        assert_fails(mapping.locate(address, 101, Access::READ), Status::OutOfRange, "101 bytes");
        rma.region.registration = None;
        let result = mapping.locate(address, 1, Access::READ);
        assert_fails(result, Status::InvalidAddress, "a revoked mapping");
    }
}

/// An operation that leaves the region is an error of its own, and changes nothing.
pub fn ranges_are_checked(subject: &Subject) {
    for (feature, _, size) in OPERATIONS {
        for mut rma in RmaRig::each(subject, feature, Access::all()) {
            for offset in [-size, -1, END - size + 1, END, END + 4096, i64::MAX - 7, i64::MIN] {
                let what = format!("{feature:?} at offset {offset}");
                assert_fails(rma.touch(feature, offset), Status::OutOfRange, &what);
            }
            rma.expect(0, &Region::first_contents());
            rma.touch(feature, END - size).expect("an operation on the region's last bytes");
            rma.rig.exchange(rma.initiator, rma.owner);
        }
    }
}

/// An operation that the owner did not permit is an error of its own, and changes nothing.
pub fn permissions_are_checked(subject: &Subject) {
    for (feature, needed, _) in OPERATIONS {
        for access in [Access::READ, Access::WRITE] {
            for mut rma in RmaRig::each(subject, feature, access) {
                let (result, what) = (rma.touch(feature, 0), format!("{feature:?}, {access:?}"));
                if access.contains(needed) {
                    result.expect(&what);
                } else {
                    assert_fails(result, Status::Rejected, &what);
                    rma.expect(0, &Region::first_contents());
                }
                rma.rig.exchange(rma.initiator, rma.owner);
            }
        }
    }
}

/// Once the registration is dropped, its keys fail: those in use, and those still on their way.
/// With [`Features::KEY_FAULTS_ARE_FATAL`] the endpoint fails instead, and no other.
pub fn a_revoked_key_fails(subject: &Subject) {
    for (feature, ..) in OPERATIONS {
        for mut rma in RmaRig::each(subject, feature, Access::all()) {
            rma.touch(feature, 0).expect("an operation on a live region");
            rma.rig.flush(rma.initiator);
            let on_its_way = rma.region.pack_key();
            rma.region.registration = None;

            let what = format!("{feature:?} on a revoked region");
            if subject.has(Features::KEY_FAULTS_ARE_FATAL) {
                revoked_key_is_fatal(&mut rma, feature, &what);
                continue;
            }
            assert_fails(rma.touch(feature, 0), Status::InvalidAddress, &what);
            let late = rma.rig.node(rma.initiator).domain.unpack_key(on_its_way);
            let result = late.and_then(|key| {
                rma.key = key;
                rma.touch(feature, 0)
            });
            assert_fails(result, Status::InvalidAddress, &what);
            rma.rig.exchange(rma.initiator, rma.owner);
        }
    }
}

/// A key of the wrong shape is an error, and no key causes a panic.
pub fn damaged_keys_are_errors(subject: &Subject) {
    for mut rma in RmaRig::each(subject, Features::empty(), Access::all()) {
        let domain = &rma.rig.node(rma.initiator).domain;
        for damage in Damage::all_for(&rma.region.pack_key()) {
            let mut key = rma.region.pack_key();
            damage.apply(&mut key);
            damage.check(domain.unpack_key(key));
        }
        domain.unpack_key(rma.region.pack_key()).expect("unpacking an intact key");
    }
}

/// Allocated memory is zeroed and page-aligned, and an impossible size is an error.
pub fn allocations_are_zeroed_and_aligned(subject: &Subject) {
    let rig = Rig::new(subject, false);
    let allocate = |length| rig.nodes[0].domain.allocate(length, Access::all(), None);
    if !subject.has(Features::ALLOCATE) {
        return assert_fails(allocate(4096), Status::Unsupported, "an allocation");
    }
    // SAFETY: This has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    // One size is allocated twice, in case the first allocation is recycled.
    for length in [0, 1, page, page, 3 * page + 1, 4 << 20] {
        let allocation = allocate(length).expect("allocate");
        let memory = allocation.memory();
        assert_eq!((memory.pointer.addr() % page, memory.length), (0, length));
        // SAFETY: The memory is alive, and no peer has a key to it.
        let bytes = unsafe { slice::from_raw_parts_mut(memory.pointer, length) };
        assert!(bytes == vec![0; length], "an allocation of {length} bytes is not zeroed");
        bytes.fill(0xee);
    }
    for length in [usize::MAX / 4, usize::MAX] {
        assert_fails(allocate(length), Status::NoMemory, "an impossible allocation");
    }
}

/// Memory is allocated where the host asks, unless something is there already.
pub fn allocation_honours_a_fixed_address(subject: &Subject) {
    // Far from where the kernel and the allocator put things, and inside a 39-bit address space.
    let address = (1 << 37) + (ucs::random_u64() % (1 << 15)) * (2 << 20);
    let requested = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
    let rig = Rig::new(subject, false);
    let allocate = || rig.nodes[0].domain.allocate(10_000, Access::all(), requested);
    if !subject.has(Features::ALLOCATE) {
        return assert_fails(allocate(), Status::Unsupported, "an allocation");
    }
    // The second time shows that dropping the first has freed the address.
    for _ in 0..2 {
        let allocation = allocate().expect("allocating at a free address");
        let first = allocation.memory().pointer;
        assert_eq!(NonNull::new(first), requested);
        // SAFETY: The memory is alive, and no peer has a key to it.
        unsafe {
            first.write_volatile(7);
            assert!(allocate().is_err(), "it allocated at an address that is in use");
            assert_eq!(first.read_volatile(), 7, "a refused allocation replaced the memory");
        }
    }
}

fn revoked_key_is_fatal(rma: &mut RmaRig<'_>, feature: Features, what: &str) {
    let (from, to, bystanders) = (rma.initiator, rma.owner, rma.rig.connect());
    (rma.rig[from].may_fail, rma.rig[to].may_fail) = (true, true);
    let before = rma.region.backing.clone();
    let result = rma.touch(feature, 0).and_then(|()| {
        // A put can be complete before it has arrived.
        rma.rig.wait("a failure", |rig| rig[from].failure.is_some());
        rma.rig[from].failure.clone().map_or(Ok(()), Err)
    });
    assert_fails(result, Status::InvalidAddress, what);
    assert!(rma.region.backing == before, "{what} changed the memory");
    rma.rig.exchange(bystanders.0, bystanders.1);
}

/// With [`Features::NEEDS_LOCAL_KEY`], small puts and gets work on memory that is not registered.
pub fn small_transfers_need_no_local_key(subject: &Subject) {
    let Capabilities { max_short, max_packed, max_transfer, .. } = subject.capabilities;
    for (feature, limit) in [(Features::PUT, max_short), (Features::GET, max_packed)] {
        for mut rma in RmaRig::each(subject, feature, Access::all()) {
            rma.rig.node(rma.initiator).needs_local_key = false;
            for length in sizes(limit.min(max_transfer).min(Region::LENGTH - 3)) {
                if feature == Features::PUT {
                    let bytes = pattern(length as u64, length);
                    rma.put(3, bytes.clone(), None).expect("put");
                    rma.expect(3, &bytes);
                } else {
                    assert!(rma.get(3, length).expect("get") == rma.region.read(3, length));
                }
            }
        }
    }
}

/// Offsets and lengths: each size at some alignment, and at the very end of the region.
fn ranges(subject: &Subject) -> impl Iterator<Item = (usize, usize)> {
    sizes(subject.capabilities.max_transfer.min(Region::LENGTH)).flat_map(|length| {
        let last = Region::LENGTH - length;
        [((length * 5 % 67).min(last), length), (last, length)]
    })
}

fn atomics_work(subject: &Subject, feature: Features, width: Width) {
    use AtomicOperation::*;
    const OFFSET: usize = 8;

    let size = width as usize;
    let mask = u64::MAX >> (64 - 8 * size);
    for mut rma in RmaRig::each(subject, feature, Access::all()) {
        let mut expected = Region::first_contents()[..32].to_vec();
        let mut word = 0x8123_4567_89ab_cdef & mask;
        let first = Atomic { operation: Swap, width, value: word, compare: 0 };
        rma.atomic(OFFSET as i64, first, true).expect("an atomic swap");

        let operands = [mask, 0xf0f0_1234_ff00_8765 & mask, 1, mask / 2 + 1, 0];
        let operations = [Add, Xor, And, Or, CompareSwap, Add, Swap];
        for round in 0..operands.len() * operations.len() * 2 {
            let (operation, value) = (operations[round % 7], operands[round % 5]);
            // Every third comparison fails, in the top bit alone.
            let compare = if round % 3 == 0 { word ^ (mask / 2 + 1) } else { word };
            let (atomic, fetch) = (Atomic { operation, width, value, compare }, round % 2 == 0);
            let earlier = rma.atomic(OFFSET as i64, atomic, fetch).expect("an atomic operation");
            assert!(!fetch || earlier == word, "{atomic:x?} on {word:#x} fetched {earlier:#x}");
            word = match operation {
                Add => word.wrapping_add(value) & mask,
                And => word & value,
                Or => word | value,
                Xor => word ^ value,
                CompareSwap if compare != word => word,
                Swap | CompareSwap => value,
            };
            expected[OFFSET..][..size].copy_from_slice(&match width {
                Width::U32 => (word as u32).to_ne_bytes().to_vec(),
                Width::U64 => word.to_ne_bytes().to_vec(),
            });
            rma.expect(0, &expected);
        }

        assert_fails(rma.touch(feature, 1), Status::InvalidParam, "a misaligned atomic");
        if subject.has(Features::COHERENT_ATOMICS) {
            race_with_the_processor(&mut rma, width);
        }
    }
}

fn race_with_the_processor(rma: &mut RmaRig<'_>, width: Width) {
    const COUNT: u64 = 20_000;
    let atomic = |operation, value| Atomic { operation, width, value, compare: 0 };
    rma.atomic(0, atomic(AtomicOperation::Swap, 0), true).expect("an atomic swap");
    let word = rma.region.memory.pointer;
    // SAFETY: The word is aligned, outlives the threads, and is used at only one of these widths.
    let (narrow, wide) =
        unsafe { (AtomicU32::from_ptr(word.cast()), AtomicU64::from_ptr(word.cast())) };
    let mut local = 0u64;
    thread::scope(|scope| {
        let remote = scope.spawn(|| {
            for _ in 0..COUNT {
                rma.atomic(0, atomic(AtomicOperation::Add, 1), true).expect("an atomic add");
            }
        });
        while !remote.is_finished() && local < 1 << 30 {
            match width {
                Width::U32 => _ = narrow.fetch_add(1, Ordering::Relaxed),
                Width::U64 => _ = wide.fetch_add(1, Ordering::Relaxed),
            }
            local += 1;
            // An addition that is a loop of compare-and-swap succeeds only in such a pause.
            if local.is_multiple_of(10_000) {
                thread::sleep(Duration::from_micros(50));
            }
        }
    });
    let total = rma.atomic(0, atomic(AtomicOperation::Or, 0), true).expect("an atomic or");
    assert_eq!(total, COUNT + local, "additions were lost in a race with the processor");
}
