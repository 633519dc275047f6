//! The pages of `ucx-perftest --html`, as headless Chromium lays them out.

mod fabric;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::process::{Running, build_tools, output};

const NAME: &str = "<img src=x onerror=alert(1)>&amp;</text></svg>";

const PLAN: &str = "version = 1\nprocesses = 3\nduration = '1.2s'\n[[pattern]]\nkind = 'uniform'\n\
                    rate = { sweep = ['1k', '2k'] }\n";
const OVER_LOAD: &[&str] =
    &["Latency distribution", "Throughput over time", "Latency against load"];

pub(crate) fn test() -> Result<()> {
    let (perftest, folder) = (build_tools()?.join("ucx-perftest"), tempfile::tempdir()?);
    let folder = folder.path();
    fs::write(folder.join("plan.toml"), format!("{PLAN}name = '{NAME}'"))?;
    fs::write(folder.join("probe.html"), include_str!("probe.html"))?;
    let scenario = "-t get --scenario server --qps 5k --min-duration 200ms --latency-bound 20s";
    let by_size = &["Latency by size", "Bandwidth by size", "Latency distribution"][..];
    for (flags, charts, cells, phrases) in [
        ("--plan plan.toml", OVER_LOAD, 12, &[NAME, "Flow matrix", "UCX_TLS", "poisson"][..]),
        (scenario, OVER_LOAD, 0, &["VALID", "early stopping", "latency bound, 20M µs", " UTC"]),
        ("-t tag_lat --sweep 8:64 -n 100 --json a.json", by_size, 0, &["tag_lat", "UCX_TLS"]),
        ("--compare a.json a.json", by_size, 0, &["tag_lat (B)", "+0.0%"]),
    ] {
        let mut run = Command::new(&perftest);
        run.args(flags.split(' ')).args(["--html", "page.html"]).current_dir(folder);
        run.env("UCX_NET_DEVICES", "lo");
        Running::start(run)?.expect(true, &[])?;
        let findings = probe(folder)?;
        let expected = json!({ "charts": charts, "cells": cells, "active": 0, "overflows": [] });
        ensure!(
            findings["layout"] == expected,
            "{flags}: {} is not {expected}",
            findings["layout"]
        );
        let text = findings["text"].as_str().context("the page has no text")?;
        let lacking = phrases.iter().find(|&phrase| !text.contains(phrase));
        ensure!(lacking.is_none(), "{flags}: no {lacking:?} in {text}");
        println!("ok: the page of {flags}");
    }
    fabric::test(&perftest, folder)
}

/// Returns what `probe.html` finds in `page.html`. The browser has no network, and is root in its
/// namespace, where Chromium starts only without its sandbox.
fn probe(folder: &Path) -> Result<Value> {
    let mut browser = Command::new("unshare");
    browser.args(["--map-root-user", "--net", "chromium", "--headless", "--no-sandbox"]);
    browser.args(["--disable-gpu", "--allow-file-access-from-files", "--user-data-dir=profile"]);
    browser.args(["--dump-dom", "probe.html"]).current_dir(folder).env("HOME", folder);
    let printed = output(browser)?;
    let hexadecimal = printed.split_once("<output>").and_then(|(_, it)| it.split_once('<'));
    let (hexadecimal, _) = hexadecimal.with_context(|| format!("no findings in {printed}"))?;
    let bytes = hexadecimal.split(' ').map(|byte| u8::from_str_radix(byte, 16));
    Ok(serde_json::from_slice(&bytes.collect::<Result<Vec<_>, _>>()?)?)
}
