//! Tests `examples/plugin` as a third party's transport: built by itself, and found at run time.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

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
    check(&root().join(TARGET).join("debug")).and_then(|()| check_stranger())
}

/// Checks that a program under `/tmp` takes no plugin and no settings from a folder of another user's.
fn check_stranger() -> Result<()> {
    let top = tempfile::tempdir()?;
    let (own, shared) = (top.path().join("bin"), top.path().join("deps"));
    fs::create_dir(&own).and_then(|()| fs::create_dir(&shared))?;
    fs::copy(build_tools()?.join("ucx-info"), own.join("ucx-info"))?;
    fs::copy(root().join(TARGET).join("debug").join(LIBRARY), shared.join(LIBRARY))?;
    fs::write(shared.join("ucx.conf"), "UCX_MAX_RNDV_RAILS=7\n")?;
    for (owner, is_trusted) in [(0, true), (65533, false)] {
        std::os::unix::fs::chown(&shared, Some(owner), None)?;
        let mut command = Command::new(own.join("ucx-info"));
        command.args(["-d", "-c"]).current_dir(&shared).env("UCX_NET_DEVICES", "lo");
        let text = Running::start(command)?.output(true, &[])?;
        let taken = ["Transport: unix", "UCX_MAX_RNDV_RAILS=7"].map(|it| text.contains(it));
        ensure!(
            taken == [is_trusted; 2] && text.contains("belongs to user") != is_trusted,
            "{text}"
        );
    }
    println!("ok: another user's plugin and ucx.conf are left alone");
    Ok(())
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
