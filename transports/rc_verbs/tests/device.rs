//! The conformance suite on a real device: the port in `RDMA_TEST_DEVICE`, or the first usable.
//!
//! It fails where there is none, so a plain `cargo test` leaves it out. `cargo xtask rdma-test`
//! runs it.

use ucs::config::Config;
use uct::{Access, Buffer, Plugin, Status};
use uct_rc_verbs::uct_plugin_rc_verbs;

fn plugin() -> Plugin {
    // SAFETY: The entry point is one that `export_plugin!` made.
    unsafe { Plugin::linked(uct_plugin_rc_verbs) }.unwrap()
}

fn port() -> String {
    let devices = plugin().devices(&Config::default()).expect("listing the RDMA devices");
    let wish = std::env::var("RDMA_TEST_DEVICE").ok();
    let found = devices.iter().find(|device| match &wish {
        Some(name) => device.name == *name,
        None => device.capabilities.is_ok(),
    });
    found.unwrap_or_else(|| panic!("no port suits, among {devices:?}")).name.clone()
}

uct::conformance_suite!(uct_plugin_rc_verbs, device = &port());

mod own_receive_queues {
    use super::{port, uct_plugin_rc_verbs};

    uct::conformance_suite!(
        uct_plugin_rc_verbs,
        device = &port(),
        UCX_RC_VERBS_SRQ_ENABLE = "n",
        UCX_RC_VERBS_FC_WND_SIZE = "16",
        UCX_RC_VERBS_TX_QUEUE_LEN = "32",
    );
}

#[test]
fn read_only_memory_can_be_a_source_and_nothing_else() {
    static CONSTANT: [u8; 10_000] = [7; 10_000];
    let domain = plugin().open(&port(), &Config::default()).unwrap();
    let memory = Buffer::new(CONSTANT.as_ptr(), CONSTANT.len());
    // SAFETY: The memory is static, and no key to it leaves this test.
    let register = |access| unsafe { domain.register(memory, access) }.map(drop);
    assert_eq!([Access::empty(), Access::READ].map(register), [Ok(()), Ok(())]);
    assert_eq!(register(Access::WRITE).unwrap_err().status(), Status::InvalidAddress);
}
