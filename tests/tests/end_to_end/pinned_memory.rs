//! Large transfers from memory that may be too much to register, or whose pages change.

use ucp::Access;
use ucx_tests::*;

on_transports!(
    [named],
    large_transfers_arrive_whether_or_not_they_are_registered,
    new_pages_at_an_old_address_are_sent_and_filled
);

/// `cargo xtask rdma-test` also runs this under a low limit on locked memory.
fn large_transfers_arrive_whether_or_not_they_are_registered(setup: Setup) {
    const LARGE: usize = 12 << 20;
    let pair = Pair::new(setup);
    let receive = pair.b().tag_receive(vec![0; LARGE], 1);
    pair.finish(pair.endpoint.tag_send(pattern(1, LARGE), 1)).unwrap();
    assert_pattern(&pair.finish(receive).unwrap().buffer, 1);

    let region = pair.context.allocate(LARGE, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    pair.finish(pair.endpoint.put(pattern(2, LARGE), &key, 0)).unwrap();
    pair.endpoint.fence().unwrap();
    assert_pattern(&pair.finish(pair.endpoint.get(vec![0; LARGE], &key, 0)).unwrap().buffer, 2);

    // The sender's memory is registered already, and the receiver's cannot be.
    let receive = pair.a.tag_receive(vec![0; LARGE], 2);
    pair.finish(pair.back().tag_send(region, 2)).unwrap();
    assert_pattern(&pair.finish(receive).unwrap().buffer, 2);
}

/// A registration that was kept for too long would leave an adapter with the old pages.
fn new_pages_at_an_old_address_are_sent_and_filled(setup: Setup) {
    const SIZE: usize = 512 << 10;
    const ACCESS: i32 = libc::PROT_READ | libc::PROT_WRITE;
    const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: Each change leaves new pages at the address, which is the test's own.
    let changes: [fn(*mut libc::c_void); 4] = unsafe {
        [
            |_| {},
            |at| assert_eq!(libc::mmap(at, SIZE, ACCESS, PRIVATE | libc::MAP_FIXED, -1, 0), at),
            |at| assert_eq!(libc::madvise(at, SIZE, libc::MADV_DONTNEED), 0),
            |at| {
                let other = libc::mmap(std::ptr::null_mut(), SIZE, ACCESS, PRIVATE, -1, 0);
                assert_eq!(
                    libc::mremap(other, SIZE, SIZE, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, at),
                    at
                );
            },
        ]
    };
    let (pair, pages) = (Pair::new(setup), [(); 2].map(|()| ucs::Pages::new(SIZE, None).unwrap()));
    let [from, to] =
        pages.each_ref().map(|it| Span(std::ptr::slice_from_raw_parts_mut(it.start(), SIZE)));
    for (seed, change) in (0..8).zip(changes.into_iter().cycle()) {
        pages.iter().for_each(|it| change(it.start().cast()));
        // SAFETY: No request has the pages.
        unsafe { (*from.0).copy_from_slice(&pattern(seed, SIZE)) };
        let receive = pair.b().tag_receive(to, 1);
        pair.finish(pair.endpoint.tag_send(from, 1)).unwrap();
        // SAFETY: The receive has ended.
        assert_pattern(unsafe { &*pair.finish(receive).unwrap().buffer.0 }, seed);
    }
}

/// Pages that outlive each request that has them.
#[derive(Clone, Copy, Debug)]
struct Span(*mut [u8]);

// SAFETY: Any thread may use the pages.
unsafe impl Send for Span {}

// SAFETY: The pages outlive the request.
unsafe impl ucp::Buffer for Span {
    fn bytes(&self) -> *const [u8] {
        self.0
    }
}

// SAFETY: The pages outlive the request, and the test makes no reference to them meanwhile.
unsafe impl ucp::BufferMut for Span {
    fn bytes_mut(&mut self) -> *mut [u8] {
        self.0
    }
}
