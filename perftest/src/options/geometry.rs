//! How a buffer is divided into slots for messages.

const CACHE_LINE: usize = 64;

/// With `-V`, a buffer has slots beyond the window up to these limits, so that rounds are long.
const SPARE_BYTES: usize = 8 << 20;
const SPARE_SLOTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub size: usize,
    pub stride: usize,
    /// The number of slots, which is a power of two.
    pub slots: usize,
}

impl Geometry {
    /// Makes one slot, or one for each operation in `window`, for messages of `size` bytes that may
    /// be spread over `span`. Returns `None` if the length would overflow.
    pub(crate) fn new(size: usize, span: usize, window: Option<u64>) -> Option<Self> {
        let stride = span.max(size).max(1).checked_next_multiple_of(CACHE_LINE)?;
        let spare = 1 << (SPARE_BYTES / stride).clamp(1, SPARE_SLOTS).ilog2();
        let slots = match window {
            Some(window) => usize::try_from(window).ok()?.checked_next_power_of_two()?.max(spare),
            None => 1,
        };
        stride.checked_mul(slots).map(|_| Self { size, stride, slots })
    }

    pub(crate) fn length(self) -> usize {
        self.stride * self.slots
    }
}

#[test]
fn every_operation_in_a_window_has_a_slot() {
    let slots = |size, window| Geometry::new(size, size, window).map(|it| it.slots);
    assert_eq!(slots(8, None), Some(1));
    assert_eq!(slots(8, Some(1)), Some(SPARE_SLOTS));
    assert_eq!(slots(1 << 30, Some(33)), Some(64));
    assert_eq!(slots(1 << 62, Some(32)), None);
}
