//! One run of either benchmark driver, as a pinned server and client, and reading its CSV.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::bench::Bench;
use super::statistics::Quantity;
use crate::clients::await_listener;
use crate::process::Running;

/// Only our library prints this, under `UCX_PROTO_INFO=y`.
pub(super) const PROOF: &str = "#   lane[0]: ";

/// A driver on a library.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Program {
    Ucx,
    /// UCX's driver on our library.
    Preloaded,
    Ours,
}

/// A way to run a test.
#[derive(Clone, Debug)]
pub(super) struct Run {
    program: Program,
    flags: Vec<String>,
    settings: Vec<(&'static str, &'static str)>,
}

/// The overall figures of one test, in the units of [`Quantity`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Reading {
    pub latency: f64,
    pub bandwidth: f64,
    pub rate: f64,
}

/// Checks that preloading works. The loader only warns if it fails, and UCX would then be compared
/// with itself.
pub(super) fn check_preloading(bench: &Bench) -> Result<()> {
    let run = Run::new(Program::Preloaded, "-t tag_lat -n 10 -w 1");
    let printed = run.set("UCX_TLS", "tcp").set("UCX_PROTO_INFO", "y").output(bench);
    let printed = printed.context("UCX's driver does not run on our library")?;
    ensure!(printed.contains(PROOF), "UCX's driver did not take our library:\n{printed}");
    Ok(())
}

impl Run {
    pub(super) fn new(program: Program, flags: &str) -> Self {
        Self { program, flags: Vec::new(), settings: Vec::new() }.with(flags.split_whitespace())
    }

    pub(super) fn with<'a>(mut self, flags: impl IntoIterator<Item = &'a str>) -> Self {
        self.flags.extend(flags.into_iter().map(String::from));
        self
    }

    pub(super) fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    /// Runs one test.
    pub(super) fn figure(&self, bench: &Bench, quantity: Quantity) -> Result<f64> {
        let [reading] = self.readings(bench, 1)?[..] else { unreachable!("it has counted them") };
        usable(match quantity {
            Quantity::Latency => reading.latency,
            Quantity::Bandwidth => reading.bandwidth,
            Quantity::Rate => reading.rate,
        })
    }

    /// Runs `count` tests, as a batch file has them.
    pub(super) fn readings(&self, bench: &Bench, count: usize) -> Result<Vec<Reading>> {
        let printed = self.output(bench).with_context(|| format!("{self:?}"))?;
        let readings = parse(&printed);
        ensure!(readings.len() == count, "{self:?} did not give {count} results:\n{printed}");
        Ok(readings)
    }

    fn output(&self, bench: &Bench) -> Result<String> {
        let port = bench.port();
        let start = |host: Option<&str>, cpu: usize| {
            let mut command = Command::new(match self.program {
                Program::Ucx | Program::Preloaded => bench.trees.ucx.join("bin/ucx_perftest"),
                Program::Ours => bench.trees.ours.join("bin/ucx-perftest"),
            });
            if self.program == Program::Preloaded {
                command.env("LD_PRELOAD", bench.trees.our_library());
            }
            command.args(host).args(&self.flags).envs(self.settings.iter().copied());
            command.args(["-f", "-v", "-p", &port.to_string(), "-c", &cpu.to_string()]);
            Running::start(command)
        };
        let server = start(None, bench.cpus[0])?;
        if let Err(error) = await_listener(port) {
            return Err(error.context(server.finish()?));
        }
        let printed = start(Some("127.0.0.1"), bench.cpus[1])?.output(true, &[])?;
        server.expect(true, &[]).context("the server")?;
        Ok(printed)
    }
}

/// Refuses a figure that cannot be part of a ratio.
pub(super) fn usable(value: f64) -> Result<f64> {
    ensure!(value.is_finite() && value > 0.0, "a run gave the figure {value}");
    Ok(value)
}

/// The rows under the CSV header. Headings and log lines may lie among them.
fn parse(printed: &str) -> Vec<Reading> {
    let mut rows = printed.lines().map(|line| line.split(',').map(str::trim).collect::<Vec<_>>());
    let Some(header) = rows.find(|row| row.contains(&"overall_lat")) else { return Vec::new() };
    let read = |row: Vec<&str>| {
        let column = |name| row[header.iter().position(|&it| it == name)?].parse::<f64>().ok();
        Some(Reading {
            latency: column("overall_lat")?,
            bandwidth: column("overall_bw")?,
            rate: column("overall_mr")? / 1e6,
        })
    };
    rows.filter(|row| row.len() == header.len()).filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str =
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";

    #[test]
    fn the_overall_columns_are_read() {
        let found =
            parse(&format!("tag_lat, shm\n{HEADER}\n 100,0.1,0.2,0.5,1.0,15.25,7,2000000\n"));
        assert_eq!(found, [Reading { latency: 0.5, bandwidth: 15.25, rate: 2.0 }]);
    }

    #[test]
    fn a_batch_has_a_column_of_names_and_may_have_log_lines() {
        let text = format!(
            "sizes,{HEADER}\n1, 9,1,1,2,1,3,1,4\nUCX WARN a,b,c,d,e,f,g,h,i\n\n2, 9,1,1,5,1,6,1,7\n"
        );
        assert_eq!(parse(&text).iter().map(|it| it.latency).collect::<Vec<_>>(), [2.0, 5.0]);
    }

    #[test]
    fn what_is_cut_short_or_absurd_gives_no_figure() {
        for text in ["", "1,2,3", HEADER, &format!("{HEADER}\n100,0.1,0.2"), "overall_lat\n1"] {
            assert_eq!(parse(text), [], "{text}");
        }
        assert!([0.0, -1.0, f64::NAN, f64::INFINITY].into_iter().all(|it| usable(it).is_err()));
    }
}
