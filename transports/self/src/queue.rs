//! The records that wait for one endpoint.

use uct::{EndpointId, Events, Message};

pub(crate) const MAX_PAYLOAD: usize = 16 << 10;

/// A sender is refused once this many bytes wait.
const LIMIT: usize = 256 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Record {
    Message { id: u8, word: u64, length: usize },
    Notice(u32),
}

#[derive(Default)]
struct Batch {
    records: Vec<Record>,
    payloads: Vec<u8>,
    /// Where the last record's payload ends.
    end: usize,
}

/// Sends fill one batch while the other is lent out, so that a lent payload never moves.
#[derive(Default)]
pub(crate) struct Queue {
    filling: Batch,
    lent: Batch,
    next_record: usize,
    next_payload: usize,
}

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.filling.records.is_empty() && self.next_record == self.lent.records.len()
    }

    pub(crate) fn has_room(&self) -> bool {
        self.filling.end + size_of_val(self.filling.records.as_slice()) < LIMIT
    }

    /// Adds a record, whose payload `pack` writes. If that panics, nothing is added.
    pub(crate) fn push(&mut self, record: Record, pack: impl FnOnce(&mut [u8])) {
        if let Record::Message { length, .. } = record {
            let start = self.filling.end;
            self.filling.payloads.resize(start + length, 0);
            pack(&mut self.filling.payloads[start..]);
            self.filling.end += length;
        }
        self.filling.records.push(record);
    }

    /// Lends records to `events`.
    ///
    /// # Safety
    /// The queue must live, and this method must not be called again, while the events are in use.
    pub(crate) unsafe fn deliver(&mut self, to: EndpointId, events: &mut Events) {
        if self.next_record == self.lent.records.len() {
            std::mem::swap(&mut self.filling, &mut self.lent);
            self.filling.records.clear();
            self.filling.end = 0;
            (self.next_record, self.next_payload) = (0, 0);
        }
        while !events.is_full()
            && let Some(&record) = self.lent.records.get(self.next_record)
        {
            self.next_record += 1;
            match record {
                Record::Notice(notice) => events.notified(to, notice),
                Record::Message { id, word, length } => {
                    let payload = &self.lent.payloads[self.next_payload..][..length];
                    self.next_payload += length;
                    // SAFETY: Only the next call changes `lent`.
                    unsafe { events.message(to, Message { id, word, payload, remaining: 0 }) };
                }
            }
        }
    }
}
