//! Sweeps, the JSON document, and the progress bar.

use std::fs::{self, File};
use std::os::fd::OwnedFd;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};

use crate::support::{Folder, Running, all_tests, eventually, info, perftest, run};

#[test]
fn every_test_sweeps_with_its_payloads_intact() {
    for flags in ["UCX_TLS=shm -V", "UCX_TLS=shm", "UCX_TLS=tcp -V", "-l -V", "-T 2"] {
        for test in all_tests() {
            let is_atomic = crate::support::ATOMICS.contains(&test);
            let (range, sizes) = if is_atomic {
                ("3:8", json!([4, 8]))
            } else {
                ("2K:8K", json!([2048, 4096, 8192]))
            };
            let line = format!("{flags} -t {test} --sweep {range} -n 100 -w 0 --json");
            let results = run(perftest(&line)).succeeded().results();
            assert_eq!(results.iter().map(|it| it["size"].clone()).collect::<Value>(), sizes);
        }
    }
}

#[test]
fn a_sweep_has_a_row_and_a_protocol_for_each_size() {
    let line = "UCX_RNDV_THRESH=1M -t tag_bw --sweep 8:4M -n 20 -w 0";
    let csv = run(perftest(&format!("{line} -v -X"))).succeeded();
    let sizes = (3..=22).map(|exponent| format!("{},20", 1 << exponent));
    let expected: Vec<_> = ["size,iterations".to_owned()].into_iter().chain(sizes).collect();
    assert_eq!(csv.first_fields(2), expected);
    assert_eq!(csv.stdout.matches("rendezvous").count(), 3, "{csv:#?}");
    run(perftest(line)).succeeded().printed(&["size: 8 to 4M", "| Size |", "4194304 20 "]);
}

#[test]
fn a_sweep_runs_fewer_iterations_as_messages_grow() {
    let ended = run(perftest("-l -t put_bw --sweep 8K:32K -w 0 -v")).succeeded();
    assert_eq!(ended.first_fields(2)[1..], ["8192,100000", "16384,65536", "32768,32768"]);
}

#[test]
fn a_sweep_keeps_its_one_connection() {
    // The first size is soon over, and the last would take hours.
    let line = "UCX_INSPECT=y -t ucp_put_bw --sweep 1:16M -n 1e6 -w 0 -v";
    let mut client = Running::start(perftest(line));
    client.stdout.find("1,1000000");
    eventually("one endpoint that has carried more than one size", || {
        let json = run(info(&format!("--pid {} --json", client.id()))).succeeded().json();
        let counters = &json["workers"][0]["counters"];
        counters["endpoints"][0]["lanes"][0]["sent"]["messages"].as_u64() > Some(1_000_000)
            && counters["endpoints_opened"] == 1
    });
}

#[test]
fn a_sweep_keeps_the_rows_before_a_size_that_cannot_be_sent() {
    let ended = run(perftest("-t am_lat -x shm --sweep 4K:4M -n 10 -v")).failed(&["cannot send"]);
    assert_eq!(ended.first_fields(1)[..3], ["size", "4096", "8192"]);
}

#[test]
fn json_has_its_version_the_settings_and_the_host() {
    let line = "UCX_RNDV_THRESH=4K -t tag_lat -s 8K -n 1e3 -R 99.99 --json";
    let json = run(perftest(line)).succeeded().json();
    assert_eq!(
        json!([json["format"], json["version"], json["complete"], json["command"][2]]),
        json!(["ucx-perftest", 1, true, "tag_lat"])
    );
    let settings = &json["settings"];
    assert!(settings["UCX_RNDV_THRESH"] == "4K" && settings["UCX_TLS"] == "all", "{settings}");
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let result = &json["results"][0];
    assert!(json["host"]["name"] == name.trim() && result["server"]["host"] == json["host"]);

    let number = |field: &str| result[field].as_f64().unwrap();
    assert!((number("latency_us") * 2000.0 / 1e6 / number("seconds") - 1.0).abs() < 1e-9);
    assert!((number("bytes_per_second") / number("messages_per_second") - 8192.0).abs() < 1e-6);
    let ranks = ["0", "50", "90", "99", "99.9", "99.99", "100"];
    let percentiles = ranks.map(|rank| result["percentiles_us"][rank].as_f64().unwrap());
    assert!(percentiles.is_sorted() && percentiles[0] > 0.0, "{result}");
    assert!(result["route"]["protocol"].as_str().unwrap().starts_with("rendezvous"));
}

/// Stored documents depend on these names, and so does the manual.
#[test]
fn the_fields_of_version_1_are_all_there_and_documented() {
    let json = run(perftest("-t get -n 10 --json")).succeeded().json();
    let (result, manual) = (&json["results"][0], include_str!("../../../docs/reports.md"));
    for (object, names) in [
        (&json, "command complete format host library_version results settings started version"),
        (&json["host"], "architecture kernel memory_bytes name processor"),
        (
            result,
            "bytes_per_second client iterations kind latency_us lines messages_per_second names \
             parameters percentiles_us route seconds server size status test threads",
        ),
        (&result["route"], "device emulated protocol transport waiting"),
        (&result["client"], "cpus host"),
        (
            &result["parameters"],
            "checked copy_out flow_window gathered header layout list loopback memory on_demand probe \
             recv_data safe_api scattered segments stride thread_mode threads user_memory wake_up \
             warm_up wildcard window",
        ),
    ] {
        let mut keys: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
        keys.sort_unstable();
        assert_eq!(keys.join(" "), names);
        keys.iter().for_each(|key| assert!(manual.contains(&format!("`{key}`")), "{key}"));
    }
}

#[test]
fn a_json_file_goes_with_the_table_and_survives_an_interruption() {
    let folder = Folder::with(&[("b", "short -n 10\nendless -n 0\n")]);
    let read =
        || serde_json::from_slice::<Value>(&fs::read(folder.path("out.json")).unwrap()).unwrap();
    let mut client = folder.start(perftest("-t tag_lat -b b --json out.json"));
    client.stdout.find("+endless");
    drop(client);
    let json = read();
    assert!(json["complete"] == false && json["results"][0]["iterations"] == 10, "{json}");

    folder.run("-t get -n 20 --json out.json").succeeded().printed(&["Final: 20"]);
    let json = read();
    assert!(json["complete"] == true && json["results"][0]["iterations"] == 20, "{json}");

    let ended = folder.run("-t get --json absent/out").failed(&["cannot create absent/out"]);
    assert_eq!(ended.stdout, "");
    folder.run("-t get --json /dev/full").failed(&["cannot write to /dev/full"]);
}

/// Starts a test whose standard error is a terminal, and returns the terminal's other end.
fn on_a_terminal(line: &str) -> (Running, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen: OwnedFd = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    rustix::io::ioctl_fionbio(&screen, true).unwrap();
    let mut command = perftest(line);
    command.env("TERM", "xterm").stderr(ioctl_tiocgptpeer(&screen, flags).unwrap());
    (Running::start(command), screen.into())
}

/// Appends what has been drawn since the last call.
fn look(mut screen: &File, drawn: &mut Vec<u8>) -> String {
    // The read always ends in an error: either no data is ready, or the terminal has closed.
    let _ = std::io::Read::read_to_end(&mut screen, drawn);
    String::from_utf8_lossy(drawn).into()
}

#[test]
fn a_terminal_shows_progress_and_is_left_clean() {
    let (client, screen) = on_a_terminal("-t put_bw -n 0 -f");
    let drawn = &mut Vec::new();
    eventually("a count", || look(&screen, drawn).split(" iterations").any(|it| it.contains(',')));
    drop(client);

    let (client, screen) = on_a_terminal("-t put_bw --sweep 8:16 -n 100");
    assert!(!client.end().succeeded().stdout.contains('\x1b'));
    let text = look(&screen, &mut Vec::new());
    assert!(text.contains("put_bw 16 [") && text.contains("0%"), "{text:?}");
    assert!(text.ends_with("\x1b[2K"), "{text:?}");

    let (client, screen) = on_a_terminal("-t put_bw -n 100 -q");
    client.end().succeeded();
    assert_eq!(look(&screen, &mut Vec::new()), "");
}

#[test]
fn a_host_after_json_is_not_taken_for_a_file() {
    let folder = Folder::with(&[("unused", "")]);
    for host in ["localhost", "127.0.0.1", "::1"] {
        folder.run(&format!("-t get -n 5 --json {host}")).failed(&["put the host before --json"]);
        assert!(!folder.path(host).exists());
    }
    folder.run("-t get -n 5 --json ./localhost").succeeded();
    assert_eq!(folder.json("localhost")["results"][0]["iterations"], 5);
}

#[test]
fn a_run_that_measures_nothing_leaves_the_earlier_reports() {
    let batch = "first -x none\nsecond\n";
    let folder = Folder::with(&[("a.json", "earlier"), ("a.html", "earlier"), ("b", batch)]);
    // The first server cannot be found, and the second test is skipped.
    for flags in ["127.0.0.1 -6", "-x none"] {
        let line = format!("{flags} -t get --json a.json --html a.html");
        folder.run(&line).failed(&["a.json is unchanged", "a.html is unchanged"]);
        assert_eq!([folder.read("a.json"), folder.read("a.html")], ["earlier"; 2]);
    }
    folder.run("-t get -n 5 -b b -v --json a.json").failed(&["1 skipped"]);
    let results = &folder.json("a.json")["results"];
    assert_eq!([&results[0]["status"], &results[1]["status"]], ["skipped", "completed"]);
}

#[test]
fn a_size_with_commas_is_explained() {
    let ended = run(perftest("-t tag_lat -n 5 -w 0 -s 1,000,000 --json")).succeeded();
    assert!(ended.stderr.contains("1 + 0 + 0 = 1 bytes; for one number, write -s 1000000"));
    assert_eq!(ended.results()[0]["size"], 1);
    for list in ["16,48", "1K,512", "100,200 -D iov"] {
        assert_eq!(
            run(perftest(&format!("-t tag_lat -n 5 -w 0 -s {list}"))).succeeded().stderr,
            ""
        );
    }
}

#[test]
fn a_run_lasts_for_its_duration_or_its_iterations() {
    for flags in ["-t tag_lat -V", "-t put_bw --sweep 8:16", "-t tag_bw -T 2", "-t get -l -n 0"] {
        let start = std::time::Instant::now();
        let results =
            run(perftest(&format!("{flags} -w 0 --duration 200ms --json"))).succeeded().results();
        assert!(start.elapsed().as_millis() >= 200 * results.len() as u128, "{flags}");
        assert!(results.iter().all(|it| it["status"] == "completed"), "{flags}");
    }
    let results = run(perftest("-t tag_lat --duration 1h -n 77 --json")).succeeded().results();
    assert_eq!(results[0]["iterations"], 77);
    run(perftest("-t get --duration 5")).failed(&["it has no unit"]);
}

#[test]
fn a_page_has_its_date_and_does_not_call_gaps_latencies() {
    let folder = Folder::with(&[("unused", "")]);
    folder.run("-t tag_bw --sweep 8:16 -n 20 -w 0 --html a.html").succeeded();
    let page = folder.read("a.html");
    assert!(page.contains("Time between sends by size") && !page.contains("Latency"), "{page}");
    assert!(page.contains(" UTC</p>"), "{page}");
}

#[test]
fn a_no_break_space_is_named_in_a_plan_and_in_a_flag() {
    let folder = Folder::with(&[("p.toml", "version\u{a0}= 1\n")]);
    folder.run("--plan p.toml").failed(&["p.toml:1", "no-break space (U+00A0)"]);
    let mut command = perftest("");
    command.arg("-t\u{a0}get");
    run(command).failed(&["no-break space (U+00A0)"]);
}
