//! Plans on one host: patterns, loads, sweeps and what is reported of them.

use serde_json::{Value, json};

use crate::support::{Folder, items, number, perftest, plan, run};

#[track_caller]
fn results(text: &str) -> Vec<Value> {
    plan(text).run("--plan p.toml --json").succeeded().results()
}

/// A slow host may complete nothing in the measured time, but what was due in it has a latency.
#[track_caller]
fn assert_measured(part: &Value) {
    let ranks = ["0", "50", "99", "99.99", "100"].map(|it| number(&part["percentiles_us"][it]));
    assert!(ranks.is_sorted() && ranks[4] > 0.0, "{part}");
}

fn pairs(result: &Value) -> Vec<String> {
    let pair = |flow: &Value| format!("{}>{}", flow["initiator"], flow["target"]);
    items(&result["flows"]).iter().map(pair).collect()
}

#[test]
fn the_shipped_plans_run_as_they_are() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/plans");
    let mut count = 0;
    for file in std::fs::read_dir(folder).unwrap() {
        let mut command = perftest("--plan");
        command.arg(file.unwrap().path());
        run(command).succeeded().printed(&["through ucp", "p99.99 µs"]);
        count += 1;
    }
    assert!(count >= 3);
}

#[test]
fn each_kind_has_its_flows() {
    for (keys, expected) in [
        ("kind = 'flows'\nflows = [{ from = 2, to = 0 }, { from = 1, to = '2-3' }]", "2>0 1>2 1>3"),
        ("kind = 'bandwidth'\nbidirectional = true", "0>1 1>0"),
        ("kind = 'ping-pong'\nfrom = 3\nto = 1", "3>1"),
        ("kind = 'uniform'\nfrom = [0, 1]\nto = '0-2'", "0>1 0>2 1>0 1>2"),
        ("kind = 'incast'\noperation = 'put'", "1>0 2>0 3>0"),
        ("kind = 'incast'\noperation = 'get'\nsinks = 3\ndegree = 2", "3>0 3>1"),
        ("kind = 'flows'\nthreads = 2\nendpoints = 2", "0>1 0>1 0>1 0>1"),
    ] {
        let [result] = &results(&format!("processes = 4\n[[pattern]]\n{keys}"))[..] else {
            panic!("not one result of {keys}")
        };
        assert_eq!(pairs(result).join(" "), expected, "{keys}");
        assert_eq!(result["status"], "completed");
        assert_measured(result);
    }
}

#[test]
fn every_operation_is_checked_on_each_transport_and_layer() {
    let all = "send tag sync-tag put put-notify get add fetch-add swap compare-swap";
    let direct = "send put get add fetch-add swap compare-swap";
    for (transport, layer, operations, sizes) in [
        ("shm", "ucp", all, &[8, 3000, 300_000][..]),
        ("tcp", "ucp", all, &[8, 3000, 300_000]),
        ("shm", "uct", direct, &[8, 3000]),
        ("tcp", "uct", "send", &[8, 3000, 300_000]),
    ] {
        let is_word = |name: &str| name.ends_with("add") || name.ends_with("swap");
        let entries = operations.split(' ').flat_map(|name| {
            let sizes = if is_word(name) { &[4, 8] } else { sizes };
            sizes.iter().map(move |size| format!("{{ operation = '{name}', size = {size} }}"))
        });
        // The schedule, and not the host's speed, decides what is drawn.
        let results = results(&format!(
            "check = true\n[[pattern]]\nkind = 'flows'\nbidirectional = true\nrate = '8k/s'\n\
             window = 4\ntransport = '{transport}'\nlayer = '{layer}'\nmix = [{}]\n\
             completion = {{ sweep = ['confirmed', 'local'] }}",
            entries.collect::<Vec<_>>().join(",")
        ));
        assert_eq!(results.len(), 2);
        for entry in results.iter().flat_map(|result| items(&result["operations"])) {
            assert_measured(entry);
            assert_eq!(entry["routes"][0]["transport"], transport, "{entry}");
        }
    }
}

#[test]
fn a_ping_pong_sends_or_puts_at_both_layers() {
    let results = results(
        "check = true\n[[pattern]]\nkind = 'ping-pong'\nsize = 100\n\
         layer = { sweep = ['ucp', 'uct'] }\noperation = { sweep = ['send', 'put'] }",
    );
    assert_eq!(results.len(), 4);
    results.iter().for_each(assert_measured);
}

#[test]
fn a_wrong_byte_fails_a_checked_run() {
    for (operation, fault) in [
        ("send", "wrong payload: byte 0 of send 0"),
        ("put", "wrong payload: byte 0 of put 0"),
        ("put-notify", "wrong payload: byte 0 of put-notify 0"),
        ("get", "wrong payload: byte 0 of get 0"),
        ("add", "wrong word: add 0"),
    ] {
        let folder = plan(&format!("[[pattern]]\nkind = 'flows'\noperation = '{operation}'"));
        folder.run("--plan p.toml --corrupt-client 0").succeeded();
        folder.run("--plan p.toml --corrupt-client 0 -V").failed(&["rank ", "p.toml:6", fault]);
    }
}

#[test]
fn sweeps_multiply_and_patterns_run_together() {
    let results = results(
        "[[pattern]]\nname = 'a'\nkind = 'flows'\nsize = { sweep = [8, '1K'] }\n\
         [[pattern]]\nname = 'b'\nkind = 'flows'\ntransport = { sweep = ['shm', 'tcp'] }",
    );
    let shown = results.iter().map(|result| {
        let (names, entry) = (items(&result["names"]), &result["operations"][0]);
        let names: Vec<_> = names.iter().flat_map(Value::as_str).collect();
        format!("{} {} {}", names.join(" "), entry["size"], entry["routes"][0]["transport"])
    });
    assert_eq!(
        shown.collect::<Vec<_>>(),
        [
            r#"a size=8 transport=shm 8 "shm""#,
            r#"b size=8 transport=shm 8 "shm""#,
            r#"a size=8 transport=tcp 8 "shm""#,
            r#"b size=8 transport=tcp 8 "tcp""#,
            r#"a size=1K transport=shm 1024 "shm""#,
            r#"b size=1K transport=shm 8 "shm""#,
            r#"a size=1K transport=tcp 1024 "shm""#,
            r#"b size=1K transport=tcp 8 "tcp""#,
        ]
    );
}

#[test]
fn the_totals_are_the_sums_of_their_parts() {
    let text = "version = 1\nprocesses = 3\nduration = '1.5s'\n[[pattern]]\nkind = 'uniform'\n\
                mix = [{ size = 10, weight = 3 }, { operation = 'put', size = 1000 }]";
    let results = Folder::with(&[("p.toml", text)]).run("--plan p.toml --json").results();
    let (result, count) = (&results[0], |part: &Value| number(&part["completed"]));
    for key in ["flows", "operations"] {
        assert_eq!(items(&result[key]).iter().map(count).sum::<f64>(), count(result), "{key}");
        let worst = items(&result[key]).iter().map(|it| number(&it["percentiles_us"]["100"]));
        assert_eq!(worst.fold(0.0, f64::max), number(&result["percentiles_us"]["100"]), "{key}");
    }
    let [sends, puts] = [0, 1].map(|index| count(&result["operations"][index]));
    // Allow six standard deviations, plus the windows that are open at the start and the end.
    let slack = 6.0 * (count(result) * 3.0 / 16.0).sqrt() + 200.0;
    assert!((puts - count(result) / 4.0).abs() < slack, "{sends} sends and {puts} puts");
    let bytes = number(&result["bytes_per_second"]) * 1.5;
    assert!((bytes / (10.0 * sends + 1000.0 * puts) - 1.0).abs() < 1e-9);

    let [first, second] = items(&result["series"]) else { panic!("{}", result["series"]) };
    assert_eq!([&first["second"], &second["second"]], [1.0, 1.5]);
    let [first, second] = [first, second].map(|it| number(&it["messages_per_second"]));
    assert_eq!((first + second / 2.0).round(), count(result));
    assert!((1.0 / 6.0..=1.0).contains(&number(&result["fairness"])));
}

/// Each row's `count`, and then its times from `due_ns` on.
fn trace(keys: &str) -> Vec<Vec<u64>> {
    let folder = plan(&format!("seed = 5\n[[pattern]]\nkind = 'flows'\nrate = '10k/s'\n{keys}"));
    folder.run("--plan p.toml --trace t.csv").succeeded();
    let row = |line: &str| line.split(',').skip(9).map(|it| it.parse().unwrap()).collect();
    folder.read("t.csv").lines().skip(1).map(row).collect()
}

#[test]
fn an_open_loop_keeps_to_its_seeded_schedule() {
    let due = |rows: &[Vec<u64>]| rows.iter().map(|row| row[1]).collect::<Vec<_>>();
    let fixed = trace("arrivals = 'fixed'\nbatch = 4");
    assert_eq!(fixed.len(), 150);
    assert!(due(&fixed).windows(2).all(|it| it[1] - it[0] == 400_000));
    assert!(fixed.iter().all(|row| row[0] == 4 && row[1..].is_sorted()), "{fixed:?}");

    let poisson = due(&trace(""));
    assert_eq!(poisson, due(&trace("transport = 'tcp'\nwindow = 1")));
    assert_ne!(poisson, due(&trace("arrivals = 'uniform'")));
}

#[test]
fn an_overload_shows_as_latency_and_as_unfinished_work() {
    // No host gets past what is due in the warm-up, so all that is measured is still waiting.
    let text = "version = 1\nwarm_up = '100ms'\nduration = '500ms'\ndrain = '500ms'\n\
                [[pattern]]\nkind = 'flows'\nrate = '1e12'\nwindow = 1";
    let allowed = format!("allow_unfinished = true\n{text}");
    let folder = Folder::with(&[("p.toml", text), ("allowed.toml", &allowed)]);
    let ended = folder.run("--plan p.toml").failed(&["p.toml:5", "unfinished", "lower its rate"]);
    ended.printed(&["Status: failed"]);
    let result = &folder.run("--plan allowed.toml --json").succeeded().results()[0];
    assert!(number(&result["unfinished"]) > 5e11, "{}", result["unfinished"]);
    assert!((number(&result["latencies"]) / 5e11 - 1.0).abs() < 0.01, "{}", result["latencies"]);
    assert!(number(&result["percentiles_us"]["0"]) >= 6e5, "{}", result["percentiles_us"]);
    assert_eq!(result["series"][0]["p99_us"], result["percentiles_us"]["99"]);
}

#[test]
fn a_patterns_knobs_become_its_settings() {
    let results = results(
        "[[pattern]]\nkind = 'flows'\nendpoints = 2\ntransport = 'tcp'\ndevice = 'lo'\n\
         verbs = { inline_size = 32, traffic_class = 96, completion_queues = 'separate' }",
    );
    let expected = json!({
        "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo",
        "UCX_RC_VERBS_TX_MIN_INLINE": "32", "UCX_IB_TRAFFIC_CLASS": "96",
    });
    assert_eq!(results[0]["parameters"]["settings"], expected);
    items(&results[0]["flows"]).iter().for_each(assert_measured);
}

#[test]
fn names_stay_text_in_csv_and_html() {
    let folder = plan("name = '</title><b>'\n[[pattern]]\nkind = 'flows'\nname = '=1,\"<script>&'");
    let ended = folder.run("--plan p.toml -v --html p.html --trace t.csv").succeeded();
    for csv in [ended.stdout, folder.read("t.csv")] {
        assert!(csv.lines().nth(1).unwrap().starts_with(r#""'=1,""<script>&",,0,1,"#), "{csv}");
    }
    let page = folder.read("p.html");
    assert!(page.contains("&lt;script&gt;&amp;") && page.contains("&lt;/title&gt;&lt;b&gt;"));
    assert!(!page.contains("<script") && !page.contains("</title><b>"));
}

#[test]
fn a_file_from_windows_means_the_same() {
    let text = "\u{feff}version = 1\r\nduration = '50 ms'\r\n[[pattern]]\r\nkind = 'Ping_Pong'\r\n\
                size = '1.5 kB'\r\n";
    let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        let ended = Folder::with(&[("p.toml", bytes)]).run("--plan p.toml").succeeded();
        ended.printed(&["ping-pong through ucp", "send 1536 B"]);
    }
}
