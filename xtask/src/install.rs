//! Installing a tree that works wherever it is moved.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::header::{Header, OTHER_NAMES};
use crate::process::{cargo, output, root, target_folder};

pub(crate) fn install(prefix: &Path) -> Result<()> {
    cargo(&["build", "--locked", "--release"])?;
    let built = target_folder()?.join("release");
    write_tree(&built, &built, prefix)
}

/// Installs what is in `built`. The manual pages come from the tools in `runnable`, since the others
/// may be for another processor.
fn write_tree(built: &Path, runnable: &Path, prefix: &Path) -> Result<()> {
    let write =
        |name: &str, text: &str| replace_file(&prefix.join(name), |path| fs::write(path, text));
    for tool in ["ucx-perftest", "ucx-info"] {
        copy(&built.join(tool), &prefix.join("bin").join(tool))?;
        // UCX's names are kept out of bin/, where they would hide UCX's own tools.
        let alias = prefix.join("libexec/ucx-rs").join(tool.replace('-', "_"));
        replace_file(&alias, |path| symlink(format!("../../bin/{tool}"), path))?;
        for (flag, place) in [
            ("--manual", format!("man/man1/{tool}.1")),
            ("--completions=bash", format!("bash-completion/completions/{tool}")),
            ("--completions=zsh", format!("zsh/site-functions/_{tool}")),
            ("--completions=fish", format!("fish/vendor_completions.d/{tool}.fish")),
        ] {
            let mut command = Command::new(runnable.join(tool));
            command.arg(flag);
            write(&format!("share/{place}"), &output(command)?)?;
        }
    }
    copy(&root().join("python/ucx-run"), &prefix.join("bin/ucx-run"))?;
    for name in ["LICENSE-APACHE", "LICENSE-MIT"] {
        copy(&root().join(name), &prefix.join("share/ucx-rs").join(name))?;
    }
    for plan in fs::read_dir(root().join("perftest/plans"))? {
        let plan = plan?;
        copy(&plan.path(), &prefix.join("share/ucx-rs/plans").join(plan.file_name()))?;
    }
    copy(&built.join("libucp_capi.so"), &prefix.join("lib/libucp.so.0"))?;
    replace_file(&prefix.join("lib/libucp.so"), |path| symlink("libucp.so.0", path))?;
    for file in fs::read_dir(built.join("deps"))? {
        let (file, name) = file.map(|file| (file.path(), file.file_name()))?;
        if name.to_str().is_some_and(|name| name.starts_with("libuct_") && name.ends_with(".so")) {
            copy(&file, &prefix.join("lib/ucx-rs").join(name))?;
        }
    }

    write("include/ucp/api/ucp.h", &Header::generate()?.text())?;
    for name in OTHER_NAMES {
        write(&format!("include/{name}"), "#include <ucp/api/ucp.h>\n")?;
    }
    // Build systems ask for `ucx`, and for the version of its interface.
    write("lib/pkgconfig/ucx.pc", &package("1.22.0"))?;
    write("lib/pkgconfig/ucx-rs.pc", &package(env!("CARGO_PKG_VERSION")))?;
    Ok(())
}

/// Writes the tree as a tarball with one folder at its top, and returns its path.
pub(crate) fn distribute() -> Result<PathBuf> {
    cargo(&["build", "--locked", "--release"])?;
    let built = target_folder()?.join("release");
    pack(&built, &built, std::env::consts::ARCH)
}

/// Packs what is in `built` as [`write_tree`] lays it out, under a name that ends in `platform`.
pub(crate) fn pack(built: &Path, runnable: &Path, platform: &str) -> Result<PathBuf> {
    let name = format!("ucx-rs-{}-{platform}", env!("CARGO_PKG_VERSION"));
    let (staging, tarball) =
        (tempfile::tempdir()?, target_folder()?.join(format!("dist/{name}.tar.gz")));
    write_tree(built, runnable, &staging.path().join(&name))?;
    fs::create_dir_all(target_folder()?.join("dist"))?;
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--mode=u=rwX,go=rX", "--sort=name", "-czf"]).arg(&tarball);
    tar.arg("-C").arg(staging.path()).arg(name);
    output(tar).map(|_| tarball)
}

fn package(version: &str) -> String {
    format!(
        "prefix=${{pcfiledir}}/../..\nlibdir=${{prefix}}/lib\nincludedir=${{prefix}}/include\n\n\
         Name: ucx-rs\nDescription: The C interface of ucx-rs\nVersion: {version}\n\
         Cflags: -I${{includedir}}\nLibs: -L${{libdir}} -lucp\n"
    )
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    replace_file(to, |to| fs::copy(from, to).map(drop))
}

/// Creates `path` by calling `make`. An earlier file is removed rather than overwritten, since a
/// process may have it mapped.
fn replace_file(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let _ = fs::remove_file(path);
    let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path));
    made.with_context(|| format!("cannot write {}", path.display()))
}
