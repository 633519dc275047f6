//! Atomics in shared memory that loom can follow.
//!
//! Loom's own atomics cannot lie in a mapped file. These have the layout of the real ones, and pass
//! each access on to a *shadow*: a loom atomic that stands for that place in that file. Payloads
//! count as plain accesses to the same shadows, since one lap's payload is the next lap's header.

#![cfg_attr(not(test), allow(dead_code))]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
pub(crate) use std::sync::atomic::{Ordering, compiler_fence};
use std::{iter, ptr};

pub(crate) use loom::sync::atomic::fence;
use loom::thread::{self, ThreadId};
use ucs::fork::Fd;

const LINE: usize = 64;

/// The most places that a test may touch.
const SHADOWS: usize = 128;

thread_local! {
    // Loom runs all of a test's threads on one real thread.
    static MEMORY: RefCell<Memory> = RefCell::default();
}

type Shadow = loom::sync::atomic::AtomicU64;

/// An inode, and an offset in its file.
type Place = (u64, usize);

#[derive(Default)]
struct Memory {
    mappings: Vec<(Range<usize>, Place)>,
    shadows: BTreeMap<Place, Rc<Shadow>>,
    /// Shadows are made in advance, since loom treats making an atomic as a write that can race.
    spare: Vec<Shadow>,
    /// The threads whose latest write was `SeqCst`.
    sequential: Vec<ThreadId>,
}

/// Forgets the last execution. A test calls this before it spawns any thread.
pub(crate) fn reset() {
    let spare = iter::repeat_with(Shadow::default).take(SHADOWS).collect();
    MEMORY.set(Memory { spare, ..Memory::default() });
}

/// Notes a mapping, so that all addresses of one place share a shadow.
pub(crate) fn mapped(file: &Fd, offset: usize, base: *mut u8, length: usize) {
    let place = (rustix::fs::fstat(file).unwrap().st_ino, offset);
    let addresses = base.addr()..base.addr() + length;
    MEMORY.with_borrow_mut(|memory| memory.mappings.push((addresses, place)));
}

/// Fails if writing `payload` was a race.
pub(crate) fn wrote(payload: &[u8]) {
    for (address, value) in samples(payload) {
        with_shadow(address, |shadow| {
            let shadow = Rc::get_mut(shadow).expect("a payload covers a word that is in use");
            shadow.with_mut(|word| *word = value);
        });
    }
}

/// Fails if reading `payload` is a race.
pub(crate) fn read(payload: &[u8]) {
    for (address, value) in samples(payload) {
        // SAFETY: Loom panics if this load races with a store.
        assert_eq!(with_shadow(address, |shadow| unsafe { shadow.unsync_load() }), value);
    }
}

/// The address and value of a payload's first word in each line.
fn samples(payload: &[u8]) -> impl Iterator<Item = (usize, u64)> {
    let words = payload.as_chunks().0.iter();
    let words = words.map(|word| (word.as_ptr().addr(), u64::from_ne_bytes(*word)));
    words.filter(|&(address, _)| address == payload.as_ptr().addr() || address % LINE == 0)
}

/// `access` must not let loom switch threads.
fn with_shadow<R>(address: usize, access: impl FnOnce(&mut Rc<Shadow>) -> R) -> R {
    MEMORY.with_borrow_mut(|Memory { mappings, shadows, spare, .. }| {
        let (addresses, (inode, offset)) =
            mappings.iter().rfind(|(addresses, _)| addresses.contains(&address)).unwrap();
        let shadow = shadows.entry((*inode, offset + address - addresses.start));
        access(shadow.or_insert_with(|| Rc::new(spare.pop().expect("too few shadows"))))
    })
}

pub(crate) type AtomicU32 = Atomic<u32>;
pub(crate) type AtomicU64 = Atomic<u64>;

/// Loom takes a `SeqCst` access for one that only acquires and releases, and would report
/// executions that cannot happen. Two rules are put back: such stores to one place have one order,
/// and such a load does not overtake such a write.
#[repr(transparent)]
#[derive(Debug, Default)]
pub(crate) struct Atomic<T>(T);

impl<T: Into<u64> + TryFrom<u64, Error: std::fmt::Debug>> Atomic<T> {
    pub(crate) fn load(&self, order: Ordering) -> T {
        let thread = thread::current().id();
        if order == Ordering::SeqCst
            && MEMORY.with_borrow(|memory| memory.sequential.contains(&thread))
        {
            fence(Ordering::SeqCst);
        }
        self.shadow().load(order).try_into().unwrap()
    }

    pub(crate) fn store(&self, value: T, order: Ordering) {
        if order == Ordering::SeqCst {
            self.written(order).swap(value.into(), Ordering::Release);
        } else {
            self.written(order).store(value.into(), order);
        }
    }

    pub(crate) fn swap(&self, value: T, order: Ordering) -> T {
        self.written(order).swap(value.into(), order).try_into().unwrap()
    }

    pub(crate) fn fetch_or(&self, value: T, order: Ordering) -> T {
        self.written(order).fetch_or(value.into(), order).try_into().unwrap()
    }

    fn written(&self, order: Ordering) -> Rc<Shadow> {
        let thread = thread::current().id();
        MEMORY.with_borrow_mut(|Memory { sequential, .. }| {
            sequential.retain(|&other| other != thread);
            sequential.extend((order == Ordering::SeqCst).then_some(thread));
        });
        self.shadow()
    }

    fn shadow(&self) -> Rc<Shadow> {
        with_shadow(ptr::from_ref(self).addr(), |shadow| Rc::clone(shadow))
    }
}
