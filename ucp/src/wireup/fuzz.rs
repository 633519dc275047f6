//! Fuzzing of control messages, and of the plans that they offer.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use uct::Parcel;
use ucx_fuzzing::{Input, assert_printable};

use super::message::{Credentials, Frame, Message, printable};
use crate::Address;
use crate::fuzz::selection::{check_plan, identity, selector};
use crate::select::{InterfacePair, LanePlan, Selector};

/// The body of the target `wireup`.
pub fn fuzz_wireup(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let (local, remote) = (identity(&mut input), identity(&mut input));
    let selector = selector(&local, &remote, &mut input);
    let message = message(&selector, &mut input);
    let parcels = (0..input.below(3)).map(|count| Parcel::from_words(&vec![1; count])).collect();
    let bytes = input.mutate(&Frame { message, parcels }.encode().unwrap().0);

    let Some((&header, body)) = bytes.split_first_chunk() else { return };
    let Ok(length) = Frame::body_length(header).map_err(assert_printable) else { return };
    assert!(length <= u16::MAX.into());
    let Ok(frame) = Frame::decode(body, Vec::new()).map_err(assert_printable) else { return };
    let size: usize = frame.parcels.iter().map(|parcel| 1 + parcel.bytes.len()).sum();
    assert!(size <= body.len());

    let message = frame.message.clone();
    let (written, _) = frame.encode().unwrap();
    let (&header, body) = written.split_first_chunk().unwrap();
    assert_eq!(Frame::body_length(header), Ok(body.len()));
    assert_eq!(Frame::decode(body, Vec::new()).unwrap().message, message);

    match &message {
        Message::Offer { plan, .. } if selector.is_consistent(plan) => {
            assert_eq!(&plan.mirrored().mirrored(), plan);
            assert!(plan.lanes.len() <= local.interfaces.len());
            plan.lanes.iter().for_each(|&lane| _ = selector.check(lane).map_err(assert_printable));
            check_plan(&selector, plan, None);
        }
        Message::Hello { from, .. } => {
            drop(Address::from_identity_bytes(from).map_err(assert_printable))
        }
        Message::Rejection { reason } => assert_printable(printable(reason)),
        _ => {}
    }
    assert_printable(message.into_error());
}

/// Edits turn these into the other kinds.
fn message(selector: &Selector<'_>, input: &mut Input<'_>) -> Message {
    let to = Credentials { worker: 1, token: [2, 3] };
    let text = |input: &mut Input<'_>| input.string(&["no", "\n", "\u{1b}[2J", "\u{9b}"], 3);
    match input.below(8) {
        0..4 => Message::Offer { plan: plan(selector, input), heir: input.below(3).checked_sub(1) },
        4 => {
            let from = Address::new(selector.remote.clone()).unwrap().identity_bytes();
            Message::Hello { to, from, control: 1, is_watched: true, age: Default::default() }
        }
        5 => Message::Answer { refusals: vec![None, Some(text(input))] },
        6 => Message::Refusal { reason: text(input) },
        _ => Message::LaneHello { to, control: 1, interface: 1 },
    }
}

fn plan(selector: &Selector<'_>, input: &mut Input<'_>) -> LanePlan {
    let mut plan = selector.select().unwrap_or_default();
    for _ in 0..input.below(4) {
        let (first, second) = (input.below(9), input.below(9));
        match input.below(3) {
            0 => plan
                .lanes
                .push(InterfacePair { local: first, remote: input.pick(&[first, second]) }),
            1 => plan.roles[first % plan.roles.len()] = (second % 5).checked_sub(1),
            _ => plan.more_rails.push(first % 4),
        }
    }
    plan
}

#[test]
fn any_message_is_refused_or_reads_back() {
    ucx_fuzzing::check(5000, 100, fuzz_wireup);
}
