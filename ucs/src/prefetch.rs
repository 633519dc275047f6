//! Asking the processor for a cache line before it is needed. A fetch may be of any address.

use std::sync::atomic::{AtomicU64, Ordering};

/// Starts to fetch a copy of the line.
#[inline(always)]
pub fn to_read(line: *const u8) {
    // SAFETY: A prefetch changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Starts to take the line from every other processor.
#[inline(always)]
pub fn to_write(line: *const u8) {
    // SAFETY: As above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// The same by storing to a `word` what it holds. Later stores wait for that, but no processor can
/// pass over it, as an EPYC seems to over the prefetch of a line that it shares.
///
/// # Safety
/// The word must be aligned and writable, with no reference to it but an atomic one. Nobody else may
/// store to it meanwhile. One who reads it through another mapping sees no change.
#[inline(always)]
pub unsafe fn claim(word: *mut u64) {
    // SAFETY: The caller's promise.
    let word = unsafe { AtomicU64::from_ptr(word) };
    word.store(word.load(Ordering::Relaxed), Ordering::Relaxed);
}
