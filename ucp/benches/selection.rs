//! Choosing lanes and building protocol tables, which a connection does once, and looking up a
//! protocol, which a send does.
//!
//! Selection is private and does no I/O, so its source is compiled in, with its tests' devices.
#![allow(missing_docs)]

#[allow(unused, unreachable_pub)]
#[path = "../src"]
mod private {
    pub(crate) mod address;
    pub(crate) mod report;
    pub(crate) mod sealed;
    pub(crate) mod select;
    pub(crate) mod settings;
}

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use ucp::{Error, Features, Result};

use self::address::Identity;
use self::private::{address, report, sealed, select, settings};
use self::select::fixtures::{self, interface, reader, ring, socket, stream};
use self::select::{DatatypeClass, EndpointConfigs, MemoryKind, Selector, SendKey, SendMode};

fn lanes(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("choose lanes");
    for (place, host) in [("on one host", 1), ("between hosts", 2)] {
        for networks in [1, 8] {
            let (local, remote) = (worker(1, 1, networks), worker(2, host, networks));
            let selector = selector(&local, &remote);
            group.bench_function(format!("{place}, {networks} networks"), |bencher| {
                bencher.iter(|| black_box(&selector).select().unwrap());
            });
        }
    }
}

fn protocols(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("protocols");
    let (local, remote) = (worker(1, 1, 1), worker(2, 1, 1));
    let (plan, settings) = (selector(&local, &remote).select().unwrap(), fixtures::settings(&[]));
    let config_from = |endpoint_configs: &EndpointConfigs| {
        endpoint_configs.get(black_box(&plan), &local, &remote, &settings)
    };
    group.bench_function("build the tables", |bencher| {
        bencher.iter(|| config_from(&EndpointConfigs::default()));
    });

    let endpoint_configs = EndpointConfigs::default();
    let (config, _) = config_from(&endpoint_configs);
    group.bench_function("share another endpoint's", |bencher| {
        bencher.iter(|| config_from(&endpoint_configs));
    });
    let (memory, datatype) = (MemoryKind::Host, DatatypeClass::Contiguous);
    let key = SendKey { memory, datatype, mode: SendMode::Auto };
    for size in [8, 1 << 20] {
        group.bench_function(format!("look up {size} bytes"), |bencher| {
            bencher.iter(|| black_box(&config).sends.lookup(black_box(key), black_box(size)));
        });
    }
}

/// It has shared memory, and a device on each of `networks` subnets.
fn worker(id: u64, host: u64, networks: u8) -> Identity {
    let mut interfaces =
        vec![interface("ring", "memory", ring()), interface("reader", "far", reader(9e9))];
    interfaces.extend((0..networks).map(|network| {
        socket(&format!("eth{network}"), &format!("10.0.{network}.{id}"), stream(10e-6, 1e9))
    }));
    fixtures::worker(id, host, interfaces)
}

fn selector<'a>(local: &'a Identity, remote: &'a Identity) -> Selector<'a> {
    Selector {
        local,
        remote,
        is_local_socket: local.location == remote.location,
        expected_endpoints: 1,
        max_rails: 2,
        veto: &|_| None,
    }
}

criterion_group!(benches, lanes, protocols);
criterion_main!(benches);
