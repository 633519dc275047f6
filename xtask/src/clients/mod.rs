//! Programs that others have built for UCX, and C tests of ours, on the installed C library.
//!
//! The clients come from conda-forge and PyPI. The library is installed and then moved, and
//! everything runs in a network namespace with only loopback.

mod interface;
mod mpi;
mod python;
mod settings;
mod testbed;
mod tools;

use anyhow::{Result, ensure};

pub(crate) use self::mpi::open_mpi_on;
pub(crate) use self::testbed::{Testbed, await_listener, open_mpi_tree};
use crate::process::on_loopback;

/// The choices for a run.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the scenarios whose names hold this text.
    #[arg(default_value = "")]
    only: String,
    /// The task passes this to itself in the namespace, after it has fetched and installed
    /// everything.
    #[arg(long, hide = true)]
    inside: bool,
}

type Scenario = fn(&Testbed) -> Result<()>;

const SCENARIOS: &[(&str, Scenario)] = &[
    ("layouts, constants and prototypes are UCX's", interface::matches_ucx),
    ("the exports are the interface and no more", interface::exports_the_interface),
    ("docs/compatibility.md lists each difference", interface::is_documented),
    ("the request rules hold on both libraries", interface::request_rules_hold),
    ("what UCX's header does not promise holds too", interface::behaves_like_ucx),
    ("bad input is refused", interface::bad_input_is_refused),
    ("short structures are not overrun", interface::short_structures_are_not_overrun),
    ("a C program survives faults", interface::faults_are_survived),
    ("256 ranks of an ordinary user", interface::a_big_job_runs),
    ("unused endpoints and departed clients", interface::nothing_is_kept),
    ("the functions that the header lacks", interface::extra_symbols_work),
    ("settings and statuses read back as in UCX", settings::read_back_as_in_ucx),
    ("settings that UCX starts with", settings::start_where_ucx_does),
    ("settings from ucx_info -f", settings::ucx_info_makes_a_good_file),
    ("the installed tools have UCX's names too", tools::ours_have_ucxs_names),
    ("the installed tools find their plugins", tools::ours_find_their_plugins),
    ("UCX's examples, built on our tree", tools::examples),
    ("ucx_perftest and ucx_info", tools::perftest_and_info),
    ("the calls of ucx_perftest, with payload checks", tools::benchmark_calls),
    ("io_demo", tools::io_demo),
    ("Open MPI", mpi::open_mpi),
    ("MPICH", mpi::mpich),
    ("OpenSHMEM", mpi::open_shmem),
    ("MPI_Comm_spawn", mpi::spawn),
    ("MPI with encryption", mpi::encrypted),
    ("UCC", mpi::ucc),
    ("mpi4py", mpi::mpi4py),
    ("NIXL", python::nixl),
    ("ucxx", python::ucxx),
    ("Dask", python::dask),
    ("GPU memory in C", interface::gpu_memory_is_detected),
    ("GPU memory through MPI", mpi::gpu_memory),
    ("GPU memory through NIXL", python::nixl_on_gpu),
];

/// Downloads the clients, unless an earlier run has.
pub(crate) fn fetch() -> Result<()> {
    let testbed = Testbed::new()?;
    testbed.fetch_mpis().and_then(|()| python::install(&testbed))
}

pub(crate) fn test(options: &Options) -> Result<()> {
    let testbed = Testbed::new()?;
    if !options.inside {
        testbed.prepare()?;
        python::install(&testbed)?;
        let mut inside = on_loopback(&[]);
        inside.arg(std::env::current_exe()?).args(["client-test", "--inside", "--", &options.only]);
        // Python would otherwise write its compiled modules into the checkout.
        inside.env("PYTHONPYCACHEPREFIX", testbed.path("python/compiled"));
        ensure!(inside.status()?.success(), "a client failed");
        return Ok(());
    }
    let chosen: Vec<_> =
        SCENARIOS.iter().filter(|(name, _)| name.contains(&options.only)).collect();
    ensure!(!chosen.is_empty(), "no scenario's name holds '{}'", options.only);
    let mut failures = 0;
    for &(name, scenario) in chosen {
        match scenario(&testbed) {
            Ok(()) => println!("ok: {name}"),
            Err(error) => {
                println!("FAILED: {name}: {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} scenarios failed");
    Ok(())
}
