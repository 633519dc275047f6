//! The example programs, each over shared memory and over TCP.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Running, build_tools, cargo};

/// Builds them, and returns their folder.
pub(crate) fn build() -> Result<PathBuf> {
    cargo(&["build", "--locked", "--package", "ucp", "--features", "tokio", "--examples"])?;
    Ok(build_tools()?.join("examples"))
}

pub(crate) fn test() -> Result<()> {
    let folder = build()?;
    for transport in ["shm", "tcp"] {
        let greeted = format!("client: heard \"hello, client\" over {transport}/");
        for (name, phrase) in [
            ("hello_world", &*greeted),
            ("echo", "100 clients got their"),
            ("counter", "4 processes drew 4000 tickets"),
        ] {
            let mut example = Command::new(folder.join(name));
            example.env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
            Running::start(example)?.expect(true, &[phrase]).context(name)?;
            println!("ok: {name} over {transport}");
        }
    }
    Ok(())
}
