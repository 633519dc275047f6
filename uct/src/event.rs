//! The batch of events that a transport fills in `progress` and the host then reads.
//!
//! Transports never call up into the host, so a handler that sends or closes cannot alias the
//! `&mut` of a transport that is still running.

use std::{mem, ptr, slice};

use ucs::prefetch;

use crate::{EndpointId, Error, Status};

/// Something that happened on an endpoint.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A message arrived.
    Message(Message<'a>),
    /// This many of the oldest operations that answered [`Outcome::Later`](crate::Outcome::Later)
    /// are complete.
    Completed(u64),
    /// A put with this notice has landed.
    Notified(u32),
    /// For a second or more since the last of these, the peer has answered nothing that it should
    /// have. The number starts at 1 in each silence. It is for a transport that cannot tell a
    /// broken path from a stopped peer: the host finds out which it is.
    Silent(u32),
    /// The endpoint is broken, and this is its last event. Its unfinished operations never
    /// complete; closing it frees their buffers.
    Failed(Error),
}

/// A received message, or the start of one.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// The id of its [`Envelope`](crate::Envelope).
    pub id: u8,
    /// The word of its [`Envelope`](crate::Envelope).
    pub word: u64,
    /// The payload, in the transport's memory. If more remains, this is at least the first
    /// [`Message::MIN_START`] bytes.
    pub payload: &'a [u8],
    /// Bytes of the payload that the host must fetch with `read_body`, straight into their
    /// destination. The endpoint reports no later message until then.
    pub remaining: usize,
}

impl Message<'_> {
    /// The least that is shown of a message whose body follows, and the most that a gathered
    /// send's header may hold.
    pub const MIN_START: usize = 64;
}

/// A batch of events.
#[repr(C)]
#[derive(Debug)]
pub struct Events {
    count: u32,
    limit: u32,
    /// Null, or a word of the line to which an answer would be written.
    answer: *mut u64,
    slots: [Slot; CAPACITY],
    failure: [u8; 256],
}

// SAFETY: The pointers inside are followed only by methods whose callers vouch for them.
unsafe impl Send for Events {}

const CAPACITY: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct Slot {
    kind: u8,
    id: u8,
    endpoint: EndpointId,
    word: u64,
    payload: *const u8,
    length: u32,
    remaining: u32,
}

const MESSAGE: u8 = 0;
const COMPLETED: u8 = 1;
const NOTIFIED: u8 = 2;
const FAILED: u8 = 3;
const SILENT: u8 = 4;

impl Slot {
    const fn new(kind: u8, endpoint: EndpointId, word: u64) -> Self {
        Self { kind, id: 0, endpoint, word, payload: ptr::null(), length: 0, remaining: 0 }
    }

    #[inline(always)]
    fn message(endpoint: EndpointId, message: Message<'_>) -> Self {
        Self {
            id: message.id,
            payload: message.payload.as_ptr(),
            length: message.payload.len() as u32,
            remaining: message.remaining as u32,
            ..Self::new(MESSAGE, endpoint, message.word)
        }
    }
}

/// For the transport. Each method that adds an event panics if the batch [is full](Self::is_full).
impl Events {
    /// Whether further events must wait for the next `progress`.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.count >= self.limit
    }

    /// Adds a message of less than 4 GiB, and lends its payload.
    ///
    /// # Safety
    /// The payload must stay in place and unchanged until the interface's next `progress` or `arm`,
    /// or until the endpoint is closed. The host sends, and reads bodies, in the meantime.
    #[inline(always)]
    pub unsafe fn message(&mut self, endpoint: EndpointId, message: Message<'_>) {
        self.push(Slot::message(endpoint, message));
    }

    /// Adds the messages that `next` gives, while there is room. That takes fewer instructions than
    /// one at a time.
    ///
    /// # Safety
    /// As for [`Self::message`].
    #[inline(always)]
    pub unsafe fn messages<'a>(
        &mut self,
        endpoint: EndpointId,
        mut next: impl FnMut() -> Option<Message<'a>>,
    ) {
        let (mut count, limit) = (self.count as usize, CAPACITY.min(self.limit as usize));
        while count < limit
            && let Some(message) = next()
        {
            self.slots[count] = Slot::message(endpoint, message);
            count += 1;
        }
        self.count = count as u32;
    }

    /// Says that the program will probably answer this batch, with stores to a line that the peer
    /// polls. Once the host has handled the events, it [claims](prefetch::claim) a `word` of that line.
    ///
    /// # Safety
    /// That must be allowed between any two calls of the interface, until it closes an endpoint.
    #[inline(always)]
    pub unsafe fn expect_answer(&mut self, word: *mut u64) {
        self.answer = word;
    }

    /// Adds an [`Event::Completed`].
    #[inline]
    pub fn completed(&mut self, endpoint: EndpointId, count: u64) {
        self.push(Slot::new(COMPLETED, endpoint, count));
    }

    /// Adds an [`Event::Notified`].
    #[inline]
    pub fn notified(&mut self, endpoint: EndpointId, notice: u32) {
        self.push(Slot::new(NOTIFIED, endpoint, notice.into()));
    }

    /// Adds an [`Event::Silent`].
    pub fn silent(&mut self, endpoint: EndpointId, number: u32) {
        self.push(Slot::new(SILENT, endpoint, number.into()));
    }

    /// Adds an [`Event::Failed`]. The batch has room for one such text, so this fills it.
    #[cold]
    pub fn failed(&mut self, endpoint: EndpointId, error: &Error) {
        let text = error.message().as_bytes();
        let length = text.len().min(self.failure.len());
        self.failure[..length].copy_from_slice(&text[..length]);
        let slot = Slot::new(FAILED, endpoint, error.status().code() as u64);
        self.push(Slot { length: length as u32, ..slot });
        self.limit = self.count;
    }

    #[inline(always)]
    fn push(&mut self, slot: Slot) {
        assert!(!self.is_full(), "the batch of events is full");
        self.slots[self.count as usize % CAPACITY] = slot;
        self.count += 1;
    }
}

/// For the host.
impl Events {
    /// The number of events.
    #[inline]
    pub fn len(&self) -> usize {
        self.count as usize
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// For when the events have been handled: takes the line of an
    /// [expected answer](Self::expect_answer).
    ///
    /// # Safety
    /// No call of the interface that expects it may be running. If that has closed an endpoint or been
    /// dropped since, [`Self::forget_answer`] must come first.
    #[inline(always)]
    pub unsafe fn prepare_answer(&mut self) {
        let word = mem::replace(&mut self.answer, ptr::null_mut());
        if !word.is_null() {
            // SAFETY: The transport's promise, which the caller's keeps in force.
            unsafe { prefetch::claim(word) };
        }
    }

    /// Expects no answer any more.
    pub fn forget_answer(&mut self) {
        self.answer = ptr::null_mut();
    }

    /// The event at `index` if it is a message, in fewer instructions than [`Self::get`].
    ///
    /// # Safety
    /// As for [`Self::get`].
    #[inline(always)]
    pub unsafe fn get_message<'a>(&self, index: usize) -> Option<(EndpointId, Message<'a>)> {
        let slot = &self.slots[index % CAPACITY];
        (index < self.len() && slot.kind == MESSAGE).then(|| {
            // SAFETY: The transport lent these bytes, and the caller keeps to the loan's terms.
            let payload = unsafe { slice::from_raw_parts(slot.payload, slot.length as usize) };
            (
                slot.endpoint,
                Message {
                    id: slot.id,
                    word: slot.word,
                    payload,
                    remaining: slot.remaining as usize,
                },
            )
        })
    }

    /// The event at `index`.
    ///
    /// # Safety
    /// A message's payload may be used only until the next `progress` or `arm` of the interface
    /// that filled the batch, and while its endpoint is open.
    #[inline(always)]
    pub unsafe fn get<'a>(&self, index: usize) -> Option<(EndpointId, Event<'a>)> {
        if index >= self.len() {
            return None;
        }
        let slot = &self.slots[index % CAPACITY];
        let event = match slot.kind {
            // SAFETY: The caller's promise.
            MESSAGE => Event::Message(unsafe { self.get_message(index) }?.1),
            COMPLETED => Event::Completed(slot.word),
            NOTIFIED => Event::Notified(slot.word as u32),
            SILENT => Event::Silent(slot.word as u32),
            _ => Event::Failed(self.failure(slot)),
        };
        Some((slot.endpoint, event))
    }

    #[cold]
    fn failure(&self, slot: &Slot) -> Error {
        let text = String::from_utf8_lossy(&self.failure[..slot.length as usize]);
        Error::new(Status::from_code(slot.word as i32), text)
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.count = 0;
        self.limit = CAPACITY as u32;
    }
}

impl Default for Events {
    fn default() -> Self {
        let slots = [Slot::new(COMPLETED, EndpointId(0), 0); CAPACITY];
        Self { count: 0, limit: CAPACITY as u32, answer: ptr::null_mut(), slots, failure: [0; 256] }
    }
}
