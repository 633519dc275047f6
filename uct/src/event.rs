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
    /// The peer has not responded for another second or more. The number starts at 1 in each
    /// silence. A transport reports this if it cannot tell a broken path from a stopped peer, and
    /// the host then finds out which it is.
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
    /// A word in the cache line that a reply would be written to, or null.
    answer: *mut u64,
    slots: [Slot; CAPACITY],
    failure: [u8; 256],
}

// SAFETY: Only unsafe methods follow the pointers inside.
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

/// The transport's methods. Each one that adds an event panics if the batch [is
/// full](Self::is_full).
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
    /// Each payload must stay valid for as long as [`Self::message`] requires.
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

    /// Says that the program will probably reply to this batch, in a cache line that the peer
    /// polls. After handling the events, the host [acquires](prefetch::claim) that line through
    /// `word`.
    ///
    /// # Safety
    /// `word` must be valid for [`prefetch::claim`] between any two calls, until the next `close`.
    #[inline(always)]
    #[doc(alias = "prefetch_reply")]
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

/// The host's methods.
impl Events {
    /// The number of events.
    #[inline]
    pub fn len(&self) -> usize {
        self.count as usize
    }

    /// Whether the batch has no events.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Acquires the line of an [expected reply](Self::expect_answer), once the events are handled.
    ///
    /// # Safety
    /// No call of the interface that expects the reply may be running. If that interface has since
    /// closed an endpoint or been dropped, [`Self::forget_answer`] must come first.
    #[inline(always)]
    pub unsafe fn prepare_answer(&mut self) {
        let word = mem::replace(&mut self.answer, ptr::null_mut());
        if !word.is_null() {
            // SAFETY: The transport keeps the word valid until a close, and there has been none.
            unsafe { prefetch::claim(word) };
        }
    }

    /// Cancels the expected reply.
    pub fn forget_answer(&mut self) {
        self.answer = ptr::null_mut();
    }

    /// The event at `index` if it is a message, in fewer instructions than [`Self::get`].
    ///
    /// # Safety
    /// The payload may be used only for as long as [`Self::get`] allows.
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
            // SAFETY: The caller uses the payload only while it is lent.
            MESSAGE => Event::Message(unsafe { self.get_message(index) }?.1),
            COMPLETED => Event::Completed(slot.word),
            NOTIFIED => Event::Notified(slot.word as u32),
            SILENT => Event::Silent(slot.word as u32),
            _ => Event::Failed(self.failure(slot)),
        };
        Some((slot.endpoint, event))
    }

    /// The first event, unless that is a message.
    pub fn first_without_payload(&self) -> Option<Event<'static>> {
        // SAFETY: Only a message has a payload.
        (self.slots[0].kind != MESSAGE).then(|| unsafe { self.get(0) })?.map(|(_, event)| event)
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
