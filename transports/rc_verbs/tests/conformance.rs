//! The conformance suite, on simulated adapters of several makes.

use uct_rc_verbs::uct_plugin_rc_verbs;
use uct_verbs::simulated::{Adapter, Faults, Model};
use uct_verbs::sys;

fn port(model: Model, faults: Faults) -> String {
    Adapter::plug_in(model).set_faults(faults).port()
}

mod usual {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_rc_verbs,
        device = &port(Model::default(), Faults::default())
    );
}

/// Credits come before completions, memory is read late, and every shared resource runs out.
mod slow_and_small {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_rc_verbs,
        device = &port(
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

/// No shared receive queue, datagrams, atomics, inline data or gathering.
mod bare {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_rc_verbs,
        device = &port(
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
