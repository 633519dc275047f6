//! The types and constants of the interface. Their names, values and layouts are UCX's, and
//! `cargo xtask client-test` compares each with UCX's own header.

#![expect(non_camel_case_types, missing_docs, reason = "the names are the interface's own")]

mod callbacks;
mod fields;
mod flags;
mod operations;
mod setup;
mod status;

pub use self::callbacks::*;
pub use self::fields::*;
pub use self::flags::*;
pub use self::operations::*;
pub use self::setup::*;
pub use self::status::*;
use crate::config::Config;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::listener::{ConnectionRequest, Listener};
use crate::memory::{Region, RemoteKey};
use crate::tag::Message;
use crate::worker::{Address, Worker};

pub type ucp_config_t = Config;
pub type ucp_context_h = *mut Context;
pub type ucp_worker_h = *mut Worker;
pub type ucp_address_t = Address;
pub type ucp_ep_h = *mut Endpoint;
pub type ucp_listener_h = *mut Listener;
pub type ucp_conn_request_h = *mut ConnectionRequest;
pub type ucp_mem_h = *mut Region;
pub type ucp_rkey_h = *mut RemoteKey;
pub type ucp_tag_message_h = *mut Message;
pub type ucp_tag_t = u64;
pub type ucp_datatype_t = u64;
