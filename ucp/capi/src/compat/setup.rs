//! The legacy calls for addresses, keys and endpoints.

use std::ffi::{c_uint, c_void};
use std::ptr;

use super::{block, detach};
use crate::api::*;
use crate::convert::duplicate;
use crate::endpoint::{Endpoint, ucp_ep_close_nbx};
use crate::entry::{Bits, borrow_mut, checked, entry, invalid, unsupported};
use crate::masked::masked;
use crate::memory::ucp_memh_pack;
use crate::request_param::no_options;
use crate::worker::Worker;

/// Gives a worker's address, as ucp_worker_query does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    checked("ucp_worker_get_address", || {
        let (worker, address) = (Worker::enter(worker)?, borrow_mut(address_p, "address_p")?);
        let bytes = worker.inner.address().as_bytes();
        *borrow_mut(address_length_p, "address_length_p")? = bytes.len();
        *address = duplicate(bytes)?.cast();
        Ok(())
    })
}

/// The older form of ucp_memh_pack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_pack(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    ucp_memh_pack(memh, &ucp_memh_pack_params { field_mask: 0, flags: 0 }, rkey_buffer_p, size_p)
}

/// The older form of ucp_memh_buffer_release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    libc::free(rkey_buffer);
}

/// Changes an endpoint's error handler or user data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    entry("ucp_ep_modify_nb", || {
        let ((endpoint, _worker), params) = (Endpoint::enter(ep)?, masked(params, "params")?);
        let fixed = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_SOCK_ADDR
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        if params.mask().has(fixed) {
            return Err(unsupported("changing an endpoint's peer or error mode"));
        }
        endpoint.configure(params);
        Ok(ptr::null_mut())
    })
}

/// The older form of ucp_ep_close_nbx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    entry("ucp_ep_close_nb", || match mode {
        UCP_EP_CLOSE_MODE_FORCE => {
            Ok(ucp_ep_close_nbx(ep, &no_options().flagged(UCP_EP_CLOSE_FLAG_FORCE)))
        }
        UCP_EP_CLOSE_MODE_FLUSH => Ok(ucp_ep_close_nbx(ep, &no_options())),
        _ => Err(invalid(format!("mode is {mode}"))),
    })
}

/// Closes an endpoint, as ucp_ep_close_nb does with UCP_EP_CLOSE_MODE_FLUSH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    ucp_ep_close_nbx(ep, &no_options())
}

/// Closes an endpoint, and progresses until the close has completed. Called from a callback, it
/// does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    if Endpoint::enter(ep).is_ok_and(|(_, worker)| worker.is_progressing.get()) {
        detach(ucp_ep_close_nbx(ep, &no_options()));
    } else {
        block("ucp_ep_destroy", Endpoint::worker_of(ep), |param| ucp_ep_close_nbx(ep, &param));
    }
}
