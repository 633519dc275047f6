//! The plans of `ucx-perftest`, started by hand and by a launcher.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::network::{CLIENT, Hosts, SERVER};
use crate::process::{Running, root};

const LEADER: &str = "--leader 10.77.0.1:13337";

pub(super) fn runs_on_both_hosts(hosts: &Hosts) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let report = folder.path().join("report.json");
    let mut ranks = start(hosts, &root().join("perftest/plans/all-to-all.toml"), &report)?;
    ranks.remove(0).expect(true, &["24 flows", "on shm/memory", "on tcp/link0"])?;
    ranks.into_iter().try_for_each(|rank| rank.expect(true, &[]))?;
    let result = first_result(&report)?;
    let flows = result["flows"].as_array().context("there are no flows")?;
    ensure!(flows.iter().all(|flow| flow["latencies"].as_u64() > Some(0)), "{result}");
    Ok(())
}

pub(super) fn notices_a_cut_link(hosts: &Hosts) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [plan, report] = ["plan.toml", "report.json"].map(|name| folder.path().join(name));
    fs::write(&plan, "version = 1\nprocesses = 4\nduration = '1h'\n[[pattern]]\nkind = 'incast'")?;
    let mut ranks = start(hosts, &plan, &report)?;
    ranks[0].await_phrase("[  1.0 s]")?;
    hosts.ip(SERVER, "link set link0 down")?;
    let output = ranks.remove(0).output(false, &["said nothing for 5s", "Status: failed"])?;
    ensure!(
        ["error: rank 2 (", "error: rank 3 ("].iter().any(|it| output.contains(it)),
        "{output}"
    );
    ranks.into_iter().try_for_each(|rank| rank.expect(false, &["leader"]))?;
    let result = first_result(&report)?;
    ensure!(result["seconds"].as_f64() >= Some(1.0), "{result}");
    Ok(())
}

/// The plan says 4 processes, and the launcher's count prevails.
pub(super) fn runs_under_mpirun(hosts: &Hosts) -> Result<()> {
    let (mpirun, folder) =
        (crate::clients::open_mpi_tree()?.join("bin/mpirun"), tempfile::tempdir()?);
    let (plan, report) = (root().join("perftest/plans/incast.toml"), folder.path().join("report"));
    let line = format!(
        "--allow-run-as-root --oversubscribe --bind-to none -n 3 {} --plan {} --json {} \
         --leader 127.0.0.1:13337",
        hosts.perftest.display(),
        plan.display(),
        report.display()
    );
    hosts.start(SERVER, &mpirun, &line, &[])?.expect(true, &["operation=get", "2 flows"])?;
    let result = first_result(&report)?;
    let ends = [0, 1].map(|flow| &result["flows"][flow]["initiator"]);
    ensure!(result["status"] == "completed" && json!(ends) == json!([1, 2]), "{result}");
    Ok(())
}

/// Starts two ranks on each host, with the leader last.
fn start(hosts: &Hosts, plan: &Path, report: &Path) -> Result<Vec<Running>> {
    hosts.add_addresses("10.77.0.", "/24")?;
    let flags = format!("--plan {} --json {} {LEADER}", plan.display(), report.display());
    let ranks = [SERVER, SERVER, CLIENT, CLIENT].into_iter().enumerate().rev();
    let start =
        |(rank, host)| hosts.start(host, &hosts.perftest, &format!("{flags} --rank {rank}"), &[]);
    let mut ranks = ranks.map(start).collect::<Result<Vec<_>>>()?;
    ranks.reverse();
    Ok(ranks)
}

fn first_result(report: &Path) -> Result<Value> {
    Ok(serde_json::from_slice::<Value>(&fs::read(report)?)?["results"][0].take())
}
