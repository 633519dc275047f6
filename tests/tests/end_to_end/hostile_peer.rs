//! A peer that sends nonsense ends its own connection, and nothing else.

use proptest::collection::vec;
use proptest::prelude::*;
use ucp::{Access, Error, TagFilter, raw};
use uct::{Event, Events};
use ucx_tests::*;

fn quiet_pair() -> Pair {
    Pair::with(Setup::shm(), &[("LOG_LEVEL", "error")])
}

#[test]
fn a_violation_names_the_peer_and_the_fault() {
    let pair = quiet_pair();
    let back = pair.b().connect(pair.a.address()).unwrap();
    assert_eq!(inject(&pair.endpoint, &[(200, 0, Vec::new())]), 1);
    pair.until(|| back.status().is_err());
    let expected = format!("{}: an unknown kind of frame", pair.a.address());
    assert_eq!(back.status(), Err(Error::PeerMisbehaved(expected.into())));
}

/// The payload of the next frame for `a`, taken behind the back of its `ucp`.
fn intercept(pair: &Pair) -> Vec<u8> {
    let take = |lane: raw::Transport<'_>| {
        let mut events = Events::default();
        progress_until(&[pair.b()], || {
            lane.interface.progress(&mut events).unwrap();
            !events.is_empty()
        });
        // SAFETY: The interface has not been called since.
        let Some((_, Event::Message(message))) = (unsafe { events.get(0) }) else {
            panic!("no frame came")
        };
        message.payload.to_vec()
    };
    // SAFETY: Nothing is under way, and the one frame is read.
    unsafe { raw::with_transport(&pair.endpoint, None, take) }.unwrap()
}

#[test]
fn data_that_leaves_a_hole_fails_its_receive() {
    const TAG_RTS: u8 = 2;
    const DATA: u8 = 10;
    let bytes = |numbers: &[u64]| numbers.iter().flat_map(|n| n.to_le_bytes()).collect();
    for (offsets, is_whole) in [([0, 8], true), ([0, 0], false), ([0, 4], false), ([8, 8], false)] {
        let pair = quiet_pair();
        let receive = pair.b().tag_receive(vec![0; 16], 1);
        assert_eq!(inject(&pair.endpoint, &[(TAG_RTS, 1, bytes(&[1, 16, 0, 0]))]), 1);
        let word = u64::from_le_bytes(*intercept(&pair).first_chunk().unwrap());
        let frames = offsets.map(|offset| (DATA, word, bytes(&[offset, u64::MAX])));
        assert_eq!(inject(&pair.endpoint, &frames), frames.len());
        match finish(&[pair.b()], receive) {
            Ok(received) => assert_eq!(received.buffer, [0xff; 16], "{offsets:?}"),
            Err(failure) => assert!(!is_whole && matches!(failure.error, Error::PeerMisbehaved(_))),
        }
    }
}

fn numbers() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 0..4u64, 2 => 0..100u64, 1 => any::<u64>(), 1 => Just(u64::MAX)]
}

fn frames() -> impl Strategy<Value = (u8, u64, Vec<u8>)> {
    let payload = vec(numbers(), 0..7)
        .prop_map(|numbers| numbers.iter().flat_map(|n| n.to_le_bytes()).collect());
    (0..21u8, numbers(), payload)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(500))]

    #[test]
    fn random_frames_harm_nobody_else(frames in vec(frames(), 1..12), receives in 0..4usize) {
        let pair = quiet_pair();
        let region = pair.context.allocate(64, Access::all()).unwrap();
        pair.b().on_active_message(0, |message| drop(message.receive(vec![0; 16]))).unwrap();
        let posted: Vec<_> = (0..receives).map(|size| pair.b().tag_receive(vec![0; size * 8], TagFilter::masked(0, 4))).collect();
        prop_assert_eq!(inject(&pair.endpoint, &frames), frames.len());
        let mut rounds = 0..50;
        pair.until(|| rounds.next().is_none());
        drop((posted, pair.b().tag_receive(vec![0; 8], TagFilter::ANY)));

        let honest = Setup::shm().context(&[("LOG_LEVEL", "error")]).worker().unwrap();
        drop(honest.connect(pair.b().address()).unwrap().tag_send(b"fine", 0x5eed_0004));
        let received = finish(&[&honest, pair.b()], pair.b().tag_receive(vec![0; 4], 0x5eed_0004));
        prop_assert_eq!(received.unwrap().buffer, b"fine");
        let mut bytes = [1; 64];
        region.read(0, &mut bytes).unwrap();
        prop_assert_eq!(bytes, [0; 64]);
    }
}
