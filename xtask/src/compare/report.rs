//! Markdown, printed and written to a file a line at a time, so that an interrupted run keeps it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::statistics::{Quantity, median};

pub(super) struct Report {
    pub folder: PathBuf,
    file: File,
    failed: Vec<String>,
}

impl Report {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        let path = folder.join("comparison.md");
        let file = File::create(&path).with_context(|| format!("cannot write {path:?}"))?;
        Ok(Self { folder: folder.to_owned(), file, failed: Vec::new() })
    }

    pub(super) fn line(&mut self, text: &str) -> Result<()> {
        writeln!(self.file, "{text}")?;
        Ok(writeln!(std::io::stdout(), "{text}")?)
    }

    pub(super) fn section(&mut self, title: &str, runs: usize) -> Result<()> {
        self.line(&format!("\n## {title}\n\nRuns of each: {runs}."))
    }

    /// Starts a table with columns of text, and then those of figures.
    pub(super) fn table(&mut self, labels: &[&str], figures: &[&str]) -> Result<()> {
        let rule = "---|".repeat(labels.len()) + &"--:|".repeat(figures.len());
        self.line(&format!("\n| {} |\n|{rule}", [labels, figures].concat().join(" | ")))
    }

    pub(super) fn row(&mut self, cells: &[String]) -> Result<()> {
        self.line(&format!("| {} |", cells.join(" | ")))
    }

    /// Returns a case's result, or reports its failure so that the other cases can still run.
    pub(super) fn keep<T>(&mut self, case: &str, outcome: Result<T>) -> Option<T> {
        if let Err(error) = &outcome {
            eprintln!("FAILED: {case}: {error:#}");
            self.failed.push(case.to_owned());
        }
        outcome.ok()
    }

    pub(super) fn finish(mut self) -> Result<()> {
        let failed = self.failed.join(", ");
        if !failed.is_empty() {
            self.line(&format!("\nLeft out, since they failed to run: {failed}."))?;
        }
        eprintln!("\nwritten to {}", self.folder.display());
        ensure!(failed.is_empty(), "failed to run: {failed}");
        Ok(())
    }
}

/// The median of the first contender, and then that of each other with its speed-up over the first.
pub(super) fn against_first(quantity: Quantity, results: &[Vec<f64>]) -> Vec<String> {
    let Some((baseline, others)) = results.split_first() else { return Vec::new() };
    let others = others
        .iter()
        .flat_map(|runs| [figure(median(runs)), quantity.speed_up(baseline, runs).to_string()]);
    [figure(median(baseline))].into_iter().chain(others).collect()
}

/// Three significant digits, or all that come before the point.
pub(super) fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].into_iter().filter(|&limit| value < limit).count();
    let mut text = format!("{value:.decimals$}");
    if decimals == 0 {
        (1..text.len()).rev().skip(2).step_by(3).for_each(|place| text.insert(place, ','));
    }
    text
}

/// A size in the largest unit that divides it.
pub(super) fn size(bytes: u64) -> String {
    let mut units = [(1 << 20, "MiB"), (1 << 10, "KiB")].into_iter();
    let (unit, name) = units.find(|&(unit, _)| bytes.is_multiple_of(unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_and_sizes_are_short() {
        let figures = [0.0614, 6.976, 21.24, 143.4, 2584.2, 1234567.0].map(figure);
        assert_eq!(figures, ["0.061", "6.98", "21.2", "143", "2,584", "1,234,567"]);
        assert_eq!([1, 1025, 8192, 64 << 20].map(size), ["1 B", "1025 B", "8 KiB", "64 MiB"]);
    }

    #[test]
    fn a_failure_is_named_in_the_file_and_fails_the_run() {
        let folder = tempfile::tempdir().unwrap();
        let mut report = Report::create(folder.path()).unwrap();
        report.table(&["Case"], &["Old", "New", "Speed-up"]).unwrap();
        let cells = against_first(Quantity::Latency, &[vec![3.0], vec![2.0]]);
        report.row(&[vec!["good".to_owned()], cells].concat()).unwrap();
        assert_eq!(report.keep::<()>("bad", Err(anyhow::anyhow!("no"))), None);
        assert!(report.finish().is_err());
        assert_eq!(
            std::fs::read_to_string(folder.path().join("comparison.md")).unwrap(),
            "\n| Case | Old | New | Speed-up |\n|---|--:|--:|--:|\n| good | 3.00 | 2.00 | 1.50 |\n\
             \nLeft out, since they failed to run: bad.\n"
        );
    }
}
