//! A transport's own active messages, in each of its ways of sending.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use ucp::Result;
use ucs::error;
use uct::{Buffer, Capabilities, EndpointId, Envelope, Features, Flags, Message, Outcome};

use super::transport::Lane;
use super::{Completions, TimedOps};
use crate::base::catalog::Pattern;
use crate::ops::payload::{Payloads, Slots};
use crate::ops::waiter::Waiter;
use crate::options::parameters::{Layout, Parameters};
use crate::options::segments::Segments;

// Far from the ids that `ucp` used on this lane before.
const DATA: u8 = 0xf0;
/// Its word is the number of the last message that arrived.
const ACK: u8 = 0xf1;

pub(crate) const SHORT: u8 = Layout::Short as u8;
pub(crate) const PACKED: u8 = Layout::Packed as u8;
pub(crate) const GATHERED: u8 = Layout::Gathered as u8;

/// `LAYOUT` is a [`Layout`] other than `ShortSegments`, which is `PACKED` with segments.
pub(crate) struct Messages<'a, const LAYOUT: u8, const PLAIN: bool> {
    lane: Lane<'a>,
    receive_state: ReceiveState,
    header: usize,
    gathered: Option<&'a Segments>,
    /// Room for the list of a message's segments.
    parts: Vec<Buffer>,
    /// How far sends may run ahead of receipts.
    flow_window: u64,
    /// The number in the last receipt that we sent.
    reported: u64,
}

struct ReceiveState {
    slots: Slots,
    /// Whether what arrives is copied into its slot.
    copies: bool,
    /// Where messages come in. On a connection to itself, that is not where they go out.
    source: EndpointId,
    /// The number of the last message that has started to arrive, and the bytes that it lacks.
    latest: u64,
    remaining_bytes: usize,
    /// The number in the peer's last receipt.
    acknowledged: u64,
}

/// The layout that was asked for, or the cheapest, provided that it can carry the message.
pub(crate) fn choose_layout(
    parameters: &Parameters,
    size: usize,
    capabilities: &Capabilities,
    transport: &str,
) -> ucs::Result<Layout> {
    let (header, test) = (parameters.header(size), parameters.test);
    let limit = |layout| match layout {
        Layout::Short => Some(capabilities.max_short),
        Layout::ShortSegments => Some(capabilities.max_short.min(capabilities.max_packed)),
        Layout::Packed => Some(capabilities.max_packed),
        Layout::Gathered => {
            capabilities.features.contains(Features::GATHER).then_some(capabilities.max_gathered)
        }
    };
    let allowed = parameters.layout.as_ref().map_or(&Layout::AUTOMATIC[..], slice::from_ref);
    let Some(&layout) = allowed.iter().find(|&&layout| limit(layout) >= Some(size)) else {
        let limits = Layout::AUTOMATIC.map(|layout| match limit(layout) {
            Some(bytes) => format!("{layout} carries up to {bytes}"),
            None => format!("it has no {layout}"),
        });
        let how = parameters.layout.map(|layout| format!(" with -D {layout}")).unwrap_or_default();
        return Err(error!(
            ExceedsLimit,
            "{transport} cannot send {size} bytes{how}: {}; ucp_{} takes any size",
            limits.join(", "),
            test.name
        ));
    };
    let first = parameters.segments.first().map_or(size, |&first| first);
    let first = if parameters.gathers { first } else { size };
    match if layout == Layout::Gathered { first.min(Message::MIN_START) } else { size } {
        most if header > most => Err(error!(
            ExceedsLimit,
            "-H {header} is above the limit of {most} for a {layout} message of {size} bytes"
        )),
        _ => Ok(layout),
    }
}

impl<'a, const LAYOUT: u8, const PLAIN: bool> Messages<'a, LAYOUT, PLAIN> {
    /// The parameters must have passed [`choose_layout`].
    pub(crate) fn new(lane: Lane<'a>, parameters: &Parameters, payloads: &'a Payloads) -> Self {
        let (slots, source) = (lane.buffers.incoming, lane.endpoint);
        let copies = parameters.copy_out || parameters.checked;
        let receive_state =
            ReceiveState { slots, copies, source, latest: 0, remaining_bytes: 0, acknowledged: 0 };
        let is_ping_pong = parameters.test.pattern == Pattern::PingPong;
        let flow_window = if is_ping_pong { u64::MAX } else { parameters.flow_window };
        let (header, gathered) = (parameters.header(slots.size()), payloads.gathered.as_ref());
        Self { lane, receive_state, header, gathered, parts: Vec::new(), flow_window, reported: 0 }
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<bool> {
        if number.saturating_sub(self.receive_state.acknowledged) > self.flow_window {
            return Ok(false);
        }
        let envelope = Envelope { word: number, id: DATA, flags: self.lane.flags };
        if !PLAIN && let Some(segments) = self.gathered {
            return self.send_segments(envelope, segments);
        }
        let Lane { ref mut interface, endpoint, buffers, local_keys, .. } = self.lane;
        let (start, size) = (buffers.outgoing.pointer(number), buffers.outgoing.size());
        // SAFETY: Nothing writes the slot before the send is complete.
        let bytes = unsafe { slice::from_raw_parts(start, size) };
        let outcome = match LAYOUT {
            SHORT => interface.send_short(endpoint, envelope, bytes),
            PACKED => {
                interface.send_packed(endpoint, envelope, size, |room| room.copy_from_slice(bytes))
            }
            _ => {
                let (header, rest) = bytes.split_at(self.header);
                let parts = [outgoing(rest, local_keys)];
                // SAFETY: The buffers outlive the endpoint.
                unsafe { interface.send_gathered(endpoint, envelope, header, &parts) }
            }
        };
        Ok(self.lane.track(number, outcome?))
    }

    fn send_segments(&mut self, envelope: Envelope, segments: &Segments) -> Result<bool> {
        let Lane { ref mut interface, endpoint, buffers, local_keys, .. } = self.lane;
        let pieces = || {
            // SAFETY: They are in the slot, which nothing writes before the send is complete.
            segments.pieces(buffers.outgoing.pointer(envelope.word)).map(|it| unsafe { &*it })
        };
        let outcome = if LAYOUT == GATHERED {
            let mut pieces = pieces();
            let (header, rest) = pieces.next().unwrap_or_default().split_at(self.header);
            let parts = [rest].into_iter().chain(pieces);
            self.parts.clear();
            self.parts.extend(parts.map(|part| outgoing(part, local_keys)));
            // SAFETY: The buffers outlive the endpoint.
            unsafe { interface.send_gathered(endpoint, envelope, header, &self.parts) }
        } else {
            interface.send_packed(endpoint, envelope, buffers.outgoing.size(), |room| {
                pieces().fold(0, |start, piece| {
                    room[start..][..piece.len()].copy_from_slice(piece);
                    start + piece.len()
                });
            })
        };
        Ok(self.lane.track(envelope.word, outcome?))
    }

    #[inline(never)]
    fn send_ack(&mut self) -> Result<bool> {
        let envelope =
            Envelope { word: self.receive_state.latest, id: ACK, flags: Flags::UNTRACKED };
        let is_sent =
            self.lane.interface.send_short(self.lane.endpoint, envelope, &[])? != Outcome::NoRoom;
        if is_sent {
            self.reported = envelope.word;
        }
        Ok(is_sent)
    }

    /// A large message's body goes from the transport straight to its slot.
    #[inline(never)]
    fn read_body(&mut self) -> Result<()> {
        let ReceiveState { slots, source, latest, remaining_bytes, .. } = self.receive_state;
        let rest = slots.pointer(latest).wrapping_add(slots.size() - remaining_bytes);
        // SAFETY: It is the end of the slot, which nothing else uses until the message is whole.
        let rest = unsafe {
            &mut *ptr::slice_from_raw_parts_mut(rest.cast::<MaybeUninit<u8>>(), remaining_bytes)
        };
        self.receive_state.remaining_bytes -= self.lane.interface.read_body(source, rest)?;
        Ok(())
    }
}

#[inline(always)]
fn outgoing(bytes: &[u8], [local_key, _]: [u64; 2]) -> Buffer {
    Buffer { local_key, ..Buffer::new(bytes.as_ptr(), bytes.len()) }
}

impl ReceiveState {
    #[inline(always)]
    fn receive<const PLAIN: bool>(
        &mut self,
        source: EndpointId,
        message: Message<'_>,
    ) -> Result<()> {
        let Message { id, word, payload, remaining } = message;
        match id {
            DATA if word == self.latest + 1 && payload.len() + remaining == self.slots.size() => {
                (self.latest, self.remaining_bytes) = (word, remaining);
                if !PLAIN {
                    self.source = source;
                }
                if !PLAIN && self.copies {
                    // SAFETY: The payload is no longer than the slot.
                    unsafe { uct::copy(payload.as_ptr(), self.slots.pointer(word), payload.len()) };
                }
            }
            DATA => return Err(self.unexpected(message)),
            ACK => self.acknowledged = word,
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn unexpected(&self, message: Message<'_>) -> ucp::Error {
        let (number, size) = (self.latest + 1, self.slots.size());
        let (word, length) = (message.word, message.payload.len() + message.remaining);
        error!(Io, "message {word} of {length} bytes came in place of message {number} of {size}")
            .into()
    }
}

impl<const LAYOUT: u8, const PLAIN: bool> TimedOps for Messages<'_, LAYOUT, PLAIN> {
    const PLAIN: bool = PLAIN;

    fn completions(&self) -> &impl Completions {
        &self.lane
    }

    #[inline(always)]
    fn start(&mut self, number: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.retry(self, |ops| ops.send(number))
    }

    #[inline(always)]
    fn has_arrived(&self, number: u64) -> bool {
        self.receive_state.latest - u64::from(self.receive_state.remaining_bytes > 0) >= number
    }

    fn confirm(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.retry(self, |ops| Ok(ops.reported == ops.receive_state.latest || ops.send_ack()?))
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.until(self, |ops| ops.receive_state.acknowledged == end - 1)
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        let receive_state = &mut self.receive_state;
        self.lane.progress(|source, message| receive_state.receive::<PLAIN>(source, message))?;
        if self.receive_state.remaining_bytes > 0 {
            self.read_body()?;
        }
        if self.receive_state.latest - self.reported > self.flow_window / 2
            && self.receive_state.remaining_bytes == 0
        {
            self.send_ack()?;
        }
        Ok(())
    }
}
