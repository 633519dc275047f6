//! A tagged message from a worker to itself, past other receives or messages that wait.
//!
//! With none waiting this is the cost of the rest of the path, so matching is the difference.
#![allow(missing_docs)]

use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use ucp::{Config, Context, Endpoint, TagFilter, Worker};

const DEPTHS: [u64; 3] = [0, 100, 10_000];
/// Above the tags of all that waits.
const TAG: u64 = 1 << 20;
/// More progress than a message to oneself could need.
const PATIENCE: usize = 1000;

type Filter = fn(u64) -> TagFilter;

/// The mask is that of MPI's receive from any source, which leaves out some of the high bits.
const FILTERS: [(&str, Filter); 2] =
    [("exact", TagFilter::exact), ("masked", |tag| TagFilter::masked(tag, u32::MAX.into()))];

fn expected(criterion: &mut Criterion) {
    for (name, filter) in FILTERS {
        let mut group = criterion.benchmark_group(format!("{name} receive, posted first"));
        for depth in DEPTHS {
            let (worker, endpoint) = looped();
            let _waiting: Vec<_> =
                (0..depth).map(|tag| worker.tag_receive(vec![0; 8], filter(tag))).collect();
            let mut buffer = vec![0; 8];
            group.bench_function(format!("behind {depth} receives"), |bencher| {
                bencher.iter(|| {
                    let mut receive = worker.tag_receive(std::mem::take(&mut buffer), filter(TAG));
                    assert!(endpoint.try_tag_send(&[1; 8], TAG).unwrap());
                    progress_until(&worker, || receive.test());
                    buffer = receive.wait().unwrap().buffer;
                });
            });
        }
    }
}

fn unexpected(criterion: &mut Criterion) {
    for (name, filter) in FILTERS {
        let mut group = criterion.benchmark_group(format!("{name} receive, posted last"));
        for depth in DEPTHS {
            let (worker, endpoint) = looped();
            for tag in 0..depth {
                assert!(endpoint.try_tag_send(&[1; 8], tag).unwrap());
                progress_until(&worker, || worker.tag_probe(tag).unwrap().is_some());
            }
            group.bench_function(format!("behind {depth} messages"), |bencher| {
                bencher.iter(|| {
                    assert!(endpoint.try_tag_send(&[1; 8], TAG).unwrap());
                    progress_until(&worker, || {
                        worker.try_tag_receive(&mut [0; 8], filter(TAG)).unwrap().is_some()
                    });
                });
            });
        }
    }
}

fn progress_until(worker: &Worker, mut done: impl FnMut() -> bool) {
    let has_come = (0..PATIENCE).any(|_| {
        worker.progress();
        done()
    });
    assert!(has_come, "a message is missing");
}

/// A worker, and an endpoint to it that is up.
fn looped() -> (Worker, Endpoint) {
    let mut config = Config::default();
    config.set("TLS", "self");
    let worker = Context::builder().config(config).build().unwrap().worker().unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let deadline = Some(Instant::now() + Duration::from_secs(30));
    endpoint.tag_send_blocking(&[], TAG, deadline).unwrap();
    worker.tag_receive_blocking(&mut [], TAG, deadline).unwrap();
    (worker, endpoint)
}

criterion_group!(benches, expected, unexpected);
criterion_main!(benches);
