//! Frames that are nearly right: they name live operations and regions, in any role.

use uct::{Buffer, EndpointId, Envelope, Flags, Outcome};
use ucx_fuzzing::Input;

use super::SIZE;
use crate::Region;
use crate::engine::frame;
use crate::fuzz::Peers;

static DATA: [u8; 2 * SIZE] = [0xdd; 2 * SIZE];

/// What a number in a frame stands for.
#[derive(Clone, Copy)]
enum Field {
    Small,
    Size,
    /// An operation of the frame's receiver.
    Theirs,
    /// An operation of the frame's sender.
    Ours,
    Region,
    Address,
    /// The interface in an RTS, or what stands in its place.
    SourceKind,
    AtomicKind,
    Status,
    AmWord,
    Any,
}

/// The word, the numbers, and whether bytes follow.
fn shape(id: u8) -> (Field, &'static [Field], bool) {
    use Field::*;
    let word = if id & frame::AM != 0 { AmWord } else { Small };
    match id {
        frame::TAG | frame::AM => (word, &[], true),
        frame::RTS..frame::FIRST => {
            (word, &[Ours, Size, Address, SourceKind, Region, Address, Region], true)
        }
        frame::FIRST..frame::MIDDLE => (word, &[Size], true),
        frame::HELP => (Small, &[Address, Size], false),
        frame::HELPED | frame::LIST_NOTICE => (Small, &[], false),
        frame::MIDDLE | frame::STREAM | frame::THROTTLE | frame::POLL => (Small, &[], true),
        frame::RTR => (Theirs, &[Ours, Size], false),
        frame::RNDV_DATA => (Theirs, &[Size], true),
        frame::ATS => (Theirs, &[Status], false),
        frame::RTS_CANCEL | frame::COPY_DONE => (Ours, &[Small], false),
        frame::RECALL => (Theirs, &[], false),
        frame::RECALL_DATA => (Ours, &[], true),
        frame::COPY_REQUEST => (Theirs, &[Region, Address], false),
        frame::PUT => (Address, &[Region], true),
        frame::GET => (Address, &[Region, Size], false),
        frame::ATOMIC => (Address, &[Region, AtomicKind, Any, Small], false),
        frame::NOTICE => (Address, &[Region, Size, Any], false),
        frame::REPLY => (Status, &[], true),
        _ => (Any, &[], false),
    }
}

/// Sends a forged frame from `side`, straight through the transport.
pub(super) fn send(peers: &Peers, side: usize, regions: &[Region], input: &mut Input<'_>) {
    let mut engine = peers.workers[side].shared.engine().unwrap();
    let peer = peers.workers[1 - side].shared.engine().unwrap();
    let (engine, connection) = (&mut *engine, peers.endpoints[side].connection());
    if !engine.connections[connection].is_open() {
        return;
    }
    let [ours, theirs] = [&*engine, &*peer].map(|engine| {
        let keys = engine.operations.iter().map(|(key, _)| key.to_bits());
        keys.chain([1, 2]).collect::<Vec<_>>()
    });
    let mut sizes = vec![0, 0, 1, 8, 8, 16, 100, 2000, 9000];
    sizes.extend(peer.operations.iter().flat_map(|(_, it)| [it.end, it.end.wrapping_sub(it.done)]));

    let region = &regions[input.below(regions.len())];
    let number = |field, input: &mut Input<'_>| match if input.one_in(16) {
        Field::Any
    } else {
        field
    } {
        Field::Small => input.below(3) as u64,
        Field::Size => input.pick(&sizes) as u64,
        Field::Theirs => input.pick(&theirs),
        Field::Ours => input.pick(&ours),
        Field::Region => region.id(),
        Field::Address => {
            let offset = input.pick(&[0, 8, 3, SIZE - 8, SIZE, usize::MAX]);
            region.as_ptr().addr().wrapping_add(offset) as u64
        }
        Field::SourceKind => {
            const TOP: u64 = u32::MAX as u64;
            input.pick(&[0, 1, TOP, TOP - 1, TOP - 1, TOP - 2, TOP + 2])
        }
        Field::AtomicKind => input.below(6) as u64 | input.pick(&[0x400, 0x800, 0x10400, 0x10800]),
        Field::Status => input.pick(&[0, 0, 0, -16, -7, -23, -19, -25]) as i64 as u64,
        Field::AmWord => input.below(5) as u64 | input.pick(&[0, 0, 8 << 16, frame::WANTS_REPLY]),
        Field::Any => input.number(),
    };

    let id = if input.one_in(64) {
        input.byte()
    } else {
        input.below(usize::from(frame::LIST_NOTICE) + 1) as u8
    };
    let (word, fields, has_bytes) = shape(id);
    let envelope = Envelope { id, word: number(word, input), flags: Flags::UNTRACKED };
    let count = if input.one_in(8) { input.below(8) } else { input.pick(&[4, 7]) };
    let numbers = fields.iter().take(count).flat_map(|&field| number(field, input).to_le_bytes());
    let numbers: Vec<_> = numbers.collect();
    let length = if has_bytes || input.one_in(16) { input.pick(&sizes) } else { 0 };
    let data = &DATA[..length.min(DATA.len())];

    let lane = &engine.connections[connection].config().lanes[0];
    let (attributes, to) = (lane.attributes, EndpointId(connection));
    let interface = &mut engine.interfaces[lane.interface];
    let whole = [&numbers, data].concat();
    if whole.len() > attributes.max_packed && attributes.has(uct::Features::GATHER) {
        let parts = [Buffer::new(data.as_ptr(), data.len())];
        // SAFETY: The part is static.
        if unsafe { interface.send_gathered(to, envelope, &numbers, &parts) } == Ok(Outcome::Later)
        {
            engine.ignore_completion(connection, 0);
        }
    } else {
        let whole = &whole[..whole.len().min(attributes.max_packed)];
        let _ =
            interface.send_packed(to, envelope, whole.len(), |room| room.copy_from_slice(whole));
    }
}
