//! Writing the document of `--json`, one result at a time.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use ucs::{OsContext, Result};

use super::record::Head;
use crate::base::console;

pub(super) struct Json {
    /// The file and its path, or `None` for standard output.
    file: Option<(File, PathBuf)>,
    is_empty: bool,
}

impl Json {
    /// Starts the document at `path`, or on standard output if that is `-`.
    pub(super) fn create(path: &Path, head: &Head) -> Result<Self> {
        let head = serde_json::to_string_pretty(head).expect("its keys are strings");
        let create = || File::create(path).or_cannot(format_args!("create {}", path.display()));
        let file = (path != "-").then(create).transpose()?.map(|file| (file, path.into()));
        let mut json = Self { file, is_empty: true };
        json.append(&format!("{},\n  \"results\": [", head.trim_end_matches('}').trim_end()))?;
        Ok(json)
    }

    pub(super) fn is_on_standard_output(&self) -> bool {
        self.file.is_none()
    }

    pub(super) fn add(&mut self, result: &Value) -> Result<()> {
        let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
        self.append(&format!("{comma}\n    {result}"))
    }

    /// Ends the document. `is_complete` says that no test is missing from it.
    pub(super) fn close(mut self, is_complete: bool) -> Result<()> {
        self.write(&tail(is_complete))?;
        if let Some((file, _)) = &mut self.file {
            // A device or a pipe cannot be truncated, and has no need to be.
            let _ = file.stream_position().and_then(|end| file.set_len(end));
        }
        Ok(())
    }

    /// Appends `text`. A file also gets a closing tail, which the next append overwrites, so that
    /// an interrupted run leaves valid JSON.
    fn append(&mut self, text: &str) -> Result<()> {
        let is_file = |file: &File| file.metadata().is_ok_and(|metadata| metadata.is_file());
        let can_go_back = self.file.as_ref().is_some_and(|(file, _)| is_file(file));
        let end = if can_go_back { tail(false) } else { String::new() };
        self.write(&format!("{text}{end}"))?;
        if let (Some((file, path)), true) = (&mut self.file, can_go_back) {
            let back = file.seek(SeekFrom::Current(-(end.len() as i64)));
            back.or_cannot(format_args!("write to {}", path.display()))?;
        }
        Ok(())
    }

    fn write(&mut self, text: &str) -> Result<()> {
        let Some((file, path)) = &mut self.file else { return console::print(text) };
        file.write_all(text.as_bytes()).or_cannot(format_args!("write to {}", path.display()))
    }
}

fn tail(is_complete: bool) -> String {
    format!("\n  ],\n  \"complete\": {is_complete}\n}}\n")
}
