//! Puts and gets of lists of blocks.

use std::ptr;

use super::Endpoint;
use crate::engine::operation::Data;
use crate::memory::check_range;
use crate::mode::Mode;
use crate::raw::{Options, Posted, gpu};
use crate::{Access, Datatype, DatatypeMut, RemoteKey, Request, Result};

/// One element of a list: some bytes of a local buffer, and their place in a peer's region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "sgl")]
pub struct Block {
    /// The offset in the local buffer.
    pub local: usize,
    /// The offset in the peer's region.
    pub remote: u64,
    /// The number of bytes.
    pub length: usize,
}

/// Lists of blocks, such as the pages of a key-value cache. A list takes far fewer system calls than
/// its blocks would one by one. Its bytes land in any order, and it cannot be cancelled. If a block
/// lies outside the buffer or the region, the list fails and moves nothing.
///
/// Once every block has taken effect, the peer's [handler](crate::Worker::on_notice) gets the
/// `notice`, if there is one, in order with this endpoint's messages. It gets none if the list has
/// failed, or if the next [flush](Self::flush) will report that the peer has refused an access.
impl<M: Mode> Endpoint<M> {
    /// Writes `blocks` of `buffer` into the peer's region. It completes when the buffer is free.
    /// The buffer must be in one piece, on the host or on a GPU.
    pub fn put_list<B: Datatype>(
        &self,
        buffer: B,
        key: &RemoteKey,
        blocks: &[Block],
        notice: Option<u32>,
    ) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        Request::post(&self.shared, buffer, drop, |buffer| unsafe {
            self.post_list(&buffer.source().0, key, blocks, (Access::WRITE, notice))
        })
    }

    /// Fills `blocks` of `buffer` from the peer's region.
    pub fn get_list<B: DatatypeMut>(
        &self,
        buffer: B,
        key: &RemoteKey,
        blocks: &[Block],
        notice: Option<u32>,
    ) -> Request<B, (), M> {
        // SAFETY: The request keeps the buffer until the operation ends.
        Request::post(&self.shared, buffer, drop, |buffer| unsafe {
            self.post_list(&buffer.sink().0, key, blocks, (Access::READ, notice))
        })
    }

    /// # Safety
    /// The buffer must stay valid until the list ends.
    unsafe fn post_list(
        &self,
        data: &Data,
        key: &RemoteKey,
        blocks: &[Block],
        manner: (Access, Option<u32>),
    ) -> Result<Posted> {
        let buffer = data.spans().contiguous();
        let buffer = buffer.ok_or_else(|| {
            ucs::error!(InvalidParam, "the buffer of a list must be in one piece")
        })?;
        for block in blocks {
            check_range(block.local as u64, block.length, buffer.length as u64)?;
        }
        let blocks = blocks.iter().map(|&Block { local, remote, length }| {
            (ptr::slice_from_raw_parts_mut(buffer.pointer.wrapping_add(local), length), key, remote)
        });
        // SAFETY: The blocks lie in the buffer, which the caller keeps valid.
        unsafe { gpu::transfer_list(self, blocks, data.place(), manner, Options::new()) }
    }
}
