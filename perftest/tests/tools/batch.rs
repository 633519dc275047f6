//! Batch files: nesting, the ways in which they are saved, and lines that cannot run.

use serde_json::json;

use crate::support::{Folder, Running, perftest};

const TESTS: &str = "# Latency first\nping -t tag_lat\n\nflood   -t put_bw -n 20\n";
const SIZES: &str = "   8 -s 8\n  1k -s 1K\n";

fn nested() -> Folder {
    Folder::with(&[("tests", TESTS), ("sizes", SIZES)])
}

#[test]
fn files_nest_first_outermost_and_lines_override_the_command_line() {
    let ended = nested().run("-b ./tests -b sizes -n 10 -s 99 -w 0 -v -f").succeeded();
    assert_eq!(
        ended.first_fields(3),
        ["tests,sizes,iterations", "ping,8,10", "ping,1k,10", "flood,8,20", "flood,1k,20"]
    );
    // The test may come from any file, and no line inherits from the one above it.
    let results = nested().run("-b sizes -b tests -n 10 -w 0 --json").succeeded().results();
    let runs = results.iter().map(|it| json!([it["test"], it["size"], it["iterations"]]));
    assert_eq!(
        runs.collect::<serde_json::Value>(),
        json!([["tag_lat", 8, 10], ["put_bw", 8, 20], ["tag_lat", 1024, 10], ["put_bw", 1024, 20]])
    );
}

#[test]
fn csv_keeps_its_columns_whatever_the_threads_and_sizes() {
    let lines = "one -n 1e6\ntwo -T 2 -n 100\nlarge -T 3 -s 1M -n 5\n";
    let folder = Folder::with(&[("b", lines)]);
    let csv = folder.run("-t tag_bw -b b -w 0 -v").succeeded().stdout;
    let columns: Vec<_> = csv.lines().map(|line| line.split(',').count()).collect();
    assert!(columns.len() >= 4 && columns.iter().all(|&count| count == 9), "{csv}");
    let results = folder.run("-t tag_bw -b b -w 0 --json").succeeded().results();
    assert_eq!([&results[0]["iterations"], &results[2]["size"]], [1_000_000, 1 << 20]);
}

#[test]
fn the_table_names_each_test_and_stays_aligned() {
    let plain = nested().run("-b tests -b sizes -n 10 -w 0").succeeded();
    assert_eq!(plain.stdout.matches("Final:").count(), 4);
    plain.printed(&["+ping/8--------+", "+flood/1k------+", "latency (usec)", "overhead (usec)"]);

    let folder = Folder::with(&[("names", "a_name_that_is_longer_than_the_column\nb -s 9")]);
    let table = folder.run("-t get -b names -n 10 -w 0 -f").succeeded().printed(&["b 10 "]).stdout;
    let widths: Vec<_> = table.lines().map(str::len).collect();
    assert!(widths[..5].iter().all(|&width| width == widths[0]), "{table}");
    assert_eq!(widths[5..], [widths[0] - 2; 2], "{table}");
}

#[test]
fn a_file_is_read_however_it_was_saved() {
    let untidy = "\t# note\n \t\nping\t-t\ttag_lat  # why\n#skipped -t get\nflood -t put_bw -n20 ";
    let with_mark = format!("\u{feff}{}", TESTS.replace('\n', "\r\n"));
    for bytes in [
        untidy.as_bytes().to_vec(),
        with_mark.clone().into_bytes(),
        with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        TESTS.replace('\n', "\r").into_bytes(),
        [b"# caf\xe9\n", TESTS.as_bytes()].concat(),
    ] {
        let ended = Folder::with(&[("b", bytes)]).run("-b b -n 10 -w 0 -v -f").succeeded();
        assert_eq!(ended.first_fields(2), ["b,iterations", "ping,10", "flood,20"]);
    }
}

#[test]
fn a_syntax_error_gives_file_and_line_before_any_test_starts() {
    for (line, phrase) in [
        ("x -t tag_lot", "did you mean tag_lat?"),
        ("x -t get -s 12abc", "12abc"),
        ("x -t get -s", "a value is required"),
        ("x -t get -Z", "'-Z'"),
        ("x -t get -m cdua", "\"cdua\""),
        ("two words -t get", "'words'"),
        ("-t get", "expected a name before -t"),
        ("x -t get -p 7", "-p applies to the whole run"),
        ("x -b inner", "-b applies to the whole run"),
        ("x -t get --", "'--'"),
        ("x\0y -t get", "is not text"),
        ("-\u{1b}[2J", "expected a name before -?[2J"),
        ("x -s 1\u{9b}2J", "'1?2J'"),
        ("x -s 8", "no test is named"),
    ] {
        let inner = format!("good -t get\r\n\r\n# note\r\n{line}\r\n");
        let ended = Folder::with(&[("outer", SIZES), ("inner", &inner)]).run("-b outer -b inner");
        let ended = ended.failed(&["inner:4: ", phrase]);
        assert_eq!((ended.status.code(), &*ended.stdout), (Some(2), ""), "{ended:#?}");
    }
}

#[test]
fn a_file_that_is_absent_empty_or_endless_is_refused() {
    let folder = Folder::with(&[("notes", "# only this\n\n")]);
    folder.run("-t get -b absent").failed(&["batch file absent", "No such file"]);
    folder.run("-t get -b .").failed(&["batch file .", "directory"]);
    folder.run("-t get -b notes").failed(&["notes has only blank lines and comments"]);
    folder.run("-t get -b /dev/zero").failed(&["/dev/zero is over 1 MiB"]);
}

#[test]
fn a_line_that_cannot_run_is_skipped_and_the_rest_run() {
    let text = "first -t tag_lat\n\
                gpu -t ucp_put_bw -m rocm -T 32 -L warp\n\
                absent -t put_lat -x rc_mlx5\n\
                wide -t ucp_fadd -s 1K\n\
                large -t am_lat -D short -s 1M -T 2\n\
                damaged -t tag_bw -V -T 2 --corrupt-client 3\n\
                alone -t stream_lat -l\n\
                last -t get\n";
    let folder = Folder::with(&[("b", text)]);
    let ended = folder.run("-b b -n 10 -w 0 -v -f").failed(&[
        "b:2: skipped gpu: -m rocm is not supported",
        "b:3: skipped absent: no transport \"rc_mlx5\"",
        "b:4: skipped wide: ucp_fadd works on one word",
        // Both sides find this, and either may be first.
        "b:5: skipped large: ",
        "shm cannot send 1048576 bytes",
        "b:6: failed damaged: the server failed: wrong payload",
        "of 8 tests, 4 skipped and 1 failed",
    ]);
    assert_eq!(ended.first_fields(2), ["b,iterations", "first,10", "alone,10", "last,10"]);

    let json = folder.run("-b b -n 10 -w 0 --json").failed(&[]).json();
    let wide = &json["results"][3];
    assert_eq!(json!([wide["status"], wide["lines"]]), json!(["skipped", ["b:4"]]));
    assert!(wide["reason"].as_str().unwrap().contains("-s 4 or -s 8") && json["complete"] == true);
}

#[test]
fn a_server_runs_a_whole_batch_without_its_files() {
    let folder = Folder::with(&[("b", "a -t tag_lat -T 2\nb -t put_lat -x shm\nc -t get\n")]);
    for (settings, rows, status) in
        [("", &["b", "a", "b", "c"][..], 0), ("UCX_TLS=tcp", &["b", "a", "c"], 1)]
    {
        let (server, port) =
            Running::server(perftest(&format!("{settings} --listen=127.0.0.1 -p 0 -b absent")));
        let client = folder.run(&format!("127.0.0.1 -p {port} -b b -n 10 -w 0 -v -f"));
        assert_eq!(client.first_fields(1), rows, "{client:#?}");
        assert_eq!(client.stderr.contains("b:2: skipped b: the server failed"), status == 1);
        let server = server.end();
        assert_eq!([client.status.code(), server.status.code()], [Some(status); 2], "{server:#?}");
    }
}

#[test]
fn the_loss_of_the_server_ends_the_batch() {
    let folder = Folder::with(&[("b", "endless -n 0\nsecond\nthird\n")]);
    let (server, port) = Running::server(perftest("--listen=127.0.0.1 -p 0"));
    let mut client = folder.start(perftest(&format!("127.0.0.1 -p {port} -t tag_lat -b b")));
    client.stdout.find("+endless");
    drop(server);
    let ended = client.end().failed(&["b:1: failed endless", "error: the server went away"]);
    assert!(!ended.stderr.contains("third"), "{ended:#?}");
}

#[test]
fn names_stay_text_in_csv_and_json() {
    let folder = Folder::with(&[("a,b", "=1+1\nsay,\"hi\"\\\ngröße\n")]);
    let csv = folder.run("-t get -b a,b -n 10 -w 0 -v -f").succeeded().stdout;
    let starts = ["\"a,b\",iterations,", "'=1+1,10,", "\"say,\"\"hi\"\"\\\",10,", "größe,10,"];
    assert_eq!(csv.lines().zip(starts).filter(|(it, start)| it.starts_with(start)).count(), 4);
    let results = folder.run("-t get -b a,b -n 10 -w 0 --json").succeeded().results();
    let names: Vec<_> = results.iter().map(|result| &result["names"][0]).collect();
    assert_eq!(names, ["=1+1", "say,\"hi\"\\", "größe"]);
}

#[test]
fn a_percentile_never_stands_under_anothers_title() {
    let folder = Folder::with(&[("b", "median\ntail -R 99\n")]);
    folder.run("-t get -b b -n 10 -f").succeeded().printed(&["50.0%ile", "99.0%ile"]);
    folder.run("-t get -b b -n 10 -f -v").failed(&["b:2: skipped tail: -R 99.0 differs"]);
}
