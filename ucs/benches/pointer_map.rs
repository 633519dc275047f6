//! The cost of the map from the ids that cross the wire to what they stand for.
#![allow(missing_docs)]

use std::collections::VecDeque;
use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use ucs::ptr_map::{Key, PtrMap};

/// A prime, so that steps of it visit every key, and not in the order of their slots.
const STRIDE: usize = 7919;

fn pointer_map(criterion: &mut Criterion) {
    for live in [32, 100_000] {
        let mut group = criterion.benchmark_group(format!("a map of {live} keys"));
        let mut map = PtrMap::new();
        let stale: Vec<_> = (0..live).map(|value| map.insert(value)).collect();
        stale.iter().for_each(|&key| map.delete(key));
        let mut keys: VecDeque<_> = (0..live).map(|value| map.insert(value)).collect();

        for (name, keys, is_there) in
            [("look up", &*keys.make_contiguous(), true), ("refuse a stale key", &stale, false)]
        {
            let bits: Vec<_> = (0..live).map(|step| keys[step * STRIDE % live].to_bits()).collect();
            let mut bits = bits.iter().cycle();
            group.bench_function(name, |bencher| {
                bencher.iter(|| {
                    let key = Key::from_bits(black_box(*bits.next().unwrap()));
                    assert_eq!(key.and_then(|key| map.get(key)).is_some(), is_there);
                });
            });
        }
        group.bench_function("replace the oldest", |bencher| {
            bencher.iter(|| {
                let value = map.remove(keys.pop_front().unwrap()).unwrap();
                keys.push_back(black_box(&mut map).insert(value));
            });
        });
    }
}

criterion_group!(benches, pointer_map);
criterion_main!(benches);
