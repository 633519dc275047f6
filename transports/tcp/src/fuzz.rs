//! Fuzzing of the inbox: any stream, cut anywhere, against a parser that sees all of it at once.
#![forbid(unsafe_code)]
#![cfg_attr(not(fuzzing), expect(unreachable_pub))]

use uct::Message;
use ucx_fuzzing::{Input, assert_printable};

use crate::frame::{Header, MAX_COPIED, MAX_PAYLOAD};
use crate::inbox::Inbox;

/// Each header, with as much of its payload as has come.
type Frames = Vec<(Header, Vec<u8>)>;

/// The body of the target `tcp_frames`.
pub fn fuzz_frames(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    let stream = frames(&mut input);
    let stream = input.mutate(&stream);
    assert!(read_in_pieces(&stream, &mut input) == read_at_once(&stream));
}

fn frames(input: &mut Input<'_>) -> Vec<u8> {
    let mut stream = Vec::new();
    for _ in 0..input.below(12) {
        let near = input.pick(&[0, 0, 0, 1000, MAX_COPIED - 8, (64 << 10) - 24]);
        let length = near + input.below(32);
        let padding = input.pick(&[0, 0, 8, 63]);
        stream.extend(Header { length, id: input.byte(), padding, word: input.number() }.encode());
        stream.extend((0..padding + length).map(|place| (place % 251) as u8));
    }
    stream
}

/// Returns the frames, and whether the stream is well-formed.
fn read_at_once(mut stream: &[u8]) -> (Frames, bool) {
    let mut frames = Frames::new();
    while let Some((&bytes, rest)) = stream.split_first_chunk() {
        let Ok(header) = Header::decode(bytes) else { return (frames, false) };
        assert!(header.encode() == bytes && header.length <= MAX_PAYLOAD);
        let Some(rest) = rest.get(header.padding..) else { break };
        let payload;
        (payload, stream) = rest.split_at(header.length.min(rest.len()));
        let has_begun = header.length > MAX_COPIED && payload.len() >= Message::MIN_START;
        if payload.len() == header.length || has_begun {
            frames.push((Header { padding: 0, ..header }, payload.to_vec()));
        }
    }
    (frames, true)
}

fn read_in_pieces(mut stream: &[u8], input: &mut Input<'_>) -> (Frames, bool) {
    let (mut inbox, mut frames) = (Inbox::default(), Frames::new());
    while !stream.is_empty() {
        let most = input.pick(&[usize::MAX, 1, 5, 16, 100, 1000, 9000]).min(stream.len());
        if inbox.body() > 0 && input.one_in(2) {
            let direct = stream.split_off(..most.min(inbox.body())).unwrap();
            inbox.skip_body(direct.len());
            frames.last_mut().unwrap().1.extend(direct);
            continue;
        }
        inbox.compact();
        let room = inbox.space().len();
        assert!((1..=64 << 10).contains(&room), "room for {room} bytes");
        let count = most.min(room);
        inbox.space()[..count].copy_from_slice(stream.split_off(..count).unwrap());
        inbox.filled(count);
        loop {
            while inbox.has_body_bytes() {
                let most = input.pick(&[usize::MAX, 1, 700]);
                frames.last_mut().unwrap().1.extend(inbox.take_body(most));
            }
            let has_message = inbox.has_message();
            let next = inbox.next();
            assert_eq!(has_message, !matches!(next, Ok(None)));
            match next {
                Ok(Some(Message { id, word, payload, remaining })) => {
                    let length = payload.len() + remaining;
                    assert!(remaining == 0 || length > MAX_COPIED);
                    frames.push((Header { length, id, padding: 0, word }, payload.to_vec()));
                }
                Ok(None) => break,
                Err(error) => {
                    assert_printable(error);
                    return (frames, false);
                }
            }
        }
    }
    (frames, true)
}

#[test]
fn any_stream_reads_the_same_in_pieces() {
    ucx_fuzzing::check(1000, 300, fuzz_frames);
}
