//! UCX's arithmetic: from what the meters show to the columns of a row.

use crate::base::{Interval, Reading};

#[derive(Clone, Copy, Debug)]
pub(super) struct Figures {
    /// The iterations of one thread.
    pub iterations: u64,
    /// The latency in microseconds, at the rank of `-R`.
    pub percentile: f64,
    pub recent: Speed,
    pub overall: Speed,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Speed {
    /// Microseconds for one message.
    pub latency: f64,
    /// Units of 2²⁰ bytes a second.
    pub bandwidth: f64,
    /// Messages a second.
    pub rate: f64,
}

/// The shape of an iteration. A ping-pong has two legs, so its latency is half of its round trip,
/// and its rates count both directions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Iteration {
    pub legs: u32,
    pub size: usize,
}

impl Iteration {
    /// The row for one or more `threads`. `percentile` is in seconds for an iteration.
    pub(super) fn figures(self, threads: &[Reading], percentile: f64) -> Figures {
        Figures {
            iterations: threads.iter().map(|it| it.overall.iterations).max().unwrap_or(0),
            percentile: self.latency(percentile),
            recent: self.speed(threads.iter().map(|reading| reading.recent)),
            overall: self.speed(threads.iter().map(|reading| reading.overall)),
        }
    }

    /// Microseconds for one message, from `seconds` for an iteration.
    pub(super) fn latency(self, seconds: f64) -> f64 {
        seconds * 1e6 / f64::from(self.legs)
    }

    /// The threads' rates add up, and their latencies are averaged.
    pub(super) fn speed(self, threads: impl ExactSizeIterator<Item = Interval>) -> Speed {
        let (count, mut speed) = (threads.len() as f64, Speed::default());
        for Interval { iterations, seconds } in threads {
            speed.rate += iterations as f64 * f64::from(self.legs) / seconds;
            speed.latency += self.latency(seconds / iterations as f64) / count;
        }
        Speed { bandwidth: speed.rate * self.size as f64 / f64::from(1 << 20), ..speed }
    }
}

impl Figures {
    /// Formats the row with the order and the precision of UCX's columns.
    pub(super) fn cells(&self) -> [String; 8] {
        let Self { iterations, percentile, recent, overall } = self;
        [
            iterations.to_string(),
            format!("{percentile:.3}"),
            format!("{:.3}", recent.latency),
            format!("{:.3}", overall.latency),
            format!("{:.2}", recent.bandwidth),
            format!("{:.2}", overall.bandwidth),
            format!("{:.0}", recent.rate),
            format!("{:.0}", overall.rate),
        ]
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in super::super) const READING: Reading = Reading {
        recent: Interval { iterations: 100_000, seconds: 0.5 },
        overall: Interval { iterations: 1_000_000, seconds: 4.0 },
    };

    fn row(legs: u32, threads: &[Reading]) -> String {
        Iteration { legs, size: 1024 }.figures(threads, 3e-6).cells().join(",")
    }

    #[test]
    fn a_ping_pong_counts_both_directions() {
        assert_eq!(row(1, &[READING]), "1000000,3.000,5.000,4.000,195.31,244.14,200000,250000");
        assert_eq!(row(2, &[READING]), "1000000,1.500,2.500,2.000,390.62,488.28,400000,500000");
    }

    #[test]
    fn threads_add_their_rates_and_average_their_latencies() {
        let faster =
            Reading { overall: Interval { iterations: 1_000_000, seconds: 1.0 }, ..READING };
        let expected = "1000000,3.000,5.000,2.500,390.62,1220.70,400000,1250000";
        assert_eq!(row(1, &[READING, faster]), expected);
    }
}
