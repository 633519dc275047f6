//! The conformance suite, on `ud_verbs`.
//!
//! It runs on a simulated adapter, unless `TEST_DEVICE` names a port such as `mlx5_0:1`.

use uct_ud_verbs::uct_plugin_ud_verbs;
use uct_verbs::simulated::{Adapter, Faults, Model};
use uct_verbs::sys;

fn simulated(model: Model, faults: Faults) -> String {
    Adapter::plug_in(model).set_faults(faults).port()
}

uct::conformance_suite!(
    uct_plugin_ud_verbs,
    device = &std::env::var("TEST_DEVICE")
        .unwrap_or_else(|_| simulated(Model::default(), Faults::default()))
);

mod simulated_lossy {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_ud_verbs,
        device = &simulated(
            Model::default(),
            Faults { drop: 0.005, duplicate: 0.05, reorder: 0.005, ..Faults::default() }
        )
    );
}

mod simulated_modest {
    use super::*;

    uct::conformance_suite!(
        uct_plugin_ud_verbs,
        device = &simulated(
            Model { is_infiniband: true, mtu: sys::IBV_MTU_512, max_inline: 0, ..Model::default() },
            Faults { completion_lag: 3, ..Faults::default() }
        ),
        UCX_UD_VERBS_TX_QUEUE_LEN = "8",
        UCX_UD_VERBS_RX_QUEUE_LEN = "32",
    );
}
