//! Building the Python package, and testing it as a user installs it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::portable;
use crate::process::{build_tools, cargo, on_loopback, root, target_folder};

/// Has the build backend write a wheel into the folder that is its argument.
const BUILD: &str = "import sys, backend; backend.build_wheel(sys.argv[1])";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Test this wheel, or what pip builds from this git URL, in place of an unoptimized wheel.
    #[arg(long, value_name = "WHEEL or git+URL")]
    package: Option<OsString>,
}

/// A virtual environment with the packages of `python/requirements.txt`.
pub(crate) struct Tools(PathBuf);

impl Tools {
    pub(crate) fn install() -> Result<Self> {
        let tools = Self(target_folder()?.join("python-tools"));
        let (list, receipt) =
            (root().join("python/requirements.txt"), tools.0.join("packages.txt"));
        if fs::read(&receipt).ok() != Some(fs::read(&list)?) {
            run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&tools.0))?;
            run(tools.pip()?.args(["install", "--no-compile", "-r"]).arg(&list))?;
            fs::copy(list, receipt)?;
        }
        Ok(tools)
    }

    /// Runs `program` in the checkout, with the environment's programs on the path.
    pub(crate) fn command(&self, program: &str) -> Result<Command> {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "2h", program]).current_dir(root());
        command.env("PATH", format!("{}:{}", self.0.join("bin").display(), env::var("PATH")?));
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        Ok(command)
    }

    fn pip(&self) -> Result<Command> {
        let mut pip = self.command("pip")?;
        pip.args(["--quiet", "--disable-pip-version-check"]);
        Ok(pip)
    }

    /// A command that writes a wheel into `folder`, with the tools and the C library in `built`.
    pub(crate) fn build_wheel(&self, built: &Path, flags: &str, folder: &Path) -> Result<Command> {
        let mut build = self.command("python")?;
        build.args(["-c", BUILD]).arg(folder).env("PYTHONPATH", root().join("python"));
        build.env("PREBUILT_TOOLS", built).env("MATURIN_PEP517_ARGS", flags);
        build.env("CARGO_TARGET_DIR", target_folder()?.join("python"));
        Ok(build)
    }
}

pub(crate) fn test(options: &Options) -> Result<()> {
    let (tools, home) = (Tools::install()?, tempfile::tempdir()?);
    let home = home.path();
    for line in ["ruff format --no-cache --check python", "ruff check --no-cache python", "mypy"] {
        let mut words = line.split(' ');
        let mut check = tools.command(words.next().unwrap_or_default())?;
        run(check.args(words).env("MYPY_CACHE_DIR", target_folder()?.join("mypy")))?;
    }
    build_tools()?;
    let package = match &options.package {
        Some(package) => package.into(),
        None => build_unoptimized(&tools, &home.join("wheel"))?,
    };

    let python = home.join("environment/bin/python");
    run(Command::new("python3")
        .args(["-m", "venv", "--without-pip"])
        .arg(home.join("environment")))?;
    run(tools.pip()?.arg("--python").arg(&python).args(["install", "--no-deps"]).arg(package))?;
    run(Command::new(&python).args(["-I", "-c", "import ucx_rs; ucx_rs.Worker({'TLS': 'self'})"]))?;
    let packages =
        fs::read_dir(home.join("environment/lib"))?.next().context("it has no lib")??;
    let packages = packages.path().join("site-packages");
    if options.package.is_none() {
        portable::check_symbols(&packages.join("ucx_rs/_native.abi3.so"))?;
    }

    // The tests take pytest and numpy from the tools, and see nothing of the checkout.
    let theirs = tools.0.join(packages.strip_prefix(home.join("environment"))?);
    fs::write(packages.join("tools.pth"), theirs.as_os_str().as_encoded_bytes())?;
    let sources = ["python/tests", "python/examples", "pyproject.toml", "docs/python.md"];
    run(Command::new("cp").arg("-r").args(sources).arg(home).current_dir(root()))?;
    let mut tests = on_loopback(&["--pid", "--fork", "--kill-child", "--mount-proc"]);
    tests.args(["timeout", "15m"]).arg(python).args(["-m", "pytest", "--quiet", "tests"]);
    tests.current_dir(home).env("UCX_NET_DEVICES", "lo").envs(crate::gpu::driver()?);
    run(tests.env_remove("PYTHONDONTWRITEBYTECODE"))
}

/// The module is linked for the old glibc. The tools and the C library are those of the release build.
fn build_unoptimized(tools: &Tools, folder: &Path) -> Result<PathBuf> {
    cargo(&["build", "--locked", "--release"])?;
    let flags = "--profile=dev --zig --compatibility=manylinux_2_28";
    let mut build = tools.build_wheel(&target_folder()?.join("release"), flags, folder)?;
    run(build.envs(portable::settings(tools, env::consts::ARCH)?))?;
    Ok(fs::read_dir(folder)?.next().context("there is no wheel")??.path())
}

/// Runs a command that must succeed, with its output left where it is.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{status} from {:?}", command.get_args().collect::<Vec<_>>());
    Ok(())
}
