//! An owned part of a region.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::{Region, check_range};
use crate::Result;

/// A part of a [`Region`] that a request can own, such as one block of a pool. It keeps the region alive.
///
/// Like the region it is never lent as a slice, so parts may overlap.
#[derive(Clone, Debug)]
pub struct RegionSlice {
    region: Arc<Region>,
    range: Range<usize>,
}

impl Region {
    /// The `length` bytes from `offset`, as a buffer of their own.
    pub fn slice(self: &Arc<Self>, offset: usize, length: usize) -> Result<RegionSlice> {
        check_range(offset as u64, length, self.len() as u64)?;
        Ok(RegionSlice { region: Arc::clone(self), range: offset..offset + length })
    }
}

impl RegionSlice {
    /// The whole region.
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    /// Where the part starts in its region.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.region.as_ptr().wrapping_add(self.range.start)
    }

    /// Copies out the bytes from `offset` of the part.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        check_range(offset as u64, into.len(), self.len() as u64)?;
        self.region.read(self.range.start + offset, into)
    }

    /// Copies `bytes` in, from `offset` of the part.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        check_range(offset as u64, bytes.len(), self.len() as u64)?;
        self.region.write(self.range.start + offset, bytes)
    }
}
