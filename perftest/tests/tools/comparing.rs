//! `--compare`.

use serde_json::{Value, json};

use crate::support::{Folder, plan};

fn result(size: u32, rate: f64, p99: f64) -> Value {
    json!({
        "kind": "test", "status": "completed", "test": "tag_lat", "names": [], "size": size,
        "messages_per_second": rate, "percentiles_us": { "50": 1.0, "99": p99 },
    })
}

fn reports(before: &[Value], after: &[Value]) -> Folder {
    let report = |results| json!({ "format": "ucx-perftest", "version": 1, "results": results });
    Folder::with(&[("a", report(before).to_string()), ("b", report(after).to_string())])
}

#[test]
fn only_a_loss_past_the_limit_fails() {
    let folder = reports(
        &[result(8, 1000.0, 2.0), result(16, 1000.0, 2.0)],
        &[result(16, 2000.0, 2.4), result(8, 900.0, 1.0)],
    );
    let changes = ["1k 900 -10.0%", "2.00 1.00 -50.0%", "1k 2k +100.0%", "2.00 2.40 +20.0%"];
    folder.run("--compare a b").succeeded().printed(&changes);
    folder.run("--compare a b --max-regression 21%").succeeded();
    let ended = folder.run("--compare a b --max-regression 15").failed(&["past 15%: 1"]);
    ended.printed(&["+20.0% REGRESSION"]);
    folder.run("--compare a b --max-regression 5").failed(&["past 5%: 2"]);
    folder.run("--compare a b --max-regression 15 --figures rate").succeeded();
}

#[test]
fn a_result_that_is_gone_or_invalid_is_a_regression() {
    let (good, mut invalid) = (result(8, 1.0, 1.0), result(16, 1.0, 1.0));
    let before = [good.clone(), invalid.clone()];
    invalid["verdict"] = "INVALID".into();
    for (after, row) in [(vec![good.clone()], "absent"), (vec![good, invalid], "INVALID")] {
        let ended = reports(&before, &after).run("--compare a b --max-regression 50");
        ended.failed(&["past 50%: 1"]).printed(&[&format!("completed {row} REGRESSION")]);
    }
}

#[test]
fn a_missing_figure_is_a_regression() {
    let mut blank = result(8, 1.0, 1.0);
    blank["percentiles_us"]["99"] = Value::Null;
    let ended = reports(&[result(8, 1.0, 1.0)], &[blank]).run("--compare a b --max-regression 5");
    ended.failed(&["past 5%: 1"]).printed(&["p99 µs 1 absent REGRESSION"]);
}

#[test]
fn every_kind_of_run_can_be_compared() {
    let folder = plan("[[pattern]]\nkind = 'flows'");
    let scenario = "-t get --scenario single-stream --min-duration 10ms";
    for run in ["-t get -n 100", scenario, "--plan p.toml"] {
        folder.run(&format!("{run} --json ./a")).succeeded();
        folder.run("--compare a a --max-regression 0").succeeded().printed(&["p99 µs", "+0.0%"]);
    }
}

#[test]
fn a_report_may_have_a_byte_order_mark() {
    let folder = reports(&[result(8, 1.0, 1.0)], &[]);
    std::fs::write(folder.path("b"), format!("\u{feff}{}", folder.read("a"))).unwrap();
    folder.run("--compare a b").succeeded().printed(&["+0.0%"]);
}

#[test]
fn what_is_not_a_report_is_refused() {
    let folder = reports(&[result(8, 1.0, 1.0)], &[result(16, 1.0, 1.0)]);
    folder.run("--compare a b").failed(&["no figures in common"]);
    folder.run("--compare a absent").failed(&["absent"]);
    for (text, phrase) in [
        ("{", "not a report"),
        ("[]", "not a report"),
        (r#"{"format": "ucx-perftest", "version": 2}"#, "has version 2"),
    ] {
        std::fs::write(folder.path("b"), text).unwrap();
        folder.run("--compare a b").failed(&["b ", phrase]);
    }
}

#[test]
fn runs_that_are_not_alike_say_so_in_the_table_and_on_the_page() {
    let folder = Folder::with(&[("b.json", "")]);
    folder.run("UCX_TLS=shm -t tag_lat --sweep 8:16 -n 20 -w 0 --json a.json").succeeded();
    folder.run("UCX_TLS=tcp -t tag_lat --sweep 8:16 -n 20 -w 0 -T 2 --json b.json").succeeded();
    let differences = [
        "transport is shm in A and tcp in B, for tag_lat, 8 B and 1 more",
        "threads is 1 in A and 2 in B",
        "UCX_TLS is shm in A and tcp in B",
    ];
    folder.run("--compare a.json b.json --html c.html").succeeded().printed(&differences);
    let page = folder.read("c.html");
    let parts = ["A: a.json", "Latency by size", "tag_lat (B)", "<td>p99 µs</td>"];
    assert!(differences.iter().chain(&parts).all(|it| page.contains(it)), "{page}");
    assert!(!folder.run("--compare a.json a.json").succeeded().stdout.contains("Not alike"));
}

#[test]
fn the_page_marks_a_regression_and_has_the_date() {
    let folder = reports(&[result(8, 1000.0, 2.0)], &[result(8, 900.0, 2.0)]);
    let dated = folder.read("a").replacen('{', r#"{"started": 1709210096,"#, 1);
    std::fs::write(folder.path("a"), dated).unwrap();
    folder.run("--compare a b --max-regression 5 --html c.html").failed(&["past 5%: 1"]);
    let page = folder.read("c.html");
    assert_eq!(page.matches(r#"<tr class="bad">"#).count(), 1, "{page}");
    assert!(page.contains("-10.0%") && page.contains("2024-02-29 12:34:56 UTC"), "{page}");
}
