//! Which CPUs the two sides run on.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucs::{OsContext, Result, error};

/// Confines this thread, and those that it starts later, to `cpus`. An empty list changes nothing.
pub(crate) fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let before = allowed()?;
    let mut set = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| set.set(cpu));
    // The kernel silently drops CPUs that are not allowed, and fails only if none is left.
    let granted = if sched_setaffinity(None, &set).is_ok() { allowed()? } else { Vec::new() };
    match cpus.iter().find(|cpu| !granted.contains(cpu)) {
        Some(cpu) => {
            Err(error!(InvalidParam, "cannot run on CPU {cpu}; the choices: {}", describe(&before)))
        }
        None => Ok(()),
    }
}

/// Picks the CPUs for a client and for its own peer. Each takes half of those `given`; with none
/// given, each thread takes one of `allowed`.
pub(crate) fn divide(
    given: &[usize],
    allowed: &[usize],
    threads: usize,
) -> Result<[Vec<usize>; 2]> {
    let cpus = match given.len() {
        0 => spread(allowed, 2 * threads, core),
        1 => spread(&[given, allowed].concat(), 2, core),
        count if count.is_multiple_of(2) => given.to_vec(),
        count => {
            let rule = "with no host it takes two halves, one for each side";
            return Err(error!(InvalidParam, "-c names {count} CPUs; {rule}"));
        }
    };
    // The sides share a CPU only if there is no other.
    let (client, peer) = cpus.split_at(cpus.len().div_ceil(2));
    Ok([client, if peer.is_empty() { client } else { peer }].map(<[_]>::to_vec))
}

pub(crate) fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).or_cannot("read the CPU affinity")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Formats sorted CPU numbers as ranges, such as `0-3,8`.
pub(crate) fn describe(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|&low, &high| high.checked_sub(low) == Some(1)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Picks up to `count` of `cpus`, on different cores where possible. Two hardware threads of one
/// core share an L1 cache, which would make shared memory look faster than it is.
fn spread<C: PartialEq>(cpus: &[usize], count: usize, core: impl Fn(usize) -> C) -> Vec<usize> {
    let (mut first, mut siblings, mut cores) = (Vec::new(), Vec::new(), Vec::new());
    for &cpu in cpus {
        if first.len() < count && !first.contains(&cpu) {
            let core = core(cpu);
            if cores.contains(&core) { &mut siblings } else { &mut first }.push(cpu);
            cores.push(core);
        }
    }
    first.into_iter().chain(siblings).take(count).collect()
}

fn core(cpu: usize) -> Option<String> {
    fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_gets_another_core_or_else_another_thread() {
        let core = |cpu| cpu / 2;
        assert_eq!(spread(&[0, 1, 2, 3], 2, core), [0, 2]);
        assert_eq!(spread(&[3, 0, 1, 2, 3], 2, core), [3, 0]);
        assert_eq!(spread(&[0, 1, 2, 3], 3, core), [0, 2, 1]);
        assert_eq!(spread(&[0, 1], 4, core), [0, 1]);
        assert_eq!(divide(&[], &[5], 2), Ok([vec![5], vec![5]]));
        assert_eq!(divide(&[4, 5, 6, 7], &[], 2), Ok([vec![4, 5], vec![6, 7]]));
    }

    #[test]
    fn runs_become_ranges() {
        assert_eq!(describe(&[0, 1, 2, 3, 8, 10, 11]), "0-3,8,10-11");
    }
}
