//! The conformance suite, on `self`.

uct::conformance_suite!(uct_self::uct_plugin_self, device = "memory");
