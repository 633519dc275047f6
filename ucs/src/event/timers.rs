//! Deadlines in order, with no clock of their own.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::time::Instant;

use foldhash::HashMap;

/// At most one deadline for each key.
///
/// ```
/// use std::time::{Duration, Instant};
///
/// let (start, second) = (Instant::now(), Duration::from_secs(1));
/// let mut timers = ucs::event::Timers::default();
/// timers.set("keepalive", start + second);
/// assert_eq!(timers.pop_due(start), None);
/// assert_eq!(timers.pop_due(start + second), Some("keepalive"));
/// ```
#[derive(Debug)]
pub struct Timers<K> {
    in_order: BTreeSet<(Instant, K)>,
    by_key: HashMap<K, Instant>,
}

impl<K: Ord + Copy + Hash> Timers<K> {
    /// Sets the deadline of `key`, in place of any that it had.
    pub fn set(&mut self, key: K, deadline: Instant) {
        self.cancel(key);
        self.by_key.insert(key, deadline);
        self.in_order.insert((deadline, key));
    }

    /// Forgets the deadline of `key`, if it has one.
    pub fn cancel(&mut self, key: K) {
        if let Some(deadline) = self.by_key.remove(&key) {
            self.in_order.remove(&(deadline, key));
        }
    }

    /// The earliest deadline.
    pub fn next(&self) -> Option<Instant> {
        self.in_order.first().map(|&(deadline, _)| deadline)
    }

    /// Takes out the key with the earliest deadline, unless that is after `now`.
    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let &(_, key) = self.in_order.first().filter(|&&(deadline, _)| deadline <= now)?;
        self.cancel(key);
        Some(key)
    }
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { in_order: BTreeSet::new(), by_key: HashMap::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_latest_setting_of_a_key_fires() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut timers = Timers::default();
        for (key, seconds) in [('a', 1), ('b', 3), ('c', 2), ('d', 3), ('e', 2), ('a', 9)] {
            timers.set(key, at(seconds));
        }
        timers.cancel('e');
        assert_eq!(timers.next(), Some(at(2)));
        assert_eq!(iter::from_fn(|| timers.pop_due(at(5))).collect::<String>(), "cbd");
        assert_eq!(timers.pop_due(at(9)), Some('a'));
        assert_eq!(timers.next(), None);
    }
}
