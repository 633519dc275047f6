//! The tools' help, completions and manual pages, and the page of settings.

use std::fs;

use crate::support::{command, info, perftest, run};

#[test]
fn each_tool_has_examples_completions_and_a_manual_page() {
    let tools =
        [(perftest as fn(&str) -> _, "ucx-perftest", "scenario"), (info, "ucx-info", "check")];
    for (tool, name, flag) in tools {
        run(tool("-h")).succeeded().printed(&[&format!("Examples: {name} ")]);
        run(tool("--version")).succeeded().printed(&[name, env!("CARGO_PKG_VERSION")]);
        run(tool("--manual")).succeeded().printed(&[&format!(".TH {name} 1"), flag]);
        for shell in ["bash", "zsh", "fish"] {
            run(tool(&format!("--completions {shell}"))).succeeded().printed(&[name, flag]);
        }
        run(tool("--completions csh")).failed(&["bash"]);
    }
}

#[test]
fn completions_offer_the_tests_and_no_hidden_flag() {
    for shell in ["bash", "zsh", "fish"] {
        let ended = run(perftest(&format!("--completions {shell}"))).printed(&["ucp_put_bw"]);
        assert!(!ended.stdout.contains("own-peer"), "{shell}");
    }
}

#[test]
fn a_low_limit_fails_the_check_and_shows_among_the_devices() {
    let limited = |flag| {
        let mut shell = command("sh", "-c");
        shell.args(["ulimit -n 100 && exec \"$@\"", "-", env!("CARGO_BIN_EXE_ucx-info"), flag]);
        run(shell).printed(&["Problem: only 100 files", "Fix: ulimit -n"])
    };
    limited("--check").failed(&["problems on this host"]);
    limited("-d").succeeded();
}

#[test]
fn the_page_of_settings_is_current() {
    const TITLE: &str = "| Setting | Default | Meaning | Values |\n|---|---|---|---|\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let (page, mut rows) = (fs::read_to_string(path).unwrap(), Vec::new());
    for setting in ucp::settings(&ucp::Config::default()).unwrap() {
        let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
        let others = setting.other_names.iter().map(|name| format!("`UCX_{name}`"));
        let others = others.reduce(|all, one| format!("{all}, {one}"));
        let meaning = setting.doc.split_whitespace().collect::<Vec<_>>().join(" ")
            + &others.map(|names| format!(" Falls back on {names}.")).unwrap_or_default();
        let cells =
            [&format!("`UCX_{}`", setting.name), &code(setting.default), &meaning, setting.syntax];
        let row = format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
        rows.extend((!rows.contains(&row)).then_some(row));
    }
    let expected = format!("{}{TITLE}{}", page.split(TITLE).next().unwrap(), rows.concat());
    if std::env::var_os("REGENERATE").is_some() {
        fs::write(path, &expected).unwrap();
    }
    assert!(page == expected, "docs/settings.md was stale; REGENERATE=y rewrites it");
}
