//! Buffers that are huge, have a hole, or get new pages between two sends.

use std::ffi::c_void;
use std::ptr;

use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use ucp::{Access, Buffer, BufferMut};
use ucx_tests::*;

on_transports!([shm_and_cma, tcp, named], new_pages_at_an_old_address_are_what_is_sent);

/// A range of pages that the test maps, and leaves mapped.
#[derive(Clone, Copy)]
struct Pages(usize, usize);

// SAFETY: The tests change the pages only while no request has them.
unsafe impl Buffer for Pages {
    fn bytes(&self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.start().cast(), self.1)
    }
}

// SAFETY: The tests touch the pages only while no request has them.
unsafe impl BufferMut for Pages {
    fn bytes_mut(&mut self) -> *mut [u8] {
        self.bytes().cast_mut()
    }
}

impl Pages {
    /// Zeros, in place of whatever is at `fixed`.
    fn new(length: usize, fixed: Option<Self>) -> Self {
        let (access, mut flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        flags.set(MapFlags::FIXED, fixed.is_some());
        let wish = fixed.map_or(ptr::null_mut(), Self::start);
        // SAFETY: It replaces only pages of the test's own.
        Self(unsafe { mm::mmap_anonymous(wish, length, access, flags) }.unwrap().addr(), length)
    }

    fn start(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }

    fn slice<'a>(mut self) -> &'a mut [u8] {
        // SAFETY: The tests hold no two of these at once, nor one while a request has the pages.
        unsafe { &mut *self.bytes_mut() }
    }

    fn unmap(self) {
        // SAFETY: They are the test's own.
        unsafe { mm::munmap(self.start(), self.1) }.unwrap();
    }
}

/// In a process of its own, where no other test can map the addresses meanwhile.
fn new_pages_at_an_old_address_are_what_is_sent(setup: Setup) {
    const SIZE: usize = 1 << 20;
    Child::spawn(|_| {
        let (pair, pages) = (Pair::new(setup), Pages::new(SIZE, None));
        for (seed, change) in (0..).zip(["none", "MAP_FIXED", "munmap", "mremap"]) {
            match change {
                "none" => {}
                "MAP_FIXED" => _ = Pages::new(SIZE, Some(pages)),
                "munmap" => {
                    pages.unmap();
                    Pages::new(SIZE, Some(pages));
                }
                _ => {
                    let (other, flags) = (Pages::new(SIZE, None).start(), MremapFlags::MAYMOVE);
                    // SAFETY: Both are the test's own.
                    unsafe { mm::mremap_fixed(other, SIZE, SIZE, flags, pages.start()) }.unwrap();
                }
            }
            pages.slice().copy_from_slice(&pattern(seed, SIZE));
            let send = pair.endpoint.tag_send(pages, 1);
            assert_pattern(
                &pair.finish(pair.b().tag_receive(vec![0; SIZE], 1)).unwrap().buffer,
                seed,
            );
            pair.finish(send).unwrap();
        }
    })
    .join();
}

#[test]
fn a_source_with_an_inaccessible_page_fails_both_sides_and_nothing_else() {
    const SIZE: usize = 1 << 20;
    let (pair, page) = (Pair::new(Setup::shm_and_cma()), rustix::param::page_size());
    for hole in [0, SIZE / 2, SIZE - page] {
        let pages = Pages::new(SIZE, None);
        // SAFETY: The page is the test's own.
        unsafe { mm::mprotect(pages.start().byte_add(hole), page, MprotectFlags::empty()) }
            .unwrap();
        let send = pair.endpoint.tag_send(pages, 1);
        let error = pair.finish(pair.b().tag_receive(vec![0; SIZE], 1)).unwrap_err().to_string();
        assert!(error.ends_with("is not accessible"), "{error}");
        assert!(pair.finish(send).is_err());
        pair.settle();
    }
}

/// Each page of the source has its own number, so a piece that lands elsewhere shows.
#[test]
#[ignore = "needs 9 GiB of memory"]
fn sizes_around_two_and_four_gibibytes_arrive_exactly() {
    const MOST: usize = (1 << 32) + 1;
    let (source, sink) = (Pages::new(MOST, None), Pages::new(MOST + 1, None));
    for (number, page) in (1u64..).zip(source.slice().chunks_mut(4096)) {
        page.fill(number as u8 | 1);
        page.iter_mut().zip(number.to_le_bytes()).for_each(|(byte, digit)| *byte = digit);
    }
    let check = |size: usize, what: &str| {
        let (data, rest) = sink.slice().split_at_mut(size);
        assert!(*data == source.slice()[..size] && rest[0] == 0, "{what} of {size} bytes");
        data.fill(0);
    };
    for setup in [Setup::shm(), Setup::shm_and_cma(), Setup::tcp()] {
        let pair = Pair::new(setup);
        for size in [(1 << 31) - 1, 1 << 31, MOST] {
            let send = pair.endpoint.tag_send(Pages(source.0, size), 1);
            assert_eq!(pair.finish(pair.b().tag_receive(sink, 1)).unwrap().info.length, size);
            pair.finish(send).unwrap();
            check(size, "a message");
        }
        // SAFETY: The pages stay, and are looked at only between accesses.
        let region =
            unsafe { ucp::raw::register(&pair.context, sink.start().cast(), MOST, Access::all()) };
        let key = pair.endpoint.unpack_key(region.as_ref().unwrap().packed_key()).unwrap();
        pair.finish(pair.endpoint.put(source, &key, 0)).unwrap();
        pair.finish(pair.endpoint.flush()).unwrap();
        check(MOST, "a put");
    }
}
