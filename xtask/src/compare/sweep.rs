//! Latency and bandwidth at every size, with UCX's driver on both libraries, in search of cliffs.

use std::fs;

use anyhow::Result;

use super::bench::{Bench, alternate};
use super::perftest::{Program, Reading, Run, usable};
use super::plot::{self, Panel};
use super::report::{self, Report, against_first};
use super::statistics::{Quantity, SpeedUp, median};

/// The sweep has fewer runs than the other parts, since each run covers every size.
const RUNS: u32 = 6;

/// The report names each size whose ratio is below this.
const LEVEL: f64 = 0.95;

struct Transport {
    case: &'static str,
    title: &'static str,
    setting: &'static str,
    /// The most iterations at one size, for latency and for bandwidth.
    iterations: [u64; 2],
    /// The most bytes to send at one size, which limits the iterations of large messages.
    volume: u64,
}

const TRANSPORTS: [Transport; 2] = [
    Transport {
        case: "sweep-shm",
        title: "shared memory",
        setting: "sm",
        iterations: [50_000, 400_000],
        volume: 256 << 20,
    },
    Transport {
        case: "sweep-tcp",
        title: "TCP",
        setting: "tcp",
        iterations: [2000, 10_000],
        volume: 64 << 20,
    },
];

/// One quantity at each size.
struct Curve {
    quantity: Quantity,
    points: Vec<Point>,
}

struct Point {
    size: u64,
    /// UCX's figures, and then ours.
    runs: [Vec<f64>; 2],
}

pub(super) fn names() -> Vec<&'static str> {
    TRANSPORTS.iter().map(|transport| transport.case).collect()
}

pub(super) fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut sizes = bench.sizes.clone();
    if sizes.is_empty() {
        sizes.extend((0..=26).map(|power| 1 << power));
    }
    sizes.sort_unstable();
    sizes.dedup();

    let mut panels = Vec::new();
    for transport in TRANSPORTS.iter().filter(|transport| bench.wants(transport.case)) {
        report.section(&format!("Every size on {}", transport.title), bench.runs(RUNS))?;
        let curve = |quantity| transport.curve(bench, quantity, &sizes);
        let curves = curve(Quantity::Latency).and_then(|it| Ok([it, curve(Quantity::Bandwidth)?]));
        if let Some(curves) = report.keep(transport.case, curves) {
            tabulate(report, &curves)?;
            panels.extend(curves.map(|curve| curve.panel(transport.title)));
        }
    }
    if panels.is_empty() {
        return Ok(());
    }
    fs::write(report.folder.join("sweep.svg"), plot::draw(&panels)?)?;
    report.line("\n![Latency and bandwidth against the size of a message](sweep.svg)")
}

fn tabulate(report: &mut Report, [latency, bandwidth]: &[Curve; 2]) -> Result<()> {
    let columns = ["UCX, µs", "ucx-rs, µs", "Speed-up", "UCX, MB/s", "ucx-rs, MB/s", "Speed-up"];
    report.table(&["Size"], &columns)?;
    for (ping, flood) in latency.points.iter().zip(&bandwidth.points) {
        let mut cells = vec![report::size(ping.size)];
        cells.extend(against_first(Quantity::Latency, &ping.runs));
        cells.extend(against_first(Quantity::Bandwidth, &flood.runs));
        report.row(&cells)?;
    }
    report.line(&format!("\nRatios below {LEVEL}, in bold where the whole interval is:\n"))?;
    for (what, found) in [
        ("Latency beside UCX", latency.behind_ucx()),
        ("Bandwidth beside UCX", bandwidth.behind_ucx()),
        ("Bandwidth beside our own at the size before", bandwidth.dips()),
    ] {
        let list = if found.is_empty() { "none".to_owned() } else { found.join("; ") };
        report.line(&format!("- {what}: {list}."))?;
    }
    Ok(())
}

impl Transport {
    /// A batch file runs all sizes in one pair of processes.
    fn curve(&self, bench: &Bench, quantity: Quantity, sizes: &[u64]) -> Result<Curve> {
        let (test, most) = match quantity {
            Quantity::Latency => ("-t tag_lat", self.iterations[0]),
            _ => ("-t tag_bw", self.iterations[1]),
        };
        let line = |&size: &u64| {
            let iterations = bench.iterations((self.volume / size).clamp(4, most));
            format!("{size} -s {size} -n {iterations} -w {}\n", iterations.div_ceil(8))
        };
        let batch = bench.scratch.path().join("sizes");
        fs::write(&batch, sizes.iter().map(line).collect::<String>())?;

        let batch = batch.display().to_string();
        let runs = [Program::Ucx, Program::Preloaded]
            .map(|it| Run::new(it, test).with(["-b", &batch]).set("UCX_TLS", self.setting));
        let results = alternate(bench.runs(RUNS), &runs, |run| run.readings(bench, sizes.len()))?;
        let point = |(index, &size)| {
            let figures = |runs: &Vec<Vec<Reading>>| -> Result<_> {
                runs.iter().map(|run| usable(figure(run[index], quantity, size))).collect()
            };
            Ok(Point { size, runs: [figures(&results[0])?, figures(&results[1])?] })
        };
        Ok(Curve { quantity, points: sizes.iter().enumerate().map(point).collect::<Result<_>>()? })
    }
}

/// The CSV has two decimals of the bandwidth and none of the rate, so for small messages the rate
/// has more digits.
fn figure(reading: Reading, quantity: Quantity, size: u64) -> f64 {
    match quantity {
        Quantity::Latency => reading.latency,
        _ if size < 8192 => reading.rate * 1e6 * size as f64 / f64::from(1 << 20),
        _ => reading.bandwidth,
    }
}

impl Curve {
    fn behind_ucx(&self) -> Vec<String> {
        let judge = |Point { size, runs: [ucx, ours] }: &Point| {
            finding(*size, self.quantity.speed_up(ucx, ours))
        };
        self.points.iter().filter_map(judge).collect()
    }

    /// Lists the dips in our curve. UCX's ratio is given too, since a dip in both is more likely
    /// due to a cache's size than to a protocol.
    fn dips(&self) -> Vec<String> {
        let judge = |(before, point): (&Point, &Point)| {
            let [ucx, ours] =
                [0, 1].map(|it| self.quantity.speed_up(&before.runs[it], &point.runs[it]));
            Some(format!("{}, where UCX has {:.2}", finding(point.size, ours)?, ucx.estimate))
        };
        self.points.iter().zip(self.points.iter().skip(1)).filter_map(judge).collect()
    }

    fn panel(self, transport: &str) -> Panel {
        let name = if self.quantity == Quantity::Latency { "Latency" } else { "Bandwidth" };
        let point = |point: &Point| (point.size, point.runs.each_ref().map(|runs| median(runs)));
        Panel {
            title: format!("{name} on {transport}, {}", self.quantity.unit()),
            points: self.points.iter().map(point).collect(),
        }
    }
}

fn finding(size: u64, ratio: SpeedUp) -> Option<String> {
    let mark = if ratio.is_clearly_below(LEVEL) { "**" } else { "" };
    (ratio.estimate < LEVEL).then(|| format!("{mark}{}{mark} at {ratio}", report::size(size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve(quantity: Quantity, points: &[(u64, f64, [f64; 4])]) -> Curve {
        let point = |&(size, ucx, ours): &(u64, f64, [f64; 4])| Point {
            size,
            runs: [vec![ucx; 4], ours.to_vec()],
        };
        Curve { quantity, points: points.iter().map(point).collect() }
    }

    #[test]
    fn slow_sizes_are_named_and_clear_ones_stand_out() {
        let points = [(1, 1.0, [1.04; 4]), (2, 1.0, [2.0; 4]), (4, 1.0, [2.0, 2.0, 2.0, 0.5])];
        assert_eq!(
            curve(Quantity::Latency, &points).behind_ucx(),
            ["**2 B** at 0.50 (0.50–0.50)", "4 B at 0.50 (0.50–2.00)"]
        );
    }

    #[test]
    fn a_dip_is_named_even_far_ahead_of_ucx() {
        let points = [(1024, 1.0, [10.0; 4]), (2048, 2.0, [8.0; 4]), (4096, 1.0, [7.9; 4])];
        let curve = curve(Quantity::Bandwidth, &points);
        assert_eq!(curve.dips(), ["**2 KiB** at 0.80 (0.80–0.80), where UCX has 2.00"]);
        assert!(curve.behind_ucx().is_empty());
    }

    #[test]
    fn bandwidth_comes_from_the_column_with_more_digits() {
        let reading = Reading { latency: 1.0, bandwidth: 0.13, rate: 0.131072 };
        assert!((figure(reading, Quantity::Bandwidth, 1) - 0.125).abs() < 1e-9);
        assert_eq!(figure(reading, Quantity::Bandwidth, 1 << 20), 0.13);
    }
}
