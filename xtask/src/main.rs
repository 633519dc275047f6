//! `cargo xtask`: the tests that need more than `cargo test` has.

mod browser;
mod clients;
mod compare;
mod examples;
mod faults;
mod fuzz;
mod gpu;
mod header;
mod hosts;
mod install;
mod install_test;
mod instructions;
mod loom;
mod manual;
mod plugin;
mod portable;
mod process;
mod python;
mod rdma;
mod released;
mod scale;
mod surface;

use std::process::ExitCode;

use clap::Parser;

/// The tests that need namespaces or a build of their own. None of them skips: what cannot run fails.
#[derive(Parser)]
enum Task {
    /// Build for release, and write the tools, the C library, the plugins and the headers.
    Install {
        /// The folder that gets bin/, lib/ and include/. It may be moved afterwards.
        #[arg(long)]
        prefix: std::path::PathBuf,
    },
    /// Pack what install writes as a tarball in target/dist.
    Dist,
    /// Build the wheels and the tarballs for glibc 2.28, on x86-64 and aarch64, in target/dist, and
    /// check their symbol versions. Needs Python with venv, binutils, and either rustup's target for
    /// the other processor or micromamba.
    Portable,
    /// Run the tests of the rings, the protocols and the transports for aarch64, under qemu. Needs
    /// what portable needs, and Debian's qemu-user and libc6-arm64-cross.
    Aarch64Test,
    /// Build a wheel, install it outside the checkout, and run its tests, its examples, ruff and
    /// mypy. Needs Python 3.11 or later with venv, gcc, binutils, iproute2 and unshare.
    PythonTest(python::Options),
    /// Install in each way that the manual gives, and run the result as another user with the
    /// checkout hidden. Needs root, git, gcc, pkg-config, iproute2 and util-linux.
    InstallTest,
    /// Run UCX's tools, MPI libraries, Python packages and our C tests on the C library. Needs
    /// micromamba, Python 3.11 or later with venv, gcc, g++, valgrind, iproute2 and unshare.
    ClientTest(clients::Options),
    /// Measure this library beside UCX on this machine, and print Markdown tables. Needs two idle
    /// CPUs, iproute2 and util-linux; gcc for the MPI part; and micromamba for what is not given.
    Compare(compare::Options),
    /// Count the instructions of a short message, and fail on a rise of more than 5%, or if
    /// ten times the load takes much more than ten times as many. Needs gcc and valgrind.
    InstructionTest(instructions::Options),
    /// Check that no C name, flag or setting of the release has gone. Needs a clone with its history.
    SurfaceTest,
    /// Run the released commit's examples, doc samples and plugin on today's crates. Needs git, and a
    /// clone with its history.
    ReleaseTest,
    /// Download what the other tasks need, which they otherwise do on first use. Needs micromamba,
    /// Python with venv, and Debian's apt.
    Fetch,
    /// Run the shell commands in the manual. Needs iproute2, jq and unshare.
    ManualTest,
    /// Run the example programs.
    ExampleTest,
    /// Build the example plugin outside the workspace, test it, and run a benchmark over it.
    PluginTest,
    /// Run benchmarks and plans between two network namespaces. Needs iproute2, unshare, nsenter
    /// and micromamba.
    HostTest,
    /// Lay the benchmark's HTML reports out in a browser. Needs chromium and unshare.
    BrowserTest,
    /// Test cut links, containers, other users and sizes above 4 GiB. Needs root, iproute2,
    /// nftables, util-linux and 9 GiB of memory.
    FaultTest,
    /// Run checked traffic among processes that are killed, stopped and cut off. Needs root,
    /// iproute2, nftables and util-linux.
    ChaosTest(faults::Chaos),
    /// Run the tests that span processes under valgrind.
    ValgrindTest,
    /// Test the RDMA transports on this host's device, or else on Soft-RoCE in a guest, and then
    /// between two guests. Fetches what it needs with Debian's apt.
    RdmaTest(rdma::Test),
    /// Run a command where there is an RDMA device: on this host, or else in a Soft-RoCE guest.
    RdmaRun(rdma::Run),
    /// Run the tests of GPU memory, and its clients, on this host's GPU. The other tasks run them on a
    /// simulated driver. Needs an NVIDIA driver, and what client-test needs.
    GpuTest,
    /// Check every size, offset and constant of the libibverbs binding against rdma-sys.
    VerbsLayoutTest,
    /// Check the shared-memory transport and the mailbox under loom.
    LoomTest,
    /// Fuzz the parsers. Needs the nightly toolchain, cargo-fuzz and g++.
    Fuzz(fuzz::Options),
    /// Measure what idle peers cost, an all-to-all on too few processors, and the start of a job,
    /// beside UCX. Needs gcc, iproute2 and unshare.
    Scale(scale::Options),
}

fn main() -> anyhow::Result<ExitCode> {
    match Task::parse() {
        Task::Install { prefix } => {
            install::install(&prefix)?;
            println!("installed in {}", prefix.display());
        }
        Task::Dist => println!("{}", install::distribute()?.display()),
        Task::Portable => portable::distribute()?,
        Task::Aarch64Test => portable::test_aarch64()?,
        Task::PythonTest(options) => python::test(&options)?,
        Task::InstallTest => install_test::test()?,
        Task::ClientTest(options) => clients::test(&options)?,
        Task::Compare(options) => compare::run(&options)?,
        Task::InstructionTest(options) => instructions::test(&options)?,
        Task::SurfaceTest => surface::test()?,
        Task::ReleaseTest => released::test()?,
        Task::Fetch => clients::fetch().and_then(|()| rdma::fetch())?,
        Task::ManualTest => manual::test()?,
        Task::ExampleTest => examples::test()?,
        Task::PluginTest => plugin::test()?,
        Task::HostTest => hosts::test()?,
        Task::BrowserTest => browser::test()?,
        Task::FaultTest => faults::test()?,
        Task::ChaosTest(options) => faults::chaos(options)?,
        Task::ValgrindTest => faults::valgrind()?,
        Task::LoomTest => loom::test()?,
        Task::Fuzz(options) => fuzz::run(&options)?,
        Task::Scale(options) => scale::measure(&options)?,
        Task::RdmaTest(arguments) => rdma::test(&arguments)?,
        Task::RdmaRun(arguments) => return rdma::run(arguments),
        Task::GpuTest => gpu::test()?,
        Task::VerbsLayoutTest => rdma::layout::test()?,
    }
    Ok(ExitCode::SUCCESS)
}
