//! A list of connections, in which each appears once.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::mem;

use crate::engine::ConnectionId;

/// Freeing a connection leaves its id here, since finding that would take a search. So whoever
/// takes an id must allow for its connection being gone, or being a newer one.
#[derive(Default)]
pub(crate) struct IdList {
    ids: VecDeque<ConnectionId>,
    is_listed: Vec<bool>,
}

impl IdList {
    /// Adds `id` at the end, unless it is in the list.
    pub(crate) fn insert(&mut self, id: ConnectionId) {
        self.is_listed.resize(self.is_listed.len().max(id as usize + 1), false);
        if !mem::replace(&mut self.is_listed[id as usize], true) {
            self.ids.push_back(id);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<ConnectionId> {
        self.ids.pop_front().inspect(|&id| self.is_listed[id as usize] = false)
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }
}
