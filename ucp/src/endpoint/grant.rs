//! Granting one peer access to part of a guarded region.
#![forbid(unsafe_code)]

use std::fmt;

use crate::engine::proto::rma::{self, GrantId};
use crate::memory::check_range;
use crate::mode::{Mode, Single};
use crate::worker::Shared;
use crate::{Access, Endpoint, Region, Result};

/// One peer's right to put into, or to get from, part of a [guarded](Region::guard) region. Once it is
/// dropped, that peer's accesses by message are refused there, even the rest of one that has begun.
#[must_use = "dropping it withdraws the right"]
pub struct Grant<M: Mode = Single> {
    shared: Shared<M>,
    id: GrantId,
}

impl<M: Mode> Endpoint<M> {
    /// Lets the peer put into `length` bytes of `region`, from `offset`. A peer's grants should not
    /// overlap, and two cannot start at the same byte.
    pub fn grant(&self, region: &Region, offset: usize, length: usize) -> Result<Grant<M>> {
        self.grant_access(region, offset, length, Access::WRITE)
    }

    /// Lets the peer get from `length` bytes of `region`, from `offset`, and not put there.
    pub fn grant_read(&self, region: &Region, offset: usize, length: usize) -> Result<Grant<M>> {
        self.grant_access(region, offset, length, Access::READ)
    }

    fn grant_access(
        &self,
        region: &Region,
        offset: usize,
        length: usize,
        access: Access,
    ) -> Result<Grant<M>> {
        check_range(offset as u64, length, region.len() as u64)?;
        let id = rma::grant(
            &mut *self.peek()?,
            self.connection(),
            region,
            offset..offset + length,
            access,
        )?;
        Ok(Grant { shared: self.shared.clone(), id })
    }
}

impl<M: Mode> Drop for Grant<M> {
    fn drop(&mut self) {
        self.shared
            .peek()
            .into_iter()
            .for_each(|mut engine| rma::withdraw_grant(&mut engine, self.id));
    }
}

impl<M: Mode> fmt::Debug for Grant<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grant({:#x} to endpoint {})", self.id.start, self.id.endpoint)
    }
}
