//! `cargo xtask`: the tests that need more than `cargo test` has.

mod examples;
mod hosts;
mod loom;
mod plugin;
mod process;

use clap::Parser;

/// The tests that need namespaces or a build of their own. None of them skips: what cannot run fails.
#[derive(Parser)]
#[expect(clippy::enum_variant_names, reason = "they are the names of the commands")]
enum Task {
    /// Run the example programs.
    ExampleTest,
    /// Build the example plugin outside the workspace, test it, and run a benchmark over it.
    PluginTest,
    /// Run benchmarks between two network namespaces. Needs iproute2, unshare and nsenter.
    HostTest,
    /// Check the shared-memory transport and the mailbox under loom.
    LoomTest,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::ExampleTest => examples::test(),
        Task::PluginTest => plugin::test(),
        Task::HostTest => hosts::test(),
        Task::LoomTest => loom::test(),
    }
}
