//! Letting the ranks of one job reach each other's memory where the Yama security module forbids it.

use rustix::process::{PTracer, getppid, set_ptracer};

/// Under `ptrace_scope=1` only an ancestor may access a process, so `cma` would fail between ranks.
/// Naming the parent as the tracer allows its other descendants too. UCX allows every process of
/// the user.
pub(crate) fn allow_sibling_access(context: &ucp::Context) {
    let reads_memory = |resource: &ucp::report::Resource| {
        resource.capabilities.features.contains(ucp::uct::Features::QUEUED_PUT)
    };
    if context.resources().iter().any(reads_memory)
        && std::fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope == b"1\n")
        && let Some(parent) = getppid()
        && let Err(error) = set_ptracer(PTracer::ProcessID(parent))
    {
        ucs::log_info!("other ranks will not reach this process's memory: {error}");
    }
}
