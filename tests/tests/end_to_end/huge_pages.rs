//! Memory that is in many large transfers moves to huge pages, where the host gives those on request.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use ucp::Access;
use ucx_tests::*;

const HUGE_PAGE: usize = 2 << 20;
const SIZE: usize = 3 * HUGE_PAGE;

/// Whether the huge page's range in the middle of the buffer at `start` is one, by its flags in `/proc`.
/// Only root may read those.
fn is_huge(start: *const u8) -> Option<bool> {
    const KPF_THP: u64 = 1 << 22;
    let entry = |path, index: u64| {
        let mut word = [0; 8];
        File::open(path).and_then(|it| it.read_exact_at(&mut word, 8 * index)).ok()?;
        Some(u64::from_ne_bytes(word))
    };
    let page = entry("/proc/self/pagemap", (start.addr() + SIZE / 2) as u64 / 4096)?;
    Some(entry("/proc/kpageflags", page & ((1 << 55) - 1))? & KPF_THP != 0)
}

/// Whether this host collapses a range when it is asked to, and not otherwise.
fn collapses_on_request() -> bool {
    const MADV_COLLAPSE: i32 = 25;
    let mode = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let mut probe = pattern(0, SIZE);
    let middle = probe.as_mut_ptr().map_addr(|it| (it + SIZE / 2) & !(HUGE_PAGE - 1));
    // SAFETY: The advice changes no contents.
    mode.is_ok_and(|it| it.contains("[madvise]"))
        && unsafe { libc::madvise(middle.cast(), HUGE_PAGE, MADV_COLLAPSE) } == 0
        && is_huge(probe.as_ptr()) == Some(true)
}

/// Where the host cannot show huge pages, this checks only the data.
#[test]
fn a_sent_buffer_and_a_target_region_are_collapsed_with_their_data_unless_that_is_turned_off() {
    let can_tell = collapses_on_request();
    for setting in ["n", "y"] {
        let pair = Pair::with(Setup::shm_and_cma(), &[("COLLAPSE_PAGES", setting)]);
        // Buffers of this size come straight from the kernel.
        let [mut sent, exposed] = [1, 2].map(|seed| {
            let mut bytes = Vec::with_capacity(64 << 20);
            bytes.extend(pattern(seed, SIZE));
            bytes
        });
        let starts = [sent.as_ptr(), exposed.as_ptr()];
        let region = pair.context.register(exposed.into(), Access::all()).unwrap();
        let key = pair.endpoint.unpack_key(region.packed_key()).unwrap();
        let mut rounds = 0;
        pair.until(|| {
            let receive = pair.b().tag_receive(vec![0; SIZE], 1);
            sent =
                pair.finish(pair.endpoint.tag_send(std::mem::take(&mut sent), 1)).unwrap().buffer;
            assert_pattern(&pair.finish(receive).unwrap().buffer, 1);
            assert_pattern(
                &pair.finish(pair.endpoint.get(vec![0; SIZE], &key, 0)).unwrap().buffer,
                2,
            );
            rounds += 1;
            rounds > 8 && (!can_tell || starts.map(is_huge) == [Some(setting == "y"); 2])
        });
    }
}
