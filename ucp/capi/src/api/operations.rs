//! The structures of operations and their data.

use std::ffi::{c_char, c_uint, c_void};

use super::*;

/// An operation's callback, by its kind.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_param_cb {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}

/// Where a receive that completes at once writes its result.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_param_recv_info {
    pub length: *mut usize,
    pub tag_info: *mut ucp_tag_recv_info_t,
}

/// The options of an operation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_request_param {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: *mut c_void,
    pub cb: ucp_request_param_cb,
    pub datatype: ucp_datatype_t,
    pub user_data: *mut c_void,
    pub reply_buffer: *mut c_void,
    pub memory_type: ucs_memory_type_t,
    pub recv_info: ucp_request_param_recv_info,
    pub memh: ucp_mem_h,
    pub remote_datatype: ucp_datatype_t,
    pub remote: *const c_void,
    pub remote_count: usize,
}
pub type ucp_request_param_t = ucp_request_param;

/// The attributes of a request.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_request_attr {
    pub field_mask: u64,
    pub debug_string: *mut c_char,
    pub debug_string_size: usize,
    pub status: ucs_status_t,
    pub mem_type: ucs_memory_type_t,
}
pub type ucp_request_attr_t = ucp_request_attr;

/// The tag and the length of a received message.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_tag_recv_info {
    pub sender_tag: ucp_tag_t,
    pub length: usize,
}
pub type ucp_tag_recv_info_t = ucp_tag_recv_info;

/// A handler for active messages.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_am_handler_param {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb: ucp_am_recv_callback_t,
    pub arg: *mut c_void,
}
pub type ucp_am_handler_param_t = ucp_am_handler_param;

/// The attributes of a received active message.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_am_recv_param {
    pub recv_attr: u64,
    pub reply_ep: ucp_ep_h,
}
pub type ucp_am_recv_param_t = ucp_am_recv_param;

/// An endpoint whose stream has data.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_stream_poll_ep {
    pub ep: ucp_ep_h,
    pub user_data: *mut c_void,
    pub flags: c_uint,
    pub reserved: [u8; 16],
}
pub type ucp_stream_poll_ep_t = ucp_stream_poll_ep;

/// One buffer of an I/O vector.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_dt_iov {
    pub buffer: *mut c_void,
    pub length: usize,
}
pub type ucp_dt_iov_t = ucp_dt_iov;

/// Local buffers, as parallel arrays. A put or a get with the datatype ucp_dt_make_sgl() takes this as
/// its buffer, and the number of elements as its count. Only buffers and lengths are required. With
/// counts, an element is that many blocks of its length, which start its stride apart.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_dt_local_sgl {
    pub field_mask: u64,
    pub buffers: *const *mut c_void,
    pub lengths: *const usize,
    pub memhs: *const ucp_mem_h,
    pub counts: *const usize,
    pub strides: *const usize,
}
pub type ucp_dt_local_sgl_t = ucp_dt_local_sgl;

/// Remote buffers, as parallel arrays. An operation takes this as param.remote, with remote_datatype
/// ucp_dt_make_sgl() and a remote_count equal to its count. An element's blocks lie end to end, and
/// the optional lengths give their total. After a failure, other blocks may have moved.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_dt_remote_sgl {
    pub field_mask: u64,
    pub remote_addrs: *const u64,
    pub lengths: *const usize,
    pub rkeys: *const ucp_rkey_h,
}
pub type ucp_dt_remote_sgl_t = ucp_dt_remote_sgl;

/// The query and the result of ucp_dt_query.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_datatype_attr {
    pub field_mask: u64,
    pub packed_size: usize,
    pub buffer: *const c_void,
    pub count: usize,
}
pub type ucp_datatype_attr_t = ucp_datatype_attr;

/// The callbacks of a generic datatype. start_pack and start_unpack return the state that the
/// others take.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_generic_dt_ops {
    pub start_pack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *const c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    pub start_unpack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *mut c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    pub packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    pub pack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            dest: *mut c_void,
            max_length: usize,
        ) -> usize,
    >,
    pub unpack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            src: *const c_void,
            length: usize,
        ) -> ucs_status_t,
    >,
    pub finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
}
pub type ucp_generic_dt_ops_t = ucp_generic_dt_ops;
