//! Compares settings and status texts between our library and UCX.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::testbed::Testbed;
use crate::process::{Running, output};

/// The settings that both libraries have and that apply without an adapter, and some that only UCX
/// has.
const AT_THE_START: &str = "TLS NET_DEVICES SHM_DEVICES NUM_EPS BCOPY_THRESH ZCOPY_THRESH \
    RNDV_THRESH RNDV_SCHEME MAX_RNDV_RAILS MAX_RNDV_LANES ATOMIC_MODE PROTO_INFO KEEPALIVE_INTERVAL \
    WARN_INVALID_CONFIG LOG_LEVEL WARN_UNUSED_ENV_VARS PLUGIN_PATH TCP_PORT_RANGE TCP_SNDBUF \
    IB_SL RC_TX_QUEUE_LEN SEG_SIZE";

/// The probe, and the folder in which it runs.
struct Probe<'a> {
    testbed: &'a Testbed,
    program: PathBuf,
    folder: tempfile::TempDir,
}

impl<'a> Probe<'a> {
    fn build(testbed: &'a Testbed) -> Result<Self> {
        let program = testbed.compile("gcc", &Testbed::source("settings.c"), &testbed.ucx(""))?;
        Ok(Self { testbed, program, folder: tempfile::tempdir()? })
    }

    fn run(&self, arguments: &str, on_ours: bool) -> Result<String> {
        let mut command = Command::new(&self.program);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.folder)
            .env("UCX_NET_DEVICES", "lo");
        let [preload, ..] = self.testbed.settings("");
        command.envs(on_ours.then_some(preload));
        output(command)
    }

    /// Fails unless the libraries agree on each case. `agree` takes UCX's answer, and then ours.
    fn compare(&self, arguments: &str, agree: impl Fn(&str, &str) -> bool) -> Result<()> {
        let [theirs, ours] = [self.run(arguments, false)?, self.run(arguments, true)?];
        let [theirs, ours] = [&theirs, &ours].map(|text| {
            let cases =
                text.lines().filter_map(|line| line.strip_prefix("case ")?.split_once(" -> "));
            cases.collect::<BTreeMap<_, _>>()
        });
        ensure!(theirs.len() > 40 && theirs.keys().eq(ours.keys()), "some cases did not run");
        let differences = theirs.iter().filter(|(case, answer)| !agree(answer, ours[*case]));
        let lines =
            differences.map(|(case, it)| format!("\n{case}: {it} on UCX, {} on ours", ours[case]));
        let lines: String = lines.collect();
        ensure!(lines.is_empty(), "the libraries differ:{lines}");
        Ok(())
    }
}

pub(super) fn read_back_as_in_ucx(testbed: &Testbed) -> Result<()> {
    let probe = Probe::build(testbed)?;
    probe.compare("statuses", |theirs, ours| theirs == ours)?;
    let printed = probe.run("print", false)?;
    let names = printed.lines().filter_map(|line| line.strip_prefix("UCX_")?.split_once('='));
    let names: Vec<_> = names.map(|(name, _)| name).collect();
    ensure!(names.len() > 90, "UCX printed too few settings:\n{printed}");
    probe.compare(&format!("modify {}", names.join(" ")), |theirs, ours| {
        // UCX rounds a time to the ticks of this host's clock, and expands a range of devices.
        let is_inexact = ours.ends_with("us") || theirs.ends_with("us") || ours.contains('[');
        theirs == ours || (is_inexact && theirs.split('=').next() == ours.split('=').next())
    })?;
    // UCX does not print these as settings of a context.
    let others = "modify LOG_LEVEL MEMTYPE_CACHE HANDLE_ERRORS TCP_SNDBUF RC_FENCE IB_SL";
    probe.compare(others, |theirs, ours| ours.split(' ').next() == Some(theirs))
}

pub(super) fn start_where_ucx_does(testbed: &Testbed) -> Result<()> {
    let probe = Probe::build(testbed)?;
    for name in AT_THE_START.split(' ') {
        probe
            .compare(&format!("start {name}"), |theirs, ours| ours == "starts" || theirs == ours)?;
    }
    Ok(())
}

pub(super) fn ucx_info_makes_a_good_file(testbed: &Testbed) -> Result<()> {
    let probe = Probe::build(testbed)?;
    let mut info = Command::new(testbed.ucx("bin/ucx_info"));
    info.arg("-f").env("UCX_RNDV_THRESH", "12K");
    fs::write(probe.folder.path().join("ucx.conf"), output(info)?)?;
    let printed = probe.run("print", true)?;
    ensure!(printed.contains("UCX_RNDV_THRESH=intra:12K,inter:12K\n"), "{printed}");
    ensure!(printed.lines().all(|line| line.starts_with("UCX_")), "it drew warnings:\n{printed}");

    let mut tools = Command::new(testbed.path("ours/bin/ucx-perftest"));
    tools.args(["-t", "tag_bw", "-s", "100000", "-n", "100"]).current_dir(&probe.folder);
    Running::start(tools)?.expect(true, &["Final:"])
}
