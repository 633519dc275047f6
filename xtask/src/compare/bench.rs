//! What every part measures with: the trees, the CPUs, and the order and length of the runs.

use std::cell::Cell;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use tempfile::TempDir;

use super::Options;
use super::trees::Trees;
use crate::process::output;

/// The runs of each contender, where neither the user nor the part says otherwise.
pub(super) const RUNS: u32 = 10;

pub(super) struct Bench {
    pub trees: Trees,
    /// The CPUs of the server and of the client.
    pub cpus: [usize; 2],
    /// The sizes that the user gave for the sweep.
    pub sizes: Vec<u64>,
    pub scratch: TempDir,
    chosen: Vec<&'static str>,
    runs: Option<u32>,
    percent: u64,
    ports_used: Cell<u16>,
}

impl Bench {
    pub(super) fn new(
        options: &Options,
        trees: Trees,
        cpus: [usize; 2],
        chosen: Vec<&'static str>,
    ) -> Result<Self> {
        let (sizes, runs, percent) = (options.sizes.clone(), options.runs, options.length);
        let (scratch, ports_used) = (TempDir::new()?, Cell::new(0));
        Ok(Self { trees, cpus, sizes, scratch, chosen, runs, percent, ports_used })
    }

    pub(super) fn wants(&self, case: &str) -> bool {
        self.chosen.contains(&case)
    }

    pub(super) fn runs(&self, usual: u32) -> usize {
        self.runs.unwrap_or(usual) as usize
    }

    pub(super) fn iterations(&self, usual: u64) -> u64 {
        (usual * self.percent).div_ceil(100)
    }

    /// A port that no recent run has left a socket on, below those that the kernel hands out.
    pub(super) fn port(&self) -> u16 {
        14000 + self.ports_used.replace((self.ports_used.get() + 1) % 16000)
    }

    /// Describes the host and the contenders in a paragraph.
    pub(super) fn describe(&self) -> Result<String> {
        let mut info = Command::new(self.trees.ucx.join("bin/ucx_info"));
        info.arg("-v");
        let (info, processors) = (output(info)?, std::fs::read_to_string("/proc/cpuinfo")?);
        let version = field(&info, "# Library version").unwrap_or("of unknown version");
        let processor = field(&processors, "model name").unwrap_or(std::env::consts::ARCH);
        let kernel = rustix::system::uname();
        let (kernel, [first, second]) = (kernel.release().to_string_lossy(), self.cpus);
        let length = match self.percent {
            100 => String::new(),
            percent => format!(" Runs have {percent}% of their usual length."),
        };
        Ok(format!(
            "UCX {version} beside ucx-rs, on CPUs {first} and {second} of {processor} under Linux \
             {kernel}.{length}\nFigures are medians. A speed-up above 1 means faster, and has its \
             95% interval in brackets. A MB is 2²⁰ bytes."
        ))
    }
}

/// The CPUs that were given, if they can be used, or else the first two that can.
pub(super) fn cpus(given: &[usize]) -> Result<[usize; 2]> {
    let mask = sched_getaffinity(None)?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect();
    let pair = match (given, &allowed[..]) {
        ([], &[first, second, ..]) | (&[first, second], _) if first != second => [first, second],
        ([], _) => bail!("both sides spin, so they need two CPUs; only {allowed:?} is allowed"),
        _ => bail!("--cpus takes two different CPUs, not {given:?}"),
    };
    ensure!(pair.iter().all(|it| allowed.contains(it)), "--cpus {pair:?} are not in {allowed:?}");
    Ok(pair)
}

/// Measures each contender once in every round, and returns the results of each. A host's speed
/// drifts, so they take turns, and each round starts with the next one.
pub(super) fn alternate<C, T>(
    rounds: usize,
    contenders: &[C],
    mut measure: impl FnMut(&C) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut results: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            results[index].push(measure(&contenders[index])?);
        }
    }
    Ok(results)
}

/// The value in the first line of the form `name: value`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_round_starts_with_the_next_contender() {
        let mut order = String::new();
        let results = alternate(3, &['a', 'b', 'c'], |&name| {
            order.push(name);
            Ok(order.len())
        });
        assert_eq!(results.unwrap(), [[1, 6, 8], [2, 4, 9], [3, 5, 7]]);
        assert_eq!(order, "abcbcacab");
    }

    #[test]
    fn bad_cpus_are_refused() {
        for given in [&[0][..], &[1, 1], &[0, 1, 2], &[0, usize::MAX]] {
            assert!(cpus(given).is_err(), "{given:?}");
        }
    }

    #[test]
    fn a_field_goes_by_its_whole_name() {
        let text = "model\t\t: 2\nmodel name\t: Some CPU\n";
        assert_eq!(field(text, "model name"), Some("Some CPU"));
        assert_eq!(field(text, "name"), None);
    }
}
