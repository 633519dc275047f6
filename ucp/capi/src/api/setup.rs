//! The structures that set up, and describe, contexts, workers, endpoints and memory.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::*;

/// The parameters of a context.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_params {
    pub field_mask: u64,
    pub features: u64,
    pub request_size: usize,
    pub request_init: ucp_request_init_callback_t,
    pub request_cleanup: ucp_request_cleanup_callback_t,
    pub tag_sender_mask: u64,
    pub mt_workers_shared: c_int,
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
    pub name: *const c_char,
    pub node_local_id: usize,
}
pub type ucp_params_t = ucp_params;

/// The attributes of the library.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_lib_attr {
    pub field_mask: u64,
    pub max_thread_level: ucs_thread_mode_t,
}
pub type ucp_lib_attr_t = ucp_lib_attr;

/// The attributes of a context.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_context_attr {
    pub field_mask: u64,
    pub request_size: usize,
    pub thread_mode: ucs_thread_mode_t,
    pub memory_types: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub device_counter_size: usize,
}
pub type ucp_context_attr_t = ucp_context_attr;

/// A set of 1,024 processors.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucs_cpu_set {
    pub ucs_bits: [c_ulong; 16],
}
pub type ucs_cpu_set_t = ucs_cpu_set;

/// The parameters of a worker.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_worker_params {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub cpu_mask: ucs_cpu_set_t,
    pub events: c_uint,
    pub user_data: *mut c_void,
    pub event_fd: c_int,
    pub flags: u64,
    pub name: *const c_char,
    pub am_alignment: usize,
    pub client_id: u64,
}
pub type ucp_worker_params_t = ucp_worker_params;

/// The attributes of a worker.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_worker_attr {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub address_flags: u32,
    pub address: *mut ucp_address_t,
    pub address_length: usize,
    pub max_am_header: usize,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub max_debug_string: usize,
}
pub type ucp_worker_attr_t = ucp_worker_attr;

/// The attributes of a worker's address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_worker_address_attr {
    pub field_mask: u64,
    pub worker_uid: u64,
}
pub type ucp_worker_address_attr_t = ucp_worker_address_attr;

/// A socket address, with its length.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucs_sock_addr {
    pub addr: *const sockaddr,
    pub addrlen: socklen_t,
}
pub type ucs_sock_addr_t = ucs_sock_addr;

/// The handler that is given an endpoint for each client.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_accept_handler {
    pub cb: ucp_listener_accept_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_listener_accept_handler_t = ucp_listener_accept_handler;

/// The handler that accepts or rejects each connection request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_conn_handler {
    pub cb: ucp_listener_conn_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_listener_conn_handler_t = ucp_listener_conn_handler;

/// The parameters of a listener.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_params {
    pub field_mask: u64,
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_accept_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}
pub type ucp_listener_params_t = ucp_listener_params;

/// The attributes of a listener.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_attr {
    pub field_mask: u64,
    pub sockaddr: sockaddr_storage,
}
pub type ucp_listener_attr_t = ucp_listener_attr;

/// The attributes of a connection request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_conn_request_attr {
    pub field_mask: u64,
    pub client_address: sockaddr_storage,
    pub client_id: u64,
}
pub type ucp_conn_request_attr_t = ucp_conn_request_attr;

/// The handler that is called when an endpoint fails.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_err_handler {
    pub cb: ucp_err_handler_cb_t,
    pub arg: *mut c_void,
}
pub type ucp_err_handler_t = ucp_err_handler;

/// The parameters of an endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_ep_params {
    pub field_mask: u64,
    pub address: *const ucp_address_t,
    pub err_mode: ucp_err_handling_mode_t,
    pub err_handler: ucp_err_handler_t,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub sockaddr: ucs_sock_addr_t,
    pub conn_request: ucp_conn_request_h,
    pub name: *const c_char,
    pub local_sockaddr: ucs_sock_addr_t,
}
pub type ucp_ep_params_t = ucp_ep_params;

/// The transport and the device of a lane.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_transport_entry {
    pub transport_name: *const c_char,
    pub device_name: *const c_char,
}
pub type ucp_transport_entry_t = ucp_transport_entry;

/// The caller's array for an endpoint's lanes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_transports {
    pub entries: *mut ucp_transport_entry_t,
    pub num_entries: c_uint,
    pub entry_size: usize,
}
pub type ucp_transports_t = ucp_transports;

/// The attributes of an endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_ep_attr {
    pub field_mask: u64,
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    pub local_sockaddr: sockaddr_storage,
    pub remote_sockaddr: sockaddr_storage,
    pub transports: ucp_transports_t,
    pub user_data: *mut c_void,
}
pub type ucp_ep_attr_t = ucp_ep_attr;

/// The message to estimate.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_ep_evaluate_perf_param {
    pub field_mask: u64,
    pub message_size: usize,
}
pub type ucp_ep_evaluate_perf_param_t = ucp_ep_evaluate_perf_param;

/// The estimate, in seconds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_ep_evaluate_perf_attr {
    pub field_mask: u64,
    pub estimated_time: f64,
}
pub type ucp_ep_evaluate_perf_attr_t = ucp_ep_evaluate_perf_attr;

/// The memory to allocate or register.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_mem_map_params {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub flags: c_uint,
    pub prot: c_uint,
    pub memory_type: ucs_memory_type_t,
    pub exported_memh_buffer: *const c_void,
}
pub type ucp_mem_map_params_t = ucp_mem_map_params;

/// The attributes of mapped memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_mem_attr {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub mem_type: ucs_memory_type_t,
}
pub type ucp_mem_attr_t = ucp_mem_attr;

/// Advice on mapped memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_mem_advise_params {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub advice: ucp_mem_advice_t,
}
pub type ucp_mem_advise_params_t = ucp_mem_advise_params;

/// How to pack a key.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_memh_pack_params {
    pub field_mask: u64,
    pub flags: u64,
}
pub type ucp_memh_pack_params_t = ucp_memh_pack_params;

/// How to release a packed key.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_memh_buffer_release_params {
    pub field_mask: u64,
}
pub type ucp_memh_buffer_release_params_t = ucp_memh_buffer_release_params;

/// How to compare keys.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_rkey_compare_params {
    pub field_mask: u64,
}
pub type ucp_rkey_compare_params_t = ucp_rkey_compare_params;
