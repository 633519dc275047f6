//! Fuzzing of the handshake, and of flow control under the peer's immediate data.
#![forbid(unsafe_code)]
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::collections::VecDeque;

use uct::{Capabilities, Parcel};
use ucx_fuzzing::{Input, assert_printable};

use crate::flow::{Class, Flow, RESERVED};
use crate::wire::{Hello, Immediate, NUMBER_MASK, WORD};

const DEPTH: usize = 32;

/// The body of the target `rc_wire`.
pub fn fuzz_wire(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let valid = Hello { number: 77, psn: 5, window: 16, segment: 8192, reads: 16 };
    let parcel = Parcel { bytes: input.mutate(&valid.to_parcel().bytes), ..Parcel::default() };
    let hello = match Hello::parse(&parcel) {
        Ok(hello) => hello,
        Err(error) => return assert_printable(error),
    };
    assert_eq!(hello.to_parcel().bytes, parcel.bytes);
    assert!(hello.number.max(hello.psn) <= NUMBER_MASK);
    assert!(hello.segment - WORD >= Capabilities::MIN_PACKED);

    let (mut flow, mut posted) = (Flow::new(DEPTH, DEPTH, hello.window), VecDeque::new());
    let mut spent = 0;
    while !input.is_empty() {
        match input.below(8) {
            0..4 => {
                use Class::*;
                let class = input.pick(&[Message, Notice, OneSided, Acknowledgement]);
                if flow.admits(class) {
                    assert!(usize::from(flow.on_posted(class)) <= DEPTH - RESERVED);
                    spent += usize::from(matches!(class, Message | Notice));
                    posted.push_back(class);
                }
            }
            4 => posted.pop_front().into_iter().for_each(|class| flow.on_retired(class)),
            5 | 6 => (0..input.below(40)).for_each(|_| flow.on_reposted()),
            _ => {
                let immediate = Immediate::decode(input.number() as u32);
                assert_eq!(Immediate::decode(immediate.encode()), immediate);
                let left = spent.checked_sub(immediate.credits.into());
                assert_eq!(flow.on_credits(immediate.credits).is_ok(), left.is_some());
                spent = left.unwrap_or(spent);
            }
        }
        assert!(posted.len() <= DEPTH && spent + RESERVED <= hello.window, "a queue is overrun");
    }
}

#[test]
fn no_hello_or_immediate_overruns_a_queue() {
    ucx_fuzzing::check(3000, 400, fuzz_wire);
}
