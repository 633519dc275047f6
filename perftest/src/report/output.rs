//! Where the results of all of an invocation's tests go.

use ucp::Config;
use ucs::Result;

use super::csv::Csv;
use super::figures::Figures;
use super::table::Table;
use super::{Record, TestCase, TestRun, test_result};
use crate::base::console;
use crate::options::{Arguments, Batch, Job};

/// The room for a size at the end of a label.
const SIZE_WIDTH: usize = 11;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Style {
    pub final_only: bool,
    pub separators: bool,
    pub with_protocol: bool,
    pub sweeps: bool,
}

pub(crate) struct Output {
    style: Style,
    /// The format of standard output, or `None` if the JSON goes there.
    rows: Option<Rows>,
    pub record: Record,
}

enum Rows {
    Table(Table),
    Csv(Csv),
}

impl Output {
    pub(crate) fn new(arguments: &Arguments, batch: &Batch, config: &Config) -> ucp::Result<Self> {
        let Arguments { final_only, csv, separators, with_protocol, .. } = *arguments;
        let sweeps = arguments.flags.sweeps() || batch.any_line(|flags| flags.sweeps());
        let style = Style { final_only: final_only || sweeps, separators, with_protocol, sweeps };
        let record = Record::create(arguments, config)?;
        let widest_label = batch.widest_name() + if sweeps { SIZE_WIDTH } else { 0 };
        let rows = match csv {
            _ if record.is_on_standard_output() => None,
            true => Some(Rows::Csv(Csv::new(style, batch.titles()))),
            false => Some(Rows::Table(Table::new(style, batch.has_files(), widest_label))),
        };
        Ok(Self { style, rows, record })
    }

    /// Records a test that gave no figures. `status` says whether it had started.
    pub(crate) fn missed(&mut self, job: &Job, status: &str, reason: &str) -> Result<()> {
        self.record.add(test_result::missed(job, status, reason))
    }

    /// Ends the output. `is_complete` says that every test was tried.
    pub(crate) fn close(self, is_complete: bool) -> Result<()> {
        self.record.close(is_complete)
    }

    pub(super) fn heading(&mut self, case: &TestCase<'_>, test_run: &TestRun) -> Result<()> {
        let (text, needs_note) = match &mut self.rows {
            Some(Rows::Csv(csv)) => (csv.heading(case)?, true),
            // A batch prints no description, so emulation needs a note of its own.
            Some(Rows::Table(table)) => (
                table.heading(case, test_run),
                !case.job.names.is_empty() && test_run.emulation_note().is_some(),
            ),
            None => return Ok(()),
        };
        if needs_note {
            console::note(test_run);
        }
        console::print(text)
    }

    pub(super) fn wants_interim_rows(&self, case: &TestCase<'_>) -> bool {
        match self.rows {
            Some(Rows::Table(_)) => !self.style.final_only,
            // CSV has no column for the thread.
            Some(Rows::Csv(_)) => !self.style.final_only && case.parameters.threads == 1,
            None => false,
        }
    }

    /// An interim row of one `thread`, or else the final row of all.
    pub(super) fn row(
        &self,
        case: &TestCase<'_>,
        test_run: &TestRun,
        thread: Option<usize>,
        figures: &Figures,
    ) -> Result<()> {
        let label = match thread {
            Some(thread) => format!("[thread {thread}]"),
            None if self.style.final_only => case.label(test_run.size),
            None => "Final:".to_owned(),
        };
        match &self.rows {
            Some(Rows::Table(table)) => console::print(table.row(&label, figures, test_run)),
            Some(Rows::Csv(csv)) => console::print(csv.row(case, figures, test_run)),
            None => Ok(()),
        }
    }
}
