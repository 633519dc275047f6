//! Moving the program's most used buffers to transparent huge pages.
//!
//! `process_vm_readv` and `process_vm_writev` pin the other process's memory page by page, and are twice
//! as fast on huge pages. Where the system gives those only on request, a range that has been in many
//! transfers is collapsed into one. Its contents and its address stay the same.

use std::collections::HashMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, ptr};

use crate::pages::HUGE_PAGE;

const PAGE: usize = 4096;

/// A range is collapsed once it has been in transfers of this many bytes, and huge pages would have saved
/// those as much time as recent collapses took. A program that then stops has lost at most that again.
const FIRST_TRY: usize = 4 * HUGE_PAGE;
const BYTES_TO_SAVE_A_SECOND: f64 = 20e9;

/// A collapse that takes longer than this has probably been preempted, and counts as this.
const MAX_COST: Duration = Duration::from_millis(5);

/// The counts start again once this many ranges have one.
const MAX_RANGES: usize = 1 << 16;

/// The most ranges that one transfer waits for. Later transfers take the rest of a large buffer.
const MAX_TRIES: usize = 8;

/// After a failure, which may have compacted memory in vain, nothing is tried for this many times as long.
const PAUSE: u32 = 32;

/// Counts the bytes that are transferred to or from each aligned range of a huge page's size.
#[derive(Debug, Default)]
pub struct HugePages {
    ranges: HashMap<usize, Usage>,
    /// A running mean of the time that a collapse takes. That is ten times longer in some guests.
    cost: Duration,
    paused_until: Option<Instant>,
}

#[derive(Debug)]
struct Usage {
    bytes: usize,
    /// The count at which to try. It grows after each try, since the range may have been mapped anew.
    next_try: usize,
}

impl HugePages {
    /// Returns `None` unless the system gives huge pages on request, and only then.
    pub fn new() -> Option<Self> {
        static IS_ON_REQUEST: LazyLock<bool> = LazyLock::new(|| {
            let mode = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
            rustix::param::page_size() == PAGE && mode.is_ok_and(|it| it.contains("[madvise]"))
        });
        IS_ON_REQUEST.then(Self::default)
    }

    /// Records a transfer of `length` bytes at `address`, and collapses the ranges that are due.
    pub fn record(&mut self, address: usize, length: usize) {
        self.record_with(address, length, |start| {
            let now = Instant::now();
            (collapse(start), now.elapsed())
        });
    }

    fn record_with(
        &mut self,
        address: usize,
        length: usize,
        mut collapse: impl FnMut(usize) -> (bool, Duration),
    ) {
        if self.ranges.len() >= MAX_RANGES {
            self.ranges.clear();
        }
        let (end, mut tries) = (address.saturating_add(length), 0);
        for start in (address & !(HUGE_PAGE - 1)..end).step_by(HUGE_PAGE).take(MAX_RANGES) {
            let usage = self.ranges.entry(start).or_insert(Usage { bytes: 0, next_try: FIRST_TRY });
            usage.bytes += end.min(start.saturating_add(HUGE_PAGE)) - address.max(start);
            let repaid_at = (self.cost.as_secs_f64() * BYTES_TO_SAVE_A_SECOND) as usize;
            if usage.bytes < usage.next_try.max(repaid_at) || tries == MAX_TRIES {
                continue;
            }
            let now = Instant::now();
            if self.paused_until.is_some_and(|until| now < until) {
                continue;
            }
            tries += 1;
            let (has_collapsed, time) = collapse(start);
            if has_collapsed {
                self.cost = (self.cost + time.min(MAX_COST)) / 2;
                usage.next_try = usage.bytes.saturating_mul(64);
            } else {
                usage.next_try = usage.bytes.saturating_mul(2);
                self.paused_until = Some(now + PAUSE * time);
            }
        }
    }
}

/// Collapses the range at `start`, unless it has untouched pages or is spread over NUMA nodes by a policy.
/// The huge page goes to the node that has most of the range.
#[cold]
fn collapse(start: usize) -> bool {
    const MADV_COLLAPSE: c_int = 25;
    let start = ptr::without_provenance_mut(start);
    // SAFETY: The advice changes no contents.
    is_resident(start)
        && !is_interleaved(start)
        && unsafe { libc::madvise(start, HUGE_PAGE, MADV_COLLAPSE) } == 0
}

/// Whether every page of the range at `start` is mapped and in memory.
fn is_resident(start: *mut c_void) -> bool {
    let mut pages = [0; HUGE_PAGE / PAGE];
    // SAFETY: The call writes a byte for each page.
    let is_mapped = unsafe { libc::mincore(start, HUGE_PAGE, pages.as_mut_ptr()) } == 0;
    is_mapped && pages.iter().all(|page| page & 1 == 1)
}

/// Whether the policy of this thread, or that of the mapping at `address`, spreads pages over nodes.
fn is_interleaved(address: *mut c_void) -> bool {
    const MPOL_F_ADDR: c_ulong = 2;
    const MPOL_WEIGHTED_INTERLEAVE: c_int = 6;
    [(ptr::null_mut(), 0), (address, MPOL_F_ADDR)].into_iter().any(|(address, flags)| {
        let (mut mode, nodes): (c_int, *mut c_ulong) = (0, ptr::null_mut());
        // SAFETY: With no mask of nodes, the call writes only the mode.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, nodes, 0usize, address, flags)
        };
        matches!(mode & 0xff, libc::MPOL_INTERLEAVE | MPOL_WEIGHTED_INTERLEAVE)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pages;

    #[test]
    fn only_ranges_in_many_transfers_are_tried_and_seldom_again() {
        let (mut pages, mut tried) = (HugePages::default(), Vec::new());
        for transfer in 1..=200 {
            pages.record_with(HUGE_PAGE - 8, HUGE_PAGE + HUGE_PAGE / 2 + 8, |start| {
                tried.push((transfer, start / HUGE_PAGE));
                (true, Duration::ZERO)
            });
        }
        assert_eq!(tried, [(4, 1), (8, 2)]);
    }

    #[test]
    fn a_large_buffer_is_collapsed_a_few_ranges_at_a_time() {
        let mut pages = HugePages::default();
        let tries = [0; 7].map(|mut count| {
            pages.record_with(0, 20 * HUGE_PAGE, |_| {
                count += 1;
                (true, Duration::ZERO)
            });
            count
        });
        assert_eq!(tries, [0, 0, 0, 8, 8, 4, 0]);
    }

    #[test]
    fn slow_collapses_are_left_for_ranges_whose_transfers_have_taken_as_long() {
        let (mut pages, mut tried) = (HugePages::default(), Vec::new());
        for transfer in 1..=50 {
            pages.record_with(0, 3 * HUGE_PAGE, |_| {
                tried.push(transfer);
                (true, Duration::from_millis(4))
            });
        }
        assert_eq!(tried, [4, 20, 29]);
    }

    #[test]
    fn a_range_with_an_untouched_page_is_not_resident() {
        let pages = Pages::new(HUGE_PAGE, None).unwrap();
        let start = pages.start();
        // SAFETY: The advice changes no contents, and the writes are inside the pages.
        unsafe {
            libc::madvise(start.cast(), HUGE_PAGE, libc::MADV_NOHUGEPAGE);
            start.write_bytes(1, HUGE_PAGE - PAGE);
            assert!(!is_resident(start.cast()));
            start.add(HUGE_PAGE - 1).write_volatile(1);
        }
        assert!(is_resident(start.cast()) && !is_resident(ptr::null_mut()));
    }
}
