//! The kinds of buffer that a request can own, and the kinds of handle that a service shares.

use std::sync::Arc;

use ucp::{Access, Bytes, BytesMut, Datatype, Error, Status};
use ucx_tests::*;

on_every_transport!(
    every_kind_of_buffer_carries_its_bytes,
    slices_of_a_region_are_blocks_of_their_own
);
on_transports!([shm, tcp], the_last_clone_of_an_endpoint_closes_it);
on_transports!([shm, shm_and_cma, tcp], a_read_only_grant_lets_a_peer_get_its_part_and_no_more);

fn every_kind_of_buffer_carries_its_bytes(setup: Setup) {
    fn pass(pair: &Pair, buffer: impl Datatype) {
        drop(pair.endpoint.tag_send(buffer, 1));
        assert_eq!(
            pair.finish(pair.b().tag_receive(BytesMut::zeroed(3), 1)).unwrap().buffer,
            "abc"
        );
    }
    let pair = Pair::new(setup);
    pass(&pair, Bytes::from(b"-abc".to_vec()).slice(1..));
    pass(&pair, BytesMut::from("abc"));
    pass(&pair, Arc::new(b"abc".to_vec()));
    pass(&pair, *b"abc");
    pass(&pair, Box::new(*b"abc"));
}

fn slices_of_a_region_are_blocks_of_their_own(setup: Setup) {
    const BLOCK: usize = 200_000;
    let pair = Pair::new(setup);
    let pool = Arc::new(pair.context.allocate(3 * BLOCK, Access::all()).unwrap());
    let [from, to] = [2, 1].map(|index| pool.slice(index * BLOCK, BLOCK).unwrap());
    from.write(0, &pattern(1, BLOCK)).unwrap();
    assert!(matches!(to.write(1, &pattern(1, BLOCK)), Err(Error::OutOfRange { .. })));
    assert!(matches!(pool.slice(usize::MAX, 2), Err(Error::OutOfRange { .. })));
    drop(pair.endpoint.tag_send(from, 1));
    pair.finish(pair.b().tag_receive(to, 1)).unwrap();
    let mut bytes = vec![9; 2 * BLOCK];
    pool.read(0, &mut bytes).unwrap();
    assert!(bytes == [vec![0; BLOCK], pattern(1, BLOCK)].concat());
}

fn the_last_clone_of_an_endpoint_closes_it(setup: Setup) {
    let (ours, theirs) = (
        setup.context(&[]).worker_builder().multi().unwrap(),
        setup.context(&[]).worker().unwrap(),
    );
    let listener = theirs.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let first = ours.dial(listener.local_address()).unwrap();
    let (second, mut connected) = (first.clone(), first.connected());
    let request = listener.next_blocking(far_off()).unwrap();
    assert!(!connected.test());
    let (id, back) = (request.endpoint_id(), theirs.accept(request).unwrap());
    assert_eq!(back.id(), id);
    wait(connected).unwrap();

    drop(first);
    wait(second.stream_send(b"still open"))
        .and_then(|_| wait(second.stream_send(b"!!!!!!!!!!")))
        .unwrap();
    assert_eq!(wait(back.stream_receive_all(vec![0; 20])).unwrap().info, 20);
    let mut closed = back.peer_closed();
    assert!(!closed.test());
    drop(second);
    progress_until(&[&theirs], || (ours.progress(), closed.test()).1);
    closed.wait().unwrap();
}

fn a_read_only_grant_lets_a_peer_get_its_part_and_no_more(setup: Setup) {
    let pair = Pair::new(setup);
    let region = pair.context.register(b"abcdef".to_vec().into(), Access::all()).unwrap();
    region.guard().unwrap();
    let (key, grant) = (
        pair.endpoint.unpack_key(region.packed_key()).unwrap(),
        pair.back().grant_read(&region, 2, 3).unwrap(),
    );
    let get = |offset| {
        pair.finish(pair.endpoint.get(vec![0; 3], &key, offset))
            .map(|it| it.buffer)
            .map_err(Error::from)
    };
    assert_eq!(get(2), Ok(b"cde".to_vec()));
    drop(pair.endpoint.put(b"x", &key, 2));
    assert_eq!(pair.finish(pair.endpoint.flush()).unwrap_err().error.status(), Status::Rejected);
    assert_eq!((get(2), get(3)), (Ok(b"cde".to_vec()), Err(Error::AccessDenied)));
    drop(grant);
    assert_eq!(get(2), Err(Error::AccessDenied));
}
