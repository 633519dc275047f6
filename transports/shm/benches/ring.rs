//! The processor time of the ring, through the plugin interface.
//!
//! One thread writes and reads, so no cache line crosses between processors.
#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ucs::config::Config;
use uct::{EndpointId, Envelope, Events, Flags, Interface, Outcome, Plugin};

const BUSY: EndpointId = EndpointId(0);

fn messages(criterion: &mut Criterion) {
    for (length, burst) in [(8, 1), (8, 32), (1024, 32), (8192, 8)] {
        let mut group = criterion.benchmark_group(format!("{length} bytes"));
        group.throughput(Throughput::Elements(burst));
        let ([mut sender, mut receiver], mut events) = (joined(1), Events::default());
        let payload = vec![1; length];
        group.bench_function(format!("in bursts of {burst}"), |bencher| {
            bencher.iter(|| pass(&mut sender, &mut receiver, &mut events, &payload, burst));
        });
    }
}

/// Idle rings are not polled, so their number should not affect the time.
fn idle_rings(criterion: &mut Criterion) {
    for rings in [1, 256] {
        let mut group = criterion.benchmark_group(format!("one busy ring of {rings}"));
        let ([mut sender, mut receiver], mut events) = (joined(rings), Events::default());
        group.bench_function("a message", |bencher| {
            bencher.iter(|| pass(&mut sender, &mut receiver, &mut events, &[1; 8], 1));
        });
        group.bench_function("an empty poll", |bencher| {
            bencher.iter(|| receiver.progress(&mut events).unwrap());
        });
    }
}

fn pass(
    sender: &mut Interface,
    receiver: &mut Interface,
    events: &mut Events,
    payload: &[u8],
    burst: u64,
) {
    for word in 0..burst {
        let envelope = Envelope { word, id: 1, flags: Flags::empty() };
        assert_ne!(sender.send_short(BUSY, envelope, black_box(payload)).unwrap(), Outcome::NoRoom);
    }
    let mut arrived = 0;
    while arrived < burst {
        receiver.progress(events).unwrap();
        assert!(!events.is_empty(), "a message is missing");
        arrived += events.len() as u64;
    }
}

fn joined(count: u32) -> [Interface; 2] {
    // SAFETY: The entry point is one that `export_plugin!` made.
    let plugin = unsafe { Plugin::linked(uct_shm::uct_plugin_shm) }.unwrap();
    let domain = plugin.open("memory", &Config::default()).unwrap();
    let [(mut sender, first), (mut receiver, second)] =
        [(); 2].map(|()| domain.open_interface(false, &Config::default()).unwrap());
    for id in (0..count).map(EndpointId) {
        let (pending, offer) = first.offer(&second.address().unwrap()).unwrap();
        let (accepted, answer) = second.accept(&first.address().unwrap(), offer).unwrap();
        sender.attach(id, first.complete(pending, answer).unwrap()).unwrap();
        receiver.attach(id, accepted).unwrap();
    }
    [sender, receiver]
}

criterion_group!(benches, messages, idle_rings);
criterion_main!(benches);
