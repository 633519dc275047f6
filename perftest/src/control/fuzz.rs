//! Fuzzing of the greeting and the control messages, and of the checks on a client's parameters.
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use std::io::Write;
use std::net::Shutdown;
use std::sync::LazyLock;
use std::time::Duration;

use clap::Parser;

use ucx_fuzzing::{Input, assert_printable};

use super::network::{GREETING, Handshake};
use super::{Control, Message, Request, socket_pair};
use crate::base::affinity;
use crate::base::host::Location;
use crate::options::arguments::Arguments;
use crate::options::arguments::fuzz::check_parameters;
use crate::options::parameters::{MAX_SEGMENTS, Parameters, Side};

static TESTS: LazyLock<[Parameters; 5]> = LazyLock::new(|| {
    [
        "-t tag_bw --sweep 1:1K -V",
        "-t am_bw -D zcopy -s 16,0,48 -i 64 -H 8 -x shm -d memory",
        "-t fadd -T 2 -x cma",
        "-t put_lat -d lo",
        "-t stream_bw -D iov,iov -s 5:3",
    ]
    .map(|line| {
        let flags = Arguments::parse_from(["name"].into_iter().chain(line.split(' '))).flags;
        flags.parameters(flags.test.unwrap(), |_, _| {}).unwrap()
    })
});

/// The body of the target `benchmark_control`.
pub fn fuzz_control(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    if input.one_in(8) {
        return greeting(&input.mutate(GREETING));
    }
    let mut stream = Vec::new();
    for _ in 0..=input.below(2) {
        let valid = postcard::to_stdvec(&message(&mut input)).unwrap();
        let body = input.mutate(&valid);
        let length = if input.one_in(16) { input.number() as u32 } else { body.len() as u32 };
        stream.extend(length.to_le_bytes().into_iter().chain(body));
    }
    let mut control = Control::new(socket_pair().unwrap().0, Side::Client);
    control.unread.0 = stream;
    // A peer's error message may have several lines.
    let check_error = |error: ucs::Error| assert_printable(error.message().replace('\n', ""));
    while let Ok(Some(message)) = control.decode().map_err(check_error) {
        let written = postcard::to_stdvec(&message).unwrap();
        let read: Message = postcard::from_bytes(&written).unwrap();
        assert_eq!(postcard::to_stdvec(&read).unwrap(), written);
        match message {
            Message::Request(request) => check_parameters(&request.parameters),
            Message::Location(location) => assert_printable(affinity::describe(&location.cpus)),
            _ => {}
        }
    }
}

fn greeting(bytes: &[u8]) {
    let (ours, mut theirs) = socket_pair().unwrap();
    theirs.write_all(bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    ours.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let mut handshake = Handshake::new(ours.into(), ([127, 0, 0, 1], 1).into());
    let verdict = (0..2).map(|_| handshake.has_greeted()).find(|verdict| *verdict != Ok(false));
    let verdict = verdict.expect("it has hung up").map_err(assert_printable);
    assert_eq!(verdict.is_ok(), bytes.starts_with(GREETING));
}

fn message(input: &mut Input<'_>) -> Message {
    let numbers = |input: &mut Input<'_>| -> Vec<_> {
        (0..input.below(5)).map(|_| input.number() as usize).collect()
    };
    let text = |input: &mut Input<'_>| input.string(&["shm", "lo", "^", ",", "\n", "\u{1b}"], 3);
    match input.below(8) {
        0..5 => {
            let mut parameters = input.pick(&*TESTS);
            match input.below(8) {
                0 => parameters.sizes = numbers(input),
                1 => parameters.transport = Some(text(input)),
                2 => parameters.device = Some(text(input)),
                3 => {
                    parameters.segments = numbers(input);
                    let sum = parameters.segments.iter().fold(0, |a, &b| b.wrapping_add(a));
                    (parameters.sizes, parameters.stride) = (vec![sum], input.number() as usize);
                }
                4 if input.one_in(8) => {
                    parameters.sizes = vec![0; input.pick(&[1, 65])];
                    parameters.segments = vec![0; input.pick(&[0, MAX_SEGMENTS + 1])];
                }
                _ => {}
            }
            Message::Request(Box::new(Request { parameters, cpus: Vec::new() }))
        }
        5 => Message::Location(Location { cpus: numbers(input), ..Location::default() }),
        6 => Message::Failed(text(input)),
        _ => Message::Relayed { thread: 1, bytes: vec![2; 3] },
    }
}

#[test]
fn any_message_is_refused_or_within_the_limits() {
    ucx_fuzzing::check(3000, 100, fuzz_control);
}
