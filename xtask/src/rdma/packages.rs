//! Debian packages, unpacked under the target folder. This needs no privilege, and leaves the
//! host's own packages as they are.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::target_folder;

/// The longest that a download or an unpacking may take.
const TIME_LIMIT: &str = "10m";

/// A tree of unpacked packages.
pub(super) struct Packages {
    folder: PathBuf,
}

impl Packages {
    /// Returns the tree called `name`. `fill` creates it, unless an earlier run has done so from
    /// the same `recipe`.
    pub(super) fn cached(
        name: &str,
        recipe: &[&str],
        fill: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        let tree = Self { folder: target_folder()?.join(name) };
        let lock = File::create(tree.folder.with_extension("lock"))?;
        lock.lock()?;
        let (stamp, recipe) = (tree.folder.join("complete"), recipe.join("\n"));
        if fs::read_to_string(&stamp).is_ok_and(|made_from| made_from == recipe) {
            return Ok(tree);
        }

        eprintln!("fetching Debian packages into {}", tree.folder.display());
        if tree.folder.exists() {
            fs::remove_dir_all(&tree.folder)?;
        }
        let lists = tree.folder.join("lists");
        fs::create_dir_all(lists.join("partial"))?;
        output(tree.apt("apt-get").arg("update")).context("this needs Debian's apt")?;
        fill(&tree)?;
        fs::remove_dir_all(lists)?;
        fs::write(stamp, recipe)?;
        Ok(tree)
    }

    /// Where the packages' `/` is.
    pub(super) fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// A value for `LD_LIBRARY_PATH`.
    pub(super) fn libraries(&self) -> OsString {
        self.search_path(&["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"])
    }

    /// A value for `PATH`.
    pub(super) fn programs(&self) -> OsString {
        self.search_path(&["usr/sbin", "usr/bin", "sbin", "bin"])
    }

    pub(super) fn program(&self, name: &str) -> Result<PathBuf> {
        let found = std::env::split_paths(&self.programs())
            .map(|folder| folder.join(name))
            .find(|path| path.is_file());
        found.with_context(|| format!("{name} is not in {}", self.root().display()))
    }

    /// Returns `names`, and their dependencies that the host lacks.
    pub(super) fn with_dependencies(&self, names: &[&str]) -> Result<Vec<String>> {
        let mut plan = self.apt("apt-get");
        plan.args(["install", "--simulate", "--no-install-recommends"]).args(names);
        let plan = output(&mut plan)?;
        let missing = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(missing.chain(names.iter().copied()).map(str::to_owned).collect())
    }

    /// The package that the meta-package `name` stands for.
    pub(super) fn resolve(&self, name: &str) -> Result<String> {
        let facts = output(self.apt("apt-cache").args(["depends", name]))?;
        let first = facts.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        first.map(str::to_owned).with_context(|| format!("apt knows no package {name}"))
    }

    pub(super) fn unpack(&self, names: &[String]) -> Result<()> {
        let downloads = self.folder.join("downloads");
        fs::create_dir(&downloads)?;
        output(self.apt("apt-get").arg("download").args(names).current_dir(&downloads))?;
        for package in fs::read_dir(&downloads)? {
            output(limited("dpkg-deb").arg("--extract").arg(package?.path()).arg(self.root()))?;
        }
        Ok(fs::remove_dir_all(downloads)?)
    }

    /// Returns an apt command that uses this tree's own package lists, which are never stale.
    fn apt(&self, program: &str) -> Command {
        let mut lists = OsString::from("-oDir::State::Lists=");
        lists.push(self.folder.join("lists"));
        let mut command = limited(program);
        command.arg(lists).args(["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache="]);
        command.env("LC_ALL", "C");
        command
    }

    fn search_path(&self, folders: &[&str]) -> OsString {
        let folders = folders.iter().map(|folder| self.root().join(folder).into_os_string());
        folders.collect::<Vec<_>>().join(":".as_ref())
    }
}

fn limited(program: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--verbose", TIME_LIMIT, program]);
    command
}

/// Runs `command` to its end, and gives its standard output.
pub(super) fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed:\n{complaint}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
