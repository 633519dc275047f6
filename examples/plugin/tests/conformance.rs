//! The conformance suite, on `unix`.

uct::conformance_suite!(uct_unix::uct_plugin_unix, device = "memory");
