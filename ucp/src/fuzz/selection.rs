//! Identities for the targets to start from, and what must hold of the lanes between two of them.
#![forbid(unsafe_code)]

use std::sync::LazyLock;

use uct::socket::DeviceAddress;
use uct::{Capabilities, Features};
use ucx_fuzzing::{Input, assert_printable};

use crate::Config;
use crate::address::{Identity, InterfaceInfo, Location};
use crate::select::{Atomics, EndpointConfigs, LanePlan, Protocol, Selector};
use crate::settings::Settings;

/// A real worker's, less what is random, so that an input means the same in each run.
static REAL: LazyLock<Identity> = LazyLock::new(|| {
    let worker = super::context(&[("TLS", "self,sm,tcp")]).worker().unwrap();
    let Identity { features, interfaces, .. } = worker.address().identity().clone();
    Identity { name: "host:1".into(), features, interfaces, ..Identity::default() }
});

static DEFAULTS: LazyLock<Settings> = LazyLock::new(|| Settings::read(&Config::default()).unwrap());

/// The real identity on one of two hosts, with up to two more cards and adapters.
pub(crate) fn identity(input: &mut Input<'_>) -> Identity {
    let (mut identity, host) = (REAL.clone(), input.below(2) as u8);
    identity.worker = input.below(2) as u64;
    identity.location = Location { host: host.into(), ..Location::default() };
    let loopback = REAL.interfaces.iter().find(|interface| interface.is_loopback()).unwrap();
    for card in 0..input.below(3) as u8 {
        let ip = [10, card, 0, 1 + host].into();
        let address = DeviceAddress::pack(&[DeviceAddress { ip, prefix: 24, scope: 2 }]);
        identity.interfaces.push(InterfaceInfo {
            device: format!("eth{card}"),
            address,
            ..loopback.clone()
        });
    }
    for _ in 0..input.below(3) {
        let capabilities = Capabilities {
            features: Features::all() - Features::SOCKET,
            max_short: 100,
            max_packed: 8192,
            max_gathered: 8192,
            max_transfer: 1 << 30,
            max_endpoints: 256,
            latency: 1e-6,
            bandwidth: 10e9,
            ..Capabilities::default()
        };
        if input.one_in(4) {
            identity.atomics = Atomics::Device(identity.interfaces.len());
        }
        let (transport, attributes) = ("adapter".into(), (&capabilities).into());
        identity.interfaces.push(InterfaceInfo { transport, attributes, ..loopback.clone() });
    }
    identity
}

pub(crate) fn selector<'a>(
    local: &'a Identity,
    remote: &'a Identity,
    input: &mut Input<'_>,
) -> Selector<'a> {
    Selector {
        local,
        remote,
        is_local_socket: !input.one_in(4),
        expected_endpoints: input.pick(&[1, 1000]),
        max_rails: input.pick(&[2, 0, 1, usize::MAX]),
        veto: &|_| None,
    }
}

/// Selects, and checks the plan or the refusal.
pub(crate) fn check_selection(selector: &Selector<'_>, settings: Option<&Settings>) {
    let Ok(plan) = selector.select().map_err(assert_printable) else { return };
    assert!(selector.is_consistent(&plan), "{plan:?}");
    assert!(plan.lanes.iter().all(|&lane| selector.check(lane).is_ok()));
    check_plan(selector, &plan, settings);
}

/// Lays out a coherent plan. No protocol may be given more than our own transport carries.
pub(crate) fn check_plan(selector: &Selector<'_>, plan: &LanePlan, settings: Option<&Settings>) {
    let Selector { local, remote, .. } = selector;
    selector.explain(plan).iter().for_each(assert_printable);
    let (config, _) =
        EndpointConfigs::default().get(plan, local, remote, settings.unwrap_or(&DEFAULTS));
    for lane in [0].into_iter().chain(plan.rails()) {
        assert!(config.lanes[lane].attributes.max_packed >= Capabilities::MIN_PACKED);
    }
    let ours = local.interfaces[plan.lanes[0].local].attributes;
    for table in config.sends.0.iter().flatten().flatten() {
        let mut next = Some(0);
        for (sizes, protocol) in table.ranges() {
            assert_eq!((Some(*sizes.start()), table.lookup(*sizes.end())), (next, protocol));
            next = sizes.end().checked_add(1);
            assert!(match protocol.reported() {
                Protocol::Short => *sizes.end() <= ours.max_short,
                Protocol::Copied => *sizes.end() <= ours.max_packed,
                Protocol::ZeroCopy => ours.has(Features::GATHER),
                _ => true,
            });
        }
        assert_eq!(next, None);
    }
    let paths = [config.message_paths(), config.mapped_paths(), config.emulation_paths()];
    assert!(paths.iter().flatten().all(|(sizes, _)| !sizes.is_empty()));
}
