//! Plans and launches that are refused before any traffic starts.

use crate::support::{Folder, perftest, plan};

#[track_caller]
fn assert_refused(folder: &Folder, line: &str, phrases: &[&str]) {
    let ended = folder.run(line).failed(phrases);
    assert_eq!(ended.stdout, "", "{ended:#?}");
}

#[test]
fn a_fault_has_its_line_and_a_suggestion() {
    for (keys, phrases) in [
        ("widnow = 3", &["p.toml:8", "\"widnow\"", "did you mean", "window"][..]),
        ("size = '4 ms'", &["p.toml:8", "size", "\"ms\" is not a unit", "64KiB"]),
        ("rate = '5 parsecs'", &["p.toml:8", "50k/s"]),
        ("to = 7", &["p.toml:8", "no rank 7 among 2", "0 to 1"]),
        ("to = 0", &["p.toml:8", "cannot talk to itself"]),
        ("operation = 'putt'", &["p.toml:8", "did you mean", "put"]),
        ("layer = 'uct'\noperation = 'tag'", &["p.toml:9", "layer = \"ucp\""]),
        ("operation = 'add'\nsize = 16", &["p.toml:9", "use 4 or 8"]),
        ("arrivals = 'fixed'", &["p.toml:8", "add a rate"]),
        ("window = 2\nbatch = 3", &["p.toml:9", "raise window"]),
        ("window = 0", &["p.toml:8", "from 1 to 65536"]),
        ("size = [8, 16]", &["p.toml:8", "{ sweep = [...] }"]),
        ("size = { sweep = [8,\n'16 furlongs'] }", &["p.toml:9", "furlongs"]),
        ("mix = [{ size = 8, wieght = 1 }]", &["p.toml:8", "weight"]),
        ("verbs.inline = 1", &["p.toml:8", "inline_size"]),
        ("sinks = 1", &["p.toml:8", "no key \"sinks\" here"]),
        ("duration = '1s'", &["p.toml:8", "move it above"]),
        ("size = 4K", &["p.toml:8"]),
        ("threads = 256\nendpoints = 4096", &["p.toml:6", "fewer processes"]),
    ] {
        let folder = plan(&format!("[[pattern]]\nkind = 'flows'\n{keys}"));
        assert_refused(&folder, "--plan p.toml", phrases);
    }
}

#[test]
fn what_the_host_cannot_do_names_the_pattern() {
    for (keys, phrase) in [
        ("transport = { sweep = ['shm', 'tpc'] }", "choose from: "),
        ("transport = 'tcp'\nlayer = 'uct'\noperation = 'get'", "tcp has no get of its own"),
        ("size = '500TB'", "lower the size"),
        ("cpus = 1000", "CPU"),
    ] {
        let folder = plan(&format!("[[pattern]]\nkind = 'flows'\n{keys}"));
        assert_refused(&folder, "--plan p.toml", &["p.toml:6", phrase]);
    }
}

#[test]
fn a_plan_has_a_version_and_traffic() {
    for (text, phrases) in [
        ("", &["p.toml:1", "add version = 1"][..]),
        ("novelty = 1\nversion = 2", &["p.toml:2", "reads version 1"]),
        ("version = 1", &["add a [[pattern]]"]),
        ("version = 1\nduration = 5", &["p.toml:2", "no unit", "2s"]),
    ] {
        assert_refused(&Folder::with(&[("p.toml", text)]), "--plan p.toml", phrases);
    }
}

#[test]
fn a_launch_that_cannot_work_is_refused() {
    let folder = plan("[[pattern]]\nkind = 'flows'");
    for (line, phrase) in [
        ("--plan absent.toml", "absent.toml"),
        ("--plan p.toml -t get", "cannot be used with"),
        ("--plan p.toml --html no/folder/p.html", "no/folder/p.html"),
        ("--plan p.toml --leader 127.0.0.1:1", "--rank"),
        ("--plan p.toml --leader 127.0.0.1 --rank 0", "HOST:PORT"),
        ("--plan p.toml --leader 127.0.0.1:1 --rank 2 --processes 2", "no rank 2 of 2"),
        ("--leader 127.0.0.1:0 --rank 0", "rank 0 needs --plan"),
        ("--plan p.toml -w 5", "cannot be used with"),
        ("--processes 3", "--plan"),
    ] {
        assert_refused(&folder, line, &[phrase]);
    }
    let mut launched = perftest("--plan p.toml");
    launched.envs([("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "4")]);
    folder.start(launched).end().failed(&["4 processes were launched", "--leader"]);
}

#[test]
fn an_absent_device_draws_a_warning() {
    let ended = plan("[[pattern]]\nkind = 'flows'\ndevice = 'lo,mlx5_9:1'").run("--plan p.toml");
    assert!(ended.succeeded().stderr.contains("mlx5_9:1"));
}
