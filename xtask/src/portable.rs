//! Builds for an old glibc and for both processors. Zig is their linker and their C compiler.

use std::env::consts::ARCH;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::install;
use crate::process::{output, target_folder};
use crate::python::{Tools, run};

/// The newest glibc that a build may need is 2 and this.
const GLIBC_MINOR: u32 = 28;

/// What Rust's standard library takes from `libgcc_s`, each after `_Unwind_`.
const UNWINDER: &str = "Backtrace DeleteException FindEnclosingFunction GetCFA GetDataRelBase GetIP \
    GetIPInfo GetLanguageSpecificData GetRegionStart GetTextRelBase RaiseException Resume SetGR SetIP";

pub(crate) fn distribute() -> Result<()> {
    let (tools, dist) = (Tools::install()?, target_folder()?.join("dist"));
    let built =
        |processor| Ok::<_, anyhow::Error>(folder()?.join(triple(processor)).join("release"));
    let other = if ARCH == "aarch64" { "x86_64" } else { "aarch64" };
    for processor in [ARCH, other] {
        run(cargo(&tools, "build", processor)?.arg("--release"))?;
        let platform = format!("{processor}-glibc2.{GLIBC_MINOR}");
        let tarball = install::pack(&built(processor)?, &built(ARCH)?, &platform)?;

        let (staging, target) = (tempfile::tempdir()?, triple(processor));
        let flags = format!("--zig --compatibility=manylinux_2_{GLIBC_MINOR} --target={target}");
        let mut wheel = tools.build_wheel(&built(processor)?, &flags, staging.path())?;
        run(wheel.envs(settings(&tools, processor)?))?;
        let name = fs::read_dir(&staging)?.next().context("there is no wheel")??.file_name();
        let wheel = dist.join(&name);
        fs::copy(staging.path().join(name), &wheel)?;

        run(tools.command("python")?.args(["-m", "zipfile", "-e"]).args([&wheel, staging.path()]))?;
        run(Command::new("tar").arg("-xf").arg(&tarball).arg("-C").arg(staging.path()))?;
        let count = check_symbols(staging.path())?;
        println!("{}\n{}", wheel.display(), tarball.display());
        println!("their {count} programs and libraries need at most glibc 2.{GLIBC_MINOR}");
    }
    Ok(())
}

pub(crate) fn test_aarch64() -> Result<()> {
    let mut tests = cargo(&Tools::install()?, "test", "aarch64")?;
    tests.args(["--no-fail-fast", "--lib", "--tests"]);
    tests.args(["ucp", "uct-self", "uct-shm", "uct-tcp"].map(|it| format!("--package={it}")));
    // The seeded runs of the parsers' fuzz targets take minutes under emulation.
    tests.args(["--", "--skip=fuzz::"]);
    tests.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", "qemu-aarch64");
    run(tests.env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu").env("UCX_NET_DEVICES", "lo"))
}

/// Fails if a program or a library at or under `path` needs a newer glibc. It returns their number.
pub(crate) fn check_symbols(path: &Path) -> Result<usize> {
    if path.is_dir() {
        return fs::read_dir(path)?.map(|entry| check_symbols(&entry?.path())).sum();
    }
    if path.is_symlink() || !fs::read(path)?.starts_with(b"\x7fELF") {
        return Ok(0);
    }
    let mut readelf = Command::new("readelf");
    readelf.args(["--wide", "--version-info"]).arg(path);
    let newest = newest_glibc(&output(readelf)?).context("readelf shows no version of glibc")?;
    ensure!(newest <= GLIBC_MINOR, "{} needs glibc 2.{newest}", path.display());
    Ok(1)
}

/// The highest minor version in readelf's table. One that is no number counts as the newest.
fn newest_glibc(table: &str) -> Option<u32> {
    let names = table.split("Name: GLIBC_").skip(1);
    names.map(|it| it.split(['.', ' ']).nth(1).and_then(|it| it.parse().ok()).unwrap_or(!0)).max()
}

fn folder() -> Result<PathBuf> {
    Ok(target_folder()?.join("portable"))
}

fn triple(processor: &str) -> String {
    format!("{processor}-unknown-linux-gnu")
}

fn cargo(tools: &Tools, task: &str, processor: &str) -> Result<Command> {
    let mut cargo = tools.command("cargo-zigbuild")?;
    cargo.args([task, "--locked", &format!("--target={}.2.{GLIBC_MINOR}", triple(processor))]);
    cargo.env("CARGO_TARGET_DIR", folder()?).envs(settings(tools, processor)?);
    Ok(cargo)
}

/// The environment in which cargo builds for `processor`.
pub(crate) fn settings(tools: &Tools, processor: &str) -> Result<Vec<(&'static str, OsString)>> {
    // Rust needs neither of zig's runtime libraries, which take most of a minute to compile.
    let mut flags =
        OsString::from("-Clink-args=-rtlib=none -fno-sanitize=undefined\x1f-Clink-arg=");
    flags.push(unwinder(tools, processor)?);
    Ok([standard_library(processor)?, vec![("CARGO_ENCODED_RUSTFLAGS", flags)]].concat())
}

/// Makes a library that stands for the system's `libgcc_s` while linking. Zig would otherwise link an
/// unwinder of its own, which crashes when glibc's unwinds a thread that exits, as Python's daemons do.
fn unwinder(tools: &Tools, processor: &str) -> Result<PathBuf> {
    let library = folder()?.join(format!("unwinder-{processor}.so"));
    let source = library.with_extension("c");
    let functions = UNWINDER.split(' ').map(|name| format!("void _Unwind_{name}(void) {{}}\n"));
    fs::create_dir_all(folder()?)?;
    fs::write(&source, functions.collect::<String>())?;
    let mut zig = tools.command("python")?;
    zig.args(["-m", "ziglang", "cc", "-shared", "-nostdlib", "-O2", "-Wl,-soname,libgcc_s.so.1"]);
    zig.arg(format!("--target={processor}-linux-gnu")).arg(source).arg("-o").arg(&library);
    run(&mut zig).map(|()| library)
}

/// The settings with which cargo compiles the standard library for `processor`, unless that is
/// installed. The sources, and a compiler that finds them, come from conda-forge.
fn standard_library(processor: &str) -> Result<Vec<(&'static str, OsString)>> {
    let mut rustc = Command::new("rustc");
    rustc.args(["--print=target-libdir", "--target", &triple(processor)]);
    if Path::new(output(rustc)?.trim()).is_dir() {
        return Ok(Vec::new());
    }
    let version = env!("CARGO_PKG_RUST_VERSION");
    let toolchain = folder()?.join(format!("rust-{version}"));
    if !toolchain.join("bin/rustc").exists() {
        let mut create = Command::new("micromamba");
        create.args([
            "create",
            "--quiet",
            "--yes",
            "--no-deps",
            "--channel=conda-forge",
            "--prefix",
        ]);
        create.arg(&toolchain).args(["rust", "rust-src"].map(|name| format!("{name}={version}")));
        create.arg(format!("rust-std-{}={version}", triple(ARCH)));
        run(&mut create)
            .with_context(|| format!("run: rustup target add {}", triple(processor)))?;
    }
    Ok(vec![
        ("CARGO", toolchain.join("bin/cargo").into()),
        // The compiler looks for its sources beside the library that it has loaded.
        ("LD_LIBRARY_PATH", toolchain.join("lib").into()),
        ("RUSTC", toolchain.join("bin/rustc").into()),
        ("RUSTC_BOOTSTRAP", "1".into()),
        ("CARGO_UNSTABLE_BUILD_STD", "std".into()),
    ])
}

#[test]
fn the_newest_version_is_found() {
    let line = |name| format!("  0x0010:   Name: {name}  Flags: none  Version: 3\n");
    assert_eq!(
        newest_glibc(&["GLIBC_2.2.5", "GLIBC_2.34", "GCC_4.2"].map(line).concat()),
        Some(34)
    );
    assert_eq!(newest_glibc(&["GLIBC_2.3", "GLIBC_ABI_DT_RELR"].map(line).concat()), Some(!0));
    assert_eq!(newest_glibc(""), None);
}
