//! The frames of emulated accesses, flushes and fences, from either side.

use ucs::Status;
use uct::Access;

use super::*;
use crate::engine::frame::{ATOMIC, FLUSH, GET, NOTICE, PUT, REPLY, encode_atomic};
use crate::engine::operation::{Delivery, Options};
use crate::engine::testing::{
    PEER, connected, data, deliver, frame, outcome, pending, sent, try_deliver, violation,
};
use crate::memory::PackedKey;
use crate::{AtomicOperation, Region};

const REGION: u64 = 44;
const ADDRESS: u64 = 4096;

/// A key to 100 bytes of the peer's, which no transport serves natively.
fn key(engine: &mut Engine) -> Arc<UnpackedKey> {
    let (context, extent) = (engine.context.0.id, [ADDRESS, 100, Access::all().bits().into()]);
    let packed = PackedKey {
        context,
        region: REGION,
        extent,
        parts: Vec::new(),
        may_run_on: false,
        gpu: None,
    };
    unpack_key(engine, PEER, packed).unwrap().0
}

fn put_at(engine: &mut Engine, offset: u64) {
    let key = key(engine);
    // SAFETY: The bytes are static.
    unsafe { put(engine, PEER, data(b"abc"), &key, offset, Options::new()) }.map(drop).unwrap();
}

/// Eight bytes of ours, with the id and the address by which the peer names them.
fn region(engine: &Engine, access: Access) -> (Region, u64, u64) {
    let region = engine.context.register(vec![0; 8].into(), access).unwrap();
    let (id, address) = (region.id(), region.as_ptr().addr() as u64);
    (region, id, address)
}

#[test]
fn puts_are_confirmed_by_one_flush_and_a_fence_between_them_sends_nothing() {
    let engine = &mut connected(&[]);
    put_at(engine, 0);
    fence(engine, PEER).unwrap();
    put_at(engine, 3);
    let op = pending(flush(engine, PEER, Options::new()));
    let puts = [ADDRESS, ADDRESS + 3].map(|address| frame(PUT, address, &[REGION], b"abc"));
    assert_eq!(sent(engine), [&puts[..], &[frame(FLUSH, 0, &[], &[])]].concat());
    assert_eq!(outcome(engine, op), None);
    deliver(engine, frame(REPLY, 0, &[], &[]));
    assert_eq!(outcome(engine, op), Some(Ok(0)));
    assert_eq!(violation(engine, frame(REPLY, 0, &[], &[])), "a reply to nothing");
}

#[test]
fn a_fetch_confirms_the_puts_before_it_unless_one_was_refused() {
    let engine = &mut connected(&[]);
    let key = key(engine);
    for (reply, puts_again, asks) in
        [(&[5][..], false, false), (&[5], true, true), (&[5, 0], false, true)]
    {
        put_at(engine, 0);
        let add = (AtomicOperation::Add(1u64).into(), true);
        let fetch = pending(atomic(engine, PEER, add, &key, 8, Options::new()));
        puts_again.then(|| put_at(engine, 0));
        deliver(engine, frame(REPLY, 0, reply, &[]));
        assert_eq!(outcome(engine, fetch), Some(Ok(0)));
        flush(engine, PEER, Options::new()).map(drop).unwrap();
        assert_eq!(sent(engine) == [frame(FLUSH, 0, &[], &[])], asks, "{reply:?}");
        asks.then(|| deliver(engine, frame(REPLY, 0, &[], &[])));
    }
}

#[test]
fn the_reply_to_a_fetch_tells_of_a_refusal_until_a_flush_has_reported_that() {
    let engine = &mut connected(&[]);
    let (_region, id, address) = region(engine, Access::all());
    let [kind, value, compare] = encode_atomic(&AtomicOperation::Add(2u64).into(), true);
    let fetch = || frame(ATOMIC, address, &[id, kind, value, compare], &[]);
    deliver(engine, frame(PUT, address + 8, &[id], b"beyond"));
    assert_eq!(deliver(engine, fetch()), [frame(REPLY, 0, &[0, 0], &[])]);
    assert_ne!(deliver(engine, frame(FLUSH, 0, &[], &[]))[0].1, 0);
    assert_eq!(deliver(engine, fetch()), [frame(REPLY, 0, &[2], &[])]);
}

#[test]
fn a_fence_holds_a_put_back_behind_a_get_but_not_behind_a_fetch() {
    let (engine, mut buffer) = (&mut connected(&[]), [0; 3]);
    let key = key(engine);
    let fenced_put = |engine: &mut Engine| {
        fence(engine, PEER).unwrap();
        put_at(engine, 0);
        sent(engine).iter().map(|frame| frame.0).collect::<Vec<_>>()
    };
    pending(atomic(
        engine,
        PEER,
        (AtomicOperation::Add(1u64).into(), true),
        &key,
        8,
        Options::new(),
    ));
    assert_eq!(fenced_put(engine), [ATOMIC, PUT]);
    assert!(!engine.connections[PEER].allows_direct_access());
    // SAFETY: The buffer outlives the get.
    pending(unsafe { get(engine, PEER, (&raw mut buffer[..]).into(), &key, 0, Options::new()) });
    assert_eq!(fenced_put(engine), [GET, FLUSH]);
    deliver(engine, frame(REPLY, 0, &[5], &[]));
    assert_eq!(deliver(engine, frame(REPLY, 0, &[], b"abc")), []);
    assert_eq!(
        deliver(engine, frame(REPLY, 0, &[], &[])),
        [frame(PUT, ADDRESS, &[REGION], b"abc")]
    );
}

#[test]
fn replies_fill_gets_in_order_and_a_flush_reports_a_refused_one() {
    let (engine, mut buffers) = (&mut connected(&[]), [[0; 3]; 2]);
    let key = key(engine);
    let gets = buffers.each_mut().map(|buffer| {
        // SAFETY: The buffer outlives the get.
        pending(unsafe { get(engine, PEER, (&raw mut buffer[..]).into(), &key, 5, Options::new()) })
    });
    let flush = pending(flush(engine, PEER, Options::new()));
    assert_eq!(sent(engine), vec![frame(GET, ADDRESS + 5, &[REGION, 3, 0, 0], &[]); 2]);
    deliver(engine, frame(REPLY, 0, &[], b"ab"));
    assert_eq!(violation(engine, frame(REPLY, 0, &[], b"cd")), "more data than a get asked for");
    deliver(engine, frame(REPLY, 0, &[], b"c"));
    deliver(engine, frame(REPLY, Status::InvalidAddress.code() as u64, &[], &[]));
    let outcomes = [gets[0], gets[1], flush].map(|op| outcome(engine, op));
    assert_eq!(outcomes, [Ok(0), Err(Error::Revoked), Err(Error::Revoked)].map(Some));
    assert_eq!(&buffers[0], b"abc");
}

#[test]
fn the_responder_acts_on_each_kind_of_access() {
    let engine = &mut connected(&[]);
    let (_region, id, address) = region(engine, Access::all());
    assert_eq!(deliver(engine, frame(PUT, address, &[id], &5u64.to_ne_bytes())), []);
    let notice = try_deliver(engine, &frame(NOTICE, address, &[id, 8, 9], &[]));
    assert!(matches!(notice, Ok(Some(Delivery::Notice(PEER, 9, Some(_))))));
    let [kind, value, compare] = encode_atomic(&AtomicOperation::Add(2u64).into(), true);
    assert_eq!(
        deliver(engine, frame(ATOMIC, address, &[id, kind, value, compare], &[])),
        [frame(REPLY, 0, &[5], &[])]
    );
    assert_eq!(
        deliver(engine, frame(GET, address, &[id, 8], &[])),
        [frame(REPLY, 0, &[], &7u64.to_ne_bytes())]
    );
}

#[test]
fn the_responder_reports_a_refused_put_at_the_next_flush_only() {
    let engine = &mut connected(&[]);
    let (region, id, address) = region(engine, Access::all());
    region.guard().unwrap();
    let granted = grant(engine, PEER, &region, 0..4, Access::WRITE).unwrap();
    let flush_after = |engine: &mut Engine, offset| {
        deliver(engine, frame(PUT, address + offset, &[id], b"abcd"));
        deliver(engine, frame(FLUSH, 0, &[], &[]))[0].1 as i32
    };
    assert_eq!([4, 0].map(|offset| flush_after(engine, offset)), [Status::Rejected.code(), 0]);
    withdraw_grant(engine, granted);
    assert_eq!(flush_after(engine, 0), Status::Rejected.code());
    let mut contents = [0; 8];
    region.read(0, &mut contents).unwrap();
    assert_eq!(&contents, b"abcd\0\0\0\0");
}
