//! What `ucx-perftest` can run: a client, a server, a scenario, a plan, a fabric check or a
//! comparison.

pub(crate) mod client;
pub(crate) mod compare;
pub(crate) mod driver;
pub(crate) mod scenario;
pub(crate) mod server;
pub(crate) mod session;
pub(crate) mod workload;
