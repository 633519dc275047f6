//! Open MPI, MPICH and OpenSHMEM, on checking programs of ours.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::stage::{Stage, TRANSPORTS, loopback_bytes, proof};
use crate::process::Running;

/// It can use nothing but UCX's interface to reach another rank.
const OPEN_MPI: &str = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ucx \
    --mca osc ucx --mca btl self --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
const OPEN_SHMEM: &str = "--mca spml ucx --mca atomic ucx --mca sshmem ucx";

const ENVIRONMENT: [(&str, &str); 7] = [
    ("OMPI_CC", "gcc"),
    ("OSHMEM_CC", "gcc"),
    ("MPICH_CC", "gcc"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// Each program moves more than this, and its launcher less.
const TRAFFIC: u64 = 4 << 20;

const OPEN_MPI_JOB: [&str; 4] = ["open-mpi/bin/mpicc", "mpi.c", "open-mpi/bin/mpirun", OPEN_MPI];

/// Installs all that two ranks of Open MPI need, and returns what runs them on `transport` and
/// `device`, with the phrases that show their success.
pub(crate) fn open_mpi_on(transport: &str, device: &str) -> Result<(Vec<String>, [String; 2])> {
    let stage = Stage::new()?;
    stage.prepare()?;
    let mut settings = stage.settings(transport).to_vec();
    settings.push(("UCX_NET_DEVICES", device.to_owned()));
    let words = Job::build(&stage, OPEN_MPI_JOB)?.words(&settings, 2, "check");
    Ok((words, [proof(transport), "2 ranks passed".to_owned()]))
}

pub(super) fn open_mpi(stage: &Stage) -> Result<()> {
    let job = Job::build(stage, OPEN_MPI_JOB)?;
    job.check().and_then(|()| job.check_kill())
}

pub(super) fn mpich(stage: &Stage) -> Result<()> {
    let flags = "-launcher fork -hosts 127.0.0.1";
    let job = Job::build(stage, ["mpich/bin/mpicc", "mpi.c", "mpich/bin/mpiexec", flags])?;
    job.check().and_then(|()| job.check_kill())
}

pub(super) fn open_shmem(stage: &Stage) -> Result<()> {
    let flags = format!("{OPEN_MPI} {OPEN_SHMEM}");
    Job::build(stage, ["open-mpi/bin/oshcc", "shmem.c", "open-mpi/bin/oshrun", &flags])?.check()
}

struct Job<'a> {
    stage: &'a Stage,
    program: PathBuf,
    launcher: &'a str,
    flags: &'a str,
}

impl<'a> Job<'a> {
    fn build(stage: &'a Stage, [compiler, source, launcher, flags]: [&'a str; 4]) -> Result<Self> {
        let program = stage.path(&compiler.replace('/', "-"));
        let mut build = Command::new(stage.path(compiler));
        build.args(["-O1", "-Wall", "-Werror", "-pthread", "-o"]).arg(&program);
        build.arg(Stage::source(source)).envs(ENVIRONMENT);
        build
            .args(["-Xlinker", "-rpath", "-Xlinker"])
            .arg(stage.path(compiler).with_file_name("../lib"));
        Running::start(build)?.expect(true, &[])?;
        Ok(Self { stage, program, launcher, flags })
    }

    fn check(&self) -> Result<()> {
        for (transport, ranks) in TRANSPORTS.into_iter().flat_map(|it| [(it, 2), (it, 4)]) {
            let (before, case) = (loopback_bytes()?, format!("{ranks} ranks over {transport}"));
            let passed = format!("{ranks} ranks passed");
            let output =
                self.start(transport, ranks, "check")?.output(true, &[&proof(transport), &passed]);
            let (output, bytes) = (output.context(case.clone())?, loopback_bytes()? - before);
            ensure!(
                !output.contains("UCX ERROR") && !output.contains("UCX WARN"),
                "{case}: {output}"
            );
            ensure!((bytes > TRAFFIC) == (transport == "tcp"), "{case}: {bytes} bytes on loopback");
        }
        Ok(())
    }

    fn check_kill(&self) -> Result<()> {
        TRANSPORTS.into_iter().try_for_each(|it| {
            self.start(it, 2, "kill")?.expect(false, &[&proof(it), "rank 1 dies"])
        })
    }

    fn start(&self, transport: &str, ranks: usize, argument: &str) -> Result<Running> {
        let mut launch = Command::new("env");
        launch.args(self.words(&self.stage.settings(transport), ranks, argument));
        Running::start(launch)
    }

    /// Settings and a command, as `env` takes them. Only the ranks get our library.
    fn words(&self, settings: &[(&str, String)], ranks: usize, argument: &str) -> Vec<String> {
        let mut words = Vec::from(ENVIRONMENT.map(|(name, value)| format!("{name}={value}")));
        words.push(self.stage.path(self.launcher).display().to_string());
        words.extend(
            self.flags.split(' ').chain(["-n", &ranks.to_string(), "env"]).map(String::from),
        );
        words.extend(settings.iter().map(|(name, value)| format!("{name}={value}")));
        words.extend([self.program.display().to_string(), argument.to_owned()]);
        words
    }
}
