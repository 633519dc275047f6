//! Adapters for the legacy callbacks, which take no user data. The legacy function is passed as the
//! user data of a current callback, which calls it.

use std::ffi::c_void;
use std::mem::transmute;

use crate::api::*;
use crate::post::MAY_CALL_BACK_AT_ONCE;
use crate::request_param::no_options;

impl ucp_request_param {
    pub(super) unsafe fn on_sent(callback: ucp_send_callback_t) -> Self {
        unsafe extern "C" fn call(request: *mut c_void, status: ucs_status_t, legacy: *mut c_void) {
            if let Some(legacy) = transmute::<*mut c_void, ucp_send_callback_t>(legacy) {
                legacy(request, status);
            }
        }
        let legacy = transmute::<ucp_send_callback_t, *mut c_void>(callback);
        Self::calling(ucp_request_param_cb { send: Some(call) }, legacy)
    }

    pub(super) unsafe fn on_tag_received(callback: ucp_tag_recv_callback_t) -> Self {
        unsafe extern "C" fn call(
            request: *mut c_void,
            status: ucs_status_t,
            info: *const ucp_tag_recv_info_t,
            legacy: *mut c_void,
        ) {
            if let Some(legacy) = transmute::<*mut c_void, ucp_tag_recv_callback_t>(legacy) {
                legacy(request, status, &mut info.read());
            }
        }
        let legacy = transmute::<ucp_tag_recv_callback_t, *mut c_void>(callback);
        Self::calling(ucp_request_param_cb { recv: Some(call) }, legacy).with(MAY_CALL_BACK_AT_ONCE)
    }

    pub(super) unsafe fn on_stream_received(callback: ucp_stream_recv_callback_t) -> Self {
        unsafe extern "C" fn call(
            request: *mut c_void,
            status: ucs_status_t,
            length: usize,
            legacy: *mut c_void,
        ) {
            if let Some(legacy) = transmute::<*mut c_void, ucp_stream_recv_callback_t>(legacy) {
                legacy(request, status, length);
            }
        }
        let legacy = transmute::<ucp_stream_recv_callback_t, *mut c_void>(callback);
        Self::calling(ucp_request_param_cb { recv_stream: Some(call) }, legacy)
    }

    fn calling(cb: ucp_request_param_cb, user_data: *mut c_void) -> Self {
        Self { cb, user_data, ..no_options() }
            .with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)
    }
}
