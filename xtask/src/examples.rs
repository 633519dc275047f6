//! Runs each example program over shared memory and over TCP.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Running, build_tools};

/// Builds the examples, and returns their folder.
pub(crate) fn build() -> Result<PathBuf> {
    Ok(build_tools()?.join("examples"))
}

pub(crate) fn test() -> Result<()> {
    let folder = build()?;
    for transport in ["shm", "tcp"] {
        let mut example = Command::new(folder.join("cache"));
        example.env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
        Running::start(example)?.expect(true, &["16 clients read their values back"])?;
        println!("ok: cache over {transport}");
    }
    run_all(&folder).and_then(|()| run_paged_cache(&folder))
}

pub(crate) fn run_paged_cache(folder: &Path) -> Result<()> {
    for (transports, protocol) in [("all", "copied by the GPU"), ("tcp", "emulated")] {
        let mut example = Command::new(folder.join("paged_cache"));
        example.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo").envs(crate::gpu::driver()?);
        Running::start(example)?.expect(true, &["256 pages arrived intact", protocol])?;
        println!("ok: paged_cache with UCX_TLS={transports}");
    }
    Ok(())
}

/// Runs the examples that were built into `folder`.
pub(crate) fn run_all(folder: &Path) -> Result<()> {
    for transport in ["shm", "tcp"] {
        let greeted = format!("client: heard \"hello, client\" over {transport}/");
        let trained = format!("4 workers over {transport}/");
        for (line, success, phrases) in [
            ("hello_world", true, &[&*greeted][..]),
            ("echo", true, &["100 clients got their"]),
            ("counter", true, &["4 processes drew 4000 tickets"]),
            ("all_reduce", true, &["4 ranks agree on 400000 sums"]),
            ("remote_calls", true, &["3 calls were answered, and 1 timed out"]),
            ("copy_file", true, &["bytes arrived intact"]),
            ("parameter_server", true, &[&trained, "the weights equal those"]),
            ("parameter_server --wrong-batch", false, &["differ from one process's"]),
        ] {
            let words: Vec<_> = line.split(' ').collect();
            let mut example = Command::new(folder.join(words[0]));
            example.args(&words[1..]).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
            Running::start(example)?.expect(success, phrases).context(line)?;
            println!("ok: {line} over {transport}");
        }
    }
    Ok(())
}
