//! The two queues of tag matching: receives that wait for messages, and messages that wait for receives.
//!
//! Both are indexed by tag, so an exact match takes the same time however many are waiting.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use ucs::mpool::Pool;

use crate::TagFilter;

/// Posted receives, each with a number that says which was posted first.
pub(super) struct ExpectedQueue<T> {
    exact: ByTag<(u64, T)>,
    masked: VecDeque<(u64, T, TagFilter)>,
    count: usize,
}

impl<T: Copy + PartialEq> ExpectedQueue<T> {
    pub(super) fn new() -> Self {
        Self { exact: ByTag::new(), masked: VecDeque::new(), count: 0 }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Adds the latest receive.
    #[inline(always)]
    pub(super) fn push(&mut self, filter: TagFilter, order: u64, receive: T) {
        self.count += 1;
        match filter.as_exact() {
            Some(tag) => self.exact.queue(tag).push_back((order, receive)),
            None => self.masked.push_back((order, receive, filter)),
        }
    }

    /// Puts a receive back in its old place.
    pub(super) fn restore(&mut self, filter: TagFilter, order: u64, receive: T) {
        self.count += 1;
        if let Some(tag) = filter.as_exact() {
            let queue = self.exact.queue(tag);
            queue.insert(queue.partition_point(|other| other.0 < order), (order, receive));
        } else {
            let index = self.masked.partition_point(|other| other.0 < order);
            self.masked.insert(index, (order, receive, filter));
        }
    }

    /// Takes the earliest receive that accepts `tag`.
    #[inline(always)]
    pub(super) fn take(&mut self, tag: u64) -> Option<T> {
        let taken = match self.masked.is_empty() {
            true => self.exact.edit(tag, VecDeque::pop_front).map(|(_, receive)| receive),
            false => self.take_either(tag),
        };
        taken.inspect(|_| self.count -= 1)
    }

    fn take_either(&mut self, tag: u64) -> Option<T> {
        let first_exact = self.exact.front(tag).map_or(u64::MAX, |exact| exact.0);
        let mut earlier = self.masked.iter().take_while(|masked| masked.0 < first_exact);
        match earlier.position(|masked| masked.2.matches(tag)) {
            Some(index) => self.masked.remove(index).map(|masked| masked.1),
            None => self.exact.edit(tag, VecDeque::pop_front).map(|exact| exact.1),
        }
    }

    /// Removes a receive, which must be in the queue.
    pub(super) fn remove(&mut self, filter: TagFilter, order: u64) {
        self.count -= 1;
        if let Some(tag) = filter.as_exact() {
            self.exact
                .edit(tag, |queue| queue.remove(queue.binary_search_by_key(&order, |r| r.0).ok()?));
        } else if let Ok(index) = self.masked.binary_search_by_key(&order, |receive| receive.0) {
            self.masked.remove(index);
        }
    }
}

/// Messages that no receive has matched, in their order of arrival.
pub(super) struct UnexpectedQueue<T> {
    nodes: Pool<Node<T>>,
    by_tag: ByTag<MessageIndex>,
    oldest: MessageIndex,
    newest: MessageIndex,
}

/// Where a message is kept, until it is removed.
pub(crate) type MessageIndex = u32;

const NO_MESSAGE: MessageIndex = MessageIndex::MAX;

struct Node<T> {
    tag: u64,
    older: MessageIndex,
    newer: MessageIndex,
    message: T,
}

impl<T> UnexpectedQueue<T> {
    /// The memory that each message takes here, roughly.
    pub(super) const OVERHEAD: usize = size_of::<Node<T>>() + size_of::<MessageIndex>();

    pub(super) fn new() -> Self {
        Self { nodes: Pool::new(), by_tag: ByTag::new(), oldest: NO_MESSAGE, newest: NO_MESSAGE }
    }

    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.oldest == NO_MESSAGE
    }

    pub(super) fn push(&mut self, tag: u64, message: T) -> MessageIndex {
        let index = self.nodes.insert(Node { tag, older: self.newest, newer: NO_MESSAGE, message });
        *self.nodes.get_mut(self.newest).map_or(&mut self.oldest, |node| &mut node.newer) = index;
        self.newest = index;
        self.by_tag.queue(tag).push_back(index);
        index
    }

    /// Adds a message at the place that `order` gives it. The search starts from both ends.
    pub(super) fn restore(&mut self, tag: u64, message: T, order: fn(&T) -> u64) -> MessageIndex {
        let (ours, mut front, mut back) = (order(&message), self.oldest, self.newest);
        let (older, newer) = loop {
            match (self.nodes.get(front), self.nodes.get(back)) {
                (Some(node), _) if order(&node.message) > ours => break (node.older, front),
                (_, Some(node)) if order(&node.message) <= ours => break (back, node.newer),
                (Some(first), Some(last)) => (front, back) = (first.newer, last.older),
                _ => break (NO_MESSAGE, NO_MESSAGE),
            }
        };
        let index = self.nodes.insert(Node { tag, older, newer, message });
        *self.nodes.get_mut(older).map_or(&mut self.oldest, |node| &mut node.newer) = index;
        *self.nodes.get_mut(newer).map_or(&mut self.newest, |node| &mut node.older) = index;
        let queue = self.by_tag.queue(tag);
        queue.insert(queue.partition_point(|&it| order(&self.nodes[it].message) <= ours), index);
        index
    }

    /// The earliest message that `filter` accepts.
    #[inline(always)]
    pub(super) fn find(&self, filter: TagFilter) -> Option<MessageIndex> {
        if self.is_empty() {
            return None;
        }
        if let Some(tag) = filter.as_exact() {
            return self.by_tag.front(tag).copied();
        }
        self.indices().find(|&index| filter.matches(self.nodes[index].tag))
    }

    /// The messages in the order of their arrival.
    pub(super) fn indices(&self) -> impl Iterator<Item = MessageIndex> {
        let link = |index| Some(index).filter(|&index| index != NO_MESSAGE);
        std::iter::successors(link(self.oldest), move |&index| link(self.nodes[index].newer))
    }

    pub(super) fn get(&self, index: MessageIndex) -> &T {
        &self.nodes[index].message
    }

    pub(super) fn get_mut(&mut self, index: MessageIndex) -> &mut T {
        &mut self.nodes[index].message
    }

    pub(super) fn tag(&self, index: MessageIndex) -> u64 {
        self.nodes[index].tag
    }

    /// Takes out a message, with its tag.
    pub(super) fn remove(&mut self, index: MessageIndex) -> (u64, T) {
        let (tag, message) = self.unlink(index);
        self.by_tag
            .edit(tag, |queue| queue.remove(queue.iter().position(|&other| other == index)?));
        (tag, message)
    }

    /// Takes out many messages, with one pass over the queue of each of their tags.
    pub(super) fn remove_all(&mut self, indices: Vec<MessageIndex>) -> Vec<T> {
        let (tags, messages): (foldhash::HashSet<_>, _) =
            indices.into_iter().map(|index| self.unlink(index)).unzip();
        for tag in tags {
            self.by_tag.edit(tag, |queue| {
                queue.retain(|&index| self.nodes.get(index).is_some());
                None
            });
        }
        messages
    }

    #[inline(always)]
    fn unlink(&mut self, index: MessageIndex) -> (u64, T) {
        let Node { tag, older, newer, message } =
            self.nodes.remove(index).expect("a message is there");
        *self.nodes.get_mut(older).map_or(&mut self.oldest, |node| &mut node.newer) = newer;
        *self.nodes.get_mut(newer).map_or(&mut self.newest, |node| &mut node.older) = older;
        (tag, message)
    }
}

/// A queue for each tag.
struct ByTag<T> {
    /// Programs often use one tag at a time, so the queue of this tag is kept outside the map.
    hot_tag: u64,
    hot: VecDeque<T>,
    others: foldhash::HashMap<u64, VecDeque<T>>,
    /// Emptied queues, kept so that steady traffic allocates nothing.
    spare: Vec<VecDeque<T>>,
}

impl<T> ByTag<T> {
    /// A container that has grown past this gives its memory back when it empties.
    const KEPT: usize = 4096;

    fn new() -> Self {
        Self {
            hot_tag: 0,
            hot: VecDeque::new(),
            others: foldhash::HashMap::default(),
            spare: Vec::new(),
        }
    }

    #[inline(always)]
    fn front(&self, tag: u64) -> Option<&T> {
        if tag == self.hot_tag { self.hot.front() } else { self.others.get(&tag)?.front() }
    }

    /// The tag's queue, to add to.
    #[inline(always)]
    fn queue(&mut self, tag: u64) -> &mut VecDeque<T> {
        if tag == self.hot_tag { &mut self.hot } else { self.other_queue(tag) }
    }

    fn other_queue(&mut self, tag: u64) -> &mut VecDeque<T> {
        if self.hot.is_empty() && !self.others.contains_key(&tag) {
            self.hot_tag = tag;
            return &mut self.hot;
        }
        self.others.entry(tag).or_insert_with(|| self.spare.pop().unwrap_or_default())
    }

    /// Lets `take` take from the tag's queue.
    #[inline(always)]
    fn edit(&mut self, tag: u64, take: impl FnOnce(&mut VecDeque<T>) -> Option<T>) -> Option<T> {
        if tag != self.hot_tag {
            return self.edit_other(tag, take);
        }
        let taken = take(&mut self.hot);
        if self.hot.capacity() > Self::KEPT && self.hot.is_empty() {
            self.hot = VecDeque::new();
        }
        taken
    }

    fn edit_other(
        &mut self,
        tag: u64,
        take: impl FnOnce(&mut VecDeque<T>) -> Option<T>,
    ) -> Option<T> {
        let Entry::Occupied(mut entry) = self.others.entry(tag) else { return None };
        let taken = take(entry.get_mut());
        if entry.get().is_empty() {
            let queue = entry.remove();
            if self.spare.len() < Self::KEPT && queue.capacity() <= 256 {
                self.spare.push(queue);
            }
            if self.others.is_empty() {
                self.others.shrink_to(Self::KEPT);
            }
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn filters() -> impl Strategy<Value = TagFilter> {
        (0..6u64, prop_oneof![4 => Just(u64::MAX), 1 => 0..4u64])
            .prop_map(|(tag, mask)| TagFilter::masked(tag, mask))
    }

    proptest! {
        #[test]
        fn receives_match_as_a_plain_list_does(steps in vec((0..5, filters(), 0..6u64), 0..200)) {
            let (mut expected, mut model) = (ExpectedQueue::new(), Vec::<(u64, TagFilter)>::new());
            for (order, (action, filter, tag)) in (0..).zip(steps) {
                let first = model.iter().position(|(_, filter)| filter.matches(tag));
                match (action, first) {
                    (0 | 1, _) => {
                        expected.push(filter, order, order);
                        model.push((order, filter));
                    }
                    (2, Some(index)) => {
                        let (order, filter) = model.remove(index);
                        expected.remove(filter, order);
                    }
                    (3, Some(index)) => {
                        let (order, filter) = model[index];
                        prop_assert_eq!(expected.take(tag), Some(order));
                        expected.restore(filter, order, order);
                    }
                    _ => prop_assert_eq!(expected.take(tag), first.map(|index| model.remove(index).0)),
                }
                prop_assert_eq!(expected.is_empty(), model.is_empty());
            }
        }

        #[test]
        fn messages_match_as_a_plain_list_does(steps in vec((0..5, filters(), 0..6u64), 0..200)) {
            let (mut unexpected, mut model) = (UnexpectedQueue::new(), Vec::<(u64, u32, MessageIndex)>::new());
            for (number, (action, filter, tag)) in (0..).zip(steps) {
                let chosen = match action {
                    0..3 => {
                        model.push((tag, number, unexpected.push(tag, number)));
                        continue;
                    }
                    3 => model.len().checked_sub(1 + tag as usize),
                    _ => {
                        let first = model.iter().position(|(tag, ..)| filter.matches(*tag));
                        prop_assert_eq!(unexpected.find(filter), first.map(|at| model[at].2));
                        first
                    }
                };
                if let Some((tag, number, index)) = chosen.map(|at| model.remove(at)) {
                    prop_assert_eq!(unexpected.remove(index), (tag, number));
                }
            }
        }
    }
}
