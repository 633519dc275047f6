//! A plan's processes: how they meet, and what becomes of a run when one of them is lost.

use std::path::Path;

use rustix::process::Signal;

use crate::support::{Folder, Running, eventually, items, number, perftest, plan, signal};

const ENDLESS: &str =
    "version = 1\nprocesses = 3\nduration = '1h'\n[[pattern]]\nkind = 'uniform'\nrate = '1k'";

/// Starts rank 0, and returns the flag that leads to it.
fn leader(folder: &Folder, flags: &str) -> (Running, String) {
    let mut leader =
        folder.start(perftest(&format!("--plan p.toml --leader 127.0.0.1:0 --rank 0 {flags}")));
    let line = leader.stderr.find(" ranks on port ");
    (leader, format!("--leader 127.0.0.1:{}", line.rsplit(' ').next().unwrap()))
}

/// Starts an endless plan, and waits for its first second.
fn endless() -> (Folder, Running, Vec<u32>) {
    let folder = Folder::with(&[("p.toml", ENDLESS)]);
    let mut leader = folder.start(perftest("--plan p.toml --json p.json --html p.html"));
    leader.stderr.find("[  1.0 s]");
    let ranks = leader.children();
    assert_eq!(ranks.len(), 3);
    (folder, leader, ranks)
}

#[track_caller]
fn assert_kept(folder: &Folder, status: &str) {
    let report = folder.json("p.json");
    let result = &report["results"][0];
    assert_eq!((&report["complete"], &result["status"]), (&false.into(), &status.into()));
    assert!(number(&result["seconds"]) >= 1.0 && !items(&result["series"]).is_empty(), "{result}");
    assert!(folder.read("p.html").contains("results so far"));
}

fn assert_gone(ranks: &[u32]) {
    let is_gone =
        |&rank: &u32| crate::support::status(rank, "State").is_none_or(|it| it.starts_with('Z'));
    eventually("the ranks to end", || ranks.iter().all(is_gone));
}

#[test]
fn ranks_come_from_flags_or_from_a_launcher() {
    let folder = plan("[[pattern]]\nkind = 'incast'");
    let (leader, address) = leader(&folder, "--processes 5 --json");
    let launched = |variables: [(&str, &str); 2]| {
        let mut command = perftest(&address);
        command.envs(variables);
        Running::start(command)
    };
    let ranks = [
        Running::start(perftest(&format!("{address} --rank 1"))),
        launched([("OMPI_COMM_WORLD_RANK", "2"), ("OMPI_COMM_WORLD_SIZE", "5")]),
        launched([("PMI_RANK", "3"), ("PMI_SIZE", "5")]),
        launched([("SLURM_PROCID", "4"), ("SLURM_STEP_NUM_TASKS", "5")]),
    ];
    assert_eq!(items(&leader.end().succeeded().results()[0]["flows"]).len(), 4);
    ranks.into_iter().for_each(|rank| assert_eq!(rank.end().succeeded().stdout, ""));
}

#[test]
fn a_rank_that_does_not_fit_is_turned_away_and_the_rest_go_on() {
    let folder = plan("[[pattern]]\nkind = 'flows'");
    let (leader, address) = leader(&folder, "");
    folder.run(&format!("{address} --rank 2")).failed(&["there is no rank 2 of 2"]);
    folder.run(&format!("{address} --rank 1 --processes 3")).failed(&["3 processes, not 2"]);
    folder.run(&format!("{address} --rank 1")).succeeded();
    leader.end().succeeded();
}

#[test]
fn a_rank_that_exits_before_the_quorum_can_join_again() {
    let folder = plan("processes = 3\n[[pattern]]\nkind = 'incast'");
    let (mut leader, address) = leader(&folder, "");
    let start = |rank| Running::start(perftest(&format!("{address} --rank {rank}")));
    // One of the two is rejected, and the other keeps the rank until it is dropped.
    let twins = [start(1), start(1)];
    leader.stderr.find("rank 1 is taken");
    drop(twins);
    let ranks = [start(1), start(2)];
    leader.end().succeeded();
    ranks.into_iter().for_each(|rank| drop(rank.end().succeeded()));
}

#[test]
fn a_quorum_that_does_not_come_is_named() {
    let folder = plan("processes = 4\n[[pattern]]\nkind = 'flows'");
    let (leader, _) = leader(&folder, "--join-timeout 100ms");
    leader.end().failed(&["these ranks have not come: 1-3"]);
}

#[test]
fn a_lost_process_ends_the_run_with_its_name() {
    for (blow, fate) in [(Signal::KILL, "went away"), (Signal::STOP, "said nothing for 5s")] {
        let (folder, leader, ranks) = endless();
        signal(ranks[1], blow);
        leader.end().failed(&[&format!("(process {} on ", ranks[1]), fate]);
        assert_kept(&folder, "failed");
        assert_gone(&ranks);
    }
}

#[test]
fn ctrl_c_stops_every_process_and_keeps_the_results() {
    for to_all in [false, true] {
        let (folder, leader, ranks) = endless();
        let others = ranks.iter().copied().filter(|_| to_all);
        let targets: Vec<_> = [leader.id()].into_iter().chain(others).collect();
        // A rank may have exited before it is signalled.
        for id in targets.into_iter().filter_map(|id| rustix::process::Pid::from_raw(id as i32)) {
            let _ = rustix::process::kill_process(id, Signal::INT);
        }
        let ended = leader.end().printed(&["Status: interrupted"]);
        assert_eq!(ended.status.code(), Some(130), "{ended:#?}");
        assert_kept(&folder, "interrupted");
        assert_gone(&ranks);
    }
}

#[test]
fn no_rank_outlives_a_killed_leader() {
    let (_folder, leader, ranks) = endless();
    signal(leader.id(), Signal::KILL);
    assert_gone(&ranks);
}

#[test]
fn a_pattern_pins_its_threads() {
    let cpu = rustix::thread::sched_getcpu().to_string();
    let folder = Folder::with(&[("p.toml", format!("{ENDLESS}\ncpus = {cpu}"))]);
    let mut leader = folder.start(perftest("--plan p.toml"));
    leader.stderr.find("3 threads share 1 CPUs");
    leader.stderr.find("[  1.0 s]");
    for rank in leader.children() {
        let threads = Path::new("/proc").join(rank.to_string()).join("task").read_dir().unwrap();
        let mut threads = threads.flatten().flat_map(|it| it.file_name().to_str()?.parse().ok());
        assert!(
            threads.any(|id| crate::support::status(id, "Cpus_allowed_list") == Some(cpu.clone()))
        );
    }
}
