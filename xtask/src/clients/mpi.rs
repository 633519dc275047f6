//! Open MPI, MPICH, OpenSHMEM, UCC and mpi4py, on checking programs of ours.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::python::{self, PYTHON};
use super::testbed::{TRANSPORTS, Testbed, check_traffic, proof};
use crate::process::Running;

/// How an MPI library builds and starts programs.
#[derive(Clone, Copy)]
struct Mpi {
    /// The library's folder in the testbed.
    tree: &'static str,
    compiler: &'static str,
    launcher: &'static str,
    flags: &'static [&'static str],
}

const CROWDED: &str = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 -x LD_PRELOAD";
/// With these flags, Open MPI can reach another rank only through UCX's interface.
const ONLY_UCX: &str = "--mca pml ucx --mca osc ucx --mca btl self --mca opal_common_ucx_tls any \
    --mca opal_common_ucx_devices any";

const OPEN_MPI: Mpi =
    Mpi { tree: "open-mpi", compiler: "mpicc", launcher: "mpirun", flags: &[CROWDED, ONLY_UCX] };
const MPICH: Mpi = Mpi {
    tree: "mpich",
    launcher: "mpiexec",
    flags: &["-launcher fork -hosts 127.0.0.1"],
    ..OPEN_MPI
};
const OPEN_SHMEM: Mpi = Mpi {
    compiler: "oshcc",
    launcher: "oshrun",
    flags: &[CROWDED, ONLY_UCX, "--mca spml ucx --mca atomic ucx --mca sshmem ucx"],
    ..OPEN_MPI
};
/// Open MPI itself stays off UCX's interface here, so whatever reaches our library is UCC's.
const UCC: Mpi = Mpi {
    flags: &[
        CROWDED,
        "--mca pml ob1 --mca osc sm --mca btl self,sm",
        "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100 -x UCC_TLS=ucp,self",
    ],
    ..OPEN_MPI
};

const ENVIRONMENT: [(&str, &str); 7] = [
    ("OMPI_CC", "gcc"),
    ("OSHMEM_CC", "gcc"),
    ("MPICH_CC", "gcc"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// Installs what two ranks of Open MPI need. Returns the command that runs them on `transport` and
/// `device`, and the phrases that show their success.
pub(crate) fn open_mpi_on(transport: &str, device: &str) -> Result<(Vec<String>, [String; 2])> {
    let testbed = Testbed::new()?;
    testbed.prepare()?;
    let mut settings = testbed.settings(transport).to_vec();
    settings.push(("UCX_NET_DEVICES", device.to_owned()));
    let words = Job::build(&testbed, OPEN_MPI, "mpi.c")?.words(&settings, 2, "check");
    Ok((words, [proof(transport), "2 ranks passed".to_owned()]))
}

pub(super) fn open_mpi(testbed: &Testbed) -> Result<()> {
    let job = Job::build(testbed, OPEN_MPI, "mpi.c")?;
    job.check(&[2, 4]).and_then(|()| job.check_kill())
}

pub(super) fn mpich(testbed: &Testbed) -> Result<()> {
    let job = Job::build(testbed, MPICH, "mpi.c")?;
    job.check(&[2, 4]).and_then(|()| job.check_kill())
}

pub(super) fn open_shmem(testbed: &Testbed) -> Result<()> {
    Job::build(testbed, OPEN_SHMEM, "shmem.c")?.check(&[2, 4])
}

pub(super) fn spawn(testbed: &Testbed) -> Result<()> {
    [OPEN_MPI, MPICH]
        .into_iter()
        .try_for_each(|mpi| Job::build(testbed, mpi, "spawn.c")?.check(&[2]))
}

pub(super) fn encrypted(testbed: &Testbed) -> Result<()> {
    let settings = [&testbed.settings("tcp")[..], &[("UCX_ENCRYPT", "y".to_owned())]].concat();
    for (mpi, source) in [(OPEN_MPI, "mpi.c"), (MPICH, "spawn.c")] {
        let mut launch = Command::new("env");
        launch.args(Job::build(testbed, mpi, source)?.words(&settings, 2, "check"));
        Running::start(launch)?.expect(true, &["encrypted with TLS", "2 ranks passed"])?;
    }
    Ok(())
}

pub(super) fn gpu_memory(testbed: &Testbed) -> Result<()> {
    for mpi in [OPEN_MPI, MPICH] {
        let job = Job::build(testbed, mpi, "mpi_gpu.c")?;
        for (transports, path) in [("shm,cuda", "cuda_ipc/cuda"), ("tcp", "from a GPU")] {
            let mut launch = Command::new("env");
            launch
                .args(job.words(&testbed.settings(transports), 2, ""))
                .envs(crate::gpu::driver()?);
            let checked = Running::start(launch)?.expect(true, &[path, "2 ranks passed"]);
            checked.with_context(|| format!("{} over {transports}", mpi.tree))?;
        }
    }
    Ok(())
}

pub(super) fn ucc(testbed: &Testbed) -> Result<()> {
    Job::build(testbed, UCC, "collectives.c")?.check(&[3])
}

pub(super) fn mpi4py(testbed: &Testbed) -> Result<()> {
    [OPEN_MPI, MPICH].into_iter().try_for_each(|mpi| {
        // The wheel has a module for each MPI library, and loads the one that this folder holds.
        let libraries = format!("LD_LIBRARY_PATH={}", testbed.path(mpi.tree).join("lib").display());
        let script = python::source("mpi4py_check.py");
        let program = vec!["env".into(), libraries.into(), testbed.path(PYTHON), script];
        Job { testbed, mpi, program }.check(&[2])
    })
}

struct Job<'a> {
    testbed: &'a Testbed,
    mpi: Mpi,
    /// The command that each rank runs.
    program: Vec<PathBuf>,
}

impl<'a> Job<'a> {
    fn build(testbed: &'a Testbed, mpi: Mpi, source: &str) -> Result<Self> {
        let tree = testbed.path(mpi.tree);
        let program = testbed.path(&format!("{}-{}", mpi.tree, source.trim_end_matches(".c")));
        let mut build = Command::new(tree.join("bin").join(mpi.compiler));
        build.args(["-O1", "-Wall", "-Werror", "-pthread", "-o"]).arg(&program);
        build.args(testbed.cuda_headers()).arg(Testbed::source(source)).envs(ENVIRONMENT);
        build.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(tree.join("lib"));
        Running::start(build)?.expect(true, &[])?;
        Ok(Self { testbed, mpi, program: vec![program] })
    }

    fn check(&self, sizes: &[usize]) -> Result<()> {
        for transport in TRANSPORTS {
            for &ranks in sizes {
                let phrases = [proof(transport), format!("{ranks} ranks passed")];
                let phrases = phrases.each_ref().map(String::as_str);
                check_traffic(transport, || {
                    self.start(transport, ranks, "check")?.output(true, &phrases)
                })
                .with_context(|| format!("{ranks} ranks of {} over {transport}", self.mpi.tree))?;
            }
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
        launch.args(self.words(&self.testbed.settings(transport), ranks, argument));
        Running::start(launch)
    }

    /// Returns the settings and the command, as `env` takes them. As in the manual, the launcher
    /// also preloads our library, so that the children of `MPI_Comm_spawn` inherit it.
    fn words(&self, settings: &[(&str, String)], ranks: usize, argument: &str) -> Vec<String> {
        let mut words = Vec::from(ENVIRONMENT.map(|(name, value)| format!("{name}={value}")));
        words.extend(settings.iter().map(|(name, value)| format!("{name}={value}")));
        let launcher = self.testbed.path(self.mpi.tree).join("bin").join(self.mpi.launcher);
        words.push(launcher.display().to_string());
        let flags = self.mpi.flags.iter().flat_map(|flags| flags.split(' '));
        words.extend(flags.chain(["-n", &ranks.to_string()]).map(String::from));
        words.extend(self.program.iter().map(|word| word.display().to_string()));
        words.push(argument.to_owned());
        words
    }
}
