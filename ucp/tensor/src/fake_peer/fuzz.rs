//! Fuzzing of control messages and puts: whatever a peer sends, the limits hold, no tensor changes,
//! and every transfer ends.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use ucx_fuzzing::{Input, assert_printable};

use super::{Fixture, MAX_POOL, MAX_TENSOR, encode};
use crate::metadata::Metadata;
use crate::wire::{Message, Reason, Target};
use crate::{ElementType, Tensor};

const NAMES: [&str; 2] = ["a", "b\n"];

/// The body of the target `tensor_messages`.
pub fn fuzz_messages(bytes: &[u8]) {
    let (mut input, fixture) = (Input::new(bytes), Fixture::new());
    let (exchange, mut offers, mut requests) = (&fixture.exchange, Vec::new(), Vec::new());
    let mut held: Vec<(Tensor, Vec<u8>)> = Vec::new();
    let mut granted = Vec::new();
    while !input.is_empty() && fixture.peer.status().is_ok() {
        let (step, name) = (input.below(2) as u64, input.pick(&NAMES));
        match input.below(8) {
            0 => {
                let tensor = exchange.pool().tensor(&[8], &[7u8; 8]).unwrap();
                held.push((tensor.clone(), vec![7; 8]));
                offers.push(exchange.offer(step, name, tensor));
            }
            1 | 2 => requests.push(exchange.request(&fixture.peer, step, name)),
            3 => put_somewhere(&fixture, &mut granted, &mut input),
            _ => {
                let valid = encode(&message(&fixture, &mut input, (step, name)));
                fixture.send_bytes(&if input.one_in(8) { input.mutate(&valid) } else { valid });
            }
        }
        for request in requests.extract_if(.., |request| request.test()) {
            let Ok(tensor) = request.wait().map_err(assert_printable) else { continue };
            assert_eq!(tensor.metadata.check(), Ok(()));
            assert!(tensor.bytes().len() == tensor.metadata.length.min(MAX_TENSOR));
            let _ = tensor.values::<bool>().map_err(assert_printable);
            held.push((tensor.clone(), tensor.bytes().to_vec()));
        }
        assert!(exchange.pool().usage().registered_bytes <= MAX_POOL);
        assert!(held.iter().all(|(tensor, bytes)| tensor.bytes() == bytes));
    }
    exchange.disconnect(&fixture.peer).unwrap();
    assert!((0..2).all(|step| exchange.abort_step(step).test()));
    assert!(requests.iter().all(|request| request.test()));
    fixture.until(|| offers.iter().all(|offer| offer.test()));
    drop(held);
    assert_eq!(exchange.pool().usage().used_bytes, 0);
}

fn message<'a>(
    fixture: &'a Fixture,
    input: &mut Input<'_>,
    (step, name): (u64, &'a str),
) -> Message<'a> {
    let (index, metadata) = (input.below(4) as u32, metadata(input));
    let mut target = fixture.target(metadata.clone());
    match input.below(8) {
        0..5 => {}
        5 => target.key = None,
        6 => target.slot = input.number() as u16,
        _ => target.offset = input.number(),
    }
    match input.below(10) {
        0..3 => {
            let (wants_checksum, target) = (input.one_in(2), input.one_in(2).then_some(target));
            Message::Request { index, step, name, wants_checksum, target }
        }
        3 => Message::Retry { index, target },
        4 => Message::Cancel { index },
        5 | 6 => Message::Reshape { index, metadata },
        7 => Message::Checksum { index, value: input.number() as u32 },
        8 => Message::Empty { index, metadata },
        _ => {
            let (offered, refused) =
                (Reason::Offered { code: 1, text: name }, Reason::Refused { text: name });
            let (cancelled, duplicate) = (Reason::Cancelled, Reason::Duplicate { name });
            let reasons = [offered, refused, cancelled, duplicate, Reason::Aborted];
            Message::Failure { index, reason: input.pick(&reasons) }
        }
    }
}

fn metadata(input: &mut Input<'_>) -> Metadata {
    let mut metadata = Metadata::new(ElementType::U8, &[input.pick(&[8, 0, 64])], None).unwrap();
    match input.below(12) {
        0..7 => {}
        7 => metadata.shape = (0..input.below(40)).map(|_| input.number() as usize).collect(),
        8 => metadata.length = input.number() as usize,
        9 => metadata.is_dead = true,
        10 => metadata.element = input.pick(&[ElementType::Bool, ElementType::F64]),
        _ => (metadata.element, metadata.length) = (ElementType::Serialized, input.number() as _),
    }
    metadata
}

/// Puts in or near a buffer that the exchange has granted at some time.
fn put_somewhere(
    fixture: &Fixture,
    granted: &mut Vec<(ucp::RemoteKey, u64)>,
    input: &mut Input<'_>,
) {
    for bytes in fixture.received.take() {
        if let Message::Request { target: Some(target), .. } | Message::Retry { target, .. } =
            Message::decode(&bytes).unwrap()
        {
            let Target { key, offset, .. } = target;
            let key = key.and_then(|key| fixture.endpoint.unpack_key(key).ok());
            granted.extend(
                key.or(granted.last().map(|(key, _)| key.clone())).map(|key| (key, offset)),
            );
        }
    }
    if !granted.is_empty() {
        let (key, offset) = input.pick(granted);
        let offset = offset.wrapping_add(input.pick(&[0, 0, 1, 64, 64u64.wrapping_neg()]));
        let bytes = vec![input.byte(); input.pick(&[8, 64, 0, 200])];
        drop(fixture.endpoint.put_notify(bytes, &key, offset, input.below(4) as u32));
        fixture.settle();
    }
}

#[test]
fn no_message_breaks_an_exchange() {
    ucx_fuzzing::check(300, 600, fuzz_messages);
}
