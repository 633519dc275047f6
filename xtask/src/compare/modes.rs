//! What a way of using the library costs: sleeping, the default transports, and the safe API.

use anyhow::Result;

use super::bench::{Bench, RUNS, alternate};
use super::cases::{self, Case, case};
use super::perftest::{Program, Run};
use super::report::{Report, against_first};
use super::statistics::Quantity::{Bandwidth, Latency, Rate};

const SLEEPING_ON_SHARED_MEMORY: [Case; 2] = [
    case("sleep-shm-tag-lat", "tag_lat -I -E sleep", Latency, 10_000, 1000),
    case("sleep-shm-tag-rate", "tag_bw -I -E sleep", Rate, 500_000, 10_000),
];

const SLEEPING_ON_TCP: [Case; 2] = [
    case("sleep-tcp-tag-lat", "tag_lat -I -E sleep", Latency, 5000, 500),
    case("sleep-tcp-tag-rate", "tag_bw -I -E sleep", Rate, 100_000, 10_000),
];

const DEFAULT_TRANSPORTS: [Case; 3] = [
    case("default-tag-lat", "tag_lat", Latency, 300_000, 10_000),
    case("default-tag-rate", "tag_bw", Rate, 3_000_000, 10_000),
    case("default-tag-bw-1m", "tag_bw -s 1048576", Bandwidth, 1500, 100),
];

const SAFE_API: [Case; 3] = [
    case("safe-tag-lat", "tag_lat", Latency, 300_000, 10_000),
    case("safe-tag-rate", "tag_bw", Rate, 3_000_000, 10_000),
    case("safe-tag-bw-1m", "tag_bw -s 1048576", Bandwidth, 1500, 100),
];

pub(super) fn names() -> Vec<&'static str> {
    let all = [&SLEEPING_ON_SHARED_MEMORY[..], &SLEEPING_ON_TCP, &DEFAULT_TRANSPORTS, &SAFE_API];
    all.into_iter().flatten().map(|case| case.name).collect()
}

pub(super) fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    cases::table(bench, report, "Sleeping, on shared memory", &SLEEPING_ON_SHARED_MEMORY)?;
    cases::table(bench, report, "Sleeping, on TCP", &SLEEPING_ON_TCP)?;

    let title = "The default transports, in our driver";
    table(bench, report, title, ["`UCX_TLS=sm`", "Default"], &DEFAULT_TRANSPORTS, |case| {
        case.unrestricted(bench, Program::Ours)
    })?;
    let title = "The safe Rust API, on shared memory";
    table(bench, report, title, ["`ucp::raw`", "`--safe-api`"], &SAFE_API, |case| {
        case.run(bench, Program::Ours).with(["--safe-api"])
    })
}

/// Measures a `variant` of each chosen case beside its plain run in our driver.
fn table(
    bench: &Bench,
    report: &mut Report,
    title: &str,
    columns: [&str; 2],
    cases: &[Case],
    variant: impl Fn(&Case) -> Run,
) -> Result<()> {
    let cases: Vec<_> = cases.iter().filter(|case| bench.wants(case.name)).collect();
    if cases.is_empty() {
        return Ok(());
    }
    report.section(title, bench.runs(RUNS))?;
    report.table(&["`-t`", "Unit"], &[columns[0], columns[1], "Speed-up"])?;
    for case in cases {
        let runs = [case.run(bench, Program::Ours), variant(case)];
        let results = alternate(bench.runs(RUNS), &runs, |run| run.figure(bench, case.quantity));
        if let Some(results) = report.keep(case.name, results) {
            let labels = vec![format!("`{}`", case.test), case.quantity.unit().to_owned()];
            report.row(&[labels, against_first(case.quantity, &results)].concat())?;
        }
    }
    Ok(())
}
