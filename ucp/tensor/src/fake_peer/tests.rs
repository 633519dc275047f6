//! How an exchange treats a peer that breaks the protocol, case by case.

use ucp::RemoteKey;

use super::{Fixture, MAX_TENSOR};
use crate::metadata::Metadata;
use crate::wire::{Index, Message, Reason, Target};
use crate::{ElementType, Error, MAX_NAME, MAX_REQUESTS, MESSAGE_ID, Tensor, Transfer};

fn bytes(length: usize) -> Metadata {
    Metadata::new(ElementType::U8, &[length], None).unwrap()
}

fn request<'a>(index: Index, name: &'a str, target: Option<Target<'a>>) -> Message<'a> {
    Message::Request { index, step: 0, name, wants_checksum: false, target }
}

impl Fixture {
    /// Passes the exchange's latest message to `read`, and drops the earlier ones.
    fn last<R>(&self, read: impl FnOnce(Message<'_>) -> R) -> R {
        self.settle();
        read(Message::decode(&self.received.take().pop_back().unwrap()).unwrap())
    }

    #[track_caller]
    fn assert_refused(&self, message: &Message<'_>, phrase: &str) {
        self.send(message);
        self.last(|answer| match answer {
            Message::Failure { index: 1, reason: Reason::Refused { text } } => {
                assert!(text.contains(phrase), "{text}")
            }
            other => panic!("{other:?}"),
        });
    }

    /// Makes the exchange request a tensor, and answers with `metadata`.
    fn reshape(&self, metadata: Metadata) -> (Transfer<Tensor>, Index) {
        let transfer = self.exchange.request(&self.peer, 0, "x");
        let index = self.last(|message| match message {
            Message::Request { index, .. } => index,
            other => panic!("{other:?}"),
        });
        self.send(&Message::Reshape { index, metadata });
        (transfer, index)
    }

    /// The first buffer that the exchange has granted.
    fn buffer(&self) -> (RemoteKey, u64) {
        self.last(|message| match message {
            Message::Retry { target: Target { key: Some(key), offset, .. }, .. } => {
                (self.endpoint.unpack_key(key).unwrap(), offset)
            }
            other => panic!("{other:?}"),
        })
    }

    fn put(&self, data: Vec<u8>, (key, offset): &(RemoteKey, u64), index: Index) {
        drop(self.endpoint.put_notify(data, key, *offset, index));
        self.settle();
    }
}

#[test]
fn a_short_put_fails_its_request() {
    let fixture = Fixture::new();
    let (transfer, index) = fixture.reshape(bytes(8));
    fixture.put(vec![1; 7], &fixture.buffer(), index);
    assert!(transfer.wait().unwrap_err().to_string().contains("a put of 7 bytes"));
}

/// A waker that runs its task inline may progress the worker while the state is borrowed.
#[test]
fn a_message_that_comes_while_the_state_is_borrowed_is_handled_after_that() {
    let fixture = Fixture::new();
    let waiting = || fixture.exchange.counters().unwrap().waiting_requests;
    fixture.exchange.shared.with(|_| fixture.send(&request(1, "x", None))).unwrap();
    assert_eq!(waiting(), 1);
}

#[test]
fn a_bad_request_is_refused_and_spends_no_offer() {
    let fixture = Fixture::new();
    let offer =
        fixture.exchange.offer(0, "x", fixture.exchange.pool().tensor(&[4], &[9u8; 4]).unwrap());
    let good = fixture.target(bytes(4));
    let with = |metadata| Target { metadata, ..good.clone() };
    for (target, phrase) in [
        (Target { key: None, ..good.clone() }, "slab 0 has no key"),
        (Target { slot: u16::MAX, ..good.clone() }, "slab 65535 has no key"),
        (Target { key: Some(b"junk"), ..good.clone() }, "bad remote key"),
        (Target { offset: u64::MAX, ..good.clone() }, "leave a region"),
        (with(Metadata { length: 5, ..bytes(4) }), "takes 4 bytes, but there are 5"),
        (with(Metadata { shape: [1 << 40; 2][..].into(), ..bytes(4) }), "overflows"),
    ] {
        fixture.assert_refused(&request(1, "x", Some(target)), phrase);
    }
    fixture.assert_refused(&request(1, &"n".repeat(MAX_NAME + 1), None), "a name of 513 bytes");
    fixture.assert_refused(&Message::Retry { index: 1, target: good.clone() }, "1 is unknown");
    fixture.send(&request(1, "y", None));
    fixture.assert_refused(&request(1, "z", None), "1 is in use");
    assert_eq!(fixture.exchange.counters().unwrap().waiting_requests, 0);

    assert!(!offer.test());
    fixture.send(&request(1, "x", Some(good)));
    fixture.until(|| offer.test());
    fixture.settle();
    let mut landed = [0; 5];
    fixture.region.read(0, &mut landed).unwrap();
    assert_eq!((offer.wait(), landed), (Ok(()), [9, 9, 9, 9, 0]));
}

#[test]
fn a_peer_can_leave_only_so_many_requests() {
    let fixture = Fixture::new();
    for index in 2..2 + MAX_REQUESTS as Index {
        let bytes = super::encode(&request(index, &index.to_string(), None));
        drop(fixture.endpoint.am_send(MESSAGE_ID, &bytes, &[][..]));
    }
    fixture.assert_refused(&request(1, "x", None), "65536 requests");
    assert_eq!(fixture.exchange.counters().unwrap().waiting_requests, MAX_REQUESTS);
}

#[test]
fn bad_metadata_fails_its_transfer_and_allocates_nothing() {
    let fixture = Fixture::new();
    let serialized = |length| Metadata { element: ElementType::Serialized, length, ..bytes(1) };
    for (metadata, phrase) in [
        (bytes(MAX_TENSOR + 1), "4097 bytes is above max_tensor_bytes, which is 4096"),
        (serialized(usize::MAX), "above max_tensor_bytes"),
        (Metadata { length: 5, ..bytes(4) }, "takes 4 bytes, but there are 5"),
        (Metadata { shape: [1 << 40; 2][..].into(), ..bytes(4) }, "overflows"),
        (Metadata { shape: [1; 33][..].into(), ..bytes(1) }, "33 dimensions"),
        (Metadata { is_dead: true, ..bytes(4) }, "a dead tensor of 4 bytes"),
        (bytes(0), "a buffer for no bytes"),
    ] {
        let (transfer, index) = fixture.reshape(metadata);
        assert!(transfer.test());
        let error = transfer.wait().unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
        fixture.last(|message| assert_eq!(message, Message::Cancel { index }));
    }
    assert_eq!(fixture.exchange.pool().usage().registrations, 0);

    let (transfer, index) = fixture.reshape(bytes(4));
    fixture.put(vec![3; 4], &fixture.buffer(), index);
    assert!(transfer.test());
    assert_eq!(transfer.wait().unwrap().bytes(), [3; 4]);
}

#[test]
fn an_answer_to_an_unknown_index_harms_nothing() {
    let fixture = Fixture::new();
    let (transfer, known) = fixture.reshape(bytes(4));
    let (buffer, index) = (fixture.buffer(), known + 1);
    fixture.send(&Message::Reshape { index, metadata: bytes(8) });
    fixture.send(&Message::Checksum { index, value: 0 });
    fixture.send(&Message::Empty { index, metadata: bytes(0) });
    fixture.send(&Message::Failure { index, reason: Reason::Aborted });
    fixture.put(vec![1; 4], &buffer, index);
    assert_eq!((fixture.exchange.counters().unwrap().strays, transfer.test()), (5, false));
    fixture.put(vec![2; 4], &buffer, known);
    assert!(transfer.test());
    assert_eq!(transfer.wait().unwrap().bytes(), [2; 4]);
}

#[test]
fn a_peer_writes_only_what_is_on_loan_to_it() {
    let fixture = Fixture::new();
    let neighbour = fixture.exchange.pool().tensor(&[64], &[7u8; 64]).unwrap();
    let (transfer, index) = fixture.reshape(bytes(64));
    let (key, offset) = fixture.buffer();
    for start in [offset - 64, offset - 1, offset + 1] {
        fixture.put(vec![1; 64], &(key.clone(), start), index);
    }
    assert_eq!((neighbour.bytes(), transfer.test()), (&[7; 64][..], false));

    fixture.put(vec![2; 64], &(key.clone(), offset), index);
    assert!(transfer.test());
    let tensor = transfer.wait().unwrap();
    fixture.put(vec![3; 64], &(key, offset), index);
    assert_eq!(tensor.bytes(), [2; 64]);
}

#[test]
fn a_wrong_or_missing_checksum_fails_its_transfer() {
    let (expected, found) = (crc32fast::hash(&[1; 4]), crc32fast::hash(&[2; 4]));
    for (value, error) in [
        (Some(expected), Error::WrongChecksum { expected, found }),
        (None, Error::protocol("a tensor without its checksum")),
    ] {
        let fixture = Fixture::with(|builder| builder.checksums(true));
        let (transfer, index) = fixture.reshape(bytes(4));
        let buffer = fixture.buffer();
        value.into_iter().for_each(|value| fixture.send(&Message::Checksum { index, value }));
        fixture.put(vec![2; 4], &buffer, index);
        assert!(transfer.test());
        assert_eq!((transfer.wait().unwrap_err(), fixture.peer.status()), (error, Ok(())));
    }
}

#[test]
fn a_message_that_cannot_be_read_ends_the_connection() {
    for (message, phrase) in [
        (&[2, 0][..], "its version is 2 and ours is 1"),
        (&[1, 99], "malformed"),
        (&[1, 2, 0, 0], "1 bytes after the end"),
        (&[], "an empty message"),
        (&[1; 200_000], "a message of 200000 bytes"),
    ] {
        let fixture = Fixture::new();
        let transfer = fixture.exchange.request(&fixture.peer, 0, "x");
        fixture.send_bytes(message);
        fixture.until(|| transfer.test() && fixture.endpoint.status().is_err());
        let error = transfer.wait().unwrap_err();
        assert!(error.to_string().contains(phrase), "{error}");
        assert_eq!(fixture.peer.status(), Err(error));
    }
}
