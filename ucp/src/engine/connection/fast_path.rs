//! The shortest ways in: a send or a posting that either succeeds on the spot, or does nothing and
//! leaves the general way to find out why. With no error to build and nothing to call, each fits
//! in registers.
#![forbid(unsafe_code)]

use uct::{EndpointId, Envelope, Flags};

use super::connection::Connection;
use super::operation::{Operation, Work};
use super::posting::{Callback, Token};
use super::{ConnectionId, Engine, Port, Slot, frame};
use crate::{Features, TagFilter};

impl Engine {
    #[inline(always)]
    pub(crate) fn tag_send_instantly(&mut self, id: ConnectionId, bytes: &[u8], tag: u64) -> bool {
        self.features.contains(Features::TAG) && self.send_instantly(id, frame::TAG, tag, bytes)
    }

    #[inline(always)]
    pub(crate) fn am_send_instantly(&mut self, id: ConnectionId, to: u16, bytes: &[u8]) -> bool {
        self.features.contains(Features::AM)
            && self.send_instantly(id, frame::AM, frame::am_word(to, 0), bytes)
    }

    #[inline(always)]
    pub(crate) fn stream_send_instantly(&mut self, id: ConnectionId, bytes: &[u8]) -> bool {
        self.features.contains(Features::STREAM)
            && self.connections.get(id).is_some_and(|it| it.may_stream)
            && self.send_instantly(id, frame::STREAM, 0, bytes)
    }

    #[inline(always)]
    fn send_instantly(&mut self, id: ConnectionId, kind: u8, word: u64, bytes: &[u8]) -> bool {
        if let Some(Connection { gate, ledger, .. }) = self.connections.get_mut(id)
            && bytes.len() < gate.instant_below
            && self.allowance >= 0
            && let Some(Port { interface: Slot(Some(interface)), .. }) =
                self.ports.get_mut(gate.port)
            && let envelope = (Envelope { id: kind, word, flags: Flags::UNTRACKED })
            && interface.try_send_short(EndpointId(id), envelope, bytes)
        {
            ledger.short.count(bytes.len());
            self.spend_allowance(bytes.len());
            return true;
        }
        false
    }

    /// Whoever calls this vouches for the buffer until the receive ends.
    #[inline(always)]
    pub(crate) fn tag_receive_instantly(
        &mut self,
        buffer: *mut [u8],
        filter: TagFilter,
        callback: Option<Callback>,
    ) -> Option<Token> {
        if !self.features.contains(Features::TAG) || !self.unexpected.is_empty() {
            return None;
        }
        self.recent.push(buffer, filter, callback).map(Token)
    }

    /// The same for a stream, and a buffer that is not empty.
    #[inline(always)]
    pub(crate) fn stream_receive_instantly(
        &mut self,
        id: ConnectionId,
        buffer: *mut [u8],
        wait_all: bool,
        callback: Option<Callback>,
    ) -> Option<Token> {
        let connection = self.connections.get_mut(id)?;
        let must_wait = connection.is_open() && !connection.has_heard_bye && !buffer.is_empty();
        if !self.features.contains(Features::STREAM) || !must_wait || connection.inbox.has_data() {
            return None;
        }
        let key = self.operations.try_insert_with(
            #[inline(always)]
            || {
                let work = Work::StreamReceive { unit: super::stream_unit(wait_all) };
                let mut receive = Operation::notifying(work, buffer.into(), callback);
                receive.connection = Some(id);
                receive
            },
        )?;
        connection.inbox.receives.push_back(key);
        connection.operations += 1;
        Some(Token(key))
    }
}
