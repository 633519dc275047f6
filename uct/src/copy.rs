//! Copying bytes, for the sizes and the places at which `memmove` is slow.

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

/// [`ptr::copy`], without the call to `memmove` for the sizes of the smallest messages.
///
/// # Safety
/// `from` must be readable and `to` writable for `length` bytes.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: Both ranges are valid for `length`, which is in the range that each type covers.
    unsafe {
        // A `match` would keep the arms that a caller's own check has ruled out.
        if (8..=16).contains(&length) {
            copy_ends::<u64>(from, to, length);
        } else if length > 48 {
            ptr::copy(from, to, length);
        } else if length > 32 {
            copy_ends::<[u128; 2]>(from, to, length);
        } else if length > 16 {
            copy_ends::<u128>(from, to, length);
        } else if length >= 4 {
            copy_ends::<u32>(from, to, length);
        } else if length >= 2 {
            copy_ends::<u16>(from, to, length);
        } else if length == 1 {
            to.write(from.read());
        }
    }
}

/// [`copy`] for a reader that polls the end of the destination. The last aligned word of 8, 4 or 2
/// bytes, or else the last byte, lands after the rest, with one store.
///
/// # Safety
/// `from` must be readable and `to` writable for `length` bytes.
#[inline(always)]
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: Both ranges are valid for `length`, and the alignment is checked.
    unsafe {
        if length == 8 && to.addr().is_multiple_of(8) {
            AtomicU64::from_ptr(to.cast())
                .store(from.cast::<u64>().read_unaligned(), Ordering::Release);
        } else if length > 0 {
            copy_with_last_word(from, to, length);
        }
    }
}

/// # Safety
/// `from` must be readable and `to` writable for `length` bytes, which is at least one.
#[inline(never)]
unsafe fn copy_with_last_word(from: *const u8, to: *mut u8, length: usize) {
    macro_rules! end_with {
        ($atomic:ty, $word:ty) => {{
            let last = length - size_of::<$word>();
            // SAFETY: Both ranges are valid. The word is aligned, and no longer than the copy.
            unsafe {
                let word = from.add(last).cast::<$word>().read_unaligned();
                copy(from, to, last);
                <$atomic>::from_ptr(to.add(last).cast()).store(word, Ordering::Release);
            }
        }};
    }
    match (to.addr() + length).trailing_zeros().min(length.ilog2()) {
        0 => end_with!(AtomicU8, u8),
        1 => end_with!(AtomicU16, u16),
        2 => end_with!(AtomicU32, u32),
        _ => end_with!(AtomicU64, u64),
    }
}

/// # Safety
/// Both ranges must be valid for `length` bytes, which is one to two times the size of a `T`.
#[inline(always)]
unsafe fn copy_ends<T>(from: *const u8, to: *mut u8, length: usize) {
    let last = length - size_of::<T>();
    // SAFETY: The caller keeps both ranges valid for `length` bytes.
    unsafe {
        let ends = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
        to.cast::<T>().write_unaligned(ends.0);
        to.add(last).cast::<T>().write_unaligned(ends.1);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_any_size_moves_just_its_bytes() {
        let source: Vec<u8> = (1..=251).cycle().take(5000).collect();
        for length in 0..source.len() {
            let mut room = [0; 5002];
            // SAFETY: Both have that many bytes.
            unsafe { super::copy(source.as_ptr(), room[1..].as_mut_ptr(), length) };
            assert_eq!(room[..], [&[0], &source[..length], &[0; 5001][length..]].concat());
        }
    }
}
