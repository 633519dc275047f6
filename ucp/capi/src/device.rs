//! The functions with which a host prepares communication from GPU kernels. None is supported.
//!
//! These functions are exported, though our header lacks them, because NIXL imports them. Without
//! them NIXL would not load, or would pass our handles to a copy of UCX.

use std::ffi::c_void;

use crate::api::*;
use crate::entry::{checked, unsupported};

fn refuse(name: &str) -> ucs_status_t {
    checked(name, || Err(unsupported("communication from GPU kernels")))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create(_: *const c_void, _: *mut c_void) -> ucs_status_t {
    refuse("ucp_device_local_mem_list_create")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create(_: *const c_void, _: *mut c_void) -> ucs_status_t {
    refuse("ucp_device_remote_mem_list_create")
}

/// No list can have been created, so the length is always zero.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length(_: *const c_void) -> u32 {
    0
}

/// No list can have been made, so there is nothing to free.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_: *mut c_void) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_init(
    _: ucp_worker_h,
    _: *const c_void,
    _: *mut c_void,
) -> ucs_status_t {
    refuse("ucp_device_counter_init")
}

/// The function has no status to return, so the refusal is only logged.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read(_: ucp_worker_h, _: *const c_void, _: *mut c_void) -> u64 {
    refuse("ucp_device_counter_read");
    0
}
