//! The folder that holds the clients and our installed tree, and how to run a program on our
//! library.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::process::{Running, build_tools, root, target_folder};

pub(super) const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

const UCX: &str = "ucx=1.22.0";
const ENVIRONMENTS: [(&str, &[&str]); 2] =
    [("open-mpi", &[UCX, "openmpi=5.0.11"]), ("mpich", &[UCX, "mpich=5.0.2=h*"])];

pub(crate) struct Testbed {
    folder: PathBuf,
    next_port: Cell<u16>,
}

impl Testbed {
    pub(super) fn new() -> Result<Self> {
        Self::named("clients")
    }

    /// Makes a testbed with a folder of its own under `target/`.
    pub(crate) fn named(name: &str) -> Result<Self> {
        let folder = target_folder()?.join(name);
        fs::create_dir_all(&folder)?;
        Ok(Self { folder, next_port: Cell::new(14000) })
    }

    /// The tree that the user has `given`, or else one that is installed now.
    pub(crate) fn our_tree(&self, given: Option<&Path>) -> Result<PathBuf> {
        match given {
            Some(prefix) => tree_at(prefix),
            None => crate::install::install(&self.path("ours")).map(|()| self.path("ours")),
        }
    }

    /// The UCX that the user has `given`, or else one from conda-forge.
    pub(crate) fn ucx_tree(&self, given: Option<&Path>) -> Result<PathBuf> {
        match given {
            Some(prefix) => tree_at(prefix),
            None => self.fetch("ucx", &[UCX]).map(|()| self.path("ucx")),
        }
    }

    pub(super) fn fetch_mpis(&self) -> Result<()> {
        ENVIRONMENTS.into_iter().try_for_each(|(name, packages)| self.fetch(name, packages))
    }

    /// Fetches the MPI libraries and installs our tree, which is then moved to show that it can be.
    pub(super) fn prepare(&self) -> Result<()> {
        self.fetch_mpis()?;
        build_tools()?;
        let _ = fs::remove_dir_all(self.path("ours"));
        crate::install::install(&self.path("before-the-move"))?;
        Ok(fs::rename(self.path("before-the-move"), self.path("ours"))?)
    }

    fn fetch(&self, name: &str, packages: &[&str]) -> Result<()> {
        let receipt = self.path(name).join("packages.txt");
        if fs::read_to_string(&receipt).ok() != Some(packages.join(" ")) {
            let mut create = Command::new("micromamba");
            create.args(["create", "-q", "-y", "-c", "conda-forge", "-p"]).arg(self.path(name));
            let status = create.args(packages).status().context("cannot run micromamba")?;
            ensure!(status.success(), "cannot install {name}");
            fs::write(receipt, packages.join(" "))?;
        }
        Ok(())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The path of a file in UCX's own installation.
    pub(super) fn ucx(&self, name: &str) -> PathBuf {
        self.path("open-mpi").join(name)
    }

    pub(crate) fn source(name: &str) -> PathBuf {
        root().join("tests/c").join(name)
    }

    /// Builds a program against the headers and libraries under `tree`, and returns its path.
    pub(crate) fn compile(&self, compiler: &str, source: &Path, tree: &Path) -> Result<PathBuf> {
        let [stem, origin] = [source.file_stem(), tree.file_name()].map(Option::unwrap_or_default);
        let program = self.path(&format!("{}-{compiler}-{}", stem.display(), origin.display()));
        let mut build = Command::new(compiler);
        build.args(["-O1", "-g", "-Wall", "-Werror", "-o"]).args([&program, source]);
        build
            .args(self.cuda_headers())
            .arg("-I")
            .arg(tree.join("include"))
            .arg("-L")
            .arg(tree.join("lib"));
        build
            .args(["-Xlinker", "-rpath", "-Xlinker"])
            .arg(tree.join("lib"))
            .args(["-pthread", "-lucp"]);
        build.args(tree.join("lib/libucs.so").exists().then_some("-lucs"));
        Running::start(build)?.expect(true, &[]).map(|()| program)
    }

    /// The flag that finds NVIDIA's `cuda.h`, if the Python packages have been installed.
    pub(super) fn cuda_headers(&self) -> Option<String> {
        let python = fs::read_dir(self.path("python/lib")).ok()?.next()?.ok()?.path();
        Some(format!("-I{}/site-packages/nvidia/cuda_runtime/include", python.display()))
    }

    /// The settings that preload our library, select `transport`, and make the library print its
    /// lanes.
    pub(super) fn settings(&self, transport: &str) -> [(&'static str, String); 4] {
        [
            ("LD_PRELOAD", self.path("ours/lib/libucp.so.0").display().to_string()),
            ("UCX_TLS", format!("{transport},self")),
            ("UCX_NET_DEVICES", "lo".to_owned()),
            ("UCX_PROTO_INFO", "y".to_owned()),
        ]
    }

    pub(super) fn start(
        &self,
        program: impl AsRef<OsStr>,
        arguments: &str,
        transport: &str,
    ) -> Result<Running> {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).envs(self.settings(transport));
        Running::start(command)
    }

    /// Starts a server and then a client, with `PORT` in their arguments replaced.
    pub(super) fn start_pair(
        &self,
        program: &Path,
        sides: [&str; 2],
        transport: &str,
    ) -> Result<[Running; 2]> {
        let port = self.next_port.replace(self.next_port.get() + 1);
        let start =
            |text: &str| self.start(program, &text.replace("PORT", &port.to_string()), transport);
        let server = start(sides[0])?;
        if let Err(error) = await_listener(port) {
            return Err(error.context(server.finish()?));
        }
        Ok([server, start(sides[1])?])
    }

    /// Starts a pair like [`Self::start_pair`], and checks that the client succeeds and prints
    /// `phrase`. The server is returned, since some servers never exit.
    pub(super) fn pair(
        &self,
        program: &Path,
        sides: [&str; 2],
        transport: &str,
        phrase: &str,
    ) -> Result<Running> {
        let [server, client] = self.start_pair(program, sides, transport)?;
        let checked = client.expect(true, &[&proof(transport), phrase]);
        checked.with_context(|| format!("{} over {transport}", sides[1])).map(|()| server)
    }
}

fn tree_at(prefix: &Path) -> Result<PathBuf> {
    ensure!(prefix.join("lib/libucp.so.0").exists(), "{} has no lib/libucp.so.0", prefix.display());
    Ok(prefix.canonicalize()?)
}

/// Installs UCX and Open MPI, unless that has been done, and returns their prefix.
pub(crate) fn open_mpi_tree() -> Result<PathBuf> {
    let (testbed, (name, packages)) = (Testbed::new()?, ENVIRONMENTS[0]);
    testbed.fetch(name, packages).map(|()| testbed.path(name))
}

/// The text that only our library prints, and only if `transport` carries the messages to a peer.
pub(super) fn proof(transport: &str) -> String {
    format!("#   lane[0]: {transport}/")
}

/// Fails if the output of `run` has an error or a warning of the library, or if its data did not go
/// over `transport`.
pub(super) fn check_traffic(transport: &str, run: impl FnOnce() -> Result<String>) -> Result<()> {
    /// Each program moves more than this, and its launcher less.
    const TRAFFIC: u64 = 4 << 20;
    let before = loopback_bytes()?;
    let (output, bytes) = (run()?, loopback_bytes()? - before);
    ensure!(!output.contains("UCX ERROR") && !output.contains("UCX WARN"), "{output}");
    ensure!((bytes > TRAFFIC) == (transport == "tcp"), "{bytes} bytes crossed loopback");
    Ok(())
}

/// The bytes that have crossed this namespace's loopback.
fn loopback_bytes() -> Result<u64> {
    let table = fs::read_to_string("/proc/self/net/dev")?;
    let row = table.lines().find_map(|line| line.trim().strip_prefix("lo:"));
    Ok(row
        .and_then(|row| row.split_whitespace().next())
        .context("there is no loopback")?
        .parse()?)
}

pub(crate) fn await_listener(port: u16) -> Result<()> {
    let (deadline, ending) = (Instant::now() + Duration::from_secs(30), format!(":{port:04X}"));
    while Instant::now() < deadline {
        let tables =
            ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
        let is_it = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            matches!(words[..], [_, local, _, "0A", ..] if local.ends_with(&ending))
        };
        if tables.iter().flatten().any(|table| table.lines().any(is_it)) {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("nothing listens on port {port}")
}
