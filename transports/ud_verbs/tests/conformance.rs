//! The conformance suite, on `ud_verbs`.
//!
//! The suite runs on simulated adapters. If `TEST_DEVICE` names a port such as `mlx5_0:1`, the
//! tests without "simulated" in their names run on that port.

mod simulated_faults;
mod support;

use uct::{EndpointId, Flags};
use uct_ud_verbs::uct_plugin_ud_verbs;
use uct_verbs::simulated::{Adapter, Faults, Model};
use uct_verbs::sys;

use self::support::Host;

fn port() -> String {
    std::env::var("TEST_DEVICE").unwrap_or_else(|_| simulated(Model::default(), Faults::default()))
}

fn simulated(model: Model, faults: Faults) -> String {
    Adapter::plug_in(model).set_faults(faults).port()
}

uct::conformance_suite!(uct_plugin_ud_verbs, device = &port());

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

/// A datagram that is longer than the buffers may stop a queue pair, and that must harm nobody.
#[test]
fn long_datagrams_harm_nothing() {
    const MTU_IN_ADDRESS: usize = 8;
    let open = |settings: &[_]| Host::open(&port(), (), settings).unwrap();
    let (mut victim, mut friend) = (open(&[("UCX_IB_PATH_MTU", "512")]), open(&[]));
    let mut mistaken = open(&[]);
    friend.connect(&mut victim, 0).unwrap();
    let mut address = victim.connector.address().unwrap();
    address[MTU_IN_ADDRESS] = sys::IBV_MTU_1024 as u8;
    for id in 1..=20 {
        mistaken.connect_at(&address, &mut victim, id).unwrap();
        assert!(mistaken.send(id, 900, Flags::empty()).unwrap());
        mistaken.interface.close(EndpointId(id)).unwrap();
        victim.progress();
    }
    friend.stream(&mut victim, 0, 1000, 400);
    victim.stream(&mut friend, 0, 1000, 400);
    assert!(
        victim
            .ends
            .iter()
            .all(|(&id, end)| end.failure.is_none() && (id == 0 || end.received == 0))
    );
}
