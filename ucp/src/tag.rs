//! Tag filters, and the result of a tagged receive.
#![forbid(unsafe_code)]

/// The tags that a receive accepts. A plain `u64` converts to the filter for just that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagFilter {
    tag: u64,
    mask: u64,
}

impl TagFilter {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// Only `tag`.
    pub const fn exact(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// The tags that agree with `tag` in the bits of `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask }
    }

    /// Whether it accepts `tag`.
    #[inline]
    pub const fn matches(self, tag: u64) -> bool {
        tag & self.mask == self.tag
    }

    #[inline]
    pub(crate) fn tag(self) -> u64 {
        self.tag
    }

    pub(crate) fn mask(self) -> u64 {
        self.mask
    }

    #[inline]
    pub(crate) fn as_exact(self) -> Option<u64> {
        (self.mask == u64::MAX).then_some(self.tag)
    }
}

impl From<u64> for TagFilter {
    fn from(tag: u64) -> Self {
        Self::exact(tag)
    }
}

/// What a tagged receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagInfo {
    /// The sender's tag.
    pub tag: u64,
    /// The number of bytes, which are at the start of the buffer.
    pub length: usize,
}
