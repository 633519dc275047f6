//! The heading, and UCX's table and CSV with their arithmetic.

use ucs::Result;

use crate::catalog::{Layer, Pattern};
use crate::meter::{Reading, Span};
use crate::parameters::Parameters;
use crate::{affinity, console};

const GROUPS: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";
const COLUMNS: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";

/// The flags that shape the output.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Style {
    pub rank: f64,
    pub final_only: bool,
    pub csv: bool,
    pub separators: bool,
    pub with_protocol: bool,
}

/// What a run turned out to use, once the sides were connected.
#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    pub transport: String,
    pub device: String,
    pub protocol: String,
    /// Whether a transport test runs on `ucp`, for want of the operation in the transport.
    pub fell_back: bool,
    /// The client's and the server's.
    pub cpus: [Vec<usize>; 2],
}

/// The output of one run.
pub(crate) struct Report<'a> {
    pub parameters: &'a Parameters,
    pub route: &'a Route,
    pub style: Style,
}

impl Report<'_> {
    pub(crate) fn print_heading(&self) -> Result<()> {
        if self.style.csv {
            console::note(summary(self.parameters, self.route));
            return console::print(self.csv_header());
        }
        console::print(self.description() + &self.table_header())
    }

    pub(crate) fn print_row(&self, reading: Reading, is_final: bool) -> Result<()> {
        console::print(self.row(reading, is_final))
    }

    fn description(&self) -> String {
        let Self { parameters, route, .. } = *self;
        let api = match parameters.test.layer {
            Layer::Transport if route.fell_back => format!("protocol layer: {}", excuse(route)),
            Layer::Transport => "transport layer".to_owned(),
            Layer::Protocol => "protocol layer".to_owned(),
        };
        let [client, server] = route.cpus.each_ref().map(|cpus| affinity::describe(cpus));
        let lines = [
            ("API:", api),
            ("Test:", format!("{} ({})", parameters.test.title, parameters.test.name)),
            ("Transport:", route.transport.clone()),
            ("Device:", route.device.clone()),
            ("Protocol:", route.protocol.clone()),
            ("Message size:", parameters.size.to_string()),
            ("Window size:", parameters.window.to_string()),
            ("Payloads:", if parameters.checked { "checked" } else { "not checked" }.to_owned()),
            ("CPUs:", format!("client {client}, server {server}")),
        ];
        let lines = lines.map(|(label, value)| format!("| {label:14}{value:90} |\n"));
        format!("+{}+\n{}", "-".repeat(GROUPS.len() - 2), lines.concat())
    }

    fn table_header(&self) -> String {
        let is_overhead = self.parameters.test.pattern == Pattern::OneWay;
        let times = if is_overhead { "overhead (usec)" } else { "latency (usec)" };
        let stage = if self.style.final_only { "Test" } else { "Stage" };
        let percentile = format!("{}%ile", self.rank());
        format!(
            "{GROUPS}\n\
             |              |              |{times:^30}|   bandwidth (MB/s)  |  message rate (msg/s) |\n\
             {COLUMNS}\n\
             |{stage:^14}| # iterations |{percentile:^10}| average | overall |  average |  overall |  average  |  overall  |\n\
             {COLUMNS}\n"
        )
    }

    fn csv_header(&self) -> String {
        format!(
            "iterations,{}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr{}\n",
            self.rank(),
            if self.style.with_protocol { ",protocol" } else { "" }
        )
    }

    /// One decimal, as in UCX, unless that would turn 99.99 into 100.0.
    fn rank(&self) -> String {
        format!("{:?}", self.style.rank)
    }

    fn row(&self, reading: Reading, is_final: bool) -> String {
        let Self { route, style, .. } = *self;
        let mut cells = self.cells(reading);
        let protocol = style
            .with_protocol
            .then(|| format!("{} on {}/{}", route.protocol, route.transport, route.device));
        if style.csv {
            let protocol = protocol.map(|text| format!(",{}", text.replace([',', '"'], "")));
            return format!("{}{}\n", cells.join(","), protocol.unwrap_or_default());
        }
        if style.separators {
            cells = cells.map(|cell| separate_thousands(&cell));
        }
        let stage = match is_final {
            _ if style.final_only => "",
            true => "Final:",
            false => "[thread 0]",
        };
        let widths = [17, 10, 9, 9, 11, 10, 11, 11];
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!(" {cell:>width$}"));
        let protocol = protocol.map(|text| format!("  {text}")).unwrap_or_default();
        format!("{stage:10}{}{protocol}\n", cells.collect::<String>())
    }

    /// A ping-pong's latency is half of its round trip, and its rates count both directions.
    fn cells(&self, Reading { percentile, recent, overall }: Reading) -> [String; 8] {
        let legs = f64::from(self.parameters.test.legs());
        let rate = |span: Span| span.iterations as f64 * legs / span.seconds;
        let latency = |span| format!("{:.3}", 1e6 / rate(span));
        let mebibytes = self.parameters.size as f64 / f64::from(1 << 20);
        let bandwidth = |span| format!("{:.2}", rate(span) * mebibytes);
        [
            overall.iterations.to_string(),
            format!("{:.3}", percentile * 1e6 / legs),
            latency(recent),
            latency(overall),
            bandwidth(recent),
            bandwidth(overall),
            format!("{:.0}", rate(recent)),
            format!("{:.0}", rate(overall)),
        ]
    }
}

/// The heading in one line, for where there is no table.
pub(crate) fn summary(parameters: &Parameters, route: &Route) -> String {
    let Parameters { test, size, .. } = parameters;
    let Route { transport, device, protocol, .. } = route;
    let excuse = if route.fell_back { format!(" ({})", excuse(route)) } else { String::new() };
    format!("{} of {size} bytes: {protocol} on {transport}/{device}{excuse}", test.name)
}

fn excuse(route: &Route) -> String {
    format!("{} lacks this operation, so the test runs on ucp's emulation", route.transport)
}

fn separate_thousands(number: &str) -> String {
    let mut text = number.to_owned();
    let whole = number.find('.').unwrap_or(number.len());
    (1..whole).rev().skip(2).step_by(3).for_each(|position| text.insert(position, ','));
    text
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::arguments::Arguments;
    use crate::catalog::Test;

    const READING: Reading = Reading {
        percentile: 3e-6,
        recent: Span { iterations: 100_000, seconds: 0.5 },
        overall: Span { iterations: 1_000_000, seconds: 4.0 },
    };

    fn render(test: &str, flags: &str, part: impl Fn(&Report<'_>) -> String) -> String {
        let arguments = Arguments::parse_from(format!("ucx-perftest {flags}").split(' '));
        let parameters = &arguments.parameters(Test::named(test).unwrap());
        let (transport, device, protocol) = ("shm".into(), "memory".into(), "a, b".into());
        let route = &Route { transport, device, protocol, ..Route::default() };
        part(&Report { parameters, route, style: arguments.style() })
    }

    #[test]
    fn a_ping_pong_counts_both_directions() {
        let row = |test| render(test, "-s 1K -v", |report| report.row(READING, true));
        assert_eq!(row("tag_bw"), "1000000,3.000,5.000,4.000,195.31,244.14,200000,250000\n");
        assert_eq!(row("ucp_get"), row("tag_bw"));
        assert_eq!(row("tag_lat"), "1000000,1.500,2.500,2.000,390.62,488.28,400000,500000\n");
    }

    #[test]
    fn csv_has_ucxs_header_and_a_constant_number_of_columns() {
        let header = |flags| render("tag_bw", flags, |report| report.csv_header());
        assert_eq!(
            header("-v"),
            "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
        );
        assert!(header("-R 99.99").starts_with("iterations,99.99_percentile_lat,"));
        for (flags, is_final) in [("-v", false), ("-v -N", true), ("-v -X", false)] {
            let row = render("tag_bw", flags, |report| report.row(READING, is_final));
            assert_eq!(row.split(',').count(), header(flags).split(',').count(), "{row}");
        }
    }

    #[test]
    fn the_table_has_ucxs_layout() {
        assert_eq!(
            render("tag_bw", "-s 1K", |report| report.row(READING, true)),
            "Final:               1000000      3.000     5.000     4.000      195.31     244.14      200000      250000\n"
        );
        let row = render("tag_bw", "-s 1M -N -X", |report| report.row(READING, false));
        assert_eq!(
            row.split_whitespace().collect::<Vec<_>>().join(" "),
            "[thread 0] 1,000,000 3.000 5.000 4.000 200,000.00 250,000.00 200,000 250,000 a, b on shm/memory"
        );
        for (test, title) in [("put_lat", "latency"), ("get", "latency"), ("get_bw", "overhead")] {
            let heading =
                render(test, "-f", |report| report.description() + &report.table_header());
            assert!(heading.contains(&format!("{title} (usec)")), "{heading}");
            assert!(heading.lines().all(|line| line.len() == COLUMNS.len()), "{heading}");
        }
    }
}
