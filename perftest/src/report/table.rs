//! The heading, and UCX's table.

use ucs::config::Size;

use super::figures::Figures;
use super::{Style, TestCase, TestRun};
use crate::base::{Layer, Pattern, affinity};
use crate::options::WaitMode;

/// The table's horizontal lines, from the end of the first column.
const GROUPS: &str =
    "+--------------+------------------------------+---------------------+-----------------------+";
const COLUMNS: &str =
    "+--------------+----------+---------+---------+----------+----------+-----------+-----------+";

/// The first column's width in UCX. It grows to hold the names of a batch.
const FIRST_COLUMN: usize = 14;

pub(super) struct Table {
    style: Style,
    first_title: &'static str,
    width: usize,
    titles: String,
}

impl Table {
    /// No row will have a label longer than `widest_label`.
    pub(super) fn new(style: Style, is_batch: bool, widest_label: usize) -> Self {
        let first_title = match style.final_only {
            true if style.sweeps && !is_batch => "Size",
            true => "Test",
            false => "Stage",
        };
        Self { style, first_title, width: widest_label.max(FIRST_COLUMN), titles: String::new() }
    }

    /// The text before a test run's rows. The titles are repeated only when they change.
    pub(super) fn heading(&mut self, case: &TestCase<'_>, test_run: &TestRun) -> String {
        let (mut text, is_batch) = (String::new(), !case.job.names.is_empty());
        if !is_batch && self.titles.is_empty() {
            text += &self.description(case, test_run);
        }
        let titles = self.titles(case);
        if titles != self.titles {
            text += &titles;
            self.titles = titles;
        }
        if is_batch && !self.style.final_only {
            text += &format!("+{:-<1$}{COLUMNS}\n", case.label(test_run.size), self.width);
        }
        text
    }

    pub(super) fn row(&self, label: &str, figures: &Figures, test_run: &TestRun) -> String {
        let mut cells = figures.cells();
        if self.style.separators {
            cells = cells.map(|cell| separate_thousands(&cell));
        }
        // A long label takes its extra width from the column of iterations.
        let first = (self.width + 13).saturating_sub(label.chars().count());
        let widths = [first, 10, 9, 9, 11, 10, 11, 11];
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!(" {cell:>width$}"));
        let protocol = self.style.with_protocol.then(|| format!("  {}", test_run.route));
        format!("{label}{}{}\n", cells.collect::<String>(), protocol.unwrap_or_default())
    }

    fn description(&self, case: &TestCase<'_>, test_run: &TestRun) -> String {
        let (parameters, route) = (case.parameters, &test_run.route);
        let api = match (test_run.emulation_note(), test_run.test.layer) {
            (Some(emulation_note), _) => format!("protocol layer: {emulation_note}"),
            (None, Layer::Transport) => "transport layer".to_owned(),
            (None, Layer::Protocol) => "protocol layer".to_owned(),
        };
        let (size, protocol) = match parameters.sizes[..] {
            [first, .., last] => {
                (format!("{} to {}", Size(first), Size(last)), "by size; -X shows each")
            }
            _ => (test_run.size.to_string(), &*route.protocol),
        };
        let segmented = if parameters.lists { "list" } else { "iov" };
        let layout = |is_segmented| if is_segmented { segmented } else { "contig" };
        let (sent, received) = (layout(parameters.gathers), layout(parameters.scatters));
        let segments = parameters.segments.len().max(1);
        let [client, server] = case.locations.each_ref().map(|it| affinity::describe(&it.cpus));
        let lines = [
            ("API:", Some(api)),
            ("Test:", Some(format!("{} ({})", test_run.test.title, test_run.test.name))),
            ("Transport:", Some(route.transport.clone())),
            ("Device:", Some(route.device.clone())),
            ("Protocol:", Some(protocol.to_owned())),
            ("Message size:", Some(size)),
            (
                "Data layout:",
                (parameters.gathers || parameters.scatters)
                    .then(|| format!("{sent},{received} with {segments} segments")),
            ),
            ("Window size:", Some(parameters.window.to_string())),
            ("Threads:", (parameters.threads > 1).then(|| parameters.threads.to_string())),
            (
                "Waiting:",
                (parameters.sleeps || route.wait_mode != WaitMode::Polling)
                    .then(|| route.wait_mode.name().to_owned()),
            ),
            ("Payloads:", Some(if parameters.checked { "checked" } else { "not checked" }.into())),
            (
                "CPUs:",
                Some(match parameters.loopback {
                    true => format!("{client}, in loopback"),
                    false => format!("client {client}, server {server}"),
                }),
            ),
        ];
        let inside = self.width + GROUPS.len() - 1;
        let lines = lines.into_iter().filter_map(|(label, value)| {
            Some(format!("| {label:14}{:1$} |\n", value?, inside - 16))
        });
        format!("+{}+\n{}", "-".repeat(inside), lines.collect::<String>())
    }

    fn titles(&self, case: &TestCase<'_>) -> String {
        let is_overhead = case.parameters.test.pattern == Pattern::OneWay;
        let times = if is_overhead { "overhead (usec)" } else { "latency (usec)" };
        let (first, width) = (self.first_title, self.width);
        let (rule, blank) = ("-".repeat(width), " ".repeat(width));
        let percentile = format!("{}%ile", case.rank());
        format!(
            "+{rule}{GROUPS}\n\
             |{blank}|              |{times:^30}|   bandwidth (MB/s)  |  message rate (msg/s) |\n\
             +{rule}{COLUMNS}\n\
             |{first:^width$}| # iterations |{percentile:^10}| average | overall |  average |  \
             overall |  average  |  overall  |\n\
             +{rule}{COLUMNS}\n"
        )
    }
}

fn separate_thousands(number: &str) -> String {
    let mut text = number.to_owned();
    let whole = number.find('.').unwrap_or(number.len());
    (1..whole).rev().skip(2).step_by(3).for_each(|position| text.insert(position, ','));
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::catalog::Test;
    use crate::report::Route;
    use crate::report::figures::Iteration;
    use crate::report::figures::tests::READING;

    fn row(style: Style, label: &str, size: usize) -> String {
        let (transport, device, protocol) = ("shm".into(), "memory".into(), "a, b".into());
        let route = Route { transport, device, protocol, ..Route::default() };
        let test_run = TestRun { test: Test::named("tag_bw").unwrap(), size, route };
        let figures = Iteration { legs: 1, size }.figures(&[READING], 3e-6);
        Table::new(style, false, 0).row(label, &figures, &test_run)
    }

    #[test]
    fn a_row_has_ucxs_layout() {
        assert_eq!(
            row(Style::default(), "Final:", 1 << 10),
            "Final:               1000000      3.000     5.000     4.000      195.31     \
             244.14      200000      250000\n"
        );
        let style = Style { separators: true, with_protocol: true, ..Style::default() };
        assert_eq!(
            row(style, "[thread 0]", 1 << 20).split_whitespace().collect::<Vec<_>>().join(" "),
            "[thread 0] 1,000,000 3.000 5.000 4.000 200,000.00 250,000.00 200,000 250,000 \
             a, b on shm/memory"
        );
    }
}
