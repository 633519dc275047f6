//! The frames of flow control.

use super::{Throttle, load};
use crate::engine::frame::{ATS, RECALL, RECALL_DATA, RTS, TAG, THROTTLE};
use crate::engine::proto::tag;
use crate::engine::testing::*;

fn throttle(what: Throttle) -> Frame {
    frame(THROTTLE, what.bits().into(), &[0, 0], &[])
}

#[test]
fn a_receiver_throttles_past_its_limit_and_lifts_that_when_it_has_room() {
    let (engine, mut buffer) = (&mut connected(&[("MAX_UNEXPECTED", "4K")]), [0; 200]);
    let mut count = 0;
    while load(engine) <= 4096 {
        let answer = deliver(engine, frame(TAG, 7, &[], &[1; 200]));
        assert_eq!(
            answer,
            Vec::from_iter((load(engine) > 4096).then(|| throttle(Throttle::TAGGED_DATA)))
        );
        count += 1;
    }
    (0..count).for_each(|_| receive(engine, 7, &mut buffer).map(drop).unwrap());
    assert_eq!((sent(engine), load(engine)), (vec![throttle(Throttle::empty())], 0));
}

#[test]
fn a_throttled_sender_keeps_its_data_and_a_paused_one_sends_nothing() {
    let engine = &mut connected(&[]);
    deliver(engine, throttle(Throttle::TAGGED_DATA));
    pending(send(engine, 1, b"x"));
    assert!(matches!(sent(engine)[..], [(id, 1, _)] if id == TAG | RTS));
    deliver(engine, throttle(Throttle::ALL));
    pending(send(engine, 2, b"x"));
    assert_eq!(sent(engine), []);
    assert_eq!(deliver(engine, throttle(Throttle::empty())), [frame(TAG, 2, &[], b"x")]);
}

#[test]
fn a_receiver_that_only_tries_recalls_the_data() {
    let (engine, mut buffer) = (&mut connected(&[]), [0; 3]);
    deliver(engine, frame(TAG | RTS, 7, &[55, 3, 0, u64::from(u32::MAX) - 2], &[]));
    (0..2).for_each(|_| assert_eq!(tag::try_receive(engine, &mut buffer, 7.into()), Ok(None)));
    assert_eq!(sent(engine), [frame(RECALL, 55, &[0, 0], &[])]);
    assert_eq!(
        deliver(engine, frame(RECALL_DATA, 55, &[], b"abc")),
        [frame(ATS, 55, &[0, 0], &[])]
    );
    assert!(matches!(tag::try_receive(engine, &mut buffer, 7.into()), Ok(Some(_))));
    assert_eq!((&buffer, load(engine)), (b"abc", 0));
}
