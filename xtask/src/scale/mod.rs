//! What many peers cost, on UCX and on our library.
//!
//! The programs are built against UCX, and get our library by `LD_PRELOAD`. They run in namespaces
//! that hold only loopback, and that take their System V segments with them.
//!
//! The task needs two quiet processors and a hard limit of 3,300 descriptors.
//! It fails if, on this library, the ratio is above 1.1, an shm peer costs more than 64 KiB, a peer costs more than
//! twice the memory, descriptors or connect time that it did in the next smaller crowd, a second passes without a round, or a
//! job costs more than on UCX.

mod all_to_all;
mod idle_peers;
mod jobs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::clients::Testbed;
use crate::process::{Running, on_loopback};

/// The choices for a run.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Use this installation of UCX instead of fetching one with micromamba.
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// Use this tree from `cargo xtask install` instead of building one.
    #[arg(long, value_name = "PREFIX")]
    ours: Option<PathBuf>,
    /// The numbers of idle peers. With none, the latency ratio shows the noise of the method.
    #[arg(long, value_delimiter = ',', default_value = "0,10,100,1000",
          value_parser = clap::value_parser!(u32).range(..=10_000))]
    peers: Vec<u32>,
    /// The sizes of the jobs.
    #[arg(long, value_delimiter = ',', default_value = "16,64,256", value_parser = clap::value_parser!(u32).range(3..=1000))]
    ranks: Vec<u32>,
    /// How often the crowded and the lone pair of workers take turns.
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each all-to-all lasts.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=30))]
    seconds: u32,
}

/// Prints the tables, and then fails if a run has failed or our library has missed a bound.
pub(crate) fn measure(options: &Options) -> Result<()> {
    let testbed = Testbed::named("scale")?;
    let ucx = testbed.ucx_tree(options.ucx.as_deref())?;
    let ours = testbed.our_tree(options.ours.as_deref())?;
    let subjects = ["shm", "tcp"].map(|transport| {
        [(&ucx, false), (&ours, true)].map(|(tree, is_ours)| Subject {
            transport,
            library: tree.join("lib/libucp.so.0"),
            is_ours,
        })
    });
    let subjects = subjects.as_flattened();

    let build = |name| testbed.compile("gcc", &Testbed::source(name), &ucx);
    let mut problems = idle_peers::table(&build("idle_peers.c")?, subjects, options);
    problems.extend(all_to_all::table(&build("all_to_all.c")?, subjects, options));
    problems.extend(jobs::table(&build("job.c")?, subjects, options));
    ensure!(problems.is_empty(), "not all is well:\n{}", problems.join("\n"));
    Ok(())
}

/// A library on a transport.
struct Subject {
    transport: &'static str,
    library: PathBuf,
    is_ours: bool,
}

impl Subject {
    /// The first two cells of this subject's rows.
    fn cells(&self) -> String {
        format!("{} | {}", self.transport, if self.is_ours { "ucx-rs" } else { "UCX" })
    }

    fn run(&self, program: &Path, arguments: [String; 2]) -> Result<Report> {
        let mut command = on_loopback(&["--ipc"]);
        command.arg("env");
        command.args(self.is_ours.then(|| format!("LD_PRELOAD={}", self.library.display())));
        command.arg(program).args(arguments);
        command.env("UCX_TLS", self.transport).env("UCX_NET_DEVICES", "lo");
        let report = Report(Running::start(command)?.output(true, &[])?);

        let (library, transport) = (report.text("library")?, report.text("transport")?);
        ensure!(Path::new(library) == self.library, "it has run on {library}");
        let names = if self.transport == "shm" { &["shm", "posix", "sysv"][..] } else { &["tcp"] };
        ensure!(names.contains(&transport), "it has run over {transport}");
        Ok(report)
    }
}

/// What a program has printed, in lines of `name: value`.
struct Report(String);

impl Report {
    fn number(&self, name: &str) -> Result<f64> {
        Ok(self.text(name)?.parse()?)
    }

    /// Returns every value called `name`, of which there must be `count`.
    fn numbers(&self, name: &str, count: u32) -> Result<Vec<f64>> {
        let numbers = self.values(name).map(str::parse).collect::<Result<Vec<_>, _>>()?;
        ensure!(numbers.len() == count as usize, "it has not said '{name}' {count} times");
        Ok(numbers)
    }

    fn text(&self, name: &str) -> Result<&str> {
        self.values(name).next().with_context(|| format!("it has not said '{name}':\n{}", self.0))
    }

    fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}
