//! Buffers and queues that an interface's channels borrow while they are busy. So an idle channel
//! owns no heap memory, and steady traffic allocates none.

use std::collections::VecDeque;
use std::mem;

use super::Message;
use super::sender::Outgoing;

#[derive(Default)]
pub(crate) struct FreeLists {
    payloads: FreeList<Vec<u8>>,
    pub(super) outgoing: FreeList<VecDeque<Outgoing>>,
    pub(super) incoming: FreeList<VecDeque<Option<Message>>>,
}

impl FreeLists {
    pub(crate) fn payload(&mut self) -> Vec<u8> {
        self.payloads.0.pop().unwrap_or_default()
    }

    pub(crate) fn recycle(&mut self, Message { mut payload, .. }: Message) {
        payload.clear();
        self.payloads.put(payload);
    }
}

#[derive(Default)]
pub(super) struct FreeList<T>(Vec<T>);

impl<T> FreeList<T> {
    /// What a burst needed beyond this is freed.
    const LIMIT: usize = 1024;

    fn put(&mut self, item: T) {
        if self.0.len() < Self::LIMIT {
            self.0.push(item);
        }
    }
}

impl<T> FreeList<VecDeque<T>> {
    /// Gives `queue` some capacity, if it has none.
    pub(super) fn lend(&mut self, queue: &mut VecDeque<T>) {
        if queue.capacity() == 0
            && let Some(spare) = self.0.pop()
        {
            *queue = spare;
        }
    }

    /// Takes the capacity of `queue`, if it is empty.
    pub(super) fn reclaim(&mut self, queue: &mut VecDeque<T>) {
        if queue.is_empty() && queue.capacity() > 0 {
            self.put(mem::take(queue));
        }
    }
}
