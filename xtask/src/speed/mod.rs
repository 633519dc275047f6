//! What is built on the library, measured beside the plain tests of `ucx-perftest`.

pub(crate) mod plans;
pub(crate) mod tensors;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

fn two_cpus() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    cpus.first_chunk().copied().context("it needs two CPUs")
}

/// The least, the median and the most.
fn spread(figures: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    [0, figures.len() / 2, figures.len() - 1].map(|index| figures[index])
}
