//! The frames that a connection has sent, and that its peer's side is not known to hold.
//!
//! The worker adds to the journal, and trims it as the transports confirm. When the lanes are
//! replaced, the service thread seals it and hands the peer a copy, the *replay*, so that this needs no
//! progress by the sender. Each lane's frames are numbered by their order alone, and the count goes on
//! with the lane that next has its index. So the peer can skip what it has had.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use uct::{Buffer, Envelope, Message};

pub(crate) type SharedJournal = Arc<Mutex<Journal>>;

/// What a frame costs beside its payload, in the limits on a journal.
pub(crate) const FRAME_OVERHEAD: usize = 64;

/// The capacity that a lane's journal keeps once it has little to hold.
const SPARE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Journal {
    lanes: Vec<LaneJournal>,
    /// The count of replacements that have led to the lanes which may send.
    generation: u32,
    is_sealed: bool,
    /// Whether an adapter's atomic operation is under way, which a replacement would fail.
    pub has_atomics: bool,
}

#[derive(Default)]
pub(crate) struct LaneJournal {
    /// The number of the first of `frames`.
    first: u64,
    frames: VecDeque<Frame>,
    /// The copied bytes of all frames, and then those of the frame that is being sent.
    pub bytes: Vec<u8>,
    /// Where the bytes of the frame that is being sent start.
    end: usize,
}

struct Frame {
    id: u8,
    word: u64,
    copied: usize,
    /// The rest of the payload, which is still in an operation's buffer.
    lent: Option<Buffer>,
}

impl Journal {
    /// The journal of a lane of `generation`, unless such a lane may not send.
    #[inline]
    pub(crate) fn open(&mut self, generation: u32, lane: usize) -> Option<&mut LaneJournal> {
        if self.is_sealed || generation != self.generation {
            return None;
        }
        if self.lanes.len() <= lane {
            self.lanes.resize_with(lane + 1, LaneJournal::default);
        }
        Some(&mut self.lanes[lane])
    }

    /// Forgets a lane's frames below the number `end`.
    pub(crate) fn trim(&mut self, lane: usize, end: u64) {
        let Some(journal) = self.lanes.get_mut(lane).filter(|it| it.first < end) else { return };
        let frames = journal.frames.drain(..(end - journal.first) as usize);
        let copied: usize = frames.map(|frame| frame.copied).sum();
        journal.bytes.drain(..copied);
        (journal.first, journal.end) = (end, journal.end - copied);
        if journal.end + copied < SPARE_BYTES {
            journal.bytes.shrink_to(SPARE_BYTES);
            journal.frames.shrink_to(SPARE_BYTES / FRAME_OVERHEAD);
        }
    }

    /// Stops all sending.
    pub(crate) fn seal(&mut self) {
        self.is_sealed = true;
    }

    /// Forgets every frame, and with them every lent buffer.
    pub(crate) fn clear(&mut self) {
        for lane in 0..self.lanes.len() {
            self.trim(lane, self.lanes[lane].count());
        }
    }

    /// Lets the lanes of `generation` send, since the peer has the replay.
    pub(crate) fn reopen(&mut self, generation: u32) {
        self.clear();
        (self.generation, self.is_sealed, self.has_atomics) = (generation, false, false);
    }

    /// The replay: for each frame its lane, number, id, word and length, and then its payload.
    pub(crate) fn replay(&self) -> Vec<u8> {
        let mut replay = Vec::new();
        for (lane, journal) in self.lanes.iter().enumerate() {
            let mut bytes = &journal.bytes[..];
            for (number, &Frame { id, word, copied, lent }) in
                (journal.first..).zip(&journal.frames)
            {
                let lent = lent.unwrap_or(Buffer::new(bytes.as_ptr(), 0));
                let header = [lane as u64, number, id.into(), word, (copied + lent.length) as u64];
                replay.extend(header.map(u64::to_le_bytes).as_flattened());
                replay.extend(bytes.split_off(..copied).expect("each frame has its bytes"));
                // SAFETY: A lent buffer is readable for as long as its frame is in the journal.
                unsafe { append(&mut replay, lent) };
            }
        }
        replay
    }
}

impl LaneJournal {
    /// The number of frames that the lane and its predecessors have sent.
    pub(crate) fn count(&self) -> u64 {
        self.first + self.frames.len() as u64
    }

    /// Makes a frame of what has been added to [`Self::bytes`], and returns the length of its payload.
    ///
    /// # Safety
    /// `lent` must stay readable until the frame has been trimmed, or the journal cleared.
    #[inline]
    pub(crate) unsafe fn commit(&mut self, envelope: Envelope, lent: Option<Buffer>) -> usize {
        let copied = self.bytes.len() - std::mem::replace(&mut self.end, self.bytes.len());
        self.frames.push_back(Frame { id: envelope.id, word: envelope.word, copied, lent });
        copied + lent.map_or(0, |it| it.length)
    }

    /// Drops what has been added for a frame that was not sent.
    pub(crate) fn roll_back(&mut self) {
        self.bytes.truncate(self.end);
    }
}

/// Appends memory that others may be writing.
///
/// # Safety
/// `source` must be readable.
pub(crate) unsafe fn append(bytes: &mut Vec<u8>, source: Buffer) {
    bytes.reserve(source.length);
    // SAFETY: The vector has that much room, which the copy initialises.
    unsafe {
        uct::copy(source.pointer, bytes.as_mut_ptr().add(bytes.len()), source.length);
        bytes.set_len(bytes.len() + source.length);
    }
}

/// A frame of a peer's replay.
pub(crate) struct Replayed<'a> {
    pub lane: usize,
    pub number: u64,
    pub message: Message<'a>,
}

impl<'a> Replayed<'a> {
    /// Takes the first frame off `replay`, unless that is damaged.
    pub(crate) fn take(replay: &mut &'a [u8]) -> Option<Self> {
        let (header, _) = replay.split_off(..40)?.as_chunks();
        let [lane, number, id, word, length] =
            std::array::from_fn(|at| u64::from_le_bytes(header[at]));
        let payload = replay.split_off(..usize::try_from(length).ok()?)?;
        let message = Message { id: id.try_into().ok()?, word, payload, remaining: 0 };
        Some(Self { lane: lane.try_into().ok()?, number, message })
    }
}

#[test]
fn a_replay_has_what_is_unconfirmed_and_numbers_go_on_after_it() {
    let (mut journal, lent) = (Journal::default(), *b"lent");
    let send = |journal: &mut Journal, generation, lane, bytes: &[u8], lent| {
        let journal = journal.open(generation, lane)?;
        journal.bytes.extend(bytes);
        // SAFETY: The lent bytes outlive the journal's use.
        Some(unsafe {
            journal.commit(Envelope { id: 3, word: 9, flags: uct::Flags::empty() }, lent)
        })
    };
    let frames = |journal: &Journal| {
        let replay = journal.replay();
        let mut rest = &replay[..];
        let frames = std::iter::from_fn(|| Replayed::take(&mut rest));
        frames.map(|it| (it.lane, it.number, it.message.payload.to_vec())).collect::<Vec<_>>()
    };
    send(&mut journal, 0, 0, b"old", None);
    journal.open(0, 0).unwrap().bytes.extend(b"refused");
    journal.open(0, 0).unwrap().roll_back();
    send(&mut journal, 0, 0, b"new", None);
    assert_eq!(send(&mut journal, 0, 1, b"is ", Some(Buffer::new(lent.as_ptr(), 4))), Some(7));
    journal.trim(0, 1);
    journal.seal();
    assert_eq!(send(&mut journal, 0, 0, b"late", None), None);
    assert_eq!(frames(&journal), [(0, 1, b"new".to_vec()), (1, 0, b"is lent".to_vec())]);

    journal.reopen(1);
    assert_eq!(send(&mut journal, 0, 0, b"stale", None), None);
    send(&mut journal, 1, 0, b"next", None);
    assert_eq!(frames(&journal), [(0, 2, b"next".to_vec())]);
}
