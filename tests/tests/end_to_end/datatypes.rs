//! Every datatype meets every other, in every kind of operation.

use std::cell::RefCell;
use std::rc::Rc;

use ucp::report::Protocol;
use ucp::{Access, Elements, Error, Pack, Packed, Unpack};
use ucx_tests::*;

on_every_transport!(
    in_tagged_messages,
    in_active_messages,
    in_streams,
    elements_travel_as_their_bytes,
    in_puts_and_gets,
    truncation_fills_each_shape,
    a_panic_in_pack_delivers_nothing,
    a_panic_in_unpack_fails_only_its_receive,
);

/// Each size with a different pair of shapes, and all pairs at a small, a middling and a large one.
fn cases(pair: &Pair) -> impl Iterator<Item = (usize, Shape, Shape)> {
    let pairs = Shape::ALL.into_iter().flat_map(|from| Shape::ALL.map(|to| (from, to)));
    let sizes = [10, 60_000, 1_200_000].into_iter().flat_map(|size| [size; 16]).chain(pair.sizes());
    sizes.zip(pairs.cycle()).map(|(size, (from, to))| (size, from, to))
}

fn in_tagged_messages(setup: Setup) {
    let pair = Pair::new(setup);
    for (round, (size, from, to)) in cases(&pair).enumerate() {
        let send = match round % 3 {
            0 => pair.endpoint.tag_send_sync(from.of(pattern(1, size)), 1),
            _ => pair.endpoint.tag_send(from.of(pattern(1, size)), 1),
        };
        if round % 5 < 2 {
            pair.until(|| pair.b().tag_probe(1).unwrap().is_some());
        }
        let received = pair.finish(pair.b().tag_receive(to.room(size), 1)).unwrap();
        assert_eq!(received.info.length, size);
        assert_pattern(&received.buffer.to_vec(), 1);
        assert_pattern(&pair.finish(send).unwrap().buffer.to_vec(), 1);
    }
}

fn elements_travel_as_their_bytes(setup: Setup) {
    let pair = Pair::new(setup);
    for count in [0, 3, 300_000] {
        let mut values: Vec<_> = (0..count).map(f64::from).collect();
        let send = pair.endpoint.tag_send(Elements(values.clone()), 1);
        let room = Elements(vec![-1.0; values.len() + 1]);
        let received = pair.finish(pair.b().tag_receive(room, 1)).unwrap();
        assert_eq!(received.info.length, 8 * values.len());
        values.push(-1.0);
        assert!(received.buffer.0 == values);
        pair.finish(send).unwrap();
    }
}

fn in_active_messages(setup: Setup) {
    let (pair, receive) = (Pair::new(setup), Rc::new(RefCell::new(None)));
    let slot = Rc::clone(&receive);
    let handler = move |message: ucp::ActiveMessage<'_>| {
        let room = Shape::ALL[usize::from(message.header()[0])].room(message.len());
        slot.replace(Some(message.receive(room)));
    };
    pair.b().on_active_message(0, handler).unwrap();
    for (size, from, to) in cases(&pair) {
        let send = pair.endpoint.am_send(0, &[to as u8], from.of(pattern(2, size)));
        pair.until(|| receive.borrow().is_some());
        let received = pair.finish(receive.take().unwrap()).unwrap();
        assert_eq!(received.info, size);
        assert_pattern(&received.buffer.to_vec(), 2);
        pair.finish(send).unwrap();
    }
}

fn in_streams(setup: Setup) {
    let pair = Pair::new(setup);
    for (size, from, to) in cases(&pair) {
        let receive = pair.back().stream_receive_all(to.room(size));
        pair.finish(pair.endpoint.stream_send(from.of(pattern(3, size)))).unwrap();
        assert_pattern(&pair.finish(receive).unwrap().buffer.to_vec(), 3);
    }
}

fn in_puts_and_gets(setup: Setup) {
    let pair = Pair::new(setup);
    let region = pair.context.allocate(10 << 20, Access::all()).unwrap();
    let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
    for (seed, (size, from, to)) in (0..).zip(cases(&pair)) {
        drop(pair.endpoint.put(from.of(pattern(seed, size)), &key, 3));
        pair.endpoint.fence().unwrap();
        let got = pair.finish(pair.endpoint.get(to.room(size), &key, 3)).unwrap();
        assert_pattern(&got.buffer.to_vec(), seed);
    }
}

fn truncation_fills_each_shape(setup: Setup) {
    let pair = Pair::new(setup);
    for (length, to) in [100, 2 << 20].into_iter().flat_map(|size| Shape::ALL.map(|to| (size, to)))
    {
        let (send, capacity) = (pair.endpoint.tag_send(pattern(4, length), 1), length / 2);
        let failure = pair.finish(pair.b().tag_receive(to.room(capacity), 1)).unwrap_err();
        assert_eq!(failure.error, Error::Truncated { tag: 1, length, capacity });
        assert_pattern(&failure.buffer.unwrap().to_vec(), 4);
        pair.finish(send).unwrap();
    }
}

#[test]
fn large_pieces_are_sent_in_place_and_small_ones_copied() {
    let pair = Pair::with(Setup::tcp(), &[("RNDV_THRESH", "inf")]);
    for shape in [Shape::Coarse, Shape::Fine] {
        pair.finish(pair.endpoint.tag_send(shape.room(500_000), 1)).unwrap();
    }
    let sent = pair.endpoint.counters().unwrap().traffic.sent;
    assert!(sent.keys().eq(&[Protocol::Fragmented, Protocol::ZeroCopy]), "{sent:?}");
}

/// Panics at its last byte.
struct Brittle(usize);

impl Pack for Brittle {
    fn size(&self) -> usize {
        self.0
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        self.unpack(offset, room);
    }
}

impl Unpack for Brittle {
    fn size(&self) -> usize {
        self.0
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        if offset + bytes.len() == self.0 {
            std::panic::resume_unwind(Box::new("on purpose"));
        }
    }
}

fn a_panic_in_pack_delivers_nothing(setup: Setup) {
    let pair = Pair::new(setup);
    let mut receive = pair.b().tag_receive(vec![0; 2 << 20], 1);
    let small = || Packed::new(Brittle(10));
    for send in [pair.endpoint.tag_send(small(), 1), pair.endpoint.tag_send_sync(small(), 1)] {
        assert_eq!(pair.finish(send).unwrap_err().error, Error::CallbackPanicked);
    }
    pair.settle();
    assert!(!receive.test());

    // Here the peer has most of the message, so the connection cannot go on.
    let failure =
        pair.finish(pair.endpoint.tag_send(Packed::new(Brittle(2 << 20)), 1)).unwrap_err();
    assert_eq!(
        (failure.error, failure.buffer.unwrap().into_inner().0),
        (Error::CallbackPanicked, 2 << 20)
    );
    assert!(matches!(pair.finish(receive).unwrap_err().error, Error::ConnectionLost(_)));
}

fn a_panic_in_unpack_fails_only_its_receive(setup: Setup) {
    let pair = Pair::new(setup);
    for size in [10, 100_000, 2 << 20] {
        let receive = pair.b().tag_receive(Packed::new(Brittle(size)), 1);
        pair.finish(pair.endpoint.tag_send(vec![0; size], 1)).unwrap();
        assert_eq!(pair.finish(receive).unwrap_err().error, Error::CallbackPanicked);
    }
    pair.settle();
}
