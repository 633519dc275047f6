//! Tests on a real device: the port in `RDMA_TEST_DEVICE`, such as `mlx5_0:1`.
//!
//! A plain `cargo test` leaves them out. `cargo xtask rdma-test` runs them.

mod support;

use self::support::Host;

fn port() -> String {
    std::env::var("RDMA_TEST_DEVICE").expect("RDMA_TEST_DEVICE names the port")
}

uct::conformance_suite!(uct_ud_verbs::uct_plugin_ud_verbs, device = &port());

#[test]
fn long_datagrams_harm_nothing() {
    support::long_datagrams_harm_nothing(|settings| Host::open(&port(), (), settings).unwrap());
}
