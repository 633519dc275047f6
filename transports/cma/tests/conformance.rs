//! The conformance suite, on `cma`.

uct::conformance_suite!(uct_cma::uct_plugin_cma, device = "memory");
