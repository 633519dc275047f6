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
    // The kernel drops the CPUs that we cannot have in silence, unless that leaves none.
    let granted = if sched_setaffinity(None, &set).is_ok() { allowed()? } else { Vec::new() };
    match cpus.iter().find(|cpu| !granted.contains(cpu)) {
        Some(cpu) => Err(error!(
            InvalidParam,
            "cannot run on CPU {cpu} (-c); the choices: {}",
            describe(&before)
        )),
        None => Ok(()),
    }
}

/// A CPU for the client and one for its own peer: those `given`, and then the best that are left.
pub(crate) fn pair(given: &[usize]) -> Result<[usize; 2]> {
    let allowed = allowed()?;
    match (given, &allowed[..]) {
        (&[client, peer], _) => Ok([client, peer]),
        (&[client], _) | ([], &[client, ..]) => Ok([client, partner(client, &allowed, core)]),
        _ => Err(error!(
            InvalidParam,
            "-c names {} CPUs; with no host it takes two, one for each side",
            given.len()
        )),
    }
}

/// The CPUs that this thread may run on, in order.
pub(crate) fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).or_cannot("read the CPU affinity")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Such as `0-3,8`.
pub(crate) fn describe(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|&low, &high| high.checked_sub(low) == Some(1)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Two threads of one core share its first-level cache, which would flatter shared memory.
fn partner<C: PartialEq>(cpu: usize, allowed: &[usize], core: impl Fn(usize) -> C) -> usize {
    let mut others = allowed.iter().copied().filter(|&other| other != cpu);
    others.clone().find(|&other| core(other) != core(cpu)).or(others.next()).unwrap_or(cpu)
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
        assert_eq!(partner(0, &[0, 1, 2, 3], core), 2);
        assert_eq!(partner(0, &[0, 1], core), 1);
        assert_eq!(partner(5, &[5], core), 5);
    }

    #[test]
    fn runs_become_ranges() {
        assert_eq!(describe(&[0, 1, 2, 3, 8, 10, 11]), "0-3,8,10-11");
    }
}
