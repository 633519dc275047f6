//! The resources that this process uses. The figures are meaningful only in a
//! [`Child`](crate::Child), where no other test runs.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

/// Counts the open file descriptors.
pub fn descriptors() -> usize {
    // Listing the folder takes one descriptor itself.
    fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

/// Counts the open file descriptors whose target under `/proc` holds `kind`.
pub fn descriptors_of(kind: &str) -> usize {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
    targets.filter(|target| target.to_string_lossy().contains(kind)).count()
}

/// Counts the shared-memory files that are mapped.
pub fn shared_mappings() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.contains("memfd:"));
    shared.map(|line| line.split_whitespace().nth(4)).collect::<HashSet<_>>().len()
}

/// The bytes that are allocated with `malloc`, including those of plugins.
pub fn heap() -> usize {
    // SAFETY: `mallinfo2` has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// A size in `/proc/self/status`, such as `VmRSS`, in bytes.
pub fn memory(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1));
    size.unwrap().parse::<usize>().unwrap() << 10
}

/// The processor time of all threads so far.
pub fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// A lowered resource limit of this process, which is restored on drop.
pub struct Limit(Resource, Rlimit);

impl Limit {
    /// Sets the soft limit.
    pub fn new(resource: Resource, most: usize) -> Self {
        let earlier = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(most as u64), ..earlier }).unwrap();
        Self(resource, earlier)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).unwrap();
    }
}
