//! Finding this host's problems, and the fix for each.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;
use ucp::Context;

use super::system::{entries, read};

/// The descriptors that a worker with several hundred tcp peers needs.
const DESCRIPTORS: u64 = 1024;
/// The locked memory for rc_verbs' default pools, each of which may take a quarter of the limit.
const LOCKABLE: u64 = 256 << 20;

#[derive(Serialize)]
pub(super) struct Finding {
    problem: String,
    fix: String,
}

/// This process's resource limits. `None` means unlimited.
struct Limits {
    descriptors: Option<u64>,
    lockable: Option<u64>,
    may_trace: bool,
}

/// `context` is the outcome of making one with the settings in force.
pub(super) fn for_this_host(context: Result<&Context, &ucp::Error>) -> Vec<Finding> {
    let may = |capability| capabilities(None).is_ok_and(|it| it.effective.contains(capability));
    let limits = Limits {
        descriptors: getrlimit(Resource::Nofile).current,
        lockable: getrlimit(Resource::Memlock).current.filter(|_| !may(CapabilitySet::IPC_LOCK)),
        may_trace: may(CapabilitySet::SYS_PTRACE),
    };
    let problems = context.map_or_else(|it| vec![it.to_string()], |it| it.warnings().to_vec());
    let fix = "correct the setting; ucx-info -f shows where each comes from, and -d the devices";
    let settings = problems.into_iter().map(|problem| Finding { problem, fix: fix.into() });
    settings.chain(find(Path::new("/"), &limits)).collect()
}

pub(super) fn describe(findings: &[Finding]) -> String {
    let entry =
        |Finding { problem, fix }: &Finding| format!("#\n# Problem: {problem}\n#     Fix: {fix}\n");
    findings.iter().map(entry).collect()
}

/// Looks for problems, in the kernel's files under `root`.
fn find(root: &Path, limits: &Limits) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |problem: String, fix: &str| findings.push(Finding { problem, fix: fix.into() });
    let sorted = |folder: &Path| std::collections::BTreeMap::from_iter(entries(folder));

    if let Some(limit) = limits.descriptors.filter(|&limit| limit < DESCRIPTORS) {
        let problem = format!("only {limit} files may be open, and each tcp peer in use takes one");
        add(problem, "ulimit -n 65536, or nofile in /etc/security/limits.conf");
    }

    let scope = read(&root.join("proc/sys/kernel/yama/ptrace_scope")).parse().unwrap_or(0);
    if scope >= if limits.may_trace { 3 } else { 1 } {
        let problem = format!(
            "kernel.yama.ptrace_scope is {scope}, which denies cross-process copies (cma), so a \
             get from a program's own memory needs its owner's help"
        );
        let now = "sysctl kernel.yama.ptrace_scope=0, if a user's processes may trust each other";
        add(problem, if scope < 3 { now } else { "set it to 0 in /etc/sysctl.conf, and restart" });
    }

    let adapters = sorted(&root.join("sys/class/infiniband"));
    if let Some(limit) = limits.lockable.filter(|&it| it < LOCKABLE && !adapters.is_empty()) {
        let problem =
            format!("only {} KiB may be locked, so RDMA copies data or is left out", limit >> 10);
        add(problem, "ulimit -l unlimited, or memlock in /etc/security/limits.conf");
    }
    if !adapters.is_empty() && !root.join("dev/infiniband").exists() {
        let problem = "there is an RDMA adapter, but no /dev/infiniband".into();
        add(problem, "modprobe ib_uverbs; in a container, pass that folder in");
    }
    for (adapter, folder) in adapters {
        for (port, folder) in sorted(&folder.join("ports")) {
            // The file holds a number and a name, such as "1: DOWN".
            let state = read(&folder.join("state"));
            let fix = match state.rsplit(' ').next().unwrap_or_default() {
                "ACTIVE" => continue,
                "INIT" => "start a subnet manager, such as opensm",
                _ => "check its cable and its switch; for RoCE, bring its interface up",
            };
            add(format!("the state of RDMA port {adapter}:{port} is {state}"), fix);
        }
    }

    for (name, folder) in sorted(&root.join("sys/class/net")) {
        // Only an interface that has been brought up has a `carrier` to read.
        if folder.join("device").exists() && read(&folder.join("carrier")) == "0" {
            add(format!("{name} is up, but has no link"), "check its cable and its switch");
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const AMPLE: Limits = Limits { descriptors: None, lockable: None, may_trace: false };
    const ADAPTER: (&str, &str) = ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
    const NODE: (&str, &str) = ("dev/infiniband/uverbs0", "");

    fn advice(files: &[(&str, &str)], limits: Limits) -> String {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().map(|(name, text)| (root.path().join(name), text)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        describe(&find(root.path(), &limits))
    }

    #[test]
    fn each_problem_is_found_alone_and_has_its_fix() {
        let port = |state| ("sys/class/infiniband/mlx5_0/ports/2/state", state);
        let link = [("sys/class/net/eth1/carrier", "0\n"), ("sys/class/net/eth1/device", "")];
        for (text, phrases) in [
            (advice(&[], Limits { descriptors: Some(256), ..AMPLE }), ["256", "ulimit -n"]),
            (
                advice(&[ADAPTER, NODE], Limits { lockable: Some(65536), ..AMPLE }),
                ["64 KiB", "ulimit -l"],
            ),
            (advice(&[("proc/sys/kernel/yama/ptrace_scope", "1\n")], AMPLE), ["cma", "scope=0"]),
            (advice(&[ADAPTER], AMPLE), ["/dev/infiniband", "ib_uverbs"]),
            (advice(&[ADAPTER, NODE, port("1: DOWN")], AMPLE), ["mlx5_0:2", "cable"]),
            (advice(&[ADAPTER, NODE, port("2: INIT")], AMPLE), ["mlx5_0:2", "opensm"]),
            (advice(&link, AMPLE), ["eth1", "cable"]),
        ] {
            assert_eq!(text.matches("Problem").count(), 1, "{text}");
            assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{text}");
        }
    }

    #[test]
    fn what_does_no_harm_is_not_mentioned() {
        let files =
            [("proc/sys/kernel/yama/ptrace_scope", "1"), ("sys/class/net/br0/carrier", "0")];
        assert_eq!(advice(&files, Limits { lockable: Some(0), may_trace: true, ..AMPLE }), "");
    }
}
