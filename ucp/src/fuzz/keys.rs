//! Fuzzing of packed keys: whatever one claims, it opens no more than its region's owner granted.
#![forbid(unsafe_code)]

use ucx_fuzzing::{Input, assert_printable};

use super::{Peers, progress_until, reseal};
use crate::memory::PackedKey;
use crate::{Access, AtomicOperation, Request};

const SIZE: usize = 256;

/// The body of the target `keys`.
pub fn fuzz_keys(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let peers = Peers::new(&mut input);
    let access = input.pick(&[Access::all(), Access::READ, Access::WRITE, Access::empty()]);
    let region = match input.one_in(2) {
        true => peers.context.allocate(SIZE, access).unwrap(),
        false => peers.context.register(vec![0; SIZE].into(), access).unwrap(),
    };
    for _ in 0..8 {
        let key = peers.endpoints[0].unpack_key(&forge(region.packed_key(), &mut input));
        let Ok(key) = key.map_err(assert_printable) else { continue };
        let _ = key.pointer().map_err(assert_printable);
        let (endpoint, offset) = (&peers.endpoints[0], input.number());
        let buffer = vec![1; input.pick(&[8, 0, 1, SIZE, SIZE + 1])];
        match input.below(3) {
            0 => finish(&peers, endpoint.put(buffer, &key, offset)),
            1 => finish(&peers, endpoint.get(buffer, &key, offset)),
            _ => finish(&peers, endpoint.fetch_atomic(AtomicOperation::Add(1u32), &key, offset)),
        }
        finish(&peers, endpoint.flush());
    }
    let mut contents = [0; SIZE];
    region.read(0, &mut contents).unwrap();
    assert!(access.contains(Access::WRITE) || contents == [0; SIZE]);
    assert_eq!(peers.endpoints[1].status(), Ok(()));
}

fn forge(valid: &[u8], input: &mut Input<'_>) -> Vec<u8> {
    let mut key = PackedKey::from_bytes(valid).unwrap();
    for word in &mut key.extent {
        *word = input.pick(&[*word, *word, *word ^ 3, word.wrapping_add(8), u64::MAX]);
    }
    for part in &mut key.parts {
        match input.below(8) {
            0..4 => {}
            4 => part.bytes = None,
            5 => part.resource = input.number() as usize,
            _ => part.bytes = Some(input.mutate(part.bytes.as_deref().unwrap_or_default())),
        }
    }
    let bytes = key.to_bytes().unwrap();
    if input.one_in(3) { reseal(&bytes, input) } else { bytes }
}

fn finish<B: Send, T>(peers: &Peers, mut request: Request<B, T>) {
    progress_until(&peers.workers, || request.test());
    let _ = request.wait().map_err(assert_printable);
}

#[test]
fn a_forged_key_opens_nothing_more() {
    ucx_fuzzing::check(200, 200, fuzz_keys);
}
