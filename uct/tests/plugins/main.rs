//! Tests of the host's side of the plugin ABI.

mod loader;
mod support;
