//! Finding, fetching or building the installed trees that are compared.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Options;
use crate::clients::open_mpi_tree;
use crate::process::target_folder;

/// The absolute paths of the installations.
pub(super) struct Trees {
    pub ucx: PathBuf,
    pub ours: PathBuf,
    /// Open MPI's prefix, if the MPI part is to run.
    pub mpi: Option<PathBuf>,
}

impl Trees {
    pub(super) fn find(options: &Options, needs_mpi: bool) -> Result<Self> {
        let ucx = options.ucx.clone().map_or_else(open_mpi_tree, Ok)?;
        let ucx = holding("--ucx", &ucx, &["bin/ucx_perftest", "bin/ucx_info"])?;
        let mpi = needs_mpi.then(|| {
            let beside_ucx = ucx.join("bin/ompi_info").is_file().then(|| ucx.clone());
            let mpi = options.mpi.clone().or(beside_ucx).map_or_else(open_mpi_tree, Ok)?;
            holding("--mpi", &mpi, &["bin/mpicc", "bin/mpirun"])
        });
        // The build is the slow step, so it comes after every prefix that may be mistyped.
        let mpi = mpi.transpose()?;
        let ours = options.ours.clone().map_or_else(build, Ok)?;
        let ours = holding("--ours", &ours, &["bin/ucx-perftest", "lib/libucp.so.0"])?;
        Ok(Self { ucx, ours, mpi })
    }

    pub(super) fn our_library(&self) -> String {
        self.ours.join("lib/libucp.so.0").display().to_string()
    }

    /// UCX's libraries as `LD_PRELOAD` takes them. Open MPI may have been linked to another UCX,
    /// and all four must be of one version.
    pub(super) fn ucx_libraries(&self) -> Result<String> {
        let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = ["lib", "lib64", &multiarch].map(|name| self.ucx.join(name));
        let folder = folders.iter().find(|folder| folder.join("libucp.so.0").is_file());
        let folder = folder.with_context(|| format!("no libucp.so.0 in any of {folders:?}"))?;
        let path = |name| folder.join(format!("lib{name}.so.0")).display().to_string();
        Ok(["ucp", "uct", "ucs", "ucm"].map(path).join(":"))
    }
}

fn build() -> Result<PathBuf> {
    let prefix = target_folder()?.join("compare-tree");
    crate::install::install(&prefix).map(|()| prefix)
}

fn holding(flag: &str, prefix: &Path, files: &[&str]) -> Result<PathBuf> {
    for file in files {
        ensure!(prefix.join(file).is_file(), "{flag} {} has no {file}", prefix.display());
    }
    let prefix = prefix.canonicalize()?;
    ensure!(
        prefix.to_str().is_some_and(|text| !text.contains([' ', ':'])),
        "LD_PRELOAD cannot take {prefix:?}; give {flag} a path with no blank or colon"
    );
    Ok(prefix)
}
