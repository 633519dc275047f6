//! What was fixed when this program was compiled.

use std::env::consts::{ARCH, OS};

use super::section;

pub(super) fn version() -> String {
    let (version, abi) = (env!("CARGO_PKG_VERSION"), uct::abi::VERSION);
    format!("# Library version: {version} (ucx-rs)\n# Plugin ABI version: {abi}\n")
}

pub(super) fn configuration() -> String {
    let lines = [
        ("target", env!("BUILD_TARGET")),
        ("compiler", env!("BUILD_COMPILER")),
        ("profile", env!("BUILD_PROFILE")),
        ("optimisation", env!("BUILD_OPT_LEVEL")),
        ("CPU features", env!("BUILD_CARGO_CFG_TARGET_FEATURE")),
        ("assertions", if cfg!(debug_assertions) { "on" } else { "off" }),
    ];
    section(&format!("Build for {OS} on {ARCH}"), lines)
}

pub(super) fn type_sizes() -> String {
    macro_rules! sizes {
        ($($type:ty),* $(,)?) => {
            [$((stringify!($type), format!("{} bytes", size_of::<$type>()))),*]
        };
    }
    let lines = sizes![
        ucp::Context,
        ucp::Worker,
        ucp::Endpoint,
        ucp::Address,
        ucp::Region,
        ucp::RemoteKey,
        ucp::Request,
        ucp::Error,
        ucp::raw::Options,
        ucp::raw::Posted,
        ucp::raw::Source,
        uct::abi::Table,
        uct::Atomic,
        uct::Buffer,
        uct::Capabilities,
        uct::Envelope,
        uct::Events,
    ];
    section("Sizes of types", lines)
}
