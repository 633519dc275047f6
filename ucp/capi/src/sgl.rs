//! Scatter-gather lists (SGLs): puts and gets whose blocks are given in parallel arrays.

use std::ffi::c_void;
use std::ptr;

use ucp::Result;

use crate::api::*;
use crate::convert::items;
use crate::entry::{invalid, null};
use crate::masked::{field, masked, required};
use crate::request_param::RequestParam;

/// The local bytes of a block, and its key and its offset in the key's region.
type Block<'a> = (*mut [u8], &'a ucp::RemoteKey, u64);

#[inline(always)]
pub(crate) fn is_sgl(param: RequestParam) -> bool {
    param.datatype().is_some_and(|datatype| datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_SGL)
}

/// Checks the `count` elements of the lists in `buffer` and `param`, and returns their blocks. An
/// element that repeats is strided on this side, and contiguous in the peer's memory.
pub(crate) unsafe fn blocks<'a>(
    buffer: *const c_void,
    count: usize,
    param: RequestParam,
) -> Result<impl Iterator<Item = Block<'a>> + Clone> {
    if param.remote_datatype() != Some(UCP_DATATYPE_SGL) || param.remote_count() != Some(count) {
        return Err(invalid(
            "an SGL needs remote_datatype to be an SGL, and remote_count to be count",
        ));
    }
    let local = masked(buffer.cast::<ucp_dt_local_sgl_t>(), "buffer")?;
    let remote =
        masked(param.remote().unwrap_or_default().cast::<ucp_dt_remote_sgl_t>(), "remote")?;
    let buffers =
        items(required!(local.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS)?, count, "buffers")?;
    let lengths =
        items(required!(local.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS)?, count, "lengths")?;
    let addresses = required!(remote.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS)?;
    let addresses = items(addresses, count, "remote_addrs")?;
    let keys = items(required!(remote.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS)?, count, "rkeys")?;
    let optional =
        |array: Option<*const usize>, name| array.map(|it| items(it, count, name)).transpose();
    let counts = optional(field!(local.counts, UCP_DT_LOCAL_SGL_FIELD_COUNTS), "counts")?;
    let strides = optional(field!(local.strides, UCP_DT_LOCAL_SGL_FIELD_STRIDES), "strides")?;
    let remote_lengths =
        optional(field!(remote.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS), "remote lengths")?;

    let repeats = move |index: usize| counts.map_or(1, |counts| counts[index]);
    let elements = (0..count).filter(move |&index| lengths[index] > 0);
    for index in 0..count {
        let total = lengths[index].checked_mul(repeats(index));
        if total.is_none_or(|total| remote_lengths.is_some_and(|remote| remote[index] != total)) {
            return Err(invalid(format!("the lengths of element {index} differ between the SGLs")));
        }
    }
    for index in elements.clone() {
        if keys[index].is_null() || buffers[index].is_null() {
            return Err(null(&format!("the buffer or the key of element {index}")));
        }
    }
    Ok(elements.flat_map(move |index| {
        let (key, length) = (&*keys[index], lengths[index]);
        let stride = strides.map_or(0, |strides| strides[index]);
        (0..repeats(index)).map(move |turn| {
            let start = buffers[index].cast::<u8>().wrapping_add(turn.wrapping_mul(stride));
            let offset = key.offset(addresses[index].wrapping_add((turn * length) as u64));
            (ptr::slice_from_raw_parts_mut(start, length), &key.0, offset)
        })
    }))
}
