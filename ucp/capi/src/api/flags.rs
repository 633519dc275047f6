//! Flags, and the values of enumerations.
//!
//! A C program may pass any number, so each enumeration is an integer type with constants.

use std::ffi::c_uint;

pub const UCP_API_MAJOR: c_uint = 1;
pub const UCP_API_MINOR: c_uint = 22;
pub const UCP_ENTITY_NAME_MAX: usize = 32;

// The features of a context.
pub const UCP_FEATURE_TAG: u64 = 1 << 0;
pub const UCP_FEATURE_RMA: u64 = 1 << 1;
pub const UCP_FEATURE_AMO32: u64 = 1 << 2;
pub const UCP_FEATURE_AMO64: u64 = 1 << 3;
pub const UCP_FEATURE_WAKEUP: u64 = 1 << 4;
pub const UCP_FEATURE_STREAM: u64 = 1 << 5;
pub const UCP_FEATURE_AM: u64 = 1 << 6;
pub const UCP_FEATURE_EXPORTED_MEMH: u64 = 1 << 7;
pub const UCP_FEATURE_DEVICE: u64 = 1 << 8;

/// How threads may share a worker.
pub type ucs_thread_mode_t = c_uint;
pub const UCS_THREAD_MODE_SINGLE: ucs_thread_mode_t = 0;
pub const UCS_THREAD_MODE_SERIALIZED: ucs_thread_mode_t = 1;
pub const UCS_THREAD_MODE_MULTI: ucs_thread_mode_t = 2;
pub const UCS_THREAD_MODE_LAST: ucs_thread_mode_t = 3;

/// Where memory is. Only the host's is supported.
pub type ucs_memory_type_t = c_uint;
pub const UCS_MEMORY_TYPE_HOST: ucs_memory_type_t = 0;
pub const UCS_MEMORY_TYPE_CUDA: ucs_memory_type_t = 1;
pub const UCS_MEMORY_TYPE_CUDA_MANAGED: ucs_memory_type_t = 2;
pub const UCS_MEMORY_TYPE_ROCM: ucs_memory_type_t = 3;
pub const UCS_MEMORY_TYPE_ROCM_MANAGED: ucs_memory_type_t = 4;
pub const UCS_MEMORY_TYPE_RDMA: ucs_memory_type_t = 5;
pub const UCS_MEMORY_TYPE_ZE_HOST: ucs_memory_type_t = 6;
pub const UCS_MEMORY_TYPE_ZE_DEVICE: ucs_memory_type_t = 7;
pub const UCS_MEMORY_TYPE_ZE_MANAGED: ucs_memory_type_t = 8;
pub const UCS_MEMORY_TYPE_GAUDI: ucs_memory_type_t = 9;
pub const UCS_MEMORY_TYPE_LAST: ucs_memory_type_t = 10;
pub const UCS_MEMORY_TYPE_UNKNOWN: ucs_memory_type_t = 10;

/// What to print of the settings.
pub type ucs_config_print_flags_t = c_uint;
pub const UCS_CONFIG_PRINT_CONFIG: ucs_config_print_flags_t = 1 << 0;
pub const UCS_CONFIG_PRINT_HEADER: ucs_config_print_flags_t = 1 << 1;
pub const UCS_CONFIG_PRINT_DOC: ucs_config_print_flags_t = 1 << 2;
pub const UCS_CONFIG_PRINT_HIDDEN: ucs_config_print_flags_t = 1 << 3;
pub const UCS_CONFIG_PRINT_COMMENT_DEFAULT: ucs_config_print_flags_t = 1 << 4;

// Workers.
pub const UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK: u64 = 1 << 0;
pub const UCP_WORKER_ADDRESS_FLAG_NET_ONLY: u32 = 1 << 0;

/// The events that wake a worker.
pub type ucp_wakeup_event_t = c_uint;
pub const UCP_WAKEUP_RMA: ucp_wakeup_event_t = 1 << 0;
pub const UCP_WAKEUP_AMO: ucp_wakeup_event_t = 1 << 1;
pub const UCP_WAKEUP_TAG_SEND: ucp_wakeup_event_t = 1 << 2;
pub const UCP_WAKEUP_TAG_RECV: ucp_wakeup_event_t = 1 << 3;
pub const UCP_WAKEUP_TX: ucp_wakeup_event_t = 1 << 10;
pub const UCP_WAKEUP_RX: ucp_wakeup_event_t = 1 << 11;
pub const UCP_WAKEUP_EDGE: ucp_wakeup_event_t = 1 << 16;

/// What an endpoint promises when its peer fails.
pub type ucp_err_handling_mode_t = c_uint;
pub const UCP_ERR_HANDLING_MODE_NONE: ucp_err_handling_mode_t = 0;
pub const UCP_ERR_HANDLING_MODE_PEER: ucp_err_handling_mode_t = 1;
pub const UCP_ERR_HANDLING_MODE_FAILOVER: ucp_err_handling_mode_t = 2;

// Making and closing endpoints.
pub const UCP_EP_PARAMS_FLAGS_CLIENT_SERVER: c_uint = 1 << 0;
pub const UCP_EP_PARAMS_FLAGS_NO_LOOPBACK: c_uint = 1 << 1;
pub const UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID: c_uint = 1 << 2;
pub const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1 << 0;
pub const UCP_EP_CLOSE_MODE_FORCE: c_uint = 0;
pub const UCP_EP_CLOSE_MODE_FLUSH: c_uint = 1;

// Mapping memory.
pub const UCP_MEM_MAP_NONBLOCK: c_uint = 1 << 0;
pub const UCP_MEM_MAP_ALLOCATE: c_uint = 1 << 1;
pub const UCP_MEM_MAP_FIXED: c_uint = 1 << 2;
pub const UCP_MEM_MAP_SYMMETRIC_RKEY: c_uint = 1 << 3;
pub const UCP_MEM_MAP_LOCK: c_uint = 1 << 4;
pub const UCP_MEM_MAP_PROT_LOCAL_READ: c_uint = 1 << 0;
pub const UCP_MEM_MAP_PROT_LOCAL_WRITE: c_uint = 1 << 1;
pub const UCP_MEM_MAP_PROT_REMOTE_READ: c_uint = 1 << 8;
pub const UCP_MEM_MAP_PROT_REMOTE_WRITE: c_uint = 1 << 9;
pub const UCP_MEMH_PACK_FLAG_EXPORT: u64 = 1 << 0;

/// How memory will be used.
pub type ucp_mem_advice_t = c_uint;
pub const UCP_MADV_NORMAL: ucp_mem_advice_t = 0;
pub const UCP_MADV_WILLNEED: ucp_mem_advice_t = 1;

// The low bits of a datatype are its class.
pub const UCP_DATATYPE_CONTIG: u64 = 0;
pub const UCP_DATATYPE_STRIDED: u64 = 1;
pub const UCP_DATATYPE_IOV: u64 = 2;
pub const UCP_DATATYPE_SGL: u64 = 4;
pub const UCP_DATATYPE_GENERIC: u64 = 7;
pub const UCP_DATATYPE_SHIFT: u64 = 3;
pub const UCP_DATATYPE_CLASS_MASK: u64 = 7;

// Operations.
pub const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
pub const UCP_OP_ATTR_FLAG_FAST_CMPL: u32 = 1 << 17;
pub const UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: u32 = 1 << 18;
pub const UCP_OP_ATTR_FLAG_MULTI_SEND: u32 = 1 << 19;
pub const UCP_STREAM_RECV_FLAG_WAITALL: u32 = 1 << 0;

// Active messages.
pub const UCP_AM_FLAG_WHOLE_MSG: u32 = 1 << 0;
pub const UCP_AM_FLAG_PERSISTENT_DATA: u32 = 1 << 1;
pub const UCP_AM_SEND_FLAG_REPLY: u32 = 1 << 0;
pub const UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
pub const UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2;
pub const UCP_AM_SEND_FLAG_COPY_HEADER: u32 = 1 << 3;
pub const UCP_AM_SEND_REPLY: u32 = 1 << 0;
pub const UCP_CB_PARAM_FLAG_DATA: c_uint = 1 << 0;

/// An atomic operation.
pub type ucp_atomic_op_t = c_uint;
pub const UCP_ATOMIC_OP_ADD: ucp_atomic_op_t = 0;
pub const UCP_ATOMIC_OP_SWAP: ucp_atomic_op_t = 1;
pub const UCP_ATOMIC_OP_CSWAP: ucp_atomic_op_t = 2;
pub const UCP_ATOMIC_OP_AND: ucp_atomic_op_t = 3;
pub const UCP_ATOMIC_OP_OR: ucp_atomic_op_t = 4;
pub const UCP_ATOMIC_OP_XOR: ucp_atomic_op_t = 5;
pub const UCP_ATOMIC_OP_LAST: ucp_atomic_op_t = 6;

/// An operation of ucp_atomic_post.
pub type ucp_atomic_post_op_t = c_uint;
pub const UCP_ATOMIC_POST_OP_ADD: ucp_atomic_post_op_t = 0;
pub const UCP_ATOMIC_POST_OP_AND: ucp_atomic_post_op_t = 1;
pub const UCP_ATOMIC_POST_OP_OR: ucp_atomic_post_op_t = 2;
pub const UCP_ATOMIC_POST_OP_XOR: ucp_atomic_post_op_t = 3;
pub const UCP_ATOMIC_POST_OP_LAST: ucp_atomic_post_op_t = 4;

/// An operation of ucp_atomic_fetch_nb.
pub type ucp_atomic_fetch_op_t = c_uint;
pub const UCP_ATOMIC_FETCH_OP_FADD: ucp_atomic_fetch_op_t = 0;
pub const UCP_ATOMIC_FETCH_OP_SWAP: ucp_atomic_fetch_op_t = 1;
pub const UCP_ATOMIC_FETCH_OP_CSWAP: ucp_atomic_fetch_op_t = 2;
pub const UCP_ATOMIC_FETCH_OP_FAND: ucp_atomic_fetch_op_t = 3;
pub const UCP_ATOMIC_FETCH_OP_FOR: ucp_atomic_fetch_op_t = 4;
pub const UCP_ATOMIC_FETCH_OP_FXOR: ucp_atomic_fetch_op_t = 5;
pub const UCP_ATOMIC_FETCH_OP_LAST: ucp_atomic_fetch_op_t = 6;

// Names for sets of the flags above.
pub type ucp_worker_flags_t = c_uint;
pub type ucp_worker_address_flags_t = c_uint;
pub type ucp_ep_close_flags_t = c_uint;
pub type ucp_ep_perf_param_field_t = c_uint;
pub type ucp_ep_perf_attr_field_t = c_uint;
pub type ucp_stream_recv_flags_t = c_uint;
pub type ucp_op_attr_t = c_uint;
pub type ucp_req_attr_field = c_uint;
pub type ucp_am_recv_attr_t = c_uint;
