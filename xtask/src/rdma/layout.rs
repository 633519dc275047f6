//! The check of our libibverbs binding against `rdma-sys`, and what that needs to build.

use std::process::Command;

use anyhow::{Result, ensure};

use super::packages::Packages;
use crate::process::{root, target_folder};

/// The binding generator of `rdma-sys` does not work with a later clang.
const PACKAGES: &[&str] = &[
    "libclang-common-14-dev",
    "libclang1-14",
    "libibverbs-dev",
    "libibverbs1",
    "librdmacm-dev",
    "librdmacm1",
    "pkgconf-bin",
];

pub(crate) fn test() -> Result<()> {
    let tree = Packages::cached("verbs-headers", PACKAGES, |tree| {
        tree.unpack(&tree.with_dependencies(PACKAGES)?)
    })?;
    let libraries = tree.root().join("usr/lib/x86_64-linux-gnu");

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--locked", "--manifest-path", "transports/verbs/layout/Cargo.toml"]);
    cargo.arg("--target-dir").arg(target_folder()?.join("verbs-layout"));
    cargo.env("LD_LIBRARY_PATH", tree.libraries()).env("LIBCLANG_PATH", &libraries);
    let headers = ["usr/include/clang/14/include", "usr/include"].map(|it| tree.root().join(it));
    cargo.env("C_INCLUDE_PATH", std::env::join_paths(headers)?);
    cargo.env("PKG_CONFIG", tree.program("pkgconf")?).env("PKG_CONFIG_SYSROOT_DIR", tree.root());
    cargo.env("PKG_CONFIG_PATH", libraries.join("pkgconfig"));
    ensure!(cargo.current_dir(root()).status()?.success(), "the check of the binding failed");
    Ok(())
}
