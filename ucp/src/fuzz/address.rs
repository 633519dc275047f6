//! Fuzzing of a worker's address, and of the lanes that are chosen from it. None is ever dialled.
#![forbid(unsafe_code)]

use ucx_fuzzing::{Input, assert_printable};

use super::reseal;
use super::selection::{check_selection, identity, selector};
use crate::Address;
use crate::sealed::whole_length;

/// The body of the target `address`.
pub fn fuzz_address(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let (local, valid) = (identity(&mut input), Address::new(identity(&mut input)).unwrap());
    let bytes = reseal(valid.as_bytes(), &mut input);
    let Ok(address) = Address::from_bytes(&bytes).map_err(assert_printable) else { return };
    assert_printable(&address);
    assert_eq!(address.as_bytes(), &bytes[..whole_length(*bytes.first_chunk().unwrap())]);

    let remote = address.identity();
    let written = Address::new(remote.clone()).unwrap();
    let read = Address::from_bytes(written.as_bytes()).unwrap();
    assert_eq!(Address::new(read.identity().clone()).unwrap().as_bytes(), written.as_bytes());
    assert!(remote.ip_addresses().count() <= bytes.len());
    check_selection(&selector(&local, &remote.completed_like(&local), &mut input), None);

    let whole = reseal(&valid.identity_bytes(), &mut input);
    if let Ok(address) = Address::from_identity_bytes(&whole).map_err(assert_printable) {
        assert_printable(&address);
        check_selection(&selector(&local, address.identity(), &mut input), None);
    }
}

#[test]
fn any_address_is_refused_or_gets_sound_lanes() {
    ucx_fuzzing::check(5000, 80, fuzz_address);
}
