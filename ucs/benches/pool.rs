//! Taking from the pools and giving back, with few and with many entries in use.
#![allow(missing_docs)]

use std::collections::VecDeque;
use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use ucs::mpool::{BufferPool, Pool};

/// About the size of an operation.
type Entry = [u64; 16];

/// The oldest entry goes first, as in a window of requests. The heap is there for comparison.
fn entries(criterion: &mut Criterion) {
    for live in [1, 32, 10_000] {
        let mut group = criterion.benchmark_group(format!("replace one of {live} entries"));
        let mut pool = Pool::<Entry>::new();
        let mut window: VecDeque<_> = (0..live).map(|_| pool.insert([0; 16])).collect();
        group.bench_function("pool", |bencher| {
            bencher.iter(|| {
                pool.delete(window.pop_front().unwrap());
                window.push_back(black_box(&mut pool).insert([1; 16]));
            });
        });
        let mut window: VecDeque<Box<Entry>> = (0..live).map(|_| Box::new([0; 16])).collect();
        group.bench_function("heap", |bencher| {
            bencher.iter(|| {
                drop(window.pop_front());
                window.push_back(black_box(Box::new([1; 16])));
            });
        });
    }
}

fn buffers(criterion: &mut Criterion) {
    for size in [64, 8 << 10, 1 << 20] {
        let mut group = criterion.benchmark_group(format!("a buffer of {size} bytes"));
        let mut pool = BufferPool::default();
        group.bench_function("pool", |bencher| {
            bencher.iter(|| {
                let buffer = pool.take(black_box(size)).unwrap();
                pool.give(black_box(buffer));
            });
        });
        group.bench_function("heap", |bencher| {
            bencher.iter(|| Vec::<u8>::with_capacity(black_box(size)));
        });
    }
}

criterion_group!(benches, entries, buffers);
criterion_main!(benches);
