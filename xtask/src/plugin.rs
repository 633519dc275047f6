//! Tests `examples/plugin` as a third party's transport: built by itself, and found at run time.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::{Running, build_tools, cargo, root};

/// The target folder of plugins that are built outside the workspace. In the workspace's own, the
/// tools would find them without being told to.
pub(crate) const TARGET: &str = "target/example-plugin";
pub(crate) const LIBRARY: &str = "libuct_unix.so";

pub(crate) fn test() -> Result<()> {
    let manifest = "--manifest-path=examples/plugin/Cargo.toml";
    for verb in ["test", "build"] {
        cargo(&[verb, "--locked", manifest, "--target-dir", TARGET])?;
    }
    check(&root().join(TARGET).join("debug"))
}

/// Checks that the tools load the example plugin from `folder`, and run benchmarks over it.
pub(crate) fn check(folder: &Path) -> Result<()> {
    let (tools, folder) = (build_tools()?, folder.canonicalize()?);
    let run = |program: &str, arguments: &str, is_found: bool| {
        let mut command = Command::new(tools.join(program));
        command.args(arguments.split(' ')).env("UCX_TLS", "unix").env("UCX_NET_DEVICES", "lo");
        command.env("UCX_PLUGIN_PATH", if is_found { folder.as_os_str() } else { "".as_ref() });
        Running::start(command)
    };

    run("ucx-perftest", "-t tag_lat", false)?.expect(false, &["UCX_TLS names 'unix'"])?;
    run("ucx-info", "-d", true)?.expect(true, &[&folder.join(LIBRARY).to_string_lossy()])?;
    for test in ["tag_lat -n 10000", "tag_bw -s 1M -n 100", "ucp_put_lat -n 1000"] {
        run("ucx-perftest", &format!("-t {test} -V"), true)?.expect(true, &["unix", "Final:"])?;
        println!("ok: {test} over the plugin in {}", folder.display());
    }
    Ok(())
}
