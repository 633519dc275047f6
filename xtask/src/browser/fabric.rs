//! The verdict and the page of a fabric check, for made-up figures of 1,000 hosts.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{NAME, probe};
use crate::process::Running;

const COUNT: usize = 1000;
const SLOW_DEVICE: usize = 417;
const LOST_HOST: usize = 903;
const DEAD_LINK: [usize; 2] = [120, 655];
const SLOW_LINK: [usize; 2] = [33, 780];

pub(super) fn test(perftest: &Path, folder: &Path) -> Result<()> {
    fs::write(folder.join("made-up.json"), report().to_string())?;
    let mut run = Command::new(perftest);
    run.args(["--fabric", "--rejudge", "made-up.json", "--html", "page.html"]).current_dir(folder);
    run.env("UCX_NET_DEVICES", "lo");
    let phrases = [
        "There are 4 findings among 1000 hosts.",
        "Host node903 is dead",
        "Device eth0 of node417 is slow, in 998 pairs",
        "The link between node120 and node655 on tcp/eth0 is dead",
        &format!("The link between {NAME} and node780 on tcp/eth0 is slow"),
    ];
    Running::start(run)?.expect(false, &phrases)?;

    let findings = probe(folder)?;
    let text = findings["text"].as_str().context("the page has no text")?;
    ensure!(phrases.iter().all(|phrase| text.contains(phrase)), "{text}");
    let layout = json!({ "charts": [], "cells": 0, "active": 0, "overflows": [] });
    ensure!(findings["layout"] == layout, "{}", findings["layout"]);
    // The overview marks the slow device's row and column, and each link twice. So does the map of
    // the six hosts in the findings and three others, where the lost host's cells are empty.
    let maps = findings["maps"].as_array().context("the page has no maps")?;
    let shape =
        |map: &Value| json!([map["rows"], map["marked"].as_array().map(Vec::len), map["fits"]]);
    let shapes: Value = maps.iter().map(shape).collect();
    ensure!(shapes == json!([[50, 99 + 4, true], [9, 14 + 4, true]]), "{shapes}");
    let dead = json!(["node120 to node655: dead", "rgb(165, 15, 21)"]);
    ensure!(maps[1]["marked"].as_array().is_some_and(|it| it.contains(&dead)), "{}", maps[1]);
    println!("ok: the page of a fabric of {COUNT} hosts");
    Ok(())
}

/// Healthy pairs differ by a fifth.
fn report() -> Value {
    let figure = |from: usize, to: usize, normal: f64, factor: f64| {
        let pair = [from.min(to), from.max(to)];
        let is_measured = from != to && pair != DEAD_LINK && !pair.contains(&LOST_HOST);
        let factor = if from == SLOW_DEVICE || pair == SLOW_LINK { factor } else { 1.0 };
        is_measured.then_some(normal * factor * (40 + (from * 7 + to * 13) % 11) as f64 / 50.0)
    };
    let matrix = |normal, factor| -> Value {
        let row = |from| (0..COUNT).map(|to| figure(from, to, normal, factor)).collect::<Value>();
        (0..COUNT).map(row).collect()
    };
    let host = |rank: usize| {
        let name = if rank == SLOW_LINK[0] { NAME.to_owned() } else { format!("node{rank:03}") };
        json!({ "name": name, "rank": rank, "lost": (rank == LOST_HOST).then_some("it went away") })
    };
    let failure = json!({ "fault": "dead", "reason": "no answer came in 5s" });
    let mut report = json!({ "format": "ucx-perftest", "version": 1, "results": [{
        "kind": "fabric",
        "hosts": (0..COUNT).map(host).collect::<Value>(),
        "rails": [{
            "name": "tcp/eth0",
            "path": "IPv4",
            "devices": vec![json!({ "name": "eth0" }); COUNT],
            "remarks": [{ "hosts": DEAD_LINK, "failure": failure }],
        }],
    }] });
    let rail = &mut report["results"][0]["rails"][0];
    (rail["latency_us"], rail["bytes_per_second"]) = (matrix(10.0, 1.0), matrix(3e9, 0.4));
    report
}
