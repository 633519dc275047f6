//! What a reader of results needs to know about the machine.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use serde::{Deserialize, Serialize};

use crate::base::affinity;

/// A machine. These fields are part of the format of `--json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    pub kernel: String,
    pub architecture: String,
    pub processor: Option<String>,
    pub memory_bytes: u64,
}

impl Host {
    pub(crate) fn this() -> Self {
        let (system, text) = (rustix::system::uname(), |text: &CStr| text.to_string_lossy().into());
        Self {
            name: text(system.nodename()),
            kernel: text(system.release()),
            architecture: text(system.machine()),
            processor: processor(),
            memory_bytes: memory(),
        }
    }
}

/// The host's memory, or the container's if that is less.
pub(crate) fn memory() -> u64 {
    let system = rustix::system::sysinfo();
    let container = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    let container = container.and_then(|text| text.trim().parse().ok()).unwrap_or(u64::MAX);
    container.min(system.totalram as u64 * u64::from(system.mem_unit))
}

fn processor() -> Option<String> {
    let lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
    let line = lines.take_while(|line| !line.is_empty()).find(|it| it.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// Where a process runs. These fields are part of the format of `--json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Location {
    pub host: Host,
    pub cpus: Vec<usize>,
}

impl Location {
    pub(crate) fn this() -> ucs::Result<Self> {
        Ok(Self { host: Host::this(), cpus: affinity::allowed()? })
    }
}
