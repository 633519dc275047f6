//! UCX's CSV: one header, and the same columns in every row.

use std::borrow::Cow;

use ucs::{Result, error};

use super::figures::Figures;
use super::{Style, TestCase, TestRun};

pub(super) struct Csv {
    style: Style,
    titles: Vec<String>,
    /// The percentile in the header, once that is printed.
    rank: Option<String>,
}

impl Csv {
    pub(super) fn new(style: Style, titles: Vec<String>) -> Self {
        Self { style, titles, rank: None }
    }

    /// Returns the header for the first test, and nothing for later ones.
    pub(super) fn heading(&mut self, case: &TestCase<'_>) -> Result<String> {
        let rank = case.rank();
        match &self.rank {
            Some(first) if *first == rank => return Ok(String::new()),
            Some(first) => {
                return Err(error!(
                    InvalidParam,
                    "-R {rank} differs from the {first} in the CSV's header; --json takes both"
                ));
            }
            None => {}
        }
        let columns = format!(
            "iterations,{rank}_percentile_lat,avg_lat,overall_lat,\
             avg_bw,overall_bw,avg_mr,overall_mr"
        );
        self.rank = Some(rank);
        Ok(self.line(&self.titles, "size", &columns, "protocol"))
    }

    pub(super) fn row(&self, case: &TestCase<'_>, figures: &Figures, test_run: &TestRun) -> String {
        let (size, cells) = (test_run.size.to_string(), figures.cells().join(","));
        // Drop the route's commas, since scripts split these rows at every comma.
        self.line(&case.job.names, &size, &cells, &test_run.route.to_string().replace(',', ""))
    }

    fn line(&self, names: &[String], size: &str, columns: &str, protocol: &str) -> String {
        let mut fields: Vec<_> = names.iter().map(|name| field(name)).collect();
        fields.extend(self.style.sweeps.then_some(size.into()));
        fields.push(columns.into());
        fields.extend(self.style.with_protocol.then(|| field(protocol)));
        fields.join(",") + "\n"
    }
}

/// Quotes `text` as one field, which a spreadsheet will not take for a formula.
pub(crate) fn field(text: &str) -> Cow<'_, str> {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']);
    let text: Cow<'_, str> = if is_formula { format!("'{text}").into() } else { text.into() };
    match text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")).into(),
        false => text,
    }
}
