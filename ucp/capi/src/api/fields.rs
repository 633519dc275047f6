//! The bits of each structure's mask, which say what the caller has set or asks for.

// ucp_params_t
pub const UCP_PARAM_FIELD_FEATURES: u64 = 1 << 0;
pub const UCP_PARAM_FIELD_REQUEST_SIZE: u64 = 1 << 1;
pub const UCP_PARAM_FIELD_REQUEST_INIT: u64 = 1 << 2;
pub const UCP_PARAM_FIELD_REQUEST_CLEANUP: u64 = 1 << 3;
pub const UCP_PARAM_FIELD_TAG_SENDER_MASK: u64 = 1 << 4;
pub const UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
pub const UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: u64 = 1 << 6;
pub const UCP_PARAM_FIELD_ESTIMATED_NUM_PPN: u64 = 1 << 7;
pub const UCP_PARAM_FIELD_NAME: u64 = 1 << 8;
pub const UCP_PARAM_FIELD_NODE_LOCAL_ID: u64 = 1 << 9;

// ucp_lib_attr_t
pub const UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL: u64 = 1 << 0;

// ucp_context_attr_t
pub const UCP_ATTR_FIELD_REQUEST_SIZE: u64 = 1 << 0;
pub const UCP_ATTR_FIELD_THREAD_MODE: u64 = 1 << 1;
pub const UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
pub const UCP_ATTR_FIELD_NAME: u64 = 1 << 3;
pub const UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE: u64 = 1 << 4;

// ucp_worker_params_t
pub const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1 << 0;
pub const UCP_WORKER_PARAM_FIELD_CPU_MASK: u64 = 1 << 1;
pub const UCP_WORKER_PARAM_FIELD_EVENTS: u64 = 1 << 2;
pub const UCP_WORKER_PARAM_FIELD_USER_DATA: u64 = 1 << 3;
pub const UCP_WORKER_PARAM_FIELD_EVENT_FD: u64 = 1 << 4;
pub const UCP_WORKER_PARAM_FIELD_FLAGS: u64 = 1 << 5;
pub const UCP_WORKER_PARAM_FIELD_NAME: u64 = 1 << 6;
pub const UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT: u64 = 1 << 7;
pub const UCP_WORKER_PARAM_FIELD_CLIENT_ID: u64 = 1 << 8;

// ucp_worker_attr_t
pub const UCP_WORKER_ATTR_FIELD_THREAD_MODE: u64 = 1 << 0;
pub const UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
pub const UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS: u64 = 1 << 2;
pub const UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER: u64 = 1 << 3;
pub const UCP_WORKER_ATTR_FIELD_NAME: u64 = 1 << 4;
pub const UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING: u64 = 1 << 5;

// ucp_worker_address_attr_t
pub const UCP_WORKER_ADDRESS_ATTR_FIELD_UID: u64 = 1 << 0;

// ucp_listener_params_t
pub const UCP_LISTENER_PARAM_FIELD_SOCK_ADDR: u64 = 1 << 0;
pub const UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER: u64 = 1 << 1;
pub const UCP_LISTENER_PARAM_FIELD_CONN_HANDLER: u64 = 1 << 2;

// ucp_listener_attr_t
pub const UCP_LISTENER_ATTR_FIELD_SOCKADDR: u64 = 1 << 0;

// ucp_conn_request_attr_t
pub const UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR: u64 = 1 << 0;
pub const UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID: u64 = 1 << 1;

// ucp_ep_params_t
pub const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1 << 0;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
pub const UCP_EP_PARAM_FIELD_USER_DATA: u64 = 1 << 3;
pub const UCP_EP_PARAM_FIELD_SOCK_ADDR: u64 = 1 << 4;
pub const UCP_EP_PARAM_FIELD_FLAGS: u64 = 1 << 5;
pub const UCP_EP_PARAM_FIELD_CONN_REQUEST: u64 = 1 << 6;
pub const UCP_EP_PARAM_FIELD_NAME: u64 = 1 << 7;
pub const UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR: u64 = 1 << 8;

// ucp_ep_attr_t
pub const UCP_EP_ATTR_FIELD_NAME: u64 = 1 << 0;
pub const UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR: u64 = 1 << 1;
pub const UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR: u64 = 1 << 2;
pub const UCP_EP_ATTR_FIELD_TRANSPORTS: u64 = 1 << 3;
pub const UCP_EP_ATTR_FIELD_USER_DATA: u64 = 1 << 4;

// ucp_ep_evaluate_perf_param_t
pub const UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE: u64 = 1 << 0;

// ucp_ep_evaluate_perf_attr_t
pub const UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME: u64 = 1 << 0;

// ucp_mem_map_params_t
pub const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
pub const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_MAP_PARAM_FIELD_FLAGS: u64 = 1 << 2;
pub const UCP_MEM_MAP_PARAM_FIELD_PROT: u64 = 1 << 3;
pub const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
pub const UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER: u64 = 1 << 5;

// ucp_mem_attr_t
pub const UCP_MEM_ATTR_FIELD_ADDRESS: u64 = 1 << 0;
pub const UCP_MEM_ATTR_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_ATTR_FIELD_MEM_TYPE: u64 = 1 << 2;

// ucp_mem_advise_params_t
pub const UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS: u64 = 1 << 0;
pub const UCP_MEM_ADVISE_PARAM_FIELD_LENGTH: u64 = 1 << 1;
pub const UCP_MEM_ADVISE_PARAM_FIELD_ADVICE: u64 = 1 << 2;

// ucp_memh_pack_params_t
pub const UCP_MEMH_PACK_PARAM_FIELD_FLAGS: u64 = 1 << 0;

// ucp_datatype_attr_t
pub const UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE: u64 = 1 << 0;
pub const UCP_DATATYPE_ATTR_FIELD_BUFFER: u64 = 1 << 1;
pub const UCP_DATATYPE_ATTR_FIELD_COUNT: u64 = 1 << 2;

// ucp_dt_local_sgl_t
pub const UCP_DT_LOCAL_SGL_FIELD_BUFFERS: u64 = 1 << 0;
pub const UCP_DT_LOCAL_SGL_FIELD_LENGTHS: u64 = 1 << 1;
pub const UCP_DT_LOCAL_SGL_FIELD_MEMHS: u64 = 1 << 2;
pub const UCP_DT_LOCAL_SGL_FIELD_COUNTS: u64 = 1 << 3;
pub const UCP_DT_LOCAL_SGL_FIELD_STRIDES: u64 = 1 << 4;

// ucp_dt_remote_sgl_t
pub const UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS: u64 = 1 << 0;
pub const UCP_DT_REMOTE_SGL_FIELD_LENGTHS: u64 = 1 << 1;
pub const UCP_DT_REMOTE_SGL_FIELD_RKEYS: u64 = 1 << 2;

// ucp_request_attr_t
pub const UCP_REQUEST_ATTR_FIELD_INFO_STRING: u64 = 1 << 0;
pub const UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE: u64 = 1 << 1;
pub const UCP_REQUEST_ATTR_FIELD_STATUS: u64 = 1 << 2;
pub const UCP_REQUEST_ATTR_FIELD_MEM_TYPE: u64 = 1 << 3;

// ucp_am_handler_param_t
pub const UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1 << 0;
pub const UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
pub const UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
pub const UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;

// ucp_am_recv_param_t
pub const UCP_AM_RECV_ATTR_FIELD_REPLY_EP: u64 = 1 << 0;
pub const UCP_AM_RECV_ATTR_FLAG_DATA: u64 = 1 << 16;
pub const UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;

// ucp_request_param_t
pub const UCP_OP_ATTR_FIELD_REQUEST: u32 = 1 << 0;
pub const UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
pub const UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
pub const UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
pub const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
pub const UCP_OP_ATTR_FIELD_REPLY_BUFFER: u32 = 1 << 5;
pub const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
pub const UCP_OP_ATTR_FIELD_RECV_INFO: u32 = 1 << 7;
pub const UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
pub const UCP_OP_ATTR_FIELD_REMOTE_DATATYPE: u32 = 1 << 9;
pub const UCP_OP_ATTR_FIELD_REMOTE: u32 = 1 << 10;
pub const UCP_OP_ATTR_FIELD_REMOTE_COUNT: u32 = 1 << 11;
