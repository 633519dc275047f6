//! Ids that can cross the wire in place of pointers: a stale or forged one finds nothing.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::{Index, IndexMut};

use crate::mpool::Pool;

/// Values named by [`Key`]s.
///
/// ```
/// use ucs::ptr_map::{Key, PtrMap};
///
/// let mut requests = PtrMap::new();
/// let on_the_wire = requests.insert("first").to_bits();
///
/// let key = Key::from_bits(on_the_wire).unwrap();
/// assert_eq!(requests.remove(key), Some("first"));
/// requests.insert("second");
/// assert_eq!(requests.get(key), None);
/// ```
pub struct PtrMap<T> {
    entries: Pool<(NonZeroU32, T)>,
    /// The generation is counted for the whole map, so that it outlives the entries that the pool
    /// frees. A key can only recur after 2^32 - 1 insertions.
    generation: NonZeroU32,
}

/// Names one value of one [`PtrMap`]: a generation in the high half and an index in the low.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(NonZeroU64);

impl<T> PtrMap<T> {
    /// An empty map, whose generations start at a random number.
    pub fn new() -> Self {
        let generation = NonZeroU32::new(crate::random_u64() as u32).unwrap_or(NonZeroU32::MIN);
        Self { entries: Pool::new(), generation }
    }

    /// Stores `value` under a new key.
    #[inline]
    pub fn insert(&mut self, value: T) -> Key {
        let generation = self.generation;
        self.generation = generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        Key::new(generation, self.entries.insert((generation, value)))
    }

    /// Stores the value that `make` returns, built in place, unless the map would have to grow.
    #[inline(always)]
    pub fn try_insert_with(&mut self, make: impl FnOnce() -> T) -> Option<Key> {
        let (generation, next) = (self.generation, self.generation.checked_add(1)?);
        let index = self.entries.try_insert_with(
            #[inline(always)]
            || (generation, make()),
        )?;
        self.generation = next;
        Some(Key::new(generation, index))
    }

    /// The value of `key`.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        let (generation, value) = self.entries.get(key.index())?;
        (generation.get() == key.generation()).then_some(value)
    }

    /// The value of `key`.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let (generation, value) = self.entries.get_mut(key.index())?;
        (generation.get() == key.generation()).then_some(value)
    }

    /// Takes a value out, which makes its key stale.
    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        self.entries.remove(key.index()).map(|(_, value)| value)
    }

    /// Drops a value in its place, which makes its key stale.
    #[inline(always)]
    pub fn delete(&mut self, key: Key) {
        if self.contains(key) {
            self.entries.delete(key.index());
        }
    }

    /// Removes a value that is known to own nothing, without dropping it.
    #[inline(always)]
    pub fn forget(&mut self, key: Key) {
        if self.contains(key) {
            self.entries.forget(key.index());
        }
    }

    /// Whether `key` names a value.
    #[inline]
    pub fn contains(&self, key: Key) -> bool {
        self.get(key).is_some()
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is no value.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The values in order of [`Key::index`].
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.entries
            .iter()
            .map(|(index, (generation, value))| (Key::new(*generation, index), value))
    }
}

impl<T> Default for PtrMap<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Index<Key> for PtrMap<T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, key: Key) -> &T {
        self.get(key).expect("the key is stale")
    }
}

impl<T> IndexMut<Key> for PtrMap<T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("the key is stale")
    }
}

impl<T: fmt::Debug> fmt::Debug for PtrMap<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

impl Key {
    /// The key as a number. Its high half is never zero.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The key that [`Key::to_bits`] turned into `bits`, or `None` if no map could have made it.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        Some(Self::new(NonZeroU32::new((bits >> 32) as u32)?, bits as u32))
    }

    /// A small number that no other live key of the map has, for side tables. The index of a key
    /// from the wire is small only once the map has been found to contain it.
    #[inline]
    pub fn index(self) -> u32 {
        self.0.get() as u32
    }

    #[inline]
    fn new(generation: NonZeroU32, index: u32) -> Self {
        let bits = u64::from(generation.get()) << 32 | u64::from(index);
        Self(NonZeroU64::new(bits).expect("the generation is not zero"))
    }

    #[inline]
    fn generation(self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Key({}/{:08x})", self.index(), self.generation())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_optional_key_takes_eight_bytes() {
        assert_eq!(size_of::<Option<Key>>(), 8);
    }

    #[test]
    fn stale_keys_miss_after_the_pool_shrank() {
        let mut map = PtrMap::new();
        let old: Vec<_> = (0..10_000).map(|value| map.insert(value)).collect();
        old.iter().for_each(|&key| assert!(map.remove(key).is_some()));
        let new: Vec<_> = (0..10_000).map(|value| map.insert(value)).collect();
        for key in old {
            assert_eq!(map.get_mut(key), None);
            assert_eq!(map.remove(key), None);
        }
        assert!(map.iter().map(|(key, _)| key).eq(new));
    }

    #[test]
    fn a_key_with_any_bit_flipped_misses() {
        let mut map = PtrMap::new();
        let keys: Vec<_> = (0..100).map(|value| map.insert(value)).collect();
        for bit in 0..64 {
            let forged = Key::from_bits(keys[7].to_bits() ^ 1 << bit);
            assert!(!forged.is_some_and(|key| map.contains(key)), "bit {bit}");
        }
        assert_eq!(Key::from_bits(7), None);
    }

    #[test]
    fn maps_start_at_different_generations() {
        let [a, b, c] = [(); 3].map(|()| PtrMap::new().insert(()));
        assert!(a != b || b != c);
    }

    #[test]
    fn generations_wrap_past_zero() {
        let mut map = PtrMap { entries: Pool::new(), generation: NonZeroU32::MAX };
        let keys = [map.insert('a'), map.insert('b')];
        assert_eq!(keys.map(|key| map[Key::from_bits(key.to_bits()).unwrap()]), ['a', 'b']);
    }
}
