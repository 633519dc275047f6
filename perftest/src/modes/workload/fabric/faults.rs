//! Finding a rail's bad pairs, and the fewest parts that explain them.

use std::collections::{BTreeMap, BTreeSet};

use super::survey::{Fault, Host, Matrix, Pair, Rail};

/// A latency is high if it is this many times the normal one, and also [`LATENCY_MARGIN_US`] more.
const LATENCY_FACTOR: f64 = 3.0;
/// A few more switches on the way, or a process that had to be woken, stay within this margin.
const LATENCY_MARGIN_US: f64 = 100.0;

/// However busy its hosts are, a pair is excused at most this part of its bandwidth.
const MOST_CPU_WAIT: f64 = 0.8;

/// The figures that the best quarter of a rail's pairs reach. The median would not do: one slow
/// host among four is in half of the pairs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    pub latency_us: f64,
    pub bytes_per_second: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Unmeasured,
    Good,
    /// Slow, but by no more than its processes' waits for a CPU explain.
    Excused,
    Bad(Fault),
}

pub(super) struct Faults {
    pub norm: Option<Norm>,
    pub bad: BTreeMap<Pair, Fault>,
    pub measured: usize,
    pub excused: usize,
    cells: Vec<Vec<Cell>>,
}

/// One cause, and the bad pairs that it explains.
#[derive(Debug)]
pub(super) struct Cause {
    pub part: Part,
    pub fault: Fault,
    pub pairs: Vec<Pair>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Part {
    Rail,
    /// Hosts that are well among themselves, as behind one switch.
    Group(Vec<usize>),
    Device(usize),
    Link(Pair),
}

impl Norm {
    fn of(rail: &Rail) -> Option<Self> {
        let quartile = |matrix: &Matrix, sign: f64| {
            let mut all: Vec<_> = matrix.iter().flatten().flatten().map(|it| it * sign).collect();
            let position = all.len().checked_sub(1)? / 4;
            Some(*all.select_nth_unstable_by(position, f64::total_cmp).1 * sign)
        };
        let latency_us = quartile(&rail.latency_us, 1.0)?;
        Some(Self { latency_us, bytes_per_second: quartile(&rail.bytes_per_second, -1.0)? })
    }

    /// Judges a pair's figures. A pair is slow if it has less than `share` of the bandwidth.
    fn judge(self, latency_us: f64, bytes_per_second: f64, share: f64) -> Option<Fault> {
        let limit = (LATENCY_FACTOR * self.latency_us).max(self.latency_us + LATENCY_MARGIN_US);
        if bytes_per_second < share * self.bytes_per_second {
            return Some(Fault::Slow);
        }
        (latency_us > limit).then_some(Fault::HighLatency)
    }
}

impl Faults {
    pub(super) fn find(rail: &Rail, hosts: &[Host], share: f64) -> Self {
        let cells = vec![vec![Cell::Unmeasured; hosts.len()]; hosts.len()];
        let mut found =
            Self { norm: Norm::of(rail), bad: BTreeMap::new(), measured: 0, excused: 0, cells };
        for a in 0..hosts.len() {
            for b in a + 1..hosts.len() {
                let cell = match found.judge(rail, [a, b], share) {
                    Cell::Unmeasured => continue,
                    // A host that is lost explains its failures, and cannot be measured again.
                    Cell::Bad(fault)
                        if fault != Fault::Corrupt
                            && (hosts[a].lost.is_some() || hosts[b].lost.is_some()) =>
                    {
                        continue;
                    }
                    cell => cell,
                };
                if let Cell::Bad(fault) = cell {
                    found.bad.insert([a, b], fault);
                }
                (found.cells[a][b], found.cells[b][a]) = (cell, cell);
                found.measured += 1;
                found.excused += usize::from(cell == Cell::Excused);
            }
        }
        found
    }

    fn judge(&self, rail: &Rail, pair @ [a, b]: Pair, share: f64) -> Cell {
        let remark = rail.remarks.get(&pair);
        if let Some(failure) = remark.and_then(|it| it.failure.as_ref()) {
            return Cell::Bad(failure.fault);
        }
        let (Some(norm), Some(time), Some(rate)) =
            (self.norm, rail.latency_us[a][b], rail.bandwidth(pair))
        else {
            return Cell::Unmeasured;
        };
        if remark.is_some_and(|remark| remark.path.is_some()) {
            return Cell::Bad(Fault::OtherPath);
        }
        let running =
            1.0 - remark.and_then(|it| it.cpu_wait).unwrap_or(0.0).clamp(0.0, MOST_CPU_WAIT);
        match norm.judge(time * running, rate / running, share) {
            Some(fault) => Cell::Bad(fault),
            None if norm.judge(time, rate, share).is_some() => Cell::Excused,
            None => Cell::Good,
        }
    }

    /// Blames each bad pair on the widest part that is bad throughout, the gravest faults first.
    pub(super) fn causes(&self) -> Vec<Cause> {
        let mut causes = Vec::new();
        for fault in BTreeSet::from_iter(self.bad.values().copied()) {
            let of_this_kind = self.bad.iter().filter(|(_, it)| **it == fault);
            let mut rest: Vec<_> = of_this_kind.map(|(pair, _)| *pair).collect();
            let mut parts = self.groups(fault);
            parts.extend(self.devices(fault, &parts));
            for part in parts {
                let pairs: Vec<_> = rest.extract_if(.., |pair| part.covers(*pair)).collect();
                causes.extend((!pairs.is_empty()).then_some(Cause { part, fault, pairs }));
            }
            causes.extend(rest.into_iter().map(|it| Cause {
                part: Part::Link(it),
                fault,
                pairs: vec![it],
            }));
        }
        causes
    }

    /// Whether a pair has `fault`. A pair with a graver fault shows nothing either way.
    fn has(&self, [a, b]: Pair, fault: Fault) -> Option<bool> {
        match self.cells[a][b] {
            Cell::Good | Cell::Excused => Some(false),
            Cell::Bad(other) if other >= fault => Some(other == fault),
            _ => None,
        }
    }

    /// The sets of hosts that have `fault` toward all others but not among themselves, other than the
    /// largest. If no pair is free of the fault, the rail itself is to blame.
    fn groups(&self, fault: Fault) -> Vec<Part> {
        let count = self.cells.len();
        let (mut unvisited, mut groups) = (Vec::from_iter((0..count).rev()), Vec::new());
        while let Some(first) = unvisited.pop() {
            let (mut group, mut next) = (vec![first], 0);
            while let Some(&host) = group.get(next) {
                group.extend(
                    unvisited.extract_if(.., |it| self.has([host, *it], fault) == Some(false)),
                );
                next += 1;
            }
            group.sort_unstable();
            groups.extend((group.len() > 1).then_some(group));
        }
        if groups.is_empty() && self.bad.values().filter(|it| **it == fault).count() > 2 {
            return vec![Part::Rail];
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
        let is_cut_off = |group: &&Vec<usize>| {
            let across = group.iter().flat_map(|&a| groups[0].iter().map(move |&b| [a, b]));
            let bad = across.filter(|&pair| self.has(pair, fault) == Some(true)).count();
            2 * bad > group.len() * groups[0].len()
        };
        groups.iter().skip(1).filter(is_cut_off).cloned().map(Part::Group).collect()
    }

    /// The devices that have `fault` with at least two partners, and with three quarters of them.
    fn devices(&self, fault: Fault, blamed: &[Part]) -> Vec<Part> {
        let is_bad = |&host: &usize| {
            let pairs = (0..self.cells.len()).map(|other| [host, other]);
            let pairs = pairs.filter(|&pair| !blamed.iter().any(|part| part.covers(pair)));
            let shown: Vec<_> = pairs.filter_map(|pair| self.has(pair, fault)).collect();
            let bad = shown.iter().filter(|it| **it).count();
            bad >= 2 && 4 * bad >= 3 * shown.len()
        };
        let mut counts = BTreeMap::<usize, usize>::new();
        let ends = self.bad.iter().filter(|(_, it)| **it == fault).flat_map(|(pair, _)| pair);
        ends.for_each(|&host| *counts.entry(host).or_default() += 1);
        counts.retain(|_, count| *count >= 2);
        let mut hosts: Vec<_> = counts.keys().copied().filter(is_bad).collect();
        hosts.sort_by_key(|host| std::cmp::Reverse(counts[host]));
        // Where most hosts are bad, the healthy ones have many bad pairs too, but fewer than any partner.
        let is_worst = |host: &usize| {
            let is_partner = |other: usize| self.has([*host, other], fault) == Some(true);
            (0..self.cells.len())
                .any(|other| is_partner(other) && counts.get(&other) < Some(&counts[host]))
        };
        hosts.into_iter().filter(is_worst).map(Part::Device).collect()
    }
}

impl Part {
    fn covers(&self, pair @ [a, b]: Pair) -> bool {
        match self {
            Self::Rail => true,
            Self::Group(hosts) => {
                hosts.binary_search(&a).is_ok() != hosts.binary_search(&b).is_ok()
            }
            Self::Device(host) => a == *host || b == *host,
            Self::Link(link) => *link == pair,
        }
    }
}
