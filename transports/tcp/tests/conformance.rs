//! The conformance suite, on `tcp`, and tests against a plain socket.

mod raw_peer;

uct::conformance_suite!(uct_tcp::uct_plugin_tcp, device = "lo");

mod small_buffers {
    uct::conformance_suite!(uct_tcp::uct_plugin_tcp, device = "lo", UCX_TCP_SNDBUF = "64K");
}
