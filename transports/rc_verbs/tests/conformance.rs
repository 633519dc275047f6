//! The conformance suite, on `rc_verbs`.
//!
//! The suite runs on simulated adapters. If `TEST_DEVICE` names a port such as `mlx5_0:1`, the
//! tests without "simulated" in their names run on that port.

use ucs::config::Config;
use uct::{Access, Buffer, Plugin};
use uct_rc_verbs::uct_plugin_rc_verbs;
use uct_verbs::simulated::{Adapter, Faults, Model};
use uct_verbs::sys;

fn port() -> String {
    std::env::var("TEST_DEVICE").unwrap_or_else(|_| simulated(Model::default(), Faults::default()))
}

fn simulated(model: Model, faults: Faults) -> String {
    Adapter::plug_in(model).set_faults(faults).port()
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

/// Credits come before completions, memory is read late, and every shared resource runs out.
mod simulated_slow_and_small {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_rc_verbs,
        device = &simulated(
            Model { is_infiniband: true, atomics: sys::IBV_ATOMIC_GLOB, ..Model::default() },
            Faults { late_sends: true, completion_lag: 5, ..Faults::default() },
        ),
        UCX_RC_VERBS_SEG_SIZE = "1K",
        UCX_RC_VERBS_TX_QUEUE_LEN = "32",
        UCX_RC_VERBS_TX_CQ_LEN = "48",
        UCX_RC_VERBS_TX_MAX_BUFS = "16",
        UCX_RC_VERBS_FC_WND_SIZE = "64",
        UCX_RC_VERBS_RX_QUEUE_LEN = "64",
    );
}

/// The adapter has no shared receive queue, datagrams, atomics, inline data or gathering.
mod simulated_bare {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_rc_verbs,
        device = &simulated(
            Model {
                has_srq: false,
                has_ud: false,
                atomics: sys::IBV_ATOMIC_NONE,
                max_inline: 0,
                max_parts: 1,
                ..Model::default()
            },
            Faults::default(),
        ),
        UCX_RC_VERBS_FC_WND_SIZE = "16",
    );
}

#[test]
fn read_only_memory_can_be_a_source() {
    static CONSTANT: [u8; 10_000] = [7; 10_000];
    // SAFETY: The entry point is one that `export_plugin!` made.
    let plugin = unsafe { Plugin::linked(uct_plugin_rc_verbs) }.unwrap();
    let domain = plugin.open(&port(), &Config::default()).unwrap();
    let memory = Buffer::new(CONSTANT.as_ptr(), CONSTANT.len());
    // SAFETY: The memory is static, and is not opened for writing.
    let register = |access| unsafe { domain.register(memory, access) }.map(drop);
    assert_eq!([Access::empty(), Access::READ].map(register), [Ok(()), Ok(())]);
}
