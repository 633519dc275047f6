//! The table of what an idle peer costs, and its bounds.
//!
//! One worker connects to 10, 100 or 1,000 others, one after another. They live in
//! other processes, 125 in each, and exist before the count starts. Each exchanges one message in each direction and then
//! stops progressing.
//!
//! | Column | Meaning |
//! |---|---|
//! | KiB per peer | The growth of the worker's process's private memory, and of all shared memory, whichever side has touched it. From `smaps_rollup`, with huge pages off. Socket buffers and other kernel memory are not counted |
//! | Private KiB at the far end | The growth of the idle workers' private memory. Each has just this one peer, so most of it is what a worker sets up once |
//! | Descriptors per peer | In the worker's process |
//! | Connect | The mean time to swap addresses, make both endpoints and pass a message each way |
//! | Latency ratio | 8-byte tagged ping-pong on the crowded worker, over that on a worker with no other peer |
//!
//! A shared host's latency changes from second to second. So the crowded and the lone pair of workers are in the same two
//! pinned processes, and take turns of about a millisecond, 500 times by default. The table has the median and quartiles of
//! those ratios. The rows with no idle peers show the method's own error.

use std::path::Path;

use anyhow::Result;

use super::{Options, Subject};

const KIB: f64 = 1024.0;
const MOST_SHM_MEMORY: f64 = 64.0 * KIB;
const MOST_SLOWDOWN: f64 = 1.1;
/// How much more a peer may cost when there are more peers. A hash table that has just doubled is
/// half empty.
const MOST_GROWTH: f64 = 2.0;

/// Prints the table, and returns the failures.
pub(super) fn table(program: &Path, subjects: &[Subject], options: &Options) -> Vec<String> {
    println!(
        "\n| Transport | Library | Idle peers | KiB per peer | Private KiB at the far end \
         | Descriptors per peer | Connect, µs per peer | Latency ratio (quartiles) |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    let mut counts = options.peers.clone();
    counts.sort_unstable();
    let mut problems = Vec::new();
    for subject in subjects {
        let mut smaller_crowd = None;
        for &peers in &counts {
            let name = format!("{} | {peers}", subject.cells());
            match Row::measure(program, subject, peers, options.rounds) {
                Ok(row) => {
                    println!("| {name} | {} |", row.cells());
                    if subject.is_ours {
                        let misses = row.misses(subject, smaller_crowd);
                        problems.extend(misses.map(|miss| format!("{name}: {miss}")));
                    }
                    smaller_crowd = row.cost;
                }
                Err(error) => {
                    println!("| {name} | failed | | | | |");
                    problems.push(format!("{name}: {error:#}"));
                }
            }
        }
    }
    problems
}

struct Row {
    /// The cost of a peer, or `None` if there are no peers.
    cost: Option<Cost>,
    /// The quartiles of the crowded pair's latency over the lone pair's.
    ratio: [f64; 3],
}

/// The cost of each peer, in bytes and seconds.
#[derive(Clone, Copy)]
struct Cost {
    /// The memory that is private to the crowded worker's process, plus the shared memory.
    memory: f64,
    far_memory: f64,
    descriptors: f64,
    connect_time: f64,
}

impl Row {
    fn measure(program: &Path, subject: &Subject, peers: u32, rounds: u32) -> Result<Self> {
        let report = subject.run(program, [peers, rounds].map(|number| number.to_string()))?;
        let cost = (peers > 0).then(|| {
            anyhow::Ok(Cost {
                memory: report.number("memory")?,
                far_memory: report.number("far memory")?,
                descriptors: report.number("descriptors")?,
                connect_time: report.number("connect time")?,
            })
        });
        let mut ratios = report.numbers("ratio", rounds)?;
        ratios.sort_by(f64::total_cmp);
        let ratio = [1, 2, 3].map(|quarters| ratios[ratios.len() * quarters / 4]);
        Ok(Self { cost: cost.transpose()?, ratio })
    }

    fn cells(&self) -> String {
        let cost = self.cost.map_or("| | |".to_owned(), |cost| {
            format!(
                "{:.1} | {:.1} | {:.2} | {:.0}",
                cost.memory / KIB,
                cost.far_memory / KIB,
                cost.descriptors,
                cost.connect_time * 1e6
            )
        });
        let [low, median, high] = self.ratio;
        format!("{cost} | {median:.2} ({low:.2}–{high:.2})")
    }

    fn misses(
        &self,
        subject: &Subject,
        smaller_crowd: Option<Cost>,
    ) -> impl Iterator<Item = &'static str> {
        let has_grown = |part: fn(Cost) -> f64| {
            let both = self.cost.zip(smaller_crowd);
            both.is_some_and(|(now, before)| part(now) > MOST_GROWTH * part(before))
        };
        let is_large = self.cost.is_some_and(|cost| cost.memory > MOST_SHM_MEMORY);
        let checks = [
            (self.ratio[1] > MOST_SLOWDOWN, "latency rises by more than 10%"),
            (is_large && subject.transport == "shm", "a peer touches more than 64 KiB"),
            (has_grown(|cost| cost.memory), "memory grows faster than the peers"),
            (has_grown(|cost| cost.descriptors), "descriptors grow faster than the peers"),
            (has_grown(|cost| cost.connect_time), "connect time grows faster than the peers"),
        ];
        checks.into_iter().filter_map(|(is_missed, text)| is_missed.then_some(text))
    }
}
