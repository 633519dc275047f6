//! Puts and gets of lists of blocks.

use std::ptr;

use super::Endpoint;
use crate::memory::check_range;
use crate::mode::Mode;
use crate::raw::{self, Options};
use crate::{Buffer, BufferMut, RemoteKey, Request, Result};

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
    pub fn put_list<B: Buffer>(
        &self,
        buffer: B,
        key: &RemoteKey,
        blocks: &[Block],
        notice: Option<u32>,
    ) -> Request<B, (), M> {
        Request::post(&self.shared, buffer, drop, |buffer| {
            let blocks = locate(buffer.bytes().cast_mut(), key, blocks)?;
            let blocks = blocks.map(|(span, key, offset)| (span.cast_const(), key, offset));
            // SAFETY: The request keeps the buffer until the operation ends.
            unsafe { raw::put_list(self, blocks, notice, Options::new()) }
        })
    }

    /// Fills `blocks` of `buffer` from the peer's region.
    pub fn get_list<B: BufferMut>(
        &self,
        buffer: B,
        key: &RemoteKey,
        blocks: &[Block],
        notice: Option<u32>,
    ) -> Request<B, (), M> {
        Request::post(&self.shared, buffer, drop, |buffer| {
            // SAFETY: The request keeps the buffer until the operation ends.
            unsafe {
                raw::get_list(
                    self,
                    locate(buffer.bytes_mut(), key, blocks)?,
                    notice,
                    Options::new(),
                )
            }
        })
    }
}

fn locate<'a>(
    buffer: *mut [u8],
    key: &'a RemoteKey,
    blocks: &[Block],
) -> Result<impl Iterator<Item = (*mut [u8], &'a RemoteKey, u64)> + Clone> {
    for block in blocks {
        check_range(block.local as u64, block.length, buffer.len() as u64)?;
    }
    Ok(blocks.iter().map(move |&Block { local, remote, length }| {
        (
            ptr::slice_from_raw_parts_mut(buffer.cast::<u8>().wrapping_add(local), length),
            key,
            remote,
        )
    }))
}
