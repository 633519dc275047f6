//! What `--json` and `--html` keep of every kind of run.
//!
//! The record is a stored format, which `docs/reports.md` describes. Fields may be added, but
//! removing one or changing its meaning needs a new [`VERSION`]. So the names in a result are spelt
//! out, and not derived from the types that cross the control connection.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;
use ucp::Config;
use ucs::{OsContext, Result, error};

use super::html::Page;
use super::json::Json;
use super::view::text;
use crate::base::{Host, console};
use crate::options::Arguments;

const FORMAT: &str = "ucx-perftest";
const VERSION: u32 = 1;

#[derive(Default)]
pub(crate) struct Record {
    json: Option<Json>,
    page: Option<Page>,
    earlier: Option<Earlier>,
}

/// The reports of an earlier run, which stay until a test of this run has started.
struct Earlier {
    json: Option<PathBuf>,
    html: Option<PathBuf>,
    head: Head,
    skipped: Vec<Value>,
}

/// What all of an invocation's results have in common.
#[derive(Clone, Serialize)]
pub(super) struct Head {
    format: &'static str,
    version: u32,
    pub library_version: &'static str,
    pub started: u64,
    pub command: Vec<String>,
    pub host: Host,
    pub settings: BTreeMap<String, String>,
}

impl Record {
    /// Tries the files now, so that no run is wasted on a bad path.
    pub(crate) fn create(arguments: &Arguments, config: &Config) -> ucp::Result<Self> {
        let Arguments { json, html, .. } = arguments;
        if json.is_none() && html.is_none() {
            return Ok(Self::default());
        }
        let settings = ucp::settings(config)?;
        let value = |setting| config.in_force(setting).value.trim().to_owned();
        let head = Head {
            format: FORMAT,
            version: VERSION,
            library_version: env!("CARGO_PKG_VERSION"),
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            command: std::env::args_os().map(|word| word.to_string_lossy().into()).collect(),
            host: Host::this(),
            settings: settings.iter().map(|it| (format!("UCX_{}", it.name), value(it))).collect(),
        };
        let (old_json, old_html) = (earlier_report(json)?, earlier_report(html)?);
        let [json, html] = [(json, &old_json), (html, &old_html)]
            .map(|(path, old)| path.as_deref().filter(|_| old.is_none()));
        let mut record = Self::default();
        record.open(json, html, &head)?;
        record.earlier =
            Some(Earlier { json: old_json, html: old_html, head, skipped: Vec::new() });
        Ok(record)
    }

    fn open(&mut self, json: Option<&Path>, html: Option<&Path>, head: &Head) -> Result<()> {
        if let Some(path) = json {
            self.json = Some(Json::create(path, head)?);
        }
        if let Some(path) = html {
            self.page = Some(Page::create(path, head.clone())?);
        }
        Ok(())
    }

    pub(crate) fn is_on_standard_output(&self) -> bool {
        self.json.as_ref().is_some_and(Json::is_on_standard_output)
    }

    pub(crate) fn add(&mut self, result: Value) -> Result<()> {
        if let Some(earlier) = self.earlier.as_mut().filter(|_| result["status"] == "skipped") {
            earlier.skipped.push(result.clone());
        } else if let Some(Earlier { json, html, head, skipped }) = self.earlier.take() {
            let mut late = Self::default();
            late.open(json.as_deref(), html.as_deref(), &head)?;
            skipped.into_iter().try_for_each(|result| late.add(result))?;
            (self.json, self.page) =
                (late.json.or(self.json.take()), late.page.or(self.page.take()));
        }
        let written = self.json.as_mut().map_or(Ok(()), |json| json.add(&result));
        self.page.as_mut().map_or(Ok(()), |page| page.add(result)).and(written)
    }

    /// Finishes the files. `is_complete` says that no result is missing from them.
    pub(crate) fn close(self, is_complete: bool) -> Result<()> {
        for path in self.earlier.into_iter().flat_map(|it| [it.json, it.html]).flatten() {
            console::note(format_args!("Nothing was measured, so {} is unchanged", path.display()));
        }
        let written = self.json.map_or(Ok(()), |json| json.close(is_complete));
        self.page.map_or(Ok(()), |mut page| page.write(is_complete)).and(written)
    }
}

/// Returns `path` if it names a file with contents, and fails if that could not be replaced.
fn earlier_report(path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
    let has_contents = |it: &&PathBuf| it.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
    let Some(path) = path.as_ref().filter(|&it| it != "-").filter(has_contents) else {
        return Ok(None);
    };
    let opened = OpenOptions::new().append(true).open(path);
    opened.or_cannot(format_args!("write to {}", path.display())).map(|_| Some(path.clone()))
}

/// Reads a file of `--json`.
pub(crate) fn read(path: &Path) -> Result<Value> {
    let name = path.display();
    // A regular file may have any size. The limit is for a device or a pipe that never ends.
    let limit = path.metadata().map_or(0, |file| file.len()).max(1 << 30);
    let json = ucs::read_text(path, "report", limit)?;
    let wrong = |why: String| error!(InvalidParam, "{name} is not a report of --json: {why}");
    let report: Value = serde_json::from_str(&json).map_err(|it| wrong(it.to_string()))?;
    if report["format"] != FORMAT {
        return Err(wrong(format!("its format is not {FORMAT:?}")));
    }
    if report["version"] != VERSION {
        let version = text(&report["version"]);
        return Err(error!(
            Unsupported,
            "{name} has version {version}, and this program reads {VERSION}"
        ));
    }
    match report["results"] {
        Value::Array(_) => Ok(report),
        _ => Err(wrong("it has no results".into())),
    }
}
