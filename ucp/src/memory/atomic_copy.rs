//! Copying from and to memory that other threads may be using, with no data race.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// Evaluates `$access` with `$atomic` and `$word` as the types of a word of `$width` bytes.
macro_rules! with_width {
    ($width:expr, |$atomic:ident, $word:ident| $access:expr) => {
        match $width {
            8 => with_width!($atomic = AtomicU64, $word = u64, $access),
            4 => with_width!($atomic = AtomicU32, $word = u32, $access),
            2 => with_width!($atomic = AtomicU16, $word = u16, $access),
            _ => with_width!($atomic = AtomicU8, $word = u8, $access),
        }
    };
    ($atomic:ident = $atomic_type:ty, $word:ident = $word_type:ty, $access:expr) => {{
        type $atomic = $atomic_type;
        type $word = $word_type;
        $access
    }};
}

/// Calls `copy` with the offset and the width of each word of a range, in order. Each word is the
/// widest that is aligned and fits.
#[inline(always)]
fn for_each_word(start: *mut u8, length: usize, mut copy: impl FnMut(usize, usize)) {
    let mut offset = 0;
    while offset < length {
        let alignment = (start.addr() + offset).trailing_zeros();
        let width = 1 << alignment.min((length - offset).ilog2()).min(3);
        copy(offset, width);
        offset += width;
        // The bulk of a long range takes this loop, in which the width is a constant.
        while width == 8 && length - offset >= 8 {
            copy(offset, 8);
            offset += 8;
        }
    }
}

/// # Safety
/// `from` must be readable for the length of `into`.
pub(super) unsafe fn load(from: *mut u8, into: &mut [u8]) {
    let to = into.as_mut_ptr();
    for_each_word(from, into.len(), |offset, width| {
        // SAFETY: The word is aligned in `from`, and inside both ranges.
        unsafe {
            with_width!(width, |Atomic, Word| {
                let word = (*from.add(offset).cast::<Atomic>()).load(Relaxed);
                to.add(offset).cast::<Word>().write_unaligned(word);
            });
        }
    });
}

/// Stores the words in order, so a reader that sees the last one sees them all.
///
/// # Safety
/// `to` must be writable for the length of `bytes`.
pub(super) unsafe fn store(bytes: &[u8], to: *mut u8) {
    for_each_word(to, bytes.len(), |offset, width| {
        // SAFETY: The word is aligned in `to`, and inside both ranges.
        unsafe {
            with_width!(width, |Atomic, Word| {
                let word = bytes.as_ptr().add(offset).cast::<Word>().read_unaligned();
                Atomic::from_ptr(to.add(offset).cast()).store(word, Release);
            });
        }
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_at_any_alignment_moves_just_its_bytes() {
        let source: Vec<u8> = (1..=40).collect();
        for (start, length) in (0..8).flat_map(|start| (0..=40).map(move |it| (start, it))) {
            let (mut memory, mut back) = ([0u8; 48], vec![0; length]);
            // SAFETY: The range is inside `memory`.
            unsafe {
                super::store(&source[..length], memory.as_mut_ptr().add(start));
                super::load(memory.as_mut_ptr().add(start), &mut back);
            }
            let expected = [&[0; 48][..start], &source[..length], &[0; 48][start + length..]];
            assert_eq!((&memory[..], &back[..]), (&expected.concat()[..], &source[..length]));
        }
    }
}
