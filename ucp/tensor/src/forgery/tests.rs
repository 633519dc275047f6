//! What a peer that breaks the protocol gets, case by case.

use ucp::RemoteKey;

use super::{MAX_TENSOR, Scene};
use crate::metadata::Metadata;
use crate::wire::{Index, Message, Reason, Target};
use crate::{ElementType, Error, MAX_NAME, MAX_REQUESTS, MESSAGE_ID, Tensor, Transfer};

fn bytes(length: usize) -> Metadata {
    Metadata::new(ElementType::U8, &[length], None).unwrap()
}

fn request<'a>(index: Index, name: &'a str, target: Option<Target<'a>>) -> Message<'a> {
    Message::Request { index, step: 0, name, wants_checksum: false, target }
}

impl Scene {
    /// Passes the victim's latest message to `read`, and forgets the others.
    fn last<R>(&self, read: impl FnOnce(Message<'_>) -> R) -> R {
        self.settle();
        read(Message::decode(&self.heard.take().pop_back().unwrap()).unwrap())
    }

    #[track_caller]
    fn assert_refused(&self, message: &Message<'_>, phrase: &str) {
        self.say(message);
        self.last(|answer| match answer {
            Message::Failure { index: 1, reason: Reason::Refused { text } } => {
                assert!(text.contains(phrase), "{text}")
            }
            other => panic!("{other:?}"),
        });
    }

    /// Has the victim ask for something, and tells it `metadata`.
    fn reshape(&self, metadata: Metadata) -> (Transfer<Tensor>, Index) {
        let transfer = self.victim.request(&self.peer, 0, "x");
        let index = self.last(|message| match message {
            Message::Request { index, .. } => index,
            other => panic!("{other:?}"),
        });
        self.say(&Message::Reshape { index, metadata });
        (transfer, index)
    }

    /// The first buffer that the victim has lent.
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
fn a_bad_request_is_refused_and_spends_no_offer() {
    let scene = Scene::new();
    let offer = scene.victim.offer(0, "x", scene.victim.pool().tensor(&[4], &[9u8; 4]).unwrap());
    let good = scene.target(bytes(4));
    let with = |metadata| Target { metadata, ..good.clone() };
    for (target, phrase) in [
        (Target { key: None, ..good.clone() }, "slab 0 has no key"),
        (Target { slot: u16::MAX, ..good.clone() }, "slab 65535 has no key"),
        (Target { key: Some(b"junk"), ..good.clone() }, "bad remote key"),
        (Target { offset: u64::MAX, ..good.clone() }, "leave a region"),
        (with(Metadata { length: 5, ..bytes(4) }), "takes 4 bytes, but there are 5"),
        (with(Metadata { shape: [1 << 40; 2][..].into(), ..bytes(4) }), "overflows"),
    ] {
        scene.assert_refused(&request(1, "x", Some(target)), phrase);
    }
    scene.assert_refused(&request(1, &"n".repeat(MAX_NAME + 1), None), "a name of 513 bytes");
    scene.assert_refused(&Message::Retry { index: 1, target: good.clone() }, "1 is unknown");
    scene.say(&request(1, "y", None));
    scene.assert_refused(&request(1, "z", None), "1 is in use");
    assert_eq!(scene.victim.counters().unwrap().waiting_requests, 0);

    assert!(!offer.test());
    scene.say(&request(1, "x", Some(good)));
    scene.until(|| offer.test());
    scene.settle();
    let mut landed = [0; 5];
    scene.region.read(0, &mut landed).unwrap();
    assert_eq!((offer.wait(), landed), (Ok(()), [9, 9, 9, 9, 0]));
}

#[test]
fn a_peer_can_leave_only_so_many_requests() {
    let scene = Scene::new();
    for index in 2..2 + MAX_REQUESTS as Index {
        let bytes = super::encode(&request(index, &index.to_string(), None));
        drop(scene.endpoint.am_send(MESSAGE_ID, &bytes, &[][..]));
    }
    scene.assert_refused(&request(1, "x", None), "65536 requests");
    assert_eq!(scene.victim.counters().unwrap().waiting_requests, MAX_REQUESTS);
}

#[test]
fn bad_metadata_fails_its_transfer_and_allocates_nothing() {
    let scene = Scene::new();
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
        let (transfer, index) = scene.reshape(metadata);
        assert!(transfer.test());
        let error = transfer.wait().unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
        scene.last(|message| assert_eq!(message, Message::Cancel { index }));
    }
    assert_eq!(scene.victim.pool().usage().registrations, 0);

    let (transfer, index) = scene.reshape(bytes(4));
    scene.put(vec![3; 4], &scene.buffer(), index);
    assert!(transfer.test());
    assert_eq!(transfer.wait().unwrap().bytes(), [3; 4]);
}

#[test]
fn an_answer_to_an_unknown_index_harms_nothing() {
    let scene = Scene::new();
    let (transfer, known) = scene.reshape(bytes(4));
    let (buffer, index) = (scene.buffer(), known + 1);
    scene.say(&Message::Reshape { index, metadata: bytes(8) });
    scene.say(&Message::Checksum { index, value: 0 });
    scene.say(&Message::Empty { index, metadata: bytes(0) });
    scene.say(&Message::Failure { index, reason: Reason::Aborted });
    scene.put(vec![1; 4], &buffer, index);
    assert_eq!((scene.victim.counters().unwrap().strays, transfer.test()), (5, false));
    scene.put(vec![2; 4], &buffer, known);
    assert!(transfer.test());
    assert_eq!(transfer.wait().unwrap().bytes(), [2; 4]);
}

#[test]
fn a_peer_writes_only_what_is_on_loan_to_it() {
    let scene = Scene::new();
    let neighbour = scene.victim.pool().tensor(&[64], &[7u8; 64]).unwrap();
    let (transfer, index) = scene.reshape(bytes(64));
    let (key, offset) = scene.buffer();
    for start in [offset - 64, offset - 1, offset + 1] {
        scene.put(vec![1; 64], &(key.clone(), start), index);
    }
    assert_eq!((neighbour.bytes(), transfer.test()), (&[7; 64][..], false));

    scene.put(vec![2; 64], &(key.clone(), offset), index);
    assert!(transfer.test());
    let tensor = transfer.wait().unwrap();
    scene.put(vec![3; 64], &(key, offset), index);
    assert_eq!(tensor.bytes(), [2; 64]);
}

#[test]
fn a_wrong_or_missing_checksum_fails_its_transfer() {
    let (expected, found) = (crc32fast::hash(&[1; 4]), crc32fast::hash(&[2; 4]));
    for (value, error) in [
        (Some(expected), Error::WrongChecksum { expected, found }),
        (None, Error::protocol("a tensor without its checksum")),
    ] {
        let scene = Scene::with(|builder| builder.checksums(true));
        let (transfer, index) = scene.reshape(bytes(4));
        let buffer = scene.buffer();
        value.into_iter().for_each(|value| scene.say(&Message::Checksum { index, value }));
        scene.put(vec![2; 4], &buffer, index);
        assert!(transfer.test());
        assert_eq!((transfer.wait().unwrap_err(), scene.peer.status()), (error, Ok(())));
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
        let scene = Scene::new();
        let transfer = scene.victim.request(&scene.peer, 0, "x");
        scene.say_bytes(message);
        scene.until(|| transfer.test() && scene.endpoint.status().is_err());
        let error = transfer.wait().unwrap_err();
        assert!(error.to_string().contains(phrase), "{error}");
        assert_eq!(scene.peer.status(), Err(error));
    }
}
