//! A message that lies in several pieces of its slot.

use std::ops::Range;
use std::ptr;

/// The offsets of a message's pieces, which are in order and do not overlap.
#[derive(Clone, Debug)]
pub(crate) struct Segments(Box<[Range<usize>]>);

impl Segments {
    /// Lays out pieces of `lengths` that start `stride` apart, or with no gaps if that is 0.
    /// Returns `None` if they would overlap or overflow.
    pub(crate) fn new(lengths: &[usize], stride: usize) -> Option<Self> {
        let mut end = 0;
        let ranges = lengths.iter().enumerate().map(|(index, &length)| {
            let start = if stride == 0 { end } else { index.checked_mul(stride)? };
            end = start.checked_add(length).filter(|_| start >= end)?;
            Some(start..end)
        });
        ranges.collect::<Option<_>>().map(Self)
    }

    pub(crate) fn size(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// The bytes in the message and its gaps.
    pub(crate) fn span(&self) -> usize {
        self.0.last().map_or(0, |range| range.end)
    }

    pub(crate) fn last_byte(&self) -> usize {
        self.0.iter().rfind(|range| !range.is_empty()).map_or(0, |range| range.end - 1)
    }

    /// The pieces of the slot that starts at `slot`.
    #[inline]
    pub(crate) fn pieces(&self, slot: *mut u8) -> impl Iterator<Item = *mut [u8]> + Clone {
        let ranges = self.0.iter();
        ranges.map(move |it| ptr::slice_from_raw_parts_mut(slot.wrapping_add(it.start), it.len()))
    }

    /// Moves a message from the start of `slot` into its pieces, and clears the gaps.
    pub(crate) fn spread(&self, slot: &mut [u8]) {
        let (mut end, mut next) = (self.size(), self.span());
        for range in self.0.iter().rev() {
            slot.copy_within(end - range.len()..end, range.start);
            slot[range.end..next].fill(0);
            (end, next) = (end - range.len(), range.start);
        }
    }

    /// Moves a message from its pieces to the start of `slot`.
    pub(crate) fn compact(&self, slot: &mut [u8]) {
        let mut end = 0;
        for range in &self.0 {
            slot.copy_within(range.clone(), end);
            end += range.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_spread_and_compacted() {
        let segments = Segments::new(&[2, 0, 3, 1, 0], 3).unwrap();
        assert_eq!((segments.size(), segments.span(), segments.last_byte()), (6, 12, 9));
        let mut slot = *b"abcdef......";
        segments.spread(&mut slot);
        assert_eq!(&slot, b"ab\0\0\0\0cdef\0\0");
        segments.compact(&mut slot);
        assert_eq!(&slot[..6], b"abcdef");
    }

    #[test]
    fn pieces_neither_overlap_nor_overflow() {
        assert!(Segments::new(&[4, 1], 3).is_none());
        assert!(Segments::new(&[usize::MAX, 1], 0).is_none());
        assert!(Segments::new(&[1, 1, 1], usize::MAX / 2 + 1).is_none());
    }
}
