//! `--fabric` on one host, and its verdicts on made-up figures. `cargo xtask host-test` has real faults.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Folder, Running, items, number, perftest, run, signal};

/// No pair is slow under these flags, however busy this host is.
const BRIEF: &str = "--fabric --duration 5ms --slow-below 0";

/// What a made-up pair does, from one host to another.
#[derive(Clone, Copy)]
enum Pair {
    Normal,
    Slow,
    Late,
    Dead,
}

fn report(count: usize, rails: usize, pair: impl Fn(usize, usize) -> Pair) -> Value {
    let matrix = |figures: [f64; 3]| -> Vec<Vec<_>> {
        let figure =
            |from, to| figures.get(pair(from, to) as usize).filter(|_| from != to).copied();
        (0..count).map(|from| (0..count).map(|to| figure(from, to)).collect()).collect()
    };
    let pairs = (0..count).flat_map(|a| (a + 1..count).map(move |b| [a, b]));
    let dead = pairs.filter(|&[a, b]| matches!(pair(a, b), Pair::Dead));
    let remark = |it| json!({ "hosts": it, "failure": { "fault": "dead", "reason": "silence" } });
    let remarks: Value = dead.map(remark).collect();
    let rail = |index| {
        json!({
            "name": format!("tcp/eth{index}"), "path": "IPv4", "remarks": remarks,
            "devices": vec![json!({ "name": format!("eth{index}") }); count],
            "latency_us": matrix([10.0, 10.0, 500.0]), "bytes_per_second": matrix([1e9, 5e8, 1e9]),
        })
    };
    let hosts: Value =
        (0..count).map(|it| json!({ "name": format!("n{it}"), "rank": it })).collect();
    let result = json!({ "kind": "fabric", "hosts": hosts, "rails": (0..rails).map(rail).collect::<Value>() });
    json!({ "format": "ucx-perftest", "version": 1, "results": [result] })
}

/// Each finding's part, fault and hosts.
fn findings(result: &Value) -> Vec<String> {
    let brief =
        |it: &Value| format!("{} {} {}", it["part"], it["fault"], it["hosts"]).replace('"', "");
    items(&result["findings"]).iter().map(brief).collect()
}

#[track_caller]
fn judge(count: usize, rails: usize, pair: impl Fn(usize, usize) -> Pair) -> Vec<String> {
    let folder = Folder::with(&[("a.json", report(count, rails, pair).to_string())]);
    let ended = folder.run("--fabric --rejudge a.json --json");
    let findings = findings(&ended.results()[0]);
    assert_eq!(ended.status.code(), Some(i32::from(!findings.is_empty())));
    findings
}

fn when(is_bad: bool, pair: Pair) -> Pair {
    if is_bad { pair } else { Pair::Normal }
}

#[test]
fn the_blame_falls_on_the_widest_part_that_is_bad_throughout() {
    use Pair::*;
    assert_eq!(judge(5, 2, |_, _| Normal), [""; 0]);
    assert_eq!(judge(2, 1, |_, _| Dead), ["link dead [0,1]"]);
    assert_eq!(judge(4, 1, |_, _| Dead), ["rail dead []"]);
    assert_eq!(judge(4, 1, |a, b| when(a + b == 4, Late)), ["link high_latency [1,3]"]);
    assert_eq!(judge(3, 1, |a, b| when(a == 1 || b == 1, Slow)), ["device slow [1]"]);
    assert_eq!(judge(9, 1, |_, b| when(b == 4, Slow)), ["device slow [4]"]);
    assert_eq!(judge(9, 1, |a, b| when((a < 3) != (b < 3), Dead)), ["group dead [0,1,2]"]);
    let on_both = ["host dead [2]", "device dead [2]", "device dead [2]"];
    assert_eq!(judge(4, 2, |a, b| when(a == 2 || b == 2, Dead)), on_both);
}

#[test]
fn one_fault_neither_hides_another_nor_spreads_to_the_healthy() {
    let mixed = |a: usize, b: usize| match [a.min(b), a.max(b)] {
        [0, _] => Pair::Dead,
        [2, 3] => Pair::Dead,
        pair => when(pair.contains(&5), Pair::Slow),
    };
    assert_eq!(judge(8, 1, mixed), ["device dead [0]", "device slow [5]", "link dead [2,3]"]);
    let most: Vec<_> = (2..8).map(|host| format!("device dead [{host}]")).collect();
    assert_eq!(judge(8, 1, |a, b| when(a.max(b) > 1, Pair::Dead)), most);
}

#[test]
fn the_limit_for_slow_can_be_moved_and_names_stay_text() {
    let mut report = report(4, 1, |a, b| when([a, b] == [3, 1], Pair::Slow));
    report["results"][0]["hosts"][1]["name"] = "<b>\u{1b}[2J".into();
    let folder = Folder::with(&[("a.json", report.to_string())]);
    folder.run("--fabric --rejudge a.json --slow-below 45").succeeded();
    let ended = folder.run("--fabric --rejudge a.json --html a.html").failed(&["fabric: 1"]);
    ended.printed(&["is slow: 477 MiB/s from n3 to <b> [2J and 954 back, where 954 is normal."]);
    let page = folder.read("a.html");
    assert!(page.contains("n3 to &lt;b&gt; [2J: slow, 477 MiB/s") && !page.contains("<b>"));
}

#[test]
fn waiting_for_a_cpu_excuses_as_much_as_it_explains() {
    for (cpu_wait, phrase) in
        [(0.1, "n1 and n3 on tcp/eth0 is slow"), (0.3, "leaves out 1 of the pairs")]
    {
        let mut report = report(4, 1, |a, b| when([a, b] == [3, 1], Pair::Slow));
        report["results"][0]["rails"][0]["remarks"] =
            json!([{ "hosts": [1, 3], "cpu_wait": cpu_wait }]);
        let ended =
            Folder::with(&[("a.json", report.to_string())]).run("--fabric --rejudge a.json");
        assert_eq!(ended.printed(&[phrase]).status.success(), cpu_wait > 0.2);
    }
}

#[test]
fn every_pair_is_measured_and_the_report_can_be_judged_again() {
    let folder = Folder::with(&[("a.json", "")]);
    let ended = folder.run(&format!("{BRIEF} --processes 3 --json a.json")).succeeded();
    assert!(ended.stderr.contains("on one host") && ended.stderr.contains("tcp/lo: round 1 of 3"));
    let result = &folder.json("a.json")["results"][0];
    for (from, to) in (0..9).map(|cell| (cell / 3, cell % 3)) {
        let cells = ["latency_us", "bytes_per_second"].map(|it| &result["rails"][0][it][from][to]);
        assert!(cells.iter().all(|&it| if from == to { it.is_null() } else { number(it) > 0.0 }));
    }
    assert_eq!(folder.run("--fabric --slow-below 0 --rejudge a.json").stdout, ended.stdout);
}

#[test]
fn a_wrong_byte_is_blamed_on_its_sender() {
    let ended = run(perftest(&format!("{BRIEF} --processes 4 --corrupt-client 2 --json")));
    let result = &ended.failed(&["fabric: 1"]).results()[0];
    assert_eq!(findings(result), ["device corrupt [2]"]);
    assert!(result["findings"][0]["text"].to_string().contains("byte 32768 of 65536"), "{result}");
}

#[test]
fn a_launcher_needs_no_leader_and_a_missing_rank_costs_only_its_own_pairs() {
    let home = Folder::with(&[("a.json", "")]);
    let start = |rank: &str, flags: &str| {
        let mut command = crate::support::command("unshare", "--map-root-user --net sh -ec");
        let script = "ip link set lo up; for rank in $0; do PMI_RANK=$rank \"$@\" & done; wait $!";
        command.args([script, rank, env!("CARGO_BIN_EXE_ucx-perftest")]).args(flags.split(' '));
        command.env("PMI_SIZE", "4").env("HOME", home.path(""));
        Running::start(command).end()
    };
    let ended = start("3 1 0", &format!("{BRIEF} --join-timeout 3s --json"));
    let result = &ended.failed(&["have not come: 2"]).results()[0];
    assert_eq!(findings(result), ["host dead [3]"]);
    assert!(
        result["hosts"][3]["rank"] == 2 && result["rails"][0]["measured_pairs"] == 3,
        "{result}"
    );
    assert_eq!(fs::read_dir(home.path("")).unwrap().count(), 1);
    start("1", "--fabric --join-timeout 0").failed(&["has not appeared", "--leader"]);
}

#[test]
fn an_interrupted_check_says_so() {
    let mut leader = Running::start(perftest("--fabric --processes 3 --duration 1h --json"));
    leader.stderr.find("round 1 of 3");
    signal(leader.id(), Signal::INT);
    let ended = leader.end();
    assert_eq!(ended.status.code(), Some(130));
    assert!(ended.json()["complete"] == false && ended.results()[0]["status"] == "interrupted");
}

#[test]
fn bad_input_is_refused() {
    let mut short = report(3, 1, |_, _| Pair::Normal);
    short["results"][0]["rails"][0]["latency_us"][1] = json!([1.0]);
    let other = json!({ "format": "ucx-perftest", "version": 1, "results": [] });
    let folder = Folder::with(&[("short", short.to_string()), ("other", other.to_string())]);
    for (flags, phrase) in [
        ("--rejudge short", "not for 3 hosts"),
        ("--rejudge other", "no report of --fabric"),
        ("--slow-below 100", "below 100"),
        ("--pair-timeout 0", "above zero"),
        ("--leader 127.0.0.1:0 --rank 0", "needs --processes"),
        ("--leader 127.0.0.1:0 --rank 0 --processes 2 --join-timeout 0", "no other rank"),
        ("-t get", "cannot be used with"),
    ] {
        folder.run(&format!("--fabric {flags}")).failed(&[phrase]);
    }
}
