//! Tests of the host's side of the plugin ABI.

mod faulty;
mod loader;
mod support;
