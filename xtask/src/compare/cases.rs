//! The main tables: UCX's driver on both libraries, and our driver, on the same tests.

use anyhow::Result;

use super::bench::{Bench, RUNS, alternate};
use super::perftest::{Program, Run};
use super::report::{Report, against_first};
use super::statistics::Quantity::{self, Bandwidth, Latency, Rate};

/// One test on one transport.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub name: &'static str,
    /// The benchmark's arguments after `-t`.
    pub test: &'static str,
    pub quantity: Quantity,
    iterations: u64,
    warm_up: u64,
}

const SHARED_MEMORY: [Case; 12] = [
    case("shm-uct-put-lat", "put_lat -x posix -d memory", Latency, 300_000, 10_000),
    case("shm-put-lat", "ucp_put_lat", Latency, 300_000, 10_000),
    case("shm-tag-lat", "tag_lat", Latency, 300_000, 10_000),
    case("shm-am-lat", "ucp_am_lat", Latency, 300_000, 10_000),
    case("shm-stream-lat", "stream_lat", Latency, 300_000, 10_000),
    case("shm-tag-lat-1k", "tag_lat -s 1024", Latency, 100_000, 10_000),
    case("shm-tag-rate", "tag_bw", Rate, 3_000_000, 10_000),
    case("shm-am-rate", "ucp_am_bw", Rate, 3_000_000, 10_000),
    case("shm-tag-bw-8k", "tag_bw -s 8192", Bandwidth, 100_000, 10_000),
    case("shm-tag-bw-64k", "tag_bw -s 65536", Bandwidth, 20_000, 10_000),
    case("shm-tag-bw-1m", "tag_bw -s 1048576", Bandwidth, 1500, 100),
    case("shm-tag-bw-64m", "tag_bw -s 67108864", Bandwidth, 30, 2),
];

const TCP: [Case; 7] = [
    case("tcp-tag-lat", "tag_lat", Latency, 15_000, 2000),
    case("tcp-put-lat", "ucp_put_lat", Latency, 8000, 1000),
    case("tcp-tag-rate", "tag_bw", Rate, 200_000, 10_000),
    case("tcp-put-rate", "ucp_put_bw", Rate, 100_000, 10_000),
    case("tcp-tag-bw-64k", "tag_bw -s 65536", Bandwidth, 10_000, 500),
    case("tcp-tag-bw-1m", "tag_bw -s 1048576", Bandwidth, 1000, 100),
    case("tcp-get-bw-1m", "ucp_get -s 1048576", Bandwidth, 500, 50),
];

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Ucx,
    Preloaded,
    Ours,
    UserMemory,
}

pub(super) fn names() -> Vec<&'static str> {
    SHARED_MEMORY.iter().chain(&TCP).map(|case| case.name).collect()
}

pub(super) fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    table(bench, report, "Shared memory (`UCX_TLS=sm`)", &SHARED_MEMORY)?;
    table(bench, report, "TCP over loopback (`UCX_TLS=tcp`)", &TCP)
}

/// Measures the chosen ones among `cases` beside UCX.
pub(super) fn table(bench: &Bench, report: &mut Report, title: &str, cases: &[Case]) -> Result<()> {
    let cases: Vec<_> = cases.iter().filter(|case| bench.wants(case.name)).collect();
    if cases.is_empty() {
        return Ok(());
    }
    let mut columns = vec!["UCX", "UCX's driver on ucx-rs", "Speed-up", "Our driver", "Speed-up"];
    if cases.iter().any(|case| case.quantity == Bandwidth) {
        columns.extend(["With `--user-memory`", "Speed-up"]);
    }
    report.section(title, bench.runs(RUNS))?;
    report.table(&["`-t`", "Unit"], &columns)?;
    for case in cases {
        if let Some(mut cells) = report.keep(case.name, case.cells(bench)) {
            cells.resize(columns.len(), String::new());
            let labels = vec![format!("`{}`", case.test), case.quantity.unit().to_owned()];
            report.row(&[labels, cells].concat())?;
        }
    }
    Ok(())
}

pub(super) const fn case(
    name: &'static str,
    test: &'static str,
    quantity: Quantity,
    iterations: u64,
    warm_up: u64,
) -> Case {
    Case { name, test, quantity, iterations, warm_up }
}

impl Case {
    /// The value of `UCX_TLS`.
    pub(super) fn transports(&self) -> &'static str {
        if self.name.contains("tcp-") { "tcp" } else { "sm" }
    }

    /// A run with the default transports.
    pub(super) fn unrestricted(&self, bench: &Bench, program: Program) -> Run {
        let [iterations, warm_up] = [self.iterations, self.warm_up].map(|it| bench.iterations(it));
        Run::new(program, &format!("-t {} -n {iterations} -w {warm_up}", self.test))
    }

    pub(super) fn run(&self, bench: &Bench, program: Program) -> Run {
        self.unrestricted(bench, program).set("UCX_TLS", self.transports())
    }

    fn cells(&self, bench: &Bench) -> Result<Vec<String>> {
        // UCX's driver runs a transport's own tests without entering libucp.
        let preloads = !self.name.contains("-uct-");
        let mut contenders = vec![Contender::Ucx];
        contenders.extend(preloads.then_some(Contender::Preloaded));
        contenders.push(Contender::Ours);
        contenders.extend((self.quantity == Bandwidth).then_some(Contender::UserMemory));
        let results = alternate(bench.runs(RUNS), &contenders, |&it| self.figure(bench, it))?;
        let mut cells = against_first(self.quantity, &results);
        if !preloads {
            cells.splice(1..1, [String::new(), String::new()]);
        }
        Ok(cells)
    }

    fn figure(&self, bench: &Bench, contender: Contender) -> Result<f64> {
        let figure = |run: Run| run.figure(bench, self.quantity);
        let run = |program| self.run(bench, program);
        match contender {
            // Larger segments are a well-known way to speed UCX up on TCP, so UCX is also run with
            // them.
            Contender::Ucx if self.quantity == Bandwidth && self.transports() == "tcp" => {
                let tuned = run(Program::Ucx).set("UCX_TCP_TX_SEG_SIZE", "1M");
                let tuned = figure(tuned.set("UCX_TCP_RX_SEG_SIZE", "1M"))?;
                Ok(self.quantity.better(figure(run(Program::Ucx))?, tuned))
            }
            Contender::Ucx => figure(run(Program::Ucx)),
            Contender::Preloaded => figure(run(Program::Preloaded)),
            Contender::Ours => figure(run(Program::Ours)),
            Contender::UserMemory => figure(run(Program::Ours).with(["--user-memory"])),
        }
    }
}
