//! The page of `--html`. It has no script and loads nothing, and `maud` escapes all of its text.

mod chart;
pub(crate) mod comparison;
mod curves;
mod fabric;
mod matrix;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::{Value, json};
use ucs::{OsContext, Result};

use super::record::Head;
use super::view;
use super::view::{FIGURES, list, text};

pub(super) struct Page {
    path: PathBuf,
    head: Head,
    results: Vec<Value>,
    /// The page is not rewritten before this time, so that a long batch spends little time on it.
    fresh_until: Instant,
}

impl Page {
    pub(super) fn create(path: &Path, head: Head) -> Result<Self> {
        let page =
            Self { path: path.into(), head, results: Vec::new(), fresh_until: Instant::now() };
        page.save(false).map(|()| page)
    }

    /// Adds a result, and rewrites the file now and then, in case the run is killed.
    pub(super) fn add(&mut self, result: Value) -> Result<()> {
        self.results.push(result);
        if Instant::now() < self.fresh_until { Ok(()) } else { self.write(false) }
    }

    pub(super) fn write(&mut self, is_complete: bool) -> Result<()> {
        let start = Instant::now();
        self.save(is_complete)?;
        self.fresh_until = start + (20 * start.elapsed()).min(Duration::from_secs(60));
        Ok(())
    }

    fn save(&self, is_complete: bool) -> Result<()> {
        let written = fs::write(&self.path, self.render(is_complete).into_string());
        written.or_cannot(format_args!("write to {}", self.path.display()))
    }

    fn render(&self, is_complete: bool) -> Markup {
        let Self { head, results, .. } = self;
        let title = results.first().and_then(|it| it["plan"].as_str()).unwrap_or("ucx-perftest");
        let body = html! {
            p { code { (head.command.join(" ")) } }
            p.quiet { "ucx-rs " (head.library_version) " on " (head.host.name) ", " (view::date(head.started)) }
            @if !is_complete { p.bad { "The run did not reach its end. These are its results so far." } }
            @if let Some(result) = results.first().filter(|it| it["kind"] == "fabric") {
                (fabric::render(result))
            } @else {
                (figures("", results.iter().map(|it| (view::title(it), it, outcome(it)))))
                .charts { @for chart in curves::charts(results) { (chart.render()) } }
                @for result in results { (details(result, results.len() <= 4)) }
            }
            h2 { "Settings" }
            (pairs(&json!(head.host)))
            details { summary { "UCX_* settings" } (pairs(&json!(head.settings))) }
        };
        document(title, body)
    }
}

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    }
}

fn outcome(result: &Value) -> Markup {
    let word = text(result.get("verdict").unwrap_or(&result["status"]));
    html! { span.bad[!matches!(&*word, "completed" | "VALID")] { (word) } @if view::times_gaps(result) { "; times are gaps between sends" } }
}

/// Each row has a label, the figures of a part of a result, and a remark.
fn figures<'a>(corner: &str, rows: impl Iterator<Item = (String, &'a Value, Markup)>) -> Markup {
    html! {
        .wide { table.figures {
            tr { th { (corner) } @for title in FIGURES { th { (title) } } th {} }
            @for (label, part, remark) in rows {
                tr { td { (label) } @for cell in view::figures(part) { td { (cell) } } td { (remark) } }
            }
        } }
    }
}

fn details(result: &Value, is_open: bool) -> Markup {
    let operations = list(&result["operations"]);
    html! {
        details.result open[is_open] {
            summary { h2 { (view::title(result)) } }
            @if let Some(reason) = result["reason"].as_str() { p.bad { (reason) } }
            @if result["route"].is_object() { p { (view::route(&result["route"])) } }
            @for check in list(&result["checks"]) {
                @let passed = check["passed"] == true;
                p {
                    b.bad[!passed] { @if passed { "Passed: " } @else { "Failed: " } }
                    (text(&check["name"])) ": " (text(&check["numbers"])) "."
                    @if let Some(advice) = check["advice"].as_str() { " " (advice) "." }
                }
            }
            @for warning in list(&result["warnings"]) { p { b { "Warning: " } (text(warning)) } }
            @if !operations.is_empty() {
                (figures("operation", operations.iter().map(|it| (view::operation(it), it, html! { (view::routes(it)) }))))
                (matrix::render(result))
            }
            @if result["parameters"].is_object() {
                details { summary { "Parameters" } (pairs(&result["parameters"])) }
            }
        }
    }
}

fn pairs(object: &Value) -> Markup {
    html! {
        dl { @for (key, value) in object.as_object().into_iter().flatten() { dt { (key) } dd { (text(value)) } } }
    }
}
