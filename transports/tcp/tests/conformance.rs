//! The conformance suite, on `tcp`, and tests against a plain socket.

mod raw_peer;

use uct::conformance::Subject;

uct::conformance_suite!(uct_tcp::uct_plugin_tcp, device = "lo");

mod small_buffers {
    uct::conformance_suite!(uct_tcp::uct_plugin_tcp, device = "lo", UCX_TCP_SNDBUF = "64K");
}

/// The first release's table has no `read_body_in_place`, so the host uses its bounce buffer.
#[test]
fn bodies_arrive_through_a_shorter_table() {
    extern "C" fn entry() -> *const uct::abi::Table {
        const SIZE: usize = uct::abi::MIN_TABLE_SIZE;
        // SAFETY: The table is at least that long.
        let mut words = unsafe { uct_tcp::uct_plugin_tcp().cast::<[u64; SIZE / 8]>().read() };
        words[1] = u64::from(uct::abi::VERSION) | (SIZE as u64) << 32;
        Box::into_raw(Box::new(words)).cast()
    }
    // SAFETY: The table is a prefix of one that `export_plugin!` made.
    let subject = Subject::new(unsafe { uct::Plugin::linked(entry) }.unwrap(), "lo", &[]);
    uct::conformance::messages::gathered_sends_arrive(&subject);
}
