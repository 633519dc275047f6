//! The tables that the cost model makes for made-up lanes.

use proptest::prelude::*;
use uct::Capabilities;

use super::Protocol::*;
use super::*;
use crate::select::fixtures::*;

/// The first size of each range, with its protocol.
fn table(
    lane: Capabilities,
    get: Option<Capabilities>,
    values: &[(&str, &str)],
) -> Vec<(usize, Protocol)> {
    let model = Model { settings: &settings(values), is_same_host: true, is_contiguous: true };
    let (lane, get) =
        (InterfaceAttributes::from(&lane), get.as_ref().map(InterfaceAttributes::from));
    let table = model.messages(&lane, &lane, get.as_ref());
    table.ranges().map(|(sizes, protocol)| (*sizes.start(), protocol)).collect()
}

#[test]
fn a_ring_goes_from_short_to_rendezvous() {
    // The handshake costs 930 ns against 50 for fragments, and saves 25 ps on each byte.
    let table = table(ring(), None, &[]);
    assert_eq!(table[..3], [(0, Short), (101, Copied), (8193, Fragmented)]);
    assert!(matches!(table[3..], [(35_199..=35_201, Rendezvous)]), "{table:?}");
}

#[test]
fn a_stream_sends_in_place_once_that_beats_the_copy() {
    let table = table(stream(2e-6, 4e9), None, &[]);
    assert!(
        matches!(table[..], [(0, Short), (1999..=2001, ZeroCopy), (400_000..440_000, Rendezvous)]),
        "{table:?}"
    );
}

#[test]
fn the_faster_way_moves_a_rendezvous_unless_the_scheme_says_otherwise() {
    let last = |bandwidth, scheme| {
        table(ring(), Some(reader(bandwidth)), &[("RNDV_SCHEME", scheme)]).pop().unwrap().1
    };
    assert_eq!(last(20e9, "auto"), RendezvousGet);
    assert_eq!(last(9e9, "auto"), Rendezvous);
    assert_eq!(last(20e9, "am"), Rendezvous);
    assert_eq!(last(1e9, "get_zcopy"), RendezvousGet);
    assert_eq!(table(ring(), None, &[("RNDV_SCHEME", "get_zcopy")]).pop().unwrap().1, Rendezvous);
}

#[test]
fn a_users_threshold_is_exact() {
    assert_eq!(table(ring(), None, &[("RNDV_THRESH", "0")]), [(0, Rendezvous)]);
    assert_eq!(
        table(ring(), None, &[("RNDV_THRESH", "intra:50,inter:1M")]),
        [(0, Short), (50, Rendezvous)]
    );
    assert_eq!(
        table(ring(), None, &[("RNDV_THRESH", "inf"), ("BCOPY_THRESH", "10")])[..3],
        [(0, Short), (10, Copied), (8193, Fragmented)]
    );
    let values = [("ZCOPY_THRESH", "64K"), ("RNDV_THRESH", "1M")];
    let expected = [(0, Short), (8193, Fragmented), (64 << 10, ZeroCopy), (1 << 20, Rendezvous)];
    assert_eq!(table(stream(2e-6, 4e9), None, &values), expected);
}

#[test]
fn inf_turns_a_protocol_off() {
    let values = [("ZCOPY_THRESH", "inf"), ("RNDV_THRESH", "inf")];
    assert_eq!(table(stream(2e-6, 4e9), None, &values), [(0, Short), (8193, Fragmented)]);
}

proptest! {
    #[test]
    fn the_table_agrees_with_the_costs(
        lines in proptest::collection::vec((1..1000u32, 1..1000u32, 0..3000usize), 0..4),
        size in 0..4000usize,
    ) {
        let line = |protocol, fixed: u32, per_byte: u32, limit| Candidate {
            protocol,
            fixed: f64::from(fixed) * 100.0,
            per_byte: per_byte.into(),
            limit,
            threshold: None,
            rank: 0,
        };
        let mut candidates = vec![line(Fragmented, 500, 500, usize::MAX)];
        let others = [Short, Copied, ZeroCopy].into_iter().zip(lines);
        candidates.extend(others.map(|(protocol, (fixed, per_byte, limit))| line(protocol, fixed, per_byte, limit)));

        let protocol = Table::cheapest(&candidates).lookup(size);
        let chosen = candidates.iter().find(|candidate| candidate.protocol == protocol).unwrap();
        prop_assert!(size <= chosen.limit);
        prop_assert!(candidates.iter().all(|other| size > other.limit || chosen.cost(size) <= other.cost(size)));
    }
}
