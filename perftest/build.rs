//! Records how the tools are built, for `ucx-info -b`.

use std::env;
use std::process::Command;

fn main() {
    for name in ["TARGET", "PROFILE", "OPT_LEVEL", "CARGO_CFG_TARGET_FEATURE"] {
        println!("cargo::rustc-env=BUILD_{name}={}", env::var(name).unwrap_or_default());
    }
    let output = env::var_os("RUSTC").and_then(|it| Command::new(it).arg("-V").output().ok());
    let compiler = output.and_then(|output| String::from_utf8(output.stdout).ok());
    println!("cargo::rustc-env=BUILD_COMPILER={}", compiler.as_deref().unwrap_or("unknown").trim());
    println!("cargo::rerun-if-changed=build.rs");
}
