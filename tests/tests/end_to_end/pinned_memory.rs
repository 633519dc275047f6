//! Large transfers from memory that may be too much to register.

use ucp::Access;
use ucx_tests::*;

on_transports!([named], large_transfers_arrive_whether_or_not_they_are_registered);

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
