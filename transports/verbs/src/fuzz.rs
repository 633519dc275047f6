//! Fuzzing of what both RDMA transports parse: a port's address, a key, and the settings.
#![forbid(unsafe_code)]
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use ucs::config::Config;
use uct::{Access, Parcel};
use ucx_fuzzing::{Input, assert_printable};

use crate::address::Gid;
use crate::settings::Settings;
use crate::{PortAddress, RC, RemoteKey, SETTINGS_COUNT, with_settings};

/// The body of the target `verbs`.
pub fn fuzz_verbs(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    input.pick::<fn(&mut Input<'_>)>(&[addresses, addresses, key, setting])(&mut input);
}

fn addresses(input: &mut Input<'_>) {
    let (Some(ours), Some(theirs)) = (address(input), address(input)) else { return };
    match (ours.pair_with(&theirs), theirs.pair_with(&ours)) {
        (Ok((near, far)), Ok((their_near, their_far))) => {
            assert!(ours.gids.contains(&near) && theirs.gids.contains(&far));
            let path = |from: Gid, to: Gid| (from.bits, to.bits, from.version);
            assert_eq!(path(near, far), path(their_far, their_near));
        }
        (Err(error), Err(_)) => assert_printable(error),
        _ => panic!("only one side has a path"),
    }
}

fn address(input: &mut Input<'_>) -> Option<PortAddress> {
    let ips = ["::ffff:192.0.2.1", "::ffff:192.0.2.2", "fe80::1", "fe80::2", "2001:db8::1"];
    let (count, version) = (input.below(5) as u8, input.pick(&[2, 2, 2, 0]));
    let gid = |index| Gid { bits: input.pick(&ips).parse().unwrap(), version, index };
    let gids = (0..count).map(gid).collect();
    let valid = PortAddress { lid: 0, mtu: 3, partition: 0x7fff, is_global: true, gids };
    let bytes = input.mutate(&valid.to_bytes());
    let address = PortAddress::parse(&bytes).map_err(assert_printable).ok()?;
    assert_eq!(address.to_bytes(), bytes);
    assert!((256..=4096).contains(&(128 << address.mtu)));
    Some(address)
}

fn key(input: &mut Input<'_>) {
    let bytes = input.mutate(&Parcel::from_words(&[0x1000, 200, 3 << 32 | 7]).bytes);
    let parcel = Parcel { bytes, ..Parcel::default() };
    let Ok(key) = RemoteKey::unpack(&parcel).map_err(assert_printable) else { return };
    let [start, size, both] = parcel.words("key").unwrap();
    let (offset, length) = (input.number(), input.number());
    let is_allowed =
        offset.checked_add(length).is_some_and(|end| end <= size) && both >> 32 & 1 == 1;
    let rkey = key.rkey(start.wrapping_add(offset), length as usize, Access::READ);
    assert_eq!(rkey.map_err(assert_printable).ok(), is_allowed.then_some(both as u32));
}

fn setting(input: &mut Input<'_>) {
    let name = input.pick(&with_settings::<SETTINGS_COUNT>(&[], &RC)).name;
    let value = input.string(&["auto", "default", "0x", "7fff", "1024", "inf", "-", " "], 3);
    let _ = Settings::read(Config::default().set(name, value), &RC).map_err(assert_printable);
}

#[test]
fn addresses_keys_and_settings_are_checked() {
    ucx_fuzzing::check(5000, 120, fuzz_verbs);
}
