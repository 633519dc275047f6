//! The native module of `ucx_rs`. The package's Python files wrap it, and hold the documentation.
//!
//! Two rules keep it free of deadlocks. The library is called only without the GIL, through
//! [`gil::without`]. Code that runs without the GIL never takes it.

mod background;
mod call;
mod dlpack;
mod endpoint;
mod error;
mod exchange;
mod gil;
mod handle;
mod mailbox;
mod memory;
mod message;
mod operation;
mod region;
mod request;
mod worker;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        call::{Server, connect_client},
        dlpack::{export_dlpack, import_dlpack},
        exchange::Exchange,
        mailbox::Mailbox,
        memory::Memory,
        region::Blocks,
        worker::Worker,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
