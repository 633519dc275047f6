//! Plan files, which `docs/workloads.md` describes.
//!
//! A [`Document`] is a file with its sweeps. It gives a [`Plan`] for each of their combinations.

mod document;
mod flows;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod parse;
mod table;

use std::time::Duration;

use ucp::Config;

pub(crate) use self::document::{Document, Text};
use crate::base::{Layer, Operation, Spacing};
use crate::options::traffic::Completion;

const VERSION: u64 = 1;
pub(crate) const MAX_PROCESSES: u64 = 4096;

/// One run of a plan file.
#[derive(Debug)]
pub(crate) struct Plan {
    pub name: String,
    /// The values that the sweeps have here, each as `key=value`.
    pub labels: Vec<String>,
    pub processes: u32,
    pub timeline: Timeline,
    pub seed: u64,
    pub checked: bool,
    pub allows_unfinished: bool,
    /// The bursts that each thread traces, if a trace is asked for.
    pub trace_length: usize,
    pub patterns: Vec<Pattern>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeline {
    pub warm_up: Duration,
    pub duration: Duration,
    pub cool_down: Duration,
    pub drain: Duration,
}

/// A kind of traffic, with its own threads, contexts and results.
#[derive(Debug)]
pub(crate) struct Pattern {
    pub name: String,
    pub origin: String,
    pub kind: Kind,
    pub flows: Vec<Flow>,
    pub threads: u32,
    pub endpoints: u32,
    pub mix: Vec<MixEntry>,
    /// The most operations that a source has incomplete. A source is a flow or, in a uniform
    /// pattern, all that a thread starts.
    pub window: u64,
    /// For an open loop, each source's operations a second, and their spacing.
    pub arrivals: Option<(f64, Spacing)>,
    pub batch: u64,
    pub completion: Completion,
    pub cpus: Vec<usize>,
    pub layer: Layer,
    /// `UCX_*` settings, without that prefix.
    pub settings: Vec<(&'static str, String)>,
    pub has_separate_queues: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Flows,
    Uniform,
    Incast,
    PingPong,
    Bandwidth,
}

/// One connection, between the threads that have the same index in two processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Flow {
    pub initiator: u32,
    pub target: u32,
    pub thread: u32,
    pub endpoint: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MixEntry {
    pub operation: Operation,
    pub size: usize,
    pub weight: f64,
}

impl Kind {
    const NAMES: [(&str, Self); 5] = [
        ("flows", Self::Flows),
        ("uniform", Self::Uniform),
        ("incast", Self::Incast),
        ("ping-pong", Self::PingPong),
        ("bandwidth", Self::Bandwidth),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

impl Pattern {
    pub(crate) fn ranks(&self) -> Vec<u32> {
        sorted(self.flows.iter().flat_map(|flow| [flow.initiator, flow.target]))
    }

    pub(crate) fn apply(&self, config: &Config) -> Config {
        let mut config = config.clone();
        for (name, value) in &self.settings {
            config.set(name, value);
        }
        config
    }

    pub(crate) fn sources(&self) -> usize {
        match self.kind {
            Kind::Uniform => sorted(self.flows.iter().map(|it| (it.initiator, it.thread))).len(),
            _ => self.flows.len(),
        }
    }

    /// The messages in one operation. A ping-pong's latency is half of its round trip, and its
    /// rates count both directions.
    pub(crate) fn legs(&self) -> u64 {
        if self.kind == Kind::PingPong { 2 } else { 1 }
    }
}

fn sorted<T: Ord>(values: impl Iterator<Item = T>) -> Vec<T> {
    values.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
