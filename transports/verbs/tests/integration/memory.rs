//! The cache of registrations. The process has one, so these checks take turns in one test.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use ucs::config::Config;
use uct::{Access, Buffer};
use uct_verbs::simulated::{Adapter, Model};
use uct_verbs::{Memory, Port, RC};

const SIZE: usize = 256 << 10;

struct Subject {
    adapter: Adapter,
    memory: Memory,
}

impl Subject {
    fn new(locked_memory: usize, max_cached: usize) -> Self {
        let (adapter, mut config) =
            (Adapter::plug_in(Model { locked_memory, ..Model::default() }), Config::default());
        let port = Port::open(&adapter.port(), config.set("RCACHE_MAX_SIZE", max_cached), &RC);
        Self { memory: Memory::new(&port.unwrap()), adapter }
    }

    /// Whether using `length` bytes at `start` takes a registration.
    fn misses(&self, start: *mut c_void, length: usize) -> bool {
        let before = self.adapter.counters().registrations;
        // SAFETY: The memory is mapped, and nothing accesses it.
        unsafe { self.memory.register_cached(Buffer::new(start.cast(), length), Access::READ) }
            .unwrap();
        self.adapter.counters().registrations > before
    }

    /// Uses the memory until it is cached. A lookup passes the cache by while any thread unmaps.
    #[track_caller]
    fn cache(&self, start: *mut c_void, length: usize) {
        assert!((0..1000).any(|_| !self.misses(start, length)), "it is never cached");
    }
}

/// Maps pages between two that cannot be accessed, so that they share their mapping with nothing.
fn map(length: usize, flags: i32) -> *mut c_void {
    let page = rustix::param::page_size();
    // SAFETY: The kernel chooses the address.
    unsafe {
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start = libc::mmap(ptr::null_mut(), length + 2 * page, libc::PROT_NONE, private, -1, 0);
        map_at(start.byte_add(page), length, flags)
    }
}

/// # Safety
/// The range must be the test's own.
unsafe fn map_at(start: *mut c_void, length: usize, flags: i32) -> *mut c_void {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: The caller owns the range.
    assert_eq!(unsafe { libc::mmap(start, length, access, flags, -1, 0) }, start);
    start
}

#[test]
fn registrations_are_cached() {
    let subject = Subject::new(usize::MAX, 4 * SIZE);
    let port = Port::open(&subject.adapter.port(), &Config::default(), &RC).unwrap();
    if port.capabilities().registration > 10e-6 {
        // This kernel, or a seccomp filter, has no `userfaultfd` for us.
        let start = map(SIZE, libc::MAP_PRIVATE);
        return assert!((0..3).all(|_| subject.misses(start, SIZE)));
    }
    a_buffer_and_its_parts_are_registered_once(&subject);
    changed_pages_are_registered_anew(&subject);
    an_address_that_another_thread_has_just_unmapped_misses(&subject);
    what_a_file_or_a_region_holds_is_never_kept(&subject);
    the_cache_is_bounded(&subject);
    let adapter = subject.adapter.clone();
    drop(subject);
    assert_eq!(adapter.counters().registered_bytes, 0);
    the_cache_yields_to_the_limit_on_locked_memory();
}

fn a_buffer_and_its_parts_are_registered_once(subject: &Subject) {
    let start = map(SIZE, libc::MAP_PRIVATE);
    assert_eq!((0..1000).filter(|_| subject.misses(start, SIZE)).count(), 1);
    assert!(!subject.misses(start.wrapping_byte_add(5000), 100));
}

fn changed_pages_are_registered_anew(subject: &Subject) {
    let moving = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: Each change is to the test's own pages, and leaves pages at the address.
    let changes: [&dyn Fn(*mut c_void); 5] = unsafe {
        [
            &|start| _ = map_at(start.byte_add(SIZE / 2), SIZE / 2, libc::MAP_PRIVATE),
            &|start| assert_eq!(libc::madvise(start, SIZE / 4, libc::MADV_DONTNEED), 0),
            &|start| assert_eq!(libc::madvise(start, SIZE, libc::MADV_FREE), 0),
            &|start| {
                assert_eq!(
                    libc::mremap(map(SIZE, libc::MAP_PRIVATE), SIZE, SIZE, moving, start),
                    start
                )
            },
            &|start| {
                let other = map(SIZE, libc::MAP_PRIVATE);
                assert_eq!(
                    libc::mremap(start, SIZE, SIZE, moving | libc::MREMAP_DONTUNMAP, other),
                    other
                );
            },
        ]
    };
    for (index, change) in changes.into_iter().enumerate() {
        let start = map(SIZE, libc::MAP_PRIVATE);
        subject.cache(start, SIZE);
        change(start);
        assert!(subject.misses(start, SIZE), "change {index}");
    }

    // The program can still grow a mapping of which only a part is cached, and its pages are let go.
    let (start, deadline) =
        (map(SIZE, libc::MAP_PRIVATE), Instant::now() + Duration::from_secs(30));
    subject.cache(start, SIZE / 2);
    let cached = subject.adapter.counters().registered_bytes;
    // SAFETY: The pages are the test's own.
    let moved = unsafe { libc::mremap(start, SIZE, 2 * SIZE, libc::MREMAP_MAYMOVE) };
    assert_ne!(moved, libc::MAP_FAILED);
    while subject.adapter.counters().registered_bytes != cached - SIZE / 2 {
        assert!(Instant::now() < deadline, "the pages stay pinned");
        thread::yield_now();
    }
}

/// The lookup comes as soon as the new pages show, which is often before their event has been read.
fn an_address_that_another_thread_has_just_unmapped_misses(subject: &Subject) {
    let start = map(SIZE, libc::MAP_PRIVATE);
    let address = start.expose_provenance();
    for _ in 0..300 {
        subject.cache(start, SIZE);
        // SAFETY: Some page is mapped at the address at all times.
        unsafe {
            start.cast::<u8>().write_volatile(1);
            thread::scope(|scope| {
                scope.spawn(|| {
                    _ = map_at(ptr::with_exposed_provenance_mut(address), SIZE, libc::MAP_PRIVATE)
                });
                while start.cast::<u8>().read_volatile() == 1 {}
                assert!(subject.misses(start, SIZE));
            });
        }
    }
}

fn what_a_file_or_a_region_holds_is_never_kept(subject: &Subject) {
    let (shared, private) = (map(SIZE, libc::MAP_SHARED), map(SIZE, libc::MAP_PRIVATE));
    assert!((0..3).all(|_| subject.misses(shared, SIZE)));
    let before = subject.adapter.counters().registered_bytes;
    // SAFETY: The memory is mapped, and nothing accesses it.
    drop(
        unsafe { subject.memory.register(Buffer::new(private.cast(), SIZE), Access::READ) }
            .unwrap(),
    );
    assert!(subject.adapter.counters().registered_bytes <= before && subject.misses(private, SIZE));
}

fn the_cache_is_bounded(subject: &Subject) {
    let buffers = [(); 6].map(|()| map(SIZE, libc::MAP_PRIVATE));
    for &buffer in &buffers[1..] {
        subject.cache(buffers[0], SIZE);
        subject.cache(buffer, SIZE);
    }
    assert_eq!(subject.adapter.counters().registered_bytes, 4 * SIZE);
    assert!(!subject.misses(buffers[0], SIZE) && subject.misses(buffers[1], SIZE));
}

fn the_cache_yields_to_the_limit_on_locked_memory() {
    let subject = Subject::new(2 * SIZE, 4 * SIZE);
    (0..2).for_each(|_| subject.cache(map(SIZE, libc::MAP_PRIVATE), SIZE));
    let _region = subject.memory.allocate(2 * SIZE, Access::all(), None).unwrap();
    assert_eq!(subject.adapter.counters().registered_bytes, 2 * SIZE);
}
