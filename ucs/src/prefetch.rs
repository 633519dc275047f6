//! Asking the processor for a cache line before it is needed. Any address may be prefetched.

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

/// Starts to acquire the line for writing, which removes it from other processors' caches.
#[inline(always)]
pub fn to_write(line: *const u8) {
    // SAFETY: A prefetch changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Acquires the line of `word` by storing the word's own value back. Later stores wait for that,
/// but no processor can ignore it, as an EPYC seems to ignore the prefetch of a shared line.
///
/// # Safety
/// The word must be aligned and writable, with no reference to it but an atomic one. Nobody else
/// may store to it meanwhile. A reader of another mapping sees no change.
#[inline(always)]
pub unsafe fn claim(word: *mut u64) {
    // SAFETY: The caller passes an aligned, writable word with only atomic references to it.
    let word = unsafe { AtomicU64::from_ptr(word) };
    word.store(word.load(Ordering::Relaxed), Ordering::Relaxed);
}
