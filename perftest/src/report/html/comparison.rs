//! The page of `--compare`.

use std::fs;
use std::path::{Path, PathBuf};

use maud::html;
use serde_json::Value;
use ucs::{OsContext, Result};

use super::{curves, document};
use crate::report::view::{date, list, text};

/// What a comparison has found.
pub(crate) struct Comparison<'a> {
    pub files: &'a [PathBuf],
    pub reports: &'a [Value],
    /// The ways in which the two runs were not alike, as sentences.
    pub differences: &'a [String],
    /// The table. Its first row has the titles, and a regression has a sixth cell with a mark.
    pub rows: &'a [Vec<String>],
}

impl Comparison<'_> {
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let sides = || ["A", "B"].into_iter().zip(self.files.iter().zip(self.reports));
        let mut results = Vec::new();
        for (side, (_, report)) in sides() {
            for result in list(&report["results"]).iter().filter(|it| it.is_object()) {
                let mut labelled = result.clone();
                let names = list(&result["names"]).iter().cloned();
                labelled["names"] = names.chain([format!("({side})").into()]).collect();
                results.push(labelled);
            }
        }
        let body = html! {
            @for (side, (file, report)) in sides() {
                p {
                    b { (side) ": " (file.display()) }
                    span.quiet {
                        " from " (text(&report["host"]["name"]))
                        @if let Some(seconds) = report["started"].as_u64() { ", " (date(seconds)) }
                    }
                }
            }
            @if !self.differences.is_empty() {
                h2 { "The runs are not alike" }
                ul { @for difference in self.differences { li { (difference) } } }
            }
            .wide { table.figures {
                tr { @for title in &self.rows[0] { th { (title) } } }
                @for row in &self.rows[1..] {
                    tr.bad[row.get(5).is_some_and(|it| !it.is_empty())] { @for cell in row { td { (cell) } } }
                }
            } }
            .charts { @for chart in curves::charts(&results) { (chart.render()) } }
        };
        let written = fs::write(path, document("Comparison", body).into_string());
        written.or_cannot(format_args!("write to {}", path.display()))
    }
}
