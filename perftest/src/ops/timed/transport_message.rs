//! A transport's own active messages, in each of its ways of sending.

use std::slice;

use ucp::Result;
use ucs::error;
use uct::{Buffer, Capabilities, EndpointId, Envelope, Features, Message};

use super::transport::Lane;
use super::{Completions, TimedOps};
use crate::base::Pattern;
use crate::ops::payload::{Payloads, Slots};
use crate::ops::post::LocalBuffer;
use crate::ops::post::transport::{DATA, Post, SIGNAL, read_body, signal};
use crate::ops::waiter::Waiter;
use crate::options::{Layout, Parameters, Segments};

pub(crate) const SHORT: u8 = Layout::Short as u8;
pub(crate) const PACKED: u8 = Layout::Packed as u8;
pub(crate) const GATHERED: u8 = Layout::Gathered as u8;

/// `LAYOUT` is a [`Layout`] other than `ShortSegments`, which is `PACKED` with segments.
pub(crate) struct Messages<'a, const LAYOUT: u8, const PLAIN: bool> {
    lane: Lane<'a>,
    state: ReceiveState,
    header: usize,
    gathered: Option<&'a Segments>,
    /// Room for the list of a message's segments.
    parts: Vec<Buffer>,
    /// How far sends may run ahead of acks.
    flow_window: u64,
    /// The number in the last ack that this side sent.
    reported: u64,
}

struct ReceiveState {
    slots: Slots,
    /// Whether what arrives is copied into its slot.
    copies: bool,
    /// The endpoint on which messages arrive. In loopback that is not the one that sends them.
    source: EndpointId,
    /// The number of the last message that has started to arrive, and the bytes that it lacks.
    latest: u64,
    missing: usize,
    /// The number in the peer's last ack.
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
        let state = ReceiveState { slots, copies, source, latest: 0, missing: 0, acknowledged: 0 };
        let is_ping_pong = parameters.test.pattern == Pattern::PingPong;
        let flow_window = if is_ping_pong { u64::MAX } else { parameters.flow_window };
        let (header, gathered) = (parameters.header(slots.size()), payloads.gathered.as_ref());
        Self { lane, state, header, gathered, parts: Vec::new(), flow_window, reported: 0 }
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<bool> {
        if number.saturating_sub(self.state.acknowledged) > self.flow_window {
            return Ok(false);
        }
        let envelope = Envelope { word: number, id: DATA, flags: self.lane.flags };
        let Lane { buffers, local_keys: [local_key, _], .. } = self.lane;
        let segments = if PLAIN { None } else { self.gathered };
        let local = LocalBuffer { local_key, ..buffers.outgoing.buffer(number, segments) };
        let operation = match LAYOUT {
            SHORT => Post::Short(envelope),
            PACKED => Post::Packed(envelope),
            _ => Post::Gathered { envelope, header: self.header, parts: &mut self.parts },
        };
        // SAFETY: The slot outlives the endpoint, and is not written before the send completes.
        unsafe { self.lane.post(number, operation, local) }
    }

    #[inline(never)]
    fn send_ack(&mut self) -> Result<bool> {
        let latest = self.state.latest;
        let is_sent = signal(self.lane.interface, self.lane.endpoint, latest, &[])?;
        if is_sent {
            self.reported = latest;
        }
        Ok(is_sent)
    }

    /// A large message's body goes from the transport straight to its slot.
    #[inline(never)]
    fn read_body(&mut self) -> Result<()> {
        let ReceiveState { slots, source, latest, missing, .. } = self.state;
        let (interface, local) = (&mut *self.lane.interface, slots.buffer(latest, None));
        // SAFETY: Nothing else uses the slot until the message is whole.
        self.state.missing -= unsafe { read_body(interface, source, local, missing) }?;
        Ok(())
    }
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
                (self.latest, self.missing) = (word, remaining);
                if !PLAIN {
                    self.source = source;
                }
                if !PLAIN && self.copies {
                    // SAFETY: The payload is no longer than the slot.
                    unsafe { self.slots.buffer(word, None).write(0, payload) };
                }
            }
            DATA => return Err(self.unexpected(message)),
            SIGNAL => self.acknowledged = word,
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
        self.state.latest - u64::from(self.state.missing > 0) >= number
    }

    fn confirm(&mut self, _end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.retry(self, |ops| Ok(ops.reported == ops.state.latest || ops.send_ack()?))
    }

    fn await_confirmation(&mut self, end: u64, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.until(self, |ops| ops.state.acknowledged == end - 1)
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        let state = &mut self.state;
        self.lane.progress(|source, message| state.receive::<PLAIN>(source, message))?;
        if self.state.missing > 0 {
            self.read_body()?;
        }
        if self.state.latest - self.reported > self.flow_window / 2 && self.state.missing == 0 {
            self.send_ack()?;
        }
        Ok(())
    }
}
