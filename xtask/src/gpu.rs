//! The choice between the simulated CUDA driver and the host's, and the tests on a real GPU.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::process::{Running, build_tools, root, target_folder};

const REAL: &str = "TEST_REAL_GPU";

/// The setting with which a program finds the simulated driver, unless it should use the host's.
/// The tools must have been built.
pub(crate) fn driver() -> Result<Option<(&'static str, PathBuf)>> {
    if env::var_os(REAL).is_some() {
        return Ok(None);
    }
    let folder = target_folder()?.join("simulated-cuda");
    if !folder.join("libcuda.so.1").is_symlink() {
        fs::create_dir_all(&folder)?;
        std::os::unix::fs::symlink(
            "../debug/deps/libsimulated_cuda.so",
            folder.join("libcuda.so.1"),
        )?;
    }
    Ok(Some(("LD_LIBRARY_PATH", folder)))
}

pub(crate) fn test() -> Result<()> {
    // SAFETY: The task has no other thread yet.
    unsafe { env::set_var(REAL, "1") };
    let tools = build_tools()?;
    let mut info = Command::new(tools.join("ucx-info"));
    info.args(["-d", "-t", "cuda_copy"]).env("UCX_NET_DEVICES", "lo");
    Running::start(info)?.expect(true, &["GPU: 0,"])?;
    for (program, filter) in [("gpu", ""), ("exchange", "gpu::"), ("tools", "gpu::")] {
        let mut tests = Command::new(env!("CARGO"));
        tests.current_dir(root()).args(["test", "--locked", "--workspace", "--test", program]);
        tests.args(["--", filter, "--skip", "simulated::"]);
        crate::faults::run(tests)?;
    }
    crate::examples::run_paged_cache(&tools.join("examples"))?;
    let clients = Command::new(env::current_exe()?).args(["client-test", "GPU memory"]).status()?;
    ensure!(clients.success(), "a client failed");
    Ok(())
}
